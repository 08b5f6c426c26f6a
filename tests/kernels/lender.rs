//! One way to write a test for every kind of loan, so that the host runs the code of the GPU's.

use std::sync::Arc;

use arrow_buffer::{ArrowNativeType, ToByteSlice};
use cudarc::driver::{CudaStream, result};
use pinframe::{Lent, LentMut};

use crate::gpu::Gpu;

pub(crate) enum Lender {
    Host,
    Stream(Arc<CudaStream>),
    RawStream(Arc<CudaStream>),
}

/// Evaluates `$body` with a loan of the lender's kind, which ends with it.
macro_rules! lend {
    ($device:expr, $lender:expr, |$loan:ident| $body:expr) => {
        match $lender {
            $crate::lender::Lender::Host => {
                let $loan = $device.lend_to_host().unwrap();
                $body
            }
            $crate::lender::Lender::Stream(stream) => {
                let $loan = $device.lend(stream).unwrap();
                $body
            }
            $crate::lender::Lender::RawStream(stream) => {
                // SAFETY: the stream outlives the loan.
                let $loan = unsafe { $device.lend_raw(stream.cu_stream().cast()) }.unwrap();
                $body
            }
        }
    };
}

impl Lender {
    /// One that suits the device that the tests run on.
    pub(crate) fn any() -> Self {
        Gpu::get().map_or(Self::Host, |gpu| Self::Stream(gpu.new_stream()))
    }

    fn stream(&self) -> &CudaStream {
        let (Self::Stream(stream) | Self::RawStream(stream)) = self else { panic!("no stream") };
        stream.context().bind_to_thread().unwrap();
        stream
    }
}

/// What a loan gives to read.
pub(crate) trait Readable<T> {
    fn read(self, lender: &Lender) -> Vec<T>;
}

/// What a loan gives to write.
pub(crate) trait Writable<T> {
    /// Changes the items, and returns their address.
    fn edit(self, lender: &Lender, change: impl FnOnce(&mut [T])) -> u64;
}

impl<T: ArrowNativeType> Readable<T> for &[T] {
    fn read(self, _: &Lender) -> Vec<T> {
        self.to_vec()
    }
}

impl<T: ArrowNativeType> Readable<T> for Lent<'_, T> {
    fn read(self, lender: &Lender) -> Vec<T> {
        fetch(lender.stream(), self.address(), self.len())
    }
}

impl<T: ArrowNativeType> Writable<T> for &mut [T] {
    fn edit(self, _: &Lender, change: impl FnOnce(&mut [T])) -> u64 {
        change(self);
        self.as_ptr() as u64
    }
}

impl<T: ArrowNativeType> Writable<T> for LentMut<'_, T> {
    fn edit(self, lender: &Lender, change: impl FnOnce(&mut [T])) -> u64 {
        let stream = lender.stream();
        let mut items = fetch::<T>(stream, self.address(), self.len());
        change(&mut items);
        let bytes = items.to_byte_slice();
        if !bytes.is_empty() {
            // SAFETY: the view has room for them, and they outlive the wait below.
            unsafe { result::memcpy_htod_async(self.address(), bytes, stream.cu_stream()) }
                .unwrap();
            stream.synchronize().unwrap();
        }
        self.address()
    }
}

fn fetch<T: ArrowNativeType>(stream: &CudaStream, address: u64, len: usize) -> Vec<T> {
    assert_eq!(address % align_of::<T>() as u64, 0, "a misaligned view");
    let mut items = vec![T::default(); len];
    if len > 0 {
        // SAFETY: a view has `len` items there, and `items` outlives the wait below.
        unsafe { result::memcpy_dtoh_async(&mut items, address, stream.cu_stream()) }.unwrap();
        stream.synchronize().unwrap();
    }
    items
}
