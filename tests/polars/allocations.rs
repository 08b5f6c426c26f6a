//! No conversion allocates in proportion to the rows.

use pinframe::Device;
use polars::prelude::*;

use crate::heap::{self, allocated_by};
use crate::support::frames::{self, frame_of};
use crate::support::seeds::seeded;
use crate::support::{dtypes, rig};

fn alone(test: impl FnOnce(&Device)) {
    // This device has no strict driver, whose records would be counted too.
    heap::alone(|| test(&rig::standard().build().unwrap()));
}

/// Returns the bytes that two round trips with warm pools allocate: one as a table, one as a batch.
fn cost(device: &Device, frame: &DataFrame) -> usize {
    let round_trips = || {
        device.download_polars(&device.upload_polars(frame).unwrap()).unwrap();
        device.download_polars(&device.upload_polars_merged(frame).unwrap()).unwrap();
    };
    let once = || allocated_by(round_trips).1.total;
    once().min(once())
}

/// Returns every leaf, and every container of the leaves that Polars itself would scan or rebuild.
fn subjects() -> Vec<DataType> {
    let scanned = [DataType::Time, DataType::String, dtypes::enumeration(dtypes::CATEGORIES)];
    dtypes::leaves().into_iter().chain(scanned.iter().flat_map(dtypes::containers_of)).collect()
}

#[test]
fn no_dtype_costs_even_a_bitmap() {
    const ROWS: usize = 1 << 18;
    alone(|device| {
        for dtype in subjects() {
            // There are several chunks, so that some have nulls.
            let few = frames::series(&mut seeded(0), &dtype, &[32; 8]).rechunk();
            let mut many = few.clone();
            while many.len() < ROWS {
                many = many.clone().append(&many).unwrap().rechunk();
            }
            for (few, many) in shapes(&few).iter().zip(&shapes(&many)) {
                // Any transfer keeps a small record of each piece that it copies.
                let records = device.upload_polars(many).unwrap().bytes() / 100;
                let (few, many) = (cost(device, few), cost(device, many));
                assert!(many < few + records + ROWS / 16, "{dtype}: {few} bytes grew to {many}");
            }
        }
    });
}

/// Returns the series whole, sliced at an odd bit, and in two such slices.
fn shapes(series: &Series) -> [DataFrame; 3] {
    let sliced = series.slice(3, series.len() / 2);
    let mut chunked = series.slice(5, sliced.len());
    chunked.append(&sliced).unwrap();
    [series.clone(), sliced, chunked].map(frame_of)
}

/// A scalar is sent as repeats of a block whose length is near the root of its rows.
#[test]
fn a_scalar_is_never_written_out() {
    alone(|device| {
        for dtype in subjects() {
            let cost = |rows| {
                let column = frames::scalar(&mut seeded(2), &dtype, rows)?;
                Some(cost(device, &frame_of(column)))
            };
            if let (Some(few), Some(many)) = (cost(1 << 14), cost(1 << 18)) {
                assert!(
                    many < 5 * few,
                    "{dtype}: {few} bytes grew to {many} for 16 times the rows"
                );
            }
        }
    });
}

#[test]
fn an_enum_that_went_through_arrow_keeps_its_keys_where_they_are() {
    const ROWS: usize = 1 << 18;
    alone(|device| {
        let dtype = dtypes::enumeration(dtypes::CATEGORIES);
        let frame = frame_of(frames::series(&mut seeded(0), &dtype, &[ROWS]));
        let batches = device.download(&device.upload_polars(&frame).unwrap()).unwrap();
        let resident = device.upload(&batches).unwrap();
        let (back, allocated) = allocated_by(|| device.download_polars(&resident).unwrap());
        assert!(allocated.total < ROWS / 4, "{allocated:?}");
        assert_eq!(back, frame);
    });
}
