//! Compacting views that reach little of their payload.

use std::sync::Arc;

use arrow_buffer::{Buffer, NullBuffer, ScalarBuffer};
use arrow_data::{ByteView, MAX_INLINE_VIEW_LEN};

use crate::column::MAX_PAYLOAD;
use crate::transfer::source::{Computed, Source};
use crate::tuning::{MAX_SAMPLED_VIEWS, VIEW_ROWS_PER_CHECKPOINT};

const VIEW_BYTES: usize = size_of::<u128>();

/// Rows of a view array, with its whole payload.
pub(super) struct ViewChunk {
    pub(super) views: ScalarBuffer<u128>,
    pub(super) nulls: Option<NullBuffer>,
    pub(super) payload: Arc<[Buffer]>,
}

/// The chunks of one column, each with the number of rows up to its end.
pub(super) struct ChunkedViews(Vec<(usize, ViewChunk)>);

/// A view, zeroed where the row is null, and the buffers that it may point into.
#[derive(Clone, Copy)]
struct ViewRow<'a>(u128, &'a [Buffer]);

impl<'a> ViewRow<'a> {
    /// Returns the number of bytes that the row takes in the payload.
    fn payload_len(self) -> usize {
        let len = self.0 as u32;
        if len > MAX_INLINE_VIEW_LEN { len as usize } else { 0 }
    }

    fn payload(self) -> &'a [u8] {
        let view = ByteView::from(self.0);
        &self.1[view.buffer_index as usize][view.offset as usize..][..view.length as usize]
    }
}

/// A position in a new payload.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PayloadPosition {
    pub(super) buffer: usize,
    pub(super) offset: usize,
}

impl PayloadPosition {
    /// Returns where the next `len` bytes go, and moves past them.
    pub(super) fn place(&mut self, len: usize) -> Self {
        if self.offset + len > MAX_PAYLOAD && self.offset > 0 && len > 0 {
            *self = Self { buffer: self.buffer + 1, offset: 0 };
        }
        let place = *self;
        self.offset += len;
        place
    }
}

impl ChunkedViews {
    pub(super) fn new(chunks: Vec<ViewChunk>) -> Self {
        let mut end = 0;
        let with_end = |chunk: ViewChunk| {
            end += chunk.views.len();
            (end, chunk)
        };
        Self(chunks.into_iter().map(with_end).collect())
    }

    pub(super) fn into_chunks(self) -> Vec<ViewChunk> {
        self.0.into_iter().map(|(_, chunk)| chunk).collect()
    }

    /// Returns the sources of the views, and then of payload buffers that hold only what the rows
    /// reach, in row order. It hands the rows back instead if they reach `limit` bytes or more.
    pub(super) fn compact(self, limit: usize) -> Result<Vec<Source>, Self> {
        if limit == 0 || self.clearly_reaches(limit) {
            return Err(self);
        }
        let Some((checkpoints, lens)) = self.lay_out(limit) else { return Err(self) };
        let compaction = Arc::new(Compaction { rows: self, checkpoints });
        let mut sources = vec![Source::Computed(Box::new(CompactViews(compaction.clone())))];
        for (buffer, len) in lens.into_iter().enumerate() {
            let compaction = compaction.clone();
            sources.push(Source::Computed(Box::new(CompactPayload { compaction, buffer, len })));
        }
        Ok(sources)
    }

    /// Returns the checkpoints of the compacted payload and the length of each of its buffers, or
    /// `None` if the rows reach `limit` bytes.
    fn lay_out(&self, limit: usize) -> Option<(Vec<PayloadPosition>, Vec<usize>)> {
        let mut cursor = PayloadPosition::default();
        let mut reached = 0;
        let mut checkpoints = Vec::new();
        let mut lens = Vec::new();
        // `all` runs one tight loop for each chunk, where `for` would not.
        let is_sparse = self.rows_from(0).enumerate().all(|(index, row)| {
            if index % VIEW_ROWS_PER_CHECKPOINT == 0 {
                checkpoints.push(cursor);
            }
            let before = cursor;
            if cursor.place(row.payload_len()).buffer > before.buffer {
                lens.push(before.offset);
            }
            reached += row.payload_len();
            reached < limit
        });
        if cursor.offset > 0 {
            lens.push(cursor.offset);
        }
        is_sparse.then_some((checkpoints, lens))
    }

    /// Returns whether a sample shows that the rows reach `limit` bytes, which spares most arrays a
    /// pass over their rows. Each string's weight is capped, and a wrong yes only sends more than
    /// was needed.
    fn clearly_reaches(&self, limit: usize) -> bool {
        let rows = self.len();
        if rows < 4 * MAX_SAMPLED_VIEWS {
            return false;
        }
        let sampled = (rows / 32).min(MAX_SAMPLED_VIEWS);
        let cap = 16 * limit.div_ceil(rows).max(8);
        // Steps of the golden ratio do not line up with any period in the data.
        let sample = (1..=sampled as u64).filter_map(|step| {
            let fraction = u128::from(step.wrapping_mul(0x9E37_79B9_7F4A_7C15));
            self.rows_from(((fraction * rows as u128) >> 64) as usize).next()
        });
        let reached: usize = sample.map(|row| row.payload_len().min(cap)).sum();
        reached as f64 * rows as f64 / sampled as f64 >= 1.2 * limit as f64
    }

    fn len(&self) -> usize {
        self.0.last().map_or(0, |(end, _)| *end)
    }

    fn rows_from(&self, first: usize) -> impl Iterator<Item = ViewRow<'_>> {
        let chunks = &self.0[self.0.partition_point(|(end, _)| *end <= first)..];
        chunks.iter().flat_map(move |(end, ViewChunk { views, nulls, payload })| {
            (first.saturating_sub(end - views.len())..views.len()).map(move |row| {
                let is_null = nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
                ViewRow(if is_null { 0 } else { views[row] }, payload)
            })
        })
    }
}

struct Compaction {
    rows: ChunkedViews,
    /// The position of every `VIEW_ROWS_PER_CHECKPOINT`th row, so that filling can start anywhere.
    checkpoints: Vec<PayloadPosition>,
}

impl Compaction {
    /// Yields each row from a checkpoint on, with the position of its payload.
    fn walk(&self, checkpoint: usize) -> impl Iterator<Item = (ViewRow<'_>, PayloadPosition)> {
        let mut cursor = self.checkpoints[checkpoint];
        self.rows
            .rows_from(checkpoint * VIEW_ROWS_PER_CHECKPOINT)
            .map(move |row| (row, cursor.place(row.payload_len())))
    }
}

struct CompactViews(Arc<Compaction>);

impl Computed for CompactViews {
    fn len(&self) -> usize {
        self.0.rows.len() * VIEW_BYTES
    }

    fn fill(&self, start: usize, out: &mut [u8]) {
        let first = start / VIEW_BYTES;
        let walk =
            self.0.walk(first / VIEW_ROWS_PER_CHECKPOINT).skip(first % VIEW_ROWS_PER_CHECKPOINT);
        for (out, (row, at)) in out.as_chunks_mut().0.iter_mut().zip(walk) {
            let moved = ByteView::from(row.0)
                .with_buffer_index(at.buffer as u32)
                .with_offset(at.offset as u32);
            *out = if row.payload_len() > 0 { moved.as_u128() } else { row.0 }.to_le_bytes();
        }
    }
}

struct CompactPayload {
    compaction: Arc<Compaction>,
    buffer: usize,
    len: usize,
}

impl Computed for CompactPayload {
    fn len(&self) -> usize {
        self.len
    }

    fn fill(&self, start: usize, out: &mut [u8]) {
        let first = PayloadPosition { buffer: self.buffer, offset: start };
        let end = start + out.len();
        let checkpoint = self.compaction.checkpoints.partition_point(|&at| at <= first) - 1;
        for (row, at) in self.compaction.walk(checkpoint) {
            let from = at.offset.max(start);
            let to = (at.offset + row.payload_len()).min(end);
            if at.buffer < self.buffer || from >= to {
                continue;
            }
            out[from - start..to - start]
                .copy_from_slice(&row.payload()[from - at.offset..to - at.offset]);
            if to == end {
                break;
            }
        }
    }
}
