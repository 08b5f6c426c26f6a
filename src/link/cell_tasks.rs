//! A medium transfer's cells, and the tasks in which a team fills or empties them.
//!
//! The cells are numbered through the whole transfer, and each task is a fixed number of them. So a task's
//! number tells its pieces and its place in the team lane's slot, which the tasks use as a ring.

use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicU32, Ordering};

use super::chunk::HostWork;
use super::ring::Slot;
use crate::codec::{CELL, CellRun, MAX_PIECES, Piece};

/// This stands in place of a task's bytes on the link until it has run.
const UNFINISHED: u32 = u32::MAX;

pub(super) struct CellTasks {
    /// The number of cells up to the end of each part. The parts are the transfer's extents or chunks.
    part_ends: Vec<usize>,
    pieces: Vec<NumberedPiece>,
    cells_per_task: usize,
    /// The address of the slot, and the number of tasks that fit it.
    ring: (usize, usize),
    /// The bytes that each task's packed cells take on the link.
    wire_lens: Vec<AtomicU32>,
}

struct NumberedPiece {
    piece: Piece,
    part: usize,
    first_cell: usize,
}

impl CellTasks {
    pub(super) fn new(parts: Vec<Vec<Piece>>, cells_per_task: usize, slot: &Slot) -> Self {
        let (mut part_ends, mut pieces, mut cells) = (Vec::new(), Vec::new(), 0);
        for own in parts {
            for piece in own {
                pieces.push(NumberedPiece { piece, part: part_ends.len(), first_cell: cells });
                cells += piece.cells();
            }
            part_ends.push(cells);
        }
        let capacity = slot.len() / (cells_per_task * CELL);
        assert!(capacity > 0 && cells_per_task < MAX_PIECES, "a task must fit a slot and a launch");
        let ring = (slot.address_for(capacity * cells_per_task * CELL), capacity);
        let wire_lens = (0..cells.div_ceil(cells_per_task)).map(|_| UNFINISHED.into()).collect();
        Self { part_ends, pieces, cells_per_task, ring, wire_lens }
    }

    pub(super) fn count(&self) -> usize {
        self.wire_lens.len()
    }

    /// Returns the number of tasks that fit the ring. Tasks that lie this far apart use the same cells.
    pub(super) fn capacity(&self) -> usize {
        self.ring.1
    }

    /// Returns the number of tasks that together have about this many cells, which is at least one.
    pub(super) fn tasks_for(&self, cells: usize) -> usize {
        (cells / self.cells_per_task).max(1)
    }

    /// Returns the number of tasks that lie wholly within the first `parts` parts.
    pub(super) fn count_within(&self, parts: usize) -> usize {
        match parts {
            0 => 0,
            all if all == self.part_ends.len() => self.count(),
            _ => self.part_ends[parts - 1] / self.cells_per_task,
        }
    }

    /// Returns the cells from a task's first on, for a kernel of up to this many blocks.
    pub(super) fn cells_from(&self, task: usize, max_blocks: usize) -> CellRun {
        CellRun { address: self.address_of(task), cells_per_task: self.cells_per_task, max_blocks }
    }

    /// Returns the address of a task's first cell.
    fn address_of(&self, task: usize) -> usize {
        self.ring.0 + task % self.capacity() * self.cells_per_task * CELL
    }

    /// Returns the pieces that some tasks carry, each with the position of its part.
    pub(super) fn pieces(&self, tasks: Range<usize>) -> impl Iterator<Item = (usize, Piece)> {
        let [start, end] = [tasks.start, tasks.end].map(|task| task * self.cells_per_task);
        let pieces = self.pieces[self.piece_at(start)..].iter();
        pieces.take_while(move |it| it.first_cell.max(start) < end).map(move |it| {
            (it.part, it.piece.cut(start.saturating_sub(it.first_cell)..end - it.first_cell))
        })
    }

    /// Returns the leading tasks that one kernel can carry. Their cells lie end to end, and their pieces
    /// fit its argument.
    pub(super) fn one_launch(&self, tasks: Range<usize>) -> Range<usize> {
        let ring_end = (tasks.start + 1).next_multiple_of(self.capacity());
        let first = self.piece_at(tasks.start * self.cells_per_task);
        let too_far = self.pieces.get(first + MAX_PIECES);
        let pieces_end = too_far.map_or(usize::MAX, |it| it.first_cell / self.cells_per_task);
        tasks.start..tasks.end.min(ring_end).min(pieces_end)
    }

    /// Fills or empties a task's cells, given each part's work.
    ///
    /// # Safety
    /// The slot must be alive, and nothing else may be using the task's cells in it. A download's cells must
    /// have landed, and its pieces be as [`HostWork::move_piece`] asks.
    pub(super) unsafe fn run(&self, task: usize, works: &[HostWork]) {
        let (mut address, mut wire_len) = (self.address_of(task), 0);
        for (part, piece) in self.pieces(task..task + 1) {
            let len = piece.cells() * CELL;
            // SAFETY: these are among the task's cells, and the caller has promised the rest.
            wire_len += unsafe {
                works[part].move_piece(&piece, slice::from_raw_parts_mut(address as _, len))
            };
            address += len;
        }
        self.wire_lens[task].store(wire_len as u32, Ordering::Release);
    }

    /// Returns the bytes that a task's packed cells take on the link, if it has run. The caller then sees
    /// all that it wrote.
    pub(super) fn wire_len(&self, task: usize) -> Option<usize> {
        let len = self.wire_lens.get(task)?.load(Ordering::Acquire);
        (len != UNFINISHED).then_some(len as usize)
    }

    /// Returns the position of the piece that has this cell.
    fn piece_at(&self, cell: usize) -> usize {
        self.pieces.partition_point(|it| it.first_cell + it.piece.cells() <= cell)
    }
}
