//! Packing on a device that has other work.

use pinframe::testing::{Call, Eagerness};

use crate::support::narrow::{BLOCK, packing, small_integers};
use crate::support::oracle::assert_same_array;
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
