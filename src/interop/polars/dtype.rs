//! The Polars dtype of an Arrow field. It is the dtype that Polars' own import chooses, except that
//! a field is refused where Polars would panic or lose an extension type.

use std::collections::HashSet;

use arrow_schema::{DataType as Arrow, Field, TimeUnit as ArrowUnit};
use polars::prelude::{
    Categories, DataType, Field as PolarsField, FrozenCategories, TimeUnit, TimeZone,
};
use polars_arrow::datatypes::{
    DTYPE_CATEGORICAL_NEW, DTYPE_ENUM_VALUES_LEGACY, DTYPE_ENUM_VALUES_NEW, MAINTAIN_PL_TYPE,
    PL_KEY,
};

use super::{ConvertResult, refuse};
use crate::column::take_polars_text;
use crate::column::{INT128, UINT128, reads_as_storage};

const MAX_PRECISION: u8 = 38;

pub(super) fn polars_dtype(field: &Field) -> ConvertResult<DataType> {
    // Polars has extension types only under a feature that every one of its crates must agree on.
    if let Some(name) = field.extension_type_name()
        && !(reads_as_storage(name) || name == INT128 || name == UINT128)
    {
        refuse!(
            "Polars would take the extension type {name:?} for its storage, {}",
            field.data_type()
        );
    }
    dtype_of(field.data_type(), field)
}

fn dtype_of(data_type: &Arrow, field: &Field) -> ConvertResult<DataType> {
    let metadata_value = |key: &str| field.metadata().get(key).map(String::as_str);
    Ok(match data_type {
        Arrow::Null => DataType::Null,
        Arrow::Boolean => DataType::Boolean,
        Arrow::Int8 => DataType::Int8,
        Arrow::Int16 => DataType::Int16,
        Arrow::Int32 => DataType::Int32,
        Arrow::Int64 => DataType::Int64,
        Arrow::UInt8 => DataType::UInt8,
        Arrow::UInt16 => DataType::UInt16,
        Arrow::UInt32 => DataType::UInt32,
        Arrow::UInt64 => DataType::UInt64,
        Arrow::FixedSizeBinary(16) => match field.extension_type_name() {
            Some(INT128) => DataType::Int128,
            Some(UINT128) => DataType::UInt128,
            _ => DataType::Binary,
        },
        Arrow::Float16 => DataType::Float16,
        Arrow::Float32 => DataType::Float32,
        Arrow::Float64 => DataType::Float64,
        &Arrow::Decimal32(precision, scale)
        | &Arrow::Decimal64(precision, scale)
        | &Arrow::Decimal128(precision, scale)
        | &Arrow::Decimal256(precision, scale) => match u8::try_from(scale) {
            Ok(scale) if scale <= precision && (1..=MAX_PRECISION).contains(&precision) => {
                DataType::Decimal(precision.into(), scale.into())
            }
            _ => refuse!(
                "Polars has no {data_type}: it needs 0 <= scale <= precision <= {MAX_PRECISION}"
            ),
        },
        Arrow::Utf8 | Arrow::LargeUtf8 | Arrow::Utf8View => DataType::String,
        Arrow::LargeBinary if metadata_value(PL_KEY) == Some(MAINTAIN_PL_TYPE) => {
            DataType::BinaryOffset
        }
        Arrow::Binary | Arrow::LargeBinary | Arrow::BinaryView | Arrow::FixedSizeBinary(_) => {
            DataType::Binary
        }
        Arrow::Date32 => DataType::Date,
        Arrow::Date64 => DataType::Datetime(TimeUnit::Milliseconds, None),
        Arrow::Timestamp(unit, zone) => {
            DataType::Datetime(polars_unit(*unit), TimeZone::opt_try_new(zone.as_deref())?)
        }
        Arrow::Duration(unit) => DataType::Duration(polars_unit(*unit)),
        Arrow::Time32(_) | Arrow::Time64(_) => DataType::Time,
        Arrow::List(item)
        | Arrow::LargeList(item)
        | Arrow::ListView(item)
        | Arrow::LargeListView(item)
        | Arrow::Map(item, _) => DataType::List(polars_dtype(item)?.into()),
        Arrow::FixedSizeList(item, size) => {
            DataType::Array(polars_dtype(item)?.into(), (*size).try_into()?)
        }
        Arrow::Struct(fields) => {
            if let Some(name) = repeated_name(fields.iter().map(|field| &**field)) {
                refuse!("Polars refuses a struct with two fields named {name:?}");
            }
            let child =
                |field: &Field| Ok(PolarsField::new(field.name().into(), polars_dtype(field)?));
            DataType::Struct(fields.iter().map(|field| child(field)).collect::<ConvertResult<_>>()?)
        }
        Arrow::Dictionary(_, values) if values.is_string() => {
            match (
                metadata_value(DTYPE_ENUM_VALUES_NEW).or(metadata_value(DTYPE_ENUM_VALUES_LEGACY)),
                metadata_value(DTYPE_CATEGORICAL_NEW),
            ) {
                (Some(categories), _) => parse_enum(categories)?,
                (None, Some(identity)) => parse_categorical(identity)?,
                (None, None) => DataType::from_categories(Categories::global()),
            }
        }
        Arrow::Dictionary(_, values) => dtype_of(values, field)?,
        Arrow::RunEndEncoded(_, values) => polars_dtype(values)?,
        Arrow::Interval(_) => refuse!("Polars has no {data_type}"),
        Arrow::Union(..) => refuse!("Polars has no unions"),
    })
}

pub(super) fn repeated_name<'a>(fields: impl Iterator<Item = &'a Field>) -> Option<&'a str> {
    let mut seen =
        HashSet::with_capacity_and_hasher(fields.size_hint().0, ahash::RandomState::new());
    fields.map(|field| field.name().as_str()).find(|name| !seen.insert(*name))
}

fn polars_unit(unit: ArrowUnit) -> TimeUnit {
    match unit {
        ArrowUnit::Second | ArrowUnit::Millisecond => TimeUnit::Milliseconds,
        ArrowUnit::Microsecond => TimeUnit::Microseconds,
        ArrowUnit::Nanosecond => TimeUnit::Nanoseconds,
    }
}

fn take_text<'a>(encoded: &mut &'a str) -> ConvertResult<&'a str> {
    let Some(text) = take_polars_text(encoded) else { refuse!("its Polars metadata is damaged") };
    Ok(text)
}

fn parse_enum(mut encoded: &str) -> ConvertResult<DataType> {
    let mut categories = Vec::new();
    while !encoded.is_empty() {
        categories.push(take_text(&mut encoded)?);
    }
    Ok(DataType::from_frozen_categories(FrozenCategories::new(categories)?))
}

fn parse_categorical(mut encoded: &str) -> ConvertResult<DataType> {
    let name = take_text(&mut encoded)?;
    let namespace = take_text(&mut encoded)?;
    let Some(keys) = encoded.split_once(';').and_then(|(keys, _)| keys.parse().ok()) else {
        refuse!("its Polars metadata is damaged")
    };
    Ok(DataType::from_categories(Categories::new(name.into(), namespace.into(), keys)))
}
