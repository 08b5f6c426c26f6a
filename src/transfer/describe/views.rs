//! String and binary views, whose payload is sent as it is unless the rows reach little of it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow_array::GenericByteViewArray;
use arrow_array::types::{BinaryViewType, ByteViewType, StringViewType};
use arrow_buffer::{Buffer, ScalarBuffer};
use arrow_data::{ByteView, MAX_INLINE_VIEW_LEN};
use arrow_schema::DataType;
use smallvec::{SmallVec, smallvec};

use super::compact::{MAX_PAYLOAD, ViewChunk, ViewRows};
use super::rows::{Rows, each};
use super::{Contents, Described, Description, Source};

/// A list of payload buffers, which all slices of an array share.
type Payload = Arc<[Buffer]>;

/// A buffer's address and length.
type Identity = (usize, usize);

/// What one upload knows of the payloads that its batches may share.
#[derive(Default)]
pub(super) struct Payloads {
    /// The source of each buffer that is sent whole.
    sent: HashMap<Identity, usize>,
    /// Each list's measure, so that many slices of an array cost no more than one.
    measured: HashMap<usize, (Payload, Measure)>,
    /// The bytes compacted out of each payload so far.
    compacted: HashMap<Identity, usize>,
}

/// Some payload buffers, each counted once.
#[derive(Clone, Copy, Default)]
struct Measure {
    bytes: usize,
    /// It stands for them all.
    longest: Identity,
}

impl Measure {
    fn of(chunks: &[ViewChunk], counts: impl Fn(&Identity) -> bool) -> Self {
        let (mut lists, mut buffers) = (HashSet::new(), HashSet::new());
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
    pub(super) fn views(&mut self, chunks: &[Rows<'_>]) -> Contents {
        let chunks = each(chunks, |rows| match rows.array.data_type() {
            DataType::Utf8View => view_chunk::<StringViewType>(rows),
            _ => view_chunk::<BinaryViewType>(rows),
        })?;
        let Measure { bytes, longest } = self.payloads.unsent(&chunks);
        let compacted = self.payloads.compacted.entry(longest).or_default();
        let limit = match longest.1 {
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
        // The views' place is filled in last, once the payload buffers are numbered.
        let (mut buffers, mut numbers) = (smallvec![0], HashMap::new());
        let mut renumberings: HashMap<usize, Arc<[u32]>> = HashMap::new();
        let mut views = Vec::new();
        for ViewChunk { views: chunk, payload, .. } in &chunks {
            let is_first = views.is_empty();
            let new_numbers = renumberings.entry(address_of(payload)).or_insert_with(|| {
                let number = |buffer| {
                    let (source, next) = (self.shared_payload(buffer), buffers.len() as u32 - 1);
                    let known = *numbers.entry(source).or_insert(next);
                    // The first chunk keeps its numbering, so that its views need no rewriting.
                    let number = if is_first { next } else { known };
                    buffers.extend((number == next).then_some(source));
                    number
                };
                payload.iter().map(number).collect()
            });
            let unchanged = is_first
                || Arc::ptr_eq(payload, &chunks[0].payload)
                || (0..).zip(new_numbers.iter()).all(|(old, &new)| old == new);
            views.push(if unchanged {
                chunk.clone().into()
            } else {
                renumbered(chunk, new_numbers.clone())
            });
        }
        buffers[0] = self.add_chain(views);
        buffers
    }

    fn shared_payload(&mut self, buffer: &Buffer) -> usize {
        *self.payloads.sent.entry(identity(buffer)).or_insert_with(|| {
            self.sources.push(Source::Bytes(buffer.clone()));
            self.sources.len() - 1
        })
    }
}

fn view_chunk<T: ByteViewType>(rows: Rows<'_>) -> Described<ViewChunk> {
    let array = rows.typed::<GenericByteViewArray<T>>()?;
    let (views, payload) = (rows.slice(array.views()), array.data_buffers().clone());
    Ok(ViewChunk { views, nulls: rows.nulls(), payload })
}

fn renumbered(views: &ScalarBuffer<u128>, new_numbers: Arc<[u32]>) -> Source {
    Source::mapped(views.clone(), move |_, bits| {
        // Long and short strings mix at random, so this selects instead of branching.
        let view = ByteView::from(bits);
        let new = new_numbers[(view.buffer_index as usize).min(new_numbers.len() - 1)];
        let is_long = view.length > MAX_INLINE_VIEW_LEN;
        view.with_buffer_index(std::hint::select_unpredictable(is_long, new, view.buffer_index))
            .as_u128()
    })
}

fn address_of(payload: &Payload) -> usize {
    Arc::as_ptr(payload).addr()
}

fn identity(buffer: &Buffer) -> Identity {
    (buffer.as_ptr().addr(), buffer.len())
}
