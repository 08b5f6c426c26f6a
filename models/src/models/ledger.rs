//! An independent count of address ranges, which panics at an overlap or past its budget.

use std::ops::Range;
// These are not shuttle's, because a look at the ledger must not change the schedule.
use std::sync::{Arc, Mutex};

const FIRST_ADDRESS: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Ledger {
    name: &'static str,
    budget: usize,
    ranges: Arc<Mutex<Vec<Range<usize>>>>,
}

/// A range that stays in its ledger until this is dropped.
pub(crate) struct Entry {
    pub(crate) range: Range<usize>,
    ledger: Ledger,
}

impl Ledger {
    pub(crate) fn new(name: &'static str, budget: usize) -> Self {
        Self { name, budget, ranges: Arc::default() }
    }

    pub(crate) fn enter(&self, range: Range<usize>) -> Entry {
        let Self { name, budget, .. } = self;
        let bytes = self.bytes() + range.len();
        assert!(!self.touches(&range), "{name}: {range:?} overlaps a live range");
        assert!(bytes <= *budget, "{name}: {bytes} bytes pass the budget of {budget}");
        self.ranges.lock().unwrap().push(range.clone());
        Entry { range, ledger: self.clone() }
    }

    /// Enters a range in the first gap, so that addresses are soon reused.
    pub(crate) fn enter_anywhere(&self, len: usize) -> Entry {
        let ends: Vec<usize> = self.ranges.lock().unwrap().iter().map(|range| range.end).collect();
        let mut gaps = [FIRST_ADDRESS].into_iter().chain(ends).map(|start| start..start + len);
        self.enter(gaps.find(|gap| !self.touches(gap)).expect("the last is free"))
    }

    pub(crate) fn touches(&self, other: &Range<usize>) -> bool {
        let overlaps = |range: &Range<usize>| range.start < other.end && other.start < range.end;
        self.ranges.lock().unwrap().iter().any(overlaps)
    }

    /// Returns whether one range holds all of `inner`.
    pub(crate) fn covers(&self, inner: &Range<usize>) -> bool {
        let holds = |range: &Range<usize>| range.start <= inner.start && inner.end <= range.end;
        self.ranges.lock().unwrap().iter().any(holds)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.ranges.lock().unwrap().iter().map(Range::len).sum()
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.ledger.ranges.lock().unwrap().retain(|range| *range != self.range);
    }
}
