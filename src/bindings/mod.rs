//! What the Python package needs beyond the public API. None of this is stable.

mod conversions;
#[cfg(feature = "files")]
mod enums;
mod query;
mod sparse;
mod tables;
mod tensors;

use std::ffi::c_void;
use std::ops::DerefMut;

use arrow_array::RecordBatch;
use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_schema::SchemaRef;

pub use self::conversions::*;
#[cfg(feature = "files")]
pub use self::enums::check_enums;
pub use self::query::*;
pub use self::sparse::*;
pub use self::tables::*;
pub use self::tensors::*;
use crate::driver::Stream;
pub use crate::interop::Root;
pub use crate::interop::c_device::release::Foreign;
pub use crate::interop::dlpack::foreign::{
    ExportedTensor, LegacyTensor, is_boolean, tensor_from_parts,
};
use crate::interop::{self, wide_integers};
#[cfg(feature = "files")]
pub use crate::io::FileSource;
pub use crate::system::interrupt::interruptible;
use crate::{
    ArrowDeviceArray, ArrowDeviceArrayStream, Dataset, Device, ImportedStream, LoadOptions, Result,
};

/// Returns the bytes of memory that this process may use.
pub fn memory_limit() -> usize {
    crate::system::memory_limit()
}

/// Returns `task(0)` to `task(count - 1)`, which the caller computes with the device's free workers.
/// No task runs any more once it has returned.
pub fn in_parallel<R: Send + Sync + 'static>(
    device: &Device,
    count: usize,
    task: impl Fn(usize) -> R + Send + Sync + 'static,
) -> Result<Vec<R>> {
    device.engine.check_process()?;
    device.engine.workers().map(count, task)
}

/// Has one of the device's workers drop a value.
pub fn drop_on_worker(device: &Device, value: impl Send + 'static) {
    if device.engine.check_process().is_ok() {
        device.engine.workers().spawn(move || drop(value));
    }
}

/// Returns the Float16 that a cast rounds a double to.
pub fn nearest_f16(value: f64) -> f64 {
    crate::expr::nearest_f16(value).into()
}

/// Decides what a producer's arrays represent. A struct is a batch, unless the caller knows that it
/// is a column. Anything else is a column.
pub fn root_of(schema: &FFI_ArrowSchema, is_column: bool) -> Root {
    if is_column || interop::c_device::read_schema(schema).is_err() {
        Root::Column
    } else {
        Root::Batch
    }
}

/// Returns the schema of the batches that arrays of this type represent.
pub fn schema_of(schema: &FFI_ArrowSchema, root: Root) -> Result<SchemaRef> {
    root.schema(schema)
}

/// # Safety
/// The array must be valid Arrow of its schema, in the host's memory.
pub unsafe fn read_array(
    array: FFI_ArrowArray,
    schema: &FFI_ArrowSchema,
    root: Root,
) -> Result<RecordBatch> {
    // SAFETY: the caller's promise.
    unsafe { root.batch(array, &root.schema(schema)?) }
}

/// Reads a stream of host batches. The stream is released when `stream` is dropped, and each array
/// passes through `adopt` first.
///
/// # Safety
/// Each array must be valid Arrow of the stream's schema, in the host's memory.
pub unsafe fn read_stream(
    stream: impl DerefMut<Target = FFI_ArrowArrayStream> + Send + 'static,
    root_of: impl FnOnce(&FFI_ArrowSchema) -> Root,
    adopt: fn(FFI_ArrowArray) -> FFI_ArrowArray,
) -> Result<(SchemaRef, impl Iterator<Item = Result<RecordBatch>> + Send + 'static)> {
    // SAFETY: the caller's promise.
    unsafe { interop::read_c_stream(stream, root_of, adopt) }
}

/// Works like [`Device::import_stream`], with `stream` and `adopt` as in [`read_stream`].
///
/// # Safety
/// The rules of [`Device::import_stream`] apply.
pub unsafe fn import_stream(
    device: &Device,
    stream: impl DerefMut<Target = ArrowDeviceArrayStream> + Send + 'static,
    adopt: fn(ArrowDeviceArray) -> ArrowDeviceArray,
) -> Result<ImportedStream> {
    // SAFETY: the caller's promise.
    unsafe { interop::c_device::import_stream(&device.compute, stream, adopt) }
}

/// Makes the thread that asks for a batch read the dataset's source, so that nothing is read ahead.
pub fn read_by_caller(mut dataset: Dataset) -> Dataset {
    dataset.is_read_by_caller = true;
    dataset
}

/// Returns a loader of paths and contents, which reads a pandas index beside the chosen columns. A
/// chosen name that is a single file's RangeIndex gives no column, unless the rows will be reordered.
#[cfg(feature = "files")]
pub fn loader_with_index(
    sources: Vec<FileSource>,
    is_list: bool,
    is_reordered: bool,
) -> crate::Loader {
    crate::Loader::with_index(sources, is_list, is_reordered)
}

/// Returns the number of rows in all the dataset's files, chosen or not.
pub fn all_rows(dataset: &Dataset) -> Option<usize> {
    dataset.all_rows
}

/// Returns a schema with the formats for 128-bit integers that only Polars reads.
pub fn schema_for_polars(schema: &FFI_ArrowSchema) -> Result<FFI_ArrowSchema> {
    wide_integers::for_polars(schema)
}

/// Makes the options' casts skip the columns of these names.
pub fn with_uncast(mut options: LoadOptions, names: Vec<String>) -> LoadOptions {
    options.uncast = names;
    options
}

/// A stream for a producer to order its tensor on.
pub struct ImportStream(Stream);

impl ImportStream {
    /// Creates a stream, or returns `None` on the host device.
    pub fn new(device: &Device) -> Result<Option<Self>> {
        device.engine.health().check()?;
        device.info().is_gpu().then(|| Stream::new(device.engine.driver()).map(Self)).transpose()
    }

    /// Returns the `CUstream`.
    pub fn handle(&self) -> *mut c_void {
        self.0.handle() as _
    }
}
