//! The shapes that travel: a batch, an array, or several batches. All take the same path.

use std::slice;
use std::sync::Arc;

use arrow_array::types::{
    ArrowDictionaryKeyType, ArrowPrimitiveType, ByteArrayType, ByteViewType, RunEndIndexType,
};
use arrow_array::*;
use arrow_schema::{Field, Schema, SchemaRef};

use self::sealed::{Merges, Receives, Sends, Started, Via};

use super::describe::Dictionaries;
use super::download::DownloadOptions;
use super::earlier::Earlier;
use super::engine::Engine;
use super::pending::Pending;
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
pub trait UploadMerged: Merges<Self::Merged> + Clone + Send + 'static {
    /// What they become on the device.
    type Merged: Send + 'static;
}

pub(crate) mod sealed {
    use super::*;

    pub struct Via<'a>(pub(crate) &'a Engine);

    pub struct Started<T>(pub(crate) Pending<T>);

    pub trait Sends<Resident> {
        fn send(&self, via: Via<'_>) -> Result<Started<Resident>>;

        /// The same data, under handles of its own.
        fn owned(&self) -> Box<dyn Sends<Resident> + Send>;
    }

    pub trait Merges<Merged>: Sized {
        fn merge(chunks: &[Self], via: Via<'_>) -> Result<Started<Merged>>;
    }

    pub trait Receives<Host> {
        fn receive(&self, via: Via<'_>, options: &DownloadOptions) -> Result<Started<Host>>;
    }
}

macro_rules! uploads {
    ($resident:ty, |$this:ident, $engine:ident| $body:expr, $owned:expr, $([$($generics:tt)*] $source:ty),+ $(,)?) => {$(
        impl<$($generics)*> Upload for $source {
            type Resident = $resident;
        }

        impl<$($generics)*> Sends<$resident> for $source {
            fn send(&self, Via($engine): Via<'_>) -> Result<Started<$resident>> {
                let $this = self;
                Ok(Started($body))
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
    |batch, engine| engine.upload_batches([slice::from_ref(batch)].into_iter(), None)?.map(only),
    batch.clone(),
    [] RecordBatch,
);

uploads!(
    DeviceTable,
    |batches, engine| {
        let schema = batches.first().map_or_else(|| Arc::new(Schema::empty()), RecordBatch::schema);
        engine.upload_table(schema, batches)?
    },
    batches.to_vec(),
    [] [RecordBatch],
    [const N: usize] [RecordBatch; N],
    [] Vec<RecordBatch>,
);

uploads!(DeviceColumn, |array, engine| engine.upload_chunks([array as &dyn Array], None)?, make_array(array.to_data()), ['a] dyn Array + 'a);

uploads!(
    DeviceColumn,
    |array, engine| engine.upload_chunks([array as &dyn Array], None)?,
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
    fn merge(batches: &[Self], Via(engine): Via<'_>) -> Result<Started<DeviceBatch>> {
        let first = batches.first().ok_or_else(Error::no_batches)?;
        check_schemas(first.schema_ref(), batches.iter().map(Self::schema_ref))?;
        Ok(Started(engine.upload_batches([batches].into_iter(), None)?.map(only)))
    }
}

impl UploadMerged for ArrayRef {
    type Merged = DeviceColumn;
}

impl Merges<DeviceColumn> for ArrayRef {
    fn merge(arrays: &[Self], Via(engine): Via<'_>) -> Result<Started<DeviceColumn>> {
        check_chunk_types(arrays.iter().map(|array| array.data_type()))?;
        Ok(Started(engine.upload_chunks(arrays.iter().map(|array| &**array), None)?))
    }
}

macro_rules! downloads {
    ($resident:ty => $host:ty, |$this:ident, $engine:ident, $options:ident| $body:expr) => {
        impl Download for $resident {
            type Host = $host;
        }

        impl Receives<$host> for $resident {
            fn receive(
                &self,
                Via($engine): Via<'_>,
                $options: &DownloadOptions,
            ) -> Result<Started<$host>> {
                let $this = self;
                Ok(Started($body))
            }
        }
    };
}

downloads!(DeviceColumn => ArrayRef, |column, engine, options| {
    engine.download_column(column, options)?
});

downloads!(DeviceBatch => RecordBatch, |batch, engine, options| {
    engine.download_batches(Arc::new([batch.clone()]), options, None)?.map(only)
});

downloads!(DeviceTable => Vec<RecordBatch>, |table, engine, options| {
    engine.download_batches(table.batches().into(), options, None)?
});

fn only<T>(mut one: Vec<T>) -> T {
    one.swap_remove(0)
}

impl Engine {
    pub(crate) fn upload_chunks<'a>(
        &self,
        chunks: impl IntoIterator<Item = &'a dyn Array>,
        field: Option<&Field>,
    ) -> Result<Pending<DeviceColumn>> {
        Ok(self
            .upload([chunks], None, |description, chunks| description.push(chunks, field))?
            .map(only))
    }

    pub(crate) fn upload_table(
        &self,
        schema: SchemaRef,
        batches: &[RecordBatch],
    ) -> Result<Pending<DeviceTable>> {
        check_schemas(&schema, batches.iter().map(RecordBatch::schema_ref))?;
        Ok(self
            .upload_batches(batches.chunks(1), None)?
            .map(|batches| DeviceTable::from_checked(schema, batches)))
    }

    /// Each group becomes one batch. It must have at least one, and all of one schema.
    pub(crate) fn upload_batches<'a>(
        &self,
        groups: impl Iterator<Item = &'a [RecordBatch]> + Clone,
        stream: Option<&mut Dictionaries>,
    ) -> Result<Pending<Vec<DeviceBatch>>> {
        let shape = |group: &[RecordBatch]| {
            (
                group[0].schema(),
                group.iter().map(RecordBatch::num_rows).fold(0, usize::saturating_add),
            )
        };
        let shapes: Vec<_> = groups.clone().map(shape).collect();
        let columns =
            groups.flat_map(|group| (0..group[0].num_columns()).map(move |index| (group, index)));
        let pending = self.upload(columns, stream, |description, (group, index)| {
            let field = group[0].schema_ref().field(index);
            description.push(group.iter().map(|batch| &**batch.column(index)), Some(field))
        });
        Ok(pending?.map(|columns| {
            let mut columns = columns.into_iter();
            let resident = |(schema, rows): (SchemaRef, usize)| {
                let columns = columns.by_ref().take(schema.fields().len()).collect();
                // SAFETY: they have the types and lengths of valid batches' columns.
                unsafe { DeviceBatch::new(schema, columns, rows) }
            };
            shapes.into_iter().map(resident).collect()
        }))
    }

    pub(crate) fn download_column(
        &self,
        column: &DeviceColumn,
        options: &DownloadOptions,
    ) -> Result<Pending<ArrayRef>> {
        Ok(self.download(vec![column.clone()], |_| String::new(), options, None)?.map(only))
    }

    pub(crate) fn download_batches(
        &self,
        batches: Arc<[DeviceBatch]>,
        options: &DownloadOptions,
        stream: Option<&mut Earlier>,
    ) -> Result<Pending<Vec<RecordBatch>>> {
        let columns = batches.iter().flat_map(DeviceBatch::columns).cloned().collect();

        let named = batches.clone();
        let name_of = move |index| {
            let mut fields = named.iter().flat_map(|batch| batch.schema().fields());
            fields.nth(index).map(|field| field.name().clone()).unwrap_or_default()
        };
        Ok(self.download(columns, name_of, options, stream)?.map(move |arrays| {
            let mut arrays = arrays.into_iter();
            let on_host = |batch: &DeviceBatch| {
                let arrays = arrays.by_ref().take(batch.num_columns()).collect();
                // SAFETY: a device batch's columns match its schema and its row count.
                unsafe {
                    RecordBatch::new_unchecked(batch.schema().clone(), arrays, batch.num_rows())
                }
            };
            batches.iter().map(on_host).collect()
        }))
    }
}
