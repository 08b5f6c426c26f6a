//! The public functions for one older version of arrow-rs, which the parent module names `older`.

use std::sync::Arc;

use arrow_array::{
    Array, ArrayRef, RecordBatch, RecordBatchIterator, RecordBatchOptions, RecordBatchReader,
};
use arrow_schema::{ArrowError, FieldRef, Schema, SchemaRef};

use super::older;
use crate::error::{Error, Result};
use crate::transfer::{StreamItem, Yields};

#[path = "."]
mod import {
    use super::older as from;
    use crate as to;

    /// Newer versions have more rules, such as that a map's keys are not nullable.
    const VALIDATES: bool = true;

    pub(super) mod convert;
}

#[path = "."]
mod export {
    use super::older as to;
    use crate as from;

    /// Older versions have no further rules, and their check wrongly refuses Booleans whose values
    /// start at a later bit than their validity.
    const VALIDATES: bool = false;

    pub(super) mod convert;
}

/// Converts a batch of the older version. It copies no data, and allocates only the schema and a
/// handle for each buffer. The result keeps the source's memory alive.
///
/// # Errors
/// [`Error::Arrow`] for an array that breaks a rule of Arrow's which the older version does not
/// check, such as a map with nullable keys.
pub fn import_batch(batch: &older::arrow_array::RecordBatch) -> Result<RecordBatch> {
    Ok(import::convert::batch(batch, import_schema(batch.schema_ref())?)?)
}

/// Converts a batch to the older version, at the same cost as [`import_batch`]. A download's
/// pinned memory stays in use until the result is dropped.
pub fn export_batch(batch: &RecordBatch) -> Result<older::arrow_array::RecordBatch> {
    export::convert::batch(batch, export_schema(batch.schema_ref())?).map_err(import_error)
}

/// Works like [`import_batch`] for one array.
pub fn import_array(array: &dyn older::arrow_array::Array) -> Result<ArrayRef> {
    Ok(import::convert::array(array)?)
}

/// Works like [`export_batch`] for one array.
pub fn export_array(array: &dyn Array) -> Result<older::arrow_array::ArrayRef> {
    export::convert::array(array).map_err(import_error)
}

/// Copies a schema of the older version, with its own metadata and that of its fields.
///
/// # Errors
/// [`Error::Arrow`] for a union whose type ids repeat or are negative.
pub fn import_schema(schema: &older::arrow_schema::Schema) -> Result<SchemaRef> {
    Ok(import::convert::schema(schema)?)
}

/// Copies a schema to the older version, like [`import_schema`].
pub fn export_schema(schema: &Schema) -> Result<older::arrow_schema::SchemaRef> {
    export::convert::schema(schema).map_err(import_error)
}

/// Wraps a reader of the older version, for [`Device::upload_stream`](crate::Device::upload_stream).
/// It reads nothing yet. Each `next` reads one batch, and converts it like [`import_batch`]. The
/// result is `Send` if the reader is.
///
/// Every batch gets the reader's schema. One whose columns have other names or types becomes an
/// error, and so does one with nulls where the schema allows none. The reader's own errors keep
/// their variant and their cause.
pub fn import_reader(
    reader: impl older::arrow_array::RecordBatchReader,
) -> Result<impl RecordBatchReader> {
    let schema = import_schema(&reader.schema())?;
    let expected = schema.clone();
    let batches = reader.map(move |batch| {
        let batch = batch.map_err(import::convert::error)?;
        let own_schema = import::convert::schema(batch.schema_ref())?;
        conformed(import::convert::batch(&batch, own_schema)?, &expected)
    });
    Ok(RecordBatchIterator::new(batches, schema))
}

/// Makes a reader of the older version from batches of that schema. They may come from a `Vec`, a
/// reader or [`Device::download_stream`](crate::Device::download_stream).
///
/// It is lazy and checks each batch, like [`import_reader`]. One of pinframe's errors arrives as an
/// `ExternalError` that holds the [`Error`].
pub fn export_reader<I>(
    schema: &SchemaRef,
    batches: I,
) -> Result<impl older::arrow_array::RecordBatchReader + use<I>>
where
    I: IntoIterator<Item: StreamItem<RecordBatch>>,
{
    let older_schema = export_schema(schema)?;
    let (expected, shared) = (schema.clone(), older_schema.clone());
    let batches = batches.into_iter().map(move |batch| {
        let batch = batch.into_batch().map_err(export_error)?;
        let batch = conformed(batch, &expected).map_err(export::convert::error)?;
        export::convert::batch(&batch, shared.clone())
    });
    Ok(older::arrow_array::RecordBatchIterator::new(batches, older_schema))
}

/// Gives a batch its reader's schema. Consumers trust that schema, some of them in unsafe code.
fn conformed(batch: RecordBatch, schema: &SchemaRef) -> Result<RecordBatch, ArrowError> {
    let (own_schema, columns, rows) = batch.into_parts();
    let (found, expected) = (own_schema.fields(), schema.fields());
    let differs = |(found, expected): &(&FieldRef, &FieldRef)| {
        found.name() != expected.name() || found.data_type() != expected.data_type()
    };
    if let Some((found, expected)) = found.iter().zip(expected).find(differs) {
        let reason = format!("a batch has {found} where its reader has {expected}");
        return Err(ArrowError::SchemaError(reason));
    }
    // This checks the number of columns and the nulls. It is as lenient as the batch may have been.
    let options =
        RecordBatchOptions::new().with_match_field_names(false).with_row_count(Some(rows));
    RecordBatch::try_new_with_options(schema.clone(), columns, &options)
}

fn import_error(error: older::arrow_schema::ArrowError) -> Error {
    import::convert::error(error).into()
}

fn export_error(error: Error) -> older::arrow_schema::ArrowError {
    // A source's own error passes as itself, unless somebody else still holds it.
    export::convert::error(match error {
        Error::Arrow(cause) => {
            Arc::try_unwrap(cause).unwrap_or_else(|shared| Error::Arrow(shared).into())
        }
        ours => ours.into(),
    })
}
