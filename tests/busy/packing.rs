//! Packing on a device that has other work.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use pinframe::MemoryKind;
use pinframe::testing::{Call, Eagerness};

use crate::support::MIB;
use crate::support::narrow::{BLOCK, packing, small_integers};
use crate::support::oracle::assert_same_array;
use crate::support::samples::integers;
use crate::support::watch::{await_rest, eventually, on_device, used};

#[test]
fn a_gpu_that_does_not_answer_gets_no_second_kernel() {
    on_device(packing(Eagerness::Measured), |device, strict| {
        let (at_rest, source) = (used(device), small_integers(1, 64 * BLOCK));
        let resident = device.upload(&source).unwrap();
        let packed_before = device.statistics().uploads.packed_bytes;
        strict.reset_counts();
        let held = strict.hold_copies();
        let (down, up) = (device.download_async(&resident), device.upload_async(&source));
        drop(resident);
        eventually("both are on their way", || {
            let statistics = device.statistics();
            statistics.uploads.queued_bytes > 0 && statistics.downloads.queued_bytes > 0
        });
        drop(held);
        assert_same_array(&down.wait().unwrap(), &source);
        drop(up.wait().unwrap());
        let statistics = device.statistics();
        assert!(strict.count(Call::Launch) <= 1);
        assert_eq!(statistics.downloads.packed_bytes, 0);
        assert_eq!(statistics.uploads.packed_bytes, packed_before);
        await_rest(device, at_rest);
    });
}

#[test]
fn pieces_that_the_workers_turn_down_get_their_turn_on_a_busy_link() {
    on_device(packing(Eagerness::Measured), |device, _| {
        let source = small_integers(1, 200 * BLOCK);
        let [narrow, noise] =
            [&source, &integers(2, 16 * BLOCK)].map(|it| device.upload(it).unwrap());
        device.reserve(MemoryKind::Pinned, 8 * MIB).unwrap();
        let is_done = AtomicBool::new(false);
        let keep_the_link_busy = || {
            while !is_done.load(Relaxed) {
                let downloads = [(); 4].map(|()| device.download_async(&noise));
                downloads.into_iter().for_each(|download| drop(download.wait().unwrap()));
            }
        };
        thread::scope(|scope| {
            (0..3).for_each(|_| _ = scope.spawn(keep_the_link_busy));
            let results: Vec<_> = (0..3).map(|_| device.download(&narrow)).collect();
            is_done.store(true, Relaxed);
            results.into_iter().for_each(|back| assert_same_array(&back.unwrap(), &source));
        });
    });
}
