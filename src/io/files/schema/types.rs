//! The type that holds the values of two others.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_schema::extension::{EXTENSION_TYPE_METADATA_KEY, EXTENSION_TYPE_NAME_KEY};
use arrow_schema::{DataType, Field, FieldRef, Fields, IntervalUnit, Metadata, TimeUnit};
use miniserde::json::{self, Object, Value};

use super::enums::with_common_categories;
use super::keys_of;
use crate::column::reads_as_storage;
use crate::io::fields::{children, unnamed};
use crate::io::files::reader::{TIME_UNITS, ZONE_UNKNOWN};

/// Returns the field that holds the values of both, or `None` for a conflict. It has the first
/// one's name, and the metadata on which both agree.
pub(super) fn common_field(one: &Field, other: &Field) -> Option<Field> {
    use DataType::*;
    let named = |field: &Field| field.clone().with_name(one.name()).with_nullable(true);
    let data_type = match (one.data_type(), other.data_type()) {
        (Null, Null) => Null,
        (_, Null) => return Some(named(one)),
        (Null, _) => return Some(named(other)),
        _ => common_type(one, other)?,
    };
    let is_ordered = [one, other].iter().all(|it| it.dict_is_ordered() == Some(true));
    // The values of a dictionary or of runs can be null, whatever their field says.
    let is_encoded = |data_type: &DataType| matches!(data_type, Dictionary(..) | RunEndEncoded(..));
    let is_nullable =
        |it: &Field| it.is_nullable() || is_encoded(it.data_type()) && !is_encoded(&data_type);
    let is_nullable = is_nullable(one) || is_nullable(other);
    let common = Field::new(one.name(), data_type, is_nullable)
        .with_metadata(common_metadata(one, other)?)
        .with_dict_is_ordered(is_ordered);
    Some(with_common_categories(common, one, other))
}

pub(in crate::io::files) fn common_data_type(a: &DataType, b: &DataType) -> Option<DataType> {
    common_type(&unnamed(a), &unnamed(b))
}

fn common_metadata(one: &Field, other: &Field) -> Option<Metadata> {
    let mut common = one.metadata().clone();
    if common == *other.metadata() {
        return Some(common);
    }
    let time_units = one.metadata().get(TIME_UNITS).zip(other.metadata().get(TIME_UNITS));
    if time_units.is_some_and(|(one, other)| one != other) {
        return None;
    }
    let is_extension =
        |key: &str| [EXTENSION_TYPE_NAME_KEY, EXTENSION_TYPE_METADATA_KEY].contains(&key);
    let keeps_extension = match (one.extension_type_name(), other.extension_type_name()) {
        (None, None) => false,
        (Some(name), None) | (None, Some(name)) => reads_as_storage(name).then_some(false)?,
        (name, same) => (name == same && parameters(one) == parameters(other)).then_some(true)?,
    };
    common.retain(|key, value| {
        if is_extension(key) { keeps_extension } else { other.metadata().get(key) == Some(&*value) }
    });
    Some(common)
}

/// Returns an extension type's parameters in a normal form, however their JSON is spelled.
fn parameters(field: &Field) -> String {
    let text = field.extension_type_metadata().filter(|it| !it.is_empty()).unwrap_or("{}");
    let Ok(mut parameters) = json::from_str::<Object>(text) else { return text.into() };
    parameters.retain(|key, value| match value {
        Value::Null => false,
        // pyarrow lists a tensor's permutation even where it moves no axis.
        Value::Array(axes) if key == "permutation" => {
            json::to_string(axes) != json::to_string(&Vec::from_iter(0..axes.len()))
        }
        _ => true,
    });
    json::to_string(&parameters)
}

/// Returns the type that holds the values of both. It takes fields, since only their metadata tells
/// whether a time zone is known.
fn common_type(one: &Field, other: &Field) -> Option<DataType> {
    use DataType::*;
    let as_type =
        |field: &Field, data_type: &DataType| field.clone().with_data_type(data_type.clone());
    let a = one.data_type();
    let b = other.data_type();
    Some(match (a, b) {
        _ if a == b && !a.is_nested() => a.clone(),
        (Union(..) | RunEndEncoded(..), _) if a == b => a.clone(),

        (Dictionary(keys, values), Dictionary(other_keys, other_values)) => Dictionary(
            common_data_type(keys, other_keys)?.into(),
            common_data_type(values, other_values)?.into(),
        ),
        (Dictionary(_, values), _) => common_type(&as_type(one, values), other)?,
        (RunEndEncoded(_, values), _) => common_type(&as_type(one, values.data_type()), other)?,
        (_, Dictionary(_, values)) => common_type(one, &as_type(other, values))?,
        (_, RunEndEncoded(_, values)) => common_type(one, &as_type(other, values.data_type()))?,
        (Null, only) | (only, Null) => only.clone(),

        (Struct(members), Struct(others)) => Struct(common_members(members, others)?),
        _ if a.is_nested() || b.is_nested() => common_list(a, b)?,
        _ if a.is_numeric() && b.is_numeric() => common_number(a, b)?,
        (Interval(_), Interval(_)) => Interval(IntervalUnit::MonthDayNano),
        _ if a.is_temporal() && b.is_temporal() => common_time(one, other)?,
        _ => common_bytes(a, b)?,
    })
}

/// Members are matched by name, and one that either struct lacks is null there.
fn common_members(members: &Fields, others: &Fields) -> Option<Fields> {
    let other_keys = keys_of(others);
    let mut unmatched: HashMap<_, _> = other_keys.iter().zip(others).collect();
    let nullable = |member: &Field| member.clone().with_nullable(true);
    let mut common = Vec::new();
    for (key, member) in keys_of(members).iter().zip(members) {
        common.push(match unmatched.remove(key) {
            Some(other) => common_field(member, other)?,
            None => nullable(member),
        });
    }
    common.extend(other_keys.iter().filter_map(|key| unmatched.get(key)).map(|it| nullable(it)));
    Some(common.into())
}

fn item_of(list: &DataType) -> Option<&FieldRef> {
    children(list)?.first().filter(|_| !matches!(list, DataType::Struct(_)))
}

/// Renames a map's key and value after those of `pattern`, since writers name them as they like.
fn entries_like(entries: &Field, pattern: &Field) -> Option<Field> {
    let (DataType::Struct(own), DataType::Struct(named)) =
        (entries.data_type(), pattern.data_type())
    else {
        return None;
    };
    let renamed =
        own.iter().zip(named).map(|(own, named)| Field::clone(own).with_name(named.name()));
    (own.len() == named.len())
        .then(|| entries.clone().with_data_type(DataType::Struct(renamed.collect())))
}

fn common_list(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::*;
    let one = item_of(a)?;
    let other = item_of(b)?;
    // Polars writes a map as a list of its entries.
    let item = Arc::new(match (a, b) {
        _ if one.data_type().is_null() || other.data_type().is_null() => common_field(one, other)?,
        (_, Map(..)) => common_field(one, &entries_like(other, one)?)?,
        (Map(..), _) => common_field(&entries_like(one, other)?, other)?,
        _ => common_field(one, other)?,
    });
    Some(match (a, b) {
        (Map(_, is_sorted), Map(_, is_other_sorted)) => Map(item, *is_sorted && *is_other_sorted),
        (FixedSizeList(_, size), FixedSizeList(_, same)) if size == same => {
            FixedSizeList(item, *size)
        }
        (ListView(_), ListView(_)) => ListView(item),
        (LargeListView(_), LargeListView(_)) => LargeListView(item),
        (LargeList(_) | LargeListView(_), _) | (_, LargeList(_) | LargeListView(_)) => {
            LargeList(item)
        }
        _ => List(item),
    })
}

/// Text and bytes are different things, but each has several layouts.
fn common_bytes(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::*;
    let [views, large, plain] = if a.is_string() && b.is_string() {
        [Utf8View, LargeUtf8, Utf8]
    } else if a.is_binary() && b.is_binary() {
        [BinaryView, LargeBinary, Binary]
    } else {
        return None;
    };
    Some([views, large].into_iter().find(|it| it == a || it == b).unwrap_or(plain))
}

fn common_number(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::*;
    let wider = if a.primitive_width() < b.primitive_width() { b } else { a };
    if a.is_decimal() || b.is_decimal() {
        return common_decimal(a, b);
    }
    if a.is_floating() != b.is_floating() {
        return Some(Float64);
    }
    if a.is_signed_integer() == b.is_signed_integer() {
        return Some(wider.clone());
    }
    let signed_bytes = |it: &DataType| {
        it.primitive_width().map(|width| width << u8::from(it.is_unsigned_integer()))
    };
    Some(match signed_bytes(a).max(signed_bytes(b))? {
        2 => Int16,
        4 => Int32,
        // This holds only the lower half of UInt64, so each value is checked.
        _ => Int64,
    })
}

/// Floats are a conflict, since they hold hardly any decimal exactly.
fn common_decimal(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::*;
    // This gives the digits before the point and after it, and the bytes of a decimal.
    let digits = |number: &DataType| match *number {
        Decimal32(all, scale)
        | Decimal64(all, scale)
        | Decimal128(all, scale)
        | Decimal256(all, scale) => {
            Some((i16::from(all) - i16::from(scale), scale, number.primitive_width()?))
        }
        Int8 | UInt8 => Some((3, 0, 0)),
        Int16 | UInt16 => Some((5, 0, 0)),
        Int32 | UInt32 => Some((10, 0, 0)),
        Int64 => Some((19, 0, 0)),
        UInt64 => Some((20, 0, 0)),
        _ => None,
    };
    let a = digits(a)?;
    let b = digits(b)?;
    let scale = a.1.max(b.1);
    let precision = u8::try_from(a.0.max(b.0) + i16::from(scale)).ok()?;
    match (a.2.max(b.2), precision) {
        (..=4, ..=9) => Some(Decimal32(precision, scale)),
        (..=8, ..=18) => Some(Decimal64(precision, scale)),
        (..=16, ..=38) => Some(Decimal128(precision, scale)),
        (_, ..=76) => Some(Decimal256(precision, scale)),
        _ => None,
    }
}

fn unit_of(time: &DataType) -> Option<TimeUnit> {
    use DataType::*;
    match time {
        Timestamp(unit, _) | Duration(unit) | Time32(unit) | Time64(unit) => Some(*unit),
        Date64 => Some(TimeUnit::Millisecond),
        _ => None,
    }
}

/// Returns how many steps of a date, a time or a duration make a day.
pub(in crate::io::files) fn ticks_per_day(time: &DataType) -> Option<i64> {
    const SECONDS: i64 = 24 * 60 * 60;
    match unit_of(time) {
        Some(TimeUnit::Second) => Some(SECONDS),
        Some(TimeUnit::Millisecond) => Some(SECONDS * 1_000),
        Some(TimeUnit::Microsecond) => Some(SECONDS * 1_000_000),
        Some(TimeUnit::Nanosecond) => Some(SECONDS * 1_000_000_000),
        None => (*time == DataType::Date32).then_some(1),
    }
}

fn common_time(one: &Field, other: &Field) -> Option<DataType> {
    use DataType::*;
    let a = one.data_type();
    let b = other.data_type();
    let finer = if ticks_per_day(a) < ticks_per_day(b) { b } else { a };
    let takes_any_zone = |field: &Field| field.metadata().contains_key(ZONE_UNKNOWN);
    let zone = match (a, b) {
        (Date32 | Date64, Date32 | Date64)
        | (Time32(_) | Time64(_), Time32(_) | Time64(_))
        | (Duration(_), Duration(_)) => return Some(finer.clone()),
        // pandas writes a date as its midnight.
        (Date32 | Date64, Timestamp(_, None)) | (Timestamp(_, None), Date32 | Date64) => None,
        (Timestamp(_, zone), Timestamp(_, same)) if zone == same => zone.clone(),
        // The values are instants, whichever zone shows them.
        (Timestamp(_, Some(_)), Timestamp(_, Some(_))) => Some("UTC".into()),
        (Timestamp(_, zone), Timestamp(_, None)) if takes_any_zone(other) => zone.clone(),
        (Timestamp(_, None), Timestamp(_, zone)) if takes_any_zone(one) => zone.clone(),
        _ => return None,
    };
    Some(Timestamp(unit_of(finer)?, zone))
}
