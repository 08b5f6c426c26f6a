//! Reading every file's headers, and planning one dataset from them.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use arrow_schema::{DataType, Field, FieldRef, Schema, SchemaRef};

use super::Problem;
use super::categories::read_categories;
use super::header::FileHeader;
use super::input::{FileSource, InputFile};
use super::opening::{KeptFile, OpenedFile, OrderedJobs};
use super::pandas::{self, CommonPandasMetadata};
use super::partitions::Partition;
use super::plan::{PlannedFile, ReadPlan, Split};
use super::problem::list;
use super::pruning::{FileBounds, prune};
use super::reader::TIME_UNITS;
use super::schema::{ColumnKey, CommonSchema, Conflict};
use super::search::search;
use crate::column::Layout;
use crate::error::{Error, Result};
use crate::io::FileFormat;
use crate::io::chunk::next_rows;
use crate::io::dataset::{Dataset, DatasetSource};
use crate::io::filter::RowFilter;
use crate::io::groups::max_open_files;
use crate::io::loader::ScanOptions;
use crate::tuning::files::{KEPT_HEADER_BYTES, MAX_FILES_KEPT_OPEN};

pub(in crate::io) fn open_all(
    sources: Vec<FileSource>,
    is_list: bool,
    scan: ScanOptions,
) -> Result<Dataset> {
    let found = search(sources, is_list, scan.has_partitions)?;
    let is_single_file =
        !scan.is_reordered && matches!(&found[..], [only] if only.partitions.is_empty());
    let scan = Arc::new(scan);
    let kept_open = MAX_FILES_KEPT_OPEN.min(max_open_files());
    let (sources, partitions): (Vec<_>, Vec<_>) =
        found.into_iter().map(|it| ((it.source, it.is_searched), it.partitions)).unzip();
    let room = Arc::new(AtomicUsize::new(KEPT_HEADER_BYTES));
    let jobs = sources.into_iter().enumerate().map(|(position, (source, is_searched))| {
        let (scan, room) = (scan.clone(), room.clone());
        move || {
            let input = Arc::new(InputFile::open(source)?);
            let stray =
                |problem: Problem| if is_searched { problem.among_files() } else { problem };
            let opened = input.guard(|| OpenedFile::of(&input, &scan).map_err(stray))?;
            let header = opened.input.guard(|| FileHeader::of(&opened, &scan, is_single_file))?;
            let kept = if position < kept_open {
                Some(KeptFile::Open(opened))
            } else {
                opened.close(&room).map(KeptFile::Closed)
            };
            Ok((header, kept))
        }
    });
    let mut survey = HeaderSurvey::new(scan.clone(), is_single_file);
    for (result, partitions) in OrderedJobs::new(jobs).zip(partitions) {
        let (header, kept) = result?;
        survey.kept.extend(kept.map(|kept| (survey.files.len(), kept)));
        survey.add(header, partitions);
    }
    survey.finish()
}

/// What the headers that have been read so far say. It keeps little for each file, however many
/// columns the files have.
struct HeaderSurvey {
    scan: Arc<ScanOptions>,
    /// Whether the dataset is one file with no added columns, so that the file's own metadata
    /// describes it.
    is_single_file: bool,
    /// The format and the schema of the first file.
    first: Option<(FileFormat, SchemaRef)>,
    files: Vec<PlannedFile>,
    kept: HashMap<usize, KeptFile>,
    splits: Vec<Split>,
    bounds: Vec<FileBounds>,
    /// The chosen rows, counted from the next file on.
    rest: Range<usize>,
    all_rows: usize,
    columns: CommonSchema,
    /// The keys of the partition folders in order, each with the type that holds its values.
    partitions: Vec<(String, DataType)>,
    frames: CommonPandasMetadata,
    /// The name of the first pandas RangeIndex that did not become a column, with its file's index.
    unread_range: Option<(String, usize)>,
    text_bytes: HashMap<String, usize>,
    is_stored: bool,
    warnings: Vec<String>,
}

impl HeaderSurvey {
    fn new(scan: Arc<ScanOptions>, is_single_file: bool) -> Self {
        Self {
            rest: scan.rows.clone(),
            scan,
            is_single_file,
            first: None,
            files: Vec::new(),
            kept: HashMap::new(),
            splits: Vec::new(),
            bounds: Vec::new(),
            all_rows: 0,
            columns: CommonSchema::default(),
            partitions: Vec::new(),
            frames: CommonPandasMetadata::default(),
            unread_range: None,
            text_bytes: HashMap::new(),
            is_stored: true,
            warnings: Vec::new(),
        }
    }

    fn add(&mut self, header: FileHeader, partitions: Vec<Partition>) {
        let file = self.files.len();
        let rows = header.row_groups.iter().sum();
        if self.add_splits(&header.row_groups, rows) == rows {
            for (name, bytes) in header.text_bytes {
                let sum = self.text_bytes.entry(name).or_default();
                *sum = sum.saturating_add(bytes);
            }
        }
        for partition in &partitions {
            self.add_partition(partition);
        }
        self.is_single_file &= header.range.is_none();
        let range = header.frame.as_ref().and_then(|frame| frame.range.as_ref());
        if let Some(range) = range.filter(|it| self.is_single_file || rows > 0 && it.len != rows) {
            self.unread_range.get_or_insert((range.name.clone(), file));
        }
        self.frames.add(header.frame, header.columns.iter().map(|it| &it.field), rows);
        self.columns.add_file(header.columns);
        self.bounds.push(header.bounds);
        self.first.get_or_insert((header.format, header.schema));
        self.all_rows = self.all_rows.saturating_add(rows);
        self.is_stored &= header.is_stored;
        let name = header.locator.name().display();
        self.warnings.extend(header.warning.map(|it| format!("{name}: warning: {it}")));
        self.files.push(PlannedFile {
            locator: header.locator,
            partitions,
            range: header.range,
            chunk_rows: header.chunk_rows,
        });
    }

    /// Adds a split for each chosen row group of the next file, and returns the number of chosen
    /// rows.
    fn add_splits(&mut self, row_groups: &[usize], file_rows: usize) -> usize {
        let file = self.files.len();
        let mut start = 0;
        let mut chosen = 0;
        for (row_group, &len) in row_groups.iter().enumerate() {
            let rows = next_rows(&mut self.rest, len);
            // A file without rows may still have batches, which hold its dictionaries.
            if !rows.is_empty() || file_rows == 0 {
                self.splits.push(Split {
                    file,
                    row_group,
                    rows: start + rows.start..start + rows.end,
                });
            }
            start += len;
            chosen += rows.len();
        }
        chosen
    }

    fn add_partition(&mut self, partition: &Partition) {
        let own = partition.data_type();
        match self.partitions.iter_mut().find(|(key, _)| *key == partition.key) {
            Some((_, common)) if common.is_null() || own == DataType::Utf8 => *common = own,
            Some(_) => {}
            None => self.partitions.push((partition.key.clone(), own)),
        }
    }

    fn error(&self, file: usize, problem: Problem) -> Error {
        problem.into_error(self.files[file].locator.name())
    }

    /// Returns a column's field, if any file or partition folder has the column.
    fn field(&self, key: &ColumnKey) -> Result<Option<Field>> {
        let held = self.columns.field(key).map_err(|Conflict(earlier, later)| {
            let reason = format!(
                "column {:?} is {} here, and {} in {}; no type holds both, so leave it out or \
                 convert it",
                key.0,
                describe(&later.field),
                describe(&earlier.field),
                self.files[earlier.file].locator.name().display()
            );
            self.error(later.file, Problem::Mismatch(reason))
        })?;
        let partition = self.partitions.iter().find(|(name, _)| (name, 0) == (&key.0, key.1));
        Ok(match (held, partition) {
            (Some(held), _) if !held.data_type().is_null() => Some(held),
            (_, Some((name, DataType::Null))) => Some(Field::new(name, DataType::Utf8, true)),
            (_, Some((name, data_type))) => Some(Field::new(name, data_type.clone(), true)),
            (held, None) => held,
        })
    }

    fn all_columns(&self) -> Result<Vec<(ColumnKey, FieldRef)>> {
        let held: HashSet<&ColumnKey> = self.columns.keys().collect();
        let added = self.partitions.iter().map(|(name, _)| (name.clone(), 0));
        let mut columns = Vec::new();
        for key in self.columns.keys().cloned().chain(added.filter(|key| !held.contains(key))) {
            let field = self.field(&key)?;
            let field =
                field.filter(|it| self.is_single_file || !self.frames.is_stray_row_numbers(it));
            columns.extend(field.map(|field| (key, Arc::new(field))));
        }
        Ok(columns)
    }

    fn chosen_columns(
        &self,
        names: &[String],
        first: &Schema,
    ) -> Result<Vec<(ColumnKey, FieldRef)>> {
        let ScanOptions { reads_index, .. } = *self.scan;
        let levels = self.frames.levels().iter().filter(|it| reads_index && !names.contains(it));
        let mut columns = Vec::new();
        for (position, name) in names.iter().chain(levels).enumerate() {
            let key = (name.clone(), 0);
            // A caller that reads the index builds the column of a single file's RangeIndex itself.
            let is_range =
                reads_index && self.unread_range.as_ref().is_some_and(|it| it.0 == *name);
            match self.field(&key)? {
                Some(field) => columns.push((key, Arc::new(field))),
                None if position >= names.len() || is_range && self.is_single_file => {}
                None => return Err(self.missing_column(name, first)),
            }
        }
        Ok(columns)
    }

    fn missing_column(&self, name: &str, first: &Schema) -> Error {
        let mut reason = match self.files.len() {
            1 => format!("it has no column {name:?}"),
            count => format!("none of the {count} files from this one on has a column {name:?}"),
        };
        if !first.fields().is_empty() {
            let names = list(first.fields().iter().map(|field| format!("{:?}", field.name())));
            reason += &format!("; this file's columns are {names}");
        }
        self.error(0, Problem::Mismatch(reason))
    }

    /// Checks that each partition's value suits its column, where the column's type comes from
    /// files that hold it.
    fn check_partitions(&self, fields: &[FieldRef]) -> Result<()> {
        let is_held = |field: &&FieldRef| {
            let key = (field.name().clone(), 0);
            self.partitions.iter().any(|(name, _)| *name == key.0)
                && self.columns.is_in_some_files_only(&key)
        };
        for field in fields.iter().filter(is_held) {
            for (position, file) in self.files.iter().enumerate() {
                let partition = file.partitions.iter().find(|it| it.key == *field.name());
                let parsed = partition.map(|partition| partition.to_array(field)).transpose();
                parsed.map_err(|problem| self.error(position, problem))?;
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Dataset> {
        let Some((format, first)) = self.first.take() else {
            return Err(Error::invalid_argument("there is no file to load"));
        };
        let columns = match &self.scan.columns {
            Some(names) => self.chosen_columns(names, &first)?,
            None => self.all_columns()?,
        };
        let (keys, fields): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
        let levels = if self.scan.reads_index { self.frames.levels().to_vec() } else { Vec::new() };
        let mut metadata = first.metadata().clone();
        if !self.is_single_file {
            metadata.extend(
                mem::take(&mut self.frames)
                    .describe(&fields, self.all_rows)
                    .map(|it| (pandas::KEY, it)),
            );
            if let Some((name, file)) = &self.unread_range {
                self.warnings.push(format!(
                    "{}: warning: the index {name:?} is left out: pandas stored it as a range, which \
                     does not fit the file's rows",
                    self.files[*file].locator.name().display()
                ));
            }
        }
        self.check_partitions(&fields)?;
        // Views hold short text inline, so their text does not add to the size of the rows.
        let text_of = |field: &FieldRef| match Layout::of(field.data_type()) {
            Some(Layout::Bytes(_)) => self.text_bytes.get(field.name()).copied().unwrap_or(0),
            _ => 0,
        };
        let text_bytes = fields.iter().map(text_of).collect();
        let is_uniform =
            self.partitions.is_empty() && keys.iter().all(|it| self.columns.is_uniform(it));
        let pages =
            keys.iter().zip(&fields).map(|(key, field)| self.columns.page_bytes(key, field));
        let pages: Vec<_> = pages.collect();
        let schema = Arc::new(Schema::new_with_metadata(fields, metadata));
        let is_chosen =
            |name: &String| !self.scan.filter_columns.contains(name) || levels.contains(name);
        let mut filter = self
            .scan
            .filter
            .as_ref()
            .map(|it| RowFilter::new(it, &schema, is_chosen))
            .transpose()?;
        if let Some(filter) = &mut filter {
            read_categories(filter, &self.scan, (&self.columns, &keys), &self.files, &self.splits)?;
            prune(filter, &schema, &self.files, &self.bounds, &mut self.splits)?;
        }
        let rows = self.splits.iter().map(|it| it.rows.len()).fold(0, usize::saturating_add);
        let chosen_share = rows as f64 / self.all_rows.max(1) as f64;
        let plan = ReadPlan::new(self.scan, schema.clone(), keys, self.files, self.splits);
        Ok(Dataset {
            schema,
            rows: Some(rows),
            filter,
            all_rows: Some(self.all_rows),
            text_bytes,
            is_stored: self.is_stored && is_uniform,
            is_uniform,
            has_pages: pages.iter().map(Option::is_some).collect(),
            page_bytes: pages
                .iter()
                .flatten()
                .map(|&bytes| bytes as f64 * chosen_share)
                .sum::<f64>() as usize,
            files: plan.files().iter().map(|file| file.locator.name().into()).collect(),
            format: Some(format),
            warnings: self.warnings,
            source: DatasetSource::Files(plan, self.kept),
            is_read_by_caller: false,
        })
    }
}

fn describe(field: &Field) -> String {
    let extension = field.extension_type_name().into_iter().chain(field.extension_type_metadata());
    let details = extension.chain(field.metadata().get(TIME_UNITS).map(String::as_str));
    details.fold(field.data_type().to_string(), |all, more| all + " " + more).trim_end().into()
}
