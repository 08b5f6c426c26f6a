//! Who gets the link, judged by the order in which copies reach the driver.

use pinframe::testing::Call;
use pinframe::{Device, DeviceBuilder, MemoryKind};

use crate::support::oracle::assert_same_array;
use crate::support::rig::{defaults, miniature, standard};
use crate::support::routes::{Copies, Load, Route, on_each_route};
use crate::support::samples::{batch_of, integers};
use crate::support::watch::{eventually, on_device};
use crate::support::{KIB, MIB};

const LANES: usize = 4;

/// A length that no piece of a bulk transfer has.
const SMALL: usize = 67 * 64;

/// With one thread, pieces are staged in the order in which they were given to it.
fn in_order(builder: DeviceBuilder) -> DeviceBuilder {
    builder.threads(1)
}

/// A bulk load whose last copy, of `tail` bytes, tells when it has been sent.
fn with_tail(route: Route, device: &Device, bytes: usize, tail: usize) -> Load {
    let batches = [bytes, tail].map(|bytes| batch_of([integers(bytes as u64, bytes)]));
    route.load_batches(device, batches.into())
}

#[test]
fn a_small_transfer_is_sent_while_a_bulk_one_is_stuck() {
    on_each_route(&Route::ALL, standard(), |route, device, strict| {
        let (bulk, small) = (route.load(device, 1, 64 * MIB), route.load(device, 2, SMALL));
        if route == Route::DirectDownload {
            device.reserve(MemoryKind::Pinned, 66 * MIB).unwrap();
        }
        let (copies, held) = (Copies::record(strict, route), strict.hold_copies());
        let bulk_trip = bulk.send(device);
        route.await_queued(device, 64 * MIB);
        let small_trip = small.send(device);
        eventually("the small copy is queued", || copies.places_of(SMALL).len() == 1);
        assert!(copies.lens().iter().sum::<usize>() < 64 * MIB);
        drop(held);
        small.assert_arrives(device, small_trip);
        bulk.assert_arrives(device, bulk_trip);
    });
}

#[test]
fn a_transfer_is_cut_for_every_thread_unless_enough_is_queued_ahead_of_it() {
    const THREADS: usize = 6;
    const SHARE: usize = 1280 * KIB;
    let builder = defaults().threads(THREADS).packing(false);
    on_each_route(
        &[Route::StagedUpload, Route::StagedDownload],
        builder,
        |route, device, strict| {
            let modest = route.load(device, 1, THREADS * SHARE);
            for (ahead, short_pieces) in [(MIB, THREADS), (32 * MIB, 0)] {
                let first = route.load(device, 2, ahead);
                let (copies, held) = (Copies::record(strict, route), strict.hold_copies());
                let first_trip = first.send(device);
                route.await_queued(device, ahead);
                let trip = modest.send(device);
                route.await_queued(device, ahead + THREADS * SHARE);
                drop(held);
                first.assert_arrives(device, first_trip);
                modest.assert_arrives(device, trip);
                assert_eq!(copies.places_of(SHARE).len(), short_pieces, "behind {ahead} bytes");
            }
        },
    );
}

#[test]
fn beside_a_lane_the_sender_queues_one_copy_and_does_not_block_on_it() {
    on_each_route(&Route::ALL, standard(), |route, device, strict| {
        let (bulk, small) = (route.load(device, 1, 64 * MIB), route.load(device, 2, SMALL));
        if route == Route::DirectDownload {
            device.reserve(MemoryKind::Pinned, 66 * MIB).unwrap();
        }
        let (copies, held) = (Copies::record(strict, route), strict.hold_copies());
        let small_trip = small.send(device);
        copies.await_first();
        let bulk_trip = bulk.send(device);
        eventually("a bulk copy is queued", || copies.lens().len() > 1);
        strict.reset_counts();
        eventually("the sender polls", || strict.count(Call::QueryEvent) > 50);
        assert_eq!(copies.lens().len(), 2);
        drop(held);
        small.assert_arrives(device, small_trip);
        bulk.assert_arrives(device, bulk_trip);
    });
}

#[test]
fn with_every_lane_taken_a_small_transfer_does_not_wait_for_a_turn_of_each_bulk_one() {
    const CROWD: usize = 32;
    const ON_A_LANE: usize = SMALL + 64;
    on_each_route(&Route::ALL, in_order(standard()), |route, device, strict| {
        let [bulk, on_a_lane, small] =
            [2 * MIB, ON_A_LANE, SMALL].map(|bytes| route.load(device, 1, bytes));
        if route == Route::DirectDownload {
            device.reserve(MemoryKind::Pinned, (CROWD + 1) * 2 * MIB).unwrap();
        }
        let (copies, held) = (Copies::record(strict, route), strict.hold_copies());
        // The lanes first: beside them the sender polls, and so hears of newcomers while it is stuck.
        let _lanes: Vec<_> = (0..LANES).map(|_| on_a_lane.send(device)).collect();
        eventually("the lanes are taken", || copies.places_of(ON_A_LANE).len() == LANES);
        let _crowd: Vec<_> = (0..CROWD).map(|_| bulk.send(device)).collect();
        route.await_queued(device, CROWD * 2 * MIB);
        let trip = small.send(device);
        route.await_queued(device, CROWD * 2 * MIB + SMALL);
        if matches!(route, Route::DirectUpload | Route::DirectDownload) {
            // A slot is free. On a moving link, direct pieces would pass while its worker awaits a core.
            eventually("the small copy is queued", || copies.places_of(SMALL).len() == 1);
            assert!(copies.lens().len() <= LANES + 2, "more than one bulk copy went first");
        }
        let earlier = copies.lens().len();
        drop(held);
        small.assert_arrives(device, trip);
        // Pieces that have a slot of the ring already may go first.
        let passed_by = copies.places_of(SMALL)[0].saturating_sub(earlier);
        assert!(passed_by <= CROWD / 2, "{passed_by} copies went first");
    });
}

#[test]
fn bulk_transfers_take_turns() {
    const BYTES: usize = 128 * KIB;
    on_each_route(&Route::ALL, in_order(miniature()), |route, device, strict| {
        let [first, second] = [64, 192].map(|tail| with_tail(route, device, BYTES, tail));
        if route == Route::DirectDownload {
            device.reserve(MemoryKind::Pinned, 2 * MIB).unwrap();
        }
        let (copies, held) = (Copies::record(strict, route), strict.hold_copies());
        let first_trip = first.send(device);
        route.await_queued(device, BYTES + 64);
        let second_trip = second.send(device);
        route.await_queued(device, 2 * BYTES + 64 + 192);
        drop(held);
        first.assert_arrives(device, first_trip);
        second.assert_arrives(device, second_trip);
        // One after the other, the first would end halfway.
        let all = copies.lens().len();
        for tail in [64, 192] {
            let end = copies.places_of(tail)[0];
            assert!(end > all * 7 / 8, "a transfer ended at copy {end} of {all}");
        }
    });
}

#[test]
fn both_directions_run_at_once() {
    on_device(standard(), |device, strict| {
        let routes = [Route::StagedUpload, Route::StagedDownload];
        let loads = routes.map(|route| route.load(device, 1, 16 * MIB));
        strict.reset_counts();
        let held = strict.hold_copies();
        let mut trips = loads.each_ref().map(|load| load.send(device));
        eventually("each direction has a copy queued", || {
            strict.count(Call::CopyToDevice) > 0 && strict.count(Call::CopyToHost) > 0
        });
        assert!(trips.iter_mut().all(|trip| trip.is_pending()));
        drop(held);
        loads.iter().zip(trips).for_each(|(load, trip)| load.assert_arrives(device, trip));
    });
}

#[test]
fn a_flood_of_small_transfers_does_not_starve_a_bulk_one() {
    const FLOOD: usize = 200;
    let routes = [Route::StagedUpload, Route::StagedDownload];
    on_each_route(&routes, in_order(standard()), |route, device, strict| {
        let (bulk, small) = (with_tail(route, device, 32 * MIB, 64), route.load(device, 2, SMALL));
        let (copies, held) = (Copies::record(strict, route), strict.hold_copies());
        let bulk_trip = bulk.send(device);
        route.await_queued(device, 32 * MIB + 64);
        let flood: Vec<_> = (0..FLOOD).map(|_| small.send(device)).collect();
        route.await_queued(device, 32 * MIB + 64 + (FLOOD - LANES) * SMALL);
        drop(held);
        flood.into_iter().for_each(|trip| small.assert_arrives(device, trip));
        bulk.assert_arrives(device, bulk_trip);

        let (places, bulk_end) = (copies.places_of(SMALL), copies.places_of(64)[0]);
        let while_bulk_waits: Vec<_> = places.into_iter().filter(|&at| at < bulk_end).collect();
        let runs = while_bulk_waits.chunk_by(|before, after| before + 1 == *after);
        let longest = runs.map(<[usize]>::len).max().unwrap();
        assert!(longest < FLOOD / 2, "{longest} small copies in a row");
    });
}

#[test]
fn a_large_download_beside_others_pins_nothing_and_its_memory_is_pinned_once_all_is_quiet() {
    const BYTES: usize = 32 * MIB;
    on_device(standard(), |device, strict| {
        let source = integers(1, BYTES);
        let resident = device.upload(&source).unwrap();
        strict.reset_counts();
        let held = strict.hold_copies();
        let upload = device.upload_async(&source);
        Route::StagedUpload.await_queued(device, BYTES);
        let download = device.download_async(&resident);
        Route::StagedDownload.await_queued(device, BYTES);
        assert_eq!(strict.count(Call::Pin), 0);
        drop(held);
        upload.wait().unwrap();
        assert_same_array(&download.wait().unwrap(), &source);
        assert_eq!(device.statistics().pin_fallbacks, 1);

        eventually("the memory is pinned", || {
            strict.live().pinned_regions > 1 && device.statistics().pinned.cached >= BYTES
        });
        assert_same_array(&device.download(&resident).unwrap(), &source);
        let statistics = device.statistics();
        assert_eq!(statistics.downloads.direct_bytes, BYTES as u64);
        assert_eq!(statistics.pin_fallbacks, 1);
    });
}
