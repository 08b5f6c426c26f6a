//! The capsules of Arrow and DLPack: moving structs in and out of them.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use pinframe::arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use pinframe::arrow_array::ffi_stream::FFI_ArrowArrayStream;
use pinframe::arrow_schema::DataType;
use pinframe::bindings::{self, ExportedTensor, LegacyTensor, Root};
use pinframe::{ArrowDeviceArray, ArrowDeviceArrayStream, DlpackTensor};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::failure::{CallResult, Failure};
use crate::gil::adopt;

pub(crate) type Capsule<'py> = Bound<'py, PyCapsule>;

const TENSOR: &CStr = c"dltensor_versioned";
const LEGACY_TENSOR: &CStr = c"dltensor";

/// A struct of Arrow's C interfaces.
///
/// # Safety
/// A capsule of this name must hold one, and `EMPTY` must make a released one.
pub(crate) unsafe trait CapsuleStruct: Send + Sized + 'static {
    const NAME: &CStr;
    const EMPTY: fn() -> Self;

    fn into_capsule(self, py: Python<'_>) -> PyResult<Capsule<'_>> {
        PyCapsule::new_with_value(py, self, Self::NAME)
    }

    /// Moves the struct out of a capsule, and leaves a released one there.
    fn take(capsule: &Capsule<'_>) -> PyResult<Self> {
        let place = capsule.pointer_checked(Some(Self::NAME))?.cast::<Self>();
        // SAFETY: the name says what it holds, and a consumer may move that.
        Ok(unsafe { place.replace(Self::EMPTY()) })
    }

    fn peek<T>(capsule: &Capsule<'_>, look: impl FnOnce(&Self) -> T) -> PyResult<T> {
        let place = capsule.pointer_checked(Some(Self::NAME))?.cast::<Self>();
        // SAFETY: the name says what it holds, and no Python code runs meanwhile.
        Ok(look(unsafe { place.as_ref() }))
    }
}

macro_rules! encapsulated {
    ($($name:literal: $struct:ty;)*) => {$(
        // SAFETY: these are the names of Arrow's PyCapsule interface.
        unsafe impl CapsuleStruct for $struct {
            const NAME: &CStr = $name;
            const EMPTY: fn() -> Self = Self::empty;
        }
    )*};
}

encapsulated! {
    c"arrow_schema": FFI_ArrowSchema;
    c"arrow_array": FFI_ArrowArray;
    c"arrow_array_stream": FFI_ArrowArrayStream;
    c"arrow_device_array": ArrowDeviceArray;
    c"arrow_device_array_stream": ArrowDeviceArrayStream;
}

/// Checks a consumer's requested schema. No value is converted on request, which the interface
/// allows, but a request for another number of columns is refused.
pub(crate) fn check_request(requested: Option<&Capsule<'_>>, own: &DataType) -> CallResult<()> {
    let (Some(requested), DataType::Struct(own)) = (requested, own) else { return Ok(()) };
    let read = |schema: &FFI_ArrowSchema| bindings::schema_of(schema, Root::Batch);
    match FFI_ArrowSchema::peek(requested, read)??.fields().len() {
        count if count == own.len() => Ok(()),
        count => Err(Failure::Input(format!("{count} columns are requested, of {}", own.len()))),
    }
}

pub(crate) fn tensor_capsule(
    py: Python<'_>,
    tensor: ExportedTensor,
    is_versioned: bool,
) -> PyResult<Bound<'_, PyAny>> {
    let (tensor, name) = if is_versioned {
        (tensor.into_versioned().into_raw(), TENSOR)
    } else {
        (tensor.into_legacy().into_raw(), LEGACY_TENSOR)
    };
    // SAFETY: the name is static, and the capsule owns the tensor if it is made.
    unsafe {
        let capsule = ffi::PyCapsule_New(tensor.as_ptr(), name.as_ptr(), Some(delete_unused));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| drop(own(tensor, name)))
    }
}

/// Deletes a capsule's tensor, unless a consumer has taken it and so renamed the capsule.
unsafe extern "C" fn delete_unused(capsule: *mut ffi::PyObject) {
    for name in [TENSOR, LEGACY_TENSOR] {
        // SAFETY: it is a capsule, and under this name it still owns its tensor.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, name.as_ptr()) == 1 {
                let tensor = NonNull::new(ffi::PyCapsule_GetPointer(capsule, name.as_ptr()));
                drop(tensor.map(|tensor| own(tensor, name)));
            }
        }
    }
}

/// Takes the tensor out of a capsule. It will be released under the GIL.
pub(crate) fn take_tensor(capsule: &Capsule<'_>) -> PyResult<DlpackTensor> {
    let (name, used) = if capsule.is_valid_checked(Some(LEGACY_TENSOR)) {
        (LEGACY_TENSOR, c"used_dltensor")
    } else {
        (TENSOR, c"used_dltensor_versioned")
    };
    let tensor = capsule.pointer_checked(Some(name))?;
    // SAFETY: the new name is static, and with it the capsule gives its tensor up.
    unsafe {
        match ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr()) {
            0 => Ok(adopt(own(tensor, name))),
            _ => Err(PyErr::fetch(capsule.py())),
        }
    }
}

/// # Safety
/// The tensor must be of the struct that the name stands for, and the caller's to delete.
unsafe fn own(tensor: NonNull<c_void>, name: &CStr) -> DlpackTensor {
    // SAFETY: the caller's promise.
    unsafe {
        if name == TENSOR {
            DlpackTensor::from_raw(tensor)
        } else {
            LegacyTensor::from_raw(tensor).into_versioned()
        }
    }
}
