//! The shapes that travel: a batch, an array, or several batches. All take the same path.

use std::sync::Arc;

use arrow_array::types::{
    ArrowDictionaryKeyType, ArrowPrimitiveType, ByteArrayType, ByteViewType, RunEndIndexType,
};
use arrow_array::*;
use arrow_schema::{Schema, SchemaRef};

use self::sealed::{Receives, Sends, Via};
use super::describe::Description;
use super::download::DownloadOptions;
use super::engine::Engine;
use crate::column::{DeviceBatch, DeviceColumn, DeviceTable, check_schemas};
use crate::error::Result;

/// What [`Device::upload`](crate::Device::upload) takes. The trait is sealed.
///
/// | From | To |
/// | --- | --- |
/// | [`RecordBatch`] | [`DeviceBatch`] |
/// | [`ArrayRef`], `dyn Array`, or an array of a concrete type | [`DeviceColumn`] |
/// | A slice, array or `Vec` of batches that share a schema | [`DeviceTable`] |
///
/// No batches at all make a table with an empty schema.
pub trait Upload: Sends<Self::Resident> {
    /// What it becomes on the device.
    type Resident;
}

/// What [`Device::download`](crate::Device::download) takes. The trait is sealed.
///
/// | From | To |
/// | --- | --- |
/// | [`DeviceBatch`] | [`RecordBatch`] |
/// | [`DeviceColumn`] | [`ArrayRef`] |
/// | [`DeviceTable`] | `Vec<RecordBatch>` |
pub trait Download: Receives<Self::Host> {
    /// What it becomes on the host.
    type Host;
}

pub(crate) mod sealed {
    use super::*;

    pub struct Via<'a>(pub(crate) &'a Engine);

    pub trait Sends<Resident> {
        fn send(&self, via: Via<'_>) -> Result<Resident>;
    }

    pub trait Receives<Host> {
        fn receive(&self, via: Via<'_>, options: &DownloadOptions) -> Result<Host>;
    }
}

macro_rules! uploads {
    ($resident:ty, |$this:ident, $engine:ident| $body:expr, $([$($generics:tt)*] $source:ty),+ $(,)?) => {$(
        impl<$($generics)*> Upload for $source {
            type Resident = $resident;
        }

        impl<$($generics)*> Sends<$resident> for $source {
            fn send(&self, Via($engine): Via<'_>) -> Result<$resident> {
                let $this = self;
                $body
            }
        }
    )+};
}

uploads!(
    DeviceBatch,
    |batch, engine| Ok(engine.upload_batches(std::slice::from_ref(batch))?.remove(0)),
    [] RecordBatch,
);

uploads!(
    DeviceTable,
    |batches, engine| {
        let schema = batches.first().map_or_else(|| Arc::new(Schema::empty()), RecordBatch::schema);
        engine.upload_table(schema, batches)
    },
    [] [RecordBatch],
    [const N: usize] [RecordBatch; N],
    [] Vec<RecordBatch>,
);

uploads!(DeviceColumn, |array, engine| engine.upload_array(array), ['a] dyn Array + 'a);

uploads!(
    DeviceColumn,
    |array, engine| engine.upload_array(array),
    [] ArrayRef,
    [] NullArray,
    [] BooleanArray,
    [T: ArrowPrimitiveType] PrimitiveArray<T>,
    [T: ByteArrayType] GenericByteArray<T>,
    [T: ByteViewType + ?Sized] GenericByteViewArray<T>,
    [] FixedSizeBinaryArray,
    [O: OffsetSizeTrait] GenericListArray<O>,
    [O: OffsetSizeTrait] GenericListViewArray<O>,
    [] FixedSizeListArray,
    [] StructArray,
    [] MapArray,
    [] UnionArray,
    [K: ArrowDictionaryKeyType] DictionaryArray<K>,
    [R: RunEndIndexType] RunArray<R>,
);

impl Download for DeviceColumn {
    type Host = ArrayRef;
}

impl Receives<ArrayRef> for DeviceColumn {
    fn receive(&self, Via(engine): Via<'_>, options: &DownloadOptions) -> Result<ArrayRef> {
        Ok(engine.download(&[self], options)?.remove(0))
    }
}

impl Download for DeviceBatch {
    type Host = RecordBatch;
}

impl Receives<RecordBatch> for DeviceBatch {
    fn receive(&self, Via(engine): Via<'_>, options: &DownloadOptions) -> Result<RecordBatch> {
        Ok(engine.download_batches(std::slice::from_ref(self), options)?.remove(0))
    }
}

impl Download for DeviceTable {
    type Host = Vec<RecordBatch>;
}

impl Receives<Vec<RecordBatch>> for DeviceTable {
    fn receive(&self, Via(engine): Via<'_>, options: &DownloadOptions) -> Result<Vec<RecordBatch>> {
        engine.download_batches(self.batches(), options)
    }
}

impl Engine {
    fn upload_array(&self, array: &dyn Array) -> Result<DeviceColumn> {
        let mut description = Description::default();
        description.push(array, "")?;
        Ok(self.upload(description)?.remove(0))
    }

    pub(crate) fn upload_table(
        &self,
        schema: SchemaRef,
        batches: &[RecordBatch],
    ) -> Result<DeviceTable> {
        check_schemas(&schema, batches.iter().map(RecordBatch::schema_ref))?;
        DeviceTable::try_new(schema, self.upload_batches(batches)?)
    }

    fn upload_batches(&self, batches: &[RecordBatch]) -> Result<Vec<DeviceBatch>> {
        let mut description = Description::default();
        for batch in batches {
            for (field, array) in batch.schema_ref().fields().iter().zip(batch.columns()) {
                description.push(array, field.name())?;
            }
        }
        let mut columns = self.upload(description)?.into_iter();
        let resident = |batch: &RecordBatch| {
            let columns = columns.by_ref().take(batch.num_columns()).collect();
            // SAFETY: they have the types and lengths of this valid batch's columns.
            unsafe { DeviceBatch::new(batch.schema(), columns, batch.num_rows()) }
        };
        Ok(batches.iter().map(resident).collect())
    }

    fn download_batches(
        &self,
        batches: &[DeviceBatch],
        options: &DownloadOptions,
    ) -> Result<Vec<RecordBatch>> {
        let columns: Vec<&DeviceColumn> = batches.iter().flat_map(DeviceBatch::columns).collect();
        let mut arrays = self.download(&columns, options)?.into_iter();
        let on_host = |batch: &DeviceBatch| {
            let arrays = arrays.by_ref().take(batch.num_columns()).collect();
            // SAFETY: a device batch's columns match its schema and its row count.
            unsafe { RecordBatch::new_unchecked(batch.schema().clone(), arrays, batch.num_rows()) }
        };
        Ok(batches.iter().map(on_host).collect())
    }
}
