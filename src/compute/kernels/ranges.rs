//! Kernels that choose rows of varying size. They measure the range that each row reaches, sum the
//! lengths, and copy the ranges to their positions. Only the measuring kernels follow a column's
//! own offsets, and they check them.

use std::ffi::CStr;

use arrow_data::{ByteView, MAX_INLINE_VIEW_LEN};

use super::{
    Bits, FaultWord, Integers, NONE, RESHAPE, Selection, THREADS, first_above, write_bits,
};
use crate::driver::{Kernel, Memory, Module};

/// Where each row's contents start in the source, and how long they are. Once summed, the lengths
/// are positions in the result.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RowRanges {
    pub(crate) starts: u64,
    pub(crate) lens: u64,
    pub(crate) rows: u64,
}

/// One row's range in the result.
struct PlacedRow {
    row: u64,
    position: u64,
    len: u64,
}

impl RowRanges {
    fn blocks(self) -> u64 {
        self.rows.div_ceil(THREADS)
    }

    fn measure(self, memory: &Memory, start_and_len: impl Fn(u64) -> (u64, u64)) {
        for row in 0..self.rows {
            let (start, len) = start_and_len(row);
            memory.set(self.starts, row, start);
            memory.set(self.lens, row, len);
        }
    }

    fn placed(self, memory: &Memory) -> impl Iterator<Item = PlacedRow> {
        (0..self.rows).map(move |row| {
            let position: u64 = memory.get(self.lens, row);
            PlacedRow { row, position, len: memory.get::<u64>(self.lens, row + 1) - position }
        })
    }

    fn not_empty(self, memory: &Memory) -> impl Iterator<Item = PlacedRow> {
        self.placed(memory).filter(|placed| placed.len > 0)
    }
}

/// Measures strings and lists, or with `sizes` list views. A null row is empty.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MeasureRanges {
    pub(crate) selection: Selection,
    pub(crate) validity: Bits,
    pub(crate) offsets: Integers,
    pub(crate) sizes: Integers,
    pub(crate) limit: u64,
    pub(crate) ranges: RowRanges,
    pub(crate) fault: FaultWord,
}

impl Kernel for MeasureRanges {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"measure_ranges";

    fn blocks(&self) -> u64 {
        self.ranges.blocks()
    }

    fn twin(&self, memory: &Memory) {
        self.ranges.measure(memory, |position| {
            let row = self.selection.at(memory, position);
            if row == NONE || !self.validity.at(memory, row) {
                return (0, 0);
            }
            let start = self.offsets.at(memory, row);
            let len = match self.sizes.address {
                0 => self.offsets.at(memory, row + 1).wrapping_sub(start),
                _ => self.sizes.at(memory, row),
            };
            if start > self.limit || len > self.limit - start {
                self.fault.report(memory, row);
                return (0, 0);
            }
            (start, len)
        });
    }
}

/// Measures the payload that views reach, as addresses, and clears the null views that reach any.
/// `payload` holds each buffer's address and length.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MeasureViews {
    pub(crate) views: u64,
    pub(crate) validity: Bits,
    pub(crate) payload: u64,
    pub(crate) buffers: u64,
    pub(crate) ranges: RowRanges,
    pub(crate) fault: FaultWord,
}

impl Kernel for MeasureViews {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"measure_views";

    fn blocks(&self) -> u64 {
        self.ranges.blocks()
    }

    fn twin(&self, memory: &Memory) {
        self.ranges.measure(memory, |row| {
            let view = ByteView::from(memory.get::<u128>(self.views, row));
            let [len, buffer, offset] =
                [view.length, view.buffer_index, view.offset].map(u64::from);
            if view.length <= MAX_INLINE_VIEW_LEN {
                return (0, 0);
            }
            if !self.validity.at(memory, row) {
                memory.set(self.views, row, 0_u128);
                return (0, 0);
            }
            match (buffer < self.buffers).then(|| memory.get::<[u64; 2]>(self.payload, buffer)) {
                Some([address, limit]) if offset + len <= limit => (address + offset, len),
                _ => {
                    self.fault.report(memory, row);
                    (0, 0)
                }
            }
        });
    }
}

/// Gives a length of one to each row of a dense union that lies in one child.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MeasureUnion {
    pub(crate) selection: Selection,
    pub(crate) type_ids: u64,
    pub(crate) offsets: u64,
    pub(crate) type_id: u64,
    /// This is 1 for the child that stands in for null rows, and otherwise 0.
    pub(crate) takes_nulls: u64,
    pub(crate) limit: u64,
    pub(crate) ranges: RowRanges,
    pub(crate) fault: FaultWord,
}

impl Kernel for MeasureUnion {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"measure_union";

    fn blocks(&self) -> u64 {
        self.ranges.blocks()
    }

    fn twin(&self, memory: &Memory) {
        self.ranges.measure(memory, |position| match self.selection.at(memory, position) {
            NONE => (NONE, self.takes_nulls),
            row if u64::from(memory.get::<u8>(self.type_ids, row)) != self.type_id => (NONE, 0),
            row => match memory.get::<u32>(self.offsets, row) as i32 as u64 {
                offset if offset < self.limit => (offset, 1),
                _ => {
                    self.fault.report(memory, row);
                    (NONE, 0)
                }
            },
        });
    }
}

/// Starts each row at its run, and gives a length of one to those that end a run of the result.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MeasureRuns {
    pub(crate) selection: Selection,
    pub(crate) ends: Integers,
    pub(crate) runs: u64,
    pub(crate) offset: u64,
    pub(crate) ranges: RowRanges,
    pub(crate) fault: FaultWord,
}

impl MeasureRuns {
    fn run_of(&self, memory: &Memory, position: u64) -> u64 {
        let row = self.selection.at(memory, position);
        if row == NONE {
            return NONE;
        }
        let run = first_above(|run| self.ends.at(memory, run), self.runs, self.offset + row);
        if run == self.runs {
            self.fault.report(memory, row);
            return NONE;
        }
        run
    }
}

impl Kernel for MeasureRuns {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"measure_runs";

    fn blocks(&self) -> u64 {
        self.ranges.blocks()
    }

    fn twin(&self, memory: &Memory) {
        self.ranges.measure(memory, |position| {
            let run = self.run_of(memory, position);
            let next = position + 1;
            (run, (next == self.ranges.rows || self.run_of(memory, next) != run).into())
        });
    }
}

/// The result's positions from `start` to `end`, which must cover whole rows and are written from
/// `to` on.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Spread {
    pub(crate) ranges: RowRanges,
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) from: u64,
    pub(crate) to: u64,
    /// The positions and the indices that each item of a range stands for.
    pub(crate) width: u64,
}

impl Spread {
    fn len(&self) -> u64 {
        self.end - self.start
    }

    /// Returns the rows of these positions, with each position counted from `start`.
    fn rows(self, memory: &Memory) -> impl Iterator<Item = PlacedRow> {
        let RowRanges { lens, rows, .. } = self.ranges;
        let position = move |row| memory.get::<u64>(lens, row) * self.width;
        let first = first_above(|row| position(row + 1), rows, self.start);
        (first..rows).take_while(move |&row| position(row) < self.end).map(move |row| {
            let len = position(row + 1) - position(row);
            PlacedRow { row, position: position(row) - self.start, len }
        })
    }
}

/// Writes, at each position of the result, the index in the source that belongs there.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SpreadIndices(pub(crate) Spread);

impl Kernel for SpreadIndices {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"spread_indices";

    fn blocks(&self) -> u64 {
        self.0.len().div_ceil(4 * THREADS)
    }

    fn twin(&self, memory: &Memory) {
        for PlacedRow { row, position, len } in self.0.rows(memory) {
            let start: u64 = memory.get(self.0.ranges.starts, row);
            for item in 0..len {
                memory.set(self.0.to, position + item, start + item);
            }
        }
    }
}

/// Writes, at each position, the bit at that index of the [`Bits`] in `from`. It writes whole 32-bit words.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SpreadBits(pub(crate) Spread);

impl Kernel for SpreadBits {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"spread_bits";

    fn blocks(&self) -> u64 {
        self.0.len().div_ceil(32 * THREADS)
    }

    fn twin(&self, memory: &Memory) {
        let mut bits = Vec::new();
        for PlacedRow { row, len, .. } in self.0.rows(memory) {
            let start: u64 = memory.get(self.0.ranges.starts, row);
            bits.extend((0..len).map(|item| Bits(self.0.from).at(memory, start + item)));
        }
        write_bits(memory, self.0.to, self.0.len(), |position| bits[position as usize]);
    }
}

/// Writes, at each position, the byte at that index after `from`. It pads with zeros to a multiple
/// of 16.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SpreadBytes(pub(crate) Spread);

impl Kernel for SpreadBytes {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"spread_bytes";

    fn blocks(&self) -> u64 {
        self.0.len().div_ceil(16 * THREADS)
    }

    fn twin(&self, memory: &Memory) {
        let Spread { from, to, .. } = self.0;
        let total = self.0.len();
        for PlacedRow { row, position, len } in self.0.rows(memory).filter(|placed| placed.len > 0)
        {
            let start: u64 = memory.get(self.0.ranges.starts, row);
            memory.copy(from + start * self.0.width, to + position, len);
        }
        for position in total..total.next_multiple_of(16) {
            memory.set(to, position, 0_u8);
        }
    }
}

/// Summed ranges, and the integers to which a kernel writes something of each.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Placement {
    pub(crate) ranges: RowRanges,
    pub(crate) to: Integers,
}

/// Writes the positions of the rows that are not empty.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PlaceOffsets(pub(crate) Placement);

impl Kernel for PlaceOffsets {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"place_offsets";

    fn blocks(&self) -> u64 {
        self.0.ranges.blocks()
    }

    fn twin(&self, memory: &Memory) {
        for PlacedRow { row, position, .. } in self.0.ranges.not_empty(memory) {
            self.0.to.set(memory, row, position);
        }
    }
}

/// Writes each row's length.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PlaceSizes(pub(crate) Placement);

impl Kernel for PlaceSizes {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"place_sizes";

    fn blocks(&self) -> u64 {
        self.0.ranges.blocks()
    }

    fn twin(&self, memory: &Memory) {
        for PlacedRow { row, len, .. } in self.0.ranges.placed(memory) {
            self.0.to.set(memory, row, len);
        }
    }
}

/// Writes the end of each run that [`MeasureRuns`] found.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PlaceRunEnds(pub(crate) Placement);

impl Kernel for PlaceRunEnds {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"place_run_ends";

    fn blocks(&self) -> u64 {
        self.0.ranges.blocks()
    }

    fn twin(&self, memory: &Memory) {
        for PlacedRow { row, position: run, .. } in self.0.ranges.not_empty(memory) {
            self.0.to.set(memory, run, row + 1);
        }
    }
}

/// Points views at their positions. Buffer `n` starts with the first view at or after `n`
/// spans.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RepointViews {
    pub(crate) ranges: RowRanges,
    pub(crate) views: u64,
    pub(crate) buffer_starts: u64,
    pub(crate) buffer_span: u64,
}

impl Kernel for RepointViews {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"repoint_views";

    fn blocks(&self) -> u64 {
        self.ranges.blocks()
    }

    fn twin(&self, memory: &Memory) {
        for PlacedRow { row, position, .. } in self.ranges.not_empty(memory) {
            let buffer = position / self.buffer_span;
            let offset = position - memory.get::<u64>(self.buffer_starts, buffer);
            let view = ByteView::from(memory.get::<u128>(self.views, row));
            let view = view.with_buffer_index(buffer as u32).with_offset(offset as u32);
            memory.set(self.views, row, view.as_u128());
        }
    }
}
