//! The read-ahead window under the blocking streams, the async streams and the loader.
//!
//! Its owner pushes batches in, says when to start transfers, and takes their results in order. The window
//! reads no source and has no thread. A batch passes through four stages:
//!
//! ```text
//! push -> open unit -> waiting units -> start -> pending groups -> pop
//! ```
//!
//! A *unit* is the batches that are merged into one batch of the result. A *group* is the units that travel
//! in one transfer, since a transfer of its own would cost a small batch more than its bytes.

use std::collections::VecDeque;
use std::ops::{Add, Sub};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use smallvec::{SmallVec, smallvec};

use super::engine::Engine;
use super::pending::Pending;
use crate::call::Call;
use crate::completion::{CallId, CallOptions, Role, Watcher, WhenShort};
use crate::driver::Direction;
use crate::error::{Error, Result};

/// How one kind of batch travels.
pub(crate) trait BatchTransfer {
    type In;
    type Out;

    fn direction(&self) -> Direction;

    /// Returns the bytes that the next batch adds to those before it.
    fn size(&mut self, batch: &Self::In) -> usize;

    /// Submits one group. Its result has a batch for each unit.
    fn submit(
        &mut self,
        engine: &Engine,
        call: &mut Call,
        units: &[Unit<Self::In>],
    ) -> Result<Pending<Vec<Self::Out>>>;

    /// Releases the dictionaries that earlier groups have kept for later ones. Returns whether there were any.
    fn release_dictionaries(&mut self) -> bool;

    /// Returns whether `next` may join a unit that starts with `first`.
    fn can_merge(&self, _first: &Self::In, _next: &Self::In) -> bool {
        false
    }

    /// Returns whether a unit that fails with this error is tried again as two.
    fn splits_after(&self, _error: &Error) -> bool {
        true
    }

    /// Returns whether a batch may be found invalid as it lands. It then travels alone, so that it takes no
    /// earlier batch down with it.
    fn may_fail_on_landing(&self, _batch: &Self::In) -> bool {
        false
    }

    /// Returns whether starting a batch would wait for a kernel that writes it.
    fn is_being_written(&self, _batch: &Self::In) -> bool {
        false
    }
}

/// The batches of the source that become one batch of the result.
pub(crate) struct Unit<Batch> {
    pub(crate) batches: SmallVec<[Batch; 1]>,
    bytes: usize,
}

/// A number of units and their bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Amount {
    pub(crate) units: usize,
    pub(crate) bytes: usize,
}

/// The groups that are started, from the oldest on. They have a lock of their own, so that the loader's user
/// can take one while its reader is busy starting the next.
pub(crate) struct PendingGroups<Out>(Mutex<VecDeque<(Amount, Pending<Vec<Out>>)>>);

impl<Out> PendingGroups<Out> {
    /// Takes the oldest group. If its wait fails, pass the error to [`Prefetch::fail`].
    pub(crate) fn pop(&self) -> Option<Pending<Vec<Out>>> {
        self.0.lock().pop_front().map(|(_, group)| group)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub(crate) fn has_oldest_landed(&self) -> bool {
        self.0.lock().front().is_some_and(|(_, group)| group.has_landed())
    }

    pub(crate) fn watch_oldest(&self) -> Option<Watcher> {
        self.0.lock().front().map(|(_, group)| group.watcher())
    }

    fn amount(&self) -> Amount {
        self.0.lock().iter().fold(Amount::default(), |sum, (amount, _)| sum + *amount)
    }
}

pub(crate) struct Prefetch<T: BatchTransfer + ?Sized> {
    pub(crate) transfer: Box<T>,
    /// The window takes no more once its waiting and pending units reach this in either measure.
    pub(crate) limit: Amount,
    /// The number of groups into which the limit's units are divided.
    pub(crate) groups: usize,
    /// Whether an early start may wait for a kernel, which writes its batch or still uses dropped memory.
    pub(crate) waits_for_kernels_early: bool,
    /// Neighbouring batches are merged while they come to at most this many bytes.
    pub(crate) merge_up_to: usize,
    /// See [`Call::keeps_sources`].
    pub(crate) keeps_sources: bool,
    /// The handle that makes the calls, with its deadline and its cancellation.
    pub(crate) engine: Engine,
    /// All the transfers are one call. They share a turn on the link, and so land in order.
    call: CallId,
    /// The unit that may still grow.
    open: Option<Unit<T::In>>,
    waiting: Vec<Unit<T::In>>,
    waiting_amount: Amount,
    pub(crate) pending: Arc<PendingGroups<T::Out>>,
    /// Whether the source has ended, or anything has failed.
    is_closed: bool,
    /// The error that comes after all the batches that are still in the window.
    failure: Option<Error>,
}

impl<T: BatchTransfer + ?Sized> Prefetch<T> {
    pub(crate) fn new(engine: &Engine, transfer: Box<T>, limit: Amount) -> Self {
        Self {
            transfer,
            limit,
            groups: engine.tuning.prefetch_groups,
            waits_for_kernels_early: true,
            merge_up_to: 0,
            keeps_sources: true,
            engine: engine.clone(),
            call: CallId::unique(),
            open: None,
            waiting: Vec::new(),
            waiting_amount: Amount::default(),
            pending: Arc::new(PendingGroups(Mutex::default())),
            is_closed: false,
            failure: None,
        }
    }

    /// Returns whether the window has room, and the next group is not full yet.
    pub(crate) fn wants_more(&self) -> bool {
        !self.is_closed
            && self.waiting_amount.is_under(self.group_limit())
            && self.amount().is_under(self.limit)
    }

    /// Adds a batch, which may be merged with its neighbours.
    pub(crate) fn push(&mut self, batch: T::In) {
        let bytes = self.transfer.size(&batch).max(self.engine.tuning.least_batch_bytes);
        match &mut self.open {
            Some(open)
                if open.bytes + bytes <= self.merge_up_to
                    && self.transfer.can_merge(&open.batches[0], &batch) =>
            {
                open.batches.push(batch);
                open.bytes += bytes;
            }
            _ => {
                self.close_unit();
                self.open = Some(Unit { batches: smallvec![batch], bytes });
            }
        }
        if self.open.as_ref().is_some_and(|open| open.bytes >= self.merge_up_to) {
            self.close_unit();
        }
    }

    /// Adds batches that are to become one. There must be at least one.
    pub(crate) fn push_unit(&mut self, batches: Vec<T::In>) {
        self.close_unit();
        let bytes = batches.iter().map(|batch| self.transfer.size(batch)).sum();
        self.open = Some(Unit { batches: batches.into(), bytes });
        self.close_unit();
    }

    /// Records that the source has ended, perhaps with an error.
    pub(crate) fn close(&mut self, failure: Option<Error>) {
        if !self.is_closed {
            self.close_unit();
            self.is_closed = true;
            self.failure = failure;
            self.release_if_done();
        }
    }

    /// Ends the stream with an error, and drops all that is still in the window.
    pub(crate) fn fail(&mut self, error: Error) {
        self.is_closed = true;
        self.failure = Some(error);
        self.open = None;
        self.waiting.clear();
        while self.pending.pop().is_some() {}
        self.waiting_amount = Amount::default();
        self.release_if_done();
    }

    /// Starts the next group before anyone asks for it, if that is possible now, and returns a watcher of it.
    ///
    /// It neither queues for memory nor spills, since the batches before it may free what it needs. After a
    /// failure the units go on waiting, and [`Self::start_needed`] reports the error when their turn comes.
    pub(crate) fn start_early(&mut self) -> Option<Watcher> {
        let count = self.next_group_len(false);
        if count == 0 {
            return None;
        }
        let mut options = self.prefetch_options();
        if !self.waits_for_kernels_early {
            options.when_short = WhenShort::WaitUntil(Instant::now());
        }
        self.start(count, options).ok()
    }

    /// Starts the first waiting unit, for which the user waits, with as many others as will go. It does
    /// nothing while an earlier group is pending. If the unit cannot start, the stream fails.
    pub(crate) fn start_needed(&mut self) {
        if self.waiting.is_empty() || !self.pending.is_empty() {
            return;
        }
        // Ask for less until it goes, which also narrows an error down to the batch that causes it.
        let mut count = self.next_group_len(true);
        while let Err(error) = self.start(count, self.prefetch_options()) {
            if self.transfer.release_dictionaries() {
                continue;
            }
            if count > 1 {
                count /= 2;
            } else if self.waiting[0].batches.len() > 1 && self.transfer.splits_after(&error) {
                self.split_first_unit();
            } else if let Error::OutOfMemory { .. } = error {
                // Nothing smaller is left, so it becomes the user's own call, which spills and waits.
                if let Err(error) = self.start(1, self.engine.call_options.clone()) {
                    self.fail(error);
                }
                return;
            } else {
                self.engine.note_failure(self.transfer.direction(), &error);
                return self.fail(error);
            }
        }
    }

    /// Returns the units that are complete and not started.
    pub(crate) fn waiting(&self) -> Amount {
        self.waiting_amount
    }

    /// Returns the units that are waiting or pending.
    pub(crate) fn amount(&self) -> Amount {
        self.waiting_amount + self.pending.amount()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Returns whether no more batches will come out.
    pub(crate) fn is_exhausted(&self) -> bool {
        self.is_closed && self.amount().units == 0
    }

    /// Takes the error that ends the stream, once the batches before it are out.
    pub(crate) fn take_failure(&mut self) -> Option<Error> {
        if self.is_exhausted() { self.failure.take() } else { None }
    }

    /// Counts the pending groups as the statistics count dropped futures, and drops them.
    pub(crate) fn cancel(&mut self) {
        while let Some(group) = self.pending.pop() {
            self.engine.discard(group);
        }
        // This group may have been cancelled in the middle of its start.
        if !self.waiting.is_empty() {
            self.engine.note_failure(self.transfer.direction(), &Error::Cancelled);
        }
    }

    fn close_unit(&mut self) {
        if let Some(unit) = self.open.take() {
            self.waiting_amount = self.waiting_amount + unit.amount();
            self.waiting.push(unit);
        }
    }

    fn split_first_unit(&mut self) {
        let first = &mut self.waiting[0];
        let batches = first.batches.drain(first.batches.len().div_ceil(2)..).collect();
        let second = Unit { batches, bytes: first.bytes / 2 };
        first.bytes -= second.bytes;
        self.waiting.insert(1, second);
        self.waiting_amount.units += 1;
    }

    /// The window holds several groups, so that some travel while the first is used.
    fn group_limit(&self) -> Amount {
        let tuning = &self.engine.tuning;
        // A window that counts only units still needs groups of a bounded size.
        let bytes =
            if self.limit.bytes == usize::MAX { tuning.prefetch_bytes } else { self.limit.bytes };
        Amount {
            units: self.limit.units.div_ceil(self.groups),
            bytes: bytes.div_ceil(tuning.prefetch_groups),
        }
    }

    /// Returns how many of the waiting units form the next group.
    fn next_group_len(&self, is_first_needed: bool) -> usize {
        let group_limit = self.group_limit();
        let pending = self.pending.amount();
        let mut group = Amount::default();
        for unit in &self.waiting {
            let batch = &unit.batches[0];
            let (is_first, is_alone) = (group.units == 0, self.transfer.may_fail_on_landing(batch));
            let fits = group.is_under(group_limit) && (pending + group).is_under(self.limit);
            let may_start = (is_first && is_first_needed)
                || self.waits_for_kernels_early
                || !self.transfer.is_being_written(batch);
            if !fits || !may_start || (is_alone && !is_first) {
                break;
            }
            group = group + unit.amount();
            if is_alone {
                break;
            }
        }
        group.units
    }

    fn prefetch_options(&self) -> CallOptions {
        self.engine.call_options.without_waiting(Role::Prefetch)
    }

    /// Starts the first `count` waiting units as one transfer.
    fn start(&mut self, count: usize, options: CallOptions) -> Result<Watcher> {
        let Self { engine, transfer, .. } = self;
        let units = &self.waiting[..count];
        let mut call = Call::with_id(self.call, options);
        call.keeps_sources = self.keeps_sources;
        call.earlier_transfers = self.pending.0.lock().len();
        let direction = transfer.direction();
        let group =
            engine.start(&mut call, direction, |call| transfer.submit(engine, call, units))?;

        let amount =
            self.waiting.drain(..count).fold(Amount::default(), |sum, it| sum + it.amount());
        self.waiting_amount = self.waiting_amount - amount;
        let watcher = group.watcher();
        self.pending.0.lock().push_back((amount, group));
        self.release_if_done();
        Ok(watcher)
    }

    /// Releases the kept dictionaries if no later group can use them.
    fn release_if_done(&mut self) {
        if self.is_closed && self.waiting.is_empty() {
            self.transfer.release_dictionaries();
        }
    }
}

impl<Batch> Unit<Batch> {
    fn amount(&self) -> Amount {
        Amount { units: 1, bytes: self.bytes }
    }
}

impl Amount {
    fn is_under(self, limit: Self) -> bool {
        self.units < limit.units && self.bytes < limit.bytes
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { units: self.units + other.units, bytes: self.bytes + other.bytes }
    }
}

impl Sub for Amount {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { units: self.units - other.units, bytes: self.bytes - other.bytes }
    }
}
