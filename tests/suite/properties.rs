//! Random schemas, values and slices come back bit for bit, by every route.

use arrow_array::RecordBatch;
use pinframe::testing::Strict;
use pinframe::{Device, DeviceBuilder, DownloadOptions};
use rand::Rng;

use crate::support::arrays::{self, row_count, window};
use crate::support::image::{assert_holds, assert_holds_batch, assert_holds_batches};
use crate::support::oracle::{assert_same_array, assert_same_batch, assert_same_batches};
use crate::support::rig::{defaults, miniature, standard, with_device, with_driver};
use crate::support::samples::{batch_of, integers, round_trip_batch};
use crate::support::seeds::{Random, first_seed, for_each_seed};
use crate::support::{KIB, schemas};

const MOST_ROWS: usize = 300;

type Property = fn(&mut Random, &Device, &Strict);

fn check(builder: DeviceBuilder, cases: u64, property: Property) {
    with_device(builder, |device, strict| check_on(device, strict, cases, property));
}

fn check_with_delays(builder: DeviceBuilder, cases: u64, property: Property) {
    let strict = Strict::with_delays(first_seed());
    with_driver(builder, strict, |device, strict| check_on(device, strict, cases, property));
}

fn check_on(device: &Device, strict: &Strict, cases: u64, property: Property) {
    for_each_seed(cases, |random| {
        property(random, device, strict);
        assert_eq!(strict.violations(), Vec::<String>::new());
        assert_eq!(device.statistics().device.used, 0);
    });
}

fn random_batch(random: &mut Random) -> RecordBatch {
    let schema = schemas::schema(random, MOST_ROWS);
    let rows = row_count(random, MOST_ROWS);
    arrays::batch(random, &schema, rows)
}

fn either_memory(random: &mut Random) -> DownloadOptions {
    DownloadOptions::new().pinned(random.random())
}

fn an_array_comes_back(random: &mut Random, device: &Device, strict: &Strict) {
    let field = schemas::field(random, MOST_ROWS);
    let rows = row_count(random, MOST_ROWS);
    let source = arrays::column(random, &field, rows);
    let resident = device.upload(&source).unwrap();
    assert_holds(strict, &resident, &source);
    let back = device.download_with(&resident, &either_memory(random));
    assert_same_array(&back.unwrap(), &source);
}

fn a_batch_comes_back(random: &mut Random, device: &Device, strict: &Strict) {
    let source = random_batch(random);
    let resident = device.upload(&source).unwrap();
    assert_holds_batch(strict, &resident, &source);
    let back = device.download_with(&resident, &either_memory(random));
    assert_same_batch(&back.unwrap(), &source);
}

/// Some batches are slices of one parent, so they share its buffers and dictionaries.
fn several_batches_come_back(random: &mut Random, device: &Device, strict: &Strict) {
    let parent = random_batch(random);
    let sources: Vec<_> = (0..random.random_range(1..=4))
        .map(|_| {
            let (start, rows) = window(random, parent.num_rows());
            match random.random() {
                true => parent.slice(start, rows),
                false => arrays::batch(random, parent.schema_ref(), rows),
            }
        })
        .collect();
    let table = device.upload(&sources).unwrap();
    assert_holds_batches(strict, table.batches(), &sources);
    let back = device.download_with(&table, &either_memory(random));
    assert_same_batches(&back.unwrap(), &sources);
}

/// Pinned sources take another path up, and a slice of one ends amid live bytes, not padding.
fn a_result_goes_back_up(random: &mut Random, device: &Device, strict: &Strict) {
    let source = random_batch(random);
    let resident = device.upload(&source).unwrap();
    let result = device.download_with(&resident, &either_memory(random));
    let result = result.unwrap();
    round_trip_batch(device, strict, &result);

    let (start, rows) = window(random, source.num_rows());
    let back = round_trip_batch(device, strict, &result.slice(start, rows));
    assert_same_batch(&back, &source.slice(start, rows));
    assert_same_batch(&result, &source);
}

/// Neighbours in one block come down without each other, in any order and more than once.
fn a_projection_comes_back(random: &mut Random, device: &Device, _: &Strict) {
    let source = random_batch(random);
    let columns = source.num_columns();
    let indices: Vec<_> =
        (0..random.random_range(0..=columns)).map(|_| random.random_range(0..columns)).collect();
    let resident = device.upload(&source).unwrap().project(&indices).unwrap();
    let back = device.download_with(&resident, &either_memory(random));
    assert_same_batch(&back.unwrap(), &source.project(&indices).unwrap());
}

/// Enough data to leave the caller's thread at the default thresholds.
fn a_large_batch_comes_back(random: &mut Random, device: &Device, strict: &Strict) {
    let rows = random.random_range(20_000..30_000);
    let field = schemas::field(random, rows);
    let column = arrays::column(random, &field, rows);
    let ballast = (0..8).map(|_| integers(random.random(), rows * 8));
    let source = batch_of(ballast.chain([column]));
    let back = round_trip_batch(device, strict, &source);
    let (start, rows) = window(random, source.num_rows());
    round_trip_batch(device, strict, &back.slice(start, rows));
}

fn any_property(random: &mut Random, device: &Device, strict: &Strict) {
    let properties = [
        an_array_comes_back,
        a_batch_comes_back,
        several_batches_come_back,
        a_result_goes_back_up,
        a_projection_comes_back,
    ];
    properties[random.random_range(0..properties.len())](random, device, strict);
}

#[test]
fn arrays() {
    check(standard(), 400, an_array_comes_back);
}

#[test]
fn arrays_in_bulk() {
    check(miniature(), 400, an_array_comes_back);
}

#[test]
fn batches() {
    check(standard(), 100, a_batch_comes_back);
}

#[test]
fn batches_in_bulk() {
    check(miniature(), 100, a_batch_comes_back);
}

#[test]
fn several_batches() {
    check(standard(), 60, several_batches_come_back);
}

#[test]
fn several_batches_in_bulk() {
    check(miniature(), 60, several_batches_come_back);
}

#[test]
fn results_sent_back() {
    check(standard(), 60, a_result_goes_back_up);
}

#[test]
fn results_sent_back_in_bulk() {
    check(miniature(), 60, a_result_goes_back_up);
}

#[test]
fn projections() {
    check(standard(), 60, a_projection_comes_back);
}

#[test]
fn projections_in_bulk() {
    check(miniature(), 60, a_projection_comes_back);
}

#[test]
fn large_batches_with_every_default() {
    check(defaults(), 8, a_large_batch_comes_back);
}

#[test]
fn with_delayed_streams() {
    check_with_delays(standard(), 40, any_property);
}

#[test]
fn with_delayed_streams_in_bulk() {
    check_with_delays(miniature().streams(3).threads(3), 40, any_property);
}

#[test]
fn with_one_stream_and_one_thread() {
    check(miniature().streams(1).threads(1), 40, any_property);
}

#[test]
fn with_no_pinned_memory() {
    check(miniature().pinned_budget(0), 40, any_property);
}

#[test]
fn with_little_pinned_memory() {
    check(miniature().pinned_budget(96 * KIB), 40, any_property);
}
