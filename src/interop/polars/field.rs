//! The Arrow field of a Polars dtype. It is the field that Polars itself exports, with its
//! metadata.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_schema::extension::{EXTENSION_TYPE_METADATA_KEY, EXTENSION_TYPE_NAME_KEY};
use arrow_schema::{DataType as Arrow, Field, TimeUnit};
use polars::prelude::{CompatLevel, DataType, PlSmallStr};
use polars_arrow::datatypes::{
    ArrowDataType as Exported, Field as ExportedField, TimeUnit as ExportedUnit,
};

use super::{ConvertResult, refuse};
use crate::column::{INT128, MAX_NESTING, UINT128};
use crate::error::{Error, Result};
use crate::interop::wide_integers::STORAGE_KEY;

pub(super) fn arrow_field(name: &PlSmallStr, dtype: &DataType) -> Result<Field> {
    if !fits(dtype, MAX_NESTING) {
        return Err(Error::NestingTooDeep { column: name.to_string(), limit: MAX_NESTING });
    }
    let field = || {
        if contains(dtype, DataType::is_object) {
            refuse!("Polars' Object holds pointers into the host's memory");
        }
        if contains(dtype, |dtype| matches!(dtype, DataType::Unknown(_))) {
            refuse!("its dtype is not known yet");
        }
        convert_field(&dtype.to_arrow_field(name.clone(), CompatLevel::newest()))
    };
    field().map_err(|refusal| refusal.of_column(name))
}

fn any_child(dtype: &DataType, test: impl Fn(&DataType) -> bool) -> bool {
    match dtype {
        DataType::List(item) | DataType::Array(item, _) => test(item),
        DataType::Struct(fields) => fields.iter().any(|field| test(field.dtype())),
        _ => dtype.is_extension() && test(&dtype.to_storage()),
    }
}

/// Returns whether the dtype nests at most this many levels. An extension type adds no level.
fn fits(dtype: &DataType, levels: usize) -> bool {
    let below = levels.wrapping_sub(usize::from(!dtype.is_extension()));
    levels > 0 && !any_child(dtype, |child| !fits(child, below))
}

fn contains(dtype: &DataType, test: fn(&DataType) -> bool) -> bool {
    test(dtype) || any_child(dtype, |child| contains(child, test))
}

fn convert_field(field: &ExportedField) -> ConvertResult<Field> {
    let storage = field.dtype.to_storage();
    let ordered = matches!(storage, Exported::Dictionary(_, _, true));
    let plain =
        Field::new(field.name.as_str(), convert_type(storage)?, true).with_dict_is_ordered(ordered);
    let integer = match storage {
        Exported::Int128 => Some(INT128),
        Exported::UInt128 => Some(UINT128),
        _ => None,
    };
    if field.metadata.is_none()
        && integer.is_none()
        && !matches!(field.dtype, Exported::Extension(_))
    {
        return Ok(plain);
    }
    let entries = field.metadata.iter().flat_map(|metadata| metadata.iter());
    let mut metadata: HashMap<String, String> =
        entries.map(|(key, value)| (key.to_string(), value.to_string())).collect();
    let extension_entries = match &field.dtype {
        Exported::Extension(extension) => vec![
            (EXTENSION_TYPE_NAME_KEY, Some(extension.name.as_str())),
            (EXTENSION_TYPE_METADATA_KEY, extension.metadata.as_deref()),
            (STORAGE_KEY, integer),
        ],
        _ => vec![(EXTENSION_TYPE_NAME_KEY, integer)],
    };
    metadata.extend(
        extension_entries.into_iter().filter_map(|(key, text)| Some((key.into(), text?.into()))),
    );
    Ok(plain.with_metadata(metadata))
}

fn convert_type(exported: &Exported) -> ConvertResult<Arrow> {
    let child = |field| convert_field(field).map(Arc::new);
    Ok(match exported {
        Exported::Null => Arrow::Null,
        Exported::Boolean => Arrow::Boolean,
        Exported::Int8 => Arrow::Int8,
        Exported::Int16 => Arrow::Int16,
        Exported::Int32 => Arrow::Int32,
        Exported::Int64 => Arrow::Int64,
        Exported::UInt8 => Arrow::UInt8,
        Exported::UInt16 => Arrow::UInt16,
        Exported::UInt32 => Arrow::UInt32,
        Exported::UInt64 => Arrow::UInt64,
        Exported::Int128 | Exported::UInt128 => Arrow::FixedSizeBinary(16),
        Exported::Float16 => Arrow::Float16,
        Exported::Float32 => Arrow::Float32,
        Exported::Float64 => Arrow::Float64,
        Exported::Decimal(precision, scale) => {
            Arrow::Decimal128((*precision).try_into()?, (*scale).try_into()?)
        }
        Exported::Utf8View => Arrow::Utf8View,
        Exported::BinaryView => Arrow::BinaryView,
        Exported::LargeBinary => Arrow::LargeBinary,
        Exported::Date32 => Arrow::Date32,
        Exported::Timestamp(unit, zone) => {
            Arrow::Timestamp(convert_unit(*unit), zone.as_deref().map(Arc::from))
        }
        Exported::Duration(unit) => Arrow::Duration(convert_unit(*unit)),
        Exported::Time64(unit) => Arrow::Time64(convert_unit(*unit)),
        Exported::LargeList(item) => Arrow::LargeList(child(item)?),
        Exported::FixedSizeList(item, size) => match i32::try_from(*size) {
            Ok(size) => Arrow::FixedSizeList(child(item)?, size),
            Err(_) => refuse!("Arrow has no fixed-size list of {size} items"),
        },
        Exported::Struct(fields) => {
            Arrow::Struct(fields.iter().map(child).collect::<ConvertResult<_>>()?)
        }
        Exported::Dictionary(keys, values, _) => {
            Arrow::Dictionary(convert_type(&(*keys).into())?.into(), convert_type(values)?.into())
        }
        other => refuse!("pinframe does not know Polars' {other:?}"),
    })
}

fn convert_unit(unit: ExportedUnit) -> TimeUnit {
    match unit {
        ExportedUnit::Second => TimeUnit::Second,
        ExportedUnit::Millisecond => TimeUnit::Millisecond,
        ExportedUnit::Microsecond => TimeUnit::Microsecond,
        ExportedUnit::Nanosecond => TimeUnit::Nanosecond,
    }
}
