//! String and binary views, whose payload is sent as it is unless the rows reach little of it.

use std::collections::{HashMap, HashSet};
use std::hint::select_unpredictable;
use std::sync::Arc;

use arrow_array::GenericByteViewArray;
use arrow_array::types::{BinaryViewType, ByteViewType, StringViewType};
use arrow_buffer::{Buffer, ScalarBuffer};
use arrow_data::{ByteView, MAX_INLINE_VIEW_LEN};
use arrow_schema::DataType;
use smallvec::{SmallVec, smallvec};

use super::compact::compact;
use super::rows::{ArraySlice, map_chunks};
use super::view_rows::{ChunkedViews, PayloadPosition, ViewChunk};
use super::{BuffersAndChildren, DescribeError, DescribeResult, Description, Source};
use crate::column::MAX_PAYLOAD;

// A column can have tens of thousands of payload buffers, and each is looked up before it is sent.
type Map<Key, Value> = HashMap<Key, Value, ahash::RandomState>;
type Set<Key> = HashSet<Key, ahash::RandomState>;

/// A list of payload buffers, which all slices of an array share.
type Payload = Arc<[Buffer]>;

/// A buffer's address and length.
type BufferId = (usize, usize);

/// The payload buffers that one upload has met, which its batches may share.
#[derive(Default)]
pub(super) struct Payloads {
    /// The source of each buffer that is sent whole.
    sent: Map<BufferId, usize>,
    /// The size of each list of buffers, by the list's address, so that many slices of one array
    /// are measured once.
    measured: Map<usize, (Payload, PayloadSize)>,
    /// The bytes compacted out of each payload so far.
    compacted: Map<BufferId, usize>,
}

/// The size of some payload buffers, each counted once.
#[derive(Clone, Copy, Default)]
struct PayloadSize {
    bytes: usize,
    /// The longest of the buffers, which serves as the key for all of them.
    longest: BufferId,
}

impl PayloadSize {
    fn of(chunks: &[ViewChunk], counts: impl Fn(&BufferId) -> bool) -> Self {
        let mut lists = Set::default();
        let mut buffers = Set::default();
        let mut size = Self::default();
        for chunk in chunks {
            if !lists.insert(address_of(&chunk.payload)) {
                continue;
            }
            buffers.reserve(chunk.payload.len());
            for buffer in chunk.payload.iter().map(buffer_id) {
                if counts(&buffer) && buffers.insert(buffer) {
                    size.bytes += buffer.1;
                    if buffer.1 > size.longest.1 {
                        size.longest = buffer;
                    }
                }
            }
        }
        size
    }
}

impl Payloads {
    /// Returns the size of the payload that sending these chunks as they are would add to the
    /// upload.
    fn unsent(&mut self, chunks: &[ViewChunk]) -> PayloadSize {
        let measure = || PayloadSize::of(chunks, |_| true);
        let whole = match chunks {
            [ViewChunk { payload, .. }] if !payload.is_empty() => {
                self.measured
                    .entry(address_of(payload))
                    .or_insert_with(|| (payload.clone(), measure()))
                    .1
            }
            _ => measure(),
        };
        if self.sent.contains_key(&whole.longest) {
            PayloadSize::of(chunks, |buffer| !self.sent.contains_key(buffer))
        } else {
            whole
        }
    }
}

impl Description<'_> {
    /// Compacts rows that reach under half of their payload, until the batches that share it have
    /// together taken as much as it holds.
    pub(super) fn views(&mut self, chunks: &[ArraySlice<'_>]) -> BuffersAndChildren {
        let chunks = map_chunks(chunks, |rows| match rows.array.data_type() {
            DataType::Utf8View => view_chunk::<StringViewType>(rows),
            _ => view_chunk::<BinaryViewType>(rows),
        })?;
        if chunks.iter().all(|chunk| chunk.payload.is_empty()) {
            return Ok((self.views_with_whole_payload(chunks), vec![]));
        }
        let PayloadSize { bytes, longest } = self.payloads.unsent(&chunks);
        let compacted = self.payloads.compacted.entry(longest).or_default();
        let rows: usize = chunks.iter().map(|chunk| chunk.views.len()).sum();
        let limit = match longest.1 {
            // A payload this small beside its views is not worth a pass over them. Parquet's
            // dictionaries give such payloads.
            ..=MAX_PAYLOAD if bytes <= rows => 0,
            ..=MAX_PAYLOAD => bytes.div_ceil(2).min((bytes + 1).saturating_sub(*compacted)),
            _ => usize::MAX,
        };
        let sources = match limit {
            0 => None,
            _ => compact(ChunkedViews::new(chunks.clone()), limit, MAX_PAYLOAD, self.workers)
                .map_err(|error| DescribeError::Failed(Box::new(error)))?,
        };
        let buffers = match sources {
            Some(sources) => {
                *compacted += sources[1..].iter().map(Source::len).sum::<usize>();
                sources.into_iter().map(|source| self.add(source)).collect()
            }
            None => self.views_with_whole_payload(chunks),
        };
        Ok((buffers, vec![]))
    }

    fn views_with_whole_payload(
        &mut self,
        chunks: SmallVec<[ViewChunk; 1]>,
    ) -> SmallVec<[usize; 2]> {
        let payload = chunks[0].payload.clone();
        if !chunks
            .iter()
            .all(|chunk| Arc::ptr_eq(&chunk.payload, &payload) || chunk.payload.is_empty())
        {
            return self.views_with_joined_payload(&chunks);
        }
        let mut buffers =
            smallvec![self.add_chain(chunks.into_iter().map(|chunk| chunk.views.into()))];
        self.payloads.sent.reserve(payload.len());
        buffers.extend(payload.iter().map(|buffer| self.shared_payload(buffer)));
        buffers
    }

    /// Joins the chunks' many payload buffers into few, since the views need rewriting anyway.
    fn views_with_joined_payload(&mut self, chunks: &[ViewChunk]) -> SmallVec<[usize; 2]> {
        let mut cursor = PayloadPosition::default();
        let mut joined = Vec::<Vec<Source>>::new();
        let mut places = Map::default();
        let mut place = |buffer: &Buffer| {
            *places.entry(buffer_id(buffer)).or_insert_with(|| {
                let at = cursor.place(buffer.len(), MAX_PAYLOAD);
                joined.resize_with(at.buffer + 1, Vec::new);
                joined[at.buffer].push(Source::Bytes(buffer.clone()));
                at
            })
        };
        let mut lists: Map<usize, Arc<[PayloadPosition]>> = Map::default();
        let views = chunks.iter().map(|ViewChunk { views, payload, .. }| {
            if payload.is_empty() {
                return views.clone().into();
            }
            let places = lists
                .entry(address_of(payload))
                .or_insert_with(|| payload.iter().map(&mut place).collect());
            rebased(views, places.clone())
        });
        let mut buffers = smallvec![self.add_chain(views)];
        buffers.extend(joined.into_iter().map(|sources| self.add_chain(sources)));
        buffers
    }

    fn shared_payload(&mut self, buffer: &Buffer) -> usize {
        if let Some(&source) = self.payloads.sent.get(&buffer_id(buffer)) {
            return source;
        }
        let source = self.add(Source::Bytes(buffer.clone()));
        self.payloads.sent.insert(buffer_id(buffer), source);
        source
    }
}

fn view_chunk<T: ByteViewType>(rows: ArraySlice<'_>) -> DescribeResult<ViewChunk> {
    let array = rows.downcast::<GenericByteViewArray<T>>()?;
    let views = rows.slice(array.views());
    let payload = array.data_buffers().clone();
    Ok(ViewChunk { views, nulls: rows.nulls(), payload })
}

/// Returns views that point into the joined payload. `places` tells where each of their old buffers
/// starts in it.
fn rebased(views: &ScalarBuffer<u128>, places: Arc<[PayloadPosition]>) -> Source {
    Source::mapped(views.clone(), move |_, bits| {
        // Long and short strings mix at random, so this selects instead of branching.
        let view = ByteView::from(bits);
        let at = places[(view.buffer_index as usize).min(places.len() - 1)];
        let rebased = view
            .with_buffer_index(at.buffer as u32)
            .with_offset(view.offset.wrapping_add(at.offset as u32));
        select_unpredictable(view.length > MAX_INLINE_VIEW_LEN, rebased.as_u128(), bits)
    })
}

fn address_of(payload: &Payload) -> usize {
    Arc::as_ptr(payload).addr()
}

fn buffer_id(buffer: &Buffer) -> BufferId {
    (buffer.as_ptr().addr(), buffer.len())
}
