//! Decides whether packing wins. It goes by the measurements that it is given, and reads no clock.
//!
//! A chunk is packed only if it passes each of these gates:
//!
//! 1. Its transfer is large enough: [`suits_transfer`].
//! 2. A sample of its range shrinks enough: [`PackableRange::judge`](super::PackableRange::judge).
//! 3. The GPU runs a trial kernel within [`probe_timeout`].
//! 4. When its turn comes, packing seems faster: [`PackingPolicy::packs_direct`] or
//!    [`PackingPolicy::packs_staged`].
//! 5. No [`Backoff`] is on. One starts when the application needs the cores, and one when it needs the GPU.

#![forbid(unsafe_code)]

use std::mem;
use std::time::{Duration, Instant};

use crate::codec::Shape;
use crate::tuning::{Eagerness, Tuning};

pub(super) fn suits_transfer(bytes: usize, tuning: &Tuning) -> bool {
    bytes >= tuning.packed_transfer
}

/// Returns how long a transfer waits for the probe's kernel.
pub(super) fn probe_timeout(transfer_bytes: usize, tuning: &Tuning) -> Duration {
    match tuning.eagerness {
        Eagerness::Measured => {
            let micros = transfer_bytes / tuning.bytes_per_probe_micro;
            Duration::from_micros(micros as u64)
                .clamp(tuning.min_probe_timeout, tuning.max_probe_timeout)
        }
        Eagerness::Always => Duration::MAX,
    }
}

/// A period in which packing leaves the cores or the GPU to the application.
#[derive(Default)]
pub(super) struct Backoff {
    until: Option<Instant>,
}

impl Backoff {
    pub(super) fn is_on(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }

    /// Backs off from a GPU that has kept a kernel waiting for `delay`.
    pub(super) fn note_late_kernel(&mut self, delay: Duration, now: Instant, tuning: &Tuning) {
        self.extend_to(now + (delay * tuning.gpu_backoff_factor).min(tuning.max_gpu_backoff));
    }

    pub(super) fn extend_to(&mut self, until: Instant) {
        self.until = self.until.max(Some(until));
    }
}

/// The time that a worker spent on a chunk.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StagingTime {
    pub(super) elapsed: Duration,
    /// The part of that time in which the worker had a core.
    pub(super) on_core: Duration,
}

/// A moving average of the seconds that a byte takes.
#[derive(Clone, Copy, Default)]
struct ByteCost {
    seconds: f64,
    bytes: f64,
}

impl ByteCost {
    fn add(&mut self, time: Duration, bytes: usize, decay: f64) {
        self.seconds = decay * self.seconds + time.as_secs_f64();
        self.bytes = decay * self.bytes + bytes as f64;
    }

    fn get(self) -> Option<f64> {
        (self.bytes > 0.0).then(|| self.seconds / self.bytes)
    }
}

/// Chooses between packed and raw for each chunk of one direction, from what earlier chunks cost.
pub(super) struct PackingPolicy {
    tuning: Tuning,
    threads: usize,
    link_cost: ByteCost,
    last_copy_end: Option<Instant>,
    /// The last two times at which the end of a copy was seen far too late, the earlier one first.
    stalls: [Option<Instant>; 2],
    /// What packing or unpacking costs a worker, for each shape.
    codec_costs: [ByteCost; Shape::ALL.len()],
    /// What staging raw bytes costs a worker, for each shape.
    copy_costs: [ByteCost; Shape::ALL.len()],
    /// The number of staged chunks so far, for each shape.
    staged_chunks: [usize; Shape::ALL.len()],
    /// The optional work since the workers' share of the cores was last checked.
    optional_work: StagingTime,
    core_backoff: Backoff,
}

impl PackingPolicy {
    pub(super) fn new(threads: usize, tuning: &Tuning) -> Self {
        Self {
            tuning: *tuning,
            threads,
            link_cost: ByteCost::default(),
            last_copy_end: None,
            stalls: [None; 2],
            codec_costs: Default::default(),
            copy_costs: Default::default(),
            staged_chunks: Default::default(),
            optional_work: StagingTime::default(),
            core_backoff: Backoff::default(),
        }
    }

    /// Records a bulk copy that has just ended. It started once the one before it had ended.
    pub(super) fn note_copy(&mut self, bytes: usize, queued_at: Instant, now: Instant) {
        let started = self.last_copy_end.replace(now).map_or(queued_at, |end| end.max(queued_at));
        let expected = Duration::from_secs_f64(self.link_cost() * bytes as f64);
        if now - started > 2 * expected + self.tuning.stall {
            self.stalls = [self.stalls[1], Some(now)];
        }
        self.link_cost.add(now - started, bytes, self.tuning.cost_decay);
    }

    /// Returns the bytes that keep the link busy while the sender has no core, if it has lately lost its core
    /// twice. Once may be chance.
    pub(super) fn stall_cover(&self, now: Instant) -> Option<usize> {
        let is_recent = now.saturating_duration_since(self.stalls[0]?) < self.tuning.stalls_within;
        is_recent.then(|| (self.tuning.covered_stall.as_secs_f64() / self.link_cost()) as usize)
    }

    fn link_cost(&self) -> f64 {
        self.link_cost.get().unwrap_or(self.tuning.link_cost)
    }

    pub(super) fn note_staging(
        &mut self,
        shape: Shape,
        is_packed: bool,
        len: usize,
        time: StagingTime,
    ) {
        let costs = if is_packed { &mut self.codec_costs } else { &mut self.copy_costs };
        costs[shape as usize].add(time.on_core, len, self.tuning.cost_decay);
    }

    /// Records work on a chunk that the link could have carried without a core. If the workers often
    /// lose their cores during such work, the application needs them, and packing backs off.
    pub(super) fn note_optional_work(&mut self, time: StagingTime, now: Instant) {
        let tuning = &self.tuning;
        self.optional_work.elapsed += time.elapsed;
        self.optional_work.on_core += time.on_core;
        let period = tuning.core_check_period * self.threads.max(tuning.core_check_threads) as u32;
        if self.optional_work.elapsed >= period {
            let StagingTime { elapsed, on_core } = mem::take(&mut self.optional_work);
            if on_core < elapsed.mul_f64(tuning.min_core_share) {
                self.core_backoff.extend_to(now + tuning.core_backoff);
            }
        }
    }

    /// Whether tests have asked for every packable chunk to be packed. Nothing backs off then.
    pub(super) fn packs_everything(&self) -> bool {
        self.tuning.eagerness == Eagerness::Always
    }

    pub(super) fn cores_are_backed_off(&self, now: Instant) -> bool {
        !self.packs_everything() && self.core_backoff.is_on(now)
    }

    /// Whether a kernel that is still queued after `delay` must be waiting behind the application's.
    pub(super) fn is_kernel_late(&self, delay: Duration) -> bool {
        !self.packs_everything() && delay > self.tuning.late_kernel
    }

    /// Whether to pack a chunk whose host memory is pinned. That wins only if the workers would be done
    /// with it, after the `packed_bytes` that they have, before the link is done with the `raw_bytes`.
    pub(super) fn packs_direct(
        &self,
        shape: Shape,
        len: usize,
        packed_bytes: usize,
        raw_bytes: usize,
    ) -> bool {
        let codec_cost = self.codec_costs[shape as usize].get().unwrap_or(self.tuning.codec_cost);
        let workers_need = codec_cost * (packed_bytes / self.threads + len) as f64;
        self.packs_everything() || workers_need < self.link_cost() * raw_bytes as f64
    }

    /// Whether to pack a chunk that a worker must touch either way. That wins if the link is the
    /// bottleneck, or if packing takes a core no longer than copying.
    pub(super) fn packs_staged(&mut self, shape: Shape, link_is_behind: bool) -> bool {
        let shape = shape as usize;
        self.staged_chunks[shape] += 1;
        let is_trial = self.staged_chunks[shape].is_multiple_of(self.tuning.trial_interval);
        let seems_cheaper = match (self.codec_costs[shape].get(), self.copy_costs[shape].get()) {
            (Some(codec), Some(copy)) => codec <= copy,
            _ => true,
        };
        self.packs_everything() || link_is_behind || seems_cheaper != is_trial
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::MIB;

    const SHAPE: Shape = Shape::Words64;
    const CHUNK: usize = 4 * MIB;

    fn micros(elapsed: u64, on_core: u64) -> StagingTime {
        StagingTime {
            elapsed: Duration::from_micros(elapsed),
            on_core: Duration::from_micros(on_core),
        }
    }

    #[test]
    fn the_last_chunks_are_left_to_the_link() {
        let mut policy = PackingPolicy::new(2, &Tuning::standard());
        let start = Instant::now();
        policy.note_staging(SHAPE, true, CHUNK, micros(500, 500));
        policy.note_copy(CHUNK, start, start + Duration::from_micros(100));
        assert!(policy.packs_direct(SHAPE, CHUNK, 0, 6 * CHUNK));
        assert!(!policy.packs_direct(SHAPE, CHUNK, 0, 4 * CHUNK));
        assert!(!policy.packs_direct(SHAPE, CHUNK, 4 * CHUNK, 14 * CHUNK));
        assert!(policy.packs_direct(SHAPE, CHUNK, 4 * CHUNK, 16 * CHUNK));
    }

    #[test]
    fn a_codec_that_is_slower_than_a_copy_runs_only_for_a_full_link_and_for_trials() {
        let tuning = Tuning::standard();
        let interval = tuning.trial_interval;
        for (packing, expected) in [(400, 2 * interval - 2), (600, 2)] {
            let mut policy = PackingPolicy::new(2, &tuning);
            policy.note_staging(SHAPE, true, CHUNK, micros(9000, packing));
            policy.note_staging(SHAPE, false, CHUNK, micros(500, 500));
            let packed = (0..2 * interval).filter(|_| policy.packs_staged(SHAPE, false));
            assert_eq!(packed.count(), expected);
            assert!((0..interval).all(|_| policy.packs_staged(SHAPE, true)));
        }
    }

    #[test]
    fn workers_that_lose_their_cores_back_off_for_a_while() {
        let tuning = Tuning::standard();
        let mut policy = PackingPolicy::new(8, &tuning);
        let now = Instant::now();
        policy.note_optional_work(micros(3000, 500), now);
        for _ in 0..200 {
            policy.note_optional_work(micros(500, 490), now);
        }
        assert!(!policy.cores_are_backed_off(now), "one interruption is not enough");
        for _ in 0..80 {
            policy.note_optional_work(micros(1000, 500), now);
        }
        assert!(policy.cores_are_backed_off(now + tuning.core_backoff / 2));
        assert!(!policy.cores_are_backed_off(now + tuning.core_backoff));
    }

    #[test]
    fn the_gpu_backoff_grows_with_the_delay_up_to_a_limit_and_never_shrinks() {
        let tuning = Tuning::standard();
        let now = Instant::now();
        let mut backoff = Backoff::default();
        for (delay, expected) in [(3, 60), (10, 200), (1, 200), (1000, 5000)] {
            backoff.note_late_kernel(Duration::from_millis(delay), now, &tuning);
            let end = now + Duration::from_millis(expected);
            assert!(backoff.is_on(end - Duration::from_micros(1)) && !backoff.is_on(end));
        }
    }

    #[test]
    fn a_larger_transfer_waits_longer_for_the_probe_within_limits() {
        let timeouts = [32_000_000, 2_000_000_000, 50_000_000_000]
            .map(|bytes| probe_timeout(bytes, &Tuning::standard()).as_micros());
        assert_eq!(timeouts, [150, 400, 1000]);
    }
}
