//! Seeded mixes of calls, cancellations and failures, on a driver that delays at random.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use arrow_array::{BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use futures::executor::block_on_stream;
use futures::stream;
use pinframe::testing::{Eagerness, Fault, Strict};
use pinframe::{Device, DeviceBatch, Error, ErrorKind, Result, Spillable, Transfer, WhenShort};
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::support::narrow::{packing, small_integers};
use crate::support::oracle::assert_same_batch;
use crate::support::rig::{miniature, standard};
use crate::support::samples::{batch_of, integers, nullable_integers, to_ordinary_memory};
use crate::support::seeds::{Random, for_each_seed, seeded};
use crate::support::watch::{await_rest, owning_device, used};
use crate::support::{KIB, MIB, PATIENTLY};

const THREADS: u64 = 4;
const ROUNDS: usize = 20;

/// The transfer's result, or nothing where it is dropped on its way.
fn or_cancel<T: Send + 'static>(random: &mut Random, transfer: Transfer<T>) -> Result<Option<T>> {
    if random.random_bool(0.8) {
        return transfer.wait().map(Some);
    }
    thread::sleep(Duration::from_micros(random.random_range(0..600)));
    Ok(None)
}

fn round(device: &Device, random: &mut Random, whole: &RecordBatch) -> Result<()> {
    let most = whole.num_rows() >> random.random_range(1..8);
    let mut expected = whole.slice(random.random_range(0..most), random.random_range(1..most));
    if random.random_bool(0.15) {
        let uploads = device.upload_stream_async(stream::repeat(expected.clone())).in_flight(2);
        let back = block_on_stream(device.download_stream_async(uploads).in_flight(2));
        return back
            .take(2)
            .try_for_each(|back| back.map(|back| assert_same_batch(&back, &expected)));
    }
    let Some(mut resident) = or_cancel(random, device.upload_async(&expected))? else {
        return Ok(());
    };
    if random.random_bool(0.3) {
        let mask: BooleanArray =
            (0..expected.num_rows()).map(|_| Some(random.random::<bool>())).collect();
        let filter = device.filter_async(&resident, &device.upload(&mask)?);
        let Some(kept) = or_cancel(random, filter)? else { return Ok(()) };
        (resident, expected) = (kept, filter_record_batch(&expected, &mask).unwrap());
    }
    let options = to_ordinary_memory().pinned(random.random());
    let download = device.download_with_async(&resident, &options);
    drop(resident);
    or_cancel(random, download)?.inspect(|back| assert_same_batch(back, &expected));
    Ok(())
}

/// A spillable table that any thread may replace, and the rows that it holds.
type Shared = (Mutex<Spillable<DeviceBatch>>, RecordBatch);

fn spilling_round(device: &Device, random: &mut Random, tables: &[Shared]) -> Result<()> {
    let (place, expected) = tables.choose(random).unwrap();
    if random.random_bool(0.25) {
        if let Some(resident) = or_cancel(random, device.upload_async(expected))? {
            *place.lock().unwrap() = device.spillable(resident)?;
        }
        return Ok(());
    }
    let table = place.lock().unwrap().clone();
    let read = device.spawn(move |device| device.download(&*table.get(device)?));
    or_cancel(random, read)?.inspect(|back| assert_same_batch(back, expected));
    Ok(())
}

fn is_lost(error: &Error, faults: &[Fault]) -> bool {
    faults.contains(&Fault::Fatal) && error.kind() == ErrorKind::DeviceLost
}

/// The first thread injects one of `faults` before each of its rounds.
fn mix(
    device: &Device,
    strict: &Strict,
    seed: u64,
    faults: &[Fault],
    round: &(impl Fn(&Device, &mut Random) -> Result<()> + Sync),
) {
    let work = |index: u64| {
        let random = &mut seeded(seed.wrapping_add(index));
        for _ in 0..ROUNDS {
            if let Some(&fault) = faults.choose(random).filter(|_| index == 0) {
                strict.fail_nth(random.random_range(3..150), fault);
            }
            let wait = WhenShort::WaitFor(Duration::from_millis(20));
            let device = device.when_short(*[WhenShort::Fail, wait].choose(random).unwrap());
            if let Err(error) = round(&device, random) {
                let is_lost = is_lost(&error, faults);
                // The largest filters cannot fit beside their inputs.
                let is_short = matches!(error, Error::OutOfMemory { .. });
                assert!(is_lost || is_short || error.kind() == ErrorKind::Retry, "{error:?}");
            }
        }
    };
    thread::scope(|scope| (0..THREADS).for_each(|index| _ = scope.spawn(move || work(index))));
    strict.clear_faults();
}

fn stress(cases: u64, faults: &'static [Fault]) {
    for_each_seed(cases, |random| {
        let seed = random.random();
        let narrow = batch_of([small_integers(seed, MIB), integers(seed, MIB)]);
        let eagerness = *[Eagerness::Always, Eagerness::Measured].choose(random).unwrap();
        let sizes = [
            (packing(eagerness).device_budget(3 * MIB), narrow),
            (miniature().device_budget(96 * KIB), nullable_integers(2, 4 * KIB)),
            (
                standard().device_budget(4 * MIB).host_budget(14 * MIB),
                batch_of([integers(seed, 6 * MIB)]),
            ),
        ];
        for (builder, whole) in sizes {
            owning_device(builder, Strict::with_delays(seed), move |device, strict| {
                let at_rest = used(&device);
                mix(&device, strict, seed, faults, &|device, random| round(device, random, &whole));
                await_rest(&device, at_rest);
                if !faults.contains(&Fault::Fatal) {
                    let rows = whole.slice(0, KIB);
                    let device = device.when_short(PATIENTLY);
                    assert_same_batch(
                        &device.download(&device.upload(&rows).unwrap()).unwrap(),
                        &rows,
                    );
                }
            });
        }
    });
}

/// Eight tables share a budget that holds three.
fn stress_spilling(cases: u64, faults: &'static [Fault]) {
    for_each_seed(cases, |random| {
        let seed: u64 = random.random();
        for (builder, bytes) in [(miniature(), 16 * KIB), (standard(), MIB)] {
            let budget = 7 * bytes / 2;
            let builder = builder.device_budget(budget);
            owning_device(builder, Strict::with_delays(seed), move |device, strict| {
                let (at_rest, device) = (used(&device), device.when_short(PATIENTLY));
                let tables = [0, 1, 2, 3, 4, 5, 6, 7].map(|index| {
                    let rows = batch_of([integers(seed.wrapping_add(index), bytes)]);
                    (Mutex::new(device.spillable(device.upload(&rows).unwrap()).unwrap()), rows)
                });
                mix(&device, strict, seed, faults, &|it, random| {
                    spilling_round(it, random, &tables)
                });
                for (table, expected) in tables {
                    let table = table.into_inner().unwrap();
                    match table.get(&device).and_then(|table| device.download(&*table)) {
                        Ok(back) => assert_same_batch(&back, &expected),
                        Err(error) => assert!(is_lost(&error, faults), "{error:?}"),
                    }
                }
                assert!(device.statistics().device.peak <= budget);
                await_rest(&device, at_rest);
            });
        }
    });
}

#[test]
fn with_cancellations() {
    stress(3, &[]);
}

#[test]
fn with_cancellations_and_passing_failures() {
    stress(5, &[Fault::Transient, Fault::OutOfMemory]);
}

#[test]
fn with_cancellations_and_a_lost_device() {
    stress(5, &[Fault::Transient, Fault::OutOfMemory, Fault::Fatal]);
}

#[test]
fn spilling_loses_no_table_to_cancellations_and_passing_failures() {
    stress_spilling(5, &[Fault::Transient, Fault::OutOfMemory]);
}

#[test]
fn spilling_neither_hangs_nor_leaks_on_a_lost_device() {
    stress_spilling(5, &[Fault::Transient, Fault::OutOfMemory, Fault::Fatal]);
}
