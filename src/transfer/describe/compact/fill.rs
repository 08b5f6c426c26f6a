//! Writes any range of compacted views, or of their payload.

use std::hint::select_unpredictable;
use std::mem;
use std::sync::Arc;

use arrow_buffer::Buffer;
use arrow_data::ByteView;

use crate::system::prefetch;
use crate::transfer::describe::view_rows::{ChunkedViews, PayloadPosition, ViewGroup, payload_len};
use crate::transfer::source::Computed;
use crate::tuning::{PREFETCHED_STRINGS, VIEW_ROWS_PER_CHECKPOINT};

const VIEW_BYTES: usize = size_of::<u128>();
const LINE: usize = 64;

/// A group's place in the compacted payload. All its strings go into one buffer.
pub(super) struct Checkpoint {
    pub(super) group: ViewGroup,
    pub(super) at: PayloadPosition,
    pub(super) bytes: usize,
}

/// Rows of views, with a checkpoint for each group so that filling can start anywhere.
pub(super) struct Compaction {
    pub(super) rows: Arc<ChunkedViews>,
    pub(super) checkpoints: Vec<Checkpoint>,
}

pub(super) struct CompactViews(pub(super) Arc<Compaction>);

impl Computed for CompactViews {
    fn len(&self) -> usize {
        self.0.rows.len() * VIEW_BYTES
    }

    fn fill(&self, start: usize, out: &mut [u8]) {
        let Compaction { rows, checkpoints } = &*self.0;
        let first = start / VIEW_BYTES;
        let mut out = out.as_chunks_mut::<VIEW_BYTES>().0;
        let mut spare = [0; VIEW_ROWS_PER_CHECKPOINT];
        let passed = checkpoints.partition_point(|it| it.group.rows.end <= first);
        for Checkpoint { group, at, .. } in &checkpoints[passed..] {
            if out.is_empty() {
                break;
            }
            let views = rows.views(group, &mut spare);
            let (skipped, views) = views.split_at(first.saturating_sub(group.rows.start));
            let mut at = at.after(skipped.iter().map(|&view| payload_len(view)).sum());
            let share;
            (share, out) = out.split_at_mut(views.len().min(out.len()));
            for (out, &view) in share.iter_mut().zip(views) {
                let moved = ByteView::from(view)
                    .with_buffer_index(at.buffer as u32)
                    .with_offset(at.offset as u32);
                let len = payload_len(view);
                *out = select_unpredictable(len > 0, moved.as_u128(), view).to_le_bytes();
                at.offset += len;
            }
        }
    }
}

/// A range of one buffer of the compacted payload, which is gathered from the rows' strings.
pub(super) struct CompactPayload {
    pub(super) compaction: Arc<Compaction>,
    pub(super) at: PayloadPosition,
    pub(super) len: usize,
}

impl Computed for CompactPayload {
    fn len(&self) -> usize {
        self.len
    }

    fn fill(&self, start: usize, mut out: &mut [u8]) {
        let Compaction { rows, checkpoints } = &*self.compaction;
        let first = self.at.after(start);
        let mut spare = [0; VIEW_ROWS_PER_CHECKPOINT];
        let passed = checkpoints.partition_point(|it| it.at.after(it.bytes) <= first);
        let mut checkpoints = checkpoints[passed..].iter().filter(|it| it.bytes > 0);
        while !out.is_empty()
            && let Some(Checkpoint { group, at, bytes }) = checkpoints.next()
        {
            let skipped = first.offset.saturating_sub(at.offset);
            let share;
            (share, out) = out.split_at_mut((bytes - skipped).min(out.len()));
            let strings = Strings {
                views: rows.views(group, &mut spare),
                upcoming: rows.raw_views_from(group),
                payload: rows.payload(group.chunk),
            };
            strings.gather(skipped, share);
        }
    }
}

/// The strings of one group.
struct Strings<'a> {
    views: &'a [u128],
    /// The views from the group's first to its chunk's last, which may point anywhere.
    upcoming: &'a [u128],
    payload: &'a [Buffer],
}

impl Strings<'_> {
    /// Fills `out` with the long strings end to end, after their first `skipped` bytes. A filter's
    /// strings are scattered, so each is asked for well before it is copied.
    fn gather(&self, mut skipped: usize, mut out: &mut [u8]) {
        let mut first = 0;
        while payload_len(self.views[first]) <= skipped {
            skipped -= payload_len(self.views[first]);
            first += 1;
        }
        for (row, &view) in self.views.iter().enumerate().skip(first) {
            if let Some(&later) = self.upcoming.get(row + PREFETCHED_STRINGS) {
                self.prefetch(later);
            }
            let len = payload_len(view);
            if len == 0 {
                continue;
            }
            let from = PayloadPosition::of(view);
            let string = &self.payload[from.buffer][from.offset..][mem::take(&mut skipped)..len];
            if string.len() >= out.len() {
                return out.copy_from_slice(&string[..out.len()]);
            }
            let share;
            (share, out) = out.split_at_mut(string.len());
            share.copy_from_slice(string);
        }
    }

    /// Asks for the first three lines of a string, or as many as it has, without a branch. The
    /// processor finds any further lines by itself.
    #[inline(always)]
    fn prefetch(&self, view: u128) {
        let len = payload_len(view);
        let from = select_unpredictable(len > 0, PayloadPosition::of(view), Default::default());
        let Some(buffer) = self.payload.get(from.buffer) else { return };
        let start = buffer.as_ptr().addr() + from.offset;
        for offset in [0, LINE, 2 * LINE] {
            prefetch(start + offset.min(len.saturating_sub(1)));
        }
    }
}
