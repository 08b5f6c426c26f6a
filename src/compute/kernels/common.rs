//! The parts that the kernels' arguments are made of.

use std::array;
use std::ops::Deref;

use crate::column::{DeviceBuffer, DeviceColumn};
use crate::driver::{self, Memory};

pub(crate) const THREADS: u64 = driver::THREADS as u64;
/// The number of rows that one block takes in most kernels, as in `kernels/common.cuh`.
pub(crate) const TILE: u64 = 8 * THREADS;

/// The index of a null row.
pub(crate) const NONE: u64 = u64::MAX;

/// A bitmap, given as eight times its byte address plus its first bit. Zero stands for a bitmap of
/// ones.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub(crate) struct Bits(pub(crate) u64);

impl Bits {
    pub(crate) const ALL: Self = Self(0);

    pub(crate) fn of(buffer: &DeviceBuffer, first: usize) -> Self {
        Self(buffer.address() * 8 + first as u64)
    }

    pub(crate) fn validity(column: &DeviceColumn) -> Self {
        column.nulls().map_or(Self::ALL, |bits| Self::of(bits, column.offset()))
    }

    /// Returns the values of a Boolean column.
    pub(crate) fn values(column: &DeviceColumn) -> Self {
        Self::of(&column.buffers()[0], column.offset())
    }

    pub(super) fn at(self, memory: &Memory, row: u64) -> bool {
        let bit = self.0 + row;
        self == Self::ALL || memory.get::<u8>(bit / 8, 0) >> (bit % 8) & 1 == 1
    }
}

/// Writes `len` bits as whole 32-bit words.
pub(super) fn write_bits(memory: &Memory, to: u64, len: u64, bit: impl Fn(u64) -> bool) {
    for word in 0..len.div_ceil(32) {
        let rows = word * 32..len.min(word * 32 + 32);
        memory.set::<u32>(to, word, rows.map(|row| u32::from(bit(row)) << (row % 32)).sum());
    }
}

/// An array of integers whose width and sign are known only at run time.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Integers {
    pub(crate) address: u64,
    width: u64,
    pub(super) is_signed: u64,
}

impl Integers {
    pub(crate) fn new(address: u64, width: usize, is_signed: bool) -> Self {
        Self { address, width: width as u64, is_signed: is_signed.into() }
    }

    pub(crate) fn signed(address: u64, width: usize) -> Self {
        Self::new(address, width, true)
    }

    /// Reads one integer. A negative one comes out larger than any length.
    pub(super) fn at(self, memory: &Memory, index: u64) -> u64 {
        let bits = match self.width {
            1 => memory.get::<u8>(self.address, index).into(),
            2 => memory.get::<u16>(self.address, index).into(),
            4 => memory.get::<u32>(self.address, index).into(),
            _ => memory.get::<u64>(self.address, index),
        };
        let unused = (64 - 8 * self.width) * self.is_signed;
        ((bits << unused) as i64 >> unused) as u64
    }

    pub(super) fn set(self, memory: &Memory, index: u64, value: u64) {
        match self.width {
            1 => memory.set(self.address, index, value as u8),
            2 => memory.set(self.address, index, value as u16),
            4 => memory.set(self.address, index, value as u32),
            _ => memory.set(self.address, index, value),
        }
    }
}

/// Where a kernel reports bad rows. The word starts as zero, and ends as the complement of the
/// lowest row reported. `first_row` is added to each.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct FaultWord {
    pub(crate) word: u64,
    pub(crate) first_row: u64,
}

impl FaultWord {
    pub(super) fn report(self, memory: &Memory, row: u64) {
        if self.word != 0 {
            raise(memory, self.word, !(self.first_row + row));
        }
    }
}

/// Raises a word to at least `value`, as `atomicMax` does.
pub(super) fn raise(memory: &Memory, word: u64, value: u64) {
    memory.set(word, 0, value.max(memory.get(word, 0)));
}

/// Returns the first index below `len` whose value exceeds `target`, or `len`.
pub(super) fn first_above(value_at: impl Fn(u64) -> u64, len: u64, target: u64) -> u64 {
    let mut low = 0;
    let mut high = len;
    while low < high {
        let middle = low + (high - low) / 2;
        if value_at(middle) <= target { low = middle + 1 } else { high = middle }
    }
    low
}

/// Items that travel in a kernel's argument, of at most 4 KiB, and so need no upload.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct List<T, const N: usize> {
    count: u64,
    pub(super) items: [T; N],
}

impl<T: Copy + Default, const N: usize> List<T, N> {
    /// Splits items into as many lists as it takes, each with the position of its first item.
    pub(crate) fn each(items: &[T]) -> impl Iterator<Item = (u64, Self)> {
        (0..).step_by(N).zip(items.chunks(N)).map(|(first, items)| {
            let count = items.len() as u64;
            (
                first,
                Self {
                    count,
                    items: array::from_fn(|index| items.get(index).copied().unwrap_or_default()),
                },
            )
        })
    }
}

impl<T: Copy + Default, const N: usize> Default for List<T, N> {
    fn default() -> Self {
        Self { count: 0, items: [T::default(); N] }
    }
}

impl<T, const N: usize> Deref for List<T, N> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items[..self.count as usize]
    }
}
