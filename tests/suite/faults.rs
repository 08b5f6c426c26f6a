//! A failure at each driver call in turn: nothing leaks, no input changes, the next transfer works.

use std::sync::Barrier;
use std::thread;

use arrow_array::RecordBatch;
use arrow_schema::DataType;
use pinframe::testing::{Call, Fault, Strict};
use pinframe::{Device, DeviceBatch, DeviceBuilder, Error, MemoryKind, Result};

use crate::support::oracle::{assert_same_array, assert_same_batch};
use crate::support::rig::{assert_clean, miniature, standard, with_device, with_driver};
use crate::support::samples::{
    batch_of, integers, round_trip, round_trip_batch, schema_of, to_ordinary_memory,
};
use crate::support::seeds::{first_seed, on_failure, seeded};
use crate::support::{MIB, arrays};

/// On a miniature device: a few extents of several pieces, and a shared block.
fn sample() -> RecordBatch {
    let strings = DataType::new_list(DataType::Utf8, true);
    let schema = schema_of([DataType::Boolean, DataType::Float64, strings]);
    arrays::batch(&mut seeded(5), &schema, 150)
}

/// Calls `attempt` with 0, 1, 2... until it says that its fault was never reached.
fn at_each_call(fault: Fault, mut attempt: impl FnMut(u64) -> bool) {
    let calls = (0..).take_while(|&call| {
        let _note = on_failure(format!("{fault:?} at call {call}"));
        attempt(call)
    });
    assert_ne!(calls.count(), 0, "no fault was injected");
}

/// Runs `operation` with a fault at its nth call. Also says whether the fault was reached.
fn inject<T>(strict: &Strict, n: u64, fault: Fault, operation: impl FnOnce() -> T) -> (T, bool) {
    let injected = strict.faults_injected();
    strict.fail_nth(n, fault);
    let outcome = operation();
    strict.clear_faults();
    (outcome, strict.faults_injected() > injected)
}

#[track_caller]
fn assert_caused_by(error: &Error, fault: Fault) {
    let expected = match fault {
        Fault::Fatal => matches!(error, Error::DeviceLost { .. }),
        Fault::OutOfMemory => matches!(error, Error::OutOfMemory { .. } | Error::Driver { .. }),
        _ => matches!(error, Error::Driver { .. }),
    };
    assert!(expected, "{error:?}");
}

/// The same rows in each place that an operation can start from.
struct Inputs {
    ordinary: RecordBatch,
    pinned: RecordBatch,
    resident: DeviceBatch,
}

impl Inputs {
    fn on(device: &Device, ordinary: RecordBatch) -> Self {
        let resident = device.upload(&ordinary).unwrap();
        let pinned = device.download(&resident).unwrap();
        Self { ordinary, pinned, resident }
    }
}

/// What an operation made, for checking once the faults are over.
enum Made {
    OnDevice(DeviceBatch),
    OnHost(RecordBatch),
    Nothing,
}

type Operation = fn(&Device, &Inputs) -> Result<Made>;

fn upload(device: &Device, inputs: &Inputs) -> Result<Made> {
    device.upload(&inputs.ordinary).map(Made::OnDevice)
}

fn upload_pinned(device: &Device, inputs: &Inputs) -> Result<Made> {
    device.upload(&inputs.pinned).map(Made::OnDevice)
}

fn download(device: &Device, inputs: &Inputs) -> Result<Made> {
    device.download(&inputs.resident).map(Made::OnHost)
}

fn download_ordinary(device: &Device, inputs: &Inputs) -> Result<Made> {
    let result = device.download_with(&inputs.resident, &to_ordinary_memory());
    result.map(Made::OnHost)
}

fn reserve(device: &Device, _: &Inputs) -> Result<Made> {
    device.reserve(MemoryKind::Device, 4 * MIB)?;
    device.reserve(MemoryKind::Pinned, 4 * MIB)?;
    Ok(Made::Nothing)
}

fn reserve_and_trim(device: &Device, inputs: &Inputs) -> Result<Made> {
    reserve(device, inputs)?;
    device.trim().map(|()| Made::Nothing)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pools {
    Cold,
    Warm,
}

const CONDITIONS: [(Pools, Fault); 3] = [
    (Pools::Cold, Fault::Transient),
    (Pools::Cold, Fault::OutOfMemory),
    (Pools::Warm, Fault::Transient),
];

/// Empties the pools. After a refusal they stop asking to pin for a while, unless a reserve works.
fn cool_down(device: &Device) {
    device.trim().unwrap();
    device.reserve(MemoryKind::Pinned, 2 * MIB).unwrap();
    device.trim().unwrap();
}

/// Fails each call of `operation` in turn, on one device that must get over every failure.
fn recovers(builder: DeviceBuilder, strict: Strict, operation: Operation) {
    let expected = sample();
    with_driver(builder, strict, |device, strict| {
        let inputs = Inputs::on(device, sample());
        let check = |made| match made {
            Made::OnDevice(batch) => {
                assert_same_batch(&device.download(&batch).unwrap(), &expected)
            }
            Made::OnHost(batch) => assert_same_batch(&batch, &expected),
            Made::Nothing => {}
        };
        let used = || {
            let statistics = device.statistics();
            (statistics.device.used, statistics.host.used)
        };
        device.trim().unwrap();
        let (used_before, live_before) = (used(), strict.live());
        for (pools, fault) in CONDITIONS {
            let _note = on_failure(format!("{pools:?} pools"));
            at_each_call(fault, |call| {
                if pools == Pools::Warm {
                    operation(device, &inputs).unwrap();
                }
                let (outcome, reached) = inject(strict, call, fault, || operation(device, &inputs));
                match outcome {
                    // A refused pin or a failed free need not fail the operation.
                    Ok(made) => check(made),
                    Err(error) => assert_caused_by(&error, fault),
                }
                assert_eq!(used(), used_before);
                check(operation(device, &inputs).unwrap());

                cool_down(device);
                assert_eq!(strict.live().allocations, live_before.allocations);
                assert_eq!(strict.live().pinned_regions, live_before.pinned_regions);
                assert_eq!(strict.violations(), Vec::<String>::new());
                reached
            });
        }
        assert_same_batch(&inputs.ordinary, &expected);
        assert_same_batch(&inputs.pinned, &expected);
        check(Made::OnDevice(inputs.resident));
    });
}

fn recovers_small_and_in_bulk(operation: Operation) {
    recovers(standard(), Strict::new(), operation);
    recovers(miniature(), Strict::new(), operation);
}

#[test]
fn in_an_upload() {
    recovers_small_and_in_bulk(upload);
}

#[test]
fn in_an_upload_from_pinned_memory() {
    recovers_small_and_in_bulk(upload_pinned);
}

#[test]
fn in_a_download() {
    recovers_small_and_in_bulk(download);
}

#[test]
fn in_a_download_to_ordinary_memory() {
    recovers_small_and_in_bulk(download_ordinary);
}

/// Earlier copies are still running when a later call fails, and their memory must stay theirs.
#[test]
fn with_copies_in_flight() {
    for operation in [upload, download] {
        recovers(miniature(), Strict::with_delays(first_seed()), operation);
    }
}

/// A cold download this large pins its second region while it fills the first.
#[test]
fn between_the_regions_of_a_large_download() {
    let column = integers(1, 64 * MIB);
    let source = batch_of([column.clone(), column]);
    with_device(standard(), |device, strict| {
        let resident = device.upload(&source).unwrap();
        let ring = device.statistics().host.used;
        for call in 0..6 {
            let _note = on_failure(format!("at call {call}"));
            let (outcome, reached) =
                inject(strict, call, Fault::Transient, || device.download(&resident));
            assert!(reached);
            match outcome {
                Ok(back) => assert_same_batch(&back, &source),
                Err(error) => assert_caused_by(&error, Fault::Transient),
            }
            cool_down(device);
            let host = device.statistics().host;
            assert_eq!((host.used, host.cached), (ring, 0));
        }
        assert_same_batch(&device.download(&resident).unwrap(), &source);
    });
}

#[test]
fn in_reserve_and_trim() {
    recovers(standard(), Strict::new(), reserve_and_trim);
}

/// Events and other things made on first use are made only by a device's first transfers.
#[test]
fn in_building_a_device_and_its_first_round_trip() {
    let source = integers(1, 2_000);
    for fault in [Fault::Transient, Fault::Fatal] {
        for builder in [standard().staging_bytes(2 * MIB), miniature()] {
            at_each_call(fault, |call| {
                let strict = Strict::new();
                let mut built = None;
                let (outcome, reached) = inject(&strict, call, fault, || {
                    let device = built.insert(builder.clone().streams(2).strict(&strict).build()?);
                    device.download(&device.upload(&source)?)
                });
                match outcome {
                    Ok(back) => assert_same_array(&back, &source),
                    Err(error) => assert_caused_by(&error, fault),
                }
                if let (Some(device), Fault::Transient) = (&built, fault) {
                    round_trip(device, &strict, &source);
                }
                drop(built);
                assert_clean(&strict);
                reached
            });
        }
    }
}

#[test]
fn a_failed_copy_is_never_taken_for_a_success() {
    let source = sample();
    for builder in [standard(), miniature()] {
        with_device(builder, |device, strict| {
            let resident = device.upload(&source).unwrap();
            let before = device.statistics();
            strict.fail_every(Call::CopyToDevice, Fault::Transient);
            strict.fail_every(Call::CopyToHost, Fault::Transient);
            assert_caused_by(&device.upload(&source).unwrap_err(), Fault::Transient);
            assert_caused_by(&device.download(&resident).unwrap_err(), Fault::Transient);
            assert_eq!(device.statistics().uploads.transfers, before.uploads.transfers);
            assert_eq!(device.statistics().downloads.bytes(), 0);
            strict.clear_faults();
            round_trip_batch(device, strict, &source);
        });
    }
}

#[test]
fn a_device_that_ran_out_of_memory_works_when_there_is_some_again() {
    with_device(standard(), |device, strict| {
        for bytes in [1_024, 4 * MIB] {
            let source = integers(1, bytes);
            device.trim().unwrap();
            strict.fail_every(Call::Allocate, Fault::OutOfMemory);
            let error = device.upload(&source).unwrap_err();
            let Error::OutOfMemory { memory, asked, .. } = error else {
                panic!("{error:?}");
            };
            assert_eq!((memory, asked), (MemoryKind::Device, bytes));
            strict.clear_faults();
            round_trip(device, strict, &source);
        }
    });
}

#[test]
fn a_fatal_error_reaches_both_waiters_and_every_later_call() {
    let source = integers(1, 20_000);
    for calls_before in [0, 7, 40, 200] {
        let strict = Strict::with_delays(first_seed() + calls_before);
        with_driver(miniature(), strict, |device, strict| {
            let resident = device.upload(&source).unwrap();
            let earlier_result = device.download(&resident).unwrap();
            strict.fail_nth(calls_before, Fault::Fatal);

            let start = Barrier::new(2);
            let first_error = |transfer: &dyn Fn() -> Result<()>| {
                start.wait();
                (0..1_000).find_map(|_| transfer().err()).expect("an error")
            };
            let waiters = thread::scope(|scope| {
                let up = scope.spawn(|| first_error(&|| device.upload(&source).map(drop)));
                let down = scope.spawn(|| first_error(&|| device.download(&resident).map(drop)));
                [up.join().unwrap(), down.join().unwrap()]
            });
            let later = [
                device.upload(&integers(2, 8)).unwrap_err(),
                device.download(&resident).unwrap_err(),
                device.reserve(MemoryKind::Device, MIB).unwrap_err(),
            ];
            for error in waiters.iter().chain(&later) {
                assert_caused_by(error, Fault::Fatal);
            }
            assert_same_array(&earlier_result, &source);
        });
    }
}
