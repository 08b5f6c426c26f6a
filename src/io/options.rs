//! How to load, and the casts that it may ask for.

use std::ops::ControlFlow;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema, SchemaRef};

use super::fields::map_children;
use super::progress::ProgressCallback;
use super::retype::Retype;
use crate::column::{DeviceBatch, DeviceColumn};
use crate::compute::{Compute, Exactness};
use crate::error::{Error, Result};
use crate::tuning::DEFAULT_PREFETCH;

/// Who decodes Parquet's pages; see [`LoadOptions::decoder`]. The table is the same either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decoder {
    /// A GPU does, unless the host is faster: for little data, small batches or huge pages, and while
    /// other kernels fill the GPU.
    #[default]
    Auto,
    /// The host's cores do, and whole columns cross the link.
    Host,
    /// The device decodes every column that it can, even the host device. The host still has the other columns,
    /// and takes over if the device refuses a page or finds no memory.
    Device,
}

/// Choices for [`Device::load`](crate::Device::load) and
/// [`Device::load_batches`](crate::Device::load_batches).
#[derive(Clone, Debug)]
#[must_use]
pub struct LoadOptions {
    pub(super) casts: Vec<(DataType, DataType, Exactness)>,
    /// The names of columns that no cast applies to.
    pub(crate) uncast: Vec<String>,
    /// Whether a filtered load adds each row's position in the source as a last column, without a name.
    pub(crate) numbers_rows: bool,
    /// The most device memory that the load plans to use beyond its result's.
    pub(crate) spare_bytes: usize,
    pub(super) batch_bytes: Option<usize>,
    pub(super) prefetch: usize,
    pub(super) decoder: Decoder,
    pub(super) progress: Option<Arc<ProgressCallback>>,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl LoadOptions {
    /// Returns the default options.
    pub fn new() -> Self {
        Self {
            casts: Vec::new(),
            uncast: Vec::new(),
            numbers_rows: false,
            spare_bytes: usize::MAX,
            batch_bytes: None,
            prefetch: DEFAULT_PREFETCH,
            decoder: Decoder::Auto,
            progress: None,
        }
    }

    /// Turns each column of one integer or float type into another, on the device and batch by
    /// batch, checked like [`Device::cast`](crate::Device::cast). It reaches numbers at any depth,
    /// but not the storage of an extension type other than a tensor. Of several casts from one
    /// type, the last one applies.
    pub fn cast(mut self, from: DataType, to: DataType) -> Self {
        self.casts.insert(0, (from, to, Exactness::Checked));
        self
    }

    /// Works like [`LoadOptions::cast`], but converts as
    /// [`Device::cast_lossy`](crate::Device::cast_lossy) does, for example from Float64 to Float32.
    pub fn cast_lossy(mut self, from: DataType, to: DataType) -> Self {
        self.casts.insert(0, (from, to, Exactness::Lossy));
        self
    }

    /// The approximate size of a batch, before its casts. By default, the batches that are read
    /// ahead and six more fit the device memory that is available at the start, casts included.
    /// That default lies between 64 KiB and 64 MiB.
    pub fn batch_bytes(self, bytes: usize) -> Self {
        Self { batch_bytes: Some(bytes.max(1)), ..self }
    }

    /// How many batches are on the device or on their way before they are asked for. The default is
    /// 2, and the number is clamped between 1 and 1,024.
    pub fn prefetch(self, batches: usize) -> Self {
        Self { prefetch: batches.clamp(1, 1024), ..self }
    }

    /// Chooses who decodes Parquet's pages. [`Statistics`](crate::Statistics) tells who did.
    pub fn decoder(self, decoder: Decoder) -> Self {
        Self { decoder, ..self }
    }

    /// Reports the rows that have been read, and their total if the source tells it in advance. With a
    /// filter, both count the rows that are read, whether or not they pass.
    ///
    /// The callback runs at the start and after each batch, on the thread that waits for the load, and
    /// may use the device. The count only rises. [`ControlFlow::Break`] ends the load with
    /// [`Error::Cancelled`]. A [`DataLoader`](crate::DataLoader) reports each of its loads by itself.
    ///
    /// A whole load sends plain columns in one step, which leaves nothing to report in between. With a
    /// callback, it sends them in batches and joins those, if the device has room to spare for that.
    ///
    /// ```
    /// # use std::ops::ControlFlow;
    /// let options = pinframe::LoadOptions::new().progress(|rows, total| {
    ///     eprintln!("{rows} of {total:?} rows");
    ///     ControlFlow::Continue(())
    /// });
    /// ```
    pub fn progress(
        self,
        callback: impl Fn(usize, Option<usize>) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        let callback = ProgressCallback(AssertUnwindSafe(Box::new(callback)));
        Self { progress: Some(Arc::new(callback)), ..self }
    }

    pub(super) fn schema_after_casts(&self, schema: &SchemaRef) -> Result<SchemaRef> {
        let types = self.casts.iter().flat_map(|(from, to, _)| [from, to]);
        if let Some(other) = types.into_iter().find(|it| !it.is_integer() && !it.is_floating()) {
            let reason =
                format!("a load casts only between integer and float types, and not {other}");
            return Err(Error::invalid_argument(reason));
        }
        let cast = |field: &Arc<Field>| {
            if self.uncast.contains(field.name()) {
                Field::clone(field)
            } else {
                self.cast_field(field)
            }
        };
        let fields: Vec<_> = schema.fields().iter().map(cast).collect();
        Ok(Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone())))
    }

    fn cast_of(&self, data_type: &DataType) -> Option<(&DataType, Exactness)> {
        let (_, to, exactness) = self.casts.iter().find(|(from, ..)| from == data_type)?;
        Some((to, *exactness))
    }

    /// Applies the casts to a field. A tensor may have values of any type, but other extension
    /// types depend on their storage type, which therefore stays.
    fn cast_field(&self, field: &Field) -> Field {
        match (self.cast_of(field.data_type()), field.extension_type_name()) {
            (Some((to, _)), None) => field.clone().with_data_type(to.clone()),
            (_, Some(name)) if name != "arrow.fixed_shape_tensor" => field.clone(),
            _ => map_children(field, |child| self.cast_field(child)),
        }
    }

    /// Applies the casts to a batch. `schema` must be the batch's schema after its casts, and
    /// `first_row` is added to the row that an error names.
    pub(super) fn cast_batch(
        &self,
        compute: &Compute,
        batch: DeviceBatch,
        schema: &SchemaRef,
        first_row: usize,
    ) -> Result<DeviceBatch> {
        let exactness = |from: &DataType| self.cast_of(from).map_or(Exactness::Checked, |it| it.1);
        let retype = Retype { compute, exactness: &exactness };
        let cast = |(column, field): (&DeviceColumn, &Arc<Field>)| {
            if column.data_type() == field.data_type() {
                return Ok(column.clone());
            }
            retype.column(column, field.data_type()).map_err(|error| match error {
                Error::LossyCast { row, to, .. } => {
                    Error::LossyCast { column: field.name().clone(), row: first_row + row, to }
                }
                other => other,
            })
        };
        let columns =
            batch.columns().iter().zip(schema.fields()).map(cast).collect::<Result<_>>()?;
        // SAFETY: each column has its field's type now, and its rows and nulls as before.
        Ok(unsafe { DeviceBatch::new(schema.clone(), columns, batch.num_rows()) })
    }
}
