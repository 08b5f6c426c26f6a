//! Converts an IPC schema to arrow-rs's, including the 128-bit integers that Polars writes and
//! Arrow lacks.

use std::sync::Arc;

use arrow_ipc::convert::try_fb_to_schema;
use arrow_ipc::{Int, Type};
use arrow_schema::extension::EXTENSION_TYPE_NAME_KEY;
use arrow_schema::{DataType, Field, FieldRef, Schema};

use crate::column::{INT128, UINT128};
use crate::io::files::{FileResult, Problem};

/// Reads the schema in a message or a footer. `find` must verify the flatbuffer and return its
/// schema.
pub(in crate::io::files) fn read_schema(
    flatbuffer: &[u8],
    find: impl Fn(&[u8]) -> FileResult<Option<arrow_ipc::Schema<'_>>>,
) -> FileResult<Schema> {
    let no_schema = || Problem::corrupt("it has no schema");
    let stored = find(flatbuffer)?.ok_or_else(no_schema)?;
    if !stored.endianness().equals_to_target_endianness() {
        return Err(Problem::Unsupported("its byte order is not this machine's".into()));
    }
    let mut patched = None;
    for field in stored.fields().into_iter().flatten() {
        patch_wide_integers(field, &mut patched)?;
    }
    let Some(patched) = patched else { return Ok(try_fb_to_schema(stored)?) };
    let schema = try_fb_to_schema(find(&patched)?.ok_or_else(no_schema)?)?;
    let fields = schema.fields().iter().zip(stored.fields().into_iter().flatten());
    let fields: Vec<_> = fields.map(|(field, stored)| with_extensions(field, stored)).collect();
    Ok(Schema::new_with_metadata(fields, schema.metadata().clone()))
}

fn wide_integer(field: arrow_ipc::Field<'_>) -> Option<Int<'_>> {
    field.type_as_int().filter(|integer| integer.bitWidth() == 128)
}

/// Turns each 128-bit integer into FixedSizeBinary(16) in a copy of the flatbuffer, and returns
/// whether there was one. Both types keep their width in the first slot of their table.
fn patch_wide_integers(
    field: arrow_ipc::Field<'_>,
    copy: &mut Option<Vec<u8>>,
) -> FileResult<bool> {
    let kind = field.type_type();
    let unsupported = |what: &str| {
        Problem::Unsupported(format!("{:.100?} has {what}", field.name().unwrap_or_default()))
    };
    if kind.variant_name().is_none() {
        return Err(unsupported("a type of a newer version of Arrow"));
    }
    if let Some(integer) = wide_integer(field) {
        let copy = copy.get_or_insert_with(|| field._tab.buf().to_vec());
        let [kind, width] =
            [(field._tab, arrow_ipc::Field::VT_TYPE_TYPE), (integer._tab, Int::VT_BITWIDTH)]
                .map(|(table, slot)| table.loc() + usize::from(table.vtable().get(slot)));
        copy[kind] = Type::FixedSizeBinary.0;
        copy[width..][..4].copy_from_slice(&16_i32.to_le_bytes());
        return Ok(true);
    }
    let mut has_any = false;
    for child in field.children().into_iter().flatten() {
        has_any |= patch_wide_integers(child, copy)?;
    }
    let is_of_polars = field.dictionary().is_none()
        && [Type::List, Type::LargeList, Type::FixedSizeList, Type::Map, Type::Struct_]
            .contains(&kind);
    if has_any && !is_of_polars {
        return Err(unsupported("128-bit integers within a type that Polars does not have"));
    }
    Ok(has_any)
}

/// Names the extension type of each field that was stored as a 128-bit integer.
fn with_extensions(field: &Field, stored: arrow_ipc::Field<'_>) -> Field {
    use DataType::*;
    if let Some(integer) = wide_integer(stored) {
        let name = if integer.is_signed() { INT128 } else { UINT128 };
        let mut field = field.clone();
        field.metadata_mut().insert(EXTENSION_TYPE_NAME_KEY.to_owned(), name.to_owned());
        return field;
    }
    let mut stored_children = stored.children().into_iter().flatten();
    let mut child = |child: &FieldRef| match stored_children.next() {
        Some(stored) => Arc::new(with_extensions(child, stored)),
        None => child.clone(),
    };
    field.clone().with_data_type(match field.data_type() {
        List(item) => List(child(item)),
        LargeList(item) => LargeList(child(item)),
        FixedSizeList(item, size) => FixedSizeList(child(item), *size),
        Map(entries, is_sorted) => Map(child(entries), *is_sorted),
        Struct(members) => Struct(members.iter().map(child).collect()),
        other => other.clone(),
    })
}
