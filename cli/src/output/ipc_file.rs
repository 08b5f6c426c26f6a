//! Writes an Arrow IPC file whose batches may have different dictionaries.
//!
//! A file cannot replace a dictionary, and Polars reads no deltas. So the batches are written with keys
//! into one growing dictionary a column, which follows them, as the format allows. Arrow's own writer
//! must know each dictionary before the first batch.

use std::io::Write;
use std::iter::zip;
use std::sync::Arc;

use arrow_ipc::convert::IpcSchemaEncoder;
use arrow_ipc::writer::{
    DictionaryTracker, EncodedData, IpcDataGenerator, IpcWriteOptions, write_message,
};
use arrow_ipc::{Block, Footer, FooterArgs, MetadataVersion};
use pinframe::arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, make_array};
use pinframe::arrow_data::ArrayData;
use pinframe::arrow_schema::{ArrowError, DataType, Field, Schema, SchemaRef};

use super::merge::MergedDictionary;
use crate::table::{as_keys, child_fields, has_dictionary, keys_type};

const MAGIC: &[u8] = b"ARROW1";
const END_MARKER: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

/// The alignment of Arrow's default options.
const ALIGNMENT: usize = 64;

pub(super) struct IpcFileWriter<W> {
    sink: W,
    written: usize,
    schema: SchemaRef,
    /// The schema with keys in place of dictionaries. In a batch, keys lie just as integers do.
    schema_of_keys: SchemaRef,
    columns: Vec<Encoder>,
    batches: Vec<Block>,
    /// The record of the ids that the schema's dictionaries were given.
    tracker: DictionaryTracker,
}

impl<W: Write> IpcFileWriter<W> {
    pub(super) fn new(mut sink: W, schema: &SchemaRef) -> Result<Self, ArrowError> {
        sink.write_all(MAGIC)?;
        sink.write_all(&[0; ALIGNMENT - MAGIC.len()])?;
        let mut tracker = DictionaryTracker::new(true);
        let header = IpcDataGenerator::default().schema_to_bytes_with_dictionary_tracker(
            schema,
            &mut tracker,
            &IpcWriteOptions::default(),
        );
        let keys: Vec<_> = schema.fields().iter().map(|field| as_keys(field)).collect();
        let mut writer = Self {
            sink,
            written: ALIGNMENT,
            schema: schema.clone(),
            schema_of_keys: Arc::new(Schema::new(keys)),
            columns: schema.fields().iter().map(|field| Encoder::of(field)).collect(),
            batches: Vec::new(),
            tracker,
        };
        writer.append(header)?;
        Ok(writer)
    }

    pub(super) fn write(&mut self, batch: &RecordBatch) -> Result<(), ArrowError> {
        let mut columns = Vec::with_capacity(batch.num_columns());
        for (encoder, column) in zip(&mut self.columns, batch.columns()) {
            columns.push(make_array(encoder.keys_of(column.to_data())?));
        }
        let (_, message) = self.encode(self.schema_of_keys.clone(), columns, batch.num_rows())?;
        let block = self.append(message)?;
        self.batches.push(block);
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<W, ArrowError> {
        // Arrow encodes dictionaries only for a batch, so it gets one without rows.
        let mut columns = Vec::new();
        for (encoder, field) in zip(self.columns.drain(..), self.schema.fields()) {
            columns.push(make_array(encoder.into_empty_array(field.data_type())?));
        }
        let mut dictionaries = Vec::new();
        for message in self.encode(self.schema.clone(), columns, 0)?.0 {
            dictionaries.push(self.append(message)?);
        }
        let footer = footer(&self.schema, &dictionaries, &self.batches);
        for bytes in [&END_MARKER[..], &footer, &(footer.len() as i32).to_le_bytes(), MAGIC] {
            self.sink.write_all(bytes)?;
        }
        Ok(self.sink)
    }

    /// Returns the messages of the batch's dictionaries, and the batch's own message.
    fn encode(
        &mut self,
        schema: SchemaRef,
        columns: Vec<ArrayRef>,
        rows: usize,
    ) -> Result<(Vec<EncodedData>, EncodedData), ArrowError> {
        let rows = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(schema, columns, &rows)?;
        let options = IpcWriteOptions::default();
        let mut context = Default::default();
        IpcDataGenerator::default().encode(&batch, &mut self.tracker, &options, &mut context)
    }

    fn append(&mut self, message: EncodedData) -> Result<Block, ArrowError> {
        let (header, body) = write_message(&mut self.sink, message, &IpcWriteOptions::default())?;
        let block = Block::new(self.written as i64, header as i32, body as i64);
        self.written += header + body;
        Ok(block)
    }
}

fn footer(schema: &Schema, dictionaries: &[Block], batches: &[Block]) -> Vec<u8> {
    // arrow-ipc does not export its builder's type, and changes that crate's version freely.
    let mut builder = IpcSchemaEncoder::new().schema_to_fb(&Schema::empty());
    builder.reset();
    let mut tracker = DictionaryTracker::new(true);
    let mut encoder = IpcSchemaEncoder::new().with_dictionary_tracker(&mut tracker);
    let footer = FooterArgs {
        version: MetadataVersion::V5,
        schema: Some(encoder.schema_to_fb_offset(&mut builder, schema)),
        dictionaries: Some(builder.create_vector(dictionaries)),
        recordBatches: Some(builder.create_vector(batches)),
        custom_metadata: None,
    };
    let root = Footer::create(&mut builder, &footer);
    builder.finish(root, None);
    builder.finished_data().to_vec()
}

/// The dictionaries of one field, in the shape of its type.
enum Encoder {
    Plain,
    Dictionary(Box<MergedDictionary>),
    Nested { type_of_keys: DataType, children: Vec<Encoder> },
}

impl Encoder {
    fn of(field: &Field) -> Self {
        match field.data_type() {
            DataType::Dictionary(_, values) => {
                Self::Dictionary(MergedDictionary::new(field, values).into())
            }
            nested if has_dictionary(nested) => Self::Nested {
                type_of_keys: keys_type(nested),
                children: child_fields(nested).into_iter().map(|child| Self::of(child)).collect(),
            },
            _ => Self::Plain,
        }
    }

    /// Returns the array with keys into the merged dictionaries in place of its own dictionaries.
    fn keys_of(&mut self, data: ArrayData) -> Result<ArrayData, ArrowError> {
        match self {
            Self::Plain => Ok(data),
            Self::Dictionary(merged) => merged.keys_of(&make_array(data)),
            Self::Nested { type_of_keys, children } => {
                let children = zip(children, data.child_data());
                let children = children.map(|(encoder, child)| encoder.keys_of(child.clone()));
                let children = children.collect::<Result<_, _>>()?;
                data.into_builder().data_type(type_of_keys.clone()).child_data(children).build()
            }
        }
    }

    /// Returns an array of the field's type that has the merged dictionaries and no rows.
    fn into_empty_array(self, data_type: &DataType) -> Result<ArrayData, ArrowError> {
        let empty = ArrayData::new_empty(data_type);
        let children = match self {
            Self::Plain => return Ok(empty),
            Self::Dictionary(merged) => vec![merged.into_values()?.to_data()],
            Self::Nested { children, .. } => zip(children, child_fields(data_type))
                .map(|(encoder, field)| encoder.into_empty_array(field.data_type()))
                .collect::<Result<_, _>>()?,
        };
        empty.into_builder().child_data(children).build()
    }
}
