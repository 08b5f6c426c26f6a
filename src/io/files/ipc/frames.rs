//! Where an IPC file's or stream's messages lie.
//!
//! The framing is walked here, because Arrow's readers take a cut length prefix, a blank message or a
//! shortened index for the end of the data.

use std::ops::Range;
use std::thread;

use arrow_ipc::{Footer, Message, MessageHeader};

use super::index::IpcIndex;
use crate::io::files::flatbuffers::{self, read_schema};
use crate::io::files::format::{ARROW_MAGIC, CONTINUATION};
use crate::io::files::input::InputFile;
use crate::io::files::{FileResult, Problem};
use crate::system::MIB;
use crate::system::cut;
use crate::tuning::ipc::{HEAD_BYTES, HEAD_READERS, HEADS_AT_ONCE, MIN_HEADS_PER_READER};

/// One message that lies wholly inside the file.
pub(super) struct MessageFrame {
    header: Vec<u8>,
    pub(super) start: usize,
    pub(super) body: Range<usize>,
    kind: MessageHeader,
}

impl MessageFrame {
    /// Reads the message at `start`, or returns `None` for an end marker.
    pub(super) fn at(input: &InputFile, start: usize) -> FileResult<Option<Self>> {
        Self::with_head(input, start, &read_head(input, start)?)
    }

    /// Reads a message that an earlier walk has found.
    pub(super) fn listed_at(input: &InputFile, start: usize) -> FileResult<Self> {
        Self::at(input, start)?.ok_or_else(|| unreadable(start))
    }

    fn with_head(input: &InputFile, start: usize, head: &[u8]) -> FileResult<Option<Self>> {
        let cut_off = || Problem::CutOff(format!("it ends inside the message at byte {start}"));
        let span = |offset: usize, len: i64| {
            let end = offset.checked_add(usize::try_from(len).map_err(|_| unreadable(start))?);
            Ok::<_, Problem>(offset..end.filter(|&end| end <= input.len).ok_or_else(cut_off)?)
        };
        let word = |index: usize| head.as_chunks().0.get(index).copied().ok_or_else(cut_off);
        let (len, after) = match word(0)? {
            CONTINUATION => (word(1)?, start + 8),
            len => (len, start + 4),
        };
        let header_range = span(after, i32::from_le_bytes(len).into())?;
        if header_range.is_empty() {
            return Ok(None);
        }
        let header = head.get(header_range.start - start..header_range.end - start);
        let header =
            header.map_or_else(|| input.read(header_range.clone()), |it| Ok(it.to_vec()))?;
        let message = parse(&header, start)?;
        let body = span(header_range.end, message.bodyLength())?;
        let kind = message.header_type();
        Ok(Some(Self { header, start, body, kind }))
    }

    pub(super) fn message(&self) -> FileResult<Message<'_>> {
        parse(&self.header, self.start)
    }
}

/// Reads the first bytes of a message. The result is empty past the end of the file.
fn read_head(input: &InputFile, start: usize) -> FileResult<Vec<u8>> {
    input.read(start.min(input.len)..start.saturating_add(HEAD_BYTES).min(input.len))
}

/// Reads the first bytes of several messages, in their order, with an empty result for any that
/// cannot be read. It uses several threads, since no row is loaded until all are known and each
/// read waits for the system or the disk.
fn read_heads(input: &InputFile, starts: &[i64]) -> Vec<Vec<u8>> {
    let read = |starts: &[i64]| -> Vec<_> {
        let head = |&start: &i64| read_head(input, start.try_into().ok()?).ok();
        starts.iter().map(|start| head(start).unwrap_or_default()).collect()
    };
    let mut shares = starts.chunks(starts.len().div_ceil(HEAD_READERS).max(MIN_HEADS_PER_READER));
    thread::scope(|scope| {
        let own = shares.next().unwrap_or_default();
        let spawn =
            |share| (share, thread::Builder::new().spawn_scoped(scope, move || read(share)));
        let others: Vec<_> = shares.map(spawn).collect();
        let mut heads = read(own);
        for (share, reader) in others {
            heads.extend(reader.ok().and_then(|it| it.join().ok()).unwrap_or_else(|| read(share)));
        }
        heads
    })
}

pub(super) fn unreadable(start: usize) -> Problem {
    Problem::corrupt(format!("the message at byte {start} cannot be read"))
}

fn parse(header: &[u8], start: usize) -> FileResult<Message<'_>> {
    flatbuffers::message(header, || unreadable(start))
}

fn parse_footer(footer: &[u8]) -> FileResult<Footer<'_>> {
    flatbuffers::footer(footer, || Problem::corrupt("the footer cannot be read"))
}

/// Indexes a stream, and returns whether it has its end marker, which the format makes optional.
pub(super) fn walk_stream(input: &InputFile) -> FileResult<(IpcIndex, bool)> {
    let first = MessageFrame::listed_at(input, 0)?;
    let schema = read_schema(&first.header, |header| Ok(parse(header, 0)?.header_as_schema()))?;
    let mut index = IpcIndex::new(schema)?;
    let mut offset = first.body.end;
    while offset < input.len {
        let Some(frame) = MessageFrame::at(input, offset)? else {
            return check_end_marker(input, offset).map(|()| (index, true));
        };
        index.add(&frame)?;
        offset = frame.body.end;
    }
    Ok((index, false))
}

fn check_end_marker(input: &InputFile, offset: usize) -> FileResult<()> {
    let is_marked = |at: usize| Ok::<_, Problem>(input.read(at..at + 4)? == CONTINUATION);
    // Zeros alone are what an interrupted download leaves in a preallocated file.
    if is_marked(0)? && !is_marked(offset)? {
        return Err(Problem::corrupt(format!("the message at byte {offset} is blank")));
    }
    for padding in cut(offset + 4..input.len, MIB) {
        if input.read(padding)?.iter().any(|&byte| byte != 0) {
            return Err(Problem::corrupt(format!(
                "more data follows the stream's end marker at byte {offset}"
            )));
        }
    }
    Ok(())
}

pub(super) fn walk_file(input: &InputFile) -> FileResult<IpcIndex> {
    let no_footer =
        || Problem::CutOff("an Arrow IPC file ends with a footer, and this has none".into());
    let end = input.len.checked_sub(4 + ARROW_MAGIC.len()).ok_or_else(no_footer)?;
    let tail = input.read(end..input.len)?;
    let len = tail.strip_suffix(ARROW_MAGIC).and_then(<[u8]>::first_chunk).ok_or_else(no_footer)?;
    let start = end.checked_sub(u32::from_le_bytes(*len) as usize);
    let start =
        start.ok_or_else(|| Problem::corrupt("the footer claims to be longer than the file"))?;
    let footer = input.read(start..end)?;
    let mut index = IpcIndex::new(read_schema(&footer, |it| Ok(parse_footer(it)?.schema()))?)?;
    let footer = parse_footer(&footer)?;
    let mut indexed_end = None;
    let mut listed_bytes = 0;

    let before_footer =
        |frame: FileResult<Option<MessageFrame>>| frame.ok()?.filter(|it| it.body.end <= start);
    let frame_at = |offset| before_footer(MessageFrame::at(input, offset));
    for (blocks, kind) in [
        (footer.dictionaries(), MessageHeader::DictionaryBatch),
        (footer.recordBatches(), MessageHeader::RecordBatch),
    ] {
        let offsets: Vec<_> = blocks.into_iter().flatten().map(|block| block.offset()).collect();
        let heads = offsets.chunks(HEADS_AT_ONCE).flat_map(|offsets| read_heads(input, offsets));
        for (&offset, head) in offsets.iter().zip(heads) {
            let frame = usize::try_from(offset)
                .ok()
                .and_then(|at| before_footer(MessageFrame::with_head(input, at, &head)));
            let frame = frame.filter(|it| it.kind == kind).ok_or_else(|| {
                Problem::corrupt(format!(
                    "the footer lists a batch at byte {offset}, where none can be read"
                ))
            })?;
            // A footer that lists one batch many times would make a small file into endless work.
            listed_bytes += frame.body.end - frame.start;
            if listed_bytes > start {
                return Err(Problem::corrupt("the footer lists batches that overlap"));
            }
            index.add(&frame)?;
            if kind == MessageHeader::RecordBatch {
                indexed_end = indexed_end.max(Some(frame.body.end));
            }
        }
    }

    // Writers pad the signature to 8 bytes or to their alignment.
    let head = input.read(0..start.min(4096))?;
    let first_message =
        || (8..head.len()).step_by(8).find(|&at| head.get(at..at + 4) != Some(&[0; 4]));
    // Anything unreadable ends the search: some writers leave a file's inner stream malformed.
    let mut unlisted = indexed_end.or_else(first_message).and_then(frame_at);
    while let Some(frame) = unlisted {
        if frame.kind == MessageHeader::RecordBatch {
            return Err(Problem::corrupt("it holds batches that its footer does not list"));
        }
        unlisted = frame_at(frame.body.end);
    }
    if index.dictionaries.has_replacements() {
        return Err(Problem::corrupt("it replaces a dictionary, which only a stream may do"));
    }
    Ok(index)
}
