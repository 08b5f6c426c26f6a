//! The bytes that a batch's pages take on the link, which the workers read or decompress straight into the ring.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::chunk::{EncodedChunk, FilePage, PageCodec};
use crate::compute::pages::{SentPage, refusal};
use crate::error::Result;
use crate::io::upload::ReadError;
use crate::memory::padded;
use crate::system::Workers;
use crate::transfer::Computed;
use crate::tuning::pages::{DECOMPRESSED_CHUNK_BYTES, MAX_LONG_SEGMENT_BYTES};

/// Neighbouring pages of one chunk, which are read together.
struct Segment {
    chunk: Arc<OnceLock<EncodedChunk>>,
    pages: Range<usize>,
    /// Whether a core decompresses the pages. Otherwise they go as they lie, with the headers between them.
    is_decompressed: bool,
    /// Its place among the sent bytes.
    bytes: Range<usize>,
    /// The bytes of a segment that can be made only whole, and that no slot takes whole.
    whole: OnceLock<Vec<u8>>,
}

impl Segment {
    fn chunk(&self) -> &EncodedChunk {
        self.chunk.get().expect("a segment has pages")
    }

    fn pages(&self) -> &[FilePage] {
        &self.chunk().pages[self.pages.clone()]
    }

    fn can_be_cut(&self) -> bool {
        !self.is_decompressed && !self.pages().iter().any(|page| page.has_checksum)
    }

    /// Returns the length that the segment would have with the next page, if that may join it.
    fn len_with(&self, page: &FilePage) -> Option<usize> {
        if self.is_decompressed {
            return Some(self.bytes.len() + page.shape.len);
        }
        (page.codec != PageCodec::Other).then(|| page.body.end - self.pages()[0].body.start)
    }

    /// Writes the bytes from `start` on. Unless it [can be cut](Self::can_be_cut), those must be all.
    fn read(&self, start: usize, out: &mut [u8]) -> Result<()> {
        let file = &self.chunk().file;
        if self.is_decompressed {
            return file.decompress(self.pages.clone(), out);
        }
        file.read(self.pages()[0].body.start + start, out)?;
        if self.can_be_cut() { Ok(()) } else { file.verify(self.pages.clone(), out) }
    }

    /// Returns the memory that [`Self::whole`] takes, with the compressed pages.
    fn held_bytes(&self) -> usize {
        let compressed = self.pages().iter().filter(|_| self.is_decompressed);
        self.bytes.len() + compressed.map(|page| page.body.len()).sum::<usize>()
    }

    fn whole(&self, failure: &ReadError) -> &[u8] {
        self.whole.get_or_init(|| {
            let mut bytes = vec![0; self.bytes.len()];
            if let Err(error) = self.read(0, &mut bytes) {
                let _ = failure.set(error);
            }
            bytes
        })
    }
}

/// Lays a batch's pages out, in the order in which they are added.
pub(super) struct PageLayout {
    segments: Vec<Segment>,
    /// A segment takes more pages only up to this length.
    segment_len: usize,
    /// The share of Snappy's segments that the cores take, and how far they have fallen behind it.
    core_share: f64,
    owed_to_cores: f64,
}

impl PageLayout {
    pub(super) fn new(segment_len: usize, core_share: f64) -> Self {
        Self { segments: Vec::new(), segment_len, core_share, owed_to_cores: 0.0 }
    }

    /// Gives the page at `index` of a chunk its place.
    pub(super) fn add(
        &mut self,
        chunk: &Arc<OnceLock<EncodedChunk>>,
        index: usize,
        page: &FilePage,
    ) -> SentPage {
        let last = self
            .segments
            .last()
            .filter(|it| Arc::ptr_eq(&it.chunk, chunk) && it.pages.end == index);
        let joined_len =
            last.and_then(|it| it.len_with(page)).filter(|&len| len <= self.segment_len);
        let len = joined_len.unwrap_or_else(|| self.start_segment(chunk, index, page));
        let segment = self.segments.last_mut().expect("there is a segment by now");
        segment.pages.end += 1;
        segment.bytes.end = segment.bytes.start + len;
        let end = segment.bytes.end;
        match page.codec {
            _ if segment.is_decompressed => SentPage::Decompressed { start: end - page.shape.len },
            PageCodec::Snappy { plain_len } => {
                SentPage::Snappy { bytes: end - page.body.len()..end, plain_len }
            }
            _ => SentPage::Decompressed { start: end - page.body.len() },
        }
    }

    /// Adds an empty segment, and returns the length that its first page will give it.
    fn start_segment(
        &mut self,
        chunk: &Arc<OnceLock<EncodedChunk>>,
        index: usize,
        page: &FilePage,
    ) -> usize {
        let is_decompressed = match page.codec {
            PageCodec::Uncompressed => false,
            PageCodec::Other => true,
            PageCodec::Snappy { .. } => {
                let owed = self.owed_to_cores + self.core_share;
                self.owed_to_cores = owed.fract();
                owed >= 1.0
            }
        };
        let start = self.end();
        let (pages, bytes) = (index..index, start..start);
        self.segments.push(Segment {
            chunk: chunk.clone(),
            pages,
            is_decompressed,
            bytes,
            whole: OnceLock::new(),
        });
        if is_decompressed { page.shape.len } else { page.body.len() }
    }

    /// Returns the first free place after the pages.
    pub(super) fn end(&self) -> usize {
        self.segments.last().map_or(0, |last| padded(last.bytes.end))
    }

    /// Returns the pages' bytes, and then from [`Self::end`] on these tables.
    pub(super) fn into_source(self, tables: Vec<u8>, failure: ReadError) -> PageSource {
        let tables_start = self.end();
        let is_slow = self.segments.iter().any(|segment| segment.is_decompressed);
        let longest_chunk = if is_slow { DECOMPRESSED_CHUNK_BYTES } else { usize::MAX };
        PageSource(Arc::new(PageBytes {
            segments: self.segments,
            tables_start,
            tables,
            longest_chunk,
            failure,
        }))
    }
}

pub(super) struct PageSource(Arc<PageBytes>);

struct PageBytes {
    segments: Vec<Segment>,
    tables_start: usize,
    tables: Vec<u8>,
    longest_chunk: usize,
    failure: ReadError,
}

impl PageSource {
    /// Has workers make the segments that outgrow a slot. Otherwise the workers with each part of such a segment
    /// would all wait for the one that makes it. It refuses segments that would take too much memory.
    pub(super) fn start_long_segments(&self, slot_len: usize, workers: &Workers) -> Result<()> {
        let segments = self.0.segments.iter().enumerate();
        let long = segments.filter(|(_, it)| it.bytes.len() > slot_len && !it.can_be_cut());
        let held: usize = long.clone().map(|(_, segment)| segment.held_bytes()).sum();
        if held > MAX_LONG_SEGMENT_BYTES {
            return Err(refusal("a batch's pages take too much host memory"));
        }
        for (index, _) in long {
            let source = Arc::downgrade(&self.0);
            workers.spawn(move || {
                if let Some(source) = source.upgrade() {
                    source.segments[index].whole(&source.failure);
                }
            });
        }
        Ok(())
    }
}

impl Computed for PageSource {
    fn len(&self) -> usize {
        self.0.tables_start + self.0.tables.len()
    }

    /// The padding between segments is left as it is, since no kernel uses it and no column keeps it.
    fn fill(&self, start: usize, out: &mut [u8]) {
        let PageBytes { segments, tables_start, tables, failure, .. } = &*self.0;
        let end = start + out.len();
        let first = segments.partition_point(|segment| segment.bytes.end <= start);
        for segment in segments[first..].iter().take_while(|segment| segment.bytes.start < end) {
            let bytes = segment.bytes.start.max(start)..segment.bytes.end.min(end);
            let skipped = bytes.start - segment.bytes.start;
            let part = &mut out[bytes.start - start..bytes.end - start];
            if failure.get().is_some() {
                break;
            } else if bytes != segment.bytes && !segment.can_be_cut() {
                part.copy_from_slice(&segment.whole(failure)[skipped..][..bytes.len()]);
            } else if let Err(error) = segment.read(skipped, part) {
                let _ = failure.set(error);
            }
        }
        if end > *tables_start {
            let first = start.max(*tables_start);
            out[first - start..].copy_from_slice(&tables[first - tables_start..end - tables_start]);
        }
    }

    fn chunk_end(&self, start: usize, wanted: usize, most: usize) -> usize {
        let segments = &self.0.segments;
        let end = start + wanted.min(self.0.longest_chunk);
        match segments.get(segments.partition_point(|segment| segment.bytes.end <= end)) {
            Some(cut) if cut.bytes.start < end && !cut.can_be_cut() => {
                let (before, after) = (cut.bytes.start, padded(cut.bytes.end));
                if after <= start + most {
                    after
                } else if before > start {
                    before
                } else {
                    start + most
                }
            }
            _ => end,
        }
    }
}
