//! A medium upload: a team fills cells, and kernels pull them across the link.
//!
//! ```text
//! tasks    0 ......... crossed ......... launched ......... finished ......... crossed + capacity
//!          on the device     with kernels          ready          with the team
//! ```
//!
//! The team starts before any device memory is allocated, so the driver's calls cost the upload little.

use std::sync::Arc;
use std::time::Instant;

use super::chunk::{Fill, HostWork};
use super::spin;
use super::team_lane::{HeldTeamLane, TaskPipeline, TeamTransfer};
use crate::codec::{self, CellRun, Piece};
use crate::completion::Ticket;
use crate::driver::Direction;
use crate::error::Result;
use crate::system::Team;

pub(crate) struct Pull<'a> {
    pipeline: TaskPipeline<'a>,
    /// The device addresses of the extents that are allocated so far.
    bases: Vec<u64>,
    /// The time at which the trial kernel was queued, until it has ended.
    trial_start: Option<Instant>,
}

impl<'a> Pull<'a> {
    /// Sets a team to work on some extents, and queues a trial kernel. The pieces' device addresses count
    /// from their extent's start.
    ///
    /// # Safety
    /// Each extent's pieces must lie within it, and start and end aligned to 16 bytes. A source must write
    /// valid cells of each piece's shape, since the kernel that unpacks them trusts their headers.
    pub(crate) unsafe fn start(
        held: HeldTeamLane<'a>,
        team: Team<'a>,
        extents: impl IntoIterator<Item = (Arc<dyn Fill>, Vec<Piece>)>,
    ) -> Result<Self> {
        let parts = extents.into_iter().map(|(source, it)| (HostWork::FillFrom(source), it));
        let mut pipeline = TaskPipeline::new(held, team, parts);
        // SAFETY: the lane is idle, and these tasks have different cells.
        unsafe { pipeline.release(pipeline.tasks.capacity()) };
        // The trial touches no memory, so it need not follow any allocation as an upload must.
        pipeline.held.lane.trial.enqueue(0, Direction::Download, |driver, stream| {
            // SAFETY: there are no pieces.
            unsafe {
                codec::enqueue_packed_copy(
                    Direction::Upload,
                    CellRun::of_slot(0),
                    [],
                    driver,
                    stream,
                )
            }
        })?;
        Ok(Self { pipeline, bases: Vec::new(), trial_start: Some(Instant::now()) })
    }

    /// Returns whether the trial kernel has run promptly, and waits briefly for the answer. If not, the
    /// application is filling the GPU, and the upload should go by the copy engine instead.
    pub(crate) fn gpu_is_responsive(&mut self) -> Result<bool> {
        let pipeline = &mut self.pipeline;
        let tuning = pipeline.tuning();
        let timeout = tuning.trial_timeout;
        while let Some(started) = self.trial_start {
            // The clock is read first, since a query that stalls must not make the kernel look late.
            let is_late = started.elapsed() > timeout && !pipeline.packs_everything();
            if let Some((_, outcome)) = pipeline.held.lane.trial.poll_oldest() {
                outcome?;
                self.trial_start = None;
                pipeline.held.lane.note_trial(false, tuning);
            } else if is_late {
                pipeline.held.context.note_late_kernel(timeout);
                pipeline.held.lane.note_trial(true, tuning);
                return Ok(false);
            } else {
                spin(tuning.team_spins);
            }
        }
        Ok(true)
    }

    /// Gives the next extent its place on the device, and launches what is ready. It does not block.
    ///
    /// # Safety
    /// `device` must be the aligned start of unused memory for the extent, from the pool's own stream. It
    /// must stay valid until this is dropped.
    pub(crate) unsafe fn place(&mut self, device: u64) -> Result<()> {
        self.bases.push(device);
        self.step().map(drop)
    }

    /// Takes steps until `is_done`.
    fn run_until(&mut self, ticket: &Ticket, is_done: fn(&TaskPipeline<'_>) -> bool) -> Result<()> {
        while !is_done(&self.pipeline) {
            let has_moved = self.step()?;
            self.pipeline.end_round(has_moved, ticket)?;
        }
        Ok(())
    }

    /// Launches a kernel or frees the cells of one, and returns whether it did.
    fn step(&mut self) -> Result<bool> {
        let pipeline = &mut self.pipeline;
        pipeline.poll_team();
        let (count, capacity) = (pipeline.tasks.count(), pipeline.tasks.capacity());
        let ready = pipeline.finished.min(pipeline.tasks.count_within(self.bases.len()));
        // A launch costs as much as filling many cells, so it waits for enough of them.
        let enough = pipeline.tasks.tasks_for(pipeline.tuning().min_launch_cells).min(capacity);
        let is_due = pipeline.launched < count && ready >= count.min(pipeline.launched + enough);
        if is_due && pipeline.can_launch() {
            // SAFETY: these tasks are finished and their extents placed, and `start` and `place` were
            // promised the rest. The team gets their cells again only once they have crossed.
            unsafe { pipeline.launch(ready, |extent| self.bases[extent])? };
            return Ok(true);
        }
        // A query takes as long as half a task, so the caller asks only if something waits for the answer.
        let needs_cells =
            pipeline.crossed + capacity < count && pipeline.team.backlog() <= capacity / 2;
        let is_needed = is_due || needs_cells || pipeline.launched == count;
        if !(is_needed && pipeline.poll_kernel()?) {
            return Ok(false);
        }
        // SAFETY: each of these tasks reuses the cells of one that has crossed.
        unsafe { pipeline.release(pipeline.crossed + capacity) };
        Ok(true)
    }
}

impl TeamTransfer for Pull<'_> {
    fn land(&mut self, ticket: &Ticket) -> Result<(usize, usize)> {
        self.run_until(ticket, |it| it.launched == it.tasks.count())?;
        // This releases the workers and the sources while the last kernels run.
        self.pipeline.team.stop();
        let packed = self.pipeline.packed();
        self.run_until(ticket, |it| it.crossed == it.tasks.count())?;
        Ok(packed)
    }
}
