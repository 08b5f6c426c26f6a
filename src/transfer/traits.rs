//! The types that travel: a batch, an array, or several batches. All take the same path.

use std::slice;
use std::sync::Arc;

use arrow_array::types::{
    ArrowDictionaryKeyType, ArrowPrimitiveType, ByteArrayType, ByteViewType, RunEndIndexType,
};
use arrow_array::*;
use arrow_schema::Schema;

use super::batches::only;
use super::download::DownloadOptions;
use super::engine::Engine;
use super::pending::Pending;
use crate::call::Call;
use crate::column::{
    DeviceBatch, DeviceColumn, DeviceTable, Resident, check_chunk_types, check_schemas,
};
use crate::error::{Error, Result};

/// What [`Device::upload`](crate::Device::upload) takes. The trait is sealed.
///
/// | From | To |
/// | --- | --- |
/// | [`RecordBatch`] | [`DeviceBatch`] |
/// | [`ArrayRef`], `dyn Array`, or an array of a concrete type | [`DeviceColumn`] |
/// | A slice, array or `Vec` of batches that share a schema | [`DeviceTable`] |
///
/// No batches at all make a table with an empty schema.
#[expect(private_bounds, reason = "it seals the trait, and hides its methods")]
pub trait Upload: Sends<Self::Resident> {
    /// What it becomes on the device.
    type Resident: Send + 'static;
}

/// What [`Device::download`](crate::Device::download) takes. The trait is sealed.
///
/// | From | To |
/// | --- | --- |
/// | [`DeviceBatch`] | [`RecordBatch`] |
/// | [`DeviceColumn`] | [`ArrayRef`] |
/// | [`DeviceTable`] | `Vec<RecordBatch>` |
#[expect(private_bounds, reason = "it seals the trait, and hides its methods")]
pub trait Download: Resident + Receives<Self::Host> {
    /// What it becomes on the host.
    type Host: Send + 'static;
}

/// What [`Device::upload_merged`](crate::Device::upload_merged) joins. The trait is sealed.
///
/// | Several | Become one |
/// | --- | --- |
/// | [`RecordBatch`] | [`DeviceBatch`] |
/// | [`ArrayRef`] | [`DeviceColumn`] |
#[expect(private_bounds, reason = "it seals the trait, and hides its methods")]
pub trait UploadMerged: Merges<Self::Merged> + Clone + Send + 'static {
    /// What they become on the device.
    type Merged: Send + 'static;
}

pub(crate) trait Sends<Resident> {
    fn submit(&self, engine: &Engine, call: &mut Call) -> Result<Pending<Resident>>;

    /// Returns new handles to the same data, for a future to keep.
    fn owned(&self) -> Box<dyn Sends<Resident> + Send>;
}

pub(crate) trait Merges<Merged>: Sized {
    fn submit_merged(chunks: &[Self], engine: &Engine, call: &mut Call) -> Result<Pending<Merged>>;
}

pub(crate) trait Receives<Host> {
    fn submit(
        &self,
        engine: &Engine,
        call: &mut Call,
        options: &DownloadOptions,
    ) -> Result<Pending<Host>>;
}

macro_rules! uploads {
    ($resident:ty, |$this:ident, $engine:ident, $call:ident| $body:expr, $owned:expr, $([$($generics:tt)*] $source:ty),+ $(,)?) => {$(
        impl<$($generics)*> Upload for $source {
            type Resident = $resident;
        }

        impl<$($generics)*> Sends<$resident> for $source {
            fn submit(&self, $engine: &Engine, $call: &mut Call) -> Result<Pending<$resident>> {
                let $this = self;
                Ok($body)
            }

            fn owned(&self) -> Box<dyn Sends<$resident> + Send> {
                let $this = self;
                Box::new($owned)
            }
        }
    )+};
}

uploads!(
    DeviceBatch,
    |batch, engine, call| engine.upload_batches(call, [slice::from_ref(batch)].into_iter(), None)?.map(only),
    batch.clone(),
    [] RecordBatch,
);

uploads!(
    DeviceTable,
    |batches, engine, call| {
        let schema = batches.first().map_or_else(|| Arc::new(Schema::empty()), RecordBatch::schema);
        engine.upload_table(call, schema, batches)?
    },
    batches.to_vec(),
    [] [RecordBatch],
    [const N: usize] [RecordBatch; N],
    [] Vec<RecordBatch>,
);

uploads!(DeviceColumn, |array, engine, call| engine.upload_column(call, [array as &dyn Array], None)?, make_array(array.to_data()), ['a] dyn Array + 'a);

uploads!(
    DeviceColumn,
    |array, engine, call| engine.upload_column(call, [array as &dyn Array], None)?,
    make_array(array.to_data()),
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

impl UploadMerged for RecordBatch {
    type Merged = DeviceBatch;
}

impl Merges<DeviceBatch> for RecordBatch {
    fn submit_merged(
        batches: &[Self],
        engine: &Engine,
        call: &mut Call,
    ) -> Result<Pending<DeviceBatch>> {
        let first = batches.first().ok_or_else(Error::no_batches)?;
        check_schemas(first.schema_ref(), batches.iter().map(Self::schema_ref))?;
        Ok(engine.upload_batches(call, [batches].into_iter(), None)?.map(only))
    }
}

impl UploadMerged for ArrayRef {
    type Merged = DeviceColumn;
}

impl Merges<DeviceColumn> for ArrayRef {
    fn submit_merged(
        arrays: &[Self],
        engine: &Engine,
        call: &mut Call,
    ) -> Result<Pending<DeviceColumn>> {
        check_chunk_types(arrays.iter().map(|array| array.data_type()))?;
        engine.upload_column(call, arrays.iter().map(|array| &**array), None)
    }
}

macro_rules! downloads {
    ($resident:ty => $host:ty, |$this:ident, $engine:ident, $call:ident, $options:ident| $body:expr) => {
        impl Download for $resident {
            type Host = $host;
        }

        impl Receives<$host> for $resident {
            fn submit(
                &self,
                $engine: &Engine,
                $call: &mut Call,
                $options: &DownloadOptions,
            ) -> Result<Pending<$host>> {
                let $this = self;
                Ok($body)
            }
        }
    };
}

downloads!(DeviceColumn => ArrayRef, |column, engine, call, options| {
    engine.download_column(call, column, options)?
});

downloads!(DeviceBatch => RecordBatch, |batch, engine, call, options| {
    engine.download_batches(call, Arc::new([batch.clone()]), options, None)?.map(only)
});

downloads!(DeviceTable => Vec<RecordBatch>, |table, engine, call, options| {
    engine.download_batches(call, table.batches().into(), options, None)?
});
