//! The operations that users' kernels need before and after them: masks, nulls, casts and matrices.

use arrow_schema::DataType;

use super::{Device, observe};
use crate::column::{DeviceColumn, Resident};
use crate::compute::{DeviceMatrix, Exactness, FillValue, MatrixOptions};
use crate::error::Result;

/// These methods allocate their results from the device pool, and queue their work without blocking
/// unless they say so. Whatever uses a result is ordered after that work.
///
/// Each can fail with [`WrongType`](crate::Error::WrongType),
/// [`OutOfMemory`](crate::Error::OutOfMemory), [`WrongDevice`](crate::Error::WrongDevice) or a
/// driver's failure.
impl Device {
    /// Packs a UInt8 or Int8 column, which a kernel can write a row at a time, into a Boolean one.
    /// Every value but zero is true, and nulls stay null.
    pub fn to_boolean(&self, bytes: &DeviceColumn) -> Result<DeviceColumn> {
        observe!(self, "to_boolean");
        self.compute.to_boolean(bytes)
    }

    /// Unpacks a Boolean column into a UInt8 one of zeros and ones. Nulls stay null.
    pub fn to_bytes(&self, booleans: &DeviceColumn) -> Result<DeviceColumn> {
        observe!(self, "to_bytes");
        self.compute.to_bytes(booleans)
    }

    /// Returns the rows that are [null](Device::null_count) in none of the columns, as a Boolean
    /// column without nulls. It reads only bitmaps, and the keys, run ends or type ids of a column
    /// with null values. Only for those may it block.
    ///
    /// # Errors
    /// [`LengthMismatch`](crate::Error::LengthMismatch), and
    /// [`InvalidArgument`](crate::Error::InvalidArgument) without a column.
    pub fn all_valid(&self, columns: &[&DeviceColumn]) -> Result<DeviceColumn> {
        observe!(self, "all_valid");
        self.compute.all_valid(columns)
    }

    /// Returns a column with the same values, in which only the rows where a Boolean mask is true
    /// are valid. The mask replaces the column's bitmap: to keep its nulls, make the mask with
    /// [`Device::all_valid`]. The values are shared, so a row whose dictionary value is null stays
    /// null, as does the Null type.
    ///
    /// # Errors
    /// [`LengthMismatch`](crate::Error::LengthMismatch), and [`WrongType`](crate::Error::WrongType) for
    /// unions and run-end encoding, which have no bitmap.
    pub fn with_validity(
        &self,
        column: &DeviceColumn,
        mask: &DeviceColumn,
    ) -> Result<DeviceColumn> {
        observe!(self, "with_validity");
        self.compute.with_validity(column, mask)
    }

    /// Returns [`DeviceColumn::null_count`] where the host knows it, and otherwise blocks to count
    /// the nulls.
    ///
    /// Here and in every call, a row is null if its value is: arrow-rs's `logical_nulls`. That includes
    /// each row of the Null type, and one that stands for a null in a dictionary, a run or a union.
    pub fn null_count(&self, column: &DeviceColumn) -> Result<usize> {
        observe!(self, "null_count");
        self.compute.null_count(column)
    }

    /// Copies each column that may have nulls, with a value in their place, and shares the others.
    /// A column of the Null type takes the [value's type](FillValue). It blocks to upload the value, and
    /// for the size of rows that vary.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) for a [`FillValue`] that does not suit a
    /// lone column or one with nulls, and those of [`Device::concat`] and [`Device::take`].
    pub fn fill_null<R: Resident>(&self, resident: &R, value: impl Into<FillValue>) -> Result<R> {
        observe!(self, "fill_null");
        self.compute.fill_null(&resident.to_table(), &value.into()).map(R::from_table)
    }

    /// Converts every column from one integer or float type to another, and shares those that have
    /// the new type already. The Null type becomes nulls of the new one. It blocks until the values
    /// are checked, unless the new type holds every value of the old one.
    ///
    /// # Errors
    /// [`LossyCast`](crate::Error::LossyCast) where a number would be rounded or is out of range.
    /// NaN fits every float type, and what lies under a null does not count.
    /// [`WrongType`](crate::Error::WrongType) for any other column, a fixed-size list or an extension
    /// type too. [`InvalidArgument`](crate::Error::InvalidArgument) where `to` is no integer or float type.
    pub fn cast<R: Resident>(&self, resident: &R, to: &DataType) -> Result<R> {
        observe!(self, "cast");
        self.compute.cast(&resident.to_table(), to, Exactness::Checked).map(R::from_table)
    }

    /// Works like [`Device::cast`] with no check, as Rust's `as` does: integers wrap, floats round
    /// to the nearest, and a float becomes an integer by truncating and saturating, with NaN as
    /// zero.
    pub fn cast_lossy<R: Resident>(&self, resident: &R, to: &DataType) -> Result<R> {
        observe!(self, "cast_lossy");
        self.compute.cast(&resident.to_table(), to, Exactness::Lossy).map(R::from_table)
    }

    /// Casts each integer column to the narrowest integer type that holds its values, and each float
    /// column to the narrowest float type, down to Float16, that keeps their every bit. Of two
    /// equally narrow types it keeps the column's signedness. It blocks until the values are surveyed.
    ///
    /// All batches of a table get the same types. Other columns and extension types are shared.
    pub fn shrink<R: Resident>(&self, resident: &R) -> Result<R> {
        observe!(self, "shrink");
        self.compute.shrink(&resident.to_table()).map(R::from_table)
    }

    /// Copies integer, float, Boolean and Null columns into one matrix, in one pass. It blocks only
    /// where it has values or nulls to check.
    ///
    /// # Errors
    /// [`LossyCast`](crate::Error::LossyCast), [`UnexpectedNull`](crate::Error::UnexpectedNull),
    /// [`WrongType`](crate::Error::WrongType) for any other column or an extension type, and
    /// [`InvalidArgument`](crate::Error::InvalidArgument) for a matrix type that is no integer or float
    /// type, or that lacks the fill value.
    pub fn matrix(
        &self,
        resident: &impl Resident,
        options: &MatrixOptions,
    ) -> Result<DeviceMatrix> {
        observe!(self, "matrix");
        self.compute.matrix(&resident.to_table(), options)
    }
}
