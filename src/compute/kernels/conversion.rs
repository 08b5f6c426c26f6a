//! Kernels that convert columns to and from the forms of pandas and Polars.
#![cfg_attr(not(feature = "bindings"), allow(dead_code, reason = "Polars needs only the views"))]

use std::ffi::CStr;

use super::{Bits, CONVERSION, Integers, List, THREADS, TILE, raise, write_bits};
use crate::driver::{Driver, Kernel, Memory, Module};
use crate::error::Result;

/// Loads all these kernels, which may wait for all work on the GPU.
pub(crate) fn load_conversions(driver: &dyn Driver) -> Result<()> {
    for name in [Ping::NAME, FindNulls::NAME, MarkNulls::NAME, SplitRows::NAME, MakeViews::NAME] {
        driver.load(&CONVERSION, name)?;
    }
    Ok(())
}

/// Does nothing. Its end shows that kernels start.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Ping(u64);

impl Kernel for Ping {
    const MODULE: &Module = &CONVERSION;
    const NAME: &CStr = c"ping";

    fn blocks(&self) -> u64 {
        1
    }

    fn twin(&self, _: &Memory) {}
}

/// The values that stand for a null: those whose bits under `mask` lie in `low..=high`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MissingValues {
    mask: u64,
    low: u64,
    high: u64,
}

impl MissingValues {
    pub(crate) const NONE: Self = Self::between(1, 0);
    pub(crate) const NAN_32: Self =
        Self { mask: i32::MAX as u64, ..Self::above(f32::INFINITY.to_bits() as u64) };
    pub(crate) const NAN_64: Self =
        Self { mask: i64::MAX as u64, ..Self::above(f64::INFINITY.to_bits()) };

    pub(crate) const fn between(low: u64, high: u64) -> Self {
        Self { mask: u64::MAX, low, high }
    }

    const fn above(value: u64) -> Self {
        Self::between(value + 1, u64::MAX)
    }

    fn include(self, value: u64) -> bool {
        (self.low..=self.high).contains(&(value & self.mask))
    }
}

impl Default for MissingValues {
    fn default() -> Self {
        Self::NONE
    }
}

/// One column's part of a kernel that takes many.
pub(crate) trait ColumnWork: Copy + Default + Send + 'static {
    const NAME: &CStr;

    fn blocks(&self) -> u64;
    fn twin(&self, memory: &Memory);
}

/// A kernel for many columns. Each gets as many blocks as the longest needs.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PerColumn<T, const N: usize> {
    blocks_each: u64,
    columns: List<T, N>,
}

impl<T: ColumnWork, const N: usize> PerColumn<T, N> {
    /// Returns as many kernels as the columns take.
    pub(crate) fn each(columns: &[T]) -> impl Iterator<Item = Self> {
        List::<T, N>::each(columns).map(|(_, columns)| Self {
            blocks_each: columns.iter().map(T::blocks).max().unwrap_or(0),
            columns,
        })
    }
}

impl<T: ColumnWork, const N: usize> Kernel for PerColumn<T, N> {
    const MODULE: &Module = &CONVERSION;
    const NAME: &CStr = T::NAME;

    fn blocks(&self) -> u64 {
        self.blocks_each * self.columns.len() as u64
    }

    fn twin(&self, memory: &Memory) {
        for column in self.columns.iter() {
            column.twin(memory);
        }
    }
}

fn unsigned(address: u64, width: u64) -> Integers {
    Integers::new(address, width as usize, false)
}

/// Writes a bit for each value, which is set unless the value is missing. The number of missing
/// ones is added to a word.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct NullSearch {
    pub(crate) from: u64,
    pub(crate) width: u64,
    pub(crate) len: u64,
    pub(crate) missing: MissingValues,
    pub(crate) to: u64,
    pub(crate) missing_count: u64,
}

pub(crate) type FindNulls = PerColumn<NullSearch, 48>;

impl ColumnWork for NullSearch {
    const NAME: &CStr = c"find_nulls";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(TILE)
    }

    fn twin(&self, memory: &Memory) {
        let values = unsigned(self.from, self.width);
        write_bits(memory, self.to, self.len, |row| !self.missing.include(values.at(memory, row)));
        let words = (0..self.len.div_ceil(32)).map(|word| memory.get::<u32>(self.to, word));
        let missing = self.len - words.map(|word| u64::from(word.count_ones())).sum::<u64>();
        memory.set(self.missing_count, 0, memory.get::<u64>(self.missing_count, 0) + missing);
    }
}

/// Writes `marker` for each row that is null or missing, and for any other the `kept_bits` of its
/// value. Values are unsigned. Where their width is zero, `from` holds [`Bits`].
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct NullMarking {
    pub(crate) from: u64,
    pub(crate) from_width: u64,
    pub(crate) len: u64,
    pub(crate) validity: Bits,
    pub(crate) missing: MissingValues,
    pub(crate) marker: u64,
    pub(crate) kept_bits: u64,
    pub(crate) to: u64,
    pub(crate) to_width: u64,
}

pub(crate) type MarkNulls = PerColumn<NullMarking, 40>;

impl ColumnWork for NullMarking {
    const NAME: &CStr = c"mark_nulls";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(TILE)
    }

    fn twin(&self, memory: &Memory) {
        let to = unsigned(self.to, self.to_width);
        for row in 0..self.len {
            let value = match self.from_width {
                0 => Bits(self.from).at(memory, row).into(),
                width => unsigned(self.from, width).at(memory, row),
            };
            let is_kept = self.validity.at(memory, row) && !self.missing.include(value);
            to.set(memory, row, if is_kept { value & self.kept_bits } else { self.marker });
        }
    }
}

/// Copies columns out of a row-major matrix of `len` rows, which each have `row_len` values.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SplitRows {
    pub(crate) from: u64,
    pub(crate) row_len: u64,
    pub(crate) width: u64,
    pub(crate) len: u64,
    pub(crate) columns: List<SplitColumn, 128>,
}

/// A position in each row, and the address of the column that it becomes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct SplitColumn {
    pub(crate) item: u64,
    pub(crate) to: u64,
}

impl Kernel for SplitRows {
    const MODULE: &Module = &CONVERSION;
    const NAME: &CStr = c"split_rows";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(THREADS) * (self.columns.len() as u64).div_ceil(TILE / THREADS)
    }

    fn twin(&self, memory: &Memory) {
        let from = unsigned(self.from, self.width);
        for column in self.columns.iter() {
            let to = unsigned(column.to, self.width);
            for row in 0..self.len {
                to.set(memory, row, from.at(memory, row * self.row_len + column.item));
            }
        }
    }
}

/// Writes a view of each value, with the payload as its buffer zero. A null's view is empty.
/// `has_long` becomes one if any view points into the payload.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct ViewMaking {
    pub(crate) offsets: Integers,
    pub(crate) len: u64,
    pub(crate) validity: Bits,
    pub(crate) payload: u64,
    pub(crate) to: u64,
    pub(crate) has_long: u64,
}

pub(crate) type MakeViews = PerColumn<ViewMaking, 56>;

impl ColumnWork for ViewMaking {
    const NAME: &CStr = c"make_views";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(THREADS)
    }

    fn twin(&self, memory: &Memory) {
        const LONGEST_INLINE: u64 = 12;
        for row in 0..self.len {
            let start = self.offsets.at(memory, row);
            let is_valid = self.validity.at(memory, row);
            let len = if is_valid { self.offsets.at(memory, row + 1) - start } else { 0 };
            let mut view = u128::from(len);
            for index in 0..if len > LONGEST_INLINE { 4 } else { len } {
                let byte = memory.get::<u8>(self.payload, start + index);
                view |= u128::from(byte) << (32 + 8 * index);
            }
            if len > LONGEST_INLINE {
                view |= u128::from(start) << 96;
                raise(memory, self.has_long, 1);
            }
            memory.set(self.to, row, view);
        }
    }
}
