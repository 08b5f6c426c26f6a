//! The rows of a column of views, which compaction reads in small groups.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::Arc;

use arrow_buffer::{Buffer, NullBuffer, ScalarBuffer};
use arrow_data::{ByteView, MAX_INLINE_VIEW_LEN};

use crate::system::prefetch;
use crate::tuning::{
    MAX_SAMPLED_VIEWS, MIN_SAMPLED_VIEWS, ROWS_PER_SAMPLED_VIEW, VIEW_ROWS_PER_CHECKPOINT,
};

/// Rows of a view array, with its whole payload.
#[derive(Clone)]
pub(super) struct ViewChunk {
    pub(super) views: ScalarBuffer<u128>,
    pub(super) nulls: Option<NullBuffer>,
    pub(super) payload: Arc<[Buffer]>,
}

/// The chunks of one column, each with the number of rows up to its end.
pub(super) struct ChunkedViews(Vec<(usize, ViewChunk)>);

/// At most `VIEW_ROWS_PER_CHECKPOINT` rows of one chunk. They are numbered within the column.
#[derive(Clone)]
pub(super) struct ViewGroup {
    pub(super) chunk: usize,
    pub(super) rows: Range<usize>,
}

/// Room for the views of a group.
pub(super) type SpareViews = [u128; VIEW_ROWS_PER_CHECKPOINT];

/// A position in a payload.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PayloadPosition {
    pub(super) buffer: usize,
    pub(super) offset: usize,
}

impl PayloadPosition {
    /// Returns where a long string starts.
    pub(super) fn of(view: u128) -> Self {
        let view = ByteView::from(view);
        Self { buffer: view.buffer_index as usize, offset: view.offset as usize }
    }

    pub(super) fn after(self, len: usize) -> Self {
        Self { offset: self.offset + len, ..self }
    }

    /// Returns where the next `len` bytes go, and moves past them. They start a new buffer if they
    /// would make this one longer than `span`.
    pub(super) fn place(&mut self, len: usize, span: usize) -> Self {
        if self.offset + len > span && self.offset > 0 && len > 0 {
            *self = Self { buffer: self.buffer + 1, offset: 0 };
        }
        let place = *self;
        self.offset += len;
        place
    }
}

/// Returns the number of bytes that a view's string takes in the payload.
pub(super) fn payload_len(view: u128) -> usize {
    // Long and short strings mix at random, so this selects instead of branching.
    select_unpredictable(view as u32 > MAX_INLINE_VIEW_LEN, view as u32, 0) as usize
}

impl ChunkedViews {
    pub(super) fn new(chunks: impl IntoIterator<Item = ViewChunk>) -> Self {
        let mut end = 0;
        let with_end = |chunk: ViewChunk| {
            end += chunk.views.len();
            (end, chunk)
        };
        Self(chunks.into_iter().map(with_end).collect())
    }

    pub(super) fn len(&self) -> usize {
        self.0.last().map_or(0, |(end, _)| *end)
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = &ViewChunk> {
        self.0.iter().map(|(_, chunk)| chunk)
    }

    pub(super) fn payload(&self, chunk: usize) -> &[Buffer] {
        &self.0[chunk].1.payload
    }

    /// Cuts rows into groups, at the ends of chunks and at the multiples of a group's length.
    pub(super) fn groups(&self, mut rows: Range<usize>) -> impl Iterator<Item = ViewGroup> {
        let mut chunk = self.chunk_of(rows.start);
        std::iter::from_fn(move || {
            if rows.is_empty() {
                return None;
            }
            while self.0[chunk].0 <= rows.start {
                chunk += 1;
            }
            let start = rows.start;
            let next = (start + 1).next_multiple_of(VIEW_ROWS_PER_CHECKPOINT);
            rows.start = next.min(self.0[chunk].0).min(rows.end);
            Some(ViewGroup { chunk, rows: start..rows.start })
        })
    }

    /// Returns the views from a group's first to its chunk's last, as they lie in memory. Those of
    /// null rows may point anywhere.
    pub(super) fn raw_views_from(&self, group: &ViewGroup) -> &[u128] {
        let (end, chunk) = &self.0[group.chunk];
        &chunk.views[chunk.views.len() - (end - group.rows.start)..]
    }

    /// Returns a group's views with those of null rows zeroed. They are in `spare` only if that has
    /// changed any.
    pub(super) fn views<'a>(&'a self, group: &ViewGroup, spare: &'a mut SpareViews) -> &'a [u128] {
        let (end, chunk) = &self.0[group.chunk];
        let views = &self.raw_views_from(group)[..group.rows.len()];
        let Some(nulls) = &chunk.nulls else { return views };
        let first = nulls.offset() + chunk.views.len() - (end - group.rows.start);
        let validity = nulls.buffer().bit_chunks(first, views.len());
        let spare = &mut spare[..views.len()];
        let mut is_changed = false;
        for (index, valid) in validity.iter_padded().enumerate() {
            let mut null_bits = !valid;
            while null_bits != 0 {
                let row = 64 * index + null_bits.trailing_zeros() as usize;
                null_bits &= null_bits - 1;
                match views.get(row) {
                    None => break,
                    Some(0) => continue,
                    Some(_) if is_changed => {}
                    Some(_) => spare.copy_from_slice(views),
                }
                spare[row] = 0;
                is_changed = true;
            }
        }
        if is_changed { spare } else { views }
    }

    /// Returns whether a sample shows that the rows reach `limit` bytes, which spares most arrays a
    /// pass over their rows. The sample doubles until it leaves no doubt. Each string's weight is
    /// capped, and a wrong yes only sends more than was needed.
    pub(super) fn clearly_reach(&self, limit: usize) -> bool {
        let rows = self.len();
        let cap = limit.div_ceil(rows.max(1)).max(8).saturating_mul(16);
        let needed = limit as f64 / rows as f64;
        let (mut sum, mut squares) = (0.0, 0.0);
        let mut steps = 0..MIN_SAMPLED_VIEWS;
        while steps.end <= (rows / ROWS_PER_SAMPLED_VIEW).min(MAX_SAMPLED_VIEWS) {
            // Each view is a miss in the cache, and these overlap.
            for (chunk, row) in steps.clone().map(|step| self.sampled_row(step)) {
                prefetch((&raw const chunk.views[row]).addr());
            }
            for (chunk, row) in steps.clone().map(|step| self.sampled_row(step)) {
                let is_valid = chunk.nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
                let len =
                    if is_valid { payload_len(chunk.views[row]).min(cap) as f64 } else { 0.0 };
                sum += len;
                squares += len * len;
            }
            let count = steps.end as f64;
            let mean = sum / count;
            let error = ((squares / count - mean * mean).max(0.0) / count).sqrt();
            let is_last = steps.end == MAX_SAMPLED_VIEWS;
            if mean >= 1.2 * needed && (is_last || mean - 3.0 * error >= needed) {
                return true;
            }
            if mean + 3.0 * error < needed && sum > 0.0 {
                return false;
            }
            steps = steps.end..2 * steps.end;
        }
        false
    }

    /// Returns a chunk and a row of it. Steps of the golden ratio spread evenly however many are
    /// taken, and do not line up with any period in the data.
    fn sampled_row(&self, step: usize) -> (&ViewChunk, usize) {
        let fraction = u128::from((step as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let row = ((fraction * self.len() as u128) >> 64) as usize;
        let (end, chunk) = &self.0[self.chunk_of(row)];
        (chunk, chunk.views.len() - (end - row))
    }

    fn chunk_of(&self, row: usize) -> usize {
        self.0.partition_point(|(end, _)| *end <= row)
    }
}
