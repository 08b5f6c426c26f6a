//! The team lane, on which a medium transfer's caller does what a sender thread would.
//!
//! A frame of a few megabytes is over in the time that the sender and the workers take to wake for each
//! chunk. So its caller wakes a [`Team`] once. The team fills or empties cells in short tasks, and the
//! caller launches one kernel for all the cells that are ready. No kernel ever waits for the host, so none
//! can hold up the application or deadlock with it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;
use std::{mem, thread};

use parking_lot::MutexGuard;

use super::cell_tasks::CellTasks;
use super::chunk::HostWork;
use super::packing::Backoff;
use super::ring::Slot;
use super::streams::StreamSet;
use super::{LinkContext, Sender, spin};
use crate::codec::{self, BLOCK, Piece};
use crate::completion::Ticket;
use crate::driver::{Direction, Stream};
use crate::error::Result;
use crate::system::{Team, interrupt};
use crate::tuning::{Eagerness, Tuning};

/// The slot and the streams that one medium transfer at a time has to itself.
pub(super) struct TeamLane {
    // The streams drain as they are dropped, so they must come before the slot.
    kernels: StreamSet,
    pub(super) copies: StreamSet,
    /// This runs an empty kernel before an upload. A late one stays here after its transfer has left.
    pub(super) trial: StreamSet,
    slot: Slot,
    /// While this is on, downloads leave the cores to the application.
    core_backoff: Backoff,
    /// Whether the last trial was late. A second late one starts `trial_backoff`, since once may be chance.
    last_trial_was_late: bool,
    /// While this is on, uploads go to the sender without a trial.
    trial_backoff: Backoff,
}

impl TeamLane {
    pub(super) fn new(context: &Arc<LinkContext>, slot: Slot) -> Result<Self> {
        let Tuning { kernel_streams, max_kernels, copy_window, .. } = context.tuning;
        Ok(Self {
            kernels: StreamSet::new(context, Stream::urgent, kernel_streams, max_kernels)?,
            copies: StreamSet::new(context, Stream::new, copy_window, copy_window)?,
            trial: StreamSet::new(context, Stream::urgent, 1, 1)?,
            slot,
            core_backoff: Backoff::default(),
            last_trial_was_late: false,
            trial_backoff: Backoff::default(),
        })
    }

    /// Returns whether the GPU has lately been too busy for an upload's kernels.
    pub(super) fn expects_busy_gpu(&self, context: &LinkContext) -> bool {
        let now = Instant::now();
        self.trial_backoff.is_on(now) || context.gpu_is_backed_off(now)
    }

    pub(super) fn note_trial(&mut self, was_late: bool, tuning: &Tuning) {
        if mem::replace(&mut self.last_trial_was_late, was_late) && was_late {
            self.trial_backoff.extend_to(Instant::now() + tuning.trial_backoff);
        }
    }
}

/// The team lane, as one transfer holds it.
pub(crate) struct HeldTeamLane<'a> {
    pub(super) lane: MutexGuard<'a, TeamLane>,
    pub(super) context: &'a LinkContext,
    pub(super) sender: &'a Sender,
    direction: Direction,
    transfer_bytes: usize,
}

impl<'a> HeldTeamLane<'a> {
    /// An upload gets no lane while the GPU is known to be busy, since only kernels carry it there.
    pub(super) fn new(
        mut lane: MutexGuard<'a, TeamLane>,
        context: &'a LinkContext,
        sender: &'a Sender,
        direction: Direction,
        transfer_bytes: usize,
    ) -> Result<Option<Self>> {
        if direction == Direction::Upload {
            if let Some((_, outcome)) = lane.trial.poll_oldest() {
                outcome?;
            }
            if lane.trial.len() > 0 || lane.expects_busy_gpu(context) {
                return Ok(None);
            }
        }
        Ok(Some(Self { lane, context, sender, direction, transfer_bytes }))
    }

    /// Returns whether the transfer should be packed. An upload takes the cores either way.
    pub(crate) fn packs(&self) -> bool {
        let is_optional = self.direction == Direction::Download;
        self.transfer_bytes >= self.context.tuning.packed_team_transfer[self.direction as usize]
            && !(is_optional && self.lane.core_backoff.is_on(Instant::now()))
    }
}

/// A transfer on the team lane. Dropping it blocks until the device and the team have let go of its memory.
pub(crate) trait TeamTransfer {
    /// Blocks until all the bytes have landed, or the ticket has failed. Returns the bytes that went packed,
    /// at their full width and on the link.
    fn land(&mut self, ticket: &Ticket) -> Result<(usize, usize)>;
}

/// What both directions share: tasks that pass between the team and the kernels, in order.
pub(super) struct TaskPipeline<'a> {
    // The team must have stopped before the lane is free.
    pub(super) team: Team<'a>,
    pub(super) held: HeldTeamLane<'a>,
    pub(super) tasks: Arc<CellTasks>,
    team_size: usize,
    /// The team has run all the tasks below this number.
    pub(super) finished: usize,
    /// Kernels are queued for all the tasks below this number.
    pub(super) launched: usize,
    /// Those kernels have ended for all the tasks below this number.
    pub(super) crossed: usize,
    /// The time at which each kernel that has not ended was queued.
    launch_times: VecDeque<Instant>,
    /// The bytes that the finished tasks' packed cells take on the link.
    wire_len: usize,
    /// The time since which nothing has moved.
    quiet_since: Option<Instant>,
}

impl<'a> TaskPipeline<'a> {
    /// Gives a team the tasks of these parts. None runs until it is [released](Self::release).
    pub(super) fn new(
        held: HeldTeamLane<'a>,
        team: Team<'a>,
        parts: impl IntoIterator<Item = (HostWork, Vec<Piece>)>,
    ) -> Self {
        let tuning = &held.context.tuning;
        let (fewest, most) =
            (tuning.min_task_cells, tuning.max_task_cells[held.direction as usize]);
        let cells_per_task =
            (held.transfer_bytes / BLOCK / tuning.tasks_per_transfer).clamp(fewest, most);
        let (works, parts): (Vec<_>, _) = parts.into_iter().unzip();
        let tasks = Arc::new(CellTasks::new(parts, cells_per_task, &held.lane.slot));
        let shared = tasks.clone();
        // SAFETY: a task runs only once it is released, and the team stops before the lane is let go.
        team.assign(move |task| unsafe { shared.run(task, &works) });
        let team_size = tasks.count() * cells_per_task * BLOCK / tuning.bytes_per_worker;
        Self {
            team,
            held,
            tasks,
            team_size,
            finished: 0,
            launched: 0,
            crossed: 0,
            launch_times: VecDeque::new(),
            wire_len: 0,
            quiet_since: None,
        }
    }

    pub(super) fn tuning(&self) -> &'a Tuning {
        &self.held.context.tuning
    }

    /// Returns whether tests have asked that every kernel is waited for, and every cell packed.
    pub(super) fn packs_everything(&self) -> bool {
        self.tuning().eagerness == Eagerness::Always
    }

    /// Wakes the workers that the transfer is worth, as far as they are not awake.
    pub(super) fn recruit(&self) {
        self.team.recruit(self.team_size);
    }

    /// Lets the tasks below `end` run, and calls back workers that have left.
    ///
    /// # Safety
    /// Each task must be as [`CellTasks::run`] asks, until it has run or this is dropped.
    pub(super) unsafe fn release(&self, end: usize) {
        self.team.release(end.min(self.tasks.count()));
        self.team.recruit(self.team_size.min(self.team.backlog()));
    }

    /// Brings [`Self::finished`] up to date.
    pub(super) fn poll_team(&mut self) {
        while let Some(len) = self.tasks.wire_len(self.finished) {
            self.wire_len += len;
            self.finished += 1;
            self.quiet_since = None;
        }
    }

    /// Moves [`Self::crossed`] on if the oldest kernel has ended, and returns whether it has.
    pub(super) fn poll_kernel(&mut self) -> Result<bool> {
        // The clock is read first, since a query that stalls must not make a kernel look late.
        let Some(delay) = self.launch_times.front().map(Instant::elapsed) else { return Ok(false) };
        let Some((end, outcome)) = self.held.lane.kernels.poll_oldest() else {
            if delay > self.tuning().late_kernel && !self.packs_everything() {
                self.held.context.note_late_kernel(delay);
            }
            return Ok(false);
        };
        self.launch_times.pop_front();
        outcome?;
        self.crossed = end;
        Ok(true)
    }

    pub(super) fn can_launch(&self) -> bool {
        self.launch_times.len() < self.tuning().max_kernels
    }

    /// Queues one kernel for the next tasks below `end`, or for as many of them as it can carry. `base_of`
    /// gives the address that a part's device addresses count from.
    ///
    /// # Safety
    /// The tasks' cells and pieces must be as [`codec::enqueue_packed_copy`] asks, until they have crossed
    /// or this is dropped.
    pub(super) unsafe fn launch(
        &mut self,
        end: usize,
        base_of: impl Fn(usize) -> u64,
    ) -> Result<()> {
        let Range { start, end } = self.tasks.one_launch(self.launched..end);
        let pieces = self.tasks.pieces(start..end);
        let pieces = pieces.map(|(part, it)| Piece { device: base_of(part) + it.device, ..it });
        let direction = self.held.direction;
        let cells = self.tasks.cells_from(start, self.tuning().team_kernel_blocks);
        self.held.lane.kernels.enqueue(end, direction, |driver, stream| {
            // SAFETY: the caller's promise.
            unsafe { codec::enqueue_packed_copy(direction, cells, pieces, driver, stream) }
        })?;
        self.launch_times.push_back(Instant::now());
        self.launched = end;
        Ok(())
    }

    /// Ends one round of the caller's loop. If nothing has moved, the caller runs a task or else waits a
    /// little. It spins at first, and sleeps once a kernel or a worker is plainly held up.
    pub(super) fn end_round(&mut self, has_moved: bool, ticket: &Ticket) -> Result<()> {
        ticket.status()?;
        self.team.check()?;
        let helps = self.held.direction == Direction::Download
            || self.team.present() < self.tuning().unaided_team;
        if has_moved || (helps && self.team.run_one()) {
            self.quiet_since = None;
            return Ok(());
        }
        let (now, tuning) = (Instant::now(), self.tuning());
        let quiet = now - *self.quiet_since.get_or_insert(now);
        if quiet < tuning.spin_for {
            spin(tuning.team_spins);
            return Ok(());
        }
        // A download's task is held up only if its worker has lost its core.
        if self.finished < self.crossed && !self.packs_everything() {
            self.held.lane.core_backoff.extend_to(now + tuning.core_backoff);
        }
        interrupt::check()?;
        thread::sleep(self.held.context.poll_pause(quiet));
        Ok(())
    }

    /// Returns the finished tasks' packed bytes, at their full width and on the link.
    pub(super) fn packed(&self) -> (usize, usize) {
        let pieces = self.tasks.pieces(0..self.finished);
        (pieces.map(|(_, piece)| piece.packed_bytes()).sum(), self.wire_len)
    }
}

impl Drop for TaskPipeline<'_> {
    fn drop(&mut self) {
        self.held.lane.kernels.drain();
        self.held.lane.copies.drain();
    }
}
