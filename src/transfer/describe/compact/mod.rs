//! Compacting views that reach little of their payload: measuring the rows, and laying them out.

mod fill;
#[cfg(test)]
mod tests;

use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::Arc;

use arrow_buffer::Buffer;

use self::fill::{Checkpoint, CompactPayload, CompactViews, Compaction};
use super::view_rows::{ChunkedViews, PayloadPosition, ViewGroup, payload_len};
use crate::error::Result;
use crate::system::Workers;
use crate::transfer::source::Source;
use crate::tuning::{
    MIN_VERBATIM_STRETCH, MIN_VIEWS_MEASURED_IN_PARALLEL, VIEW_ROWS_PER_CHECKPOINT,
    VIEWS_MEASURED_PER_TASK,
};

/// What a pass over a group's views has found.
struct GroupMeasure {
    group: ViewGroup,
    /// The bytes that the rows reach.
    bytes: usize,
    /// The start of the strings in their own payload, if they lie end to end there.
    stretch: Option<PayloadPosition>,
    /// Whether a null row has a view that is not zero.
    has_stray_views: bool,
}

/// Returns the sources of the views, and then of payload buffers of up to `span` bytes that hold
/// only what the rows reach, in row order. There are none if the rows reach `limit` bytes or more.
pub(super) fn compact(
    rows: ChunkedViews,
    limit: usize,
    span: usize,
    workers: Option<&Workers>,
) -> Result<Option<Vec<Source>>> {
    if rows.clearly_reach(limit) {
        return Ok(None);
    }
    let rows = Arc::new(rows);
    let len = rows.len();
    let measures = match workers.filter(|_| len >= MIN_VIEWS_MEASURED_IN_PARALLEL) {
        Some(workers) => {
            let rows = rows.clone();
            workers.map(len.div_ceil(VIEWS_MEASURED_PER_TASK), move |task| {
                let start = task * VIEWS_MEASURED_PER_TASK;
                measure(&rows, start..len.min(start + VIEWS_MEASURED_PER_TASK))
            })?
        }
        None => vec![measure(&rows, 0..len)],
    };
    let measures = || measures.iter().flatten();
    let reached: usize = measures().map(|measure| measure.bytes).sum();
    if reached >= limit {
        return Ok(None);
    }
    if reached == 0 && !measures().any(|measure| measure.has_stray_views) {
        let views = rows.chunks().map(|chunk| chunk.views.clone().into());
        return Ok(Some(vec![Source::chain(views)]));
    }
    let mut layout = PayloadLayout::new(&rows, span);
    for measure in measures() {
        layout.add(measure);
    }
    Ok(Some(layout.into_sources()))
}

fn measure(rows: &ChunkedViews, range: Range<usize>) -> Vec<GroupMeasure> {
    let mut spare = [0; VIEW_ROWS_PER_CHECKPOINT];
    let mut measures = Vec::with_capacity(range.len().div_ceil(VIEW_ROWS_PER_CHECKPOINT));
    for group in rows.groups(range) {
        let views = rows.views(&group, &mut spare);
        let bytes = views.iter().map(|&view| payload_len(view)).sum();
        measures.push(GroupMeasure {
            bytes,
            stretch: stretch_of(views, bytes),
            has_stray_views: views.as_ptr() != rows.raw_views_from(&group).as_ptr(),
            group,
        });
    }
    measures
}

/// Returns the start of the long strings, which have this many bytes, if they lie end to end.
fn stretch_of(views: &[u128], bytes: usize) -> Option<PayloadPosition> {
    let is_long = |view: &&u128| payload_len(**view) > 0;
    let (&first, &last) = (views.iter().find(is_long)?, views.iter().rfind(is_long)?);
    let start = PayloadPosition::of(first);
    // The two ends settle most groups of a filter without a pass.
    if PayloadPosition::of(last).after(payload_len(last)) != start.after(bytes) {
        return None;
    }
    // A view's upper half is its buffer and then its offset. No offset wraps, since the last one has not.
    let (mut expected, mut differences) = ((first >> 64) as u64, 0);
    for &view in views {
        let len = payload_len(view) as u64;
        differences |= select_unpredictable(len > 0, (view >> 64) as u64 ^ expected, 0);
        expected = expected.wrapping_add(len << 32);
    }
    (differences == 0).then_some(start)
}

/// Bytes of a compacted payload that already lie together in a buffer of the old one.
struct Stretch<'a> {
    to: PayloadPosition,
    buffer: &'a Buffer,
    range: Range<usize>,
}

/// The places of the groups in a compacted payload.
struct PayloadLayout<'a> {
    rows: &'a Arc<ChunkedViews>,
    span: usize,
    cursor: PayloadPosition,
    checkpoints: Vec<Checkpoint>,
    /// The lengths of the buffers before the cursor's.
    lens: Vec<usize>,
    /// The stretches that are long enough to send as they lie, and the latest, which may yet grow.
    stretches: Vec<Stretch<'a>>,
}

impl<'a> PayloadLayout<'a> {
    fn new(rows: &'a Arc<ChunkedViews>, span: usize) -> Self {
        Self {
            rows,
            span,
            cursor: PayloadPosition::default(),
            checkpoints: Vec::with_capacity(rows.len().div_ceil(VIEW_ROWS_PER_CHECKPOINT)),
            lens: Vec::new(),
            stretches: Vec::new(),
        }
    }

    fn add(&mut self, measure: &GroupMeasure) {
        let GroupMeasure { ref group, bytes, stretch, .. } = *measure;
        if self.cursor.offset + bytes > self.span {
            return self.add_across_buffers(group);
        }
        if let Some(from) = stretch {
            self.add_stretch(group.chunk, from, bytes);
        }
        self.checkpoints.push(Checkpoint { group: group.clone(), at: self.cursor, bytes });
        self.cursor.offset += bytes;
    }

    /// Cuts a group wherever a string starts a new buffer, so that no fill has to look for that.
    fn add_across_buffers(&mut self, group: &ViewGroup) {
        let mut spare = [0; VIEW_ROWS_PER_CHECKPOINT];
        for (row, &view) in group.rows.clone().zip(self.rows.views(group, &mut spare)) {
            let before = self.cursor;
            let bytes = payload_len(view);
            let at = self.cursor.place(bytes, self.span);
            if at != before {
                self.lens.push(before.offset);
            }
            match self.checkpoints.last_mut() {
                Some(last) if row > group.rows.start && at == before => {
                    last.group.rows.end += 1;
                    last.bytes += bytes;
                }
                _ => {
                    let group = ViewGroup { chunk: group.chunk, rows: row..row + 1 };
                    self.checkpoints.push(Checkpoint { group, at, bytes });
                }
            }
        }
    }

    fn add_stretch(&mut self, chunk: usize, from: PayloadPosition, len: usize) {
        let range = from.offset..from.offset + len;
        // Views that point outside their payload are left to the fill, which fails the upload.
        let buffer = self.rows.payload(chunk).get(from.buffer);
        let Some(buffer) = buffer.filter(|buffer| range.end <= buffer.len()) else { return };
        if let Some(last) = self.stretches.last_mut()
            && std::ptr::eq(last.buffer, buffer)
            && last.range.end == range.start
            && last.to.after(last.range.len()) == self.cursor
        {
            last.range.end = range.end;
        } else {
            self.drop_short_stretch();
            self.stretches.push(Stretch { to: self.cursor, buffer, range });
        }
    }

    fn drop_short_stretch(&mut self) {
        self.stretches.pop_if(|last| last.range.len() < MIN_VERBATIM_STRETCH);
    }

    fn into_sources(mut self) -> Vec<Source> {
        self.drop_short_stretch();
        let Self { rows, cursor, checkpoints, mut lens, stretches, .. } = self;
        lens.extend((cursor.offset > 0).then_some(cursor.offset));
        let compaction = Arc::new(Compaction { rows: rows.clone(), checkpoints });
        let gathered = |at: PayloadPosition, end: usize| {
            let part =
                || CompactPayload { compaction: compaction.clone(), at, len: end - at.offset };
            (at.offset < end).then(|| Source::Computed(Box::new(part())))
        };

        let mut sources = vec![Source::Computed(Box::new(CompactViews(compaction.clone())))];
        let mut stretches = stretches.into_iter().peekable();
        for (buffer, len) in lens.into_iter().enumerate() {
            let mut parts = Vec::new();
            let mut at = PayloadPosition { buffer, offset: 0 };
            while let Some(stretch) = stretches.next_if(|next| next.to.buffer == buffer) {
                let Stretch { to, buffer, range } = stretch;
                parts.extend(gathered(at, to.offset));
                parts.push(Source::Bytes(buffer.slice_with_length(range.start, range.len())));
                at = to.after(range.len());
            }
            parts.extend(gathered(at, len));
            sources.push(Source::chain(parts));
        }
        sources
    }
}
