//! Arrays in memory that pinframe did not allocate, and the owners of such memory.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use arrow_array::Array;
use arrow_buffer::{BooleanBuffer, MutableBuffer};
use arrow_data::ArrayData;
use arrow_schema::DataType;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, result};
use pinframe::{Device, DeviceBuffer, DeviceColumn, Result};

use crate::gpu::Gpu;

/// An array as plain bytes, which a test may change at will.
#[derive(Clone, Debug)]
pub(crate) struct Parts {
    pub(crate) data_type: DataType,
    pub(crate) len: usize,
    pub(crate) offset: usize,
    pub(crate) validity: Option<Vec<u8>>,
    pub(crate) buffers: Vec<Vec<u8>>,
    pub(crate) children: Vec<Parts>,
}

impl Parts {
    pub(crate) fn of(array: &dyn Array) -> Self {
        Self::of_data(&array.to_data())
    }

    fn of_data(data: &ArrayData) -> Self {
        let (len, offset) = (data.len(), data.offset());
        // arrow-rs gives a bitmap an offset of its own, where the C data interface has one for all.
        let is_valid = |bit: usize| bit >= offset && data.is_valid(bit - offset);
        let bitmap = || BooleanBuffer::collect_bool(offset + len, is_valid).values().to_vec();
        Self {
            data_type: data.data_type().clone(),
            len,
            offset,
            validity: data.nulls().map(|_| bitmap()),
            buffers: data.buffers().iter().map(|buffer| buffer.to_vec()).collect(),
            children: data.child_data().iter().map(Self::of_data).collect(),
        }
    }

    /// A column of the buffers that `place` makes.
    pub(crate) fn build(
        &self,
        device: &Device,
        place: &impl Fn(&[u8]) -> DeviceBuffer,
    ) -> Result<DeviceColumn> {
        let mut builder = device.column_builder(&self.data_type, self.len).offset(self.offset);
        if let Some(validity) = &self.validity {
            builder = builder.validity(place(validity));
        }
        for buffer in &self.buffers {
            builder = builder.buffer(place(buffer));
        }
        for child in &self.children {
            builder = builder.child(child.build(device, place)?);
        }
        builder.build()
    }

    /// A column of adopted buffers with nothing after them, so that a sanitizer sees any overrun.
    pub(crate) fn adopt(&self, device: &Device) -> Result<DeviceColumn> {
        self.build(device, &|bytes| adopt_exactly(device, bytes))
    }
}

/// Bytes on a device that are overwritten when dropped, which shows a drop that came too early.
pub(crate) struct Memory {
    place: Place,
    pub(crate) address: u64,
    pub(crate) drops: Drops,
}

enum Place {
    Host(MutableBuffer),
    Gpu(CudaSlice<u8>),
}

/// Counts the drops of one [`Memory`].
#[derive(Clone, Default)]
pub(crate) struct Drops(Arc<AtomicUsize>);

impl Drops {
    pub(crate) fn count(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

impl Memory {
    /// `bytes`, which must not be empty, are there when this returns.
    pub(crate) fn new(device: &Device, bytes: &[u8]) -> Self {
        let (address, place) = match stream_for(device) {
            None => {
                let mut buffer = MutableBuffer::new(bytes.len());
                buffer.extend_from_slice(bytes);
                (buffer.as_ptr() as u64, Place::Host(buffer))
            }
            Some(stream) => {
                let slice = stream.clone_htod(bytes).unwrap();
                stream.synchronize().unwrap();
                let address = slice.device_ptr(&stream).0;
                (address, Place::Gpu(slice))
            }
        };
        Self { place, address, drops: Drops::default() }
    }

    /// Adopts `len` bytes from `start` on. `extra` is dropped after the memory.
    pub(crate) fn adopt(
        self,
        device: &Device,
        (start, len): (usize, usize),
        extra: impl Send + Sync + 'static,
    ) -> DeviceBuffer {
        let address = self.address + start as u64;
        // SAFETY: the callers' ranges are within the memory, which only its drop writes.
        unsafe { device.adopt_raw(address, len, None, (self, extra)) }.unwrap()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        match &mut self.place {
            Place::Host(buffer) => buffer.fill(0xEE),
            Place::Gpu(slice) => {
                let stream = slice.stream();
                stream.context().bind_to_thread().unwrap();
                // SAFETY: the slice is these bytes, and is freed later on the same stream.
                unsafe {
                    result::memset_d8_async(self.address, 0xEE, slice.len(), stream.cu_stream())
                }
                .unwrap();
            }
        }
        self.drops.0.fetch_add(1, Ordering::SeqCst);
    }
}

/// One stream for all foreign memory. None for the host device.
fn stream_for(device: &Device) -> Option<Arc<CudaStream>> {
    static STREAM: OnceLock<Arc<CudaStream>> = OnceLock::new();
    let gpu = Gpu::get().filter(|_| device.info().is_gpu())?;
    Some(STREAM.get_or_init(|| gpu.new_stream()).clone())
}

/// Through `adopt` on a GPU, and through `adopt_raw` on the host device.
pub(crate) fn adopt_exactly(device: &Device, bytes: &[u8]) -> DeviceBuffer {
    match stream_for(device) {
        _ if bytes.is_empty() => device.allocate::<u8>(0).unwrap(),
        Some(stream) => device.adopt(stream.clone_htod(bytes).unwrap()).unwrap(),
        None => Memory::new(device, bytes).adopt(device, (0, bytes.len()), ()),
    }
}

/// `shift` bytes into an aligned allocation, with ones where pinframe's own buffers have zeros.
pub(crate) fn adopt_shifted(device: &Device, bytes: &[u8], shift: usize) -> DeviceBuffer {
    let surrounded = [&vec![0xFF; shift], bytes, &[0xFF; 64]].concat();
    Memory::new(device, &surrounded).adopt(device, (shift, bytes.len()), ())
}
