//! A sender runs no user's destructor, and releases nothing in flight if it dies.

use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use arrow_array::{Array, ArrayRef, Int64Array};
use arrow_buffer::Buffer;
use pinframe::testing::{Call, Eagerness};
use pinframe::{Device, ErrorKind};

use crate::support::MIB;
use crate::support::oracle::assert_same_array;
use crate::support::rig::standard;
use crate::support::routes::Route;
use crate::support::samples::{batch_of, integers, round_trip};
use crate::support::watch::{WATCHDOG, eventually, on_device};

/// Tells on which thread it is dropped, and then panics.
struct Owner {
    _bytes: Buffer,
    dropped_on: mpsc::Sender<String>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = self.dropped_on.send(thread::current().name().unwrap_or_default().into());
        if !thread::panicking() {
            panic::resume_unwind(Box::new("on purpose"));
        }
    }
}

/// The same Int64 values, under an [`Owner`].
fn with_a_bad_owner(values: &dyn Array) -> (Int64Array, mpsc::Receiver<String>) {
    let (bytes, (dropped_on, thread)) = (values.to_data().buffers()[0].clone(), mpsc::channel());
    let (start, len) = (NonNull::from(&bytes[..]).cast(), bytes.len());
    let owner = Arc::new(AssertUnwindSafe(Owner { _bytes: bytes, dropped_on }));
    // SAFETY: the owner keeps the bytes.
    let buffer = unsafe { Buffer::from_custom_allocation(start, len, owner) };
    (Int64Array::new(buffer.into(), None), thread)
}

fn pinned(device: &Device, values: &ArrayRef) -> ArrayRef {
    device.download(&device.upload(values).unwrap()).unwrap()
}

#[track_caller]
fn assert_not_on_a_sender(dropped_on: &mpsc::Receiver<String>) {
    assert_ne!(dropped_on.recv_timeout(WATCHDOG / 3).unwrap(), "pinframe-sender");
}

#[test]
fn a_destructor_that_panics_after_an_async_upload_harms_nobody() {
    for (is_pinned, is_packed) in [(true, false), (false, false), (false, true)] {
        for is_cancelled in [false, true] {
            let builder = if is_packed {
                standard().miniature_packing(Eagerness::Always)
            } else {
                standard()
            };
            on_device(builder, move |device, strict| {
                let values = integers(1, 8 * MIB);
                let bytes = if is_pinned { pinned(device, &values) } else { values.clone() };
                let (source, dropped_on) = with_a_bad_owner(&bytes);
                let held = strict.hold_copies();
                let upload = device.upload_async(&source);
                drop(source);
                let neighbour = device.upload_async(&values);
                // A packed upload first waits for a trial kernel, which is held too.
                if !is_packed {
                    Route::StagedUpload.await_queued(device, 16 * MIB);
                }
                let upload = (!is_cancelled).then_some(upload);
                drop(held);

                assert_not_on_a_sender(&dropped_on);
                for upload in upload.into_iter().chain([neighbour]) {
                    assert_same_array(&device.download(&upload.wait().unwrap()).unwrap(), &values);
                }
                device.health().unwrap();
                round_trip(device, strict, &values);
            });
        }
    }
}

#[test]
fn the_source_of_an_enqueued_upload_is_not_dropped_by_a_sender() {
    on_device(standard(), |device, strict| {
        let values = integers(1, 8 * MIB);
        let (source, dropped_on) = with_a_bad_owner(&pinned(device, &values));
        let held = strict.hold_copies();
        let resident = device.enqueue_upload(&source).unwrap();
        drop((source, held));
        assert_not_on_a_sender(&dropped_on);
        assert_same_array(&device.download(&resident).unwrap(), &values);
        round_trip(device, strict, &values);
    });
}

#[test]
fn a_blocking_upload_has_let_go_of_a_pinned_source_when_it_returns() {
    on_device(standard(), |device, _| {
        let source = pinned(device, &integers(1, 2 * MIB));
        let values = source.to_data().buffers()[0].clone();
        let holders = values.strong_count();
        for _ in 0..50 {
            device.upload(&source).unwrap();
            assert_eq!(values.strong_count(), holders);
        }
    });
}

#[test]
fn a_sender_that_dies_waits_for_its_copies_and_leaves_the_device_unhealthy() {
    on_device(standard(), |device, strict| {
        let (source, copies) = (integers(1, 8 * MIB), Arc::new(AtomicUsize::new(0)));
        let (held, seen) = (strict.hold_copies(), copies.clone());
        // Two pinned buffers of one upload are queued together, so the first is in flight by then.
        let buffers = [(); 2].map(|()| device.allocate_pinned::<i64>(MIB / 4).unwrap());
        let arrays =
            buffers.map(|buffer| Arc::new(Int64Array::new(buffer.into(), None)) as ArrayRef);
        strict.on_copy(move |_, _| {
            if seen.fetch_add(1, Ordering::Relaxed) == 1 {
                panic::resume_unwind(Box::new("on purpose"));
            }
        });
        strict.reset_counts();
        let upload = device.upload_async(&batch_of(arrays));
        eventually("the sender has a copy", || strict.count(Call::CopyToDevice) >= 1);
        drop(held);

        assert!(upload.wait().is_err());
        assert_eq!(device.health().unwrap_err().kind(), ErrorKind::DeviceLost);
        assert_eq!(device.upload(&source).unwrap_err().kind(), ErrorKind::DeviceLost);
        assert!(!device.statistics().is_healthy);
    });
}
