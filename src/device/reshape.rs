//! Concat, take and filter, for every layout.

use super::{Device, observe};
use crate::column::{DeviceBatch, DeviceColumn, DeviceTable, Resident, Tabular, check_chunk_types};
use crate::error::{Error, Result};

/// What [`Device::concat`] joins: [`DeviceColumn`] or [`DeviceBatch`]. The trait is sealed.
#[expect(private_bounds, reason = "it seals the trait, and hides its methods")]
pub trait Concat: Resident + AsBatches {}

impl Concat for DeviceColumn {}
impl Concat for DeviceBatch {}

pub(crate) trait AsBatches: Sized {
    fn as_batches(chunks: &[Self]) -> Result<DeviceTable>;
}

impl AsBatches for DeviceColumn {
    fn as_batches(chunks: &[Self]) -> Result<DeviceTable> {
        check_chunk_types(chunks.iter().map(Self::data_type))?;
        DeviceBatch::as_batches(
            &chunks.iter().flat_map(|chunk| chunk.to_table().into_batches()).collect::<Vec<_>>(),
        )
    }
}

impl AsBatches for DeviceBatch {
    fn as_batches(batches: &[Self]) -> Result<DeviceTable> {
        let first = batches.first().ok_or_else(Error::no_batches)?;
        DeviceTable::try_new(first.schema().clone(), batches.to_vec())
    }
}

/// These methods allocate their results from the device pool, and scratch space meanwhile. They
/// block only for answers that the host needs, which includes waiting for the kernels that write
/// their inputs. The copying itself is queued, and whatever uses the result is ordered after it.
///
/// Each can fail with [`Error::OutOfMemory`], [`Error::WrongDevice`] or a driver's failure, and with
/// [`Error::InvalidArray`] where a column that is not [trusted](DeviceColumn::is_trusted) points
/// out of bounds.
impl Device {
    /// Copies columns of one type, or batches of one schema, into one. A single chunk that is not a
    /// slice is shared. It blocks only for rows of varying size, and for dictionaries that differ:
    /// their values are united on the host, while their keys stay on the device.
    ///
    /// # Errors
    /// [`Error::SchemaMismatch`], and [`Error::CannotMerge`] without any chunk, or as for
    /// [`Device::upload_merged`]. [`Device::contiguous`] takes a table that may have no batches.
    pub fn concat<C: Concat>(&self, chunks: &[C]) -> Result<C> {
        observe!(self, "concat");
        self.compute.join(&C::as_batches(chunks)?).map(|batch| C::from_table(batch.into()))
    }

    /// Returns the same rows in one piece, which [keeps alive](DeviceColumn::retained_bytes) little
    /// more memory than they need.
    ///
    /// It copies a table's batches into one. It also copies a slice, a column whose rows reach at
    /// most half of the text or items that they point into, and buffers whose allocation is over an
    /// eighth larger than their copies. The rest is shared, and a dictionary keeps all its values.
    /// It blocks like [`Device::concat`].
    ///
    /// # Errors
    /// [`Error::CannotMerge`], as for [`Device::upload_merged`].
    pub fn contiguous<R: Resident>(&self, resident: &R) -> Result<R::Contiguous> {
        observe!(self, "contiguous");
        self.compute.contiguous(&resident.to_table()).map(|batch| Tabular::from_table(batch.into()))
    }

    /// Copies the rows that a column of integers names, in its order. It blocks until the indices are
    /// checked, and for the size of rows that vary.
    ///
    /// A null index gives a null row, so indices with a validity bitmap make every field nullable.
    ///
    /// Scratch space is 8 bytes for each row of the result, and 16 more while lists or long strings
    /// are measured. Items of a fixed width are copied by ranges, and need none. A take from a table
    /// of several batches first joins the rows that it needs. For up to 16,384 rows, it touches only
    /// the batches that have them.
    ///
    /// The result shares a dictionary's values. It also shares the payload of views and the items of
    /// list views, unless it reaches at most half of them. So a small result keeps no large payload
    /// alive, and rows that repeat one long value do not multiply it.
    ///
    /// # Errors
    /// [`Error::IndexOutOfBounds`], [`Error::WrongType`], [`Error::TooLarge`] where offsets or run
    /// ends would overflow, and for a table those of [`Device::concat`].
    pub fn take<R: Resident>(&self, resident: &R, indices: &DeviceColumn) -> Result<R::Contiguous> {
        observe!(self, "take");
        self.compute
            .take(&resident.to_table(), indices)
            .map(|batch| Tabular::from_table(batch.into()))
    }

    /// Copies the rows for which a Boolean mask is true, and not null. A table keeps its batches, and
    /// takes one mask for all. It blocks until the rows are counted, and for the size of those that
    /// vary. A batch that keeps every row is shared.
    ///
    /// It shares memory and needs scratch space as [`Device::take`] does. For narrow rows of one size,
    /// the scratch space is at most a quarter of their bytes, or 1 MiB.
    ///
    /// # Errors
    /// [`Error::WrongType`] and [`Error::LengthMismatch`].
    pub fn filter<R: Resident>(&self, resident: &R, mask: &DeviceColumn) -> Result<R> {
        observe!(self, "filter");
        self.compute.filter(&resident.to_table(), mask).map(R::from_table)
    }
}
