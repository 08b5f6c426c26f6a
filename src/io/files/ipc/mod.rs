//! Arrow IPC files and streams. Plain columns stay in the file until they are staged, and Arrow
//! decodes and checks the rest, with one batch on each thread.

mod body;
mod dictionaries;
mod frames;
mod index;
mod selection;

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{Schema, SchemaRef};

use self::body::BatchBody;
use self::dictionaries::DictionaryReader;
use self::frames::{MessageFrame, unreadable, walk_file, walk_stream};
use self::index::{IndexedBatch, IpcIndex};
use super::input::InputFile;
use super::reader::{DictionarySize, FileUnits, FormatReader, RowRanges, by_row_group};
use super::{FileResult, Problem};
use crate::error::Remedy;
use crate::io::chunk::{ChunkColumn, DecodeUnit, Effort, RowChunk};
use crate::io::loader::ScanOptions;

const NO_END_MARKER: &str =
    "the stream has no end marker, so it may have been cut off between two batches";

pub(super) struct Ipc {
    input: Arc<InputFile>,
    index: IpcIndex,
    has_end_marker: bool,
}

impl Ipc {
    pub(super) fn open_file(input: &Arc<InputFile>) -> FileResult<Self> {
        Ok(Self { input: input.clone(), index: walk_file(input)?, has_end_marker: true })
    }

    pub(super) fn open_stream(input: &Arc<InputFile>, scan: &ScanOptions) -> FileResult<Self> {
        let (index, has_end_marker) = walk_stream(input)?;
        if !has_end_marker && !scan.allows_unterminated {
            let cause = "the stream has no end marker, so batches may be missing";
            return Err(Problem::CutOff(cause.into()).with_remedy(Remedy::AllowUnterminated));
        }
        Ok(Self { input: input.clone(), index, has_end_marker })
    }

    fn body_of(&self, batch: IndexedBatch) -> FileResult<BatchBody> {
        let frame = MessageFrame::listed_at(&self.input, batch.start)?;
        let header = frame.message()?.header_as_record_batch();
        let header = header.filter(|header| header.length() as usize == batch.rows);
        BatchBody::of(&frame, header.ok_or_else(|| unreadable(batch.start))?, &self.index.schema)
    }

    fn unit(
        &self,
        batch: IndexedBatch,
        columns: &[usize],
        rows: Range<usize>,
        dictionaries: &mut DictionaryReader,
    ) -> FileResult<DecodeUnit> {
        let schema = self.index.schema.clone();
        let body = self.body_of(batch)?;
        let (stored, decoded): (Vec<usize>, Vec<usize>) = columns
            .iter()
            .partition(|&&it| body.is_worth_storing(it, schema.field(it).data_type()));
        let fields: Vec<_> = decoded.iter().map(|&it| schema.fields()[it].clone()).collect();
        let selection = body.select(&decoded);
        let needed =
            dictionaries.at(&self.input, &self.index.dictionaries, batch.position, &fields)?;
        let bitmaps = stored.len() * (body.rows / 8);
        let bytes =
            [selection.bytes(&self.input)?, bitmaps, mem::take(&mut dictionaries.new_bytes)];
        let bytes = InputFile::check_size(bytes.into_iter().fold(0, usize::saturating_add))?;
        let is_quick = decoded.is_empty() && stored.iter().all(|&it| body.null_count(it) == 0);

        let columns = columns.to_vec();
        let task = self.input.task(columns.len(), move |input| {
            let arrays = selection.decode(input, &Arc::new(Schema::new(fields)), &needed)?;
            let mut arrays = arrays.into_iter();
            let values = |&column: &usize| match body.stored(input, column, schema.field(column))? {
                Some(stored) => Ok(ChunkColumn::Stored(stored)),
                None => {
                    arrays.next().map(ChunkColumn::Decoded).ok_or_else(|| unreadable(batch.start))
                }
            };
            Ok(vec![RowChunk::new(
                body.rows,
                columns.iter().map(values).collect::<FileResult<_>>()?,
            )])
        });
        let effort = if is_quick { Effort::Positions } else { Effort::Decoding };
        Ok(DecodeUnit { effort, ..DecodeUnit::new(vec![task], rows, bytes) })
    }
}

impl FormatReader for Ipc {
    fn schema(&self) -> SchemaRef {
        self.index.schema.clone()
    }

    fn rows(&self) -> usize {
        self.index.batches.iter().map(|batch| batch.rows).fold(0, usize::saturating_add)
    }

    fn row_groups(&self) -> Vec<usize> {
        self.index.batches.iter().map(|batch| batch.rows).collect()
    }

    fn text_bytes(&self, column: usize) -> usize {
        self.index.columns[column].text_bytes
    }

    fn has_only_nulls(&self, column: usize) -> bool {
        !self.index.columns[column].has_values
    }

    fn dictionaries(&self, column: usize) -> FileResult<Vec<DictionarySize>> {
        self.index.dictionaries.sizes(&self.input, &self.index.schema.fields()[column])
    }

    fn is_stored(&self, column: usize) -> bool {
        !self.index.columns[column].needs_decoding
    }

    fn warning(&self) -> Option<&'static str> {
        (!self.has_end_marker).then_some(NO_END_MARKER)
    }

    fn units(self: Box<Self>, columns: Vec<usize>, rows: RowRanges, _: usize) -> FileUnits {
        // A file's empty batches are kept only where all of it is read.
        let parts = if rows.iter().map(Range::len).eq([self.rows()]) {
            self.index.batches.iter().map(|batch| 0..batch.rows).enumerate().collect()
        } else {
            by_row_group(&self.row_groups(), rows)
        };
        let mut dictionaries = DictionaryReader::default();
        Box::new(parts.into_iter().map(move |(index, rows)| {
            self.unit(self.index.batches[index], &columns, rows, &mut dictionaries)
        }))
    }
}
