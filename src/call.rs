//! One call on a device, and the one loop that retries it when memory is short.
//!
//! An attempt that runs short drops all that it has allocated, so that calls cannot deadlock on each other's
//! partial results. The loop then makes room or waits for it, and the attempt starts again from the top.

use std::time::{Duration, Instant};

use crate::completion::{CallId, CallOptions, Health, Role};
use crate::error::{Error, MemoryKind, Result};
use crate::memory::{Demand, Inputs, Permit, Pools, QueuePlace};
use crate::observe::operation;

/// One upload, download or job, with all the work that is nested in it.
///
/// Making one takes no lock and allocates nothing.
pub(crate) struct Call {
    /// This holds the call's id, its deadline, its cancellation and the memory that it is granted.
    pub(crate) permit: Permit,
    /// Whether an upload returns as soon as the driver has all its chunks, before they have landed.
    pub(crate) returns_early: bool,
    /// Whether an upload keeps its pinned and packable sources until its caller takes the result, and so
    /// releases them in the call. Otherwise a worker does, which suits a caller that may be long in coming.
    pub(crate) keeps_sources: bool,
    /// The number of a stream's earlier transfers that may still be in flight. Pinning is free to stall
    /// them, since they are the same caller's.
    pub(crate) earlier_transfers: usize,
}

impl Call {
    pub(crate) fn new(options: CallOptions) -> Self {
        Self::with_id(CallId::unique(), options)
    }

    /// Makes a call that shares its turn on the link with earlier ones of this id, and so lands after them.
    pub(crate) fn with_id(id: CallId, options: CallOptions) -> Self {
        let permit = Permit::new(id, options);
        Self { permit, returns_early: false, keeps_sources: true, earlier_transfers: 0 }
    }

    pub(crate) fn id(&self) -> CallId {
        self.permit.call
    }

    pub(crate) fn options(&self) -> &CallOptions {
        &self.permit.options
    }

    /// Returns whether the call runs ahead of its user, who makes it again if it fails.
    pub(crate) fn is_prefetch(&self) -> bool {
        self.options().role == Role::Prefetch
    }

    /// Returns whether the caller does nothing else until its transfer has landed, and so may as well drive it.
    pub(crate) fn waits_at_once(&self) -> bool {
        !self.returns_early
            && !self.is_prefetch()
            && self.keeps_sources
            && self.earlier_transfers == 0
    }

    /// Runs `attempt` until it has its memory, fails for another reason, or the deadline has come.
    ///
    /// A job passes a function that lists its `inputs`, since it holds those while it waits.
    pub(crate) fn run<T>(
        &mut self,
        pools: &Pools,
        health: &Health,
        inputs: Option<&dyn Fn() -> Inputs>,
        attempt: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut wait = MemoryWait::new(self, pools, inputs);
        self.retry(pools, health, &mut wait, attempt).map_err(|error| {
            health.note(&error);
            wait.explain(error)
        })
    }

    fn retry<T>(
        &mut self,
        pools: &Pools,
        health: &Health,
        wait: &mut MemoryWait<'_>,
        mut attempt: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut has_emptied_cache = false;
        loop {
            health.check()?;
            self.options().check()?;
            let evictions = pools.device.spillable.evictions();
            let trims = pools.process.trimmed_regions();
            self.permit.reset();
            let outcome = attempt(self);
            self.permit.release_unspent();
            let (memory, asked, error) = match outcome {
                Err(error @ Error::OutOfMemory { memory, asked, can_fit: true, .. }) => {
                    (memory, asked, error)
                }
                outcome => return outcome,
            };

            // 1. Make room: spill tables from the device, or give back the gaps between host results.
            let has_made_room = match memory {
                MemoryKind::Device => pools.device.spill(&self.permit, asked, evictions)?,
                _ => pools.host.make_room(self.id(), asked, trims),
            };
            if has_made_room {
                continue;
            }

            // 2. An accountant also counts the host's cache, so it may agree once that is gone. Unpinning
            // is too dear to do for a prefetch.
            if let Some(refused) = self.permit.refused_by_accountant
                && !has_emptied_cache
                && !self.is_prefetch()
                && pools.host.release_for_accountant(refused, asked)?
            {
                has_emptied_cache = true;
                continue;
            }

            // 3. Wait until the call is first in the queue and there is room.
            if !wait.until_room(self, health, memory, asked)? {
                return Err(error);
            }
            has_emptied_cache = false;
        }
    }
}

/// A call's waiting for memory, over all its attempts.
struct MemoryWait<'a> {
    pools: &'a Pools,
    inputs: Option<&'a dyn Fn() -> Inputs>,
    /// This is `None` for a call that does not wait.
    deadline: Option<Instant>,
    device_place: QueuePlace<'a>,
    host_place: QueuePlace<'a>,
    last_asked: usize,
    backoff: Duration,
}

impl<'a> MemoryWait<'a> {
    fn new(call: &Call, pools: &'a Pools, inputs: Option<&'a dyn Fn() -> Inputs>) -> Self {
        Self {
            pools,
            inputs,
            deadline: call.options().deadline(),
            device_place: pools.queue(MemoryKind::Device).place(call.id()),
            host_place: pools.queue(MemoryKind::Host).place(call.id()),
            last_asked: 0,
            backoff: Duration::ZERO,
        }
    }

    /// Blocks until another attempt is worth making. Returns false if the deadline comes first.
    fn until_room(
        &mut self,
        call: &Call,
        health: &Health,
        memory: MemoryKind,
        asked: usize,
    ) -> Result<bool> {
        let began = Instant::now();
        let Some(deadline) = self.deadline.filter(|&deadline| began < deadline) else {
            return Ok(false);
        };
        self.join_queue(call, memory, asked);
        let _waiting = operation!("wait_for_memory", %memory, asked).entered();

        let pools = self.pools;
        let poll = pools.tuning.memory_poll;
        // A long backoff must not use up the time that is left for another attempt.
        let earliest = began + self.backoff.min((deadline - began) / 2);
        loop {
            let now = Instant::now();
            if now >= deadline {
                return Ok(false);
            }
            let is_first = pools.queue(memory).is_turn_of(call.id());
            if is_first && now >= earliest && pools.obtainable(memory) >= asked {
                return Ok(true);
            }
            let left = deadline - now;
            call.options().sleep(if is_first { left.min(poll) } else { left })?;
            // The first waiter looks for what wakes nobody: a lost device, and dropped exports.
            if is_first && now.elapsed() >= poll {
                pools.device.check_for_loss(health);
                if memory == MemoryKind::Device {
                    pools.device.fence_exports_in_call();
                }
            }
            health.check()?;
        }
    }

    fn join_queue(&mut self, call: &Call, memory: MemoryKind, asked: usize) {
        let pools = self.pools;
        // The last attempt began only once the budget had room for `last_asked`.
        let was_refused_with_room = asked <= self.last_asked;
        self.last_asked = asked;
        if was_refused_with_room {
            let longest = pools.tuning.longest_memory_backoff;
            self.backoff = (2 * self.backoff).clamp(pools.tuning.memory_poll, longest);
        }
        // A job allocates in steps, so one that was short stays first until it ends. One that only met a
        // queue must not stay, or later jobs would meet it in turn, and the queue would never empty.
        let was_short =
            call.permit.refused_by_queue != Some(memory) || asked > pools.obtainable(memory);
        let stays_first = self.inputs.is_some() && was_short;
        let mut demand = Demand {
            bytes: asked,
            inputs: Inputs::new(),
            was_short,
            stays_first,
            was_refused_with_room,
        };
        if memory == MemoryKind::Device {
            // A job may need its turn in both queues. All take the device's first, so none deadlock.
            self.host_place.leave();
            demand.inputs = self.inputs.map(|inputs| inputs()).unwrap_or_default();
            self.device_place.join(demand);
        } else {
            self.host_place.join(demand);
        }
    }

    /// Adds the state of the queue to the error of a call that has waited in it.
    fn explain(&self, mut error: Error) -> Error {
        if let Error::OutOfMemory { memory, waiters, is_deadlock, .. } = &mut error
            && (self.device_place.has_joined() || self.host_place.has_joined())
        {
            let queue = self.pools.queue(*memory);
            *waiters = queue.len();
            *is_deadlock = queue.is_deadlocked();
        }
        error
    }
}
