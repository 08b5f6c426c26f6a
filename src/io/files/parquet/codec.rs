//! Decompressing pages. The `parquet` crate's codecs allocate whatever a page claims, and three of
//! them go on past it.

use std::io::{self, Read};

use parquet::basic::CompressionCodec;

use super::cursor::ByteCursor;
use super::header::{PageHeader, PageKind};
use crate::compute::pages::snappy_start;
use crate::io::files::input::InputFile;
use crate::io::files::{FileResult, Problem};
use crate::tuning::parquet::BROTLI_BUFFER_BYTES;

// These are the most bytes that one compressed byte can expand to in each format.
const SNAPPY_RATIO: usize = 22;
const LZ4_RATIO: usize = 255;
const GZIP_RATIO: usize = 1032;
const ZSTD_RATIO: usize = 32_768;

/// A block of Zstandard has at most this many bytes.
const ZSTD_BLOCK_BYTES: usize = 128 << 10;

pub(super) struct Decompressor {
    kind: CompressionCodec,
    /// A context is slow to make, so a chunk's pages share one.
    zstd: Option<zstd::bulk::Decompressor<'static>>,
}

impl Decompressor {
    pub(super) fn new(kind: CompressionCodec) -> Self {
        Self { kind, zstd: None }
    }

    pub(super) fn kind(&self) -> CompressionCodec {
        self.kind
    }

    /// Returns how many of a page's first bytes are levels that are not compressed, or `None` if nothing is.
    /// It refuses a page that claims a size that its bytes cannot give.
    pub(super) fn plain_len(&self, header: &PageHeader) -> FileResult<Option<usize>> {
        let plain_len = match header.kind {
            _ if self.kind == CompressionCodec::UNCOMPRESSED => return Ok(None),
            PageKind::DataV2 { is_compressed: false, .. } => return Ok(None),
            PageKind::DataV2 { repetition_len, definition_len, .. } => {
                repetition_len + definition_len
            }
            _ => 0,
        };
        let lens =
            [header.body.len(), header.uncompressed_len].map(|len| len.checked_sub(plain_len));
        match lens {
            [Some(compressed), Some(len)]
                if len <= compressed.saturating_mul(self.largest_ratio()) =>
            {
                InputFile::check_size(header.uncompressed_len).map(|_| Some(plain_len))
            }
            _ => Err(wrong_size()),
        }
    }

    pub(super) fn decompress(&mut self, header: &PageHeader, body: Vec<u8>) -> FileResult<Vec<u8>> {
        let Some(plain_len) = self.plain_len(header)? else { return Ok(body) };
        let (levels, compressed) = body.split_at(plain_len);
        let len = header.uncompressed_len - plain_len;
        let mut page = levels.to_vec();
        // A page of nulls may have no compressed bytes at all.
        if len > 0 {
            self.append(compressed, len, &mut page).map_err(|error| problem_of(error, len))?;
        }
        if page.len() == header.uncompressed_len { Ok(page) } else { Err(wrong_size()) }
    }

    /// Decompresses a page into the start of `out`, which must have room for it, and returns its length.
    pub(super) fn decompress_into(
        &mut self,
        header: &PageHeader,
        body: &[u8],
        out: &mut [u8],
    ) -> FileResult<usize> {
        let (plain_len, len) = match self.plain_len(header)? {
            Some(plain_len) => (plain_len, header.uncompressed_len),
            None => (body.len(), body.len()),
        };
        let (levels, values) = out[..len].split_at_mut(plain_len);
        levels.copy_from_slice(&body[..plain_len]);
        if values.is_empty() {
            return Ok(len);
        }
        let written =
            self.write(&body[plain_len..], values).map_err(|error| problem_of(error, len))?;
        if written == values.len() { Ok(len) } else { Err(wrong_size()) }
    }

    /// Returns the start of a page of version 1, as far as about `len` bytes of its body tell it. `read` gives the
    /// body's first bytes.
    pub(super) fn start_of(
        &mut self,
        header: &PageHeader,
        len: usize,
        read: impl FnOnce(usize) -> FileResult<Vec<u8>>,
    ) -> FileResult<Vec<u8>> {
        let some = len.min(header.body.len());
        match self.kind {
            CompressionCodec::UNCOMPRESSED => read(some),
            CompressionCodec::SNAPPY => Ok(snappy_start(&read(some)?, len)),
            CompressionCodec::ZSTD => {
                let mut start = Vec::new();
                // Nothing comes out before a whole block has gone in, and the stream is cut off on purpose.
                let body = read((len + ZSTD_BLOCK_BYTES).min(header.body.len()))?;
                let _ =
                    zstd::Decoder::with_buffer(&*body)?.take(len as u64).read_to_end(&mut start);
                Ok(start)
            }
            _ => self.decompress(header, read(header.body.len())?),
        }
    }

    /// Returns whether [`Self::start_of`] decompresses less than the whole page.
    pub(super) fn can_stop_early(&self) -> bool {
        use CompressionCodec as Codec;
        matches!(self.kind, Codec::UNCOMPRESSED | Codec::SNAPPY | Codec::ZSTD)
    }

    fn largest_ratio(&self) -> usize {
        match self.kind {
            CompressionCodec::SNAPPY => SNAPPY_RATIO,
            CompressionCodec::LZ4 | CompressionCodec::LZ4_RAW => LZ4_RATIO,
            CompressionCodec::GZIP => GZIP_RATIO,
            CompressionCodec::ZSTD => ZSTD_RATIO,
            _ => usize::MAX,
        }
    }

    /// Appends what should be `len` bytes. It stops soon after if there are more.
    fn append(&mut self, compressed: &[u8], len: usize, page: &mut Vec<u8>) -> io::Result<()> {
        let start = page.len();
        // Brotli has no useful largest ratio, so its page grows as the bytes come.
        page.try_reserve_exact(len.min(compressed.len().saturating_mul(ZSTD_RATIO)))?;
        if let Some(stream) = self.stream(compressed) {
            // One byte too many is read if there is one, so that the page's size shows the excess.
            return stream.take(len as u64 + 1).read_to_end(page).map(drop);
        }
        if self.kind == CompressionCodec::ZSTD {
            let mut out = io::Cursor::new(page);
            out.set_position(start as u64);
            return self.zstd()?.decompress_to_buffer(compressed, &mut out).map(drop);
        }
        page.resize(start + len, 0);
        let written = self.write(compressed, &mut page[start..])?;
        page.truncate(start + written);
        Ok(())
    }

    /// Decompresses into `out`, and returns the number of bytes. It fails or returns more if they do not fit.
    fn write(&mut self, compressed: &[u8], mut out: &mut [u8]) -> io::Result<usize> {
        if let Some(stream) = self.stream(compressed) {
            return Ok(io::copy(&mut stream.take(out.len() as u64 + 1), &mut out)? as usize);
        }
        match self.kind {
            CompressionCodec::SNAPPY => Ok(snap::raw::Decoder::new().decompress(compressed, out)?),
            CompressionCodec::ZSTD => self.zstd()?.decompress_to_buffer(compressed, out),
            CompressionCodec::LZ4_RAW => lz4_block(compressed, out),
            CompressionCodec::LZ4 => {
                hadoop_lz4(compressed, out).map_or_else(|| lz4_block(compressed, out), Ok)
            }
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Returns the decoder of a codec that is read as a stream.
    fn stream<'a>(&self, compressed: &'a [u8]) -> Option<Box<dyn Read + 'a>> {
        Some(match self.kind {
            CompressionCodec::GZIP => Box::new(flate2::bufread::MultiGzDecoder::new(compressed)),
            CompressionCodec::BROTLI => {
                Box::new(brotli::Decompressor::new(compressed, BROTLI_BUFFER_BYTES))
            }
            // Writers have meant three formats by this one name.
            CompressionCodec::LZ4 if compressed.starts_with(b"\x04\x22\x4d\x18") => {
                Box::new(lz4_flex::frame::FrameDecoder::new(compressed))
            }
            _ => return None,
        })
    }

    fn zstd(&mut self) -> io::Result<&mut zstd::bulk::Decompressor<'static>> {
        Ok(match &mut self.zstd {
            Some(context) => context,
            none => none.insert(zstd::bulk::Decompressor::new()?),
        })
    }
}

fn wrong_size() -> Problem {
    Problem::corrupt("a page does not have the size that it claims")
}

fn problem_of(error: io::Error, len: usize) -> Problem {
    match error.kind() {
        io::ErrorKind::OutOfMemory => Problem::TooLarge(len),
        _ => Problem::corrupt(format!("a page cannot be decompressed: {error}")),
    }
}

fn lz4_block(compressed: &[u8], out: &mut [u8]) -> io::Result<usize> {
    lz4_flex::block::decompress_into(compressed, out).map_err(io::Error::other)
}

/// Hadoop gives the size of a run of blocks, and then each block after its own compressed size.
fn hadoop_lz4(compressed: &[u8], out: &mut [u8]) -> Option<usize> {
    let size = |cursor: &mut ByteCursor| Some(u32::from_be_bytes(cursor.array().ok()?) as usize);
    let mut cursor = ByteCursor::new(compressed);
    let mut written = 0;
    while !cursor.rest().is_empty() {
        let end = written + size(&mut cursor)?;
        while written < end {
            let len = size(&mut cursor)?;
            written += lz4_block(cursor.take(len).ok()?, out.get_mut(written..end)?).ok()?;
        }
    }
    (written == out.len()).then_some(written)
}
