//! DLPack 1.x: its structs, and the exchange of numeric columns through them.

mod export;
#[cfg(feature = "bindings")]
pub(crate) mod foreign;
mod import;

use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use arrow_schema::DataType;

pub use self::export::AsTensor;
#[cfg(feature = "bindings")]
pub(crate) use self::export::export_unordered;
pub(crate) use self::export::{TensorWaiter, export_tensor};
pub(crate) use self::import::{import_matrix, import_tensor};

const MAJOR_VERSION: u32 = 1;
const READ_ONLY: u64 = 1;

const SIGNED: u8 = 0;
const UNSIGNED: u8 = 1;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
const BOOL: u8 = 6;

/// The types that both Arrow and DLPack have, each with its DLPack code and its bits.
const TYPES: [(DataType, u8, u8); 11] = [
    (DataType::Int8, SIGNED, 8),
    (DataType::Int16, SIGNED, 16),
    (DataType::Int32, SIGNED, 32),
    (DataType::Int64, SIGNED, 64),
    (DataType::UInt8, UNSIGNED, 8),
    (DataType::UInt16, UNSIGNED, 16),
    (DataType::UInt32, UNSIGNED, 32),
    (DataType::UInt64, UNSIGNED, 64),
    (DataType::Float16, FLOAT, 16),
    (DataType::Float32, FLOAT, 32),
    (DataType::Float64, FLOAT, 64),
];

/// DLPack's `DLTensor`, with its nested structs flattened.
#[derive(Clone, Copy)]
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// The strides count values. In older versions of DLPack, null means row-major.
    strides: *const i64,
    byte_offset: u64,
}

/// DLPack's `DLManagedTensorVersioned`. Another major version shares only the fields before
/// `flags`.
#[repr(C)]
struct ManagedTensor {
    version: [u32; 2],
    manager_ctx: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut ManagedTensor)>,
    flags: u64,
    tensor: Tensor,
}

/// An owned `DLManagedTensorVersioned`. Dropping it calls its deleter. No method copies data,
/// allocates or blocks.
pub struct DlpackTensor(NonNull<ManagedTensor>);

// SAFETY: DLPack lets any thread call a deleter, and a shared tensor is only read.
unsafe impl Send for DlpackTensor {}
// SAFETY: as above.
unsafe impl Sync for DlpackTensor {}

impl DlpackTensor {
    /// Takes over a producer's tensor.
    ///
    /// # Safety
    /// It must be a live `DLManagedTensorVersioned`, whose deleter is the caller's to call.
    pub unsafe fn from_raw(tensor: NonNull<c_void>) -> Self {
        Self(tensor.cast())
    }

    /// Returns the `DLManagedTensorVersioned`, whose receiver must call its deleter.
    #[must_use]
    pub fn into_raw(self) -> NonNull<c_void> {
        ManuallyDrop::new(self).0.cast()
    }
}

impl Drop for DlpackTensor {
    fn drop(&mut self) {
        let managed = self.0.as_ptr();
        // SAFETY: it is live and this value's own, and every version has its deleter here.
        unsafe {
            if let Some(deleter) = (*managed).deleter {
                deleter(managed);
            }
        }
    }
}

impl fmt::Debug for DlpackTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DlpackTensor").field(&self.0).finish()
    }
}
