//! Choosing how a producer's array is released, for a binding whose producers need a lock for that.

use std::ptr;

use arrow_array::ffi::FFI_ArrowArray;

use super::{ArrowArray, ArrowDeviceArray};

/// A producer's struct, which owns its memory until it is dropped.
pub trait Foreign: Send + Sized + 'static {
    /// Wraps the data in a new struct, whose release callback passes this one to `release`.
    #[must_use]
    fn released_by(self, release: fn(Self)) -> Self;
}

impl Foreign for FFI_ArrowArray {
    fn released_by(self, release: fn(Self)) -> Self {
        // SAFETY: it is the interface's `ArrowArray`.
        unsafe { wrap(self, release) }
    }
}

impl Foreign for ArrowDeviceArray {
    fn released_by(self, release: fn(Self)) -> Self {
        // SAFETY: its first field is an `ArrowArray`, and the others own nothing.
        unsafe { wrap(self, release) }
    }
}

/// # Safety
/// `T` must start with an `ArrowArray`, and dropping it must do nothing but release that.
unsafe fn wrap<T>(original: T, release: fn(T)) -> T {
    unsafe extern "C" fn release_original<T>(array: *mut ArrowArray) {
        // SAFETY: a consumer releases the copy once, and its private data is the box made below.
        let (original, release) = *unsafe {
            (*array).release = None;
            Box::from_raw((*array).private_data.cast::<(T, fn(T))>())
        };
        release(original);
    }
    // SAFETY: the caller's promise. The copy's pointers stay valid while the box holds the original,
    // and the copy gets a release of its own, so the producer's runs once.
    unsafe {
        if (*(&raw const original).cast::<ArrowArray>()).release.is_none() {
            return original;
        }
        let mut copy = ptr::read(&original);
        let array = &mut *(&raw mut copy).cast::<ArrowArray>();
        array.private_data = Box::into_raw(Box::new((original, release))).cast();
        array.release = Some(release_original::<T>);
        copy
    }
}
