//! Copies a table's rows into memory of their own.

use std::mem;
use std::sync::Arc;

use arrow_array::builder::make_view;
use arrow_array::cast::AsArray;
use arrow_array::types::ByteViewType;
use arrow_array::{
    Array, ArrayRef, BinaryViewArray, GenericByteViewArray, RecordBatch, StringViewArray,
    UInt32Array,
};
use arrow_buffer::Buffer;
use arrow_data::MAX_INLINE_VIEW_LEN;
use arrow_schema::{DataType, Schema};
use arrow_select::take::take;
use pinframe::Result;
use rayon::prelude::*;

use crate::MIB;

/// The payload buffers of views double from the first size to the last, as Polars' do.
const FIRST_PAYLOAD_BYTES: usize = 8 << 10;
const LAST_PAYLOAD_BYTES: usize = 16 * MIB;

/// Copies `rows` rows from `first` on, and starts over at the table's end. Only dictionaries' values
/// and the payload of nested views stay shared.
pub(crate) fn repeated(table: &RecordBatch, first: usize, rows: usize) -> Result<RecordBatch> {
    let indices = (first..first + rows).map(|row| (row % table.num_rows()) as u32);
    let indices = UInt32Array::from_iter_values(indices);
    map_columns(table, |column| Ok(own_payload(&take(column, &indices, None)?)))
}

/// Gives each column of views a payload that holds only what its rows reach.
pub(super) fn with_own_payloads(batch: &RecordBatch) -> Result<RecordBatch> {
    map_columns(batch, |column| Ok(own_payload(column)))
}

/// Turns the columns of strings and bytes into views.
pub(super) fn with_views(batch: &RecordBatch) -> Result<RecordBatch> {
    let as_views = |column: &ArrayRef| -> ArrayRef {
        match column.data_type() {
            DataType::Utf8 => Arc::new(StringViewArray::from(column.as_string::<i32>())),
            DataType::LargeUtf8 => Arc::new(StringViewArray::from(column.as_string::<i64>())),
            DataType::Binary => Arc::new(BinaryViewArray::from(column.as_binary::<i32>())),
            DataType::LargeBinary => Arc::new(BinaryViewArray::from(column.as_binary::<i64>())),
            _ => column.clone(),
        }
    };
    let columns: Vec<ArrayRef> = batch.columns().iter().map(as_views).collect();
    let fields = batch.schema_ref().fields().iter().zip(&columns);
    let fields: Vec<_> = fields
        .map(|(field, column)| (**field).clone().with_data_type(column.data_type().clone()))
        .collect();
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?)
}

fn map_columns(
    batch: &RecordBatch,
    change: impl Fn(&ArrayRef) -> Result<ArrayRef> + Send + Sync,
) -> Result<RecordBatch> {
    let columns = batch.columns().par_iter().map(change).collect::<Result<_>>()?;
    Ok(RecordBatch::try_new(batch.schema(), columns)?)
}

fn own_payload(column: &ArrayRef) -> ArrayRef {
    match column.data_type() {
        DataType::Utf8View => Arc::new(rebuilt(column.as_string_view())),
        DataType::BinaryView => Arc::new(rebuilt(column.as_binary_view())),
        _ => column.clone(),
    }
}

fn rebuilt<T: ByteViewType>(array: &GenericByteViewArray<T>) -> GenericByteViewArray<T> {
    let mut views = Vec::with_capacity(array.len());
    let mut payload: Vec<Buffer> = Vec::new();
    let mut current: Vec<u8> = Vec::new();
    for value in array.iter() {
        let bytes: &[u8] = value.map_or(&[], AsRef::as_ref);
        let is_long = bytes.len() > MAX_INLINE_VIEW_LEN as usize;
        if is_long && current.len() + bytes.len() > current.capacity() {
            let size = (2 * current.capacity()).clamp(FIRST_PAYLOAD_BYTES, LAST_PAYLOAD_BYTES);
            let full = mem::replace(&mut current, Vec::with_capacity(size.max(bytes.len())));
            payload.extend((!full.is_empty()).then(|| Buffer::from_vec(full)));
        }
        views.push(make_view(bytes, payload.len() as u32, current.len() as u32));
        if is_long {
            current.extend_from_slice(bytes);
        }
    }
    payload.extend((!current.is_empty()).then(|| Buffer::from_vec(current)));
    let nulls = array.nulls().cloned();
    // SAFETY: each view was made from a value of this type, and names the place of its bytes.
    unsafe { GenericByteViewArray::new_unchecked(views.into(), payload.into(), nulls) }
}
