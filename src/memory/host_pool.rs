//! Host memory for results and staging: mapped, touched in parallel, pinned, and kept for reuse.
//!
//! Pinning and unpinning stall every CUDA call in the process, so both happen outside the books' lock.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::accounting::Accounting;
use super::bell::Bell;
use super::host_books::{Admission, Books, HostBlock, Region, Shared};
use super::process::{Process, ProcessBudgets};
use super::wait_queue::WaitQueue;
use super::{Activity, MemoryUsage, Permit};
use crate::completion::CallId;
use crate::driver::SharedDriver;
use crate::error::{Error, MemoryKind, Result};
use crate::observe::operation;
use crate::settings::Settings;
use crate::system::sync::atomic::{AtomicUsize, Ordering};
use crate::system::{Birth, HUGE_PAGE, MIB, Mapping, Touching, Workers, page_size};
use crate::tuning::Tuning;

/// Blocks that miss the cache together share a region up to this size, which bounds both the
/// number of registrations and the share lost to rounding.
const SHARED_REGION: usize = 64 * MIB;

/// How long the pool takes a refusal to pin as the standing answer.
const AFTER_REFUSAL: Duration = Duration::from_secs(1);

/// What a caller wants of its blocks. It gets ordinary memory where pinned cannot be had.
#[derive(Clone, Copy)]
pub(crate) enum Pinning {
    /// Pinned, unless that would long stall any but this many transfers, which are the caller's own.
    Preferred {
        own_transfers: usize,
    },
    Never,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HostKind {
    Ordinary,
    Pinned,
}

pub(crate) struct HostPool {
    pub(super) driver: SharedDriver,
    pub(super) shared: Arc<Shared>,
    pub(super) activity: Arc<Activity>,
    pub(super) process: Arc<Process>,
    disruptive_pin: usize,
    last_refusal: Mutex<Option<Instant>>,
    /// The longest region that `reserve` has made for blocks of any size.
    reserved: AtomicUsize,
    /// Held while regions are released, so that nobody is refused room that is about to be free.
    pub(super) releasing: Mutex<()>,
}

/// Memory for a whole request, already within the budgets. New regions are pinned one at a time,
/// while later ones are still being touched, so that the caller can fill each as it comes.
pub(crate) struct Claim<'pool> {
    ready: Vec<(usize, HostBlock)>,
    coming: VecDeque<(NewRegion<'pool>, Vec<Request>)>,
    pinning: Pinning,
    /// The positions of the blocks that could have been pinned, and were spared that.
    spared: Vec<usize>,
    was_refused_by_accountant: bool,
}

/// A block's position in the request, and its length.
type Request = (usize, usize);

/// A region that counts against the budgets but is in no heap yet.
struct NewRegion<'pool> {
    /// These three drop in this order, so that no room is free before its memory is.
    touching: Option<Touching>,
    mapping: Arc<Mapping>,
    charge: Charge<'pool>,
    /// To be pinned in a lull instead.
    is_deferred: bool,
    /// Whether it has no pages yet.
    is_fresh: bool,
}

/// A region's share of the budgets, which goes back unless a heap takes the region.
struct Charge<'pool> {
    pool: &'pool HostPool,
    len: usize,
    to_pin: bool,
}

impl HostPool {
    pub(super) fn new(
        driver: &SharedDriver,
        settings: &Settings,
        tuning: &Tuning,
        budgets: &ProcessBudgets,
        bell: &Arc<Bell>,
        accounting: &Arc<Accounting>,
        activity: &Arc<Activity>,
    ) -> Self {
        let books = Mutex::new(Books::new(settings, budgets));
        let shared = Arc::new(Shared {
            books,
            queue: WaitQueue::new(settings.host_budget),
            accounting: accounting.clone(),
            bell: bell.clone(),
            birth: Birth::here(),
        });
        Self {
            driver: driver.clone(),
            shared,
            activity: activity.clone(),
            process: budgets.process.clone(),
            disruptive_pin: tuning.disruptive_pin,
            last_refusal: Mutex::default(),
            reserved: AtomicUsize::new(0),
            releasing: Mutex::default(),
        }
    }

    /// Gives back the gaps between results, if that makes room for `bytes`. Returns whether another attempt
    /// may fare better than the one that began at `trims_before`, also because another call gave gaps back.
    pub(crate) fn make_room(&self, call: CallId, bytes: usize, trims_before: usize) -> bool {
        if !self.queue().is_turn_of(call) {
            return false;
        }
        // Each region of a claim is rounded up.
        let rounded = bytes.saturating_add(bytes / SHARED_REGION * HUGE_PAGE + page_size());
        let room = self.shared.books.lock().obtainable(false);
        let missing = bytes.saturating_sub(room)..=rounded.saturating_sub(room);
        let release = |pool: &Self| pool.release_gaps(missing.clone());
        release(self)
            || self.pools_in_the_way(bytes, false).iter().any(|pool| release(pool))
            || self.process.trimmed_regions() != trims_before
    }

    /// Gives back cached memory after an accountant has refused `asked` bytes. Returns whether there was any.
    pub(crate) fn release_for_accountant(&self, refused: MemoryKind, asked: usize) -> Result<bool> {
        // What the user has reserved on the host gives way only to host memory.
        let keeps_reserved = refused == MemoryKind::Device;
        Ok(self.release_cache(keeps_reserved)?
            || (refused == MemoryKind::Host && self.release_gaps(asked..=asked)))
    }

    /// The process's other pools, if they hold room that this many bytes need.
    fn pools_in_the_way(&self, bytes: usize, pinned: bool) -> Vec<Arc<Self>> {
        if !self.shared.books.lock().is_crowded_out(bytes, pinned) {
            return Vec::new();
        }
        let mut pools = self.process.pools();
        pools.retain(|pool| !Arc::ptr_eq(&pool.shared, &self.shared));
        pools
    }

    /// Finds memory for blocks of these lengths, each a non-zero multiple of the alignment. Fresh memory for
    /// the blocks at `spared` positions is left to be pinned in a lull, or by the next claim.
    pub(crate) fn claim(
        &self,
        permit: &mut Permit,
        lens: impl Iterator<Item = usize>,
        pinning: Pinning,
        spared: &dyn Fn(usize) -> bool,
        workers: &Workers,
    ) -> Result<Claim<'_>> {
        let pinning = if self.process.is_forking() { Pinning::Never } else { pinning };
        let mut missing: Vec<Request> = lens.enumerate().collect();
        missing.sort_by_key(|&(_, len)| Reverse(len));
        let asked = total(&missing);
        if asked > 0 && !permit.has_passed_host_queue && !self.queue().is_turn_of(permit.call) {
            return Err(self.out_of_memory(asked, false));
        }
        let mut claim = Claim {
            ready: Vec::with_capacity(missing.len()),
            coming: VecDeque::new(),
            pinning,
            spared: Vec::new(),
            was_refused_by_accountant: false,
        };

        // A small result in a huge region would keep all of it from being released.
        let widest = asked
            .saturating_mul(8)
            .max(2 * SHARED_REGION)
            .max(self.reserved.load(Ordering::Relaxed));
        let mut is_deferred = false;
        if let Pinning::Preferred { own_transfers: own } = pinning {
            let quiet_growth =
                if self.would_stall(asked, own) { self.disruptive_pin } else { usize::MAX };
            let growth = if self.was_refused_lately() { 0 } else { quiet_growth };
            missing = self.serve(missing, true, widest, growth, &mut claim);
            is_deferred = total(&missing) > quiet_growth;
        }
        missing = self.serve(missing, false, widest, usize::MAX, &mut claim);
        // Gaps in regions that are in use may serve, however wide those are.
        for pinned in [false, true] {
            claim.ready.extend(self.take_cached(&mut missing, pinned, usize::MAX));
        }
        if !missing.is_empty() {
            if claim.was_refused_by_accountant {
                permit.refused_by_accountant = Some(MemoryKind::Host);
            }
            let taken = asked - total(&missing);
            return Err(self.shared.books.lock().out_of_memory(asked, taken, false));
        }
        self.queue().note_served(permit.call);
        permit.has_passed_host_queue = true;
        let is_spared = |(region, requests): &(NewRegion<'_>, Vec<Request>)| {
            region.is_fresh && requests.iter().all(|&(index, _)| spared(index))
        };
        // Last, so that their pages are faulted in while the others are pinned.
        claim.coming.make_contiguous().sort_by_key(is_spared);
        for coming in &mut claim.coming {
            let (is_spared, (region, requests)) = (is_spared(coming), coming);
            region.is_deferred = is_deferred && !region.charge.to_pin;
            if region.charge.to_pin {
                region.touch(workers);

                if is_spared {
                    region.defer();
                    claim.spared.extend(requests.iter().map(|&(index, _)| index));
                }
            }
        }
        Ok(claim)
    }

    /// The ring's block, in a region of its own with no slack, and pinned if that can be had.
    pub(crate) fn allocate_ring(&self, len: usize, workers: &Workers) -> Result<HostBlock> {
        let region = self.new_region(len, page_size(), true, &mut false);
        let region = region.or_else(|| self.new_region(len, page_size(), false, &mut false));
        let mut region = region.ok_or_else(|| self.out_of_memory(len, false))?;
        region.touch(workers);
        let whole = region.mapping.len();
        let (mut blocks, _) = region.settle(&[whole]);
        self.shared.books.lock().note_ring(blocks[0].address(), whole, blocks[0].is_pinned());
        Ok(blocks.remove(0))
    }

    /// Makes sure that the cache can serve a block of `len` bytes, or smaller ones of that sum.
    pub(crate) fn reserve(
        &self,
        permit: &mut Permit,
        len: usize,
        kind: HostKind,
        workers: &Workers,
    ) -> Result<()> {
        let pinned = kind == HostKind::Pinned;
        self.cache(permit, len, pinned, workers)?;
        let mut books = self.shared.books.lock();
        *books.floor(pinned) = len.max(*books.floor(pinned));
        Ok(())
    }

    fn cache(
        &self,
        permit: &mut Permit,
        len: usize,
        pinned: bool,
        workers: &Workers,
    ) -> Result<()> {
        let cached = self.shared.books.lock().heap(pinned).largest_free();
        if cached >= len {
            self.reserved.fetch_max(cached, Ordering::Relaxed);
            return Ok(());
        }
        if !self.queue().is_turn_of(permit.call) {
            return Err(self.out_of_memory(len, pinned));
        }
        let mut was_refused = false;
        let region = self.new_region(len, HUGE_PAGE, pinned, &mut was_refused);
        permit.refused_by_accountant = was_refused.then_some(MemoryKind::Host);
        let mut region = region.ok_or_else(|| self.out_of_memory(len, pinned))?;
        self.reserved.fetch_max(region.mapping.len(), Ordering::Relaxed);
        region.touch(workers);
        region.settle(&[]).1
    }

    /// Releases every region that has no block in use, and the gaps of those that have few.
    pub(crate) fn trim(&self) -> Result<()> {
        self.reserved.store(0, Ordering::Relaxed);
        [false, true].into_iter().for_each(|pinned| *self.shared.books.lock().floor(pinned) = 0);
        self.release_cache(false).and(self.release_sparse_regions())
    }

    /// The same for an idle device, which keeps what was reserved. That may be those very gaps.
    pub(super) fn release_unreserved(&self) -> Result<()> {
        self.release_cache(true)?;
        let floors = [false, true].map(|pinned| *self.shared.books.lock().floor(pinned));
        if floors == [0, 0] { self.release_sparse_regions() } else { Ok(()) }
    }

    /// Releases the regions that have no block in use, but may keep the reserved. True if it released any.
    pub(super) fn release_cache(&self, keeps_reserved: bool) -> Result<bool> {
        self.release_idle(&[false, true], keeps_reserved)
    }

    /// The same for the ordinary regions, the pinned, or both.
    fn release_idle(&self, kinds: &[bool], keeps_reserved: bool) -> Result<bool> {
        let (_releasing, mut has_released) = (self.releasing.lock(), false);
        for &pinned in kinds {
            let next_spare = || self.shared.books.lock().remove_spare(pinned, keeps_reserved);
            for region in std::iter::from_fn(next_spare) {
                self.release(region)?;
                has_released = true;
            }
        }
        Ok(has_released)
    }

    pub(super) fn has_deferred(&self) -> bool {
        self.shared.books.lock().deferred > 0
    }

    /// Pins one idle region that a download had to leave ordinary. False if it could not.
    pub(super) fn pin_deferred(&self) -> bool {
        // Meanwhile the region is in no heap, so nobody may be refused its room.
        let _releasing = self.releasing.lock();
        let promoted = self.shared.books.lock().promote_deferred();
        promoted.is_some_and(|mapping| NewRegion::new(self, mapping, true).settle(&[]).1.is_ok())
    }

    pub(super) fn queue(&self) -> &WaitQueue {
        &self.shared.queue
    }

    fn would_stall(&self, len: usize, own_transfers: usize) -> bool {
        len > self.disruptive_pin && self.activity.has_others(own_transfers)
    }

    /// Stops counting a region.
    fn forget(&self, len: usize, pinned: bool) {
        self.shared.accounting.release(MemoryKind::Host, || {
            self.shared.books.lock().forget(len, pinned);
            len
        });
        self.shared.queue.wake_first();
    }

    pub(crate) fn total_usage(&self) -> MemoryUsage {
        self.shared.books.lock().usage(false)
    }

    pub(crate) fn pinned_usage(&self) -> MemoryUsage {
        self.shared.books.lock().usage(true)
    }

    fn out_of_memory(&self, asked: usize, pinned: bool) -> Error {
        self.shared.books.lock().out_of_memory(asked, 0, pinned)
    }

    fn was_refused_lately(&self) -> bool {
        self.last_refusal.lock().is_some_and(|at| at.elapsed() < AFTER_REFUSAL)
    }

    /// Serves what it can from one heap and by growing it, and gives back the rest.
    fn serve<'p>(
        &'p self,
        mut missing: Vec<Request>,
        pinned: bool,
        widest: usize,
        growth: usize,
        claim: &mut Claim<'p>,
    ) -> Vec<Request> {
        let obtainable = || self.shared.books.lock().obtainable(pinned);
        let (all, mut cached) = (missing.clone(), self.take_cached(&mut missing, pinned, widest));
        if !missing.is_empty() && total(&missing) > self.shared.books.lock().room(pinned) {
            // Borrowing from a huge region is better than releasing it.
            cached.append(&mut self.take_cached(&mut missing, pinned, usize::MAX));
        }
        if !missing.is_empty() && total(&missing) > obtainable() && total(&all) <= growth {
            // The blocks just taken may be what keeps their regions from making way.
            cached.clear();
            missing = all;
            if total(&missing) > obtainable() {
                cached = self.take_cached(&mut missing, pinned, widest);
            }
        }
        claim.ready.append(&mut cached);
        if total(&missing) <= growth { self.grow(missing, pinned, claim) } else { missing }
    }

    fn take_cached(
        &self,
        missing: &mut Vec<Request>,
        pinned: bool,
        widest: usize,
    ) -> Vec<(usize, HostBlock)> {
        let mut taken = Vec::new();
        missing.retain(|&(index, len)| {
            self.shared.take(len, pinned, widest).map(|block| taken.push((index, block))).is_none()
        });
        taken
    }

    /// Adds new regions to the claim, and gives back the requests that the budgets refuse.
    fn grow<'p>(&'p self, missing: Vec<Request>, pin: bool, claim: &mut Claim<'p>) -> Vec<Request> {
        let (mut refused, mut group, mut group_len) = (Vec::new(), Vec::new(), 0);
        let mut missing = missing.into_iter().peekable();
        while let Some(request @ (_, len)) = missing.next() {
            group.push(request);
            group_len += len;
            if group_len >= SHARED_REGION || missing.peek().is_none() {
                match self.new_region(
                    mem::take(&mut group_len),
                    HUGE_PAGE,
                    pin,
                    &mut claim.was_refused_by_accountant,
                ) {
                    Some(region) => claim.coming.push_back((region, mem::take(&mut group))),
                    None => refused.append(&mut group),
                }
            }
        }
        refused
    }

    /// A region of `len` bytes, rounded up to `unit` where the budgets have the room. It sets
    /// `was_refused` if the accountant says no.
    fn new_region(
        &self,
        len: usize,
        unit: usize,
        to_pin: bool,
        was_refused: &mut bool,
    ) -> Option<NewRegion<'_>> {
        let needed = len.checked_next_multiple_of(page_size())?;
        let ideal = len.checked_next_multiple_of(unit)?;
        let books = &self.shared.books;
        let promoted = to_pin.then(|| books.lock().promote(needed, ideal)).flatten();
        let is_fresh = promoted.is_none();
        let mapping = match promoted {
            Some(mapping) => mapping,
            None => {
                let len = self.admit(needed, ideal, to_pin, was_refused)?;
                Arc::new(
                    Mapping::for_this_process(len)
                        .inspect_err(|_| self.forget(len, to_pin))
                        .ok()?,
                )
            }
        };
        Some(NewRegion { is_fresh, ..NewRegion::new(self, mapping, to_pin) })
    }

    /// The caches of the process's other devices make way after this pool's own. What those have reserved
    /// does so only where ordinary memory is asked for, since there is nothing else to fall back to.
    fn admit(
        &self,
        needed: usize,
        ideal: usize,
        pinned: bool,
        was_refused: &mut bool,
    ) -> Option<usize> {
        self.admit_alone(needed, ideal, pinned, was_refused).or_else(|| {
            let (mut others, mut kinds) =
                (self.pools_in_the_way(needed, false), &[false, true][..]);
            if others.is_empty() && pinned {
                (others, kinds) = (self.pools_in_the_way(needed, true), &[true]);
            }
            let has_made_way =
                |pool: &&Arc<Self>| pool.release_idle(kinds, pinned).unwrap_or(false);
            others
                .iter()
                .filter(has_made_way)
                .find_map(|_| self.admit_alone(needed, ideal, pinned, was_refused))
        })
    }

    fn admit_alone(
        &self,
        needed: usize,
        ideal: usize,
        pinned: bool,
        was_refused: &mut bool,
    ) -> Option<usize> {
        let _releasing = self.releasing.lock();
        loop {
            let admission = self.shared.books.lock().admit(needed, ideal, pinned);
            match admission {
                Admission::Granted(len)
                    if self.shared.accounting.try_grow(MemoryKind::Host, len) =>
                {
                    return Some(len);
                }
                Admission::Granted(len) => {
                    self.shared.books.lock().forget(len, pinned);
                    *was_refused = true;
                    return None;
                }
                Admission::Evict(region) => self.release(region).ok()?,
                Admission::Refused => return None,
            }
        }
    }

    fn release(&self, Region { mapping, pinned }: Region) -> Result<()> {
        let len = mapping.len();
        // SAFETY: the pool pinned it, and no block of it is in use, so no copy or reader is either.
        unsafe {
            match if pinned { self.driver.unpin(mapping.address()) } else { Ok(()) } {
                Ok(()) => drop(mapping),
                Err(Error::DeviceLost { .. }) => mapping.abandon(),
                Err(error) => {
                    self.shared.add(Region { mapping, pinned }, &[]);
                    return Err(error);
                }
            }
        }
        self.forget(len, pinned);
        Ok(())
    }
}

impl Drop for HostPool {
    fn drop(&mut self) {
        self.abandon_untrimmed();
        let next_idle = || self.shared.books.lock().remove_idle(true);
        while let Some(region) = next_idle() {
            self.forget(region.mapping.len(), true);
            // SAFETY: it is idle. The janitor has tried to unpin it, and the driver would not.
            unsafe { region.mapping.abandon() };
        }
    }
}

fn total(requests: &[Request]) -> usize {
    requests.iter().map(|(_, len)| len).sum()
}

impl<'pool> NewRegion<'pool> {
    fn new(pool: &'pool HostPool, mapping: Arc<Mapping>, to_pin: bool) -> Self {
        let charge = Charge { pool, len: mapping.len(), to_pin };
        Self { touching: None, mapping, charge, is_deferred: false, is_fresh: false }
    }

    /// Touching takes long enough for other transfers to turn up, so this asks once it is over.
    fn defer_if_in_the_way(&mut self, own_transfers: usize) {
        drop(self.touching.take());
        let Charge { pool, len, to_pin } = self.charge;
        if to_pin && pool.would_stall(len, own_transfers) {
            self.defer();
        }
    }

    fn defer(&mut self) {
        self.charge.pool.shared.books.lock().demote(self.charge.len);
        (self.charge.to_pin, self.is_deferred) = (false, true);
    }

    fn touch(&mut self, workers: &Workers) {
        // SAFETY: nobody gets the memory before `settle`, which waits.
        self.touching = Some(unsafe { workers.touch(&self.mapping) });
    }

    /// Pins the region if it is to be, and hands out its blocks, whether or not that worked.
    fn settle(self, lens: &[usize]) -> (Vec<HostBlock>, Result<()>) {
        let Self { touching, mapping, charge, is_deferred, .. } = self;
        let Charge { pool, to_pin, .. } = *ManuallyDrop::new(charge);
        drop(touching);
        let mut outcome = Ok(());
        if to_pin {
            let _pinning = operation!("pin", bytes = mapping.len()).entered();
            // SAFETY: the pool unpins a region before it unmaps it.
            outcome = unsafe { pool.driver.pin(mapping.address(), mapping.len()) };
            *pool.last_refusal.lock() = outcome.is_err().then(Instant::now);
        }
        if outcome.is_err() {
            pool.shared.books.lock().demote(mapping.len());
        }
        if is_deferred {
            pool.shared.books.lock().deferred += mapping.len();
        }

        (pool.shared.add(Region { mapping, pinned: to_pin && outcome.is_ok() }, lens), outcome)
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.pool.forget(self.len, self.to_pin);
    }
}

impl Claim<'_> {
    pub(crate) fn is_pinned_later(&self, position: usize) -> bool {
        self.spared.contains(&position)
    }

    /// Whether a later call of `next` will pin, and so stall the driver.
    pub(crate) fn will_pin(&self) -> bool {
        self.coming.front().is_some_and(|(region, _)| region.charge.to_pin)
    }
}

impl Iterator for Claim<'_> {
    /// Blocks, each with its position in the request.
    type Item = Vec<(usize, HostBlock)>;

    fn next(&mut self) -> Option<Self::Item> {
        // Cached blocks come last, so that no pinning stalls their copies.
        let Some((mut region, requests)) = self.coming.pop_front() else {
            return (!self.ready.is_empty()).then(|| mem::take(&mut self.ready));
        };
        let (positions, lens): (Vec<usize>, Vec<usize>) = requests.into_iter().unzip();
        if let Pinning::Preferred { own_transfers: own } = self.pinning {
            region.defer_if_in_the_way(own);
        }
        // Refused a pin, the blocks serve as ordinary memory.
        let (blocks, _) = region.settle(&lens);
        Some(positions.into_iter().zip(blocks).collect())
    }
}
