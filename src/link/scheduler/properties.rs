//! What must hold for any mix of transfers on any machine, checked on seeded random ones.

use std::panic::catch_unwind;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::model::{BOTH_WAYS, FailingStep, Hardware, MS, TransferPlan, simulate};
use crate::system::MIB;
use crate::tuning::Eagerness;

fn for_seeds(count: u64, property: fn(&mut StdRng)) {
    for seed in 0..count {
        let outcome = catch_unwind(|| property(&mut StdRng::seed_from_u64(seed)));
        assert!(outcome.is_ok(), "the property fails with seed {seed}");
    }
}

fn random_time(random: &mut StdRng) -> Duration {
    random.random_range(Duration::ZERO..10 * MS)
}

fn random_hardware(random: &mut StdRng) -> Hardware {
    let mut hardware = Hardware {
        slots: random.random_range(1..=12),
        threads: random.random_range(1..=8),
        has_spare_core: random.random(),
        link_rate: random.random_range(5e9..60e9),
        staging_rate: random.random_range(3e9..15e9),
        codec_rate: random.random_range(2e9..20e9),
        kernel_rate: random.random_range(20e9..300e9),
        // About half of these periods are empty.
        cores_busy: random_time(random)..random_time(random),
        gpu_busy: random_time(random)..random_time(random),
        ..Hardware::new(*BOTH_WAYS.choose(random).unwrap())
    };
    // Short periods let each rule start and end within a run.
    hardware.tuning.short_copies_for = random_time(random);
    hardware.tuning.core_check_period = MS / 4;
    hardware.tuning.core_backoff = random_time(random);
    hardware.tuning.gpu_backoff_factor = 2;
    hardware.tuning.split_len = [random.random_range(MIB / 4..4 * MIB); 2];
    if random.random_bool(0.2) {
        hardware.tuning.eagerness = Eagerness::Always;
    }
    hardware
}

fn random_bulk(random: &mut StdRng, hardware: &Hardware, chunks: usize) -> TransferPlan {
    let is_staged = random.random();
    let is_packable = random.random();
    let longest = if is_staged || is_packable { hardware.slot_len() } else { 16 * MIB };
    TransferPlan {
        is_staged,
        is_packable,
        has_receipt: !is_packable && random.random_bool(0.2),
        ..TransferPlan::bulk(chunks, random.random_range(longest / 8..=longest))
    }
}

fn random_small(random: &mut StdRng, start: Duration) -> TransferPlan {
    TransferPlan {
        is_staged: random.random(),
        is_on_lane: random.random_bool(0.3),
        ..TransferPlan::small(start)
    }
}

fn random_mix(random: &mut StdRng, hardware: &Hardware) -> Vec<TransferPlan> {
    let mut plans = Vec::new();
    for _ in 0..random.random_range(1..=20) {
        let start = random_time(random);
        plans.push(if random.random() {
            random_small(random, start)
        } else {
            let chunks = random.random_range(1..=40);
            let turn = random.random::<bool>().then(|| random.random_range(0..2));
            TransferPlan { start, turn, ..random_bulk(random, hardware, chunks) }
        });
    }
    plans
}

/// The model itself checks the bytes and the slots, at each action and at the end.
#[test]
fn every_byte_is_sent_once_and_no_slot_is_shared_or_lost() {
    for_seeds(1000, |random| {
        let hardware = random_hardware(random);
        let records = simulate(&hardware, &random_mix(random, &hardware));
        assert!(records.iter().all(|record| record.error.is_none()));
    });
}

#[test]
fn failures_and_cancellations_lose_no_slot_and_harm_no_other_transfer() {
    for_seeds(1000, |random| {
        let hardware = random_hardware(random);
        let mut plans = random_mix(random, &hardware);
        for plan in &mut plans {
            if random.random_bool(0.25) {
                plan.cancelled_at = Some(2 * random_time(random));
            }
            if random.random_bool(0.25) {
                let steps = [FailingStep::Staging, FailingStep::Enqueuing, FailingStep::Crossing];
                let before = random.random_range(0..plan.chunks);
                plan.fault = Some((*steps.choose(random).unwrap(), before));
            }
        }
        for (plan, record) in plans.iter().zip(simulate(&hardware, &plans)) {
            match (plan.fault, plan.cancelled_at) {
                (None, None) => assert!(record.error.is_none()),
                (Some((FailingStep::Enqueuing | FailingStep::Crossing, _)), _) => {
                    assert!(record.error.is_some() || plan.is_on_lane);
                }
                // Not every chunk is staged, and a cancellation may come too late.
                _ => {}
            }
        }
    });
}

/// Whatever kind of chunks a short transfer has, it ends early among long ones and a flood of small ones.
#[test]
fn nothing_starves() {
    for_seeds(100, |random| {
        let mut hardware = random_hardware(random);
        hardware.slots = hardware.threads + hardware.tuning.spare_slots;
        let start = random_time(random);
        let short = if random.random_bool(0.2) {
            random_small(random, start)
        } else {
            TransferPlan { start, ..random_bulk(random, &hardware, 4) }
        };
        let mut plans = vec![short];
        for _ in 0..3 {
            plans.push(random_bulk(random, &hardware, 1000));
        }
        // Small chunks keep their order among themselves, so only a bulk transfer can pass a flood.
        if !plans[0].skips_queue {
            let flood =
                TransferPlan { chunks: 3000, chunk_len: MIB / 2, ..TransferPlan::small(MS) };
            plans.push(TransferPlan { is_staged: random.random(), ..flood });
        }

        let records = simulate(&hardware, &plans);
        let waited = records[0].ended_at - start;
        let all_ended_at = records.iter().map(|record| record.ended_at).max().unwrap();
        assert!(waited < all_ended_at / 2, "{:?} took {waited:?} of {all_ended_at:?}", plans[0]);
    });
}
