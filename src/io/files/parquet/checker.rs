//! Checks the counts inside a page against its bytes, and tells how much memory decoding it will take.
//! The `parquet` crate allocates for those counts as it finds them.

use parquet::basic::{Encoding, Type};
use parquet::schema::types::ColumnDescPtr;

use super::column::{Leaf, TextCopying};
use super::cursor::{ByteCursor, ParseError, ParseResult};
use super::encodings::{DeltaHeader, for_each_run};
use super::footer::is_dictionary;
use super::header::{PageHeader, PageKind};
use crate::io::files::FileResult;
use crate::io::files::input::InputFile;
use crate::tuning::parquet::SHORT_ENTRY_BYTES;

/// Checks the pages of one column chunk, in their order.
pub(super) struct PageChecker {
    descriptor: ColumnDescPtr,
    text: TextCopying,
    slot_bytes: usize,
    null_list_bytes: usize,
    /// The most values of one page that one batch takes.
    batch_values: usize,
    rows_to_skip: usize,
    has_dictionary: bool,
    entry_lengths: Vec<u32>,
    longest_entry: usize,
    /// The bytes of text that the keys so far expand to. They count only once a page without keys
    /// forces the decoder to copy them.
    text_in_keys: usize,
}

impl PageChecker {
    pub(super) fn new(leaf: &Leaf, batch_rows: usize, rows_to_skip: usize) -> Self {
        Self {
            descriptor: leaf.descriptor.clone(),
            text: leaf.text,
            slot_bytes: leaf.slot_bytes,
            null_list_bytes: leaf.null_list_bytes,
            batch_values: if leaf.is_repeated() { usize::MAX } else { batch_rows },
            rows_to_skip,
            has_dictionary: false,
            entry_lengths: Vec::new(),
            longest_entry: 0,
            text_in_keys: 0,
        }
    }

    /// Returns the rows of a data page, if its header tells them.
    pub(super) fn rows_in(&self, header: &PageHeader) -> Option<usize> {
        match header.kind {
            _ if self.descriptor.max_rep_level() == 0 => Some(header.values),
            PageKind::DataV2 { rows, .. } => Some(rows),
            _ => None,
        }
    }

    /// Notes a page that is passed over unread.
    pub(super) fn skip(&mut self, header: &PageHeader) {
        self.rows_to_skip = self.rows_to_skip.saturating_sub(self.rows_in(header).unwrap_or(0));
    }

    /// Checks a decompressed page, and estimates the most bytes that it adds to a batch.
    pub(super) fn check(&mut self, header: &PageHeader, page: &[u8]) -> FileResult<usize> {
        if header.kind == PageKind::Dictionary {
            let checked = self.check_dictionary(header.values, page);
            return checked.map(|()| page.len()).map_err(|it| it.within("a dictionary page"));
        }
        if header.encoding == Encoding::DELTA_BYTE_ARRAY
            || header.encoding == Encoding::DELTA_LENGTH_BYTE_ARRAY
        {
            // The decoder unpacks up to two lengths for each of the page's values at once.
            InputFile::check_size(header.values * 2 * size_of::<i32>())?;
        }
        self.check_data(header, page).map_err(|it| it.within("a data page"))
    }

    fn check_dictionary(&mut self, entries: usize, page: &[u8]) -> ParseResult<()> {
        let least_bits = match self.descriptor.physical_type() {
            Type::BOOLEAN => 1,
            Type::INT32 | Type::FLOAT | Type::BYTE_ARRAY => 32,
            Type::INT64 | Type::DOUBLE => 64,
            Type::INT96 => 96,
            Type::FIXED_LEN_BYTE_ARRAY => 8 * self.descriptor.type_length().max(0) as usize,
        };
        if entries.saturating_mul(least_bits) > 8 * page.len() {
            return Err(ParseError::TooShort);
        }
        if self.text != TextCopying::NotCopied {
            let mut cursor = ByteCursor::new(page);
            let lengths = (0..entries).map(|_| Ok(cursor.length_prefixed()?.len() as u32));
            self.entry_lengths = lengths.collect::<ParseResult<_>>()?;
            self.longest_entry = self.entry_lengths.iter().copied().max().unwrap_or(0) as usize;
        }
        self.has_dictionary = true;
        Ok(())
    }

    fn check_data(&mut self, header: &PageHeader, page: &[u8]) -> ParseResult<usize> {
        let mut cursor = ByteCursor::new(page);
        let (repetition, definition) = Levels::of(header, &self.descriptor, &mut cursor)?;
        let mut bytes = page.len().saturating_add(self.check_values(header, cursor)?);
        // Outside lists, the footer's rows tell the number of values, and batches were sized by those.
        if self.descriptor.max_rep_level() == 0 {
            return Ok(bytes);
        }
        // The decoder drops the values of a page that ends before the first wanted row.
        if self.rows_to_skip > 0 {
            self.rows_to_skip = self.rows_to_skip.saturating_sub(repetition.count_below(1)?);
            if self.rows_to_skip > 0 {
                return Ok(0);
            }
        }
        if self.null_list_bytes > 0 {
            let nulls = definition.count_below(self.descriptor.repeated_ancestor_def_level())?;
            bytes = bytes.saturating_add(nulls.saturating_mul(self.null_list_bytes));
        }
        Ok(bytes.saturating_add(header.values.saturating_mul(self.slot_bytes)))
    }

    /// Checks a page's values, and returns the bytes of text that they expand to beyond those in
    /// the page.
    fn check_values(&mut self, header: &PageHeader, mut values: ByteCursor) -> ParseResult<usize> {
        if is_dictionary(header.encoding) {
            let text = self.text_of_keys(header.values, values)?;
            if self.text == TextCopying::CopiedOutsideDictionary {
                self.text_in_keys = self.text_in_keys.saturating_add(text);
                return Ok(0);
            }
            return Ok(text);
        }
        let mut text = 0;
        if self.text == TextCopying::CopiedOutsideDictionary {
            self.text = TextCopying::Copied;
            text = self.text_in_keys.min(self.batch_values.saturating_mul(self.longest_entry));
        }

        let len = values.rest().len();
        let mut has_values = len > 0;
        match header.encoding {
            Encoding::DELTA_BINARY_PACKED | Encoding::DELTA_LENGTH_BYTE_ARRAY if has_values => {
                has_values = DeltaHeader::read(&mut values, header.values)?.count > 0;
            }
            Encoding::DELTA_BYTE_ARRAY if has_values => {
                let prefixes = DeltaHeader::read(&mut values, header.values)?;
                let repeated = prefixes.sum_of_lengths(&mut values)?;
                DeltaHeader::read(&mut values, prefixes.count)?;
                // No value is longer than all the suffixes together.
                let in_a_batch = self.batch_values.min(prefixes.count) * len;
                text = text.saturating_add(repeated.min(in_a_batch));
                has_values = prefixes.count > 0;
            }
            _ => {}
        }
        let is_fixed = self.descriptor.physical_type() == Type::FIXED_LEN_BYTE_ARRAY;
        if is_fixed && has_values && self.descriptor.type_length() as usize > len {
            return Err(ParseError::TooShort);
        }
        Ok(text)
    }

    fn text_of_keys(&self, count: usize, mut keys: ByteCursor) -> ParseResult<usize> {
        if !self.has_dictionary {
            return Err(ParseError::Invalid);
        }
        let most = count.min(self.batch_values) * self.longest_entry;
        if self.longest_entry <= SHORT_ENTRY_BYTES || keys.rest().is_empty() {
            return Ok(most);
        }
        let bit_width = keys.byte()?.into();
        let mut text = 0;
        for_each_run(keys.rest(), bit_width, count, |key, repeats| {
            // The decoder refuses a key that is out of range, unless it only pads the page.
            text += self.entry_lengths.get(key).map_or(0, |&len| len as usize) * repeats;
        })?;
        Ok(text.min(most))
    }
}

/// A page's repetition or definition levels.
struct Levels<'a> {
    /// The encoded runs. Levels in the deprecated bit-packed encoding have none.
    runs: Option<&'a [u8]>,
    bit_width: usize,
    count: usize,
}

impl<'a> Levels<'a> {
    /// Takes both kinds from the start of a data page.
    fn of(
        header: &PageHeader,
        leaf: &ColumnDescPtr,
        page: &mut ByteCursor<'a>,
    ) -> ParseResult<(Self, Self)> {
        let [mut repetition, mut definition] =
            [leaf.max_rep_level(), leaf.max_def_level()].map(|max_level| {
                let bit_width = (i16::BITS - max_level.leading_zeros()) as usize;
                Self { runs: None, bit_width, count: header.values }
            });
        match header.kind {
            PageKind::DataV1 { repetition: first, definition: second } => {
                repetition.take_v1(first, page)?;
                definition.take_v1(second, page)?;
            }
            PageKind::DataV2 { repetition_len, definition_len, .. } => {
                repetition.runs = Some(page.take(repetition_len)?);
                definition.runs = Some(page.take(definition_len)?);
            }
            PageKind::Dictionary => {}
        }
        Ok((repetition, definition))
    }

    fn take_v1(&mut self, encoding: Encoding, page: &mut ByteCursor<'a>) -> ParseResult<()> {
        match encoding {
            _ if self.bit_width == 0 => {}
            Encoding::RLE => self.runs = Some(page.length_prefixed()?),
            #[expect(deprecated, reason = "old files have it")]
            Encoding::BIT_PACKED => _ = page.take((self.count * self.bit_width).div_ceil(8))?,
            _ => return Err(ParseError::Invalid),
        }
        Ok(())
    }

    /// Returns an upper bound on the number of levels below `level`.
    fn count_below(&self, level: i16) -> ParseResult<usize> {
        let Some(runs) = self.runs else { return Ok(self.count) };
        let mut below = 0;
        for_each_run(runs, self.bit_width, self.count, |value, repeats| {
            if value < level as usize {
                below += repeats;
            }
        })?;
        Ok(below)
    }
}
