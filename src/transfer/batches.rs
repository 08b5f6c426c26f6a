//! Uploads and downloads of whole columns, batches and tables, alone or as the groups of a stream.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_schema::{Field, SchemaRef};

use super::describe::{Description, Dictionaries};
use super::dictionary_cache::DictionaryCache;
use super::download::DownloadOptions;
use super::engine::Engine;
use super::pending::Pending;
use super::prefetch::{BatchTransfer, Unit};
use crate::call::Call;
use crate::column::{DeviceBatch, DeviceColumn, DeviceTable, Window, check_schemas};
use crate::completion::CallOptions;
use crate::driver::Direction;
use crate::error::Result;

impl Engine {
    /// Submits the upload of arrays that become one column.
    pub(crate) fn upload_column<'a>(
        &self,
        call: &mut Call,
        arrays: impl IntoIterator<Item = &'a dyn Array>,
        field: Option<&Field>,
    ) -> Result<Pending<DeviceColumn>> {
        let pending = self
            .upload(call, [arrays], None, |description, arrays| description.push(arrays, field))?;
        Ok(pending.map(only))
    }

    pub(crate) fn upload_table(
        &self,
        call: &mut Call,
        schema: SchemaRef,
        batches: &[RecordBatch],
    ) -> Result<Pending<DeviceTable>> {
        check_schemas(&schema, batches.iter().map(RecordBatch::schema_ref))?;
        let pending = self.upload_batches(call, batches.chunks(1), None)?;
        Ok(pending.map(|batches| DeviceTable::from_checked(schema, batches)))
    }

    /// Submits an upload in which each unit becomes one batch. A unit must have at least one batch, and all
    /// of one schema.
    pub(crate) fn upload_batches<'a>(
        &self,
        call: &mut Call,
        units: impl Iterator<Item = &'a [RecordBatch]> + Clone,
        sent_dictionaries: Option<&mut Dictionaries>,
    ) -> Result<Pending<Vec<DeviceBatch>>> {
        let mut headers = Vec::new();
        for unit in units.clone() {
            let rows = unit.iter().map(RecordBatch::num_rows).fold(0, usize::saturating_add);
            headers.push((unit[0].schema(), rows));
        }
        let columns =
            units.flat_map(|unit| (0..unit[0].num_columns()).map(move |index| (unit, index)));
        let describe = |description: &mut Description, (unit, index): (&[RecordBatch], usize)| {
            let field = unit[0].schema_ref().field(index);
            description.push(unit.iter().map(|batch| &**batch.column(index)), Some(field))
        };
        self.upload_into(call, columns, sent_dictionaries, describe, |columns| {
            let mut columns = columns.into_iter();
            let mut batches = Vec::with_capacity(headers.len());
            for (schema, rows) in headers {
                let columns = columns.by_ref().take(schema.fields().len()).collect();
                // SAFETY: the columns have the types and lengths of valid batches' columns.
                batches.push(unsafe { DeviceBatch::new(schema, columns, rows) });
            }
            batches
        })
    }

    pub(crate) fn download_column(
        &self,
        call: &mut Call,
        column: &DeviceColumn,
        options: &DownloadOptions,
    ) -> Result<Pending<ArrayRef>> {
        Ok(self.download(call, vec![column.clone()], |_| String::new(), options, None)?.map(only))
    }

    pub(crate) fn download_batches(
        &self,
        call: &mut Call,
        batches: Arc<[DeviceBatch]>,
        options: &DownloadOptions,
        cache: Option<&mut DictionaryCache>,
    ) -> Result<Pending<Vec<RecordBatch>>> {
        let columns = batches.iter().flat_map(DeviceBatch::columns).cloned().collect();
        let named = batches.clone();
        let name_of = move |index| {
            let mut fields = named.iter().flat_map(|batch| batch.schema().fields());
            fields.nth(index).map(|field| field.name().clone()).unwrap_or_default()
        };
        Ok(self.download(call, columns, name_of, options, cache)?.map(move |arrays| {
            let mut arrays = arrays.into_iter();
            let mut on_host = Vec::with_capacity(batches.len());
            for batch in batches.iter() {
                let (schema, rows) = (batch.schema().clone(), batch.num_rows());
                let arrays = arrays.by_ref().take(batch.num_columns()).collect();
                // SAFETY: a device batch's columns match its schema and its number of rows.
                on_host.push(unsafe { RecordBatch::new_unchecked(schema, arrays, rows) });
            }
            on_host
        }))
    }
}

pub(super) fn only<T>(mut one: Vec<T>) -> T {
    one.swap_remove(0)
}

/// How a stream's batches go to the device.
#[derive(Default)]
pub(crate) struct BatchUpload {
    /// The dictionaries of the batch that was sized last.
    counted: Dictionaries,
    /// The dictionaries of the group that was submitted last.
    sent: Dictionaries,
}

impl BatchTransfer for BatchUpload {
    type In = RecordBatch;
    type Out = DeviceBatch;

    fn direction(&self) -> Direction {
        Direction::Upload
    }

    fn size(&mut self, batch: &RecordBatch) -> usize {
        Description::size_of(batch.columns(), &mut self.counted)
    }

    fn submit(
        &mut self,
        engine: &Engine,
        call: &mut Call,
        units: &[Unit<RecordBatch>],
    ) -> Result<Pending<Vec<DeviceBatch>>> {
        engine.upload_batches(
            call,
            units.iter().map(|unit| &unit.batches[..]),
            Some(&mut self.sent),
        )
    }

    fn release_dictionaries(&mut self) -> bool {
        self.counted = Dictionaries::default();
        !mem::take(&mut self.sent).is_empty()
    }

    fn can_merge(&self, first: &RecordBatch, next: &RecordBatch) -> bool {
        first.schema_ref() == next.schema_ref()
    }
}

/// Returns a batch with the same rows that is cheaper to download, if there is one. That takes kernels,
/// which this layer does not have.
pub(crate) type Compact =
    Box<dyn Fn(&DeviceBatch, &CallOptions) -> Option<DeviceBatch> + Send + Sync>;

/// How a stream's batches come to the host.
pub(crate) struct BatchDownload {
    pub(super) options: DownloadOptions,
    compact: Compact,
    /// The addresses of the dictionary buffers of the batch that was sized last.
    counted: HashSet<u64>,
    cache: DictionaryCache,
}

impl BatchDownload {
    pub(crate) fn new(compact: Compact) -> Self {
        Self {
            options: DownloadOptions::new(),
            compact,
            counted: HashSet::new(),
            cache: DictionaryCache::default(),
        }
    }
}

impl BatchTransfer for BatchDownload {
    type In = DeviceBatch;
    type Out = RecordBatch;

    fn direction(&self) -> Direction {
        Direction::Download
    }

    fn size(&mut self, batch: &DeviceBatch) -> usize {
        let before = mem::take(&mut self.counted);
        let (mut bytes, mut repeated) = (0, 0);
        let mut count_dictionary = |window: Window<'_>| {
            if !self.counted.insert(window.address) || before.contains(&window.address) {
                repeated += window.len;
            }
        };
        for column in batch.columns() {
            column.for_each_window(&mut |window| bytes += window.len);
            column.for_each_dictionary(&mut |values| values.for_each_window(&mut count_dictionary));
        }
        bytes - repeated
    }

    fn submit(
        &mut self,
        engine: &Engine,
        call: &mut Call,
        units: &[Unit<DeviceBatch>],
    ) -> Result<Pending<Vec<RecordBatch>>> {
        let compact =
            |batch| (self.compact)(batch, call.options()).unwrap_or_else(|| batch.clone());
        let batches = units.iter().flat_map(|unit| &unit.batches).map(compact).collect();
        engine.download_batches(call, batches, &self.options, Some(&mut self.cache))
    }

    fn release_dictionaries(&mut self) -> bool {
        !mem::take(&mut self.cache).is_empty()
    }

    fn may_fail_on_landing(&self, batch: &DeviceBatch) -> bool {
        !batch.columns().iter().all(DeviceColumn::is_trusted)
    }

    fn is_being_written(&self, batch: &DeviceBatch) -> bool {
        let mut found = false;
        for column in batch.columns() {
            column.for_each_buffer(&mut |buffer| {
                found = found || buffer.unfinished_write().is_some_and(|write| !write.is_over());
            });
        }
        found
    }
}
