//! Polars frames and series.

use polars::prelude::DataFrame;

use super::Device;
use crate::column::DeviceBatch;
use crate::completion::Transfer;
use crate::error::{Error, Result};
use crate::interop::polars::{DownloadPolars, UploadPolars, upload_merged};
use crate::transfer::{DownloadOptions, Pending};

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
        self.engine.wait(self.start_upload(|engine, call| source.send_polars(engine, call))?)
    }

    /// Like [`Device::upload_polars`] for a frame, but each column's chunks land as one contiguous column.
    pub fn upload_polars_merged(&self, frame: &DataFrame) -> Result<DeviceBatch> {
        self.engine.wait(self.start_upload(|engine, call| upload_merged(engine, call, frame))?)
    }

    /// Copies a table or a batch to a frame, or a column to a series, and blocks once, until all of
    /// it is there. Each batch becomes a chunk.
    ///
    /// The result's memory is the pool's pinned blocks, as for [`Device::download`]. Polars copies a
    /// buffer before it changes it. What came from Polars gets its dtype and sortedness back with
    /// no pass over the rows. Arrow types that Polars lays out differently are converted, which
    /// allocates. A dictionary of strings has its values hashed and not its rows, and its keys are
    /// not copied if they are already Polars' own.
    ///
    /// From 65,536 rows on, a kernel makes the views for plain columns of strings and binaries with
    /// offsets. Their bytes are not downloaded if no value has more than 12. The host makes the views
    /// if a budget has no room for them, if no kernel starts in about the time that the host would
    /// take, or if a chunk is not [trusted](crate::DeviceColumn::is_trusted) or has over 2 GiB of bytes.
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
        self.engine.wait(self.start_polars_download(resident, options)?)
    }

    /// [`Device::upload_polars`] as a future, which only clones the handles and enqueues.
    pub fn upload_polars_async<S: UploadPolars>(&self, source: &S) -> Transfer<S::Resident> {
        let source = source.clone();
        self.transfer(move |device| {
            device.start_upload(|engine, call| source.send_polars(engine, call))
        })
    }

    /// [`Device::upload_polars_merged`] as such a future.
    pub fn upload_polars_merged_async(&self, frame: &DataFrame) -> Transfer<DeviceBatch> {
        let frame = frame.clone();
        self.transfer(move |device| {
            device.start_upload(|engine, call| upload_merged(engine, call, &frame))
        })
    }

    /// [`Device::download_polars`] as such a future.
    pub fn download_polars_async<R: DownloadPolars>(&self, resident: &R) -> Transfer<R::Host> {
        self.download_polars_with_async(resident, &DownloadOptions::new())
    }

    /// [`Device::download_polars_with`] as such a future.
    pub fn download_polars_with_async<R: DownloadPolars>(
        &self,
        resident: &R,
        options: &DownloadOptions,
    ) -> Transfer<R::Host> {
        let (resident, options) = (resident.clone(), options.clone());
        self.transfer(move |device| device.start_polars_download(&resident, &options))
    }

    fn start_polars_download<R: DownloadPolars>(
        &self,
        resident: &R,
        options: &DownloadOptions,
    ) -> Result<Pending<R::Host>> {
        let start = |device: &Self, resident: &R| {
            device.start_download(resident, |resident, engine, call| {
                resident.receive_polars(engine, call, options)
            })
        };
        self.engine.check_process()?;
        let with_views = self.compute.for_polars(resident);
        match with_views.map(|with_views| start(&self.without_waiting(), &with_views)) {
            // Views that the host makes lie outside its budget, so they may still fit.
            None | Some(Err(Error::OutOfMemory { .. })) => start(self, resident),
            Some(started) => started,
        }
    }
}
