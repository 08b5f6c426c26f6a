//! Reading an Arrow C stream of host batches.
//!
//! arrow-rs has a reader, but it refuses the Null columns that Polars exports.

use std::ffi::{CStr, c_char, c_int};
use std::{io, ptr};

use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi_and_data_type};
use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{RecordBatch, RecordBatchOptions, StructArray};
use arrow_schema::{ArrowError, DataType, SchemaRef};

use super::c_device::{ArrowArray, read_schema};
use crate::column::Layout;
use crate::error::{Error, Result};

type Callback<Out> = unsafe extern "C" fn(*mut FFI_ArrowArrayStream, *mut Out) -> c_int;

/// # Safety
/// The stream's batches must be valid Arrow of its schema.
pub(crate) unsafe fn read_c_stream(
    mut stream: FFI_ArrowArrayStream,
) -> Result<(SchemaRef, Vec<RecordBatch>)> {
    let (Some(get_schema), Some(get_next), Some(_)) =
        (stream.get_schema(), stream.get_next(), stream.release())
    else {
        return Err(ArrowError::CDataInterface("the stream is already released".into()).into());
    };
    let schema = read_schema(&call(&mut stream, get_schema, FFI_ArrowSchema::empty())?)?;
    let row_type = DataType::Struct(schema.fields().clone());
    let mut batches = Vec::new();
    loop {
        let mut array = call(&mut stream, get_next, FFI_ArrowArray::empty())?;
        if array.is_released() {
            return Ok((schema, batches));
        }
        // SAFETY: the caller's promise.
        let rows = unsafe {
            hide_buffers_of_nulls((&raw mut array).cast(), &row_type);
            from_ffi_and_data_type(array, row_type.clone())?
        };
        let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
        let (_, columns, _) = StructArray::from(rows).into_parts();
        batches.push(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?);
    }
}

/// `callback` must be the live stream's own.
fn call<Out>(
    stream: &mut FFI_ArrowArrayStream,
    callback: Callback<Out>,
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
    let text = match text.is_null() {
        true => io::Error::from_raw_os_error(code).to_string(),
        // SAFETY: the caller's promise.
        false => unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned(),
    };
    ArrowError::CDataInterface(format!("the stream failed: {text}")).into()
}

/// The format gives a Null array no buffers, and Polars gives it an unused one.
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
