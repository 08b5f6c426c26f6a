//! Deciding, chunk by chunk, whether packing wins. It goes by what it has measured, and reads no clock.

use std::time::{Duration, Instant};

use super::job::Effort;
use crate::codec::Shape;

/// What is assumed until it is measured, in seconds a byte.
const LINK_COST: f64 = 1.0 / 50e9;
const CODEC_COST: f64 = 1.0 / 5e9;

/// One staged chunk in this many goes the way that seems dearer, to keep its cost up to date.
const TRIAL_EVERY: usize = 64;

/// The workers are watched for this long each. If they had a core for under this share of it, the
/// application needs the cores, and they rest.
const WATCH: Duration = Duration::from_millis(5);
const UNCROWDED: f64 = 0.75;
const REST: Duration = Duration::from_millis(100);

/// Seconds a byte, over the last few dozen chunks.
#[derive(Clone, Copy, Default)]
struct Cost {
    seconds: f64,
    bytes: f64,
}

impl Cost {
    fn add(&mut self, time: Duration, bytes: usize) {
        const KEPT: f64 = 0.95;
        self.seconds = KEPT * self.seconds + time.as_secs_f64();
        self.bytes = KEPT * self.bytes + bytes as f64;
    }

    fn get(self) -> Option<f64> {
        (self.bytes > 0.0).then(|| self.seconds / self.bytes)
    }
}

#[derive(Clone, Copy, Default)]
struct Costs {
    packing: Cost,
    copying: Cost,
    choices: usize,
}

pub(super) struct Policy {
    threads: usize,
    link: Cost,
    last_copy: Option<Instant>,
    by_shape: [Costs; Shape::ALL.len()],
    watched: Effort,
    cores_rest_until: Option<Instant>,
}

impl Policy {
    pub(super) fn new(threads: usize) -> Self {
        let (link, last_copy, by_shape, watched, cores_rest_until) = Default::default();
        Self { threads, link, last_copy, by_shape, watched, cores_rest_until }
    }

    pub(super) fn note_copy(&mut self, bytes: usize, queued_at: Instant, now: Instant) {
        let started = self.last_copy.replace(now).map_or(queued_at, |last| last.max(queued_at));
        self.link.add(now - started, bytes);
    }

    pub(super) fn note_staging(&mut self, shape: Shape, packed: bool, len: usize, effort: Effort) {
        let costs = &mut self.by_shape[shape as usize];
        if packed { &mut costs.packing } else { &mut costs.copying }.add(effort.running, len);
    }

    /// Hears of work on a chunk that the link could have carried without a core.
    pub(super) fn note_optional_work(&mut self, effort: Effort, now: Instant) {
        let Effort { elapsed, running } = &mut self.watched;
        (*elapsed, *running) = (*elapsed + effort.elapsed, *running + effort.running);
        if *elapsed >= WATCH * self.threads.max(4) as u32 {
            if *running < elapsed.mul_f64(UNCROWDED) {
                self.cores_rest_until = Some(now + REST);
            }
            self.watched = Effort::default();
        }
    }

    pub(super) fn cores_rest(&self, now: Instant) -> bool {
        self.cores_rest_until.is_some_and(|until| now < until)
    }

    /// For a chunk whose host side is pinned: only if the workers would be done with it, after the
    /// `packing` bytes that they have, before the link is done with the `raw` ones.
    pub(super) fn packs_direct(
        &self,
        shape: Shape,
        len: usize,
        packing: usize,
        raw: usize,
    ) -> bool {
        let cost = self.by_shape[shape as usize].packing.get().unwrap_or(CODEC_COST);
        let by_cores = cost * (packing / self.threads + len) as f64;
        by_cores < self.link.get().unwrap_or(LINK_COST) * raw as f64
    }

    /// For a chunk that a worker must touch either way: if the link is what holds things up, or if
    /// packing takes a core no longer than copying.
    pub(super) fn packs_staged(&mut self, shape: Shape, link_is_behind: bool) -> bool {
        let costs = &mut self.by_shape[shape as usize];
        costs.choices += 1;
        let is_cheaper = match (costs.packing.get(), costs.copying.get()) {
            (Some(packing), Some(copying)) => packing <= copying,
            _ => true,
        };
        link_is_behind || is_cheaper != costs.choices.is_multiple_of(TRIAL_EVERY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::MIB;

    const SHAPE: Shape = Shape::Words64;
    const CHUNK: usize = 4 * MIB;

    fn effort(elapsed: u64, running: u64) -> Effort {
        Effort { elapsed: Duration::from_micros(elapsed), running: Duration::from_micros(running) }
    }

    #[test]
    fn the_last_chunks_are_left_to_the_link() {
        let (mut policy, start) = (Policy::new(2), Instant::now());
        policy.note_staging(SHAPE, true, CHUNK, effort(500, 500));
        policy.note_copy(CHUNK, start, start + Duration::from_micros(100));
        assert!(policy.packs_direct(SHAPE, CHUNK, 0, 6 * CHUNK));
        assert!(!policy.packs_direct(SHAPE, CHUNK, 0, 4 * CHUNK));
        assert!(!policy.packs_direct(SHAPE, CHUNK, 4 * CHUNK, 14 * CHUNK));
        assert!(policy.packs_direct(SHAPE, CHUNK, 4 * CHUNK, 16 * CHUNK));
    }

    #[test]
    fn a_codec_that_is_slower_than_a_copy_runs_only_for_a_full_link_and_for_trials() {
        for (packing, expected) in [(400, 2 * TRIAL_EVERY - 2), (600, 2)] {
            let mut policy = Policy::new(2);
            policy.note_staging(SHAPE, true, CHUNK, effort(9000, packing));
            policy.note_staging(SHAPE, false, CHUNK, effort(500, 500));
            let packed = (0..2 * TRIAL_EVERY).filter(|_| policy.packs_staged(SHAPE, false));
            assert_eq!(packed.count(), expected);
            assert!((0..TRIAL_EVERY).all(|_| policy.packs_staged(SHAPE, true)));
        }
    }

    #[test]
    fn workers_that_lose_their_cores_rest_for_a_while() {
        let (mut policy, now) = (Policy::new(8), Instant::now());
        policy.note_optional_work(effort(3000, 500), now);
        (0..200).for_each(|_| policy.note_optional_work(effort(500, 490), now));
        assert!(!policy.cores_rest(now), "one interruption is no crowd");
        (0..80).for_each(|_| policy.note_optional_work(effort(1000, 500), now));
        assert!(policy.cores_rest(now + REST / 2) && !policy.cores_rest(now + REST));
    }
}
