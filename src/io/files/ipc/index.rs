//! What all the headers of a file or a stream say.

use arrow_schema::{Schema, SchemaRef};

use super::body::BatchBody;
use super::dictionaries::DictionaryIndex;
use super::frames::MessageFrame;
use crate::io::files::{FileResult, Problem};

pub(super) struct IpcIndex {
    pub(super) schema: SchemaRef,
    pub(super) batches: Vec<IndexedBatch>,
    pub(super) dictionaries: DictionaryIndex,
    pub(super) columns: Vec<IndexedColumn>,
    messages: usize,
}

#[derive(Clone, Copy)]
pub(super) struct IndexedBatch {
    /// The number of batches and dictionaries that are read before this one.
    pub(super) position: usize,
    pub(super) start: usize,
    pub(super) rows: usize,
}

/// What the headers of all batches say about one column.
#[derive(Clone, Default)]
pub(super) struct IndexedColumn {
    pub(super) text_bytes: usize,
    pub(super) needs_decoding: bool,
    pub(super) has_values: bool,
}

impl IpcIndex {
    pub(super) fn new(schema: Schema) -> FileResult<Self> {
        Ok(Self {
            batches: Vec::new(),
            dictionaries: DictionaryIndex::of(&schema)?,
            columns: vec![IndexedColumn::default(); schema.fields().len()],
            schema: schema.into(),
            messages: 0,
        })
    }

    /// Adds a message. Call it for each message after the schema, in the order in which they are to
    /// be read.
    pub(super) fn add(&mut self, frame: &MessageFrame) -> FileResult<()> {
        let message = frame.message()?;
        let position = self.messages;
        self.messages += 1;
        if let Some(dictionary) = message.header_as_dictionary_batch() {
            return self.dictionaries.add(position, frame, dictionary);
        }
        let Some(batch) = message.header_as_record_batch() else {
            return Err(Problem::corrupt(format!(
                "the message at byte {} is neither a batch nor a dictionary",
                frame.start
            )));
        };
        let body = BatchBody::of(frame, batch, &self.schema)?;
        self.batches.push(IndexedBatch { position, start: frame.start, rows: body.rows });
        for (index, column) in self.columns.iter_mut().enumerate() {
            let data_type = self.schema.field(index).data_type();
            column.text_bytes = column.text_bytes.saturating_add(body.text_bytes(index, data_type));
            column.needs_decoding |= body.plain(index, data_type).is_none();
            column.has_values |= body.null_count(index) < body.rows;
        }
        Ok(())
    }
}
