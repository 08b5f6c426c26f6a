//! Cutting and gathering chunks into the groups that become batches.

use std::collections::HashSet;
use std::sync::Arc;

use super::chunk::RowChunk;
use crate::error::Result;
use crate::system::descriptor_limit;
use crate::transfer::Dictionaries;
use crate::tuning::{BATCH_SIZE_TOLERANCE, DESCRIPTORS_PER_OPEN_FILE, MAX_OPEN_FILES};

/// Returns the most files that one stage of a load may keep open.
pub(super) fn max_open_files() -> usize {
    (descriptor_limit() / DESCRIPTORS_PER_OPEN_FILE).clamp(1, MAX_OPEN_FILES)
}

/// How large a batch is to be.
#[derive(Clone, Copy)]
pub(super) struct BatchSize {
    pub(super) bytes: usize,
    /// Whether the columns that go straight from their file into the ring count.
    pub(super) counts_stored: bool,
    /// Whether a batch may take rows of several chunks.
    pub(super) joins: bool,
    /// The columns that the device decodes fill a batch with this many bytes instead.
    pub(super) encoded_bytes: usize,
    /// A chunk with up to this many bytes of those is never cut.
    pub(super) uncut_encoded_bytes: usize,
}

impl BatchSize {
    pub(super) fn of(bytes: usize) -> Self {
        Self {
            bytes,
            counts_stored: true,
            joins: true,
            encoded_bytes: bytes,
            uncut_encoded_bytes: 0,
        }
    }

    pub(super) fn largest_encoded(&self) -> usize {
        self.encoded_bytes.max(self.uncut_encoded_bytes)
    }
}

/// An iterator over groups of chunks, each of about a batch's size and with at least one row.
pub(super) struct Groups<I> {
    chunks: I,
    size: BatchSize,
    max_files: usize,
    counted: Dictionaries,
    rest: Option<Result<SizedChunk>>,
}

/// A chunk, or what is left of one, with the size of its rows.
struct SizedChunk {
    chunk: RowChunk,
    /// The average size of a row over the whole chunk.
    row_bytes: f64,
    is_whole: bool,
}

impl<I> Groups<I> {
    pub(super) fn new(chunks: I, size: BatchSize) -> Self {
        Self {
            chunks,
            size,
            max_files: max_open_files(),
            counted: Dictionaries::default(),
            rest: None,
        }
    }

    fn bytes_of(&mut self, chunk: &RowChunk) -> f64 {
        let BatchSize { bytes, counts_stored, encoded_bytes, .. } = self.size;
        let decoded = chunk.decoded_bytes(&mut self.counted);
        decoded.saturating_add(chunk.unread_bytes(counts_stored)) as f64
            + chunk.encoded_bytes() * (bytes as f64 / encoded_bytes as f64)
    }

    fn measure(&mut self, chunk: RowChunk) -> SizedChunk {
        let row_bytes = self.bytes_of(&chunk) / chunk.rows.max(1) as f64;
        SizedChunk { chunk, row_bytes, is_whole: true }
    }

    fn stays_whole(&self, chunk: &RowChunk) -> bool {
        let BatchSize { bytes, counts_stored, uncut_encoded_bytes, .. } = self.size;
        (1.0..=uncut_encoded_bytes as f64).contains(&chunk.encoded_bytes())
            && chunk.unread_bytes(counts_stored) <= bytes
    }

    /// Returns how many of the first rows fit in `room` bytes, and the bytes that they take.
    fn rows_that_fit(&mut self, next: &SizedChunk, room: f64) -> (usize, f64) {
        let SizedChunk { chunk, row_bytes, is_whole } = next;
        let all = chunk.rows as f64 * row_bytes;
        if *is_whole && all > room && self.stays_whole(chunk) {
            // It is a batch of its own.
            return if room < self.size.bytes as f64 { (0, 0.0) } else { (chunk.rows, all) };
        }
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
        let mut fits = 0;
        let mut too_many = rows;
        while too_many - fits > 1 {
            let middle = fits.midpoint(too_many);
            if self.bytes_of(&chunk.slice(0..middle)) <= room {
                fits = middle;
            } else {
                too_many = middle;
            }
        }
        (fits, room)
    }
}

impl<I: Iterator<Item = Result<RowChunk>>> Iterator for Groups<I> {
    type Item = Result<Vec<RowChunk>>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut group = Vec::new();
        let mut room = self.size.bytes as f64;
        let mut files = HashSet::new();
        while let Some(next) =
            self.rest.take().or_else(|| Some(self.chunks.next()?.map(|chunk| self.measure(chunk))))
        {
            let next = match next {
                Ok(next) => next,
                Err(error) if group.is_empty() => return Some(Err(error)),
                // The rows before the error are handed out first.
                failure => {
                    self.rest = Some(failure);
                    break;
                }
            };
            let SizedChunk { chunk, row_bytes, .. } = &next;
            files.extend(chunk.file.as_ref().map(|file| Arc::as_ptr(file).addr()));
            let (rows, bytes) = if files.len() > self.max_files {
                (0, 0.0)
            } else {
                self.rows_that_fit(&next, room)
            };
            let taken = rows.max(usize::from(group.is_empty())).min(chunk.rows);
            room -= bytes.max(taken as f64 * row_bytes);
            if taken > 0 {
                group.push(chunk.slice(0..taken));
            }
            if taken < chunk.rows {
                let chunk = chunk.slice(taken..chunk.rows);
                let is_whole = next.is_whole && taken == 0;
                self.rest = Some(Ok(SizedChunk { chunk, is_whole, ..next }));
                break;
            }
            // The next chunk may be long in coming, so a finished group does not wait for it.
            if !group.is_empty() && (room < *row_bytes || !self.size.joins) {
                break;
            }
        }
        (!group.is_empty()).then_some(Ok(group))
    }
}
