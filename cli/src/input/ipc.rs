//! Arrow IPC files and streams.
//!
//! Arrow decodes each message, in place. The framing is walked here, because Arrow's readers take a
//! cut length prefix, a blank message or a shortened index for the end of the data.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_ipc::convert::try_fb_to_schema;
use arrow_ipc::reader::{read_dictionary, read_record_batch};
use arrow_ipc::{
    Footer, Message, MessageHeader, root_as_footer_with_opts, root_as_message_with_opts,
};
use flatbuffers::{InvalidFlatbuffer, VerifierOptions};
use pinframe::MAX_NESTING;
use pinframe::arrow_array::ArrayRef;
use pinframe::arrow_buffer::Buffer;

use super::Problem;
use crate::table::Table;

pub(super) const FILE_MAGIC: &[u8] = b"ARROW1";
pub(super) const CONTINUATION: [u8; 4] = [0xff; 4];

const NO_END_MARKER: &str =
    "the stream has no end marker, so it may have been cut off between two batches";

/// Streams from before Arrow 0.15 have no signature. They open with a length that pads the schema
/// to 8 bytes, and then the schema's small offset to its root table.
pub(super) fn starts_like_legacy_stream(head: &[u8]) -> bool {
    let (Some(length), Some(root)) = (read_i32(head, 0), read_i32(head, 4)) else {
        return false;
    };
    length > root && length % 8 == 4 && (8..=32).contains(&root) && root % 4 == 0
}

/// Also gives a warning if the stream lacks its end marker, which the format makes optional.
pub(super) fn read_stream(stream: &Buffer) -> Result<(Table, Option<&'static str>), Problem> {
    let no_schema = || Problem::corrupt("the stream does not open with a schema");
    let first = Frame::at(stream, 0)?.ok_or_else(no_schema)?;
    let mut decoder = Decoder::new(first.message.header_as_schema().ok_or_else(no_schema)?)?;

    let mut offset = first.end;
    while offset < stream.len() {
        match Frame::at(stream, offset)? {
            Some(frame) => {
                decoder.push(&frame)?;
                offset = frame.end;
            }
            None => {
                check_end_marker(stream, offset)?;
                return Ok((decoder.table, None));
            }
        }
    }
    Ok((decoder.table, Some(NO_END_MARKER)))
}

fn check_end_marker(stream: &[u8], offset: usize) -> Result<(), Problem> {
    let padding = if stream.starts_with(&CONTINUATION) {
        // Zeros alone are what an interrupted download leaves in a preallocated file.
        let marked = stream[offset..].strip_prefix(&CONTINUATION);
        marked.ok_or_else(|| Problem::corrupt(format!("the message at byte {offset} is blank")))?
    } else {
        &stream[offset..]
    };
    if padding.iter().any(|&byte| byte != 0) {
        return Err(Problem::corrupt(format!(
            "more data follows the stream's end marker at byte {offset}"
        )));
    }
    Ok(())
}

pub(super) fn read_file(file: &Buffer) -> Result<Table, Problem> {
    let (messages, footer) = split_footer(file)?;
    let no_schema = || Problem::corrupt("the footer has no schema");
    let mut decoder = Decoder::new(footer.schema().ok_or_else(no_schema)?)?;

    let mut indexed_end = None;
    for (blocks, kind) in [
        (footer.dictionaries(), MessageHeader::DictionaryBatch),
        (footer.recordBatches(), MessageHeader::RecordBatch),
    ] {
        for block in blocks.into_iter().flatten() {
            let frame = usize::try_from(block.offset())
                .ok()
                .and_then(|offset| Frame::at(&messages, offset).ok()?)
                .filter(|frame| frame.message.header_type() == kind)
                .ok_or_else(|| {
                    let offset = block.offset();
                    Problem::corrupt(format!(
                        "the footer lists a batch at byte {offset}, where none can be read"
                    ))
                })?;
            decoder.push(&frame)?;
            if kind == MessageHeader::RecordBatch {
                indexed_end = indexed_end.max(Some(frame.end));
            }
        }
    }

    // Writers pad the signature to 8 bytes or to their alignment.
    let first_message =
        || (8..messages.len()).step_by(8).find(|&at| read_i32(&messages, at) != Some(0));
    if indexed_end.or_else(first_message).is_some_and(|offset| batch_follows(&messages, offset)) {
        return Err(Problem::corrupt("it holds batches that its footer does not list"));
    }
    Ok(decoder.table)
}

fn split_footer(file: &Buffer) -> Result<(Buffer, Footer<'_>), Problem> {
    let (rest, length) =
        file.strip_suffix(FILE_MAGIC).and_then(|rest| rest.split_last_chunk()).ok_or_else(
            || Problem::CutOff("an Arrow IPC file ends with a footer, and this has none".into()),
        )?;
    let start = rest
        .len()
        .checked_sub(u32::from_le_bytes(*length) as usize)
        .ok_or_else(|| Problem::corrupt("the footer claims to be longer than the file"))?;
    let footer = root_as_footer_with_opts(&verifier(), &rest[start..])
        .map_err(|error| too_deep_or(error, Problem::corrupt("the footer cannot be read")))?;
    Ok((file.slice_with_length(0, start), footer))
}

/// Anything unreadable ends the search: some writers leave a file's inner stream malformed.
fn batch_follows(messages: &Buffer, mut offset: usize) -> bool {
    while let Ok(Some(frame)) = Frame::at(messages, offset) {
        if frame.message.header_type() == MessageHeader::RecordBatch {
            return true;
        }
        offset = frame.end;
    }
    false
}

/// The default depth would refuse schemas that the library takes.
fn verifier() -> VerifierOptions {
    VerifierOptions { max_depth: 2 * MAX_NESTING, ..VerifierOptions::default() }
}

fn too_deep_or(error: InvalidFlatbuffer, otherwise: Problem) -> Problem {
    if error == InvalidFlatbuffer::DepthLimitReached { Problem::TooDeep } else { otherwise }
}

fn read_i32(bytes: &[u8], offset: usize) -> Option<i32> {
    Some(i32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// One message that lies wholly inside the data.
struct Frame<'a> {
    message: Message<'a>,
    body: Buffer,
    start: usize,
    end: usize,
}

impl<'a> Frame<'a> {
    /// The message at `start`, or `None` for an end marker.
    fn at(data: &'a Buffer, start: usize) -> Result<Option<Self>, Problem> {
        let cut_off = || Problem::CutOff(format!("it ends inside the message at byte {start}"));
        let unreadable = || Problem::corrupt(format!("the message at byte {start} cannot be read"));
        let span = |offset: usize, length: i64| {
            let length = usize::try_from(length).map_err(|_| unreadable())?;
            let end = offset.checked_add(length).filter(|&end| end <= data.len());
            Ok::<_, Problem>(offset..end.ok_or_else(cut_off)?)
        };

        let mut prefix = span(start, 4)?;
        if data[prefix.clone()] == CONTINUATION {
            prefix = span(prefix.end, 4)?;
        }
        let header = span(prefix.end, read_i32(data, prefix.start).ok_or_else(cut_off)?.into())?;
        if header.is_empty() {
            return Ok(None);
        }
        let message = root_as_message_with_opts(&verifier(), &data[header.clone()])
            .map_err(|error| too_deep_or(error, unreadable()))?;
        let body = span(header.end, message.bodyLength())?;
        Ok(Some(Self {
            message,
            body: data.slice_with_length(body.start, body.len()),
            start,
            end: body.end,
        }))
    }
}

struct Decoder {
    table: Table,
    dictionaries: HashMap<i64, ArrayRef>,
}

impl Decoder {
    fn new(schema: arrow_ipc::Schema<'_>) -> Result<Self, Problem> {
        if !schema.endianness().equals_to_target_endianness() {
            return Err(Problem::Unsupported("its byte order is not this machine's".into()));
        }
        let schema = Arc::new(try_fb_to_schema(schema)?);
        Ok(Self { table: Table { schema, batches: Vec::new() }, dictionaries: HashMap::new() })
    }

    fn push(&mut self, frame: &Frame<'_>) -> Result<(), Problem> {
        let Frame { message, body, start, .. } = frame;
        let (schema, version) = (&self.table.schema, &message.version());
        if let Some(batch) = message.header_as_record_batch() {
            let batch =
                read_record_batch(body, batch, schema.clone(), &self.dictionaries, None, version)?;
            self.table.batches.push(batch);
        } else if let Some(values) = message.header_as_dictionary_batch() {
            read_dictionary(body, values, schema, &mut self.dictionaries, version)?;
        } else {
            return Err(Problem::corrupt(format!(
                "the message at byte {start} is neither a batch nor a dictionary"
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use arrow_ipc::MetadataVersion;
    use arrow_ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
    use pinframe::arrow_array::{Int64Array, RecordBatch};

    use super::*;

    fn batch() -> RecordBatch {
        RecordBatch::try_from_iter([("x", Arc::new(Int64Array::from(vec![1, 2])) as ArrayRef)])
            .unwrap()
    }

    /// A stream of two batches, and where its schema and each batch end.
    fn stream(options: IpcWriteOptions) -> (Vec<u8>, Vec<usize>) {
        let mut writer =
            StreamWriter::try_new_with_options(Vec::new(), &batch().schema(), options).unwrap();
        let mut ends = vec![writer.get_ref().len()];
        for _ in 0..2 {
            writer.write(&batch()).unwrap();
            ends.push(writer.get_ref().len());
        }
        (writer.into_inner().unwrap(), ends)
    }

    #[test]
    fn no_cut_of_a_stream_goes_unnoticed() {
        let legacy = IpcWriteOptions::try_new(8, true, MetadataVersion::V4).unwrap();
        assert!(starts_like_legacy_stream(&stream(legacy.clone()).0));
        for options in [IpcWriteOptions::default(), legacy] {
            let (bytes, ends) = stream(options);
            assert!(
                matches!(read_stream(&bytes[..].into()), Ok((table, None)) if table.rows() == 4)
            );
            for length in 1..bytes.len() {
                let outcome = read_stream(&bytes[..length].into());
                if ends.contains(&length) {
                    assert!(matches!(outcome, Ok((_, Some(NO_END_MARKER)))), "at {length}");
                } else {
                    assert!(matches!(outcome, Err(Problem::CutOff(_))), "at {length}");
                }
            }
        }
    }

    #[test]
    fn a_stream_that_ends_in_zeros_or_goes_on_is_corrupt() {
        let (mut bytes, ends) = stream(IpcWriteOptions::default());
        assert!(matches!(read_stream(&bytes.repeat(2)[..].into()), Err(Problem::Corrupt(_))));
        bytes[ends[1]..].fill(0);
        assert!(matches!(read_stream(&bytes[..].into()), Err(Problem::Corrupt(_))));
    }

    #[test]
    fn a_footer_that_lists_too_few_batches_is_corrupt() {
        let mut writer = FileWriter::try_new(Vec::new(), &batch().schema()).unwrap();
        writer.write(&batch()).unwrap();
        writer.write(&batch()).unwrap();
        let file = Buffer::from(&writer.into_inner().unwrap()[..]);
        assert_eq!(read_file(&file).unwrap().rows(), 4);

        // A flatbuffer vector's length lies just before its elements.
        let blocks = split_footer(&file).unwrap().1.recordBatches().unwrap().bytes();
        let count = blocks.as_ptr().addr() - file.as_ptr().addr() - 4;
        for listed in [0, 1] {
            let mut bytes = file.to_vec();
            bytes[count] = listed;
            assert!(matches!(read_file(&bytes[..].into()), Err(Problem::Corrupt(_))));
        }
    }
}
