//! What the headers of a chunk's pages tell about its dictionary.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState};

use super::codec::Decompressor;
use super::cursor::ByteCursor;
use super::footer::{Footer, is_all_dictionary_encoded, is_dictionary};
use super::header::PageKind;
use crate::io::files::FileResult;
use crate::io::files::reader::DictionarySize;
use crate::tuning::parquet::{MAX_MEASURED_PAGE_BYTES, MAX_TEXT_UNDERESTIMATE};

/// Returns the dictionaries of a leaf's column chunks, and the most values that one chunk has. The
/// values outside a chunk's dictionary count as a second dictionary.
pub(super) fn sizes(footer: &Footer, leaf: usize) -> FileResult<(Vec<DictionarySize>, usize)> {
    let mut sizes = Vec::new();
    let mut most = 0;
    for group in footer.nonempty_groups() {
        let mut headers = footer.headers(group, leaf)?;
        let is_all_keys = is_all_dictionary_encoded(footer.chunk(group, leaf)) == Some(true);
        let mut inside = 0;
        let mut outside = 0;
        while let Some(header) = headers.next()? {
            if header.kind == PageKind::Dictionary {
                let hasher = BuildHasherDefault::<DefaultHasher>::default();
                let fingerprint = hasher.hash_one(headers.body(&header)?);
                sizes.push(DictionarySize { fingerprint, len: header.values });
                inside += header.values;
                if is_all_keys {
                    break;
                }
            } else if !is_dictionary(header.encoding) {
                outside += header.values;
            }
        }
        if outside > 0 {
            // These values have not been read, so they must be taken to equal no others.
            let fingerprint = RandomState::new().hash_one(group);
            sizes.push(DictionarySize { fingerprint, len: outside });
        }
        most = most.max(inside + outside);
    }
    Ok((sizes, most))
}

/// Estimates the bytes of text that a chunk's keys expand to. The longest entry of its dictionary
/// may be the most frequent, so each key counts for the average entry, or for a share of the
/// longest if that is more.
pub(super) fn text_of_keys(footer: &Footer, group: usize, leaf: usize) -> FileResult<usize> {
    let mut headers = footer.headers(group, leaf)?;
    let values = headers.values_left();
    let Some(header) = headers.next()?.filter(|it| it.kind == PageKind::Dictionary) else {
        return Ok(0);
    };
    let mut entry_bytes = header.uncompressed_len.checked_div(header.values).unwrap_or(0);
    if header.uncompressed_len <= MAX_MEASURED_PAGE_BYTES {
        let mut codec = Decompressor::new(footer.chunk(group, leaf).compression_codec());
        let page = codec.decompress(&header, headers.body(&header)?)?;
        let mut entries = ByteCursor::new(&page);
        while let Ok(entry) = entries.length_prefixed() {
            entry_bytes = entry_bytes.max(entry.len() / MAX_TEXT_UNDERESTIMATE);
        }
    }
    Ok(values.saturating_mul(entry_bytes))
}
