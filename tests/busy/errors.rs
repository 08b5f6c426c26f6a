//! Errors say what to do, and a lost device leaves nobody waiting.

use std::error::Error as _;
use std::{io, panic, thread};

use arrow_array::{Int64Array, RecordBatch};
use arrow_schema::{ArrowError, DataType};
use pinframe::testing::{Call, Fault};
use pinframe::{Device, DeviceColumn, Error, ErrorKind, MemoryKind, Result};

use crate::support::oracle::assert_same_array;
use crate::support::rig::{miniature, standard};
use crate::support::routes::{Route, Trip};
use crate::support::samples::{batch_of, integers, round_trip};
use crate::support::watch::{await_waiters, on_device};
use crate::support::{KIB, MIB, PATIENTLY};

#[track_caller]
fn assert_kind<T>(outcome: Result<T>, kind: ErrorKind) {
    let error = outcome.err().expect("an error");
    assert_eq!(error.kind(), kind, "{error:?}");
}

#[track_caller]
fn assert_lost<T>(outcome: Result<T>) {
    let error = outcome.err().expect("an error");
    assert!(matches!(error, Error::DeviceLost { .. }), "{error:?}");
    assert_eq!(error.kind(), ErrorKind::DeviceLost);
}

#[test]
fn mistakes_are_bad_input_and_leave_the_device_healthy() {
    on_device(standard(), |device, _| {
        let batch = device.upload(&batch_of([integers(1, KIB)])).unwrap();
        let (column, bad) = (&batch.columns()[0], ErrorKind::BadInput);
        assert_kind(batch.column_by_name("missing"), bad);
        assert_kind(batch.slice(KIB, 1), bad);
        assert_kind(device.filter_async(&batch, column).wait(), bad);
        assert_kind(device.take_async(&batch, column).wait(), bad);
        assert_kind(device.cast_async(&batch, &DataType::Int8).wait(), bad);
        assert_kind(miniature().build().unwrap().download_async(&batch).wait(), bad);
        assert_kind(standard().threads(0).build(), bad);
        let broken: [Result<RecordBatch, _>; 1] = [Err(io::Error::other("truncated"))];
        assert_kind(device.upload_stream(broken).next().unwrap(), bad);
        device.health().unwrap();
    });
}

#[test]
fn a_source_that_may_recover_says_retry_and_shows_its_cause() {
    on_device(standard(), |device, _| {
        let failure = |error: ArrowError| {
            device.upload_stream([Err::<RecordBatch, _>(error)]).next().unwrap().unwrap_err()
        };
        let wrappings: [fn(io::Error) -> ArrowError; 4] = [
            ArrowError::from,
            |cause| ArrowError::ExternalError(Box::new(cause)),
            |cause| ArrowError::ExternalError(Box::new(ArrowError::from(cause))),
            |cause| io::Error::other(cause).into(),
        ];
        let (retry, bad) = (ErrorKind::Retry, ErrorKind::BadInput);
        let passing = [libc::ETIMEDOUT, libc::ECONNRESET, libc::EAGAIN, libc::EIO, libc::EMFILE];
        let codes = passing.map(|code| (code, retry));
        for (code, kind) in codes.into_iter().chain([(libc::EINVAL, bad), (libc::ENOENT, bad)]) {
            for wrap in wrappings {
                let error = failure(wrap(io::Error::from_raw_os_error(code)));
                assert_eq!(error.kind(), kind, "{error:?}");
                assert!(error.source().is_some_and(|source| source.is::<ArrowError>()));
            }
        }
        let timeout =
            failure(ArrowError::ExternalError(Box::new(io::Error::from(io::ErrorKind::TimedOut))));
        let cause = timeout.source().and_then(|arrow| arrow.source()?.downcast_ref::<io::Error>());
        assert_eq!(cause.map(io::Error::kind), Some(io::ErrorKind::TimedOut));
    });
}

#[test]
fn a_negative_index_is_said_to_be_refused() {
    on_device(standard(), |device, _| {
        let column = device.upload(&Int64Array::from(vec![-1])).unwrap();
        let message = device.take(&column, &column).unwrap_err().to_string();
        assert!(message.contains("negative"), "{message}");
    });
}

#[test]
fn a_missing_gpu_is_unavailable_and_a_panic_is_a_bug() {
    assert_kind(Device::cuda(4_096), ErrorKind::Unavailable);
    on_device(standard(), |device, _| {
        let job = device.spawn(|_| -> Result<()> { panic::resume_unwind(Box::new("on purpose")) });
        assert_kind(job.wait(), ErrorKind::Bug);
    });
}

#[test]
fn passing_failures_say_retry_and_the_retry_works() {
    on_device(standard(), |device, strict| {
        let faults = [(Call::Allocate, Fault::OutOfMemory), (Call::CopyToDevice, Fault::Transient)];
        for (call, fault) in faults {
            for source in [integers(1, KIB), integers(1, 4 * MIB)] {
                strict.fail_every(call, fault);
                assert_kind(device.upload_async(&source).wait(), ErrorKind::Retry);
                strict.clear_faults();
                device.health().unwrap();
                round_trip(device, strict, &source);
            }
        }
    });
}

#[test]
fn a_sticky_error_wakes_every_transfer() {
    on_device(standard(), |device, strict| {
        let loads = Route::ALL.map(|route| route.load(device, 1, 8 * MIB));
        let (column, source) = (device.upload(&integers(1, KIB)).unwrap(), integers(2, 8 * MIB));
        let held = strict.hold_copies();
        let trips = [&loads[0], &loads[2]].map(|load| load.send(device));
        let dropped = [&loads[1], &loads[3]].map(|load| load.send(device));
        let kernel = device.shrink_async(&column);
        thread::scope(|scope| {
            let _held = held;
            let blocked = scope.spawn(|| device.upload(&source));
            Route::StagedUpload.await_queued(device, 24 * MIB);
            Route::StagedDownload.await_queued(device, 16 * MIB);
            strict.fail_nth(0, Fault::Fatal);
            assert_lost(device.health());
            assert_lost(blocked.join().unwrap());
        });
        for trip in trips {
            match trip {
                Trip::Up(upload) => assert_lost(upload.wait()),
                Trip::Down(download) => assert_lost(download.wait()),
            }
        }
        assert_lost(kernel.wait());
        drop(dropped);
        assert!(!device.statistics().is_healthy);
    });
}

#[test]
fn a_sticky_error_wakes_the_waiters_for_memory_whichever_call_meets_it() {
    let witnesses: [fn(&Device, &DeviceColumn) -> Result<()>; 3] = [
        |device, _| device.health(),
        |device, _| device.trim(),
        |device, column| device.cast_lossy(column, &DataType::Int8).map(drop),
    ];
    for (index, witness) in witnesses.into_iter().enumerate() {
        // A waiter for device memory would have the cast refused before it reaches the driver.
        let waiters = if index == 2 { 1 } else { 2 };
        let builder = standard().device_budget(8 * MIB).host_budget(16 * MIB);
        on_device(builder, move |device, strict| {
            let (patient, source) = (device.when_short(PATIENTLY), integers(1, 6 * MIB));
            let resident = device.upload(&source).unwrap();
            let _result = device.download(&resident).unwrap();
            let download = patient.download_async(&resident);
            let upload = (waiters == 2).then(|| patient.upload_async(&source));
            await_waiters(device, waiters);
            strict.fail_nth(0, Fault::Fatal);
            assert_lost(witness(device, &resident));
            assert_lost(download.wait());
            upload.into_iter().for_each(|upload| assert_lost(upload.wait()));
            await_waiters(device, 0);
        });
    }
}

#[test]
fn after_a_sticky_error_every_call_fails_and_earlier_results_stay() {
    on_device(standard(), |device, strict| {
        let (device, source) = (device.when_short(PATIENTLY), integers(1, 2 * MIB));
        let resident = device.upload(&source).unwrap();
        let earlier = device.download(&resident).unwrap();
        assert!(device.statistics().is_healthy);
        strict.fail_nth(0, Fault::Fatal);
        assert_lost(device.health());
        assert!(!device.statistics().is_healthy);

        assert_lost(device.health());
        assert_lost(device.upload(&source));
        assert_lost(device.upload_async(&source).wait());
        assert_lost(device.download_async(&resident).wait());
        assert_lost(device.shrink_async(&resident).wait());
        assert_lost(device.allocate::<u8>(1));
        assert_lost(device.reserve(MemoryKind::Device, MIB));
        assert_lost(device.upload_stream([batch_of([source.clone()])]).next().unwrap());
        assert_same_array(&earlier, &source);
    });
}
