//! Kernels that choose rows of fixed width.

use std::ffi::CStr;

use super::{Bits, FaultWord, Integers, List, NONE, RESHAPE, THREADS, TILE, write_bits};
use crate::driver::{Kernel, Memory, Module};

/// The `len` rows to read. Each index, less the base, stands for a group of neighbouring rows.
/// Without indices, they are the first `len` rows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub(crate) struct Selection {
    pub(crate) indices: u64,
    pub(crate) base: u64,
    pub(crate) group: u64,
    pub(crate) len: u64,
}

impl Selection {
    pub(super) fn at(self, memory: &Memory, position: u64) -> u64 {
        if self.indices == 0 {
            return position;
        }
        match memory.get(self.indices, position / self.group) {
            NONE => NONE,
            index => (index - self.base) * self.group + position % self.group,
        }
    }
}

/// One column of a gather.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Gathered {
    pub(crate) from: u64,
    pub(crate) to: u64,
    /// The bytes of each value, which are a power of two up to 16.
    pub(crate) width: u64,
    /// The value that a null row gets, which must be zero unless the width is one byte.
    pub(crate) if_none: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Gathering {
    pub(crate) selection: Selection,
    pub(crate) columns: List<Gathered, 120>,
}

impl Gathering {
    fn blocks(&self) -> u64 {
        self.selection.len.div_ceil(TILE) * self.columns.len() as u64
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct GatherValues(pub(crate) Gathering);

impl Kernel for GatherValues {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"gather_values";

    fn blocks(&self) -> u64 {
        self.0.blocks()
    }

    fn twin(&self, memory: &Memory) {
        let Gathering { selection, columns } = &self.0;
        for &Gathered { from, to, width, if_none } in columns.iter() {
            for position in 0..selection.len {
                let to = to + position * width;
                match selection.at(memory, position) {
                    NONE => {
                        for byte in 0..width {
                            memory.set(to, byte, if_none as u8);
                        }
                    }
                    row => memory.copy(from + row * width, to, width),
                }
            }
        }
    }
}

/// Gathers bitmaps, whose `from` is the address of a [`Bits`]. A null row's bit is clear.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct GatherBits(pub(crate) Gathering);

impl Kernel for GatherBits {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"gather_bits";

    fn blocks(&self) -> u64 {
        self.0.blocks()
    }

    fn twin(&self, memory: &Memory) {
        let Gathering { selection, columns } = &self.0;
        for column in columns.iter() {
            write_bits(memory, column.to, selection.len, |position| {
                let row = selection.at(memory, position);
                row != NONE && Bits(column.from).at(memory, row)
            });
        }
    }
}

/// Makes 64-bit indices that are in bounds. Without `indices`, each row's index is its own
/// position.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ResolveIndices {
    pub(crate) indices: Integers,
    pub(crate) validity: Bits,
    pub(crate) len: u64,
    pub(crate) rows: u64,
    pub(crate) if_null: u64,
    pub(crate) to: u64,
    pub(crate) fault: FaultWord,
}

impl Kernel for ResolveIndices {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"resolve_indices";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(THREADS)
    }

    fn twin(&self, memory: &Memory) {
        for position in 0..self.len {
            let mut index = self.if_null;
            if self.validity.at(memory, position) {
                index = if self.indices.address == 0 {
                    position
                } else {
                    self.indices.at(memory, position)
                };
                if index >= self.rows || self.indices.is_signed == 1 && (index as i64) < 0 {
                    self.fault.report(memory, position);
                    index = NONE;
                }
            }
            memory.set(self.to, position, index);
        }
    }
}

/// Writes one value over each null row. A row is a group of units, and `len` counts units.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PatchNulls {
    pub(crate) validity: Bits,
    pub(crate) values: u64,
    pub(crate) value: u64,
    pub(crate) width: u64,
    pub(crate) group: u64,
    pub(crate) len: u64,
}

impl Kernel for PatchNulls {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"patch_nulls";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(THREADS)
    }

    fn twin(&self, memory: &Memory) {
        let row_width = self.width * self.group;
        for row in (0..self.len / self.group).filter(|&row| !self.validity.at(memory, row)) {
            memory.copy(self.value, self.values + row * row_width, row_width);
        }
    }
}
