//! Small results do not keep the memory around them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use arrow_array::ArrayRef;
use pinframe::testing::Call;
use pinframe::{Accountant, Device, DownloadOptions, MemoryKind};

use crate::support::oracle::assert_same_array;
use crate::support::rig::standard;
use crate::support::routes::Route;
use crate::support::samples::{integers, round_trip, to_ordinary_memory};
use crate::support::watch::{await_waiters, eventually, on_device};
use crate::support::{KIB, MIB, PATIENTLY};

/// Fills the host budget with results of 64 KiB, which are all the source's.
fn fill(device: &Device, source: &ArrayRef, options: &DownloadOptions) -> Vec<ArrayRef> {
    let resident = device.upload(source).unwrap();
    std::iter::from_fn(|| device.download_with(&resident, options).ok()).collect()
}

fn one_in_32(results: Vec<ArrayRef>) -> Vec<ArrayRef> {
    results.into_iter().step_by(32).collect()
}

fn footprint(device: &Device) -> usize {
    let host = device.statistics().host;
    host.used + host.cached
}

#[test]
fn a_large_download_fits_between_scattered_results() {
    for options in [DownloadOptions::new(), to_ordinary_memory()] {
        on_device(standard().host_budget(200 * MIB), move |device, strict| {
            // This size leaves no result on a page's edge.
            let (ring, source) = (footprint(device), integers(1, 64 * KIB - 64));
            let kept = one_in_32(fill(device, &source, &options));
            assert!(kept.len() >= 90 && footprint(device) > 198 * MIB);
            let large = round_trip(device, strict, &integers(2, 40 * MIB));
            assert!(footprint(device) <= 200 * MIB);
            for result in &kept {
                assert_same_array(result, &source);
            }

            drop((kept, large));
            device.trim().unwrap();
            let statistics = device.statistics();
            assert_eq!((footprint(device), statistics.host.used), (ring, ring));
            assert_eq!((statistics.pinned.used, statistics.pinned.cached), (ring, 0));
        });
    }
}

#[test]
fn downloads_at_once_all_fit_between_scattered_results() {
    for _ in 0..10 {
        on_device(standard().host_budget(200 * MIB), |device, _| {
            let _kept = one_in_32(fill(device, &integers(1, 64 * KIB), &DownloadOptions::new()));
            let (large, together) =
                (device.upload(&integers(2, 20 * MIB)).unwrap(), Barrier::new(4));
            let download = || {
                together.wait();
                device.download(&large)
            };
            thread::scope(|scope| {
                let downloads = [(); 4].map(|()| scope.spawn(download));
                let _results = downloads.map(|it| it.join().unwrap().unwrap());
            });
        });
    }
}

/// Grants 40 MiB of host memory.
#[derive(Default)]
struct HostLimit(AtomicUsize);

impl Accountant for HostLimit {
    fn try_grow(&self, memory: MemoryKind, bytes: usize) -> bool {
        let grown = |held: usize| Some(held + bytes).filter(|&held| held <= 40 * MIB);
        memory == MemoryKind::Device || self.0.fetch_update(Relaxed, Relaxed, grown).is_ok()
    }

    fn shrink(&self, memory: MemoryKind, bytes: usize) {
        if memory == MemoryKind::Host {
            self.0.fetch_sub(bytes, Relaxed);
        }
    }
}

#[test]
fn an_accountant_gets_the_gaps_back_too_and_ends_at_zero() {
    let accountant = Arc::new(HostLimit::default());
    let device = standard().accountant(accountant.clone()).build().unwrap();
    let kept = one_in_32(fill(&device, &integers(1, 64 * KIB), &DownloadOptions::new()));
    let source = integers(2, 20 * MIB);
    assert_same_array(&device.download(&device.upload(&source).unwrap()).unwrap(), &source);
    drop(device);
    assert_eq!(accountant.0.load(Relaxed), kept.len() * 64 * KIB);
    drop(kept);
    assert_eq!(accountant.0.load(Relaxed), 0);
}

#[test]
fn a_waiter_is_served_from_the_gaps_that_open() {
    on_device(standard().host_budget(40 * MIB), |device, _| {
        let all = fill(device, &integers(1, 64 * KIB), &DownloadOptions::new());
        let source = integers(2, 20 * MIB);
        let waiter = device.when_short(PATIENTLY).download_async(&device.upload(&source).unwrap());
        await_waiters(device, 1);
        let _kept = one_in_32(all);
        eventually("the waiter is served", || waiter.is_finished());
        assert_same_array(&waiter.wait().unwrap(), &source);
    });
}

#[test]
fn a_trim_or_an_idle_device_gives_the_gaps_back() {
    for idle_time in [None, Some(Duration::from_millis(100))] {
        let builder = standard().host_budget(40 * MIB);
        let builder = idle_time.into_iter().fold(builder, |builder, time| builder.idle_time(time));
        on_device(builder, move |device, _| {
            let source = integers(1, 64 * KIB);
            let kept = one_in_32(fill(device, &source, &DownloadOptions::new()));
            if idle_time.is_none() {
                device.trim().unwrap();
            }
            eventually("the gaps go back", || device.statistics().host.cached <= 2 * MIB);
            for result in &kept {
                assert_same_array(result, &source);
            }
        });
    }
}

#[test]
fn a_result_stays_pinned_while_it_is_uploaded() {
    on_device(standard().host_budget(24 * MIB), |device, strict| {
        // The result lies in a region of 16 MiB, whose gap a download of 12 MiB in ordinary memory needs.
        let (source, large) =
            (integers(1, 2 * MIB), device.upload(&integers(2, 16 * MIB)).unwrap());
        drop(device.download(&large).unwrap());
        let result = device.download(&device.upload(&source).unwrap()).unwrap();
        let held = strict.hold_copies();
        let upload = device.upload_async(&result);
        Route::DirectUpload.await_queued(device, 2 * MIB);
        assert!(device.reserve(MemoryKind::Host, 12 * MIB).is_err());
        assert_eq!(strict.count(Call::Unpin), 0);

        drop(held);
        let resident = upload.wait().unwrap();
        device.reserve(MemoryKind::Host, 12 * MIB).unwrap();
        assert_eq!(strict.count(Call::Unpin), 1);
        assert_same_array(&device.download(&resident).unwrap(), &source);
        round_trip(device, strict, &result);
    });
}
