//! Handing resident data to other GPU libraries, and taking theirs.

use std::ffi::c_void;
use std::sync::Arc;

use arrow_schema::ffi::FFI_ArrowSchema;
use arrow_schema::{Field, SchemaRef};

use super::{Device, observe};
use crate::column::{DeviceBatch, DeviceColumn, Resident};
use crate::completion::Fence;
use crate::compute::DeviceMatrix;
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::interop::c_device::{self, ArrowDeviceArray, ArrowDeviceArrayStream, ImportedStream};
use crate::interop::dlpack::{self, AsTensor, DlpackTensor, TensorWaiter};
use crate::interop::for_cudf;
use crate::transfer::{StreamItem, Yields};

/// Arrow's C Device interface. None of these copies data, except a foreign buffer that is not aligned
/// for its values. On the host device, the arrays are the CPU's.
impl Device {
    /// Exports a batch as a struct array, with its schema. It does not wait: the array's event
    /// stands for any upload or kernel that still writes it. On the host device, which has no
    /// events, it does wait.
    ///
    /// The array holds its memory, as does each child that is moved out of it, and any thread may
    /// release it. The memory is reused only after the GPU has finished all the work that was
    /// queued before the release.
    ///
    /// # Errors
    /// [`Error::WrongDevice`], and [`Error::Arrow`] for a name with a zero byte.
    pub fn export_batch(&self, batch: &DeviceBatch) -> Result<(ArrowDeviceArray, FFI_ArrowSchema)> {
        observe!(self, "export");
        let schema = FFI_ArrowSchema::try_from(&**batch.schema())?;
        Ok((c_device::export_batch(&self.compute, batch)?, schema))
    }

    /// Exports one column as [`Device::export_batch`] does, under a nullable field without a name.
    pub fn export_column(
        &self,
        column: &DeviceColumn,
    ) -> Result<(ArrowDeviceArray, FFI_ArrowSchema)> {
        observe!(self, "export");
        let schema = FFI_ArrowSchema::try_from(Field::new("", column.data_type().clone(), true))?;
        Ok((c_device::export_column(&self.compute, column)?, schema))
    }

    /// Exports batches of this schema as a stream. Each batch is made and exported when the
    /// consumer asks for it. The stream keeps the device open.
    pub fn export_stream<Item: StreamItem<DeviceBatch> + 'static>(
        &self,
        schema: SchemaRef,
        batches: impl IntoIterator<Item = Item, IntoIter: Send + 'static>,
    ) -> ArrowDeviceArrayStream {
        c_device::export_stream(&self.compute, schema, batches.into_iter().map(Yields::into_batch))
    }

    /// Takes over a struct array as a batch. Otherwise it is like [`Device::import_column`], except
    /// that it also waits to count the nulls of a non-nullable field whose array may have some.
    ///
    /// # Safety
    /// The rules of [`Device::import_column`] apply.
    pub unsafe fn import_batch(
        &self,
        array: ArrowDeviceArray,
        schema: &FFI_ArrowSchema,
    ) -> Result<DeviceBatch> {
        observe!(self, "import");
        // SAFETY: the caller's promise.
        unsafe { c_device::import_batch(&self.compute, array, &c_device::read_schema(schema)?) }
    }

    /// Takes over an array of this GPU, or of pinned or unified memory. Every use is ordered after
    /// its event. The call waits for that event only where it must read a size from the device, as
    /// for strings.
    ///
    /// The array is released on a background thread, once its last buffer is dropped and all work on
    /// it is done. Until then it is [adopted](Device::adopt_raw), and not
    /// [trusted](DeviceColumn::is_trusted).
    ///
    /// # Errors
    /// [`Error::InvalidArray`] or [`Error::Arrow`] for a malformed struct,
    /// [`Error::NestingTooDeep`], and [`Error::InvalidArgument`] for another device's array.
    ///
    /// # Safety
    /// Each pointer must be null or as the interface says: buffers are as long as the rows, the last
    /// offset or their stated size imply, and do not change once the event has passed. The interface
    /// passes no sizes, so that cannot be checked.
    pub unsafe fn import_column(
        &self,
        array: ArrowDeviceArray,
        schema: &FFI_ArrowSchema,
    ) -> Result<DeviceColumn> {
        observe!(self, "import");
        // SAFETY: the caller's promise.
        unsafe { c_device::import_column(&self.compute, array, &c_device::read_field(schema)?) }
    }

    /// Reads a stream's schema, and gives an iterator that imports each batch like
    /// [`Device::import_batch`]. Both block as the producer does.
    ///
    /// # Safety
    /// The rules of [`Device::import_column`] apply to each batch.
    pub unsafe fn import_stream(&self, stream: ArrowDeviceArrayStream) -> Result<ImportedStream> {
        // SAFETY: the caller's promise.
        unsafe { c_device::import_stream(&self.compute, Box::new(stream), |array| array) }
    }

    /// Returns the same rows in a form that cuDF takes, to be exported. `LargeList` becomes `List`,
    /// and unsigned dictionary keys become signed. At every depth a null struct's fields become
    /// null, null lists and strings become empty, and nulls are counted. It blocks to find what
    /// needs that.
    ///
    /// It allocates and copies only those offsets, keys that must widen, those fields' bitmaps, foreign
    /// bitmaps, and lists or strings with something under a null. It also copies a slice that cuDF would
    /// misread: a child with an offset, offsets that do not start at zero, or more rows than it can count.
    ///
    /// # Errors
    /// [`Error::CannotConvert`] names a column that cuDF has no type for, or would take for the storage
    /// of its extension type, and [`Error::TooLarge`] one
    /// of 2³¹ rows or list items.
    pub fn for_cudf<R: Resident>(&self, resident: &R) -> Result<R> {
        observe!(self, "for_cudf");
        for_cudf(&self.compute, &resident.to_table()).map(R::from_table)
    }
}

/// DLPack 1.x. None of these copies data, except a foreign tensor that is not aligned for its values.
impl Device {
    /// Exports a tensor, a matrix, or a column of integers or floats. Each level of fixed-size
    /// lists is one more dimension. It blocks until the kernels that use the values are done.
    /// Downloads of them, and loans that are still open, are not waited for.
    ///
    /// A [`DeviceTensor`](crate::DeviceTensor) is marked writable. Anything else
    /// is marked read-only, but some consumers write it anyway, and every column on that
    /// memory would see it. So from here on pinframe relies on nothing that it knew about those
    /// bytes. The memory is released as after [`Device::export_batch`].
    ///
    /// # Errors
    /// [`Error::WrongType`], and [`Error::InvalidArgument`] for nulls. Each names its remedy.
    pub fn export_dlpack(&self, source: &impl AsTensor) -> Result<DlpackTensor> {
        observe!(self, "export");
        dlpack::export_tensor(&self.compute, source, TensorWaiter::Caller)
    }

    /// Works like [`Device::export_dlpack`], but the consumer's stream waits in place of this
    /// thread. It blocks only to count nulls that the host does not know of.
    ///
    /// # Safety
    /// `stream` must be a live `CUstream`, as for [`Device::lend_raw`].
    pub unsafe fn export_dlpack_on(
        &self,
        source: &impl AsTensor,
        stream: *mut c_void,
    ) -> Result<DlpackTensor> {
        observe!(self, "export");
        // SAFETY: the caller's promise.
        let stream = unsafe { self.engine.driver().borrow_stream(stream as usize)? };
        dlpack::export_tensor(&self.compute, source, TensorWaiter::Stream(&stream))
    }

    /// Takes over a contiguous tensor as a column, with no wait. Each dimension after the first is a
    /// level of fixed-size lists, and Booleans arrive as UInt8, for [`Device::to_boolean`]. Otherwise
    /// it is like [`Device::adopt_raw`].
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] for a version, device, type or strides that do not fit, with the
    /// remedy.
    ///
    /// # Safety
    /// The tensor's memory must be as it says, and unchanged once `ready_on` is done, which must be a
    /// live `CUstream`.
    pub unsafe fn import_dlpack(
        &self,
        tensor: DlpackTensor,
        ready_on: Option<*mut c_void>,
    ) -> Result<DeviceColumn> {
        observe!(self, "import");
        // SAFETY: the caller's promise.
        unsafe { dlpack::import_tensor(&self.compute, tensor, self.fence_after(ready_on)?) }
    }

    /// Works like [`Device::import_dlpack`] for a tensor of two dimensions, in either order.
    ///
    /// # Safety
    /// The rules of [`Device::import_dlpack`] apply.
    pub unsafe fn import_dlpack_matrix(
        &self,
        tensor: DlpackTensor,
        ready_on: Option<*mut c_void>,
    ) -> Result<DeviceMatrix> {
        observe!(self, "import");
        // SAFETY: the caller's promise.
        unsafe { dlpack::import_matrix(&self.compute, tensor, self.fence_after(ready_on)?) }
    }

    /// Returns a fence behind the work that is queued on one of the application's streams, which
    /// must be live.
    pub(super) unsafe fn fence_after(
        &self,
        stream: Option<*mut c_void>,
    ) -> Result<Option<Arc<Fence>>> {
        self.engine.health().check()?;
        let Some(stream) = stream else { return Ok(None) };
        let driver = self.engine.driver();
        // SAFETY: the caller's promise.
        let stream = unsafe { driver.borrow_stream(stream as usize)? };
        Fence::record(driver, &stream).map(Some)
    }
}
