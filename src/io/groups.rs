//! Cutting and gathering chunks into the groups that become batches.

use std::collections::HashSet;
use std::sync::Arc;

use super::chunk::RowChunk;
use crate::error::Result;
use crate::system::descriptor_limit;
use crate::transfer::Dictionaries;
use crate::tuning::{BATCH_SIZE_TOLERANCE, DESCRIPTORS_PER_OPEN_FILE, MAX_OPEN_FILES};

/// The most files that one stage of a load keeps open. A few stages do so at once, a file may take two
/// descriptors, and the application needs some too.
pub(super) fn max_open_files() -> usize {
    (descriptor_limit() / DESCRIPTORS_PER_OPEN_FILE).clamp(1, MAX_OPEN_FILES)
}

/// Gives groups of about `limit` bytes. A group has at least one row.
pub(super) struct Groups<I> {
    chunks: I,
    limit: usize,
    counts_stored: bool,
    joins: bool,
    max_files: usize,
    counted: Dictionaries,
    rest: Option<Result<SizedChunk>>,
}

/// A chunk, or what is left of one.
struct SizedChunk {
    chunk: RowChunk,
    /// The average over the whole chunk.
    row_bytes: f64,
    is_whole: bool,
}

impl<I> Groups<I> {
    pub(super) fn new(chunks: I, limit: usize, counts_stored: bool) -> Self {
        let (counted, max_files) = (Dictionaries::default(), max_open_files());
        Self { chunks, limit, counts_stored, joins: true, max_files, counted, rest: None }
    }

    /// Whether a group may take rows of several chunks.
    pub(super) fn joining(self, joins: bool) -> Self {
        Self { joins, ..self }
    }

    fn bytes_of(&mut self, chunk: &RowChunk) -> f64 {
        let decoded = chunk.decoded_bytes(&mut self.counted);
        decoded.saturating_add(chunk.unread_bytes(self.counts_stored)) as f64
    }

    fn measure(&mut self, chunk: RowChunk) -> SizedChunk {
        let row_bytes = self.bytes_of(&chunk) / chunk.rows.max(1) as f64;
        SizedChunk { chunk, row_bytes, is_whole: true }
    }

    /// How many of the first rows fit the room, and what they take of it.
    fn fitting(&mut self, next: &SizedChunk, room: f64) -> (usize, f64) {
        let SizedChunk { chunk, row_bytes, is_whole } = next;
        let rows = match row_bytes {
            0.0 => chunk.rows,
            _ => ((room / row_bytes) as usize).min(chunk.rows),
        };
        let expected = rows as f64 * row_bytes;
        if rows == 0 || (*is_whole && rows == chunk.rows) {
            return (rows, expected);
        }
        // Long rows may lie together, so that a part is far larger than the average says.
        let bytes = self.bytes_of(&chunk.slice(0..rows));
        if bytes <= room * BATCH_SIZE_TOLERANCE {
            return (rows, bytes.max(expected));
        }
        let (mut fits, mut too_many) = (0, rows);
        while too_many - fits > 1 {
            let middle = fits.midpoint(too_many);
            match self.bytes_of(&chunk.slice(0..middle)) <= room {
                true => fits = middle,
                false => too_many = middle,
            }
        }
        (fits, room)
    }
}

impl<I: Iterator<Item = Result<RowChunk>>> Iterator for Groups<I> {
    type Item = Result<Vec<RowChunk>>;

    fn next(&mut self) -> Option<Self::Item> {
        let (mut group, mut room) = (Vec::new(), self.limit as f64);
        let mut files = HashSet::new();
        while let Some(next) =
            self.rest.take().or_else(|| Some(self.chunks.next()?.map(|chunk| self.measure(chunk))))
        {
            let next = match next {
                Ok(next) => next,
                Err(error) if group.is_empty() => return Some(Err(error)),
                // The rows before it come first.
                failure => {
                    self.rest = Some(failure);
                    break;
                }
            };
            let SizedChunk { chunk, row_bytes, .. } = &next;
            files.extend(chunk.file.as_ref().map(|file| Arc::as_ptr(file).addr()));
            let (rows, bytes) = match files.len() > self.max_files {
                true => (0, 0.0),
                false => self.fitting(&next, room),
            };
            let taken = rows.max(usize::from(group.is_empty())).min(chunk.rows);
            room -= bytes.max(taken as f64 * row_bytes);
            group.extend((taken > 0).then(|| chunk.slice(0..taken)));
            if taken < chunk.rows {
                let (chunk, is_whole) =
                    (chunk.slice(taken..chunk.rows), next.is_whole && taken == 0);
                self.rest = Some(Ok(SizedChunk { chunk, is_whole, ..next }));
                break;
            }
            // The next chunk may be long in coming, so a finished group does not wait for it.
            if !group.is_empty() && (room < *row_bytes || !self.joins) {
                break;
            }
        }
        (!group.is_empty()).then_some(Ok(group))
    }
}
