//! Loads a dataset in batches.

use std::fmt;
use std::iter::{FusedIterator, zip};

use arrow_schema::{DataType, SchemaRef};

use super::groups::BatchSize;
use super::pages::{DeviceDecoding, is_worth_another_try};
use super::pipeline::{LoadPipeline, Pacing};
use super::{Dataset, LoadOptions};
use crate::column::{DeviceBatch, Layout};
use crate::compute::Compute;
use crate::error::Result;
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
    schema: SchemaRef,
    options: LoadOptions,
    /// The number of rows that are handed out.
    rows: usize,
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
        let schema = options.schema_after_casts(&dataset.schema)?;
        // A caller's reader may wait for an answer to one batch before it gives the next.
        let joins = !dataset.is_read_by_caller || options.batch_bytes.is_some();
        let size_for = |weight| batch_bytes(engine, &dataset, &schema, options, weight);
        let decoded_size = size_for(1 + SCRATCH_FACTOR);
        let decoding = DeviceDecoding::choose(compute, &dataset, options.decoder, decoded_size)?;
        let size = if decoding.is_some() { decoded_size } else { size_for(1) };
        let batch = BatchSize { joins, ..BatchSize::of(size) };
        let on_device = decoding.and_then(|decoding| Some((decoding, dataset.again()?)));
        let decoding = on_device.as_ref().map(|(decoding, _)| decoding.clone());
        Ok(Self {
            pipeline: LoadPipeline::start(compute, dataset, pacing(batch, options), decoding)?,
            on_device,
            batch,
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
        let batch = match self.pipeline.next() {
            Ok(Some(batch)) => batch,
            Err(error) if is_worth_another_try(&error) => {
                let Some((_, dataset)) = self.on_device.take() else { return Err(error) };
                tracing::debug!(target: "pinframe", %error, row = self.rows, "the host decodes the rest");
                let pacing = pacing(self.batch, &self.options);
                self.pipeline =
                    LoadPipeline::start(&self.compute, dataset.skip(self.rows), pacing, None)?;
                return self.next_batch();
            }
            end => return end,
        };
        let first_row = self.rows;
        self.rows += batch.num_rows();
        let batch = self.options.cast_batch(&self.compute, batch, &self.schema, first_row)?;
        count_decoded(&self.compute.engine, &batch, self.on_device.as_ref().map(|(it, _)| it));
        Ok(Some(batch))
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
        let share = engine.device_room() / (weight * options.prefetch + BATCHES_BESIDE_PREFETCH);
        let fields = zip(dataset.schema.fields(), schema.fields());
        let widening =
            fields.map(|(a, b)| widening(a.data_type(), b.data_type())).fold(1, usize::max);
        (share / widening).clamp(SMALLEST_LOADED_BATCH, LARGEST_LOADED_BATCH)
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
