//! Reading a foreign `ArrowSchema`. arrow-rs parses it, but panics at some malformed ones.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use arrow_schema::extension::EXTENSION_TYPE_NAME_KEY;
use arrow_schema::ffi::FFI_ArrowSchema;
use arrow_schema::{Field, Schema, SchemaRef};

use super::{malformed, pointers};
use crate::column::{MAX_NESTING, check_nesting, reads_as_storage};
use crate::error::{Error, Result};
use crate::interop::wide_integers::from_polars;

/// The interface's struct, whose fields arrow-rs keeps private.
#[repr(C)]
struct ArrowSchema {
    format: *const c_char,
    name: *const c_char,
    metadata: *const c_char,
    flags: i64,
    n_children: i64,
    children: *const *const ArrowSchema,
    dictionary: *const ArrowSchema,
    release: *const c_void,
}

pub(crate) fn read_field(schema: &FFI_ArrowSchema) -> Result<Field> {
    // SAFETY: both are the interface's struct, whose pointers are null or valid.
    unsafe { check((&raw const *schema).cast(), MAX_NESTING, SchemaPosition::Field)? };
    Ok(Field::try_from(from_polars(schema)?.as_ref().unwrap_or(schema))?)
}

pub(crate) fn read_schema(schema: &FFI_ArrowSchema) -> Result<SchemaRef> {
    // SAFETY: as above.
    unsafe { check((&raw const *schema).cast(), MAX_NESTING + 1, SchemaPosition::Batch)? };
    let schema = Schema::try_from(from_polars(schema)?.as_ref().unwrap_or(schema))?;
    for field in schema.fields() {
        check_nesting(field.data_type(), field.name())?;
    }
    Ok(Arc::new(schema))
}

/// The position of a struct in a schema, which decides the column that an error names.
#[derive(Clone, Copy)]
enum SchemaPosition<'a> {
    /// The root of a batch, whose children are the columns.
    Batch,
    /// The root of a lone array. A struct without a name counts as a batch here.
    Field,
    /// A column of a batch.
    Column,
    /// A level below the column of this name.
    Within(&'a str),
}

/// # Safety
/// Each pointer of the schema must be null, or valid as the interface says.
unsafe fn check(
    schema: *const ArrowSchema,
    levels: usize,
    position: SchemaPosition<'_>,
) -> Result<()> {
    let column = if let SchemaPosition::Within(column) = position { Some(column) } else { None };
    // SAFETY: the caller's promise.
    unsafe {
        let schema = schema.as_ref().filter(|schema| !schema.release.is_null());
        let schema = schema
            .ok_or_else(|| malformed(column.unwrap_or(""), "a schema is missing or released"))?;
        let text = |text: *const c_char| (!text.is_null()).then(|| CStr::from_ptr(text).to_str());
        let name = text(schema.name).unwrap_or(Ok(""));
        let name = name.map_err(|_| malformed(column.unwrap_or(""), "a name is not UTF-8"))?;
        let name = column.unwrap_or(name);
        let Some(Ok(format)) = text(schema.format) else {
            return Err(malformed(name, "its format is missing, or not UTF-8"));
        };
        if levels == 0 {
            return Err(Error::NestingTooDeep { column: name.into(), limit: MAX_NESTING });
        }
        let needed = match format.split(':').next() {
            Some("+l" | "+L" | "+vl" | "+vL" | "+m" | "+w") => 1,
            Some("+r") => 2,
            Some("+s" | "+ud" | "+us") => schema.n_children,
            _ => 0,
        };
        let children = pointers(schema.children, needed).filter(|_| schema.n_children == needed);
        let children = children.ok_or_else(|| {
            malformed(name, format_args!("the children of its schema do not fit {format:?}"))
        })?;
        let values = (!schema.dictionary.is_null()).then_some(&schema.dictionary);
        let below = match (position, name, format) {
            (SchemaPosition::Batch, ..) | (SchemaPosition::Field, "", "+s") => {
                SchemaPosition::Column
            }
            _ => SchemaPosition::Within(name),
        };
        for &child in children.iter().chain(values) {
            check(child, levels - 1, below)?;
        }
        let values = schema.dictionary.cast::<FFI_ArrowSchema>().as_ref();
        values.map_or(Ok(()), |values| check_dictionary(values, name))
    }
}

/// Refuses a dictionary whose values have an extension type. arrow-rs has no field for those
/// values, so the type would be lost.
fn check_dictionary(values: &FFI_ArrowSchema, column: &str) -> Result<()> {
    match values.metadata()?.get(EXTENSION_TYPE_NAME_KEY) {
        Some(extension) if !reads_as_storage(extension) => Err(Error::CannotConvert {
            column: column.into(),
            reason: format!(
                "its dictionary has values of the extension type {extension:?}; decode it first"
            ),
        }),
        _ => Ok(()),
    }
}
