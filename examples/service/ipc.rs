//! Reads untrusted Arrow IPC, and writes IPC, without copying the data.
//!
//! Arrow decodes each message, but the framing is walked here: a length that a body claims must be
//! checked before anything is allocated for it, since a failed allocation aborts the process.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;

use arrow_ipc::convert::try_fb_to_schema;
use arrow_ipc::reader::{read_dictionary, read_record_batch};
use arrow_ipc::writer::StreamEncoder;
use arrow_ipc::{Message, root_as_footer, root_as_message};
use pinframe::arrow_array::{ArrayRef, RecordBatch};
use pinframe::arrow_buffer::Buffer;
use pinframe::arrow_schema::{Schema, SchemaRef};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;
type Table = (SchemaRef, Vec<RecordBatch>);

const FILE_MAGIC: &[u8] = b"ARROW1";
const CUT_OFF: &str = "the body is cut off, or is not Arrow IPC";

/// Returns the pieces of an IPC stream.
pub(super) fn encode(schema: &Schema, batches: &[RecordBatch]) -> Result<Vec<Buffer>> {
    let mut encoder = StreamEncoder::try_new(schema)?;
    let mut pieces = Vec::new();
    for batch in batches {
        pieces.extend(encoder.encode(batch)?);
    }
    pieces.extend(encoder.finish()?);
    Ok(pieces)
}

/// Reads a stream or a file. It refuses compression and dictionary deltas, with which a small body
/// can grow into a huge table.
pub(super) fn decode(body: &Buffer) -> Result<Table> {
    if body.starts_with(FILE_MAGIC) { decode_file(body) } else { decode_stream(body) }
}

fn decode_stream(stream: &Buffer) -> Result<Table> {
    let mut rest = &stream[..];
    let (first, _) = next_message(&mut rest)?.ok_or(CUT_OFF)?;
    let mut decoder = Decoder::new(stream, first.header_as_schema())?;
    // The end marker is optional.
    while !rest.is_empty() {
        match next_message(&mut rest)? {
            Some((message, data)) => decoder.push(message, data)?,
            None if rest.is_empty() => {}
            None => return Err("more data follows the stream's end".into()),
        }
    }
    Ok((decoder.schema, decoder.batches))
}

fn decode_file(file: &Buffer) -> Result<Table> {
    let (rest, length) =
        file.strip_suffix(FILE_MAGIC).and_then(<[u8]>::split_last_chunk).ok_or(CUT_OFF)?;
    let start = rest.len().checked_sub(u32::from_le_bytes(*length) as usize).ok_or(CUT_OFF)?;
    let footer = root_as_footer(&rest[start..]).map_err(|_| "the footer cannot be read")?;
    let mut decoder = Decoder::new(file, footer.schema())?;
    for block in [footer.dictionaries(), footer.recordBatches()].into_iter().flatten().flatten() {
        let mut rest = file.get(block.offset() as usize..).ok_or(CUT_OFF)?;
        let (message, data) = next_message(&mut rest)?.ok_or("the footer lists no batch")?;
        decoder.push(message, data)?;
    }
    Ok((decoder.schema, decoder.batches))
}

/// Takes a message and its data off the front. `None` is the end marker.
fn next_message<'a>(rest: &mut &'a [u8]) -> Result<Option<(Message<'a>, &'a [u8])>> {
    *rest = rest.strip_prefix(&[0xff; 4]).unwrap_or(rest);
    let mut take = |length: usize| rest.split_off(..length).ok_or(CUT_OFF);
    let length = u32::from_le_bytes(take(4)?.try_into()?);
    if length == 0 {
        return Ok(None);
    }
    let message =
        root_as_message(take(length as usize)?).map_err(|_| "a message cannot be read")?;
    Ok(Some((message, take(message.bodyLength() as usize)?)))
}

struct Decoder<'a> {
    body: &'a Buffer,
    /// The bytes of the body that no batch has claimed, so that none can be used many times over.
    unclaimed: usize,
    schema: SchemaRef,
    dictionaries: HashMap<i64, ArrayRef>,
    batches: Vec<RecordBatch>,
}

impl<'a> Decoder<'a> {
    fn new(body: &'a Buffer, schema: Option<arrow_ipc::Schema<'_>>) -> Result<Self> {
        let schema = schema.ok_or("there is no schema")?;
        if !schema.endianness().equals_to_target_endianness() {
            return Err("the data is big-endian".into());
        }
        let schema = Arc::new(try_fb_to_schema(schema)?);
        Ok(Self {
            body,
            unclaimed: body.len(),
            schema,
            dictionaries: HashMap::new(),
            batches: Vec::new(),
        })
    }

    fn push(&mut self, message: Message<'_>, data: &[u8]) -> Result<()> {
        let start = data.as_ptr().addr() - self.body.as_ptr().addr();
        let data = &self.body.slice_with_length(start, data.len());
        let version = &message.version();
        if let Some(batch) = message.header_as_record_batch() {
            self.check_claims(batch)?;
            let schema = self.schema.clone();
            let dictionaries = &self.dictionaries;
            self.batches.push(read_record_batch(data, batch, schema, dictionaries, None, version)?);
        } else if let Some(dictionary) = message.header_as_dictionary_batch() {
            if dictionary.isDelta() {
                return Err("dictionary deltas are not taken".into());
            }
            self.check_claims(dictionary.data().ok_or("a dictionary has no values")?)?;
            read_dictionary(data, dictionary, &self.schema, &mut self.dictionaries, version)?;
        } else {
            return Err("a message is neither a batch nor a dictionary".into());
        }
        Ok(())
    }

    fn check_claims(&mut self, batch: arrow_ipc::RecordBatch<'_>) -> Result<()> {
        if batch.compression().is_some() {
            return Err("compressed IPC is not taken".into());
        }
        // Nulls and runs have rows that take no bytes, and Arrow may make a bitmap of them.
        let nodes = batch.nodes().into_iter().flatten();
        let mut rows = nodes.clone().map(|node| node.length()).chain([batch.length()]);
        if rows.any(|rows| !(0..=i32::MAX.into()).contains(&rows)) {
            return Err("an array must have fewer than 2^31 rows".into());
        }
        let buffers = batch.buffers().into_iter().flatten().map(|buffer| buffer.length() as usize);
        for claim in buffers.chain(nodes.map(size_of_val)) {
            let unclaimed = self.unclaimed.checked_sub(claim);
            self.unclaimed = unclaimed.ok_or("the batches claim more bytes than the body has")?;
        }
        Ok(())
    }
}
