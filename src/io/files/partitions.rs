//! `key=value` folders as columns, spelled as Hive, Spark and pyarrow write them.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use arrow_array::{ArrayRef, StringArray, new_null_array};
use arrow_cast::cast;
use arrow_schema::{DataType, FieldRef, TimeUnit};
use percent_encoding::percent_decode;

use super::convert::ColumnConversion;
use super::{FileResult, Problem};
use crate::error::Remedy;
use crate::io::fields::unnamed;

const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Partition {
    pub(super) key: String,
    pub(super) value: Option<String>,
}

fn split(name: &OsStr) -> Option<(&[u8], &[u8])> {
    let name = name.as_encoded_bytes();
    let at = name.iter().position(|&byte| byte == b'=').filter(|&at| at > 0)?;
    Some((&name[..at], &name[at + 1..]))
}

pub(super) fn is_partition(name: &OsStr) -> bool {
    split(name).is_some()
}

/// Returns the partitions among the `depth` folders above a file, from the outermost on. With
/// `counts_adjacent`, an unbroken run of them right above it counts too, however long.
pub(super) fn partitions_of(
    file: &Path,
    depth: usize,
    counts_adjacent: bool,
) -> FileResult<Vec<Partition>> {
    let folders = || file.iter().rev().skip(1);
    let adjacent = folders().take_while(|name| counts_adjacent && is_partition(name)).count();
    let refuse = |reason| Problem::Mismatch(reason).with_remedy(Remedy::NoPartitions);
    let decode = |escaped: &[u8]| match percent_decode(escaped).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(refuse("the name of a folder above it is not UTF-8".into())),
    };
    let counted: Vec<_> = folders().take(depth.max(adjacent)).filter_map(split).collect();
    let mut partitions = Vec::<Partition>::new();
    for (key, value) in counted.into_iter().rev() {
        let partition =
            Partition { key: decode(key)?, value: Some(decode(value)?).filter(|it| it != NULL) };
        match partitions.iter().find(|outer| outer.key == partition.key) {
            None => partitions.push(partition),
            Some(outer) if *outer == partition => {}
            Some(Partition { key, .. }) => {
                return Err(refuse(format!("the folders above it give {key:?} two values")));
            }
        }
    }
    Ok(partitions)
}

impl Partition {
    /// Returns the value's type. It is an integer only if formatting that integer gives the same
    /// text.
    pub(super) fn data_type(&self) -> DataType {
        match &self.value {
            None => DataType::Null,
            Some(text) if text.parse::<i64>().is_ok_and(|it| it.to_string() == *text) => {
                DataType::Int64
            }
            Some(_) => DataType::Utf8,
        }
    }

    /// Returns the value as one row of its column. The column has another type than the value where
    /// some files hold it too.
    pub(super) fn to_array(&self, field: &FieldRef) -> FileResult<ArrayRef> {
        let Self { key, value: Some(value) } = self else {
            return Ok(new_null_array(field.data_type(), 1));
        };
        parse(value, field).ok_or_else(|| {
            let reason = format!(
                "its folder gives {key:?} the value {value:?}, and other files hold that column as {}",
                field.data_type()
            );
            Problem::Mismatch(reason).with_remedy(Remedy::NoPartitions)
        })
    }
}

/// Parses text as one row of a field, if the field's type holds the value exactly.
fn parse(text: &str, field: &FieldRef) -> Option<ArrayRef> {
    use DataType::*;
    let data_type = field.data_type();
    let is_integer = text.parse::<i128>().is_ok();
    let text: ArrayRef = Arc::new(StringArray::from(vec![text]));
    let parsed = cast(&text, data_type).ok().filter(|_| !data_type.is_nested())?;
    // Arrow's parsers round, so the value must be the same in a type that has room for all of it.
    let finest = match data_type {
        _ if data_type.is_decimal() => Decimal256(76, 38),
        _ if data_type.is_floating() && is_integer => Decimal256(76, 0),
        Time32(_) | Time64(_) => Time64(TimeUnit::Nanosecond),
        Date32 | Date64 | Timestamp(TimeUnit::Second | TimeUnit::Millisecond, None) => {
            Timestamp(TimeUnit::Microsecond, None)
        }
        _ => data_type.clone(),
    };
    let is_exact = cast(&text, &finest).ok()? == cast(&parsed, &finest).ok()?;
    let value =
        ColumnConversion::new(unnamed(data_type).into(), field.clone()).apply(&parsed).ok()?;
    (is_exact && value.logical_null_count() == 0).then_some(value)
}
