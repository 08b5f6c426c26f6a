//! One device, many callers.

use std::sync::{Mutex, mpsc};
use std::thread;

use pinframe::testing::{Call, Strict};
use pinframe::{Device, DeviceBuilder, DownloadOptions, MemoryKind};
use rand::Rng;
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use crate::support::oracle::{assert_same_array, assert_same_batch};
use crate::support::rig::{assert_clean, miniature, standard, with_device, with_driver};
use crate::support::samples::{every_layout, integers, round_trip};
use crate::support::seeds::{first_seed, on_failure, seeded};
use crate::support::{KIB, MIB};

const CALLERS: u64 = 8;
const ROUNDS: u64 = 12;

/// Round trips of every size up to `most_bytes`, amid other callers' reserves and trims.
fn busy_caller(device: &Device, seed: u64, most_bytes: usize) {
    let random = &mut seeded(seed);
    for _ in 0..ROUNDS {
        let rows = random.random_range(1..=most_bytes / 8) >> random.random_range(0..8);
        let source = integers(random.random(), (rows + 1) * 8);
        let options = DownloadOptions::new().pinned(random.random_bool(0.7));
        let first = device.download_with(&device.upload(&source).unwrap(), &options);
        let resident = device.upload(&first.unwrap()).unwrap();
        match random.random_range(0..6) {
            0 => device.trim().unwrap(),
            1 => device.reserve(MemoryKind::Device, most_bytes).unwrap(),
            _ => {}
        }
        assert_same_array(&device.download(&resident).unwrap(), &source);
    }
}

fn share(builder: DeviceBuilder, strict: Strict, most_bytes: usize) {
    let _note = on_failure(format!("PINFRAME_TEST_SEED={}", first_seed()));
    with_driver(builder, strict, |device, _| {
        let ring = device.statistics().host.used;
        thread::scope(|scope| {
            for caller in 0..CALLERS {
                scope.spawn(move || busy_caller(device, first_seed() + caller, most_bytes));
            }
        });
        let statistics = device.statistics();
        assert_eq!(statistics.uploads.transfers, 2 * CALLERS * ROUNDS);
        assert_eq!(statistics.downloads.transfers, 2 * CALLERS * ROUNDS);
        assert_eq!(statistics.device.used, 0);
        assert_eq!(statistics.host.used, ring);
        assert!(statistics.pinned.peak <= statistics.pinned.budget);
    });
}

#[test]
fn many_threads_share_a_device() {
    share(standard(), Strict::new(), 6 * MIB);
}

#[test]
fn many_threads_share_a_device_whose_streams_lag() {
    share(miniature(), Strict::with_delays(first_seed()), 16 * KIB);
}

#[test]
fn many_threads_share_one_stream_and_one_worker() {
    share(miniature().streams(1).threads(1), Strict::new(), 32 * KIB);
}

#[test]
fn many_threads_share_a_tight_pinned_budget() {
    share(standard().pinned_budget(12 * MIB), Strict::new(), 6 * MIB);
}

#[test]
fn many_threads_download_one_batch() {
    let source = every_layout(1, 200);
    with_device(miniature(), |device, _| {
        let resident = device.upload(&source).unwrap();
        thread::scope(|scope| {
            for _ in 0..CALLERS {
                scope.spawn(|| assert_same_batch(&device.download(&resident).unwrap(), &source));
            }
        });
    });
}

#[test]
fn each_stage_of_a_pipeline_may_own_a_thread_and_drop_the_device_last() {
    let strict = Strict::with_delays(first_seed());
    let uploader = miniature().strict(&strict).build().unwrap();
    let downloader = uploader.clone();
    let (to_download, uploaded) = mpsc::channel();
    let (to_check, downloaded) = mpsc::channel();
    let sources: Vec<_> = (0..20).map(|seed| integers(seed, 3_000)).collect();
    thread::scope(|scope| {
        let sources = &sources;
        scope.spawn(move || {
            for source in sources {
                to_download.send(uploader.upload(source).unwrap()).unwrap();
            }
        });
        scope.spawn(move || {
            for column in uploaded {
                to_check.send(downloader.download(&column).unwrap()).unwrap();
            }
        });
        for source in sources {
            assert_same_array(&downloaded.recv().unwrap(), source);
        }
    });
    assert_clean(&strict);
}

/// A call that ran its caller's other jobs while waiting would take this lock twice.
#[test]
fn calls_from_the_callers_own_rayon_pool_run_none_of_its_jobs() {
    with_device(miniature(), |device, strict| {
        for threads in [1, 4] {
            let pool = ThreadPoolBuilder::new().num_threads(threads).build();
            let locks: Vec<_> = (0..threads).map(|_| Mutex::new(())).collect();
            pool.unwrap().install(|| {
                (0..32_u32).into_par_iter().with_max_len(1).for_each(|seed| {
                    let lock = &locks[rayon::current_thread_index().unwrap()];
                    let _held = lock.try_lock().expect("one job at a time on a thread");
                    round_trip(device, strict, &integers(seed.into(), 20_000));
                });
            });
        }
    });
}

/// Judged by the copies that the driver has seen. A busy machine can hold the small upload's own
/// thread back, so it has several tries; in a single queue, none would succeed.
#[test]
fn a_small_upload_does_not_queue_behind_a_large_one() {
    let (large, small) = (integers(1, MIB / 2), integers(2, 2 * KIB));
    with_driver(miniature(), Strict::with_delays(0), |device, strict| {
        let copies = || strict.count(Call::CopyToDevice);
        let overtakes = |_| {
            strict.reset_counts();
            let copies_when_small_ended = thread::scope(|scope| {
                let large = scope.spawn(|| device.upload(&large).unwrap());
                while copies() == 0 && !large.is_finished() {
                    thread::yield_now();
                }
                device.upload(&small).unwrap();
                copies()
            });
            copies_when_small_ended < copies() / 2
        };
        assert!((0..20).any(overtakes));
    });
}
