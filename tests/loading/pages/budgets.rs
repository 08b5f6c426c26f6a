//! Memory, and failures of the device.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use pinframe::arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use pinframe::testing::Fault;
use pinframe::{Error, Loader};

use super::parquet_files::write;
use super::{Way, assert_same_values, load, load_batches, on_device};
use crate::files::table;
use crate::lingering::with_device;
use crate::support::MIB;
use crate::support::oracle::assert_same_batch;
use crate::support::rig::standard;
use crate::support::samples::batch_of;
use crate::support::seeds::on_failure;

/// One row group with Snappy, in plain pages of this many rows.
fn in_pages_of(table: &RecordBatch, rows: usize) -> Vec<u8> {
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_dictionary_enabled(false);
    write(
        table,
        properties.set_data_page_row_count_limit(rows).set_data_page_size_limit(usize::MAX).build(),
    )
}

#[test]
fn a_row_group_far_larger_than_the_budget_loads_in_batches() {
    let source = table(400_000);
    with_device(standard().device_budget(2 * MIB), |device, _| {
        let (batches, way) =
            load_batches(device, Loader::bytes(in_pages_of(&source, 1024)), &on_device());
        let batches = batches.unwrap();
        assert_same_values(&batches, &source);
        assert_eq!(way, Way::Device);
        assert!((50..120).contains(&batches.len()), "{} batches", batches.len());
    });
}

#[test]
fn the_host_takes_pages_that_outgrow_the_budget() {
    let source = table(400_000);
    with_device(standard().device_budget(2 * MIB), |device, _| {
        let (batches, way) =
            load_batches(device, Loader::bytes(in_pages_of(&source, usize::MAX)), &on_device());
        assert_same_values(&batches.unwrap(), &source);
        assert_eq!(way, Way::Host);
    });
}

#[test]
fn the_host_goes_on_from_a_batch_whose_text_does_not_fit() {
    // The footer tells only the average length, and one long entry fills the last rows.
    let long = "x".repeat(3000);
    let text = StringArray::from_iter_values(
        (0..200_000).map(|row| if row < 198_000 { "y" } else { &long }),
    );
    let source = batch_of([Arc::new(text) as ArrayRef]);
    with_device(standard().device_budget(2 * MIB), |device, _| {
        let (batches, way) =
            load_batches(device, Loader::bytes(write(&source, Default::default())), &on_device());
        assert_same_values(&batches.unwrap(), &source);
        assert_eq!(way, Way::Both);
    });
}

#[test]
fn columns_of_fixed_width_are_decoded_into_their_final_place() {
    let numbers = Int64Array::from_iter((0..MIB as i64).map(|row| (row % 9 != 0).then_some(row)));
    let source = batch_of([Arc::new(numbers) as ArrayRef]);
    with_device(standard(), |device, _| {
        let options = on_device().batch_bytes(MIB / 8);
        let loaded = device
            .load(Loader::bytes(in_pages_of(&source, 1024)).open().unwrap(), &options)
            .unwrap();
        // Joining the batches would take the column's 8 MiB twice.
        assert!(device.statistics().device.peak < 11 * MIB, "{:?}", device.statistics().device);
        assert_same_batch(&device.download(&loaded).unwrap(), &source);
    });
}

#[test]
fn dropping_the_batches_gives_their_memory_back() {
    let file = in_pages_of(&table(100_000), 1024);
    with_device(standard(), |device, _| {
        for taken in 0..4 {
            let options = on_device().batch_bytes(100_000).prefetch(5);
            let batches =
                device.load_batches(Loader::bytes(file.clone()).open().unwrap(), &options).unwrap();
            assert_eq!(batches.take(taken).map(Result::unwrap).count(), taken);
            // Kernels that were under way keep their memory until they end.
            let is_free = |_| {
                thread::sleep(Duration::from_millis(5));
                device.statistics().device.used == 0
            };
            assert!((0..2000).any(is_free));
        }
    });
}

#[test]
fn any_driver_call_may_fail_and_the_next_load_works() {
    let source = table(3000);
    let file = in_pages_of(&source, 1024);
    let options = on_device().batch_bytes(40_000);
    with_device(standard(), |device, strict| {
        let load = || load(device, Loader::bytes(file.clone()), &options);
        let mut by_host = 0;
        // Polling adds calls, so the last ones differ from run to run.
        for call in 0..250 {
            let _note = on_failure(format!("at call {call}"));
            strict.fail_nth(call, Fault::Transient);
            match load() {
                (Ok(loaded), way) => {
                    assert_same_batch(&loaded, &source);
                    by_host += usize::from(way == Way::Host);
                }
                (Err(error), _) => assert!(matches!(error, Error::Driver { .. }), "{error}"),
            }
            strict.clear_faults();
        }
        assert!(by_host > 20, "{by_host}");
        assert_eq!(load().1, Way::Device);
    });
}
