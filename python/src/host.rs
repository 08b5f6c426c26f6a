//! Downloaded batches and buffers, on their way into another library.

use std::sync::Arc;

use pinframe::arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use pinframe::arrow_array::{ArrayIterator, ArrayRef, RecordBatch, StructArray};
use pinframe::arrow_buffer::Buffer;
use pinframe::arrow_schema::{ArrowError, DataType, Field, Schema};
use pinframe::{Result, bindings};
use pyo3::prelude::*;
use pyo3_arrow::ffi::to_stream_pycapsule;

use crate::capsules::{Capsule, CapsuleStruct};
use crate::failure::CallResult;

/// Returns the field that the C interfaces pass: a single column's own, or a struct of all columns.
pub(crate) fn root_field(schema: &Schema, is_column: bool) -> Field {
    if is_column {
        return schema.field(0).clone();
    }
    Field::new("", DataType::Struct(schema.fields().clone()), false)
        .with_metadata(schema.metadata().clone())
}

fn root_array(batch: RecordBatch, is_column: bool) -> ArrayRef {
    if is_column { batch.column(0).clone() } else { Arc::new(StructArray::from(batch)) }
}

/// Exports batches as a stream. A failure is repeated on every later call, so that a consumer
/// cannot mistake the stream for complete.
pub(crate) fn stream_capsule<'py>(
    py: Python<'py>,
    (schema, is_column): (&Schema, bool),
    mut batches: impl Iterator<Item = Result<RecordBatch>> + Send + 'static,
) -> PyResult<Capsule<'py>> {
    let mut failure = None;
    let arrays = std::iter::from_fn(move || {
        if failure.is_none() {
            match batches.next()? {
                Ok(batch) => return Some(Ok(root_array(batch, is_column))),
                // The text becomes a C string.
                Err(error) => failure = Some(error.to_string().replace('\0', "\\0")),
            }
        }
        failure.clone().map(|text| Err(ArrowError::ExternalError(text.into())))
    });
    let reader = ArrayIterator::new(arrays, root_field(schema, is_column).into());
    Ok(to_stream_pycapsule(py, Box::new(reader), None)?)
}

#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Host {
    /// There is at least one batch.
    batches: Vec<RecordBatch>,
    is_column: bool,
    is_small: bool,
}

impl Host {
    pub(crate) fn new(batches: Vec<RecordBatch>, is_column: bool, bytes: usize) -> Self {
        Self { batches, is_column, is_small: bytes < 1 << 20 }
    }
}

#[pymethods]
impl Host {
    /// Splits the download into its columns, since consumers keep all of an exported struct alive
    /// for any one column. It returns none for a small download, whose columns share one block in
    /// any case.
    fn columns(&self) -> CallResult<Vec<Self>> {
        if self.is_small {
            return Ok(Vec::new());
        }
        let column = |position| {
            let chunks = self.batches.iter().map(|batch| batch.project(&[position]));
            Ok(Self {
                batches: chunks.collect::<Result<_, _>>()?,
                is_column: true,
                is_small: false,
            })
        };
        (0..self.batches[0].num_columns()).map(column).collect()
    }

    fn stream<'py>(&self, py: Python<'py>) -> PyResult<Capsule<'py>> {
        let batches = self.batches.clone().into_iter().map(Ok);
        stream_capsule(py, (self.batches[0].schema_ref(), self.is_column), batches)
    }

    fn arrays<'py>(
        &self,
        py: Python<'py>,
        is_for_polars: bool,
    ) -> CallResult<Vec<(Capsule<'py>, Capsule<'py>)>> {
        let export = |batch: &RecordBatch| {
            let field = root_field(batch.schema_ref(), self.is_column);
            let data = root_array(batch.clone(), self.is_column).to_data();
            let mut schema = FFI_ArrowSchema::try_from(&field)?;
            if is_for_polars {
                bindings::check_enums(&field, &data)?;
                schema = bindings::schema_for_polars(&schema)?;
            }
            let array = FFI_ArrowArray::new(&data);
            Ok((schema.into_capsule(py)?, array.into_capsule(py)?))
        };
        self.batches.iter().map(export).collect()
    }
}

/// Bytes that nothing else refers to, so that NumPy may write them.
#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct HostBuffer(pub(crate) Buffer);

#[pymethods]
impl HostBuffer {
    fn address(&self) -> usize {
        self.0.as_ptr().addr()
    }
}
