//! Runs one step of a lazy Polars plan on the GPU. Polars scans and filters before the step, and
//! groups and sorts after it.

use std::error::Error;
use std::sync::Arc;

use pinframe::{Device, Query};
use polars::prelude::*;

/// Adds the column `speed`, in miles an hour. Only the two columns that it needs go to the GPU.
fn with_speed(device: &Device, mut flights: DataFrame) -> PolarsResult<DataFrame> {
    let inputs = flights.select(["distance", "air_time"])?;
    let compute = || {
        let speed = pinframe::col("distance") / pinframe::col("air_time") * 60;
        let speed = Query::new(device, device.upload_polars(&inputs)?).evaluate(&speed)?;
        device.download_polars(&speed)
    };
    let speed = compute().map_err(|error| polars_err!(ComputeError: "{error}"))?;
    flights.with_column(speed.with_name("speed".into()).into())?;
    Ok(flights)
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::auto()?;
    let flights = LazyFrame::scan_parquet("datasets/flights.parquet".into(), Default::default())?
        .filter(col("month").gt_eq(11))
        .select([col("origin"), col("distance"), col("air_time")]);

    // Polars cannot see into the step, so we tell it the schema of the result. We also allow it no
    // optimizations there, or it might drop a column that only the step reads.
    let mut schema = flights.clone().collect_schema()?;
    Arc::make_mut(&mut schema).insert("speed".into(), DataType::Float64);
    let on_gpu = flights.clone().map(
        move |frame| with_speed(&device, frame),
        AllowedOptimizations::empty(),
        Some(Arc::new(move |_: &Schema| Ok(schema.clone()))),
        Some("speed on the GPU"),
    );

    let fastest = |flights: LazyFrame| {
        let fastest = flights.group_by([col("origin")]).agg([col("speed").max()]);
        fastest.sort(["origin"], SortMultipleOptions::new()).collect()
    };
    let answer = fastest(on_gpu)?;
    println!("{answer}");

    // Polars alone must give the same answer.
    let speed = col("distance").cast(DataType::Float64) / col("air_time") * lit(60.0);
    assert_eq!(answer, fastest(flights.with_column(speed.alias("speed")))?);
    Ok(())
}
