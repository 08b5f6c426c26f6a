//! Parquet files. On the host, each column of each row group is decoded on a thread of its own. For the
//! columns that [`value_format`] leaves to the device, [`encoded`] only reads the pages' headers.
//!
//! The `parquet` crate parses the footer and decodes the values. It trusts the counts that it finds, so
//! [`survey`] checks the footer first, and [`pages`] reads, decompresses and checks each page for it.
//! [`mod@column`] decides each column's type, and [`convert`] makes the values that the crate would change.

mod check;
mod checker;
mod codec;
mod column;
mod convert;
mod cursor;
mod decoder;
mod dictionaries;
mod encoded;
mod encodings;
mod footer;
mod header;
mod hints;
mod leaves;
mod pages;
mod spark;
mod statistics;
mod survey;
mod thrift;
mod types;
mod value_format;

use std::iter;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow_schema::{DataType, SchemaRef};
use parking_lot::Mutex;
use parquet::errors::ParquetError;

use self::column::{FileColumns, Leaf, ParquetColumn, TextCopying, columns_of};
use self::decoder::{ColumnDecoder, RowGroupCuts};
use self::footer::{Footer, is_dictionary};
use self::pages::DecodeProgress;
use super::input::InputFile;
use super::reader::{
    ClosedReader, DictionarySize, FileUnits, FormatReader, RowRanges, by_row_group,
};
use super::{FileResult, Problem};
use crate::expr::ColumnBounds;
use crate::io::chunk::{ChunkColumn, DecodeTask, DecodeUnit, Effort, RowChunk};
use crate::io::dataset::least_bytes;
use crate::io::loader::ScanOptions;
use crate::io::pages::{Encoded, EncodedChunk};
use crate::system::cut;
use crate::tuning::parquet::{
    CHUNK_BYTES, HEADER_TASK_BYTES, MAX_CHUNK_ROWS, MIN_UNITS_PER_WINDOW, UNIT_BYTES,
};

pub(super) struct Parquet {
    footer: Footer,
    schema: SchemaRef,
    /// The column of each field, or why it cannot be read.
    columns: Arc<[Result<ParquetColumn, String>]>,
    /// Whether each column is left to the device.
    is_encoded: Vec<bool>,
}

/// How some neighbouring columns of a row group are read.
enum ColumnRun {
    Decoded(Arc<Mutex<ColumnDecoder>>),
    Encoded(Vec<(usize, Arc<OnceLock<EncodedChunk>>)>),
}

impl Parquet {
    pub(super) fn open(input: &Arc<InputFile>, scan: &ScanOptions) -> FileResult<Self> {
        let footer = Footer::read(input)?;
        let FileColumns { schema, columns } = columns_of(&footer, scan)?;
        Ok(Self { footer, schema, is_encoded: vec![false; columns.len()], columns })
    }

    fn column(&self, column: usize) -> FileResult<&ParquetColumn> {
        self.columns[column].as_ref().map_err(|reason| Problem::Unsupported(reason.clone()))
    }

    /// Returns the only leaf of a column that is not nested.
    fn flat_leaf(&self, column: usize) -> Option<&Leaf> {
        let column = self.columns[column].as_ref().ok()?;
        column.leaves.first().filter(|_| !column.field.data_type().is_nested())
    }

    /// Estimates the bytes that a column of a row group takes once it is decoded.
    fn decoded_bytes(&self, group: usize, column: usize) -> FileResult<usize> {
        let column = self.column(column)?;
        let data_type = column.field.data_type();
        let mut bytes = least_bytes(data_type, self.footer.rows_in(group));
        for leaf in column.leaves.iter().filter(|_| !data_type.is_primitive()) {
            let chunk = self.footer.chunk(group, leaf.position);
            let told = chunk.unencoded_byte_array_data_bytes();
            let items = if data_type.is_nested() { chunk.num_values() } else { 0 };
            let width = i64::from(leaf.descriptor.type_length()).max(8);
            let text = told.unwrap_or(chunk.uncompressed_size());
            bytes = bytes
                .saturating_add(text.saturating_add(items.saturating_mul(width)).max(0) as usize);
            if told.is_none()
                && leaf.text == TextCopying::Copied
                && chunk.encodings().any(is_dictionary)
            {
                let hidden = dictionaries::text_of_keys(&self.footer, group, leaf.position)?;
                bytes = bytes.saturating_add(hidden);
            }
        }
        Ok(bytes)
    }

    fn units_of(
        self: &Arc<Self>,
        columns: &[usize],
        group: usize,
        wanted: Range<usize>,
        window: usize,
    ) -> FileResult<FileUnits> {
        let mut bytes = 0_usize;
        for &column in columns.iter().filter(|&&column| !self.is_encoded[column]) {
            bytes = bytes.saturating_add(self.decoded_bytes(group, column)?);
        }
        let row_bytes = bytes.div_ceil(self.footer.rows_in(group)).max(1);
        let chunk_rows = (CHUNK_BYTES / row_bytes).clamp(1, MAX_CHUNK_ROWS);
        let unit_rows = if wanted.len() <= window / MIN_UNITS_PER_WINDOW / row_bytes {
            usize::MAX
        } else {
            (UNIT_BYTES / row_bytes / chunk_rows).max(1) * chunk_rows
        };
        if !columns.is_empty() && columns.iter().all(|&column| self.is_encoded[column]) {
            return Ok(Box::new(iter::once(Ok(self.encoded_unit(columns, group, wanted, window)))));
        }
        let units = cut(0..wanted.len(), unit_rows);
        let cuts = RowGroupCuts { group, wanted, chunk_rows, unit_rows };
        let runs = self.runs_of(columns, &cuts);
        let file = self.clone();
        Ok(Box::new(units.map(move |rows| {
            let tasks = runs.iter().map(|run| file.task(run, &cuts, rows.clone())).collect();
            Ok(DecodeUnit::new(tasks, 0..rows.len(), rows.len().saturating_mul(row_bytes)))
        })))
    }

    /// Returns the one unit of a row group whose columns are all left to the device. Pages take no memory while
    /// they wait, so they need no cuts. They count towards the window only so that the first batch does not wait
    /// for all the file's headers.
    fn encoded_unit(
        self: &Arc<Self>,
        columns: &[usize],
        group: usize,
        wanted: Range<usize>,
        window: usize,
    ) -> DecodeUnit {
        let rows = 0..wanted.len();
        let cuts = RowGroupCuts { group, wanted, chunk_rows: usize::MAX, unit_rows: usize::MAX };
        let tasks = self
            .runs_of(columns, &cuts)
            .iter()
            .map(|run| self.task(run, &cuts, rows.clone()))
            .collect();
        let bytes = columns
            .iter()
            .map(|&column| self.stored_bytes(group, column))
            .fold(0, usize::saturating_add);
        let has_lists =
            columns.iter().any(|&column| self.schema.field(column).data_type().is_nested());
        let effort = if has_lists { Effort::Decoding } else { Effort::Headers };
        DecodeUnit {
            effort,
            ..DecodeUnit::new(tasks, rows, bytes.min(window / MIN_UNITS_PER_WINDOW))
        }
    }

    /// Returns the bytes that a column's first leaf takes in the file.
    fn stored_bytes(&self, group: usize, column: usize) -> usize {
        let leaf = self.columns[column].iter().flat_map(|column| &column.leaves).next();
        leaf.map_or(0, |leaf| {
            self.footer.chunk(group, leaf.position).compressed_size().max(0) as usize
        })
    }

    /// Gives each of the host's columns a run of its own, and gathers the device's small ones.
    fn runs_of(self: &Arc<Self>, columns: &[usize], cuts: &RowGroupCuts) -> Vec<ColumnRun> {
        let group_bytes = Arc::default();
        let mut runs = Vec::new();
        let mut run_bytes = 0_usize;
        for &column in columns {
            if !self.is_encoded[column] {
                let progress = DecodeProgress::new(Arc::clone(&group_bytes));
                let decoder = ColumnDecoder::new(self.clone(), column, cuts.clone(), progress);
                runs.push(ColumnRun::Decoded(Arc::new(Mutex::new(decoder))));
                continue;
            }
            let bytes = self.stored_bytes(cuts.group, column);
            run_bytes = run_bytes.saturating_add(bytes);
            match runs.last_mut() {
                Some(ColumnRun::Encoded(chunks)) if run_bytes <= HEADER_TASK_BYTES => {
                    chunks.push((column, Arc::default()))
                }
                _ => {
                    runs.push(ColumnRun::Encoded(vec![(column, Arc::default())]));
                    run_bytes = bytes;
                }
            }
        }
        runs
    }

    /// Returns the task that reads a unit of some columns. `rows` count among the wanted ones.
    fn task(
        self: &Arc<Self>,
        run: &ColumnRun,
        cuts: &RowGroupCuts,
        rows: Range<usize>,
    ) -> DecodeTask {
        let input = &self.footer.input;
        let chunks = match run {
            ColumnRun::Encoded(chunks) => chunks.clone(),
            ColumnRun::Decoded(decoder) => {
                let decoder = decoder.clone();
                return input.task(1, move |_| decoder.lock().unit_at(rows.start));
            }
        };
        let (file, cuts) = (self.clone(), cuts.clone());
        input.task(chunks.len(), move |_| {
            // Later units share what the first has read. They need not wait for it, since units are handed out in order.
            if rows.start == 0 {
                for (column, chunk) in &chunks {
                    file.describe(cuts.group, *column, chunk)?;
                }
            }
            let chunk_of = |rows: Range<usize>| {
                let first_row = cuts.wanted.start + rows.start;
                let encoded =
                    chunks.iter().map(|(_, chunk)| Encoded { chunk: chunk.clone(), first_row });
                RowChunk::new(rows.len(), encoded.map(ChunkColumn::Encoded).collect())
            };
            Ok(cut(rows, cuts.chunk_rows).map(chunk_of).collect())
        })
    }

    fn describe(
        &self,
        group: usize,
        column: usize,
        chunk: &OnceLock<EncodedChunk>,
    ) -> FileResult<()> {
        let column = self.column(column)?;
        if let Some((form, format)) = value_format::format_of(column) {
            let _ = chunk.set(encoded::describe(&self.footer, group, column, form, format)?);
        }
        Ok(())
    }
}

impl FormatReader for Parquet {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn rows(&self) -> usize {
        self.footer.rows
    }

    fn row_groups(&self) -> Vec<usize> {
        (0..self.footer.metadata.num_row_groups()).map(|it| self.footer.rows_in(it)).collect()
    }

    fn check(&self, column: usize) -> FileResult<()> {
        for leaf in &self.column(column)?.leaves {
            for group in self.footer.nonempty_groups() {
                self.footer.headers(group, leaf.position)?;
            }
        }
        Ok(())
    }

    fn text_bytes(&self, column: usize) -> usize {
        let Some(leaf) = self.flat_leaf(column).filter(|it| it.text == TextCopying::Copied) else {
            return 0;
        };
        let chunks = self.footer.nonempty_groups().map(|it| self.footer.chunk(it, leaf.position));
        chunks
            .filter_map(|it| it.unencoded_byte_array_data_bytes()?.try_into().ok())
            .fold(0, usize::saturating_add)
    }

    fn has_only_nulls(&self, column: usize) -> bool {
        let Some(leaf) = self.flat_leaf(column) else { return false };
        let field = self.schema.field(column);
        let is_all_null = |group| {
            let statistics = self.footer.chunk(group, leaf.position).statistics();
            statistics.and_then(|it| it.null_count_opt()) == Some(self.footer.rows_in(group) as u64)
        };
        *field.data_type() == DataType::Null
            || field.is_nullable() && self.footer.nonempty_groups().all(is_all_null)
    }

    fn bounds(&self, column: usize, row_group: usize) -> ColumnBounds {
        let flat = self.flat_leaf(column).and(self.columns[column].as_ref().ok());
        let bounds = flat.and_then(|column| statistics::bounds_of(&self.footer, column, row_group));
        bounds.unwrap_or(ColumnBounds::UNKNOWN)
    }

    fn dictionaries(&self, column: usize) -> FileResult<Vec<DictionarySize>> {
        Ok(self.column(column)?.dictionaries.clone())
    }

    fn page_bytes(&self, column: usize) -> Option<usize> {
        let column = self.columns[column].as_ref().ok()?;
        let chunks = self
            .footer
            .nonempty_groups()
            .map(|it| self.footer.chunk(it, column.leaves[0].position));
        let sizes = chunks.map(|chunk| chunk.uncompressed_size().max(0) as usize);
        value_format::suits_device(&self.footer, column)
            .then(|| sizes.fold(0, usize::saturating_add))
    }

    fn close(self: Box<Self>) -> Option<ClosedReader> {
        let Self { footer, schema, columns, is_encoded } = *self;
        let bytes = footer.parsed_bytes;
        let footer = footer.close();
        let reopen =
            move |input| Box::new(Self { footer: footer(input), schema, columns, is_encoded }) as _;
        Some(ClosedReader { bytes, reopen: Box::new(reopen) })
    }

    fn leave_encoded(&mut self, column: usize) {
        self.is_encoded[column] = true;
    }

    fn units(self: Box<Self>, columns: Vec<usize>, rows: RowRanges, window: usize) -> FileUnits {
        let parts = by_row_group(&self.row_groups(), rows);
        let file = Arc::new(*self);
        Box::new(parts.into_iter().flat_map(move |(group, wanted)| {
            let units = file.units_of(&columns, group, wanted, window);
            units.unwrap_or_else(|problem| Box::new(iter::once(Err(problem))))
        }))
    }
}

impl From<ParquetError> for Problem {
    fn from(error: ParquetError) -> Self {
        match error {
            ParquetError::NYI(detail) => Self::Unsupported(detail),
            other => Self::corrupt(other),
        }
    }
}
