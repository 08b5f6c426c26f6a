//! The Arrow C stream, for callers in another language or on another version of arrow-rs.

use arrow_array::RecordBatchIterator;
use arrow_array::ffi_stream::FFI_ArrowArrayStream;

use super::Device;
use crate::column::DeviceTable;
use crate::error::Result;
use crate::interop::{Root, read_c_stream};
use crate::io::upload_all;

impl Device {
    /// Uploads a stream of host batches like [`Device::upload_stream`], and blocks until all of them
    /// are there. It holds only a few on the host at a time, and stops reading once they cannot fit
    /// the device's budget.
    ///
    /// The struct's layout is fixed by Arrow's C stream interface, so any producer's can be moved
    /// in with [`FFI_ArrowArrayStream::from_raw`]. For arrow-rs 58 and 59, the features `arrow-58` and
    /// `arrow-59` give conversions that need no `unsafe`.
    ///
    /// # Errors
    /// [`Arrow`](crate::Error::Arrow) where the stream fails, and those of [`Device::upload`].
    ///
    /// # Safety
    /// The stream must keep the interface's rules: each batch is valid Arrow of the stream's schema.
    /// The interface passes no buffer sizes, so that cannot be checked. arrow-rs will export a
    /// reader whose batches differ from its schema.
    pub unsafe fn upload_c_stream(&self, stream: FFI_ArrowArrayStream) -> Result<DeviceTable> {
        // SAFETY: the caller's promise.
        let (schema, batches) =
            unsafe { read_c_stream(Box::new(stream), |_| Root::Batch, |array| array)? };
        upload_all(&self.compute, &self.settings, schema, batches, 0)
    }

    /// Downloads a table like [`Device::download`], and lends the result as a stream with no
    /// further copy. It blocks until the whole table is on the host.
    pub fn download_c_stream(&self, table: &DeviceTable) -> Result<FFI_ArrowArrayStream> {
        let batches = self.download(table)?.into_iter().map(Ok);
        let reader = RecordBatchIterator::new(batches, table.schema().clone());
        Ok(FFI_ArrowArrayStream::new(Box::new(reader)))
    }
}
