//! Kernels that choose rows of short text, with no scratch space for each row.

use std::ffi::CStr;
use std::ops::Range;

use arrow_data::{ByteView, MAX_INLINE_VIEW_LEN};

use super::{Bits, FaultWord, Integers, NONE, RESHAPE, Selection, TILE, raise};
use crate::driver::{Kernel, Memory, Module};

/// Some rows of a column that has either offsets or views.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ChosenText {
    pub(crate) selection: Selection,
    pub(crate) validity: Bits,
    pub(crate) offsets: Integers,
    pub(crate) views: u64,
    /// The bytes behind offsets and their length, or a list of the views' buffers and their number.
    pub(crate) payload: u64,
    pub(crate) limit: u64,
    /// The bytes of each tile. Once summed, they are the tiles' positions in the result.
    pub(crate) sums: u64,
}

impl ChosenText {
    pub(crate) const TILE_ROWS: usize = 256;

    fn tiles(self) -> impl Iterator<Item = (u64, Range<u64>)> {
        let firsts = (0..self.selection.len).step_by(Self::TILE_ROWS);
        (0..).zip(
            firsts.map(move |first| first..self.selection.len.min(first + Self::TILE_ROWS as u64)),
        )
    }

    /// Returns a row's view, and the address and the length of its bytes outside that, unless it points out of bounds.
    fn find(self, memory: &Memory, position: u64) -> Option<(u128, u64, u64)> {
        let row = self.selection.at(memory, position);
        if row == NONE || !self.validity.at(memory, row) {
            return Some((0, 0, 0));
        }
        if self.views == 0 {
            let (start, end) = (self.offsets.at(memory, row), self.offsets.at(memory, row + 1));
            return (start <= end && end <= self.limit)
                .then(|| (0, self.payload + start, end - start));
        }
        let bits: u128 = memory.get(self.views, row);
        let view = ByteView::from(bits);
        let [len, buffer, offset] = [view.length, view.buffer_index, view.offset].map(u64::from);
        if view.length <= MAX_INLINE_VIEW_LEN {
            return Some((bits, 0, 0));
        }
        let [address, size] = (buffer < self.limit).then(|| memory.get(self.payload, buffer))?;
        (offset + len <= size).then_some((bits, address + offset, len))
    }
}

/// Measures each tile. The two zeroed words at `sizes` get the bytes of all tiles, and those of the longest.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MeasureText {
    pub(crate) text: ChosenText,
    pub(crate) sizes: u64,
    pub(crate) fault: FaultWord,
}

impl Kernel for MeasureText {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"measure_text";

    fn blocks(&self) -> u64 {
        self.text.selection.len.div_ceil(TILE)
    }

    fn twin(&self, memory: &Memory) {
        for (tile, positions) in self.text.tiles() {
            let mut sum = 0;
            for position in positions {
                match self.text.find(memory, position) {
                    Some((_, _, len)) => sum += len,
                    None => self.fault.report(memory, 0),
                }
            }
            memory.set(self.text.sums, tile, sum);
            memory.set(self.sizes, 0, sum.wrapping_add(memory.get(self.sizes, 0)));
            raise(memory, self.sizes + 8, sum);
        }
    }
}

/// Writes the new offsets or views to `rows`, and their text to `bytes`. Without that, views point where they did.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct CopyText {
    pub(crate) text: ChosenText,
    pub(crate) rows: u64,
    pub(crate) bytes: u64,
}

impl Kernel for CopyText {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"copy_text";

    fn blocks(&self) -> u64 {
        self.text.selection.len.div_ceil(TILE)
    }

    fn twin(&self, memory: &Memory) {
        let Self { text, rows, bytes } = *self;
        let mut offsets = text.offsets;
        offsets.address = rows;
        if text.views == 0 {
            offsets.set(memory, 0, 0);
        }
        for (tile, positions) in text.tiles() {
            let [mut start, end] =
                [tile, tile + 1].map(|at| if bytes == 0 { 0 } else { memory.get(text.sums, at) });
            for position in positions {
                let (view, address, len) = text.find(memory, position).unwrap_or_default();
                let len = len.min(end - start);
                memory.copy(address, bytes + start, len);
                let moved =
                    ByteView::from(view).with_buffer_index(0).with_offset(start as u32).as_u128();
                start += len;
                match text.views {
                    0 => offsets.set(memory, position + 1, start),
                    _ => memory.set(rows, position, if len > 0 { moved } else { view }),
                }
            }
        }
    }
}
