//! What the bindings need of tensors: DLPack's unversioned struct, tensors built from parts, and
//! changes to a tensor's flags.

use std::any::Any;
use std::ffi::c_void;
use std::mem;
use std::ptr::{self, NonNull};

use arrow_schema::DataType;

use super::{BOOL, DlpackTensor, MAJOR_VERSION, ManagedTensor, TYPES, Tensor};
use crate::error::{Error, Result};
use crate::interop::c_device::release::Foreign;

const IS_COPIED: u64 = 2;

/// DLPack's unversioned `DLManagedTensor`.
#[repr(C)]
struct LegacyManagedTensor {
    tensor: Tensor,
    manager_ctx: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut LegacyManagedTensor)>,
}

/// An owned `DLManagedTensor`. Dropping it calls its deleter.
#[derive(Debug)]
pub struct LegacyTensor(NonNull<LegacyManagedTensor>);

// SAFETY: DLPack lets any thread call a deleter.
unsafe impl Send for LegacyTensor {}

/// A C struct and the owner that keeps its pointers valid. The struct comes first, so that its
/// address is the box's.
#[repr(C)]
struct WithOwner<Struct>(Struct, Box<dyn Any + Send>);

impl<Struct> WithOwner<Struct> {
    fn leak(self) -> NonNull<Struct> {
        NonNull::from(Box::leak(Box::new(self))).cast()
    }

    unsafe extern "C" fn delete(managed_struct: *mut Struct) {
        // SAFETY: the consumer passes the struct that it got from `leak`, once.
        drop(unsafe { Box::from_raw(managed_struct.cast::<Self>()) });
    }
}

fn versioned(tensor: Tensor, owner: impl Any + Send) -> DlpackTensor {
    let managed = ManagedTensor {
        version: [MAJOR_VERSION, 0],
        manager_ctx: ptr::null_mut(),
        deleter: Some(WithOwner::delete),
        flags: 0,
        tensor,
    };
    DlpackTensor(WithOwner(managed, Box::new(owner)).leak())
}

impl Foreign for DlpackTensor {
    fn released_by(self, release: fn(Self)) -> Self {
        struct ReleaseOnDrop(Option<DlpackTensor>, fn(DlpackTensor));
        impl Drop for ReleaseOnDrop {
            fn drop(&mut self) {
                if let Some(tensor) = self.0.take() {
                    (self.1)(tensor);
                }
            }
        }
        let managed = self.0.as_ptr();
        // SAFETY: it is live, and nothing but the version is read unless that is known.
        let (version, tensor) = unsafe {
            let version = (*managed).version;
            // An import refuses another version before it looks at the tensor, so zeros will do.
            (version, if version[0] == MAJOR_VERSION { (*managed).tensor } else { mem::zeroed() })
        };
        let wrapped = versioned(tensor, ReleaseOnDrop(Some(self), release));
        // SAFETY: the struct is new, and nobody else has it.
        unsafe { (*wrapped.0.as_ptr()).version = version };
        wrapped
    }
}

impl LegacyTensor {
    /// # Safety
    /// It must be a live `DLManagedTensor`, whose deleter is the caller's to call.
    pub unsafe fn from_raw(tensor: NonNull<c_void>) -> Self {
        Self(tensor.cast())
    }

    /// Returns the `DLManagedTensor`, whose receiver must call its deleter.
    #[must_use]
    pub fn into_raw(self) -> NonNull<c_void> {
        mem::ManuallyDrop::new(self).0.cast()
    }

    /// Wraps the tensor in the versioned struct.
    pub fn into_versioned(self) -> DlpackTensor {
        // SAFETY: it is live.
        versioned(unsafe { self.0.as_ref() }.tensor, self)
    }
}

impl Drop for LegacyTensor {
    fn drop(&mut self) {
        let legacy = self.0.as_ptr();
        // SAFETY: it is live and this value's own.
        unsafe {
            if let Some(deleter) = (*legacy).deleter {
                deleter(legacy);
            }
        }
    }
}

/// A tensor that pinframe has exported, and that nobody has seen yet.
#[derive(Debug)]
pub struct ExportedTensor(pub(crate) DlpackTensor);

impl ExportedTensor {
    fn managed(&mut self) -> &mut ManagedTensor {
        // SAFETY: it is live, of our version, and this value's own.
        unsafe { self.0.0.as_mut() }
    }

    /// Says that the tensor is a copy that was made for its consumer.
    pub fn mark_copied(&mut self) {
        self.managed().flags |= IS_COPIED;
    }

    /// Returns the address of the first value.
    pub fn address(mut self) -> usize {
        self.managed().tensor.data.addr()
    }

    /// Returns the tensor in the versioned struct.
    pub fn into_versioned(self) -> DlpackTensor {
        self.0
    }

    /// Returns the tensor in the unversioned struct, which has no flags.
    pub fn into_legacy(mut self) -> LegacyTensor {
        let legacy = LegacyManagedTensor {
            tensor: self.managed().tensor,
            manager_ctx: ptr::null_mut(),
            deleter: Some(WithOwner::delete),
        };
        LegacyTensor(WithOwner(legacy, Box::new(self.0)).leak())
    }
}

/// Returns whether a tensor's values are Booleans, which an import turns into UInt8.
pub fn is_boolean(tensor: &DlpackTensor) -> bool {
    let managed = tensor.0.as_ptr();
    // SAFETY: it is live, and nothing but the version is read unless that is known.
    unsafe { (*managed).version[0] == MAJOR_VERSION && (*managed).tensor.code == BOOL }
}

/// Describes memory as a tensor, which keeps `owner`. `place` is DLPack's device type and id, and
/// `strides` count values.
///
/// # Errors
/// [`Error::WrongType`] for any type but integers, floats and Booleans of a byte each.
pub fn tensor_from_parts(
    (address, place): (usize, (i32, i32)),
    data_type: &DataType,
    (shape, strides): (Vec<i64>, Option<Vec<i64>>),
    owner: impl Any + Send,
) -> Result<DlpackTensor> {
    let found =
        TYPES.into_iter().chain([(DataType::Boolean, BOOL, 8)]).find(|it| it.0 == *data_type);
    let (_, code, bits) =
        found.ok_or_else(|| Error::wrong_type("", data_type, "integers or floats"))?;
    if strides.as_ref().is_some_and(|strides| strides.len() != shape.len()) {
        return Err(Error::invalid_argument("a tensor needs a stride for each dimension"));
    }
    let tensor = Tensor {
        data: address as *mut _,
        device_type: place.0,
        device_id: place.1,
        ndim: shape.len().try_into().unwrap_or(-1),
        code,
        bits,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ref().map_or(ptr::null(), |strides| strides.as_ptr()),
        byte_offset: 0,
    };
    Ok(versioned(tensor, (shape, strides, owner)))
}
