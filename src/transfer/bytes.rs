//! Bare buffers to the host and back.

use arrow_array::ArrayRef;
use arrow_schema::DataType;
use smallvec::smallvec;

use super::{DownloadOptions, Engine};
use crate::column::{DeviceBuffer, DeviceColumn, Node};
use crate::driver::Direction;
use crate::error::Result;

impl Engine {
    /// The buffers must be this device's. It blocks, as does the next.
    pub(crate) fn download_bytes(
        &self,
        buffers: &[DeviceBuffer],
        options: &DownloadOptions,
    ) -> Result<Vec<ArrayRef>> {
        let as_column = |buffer: &DeviceBuffer| {
            let bytes = Node {
                buffers: smallvec![buffer.clone()],
                ..Node::bare(DataType::UInt8, buffer.len())
            };
            // SAFETY: any bytes are such a column.
            unsafe { DeviceColumn::new(bytes, self.id, true) }
        };
        let download = || {
            self.download(buffers.iter().map(as_column).collect(), |_| String::new(), options, None)
        };
        self.wait(self.start(Direction::Download, download)?)
    }

    pub(crate) fn upload_bytes(&self, arrays: &[ArrayRef]) -> Result<Vec<DeviceBuffer>> {
        let upload =
            || self.upload(arrays, None, |description, it| description.push([&**it], None));
        let landed = self.wait(self.start(Direction::Upload, upload)?)?;
        Ok(landed.iter().map(|column| column.buffers()[0].clone()).collect())
    }
}
