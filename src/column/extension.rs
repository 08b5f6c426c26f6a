//! Extension types. Their values are not those of their storage: a pandas period is no Int64.

use arrow_schema::{DataType, Field};

use super::{DeviceColumn, Kept};
use crate::error::{Error, Result};

/// The extension names of Polars' 128-bit integers, which are stored as 16 little-endian bytes.
pub(crate) const INT128: &str = "pinframe.int128";
pub(crate) const UINT128: &str = "pinframe.uint128";

/// A field has only one extension name. Where a user's type has taken it, this key holds the name
/// of the integer type.
pub(crate) const STORAGE_KEY: &str = "pinframe:storage";

/// Returns whether the storage of this extension type means the same as its values, so that a
/// library without the type can use the storage instead.
pub(crate) fn reads_as_storage(extension: &str) -> bool {
    matches!(extension, "arrow.fixed_shape_tensor" | "arrow.json" | "arrow.uuid")
}

/// Returns the extension type of a column's rows, from its field, from its runs' values or from its
/// origin.
pub(crate) fn extension_of<'a>(
    field: &'a Field,
    chunks: impl IntoIterator<Item = &'a DeviceColumn>,
) -> Option<&'a str> {
    fn of_values(data_type: &DataType) -> Option<&str> {
        match data_type {
            DataType::Dictionary(_, values) => of_values(values),
            DataType::RunEndEncoded(_, values) => extension_of(values, []),
            _ => None,
        }
    }
    let named = field.extension_type_name().or_else(|| of_values(field.data_type()));
    named.or_else(|| chunks.into_iter().find_map(DeviceColumn::extension))
}

/// Refuses a column whose storage a call would mistake for its values.
pub(crate) fn check_no_extension(
    column: &str,
    storage: &DataType,
    extension: Option<&str>,
) -> Result<()> {
    let Some(extension) = extension.filter(|name| !reads_as_storage(name)) else { return Ok(()) };
    let expected = format!("plain values, and not the storage of the extension type {extension:?}");
    Err(Error::wrong_type(column, storage, expected))
}

impl DeviceColumn {
    /// Returns the extension type that the column's origin records, since a column by itself has no
    /// field.
    pub(crate) fn extension(&self) -> Option<&str> {
        self.origin.as_ref().filter(|origin| origin.kept >= Kept::Type)?.extension.as_deref()
    }

    /// Calls [`check_no_extension`] for a column that has no field.
    pub(crate) fn check_no_extension(&self, name: &str) -> Result<()> {
        check_no_extension(name, self.data_type(), self.extension())
    }
}
