//! Polars' Enums, which are dictionaries whose field lists every category in its order.

use arrow_schema::{DataType, Field};

/// Polars' keys for that list, the newer one first.
const KEYS: [&str; 2] = ["_PL_ENUM_VALUES2", "_PL_ENUM_VALUES"];

/// Returns the key and the value of the metadata that makes a field an Enum.
pub(crate) fn enum_entry(field: &Field) -> Option<(&'static str, &String)> {
    let is_text =
        matches!(field.data_type(), DataType::Dictionary(_, values) if values.is_string());
    KEYS.into_iter().filter(|_| is_text).find_map(|key| Some((key, field.metadata().get(key)?)))
}

pub(crate) fn categories_of(field: &Field) -> Option<Vec<&str>> {
    let mut rest = enum_entry(field)?.1.as_str();
    let mut categories = Vec::new();
    while !rest.is_empty() {
        categories.push(take_polars_text(&mut rest)?);
    }
    Some(categories)
}

/// Takes one `LENGTH;TEXT` from the front of the metadata in which Polars describes its categories.
pub(crate) fn take_polars_text<'a>(encoded: &mut &'a str) -> Option<&'a str> {
    let (len, after) = encoded.split_once(';')?;
    let (text, rest) = after.split_at_checked(len.parse().ok()?)?;
    *encoded = rest;
    Some(text)
}
