//! Decompressing pages. The `parquet` crate's codecs allocate whatever a page claims, and three of
//! them go on past it.

use std::io::{self, Read};

use parquet::basic::CompressionCodec;

use super::cursor::ByteCursor;
use super::header::{PageHeader, PageKind};
use crate::io::files::input::InputFile;
use crate::io::files::{FileResult, Problem};
use crate::tuning::parquet::BROTLI_BUFFER_BYTES;

// These are the most bytes that one compressed byte can expand to in each format.
const SNAPPY_RATIO: usize = 22;
const LZ4_RATIO: usize = 255;
const GZIP_RATIO: usize = 1032;
const ZSTD_RATIO: usize = 32_768;

pub(super) struct Decompressor {
    kind: CompressionCodec,
    /// A context is slow to make, so a chunk's pages share one.
    zstd: Option<zstd::bulk::Decompressor<'static>>,
}

impl Decompressor {
    pub(super) fn new(kind: CompressionCodec) -> Self {
        Self { kind, zstd: None }
    }

    pub(super) fn decompress(&mut self, header: &PageHeader, body: Vec<u8>) -> FileResult<Vec<u8>> {
        let levels_len = match header.kind {
            _ if self.kind == CompressionCodec::UNCOMPRESSED => return Ok(body),
            PageKind::DataV2 { is_compressed: false, .. } => return Ok(body),
            PageKind::DataV2 { repetition_len, definition_len, .. } => {
                repetition_len + definition_len
            }
            _ => 0,
        };
        let wrong_size = || Problem::corrupt("a page does not have the size that it claims");
        let (levels, compressed) = body.split_at_checked(levels_len).ok_or_else(wrong_size)?;
        let len = (header.uncompressed_len.checked_sub(levels_len))
            .filter(|&len| len <= compressed.len().saturating_mul(self.largest_ratio()))
            .ok_or_else(wrong_size)?;
        InputFile::check_size(header.uncompressed_len)?;

        let mut page = levels.to_vec();
        // A page of nulls may have no compressed bytes at all.
        if len > 0 {
            self.append(compressed, len, &mut page).map_err(|error| match error.kind() {
                io::ErrorKind::OutOfMemory => Problem::TooLarge(len),
                _ => Problem::corrupt(format!("a page cannot be decompressed: {error}")),
            })?;
        }
        if page.len() == header.uncompressed_len { Ok(page) } else { Err(wrong_size()) }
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
        match self.kind {
            CompressionCodec::SNAPPY => {
                fill(page, len, |out| Ok(snap::raw::Decoder::new().decompress(compressed, out)?))
            }
            CompressionCodec::GZIP => {
                read(flate2::bufread::MultiGzDecoder::new(compressed), len, page)
            }
            CompressionCodec::BROTLI => {
                read(brotli::Decompressor::new(compressed, BROTLI_BUFFER_BYTES), len, page)
            }
            CompressionCodec::ZSTD => {
                let context = match &mut self.zstd {
                    Some(context) => context,
                    none => none.insert(zstd::bulk::Decompressor::new()?),
                };
                let mut out = io::Cursor::new(page);
                out.set_position(start as u64);
                context.decompress_to_buffer(compressed, &mut out).map(drop)
            }
            CompressionCodec::LZ4_RAW => fill(page, len, |out| lz4_block(compressed, out)),
            // Writers have meant three formats by this one name.
            CompressionCodec::LZ4 if compressed.starts_with(b"\x04\x22\x4d\x18") => {
                read(lz4_flex::frame::FrameDecoder::new(compressed), len, page)
            }
            CompressionCodec::LZ4 => fill(page, len, |out| {
                hadoop_lz4(compressed, out).map_or_else(|| lz4_block(compressed, out), Ok)
            }),
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

/// Lets `write` fill up to `len` more bytes. `write` returns how many it wrote.
fn fill(
    page: &mut Vec<u8>,
    len: usize,
    write: impl FnOnce(&mut [u8]) -> io::Result<usize>,
) -> io::Result<()> {
    let start = page.len();
    page.resize(start + len, 0);
    let written = write(&mut page[start..])?;
    page.truncate(start + written);
    Ok(())
}

/// Reads one byte too many if there is one, so that the page's size shows the excess.
fn read(decoder: impl Read, len: usize, page: &mut Vec<u8>) -> io::Result<()> {
    decoder.take(len as u64 + 1).read_to_end(page).map(drop)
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
