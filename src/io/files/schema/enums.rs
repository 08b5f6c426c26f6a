//! Polars' Enums, which are dictionaries whose field lists every category in its order.

use arrow_schema::{DataType, Field};

use crate::column::take_polars_text;

/// Polars' keys for that list, the newer one first.
const KEYS: [&str; 2] = ["_PL_ENUM_VALUES2", "_PL_ENUM_VALUES"];

fn entry_of(field: &Field) -> Option<(&'static str, &String)> {
    let is_text =
        matches!(field.data_type(), DataType::Dictionary(_, values) if values.is_string());
    KEYS.into_iter().filter(|_| is_text).find_map(|key| Some((key, field.metadata().get(key)?)))
}

/// Returns whether `field` lists the same categories as `other`, or `other` is not an Enum.
pub(in crate::io::files) fn has_categories_of(field: &Field, other: &Field) -> bool {
    entry_of(other).is_none_or(|entry| entry_of(field) == Some(entry))
}

pub(crate) fn categories_of(field: &Field) -> Option<Vec<&str>> {
    let mut rest = entry_of(field)?.1.as_str();
    let mut categories = Vec::new();
    while !rest.is_empty() {
        categories.push(take_polars_text(&mut rest)?);
    }
    Some(categories)
}

/// Gives `common` the categories of whichever Enum has all the other's, in the same order. Any other
/// two have no common order, and become unordered categories.
pub(super) fn with_common_categories(mut common: Field, one: &Field, other: &Field) -> Field {
    if entry_of(one) == entry_of(other) {
        return common;
    }
    let (Some(ones), Some(others)) = (categories_of(one), categories_of(other)) else {
        return common;
    };
    let includes = |longer: &[&str], shorter: &[&str]| {
        let mut rest = longer.iter();
        shorter.iter().all(|category| rest.any(|it| it == category))
    };
    let longer = if includes(&ones, &others) {
        one
    } else if includes(&others, &ones) {
        other
    } else {
        return common.with_dict_is_ordered(false);
    };
    common.metadata_mut().extend(entry_of(longer));
    common
}
