//! Checking Enums for Python's Polars, which makes a null of each value that is no category.

use std::collections::HashSet;

use arrow_array::cast::AsArray;
use arrow_array::make_array;
use arrow_cast::cast;
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field};

use crate::column::categories_of;
use crate::error::{Error, Result};
use crate::io::fields::children;

/// Refuses a dictionary, at any depth, with a value that its field's Enum lacks. That happens when
/// batches whose Enums differ are read under the schema of the first.
pub fn check_enums(field: &Field, data: &ArrayData) -> Result<()> {
    let Some(categories) = categories_of(field) else {
        for (field, data) in
            children(field.data_type()).into_iter().flatten().zip(data.child_data())
        {
            check_enums(field, data)?;
        }
        return Ok(());
    };
    let categories: HashSet<&str> = categories.into_iter().collect();
    let values = cast(&make_array(data.child_data()[0].clone()), &DataType::LargeUtf8)?;
    match values.as_string::<i64>().iter().flatten().find(|value| !categories.contains(value)) {
        Some(value) => Err(Error::CannotConvert {
            column: field.name().clone(),
            reason: format!("{value:?} is not among the categories of its Enum"),
        }),
        None => Ok(()),
    }
}
