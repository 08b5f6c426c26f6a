//! Polars frames and series.

use polars::prelude::DataFrame;

use super::Device;
use crate::column::DeviceBatch;
use crate::error::Result;
use crate::interop::polars::{DownloadPolars, UploadPolars, upload_merged};
use crate::transfer::{DownloadOptions, Via};

impl Device {
    /// Copies a frame or a series to the device as plain Arrow, and blocks until it is there.
    ///
    /// It allocates like [`Device::upload`]: nothing is rechunked, rebuilt or hashed on the host.
    /// A frame's table starts a new batch wherever all its columns start a new chunk.
    ///
    /// # Errors
    /// [`CannotConvert`](crate::Error::CannotConvert) for a column of Objects, and those of
    /// [`Device::upload`].
    pub fn upload_polars<S: UploadPolars>(&self, source: &S) -> Result<S::Resident> {
        source.send_polars(Via(&self.engine))
    }

    /// The same for a frame, with each column's chunks landing as one contiguous column.
    pub fn upload_polars_merged(&self, frame: &DataFrame) -> Result<DeviceBatch> {
        upload_merged(&self.engine, frame)
    }

    /// Copies a table or a batch to a frame, or a column to a series, and blocks once, until all of
    /// it is there. Each batch becomes a chunk.
    ///
    /// The result's memory is the pool's pinned blocks, as for [`Device::download`]. Polars copies a
    /// buffer before it changes it. What came from Polars gets its dtype and sortedness back with
    /// no pass over the rows. Arrow types that Polars lays out differently are converted on the
    /// host, which allocates.
    ///
    /// # Errors
    /// [`CannotConvert`](crate::Error::CannotConvert) for a type, a name or a value that Polars
    /// cannot hold, and those of [`Device::download`].
    pub fn download_polars<R: DownloadPolars>(&self, resident: &R) -> Result<R::Host> {
        self.download_polars_with(resident, &DownloadOptions::new())
    }

    /// [`Device::download_polars`], with choices.
    pub fn download_polars_with<R: DownloadPolars>(
        &self,
        resident: &R,
        options: &DownloadOptions,
    ) -> Result<R::Host> {
        let trimmed = self.compute.trimmed(resident);
        trimmed.as_ref().unwrap_or(resident).receive_polars(Via(&self.engine), options)
    }
}
