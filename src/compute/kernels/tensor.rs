//! The kernels that lay the items of lists out in a tensor's rows.

use std::ffi::CStr;

use super::{
    Bits, Conversion, FaultWord, Integers, NONE, Scaling, TENSOR, THREADS, TILE, Type, raise,
};
use crate::driver::{Kernel, Memory, Module};

/// The index of a place that lies past the end of its list.
pub(crate) const PADDING: u64 = NONE - 1;

/// Says which item of a column belongs at each place of a tensor's rows. A row has fewer than 2³¹
/// places.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ItemMap {
    /// Where each list starts, or else `NONE` for nulls or `PADDING`. Without these, the items lie
    /// in the order of their places.
    pub(crate) starts: u64,
    /// Each list's length. Without these, no list is short.
    pub(crate) lens: u64,
    pub(crate) lists_per_row: u64,
    pub(crate) places_per_list: u64,
    /// The number of items that one step of a start or a length stands for, which is more than one
    /// below lists of a fixed size.
    pub(crate) group: u64,
}

impl ItemMap {
    /// Each row is the item of the same number.
    pub(crate) const ROWS: Self =
        Self { starts: 0, lens: 0, lists_per_row: 1, places_per_list: 1, group: 1 };

    /// Returns the number of places in a row.
    pub(crate) fn width(self) -> u64 {
        self.lists_per_row * self.places_per_list
    }

    fn at(self, memory: &Memory, row: u64, place: u64) -> u64 {
        if self.starts == 0 {
            return row * self.places_per_list + place;
        }
        let list = row * self.lists_per_row + place / self.places_per_list;
        let within = place % self.places_per_list;
        match memory.get(self.starts, list) {
            start @ PADDING.. => start,
            _ if self.lens != 0 && within >= memory.get::<u64>(self.lens, list) * self.group => {
                PADDING
            }
            start => start * self.group + within,
        }
    }
}

/// Writes the start and the length of the list at each place. It checks them against `limit`, so
/// that no later kernel follows a column's own offsets.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MeasureLists {
    pub(crate) map: ItemMap,
    pub(crate) rows: u64,
    pub(crate) validity: Bits,
    /// Lists without offsets have the fixed size, and only list views have sizes.
    pub(crate) offsets: Integers,
    pub(crate) sizes: Integers,
    pub(crate) fixed_size: u64,
    pub(crate) limit: u64,
    /// The start of a null list, which is `NONE` or `PADDING`.
    pub(crate) if_null: u64,
    pub(crate) starts: u64,
    pub(crate) lens: u64,
    /// Two words, which rise to the greatest length and to the complement of the least.
    pub(crate) extremes: u64,
    pub(crate) fault: FaultWord,
}

impl MeasureLists {
    fn start_and_len(&self, memory: &Memory, row: u64, place: u64) -> (u64, u64) {
        let (start, len) = match self.map.at(memory, row, place) {
            absent @ PADDING.. => return (absent, 0),
            list if !self.validity.at(memory, list) => return (self.if_null, 0),
            list if self.offsets.address == 0 => (list * self.fixed_size, self.fixed_size),
            list => {
                let start = self.offsets.at(memory, list);
                match self.sizes.address {
                    0 => (start, self.offsets.at(memory, list + 1).wrapping_sub(start)),
                    _ => (start, self.sizes.at(memory, list)),
                }
            }
        };
        if start > self.limit || len > self.limit - start {
            self.fault.report(memory, row);
            return (PADDING, 0);
        }
        if self.extremes != 0 {
            raise(memory, self.extremes, len);
            raise(memory, self.extremes + 8, !len);
        }
        (start, len)
    }
}

impl Kernel for MeasureLists {
    const MODULE: &Module = &TENSOR;
    const NAME: &CStr = c"measure_lists";

    fn blocks(&self) -> u64 {
        (self.rows * self.map.width()).div_ceil(THREADS)
    }

    fn twin(&self, memory: &Memory) {
        let width = self.map.width();
        for position in 0..self.rows * width {
            let (start, len) = self.start_and_len(memory, position / width, position % width);
            memory.set(self.starts, position, start);
            memory.set(self.lens, position, len);
        }
    }
}

/// Doubles along a row. Each stands for `repeats` places, and after `period` of them they start again.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct CoefficientCycle {
    pub(crate) values: u64,
    pub(crate) repeats: u64,
    pub(crate) period: u64,
}

impl CoefficientCycle {
    fn at(self, memory: &Memory, place: u64, otherwise: f64) -> f64 {
        match self.values {
            0 => otherwise,
            values => f64::from_bits(memory.get(values, place / self.repeats % self.period)),
        }
    }
}

/// Converts the item at each place of some rows. The strides count values.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ConvertItems {
    pub(crate) items: Conversion,
    pub(crate) map: ItemMap,
    /// Where these have values, they replace the one scale and the one shift of the conversion.
    pub(crate) scales: CoefficientCycle,
    pub(crate) shifts: CoefficientCycle,
    pub(crate) rows: u64,
    pub(crate) to: u64,
    pub(crate) row_stride: u64,
    pub(crate) place_stride: u64,
    pub(crate) to_type: Type,
    pub(crate) if_null: u64,
    pub(crate) padding: u64,
}

impl ConvertItems {
    fn at(&self, memory: &Memory, row: u64, place: u64) -> u64 {
        let number = match self.map.at(memory, row, place) {
            PADDING => return self.padding,
            NONE => None,
            item => self.items.from.at(memory, item),
        };
        let Scaling { is_set, scale, shift } = self.items.scaling;
        let scale = self.scales.at(memory, place, scale);
        let shift = self.shifts.at(memory, place, shift);
        let conversion = Conversion { scaling: Scaling { is_set, scale, shift }, ..self.items };
        conversion.convert(memory, number, row, self.to_type, self.if_null)
    }
}

impl Kernel for ConvertItems {
    const MODULE: &Module = &TENSOR;
    const NAME: &CStr = c"convert_items";

    fn blocks(&self) -> u64 {
        (self.rows * self.map.width()).div_ceil(TILE)
    }

    fn twin(&self, memory: &Memory) {
        let to = Integers::signed(self.to, self.to_type.width());
        for row in 0..self.rows {
            for place in 0..self.map.width() {
                let index = row * self.row_stride + place * self.place_stride;
                to.set(memory, index, self.at(memory, row, place));
            }
        }
    }
}
