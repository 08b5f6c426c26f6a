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

use super::compact::{PayloadPosition, ViewChunk, ViewRows};
use super::rows::{ArraySlice, each};
use super::{BuffersAndChildren, DescribeResult, Description, Source};
use crate::column::MAX_PAYLOAD;

// A column can have tens of thousands of payload buffers, and each is looked up before it is sent.
type Map<Key, Value> = HashMap<Key, Value, ahash::RandomState>;
type Set<Key> = HashSet<Key, ahash::RandomState>;

/// A list of payload buffers, which all slices of an array share.
type Payload = Arc<[Buffer]>;

/// A buffer's address and length.
type BufferId = (usize, usize);

/// What one upload knows of the payloads that its batches may share.
#[derive(Default)]
pub(super) struct Payloads {
    /// The source of each buffer that is sent whole.
    sent: Map<BufferId, usize>,
    /// Each list's measure, so that many slices of an array cost no more than one.
    measured: Map<usize, (Payload, Measure)>,
    /// The bytes compacted out of each payload so far.
    compacted: Map<BufferId, usize>,
}

/// Some payload buffers, each counted once.
#[derive(Clone, Copy, Default)]
struct Measure {
    bytes: usize,
    /// It stands for them all.
    longest: BufferId,
}

impl Measure {
    fn of(chunks: &[ViewChunk], counts: impl Fn(&BufferId) -> bool) -> Self {
        let (mut lists, mut buffers) = (Set::default(), Set::default());
        let lists = chunks.iter().filter(|chunk| lists.insert(address_of(&chunk.payload)));
        let all = lists.flat_map(|chunk| chunk.payload.iter().map(identity));
        all.filter(|buffer| counts(buffer) && buffers.insert(*buffer)).fold(
            Self::default(),
            |sum, buffer| Self {
                bytes: sum.bytes + buffer.1,
                longest: if buffer.1 > sum.longest.1 { buffer } else { sum.longest },
            },
        )
    }
}

impl Payloads {
    /// The payload that sending these chunks as they are would add to the upload.
    fn unsent(&mut self, chunks: &[ViewChunk]) -> Measure {
        let measure = || Measure::of(chunks, |_| true);
        let whole = match chunks {
            [ViewChunk { payload, .. }] if !payload.is_empty() => {
                self.measured
                    .entry(address_of(payload))
                    .or_insert_with(|| (payload.clone(), measure()))
                    .1
            }
            _ => measure(),
        };
        match self.sent.contains_key(&whole.longest) {
            true => Measure::of(chunks, |buffer| !self.sent.contains_key(buffer)),
            false => whole,
        }
    }
}

impl Description {
    /// Compacts rows that reach under half of their payload, until the batches that share it have
    /// together taken as much as it holds.
    pub(super) fn views(&mut self, chunks: &[ArraySlice<'_>]) -> BuffersAndChildren {
        let chunks = each(chunks, |rows| match rows.array.data_type() {
            DataType::Utf8View => view_chunk::<StringViewType>(rows),
            _ => view_chunk::<BinaryViewType>(rows),
        })?;
        let Measure { bytes, longest } = self.payloads.unsent(&chunks);
        let compacted = self.payloads.compacted.entry(longest).or_default();
        let rows: usize = chunks.iter().map(|chunk| chunk.views.len()).sum();
        let limit = match longest.1 {
            // Beside its views it is not worth a pass over them. Parquet's dictionaries give such.
            ..=MAX_PAYLOAD if bytes <= rows => 0,
            ..=MAX_PAYLOAD => bytes.div_ceil(2).min((bytes + 1).saturating_sub(*compacted)),
            _ => usize::MAX,
        };
        let buffers = match ViewRows::new(chunks.into_vec()).compact(limit) {
            Ok(sources) => {
                *compacted += sources[1..].iter().map(Source::len).sum::<usize>();
                sources.into_iter().map(|source| self.add(source)).collect()
            }
            Err(rows) => self.views_with_whole_payload(rows.into_chunks()),
        };
        Ok((buffers, vec![]))
    }

    fn views_with_whole_payload(&mut self, chunks: Vec<ViewChunk>) -> SmallVec<[usize; 2]> {
        let payload = chunks[0].payload.clone();
        if !chunks
            .iter()
            .all(|chunk| Arc::ptr_eq(&chunk.payload, &payload) || chunk.payload.is_empty())
        {
            return self.views_with_joined_payload(chunks);
        }
        let mut buffers =
            smallvec![self.add_chain(chunks.into_iter().map(|chunk| chunk.views.into()))];
        buffers.extend(payload.iter().map(|buffer| self.shared_payload(buffer)));
        buffers
    }

    /// The views need rewriting anyway, so the chunks' many payload buffers become few.
    fn views_with_joined_payload(&mut self, chunks: Vec<ViewChunk>) -> SmallVec<[usize; 2]> {
        let (mut cursor, mut joined) = (PayloadPosition::default(), Vec::<Vec<Source>>::new());
        let mut places = Map::default();
        let mut place = |buffer: &Buffer| {
            *places.entry(identity(buffer)).or_insert_with(|| {
                let at = cursor.place(buffer.len());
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
            moved(views, places.clone())
        });
        let mut buffers = smallvec![self.add_chain(views)];
        buffers.extend(joined.into_iter().map(|sources| self.add_chain(sources)));
        buffers
    }

    fn shared_payload(&mut self, buffer: &Buffer) -> usize {
        if let Some(&source) = self.payloads.sent.get(&identity(buffer)) {
            return source;
        }
        let source = self.add(Source::Bytes(buffer.clone()));
        self.payloads.sent.insert(identity(buffer), source);
        source
    }
}

fn view_chunk<T: ByteViewType>(rows: ArraySlice<'_>) -> DescribeResult<ViewChunk> {
    let array = rows.typed::<GenericByteViewArray<T>>()?;
    let (views, payload) = (rows.slice(array.views()), array.data_buffers().clone());
    Ok(ViewChunk { views, nulls: rows.nulls(), payload })
}

/// `places` tells where each of the views' old buffers now starts.
fn moved(views: &ScalarBuffer<u128>, places: Arc<[PayloadPosition]>) -> Source {
    Source::mapped(views.clone(), move |_, bits| {
        // Long and short strings mix at random, so this selects instead of branching.
        let view = ByteView::from(bits);
        let at = places[(view.buffer_index as usize).min(places.len() - 1)];
        let moved = view
            .with_buffer_index(at.buffer as u32)
            .with_offset(view.offset.wrapping_add(at.offset as u32));
        select_unpredictable(view.length > MAX_INLINE_VIEW_LEN, moved.as_u128(), bits)
    })
}

fn address_of(payload: &Payload) -> usize {
    Arc::as_ptr(payload).addr()
}

fn identity(buffer: &Buffer) -> BufferId {
    (buffer.as_ptr().addr(), buffer.len())
}
