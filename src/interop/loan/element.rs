//! The Rust type that a column's values and offsets are stored as.

use std::any::{TypeId, type_name};

use arrow_array::{ArrowPrimitiveType, downcast_primitive};
use arrow_schema::DataType;

use crate::column::{DeviceColumn, Layout};
use crate::error::{Error, Result};

type ElementType = (TypeId, &'static str);

fn element<T: 'static>() -> ElementType {
    (TypeId::of::<T>(), type_name::<T>().rsplit("::").next().unwrap_or_default())
}

fn element_of(data_type: &DataType) -> ElementType {
    macro_rules! native {
        ($arrow:ty) => {
            element::<<$arrow as ArrowPrimitiveType>::Native>()
        };
    }
    downcast_primitive! {
        data_type => (native),
        DataType::Dictionary(keys, _) => element_of(keys),
        DataType::Utf8View | DataType::BinaryView => element::<u128>(),
        DataType::Union(..) => element::<i8>(),
        _ => element::<u8>(),
    }
}

fn check<T: 'static>(
    column: &DeviceColumn,
    (stored, stored_name): ElementType,
    what: &str,
) -> Result<()> {
    let (asked, asked_name) = element::<T>();
    if asked != stored {
        let expected = format!("{what} of {asked_name}, not of {stored_name}");
        return Err(Error::wrong_type("", column.data_type(), expected));
    }
    Ok(())
}

pub(super) fn check_values<T: 'static>(column: &DeviceColumn) -> Result<()> {
    check::<T>(column, element_of(column.data_type()), "values")
}

/// Checks the type of a column's offsets, and returns the index of the buffer that holds them.
pub(super) fn check_offsets<T: 'static>(column: &DeviceColumn) -> Result<usize> {
    let (buffer, width) = match column.layout() {
        Layout::Bytes(width) | Layout::List(_, width) | Layout::ListView(_, width) => (0, width),
        Layout::DenseUnion(_) => (1, 4),
        _ => return Err(Error::wrong_type("", column.data_type(), "a type with offsets")),
    };
    let stored = if width == 4 { element::<i32>() } else { element::<i64>() };
    check::<T>(column, stored, "offsets")?;
    Ok(buffer)
}
