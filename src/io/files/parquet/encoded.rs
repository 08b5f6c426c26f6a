//! Describing a column chunk's pages for the device, from their headers.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, LargeBinaryArray};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::DataType;
use parquet::basic::{CompressionCodec, Encoding};

use super::codec::Decompressor;
use super::column::ParquetColumn;
use super::cursor::ByteCursor;
use super::encodings::for_each_run;
use super::footer::Footer;
use super::header::{PageHeader, PageKind};
use super::value_format::encoding_of;
use crate::compute::each_key;
use crate::compute::pages::{ColumnForm, LENGTH_PREFIXED, PageEncoding, PageShape, ValueFormat};
use crate::error::Result;
use crate::io::files::input::InputFile;
use crate::io::files::{FileResult, Problem};
use crate::io::pages::{EncodedChunk, FilePage, PageCodec, PageFile};
use crate::system::map_with_idle_threads;
use crate::tuning::parquet::{
    LEVELS_READ_BYTES, MAX_DEVICE_PAGES, MAX_LEVELS_READ_BYTES, SPARE_BUFFER_BYTES,
};

/// The host's decoder takes over after this, so no user sees it.
fn unusual() -> Problem {
    Problem::Unsupported("a column chunk is not one that the device decodes".into())
}

/// Reads a chunk's headers. Those of lists in pages of version 1 do not count rows, so their levels are read too.
pub(super) fn describe(
    footer: &Footer,
    group: usize,
    column: &ParquetColumn,
    form: ColumnForm,
    format: ValueFormat,
) -> FileResult<EncodedChunk> {
    let leaf = column.leaves[0].position;
    let mut walk = footer.headers(group, leaf)?;
    let mut headers = Vec::new();
    while let Some(header) = walk.next()? {
        if headers.len() == MAX_DEVICE_PAGES
            || (header.kind == PageKind::Dictionary && !headers.is_empty())
        {
            return Err(unusual());
        }
        headers.push(header);
    }
    let metadata = footer.chunk(group, leaf);
    let file = Arc::new(ChunkFile {
        input: footer.input.clone(),
        codec: metadata.compression_codec(),
        headers,
    });
    let has_dictionary =
        file.headers.first().is_some_and(|first| first.kind == PageKind::Dictionary);
    let (count, shared) = (file.headers.len(), file.clone());
    let page_at = move |index: usize| shared.page(&shared.headers[index], format);
    let mut pages: Vec<_> = match format.item_level {
        0 => (0..count).map(page_at).collect::<FileResult<_>>()?,
        _ => map_with_idle_threads(count, page_at)?,
    };

    let all_rows = footer.rows_in(group);
    let told =
        metadata.unencoded_byte_array_data_bytes().map(|bytes| bytes.max(0) as usize / all_rows);
    let of_dictionary = pages
        .first()
        .filter(|_| has_dictionary)
        .and_then(|it| it.shape.len.checked_div(it.shape.values));
    let string_bytes = told.or(of_dictionary).unwrap_or(0);
    let (mut rows, mut bytes) = (0, 0_usize);
    for page in &mut pages[usize::from(has_dictionary)..] {
        let end = bytes.saturating_add(decoded_bytes(page.shape, form, string_bytes));
        (page.first_row, page.decoded) = (rows, bytes..end);
        (rows, bytes) = (rows + page.shape.rows, end);
    }
    if rows != all_rows || walk.values_left() > 0 {
        return Err(unusual());
    }
    let categories = match column.field.data_type() {
        DataType::Dictionary(keys, values) if has_dictionary => {
            Some(file.categories(keys, values)?)
        }
        DataType::Dictionary(..) => return Err(unusual()),
        _ => None,
    };
    Ok(EncodedChunk { file, format, pages, has_dictionary, categories })
}

/// Estimates what a data page decodes to. `string_bytes` is the length of the chunk's average string.
fn decoded_bytes(shape: PageShape, form: ColumnForm, string_bytes: usize) -> usize {
    let repeated = shape.values.saturating_mul(string_bytes);
    let text = match (form, shape.encoding) {
        (ColumnForm::Text { .. }, PageEncoding::KEYS) => repeated,
        (ColumnForm::Text { .. } | ColumnForm::Views { .. }, PageEncoding::PREFIXES) => {
            repeated.max(shape.len)
        }
        (ColumnForm::Text { .. } | ColumnForm::Views { .. }, PageEncoding::LENGTHS) => shape.len,
        (ColumnForm::Text { .. } | ColumnForm::Views { .. }, PageEncoding::PLAIN) => {
            shape.len.saturating_sub(4 * shape.values)
        }
        (ColumnForm::Bits, _) => shape.values.div_ceil(8),
        _ => 0,
    };
    let slots = if let ColumnForm::FixedList { len, .. } = form {
        shape.rows.saturating_mul(len)
    } else {
        shape.values
    };
    text.saturating_add(slots.saturating_mul(form.width()))
        .saturating_add(shape.rows * form.offset_width())
}

struct ChunkFile {
    input: Arc<InputFile>,
    codec: CompressionCodec,
    headers: Vec<PageHeader>,
}

impl ChunkFile {
    /// Describes a page, but for its place among the others.
    fn page(&self, header: &PageHeader, format: ValueFormat) -> FileResult<FilePage> {
        let is_list = format.item_level > 0;
        let length_of = |is_there: bool, encoding| match encoding {
            _ if !is_there => Ok(0),
            Encoding::RLE => Ok(LENGTH_PREFIXED),
            _ => Err(unusual()),
        };
        let (rows, repetition_len, definition_len) = match header.kind {
            PageKind::Dictionary => (0, 0, 0),
            PageKind::DataV1 { repetition, definition } => {
                let lens =
                    (length_of(is_list, repetition)?, length_of(format.max_level > 0, definition)?);
                (if is_list { self.count_rows(header)? } else { header.values }, lens.0, lens.1)
            }
            PageKind::DataV2 { rows, repetition_len, definition_len, .. } => (
                if is_list { rows } else { header.values },
                repetition_len as u32,
                definition_len as u32,
            ),
        };
        let encoding = match (header.kind, header.encoding) {
            (PageKind::Dictionary, Encoding::PLAIN | Encoding::PLAIN_DICTIONARY) => {
                PageEncoding::PLAIN
            }
            (_, other) => encoding_of(other).ok_or_else(unusual)?,
        };
        let (codec, len) = match Decompressor::new(self.codec).plain_len(header)? {
            None => (PageCodec::Uncompressed, header.body.len()),
            // A page of nulls may have no compressed bytes at all.
            Some(plain_len)
                if self.codec == CompressionCodec::SNAPPY
                    && plain_len < header.uncompressed_len =>
            {
                (PageCodec::Snappy { plain_len }, header.uncompressed_len)
            }
            Some(_) => (PageCodec::Other, header.uncompressed_len),
        };
        let shape = PageShape {
            len,
            encoding,
            values: header.values,
            rows,
            repetition_len,
            definition_len,
        };
        let has_checksum = header.crc.is_some();
        Ok(FilePage {
            body: header.body.clone(),
            has_checksum,
            codec,
            shape,
            first_row: 0,
            decoded: 0..0,
        })
    }

    /// Counts the rows that begin in a page of version 1. It decompresses little more than the first levels.
    fn count_rows(&self, header: &PageHeader) -> FileResult<usize> {
        let mut codec = Decompressor::new(self.codec);
        codec.plain_len(header)?;
        if !codec.can_stop_early() && header.uncompressed_len > MAX_LEVELS_READ_BYTES {
            return Err(unusual());
        }
        let mut len = LEVELS_READ_BYTES;
        loop {
            let start = codec.start_of(header, len, |len| {
                self.input.read(header.body.start..header.body.start + len)
            })?;
            if let Ok(levels) = ByteCursor::new(&start).length_prefixed() {
                let mut rows = 0;
                let count = |level, repeats| rows += if level == 0 { repeats } else { 0 };
                for_each_run(levels, 1, header.values, count)
                    .map_err(|it| it.within("a data page"))?;
                return Ok(rows);
            }
            if len >= header.uncompressed_len.max(header.body.len()).min(MAX_LEVELS_READ_BYTES) {
                return Err(unusual());
            }
            len = (8 * len).min(MAX_LEVELS_READ_BYTES);
        }
    }

    /// Returns a dictionary array with a row for each entry of the chunk's dictionary.
    fn categories(&self, keys: &DataType, values: &DataType) -> FileResult<ArrayRef> {
        let header = &self.headers[0];
        let body = self.input.read(header.body.clone())?;
        header.verify(&body)?;
        let page = Decompressor::new(self.codec).decompress(header, body)?;
        let mut cursor = ByteCursor::new(&page);
        let entries = (0..header.values).map(|_| cursor.length_prefixed());
        let entries =
            entries.collect::<Result<Vec<_>, _>>().map_err(|it| it.within("a dictionary page"))?;
        let exactly = CastOptions { safe: false, ..CastOptions::default() };
        let entries = cast_with_options(&LargeBinaryArray::from_vec(entries), values, &exactly)?;
        each_key(keys, entries)
            .ok()
            .filter(|array| array.len() == header.values)
            .ok_or_else(unusual)
    }

    /// Returns these pages' headers, each with its range among the file's bytes from the first one's start on.
    fn bodies(&self, pages: Range<usize>) -> impl Iterator<Item = (&PageHeader, Range<usize>)> {
        let start = self.headers[pages.start].body.start;
        self.headers[pages]
            .iter()
            .map(move |header| (header, header.body.start - start..header.body.end - start))
    }
}

impl PageFile for ChunkFile {
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.input.guard(|| Ok(self.input.read_into(offset, out)?))
    }

    fn verify(&self, pages: Range<usize>, bytes: &[u8]) -> Result<()> {
        self.input
            .guard(|| self.bodies(pages).try_for_each(|(header, body)| header.verify(&bytes[body])))
    }

    fn decompress(&self, pages: Range<usize>, out: &mut [u8]) -> Result<()> {
        thread_local! {
            /// A new buffer and a new context for each few pages would take a good part of the time.
            static SPARE: Cell<(Vec<u8>, Option<Decompressor>)> = Cell::default();
        }
        let (mut buffer, codec) = SPARE.take();
        let mut codec = codec
            .filter(|it| it.kind() == self.codec)
            .unwrap_or_else(|| Decompressor::new(self.codec));
        let bytes = self.headers[pages.start].body.start..self.headers[pages.end - 1].body.end;
        self.input.guard(|| {
            buffer.resize(buffer.len().max(InputFile::check_size(bytes.len())?), 0);
            self.input.read_into(bytes.start, &mut buffer[..bytes.len()])?;
            let mut written = 0;
            for (header, body) in self.bodies(pages) {
                header.verify(&buffer[body.clone()])?;
                written += codec.decompress_into(header, &buffer[body], &mut out[written..])?;
            }
            Ok(())
        })?;
        if buffer.len() <= SPARE_BUFFER_BYTES {
            SPARE.set((buffer, Some(codec)));
        }
        Ok(())
    }
}
