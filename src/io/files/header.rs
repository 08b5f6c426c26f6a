//! What one file's headers say of the columns that are chosen.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_schema::{DataType, Field, SchemaRef};

use super::input::FileLocator;
use super::opening::OpenedFile;
use super::pandas::{NamedRange, PandasMetadata};
use super::pruning::FileBounds;
use super::schema::ColumnHeader;
use super::{FileResult, Problem};
use crate::column::check_nesting;
use crate::error::Error;
use crate::expr::Expr;
use crate::io::FileFormat;
use crate::io::loader::ScanOptions;

pub(super) struct FileHeader {
    pub(super) locator: FileLocator,
    pub(super) format: FileFormat,
    /// All the file's columns, whether or not they are chosen.
    pub(super) schema: SchemaRef,
    pub(super) row_groups: Vec<usize>,
    /// The largest [`FormatReader::chunk_rows`](super::FormatReader::chunk_rows) of the columns.
    pub(super) chunk_rows: (usize, usize),
    pub(super) columns: Vec<ColumnHeader>,
    pub(super) bounds: FileBounds,
    /// The name and the bytes of text of each column that has any text.
    pub(super) text_bytes: Vec<(String, usize)>,
    /// Whether none of the columns needs decoding.
    pub(super) is_stored: bool,
    pub(super) frame: Option<PandasMetadata>,
    /// The pandas RangeIndex that was added as the last column, if any.
    pub(super) range: Option<NamedRange>,
    pub(super) warning: Option<&'static str>,
}

impl FileHeader {
    /// Gathers what an opened file's headers say. A single file's metadata describes the whole
    /// dataset, so its RangeIndex needs a column only if that is asked for, if the filter names it,
    /// or if the range would not fit the chosen rows.
    pub(super) fn of(
        opened: &OpenedFile,
        scan: &ScanOptions,
        is_single_file: bool,
    ) -> FileResult<Self> {
        let OpenedFile { input, format, reader } = opened;
        let schema = reader.schema();
        let rows = reader.rows();
        let has_all_rows = scan.rows.start == 0 && scan.rows.end >= rows;
        let filtered = scan.filter.as_ref().map(Expr::column_names).unwrap_or_default();
        let has_filtered = filtered.iter().all(|name| schema.fields().find(name).is_some());
        let is_whole = is_single_file && has_all_rows && scan.columns.is_none() && has_filtered;
        let mut frame = (!is_whole).then(|| PandasMetadata::of(&schema)).flatten();
        let levels = frame.iter().flat_map(|it| &it.levels).filter(|_| scan.reads_index);
        let chosen: Option<HashSet<&String>> =
            scan.columns.as_ref().map(|names| names.iter().chain(levels).collect());
        let is_chosen = |name: &String| chosen.as_ref().is_none_or(|names| names.contains(name));

        let row_groups = reader.row_groups();
        let mut bounds = FileBounds::new();
        let mut columns = Vec::new();
        let mut text_bytes = Vec::new();
        let mut is_stored = true;
        let mut chunk_rows = (1, 0);
        let mut seen = HashSet::new();
        for (position, field) in schema.fields().iter().enumerate() {
            let name = field.name();
            if !is_chosen(name) {
                continue;
            }
            if chosen.is_some() && !seen.insert(name) {
                let error = Error::AmbiguousColumn { column: name.clone() };
                return Err(Problem::Mismatch(error.to_string()));
            }
            reader.check(position)?;
            check_nesting(field.data_type(), name)
                .map_err(|error| Problem::Unsupported(error.to_string()))?;
            columns.push(ColumnHeader {
                field: field.clone(),
                has_only_nulls: rows == 0 || !is_single_file && reader.has_only_nulls(position),
                dictionaries: reader.dictionaries(position)?,
                page_bytes: reader.page_bytes(position),
            });
            if filtered.binary_search(&name.as_str()).is_ok() {
                let of_groups = (0..row_groups.len()).map(|group| reader.bounds(position, group));
                bounds.insert(name.clone(), of_groups.collect());
            }
            let text = reader.text_bytes(position);
            if text > 0 {
                text_bytes.push((name.clone(), text));
            }
            is_stored &= reader.is_stored(position);
            chunk_rows = chunk_rows.max(reader.chunk_rows(position));
        }

        // A file that is one part of a frame may have the range of the whole.
        let is_column = |range: &NamedRange| {
            let is_wanted = if scan.reads_index { !is_single_file } else { is_chosen(&range.name) };
            range.len == rows && (is_wanted || filtered.contains(&range.name.as_str()))
        };
        let range = frame.as_ref().and_then(|frame| frame.range.clone()).filter(is_column);
        if let Some((frame, range)) = frame.as_mut().zip(range.as_ref()) {
            frame.store_range(&range.name);
            let field = Arc::new(Field::new(&range.name, DataType::Int64, true));
            columns.push(ColumnHeader {
                field,
                has_only_nulls: rows == 0,
                dictionaries: Vec::new(),
                page_bytes: None,
            });
            is_stored = false;
        }
        Ok(Self {
            locator: input.locator(),
            format: *format,
            schema,
            row_groups,
            chunk_rows,
            bounds,
            columns,
            text_bytes,
            is_stored,
            frame,
            range,
            warning: reader.warning(),
        })
    }
}
