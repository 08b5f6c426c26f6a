//! The Enum that files with different Enums have in common.

use arrow_schema::Field;

use crate::column::{categories_of, enum_entry};

/// Returns whether `field` lists the same categories as `other`, or `other` is not an Enum.
pub(in crate::io::files) fn has_categories_of(field: &Field, other: &Field) -> bool {
    enum_entry(other).is_none_or(|entry| enum_entry(field) == Some(entry))
}

/// Gives `common` the categories of whichever Enum has all the other's, in the same order. Any other
/// two have no common order, and become unordered categories.
pub(super) fn with_common_categories(mut common: Field, one: &Field, other: &Field) -> Field {
    if enum_entry(one) == enum_entry(other) {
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
    common.metadata_mut().extend(enum_entry(longer));
    common
}
