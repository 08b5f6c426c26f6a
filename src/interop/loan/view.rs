//! What a loan hands out: launch arguments and cudarc's pointers on a GPU, and slices on the host device.

use std::marker::PhantomData;
use std::slice;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, SyncOnDrop};

use super::{Loan, LoanStream};

/// The holder of a [`Loan`], which decides the types of its views. The trait is
/// sealed.
#[expect(private_bounds, reason = "it seals the trait, and hides its methods")]
pub trait Borrower: Sealed + Sized + 'static {
    /// A view of values to read.
    type View<'a, T: 'a>;
    /// A view of values to read and write.
    type ViewMut<'a, T: 'a>;

    /// # Safety
    /// The borrower must be free to read `len` aligned values there for `'a`.
    #[doc(hidden)]
    unsafe fn view<'a, T>(loan: &'a Loan<'_, Self>, address: u64, len: usize) -> Self::View<'a, T>;

    /// # Safety
    /// The borrower must be free to read and write `len` aligned values there for `'a`.
    #[doc(hidden)]
    unsafe fn view_mut<'a, T>(
        loan: &'a Loan<'_, Self>,
        address: u64,
        len: usize,
    ) -> Self::ViewMut<'a, T>;
}

pub(crate) trait Sealed {}

impl Sealed for OnStream {}
impl Sealed for OnHost {}

/// A CUDA stream, whose views are [`Lent`] and [`LentMut`].
#[derive(Debug)]
pub enum OnStream {}

/// The calling thread on the host device, whose views are slices.
#[derive(Debug)]
pub enum OnHost {}

/// Values on a GPU for a kernel to read. `.arg(&view)` passes a `const T*` to a cudarc launch.
///
/// It is also a [`DevicePtr`], for [cudarc's copies and libraries](Loan#cudarcs-copies-and-libraries).
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Lent<'a, T> {
    /// The address comes first, since the driver copies only as much of an argument as the kernel
    /// declares.
    address: u64,
    len: usize,
    stream: &'a LoanStream,
    _loan: PhantomData<&'a [T]>,
}

/// Values on a GPU for a kernel to read and write. `.arg(&view)` passes a `T*` to a cudarc launch.
///
/// It is also a [`DevicePtr`] and a [`DevicePtrMut`], for
/// [cudarc's copies and libraries](Loan#cudarcs-copies-and-libraries).
#[derive(Debug)]
#[repr(C)]
pub struct LentMut<'a, T> {
    address: u64,
    len: usize,
    stream: &'a LoanStream,
    _loan: PhantomData<&'a mut [T]>,
}

macro_rules! view {
    ($view:ident) => {
        impl<T> $view<'_, T> {
            /// The first value's address, for a launch without cudarc, or zero if there is none.
            /// It is aligned for `T`.
            pub fn address(&self) -> u64 {
                self.address
            }

            /// The number of values.
            pub fn len(&self) -> usize {
                self.len
            }

            /// Returns whether the view has no values.
            pub fn is_empty(&self) -> bool {
                self.len == 0
            }
        }

        // SAFETY: it is three plain words, and begins with the pointer.
        unsafe impl<T> DeviceRepr for $view<'_, T> {}

        impl<T> DeviceSlice<T> for $view<'_, T> {
            fn len(&self) -> usize {
                self.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.stream.default_stream()
            }
        }

        impl<T> DevicePtr<T> for $view<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                (self.address, self.stream.admit(stream))
            }
        }
    };
}

view!(Lent);
view!(LentMut);

impl<T> DevicePtrMut<T> for LentMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, self.stream.admit(stream))
    }
}

fn stream_of<'a>(loan: &'a Loan<'_, OnStream>) -> &'a LoanStream {
    loan.stream.as_ref().expect("a loan has its stream until it ends")
}

impl Borrower for OnStream {
    type View<'a, T: 'a> = Lent<'a, T>;
    type ViewMut<'a, T: 'a> = LentMut<'a, T>;

    unsafe fn view<'a, T>(loan: &'a Loan<'_, Self>, address: u64, len: usize) -> Lent<'a, T> {
        Lent { address, len, stream: stream_of(loan), _loan: PhantomData }
    }

    unsafe fn view_mut<'a, T>(
        loan: &'a Loan<'_, Self>,
        address: u64,
        len: usize,
    ) -> LentMut<'a, T> {
        LentMut { address, len, stream: stream_of(loan), _loan: PhantomData }
    }
}

impl Borrower for OnHost {
    type View<'a, T: 'a> = &'a [T];
    type ViewMut<'a, T: 'a> = &'a mut [T];

    unsafe fn view<'a, T>(_: &'a Loan<'_, Self>, address: u64, len: usize) -> &'a [T] {
        // SAFETY: the caller's promise.
        if len == 0 { &[] } else { unsafe { slice::from_raw_parts(address as *const T, len) } }
    }

    unsafe fn view_mut<'a, T>(_: &'a Loan<'_, Self>, address: u64, len: usize) -> &'a mut [T] {
        if len == 0 {
            &mut []
        } else {
            // SAFETY: the caller's promise.
            unsafe { slice::from_raw_parts_mut(address as *mut T, len) }
        }
    }
}
