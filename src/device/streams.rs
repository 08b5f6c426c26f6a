//! Streams of batches.

use arrow_array::RecordBatch;

use super::Device;
use crate::column::DeviceBatch;
use crate::transfer::{BatchDownload, DownloadStream, StreamItem, UploadStream};

impl Device {
    /// Uploads the batches of a `RecordBatchReader` or any iterator, in order, as they are asked for.
    ///
    /// Each `next` may read ahead, and blocks until its own batch is on the device; later ones
    /// travel meanwhile. It allocates like [`Device::upload`]. Small batches travel together, and
    /// share allocations of up to 16 MiB. An error, the source's included, comes after every batch
    /// before it and ends the stream. Dropping the stream discards what it has read ahead.
    ///
    /// A source that waits for the results before it goes on needs [`UploadStream::in_flight`] of 1
    /// on every stream in the chain, and no merging.
    ///
    /// A group or a merge that does not fit is retried in smaller parts. A dictionary of 64 KiB or
    /// more travels once if consecutive batches share its memory: the stream keeps it until it ends
    /// or needs the room. A slow source, which takes over a millisecond for a group at under 1 GB/s,
    /// is not read further ahead.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use pinframe::arrow_array::{ArrayRef, Int64Array, RecordBatch};
    /// # let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(0..8192));
    /// # let reader = vec![RecordBatch::try_from_iter([("n", numbers)])?; 100];
    /// let device = pinframe::Device::auto()?;
    /// let on_gpu = device.upload_stream(reader).merge_up_to(64 << 20);
    /// for batch in device.download_stream(on_gpu) {
    ///     assert_eq!(batch?.num_rows(), 100 * 8192);
    /// }
    /// # Ok::<(), pinframe::Error>(())
    /// ```
    pub fn upload_stream<I>(&self, batches: I) -> UploadStream<I::IntoIter>
    where
        I: IntoIterator<Item: StreamItem<RecordBatch>>,
    {
        UploadStream::new(&self.engine, &self.settings, batches.into_iter())
    }

    /// Downloads batches as [`Device::upload_stream`] uploads them, one host batch for each device batch.
    /// It allocates like [`Device::download`].
    pub fn download_stream<I>(&self, batches: I) -> DownloadStream<I::IntoIter>
    where
        I: IntoIterator<Item: StreamItem<DeviceBatch>>,
    {
        DownloadStream::new(
            &self.engine,
            &self.settings,
            self.batch_download(),
            batches.into_iter(),
        )
    }

    pub(super) fn batch_download(&self) -> BatchDownload {
        let compute = self.compute.clone();
        BatchDownload::new(Box::new(move |batch, options| compute.trimmed(batch, options)))
    }
}
