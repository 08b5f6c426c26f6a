//! What a loan hands out: launch arguments on a GPU, and slices on the host device.

use std::marker::PhantomData;
use std::slice;

use cudarc::driver::DeviceRepr;

/// The holder of a [`Loan`](super::Loan), which decides the types of its views. The trait is
/// sealed.
#[expect(private_bounds, reason = "it seals the trait, and hides its methods")]
pub trait Borrower: Sealed {
    /// A view of values to read.
    type View<'a, T: 'a>;
    /// A view of values to read and write.
    type ViewMut<'a, T: 'a>;

    /// # Safety
    /// The borrower must be free to read `len` aligned values there for `'a`.
    #[doc(hidden)]
    unsafe fn view<'a, T>(address: u64, len: usize) -> Self::View<'a, T>;

    /// # Safety
    /// The borrower must be free to read and write `len` aligned values there for `'a`.
    #[doc(hidden)]
    unsafe fn view_mut<'a, T>(address: u64, len: usize) -> Self::ViewMut<'a, T>;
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
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Lent<'a, T> {
    /// The address comes first, since the driver copies only as much of an argument as the kernel
    /// declares.
    address: u64,
    len: usize,
    _loan: PhantomData<&'a [T]>,
}

/// Values on a GPU for a kernel to read and write. `.arg(&view)` passes a `T*` to a cudarc launch.
#[derive(Debug)]
#[repr(C)]
pub struct LentMut<'a, T> {
    address: u64,
    len: usize,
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

        // SAFETY: it is two plain words, and begins with the pointer.
        unsafe impl<T> DeviceRepr for $view<'_, T> {}
    };
}

view!(Lent);
view!(LentMut);

impl Borrower for OnStream {
    type View<'a, T: 'a> = Lent<'a, T>;
    type ViewMut<'a, T: 'a> = LentMut<'a, T>;

    unsafe fn view<'a, T>(address: u64, len: usize) -> Lent<'a, T> {
        Lent { address, len, _loan: PhantomData }
    }

    unsafe fn view_mut<'a, T>(address: u64, len: usize) -> LentMut<'a, T> {
        LentMut { address, len, _loan: PhantomData }
    }
}

impl Borrower for OnHost {
    type View<'a, T: 'a> = &'a [T];
    type ViewMut<'a, T: 'a> = &'a mut [T];

    unsafe fn view<'a, T>(address: u64, len: usize) -> &'a [T] {
        // SAFETY: the caller's promise.
        if len == 0 { &[] } else { unsafe { slice::from_raw_parts(address as *const T, len) } }
    }

    unsafe fn view_mut<'a, T>(address: u64, len: usize) -> &'a mut [T] {
        if len == 0 {
            &mut []
        } else {
            // SAFETY: the caller's promise.
            unsafe { slice::from_raw_parts_mut(address as *mut T, len) }
        }
    }
}
