//! The interfaces' structs with their fields in reach, and the round trip through them.

use std::ffi::c_void;

use pinframe::{ArrowDeviceArray, Device, DeviceBatch, Result};

#[repr(C)]
pub(crate) struct CArray {
    pub(crate) length: i64,
    pub(crate) null_count: i64,
    pub(crate) offset: i64,
    pub(crate) n_buffers: i64,
    pub(crate) n_children: i64,
    pub(crate) buffers: *mut u64,
    pub(crate) children: *mut *mut CArray,
    pub(crate) dictionary: *mut CArray,
    pub(crate) release: Option<unsafe extern "C" fn(*mut CArray)>,
    private_data: *mut c_void,
}

#[repr(C)]
pub(crate) struct CDeviceArray {
    pub(crate) array: CArray,
    pub(crate) device_id: i64,
    pub(crate) device_type: i32,
    pub(crate) sync_event: *mut c_void,
    reserved: [i64; 3],
}

pub(crate) fn fields_of(array: &mut ArrowDeviceArray) -> &mut CDeviceArray {
    const { assert!(size_of::<ArrowDeviceArray>() == 128) };
    // SAFETY: both have the specification's layout.
    unsafe { &mut *(&raw mut *array).cast() }
}

impl CArray {
    pub(crate) fn child(&mut self, index: usize) -> &mut Self {
        assert!(index < self.n_children as usize);
        // SAFETY: the array is live, and has that child.
        unsafe { &mut **self.children.add(index) }
    }

    pub(crate) fn buffer(&mut self, index: usize) -> &mut u64 {
        assert!(index < self.n_buffers as usize);
        // SAFETY: the array is live, and has that buffer.
        unsafe { &mut *self.buffers.add(index) }
    }
}

/// Exports a batch, lets `change` at the struct, and imports it.
pub(crate) fn reimport(
    device: &Device,
    batch: &DeviceBatch,
    change: impl FnOnce(&mut CDeviceArray),
) -> Result<DeviceBatch> {
    let (mut array, schema) = device.export_batch(batch)?;
    change(fields_of(&mut array));
    // SAFETY: no test leaves a pointer dangling, or makes a buffer seem longer than it is.
    unsafe { device.import_batch(array, &schema) }
}
