//! Polars' 128-bit integers. Arrow has none, so here they are extension types over 16 little-endian
//! bytes, while Polars passes them through the C data interface under formats of its own.

use std::collections::HashMap;

use arrow_schema::extension::EXTENSION_TYPE_NAME_KEY;
use arrow_schema::ffi::{FFI_ArrowSchema, Flags};

pub(super) use crate::column::STORAGE_KEY;
use crate::column::{INT128, UINT128};
use crate::error::Result;

const POLARS_FORMATS: [(&str, &str); 2] = [(INT128, "_pli128"), (UINT128, "_plu128")];
const SIXTEEN_BYTES: &str = "w:16";

type Metadata = HashMap<String, String>;

/// Returns a copy of the schema with Arrow's formats in place of Polars', or `None` if it has none
/// of Polars'. The schema's pointers must have been checked.
pub(super) fn from_polars(schema: &FFI_ArrowSchema) -> Result<Option<FFI_ArrowSchema>> {
    fn name_of(format: &str) -> Option<&'static str> {
        POLARS_FORMATS.iter().find(|(_, known)| *known == format).map(|(name, _)| *name)
    }
    fn has_any(schema: &FFI_ArrowSchema) -> bool {
        name_of(schema.format()).is_some() || schema.children().any(has_any)
    }
    let relabel = |format: &str, metadata: &mut Metadata| {
        let is_taken = metadata.contains_key(EXTENSION_TYPE_NAME_KEY);
        let key = if is_taken { STORAGE_KEY } else { EXTENSION_TYPE_NAME_KEY };
        metadata.insert(key.into(), name_of(format)?.into());
        Some(SIXTEEN_BYTES)
    };
    has_any(schema).then(|| relabelled(schema, &relabel)).transpose()
}

/// Returns a copy of the schema with Polars' formats for its 128-bit integers.
#[cfg(feature = "bindings")]
pub(crate) fn for_polars(schema: &FFI_ArrowSchema) -> Result<FFI_ArrowSchema> {
    relabelled(schema, &|format, metadata| {
        [STORAGE_KEY, EXTENSION_TYPE_NAME_KEY].into_iter().find_map(|key| {
            let name = metadata.get(key).filter(|_| format == SIXTEEN_BYTES)?;
            let (_, format) = POLARS_FORMATS.into_iter().find(|(known, _)| known == name)?;
            metadata.remove(key).map(|_| format)
        })
    })
}

/// Copies a schema. At each level, `relabel` may edit the metadata and return another format.
fn relabelled(
    schema: &FFI_ArrowSchema,
    relabel: &dyn Fn(&str, &mut Metadata) -> Option<&'static str>,
) -> Result<FFI_ArrowSchema> {
    let mut metadata = schema.metadata()?;
    let format = relabel(schema.format(), &mut metadata).unwrap_or(schema.format());
    let children = schema.children().map(|it| relabelled(it, relabel)).collect::<Result<_>>()?;
    let values = schema.dictionary().map(|it| relabelled(it, relabel)).transpose()?;
    let copy = FFI_ArrowSchema::try_new(format, children, values)?
        .with_name(schema.name().unwrap_or(""))?
        .with_flags(schema.flags().unwrap_or(Flags::NULLABLE))?;
    // SAFETY: arrow-rs has just made it.
    Ok(unsafe { copy.with_metadata(metadata)? })
}
