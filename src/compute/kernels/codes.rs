//! The kernels that look values up among categories, and write each row's code.

use std::ffi::CStr;

use arrow_data::MAX_INLINE_VIEW_LEN;

use super::{Bits, FaultWord, Integers, NONE, Number, TENSOR, THREADS, TILE, Type};
use crate::driver::{Kernel, Memory, Module};

/// Mixes a word as SplitMix64 does. No two words have the same hash.
pub(crate) fn hash_of_word(word: u64) -> u64 {
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

/// Hashes bytes by FNV-1a, and mixes the result because its low bits choose the slot.
pub(crate) fn hash_of_bytes(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    hash_of_word(bytes.iter().fold(0xcbf2_9ce4_8422_2325, step))
}

/// A hash table with linear probing, in which at least half of the slots are empty.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct CategoryTable {
    /// Each slot is a hash and a code. An empty one has the code `NONE`.
    pub(crate) slots: u64,
    /// One less than the number of slots, which is a power of two.
    pub(crate) mask: u64,
    /// Where each code's text starts in the bytes, and then where the last one ends.
    pub(crate) offsets: u64,
    pub(crate) bytes: u64,
    /// Whether the top bit of an integer category is its sign.
    pub(crate) is_signed: u64,
}

impl CategoryTable {
    fn text(self, memory: &Memory, code: u64) -> Vec<u8> {
        let [start, end] = memory.get::<[u64; 2]>(self.offsets + 8 * code, 0);
        memory.read(self.bytes + start, end - start)
    }

    fn find(self, memory: &Memory, hash: u64, is_wanted: impl Fn(u64) -> bool) -> u64 {
        let mut slot = hash & self.mask;
        loop {
            let [own_hash, code] = memory.get::<[u64; 2]>(self.slots, slot);
            if code == NONE || own_hash == hash && is_wanted(code) {
                return code;
            }
            slot = (slot + 1) & self.mask;
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
#[repr(u64)]
pub(crate) enum KeyLayout {
    Integers,
    Offsets,
    Views,
}

/// Writes each value's code, or `NONE` for one that is null or not in the table.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct FindCategories {
    pub(crate) table: CategoryTable,
    pub(crate) layout: KeyLayout,
    /// The integers, the offsets or the views.
    pub(crate) values: Integers,
    pub(crate) validity: Bits,
    /// Offsets point into `limit` bytes here. For views, it holds the address and the length of each
    /// of `limit` buffers.
    pub(crate) payload: u64,
    pub(crate) limit: u64,
    pub(crate) len: u64,
    pub(crate) to: u64,
    pub(crate) fault: FaultWord,
}

impl FindCategories {
    /// Returns a row's bytes, if they lie within the column.
    fn text(&self, memory: &Memory, row: u64) -> Option<Vec<u8>> {
        if self.layout == KeyLayout::Offsets {
            let start = self.values.at(memory, row);
            let len = self.values.at(memory, row + 1).wrapping_sub(start);
            let is_within = start <= self.limit && len <= self.limit - start;
            return is_within.then(|| memory.read(self.payload + start, len));
        }
        let view = self.values.address + 16 * row;
        let [len, _, buffer, offset] = memory.get::<[u32; 4]>(view, 0).map(u64::from);
        if len <= MAX_INLINE_VIEW_LEN.into() {
            return Some(memory.read(view + 4, len));
        }
        let [address, limit] =
            (buffer < self.limit).then(|| memory.get::<[u64; 2]>(self.payload, buffer))?;
        (offset + len <= limit).then(|| memory.read(address + offset, len))
    }

    fn code_at(&self, memory: &Memory, row: u64) -> u64 {
        if !self.validity.at(memory, row) {
            return NONE;
        }
        if self.layout == KeyLayout::Integers {
            let value = self.values.at(memory, row);
            if value >> 63 == 1 && self.values.is_signed != self.table.is_signed {
                return NONE;
            }
            return self.table.find(memory, hash_of_word(value), |_| true);
        }
        let Some(text) = self.text(memory, row) else {
            self.fault.report(memory, row);
            return NONE;
        };
        self.table.find(memory, hash_of_bytes(&text), |code| self.table.text(memory, code) == text)
    }
}

impl Kernel for FindCategories {
    const MODULE: &Module = &TENSOR;
    const NAME: &CStr = c"find_categories";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(THREADS)
    }

    fn twin(&self, memory: &Memory) {
        for row in 0..self.len {
            memory.set(self.to, row, self.code_at(memory, row));
        }
    }
}

/// Writes each row's code in a tensor's type.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct WriteCodes {
    /// The index of each row's value, or `NONE`. Without these, each row has its own value.
    pub(crate) indices: u64,
    /// The validity of the values.
    pub(crate) validity: Bits,
    /// Each value's code, or `NONE` for an unknown one. Without these, an index is the code.
    pub(crate) codes: u64,
    pub(crate) len: u64,
    pub(crate) to: u64,
    pub(crate) to_type: Type,
    pub(crate) if_null: u64,
    pub(crate) if_unknown: u64,
    pub(crate) inexact: FaultWord,
    pub(crate) null: FaultWord,
    pub(crate) unknown: FaultWord,
}

impl WriteCodes {
    fn at(&self, memory: &Memory, row: u64) -> u64 {
        let index = if self.indices == 0 { row } else { memory.get(self.indices, row) };
        if index == NONE || !self.validity.at(memory, index) {
            self.null.report(memory, row);
            return self.if_null;
        }
        let code = if self.codes == 0 { index } else { memory.get(self.codes, index) };
        if code == NONE {
            self.unknown.report(memory, row);
            return self.if_unknown;
        }
        let code = Number::Integer(code.into());
        if !code.fits(self.to_type) {
            self.inexact.report(memory, row);
        }
        code.to_bits(self.to_type)
    }
}

impl Kernel for WriteCodes {
    const MODULE: &Module = &TENSOR;
    const NAME: &CStr = c"write_codes";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(TILE)
    }

    fn twin(&self, memory: &Memory) {
        let to = Integers::signed(self.to, self.to_type.width());
        for row in 0..self.len {
            to.set(memory, row, self.at(memory, row));
        }
    }
}
