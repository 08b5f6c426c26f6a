//! The tables that tell the kernels where a batch's pages lie. This is pure arithmetic.
//!
//! The kernels trust the tables. So whatever a file's headers claim is checked as it is added here.

use std::ops::Range;

use super::form::{ColumnForm, PageKernel};
use super::refusal;
use crate::compute::kernels::{
    ChunkInfo, NONE, PageEncoding, PageInfo, PageRange, SnappyPage, UnpackPages, ValueConversion,
    ValueFormat,
};
use crate::driver::as_bytes;
use crate::error::Result;

/// The kernels count a page's bits in 32 bits.
const MAX_PAGE_BYTES: usize = 1 << 28;
/// They count a batch's rows in 31 bits, with those of its pages that lie outside it.
const MAX_ROWS: usize = 1 << 30;
/// One block takes a page, and would need a tenth of a second for more places than this.
const MAX_PAGE_VALUES: usize = 1 << 26;

/// What a page's header says of its contents.
#[derive(Clone, Copy)]
pub(crate) struct PageShape {
    /// The length of the page once it is decompressed.
    pub(crate) len: usize,
    pub(crate) encoding: PageEncoding,
    /// The number of places, and that of the rows that start in the page.
    pub(crate) values: usize,
    pub(crate) rows: usize,
    pub(crate) repetition_len: u32,
    pub(crate) definition_len: u32,
}

/// A page's place among the sent bytes.
pub(crate) enum SentPage {
    Decompressed {
        start: usize,
    },
    /// The first `plain_len` bytes are levels that are not compressed.
    Snappy {
        bytes: Range<usize>,
        plain_len: usize,
    },
}

/// It is filled from the top down: a column, its first chunk, that chunk's pages, the next chunk, and so on.
/// The columns must come in the order of their [kernels](ColumnForm::kernel).
pub(crate) struct PageTables {
    rows: usize,
    /// Each column's form, and the index of its first page.
    columns: Vec<(ColumnForm, usize)>,
    chunks: Vec<ChunkInfo>,
    pages: Vec<PageInfo>,
    snappy: Vec<SnappyPage>,
    /// The first of the current chunk's rows that no page has begun yet.
    next_row: i64,
    sent_len: usize,
    scratch_len: usize,
}

impl PageTables {
    pub(crate) fn new(rows: usize) -> Result<Self> {
        require((1..=MAX_ROWS).contains(&rows))?;
        let (columns, chunks, pages, snappy) = Default::default();
        Ok(Self { rows, columns, chunks, pages, snappy, next_row: 0, sent_len: 0, scratch_len: 0 })
    }

    pub(crate) fn add_column(&mut self, form: ColumnForm) {
        assert!(self.columns.last().is_none_or(|(last, _)| last.kernel() <= form.kernel()));
        self.columns.push((form, self.pages.len()));
    }

    /// Adds a chunk that gives these rows of the batch. Its first data page begins the row `first_row`, or
    /// would if it began any. A chunk of categories has these `entries` among those of its column.
    pub(crate) fn add_chunk(
        &mut self,
        format: ValueFormat,
        rows: Range<usize>,
        first_row: i64,
        entries: Range<usize>,
    ) -> Result<()> {
        let (form, _) = self.columns[self.columns.len() - 1];
        require(suits(format, form) && rows.end <= self.rows && entries.end <= MAX_ROWS)?;
        require((-(MAX_PAGE_VALUES as i64)..=rows.start as i64).contains(&first_row))?;
        self.next_row = first_row;
        self.chunks.push(ChunkInfo {
            column: self.columns.len() as u32 - 1,
            first_row: rows.start as u32,
            end_row: rows.end as u32,
            dictionary: if format.conversion == ValueConversion::CATEGORY {
                entries.start as u32
            } else {
                u32::MAX
            },
            entries: entries.len() as u32,
            format,
        });
        Ok(())
    }

    pub(crate) fn add_dictionary(&mut self, shape: PageShape, sent: SentPage) -> Result<()> {
        let chunk = self.chunks.last_mut().expect("a chunk comes before its pages");
        let has_entries =
            !matches!(chunk.format.conversion, ValueConversion::BIT | ValueConversion::CATEGORY);
        let least_width = if chunk.format.conversion == ValueConversion::TEXT {
            4
        } else {
            chunk.format.width as usize
        };
        require(
            has_entries
                && shape.encoding == PageEncoding::PLAIN
                && shape.values.saturating_mul(least_width) <= shape.len,
        )?;
        chunk.dictionary = self.pages.len() as u32;
        chunk.entries = shape.values as u32;
        self.push(PageShape { rows: 0, repetition_len: 0, definition_len: 0, ..shape }, sent, true)
    }

    pub(crate) fn add_page(&mut self, shape: PageShape, sent: SentPage) -> Result<()> {
        let chunk = self.chunks[self.chunks.len() - 1];
        let is_list = self.columns[chunk.column as usize].0.kernel() == PageKernel::Lists;
        require(shape.rows == shape.values || is_list && shape.rows < shape.values)?;
        require(self.next_row < i64::from(chunk.end_row) + i64::from(is_list))?;
        require(can_decode(shape.encoding, chunk.format))?;
        require(shape.encoding != PageEncoding::KEYS || chunk.dictionary != u32::MAX)?;
        self.push(shape, sent, false)?;
        self.next_row += shape.rows as i64;
        Ok(())
    }

    /// Fails unless the last chunk's pages have all its rows, which would otherwise stay unwritten.
    pub(crate) fn end_chunk(&self) -> Result<()> {
        require(self.chunks.last().is_some_and(|chunk| self.next_row >= chunk.end_row.into()))
    }

    fn push(&mut self, shape: PageShape, sent: SentPage, is_dictionary: bool) -> Result<()> {
        require(shape.len <= MAX_PAGE_BYTES && shape.values <= MAX_PAGE_VALUES)?;
        let (start, is_in_scratch) = match sent {
            SentPage::Decompressed { start } => {
                self.sent_len = self.sent_len.max(start + shape.len);
                (start as u64, 0)
            }
            SentPage::Snappy { bytes, plain_len } => {
                require(bytes.len() <= MAX_PAGE_BYTES && plain_len <= bytes.len().min(shape.len))?;
                self.sent_len = self.sent_len.max(bytes.end);
                let to = self.take_scratch(shape.len);
                let [from_len, to_len, plain_len] =
                    [bytes.len(), shape.len, plain_len].map(|len| len as u32);
                self.snappy.push(SnappyPage {
                    from: bytes.start as u64,
                    to,
                    from_len,
                    to_len,
                    plain_len,
                    unused: 0,
                });
                (to, 1)
            }
        };
        let format = self.chunks[self.chunks.len() - 1].format;
        let has_strings =
            format.conversion == ValueConversion::TEXT && shape.encoding != PageEncoding::KEYS;
        let unpacked = if has_strings || shape.encoding == PageEncoding::DELTAS {
            self.take_scratch(UnpackPages::scratch_len(
                shape.encoding,
                shape.values,
                format.width as usize,
            ))
        } else {
            NONE
        };
        self.pages.push(PageInfo {
            start,
            unpacked,
            len: shape.len as u32,
            is_in_scratch,
            is_dictionary: is_dictionary.into(),
            chunk: self.chunks.len() as u32 - 1,
            encoding: shape.encoding,
            values: shape.values as u32,
            rows: shape.rows as u32,
            first_row: self.next_row as i32,
            repetition_len: shape.repetition_len,
            definition_len: shape.definition_len,
        });
        Ok(())
    }

    fn take_scratch(&mut self, len: usize) -> u64 {
        let start = self.scratch_len;
        self.scratch_len += len.next_multiple_of(32);
        start as u64
    }

    /// Puts the tables at this place among the sent bytes, after the pages, and returns their bytes.
    pub(crate) fn place_at(&mut self, start: usize) -> Result<Vec<u8>> {
        require(start >= self.sent_len && start.is_multiple_of(8))?;
        self.sent_len = start;
        Ok([as_bytes(&self.pages), as_bytes(&self.snappy), as_bytes(&self.chunks)].concat())
    }

    /// Returns where the tables of pages, of Snappy's pages and of chunks start among the sent bytes.
    pub(super) fn starts(&self) -> [usize; 3] {
        let snappy = self.sent_len + size_of_val(&*self.pages);
        [self.sent_len, snappy, snappy + size_of_val(&*self.snappy)]
    }

    /// Returns a measure of the work, in bytes: those that are sent, the scratch space, and one for each place.
    pub(crate) fn work(&self) -> usize {
        self.sent_len
            + self.scratch_len
            + self.pages.iter().map(|page| page.values as usize).sum::<usize>()
    }

    /// Returns the most bytes or places that one page has.
    pub(crate) fn longest_page(&self) -> usize {
        self.pages.iter().map(|page| page.len.max(page.values) as usize).max().unwrap_or(0)
    }

    pub(super) fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn scratch_len(&self) -> usize {
        self.scratch_len
    }

    pub(super) fn snappy_pages(&self) -> usize {
        self.snappy.len()
    }

    /// Returns the shortest range with all the pages that must be unpacked.
    pub(super) fn unpacked_pages(&self) -> Range<usize> {
        let is_unpacked = |page: &PageInfo| page.unpacked != NONE;
        let end = self.pages.iter().rposition(is_unpacked).map_or(0, |last| last + 1);
        self.pages.iter().position(is_unpacked).unwrap_or(0)..end
    }

    pub(super) fn pages_by_column(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = self.columns.iter().map(|&(_, start)| start);
        starts.clone().zip(starts.skip(1).chain([self.pages.len()])).map(|(start, end)| start..end)
    }

    /// Returns the pages of text, of lists and of flat values.
    pub(super) fn pages_by_kernel(&self) -> (Range<usize>, Range<usize>, Range<usize>) {
        let [lists, flat] = [PageKernel::Lists, PageKernel::Flat].map(|kernel| {
            let first = self.columns.iter().find(|(form, _)| form.kernel() >= kernel);
            first.map_or(self.pages.len(), |&(_, start)| start)
        });
        (0..lists, lists..flat, flat..self.pages.len())
    }
}

impl PageRange {
    pub(super) fn only(self, pages: Range<usize>) -> Self {
        Self { first: pages.start as u64, count: pages.len() as u64, ..self }
    }
}

fn require(holds: bool) -> Result<()> {
    if holds { Ok(()) } else { Err(refusal("a page is not one that the kernels take")) }
}

/// Returns whether the kernels can turn values of this format into a column of this form.
pub(crate) fn suits(format: ValueFormat, form: ColumnForm) -> bool {
    let ValueFormat { item_level, max_level, conversion, time_step, .. } = format;
    let width = format.width as usize;
    let has_levels = match form.kernel() {
        PageKernel::Lists => {
            (1..=2).contains(&item_level) && (item_level..=item_level + 1).contains(&max_level)
        }
        _ => item_level == 0 && max_level <= 1,
    };
    has_levels
        && match (form, conversion) {
            (ColumnForm::Null, _) => false,
            (ColumnForm::Bits, _) => conversion == ValueConversion::BIT,
            (ColumnForm::Categories { .. }, _) => {
                conversion == ValueConversion::CATEGORY && width == form.width()
            }
            (ColumnForm::Text { .. } | ColumnForm::Views { .. }, _) => {
                conversion == ValueConversion::TEXT
            }
            (_, ValueConversion::INTEGER | ValueConversion::BIG_ENDIAN_INTEGER) => {
                (1..=16).contains(&width) && matches!(form.width(), 1 | 2 | 4 | 8 | 16 | 32)
            }
            (_, ValueConversion::INT96_TIME) => {
                width == 12 && form.width() == 8 && (1..=1_000_000_000).contains(&time_step)
            }
            (_, ValueConversion::BYTES) => width == form.width(),
            _ => false,
        }
}

/// Returns whether the kernels can decode a data page of this encoding.
pub(crate) fn can_decode(encoding: PageEncoding, format: ValueFormat) -> bool {
    match format.conversion {
        ValueConversion::BIT => matches!(encoding, PageEncoding::PLAIN | PageEncoding::BIT_RUNS),
        ValueConversion::CATEGORY => encoding == PageEncoding::KEYS,
        ValueConversion::TEXT => {
            matches!(
                encoding,
                PageEncoding::PLAIN
                    | PageEncoding::KEYS
                    | PageEncoding::LENGTHS
                    | PageEncoding::PREFIXES
            )
        }
        conversion => match encoding {
            PageEncoding::PLAIN | PageEncoding::KEYS => true,
            PageEncoding::SPLIT => conversion != ValueConversion::INT96_TIME,
            PageEncoding::DELTAS => {
                conversion == ValueConversion::INTEGER && matches!(format.width, 4 | 8)
            }
            _ => false,
        },
    }
}
