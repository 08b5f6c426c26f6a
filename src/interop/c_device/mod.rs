//! Arrow's C Device interface: its structs, and the exchange of columns through them.

mod export;
mod import;
#[cfg(feature = "bindings")]
pub(crate) mod release;
mod schema;
mod stream;

use std::ffi::c_void;
use std::fmt;

pub(crate) use self::export::{export_batch, export_column};
pub(crate) use self::import::{import_batch, import_column};
pub(crate) use self::schema::{read_field, read_schema};
pub use self::stream::{ArrowDeviceArrayStream, ImportedStream};
pub(crate) use self::stream::{export_stream, import_stream};
use crate::error::Error;

/// The interface's `ArrowArray`.
#[repr(C)]
pub(super) struct ArrowArray {
    length: i64,
    null_count: i64,
    offset: i64,
    pub(super) n_buffers: i64,
    pub(super) n_children: i64,
    buffers: *mut *const c_void,
    pub(super) children: *mut *mut ArrowArray,
    pub(super) dictionary: *mut ArrowArray,
    release: Option<unsafe extern "C" fn(*mut ArrowArray)>,
    private_data: *mut c_void,
}

impl Drop for ArrowArray {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: an array that is not released is live, and this is its owner.
            unsafe { release(self) };
        }
    }
}

/// The `ArrowDeviceArray` of Arrow's C Device interface, with that layout. Dropping it releases it.
///
/// To hand one over, write it to the consumer's struct with [`std::ptr::write`]. To take one, let the
/// producer fill an [empty](Self::empty) one, or use [`from_raw`](Self::from_raw). No method copies
/// data, allocates or blocks.
#[repr(C)]
pub struct ArrowDeviceArray {
    array: ArrowArray,
    device_id: i64,
    device_type: i32,
    sync_event: *mut c_void,
    reserved: [i64; 3],
}

// SAFETY: the interface ties an array to no thread, and a shared one is only read.
unsafe impl Send for ArrowDeviceArray {}
// SAFETY: as above.
unsafe impl Sync for ArrowDeviceArray {}

impl ArrowDeviceArray {
    /// Returns a released array, for a producer to fill.
    pub const fn empty() -> Self {
        // SAFETY: zero is a value of every field.
        unsafe { std::mem::zeroed() }
    }

    /// Moves an array out of a producer's struct, and leaves that struct released.
    ///
    /// # Safety
    /// `array` must point to an `ArrowDeviceArray` that is the caller's to move.
    pub unsafe fn from_raw(array: *mut Self) -> Self {
        // SAFETY: the caller's promise.
        unsafe { array.replace(Self::empty()) }
    }

    /// Returns whether the array is released, and so holds nothing.
    pub fn is_released(&self) -> bool {
        self.array.release.is_none()
    }

    /// The kind of memory: 1 is the CPU's, 2 CUDA's, 3 pinned and 13 unified.
    pub fn device_type(&self) -> i32 {
        self.device_type
    }

    /// The GPU's ordinal, or -1 for the CPU.
    pub fn device_id(&self) -> i64 {
        self.device_id
    }
}

impl fmt::Debug for ArrowDeviceArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ArrowDeviceArray")
            .field("length", &self.array.length)
            .field("device_type", &self.device_type)
            .field("device_id", &self.device_id)
            .field("is_released", &self.is_released())
            .finish_non_exhaustive()
    }
}

fn malformed(column: &str, reason: impl fmt::Display) -> Error {
    Error::invalid_array(column, format!("its C struct is malformed: {reason}"))
}

/// Returns a C struct's list of pointers, or `None` if the count is impossible or the list is
/// missing.
///
/// # Safety
/// Unless it is null, `list` must have `count` entries, for as long as the result is used.
unsafe fn pointers<'a, T>(list: *const T, count: i64) -> Option<&'a [T]> {
    match usize::try_from(count).ok().filter(|&count| count <= i32::MAX as usize)? {
        0 => Some(&[]),
        // SAFETY: the caller's promise.
        count => (!list.is_null()).then(|| unsafe { std::slice::from_raw_parts(list, count) }),
    }
}
