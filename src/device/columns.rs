//! New memory on the device, and columns made of it.

use std::ffi::c_void;

use arrow_buffer::ArrowNativeType;
use arrow_schema::DataType;

use cudarc::driver::{CudaSlice, DevicePtr};

use super::Device;
use crate::column::{DeviceBuffer, DeviceColumn, Node, check_nesting};
use crate::error::Result;

impl Device {
    /// Allocates `len` zeroed values from the device pool, as an output or as scratch space. It
    /// waits only where the budget needs memory that was dropped while a kernel still uses it.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory).
    pub fn allocate<T: ArrowNativeType>(&self, len: usize) -> Result<DeviceBuffer> {
        self.compute.allocate(len.saturating_mul(size_of::<T>()))
    }

    /// Allocates a zeroed column without nulls, like [`Device::allocate`]. Its rows must have one
    /// size: numbers, temporals, Booleans, fixed-size binary, and fixed-size lists or structs of
    /// those. [`Device::column_builder`] makes the others.
    ///
    /// # Errors
    /// [`WrongType`](crate::Error::WrongType) and [`OutOfMemory`](crate::Error::OutOfMemory).
    pub fn allocate_column(&self, data_type: &DataType, len: usize) -> Result<DeviceColumn> {
        self.compute.allocate_column(data_type, len)
    }

    /// Takes over memory that cudarc allocated, with no copy and no wait. Every use is ordered after
    /// the writes that cudarc knows of. Otherwise it is like [`Device::adopt_raw`].
    pub fn adopt<T: ArrowNativeType>(&self, slice: CudaSlice<T>) -> Result<DeviceBuffer> {
        let stream = slice.stream().clone();
        self.lend(&stream)?.end()?;
        // This makes the slice's own stream wait for writes on any other.
        let address = slice.device_ptr(&stream).0;
        // SAFETY: the slice owns these bytes, and nobody else has it any more.
        unsafe {
            self.adopt_raw(address, slice.num_bytes(), Some(stream.cu_stream().cast()), slice)
        }
    }

    /// Makes a buffer of any library's device memory, with no copy and no wait. Every use is ordered
    /// after the work now queued on `ready_on`. pinframe never writes the memory, and does not count
    /// it in its budget.
    ///
    /// `owner` is dropped once the last handle is gone and all work on it is done: on a background
    /// thread, or by [`Device::trim`]. If this call fails, it is dropped at once.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) for memory that the GPU does not know, or
    /// a stream that [`Device::lend_raw`] refuses.
    ///
    /// # Safety
    /// The bytes must stay readable by this device while `owner` lives, and unchanged once
    /// `ready_on` is done, which must be a live `CUstream`. On the host device they are ordinary memory.
    pub unsafe fn adopt_raw(
        &self,
        address: u64,
        bytes: usize,
        ready_on: Option<*mut c_void>,
        owner: impl Send + Sync + 'static,
    ) -> Result<DeviceBuffer> {
        self.engine.health().check()?;
        if bytes == 0 {
            return Ok(DeviceBuffer::EMPTY);
        }
        // SAFETY: the caller's promise.
        self.compute.adopt(address, bytes, unsafe { self.fence_after(ready_on)? }.as_ref(), owner)
    }

    /// Starts a column of any layout, from buffers that were allocated, adopted or taken from other
    /// columns.
    pub fn column_builder(&self, data_type: &DataType, len: usize) -> ColumnBuilder<'_> {
        ColumnBuilder { device: self, node: Node::bare(data_type.clone(), len) }
    }
}

/// The parts of a column, as Arrow's C data interface lists them; see [`Device::column_builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ColumnBuilder<'a> {
    device: &'a Device,
    node: Node<DeviceBuffer, DeviceColumn>,
}

impl ColumnBuilder<'_> {
    /// The first row's position in the buffers. The default is zero.
    pub fn offset(mut self, offset: usize) -> Self {
        self.node.offset = offset;
        self
    }

    /// The validity bitmap. By default no row is null.
    pub fn validity(mut self, bits: DeviceBuffer) -> Self {
        self.node.validity = Some(bits);
        self
    }

    /// Adds the next buffer after the validity, in the order of the Arrow specification.
    pub fn buffer(mut self, buffer: DeviceBuffer) -> Self {
        self.node.buffers.push(buffer);
        self
    }

    /// Adds the next child. A dictionary's values are its one child.
    pub fn child(mut self, child: DeviceColumn) -> Self {
        self.node.children.push(child);
        self
    }

    /// Checks the parts' types, counts and sizes, and shares their memory. It does not wait, and
    /// copies only a buffer that is not aligned for its values.
    ///
    /// The contents are not read now, so the column is not [trusted](DeviceColumn::is_trusted).
    ///
    /// # Errors
    /// [`InvalidArray`](crate::Error::InvalidArray), [`NestingTooDeep`](crate::Error::NestingTooDeep)
    /// and [`WrongDevice`](crate::Error::WrongDevice).
    pub fn build(self) -> Result<DeviceColumn> {
        check_nesting(&self.node.data_type, "")?;
        self.device.compute.assemble(self.node, "")
    }
}
