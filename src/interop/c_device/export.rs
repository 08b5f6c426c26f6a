//! Exports columns as C structs, each level of which keeps its own memory alive.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use super::{ArrowArray, ArrowDeviceArray};
use crate::column::{DeviceBatch, DeviceBuffer, DeviceColumn, Layout};
use crate::completion::Fence;
use crate::compute::Compute;
use crate::driver::DeviceSelector;
use crate::error::Result;
use crate::interop::place::{CPU, CUDA, CUDA_MANAGED};
use crate::memory::PinnedBuffer;
use crate::system::LeakedByChild;
use crate::transfer::Engine;

/// The memory that one exported `ArrowArray` points into.
#[derive(Default)]
struct ArrayPrivateData {
    addresses: Vec<*const c_void>,
    /// A consumer may move any of these out, and leave it released.
    children: Vec<ArrowArray>,
    child_pointers: Vec<*mut ArrowArray>,
    buffers: Vec<DeviceBuffer>,
    unmapped_sizes: Option<Arc<PinnedBuffer<i64>>>,
    /// The root's event, and the handle that `sync_event` points to.
    ready: Option<(usize, LeakedByChild<Arc<Fence>>)>,
}

pub(crate) fn export_column(compute: &Compute, column: &DeviceColumn) -> Result<ArrowDeviceArray> {
    let ready = ready_fence(compute, [column])?;
    Ok(on_device(&compute.engine, array_of(&compute.engine, column)?, ready))
}

/// Exports a batch as a struct array without an offset or nulls, since some consumers ignore those
/// in a struct.
pub(crate) fn export_batch(compute: &Compute, batch: &DeviceBatch) -> Result<ArrowDeviceArray> {
    let engine = &compute.engine;
    let ready = ready_fence(compute, batch.columns())?;
    let children = batch.columns().iter().map(|column| array_of(engine, column));
    let children = children.collect::<Result<_>>()?;
    let private =
        ArrayPrivateData { addresses: vec![ptr::null()], children, ..ArrayPrivateData::default() };
    Ok(on_device(engine, private.into_array([batch.num_rows() as i64, 0, 0], false), ready))
}

/// Returns a fence behind the work that writes these columns. The host device has no event to
/// export, so there this waits instead.
fn ready_fence<'a>(
    compute: &Compute,
    columns: impl IntoIterator<Item = &'a DeviceColumn>,
) -> Result<Option<Arc<Fence>>> {
    match compute.after_writes(columns)? {
        Some(written) if !compute.engine.driver().info().is_gpu() => {
            compute.engine.wait_for(&written).map(|()| None)
        }
        ready => Ok(ready),
    }
}

pub(super) fn device_type_and_id(engine: &Engine) -> (i32, i64) {
    let info = engine.driver().info();
    match info.selector() {
        DeviceSelector::Cuda(ordinal) if info.is_unified() => (CUDA_MANAGED, ordinal.into()),
        DeviceSelector::Cuda(ordinal) => (CUDA, ordinal.into()),
        _ => (CPU, -1),
    }
}

fn on_device(engine: &Engine, array: ArrowArray, ready: Option<Arc<Fence>>) -> ArrowDeviceArray {
    let (device_type, device_id) = device_type_and_id(engine);
    let private = array.private_data.cast::<ArrayPrivateData>();
    let sync_event = ready.map_or(ptr::null_mut(), |fence| {
        // SAFETY: the array was just made, with a box of this type that nobody else uses yet.
        let place = unsafe { &mut (*private).ready };
        (&raw mut place.insert((fence.handle(), LeakedByChild::new(fence))).0).cast()
    });
    ArrowDeviceArray { array, device_id, device_type, sync_event, reserved: [0; 3] }
}

fn array_of(engine: &Engine, column: &DeviceColumn) -> Result<ArrowArray> {
    let layout = column.layout();
    let mut private = ArrayPrivateData::default();
    if layout.has_validity() {
        private.add(column.validity().unwrap_or(&DeviceBuffer::EMPTY));
    }
    for buffer in column.buffers() {
        private.add(buffer);
    }
    if let Layout::Views = layout {
        private.add_sizes(engine, &column.buffers()[1..])?;
    }
    let children = column.children().iter().map(|child| array_of(engine, child));
    private.children = children.collect::<Result<_>>()?;
    let null_count = match layout {
        Layout::Null => column.len() as i64,
        _ => column.bitmap_null_count().map_or(-1, |count| count as i64),
    };
    let counts = [column.len() as i64, null_count, column.offset() as i64];
    Ok(private.into_array(counts, matches!(layout, Layout::Dictionary { .. })))
}

impl ArrayPrivateData {
    fn add(&mut self, buffer: &DeviceBuffer) {
        if let Some(block) = buffer.block() {
            block.note_export();
        }
        self.addresses.push(buffer.address() as *const c_void);
        self.buffers.push(buffer.clone());
    }

    /// Adds the buffer that holds the sizes of views' payload buffers. Some consumers read it on
    /// the host and some on the GPU, so it lies in pinned memory.
    fn add_sizes(&mut self, engine: &Engine, payload: &[DeviceBuffer]) -> Result<()> {
        let mut sizes = engine.allocate_pinned(payload.len())?;
        for (size, buffer) in sizes.iter_mut().zip(payload) {
            *size = buffer.len() as i64;
        }
        let address = sizes.as_ptr() as u64;
        let len = size_of_val(&*sizes).max(1);
        let sizes = Arc::new(sizes);
        // Adopting the sizes as a block makes them outlive the consumer's kernels too.
        match engine.pools.device.adopt(address, len, Box::new(sizes.clone())) {
            Ok(block) => self.add(&DeviceBuffer::new(&Arc::new(block), 0, len)),
            Err(_) => {
                self.addresses.push(address as *const c_void);
                self.unmapped_sizes = Some(sizes);
            }
        }
        Ok(())
    }

    fn into_array(
        mut self,
        [length, null_count, offset]: [i64; 3],
        is_dictionary: bool,
    ) -> ArrowArray {
        let first = self.children.as_mut_ptr();
        let count = if is_dictionary { 0 } else { self.children.len() };
        self.child_pointers = (0..count).map(|index| first.wrapping_add(index)).collect();
        ArrowArray {
            length,
            null_count,
            offset,
            n_buffers: self.addresses.len() as i64,
            n_children: count as i64,
            buffers: self.addresses.as_mut_ptr(),
            children: self.child_pointers.as_mut_ptr(),
            dictionary: if is_dictionary { first } else { ptr::null_mut() },
            release: Some(release),
            private_data: Box::into_raw(Box::new(self)).cast(),
        }
    }
}

/// Releases an exported array. It waits for nothing, so any thread may call it.
unsafe extern "C" fn release(array: *mut ArrowArray) {
    // SAFETY: the consumer passes a live array of ours, wherever it has moved it, and only once.
    unsafe {
        (*array).release = None;
        drop(Box::from_raw((*array).private_data.cast::<ArrayPrivateData>()));
    }
}
