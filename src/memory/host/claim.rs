//! Finding the memory for all the blocks of one request: in the cache or in new regions, pinned or not.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::mem;

use super::region::{NewRegion, RegionAllocator};
use super::{HostBlock, HostKind, HostPool};
use crate::completion::Role;
use crate::error::{MemoryKind, Result};
use crate::memory::Permit;
use crate::system::sync::atomic::Ordering;
use crate::system::{HUGE_PAGE, Workers};

/// What a caller wants of its blocks. It gets ordinary memory where pinned memory cannot be had.
#[derive(Clone, Copy)]
pub(crate) enum Pinning {
    /// The blocks are pinned, unless that would long stall more transfers than the caller's own.
    Preferred {
        own_transfers: usize,
    },
    Never,
}

/// The memory for a whole request, already within the budgets.
///
/// It is an iterator over groups of blocks. Each step pins one new region while later ones are still being
/// touched, so that the caller can fill each as it comes.
pub(crate) struct Claim<'pool> {
    pool: &'pool HostPool,
    allocator: RegionAllocator<'pool>,
    /// The blocks that came from the cache, each with its position in the request.
    cached: Vec<(usize, HostBlock)>,
    /// The new regions, each with the blocks that it is for.
    regions: VecDeque<(NewRegion<'pool>, Vec<BlockRequest>)>,
    pinning: Pinning,
    /// The positions of the blocks that could have been pinned at once, but whose caller let that wait.
    pinned_later: Vec<usize>,
}

#[derive(Clone, Copy)]
struct BlockRequest {
    position: usize,
    len: usize,
}

fn total(requests: &[BlockRequest]) -> usize {
    requests.iter().map(|request| request.len).sum()
}

impl HostPool {
    /// Finds memory for blocks of these lengths, each a non-zero multiple of the alignment.
    ///
    /// If `can_pin_later` holds for the positions of all the blocks in a freshly mapped region, its pinning
    /// is deferred to the reaper or the next claim.
    pub(crate) fn claim(
        &self,
        permit: &mut Permit,
        lens: impl Iterator<Item = usize>,
        pinning: Pinning,
        can_pin_later: &dyn Fn(usize) -> bool,
        workers: &Workers,
    ) -> Result<Claim<'_>> {
        let pinning = if self.process.is_forking() { Pinning::Never } else { pinning };
        let mut missing: Vec<_> =
            lens.enumerate().map(|(position, len)| BlockRequest { position, len }).collect();
        missing.sort_by_key(|request| Reverse(request.len));
        let asked = total(&missing);
        if asked > 0 && !permit.has_passed_host_queue && !self.queue().is_turn_of(permit.call) {
            permit.refused_by_queue = Some(MemoryKind::Host);
            return Err(self.out_of_memory(asked, HostKind::Ordinary));
        }
        let mut claim = Claim {
            pool: self,
            allocator: RegionAllocator::new(self),
            cached: Vec::with_capacity(missing.len()),
            regions: VecDeque::new(),
            pinning,
            pinned_later: Vec::new(),
        };
        // A small result in a huge region would keep all of it from being released.
        let max_region = asked
            .saturating_mul(self.tuning.max_region_factor)
            .max(self.tuning.small_region)
            .max(self.longest_reserved.load(Ordering::Relaxed));

        // 1. Take pinned memory. The pool pins only a little more of it while that would stall others.
        let mut is_rest_deferred = false;
        if let Pinning::Preferred { own_transfers } = pinning {
            let would_stall = self.would_stall(asked, own_transfers);
            let max_pin = if would_stall { self.tuning.disruptive_pin } else { usize::MAX };
            let max_growth = if self.was_pin_refused_lately() { 0 } else { max_pin };
            missing = claim.take_or_grow(missing, HostKind::Pinned, max_region, max_growth);
            is_rest_deferred = total(&missing) > max_pin;
        }

        // 2. Take ordinary memory for the rest.
        missing = claim.take_or_grow(missing, HostKind::Ordinary, max_region, usize::MAX);

        // 3. As a last resort, take any free range of either kind, however long its region is.
        for kind in HostKind::BOTH {
            claim.cached.extend(self.take_cached(&mut missing, kind, usize::MAX));
        }
        if !missing.is_empty() {
            if claim.allocator.was_refused_by_accountant {
                permit.refused_by_accountant = Some(MemoryKind::Host);
            }
            let taken = asked - total(&missing);
            return Err(self.state.lock().out_of_memory(asked, taken, HostKind::Ordinary));
        }
        // A spill borrows its caller's id, and must leave that caller its place.
        if permit.options.role != Role::Internal {
            self.queue().note_served(permit.call);
        }
        permit.has_passed_host_queue = true;

        // 4. Start touching the regions that were to be pinned. Those whose pinning can wait go last, so that
        // their pages are faulted in while the others are pinned.
        let can_wait = |region: &NewRegion<'_>, requests: &[BlockRequest]| {
            region.is_fresh && requests.iter().all(|request| can_pin_later(request.position))
        };
        let regions = claim.regions.make_contiguous();
        regions.sort_by_key(|(region, requests)| can_wait(region, requests));
        for (region, requests) in regions {
            if !region.will_pin() {
                region.is_deferred = is_rest_deferred;
                continue;
            }
            region.start_touching(workers);
            if can_wait(region, requests) {
                region.defer_pin();
                claim.pinned_later.extend(requests.iter().map(|request| request.position));
            }
        }
        Ok(claim)
    }

    fn was_pin_refused_lately(&self) -> bool {
        self.last_refused_pin.lock().is_some_and(|at| at.elapsed() < self.tuning.pin_backoff)
    }

    /// Takes blocks from the cache, and leaves in `missing` the requests that it cannot serve.
    fn take_cached(
        &self,
        missing: &mut Vec<BlockRequest>,
        kind: HostKind,
        max_region: usize,
    ) -> Vec<(usize, HostBlock)> {
        let mut taken = Vec::new();
        missing.retain(|request| match self.state.take_block(request.len, kind, max_region) {
            Some(block) => {
                taken.push((request.position, block));
                false
            }
            None => true,
        });
        taken
    }
}

impl Claim<'_> {
    /// Serves requests with memory of one kind, and returns those that it could not serve. It takes from the
    /// cache first, and adds new regions if the rest come to no more than `max_growth` bytes.
    fn take_or_grow(
        &mut self,
        requests: Vec<BlockRequest>,
        kind: HostKind,
        max_region: usize,
        max_growth: usize,
    ) -> Vec<BlockRequest> {
        let pool = self.pool;
        let mut missing = requests.clone();
        let mut cached = pool.take_cached(&mut missing, kind, max_region);
        if !missing.is_empty() && total(&missing) > pool.state.lock().room(kind) {
            // Using part of a huge idle region is better than releasing it to make room.
            cached.append(&mut pool.take_cached(&mut missing, kind, usize::MAX));
        }
        if !missing.is_empty()
            && total(&missing) > pool.state.lock().obtainable(kind)
            && total(&requests) <= max_growth
        {
            // The blocks that were just taken may be all that keeps their regions from being released. So
            // they go back, and are taken again only if that does not make enough room.
            cached.clear();
            missing = requests;
            if total(&missing) > pool.state.lock().obtainable(kind) {
                cached = pool.take_cached(&mut missing, kind, max_region);
            }
        }
        self.cached.append(&mut cached);
        if total(&missing) <= max_growth { self.grow(missing, kind) } else { missing }
    }

    /// Adds new regions for these requests, and returns those that the budgets refuse.
    fn grow(&mut self, requests: Vec<BlockRequest>, kind: HostKind) -> Vec<BlockRequest> {
        let mut refused = Vec::new();
        let mut group = Vec::new();
        let mut group_len = 0;
        for (index, &request) in requests.iter().enumerate() {
            group.push(request);
            group_len += request.len;
            if group_len >= self.pool.tuning.shared_region || index + 1 == requests.len() {
                match self.allocator.allocate(group_len, HUGE_PAGE, kind) {
                    Some(region) => self.regions.push_back((region, mem::take(&mut group))),
                    None => refused.append(&mut group),
                }
                group_len = 0;
            }
        }
        refused
    }

    /// Returns whether this block is ordinary only because the caller let its pinning wait.
    pub(crate) fn is_pinned_later(&self, position: usize) -> bool {
        self.pinned_later.contains(&position)
    }

    /// Returns whether the next step will pin, and so stall the driver.
    pub(crate) fn will_pin(&self) -> bool {
        self.regions.front().is_some_and(|(region, _)| region.will_pin())
    }
}

impl Iterator for Claim<'_> {
    /// A group of blocks, each with its position in the request.
    type Item = Vec<(usize, HostBlock)>;

    fn next(&mut self) -> Option<Self::Item> {
        // Cached blocks come last, so that no pinning stalls their copies.
        let Some((mut region, requests)) = self.regions.pop_front() else {
            return (!self.cached.is_empty()).then(|| mem::take(&mut self.cached));
        };
        if let Pinning::Preferred { own_transfers } = self.pinning {
            region.defer_pin_if_busy(own_transfers);
        }
        let lens: Vec<_> = requests.iter().map(|request| request.len).collect();
        // If the driver refuses the pin, the blocks serve as ordinary memory.
        let (blocks, _) = region.finish(&lens);
        Some(requests.iter().map(|request| request.position).zip(blocks).collect())
    }
}
