//! The pools keep to their budgets, hand out no byte twice, and end at zero. The ledgers of the
//! driver and the system check the first two at every step. The reaper runs throughout.

use std::{clock, thread};

use super::rig::{Landed, Rig, unless_short};
use super::{maybe, one_of};
use crate::driver::Direction;
use crate::memory::{HostKind, Pinning, Room};
use crate::system::{PAGE, Workers};

/// Two threads allocate and drop, some blocks while kernels use them. Meanwhile a third reserves and trims.
pub fn device() {
    clock::passing(|| {
        let rig = Rig::new(3);
        let allocate =
            || unless_short(rig.at_once(|permit| rig.on_device(permit, one_of(&[1, 2]) * PAGE)));
        let late = maybe().then(allocate);
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    for held in (0..2).filter_map(|_| allocate()) {
                        if maybe() {
                            scope.spawn(rig.drop_under_kernel(held));
                        }
                    }
                });
            }
            if maybe() {
                // A call that fails after its grant allocates nothing.
                unless_short(rig.at_once(|permit| rig.pools.device.acquire(permit, PAGE)));
            }
            if maybe() {
                unless_short(rig.at_once(|permit| rig.pools.device.reserve(permit, PAGE)));
            }
            rig.pools.device.trim().unwrap();
        });
        assert_eq!(rig.pools.device.usage().used, rig.driver.fake().device_in_use.bytes());
        rig.end_at_zero(late);
    });
}

/// Two threads compete for room for one block. The first block is freed before the second is allocated, so
/// the driver never has both.
pub fn device_with_room_for_one() {
    let rig = Rig::new(1);
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| drop(unless_short(rig.at_once(|permit| rig.on_device(permit, PAGE)))));
        }
    });
    assert_eq!(
        rig.driver.fake().most_allocated(),
        PAGE,
        "the driver's allocations pass the budget"
    );
    rig.end_at_zero(());
}

/// A dropped export counts as room exactly once, wherever it is on its way to being free.
pub fn device_room_of_an_export() {
    let rig = Rig::new(4);
    let kept = rig.at_once(|permit| rig.on_device(permit, PAGE));
    let exported = rig.at_once(|permit| rig.on_device(permit, 2 * PAGE));
    exported.unwrap().drop_as_exported();
    thread::scope(|scope| {
        scope.spawn(|| rig.pools.device.collect());
        for _ in 0..2 {
            let Room { unused, reclaimable } = rig.pools.device.room();
            assert_eq!(unused + reclaimable, 3 * PAGE);
        }
    });
    rig.end_at_zero(kept.unwrap());
}

/// Two threads claim and drop, pinned or not, while a third reserves and trims.
pub fn host() {
    host_beside(|rig| {
        if maybe() {
            // The driver may refuse the pin.
            let len = one_of(&[1, 2]) * PAGE;
            let kind = one_of(&[HostKind::Ordinary, HostKind::Pinned]);
            let _ = rig.at_once(|permit| rig.pools.host.reserve(permit, len, kind, &Workers));
        }
        rig.pools.host.trim().unwrap();
    });
}

/// The third thread drops its claim before it takes the blocks, as a call that fails does.
pub fn host_with_an_abandoned_claim() {
    host_beside(|rig| {
        let pinning = Pinning::Preferred { own_transfers: 0 };
        unless_short(rig.at_once(|permit| {
            let lens = [2 * PAGE].into_iter();
            rig.pools.host.claim(permit, lens, pinning, &|_| false, &Workers).map(drop)
        }));
    });
}

/// Two threads keep results between larger claims, while a third retires their regions as a fork does.
/// No result loses a page, and nothing that the device uses is unpinned.
pub fn host_with_retired_regions() {
    clock::passing(|| {
        let rig = Rig::new(6);
        let download = || {
            let lens: &[usize] = one_of(&[&[64, 64][..], &[PAGE, 64], &[PAGE + 64], &[4 * PAGE]]);
            let pinning = one_of(&[
                Pinning::Never,
                Pinning::Preferred { own_transfers: 0 },
                Pinning::Preferred { own_transfers: 0 },
            ]);
            let blocks = unless_short(rig.at_once(|permit| rig.on_host(permit, lens, pinning)))
                .unwrap_or_default();
            thread::yield_now();
            blocks.into_iter().map(Landed::from).filter(|_| maybe()).collect::<Vec<_>>()
        };
        let late = download();
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| drop([download(), download()]));
            }
            rig.pools.host.retire_regions_in_use();
            rig.pools.host.trim_retired().unwrap();
        });
        rig.end_at_zero(late);
    });
}

/// Runs `third` beside two threads that claim and drop host blocks.
fn host_beside(third: impl FnOnce(&Rig)) {
    clock::passing(|| {
        let rig = Rig::new(6);
        if one_of(&[false, false, false, true]) {
            rig.driver.fake().refuse_pins();
        }
        let claim = || {
            let lens: &[usize] = one_of(&[&[64][..], &[PAGE, 64], &[2 * PAGE], &[3 * PAGE]]);
            // Beside another transfer, a pin of over a page is left to the reaper.
            let _in_flight = rig.pools.activity.start(Direction::Download);
            let pinning = one_of(&[
                Pinning::Never,
                Pinning::Preferred { own_transfers: 1 },
                Pinning::Preferred { own_transfers: 1 },
            ]);
            unless_short(rig.at_once(|permit| rig.on_host(permit, lens, pinning)))
        };
        let late = maybe().then(claim);
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    for blocks in (0..2).filter_map(|_| claim()) {
                        thread::yield_now();
                        for block in &blocks {
                            block.check(&rig.driver);
                        }
                    }
                });
            }
            third(&rig);
        });
        assert_eq!(rig.pools.host.total_usage().used, rig.driver.fake().host_in_use.bytes());
        rig.end_at_zero(late);
    });
}
