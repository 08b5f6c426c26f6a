//! Frames of every dtype, slice and chunking come back equal, and work.

use pinframe::{Device, DownloadOptions};
use polars::prelude::*;

use crate::support::dtypes;
use crate::support::frames::{self, frame_of};
use crate::support::on_each_device;
use crate::support::seeds::{for_each_seed, on_failure, seeded};
use crate::support::values::*;

#[test]
fn every_dtype_comes_back() {
    on_each_device(|device| {
        let random = &mut seeded(0);
        for dtype in dtypes::all() {
            for lens in [&[0][..], &[1], &[9, 0, 21]] {
                check(device, &frame_of(frames::series(random, &dtype, lens)));
            }
        }
    });
}

#[test]
fn scalars_come_back_as_that_many_rows() {
    on_each_device(|device| {
        let random = &mut seeded(0);
        for dtype in dtypes::all() {
            for rows in [0, 1, 131] {
                let _note = on_failure(format!("with {rows} rows of {dtype:?}"));
                let Some(column) = frames::scalar(random, &dtype, rows) else { continue };
                let back = device.download_polars(&device.upload_polars(&column).unwrap()).unwrap();
                assert_same_series(&back, column.as_materialized_series());
            }
        }
    });
}

#[test]
fn random_frames_come_back() {
    on_each_device(|device| for_each_seed(60, |random| check(device, &frames::frame(random))));
}

fn check(device: &Device, frame: &DataFrame) {
    let _note = on_failure(format!("in a frame of {:?}", frame.schema()));
    let table = device.upload_polars(frame).unwrap();
    let back = device.download_polars(&table).unwrap();
    assert_same_frame(&back, frame);
    for (back, source) in back.columns().iter().zip(frame.columns()) {
        assert_works_like(back.as_materialized_series(), source.as_materialized_series());
    }

    let merged = device.upload_polars_merged(frame).unwrap();
    let unpinned = DownloadOptions::new().pinned(false);
    let back = device.download_polars_with(&merged, &unpinned).unwrap();
    assert_same_frame(&back, frame);
    assert!(back.columns().iter().all(|column| column.n_chunks() == 1));
    assert_same_table(frame, &[device.download(&merged).unwrap()]);

    for series in frame.columns().iter().map(Column::as_materialized_series) {
        let resident = device.upload_polars(series).unwrap();
        assert_same_series(&device.download_polars(&resident).unwrap(), series);
    }

    let batches = device.download(&table).unwrap();
    assert_same_table(frame, &batches);
    let through_arrow = device.download_polars(&device.upload(&batches).unwrap());
    if frame.columns().iter().any(|column| dtypes::holds(column.dtype(), DataType::is_extension)) {
        let error = through_arrow.unwrap_err().to_string();
        return assert!(error.contains("example.tagged"), "{error}");
    }
    let through_arrow = through_arrow.unwrap();
    assert_same_table(&through_arrow, &batches);
    assert_eq!(through_arrow.dtypes(), frame.dtypes());
}

fn assert_works_like(back: &Series, source: &Series) {
    let (actual, expected) = (results(back, source), results(source, source));
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(&expected) {
        assert_same_series(actual, expected);
    }
}

/// Returns the result of every Polars operation that suits the series' dtype.
fn results(series: &Series, other: &Series) -> Vec<Series> {
    let mask: BooleanChunked = (0..series.len()).map(|row| row % 3 != 1).collect();
    let mut stacked = frame_of(series.clone()).vstack(&frame_of(other.clone())).unwrap();
    let mut results = vec![
        series.filter(&mask).unwrap(),
        series.slice(1, 70),
        series.is_null().into_series(),
        stacked.rechunk_mut().columns()[0].as_materialized_series().clone(),
    ];
    match series.dtype() {
        DataType::List(_) | DataType::Array(_, 1..) => {
            let options = ExplodeOptions { empty_as_null: true, keep_nulls: true };
            results.push(series.explode(options).unwrap());
        }
        DataType::Struct(_) => results.extend(series.struct_().unwrap().fields_as_series()),
        DataType::Array(..) | DataType::Extension(..) | DataType::BinaryOffset => {}
        dtype => {
            results.push(series.sort(SortOptions::new().with_maintain_order(true)).unwrap());
            if !dtype.is_temporal() && !dtype.is_binary() {
                results.push(series.cast(&DataType::String).unwrap());
            }
        }
    }
    results
}
