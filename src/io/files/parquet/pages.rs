//! Hands a column chunk's pages to the `parquet` crate's decoders, each once it has been checked.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;
use parquet::arrow::FieldLevels;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, RowGroups, RowSelection};
use parquet::column::page::{Page, PageIterator, PageMetadata, PageReader};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};

use super::checker::PageChecker;
use super::codec::Decompressor;
use super::header::{PageHeader, PageHeaders, PageKind};
use crate::io::files::input::InputFile;
use crate::io::files::{FileResult, Problem};

/// The state that the page readers of a column's leaves share with the column's decoder.
pub(super) struct DecodeProgress {
    /// An estimate of the memory that the decoded rows take, with those of the pages that have been
    /// handed out.
    bytes: usize,
    /// The sum of `bytes` over the columns of the row group, which are decoded side by side.
    group_bytes: Arc<AtomicUsize>,
    /// The reason why a page was refused. It is kept here, since the `parquet` crate keeps only the
    /// text of an error.
    pub(super) problem: Option<Problem>,
    /// Whether a dictionary page with any entries has been read.
    pub(super) has_entries: bool,
}

impl DecodeProgress {
    pub(super) fn new(group_bytes: Arc<AtomicUsize>) -> Self {
        Self { bytes: 0, group_bytes, problem: None, has_entries: false }
    }

    pub(super) fn set_bytes(&mut self, bytes: usize) -> FileResult<()> {
        let change =
            InputFile::check_size(bytes)?.wrapping_sub(mem::replace(&mut self.bytes, bytes));
        let before = self.group_bytes.fetch_add(change, Ordering::Relaxed);
        InputFile::check_size(before.wrapping_add(change)).map(drop)
    }
}

pub(super) struct ChunkPageReader {
    headers: PageHeaders,
    peeked: Option<PageHeader>,
    codec: Decompressor,
    checker: PageChecker,
    progress: Arc<Mutex<DecodeProgress>>,
}

impl ChunkPageReader {
    pub(super) fn new(
        headers: PageHeaders,
        codec: Decompressor,
        checker: PageChecker,
        progress: Arc<Mutex<DecodeProgress>>,
    ) -> Self {
        Self { headers, peeked: None, codec, checker, progress }
    }

    fn next_header(&mut self) -> FileResult<Option<PageHeader>> {
        self.peeked.take().map_or_else(|| self.headers.next(), |header| Ok(Some(header)))
    }

    fn read(&mut self) -> FileResult<Option<Page>> {
        let Some(header) = self.next_header()? else { return Ok(None) };
        let page = self.codec.decompress(&header, self.headers.body(&header)?)?;
        let bytes = self.checker.check(&header, &page)?;
        let mut progress = self.progress.lock();
        let bytes = progress.bytes.saturating_add(bytes);
        progress.set_bytes(bytes)?;
        progress.has_entries |= header.kind == PageKind::Dictionary && header.values > 0;
        Ok(Some(page_of(&header, page.into())))
    }

    fn report<T>(&self, outcome: FileResult<T>) -> Result<T, ParquetError> {
        outcome.map_err(|problem| {
            self.progress.lock().problem = Some(problem);
            ParquetError::General("a page was refused".into())
        })
    }
}

/// Builds the `parquet` crate's page. The casts are exact, since every count was read from a 32-bit
/// integer.
fn page_of(header: &PageHeader, buf: Bytes) -> Page {
    let num_values = header.values as u32;
    let encoding = header.encoding;
    match header.kind {
        PageKind::Dictionary => {
            Page::DictionaryPage { buf, num_values, encoding, is_sorted: false }
        }
        PageKind::DataV1 { repetition, definition } => Page::DataPage {
            buf,
            num_values,
            encoding,
            def_level_encoding: definition,
            rep_level_encoding: repetition,
            statistics: None,
        },
        PageKind::DataV2 { rows, nulls, repetition_len, definition_len, is_compressed } => {
            Page::DataPageV2 {
                buf,
                num_values,
                encoding,
                num_nulls: nulls as u32,
                num_rows: rows as u32,
                def_levels_byte_len: definition_len as u32,
                rep_levels_byte_len: repetition_len as u32,
                is_compressed,
                statistics: None,
            }
        }
    }
}

impl PageReader for ChunkPageReader {
    fn get_next_page(&mut self) -> Result<Option<Page>, ParquetError> {
        let page = self.read();
        self.report(page)
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>, ParquetError> {
        let header = self.next_header();
        self.peeked = self.report(header)?;
        Ok(self.peeked.as_ref().map(|header| match header.kind {
            PageKind::Dictionary => {
                PageMetadata { num_rows: None, num_levels: None, is_dict: true }
            }
            _ => PageMetadata {
                num_rows: self.checker.rows_in(header),
                num_levels: Some(header.values),
                is_dict: false,
            },
        }))
    }

    fn skip_next_page(&mut self) -> Result<(), ParquetError> {
        let header = self.next_header();
        if let Some(header) = self.report(header)? {
            self.checker.skip(&header);
        }
        Ok(())
    }
}

impl Iterator for ChunkPageReader {
    type Item = Result<Page, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

/// Starts the crate's decoder on a schema of one column. `pages` has the chunk of each of its leaves.
pub(super) fn decode(
    levels: &FieldLevels,
    metadata: &ParquetMetaData,
    pages: Vec<ChunkPageReader>,
    batch_rows: usize,
    selection: Option<RowSelection>,
) -> FileResult<ParquetRecordBatchReader> {
    let chunks = LeafPages { metadata, pages: Mutex::new(pages.into_iter().map(Some).collect()) };
    Ok(ParquetRecordBatchReader::try_new_with_row_groups(levels, &chunks, batch_rows, selection)?)
}

struct LeafPages<'a> {
    metadata: &'a ParquetMetaData,
    pages: Mutex<Vec<Option<ChunkPageReader>>>,
}

/// The crate asks for rows and row groups only where it decodes no leaf.
impl RowGroups for LeafPages<'_> {
    fn num_rows(&self) -> usize {
        0
    }

    fn column_chunks(&self, leaf: usize) -> Result<Box<dyn PageIterator>, ParquetError> {
        Ok(Box::new(OneChunk(self.pages.lock().get_mut(leaf).and_then(Option::take))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::empty())
    }

    fn metadata(&self) -> &ParquetMetaData {
        self.metadata
    }
}

struct OneChunk(Option<ChunkPageReader>);

impl Iterator for OneChunk {
    type Item = Result<Box<dyn PageReader>, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(Ok(Box::new(self.0.take()?)))
    }
}

impl PageIterator for OneChunk {}
