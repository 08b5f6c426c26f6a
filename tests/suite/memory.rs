//! Pools, budgets, statistics, and who keeps what alive.

use arrow_array::Array;
use pinframe::testing::{Call, Fault, Strict};
use pinframe::{Device, Error, MemoryKind};

use crate::support::oracle::{assert_same_array, assert_same_batch};
use crate::support::rig::{defaults, miniature, standard, with_device, with_driver};
use crate::support::samples::{
    assert_clean_in_the_end, batch_of, every_layout, integers, nullable_integers, round_trip,
    round_trip_batch, to_ordinary_memory,
};
use crate::support::{KIB, MIB};

/// The memory of that kind, and the asked, free and budgeted bytes, of an out-of-memory error.
#[track_caller]
fn shortage(error: Error) -> (MemoryKind, usize, usize, usize) {
    match error {
        Error::OutOfMemory { memory, asked, free, budget, .. } => (memory, asked, free, budget),
        other => panic!("{other:?}"),
    }
}

fn host_footprint(device: &Device) -> usize {
    let host = device.statistics().host;
    host.used + host.cached
}

#[test]
fn a_new_device_holds_only_its_ring_within_default_budgets() {
    with_device(defaults(), |device, _| {
        let (settings, statistics) = (device.settings(), device.statistics());
        assert!(settings.staging_bytes <= 256 * MIB);
        assert!(0 < settings.pinned_budget && settings.pinned_budget <= settings.host_budget);
        assert!(settings.host_budget <= settings.memory_limit);
        assert_eq!(statistics.pinned.budget, settings.pinned_budget);
        assert_eq!(statistics.host.budget, settings.host_budget);
        assert_eq!(statistics.device.budget, settings.device_budget);

        assert_eq!(statistics.pinned.used, settings.staging_bytes);
        assert_eq!(host_footprint(device), settings.staging_bytes);
        assert_eq!(statistics.device.used + statistics.device.cached, 0);
    });
}

#[test]
fn settings_are_those_that_were_given() {
    let builder = standard().streams(3).threads(5).device_budget(5 * MIB);
    let builder = builder.pinned_budget(30 * MIB).host_budget(40 * MIB);
    with_device(builder, |device, _| {
        let settings = device.settings();
        assert_eq!((settings.streams, settings.threads), (3, 5));
        assert!((7 * MIB..=8 * MIB).contains(&settings.staging_bytes));
        assert_eq!(settings.device_budget, 5 * MIB);
        assert_eq!(settings.pinned_budget, 30 * MIB);
        assert_eq!(settings.host_budget, 40 * MIB);
    });
}

#[test]
fn device_memory_is_counted_until_the_last_holder_drops_it() {
    with_device(standard(), |device, _| {
        let usage = || device.statistics().device;
        let first = device.upload(&integers(1, 3 * MIB)).unwrap();
        let second = device.upload(&integers(2, 2 * MIB)).unwrap();
        let holder = second.clone();
        assert_eq!((usage().used, usage().peak), (5 * MIB, 5 * MIB));
        drop((first, second));
        assert_eq!((usage().used, usage().peak), (2 * MIB, 5 * MIB));
        drop(holder);
        assert_eq!((usage().used, usage().peak), (0, 5 * MIB));
    });
}

#[test]
fn a_result_returns_to_the_pool_with_its_last_slice() {
    with_device(standard(), |device, _| {
        let usage = || device.statistics().pinned;
        let ring = usage().used;
        let resident = device.upload(&integers(1, 6 * MIB)).unwrap();
        let one_row = device.download(&resident).unwrap().slice(5, 1);
        assert_eq!(usage().used, ring + 6 * MIB);
        drop(one_row);
        assert_eq!((usage().used, usage().cached), (ring, 6 * MIB));
        assert_eq!(usage().peak, ring + 6 * MIB);
    });
}

#[test]
fn keeping_one_large_column_does_not_keep_its_neighbours() {
    let source = batch_of((0..4).map(|seed| integers(seed, 2 * MIB)));
    with_device(standard(), |device, _| {
        let ring = device.statistics().pinned.used;
        let resident = device.upload(&source).unwrap();
        let on_host = device.download(&resident).unwrap().column(2).clone();
        let on_device = resident.column(1).unwrap().clone();
        drop(resident);
        assert_eq!(device.statistics().device.used, 2 * MIB);
        assert_eq!(device.statistics().pinned.used, ring + 2 * MIB);

        device.trim().unwrap();
        assert_same_array(&on_host, source.column(2));
        assert_same_array(&device.download(&on_device).unwrap(), source.column(1));
    });
}

#[test]
fn reserve_fills_a_cache_once_and_trim_empties_it() {
    for memory in [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Host] {
        with_device(standard(), |device, strict| {
            let usage = || match memory {
                MemoryKind::Device => device.statistics().device,
                MemoryKind::Pinned => device.statistics().pinned,
                _ => device.statistics().host,
            };
            let (used, live) = (usage().used, strict.live());
            device.reserve(memory, 0).unwrap();
            device.reserve(memory, 10 * MIB).unwrap();
            let cached = usage().cached;
            assert!(cached >= 10 * MIB, "{memory:?}: {cached}");
            device.reserve(memory, 10 * MIB).unwrap();
            assert_eq!((usage().used, usage().cached), (used, cached), "{memory:?}");

            device.trim().unwrap();
            assert_eq!((usage().used, usage().cached), (used, 0), "{memory:?}");
            assert_eq!(strict.live().pinned_regions, live.pinned_regions);
            assert_eq!(strict.live().allocations, 0);
        });
    }
}

#[test]
fn trim_gives_back_all_that_transfers_left() {
    for builder in [standard(), miniature()] {
        with_device(builder, |device, strict| {
            let (ring, live) = (host_footprint(device), strict.live());
            round_trip_batch(device, strict, &every_layout(1, 700));
            device.trim().unwrap();
            assert_eq!(host_footprint(device), ring);
            assert_eq!(device.statistics().device.cached, 0);
            assert_eq!(strict.live().pinned_regions, live.pinned_regions);
            assert_eq!(strict.live().allocations, 0);
        });
    }
}

#[test]
fn reserving_past_a_budget_is_refused_with_the_numbers() {
    let builder = standard().device_budget(4 * MIB);
    let builder = builder.pinned_budget(12 * MIB).host_budget(20 * MIB);
    with_device(builder, |device, _| {
        let ring = host_footprint(device);
        for (memory, used, budget) in [
            (MemoryKind::Device, 0, 4 * MIB),
            (MemoryKind::Pinned, ring, 12 * MIB),
            (MemoryKind::Host, ring, 20 * MIB),
        ] {
            let error = device.reserve(memory, budget - used + 2 * MIB).unwrap_err();
            let free = budget - used;
            assert_eq!(shortage(error), (memory, free + 2 * MIB, free, budget));
            shortage(device.reserve(memory, usize::MAX).unwrap_err());
        }
        assert_eq!(host_footprint(device), ring);
    });
}

#[test]
fn an_upload_past_the_device_budget_is_refused_until_memory_is_dropped() {
    let source = batch_of([integers(1, 2 * MIB), integers(2, 2 * MIB)]);
    with_device(standard().device_budget(7 * MIB), |device, strict| {
        let held = device.upload(&source).unwrap();
        let error = device.upload(&source).unwrap_err();
        let expected = (MemoryKind::Device, 4 * MIB, 3 * MIB, 7 * MIB);
        assert_eq!(shortage(error), expected);
        assert_eq!(device.statistics().device.used, 4 * MIB);
        drop(held);
        round_trip_batch(device, strict, &source);
    });
}

#[test]
fn a_download_past_the_host_budget_is_refused_until_results_are_dropped() {
    let source = integers(1, 6 * MIB);
    with_device(standard().host_budget(18 * MIB), |device, _| {
        let resident = device.upload(&source).unwrap();
        let held = device.download(&resident).unwrap();
        let expected = (MemoryKind::Host, 6 * MIB, 4 * MIB, 18 * MIB);
        assert_eq!(shortage(device.download(&resident).unwrap_err()), expected);
        let ordinary = device.download_with(&resident, &to_ordinary_memory());
        assert_eq!(shortage(ordinary.unwrap_err()), expected);

        // The cache now holds the wrong kind of memory, and must make way.
        drop(held);
        let ordinary = device.download_with(&resident, &to_ordinary_memory());
        assert_same_array(&ordinary.unwrap(), &source);
        assert!(host_footprint(device) <= 18 * MIB);
    });
}

#[test]
fn past_the_pinned_budget_results_land_in_ordinary_memory_and_say_so() {
    let source = integers(1, 4 * MIB);
    with_device(standard().pinned_budget(14 * MIB), |device, _| {
        let resident = device.upload(&source).unwrap();
        let results: Vec<_> = (0..3).map(|_| device.download(&resident)).collect();
        let statistics = device.statistics();
        assert_eq!(statistics.pin_fallbacks, 2);
        assert_eq!(statistics.pinned.peak, 12 * MIB);
        assert_eq!(statistics.host.used, 20 * MIB);
        for result in results {
            assert_same_array(&result.unwrap(), &source);
        }
    });
}

#[test]
fn cached_memory_of_the_wrong_size_makes_way_within_the_pinned_budget() {
    with_device(standard().pinned_budget(16 * MIB), |device, strict| {
        for megabytes in [2, 4, 6, 8, 3] {
            round_trip(device, strict, &integers(1, megabytes * MIB));
            let pinned = device.statistics().pinned;
            assert!(pinned.used + pinned.cached <= 16 * MIB, "{pinned:?}");
        }
        assert_eq!(device.statistics().pin_fallbacks, 0);
    });
}

fn assert_works_unpinned(device: &Device, strict: &Strict) {
    for bytes in [KIB, 10 * MIB] {
        let fallbacks = device.statistics().pin_fallbacks;
        round_trip(device, strict, &integers(1, bytes));
        assert!(device.statistics().pin_fallbacks > fallbacks);
    }
    assert_eq!(device.statistics().pinned.used, 0);
    assert_eq!(strict.live().pinned_regions, 0);
}

#[test]
fn a_zero_pinned_budget_pins_nothing_and_still_works() {
    with_device(standard().pinned_budget(0), |device, strict| {
        assert_works_unpinned(device, strict);
        assert_eq!(strict.count(Call::Pin), 0);
    });
}

#[test]
fn a_driver_that_refuses_to_pin_still_works() {
    for fault in [Fault::OutOfMemory, Fault::Transient] {
        let strict = Strict::new();
        strict.fail_every(Call::Pin, fault);
        with_driver(standard(), strict, assert_works_unpinned);
    }
}

#[test]
fn an_ordinary_result_holds_no_pinned_memory_and_is_no_fallback() {
    let source = integers(1, 4 * MIB);
    with_device(standard(), |device, _| {
        let ring = host_footprint(device);
        let resident = device.upload(&source).unwrap();
        let result = device.download_with(&resident, &to_ordinary_memory());
        let statistics = device.statistics();
        assert_eq!(statistics.pinned.used, ring);
        assert_eq!(statistics.host.used, ring + 4 * MIB);
        assert_eq!(statistics.pin_fallbacks, 0);
        assert_same_array(&result.unwrap(), &source);
    });
}

#[test]
fn an_upload_needs_only_the_ring_and_a_download_little_more_than_its_data() {
    let sources = [
        // Rounding to a power of two would nearly double this one.
        batch_of([integers(1, 129 * MIB)]),
        batch_of((0..40).map(|seed| integers(seed, MIB + 8))),
        nullable_integers(5_000, 1_024),
    ];
    for source in &sources {
        with_device(standard(), |device, _| {
            let ring = host_footprint(device);
            let resident = device.upload(source).unwrap();
            assert_eq!(device.statistics().host.peak, ring);
            let allowed = resident.bytes() * 105 / 100;
            assert!(device.statistics().device.peak <= allowed);

            let back = device.download(&resident).unwrap();
            let held = host_footprint(device).max(device.statistics().host.peak) - ring;
            assert!(held <= allowed, "{held} bytes for {}", resident.bytes());
            assert_same_batch(&back, source);
        });
    }
}

#[test]
fn small_results_share_pinned_memory() {
    with_device(standard(), |device, strict| {
        let ring = host_footprint(device);
        let resident = device.upload(&integers(1, KIB)).unwrap();
        strict.reset_counts();
        let results: Vec<_> = (0..500).map(|_| device.download(&resident)).collect();
        assert!(results.iter().all(Result::is_ok));
        assert_eq!(strict.count(Call::Pin), 1);
        assert!(host_footprint(device) - ring <= 4 * MIB);
    });
}

#[test]
fn results_and_columns_outlive_their_device() {
    let source = every_layout(1, 300);
    for builder in [standard(), miniature()] {
        let strict = Strict::new();
        let device = builder.strict(&strict).build().unwrap();
        let resident = device.upload(&source).unwrap();
        let pinned = device.download(&resident).unwrap();
        let ordinary = device.download_with(&resident, &to_ordinary_memory());
        drop(device);
        assert_same_batch(&pinned, &source);
        assert_same_batch(&ordinary.unwrap(), &source);
        assert_ne!(strict.live().allocations, 0);

        with_device(miniature(), |other, strict| {
            round_trip_batch(other, strict, &pinned);
        });
        drop((resident, pinned));
        assert_clean_in_the_end(&strict);
    }
}

#[test]
fn an_upload_lets_go_of_its_source() {
    with_device(standard(), |device, _| {
        for bytes in [KIB, 10 * MIB] {
            let source = integers(1, bytes);
            let values = source.to_data().buffers()[0].clone();
            let _resident = device.upload(&source).unwrap();
            drop(source);
            assert_eq!(values.strong_count(), 1, "holders of {bytes} bytes");
        }
    });
}

#[test]
fn a_small_block_does_not_keep_the_cache_from_making_way_for_a_large_one() {
    with_device(standard().staging_bytes(64 * KIB).host_budget(16 * MIB), |device, strict| {
        round_trip(device, strict, &integers(0, 10 * MIB));
        round_trip_batch(device, strict, &nullable_integers(1, 12 * MIB / 8));
        assert_eq!(device.statistics().pin_fallbacks, 0);
    });
}

#[test]
fn a_small_result_does_not_hold_a_huge_region() {
    with_device(standard(), |device, _| {
        drop(device.download(&device.upload(&integers(0, 160 * MIB)).unwrap()).unwrap());
        let _kept = device.download(&device.upload(&integers(1, KIB)).unwrap()).unwrap();
        device.trim().unwrap();
        assert_eq!(device.statistics().host.cached, 2 * MIB - KIB);
    });
}

#[test]
fn a_free_that_keeps_failing_costs_one_try_a_call() {
    with_device(standard(), |device, strict| {
        let columns: Vec<_> = (0..50).map(|seed| device.upload(&integers(seed, KIB))).collect();
        strict.fail_every(Call::Free, Fault::Transient);
        drop(columns);
        strict.reset_counts();
        let _next = device.upload(&integers(0, KIB)).unwrap();
        assert!(strict.count(Call::Free) < 10, "{} tries", strict.count(Call::Free));
        strict.clear_faults();
        device.trim().unwrap();
        assert_eq!(strict.live().allocations, 1);
    });
}

#[test]
fn a_small_result_borrows_from_a_huge_region_rather_than_evict_it() {
    let builder = standard().staging_bytes(64 * KIB).pinned_budget(160 * MIB + 64 * KIB);
    with_device(builder, |device, strict| {
        for bytes in [160 * MIB, MIB, 160 * MIB] {
            drop(device.download(&device.upload(&integers(0, bytes)).unwrap()).unwrap());
        }
        assert_eq!((strict.count(Call::Unpin), device.statistics().pin_fallbacks), (0, 0));
    });
}
