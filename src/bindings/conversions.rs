//! Converting columns to and from the forms of pandas and Polars on the device.
//!
//! The host can make each conversion too. So these calls neither spill tables nor queue for memory.

use crate::column::Tabular;
pub use crate::compute::{PandasForm, SentColumn};
use crate::{Device, DeviceBatch, DeviceTable, Result};

/// The host converts tables with fewer rows than this.
pub const MIN_CONVERTED_ROWS: usize = crate::tuning::MIN_CONVERTED_ROWS;

/// Loads the kernels of these calls, which may wait for all work on the GPU.
pub fn load_conversions(device: &Device) {
    device.compute.load_conversions();
}

/// Returns a handle that never queues for memory, for the transfers around a conversion.
pub fn without_waiting(device: &Device) -> Device {
    device.without_waiting()
}

/// Returns whether the device has room for `bytes` more, and starts a kernel in the time that the
/// host would take to convert this many values. It blocks until the input is written.
pub fn can_convert(
    device: &Device,
    input: Option<&DeviceTable>,
    values: usize,
    bytes: usize,
) -> bool {
    device.engine.check_process().is_ok()
        && (bytes == 0 || bytes <= device.engine.device_room())
        && device.compute.converts_promptly(input.iter().flat_map(|it| it.all_columns()), values)
}

/// Makes a table with the schema and the dictionaries of `like`, from a frame's arrays. It allocates
/// bitmaps and the columns of matrices, and blocks until the nulls are counted.
pub fn of_pandas(
    device: &Device,
    sent: &DeviceTable,
    columns: &[SentColumn],
    like: &DeviceBatch,
) -> Result<DeviceTable> {
    device.engine.check_process()?;
    device.compute.of_pandas(sent, columns, like)
}

/// Allocates these forms of the columns at these positions, and queues their making.
pub fn for_pandas(
    device: &Device,
    batch: &DeviceBatch,
    forms: &[(usize, PandasForm)],
) -> Result<DeviceBatch> {
    device.engine.check_process()?;
    device.compute.for_pandas(batch, forms)
}

/// Allocates views for the columns of strings and binaries with offsets, and blocks until they are
/// made.
pub fn with_views(device: &Device, table: &DeviceTable) -> Result<DeviceTable> {
    device.engine.check_process()?;
    device.compute.with_views(table)
}

/// Works like [`with_views`], but returns `None` where the host is to make the views.
pub fn for_polars(device: &Device, table: &DeviceTable) -> Option<DeviceTable> {
    device.engine.check_process().ok()?;
    device.compute.for_polars(table)
}
