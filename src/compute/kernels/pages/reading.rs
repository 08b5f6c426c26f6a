//! What the twins share: a page's sections, its levels and its keys. `None` refuses the page.

use super::{ChunkInfo, ColumnInfo, LENGTH_PREFIXED, PageEncoding, PageInfo, PageRange};
use crate::compute::kernels::{Bits, raise};
use crate::driver::Memory;

#[derive(Clone, Copy, Default)]
pub(super) struct PageCursor<'a> {
    bytes: &'a [u8],
    pub(super) position: usize,
}

impl<'a> PageCursor<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub(super) fn rest(&self) -> &'a [u8] {
        &self.bytes[self.position..]
    }

    pub(super) fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        let taken = self.rest().get(..len)?;
        self.position += len;
        Some(taken)
    }

    /// Reads a little-endian number of up to eight bytes.
    pub(super) fn number(&mut self, len: usize) -> Option<u64> {
        Some(self.take(len)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    pub(super) fn section(&mut self, len: u32) -> Option<&'a [u8]> {
        let len = if len == LENGTH_PREFIXED { self.number(4)? } else { len.into() };
        self.take(len as usize)
    }

    pub(super) fn varint(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = self.number(1)?;
            value |= (byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    pub(super) fn zigzag(&mut self) -> Option<u64> {
        self.varint().map(|bits| bits >> 1 ^ (bits & 1).wrapping_neg())
    }
}

/// Returns the number at this index among numbers of up to 64 bits each.
pub(super) fn unpack(packed: &[u8], width: usize, index: usize) -> u64 {
    let bit = index * width;
    let bytes = packed[bit / 8..(bit + width).div_ceil(8)].iter();
    let bits = bytes.rfold(0, |bits, &byte| bits << 8 | u128::from(byte));
    (bits >> (bit % 8) & ((1 << width) - 1)) as u64
}

/// The numbers of Parquet's hybrid of run-length encoding and bit packing.
#[derive(Default)]
struct HybridRuns<'a> {
    from: PageCursor<'a>,
    width: usize,
    /// The current run's bytes. Unless it is packed, they are one number.
    run: &'a [u8],
    is_packed: bool,
    len: usize,
    done: usize,
}

impl<'a> HybridRuns<'a> {
    fn new(bytes: &'a [u8], width: usize) -> Self {
        Self { from: PageCursor::new(bytes), width, ..Self::default() }
    }

    fn next(&mut self) -> Option<u32> {
        while self.done == self.len {
            let header = u32::try_from(self.from.varint()?).ok().filter(|&it| it > 1)? as usize;
            (self.is_packed, self.len, self.done) = (header & 1 == 1, header >> 1, 0);
            if self.is_packed {
                // Some writers leave out the end of the last group.
                self.run = self.from.take((self.len * self.width).min(self.from.rest().len()))?;
                self.len = (8 * self.run.len()).checked_div(self.width).unwrap_or(8 * self.len);
            } else {
                self.run = self.from.take(self.width.div_ceil(8))?;
            }
        }
        self.done += 1;
        Some(match self.is_packed {
            true => unpack(self.run, self.width, self.done - 1),
            false => unpack(self.run, 8 * self.run.len(), 0),
        } as u32)
    }
}

/// A page while its places are read in order.
pub(super) struct OpenPage<'a> {
    pub(super) memory: &'a Memory,
    pub(super) range: &'a PageRange,
    pub(super) index: u64,
    pub(super) page: PageInfo,
    pub(super) chunk: ChunkInfo,
    pub(super) column: ColumnInfo,
    /// The section after the levels.
    pub(super) values: PageCursor<'a>,
    repetition: HybridRuns<'a>,
    definition: HybridRuns<'a>,
    keys: HybridRuns<'a>,
    valid_places: u32,
}

impl PageRange {
    /// Calls `read` for each page, until one is refused.
    pub(super) fn for_each_page(&self, memory: &Memory, read: impl Fn(OpenPage<'_>) -> Option<()>) {
        for index in self.first..self.first + self.count {
            if memory.get::<u64>(self.fault, 0) != 0 {
                return;
            }
            let page: PageInfo = memory.get(self.pages, index);
            let bytes = memory.read(self.address_of(&page), page.len.into());
            if self.open(memory, index, &bytes).and_then(&read).is_none() {
                raise(memory, self.fault, 1);
            }
        }
    }

    fn open<'a>(&'a self, memory: &'a Memory, index: u64, bytes: &'a [u8]) -> Option<OpenPage<'a>> {
        let page: PageInfo = memory.get(self.pages, index);
        let chunk: ChunkInfo = memory.get(self.chunks, page.chunk.into());
        let mut values = PageCursor::new(bytes);
        let level_width = (u32::BITS - chunk.format.max_level.leading_zeros()) as usize;
        let repetition = HybridRuns::new(values.section(page.repetition_len)?, 1);
        let definition = HybridRuns::new(values.section(page.definition_len)?, level_width);
        let keys = match (page.encoding, values.rest()) {
            (PageEncoding::BIT_RUNS, [_, ..]) => {
                HybridRuns::new(values.section(LENGTH_PREFIXED)?, 1)
            }
            (PageEncoding::KEYS, [33..=u8::MAX, ..]) => return None,
            (PageEncoding::KEYS, [width, runs @ ..]) => HybridRuns::new(runs, usize::from(*width)),
            _ => HybridRuns::default(),
        };
        let column = memory.get(self.columns, chunk.column.into());
        Some(OpenPage {
            memory,
            range: self,
            index,
            page,
            chunk,
            column,
            values,
            repetition,
            definition,
            keys,
            valid_places: 0,
        })
    }

    pub(super) fn address_of(&self, page: &PageInfo) -> u64 {
        page.start + if page.is_in_scratch == 1 { self.scratch } else { self.sent }
    }

    /// Returns the number of values that `UnpackPages` found in a page, and the address of its arrays.
    pub(super) fn unpacked(&self, memory: &Memory, page: &PageInfo) -> (u32, u64) {
        (memory.get(self.scratch + page.unpacked, 0), self.scratch + page.unpacked + 8)
    }

    pub(super) fn is_measuring(&self) -> bool {
        self.starts == 0
    }
}

impl OpenPage<'_> {
    pub(super) fn has_keys(&self) -> bool {
        matches!(self.page.encoding, PageEncoding::KEYS | PageEncoding::BIT_RUNS)
    }

    pub(super) fn dictionary(&self) -> PageInfo {
        self.memory.get(self.range.pages, self.chunk.dictionary.into())
    }

    pub(super) fn next_starts_row(&mut self) -> Option<bool> {
        self.repetition.next().filter(|&level| level <= 1).map(|level| level == 0)
    }

    /// Returns the next place's definition level, and if it is valid the index of its value or entry.
    pub(super) fn next_place(&mut self) -> Option<(u32, Option<u32>)> {
        let valid = self.chunk.format.max_level;
        let level =
            if valid == 0 { 0 } else { self.definition.next().filter(|&it| it <= valid)? };
        if level < valid {
            return Some((level, None));
        }
        self.valid_places += 1;
        let index = if self.has_keys() { self.keys.next()? } else { self.valid_places - 1 };
        Some((level, Some(index)))
    }

    /// Returns the row if it is wanted.
    pub(super) fn wanted(&self, row: i64) -> Option<u64> {
        let rows = i64::from(self.chunk.first_row)..i64::from(self.chunk.end_row);
        rows.contains(&row).then_some(row as u64)
    }

    /// Calls `write` with each wanted row of a flat page and the index of its value, and sets its validity.
    pub(super) fn for_each_row(
        &mut self,
        mut write: impl FnMut(&Self, u64, Option<u32>) -> Option<()>,
    ) -> Option<()> {
        let rows = (i64::from(self.page.first_row)..self.chunk.end_row.into())
            .take(self.page.values as usize);
        for row in rows {
            let (_, index) = self.next_place()?;
            let Some(row) = self.wanted(row) else { continue };
            write(self, row, index)?;
            if !self.range.is_measuring() {
                self.set_validity(row, index.is_some());
            }
        }
        Some(())
    }

    pub(super) fn set_validity(&self, slot: u64, is_valid: bool) {
        if is_valid {
            self.set_bit(self.column.validity, slot);
        } else {
            self.add(self.range.nulls, 2 * u64::from(self.chunk.column), 1);
        }
    }

    pub(super) fn set_bit(&self, bitmap: Bits, index: u64) {
        if bitmap != Bits::ALL {
            let position = bitmap.0 + index;
            self.memory.set_bits(position / 32 * 4, 1 << (position % 32));
        }
    }

    pub(super) fn add(&self, words: u64, index: u64, more: u64) {
        self.memory.set(words, index, self.memory.get::<u64>(words, index) + more);
    }

    /// Writes where a row starts, and after the last row where that ends.
    pub(super) fn set_offset(&self, row: u64, start: u64) {
        self.column.offsets.set(self.memory, row, start);
        if row + 1 == self.column.rows {
            self.column.offsets.set(self.memory, row + 1, self.column.total);
        }
    }
}
