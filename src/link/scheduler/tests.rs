//! Each of the scheduler's rules, in a scenario that shows it.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::model::{BOTH_WAYS, FailingStep, Hardware, MS, TransferPlan, TransferRecord, simulate};
use super::{Action, ChunkState, LinkEvent, Scheduler, Snapshot, WaitHint};
use crate::codec::Shape;
use crate::driver::Direction;
use crate::error::Error;
use crate::system::{KIB, MIB};
use crate::tuning::{Eagerness, Tuning};

const DIRECT_CHUNK: usize = 16 * MIB;

fn direct(chunks: usize) -> TransferPlan {
    TransferPlan::bulk(chunks, DIRECT_CHUNK)
}

fn staged(hardware: &Hardware, chunks: usize) -> TransferPlan {
    TransferPlan { is_staged: true, ..TransferPlan::bulk(chunks, hardware.slot_len()) }
}

fn packable(hardware: &Hardware, chunks: usize) -> TransferPlan {
    TransferPlan { is_packable: true, ..TransferPlan::bulk(chunks, hardware.slot_len()) }
}

fn on_lane(start: Duration) -> TransferPlan {
    TransferPlan { is_on_lane: true, ..TransferPlan::small(start) }
}

fn alone(hardware: &Hardware, plan: TransferPlan) -> TransferRecord {
    simulate(hardware, &[plan]).remove(0)
}

/// Returns the longest period without a kernel launch, between two launches.
fn longest_pause_in_packing(record: &TransferRecord) -> Duration {
    let launches: Vec<_> = record.packed().map(|sent| sent.queued_at).collect();
    launches.windows(2).map(|two| two[1] - two[0]).max().unwrap()
}

#[test]
fn one_transfer_keeps_the_link_full_with_two_copies_queued() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        let record = alone(&hardware, direct(50));
        assert_eq!(record.ended_at, 50 * hardware.copy_time(DIRECT_CHUNK));
        assert_eq!(record.sent.iter().map(|sent| sent.behind).max(), Some(1));
    }
}

#[test]
fn a_sender_that_keeps_losing_its_core_queues_enough_to_cover_its_absence() {
    for direction in BOTH_WAYS {
        let hardware = Hardware { sender_slice: Some(3 * MS), ..Hardware::new(direction) };
        let link_time = 1000 * hardware.copy_time(DIRECT_CHUNK);
        let record = alone(&hardware, direct(1000));
        assert!(record.ended_at < link_time.mul_f64(1.03));
        assert!(record.sent.iter().all(|sent| sent.behind < 40));
    }
}

#[test]
fn short_copies_fill_the_window_by_their_bytes_up_to_a_limit() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        for (len, queued) in [(hardware.slot_len() / 4, 8), (KIB, hardware.tuning.max_bulk_copies)]
        {
            let record = alone(&hardware, TransferPlan::bulk(50, len));
            assert_eq!(record.sent.iter().map(|sent| sent.behind + 1).max(), Some(queued));
        }
    }
}

#[test]
fn staging_overlaps_with_copying() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        let link_time = 500 * hardware.copy_time(hardware.slot_len());
        assert!(alone(&hardware, staged(&hardware, 500)).ended_at < link_time.mul_f64(1.05));
    }
}

#[test]
fn bulk_transfers_take_turns() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        for plan in [direct(100), staged(&hardware, 100)] {
            let records = simulate(&hardware, &[plan.clone(), plan.clone(), plan]);
            for record in &records {
                assert!(record.ended_at > records[2].ended_at.mul_f64(0.95));
            }
        }
    }
}

#[test]
fn transfers_that_share_a_turn_go_in_order_and_get_one_share() {
    let hardware = Hardware::new(Direction::Upload);
    let half = TransferPlan { turn: Some(1), ..direct(20) };
    let records = simulate(&hardware, &[half.clone(), half, direct(40)]);
    let copy = hardware.copy_time(DIRECT_CHUNK);
    let ends: Vec<_> = records.iter().map(|record| record.ended_at).collect();
    assert_eq!(ends, [39 * copy, 79 * copy, 80 * copy]);
}

#[test]
fn a_newcomer_waits_for_the_window_and_one_turn() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        let records = simulate(&hardware, &[direct(100), TransferPlan { start: MS, ..direct(1) }]);
        assert!(records[1].ended_at <= MS + 4 * hardware.copy_time(DIRECT_CHUNK));
    }
}

#[test]
fn a_small_transfer_in_the_queue_passes_every_bulk_one() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        let mut plans = vec![direct(10); 20];
        plans.push(TransferPlan::small(MS));
        let small = simulate(&hardware, &plans).pop().unwrap();
        assert!(small.ended_at <= MS + 2 * hardware.copy_time(DIRECT_CHUNK));
    }
}

#[test]
fn a_small_transfer_needs_no_room_in_the_window() {
    let hardware = Hardware::new(Direction::Upload);
    // The receipt makes the sender poll, so it hears of the newcomer while its window is full.
    let bulk = TransferPlan { has_receipt: true, ..direct(10) };
    let records = simulate(&hardware, &[bulk, TransferPlan::small(MS / 10)]);
    assert_eq!((records[1].sent[0].queued_at, records[1].sent[0].behind), (MS / 10, 2));
}

#[test]
fn copies_are_short_for_a_while_after_a_small_transfer_on_a_lane() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        let Tuning { split_len, short_copies_for, .. } = hardware.tuning;
        let short = split_len[hardware.direction as usize];
        let records = simulate(&hardware, &[direct(2000), on_lane(MS), on_lane(10 * MS)]);
        assert!(records[2].ended_at <= 10 * MS + 3 * hardware.copy_time(short));

        let until = 10 * MS + short_copies_for;
        let lens_in = |period: Range<Duration>| {
            let sent = records[0].sent.iter().filter(|sent| period.contains(&sent.queued_at));
            let mut lens: Vec<_> = sent.map(|sent| sent.bytes.len()).collect();
            lens.dedup();
            lens
        };
        assert_eq!(lens_in(Duration::ZERO..MS), [DIRECT_CHUNK]);
        assert_eq!(lens_in(MS..until), [short]);
        assert_eq!(lens_in(until + MS..Duration::MAX), [DIRECT_CHUNK]);
    }
}

#[test]
fn beside_a_lane_one_copy_is_queued_and_the_second_follows_as_the_lane_ends() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        let records = simulate(&hardware, &[on_lane(Duration::ZERO), direct(3)]);
        let queued_at = [0, 1].map(|index| records[1].sent[index].queued_at);
        assert_eq!(queued_at, [Duration::ZERO, records[0].ended_at]);
    }
}

#[test]
fn the_workers_pack_from_the_front_while_the_link_copies_from_the_back() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        let record = alone(&hardware, packable(&hardware, 500));
        let raw = record.sent.iter().filter(|sent| !sent.is_packed);
        let first_raw = raw.map(|sent| sent.bytes.start).min().unwrap();
        assert!(record.packed().all(|sent| sent.bytes.end <= first_raw));
        assert!(record.ended_at < 300 * hardware.copy_time(hardware.slot_len()));
    }
}

#[test]
fn pinned_chunks_go_raw_where_the_link_would_be_done_first() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        assert_eq!(alone(&hardware, packable(&hardware, 8)).packed().count(), 0);

        // Even with one slow worker, the transfer does not end up waiting for it.
        let hardware = Hardware { threads: 1, codec_rate: 1e9, ..hardware };
        let record = alone(&hardware, packable(&hardware, 2000));
        assert!(record.packed().count() > 0);
        assert!(record.ended_at < 2000 * hardware.copy_time(hardware.slot_len()));
    }
}

#[test]
fn chunks_that_the_workers_turn_down_do_not_wait_for_an_idle_link() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        // The workers turn down every chunk of a codec this slow.
        let tuning = Tuning { codec_cost: 1.0, ..hardware.tuning };
        let hardware = Hardware { tuning, ..hardware };
        let records = simulate(&hardware, &[direct(100), packable(&hardware, 4)]);
        assert_eq!(records[1].packed().count(), 0);
        assert!(records[1].ended_at < records[0].ended_at / 10);
    }
}

#[test]
fn staged_chunks_are_packed_if_that_is_cheaper_or_the_link_is_behind() {
    let packed_of_1000 = |link_rate, codec_rate| {
        let hardware = Hardware { link_rate, codec_rate, ..Hardware::new(Direction::Upload) };
        let hardware = Hardware { threads: 1, slots: 7, ..hardware };
        let plan = TransferPlan { is_packable: true, ..staged(&hardware, 1000) };
        alone(&hardware, plan).packed().count()
    };
    assert!(packed_of_1000(50e9, 20e9) > 950);
    assert!(packed_of_1000(50e9, 5e9) < 100);
    assert!(packed_of_1000(1e9, 5e9) > 600);
}

#[test]
fn an_eager_scheduler_packs_every_chunk_whatever_the_application_does() {
    for mut hardware in BOTH_WAYS.map(Hardware::new) {
        hardware.tuning.eagerness = Eagerness::Always;
        hardware.cores_busy = Duration::ZERO..Duration::MAX;
        hardware.gpu_busy = MS..20 * MS;
        for is_staged in [false, true] {
            let plan = TransferPlan { is_staged, ..packable(&hardware, 300) };
            assert_eq!(alone(&hardware, plan).packed().count(), 300);
        }
    }
}

#[test]
fn fewer_kernels_are_queued_after_a_small_transfer() {
    let mut hardware = Hardware { kernel_rate: 20e9, ..Hardware::new(Direction::Download) };
    hardware.tuning.eagerness = Eagerness::Always;
    let records = simulate(&hardware, &[packable(&hardware, 100), on_lane(5 * MS)]);
    let most_queued = |is_after: bool| {
        let sent = records[0].packed().filter(|sent| (sent.queued_at > 5 * MS) == is_after);
        sent.map(|sent| sent.behind + 1).max().unwrap()
    };
    assert_eq!([false, true].map(most_queued), [hardware.tuning.max_kernels, 1]);
}

#[test]
fn packing_backs_off_while_the_application_needs_the_cores() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        let plan = packable(&hardware, 8000);
        assert!(longest_pause_in_packing(&alone(&hardware, plan.clone())) < 2 * MS);

        let hardware = Hardware { cores_busy: 10 * MS..20 * MS, ..hardware };
        let pause = longest_pause_in_packing(&alone(&hardware, plan));
        assert!(pause.abs_diff(hardware.tuning.core_backoff) < 10 * MS, "{pause:?}");
    }
}

#[test]
fn packing_backs_off_from_a_busy_gpu_and_only_launched_chunks_wait_for_it() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        let hardware = Hardware { gpu_busy: 10 * MS..15 * MS, ..hardware };
        for is_staged in [false, true] {
            let record = alone(&hardware, TransferPlan { is_staged, ..packable(&hardware, 8000) });
            let pause = longest_pause_in_packing(&record);
            let expected = 5 * MS * (1 + hardware.tuning.gpu_backoff_factor);
            assert!(pause.abs_diff(expected) < 10 * MS, "{pause:?}");
        }

        // Chunks that were chosen for packing and not yet launched go raw after all.
        let hardware = Hardware { gpu_busy: Duration::ZERO..100 * MS, ..hardware };
        let record = alone(&hardware, packable(&hardware, 100));
        assert_eq!(record.packed().count(), hardware.tuning.max_kernels);
        assert!(record.sent.iter().all(|sent| sent.queued_at < 20 * MS));
    }
}

#[test]
fn a_cancelled_transfer_ends_without_waiting_for_its_turns() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        for plan in [direct(1000), staged(&hardware, 1000), packable(&hardware, 1000)] {
            let cancelled = TransferPlan { cancelled_at: Some(2 * MS), ..plan.clone() };
            let records = simulate(&hardware, &[cancelled, plan]);
            assert!(matches!(records[0].error, Some(Error::Cancelled)));
            assert!(records[0].ended_at < 4 * MS);
            assert!(records[1].error.is_none());
        }
    }
}

#[test]
fn a_failure_at_any_step_ends_its_transfer_and_spares_another_in_the_same_turn() {
    for hardware in BOTH_WAYS.map(Hardware::new) {
        for step in [FailingStep::Staging, FailingStep::Enqueuing, FailingStep::Crossing] {
            let plan = TransferPlan { turn: Some(1), ..staged(&hardware, 100) };
            let failing = TransferPlan { fault: Some((step, 5)), ..plan.clone() };
            let records = simulate(&hardware, &[failing, plan]);
            assert!(matches!(records[0].error, Some(Error::Internal { .. })));
            assert!(records[0].sent.len() <= 6 + hardware.slots);
            assert!(records[1].error.is_none());
        }
    }
}

#[test]
fn a_split_chunk_that_fails_keeps_its_slot_until_its_front_has_landed() {
    let hardware = Hardware { slots: 1, ..Hardware::new(Direction::Upload) };
    let failing = TransferPlan { fault: Some((FailingStep::Enqueuing, 1)), ..staged(&hardware, 1) };
    let records = simulate(&hardware, &[failing, staged(&hardware, 1), on_lane(Duration::ZERO)]);
    let [front] = &records[0].sent[..] else { panic!("only the front was to be sent") };
    assert!(front.bytes.len() < hardware.slot_len());
    assert_eq!(records[0].ended_at, front.queued_at + hardware.copy_time(front.bytes.len()));
}

#[test]
fn only_a_short_upload_with_a_spare_core_polls_for_its_workers() {
    let hint = |has_spare_core, queued_bytes| {
        let now = Instant::now();
        let mut scheduler =
            Scheduler::new(Direction::Upload, 1, 1, has_spare_core, &Tuning::standard());
        let chunk = ChunkState { len: MIB, is_staged: true, ..ChunkState::default() };
        scheduler.on(LinkEvent::Submitted(chunk), now);
        let snapshot =
            Snapshot { now, queued_bytes, lane_is_busy: false, gpu_is_backed_off: false };
        assert!(matches!(scheduler.next_action(&snapshot), Some(Action::Stage(_))));
        assert!(scheduler.next_action(&snapshot).is_none());
        scheduler.wait_hint(queued_bytes)
    };
    assert_eq!(hint(true, DIRECT_CHUNK), WaitHint::Poll);
    assert_eq!(hint(true, DIRECT_CHUNK + 1), WaitHint::Sleep);
    assert_eq!(hint(false, DIRECT_CHUNK), WaitHint::Sleep);
}

#[test]
fn the_link_is_fed_before_any_slot_is_assigned() {
    let now = Instant::now();
    let mut scheduler = Scheduler::new(Direction::Upload, 1, 1, true, &Tuning::standard());
    for is_staged in [true, false] {
        let chunk = ChunkState { len: MIB, is_staged, ..ChunkState::default() };
        scheduler.on(LinkEvent::Submitted(chunk), now);
    }
    let snapshot =
        Snapshot { now, queued_bytes: 2 * MIB, lane_is_busy: false, gpu_is_backed_off: false };
    assert!(matches!(scheduler.next_action(&snapshot), Some(Action::Enqueue(_))));
}

#[test]
fn no_worker_is_asked_to_pack_during_a_gpu_backoff() {
    for gpu_is_backed_off in [false, true] {
        let now = Instant::now();
        let mut scheduler = Scheduler::new(Direction::Upload, 1, 1, true, &Tuning::standard());
        let shape = Some(Shape::Words64);
        let chunk = ChunkState { len: MIB, is_staged: true, shape, ..ChunkState::default() };
        scheduler.on(LinkEvent::Submitted(chunk), now);
        let snapshot = Snapshot { now, queued_bytes: MIB, lane_is_busy: false, gpu_is_backed_off };
        let Some(Action::Stage(chunk)) = scheduler.next_action(&snapshot) else {
            panic!("the chunk was to be staged");
        };
        assert_eq!(chunk.is_packed, !gpu_is_backed_off);
    }
}

#[test]
fn during_a_backoff_packable_chunks_fill_the_window_of_direct_ones() {
    let hardware = Hardware { gpu_busy: 10 * MS..15 * MS, ..Hardware::new(Direction::Download) };
    let record = alone(&hardware, packable(&hardware, 2000));
    let most_queued = |period: Range<Duration>| {
        let sent = record.sent.iter().filter(|sent| period.contains(&sent.queued_at));
        sent.filter(|sent| !sent.is_packed).map(|sent| sent.behind + 1).max().unwrap()
    };
    assert_eq!(most_queued(Duration::ZERO..10 * MS), 2);
    assert_eq!(most_queued(20 * MS..30 * MS), 2 * DIRECT_CHUNK / hardware.slot_len());
}
