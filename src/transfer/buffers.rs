//! Moving bare buffers to the host and back, for spilling and for copies between devices.

use arrow_array::ArrayRef;
use arrow_schema::DataType;
use smallvec::smallvec;

use super::{DownloadOptions, Engine};
use crate::call::Call;
use crate::column::{DeviceBuffer, DeviceColumn, Node};
use crate::driver::Direction;
use crate::error::Result;

impl Engine {
    /// Copies this device's buffers to arrays of bytes, and blocks until they have landed.
    pub(crate) fn download_buffers(
        &self,
        call: &mut Call,
        buffers: &[DeviceBuffer],
        options: &DownloadOptions,
    ) -> Result<Vec<ArrayRef>> {
        let as_column = |buffer: &DeviceBuffer| {
            let bytes = Node {
                buffers: smallvec![buffer.clone()],
                ..Node::bare(DataType::UInt8, buffer.len())
            };
            // SAFETY: any bytes are a valid column of this type.
            unsafe { DeviceColumn::new(bytes, self.id, true) }
        };
        let pending = self.start(call, Direction::Download, |call| {
            let columns = buffers.iter().map(as_column).collect();
            self.download(call, columns, |_| String::new(), options, None)
        })?;
        self.wait(pending)
    }

    /// Copies the values of primitive arrays to the device, and blocks until they have landed.
    pub(crate) fn upload_buffers(
        &self,
        call: &mut Call,
        arrays: &[ArrayRef],
    ) -> Result<Vec<DeviceBuffer>> {
        let pending = self.start(call, Direction::Upload, |call| {
            self.upload(call, arrays, None, |description, array| description.push([&**array], None))
        })?;
        Ok(self.wait(pending)?.iter().map(|column| column.buffers()[0].clone()).collect())
    }
}
