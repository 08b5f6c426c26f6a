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

/// The bytes of each list met so far, so that many slices cost no more than one.
pub(super) type PayloadSizes = HashMap<usize, (Payload, Option<usize>)>;

impl Description {
    pub(super) fn views(&mut self, chunks: &[Rows<'_>]) -> Contents {
        let chunks = each(chunks, |rows| match rows.array.data_type() {
            DataType::Utf8View => view_chunk::<StringViewType>(rows),
            _ => view_chunk::<BinaryViewType>(rows),
        })?;
        let payload = self.payload_size(&chunks);
        let buffers = match ViewRows::new(chunks.into_vec()).compact(payload) {
            Ok(sources) => sources.into_iter().map(|source| self.add(source)).collect(),
            Err(rows) => self.views_with_whole_payload(rows.into_chunks()),
        };
        Ok((buffers, vec![]))
    }

    /// The bytes of all the chunks' payload buffers, each counted once. `None` if one is too long
    /// for a signed offset.
    fn payload_size(&mut self, chunks: &[ViewChunk]) -> Option<usize> {
        let measure = || {
            let (mut lists, mut buffers) = (HashSet::new(), HashSet::new());
            let lists = chunks.iter().filter(|chunk| lists.insert(address_of(&chunk.payload)));
            let all = lists.flat_map(|chunk| chunk.payload.iter());
            all.filter(|buffer| buffers.insert(identity(buffer)))
                .map(|buffer| Some(buffer.len()).filter(|&len| len <= MAX_PAYLOAD))
                .sum()
        };
        match chunks {
            [ViewChunk { payload, .. }] if !payload.is_empty() => {
                self.payload_sizes
                    .entry(address_of(payload))
                    .or_insert_with(|| (payload.clone(), measure()))
                    .1
            }
            _ => measure(),
        }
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
        *self.payloads.entry(identity(buffer)).or_insert_with(|| {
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

fn identity(buffer: &Buffer) -> (usize, usize) {
    (buffer.as_ptr().addr(), buffer.len())
}
