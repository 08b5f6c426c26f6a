//! Loads a dataset in batches.

use std::fmt;
use std::iter::{FusedIterator, zip};
use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema, SchemaRef};

use super::dataset::least_bytes;
use super::filter::{MaskedBatch, RowFilter};
use super::groups::BatchSize;
use super::pages::{DeviceDecoding, is_worth_another_try};
use super::pipeline::{LoadPipeline, Pacing};
use super::progress::LoadProgress;
use super::{Dataset, LoadOptions};
use crate::column::{DeviceBatch, Layout};
use crate::compute::Compute;
use crate::error::{Error, Result};
use crate::transfer::Engine;
use crate::tuning::pages::SCRATCH_FACTOR;
use crate::tuning::{
    BATCHES_BESIDE_PREFETCH, DECODE_WINDOW, LARGEST_LOADED_BATCH, SMALLEST_LOADED_BATCH,
};

/// A dataset's batches on the device; see [`Device::load_batches`](crate::Device::load_batches). Its
/// `next` blocks until a batch has landed, and it ends after its first error. Dropping it blocks until
/// the read that is under way returns.
#[must_use = "dropping it stops the load"]
pub struct LoadBatches {
    pipeline: LoadPipeline,
    /// While the device decodes, these tell which columns, and hold the dataset once more for the host's decoder.
    on_device: Option<(DeviceDecoding, Dataset)>,
    batch: BatchSize,
    filter: Option<RowFilter>,
    /// Whether a batch in which no row passes is handed out, for the sake of its dictionaries.
    pub(super) keeps_empty: bool,
    /// The schema of the chosen columns after their casts, and that with the rows' numbers if those are wanted.
    cast_schema: SchemaRef,
    schema: SchemaRef,
    options: LoadOptions,
    /// The number of rows that have come from the pipeline.
    pub(crate) rows: usize,
    progress: LoadProgress,
    compute: Compute,
}

impl LoadBatches {
    pub(crate) fn start(
        compute: &Compute,
        dataset: Dataset,
        options: &LoadOptions,
    ) -> Result<Self> {
        let engine = &compute.engine;
        engine.health().check()?;
        let cast_schema = options.schema_after_casts(dataset.schema())?;
        let dataset = dataset.follow_categories();
        let filter = dataset.filter.clone();
        let is_numbered = options.numbers_rows && filter.is_some();
        let numbers = is_numbered.then(|| Arc::new(Field::new("", DataType::Int64, true)));
        let fields: Vec<_> = cast_schema.fields().iter().cloned().chain(numbers).collect();
        let schema = Arc::new(Schema::new_with_metadata(fields, cast_schema.metadata().clone()));
        let all_cast = options.schema_after_casts(&dataset.schema)?;
        // A caller's reader may wait for an answer to one batch before it gives the next.
        let joins = !dataset.is_read_by_caller || options.batch_bytes.is_some();
        let size_for = |weight| batch_bytes(engine, &dataset, &all_cast, options, weight);
        let decoded_size = size_for(1 + SCRATCH_FACTOR);
        let decoding = DeviceDecoding::choose(compute, &dataset, options.decoder, decoded_size)?;
        let size = if decoding.is_some() { decoded_size } else { size_for(1) };
        let batch = BatchSize { joins, ..BatchSize::of(size) };
        let on_device = decoding.and_then(|decoding| Some((decoding, dataset.again()?)));
        let decoding = on_device.as_ref().map(|(decoding, _)| decoding.clone());
        Ok(Self {
            progress: LoadProgress::new(options.progress.clone(), dataset.rows),
            pipeline: LoadPipeline::start(compute, dataset, pacing(batch, options), decoding)?,
            on_device,
            batch,
            filter,
            keeps_empty: false,
            cast_schema,
            schema,
            options: options.clone(),
            rows: 0,
            compute: compute.clone(),
        })
    }

    /// Returns the schema of every batch, after its casts.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn next_batch(&mut self) -> Result<Option<DeviceBatch>> {
        self.progress.report(self.rows)?;
        while let Some(batch) = self.next_read()? {
            let (compute, decoding) = (&self.compute, self.on_device.as_ref().map(|(it, _)| it));
            let first_row = self.rows;
            self.rows += batch.num_rows();
            self.progress.report(self.rows)?;
            let Some(filter) = &self.filter else {
                let batch = self.options.cast_batch(compute, batch, &self.schema, first_row)?;
                count_decoded(&compute.engine, &batch, decoding);
                return Ok(Some(batch));
            };
            count_decoded(&compute.engine, &batch, decoding);
            let masked = filter.test(compute, &batch, first_row)?;
            let kept = filter.keep(compute, &batch, &masked)?;
            if kept.num_rows() > 0 || self.keeps_empty {
                return self.finish_filtered(kept, &masked).map(Some);
            }
        }
        Ok(None)
    }

    /// Casts the rows that have passed, and adds their numbers.
    fn finish_filtered(&self, kept: DeviceBatch, masked: &MaskedBatch) -> Result<DeviceBatch> {
        let compute = &self.compute;
        let cast = match self.options.cast_batch(compute, kept, &self.cast_schema, 0) {
            Err(Error::LossyCast { column, row, to }) => {
                return Err(Error::LossyCast { column, row: masked.source_row(compute, row)?, to });
            }
            cast => cast?,
        };
        let numbers = self.options.numbers_rows.then(|| masked.source_rows(compute)).transpose()?;
        let columns = cast.columns().iter().cloned().chain(numbers).collect();
        // SAFETY: the schema has a field for the numbers if they are wanted, and there is one for each row.
        Ok(unsafe { DeviceBatch::new(self.schema.clone(), columns, cast.num_rows()) })
    }

    fn next_read(&mut self) -> Result<Option<DeviceBatch>> {
        match self.pipeline.next() {
            Err(error) if is_worth_another_try(&error) => {
                let Some((_, dataset)) = self.on_device.take() else { return Err(error) };
                tracing::debug!(target: "pinframe", %error, row = self.rows, "the host decodes the rest");
                let pacing = pacing(self.batch, &self.options);
                self.pipeline =
                    LoadPipeline::start(&self.compute, dataset.skip(self.rows), pacing, None)?;
                self.next_read()
            }
            next => next,
        }
    }
}

fn pacing(batch: BatchSize, options: &LoadOptions) -> Pacing {
    Pacing { batch, prefetch: options.prefetch, decoded_ahead: DECODE_WINDOW }
}

/// Returns the size of a batch before its casts, which give it this schema. A batch that is read ahead takes
/// `weight` times its size.
pub(super) fn batch_bytes(
    engine: &Engine,
    dataset: &Dataset,
    schema: &SchemaRef,
    options: &LoadOptions,
    weight: usize,
) -> usize {
    options.batch_bytes.unwrap_or_else(|| {
        let room = engine.device_room().min(options.spare_bytes);
        let share = room / (weight * options.prefetch + BATCHES_BESIDE_PREFETCH);
        let fields = zip(dataset.schema.fields(), schema.fields());
        let widening =
            fields.map(|(a, b)| widening(a.data_type(), b.data_type())).fold(1, usize::max);
        // A row's number is made for all rows, and copied for those that pass.
        let row_bytes: usize =
            schema.fields().iter().map(|it| least_bytes(it.data_type(), 1)).sum();
        let numbering = if options.numbers_rows { 16 / row_bytes.max(1) } else { 0 };
        (share / (widening + numbering)).clamp(SMALLEST_LOADED_BATCH, LARGEST_LOADED_BATCH)
    })
}

/// Adds a batch that its user gets to the statistics.
pub(super) fn count_decoded(
    engine: &Engine,
    batch: &DeviceBatch,
    decoding: Option<&DeviceDecoding>,
) {
    let forms = decoding.into_iter().flat_map(|decoding| &decoding.forms);
    let on_device = zip(batch.columns(), forms).filter(|(_, form)| form.is_some());
    let on_device: usize = on_device.map(|(column, _)| column.bytes()).sum();
    engine.counters.add_loaded(on_device, batch.bytes().saturating_sub(on_device));
}

/// Returns the largest factor by which a cast from `before` to `after` widens any number.
fn widening(before: &DataType, after: &DataType) -> usize {
    let children = |data_type| Layout::of(data_type).map(|it| it.children()).unwrap_or_default();
    match before.primitive_width().zip(after.primitive_width()) {
        Some((before, after)) => after.div_ceil(before),
        None => {
            zip(children(before), children(after)).map(|(a, b)| widening(a, b)).fold(1, usize::max)
        }
    }
}

impl Iterator for LoadBatches {
    type Item = Result<DeviceBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.next_batch().transpose();
        if !matches!(next, Some(Ok(_))) {
            let _ = self.pipeline.stop();
            self.on_device = None;
        }
        next
    }
}

impl FusedIterator for LoadBatches {}

impl fmt::Debug for LoadBatches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadBatches").field("schema", &self.schema).finish_non_exhaustive()
    }
}
