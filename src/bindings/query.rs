//! The parts of a query that Python needs apart, since pandas' labels follow the rows there.

use arrow_schema::Field;

use crate::device::observe;
use crate::{Device, DeviceColumn, DeviceTable, Expr, LoadOptions, Result};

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
