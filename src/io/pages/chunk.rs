//! A column chunk whose pages are still in their file.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow_array::ArrayRef;

use crate::compute::pages::{PageShape, ValueFormat};
use crate::error::Result;

/// Reads one chunk's pages, by their indices. Any thread can read any of them.
pub(in crate::io) trait PageFile: Send + Sync {
    /// Fills `out` with the file's bytes from `offset` on.
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()>;

    /// Checks the checksums of these pages, given the file's bytes from the start of the first one on.
    fn verify(&self, pages: Range<usize>, bytes: &[u8]) -> Result<()>;

    /// Reads and verifies these pages, and decompresses them end to end into all of `out`.
    fn decompress(&self, pages: Range<usize>, out: &mut [u8]) -> Result<()>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::io) enum PageCodec {
    Uncompressed,
    /// The first `plain_len` bytes are levels that are not compressed.
    Snappy {
        plain_len: usize,
    },
    /// Only the cores decompress it.
    Other,
}

pub(in crate::io) struct FilePage {
    /// The page's bytes in the file, without its header.
    pub(in crate::io) body: Range<usize>,
    pub(in crate::io) has_checksum: bool,
    pub(in crate::io) codec: PageCodec,
    pub(in crate::io) shape: PageShape,
    /// The number of rows that begin in the chunk's earlier pages.
    pub(in crate::io) first_row: usize,
    /// An estimate of the bytes that the chunk's rows take once decoded, up to this page's and through them.
    pub(in crate::io) decoded: Range<usize>,
}

pub(in crate::io) struct EncodedChunk {
    pub(in crate::io) file: Arc<dyn PageFile>,
    pub(in crate::io) format: ValueFormat,
    /// A dictionary's page comes first, and has no rows.
    pub(in crate::io) pages: Vec<FilePage>,
    pub(in crate::io) has_dictionary: bool,
    /// For a column of categories, a row for each of the dictionary's entries. The host decodes those, so that
    /// they are merged as any upload's are.
    pub(in crate::io) categories: Option<ArrayRef>,
}

impl EncodedChunk {
    /// Returns the data pages that hold these rows.
    pub(super) fn pages_of(&self, rows: Range<usize>) -> Range<usize> {
        // A list may go on in the page in which the next row begins.
        let end = rows.end + usize::from(self.format.item_level > 0);
        self.page_of(rows.start)..self.pages.partition_point(|page| page.first_row < end)
    }

    fn page_of(&self, row: usize) -> usize {
        self.pages.partition_point(|page| page.first_row + page.shape.rows <= row)
    }

    fn decoded_before(&self, row: usize) -> f64 {
        match self.pages.get(self.page_of(row)) {
            Some(FilePage { decoded, first_row, shape, .. }) => {
                decoded.start as f64
                    + decoded.len() as f64 * (row - first_row) as f64 / shape.rows as f64
            }
            None => self.pages.last().map_or(0, |last| last.decoded.end) as f64,
        }
    }
}

/// Some rows of an [`EncodedChunk`].
#[derive(Clone)]
pub(in crate::io) struct Encoded {
    /// The first unit of a row group sets this, and so before any of the rows are handed out. It stays empty
    /// for a column of the type Null.
    pub(in crate::io) chunk: Arc<OnceLock<EncodedChunk>>,
    pub(in crate::io) first_row: usize,
}

impl Encoded {
    /// Estimates the bytes that this many rows take once they are decoded.
    pub(in crate::io) fn decoded_bytes(&self, rows: usize) -> f64 {
        let Some(chunk) = self.chunk.get() else { return 0.0 };
        chunk.decoded_before(self.first_row + rows) - chunk.decoded_before(self.first_row)
    }
}
