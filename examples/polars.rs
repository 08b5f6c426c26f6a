//! Finds the flights that left over an hour late, sends them to the GPU and gets them back.

use std::error::Error;
use std::fs::File;

use pinframe::Device;
use polars::prelude::*;

fn main() -> Result<(), Box<dyn Error>> {
    let flights = ParquetReader::new(File::open("datasets/flights.parquet")?).finish()?;
    let late = flights
        .filter(&flights["dep_delay"].i64()?.gt(60))?
        .select(["time_hour", "carrier", "origin", "dest", "dep_delay", "arr_delay"])?
        .sort(["dep_delay"], SortMultipleOptions::new().with_order_descending(true))?;

    let device = Device::auto()?; // open once, clone and share
    let on_gpu = device.upload_polars(&late)?;
    let back = device.download_polars(&on_gpu)?;
    assert_eq!(back, late);
    println!("back from {}: {back}", device.info());
    Ok(())
}
