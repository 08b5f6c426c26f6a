//! Reading host batches through Arrow's C data and C stream interfaces.
//!
//! arrow-rs has a reader, but it refuses the Null columns and 128-bit integers that Polars exports.

use std::ffi::{CStr, c_char, c_int};
use std::ops::DerefMut;
use std::sync::Arc;
use std::{io, ptr};

use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi_and_data_type};
use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{RecordBatch, RecordBatchOptions, StructArray, make_array};
use arrow_schema::{ArrowError, DataType, Schema, SchemaRef};

use super::c_device::{ArrowArray, read_field, read_schema};
use crate::column::Layout;
use crate::error::{Error, Result};
use crate::system::interrupt;

type StreamCallback<Out> = unsafe extern "C" fn(*mut FFI_ArrowArrayStream, *mut Out) -> c_int;

/// What the top-level arrays of a producer represent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "bindings"), allow(unreachable_pub, dead_code))]
pub enum Root {
    /// Each array is a struct of a batch's columns.
    Batch,
    /// Each array is the only column of a batch.
    Column,
}

impl Root {
    pub(crate) fn schema(self, schema: &FFI_ArrowSchema) -> Result<SchemaRef> {
        match self {
            Self::Batch => read_schema(schema),
            Self::Column => {
                Ok(Arc::new(Schema::new([Arc::new(read_field(schema)?.with_nullable(true))])))
            }
        }
    }

    /// # Safety
    /// The array must be valid Arrow of the type that `schema` was read from.
    pub(crate) unsafe fn batch(
        self,
        mut array: FFI_ArrowArray,
        schema: &SchemaRef,
    ) -> Result<RecordBatch> {
        if array.is_released() {
            return Err(released("array"));
        }
        let data_type = match self {
            Self::Batch => DataType::Struct(schema.fields().clone()),
            Self::Column => schema.field(0).data_type().clone(),
        };
        // SAFETY: the caller's promise.
        let rows = unsafe {
            hide_buffers_of_nulls((&raw mut array).cast(), &data_type);
            from_ffi_and_data_type(array, data_type)?
        };
        // Polars before 1.43 gives a slice's offset to children that it has sliced already.
        rows.validate()?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
        let columns = match self {
            Self::Batch if rows.null_count() > 0 => {
                return Err(Error::invalid_array("", "a batch cannot have null rows"));
            }
            Self::Batch => StructArray::from(rows).into_parts().1,
            Self::Column => vec![make_array(rows)],
        };
        Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
    }
}

/// Returns a stream's schema, and an iterator that reads its batches and ends after the first
/// error. Each array passes through `adopt` first.
///
/// # Safety
/// The stream's arrays must be valid Arrow of its schema.
pub(crate) unsafe fn read_c_stream(
    mut stream: impl DerefMut<Target = FFI_ArrowArrayStream> + Send + 'static,
    root_of: impl FnOnce(&FFI_ArrowSchema) -> Root,
    adopt: fn(FFI_ArrowArray) -> FFI_ArrowArray,
) -> Result<(SchemaRef, impl Iterator<Item = Result<RecordBatch>> + Send + 'static)> {
    let (Some(get_schema), Some(get_next), Some(_)) =
        (stream.get_schema(), stream.get_next(), stream.release())
    else {
        return Err(released("stream"));
    };
    let foreign = call(&mut stream, get_schema, FFI_ArrowSchema::empty())?;
    let root = root_of(&foreign);
    let schema = root.schema(&foreign)?;
    let mut stream = Some(stream);
    let batch_schema = schema.clone();
    let batches = std::iter::from_fn(move || {
        let live = stream.as_deref_mut()?;
        let array = interrupt::check().and_then(|_| call(live, get_next, FFI_ArrowArray::empty()));
        let batch = match array.map(adopt) {
            Ok(end) if end.is_released() => None,
            // SAFETY: the caller's promise.
            array => Some(array.and_then(|array| unsafe { root.batch(array, &batch_schema) })),
        };
        if !matches!(batch, Some(Ok(_))) {
            stream = None;
        }
        batch
    });
    Ok((schema, batches))
}

fn released(what: &str) -> Error {
    ArrowError::CDataInterface(format!("the {what} is already released")).into()
}

/// Calls one of the live stream's own callbacks, and turns its failure into an error.
fn call<Out>(
    stream: &mut FFI_ArrowArrayStream,
    callback: StreamCallback<Out>,
    mut out: Out,
) -> Result<Out> {
    // SAFETY: the stream is not released, and `out` is an empty struct for the producer to fill.
    let code = unsafe { callback(stream, &mut out) };
    if code == 0 {
        return Ok(out);
    }
    // SAFETY: the last call failed, so this one is allowed, and gives null or a C string.
    unsafe {
        let text = stream.get_last_error().map_or(ptr::null(), |last_error| last_error(stream));
        Err(stream_failure(code, text))
    }
}

/// # Safety
/// `text` must be null or a C string.
pub(super) unsafe fn stream_failure(code: c_int, text: *const c_char) -> Error {
    let text = if text.is_null() {
        io::Error::from_raw_os_error(code).to_string()
    } else {
        // SAFETY: the caller's promise.
        unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
    };
    let text = format!("the stream failed: {text}");
    match code {
        libc::EINVAL => ArrowError::CDataInterface(text),
        // The code tells a timeout from bad data.
        _ => ArrowError::IoError(text, io::Error::from_raw_os_error(code)),
    }
    .into()
}

/// Sets the buffer count of every Null array to zero, as the format demands. Polars gives such an
/// array one unused buffer.
///
/// # Safety
/// `array` must be null or a live array of that type, which nothing else is using.
unsafe fn hide_buffers_of_nulls(array: *mut ArrowArray, data_type: &DataType) {
    // SAFETY: the caller's promise, which covers the children and the dictionary.
    unsafe {
        let (Some(array), Some(layout)) = (array.as_mut(), Layout::of(data_type)) else { return };
        match layout {
            Layout::Null => array.n_buffers = 0,
            Layout::Dictionary { values, .. } => hide_buffers_of_nulls(array.dictionary, values),
            _ => {
                for (index, child) in (0..array.n_children as usize).zip(layout.children()) {
                    hide_buffers_of_nulls(*array.children.add(index), child);
                }
            }
        }
    }
}
