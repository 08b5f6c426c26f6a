//! A medium download into pinned memory: kernels push packed cells across the link, and a team empties them.
//!
//! ```text
//! tasks    0 ......... finished ......... crossed ......... launched ......... raw_from ......... count
//!          unpacked          with the team       with kernels        waiting            copied raw
//! ```
//!
//! The copy engine first takes what is not packable, and then tasks from the back. So the two ways meet
//! wherever the cores and the link let them, and a download with few cores is no slower than a raw one.

use std::collections::VecDeque;
use std::time::Instant;

use super::chunk::Chunk;
use super::team_lane::{HeldTeamLane, TaskPipeline, TeamTransfer};
use crate::codec::BLOCK;
use crate::completion::Ticket;
use crate::driver::Direction;
use crate::error::Result;
use crate::system::Team;

pub(crate) struct Push<'a> {
    pipeline: TaskPipeline<'a>,
    /// The chunks that the tasks' parts come from.
    packable: Vec<Chunk>,
    /// The chunks that can only go raw, and are not queued yet.
    raw: VecDeque<Chunk>,
    /// The copy engine has taken the tasks from this number on.
    raw_from: usize,
}

impl<'a> Push<'a> {
    /// Queues the first copies and kernels of a download. No chunk may be staged.
    pub(crate) fn start(held: HeldTeamLane<'a>, chunks: Vec<Chunk>) -> Result<Self> {
        assert!(!chunks.iter().any(Chunk::is_staged), "a push lands in pinned memory");
        let (packable, raw): (Vec<_>, _) = chunks.into_iter().partition(|it| it.shape().is_some());
        let team = Team::new(&held.context.workers);
        let pipeline =
            TaskPipeline::new(held, team, packable.iter().filter_map(Chunk::packed_form));
        let mut push =
            Self { raw_from: pipeline.tasks.count(), pipeline, packable, raw: raw.into() };
        push.pipeline.recruit();
        while push.start_copy()? | push.start_kernel()? {}
        Ok(push)
    }

    /// Launches a kernel if the team will soon want more cells, and returns whether it did.
    fn start_kernel(&mut self) -> Result<bool> {
        let pipeline = &mut self.pipeline;
        let tuning = pipeline.tuning();
        // The tasks of a launch can no longer go raw, so workers that have not come yet count only half.
        let threads = (pipeline.team.present() + pipeline.team.recruited()) / 2 + 1;
        let window =
            pipeline.tasks.tasks_for(threads * tuning.cells_ahead).min(pipeline.tasks.capacity());
        let end = self.raw_from.min(pipeline.launched + window.div_ceil(tuning.max_kernels));
        let is_due = pipeline.launched < end && end <= pipeline.finished + window;
        if !is_due || !pipeline.can_launch() {
            return Ok(false);
        }
        if !pipeline.packs_everything() && pipeline.held.context.gpu_is_backed_off(Instant::now()) {
            return Ok(false);
        }
        // SAFETY: the window fits the ring, so the team is done with the tasks that had these cells before.
        // The chunks' makers have promised the pieces.
        unsafe { pipeline.launch(end, |_| 0)? };
        Ok(true)
    }

    /// Queues a copy if the link has room for one, and returns whether it did.
    fn start_copy(&mut self) -> Result<bool> {
        let held = &self.pipeline.held;
        // With a second copy queued, the copy engine would turn to a small transfer only now and then.
        let window = if held.sender.lane_is_busy() { 1 } else { held.context.tuning.copy_window };
        if held.lane.copies.len() >= window {
            return Ok(false);
        }
        let Some(chunk) = self.next_raw().or_else(|| self.take_from_back()) else {
            return Ok(false);
        };
        self.pipeline.held.lane.copies.enqueue(0, Direction::Download, |driver, stream| {
            // SAFETY: the chunk is direct, and its transfer lasts until the pipeline has drained the copies.
            unsafe { chunk.enqueue(driver, Direction::Download, None, stream) }
        })?;
        Ok(true)
    }

    /// Returns the next raw bytes. They are few enough that other transfers soon get their turn.
    fn next_raw(&mut self) -> Option<Chunk> {
        let longest = self.pipeline.tuning().split_len[Direction::Download as usize];
        // SAFETY: a direct chunk needs no slot.
        let front = unsafe { self.raw.front_mut()?.split_front(longest, None) };
        front.or_else(|| self.raw.pop_front())
    }

    /// Turns the last waiting tasks into a raw chunk. These get shorter, so that both ways end together.
    fn take_from_back(&mut self) -> Option<Chunk> {
        let (pipeline, tuning) = (&self.pipeline, self.pipeline.tuning());
        let waiting = self.raw_from - pipeline.launched;
        if waiting == 0 || pipeline.packs_everything() {
            return None;
        }
        let tasks = &pipeline.tasks;
        let longest = tasks.tasks_for(tuning.split_len[Direction::Download as usize] / BLOCK);
        let shortest = tasks.tasks_for(tuning.min_launch_cells);
        let count = (waiting / tuning.raw_share_divisor).max(shortest).min(longest).min(waiting);
        let pieces: Vec<_> = tasks.pieces(self.raw_from - count..self.raw_from).collect();
        let mut spans = Vec::new();
        for own in pieces.chunk_by(|(part, _), (next, _)| part == next) {
            let ((part, first), (_, last)) = (own[0], own[own.len() - 1]);
            spans.extend(self.packable[part].spans_within(first.offset..last.end()));
        }
        self.raw_from -= count;
        // SAFETY: these are bytes of direct chunks, and no kernel will carry them.
        Some(unsafe { Chunk::direct(spans) })
    }

    fn has_landed(&self) -> bool {
        let pipeline = &self.pipeline;
        self.raw.is_empty()
            && pipeline.held.lane.copies.len() == 0
            && pipeline.finished == self.raw_from
    }
}

impl TeamTransfer for Push<'_> {
    fn land(&mut self, ticket: &Ticket) -> Result<(usize, usize)> {
        while !self.has_landed() {
            let pipeline = &mut self.pipeline;
            let mut has_moved = pipeline.poll_kernel()?;
            if has_moved {
                // SAFETY: these tasks' cells have landed, and no kernel gets them again until they are
                // finished. The chunks' makers have promised the pieces.
                unsafe { pipeline.release(pipeline.crossed) };
            }
            if let Some((_, outcome)) = pipeline.held.lane.copies.poll_oldest() {
                outcome?;
                has_moved = true;
            }
            pipeline.poll_team();
            has_moved |= self.start_kernel()? | self.start_copy()?;
            self.pipeline.end_round(has_moved, ticket)?;
        }
        Ok(self.pipeline.packed())
    }
}
