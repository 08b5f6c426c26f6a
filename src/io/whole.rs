//! Loads a whole dataset as one batch.

use std::iter::zip;
use std::mem;
use std::sync::Arc;

use arrow_schema::{DataType, Field, FieldRef, Schema, SchemaRef};

use super::batches::{batch_bytes, count_decoded};
use super::collect::join_column;
use super::fields::{map_all, with_keys_for};
use super::filter::RowFilter;
use super::groups::BatchSize;
use super::pages::{DeviceDecoding, is_worth_another_try};
use super::pipeline::{LoadPipeline, Pacing};
use super::progress::LoadProgress;
use super::retype::Retype;
use super::{Dataset, LoadBatches, LoadOptions};
use crate::column::{DeviceBatch, DeviceColumn};
use crate::completion::{Role, WhenShort};
use crate::compute::pages::OutputColumn;
use crate::compute::{Compute, Exactness};
use crate::error::{Error, MemoryKind, Result};
use crate::system::memory_limit;
use crate::tuning::pages::WHOLE_PREFETCH;
use crate::tuning::{DECODE_WINDOW, MAX_WHOLE_LOAD_WINDOW, WHOLE_LOAD_WINDOW_DIVISOR};

/// Loads a dataset as one batch. Columns that need no decoding and no cast are uploaded straight to
/// their final place, and the device decodes those of fixed width into theirs. The others arrive in
/// batches, which are joined one column at a time.
pub(crate) fn load_whole(
    compute: &Compute,
    mut dataset: Dataset,
    options: &LoadOptions,
) -> Result<DeviceBatch> {
    let engine = &compute.engine;
    engine.health().check()?;
    if dataset.filter.is_some() {
        return load_filtered(compute, dataset, options).map(|(batch, _)| batch);
    }
    let schema = options.schema_after_casts(&dataset.schema)?;
    let is_cast = schema != dataset.schema;
    let largest = dataset.least_bytes_as(&schema).max().filter(|_| is_cast || !dataset.is_stored);
    let needed = dataset.least_bytes_as(&schema).chain(largest).fold(0, usize::saturating_add);
    let budget = engine.pools.device.usage().budget;
    let room = engine.device_room();
    let free = if engine.call_options.when_short == WhenShort::Fail { room } else { budget };
    if needed > free {
        return Err(Error::DoesNotFit { needed, free, budget });
    }

    let spare = room.saturating_sub(needed).min(options.spare_bytes);
    // Progress is reported by the batch. Joining batches takes room for a column, whose size may be
    // underestimated, and a report is not worth a failed load.
    let wants_batches = options.progress.is_some()
        && dataset.least_bytes_as(&schema).all(|column| column <= spare / 2);
    // Stored values are read into memory where they share a batch with values of another layout.
    let counts_stored = is_cast || !dataset.is_uniform || wants_batches;
    let batch = BatchSize {
        counts_stored,
        ..BatchSize::of(batch_bytes(engine, &dataset, &schema, options, 1))
    };
    let progress = &LoadProgress::new(options.progress.clone(), dataset.rows);
    progress.report(0)?;
    let load = WholeLoad { compute, options, schema, batch, progress };
    if let Some(decoding) = DeviceDecoding::choose(compute, &dataset, options.decoder, batch.bytes)?
        && let Some(again) = dataset.again()
    {
        match load.on_device(dataset, decoding, spare) {
            Err(error) if is_worth_another_try(&error) => {
                tracing::debug!(target: "pinframe", %error, "the host decodes instead");
                dataset = again;
            }
            outcome => return outcome,
        }
    }
    let decoded_ahead =
        (memory_limit() / WHOLE_LOAD_WINDOW_DIVISOR).clamp(DECODE_WINDOW, MAX_WHOLE_LOAD_WINDOW);
    load.run(dataset, Pacing { batch, prefetch: options.prefetch, decoded_ahead }, None)
}

/// Works like [`load_whole`], and also returns how many rows it read, whether or not they passed a filter.
#[cfg(feature = "bindings")]
pub(crate) fn load_and_count(
    compute: &Compute,
    dataset: Dataset,
    options: &LoadOptions,
) -> Result<(DeviceBatch, usize)> {
    if dataset.filter.is_some() {
        return load_filtered(compute, dataset, options);
    }
    let batch = load_whole(compute, dataset, options)?;
    let rows = batch.num_rows();
    Ok((batch, rows))
}

/// Only the rows that pass need to fit, so they are loaded in batches and joined. It also counts the rows that it read.
fn load_filtered(
    compute: &Compute,
    dataset: Dataset,
    options: &LoadOptions,
) -> Result<(DeviceBatch, usize)> {
    let options = options.clone().prefetch(WHOLE_PREFETCH);
    let filter = dataset.filter.clone();
    let mut batches = LoadBatches::start(compute, dataset, &options)?;
    batches.keeps_empty = true;
    let schema = batches.schema().clone();
    let mut gathered = GatheredBatches::new(compute, schema.fields().len());
    for batch in &mut batches {
        gathered.add(batch)?;
    }
    // The row groups that were skipped may have had the last categories.
    for (position, dictionary) in filter.iter().flat_map(RowFilter::whole_dictionaries) {
        if dictionary.data_type() == schema.field(position).data_type() {
            gathered.columns[position].push(compute.upload_array(&*dictionary)?);
        }
    }
    let rows = batches.rows;
    drop(batches);
    Ok((gathered.finish(&schema, &[])?, rows))
}

/// The chunks of the columns that are joined once all have arrived.
struct GatheredBatches<'a> {
    compute: &'a Compute,
    columns: Vec<Vec<DeviceColumn>>,
    rows: usize,
    bytes: usize,
}

impl<'a> GatheredBatches<'a> {
    fn new(compute: &'a Compute, columns: usize) -> Self {
        Self { compute, columns: vec![Vec::new(); columns], rows: 0, bytes: 0 }
    }

    /// Restates a shortage of memory for the whole load.
    fn as_does_not_fit(&self, error: Error) -> Error {
        let Error::OutOfMemory { memory: MemoryKind::Device, asked, free, .. } = error else {
            return error;
        };
        let budget = self.compute.engine.pools.device.usage().budget;
        Error::DoesNotFit {
            needed: asked.saturating_add(self.bytes),
            free: free + self.bytes,
            budget,
        }
    }

    fn add(&mut self, batch: Result<DeviceBatch>) -> Result<()> {
        let batch = batch.map_err(|error| self.as_does_not_fit(error))?;
        self.rows = self.rows.saturating_add(batch.num_rows());
        self.bytes += batch.bytes();
        for (chunks, chunk) in self.columns.iter_mut().zip(batch.columns()) {
            chunks.push(chunk.clone());
        }
        Ok(())
    }

    /// Joins the columns. The batches have lacked those of the schema's that have a place.
    fn finish(
        mut self,
        schema: &Schema,
        places: &[Option<Arc<OutputColumn>>],
    ) -> Result<DeviceBatch> {
        let mut unplaced = mem::take(&mut self.columns).into_iter();
        let finish = |(index, field): (usize, &FieldRef)| match places.get(index) {
            Some(Some(place)) => Ok((field.clone(), place.finish(self.compute.engine.id, None)?)),
            _ => join_widening_if_needed(self.compute, field, unplaced.next().unwrap_or_default())
                .map_err(|error| self.as_does_not_fit(error)),
        };
        let (fields, columns): (Vec<_>, Vec<_>) =
            schema.fields().iter().enumerate().map(finish).collect::<Result<_>>()?;
        let schema = Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()));
        // SAFETY: each column has all the rows, and its field's type.
        Ok(unsafe { DeviceBatch::new(schema, columns.into(), self.rows) })
    }
}

struct WholeLoad<'a> {
    compute: &'a Compute,
    options: &'a LoadOptions,
    /// The schema after the casts.
    schema: SchemaRef,
    batch: BatchSize,
    progress: &'a LoadProgress,
}

impl WholeLoad<'_> {
    /// Loads with the device's decoder, which has `room` bytes beyond the table's. It never waits for memory,
    /// since the host's decoder needs less.
    fn on_device(
        &self,
        dataset: Dataset,
        mut decoding: DeviceDecoding,
        room: usize,
    ) -> Result<DeviceBatch> {
        let compute = &self
            .compute
            .with_call_options(self.compute.engine.call_options.without_waiting(Role::User));
        let (indices, placed): (Vec<_>, Vec<_>) =
            zip(dataset.schema.fields(), self.schema.fields())
                .enumerate()
                .filter(|(_, (before, after))| before == after)
                .filter_map(|(index, (field, _))| {
                    Some((
                        index,
                        (field.clone(), decoding.forms[index].filter(|it| it.can_be_placed())?),
                    ))
                })
                .unzip();
        for (index, place) in
            zip(indices, compute.allocate_places(dataset.rows.unwrap_or(0), &placed)?)
        {
            decoding.places[index] = Some(place);
        }
        let mut batch = self.batch;
        if self.options.batch_bytes.is_none() {
            (batch.encoded_bytes, batch.uncut_encoded_bytes) = decoding.whole_batch_bytes(room);
        }
        let pacing = Pacing { batch, prefetch: WHOLE_PREFETCH, decoded_ahead: DECODE_WINDOW };
        WholeLoad { compute, schema: self.schema.clone(), ..*self }.run(
            dataset,
            pacing,
            Some(decoding),
        )
    }

    fn run(
        &self,
        dataset: Dataset,
        pacing: Pacing,
        decoding: Option<DeviceDecoding>,
    ) -> Result<DeviceBatch> {
        let Self { compute, options, schema, .. } = self;
        let mut pipeline = LoadPipeline::start(compute, dataset, pacing, decoding.clone())?;
        let batch_schema = options.schema_after_casts(pipeline.schema())?;
        let mut gathered = GatheredBatches::new(compute, batch_schema.fields().len());
        while let Some(batch) = pipeline.next().transpose() {
            let first_row = gathered.rows;
            gathered
                .add(batch.and_then(|batch| {
                    options.cast_batch(compute, batch, &batch_schema, first_row)
                }))?;
            self.progress.report(gathered.rows)?;
        }
        let batch = gathered.finish(schema, decoding.as_ref().map_or(&[], |it| &it.places))?;
        count_decoded(&compute.engine, &batch, decoding.as_ref());
        Ok(batch)
    }
}

/// Joins a column's chunks. Headers need not tell how much text or which categories it has, so a
/// type that cannot hold all the chunks together is replaced by the nearest one that can.
fn join_widening_if_needed(
    compute: &Compute,
    field: &FieldRef,
    chunks: Vec<DeviceColumn>,
) -> Result<(FieldRef, DeviceColumn)> {
    let refusal = match join_column(compute, field, &chunks) {
        Err(refusal @ Error::CannotMerge { .. }) => refusal,
        joined => return Ok((field.clone(), joined?)),
    };
    let retype = Retype { compute, exactness: &|_| Exactness::Checked };
    let with_all = |field| with_large_offsets(with_wide_keys(without_order(field)));
    let changes: [&dyn Fn(Field) -> Field; 4] =
        [&without_order, &with_wide_keys, &with_large_offsets, &with_all];
    for change in changes {
        let field = Arc::new(map_all(field, &change));
        let chunks = chunks.iter().map(|chunk| retype.column(chunk, field.data_type()));
        match join_column(compute, &field, &chunks.collect::<Result<Vec<_>>>()?) {
            Err(Error::CannotMerge { .. }) => {}
            joined => return Ok((field, joined?)),
        }
    }
    Err(refusal)
}

fn without_order(field: Field) -> Field {
    field.with_dict_is_ordered(false)
}

fn with_wide_keys(field: Field) -> Field {
    with_keys_for(field, usize::MAX)
}

fn with_large_offsets(field: Field) -> Field {
    let large = match field.data_type() {
        DataType::Utf8 => DataType::LargeUtf8,
        DataType::Binary => DataType::LargeBinary,
        DataType::List(item) => DataType::LargeList(item.clone()),
        _ => return field,
    };
    field.with_data_type(large)
}
