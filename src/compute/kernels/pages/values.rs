//! Pages of Booleans and of values of one width, flat or in lists.

use std::ffi::CStr;

use super::reading::OpenPage;
use super::{PARQUET, PageEncoding, PageRange, ValueConversion, ValueFormat};
use crate::driver::{Kernel, Memory, Module};

const NANOSECONDS_PER_DAY: i64 = 86_400_000_000_000;
const JULIAN_DAY_OF_EPOCH: i64 = 2_440_588;

/// Decodes the wanted rows of flat pages. A null's value is zero.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct DecodeValues(pub(crate) PageRange);

impl Kernel for DecodeValues {
    const MODULE: &Module = &PARQUET;
    const NAME: &CStr = c"decode_values";

    fn blocks(&self) -> u64 {
        self.0.count
    }

    fn twin(&self, memory: &Memory) {
        self.0.for_each_page(memory, |mut open| {
            if open.page.is_dictionary == 1 {
                return Some(());
            }
            let values = PageValues::of(&open);
            open.for_each_row(|open, row, index| values.write(open, row, index))
        });
    }
}

/// Measures or decodes the wanted rows of pages of lists. A row may have begun in an earlier page. A null
/// list of a fixed size has null items.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct DecodeLists(pub(crate) PageRange);

impl Kernel for DecodeLists {
    const MODULE: &Module = &PARQUET;
    const NAME: &CStr = c"decode_lists";

    fn blocks(&self) -> u64 {
        self.0.count
    }

    fn twin(&self, memory: &Memory) {
        self.0.for_each_page(memory, |open| match open.page.is_dictionary {
            0 => decode_lists(open),
            _ => Some(()),
        });
    }
}

fn decode_lists(mut open: OpenPage<'_>) -> Option<()> {
    let OpenPage { memory, range, page, column, .. } = open;
    let item_level = open.chunk.format.item_level;
    let values = PageValues::of(&open);
    let mut slot = if range.is_measuring() { 0 } else { memory.get(range.starts, open.index) };
    let mut rows = 0;
    for _ in 0..page.values {
        let starts_row = open.next_starts_row()?;
        let (level, index) = open.next_place().filter(|it| starts_row || it.0 >= item_level)?;
        rows += i64::from(starts_row);
        let Some(row) = open.wanted(i64::from(page.first_row) + rows - 1) else { continue };
        let is_null_list = level + 1 < item_level;
        let slots = if is_null_list { column.list_len } else { (level >= item_level).into() };
        let slots = slot..slot + slots;
        slot = slots.end;
        if range.is_measuring() {
            continue;
        }
        if is_null_list {
            open.add(range.nulls, 2 * u64::from(open.chunk.column) + 1, 1);
        } else if starts_row {
            open.set_bit(column.list_validity, row);
        }
        if starts_row && column.list_len == 0 {
            open.set_offset(row, slots.start);
        } else if starts_row && slots.start != row * column.list_len {
            return None;
        }
        for slot in slots {
            values.write(&open, slot, index)?;
            open.set_validity(slot, index.is_some());
        }
    }
    if range.is_measuring() {
        open.add(range.sizes, open.index, slot);
    }
    (rows == i64::from(page.rows)).then_some(())
}

/// Where a page's values lie, whatever their encoding.
struct PageValues {
    first: u64,
    /// The distance between two values, and that between two bytes of one.
    step: u64,
    stride: u64,
    count: u64,
}

impl PageValues {
    fn of(open: &OpenPage<'_>) -> Self {
        let OpenPage { range, page, chunk, .. } = open;
        let width = u64::from(chunk.format.width);
        let own = range.address_of(page) + open.values.position as u64;
        let len = open.values.rest().len() as u64;
        let (first, count) = match (page.encoding, chunk.format.conversion) {
            (PageEncoding::BIT_RUNS, _) => (own, 2),
            (_, ValueConversion::BIT) => (own, 8 * len),
            (_, ValueConversion::CATEGORY) => {
                (open.column.categories + u64::from(chunk.dictionary) * width, chunk.entries.into())
            }
            (PageEncoding::KEYS, _) => (range.address_of(&open.dictionary()), chunk.entries.into()),
            (PageEncoding::DELTAS, _) => {
                let (count, first) = range.unpacked(open.memory, page);
                (first, count.into())
            }
            _ => (own, len / width),
        };
        let (step, stride) =
            if page.encoding == PageEncoding::SPLIT { (1, count) } else { (width, 1) };
        Self { first, step, stride, count }
    }

    /// Writes the value at `index`, or zeros for a null.
    fn write(&self, open: &OpenPage<'_>, slot: u64, index: Option<u32>) -> Option<()> {
        let OpenPage { memory, column, .. } = open;
        let format = open.chunk.format;
        let to = column.values + slot * column.width;
        let Some(index) = index.map(u64::from) else {
            memory.write(to, &vec![0; column.width as usize]);
            return Some(());
        };
        if index >= self.count {
            return None;
        }
        if format.conversion == ValueConversion::BIT {
            let plain = || u64::from(memory.get::<u8>(self.first, index / 8) >> (index % 8) & 1);
            if (if open.has_keys() { index } else { plain() }) == 1 {
                open.set_bit(column.bits, slot);
            }
            return Some(());
        }
        let byte_at = |byte| memory.get::<u8>(self.first + index * self.step, byte * self.stride);
        let mut bytes: Vec<u8> = (0..format.width.into()).map(byte_at).collect();
        match format.conversion {
            ValueConversion::BIG_ENDIAN_INTEGER => bytes.reverse(),
            ValueConversion::INT96_TIME => bytes = int96_time(&bytes, format)?.to_le_bytes().into(),
            _ => {}
        }
        let sign = if bytes.last().is_some_and(|&top| top >= 0x80) { u8::MAX } else { 0 };
        bytes.resize(column.width as usize, sign);
        memory.write(to, &bytes);
        Some(())
    }
}

/// The cases that this refuses have an answer or an error on the host.
fn int96_time(bytes: &[u8], format: ValueFormat) -> Option<i64> {
    let nanoseconds = i64::from_le_bytes(*bytes.first_chunk()?);
    let day = i64::from(i32::from_le_bytes(*bytes.last_chunk()?)) - JULIAN_DAY_OF_EPOCH;
    let step = i64::from(format.time_step);
    let steps_per_day = NANOSECONDS_PER_DAY / step;
    let is_exact = (0..NANOSECONDS_PER_DAY).contains(&nanoseconds) && nanoseconds % step == 0;
    let fits = day.abs() < i64::MAX / steps_per_day;
    (is_exact && fits && (format.is_gregorian == 1 || day >= 0))
        .then(|| day * steps_per_day + nanoseconds / step)
}
