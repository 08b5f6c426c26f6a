//! A dataset of files whose rows can be loaded in any order, again and again.

use std::collections::{HashMap, HashSet};
use std::iter::zip;
use std::ops::Range;
use std::sync::Arc;

use arrow_schema::SchemaRef;

use super::dataset::DatasetSource;
use super::decoding::DecodeThreads;
use super::files::{ReadPlan, Split};
use super::filter::RowFilter;
use super::sample::{Digest, SizeSample, least_row_bytes, varies_in_size};
use super::{Dataset, FileFormat, LoadBatches, LoadOptions, Portion, load_whole, read_only_once};
use crate::column::{DeviceBatch, positions_of};
use crate::compute::Compute;
use crate::error::Result;
use crate::order_constants::{
    FEWEST_SPLITS_PER_WINDOW, MAX_CUTS_OF_ROW_GROUP, SAMPLED_PLACES, SAMPLED_ROWS,
    SPLITS_OF_ARRAYS_PER_WINDOW, SPLITS_OF_ROW_GROUPS_PER_WINDOW,
};
use crate::system::cut;

pub(crate) struct SplitDataset {
    plan: ReadPlan,
    /// The columns that are read, and the filter on those.
    read: SchemaRef,
    filter: Option<RowFilter>,
    headers: HeaderFacts,
    /// The position of each split's first row among the rows that were chosen before the filter.
    first_rows: Vec<usize>,
    options: LoadOptions,
    /// The schema of the loaded rows.
    pub(crate) schema: SchemaRef,
    pub(crate) num_files: usize,
}

/// These are the fields of a [`Dataset`] of the same names.
struct HeaderFacts {
    all_rows: usize,
    text_bytes: Vec<usize>,
    has_pages: Vec<bool>,
    page_bytes: usize,
    is_stored: bool,
    is_uniform: bool,
    format: Option<FileFormat>,
}

impl SplitDataset {
    /// Takes a dataset of files, of which only the columns of these names are wanted, or else all.
    pub(crate) fn new(
        whole: Dataset,
        names: Option<&[&str]>,
        options: LoadOptions,
    ) -> Result<Self> {
        let DatasetSource::Files(plan, _) = &whole.source else { return Err(read_only_once()) };
        let mut read_rows = 0;
        let first_row = |split: &Split| {
            read_rows += split.rows.len();
            let first = read_rows - split.rows.len();
            whole.filter.as_ref().map_or(first, |filter| filter.source_row(first))
        };
        let first_rows = plan.splits.iter().map(first_row).collect();

        if let Some(names) = names {
            positions_of(whole.schema(), names)?;
        }
        let chosen = whole.schema().fields().iter().map(|field| field.name().as_str());
        let wanted: HashSet<_> = names.map_or(chosen.collect(), |it| it.iter().copied().collect());
        let is_wanted = |name: &String| wanted.contains(name.as_str());
        let tested = whole.filter.as_ref().map(RowFilter::column_names).unwrap_or_default();
        let is_read = |name: &String| is_wanted(name) || tested.contains(&name.as_str());
        let fields = whole.schema.fields();
        let positions: Vec<_> =
            (0..fields.len()).filter(|&at| is_read(fields[at].name())).collect();
        let read = Arc::new(whole.schema.project(&positions)?);
        let filter =
            whole.filter.as_ref().map(|it| it.projected(&positions, is_wanted)).transpose()?;
        Ok(Self {
            plan: plan.of_part(plan.splits.clone(), &positions, read.clone()),
            schema: options.schema_after_casts(filter.as_ref().map_or(&read, |it| &it.schema))?,
            read,
            filter,
            headers: HeaderFacts {
                all_rows: whole.all_rows.unwrap_or(0).max(1),
                text_bytes: positions.iter().map(|&at| whole.text_bytes[at]).collect(),
                has_pages: positions.iter().map(|&at| whole.has_pages[at]).collect(),
                page_bytes: whole.page_bytes,
                is_stored: whole.is_stored,
                is_uniform: whole.is_uniform,
                format: whole.format,
            },
            first_rows,
            options,
            num_files: whole.files.len(),
        })
    }

    /// Returns a dataset without a filter, of these splits and of the columns at these positions.
    fn part(&self, splits: Vec<Split>, positions: &[usize]) -> Result<Dataset> {
        let headers = &self.headers;
        let schema = Arc::new(self.read.project(positions)?);
        let rows = splits.iter().map(|split| split.rows.len()).sum::<usize>();
        let share_of = |bytes| (bytes as u128 * rows as u128 / headers.all_rows as u128) as usize;
        let plan = self.plan.of_part(splits, positions, schema.clone());
        Ok(Dataset {
            schema,
            rows: Some(rows),
            filter: None,
            all_rows: None,
            text_bytes: positions.iter().map(|&at| share_of(headers.text_bytes[at])).collect(),
            is_stored: headers.is_stored,
            is_uniform: headers.is_uniform,
            has_pages: positions.iter().map(|&at| headers.has_pages[at]).collect(),
            page_bytes: share_of(headers.page_bytes),
            files: Vec::new(),
            format: headers.format,
            warnings: Vec::new(),
            source: DatasetSource::Files(plan, HashMap::new()),
            is_read_by_caller: false,
        })
    }

    pub(crate) fn identify(&self, digest: &mut Digest) -> Result<()> {
        self.plan.identify(digest)
    }

    /// Estimates the bytes of a loaded row. Where rows vary in size, it reads a few from each of a few places.
    pub(crate) fn row_bytes(&self, compute: &Compute) -> Result<usize> {
        let fields = self.schema.fields();
        let least: usize = fields.iter().map(|field| least_row_bytes(field.data_type())).sum();
        let varies = |at: &usize| {
            let field = self.read.field(*at);
            varies_in_size(field.data_type()) && fields.find(field.name()).is_some()
        };
        let varying: Vec<_> = (0..self.read.fields().len()).filter(varies).collect();
        if varying.is_empty() {
            return Ok(least.max(1));
        }
        let (places, split_rows): (Vec<_>, Vec<_>) = self.sampled_places().into_iter().unzip();
        let threads = DecodeThreads::of_device(&compute.engine);
        let mut batches = self.part(places.clone(), &varying)?.read_on(threads);
        let mut sample = SizeSample::default();
        for (place, split_rows) in zip(places, split_rows) {
            let mut rows = 0;
            while rows < place.rows.len()
                && let Some(batch) = batches.next().transpose()?
            {
                if rows == 0 && batch.num_rows() > 0 {
                    sample.add_dictionaries(&batch, split_rows);
                }
                sample.add_rows(&batch);
                rows += batch.num_rows();
            }
        }
        let text: usize = varying.iter().map(|&at| self.headers.text_bytes[at]).sum();
        Ok(least
            + sample.text_and_items().max(text / self.headers.all_rows)
            + sample.dictionaries())
    }

    /// Returns a few rows from the middle of each of some equal parts of all rows, since they may be sorted by size.
    /// Each comes with the length of its split.
    fn sampled_places(&self) -> Vec<(Split, usize)> {
        let rows: usize = self.plan.splits.iter().map(|split| split.rows.len()).sum();
        let gap = rows.div_ceil(SAMPLED_PLACES).max(1);
        let (mut places, mut skipped) = (Vec::new(), gap / 2);
        for split in &self.plan.splits {
            let Range { start, end } = split.rows;
            while skipped < end - start {
                let first = start + skipped;
                let rows = first..end.min(first + SAMPLED_ROWS.min(gap));
                places.push((Split { rows, ..*split }, end - start));
                skipped += gap;
            }
            skipped -= end - start;
        }
        places
    }

    /// Cuts the splits, so that a window of this many rows mixes rows from many places. A part of a row group
    /// costs more to read than its share, so those are cut less than arrays.
    pub(crate) fn cut_for(&mut self, window_rows: usize) {
        use FileFormat::{ArrowFile, ArrowStream, Parquet};
        let has_row_groups = !self.headers.is_stored
            && matches!(self.headers.format, Some(Parquet | ArrowFile | ArrowStream));
        let rows_for = |per_window: usize| window_rows.div_ceil(per_window);
        let longest = rows_for(FEWEST_SPLITS_PER_WINDOW);
        let (mut splits, mut first_rows) = (Vec::new(), Vec::new());
        for (split, first_row) in zip(&self.plan.splits, &self.first_rows) {
            let Range { start, end } = split.rows;
            // The first part is shorter by `lead`, so that the others start where chunks do.
            let (part_rows, lead) = if has_row_groups {
                let rows = split.rows.len().max(1);
                let parts = rows.div_ceil(rows_for(SPLITS_OF_ROW_GROUPS_PER_WINDOW));
                (rows.div_ceil(parts.min(MAX_CUTS_OF_ROW_GROUP).max(rows.div_ceil(longest))), 0)
            } else {
                let (chunk_rows, skipped_rows) = self.plan.chunk_rows(split.file);
                let rows = rows_for(SPLITS_OF_ARRAYS_PER_WINDOW).next_multiple_of(chunk_rows);
                (rows.min(longest), (start + skipped_rows) % chunk_rows % rows.min(longest))
            };
            let second = end.min(start + part_rows - lead);
            for rows in cut(start..second, part_rows).chain(cut(second..end, part_rows)) {
                first_rows.push(first_row + rows.start - start);
                splits.push(Split { rows, ..*split });
            }
        }
        (self.plan.splits, self.first_rows) = (splits, first_rows);
    }

    /// Returns the number of rows in each split. With a filter, it reads the filter's columns to count them, and
    /// feeds the digest the sum of their positions, which tells one filter from another.
    pub(crate) fn count(&self, compute: &Compute, digest: &mut Digest) -> Result<Vec<usize>> {
        let splits = &self.plan.splits;
        let Some(filter) = &self.filter else {
            return Ok(splits.iter().map(|split| split.rows.len()).collect());
        };
        let mut tested = positions_of(&self.read, &filter.column_names())?;
        tested.sort_unstable();
        // The filter sees the values before any cast.
        let options = LoadOptions { casts: Vec::new(), ..self.options.clone() };
        let dataset = self.part(splits.clone(), &tested)?;
        let filter = filter.projected(&tested, |_| false)?;
        let mut counts = vec![0; splits.len()];
        let (mut split, mut done, mut first_row, mut all_positions) = (0, 0, 0, 0_usize);
        for batch in LoadBatches::start(compute, dataset, &options)? {
            let batch = batch?;
            let masked = filter.test(compute, &batch, first_row)?;
            let mut start = 0;
            while start < batch.num_rows() {
                if done == splits[split].rows.len() {
                    (split, done) = (split + 1, 0);
                    continue;
                }
                let len = (splits[split].rows.len() - done).min(batch.num_rows() - start);
                let [count, positions] = masked.count(compute, start..start + len)?;
                counts[split] += count;
                let positions = positions.wrapping_add(count.wrapping_mul(first_row + start));
                all_positions = all_positions.wrapping_add(positions);
                (start, done) = (start + len, done + len);
            }
            first_row += batch.num_rows();
        }
        digest.add_numbers([all_positions]);
        Ok(counts)
    }

    /// Loads portions as one batch. Only the first may leave out the start of its split, and only the last the end.
    pub(crate) fn load(&self, compute: &Compute, portions: &[Portion]) -> Result<DeviceBatch> {
        let rows = portions.iter().map(|portion| portion.rows.len()).sum();
        let loaded = self.load_with(compute, portions, &self.options)?;
        let skipped = portions.first().filter(|_| self.filter.is_some());
        loaded.slice(skipped.map_or(0, |portion| portion.rows.start), rows)
    }

    /// With a filter it loads the portions' splits whole, since only reading them tells where the portions lie.
    fn load_with(
        &self,
        compute: &Compute,
        portions: &[Portion],
        options: &LoadOptions,
    ) -> Result<DeviceBatch> {
        let split_of = |Portion { split, rows }: &Portion| {
            let split = &self.plan.splits[*split];
            let start = split.rows.start;
            match self.filter {
                Some(_) => split.clone(),
                None => Split { rows: start + rows.start..start + rows.end, ..*split },
            }
        };
        let all: Vec<_> = (0..self.read.fields().len()).collect();
        let mut dataset = self.part(portions.iter().map(split_of).collect(), &all)?;
        let Some(filter) = &self.filter else {
            return load_whole(compute, dataset, options).map_err(|mut error| {
                if let Some(row) = error.row_mut() {
                    let (split, within) = locate(portions, *row);
                    *row = self.first_rows[split] + within;
                }
                error
            });
        };
        let (filter, mut read) = (dataset.filter.insert(filter.clone()), 0);
        for Portion { split, .. } in portions {
            filter.resume_at(read, self.first_rows[*split]);
            read += self.plan.splits[*split].rows.len();
        }
        load_whole(compute, dataset, options)
    }

    /// Returns the position in the source of one row of some portions. With a filter, it loads that row's split.
    pub(crate) fn source_row(
        &self,
        compute: &Compute,
        portions: &[Portion],
        row: usize,
    ) -> Result<usize> {
        let (split, row) = locate(portions, row);
        if self.filter.is_none() {
            return Ok(self.first_rows[split] + row);
        }
        let options = LoadOptions { numbers_rows: true, ..self.options.clone() };
        let loaded = self.load_with(compute, &[Portion { split, rows: row..row + 1 }], &options)?;
        compute.fetch_row_number(&loaded.columns()[loaded.num_columns() - 1], row)
    }
}

/// Returns the split that has one row of some portions, and the row's position in it.
fn locate(portions: &[Portion], mut row: usize) -> (usize, usize) {
    for Portion { split, rows } in portions {
        if row < rows.len() {
            return (*split, rows.start + row);
        }
        row -= rows.len();
    }
    unreachable!("the row is one of the portions'")
}
