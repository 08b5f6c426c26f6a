//! A file's footer, and where it says that each column chunk lies.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use parquet::basic::{CompressionCodec, Encoding};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, ParquetMetaDataReader};

use super::header::PageHeaders;
use super::survey::FooterSurvey;
use crate::column::MAX_NESTING;
use crate::io::files::format::PARQUET_MAGIC;
use crate::io::files::input::InputFile;
use crate::io::files::{FileResult, Problem};

/// Parquet spends up to two levels on one of Arrow's.
const MAX_DEPTH: usize = 2 * MAX_NESTING;

pub(super) struct Footer {
    pub(super) input: Arc<InputFile>,
    pub(super) metadata: ParquetMetaData,
    pub(super) rows: usize,
    /// An estimate of the memory that the footer and its columns take.
    pub(super) parsed_bytes: usize,
    encrypted_leaves: HashSet<usize>,
}

impl Footer {
    pub(super) fn read(input: &Arc<InputFile>) -> FileResult<Self> {
        let bytes = input.read(footer_range(input)?)?;
        let survey = FooterSurvey::of(&bytes, MAX_DEPTH).map_err(|it| it.within("its footer"))?;
        if survey.depth > MAX_DEPTH {
            return Err(Problem::too_deep());
        }
        InputFile::check_size(survey.parsed_bytes)?;
        let metadata = ParquetMetaDataReader::decode_metadata(&bytes)?;
        let rows = count_rows(&metadata)?;
        let FooterSurvey { parsed_bytes, encrypted_leaves, .. } = survey;
        Ok(Self { input: input.clone(), metadata, rows, parsed_bytes, encrypted_leaves })
    }

    /// Lets go of the file, and returns a function that makes the footer again for the same file.
    pub(super) fn close(self) -> impl FnOnce(Arc<InputFile>) -> Self {
        let Self { metadata, rows, parsed_bytes, encrypted_leaves, .. } = self;
        move |input| Self { input, metadata, rows, parsed_bytes, encrypted_leaves }
    }

    /// Returns the value of a key of the file's metadata. A key may have no value, and then gives
    /// "".
    pub(super) fn value_of(&self, key: &str) -> Option<&str> {
        let pairs = self.metadata.file_metadata().key_value_metadata()?;
        let pair = pairs.iter().rfind(|pair| pair.key == key)?;
        Some(pair.value.as_deref().unwrap_or_default())
    }

    pub(super) fn rows_in(&self, group: usize) -> usize {
        self.metadata.row_group(group).num_rows() as usize
    }

    pub(super) fn chunk(&self, group: usize, leaf: usize) -> &ColumnChunkMetaData {
        self.metadata.row_group(group).column(leaf)
    }

    /// Returns the row groups that have rows. The chunks of the others are never read.
    pub(super) fn nonempty_groups(&self) -> impl Iterator<Item = usize> {
        (0..self.metadata.num_row_groups()).filter(|&group| self.rows_in(group) > 0)
    }

    /// Returns the headers of a chunk's pages, or why the chunk cannot be read. This reads nothing
    /// yet.
    pub(super) fn headers(&self, group: usize, leaf: usize) -> FileResult<PageHeaders> {
        let chunk = self.chunk(group, leaf);
        let unsupported = |what: &str| {
            Err(Problem::Unsupported(format!("the column {} {what}", chunk.column_path())))
        };
        if self.encrypted_leaves.contains(&leaf) {
            return unsupported("is encrypted; decrypt the file first");
        }
        if chunk.compression_codec() == CompressionCodec::LZO {
            return unsupported("is compressed with LZO; write it again with another codec");
        }
        if chunk.file_path().is_some_and(|path| !path.is_empty()) {
            return unsupported("lies in other files, which this one only lists; load those");
        }
        let Some(bytes) = chunk_range(chunk).filter(|it| it.end <= self.input.len) else {
            let name = chunk.column_path();
            return Err(Problem::corrupt(format!("the column {name} lies outside the file")));
        };
        let values = match chunk.column_descr().max_rep_level() {
            0 => self.rows_in(group),
            _ => chunk.num_values().max(0) as usize,
        };
        Ok(PageHeaders::new(self.input.clone(), bytes, values))
    }
}

pub(super) fn is_dictionary(encoding: Encoding) -> bool {
    matches!(encoding, Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY)
}

/// Returns whether all of a chunk's values are keys into its dictionary page, if the footer tells.
pub(super) fn is_all_dictionary_encoded(chunk: &ColumnChunkMetaData) -> Option<bool> {
    match chunk.page_encoding_stats_mask() {
        Some(of_data_pages) => Some(of_data_pages.encodings().all(is_dictionary)),
        None if chunk.encodings().any(is_dictionary) => None,
        None => Some(false),
    }
}

/// A file ends with its footer, the footer's length, and the signature.
fn footer_range(input: &InputFile) -> FileResult<Range<usize>> {
    const TAIL_BYTES: usize = size_of::<u32>() + PARQUET_MAGIC.len();
    let missing = || Problem::CutOff("a Parquet file ends with a footer, and this has none".into());
    let end = input.len.checked_sub(TAIL_BYTES).ok_or_else(missing)?;
    let tail = input.read(end..input.len)?;
    let Some((len, PARQUET_MAGIC)) = tail.split_first_chunk() else { return Err(missing()) };
    match end.checked_sub(u32::from_le_bytes(*len) as usize) {
        Some(start) => Ok(start..end),
        None => Err(Problem::corrupt("its footer claims to be longer than the file")),
    }
}

fn chunk_range(chunk: &ColumnChunkMetaData) -> Option<Range<usize>> {
    // Some writers give a chunk without a dictionary the offset zero for it.
    let dictionary = chunk.dictionary_page_offset().filter(|&offset| offset != 0);
    let start = usize::try_from(dictionary.unwrap_or(chunk.data_page_offset())).ok()?;
    Some(start..start.checked_add(chunk.compressed_size().try_into().ok()?)?)
}

fn count_rows(metadata: &ParquetMetaData) -> FileResult<usize> {
    let promised = metadata.file_metadata().num_rows();
    let mut groups = metadata.row_groups().iter();
    let counted = groups
        .try_fold(0_i64, |rows, it| rows.checked_add(it.num_rows()).filter(|&all| all >= rows));
    // Early writers left the file's own count at zero.
    match counted.filter(|&counted| counted == promised || promised == 0) {
        Some(rows) => Ok(rows as usize),
        None => Err(Problem::corrupt(format!(
            "its footer counts {promised} rows, and its row groups do not"
        ))),
    }
}
