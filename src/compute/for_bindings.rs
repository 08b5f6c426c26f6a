//! Device work that only the Python package asks for.

use arrow_schema::DataType;
use smallvec::smallvec;

use super::Compute;
use super::bitmaps::check_mask;
use crate::column::DeviceColumn;
use crate::error::{Error, Result};

impl Compute {
    /// Queues a copy of numbers, and leaves their validity out.
    pub(crate) fn copy_numbers(&self, column: &DeviceColumn) -> Result<DeviceColumn> {
        let data_type = column.data_type();
        if !data_type.is_integer() && !data_type.is_floating() {
            return Err(Error::wrong_type("", data_type, "integers or floats"));
        }
        self.run([column], |job| {
            // SAFETY: the job holds its input.
            let to = unsafe { job.copy_by_driver(column.window(0))? };
            // SAFETY: the buffer has a number for each row.
            Ok(unsafe { job.column(data_type, column.len(), None, (smallvec![to], vec![]), true) })
        })
    }

    /// Returns the positions of the rows that a filter by this mask keeps. It waits for their
    /// count.
    pub(crate) fn positions_of_true(&self, mask: &DeviceColumn) -> Result<DeviceColumn> {
        check_mask(mask, mask.len())?;
        self.run([mask], |job| {
            let bits = job.true_rows(mask)?;
            // SAFETY: the job has just made the bitmap and the list, which has a word for each row.
            unsafe {
                let counted = job.count(bits)?;
                let rows = job.list(&counted)?;
                let positions = job.copy(rows.indices.window(0..8 * rows.len()))?;
                let contents = (smallvec![positions], vec![]);
                Ok(job.column(&DataType::Int64, rows.len(), None, contents, true))
            }
        })
    }
}
