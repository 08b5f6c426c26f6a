//! Compacting string and binary views that reach little of their payload.

use std::sync::Arc;

use arrow_buffer::{Buffer, NullBuffer, ScalarBuffer};
use arrow_data::{ByteView, MAX_INLINE_VIEW_LEN};

use super::source::Source;

const VIEW: usize = size_of::<u128>();

/// Other readers take a view's offset as signed.
const MAX_PAYLOAD: usize = i32::MAX as usize;

const ROWS_PER_MARK: usize = 1024;
const SAMPLED_ROWS: usize = 1021;

/// The rows of a view array, with its whole payload.
pub(super) struct Views {
    pub(super) views: ScalarBuffer<u128>,
    pub(super) nulls: Option<NullBuffer>,
    pub(super) payload: Vec<Buffer>,
}

/// A place in the compacted payload.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cursor {
    buffer: usize,
    offset: usize,
}

impl Cursor {
    /// Where the next `len` bytes go. The cursor moves past them.
    fn place(&mut self, len: usize) -> Self {
        if self.offset > 0 && self.offset + len > MAX_PAYLOAD {
            *self = Self { buffer: self.buffer + 1, offset: 0 };
        }
        let place = *self;
        self.offset += len;
        place
    }
}

struct Compaction {
    rows: Views,
    /// The cursor before every `ROWS_PER_MARK`th row, so that filling can start anywhere.
    marks: Vec<Cursor>,
}

impl Views {
    /// The views and the payload buffers of only what the rows reach, in row order; or the rows
    /// back, where they reach at least half of the payload and are cheaper to send as they are.
    pub(super) fn compact(self) -> Result<Vec<Box<dyn Source>>, Self> {
        let payload: usize = self.payload.iter().map(Buffer::len).sum();
        if payload == 0 || self.looks_dense(payload) {
            return Err(self);
        }
        let (mut cursor, mut reached) = (Cursor::default(), 0);
        let (mut marks, mut lens) = (Vec::new(), Vec::new());
        for row in 0..self.views.len() {
            if row % ROWS_PER_MARK == 0 {
                marks.push(cursor);
            }
            let Some(view) = self.long_view(row) else { continue };
            reached += view.length as usize;
            if reached >= payload.div_ceil(2) {
                return Err(self);
            }
            cursor.place(view.length as usize);
            lens.resize(cursor.buffer + 1, 0);
            lens[cursor.buffer] = cursor.offset;
        }
        let compaction = Arc::new(Compaction { rows: self, marks });
        let mut sources: Vec<Box<dyn Source>> = vec![Box::new(CompactViews(compaction.clone()))];
        for (buffer, len) in lens.into_iter().enumerate() {
            sources.push(Box::new(CompactPayload { compaction: compaction.clone(), buffer, len }));
        }
        Ok(sources)
    }

    /// Whether a sample clearly shows a dense array, which spares most arrays a pass over their
    /// rows. No one string counts for much, and a wrong yes only sends more than it had to.
    fn looks_dense(&self, payload: usize) -> bool {
        let rows = self.views.len();
        if rows < 4 * SAMPLED_ROWS {
            return false;
        }
        let cap = 8 * payload.div_ceil(rows).max(16);
        // Steps of the golden ratio fall in with no period in the data.
        let sample = (1..=SAMPLED_ROWS as u64).map(|step| {
            let fraction = u128::from(step.wrapping_mul(0x9E37_79B9_7F4A_7C15));
            let view = self.long_view(((fraction * rows as u128) >> 64) as usize);
            view.map_or(0, |view| cap.min(view.length as usize))
        });
        let estimate = sample.sum::<usize>() as f64 * rows as f64 / SAMPLED_ROWS as f64;
        estimate >= 0.6 * payload as f64
    }

    fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    /// The row's view, if it is valid and points into the payload.
    fn long_view(&self, row: usize) -> Option<ByteView> {
        let view = ByteView::from(self.views[row]);
        (view.length > MAX_INLINE_VIEW_LEN && !self.is_null(row)).then_some(view)
    }
}

impl Compaction {
    /// Each row from a mark on, with its old view and its new place if it has payload.
    fn walk(&self, mark: usize) -> impl Iterator<Item = (usize, Option<(ByteView, Cursor)>)> {
        let mut cursor = self.marks[mark];
        (mark * ROWS_PER_MARK..self.rows.views.len()).map(move |row| {
            (row, self.rows.long_view(row).map(|view| (view, cursor.place(view.length as usize))))
        })
    }
}

struct CompactViews(Arc<Compaction>);

impl Source for CompactViews {
    fn len(&self) -> usize {
        self.0.rows.views.len() * VIEW
    }

    fn fill(&self, start: usize, out: &mut [u8]) {
        let (rows, first) = (&self.0.rows, start / VIEW);
        let walk = self.0.walk(first / ROWS_PER_MARK).skip(first % ROWS_PER_MARK);
        for (out, (row, moved)) in out.as_chunks_mut().0.iter_mut().zip(walk) {
            let view = match moved {
                Some((view, to)) => {
                    view.with_buffer_index(to.buffer as u32).with_offset(to.offset as u32).as_u128()
                }
                None if rows.is_null(row) => 0,
                None => rows.views[row],
            };
            *out = view.to_le_bytes();
        }
    }
}

struct CompactPayload {
    compaction: Arc<Compaction>,
    buffer: usize,
    len: usize,
}

impl Source for CompactPayload {
    fn len(&self) -> usize {
        self.len
    }

    fn fill(&self, start: usize, out: &mut [u8]) {
        let Compaction { rows, marks } = &*self.compaction;
        let end = start + out.len();
        let mark = marks.partition_point(|&at| at <= Cursor { buffer: self.buffer, offset: start });
        for (view, at) in self.compaction.walk(mark - 1).filter_map(|(_, moved)| moved) {
            let (from, to) = (at.offset.max(start), (at.offset + view.length as usize).min(end));
            if at.buffer < self.buffer || from >= to {
                continue;
            }
            let bytes = &rows.payload[view.buffer_index as usize][view.offset as usize..];
            out[from - start..to - start].copy_from_slice(&bytes[from - at.offset..to - at.offset]);
            if to == end {
                break;
            }
        }
    }
}
