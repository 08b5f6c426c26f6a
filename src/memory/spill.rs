//! Making room on the device by moving the least recently used tables to the host.
//!
//! This file decides what moves. `transfer/spill.rs` moves it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{DevicePool, Permit, Room};
use crate::completion::{Fence, Role, WhenShort};
use crate::error::Result;
use crate::system::sync::atomic::{AtomicUsize, Ordering};

/// Data on the device that can move to the host.
pub(crate) trait Evict: Send + Sync {
    /// Moves the data, if it is still in the LRU under `key`. It waits for neither memory nor a kernel.
    fn evict(&self, key: u64, needed_by: &Permit) -> Eviction;
}

pub(crate) enum Eviction {
    /// The move has freed this much of the budget.
    Freed(usize),
    /// Another call has just moved the data or taken it into use, or the move failed.
    Skipped,
    /// A kernel writes the data until this fence.
    NotBefore(Arc<Fence>),
}

/// The tables that are on the device, not in use and worth moving.
#[derive(Default)]
pub(crate) struct SpillLru {
    /// The keys grow, so the first entry was used longest ago.
    entries: Mutex<BTreeMap<u64, Weak<dyn Evict>>>,
    next_key: AtomicUsize,
    bytes: AtomicUsize,
    evictions: AtomicUsize,
}

impl SpillLru {
    /// Adds data as the most recently used, and returns its key. Moving it would free `bytes`.
    pub(crate) fn insert(&self, data: Weak<dyn Evict>, bytes: usize) -> u64 {
        let key = self.next_key.fetch_add(1, Ordering::Relaxed) as u64;
        self.entries.lock().insert(key, data);
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        key
    }

    pub(crate) fn remove(&self, key: u64, bytes: usize) {
        self.entries.lock().remove(&key);
        self.bytes.fetch_sub(bytes, Ordering::Release);
    }

    /// Call this once the data's device memory is free, so that it never counts as neither free nor
    /// spillable.
    pub(crate) fn remove_evicted(&self, key: u64, bytes: usize) {
        self.evictions.fetch_add(1, Ordering::SeqCst);
        self.remove(key, bytes);
    }

    /// Returns the budget that moving everything would free.
    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Acquire)
    }

    /// Returns how many tables have moved to the host so far.
    pub(crate) fn evictions(&self) -> usize {
        self.evictions.load(Ordering::SeqCst)
    }

    fn first_from(&self, key: u64) -> Option<(u64, Weak<dyn Evict>)> {
        self.entries.lock().range(key..).next().map(|(&key, data)| (key, data.clone()))
    }
}

impl DevicePool {
    /// Spills tables until `asked` bytes are free, if that is possible. Returns whether another attempt may
    /// fare better than the one that began at `evictions_before`, also because of other calls' spills.
    pub(crate) fn spill(
        &self,
        permit: &Permit,
        asked: usize,
        evictions_before: usize,
    ) -> Result<bool> {
        // Nothing moves for work that only runs ahead of its user, or that would pass others who wait.
        if permit.options.role != Role::User || !self.queue().is_turn_of(permit.call) {
            return Ok(false);
        }
        // Nor does anything move for memory that dropped blocks can give.
        self.collect();
        let Room { unused, reclaimable } = self.room();
        if unused + reclaimable < asked {
            return Ok(false);
        }
        let has_spilled = || self.spillable.evictions() != evictions_before;
        let mut missing = asked.saturating_sub(self.unused()).max(1);
        let mut next_key = 0;
        let mut first_write = None;
        while missing > 0
            && !(has_spilled() && self.unused() >= asked)
            && let Some((key, data)) = self.spillable.first_from(next_key)
        {
            permit.options.check()?;
            next_key = key + 1;
            match data.upgrade().map(|data| data.evict(key, permit)) {
                Some(Eviction::Freed(bytes)) => missing = missing.saturating_sub(bytes),
                Some(Eviction::NotBefore(write)) => first_write = first_write.or(Some(write)),
                Some(Eviction::Skipped) | None => {}
            }
        }
        // Failing because a kernel has not ended would be a matter of luck. A call that may wait for
        // memory does so in the queue instead.
        if let Some(write) = first_write
            && permit.options.when_short == WhenShort::Fail
            && !has_spilled()
        {
            permit.options.wait_for(&write)?;
            return Ok(true);
        }
        Ok(has_spilled())
    }
}
