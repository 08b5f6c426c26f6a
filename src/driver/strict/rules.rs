//! CUDA's rules for memory and ordering, checked on the sequence of calls.
//!
//! Order is tracked with vector clocks, so a missing wait is caught on every run, not only on one
//! where the race is lost.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use crate::driver::{Access, Span};

/// A vector clock, which says for each stream how many of its steps are known to come before some
/// point.
#[derive(Clone, Default)]
pub(super) struct Clock(BTreeMap<usize, u64>);

impl Clock {
    fn join(&mut self, other: &Self) {
        for (&stream, &steps) in &other.0 {
            let known = self.0.entry(stream).or_default();
            *known = steps.max(*known);
        }
    }

    fn follows(&self, other: &Self) -> bool {
        other.0.iter().all(|(stream, steps)| self.0.get(stream).is_some_and(|known| known >= steps))
    }
}

struct TrackedRegion {
    end: usize,
    /// The point after the region's allocation and the last kernel that wrote it.
    made: Clock,
    /// The point after every use so far.
    used: Clock,
}

#[derive(Default)]
struct TrackedRegions(BTreeMap<usize, TrackedRegion>);

impl TrackedRegions {
    fn overlapping(&mut self, range: &Range<usize>) -> Option<(usize, &mut TrackedRegion)> {
        let (&start, region) = self.0.range_mut(..range.end).next_back()?;
        (range.start < region.end).then_some((start, region))
    }

    fn insert(&mut self, range: Range<usize>, made: Clock) {
        self.0.insert(range.start, TrackedRegion { end: range.end, used: made.clone(), made });
    }
}

pub(super) type Verdict = Result<(), &'static str>;

fn require(holds: bool, violation: &'static str) -> Verdict {
    if holds { Ok(()) } else { Err(violation) }
}

#[derive(Default)]
pub(super) struct Rules {
    streams: HashMap<usize, Clock>,
    pub(super) events: HashMap<usize, Clock>,
    /// The work that some host thread has seen finish.
    finished: Clock,
    allocations: TrackedRegions,
    pinned: TrackedRegions,
    /// Adopted memory, which may overlap anything and whose owner orders its use.
    pub(super) foreign: Vec<Range<u64>>,
}

impl Rules {
    pub(super) fn allocations(&self) -> usize {
        self.allocations.0.len()
    }

    pub(super) fn pinned_regions(&self) -> usize {
        self.pinned.0.len()
    }

    pub(super) fn is_allocated(&mut self, span: Span) -> bool {
        let device = span.device as usize..span.device as usize + span.len;
        self.allocations.overlapping(&device).is_some() || self.is_foreign(span.device, span.len)
    }

    fn is_foreign(&self, address: u64, len: usize) -> bool {
        self.foreign.iter().any(|range| range.start <= address && address + len as u64 <= range.end)
    }

    /// Adds a step to a stream, and returns the stream's clock at that step.
    pub(super) fn step(&mut self, stream: usize) -> Clock {
        let clock = self.streams.entry(stream).or_default();
        clock.join(&self.finished);
        *clock.0.entry(stream).or_default() += 1;
        clock.clone()
    }

    pub(super) fn stream_wait(&mut self, stream: usize, event: usize) {
        if let Some(event) = self.events.get(&event) {
            self.streams.entry(stream).or_default().join(event);
        }
    }

    pub(super) fn saw_finish(&mut self, work: &Clock) {
        self.finished.join(work);
    }

    pub(super) fn allocated(&mut self, address: u64, len: usize, stream: usize) {
        let now = self.step(stream);
        self.allocations.insert(address as usize..address as usize + len, now);
    }

    pub(super) fn free(&mut self, address: u64, len: usize, stream: usize) -> Verdict {
        let address = address as usize;
        let now = self.step(stream);
        let region = self.allocations.0.remove(&address).ok_or("free of no live allocation")?;
        require(region.end == address + len, "free with another length than was allocated")?;
        require(now.follows(&region.used), "free is not ordered after every use")
    }

    pub(super) fn may_pin(&mut self, range: &Range<usize>) -> Verdict {
        require(!range.is_empty(), "pin of no bytes")?;
        require(self.pinned.overlapping(range).is_none(), "pin of memory that is pinned")
    }

    pub(super) fn pinned(&mut self, range: Range<usize>) {
        self.pinned.insert(range, Clock::default());
    }

    pub(super) fn unpin(&mut self, address: usize) -> Verdict {
        let region = self.pinned.0.remove(&address).ok_or("unpin of no pinned region's start")?;
        require(self.finished.follows(&region.used), "unpin while a copy may be running")
    }

    pub(super) fn kernel(&mut self, block: u64, access: Access, stream: usize) -> Verdict {
        let now = self.step(stream);
        if self.is_foreign(block, 1) {
            return Ok(());
        }
        let region = self.allocations.0.get_mut(&(block as usize));
        let region = region.ok_or("kernel with no live allocation")?;
        require(now.follows(&region.made), "kernel is not ordered after its memory was written")?;
        if access == Access::Write {
            require(now.follows(&region.used), "write is not ordered after every use")?;
            region.made = now.clone();
        }
        region.used.join(&now);
        Ok(())
    }

    /// Checks and records a copy's or a fill's use of device memory.
    pub(super) fn touch(&mut self, address: u64, len: usize, now: &Clock) -> Verdict {
        if self.is_foreign(address, len) {
            return Ok(());
        }
        let device = address as usize..address as usize + len;
        let (start, region) =
            self.allocations.overlapping(&device).ok_or("copy with no live allocation")?;
        require(start <= device.start && device.end <= region.end, "copy past an allocation")?;
        require(now.follows(&region.made), "copy is not ordered after its memory was written")?;
        region.used.join(now);
        Ok(())
    }

    pub(super) fn copy(&mut self, span: Span, stream: usize) -> Verdict {
        let now = self.step(stream);
        self.touch(span.device, span.len, &now)?;

        let host = span.host..span.host + span.len;
        if let Some((start, region)) = self.pinned.overlapping(&host) {
            let within = start <= host.start && host.end <= region.end;
            require(within, "copy across the edge of a pinned region")?;
            region.used.join(&now);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPAN: Span = Span { host: 9000, device: 1000, len: 100 };

    fn allocated_on_stream_0() -> Rules {
        let mut rules = Rules::default();
        rules.allocated(1000, 100, 0);
        rules
    }

    #[test]
    fn another_stream_needs_an_event_before_use_and_before_free() {
        let mut rules = allocated_on_stream_0();
        assert_eq!(rules.copy(SPAN, 1), Err("copy is not ordered after its memory was written"));
        let allocation = rules.step(0);
        rules.events.insert(7, allocation);
        rules.stream_wait(1, 7);
        assert_eq!(rules.copy(SPAN, 1), Ok(()));
        assert_eq!(rules.free(1000, 100, 0), Err("free is not ordered after every use"));
    }

    #[test]
    fn a_kernels_write_follows_every_use_and_precedes_every_read() {
        let mut rules = allocated_on_stream_0();
        let allocation = rules.step(0);
        rules.saw_finish(&allocation);
        assert_eq!(rules.kernel(1000, Access::Read, 1), Ok(()));
        assert_eq!(
            rules.kernel(1000, Access::Write, 0),
            Err("write is not ordered after every use")
        );
        assert_eq!(rules.kernel(1000, Access::Write, 1), Ok(()));
        assert_eq!(rules.copy(SPAN, 0), Err("copy is not ordered after its memory was written"));
        assert!(rules.kernel(1000, Access::Read, 0).is_err());
    }

    #[test]
    fn copies_stay_inside_one_allocation_and_one_pinned_region() {
        let mut rules = allocated_on_stream_0();
        assert_eq!(rules.copy(Span { len: 101, ..SPAN }, 0), Err("copy past an allocation"));
        rules.pinned(9000..9050);
        rules.pinned(9050..9100);
        assert_eq!(rules.copy(SPAN, 0), Err("copy across the edge of a pinned region"));
        assert_eq!(rules.may_pin(&(9010..9020)), Err("pin of memory that is pinned"));
        assert_eq!(rules.free(1000, 100, 0), Ok(()));
        assert_eq!(rules.copy(SPAN, 0), Err("copy with no live allocation"));
    }

    #[test]
    fn unpinning_needs_the_copy_seen_to_finish() {
        for (waits, verdict) in [(false, Err("unpin while a copy may be running")), (true, Ok(()))]
        {
            let mut rules = allocated_on_stream_0();
            rules.pinned(9000..9100);
            rules.copy(SPAN, 0).unwrap();
            if waits {
                let work = rules.step(0);
                rules.saw_finish(&work);
            }
            assert_eq!(rules.unpin(9000), verdict);
        }
    }
}
