//! The order of a column's categories, which an expression needs on the host.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, LargeStringArray, StringArray, StringViewArray};
use arrow_schema::DataType;

use crate::column::{DeviceColumn, DeviceTable, categories_of};
use crate::compute::Compute;
use crate::error::Result;

impl Compute {
    /// Returns the categories of an Enum, or downloads those of all an ordered dictionary's chunks.
    pub(super) fn categories(
        &self,
        table: &DeviceTable,
        position: usize,
    ) -> Result<Option<ArrayRef>> {
        let field = table.schema().field(position);
        if let (Some(names), DataType::Dictionary(_, values)) =
            (categories_of(field), field.data_type())
        {
            return Ok(Some(match **values {
                DataType::Utf8 => Arc::new(StringArray::from(names)),
                DataType::LargeUtf8 => Arc::new(LargeStringArray::from(names)),
                _ => Arc::new(StringViewArray::from(names)),
            }));
        }
        let column = table.project(&[position])?;
        let heads =
            column.batches().iter().map(|batch| batch.slice(0, 0)).collect::<Result<_>>()?;
        let united = self.join(&DeviceTable::from_checked(column.schema().clone(), heads))?;
        self.fetch_column(&united.columns()[0].children()[0], field.name()).map(Some)
    }

    /// Blocks to upload an array.
    pub(crate) fn upload_array(&self, array: &dyn Array) -> Result<DeviceColumn> {
        self.run([], |job| self.engine.wait(self.engine.upload_column(job.call, [array], None)?))
    }

    /// Blocks to download a column.
    pub(super) fn fetch_column(&self, column: &DeviceColumn, name: &str) -> Result<ArrayRef> {
        self.run([column], |job| Ok(job.fetch_columns(vec![column.clone()], name)?.swap_remove(0)))
    }
}
