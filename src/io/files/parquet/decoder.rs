//! Decoding one column of one row group.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, make_array, new_null_array};
use arrow_data::ArrayData;
use arrow_schema::DataType::{BinaryView, Dictionary, Utf8View};
use parking_lot::Mutex;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, RowSelector};

use super::Parquet;
use super::check::check;
use super::checker::PageChecker;
use super::codec::Decompressor;
use super::column::Leaf;
use super::convert::convert;
use super::pages::{self, ChunkPageReader, DecodeProgress};
use crate::io::chunk::RowChunk;
use crate::io::files::{FileResult, Problem};
use crate::system::cut;

/// The rows of a row group that are wanted, and how they are cut. All its columns are cut alike.
#[derive(Clone)]
pub(super) struct RowGroupCuts {
    pub(super) group: usize,
    pub(super) wanted: Range<usize>,
    pub(super) chunk_rows: usize,
    pub(super) unit_rows: usize,
}

/// The decoder of one column of a row group. Pages can be read only in order, so a thread that
/// comes early decodes the earlier units too, and leaves them in `decoded`.
pub(super) struct ColumnDecoder {
    file: Arc<Parquet>,
    column: usize,
    cuts: RowGroupCuts,
    reader: Option<ParquetRecordBatchReader>,
    progress: Arc<Mutex<DecodeProgress>>,
    done: usize,
    decoded: BTreeMap<usize, FileResult<Vec<RowChunk>>>,
}

impl ColumnDecoder {
    pub(super) fn new(
        file: Arc<Parquet>,
        column: usize,
        cuts: RowGroupCuts,
        progress: DecodeProgress,
    ) -> Self {
        let progress = Arc::new(Mutex::new(progress));
        Self { file, column, cuts, reader: None, progress, done: 0, decoded: BTreeMap::new() }
    }

    /// Returns the chunks of the unit that starts at this index among the wanted rows.
    pub(super) fn unit_at(&mut self, start: usize) -> FileResult<Vec<RowChunk>> {
        while self.done <= start {
            let end = self.cuts.wanted.len().min(self.done.saturating_add(self.cuts.unit_rows));
            let rows = self.done..end;
            self.done = end;
            let chunks = self.decode_unit(rows.clone());
            self.decoded.insert(rows.start, chunks);
        }
        self.decoded
            .remove(&start)
            .unwrap_or_else(|| Err(Problem::corrupt("a page cannot be read")))
    }

    fn decode_unit(&mut self, rows: Range<usize>) -> FileResult<Vec<RowChunk>> {
        if rows.start == 0 {
            self.reader = Some(self.open()?);
        }
        let miscounted = || Problem::corrupt("its footer and its pages count different rows");
        let mut reader = self.reader.take().ok_or_else(miscounted)?;
        let mut chunks = Vec::new();
        let mut bytes = 0;
        self.progress.lock().set_bytes(bytes)?;
        for rows in cut(rows.clone(), self.cuts.chunk_rows) {
            let array = self.next_array(&mut reader)?.filter(|it| it.len() == rows.len());
            let array = array.ok_or_else(miscounted)?;
            bytes += own_bytes(&array.to_data());
            self.progress.lock().set_bytes(bytes)?;
            chunks.push(RowChunk::of(rows.len(), [array]));
        }
        if rows.end < self.cuts.wanted.len() {
            self.reader = Some(reader);
        } else if self.next_array(&mut reader)?.is_some() {
            return Err(miscounted());
        }
        Ok(chunks)
    }

    fn next_array(&self, reader: &mut ParquetRecordBatchReader) -> FileResult<Option<ArrayRef>> {
        let batch = reader.next().transpose().map_err(|error| {
            self.progress.lock().problem.take().unwrap_or_else(|| match Problem::from(error) {
                Problem::Corrupt(detail) if detail.contains("overflow") => Problem::Unsupported(
                    format!("a few rows have over 2 GiB of text, or it is corrupt: {detail}"),
                ),
                other => other,
            })
        })?;
        let Some(array) = batch.and_then(|it| it.columns().first().cloned()) else {
            return Ok(None);
        };
        check(&array)?;
        let column = self.file.column(self.column)?;
        let data_type = column.field.data_type();
        // The crate gives nulls without a dictionary the empty string as a category.
        if matches!(data_type, Dictionary(..))
            && array.null_count() == array.len()
            && !self.progress.lock().has_entries
        {
            return Ok(Some(new_null_array(data_type, array.len())));
        }
        if array.data_type() == data_type && column.leaves.iter().all(|it| it.conversion.is_none())
        {
            return Ok(Some(array));
        }
        Ok(Some(make_array(convert(array.to_data(), data_type, &mut column.leaves.iter(), None)?)))
    }

    fn open(&self) -> FileResult<ParquetRecordBatchReader> {
        let footer = &self.file.footer;
        let column = self.file.column(self.column)?;
        let RowGroupCuts { group, ref wanted, chunk_rows, .. } = self.cuts;
        // The `parquet` crate reserves memory for a whole batch.
        let batch_rows = chunk_rows.min(wanted.len());
        let pages_of = |leaf: &Leaf| {
            Ok(ChunkPageReader::new(
                footer.headers(group, leaf.position)?,
                Decompressor::new(footer.chunk(group, leaf.position).compression_codec()),
                PageChecker::new(leaf, batch_rows, wanted.start),
                self.progress.clone(),
            ))
        };
        let pages = column.leaves.iter().map(pages_of).collect::<FileResult<_>>()?;
        let selection = (wanted.len() < footer.rows_in(group)).then(|| {
            vec![RowSelector::skip(wanted.start), RowSelector::select(wanted.len())].into()
        });
        pages::decode(&column.levels, &footer.metadata, pages, batch_rows, selection)
    }
}

/// Returns the bytes of an array, without the dictionaries and pages that it may share with other
/// arrays.
fn own_bytes(data: &ArrayData) -> usize {
    match data.data_type() {
        BinaryView | Utf8View | Dictionary(..) => data.buffers()[0].len(),
        _ => {
            let buffers = data.buffers().iter().map(|buffer| buffer.len());
            buffers.chain(data.child_data().iter().map(own_bytes)).sum()
        }
    }
}
