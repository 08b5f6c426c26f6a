//! Converts a table to a Polars frame, through the C data interface and Polars' own import.

use std::collections::HashSet;
use std::error::Error;
use std::mem::transmute;
use std::path::Path;

use pinframe::arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use pinframe::arrow_array::{ArrayRef, new_empty_array};
use pinframe::arrow_schema::extension::{EXTENSION_TYPE_METADATA_KEY, EXTENSION_TYPE_NAME_KEY};
use pinframe::arrow_schema::{DataType, Field};
use pinframe::polars::prelude::{DataFrame, IdxSize, Series};
use polars_arrow::ffi::{ArrowArray, ArrowSchema, import_array_from_c, import_field_from_c};

use crate::console::Failure;
use crate::contain;
use crate::table::{Table, map_child_fields};

/// Makes a frame that has a chunk for each batch.
pub(crate) fn import(table: &Table, file: &Path) -> Result<DataFrame, Failure> {
    let rows = table.rows();
    if IdxSize::try_from(rows).is_err() {
        return Err(Failure::of_file(file, format_args!("Polars cannot hold {rows} rows")));
    }
    let mut names = HashSet::new();
    let mut columns = Vec::new();
    for (index, field) in table.schema.fields().iter().enumerate() {
        let refusal = |cause: &str| {
            format!(
                "{}: Polars cannot hold column {:?}: {cause:.300}",
                file.display(),
                field.name()
            )
        };
        if !names.insert(field.name()) {
            return Err(Failure::Message(refusal("another column has the same name")));
        }
        let reason = match contain::catch_panic(|| series(field, &chunks(table, index))) {
            Some(Ok(series)) => {
                columns.push(series.into());
                continue;
            }
            // Polars' messages go on with advice, over several lines.
            Some(Err(error)) => error.to_string().lines().take(1).collect(),
            None => "its import failed".to_owned(),
        };
        let data_type = field.data_type().to_string();
        return Err(Failure::Message(refusal(&format!("{data_type:.100}: {reason}"))));
    }
    DataFrame::new(rows, columns).map_err(|error| Failure::of_file(file, error))
}

/// Returns a column's chunks. Polars needs at least one, so it may be empty.
fn chunks(table: &Table, column: usize) -> Vec<ArrayRef> {
    match table.batches.as_slice() {
        [] => vec![new_empty_array(table.schema.field(column).data_type())],
        batches => batches.iter().map(|batch| batch.column(column).clone()).collect(),
    }
}

/// `chunks` must have the field's type.
fn series(field: &Field, chunks: &[ArrayRef]) -> Result<Series, Box<dyn Error>> {
    let schema = FFI_ArrowSchema::try_from(storage_field(field))?;
    // SAFETY: both types are the interface's `ArrowSchema`, and arrow-rs has just filled it in.
    let field = unsafe { import_field_from_c(&transmute::<FFI_ArrowSchema, ArrowSchema>(schema)) }?;
    let chunks = chunks.iter().map(|chunk| {
        let array = FFI_ArrowArray::new(&chunk.to_data());
        // SAFETY: both types are the interface's `ArrowArray`. The array has the field's type, and
        // the reader has validated it.
        unsafe {
            import_array_from_c(transmute::<FFI_ArrowArray, ArrowArray>(array), field.dtype.clone())
        }
    });
    let chunks = chunks.collect::<Result<_, _>>()?;
    let name = field.name.clone();
    let metadata = field.metadata.as_deref();
    // SAFETY: each chunk was imported with this dtype.
    Ok(unsafe { Series::_try_from_arrow_unchecked_with_md(name, chunks, &field.dtype, metadata) }?)
}

/// Removes the extension types at any depth. Depending on its features, Polars would refuse them,
/// warn about them, or take the file's bytes for pointers to Objects.
fn storage_field(field: &Field) -> Field {
    let mut field = field.clone().with_data_type(storage_type(field.data_type()));
    for key in [EXTENSION_TYPE_NAME_KEY, EXTENSION_TYPE_METADATA_KEY] {
        field.metadata_mut().remove(key);
    }
    field
}

fn storage_type(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Dictionary(keys, values) => {
            DataType::Dictionary(keys.clone(), Box::new(storage_type(values)))
        }
        other => map_child_fields(other, storage_field),
    }
}
