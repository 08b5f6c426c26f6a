//! Parquet's pages on the device, against the host's decoder. On the host device the kernels' twins run.

mod budgets;
mod damage;
mod datasets;
mod parquet_files;
mod snappy;
mod values;

use pinframe::arrow_array::RecordBatch;
use pinframe::{Decoder, Device, LoadOptions, Loader, Result};

use crate::support::oracle::{Keys, assert_same_batch, compare_rows};

fn on_device() -> LoadOptions {
    LoadOptions::new().decoder(Decoder::Device)
}

/// Who decoded the bytes of some loads.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Device,
    Host,
    Both,
}

fn way_of<T>(device: &Device, loads: impl FnOnce() -> T) -> (T, Way) {
    let before = device.statistics();
    let outcome = loads();
    let after = device.statistics();
    let on_device = after.bytes_decoded_on_device > before.bytes_decoded_on_device;
    let on_host = after.bytes_decoded_on_host > before.bytes_decoded_on_host;
    let way = match (on_device, on_host) {
        (true, false) => Way::Device,
        (true, true) => Way::Both,
        (false, _) => Way::Host,
    };
    (outcome, way)
}

fn load(device: &Device, loader: Loader, options: &LoadOptions) -> (Result<RecordBatch>, Way) {
    way_of(device, || device.download(&device.load(loader.open()?, options)?))
}

fn load_batches(
    device: &Device,
    loader: Loader,
    options: &LoadOptions,
) -> (Result<Vec<RecordBatch>>, Way) {
    way_of(device, || {
        device.load_batches(loader.open()?, options)?.map(|it| device.download(&it?)).collect()
    })
}

/// Checks that both kinds of load give what the host's decoder gives, and go this way. Returns that table.
#[track_caller]
fn assert_same_as_host(
    device: &Device,
    loader: impl Fn() -> Loader,
    options: &LoadOptions,
    way: Way,
) -> RecordBatch {
    let (expected, by_host) = load(device, loader(), &options.clone().decoder(Decoder::Host));
    let expected = expected.unwrap();
    assert_eq!(by_host, Way::Host);

    let (whole, by) = load(device, loader(), options);
    assert_same_batch(&whole.unwrap(), &expected);
    assert_eq!(by, way, "whole");
    let (batches, by) = load_batches(device, loader(), options);
    assert_same_values(&batches.unwrap(), &expected);
    assert_eq!(by, way, "in batches");
    expected
}

/// A batch has only the categories of its own row groups, so its keys may differ.
#[track_caller]
fn assert_same_values(batches: &[RecordBatch], expected: &RecordBatch) {
    let mut rows = 0;
    for batch in batches {
        assert_eq!(batch.schema(), expected.schema());
        for (column, expected) in
            batch.columns().iter().zip(expected.slice(rows, batch.num_rows()).columns())
        {
            column.to_data().validate_full().unwrap();
            compare_rows(Keys::LookedUp, &column.to_data(), &expected.to_data()).unwrap();
        }
        rows += batch.num_rows();
    }
    assert_eq!(rows, expected.num_rows());
}
