//! Streams of device batches, in both directions.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ops::DerefMut;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fmt, iter, ptr};

use arrow_schema::SchemaRef;
use arrow_schema::ffi::FFI_ArrowSchema;

use super::export::device_type_and_id;
use super::{ArrowDeviceArray, export_batch, import_batch, malformed, read_schema};
use crate::column::DeviceBatch;
use crate::compute::Compute;
use crate::error::{Error, ErrorKind, Result};
use crate::interop::c_stream::stream_failure;

type DeviceStreamCallback<Out> =
    unsafe extern "C" fn(*mut ArrowDeviceArrayStream, *mut Out) -> c_int;

/// The `ArrowDeviceArrayStream` of Arrow's C Device interface, with that layout. It is handed over
/// and released like an [`ArrowDeviceArray`]. No method copies data, allocates or blocks.
#[repr(C)]
#[derive(Debug)]
pub struct ArrowDeviceArrayStream {
    device_type: i32,
    get_schema: Option<DeviceStreamCallback<FFI_ArrowSchema>>,
    get_next: Option<DeviceStreamCallback<ArrowDeviceArray>>,
    get_last_error: Option<unsafe extern "C" fn(*mut Self) -> *const c_char>,
    release: Option<unsafe extern "C" fn(*mut Self)>,
    private_data: *mut c_void,
}

// SAFETY: the interface lets any thread call a stream, one at a time.
unsafe impl Send for ArrowDeviceArrayStream {}

impl ArrowDeviceArrayStream {
    /// Returns a released stream, for a producer to fill.
    pub const fn empty() -> Self {
        // SAFETY: zero is a value of every field.
        unsafe { std::mem::zeroed() }
    }

    /// Moves a stream out of a producer's struct, and leaves that struct released.
    ///
    /// # Safety
    /// `stream` must point to an `ArrowDeviceArrayStream` that is the caller's to move.
    pub unsafe fn from_raw(stream: *mut Self) -> Self {
        // SAFETY: the caller's promise.
        unsafe { stream.replace(Self::empty()) }
    }

    /// Returns whether the stream is released, and so holds nothing.
    pub fn is_released(&self) -> bool {
        self.release.is_none()
    }

    fn call<Out>(
        &mut self,
        callback: Option<DeviceStreamCallback<Out>>,
        mut out: Out,
    ) -> Result<Out> {
        let callback = callback.filter(|_| !self.is_released());
        let callback = callback.ok_or_else(|| malformed("", "the stream is released or empty"))?;
        // SAFETY: the stream is live, and only after a failure is it asked for the reason.
        unsafe {
            match callback(self, &mut out) {
                0 => Ok(out),
                code => {
                    let text = self.get_last_error.map_or(ptr::null(), |text| text(self));
                    Err(stream_failure(code, text))
                }
            }
        }
    }
}

impl Drop for ArrowDeviceArrayStream {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: a stream that is not released is live, and this is its owner.
            unsafe { release(self) };
        }
    }
}

/// The private data of an exported stream.
struct Producer {
    sent: usize,
    has_ended: bool,
    schema: SchemaRef,
    compute: Compute,
    /// The first failure, which every later call repeats, so that a consumer cannot mistake the
    /// stream for complete.
    failure: Option<(c_int, CString)>,
    /// This field is dropped last, so that a handle in it can be the one that closes the device,
    /// which blocks.
    batches: Box<dyn Iterator<Item = Result<DeviceBatch>> + Send>,
}

impl Producer {
    fn next(&mut self) -> Result<ArrowDeviceArray> {
        let next = if self.has_ended { None } else { self.batches.next() };
        let Some(batch) = next.transpose()? else {
            self.has_ended = true;
            return Ok(ArrowDeviceArray::empty());
        };
        if *batch.schema() != self.schema {
            let expected = self.schema.clone();
            let found = batch.schema().clone();
            return Err(Error::SchemaMismatch { batch: self.sent, expected, found });
        }
        self.sent += 1;
        export_batch(&self.compute, &batch)
    }

    /// # Safety
    /// The stream must be a live one of ours, and `out` a place for the answer.
    unsafe fn run_callback<Out>(
        stream: *mut ArrowDeviceArrayStream,
        out: *mut Out,
        ask: fn(&mut Self) -> Result<Out>,
    ) -> c_int {
        // SAFETY: the caller's promise. A consumer makes one call at a time.
        let producer = unsafe { &mut *(*stream).private_data.cast::<Self>() };
        if let Some((code, _)) = producer.failure {
            return code;
        }
        let panicked = Error::Internal { reason: "a source of batches panicked" };
        match catch_unwind(AssertUnwindSafe(|| ask(producer))).unwrap_or(Err(panicked)) {
            Ok(answer) => {
                // SAFETY: the caller's promise.
                unsafe { out.write(answer) };
                0
            }
            Err(error) => {
                let code = match (&error, error.kind()) {
                    (Error::OutOfMemory { .. }, _) => libc::ENOMEM,
                    (_, ErrorKind::BadInput) => libc::EINVAL,
                    (_, ErrorKind::Retry) => libc::EIO,
                    _ => libc::ENOTRECOVERABLE,
                };
                let text = CString::new(error.to_string().replace('\0', "\\0")).unwrap_or_default();
                producer.failure.insert((code, text)).0
            }
        }
    }
}

pub(crate) fn export_stream(
    compute: &Compute,
    schema: SchemaRef,
    batches: impl Iterator<Item = Result<DeviceBatch>> + Send + 'static,
) -> ArrowDeviceArrayStream {
    type StreamPointer = *mut ArrowDeviceArrayStream;
    unsafe extern "C" fn get_schema(stream: StreamPointer, out: *mut FFI_ArrowSchema) -> c_int {
        // SAFETY: the consumer follows the interface's rules, here and in the next three callbacks.
        unsafe {
            Producer::run_callback(stream, out, |it| Ok(FFI_ArrowSchema::try_from(&*it.schema)?))
        }
    }
    unsafe extern "C" fn get_next(stream: StreamPointer, out: *mut ArrowDeviceArray) -> c_int {
        // SAFETY: as above.
        unsafe { Producer::run_callback(stream, out, Producer::next) }
    }
    unsafe extern "C" fn get_last_error(stream: StreamPointer) -> *const c_char {
        // SAFETY: as above.
        let producer = unsafe { &*(*stream).private_data.cast::<Producer>() };
        producer.failure.as_ref().map_or(ptr::null(), |(_, text)| text.as_ptr())
    }
    unsafe extern "C" fn release(stream: StreamPointer) {
        // SAFETY: as above.
        let producer = unsafe {
            (*stream).release = None;
            Box::from_raw((*stream).private_data.cast::<Producer>())
        };
        // The source's destructor is the user's code.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(producer)));
    }
    let producer = Producer {
        sent: 0,
        has_ended: false,
        schema,
        compute: compute.clone(),
        failure: None,
        batches: Box::new(batches),
    };
    ArrowDeviceArrayStream {
        device_type: device_type_and_id(&compute.engine).0,
        get_schema: Some(get_schema),
        get_next: Some(get_next),
        get_last_error: Some(get_last_error),
        release: Some(release),
        private_data: Box::into_raw(Box::new(producer)).cast(),
    }
}

/// The batches of a foreign device stream; see [`Device::import_stream`](crate::Device::import_stream).
/// It ends after its first error.
pub struct ImportedStream {
    stream: Option<Box<dyn DerefMut<Target = ArrowDeviceArrayStream> + Send>>,
    schema: SchemaRef,
    compute: Compute,
    /// Each array passes through this first.
    adopt: fn(ArrowDeviceArray) -> ArrowDeviceArray,
}

/// # Safety
/// Each batch must meet the rules of [`import_batch`].
pub(crate) unsafe fn import_stream(
    compute: &Compute,
    mut stream: impl DerefMut<Target = ArrowDeviceArrayStream> + Send + 'static,
    adopt: fn(ArrowDeviceArray) -> ArrowDeviceArray,
) -> Result<ImportedStream> {
    let get_schema = stream.get_schema;
    let schema = read_schema(&stream.call(get_schema, FFI_ArrowSchema::empty())?)?;
    Ok(ImportedStream { stream: Some(Box::new(stream)), schema, compute: compute.clone(), adopt })
}

impl ImportedStream {
    /// The schema of every batch.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }
}

impl Iterator for ImportedStream {
    type Item = Result<DeviceBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut stream = self.stream.take()?;
        let get_next = stream.get_next;
        let batch = match stream.call(get_next, ArrowDeviceArray::empty()).map(self.adopt) {
            Ok(array) if array.is_released() => return None,
            // SAFETY: the caller of `import_stream` promised that.
            array => array.and_then(|it| unsafe { import_batch(&self.compute, it, &self.schema) }),
        };
        self.stream = batch.is_ok().then_some(stream);
        Some(batch)
    }
}

impl iter::FusedIterator for ImportedStream {}

impl fmt::Debug for ImportedStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ImportedStream").field("schema", &self.schema).finish_non_exhaustive()
    }
}
