//! Some columns of a batch, as a batch of their own for Arrow to decode.
//!
//! Arrow's own projection needs the whole body in memory, and compares every column with every chosen one.

use std::ops::Range;

use arrow_array::ArrayRef;
use arrow_ipc::convert::IpcSchemaEncoder;
use arrow_ipc::reader::read_record_batch;
use arrow_ipc::{
    BodyCompression, BodyCompressionArgs, CompressionType, FieldNode, Message, MessageArgs,
    MessageHeader, MetadataVersion, RecordBatch, RecordBatchArgs,
};
use arrow_schema::{Schema, SchemaRef};

use super::dictionaries::MessageDictionaries;
use crate::io::chunk::aligned_buffer;
use crate::io::files::flatbuffers;
use crate::io::files::input::InputFile;
use crate::io::files::{FileResult, Problem};
use crate::tuning::ipc::MAX_READ_GAP;

/// Each read starts at a multiple of this, which suits any value.
const ALIGNMENT: usize = 64;

pub(super) struct BodySelection {
    rows: usize,
    version: MetadataVersion,
    codec: Option<CompressionType>,
    nodes: Vec<FieldNode>,
    payload_counts: Vec<i64>,
    /// Where each buffer lies in the file, and where it starts in the new body.
    buffers: Vec<(Range<usize>, usize)>,
    /// Where each read lies in the file, and where it starts in the new body. A read covers one
    /// buffer or several.
    reads: Vec<(Range<usize>, usize)>,
    /// The rows of all the columns' children. The rows of some types take no bytes in the file.
    child_rows: usize,
}

impl BodySelection {
    pub(super) fn new(
        rows: usize,
        version: MetadataVersion,
        codec: Option<CompressionType>,
    ) -> Self {
        Self {
            rows,
            version,
            codec,
            nodes: Vec::new(),
            payload_counts: Vec::new(),
            buffers: Vec::new(),
            reads: Vec::new(),
            child_rows: 0,
        }
    }

    pub(super) fn add_column(
        &mut self,
        nodes: &[FieldNode],
        buffers: &[Range<usize>],
        payload_counts: &[i64],
    ) {
        self.nodes.extend_from_slice(nodes);
        self.payload_counts.extend_from_slice(payload_counts);
        let child_rows = nodes[1..].iter().map(|node| node.length() as usize);
        self.child_rows = child_rows.fold(self.child_rows, usize::saturating_add);
        for buffer in buffers {
            let start = if buffer.is_empty() { 0 } else { self.add_read(buffer) };
            self.buffers.push((buffer.clone(), start));
        }
    }

    /// Adds a buffer to the reads, and returns its start in the new body.
    fn add_read(&mut self, buffer: &Range<usize>) -> usize {
        if let Some((last, start)) = self.reads.last_mut()
            && (last.end..last.end + MAX_READ_GAP).contains(&buffer.start)
        {
            last.end = buffer.end;
            return *start + (buffer.start - last.start);
        }
        let start = self.body_len().next_multiple_of(ALIGNMENT);
        self.reads.push((buffer.clone(), start));
        start
    }

    fn body_len(&self) -> usize {
        self.reads.last().map_or(0, |(range, start)| start + range.len())
    }

    /// Returns the most memory that decoding takes. Arrow may make a bitmap for any child, and a
    /// compressed buffer starts with its uncompressed length.
    pub(super) fn bytes(&self, input: &InputFile) -> FileResult<usize> {
        let mut bytes = self.body_len().saturating_add(self.child_rows / 8);
        for (range, _) in &self.buffers {
            let mut claimed = [0; 8];
            if self.codec.is_some() && range.len() >= claimed.len() {
                input.read_into(range.start, &mut claimed)?;
            }
            bytes = bytes.saturating_add(i64::from_le_bytes(claimed).max(0) as usize);
        }
        Ok(bytes)
    }

    /// Reads and decodes the columns. `schema` must have only the selected columns, and the caller
    /// must have checked [`Self::bytes`].
    pub(super) fn decode(
        &self,
        input: &InputFile,
        schema: &SchemaRef,
        dictionaries: &MessageDictionaries,
    ) -> FileResult<Vec<ArrayRef>> {
        if self.nodes.is_empty() {
            return Ok(Vec::new());
        }
        let body = aligned_buffer::<Problem>(self.body_len(), |body| {
            for (range, start) in &self.reads {
                input.read_into(range.start, &mut body[*start..][..range.len()])?;
            }
            Ok(())
        })?;
        let unreadable = || Problem::corrupt("a batch cannot be read");
        let header = self.header();
        let header = flatbuffers::message(&header, unreadable)?.header_as_record_batch();
        let header = header.ok_or_else(unreadable)?;
        let values = &dictionaries.values;
        let batch = read_record_batch(&body, header, schema.clone(), values, None, &self.version)?;
        for (field, array) in schema.fields().iter().zip(batch.columns()) {
            dictionaries.check_keys(field, array)?;
        }
        Ok(batch.into_parts().1)
    }

    fn header(&self) -> Vec<u8> {
        // This gets a builder without naming its type, for the reason that `flatbuffers` gives.
        let mut builder = IpcSchemaEncoder::new().schema_to_fb(&Schema::empty());
        builder.reset();
        let buffers = self.buffers.iter();
        let buffers =
            buffers.map(|(range, start)| arrow_ipc::Buffer::new(*start as i64, range.len() as i64));
        let batch = RecordBatchArgs {
            length: self.rows as i64,
            nodes: Some(builder.create_vector(&self.nodes)),
            buffers: Some(builder.create_vector_from_iter(buffers)),
            variadicBufferCounts: Some(builder.create_vector(&self.payload_counts)),
            compression: self.codec.map(|codec| {
                let compression = BodyCompressionArgs { codec, ..Default::default() };
                BodyCompression::create(&mut builder, &compression)
            }),
        };
        let message = MessageArgs {
            header_type: MessageHeader::RecordBatch,
            header: Some(RecordBatch::create(&mut builder, &batch).as_union_value()),
            ..Default::default()
        };
        let root = Message::create(&mut builder, &message);
        builder.finish(root, None);
        builder.finished_data().to_vec()
    }
}
