//! The forms in which a case's data lies on the host, each with the public calls that move it.

use arrow_array::{ArrayRef, RecordBatch};
use rayon::prelude::*;

use pinframe::{Device, DeviceTable, DownloadOptions, Result};

/// A case's data on the host: a batch, a list of batches or a Polars frame.
pub trait HostData: Clone + Sized + 'static {
    /// Uploads the data with the call that suits its form.
    fn upload(&self, device: &Device) -> Result<DeviceTable>;

    /// Downloads a table into this form.
    fn download(device: &Device, resident: &DeviceTable, options: &DownloadOptions)
    -> Result<Self>;

    /// Returns every chunk of every column, without copying.
    fn arrays(&self) -> Result<Vec<ArrayRef>>;

    /// Returns the name of a column that differs from `expected`, if there is one.
    fn difference(&self, expected: &Self) -> Option<String>;
}

impl HostData for RecordBatch {
    fn upload(&self, device: &Device) -> Result<DeviceTable> {
        device.upload(self).map(DeviceTable::from)
    }

    fn download(
        device: &Device,
        resident: &DeviceTable,
        options: &DownloadOptions,
    ) -> Result<Self> {
        device.download_with(&resident.batches()[0], options)
    }

    fn arrays(&self) -> Result<Vec<ArrayRef>> {
        Ok(self.columns().to_vec())
    }

    fn difference(&self, expected: &Self) -> Option<String> {
        let same = |index: usize| same_rows(self.column(index), expected.column(index));
        let index =
            (0..expected.num_columns()).into_par_iter().find_first(|&index| !same(index))?;
        Some(expected.schema().field(index).name().clone())
    }
}

/// Compares two arrays on all cores. Arrow compares primitive values by their bits.
pub(crate) fn same_rows(actual: &ArrayRef, expected: &ArrayRef) -> bool {
    const ROWS_PER_JOB: usize = 1 << 20;
    let rows = expected.len();
    actual.len() == rows
        && (0..rows).into_par_iter().step_by(ROWS_PER_JOB).all(|start| {
            let len = ROWS_PER_JOB.min(rows - start);
            *actual.slice(start, len) == *expected.slice(start, len)
        })
}

/// A list of batches goes through the stream adapters. It must not be empty.
impl HostData for Vec<RecordBatch> {
    fn upload(&self, device: &Device) -> Result<DeviceTable> {
        DeviceTable::try_new(self[0].schema(), device.upload_stream(self).collect::<Result<_>>()?)
    }

    fn download(
        device: &Device,
        resident: &DeviceTable,
        options: &DownloadOptions,
    ) -> Result<Self> {
        device.download_stream(resident.batches()).with_options(options).collect()
    }

    fn arrays(&self) -> Result<Vec<ArrayRef>> {
        Ok(self.iter().flat_map(RecordBatch::columns).cloned().collect())
    }

    fn difference(&self, expected: &Self) -> Option<String> {
        if self.len() != expected.len() {
            return Some(expected[0].schema().field(0).name().clone());
        }
        self.par_iter()
            .zip(expected)
            .find_map_first(|(actual, expected)| actual.difference(expected))
    }
}
