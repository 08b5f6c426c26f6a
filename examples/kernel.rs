//! Finds the flights that left late and landed on time, with two kernels of its own. Only the
//! answer comes back from the GPU.

use std::error::Error;
use std::fs::File;

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use pinframe::Device;
use pinframe::arrow_schema::DataType::{Float64, UInt8};
use polars::prelude::*;

const HOURS_A_MINUTE: f64 = 1.0 / 60.0;

fn main() -> Result<(), Box<dyn Error>> {
    let frame = ParquetReader::new(File::open("datasets/flights.parquet")?).finish()?;
    let device = Device::cuda(0)?;
    let stream = CudaContext::new(0)?.new_stream()?;
    let module = stream.context().load_module(include_str!("kernel.ptx").into())?;

    let flights = device.upload_polars_merged(&frame)?;
    let left = flights.column_by_name("dep_delay")?;
    let landed = flights.column_by_name("arr_delay")?;
    let rows = flights.num_rows();
    let mut hours = device.allocate_column(&Float64, rows)?;
    let mut mask = device.allocate_column(&UInt8, rows)?;

    let loan = device.lend(&stream)?;
    let grid = LaunchConfig::for_num_elems(rows.try_into()?);
    // SAFETY: the arguments are those of kernel.cu, and each has `rows` values.
    unsafe {
        (stream.launch_builder(&module.load_function("scale")?))
            .arg(&loan.values::<i64>(left)?)
            .arg(&HOURS_A_MINUTE)
            .arg(&loan.values_mut::<f64>(&mut hours)?)
            .arg(&rows)
            .launch(grid)?;
        (stream.launch_builder(&module.load_function("caught_up")?))
            .arg(&loan.values::<i64>(left)?)
            .arg(&loan.values::<i64>(landed)?)
            .arg(&loan.values_mut::<u8>(&mut mask)?)
            .arg(&rows)
            .launch(grid)?;
    }
    loan.end()?;

    let mask =
        device.with_validity(&device.to_boolean(&mask)?, &device.all_valid(&[left, landed])?)?;
    let kept = device.filter(&flights.with_column("hours_late", hours)?, &mask)?;
    let answer = device.download_polars(&kept)?;

    assert_eq!(answer, polars_answer(frame)?);
    println!("{}", answer.select(["time_hour", "carrier", "dest", "hours_late", "arr_delay"])?);
    Ok(())
}

fn polars_answer(mut frame: DataFrame) -> PolarsResult<DataFrame> {
    let mask = frame["dep_delay"].i64()?.gt(30) & frame["arr_delay"].i64()?.lt_eq(0);
    let hours = frame["dep_delay"].cast(&DataType::Float64)? * HOURS_A_MINUTE;
    frame.with_column(hours.with_name("hours_late".into()))?.filter(&mask)
}
