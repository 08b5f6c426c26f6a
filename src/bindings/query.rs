//! The parts of a query that Python needs apart, since pandas' labels follow the rows there.

use arrow_schema::Field;

use crate::device::observe;
use crate::{
    DataLoaderOptions, Dataset, Device, DeviceBatch, DeviceColumn, DeviceTable, Expr, LoadBatches,
    LoadOptions, Result,
};

/// Works like [`Query::evaluate`](crate::Query::evaluate), and also returns the column's field.
pub fn evaluate(
    device: &Device,
    table: &DeviceTable,
    expression: &Expr,
) -> Result<(Field, DeviceColumn)> {
    observe!(device, "evaluate");
    device.compute.evaluate(table.into(), expression)
}

/// Returns the mask of [`Query::filter`](crate::Query::filter). It allocates that, and blocks.
pub fn mask(device: &Device, table: &DeviceTable, condition: &Expr) -> Result<DeviceColumn> {
    observe!(device, "evaluate");
    device.compute.mask(table.into(), condition)
}

/// Returns the positions of the rows of [`Query::top_k`](crate::Query::top_k), or of `bottom_k`. It allocates those, and
/// blocks.
pub fn top_rows(
    device: &Device,
    table: &DeviceTable,
    k: usize,
    by: &Expr,
    are_greatest: bool,
) -> Result<DeviceColumn> {
    observe!(device, "top_k");
    device.compute.top_rows(table, k, by, are_greatest)
}

/// Chooses whether a filtered load adds each row's position in its source as a last column.
pub fn with_row_numbers(mut options: LoadOptions, numbers_rows: bool) -> LoadOptions {
    options.numbers_rows = numbers_rows;
    options
}

/// Makes a loader of a resident table copy the rows for which a mask is true, and use only those.
pub fn with_mask(mut options: DataLoaderOptions, mask: Option<DeviceColumn>) -> DataLoaderOptions {
    options.mask = mask;
    options
}

/// Returns a load's filter in which a name stands for a pandas RangeIndex, which is `start` at the first chosen row.
pub fn with_range(condition: &Expr, name: &str, start: i64, step: i64) -> Expr {
    condition.replacing(name, &(Expr::row_number() * step + start))
}

/// Lets a filter see all the categories of a reader whose batches are in memory. It copies no row.
pub fn settle_categories(dataset: &mut Dataset) -> Result<()> {
    dataset.settle_categories()
}

/// Works like [`Device::load`], and also returns how many rows it read, whether or not they passed a filter.
pub fn load_and_count(
    device: &Device,
    dataset: Dataset,
    options: &LoadOptions,
) -> Result<(DeviceBatch, usize)> {
    observe!(device, "load");
    crate::io::load_and_count(&device.compute, dataset, options)
}

/// Returns how many rows a load has read so far, whether or not they passed a filter.
pub fn rows_read(batches: &LoadBatches) -> usize {
    batches.rows
}
