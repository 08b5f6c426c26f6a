//! Memory that nobody uses goes back, unless it was reserved.

use std::thread;
use std::time::{Duration, Instant};

use pinframe::MemoryKind;
use pinframe::testing::Call;

use crate::support::MIB;
use crate::support::rig::standard;
use crate::support::samples::{integers, to_ordinary_memory};
use crate::support::watch::{eventually, on_device};

const SOON: Duration = Duration::from_millis(100);
const NEVER: Duration = Duration::from_secs(3_600);

#[test]
fn the_defaults_are_a_small_device_cache_and_a_minute() {
    on_device(standard(), |device, _| {
        let settings = device.settings();
        assert_eq!((settings.device_cache, settings.idle_time.as_secs()), (64 * MIB, 60));
    });
}

#[test]
fn an_idle_device_gives_back_every_cache_each_time() {
    on_device(standard().idle_time(SOON), |device, strict| {
        let ring = strict.live().pinned_regions;
        for _ in 0..2 {
            let resident = device.upload(&integers(1, 4 * MIB)).unwrap();
            let pinned = device.download(&resident).unwrap();
            drop((device.download_with(&resident, &to_ordinary_memory()).unwrap(), pinned));
            drop(resident);
            eventually("the caches are empty", || {
                let statistics = device.statistics();
                (statistics.device.cached, statistics.host.cached) == (0, 0)
            });
            eventually("the memory is unpinned", || strict.live().pinned_regions == ring);
        }
    });
}

#[test]
fn a_result_that_is_dropped_long_after_the_last_call_goes_back_too() {
    on_device(standard().idle_time(SOON), |device, _| {
        let resident = device.upload(&integers(1, 4 * MIB)).unwrap();
        let [early, late] = [(); 2].map(|()| device.download(&resident).unwrap());
        for result in [early, late] {
            drop(result);
            eventually("the host cache is empty", || device.statistics().host.cached == 0);
        }
    });
}

#[test]
fn the_device_cache_shrinks_to_its_cap_and_the_host_cache_stays() {
    for cap in [0, 32 * MIB] {
        on_device(standard().device_cache(cap).idle_time(NEVER), move |device, _| {
            let source = integers(1, 32 * MIB);
            let resident = [(); 3].map(|()| device.upload(&source).unwrap());
            device.download(&resident[0]).unwrap();
            drop(resident);
            eventually("the device cache shrinks", || {
                let memory = device.statistics().device;
                memory.used == 0 && memory.cached <= cap
            });
            assert!(device.statistics().host.cached >= 32 * MIB);
        });
    }
}

#[test]
fn what_was_reserved_outlasts_the_idle_time_but_not_a_trim() {
    on_device(standard().idle_time(SOON).device_cache(0), |device, _| {
        device.reserve(MemoryKind::Device, 32 * MIB).unwrap();
        device.reserve(MemoryKind::Pinned, 4 * MIB).unwrap();
        let source = integers(1, 32 * MIB);
        let resident = [(); 3].map(|()| device.upload(&source).unwrap());
        device.download_with(&resident[0], &to_ordinary_memory()).unwrap();
        drop(resident);
        eventually("the rest goes back", || {
            let statistics = device.statistics();
            let on_device = statistics.device.used + statistics.device.cached;
            on_device <= 64 * MIB && statistics.host.cached < 32 * MIB
        });
        let statistics = device.statistics();
        assert!(statistics.device.cached >= 32 * MIB, "{statistics:?}");
        assert!(statistics.pinned.cached >= 4 * MIB, "{statistics:?}");

        device.trim().unwrap();
        let statistics = device.statistics();
        assert_eq!((statistics.device.cached, statistics.host.cached), (0, 0));
    });
}

#[test]
fn a_small_block_that_is_taken_over_shows_nothing_of_its_last_tenant() {
    // Under the strict driver every block goes back to the driver.
    let device = standard().build().unwrap();
    for seed in 0..200 {
        let source = integers(seed, 1024);
        let resident = device.upload(&source).unwrap();
        assert_eq!(*device.download(&resident).unwrap(), source);
        drop(resident);
        let zeros = device.allocate_column(&arrow_schema::DataType::Int64, 128).unwrap();
        assert_eq!(*device.download(&zeros).unwrap(), arrow_array::Int64Array::from(vec![0; 128]));
    }
    assert_eq!(device.statistics().device.used, 0);
}

#[test]
fn a_dropped_export_is_fenced_by_the_next_call_or_else_after_two_seconds() {
    on_device(standard(), |device, strict| {
        let drop_an_export = || {
            let tensor = device.export_dlpack(&device.upload(&integers(1, MIB)).unwrap()).unwrap();
            strict.reset_counts();
            let dropped = Instant::now();
            drop(tensor);
            dropped
        };
        let dropped = drop_an_export();
        eventually("the background fences it", || strict.count(Call::Record) > 0);
        assert!(dropped.elapsed() >= Duration::from_secs(2), "{:?}", dropped.elapsed());
        eventually("it is freed", || strict.live().allocations == 0);

        // Calls that follow each other closely share a fence.
        thread::sleep(Duration::from_millis(20));
        drop_an_export();
        device.statistics();
        let has_a_quick_fence = device.info().cuda_version().is_none_or(|cuda| cuda >= (12, 5));
        assert!(strict.count(Call::Record) == 1 || !has_a_quick_fence);
    });
}
