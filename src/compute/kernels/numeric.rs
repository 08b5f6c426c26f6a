//! The kernels that convert numbers.

use std::ffi::CStr;

use super::{
    Conversion, Integers, List, NUMERIC, Number, Numbers, TILE, Type, narrow, raise, widen,
};
use crate::driver::{Kernel, Memory, Module};
use crate::tuning::INTERLEAVE_TILE_BYTES;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Convert {
    pub(crate) column: Conversion,
    pub(crate) len: u64,
    pub(crate) to: u64,
    pub(crate) to_type: Type,
    pub(crate) if_null: u64,
}

impl Kernel for Convert {
    const MODULE: &Module = &NUMERIC;
    const NAME: &CStr = c"convert";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(TILE)
    }

    fn twin(&self, memory: &Memory) {
        let to = Integers::signed(self.to, self.to_type.width());
        for row in 0..self.len {
            to.set(memory, row, self.column.at(memory, row, self.to_type, self.if_null));
        }
    }
}

/// Converts neighbouring columns of a row-major matrix, which has `row_width` in all.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Interleave {
    len: u64,
    to: u64,
    to_type: Type,
    if_null: u64,
    row_width: u64,
    /// The number of strips of rows in a block's tile.
    strips: u64,
    columns: List<Conversion, 32>,
}

impl Interleave {
    const STRIP: u64 = 256;

    pub(crate) fn each(
        columns: &[Conversion],
        len: u64,
        to: u64,
        row_width: u64,
        to_type: Type,
        if_null: u64,
    ) -> impl Iterator<Item = Self> {
        let width = to_type.width();
        // Each launch writes one cache line of each row, which also keeps a strip within 48 KiB.
        let group = (128 / width).min(32);
        let lists = columns.chunks(group).flat_map(List::each);
        (to..).step_by(group * width).zip(lists).map(move |(to, (_, columns))| {
            let one_strip = Self { len, to, to_type, if_null, row_width, strips: 1, columns };
            Self {
                strips: (INTERLEAVE_TILE_BYTES / one_strip.shared_bytes()).clamp(1, 8),
                ..one_strip
            }
        })
    }
}

impl Kernel for Interleave {
    const MODULE: &Module = &NUMERIC;
    const NAME: &CStr = c"interleave";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(self.strips * Self::STRIP)
    }

    fn shared_bytes(&self) -> u64 {
        self.strips * Self::STRIP * ((self.columns.len() | 1) * self.to_type.width()) as u64
    }

    fn twin(&self, memory: &Memory) {
        let to = Integers::signed(self.to, self.to_type.width());
        // As in the kernel, one column's strip is done at a time, so few buffers are in use at once.
        for first in (0..self.len).step_by(Self::STRIP as usize) {
            for (index, column) in (0..).zip(self.columns.iter()) {
                for row in first..self.len.min(first + Self::STRIP) {
                    let value = column.at(memory, row, self.to_type, self.if_null);
                    to.set(memory, row * self.row_width + index, value);
                }
            }
        }
    }
}

/// Finds a column's range, in two words. For integers, they rise to how far the values go above
/// zero and below it. For floats, the first rises to the bytes that the values need.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Survey {
    pub(crate) column: Numbers,
    pub(crate) len: u64,
    pub(crate) to: u64,
}

impl Kernel for Survey {
    const MODULE: &Module = &NUMERIC;
    const NAME: &CStr = c"survey";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(TILE)
    }

    fn twin(&self, memory: &Memory) {
        for number in (0..self.len).filter_map(|row| self.column.at(memory, row)) {
            match number {
                Number::Integer(value) if value < 0 => raise(memory, self.to + 8, -value as u64),
                Number::Integer(value) => raise(memory, self.to, value as u64),
                Number::Float(value) => {
                    let keeps_bits =
                        |&to: &Type| widen(narrow(value, to), to).to_bits() == value.to_bits();
                    let narrowest = [Type::F16, Type::F32].into_iter().find(keeps_bits);
                    raise(memory, self.to, narrowest.unwrap_or(Type::F64).width() as u64);
                }
            }
        }
    }
}
