//! Sharing buffers between Polars and arrow-rs. Each new buffer keeps the original's memory alive.

use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer};
use polars_arrow::bitmap::Bitmap;
use polars_arrow::types::NativeType;
use polars_buffer::{Buffer as PolarsBuffer, SharedStorage};

/// # Safety
/// `bytes` must stay valid and unchanged while `owner` lives.
unsafe fn borrow(bytes: NonNull<[u8]>, owner: impl Send + Sync + 'static) -> Buffer {
    // SAFETY: the caller's promise.
    unsafe {
        Buffer::from_custom_allocation(bytes.cast(), bytes.len(), Arc::new(AssertUnwindSafe(owner)))
    }
}

pub(super) fn to_arrow_buffer<T: NativeType>(values: &PolarsBuffer<T>) -> Buffer {
    let bytes =
        NonNull::slice_from_raw_parts(NonNull::from(&values[..]).cast(), size_of_val(&values[..]));
    // SAFETY: a native type has no padding, and Polars never changes storage that is shared.
    unsafe { borrow(bytes, values.clone()) }
}

/// Shares the payload buffers of views. One owner serves the whole list, which can have thousands
/// of buffers.
pub(super) fn to_arrow_payload(payload: &PolarsBuffer<PolarsBuffer<u8>>) -> Arc<[Buffer]> {
    let owner = Arc::new(AssertUnwindSafe(payload.clone()));
    let lend = |bytes: &PolarsBuffer<u8>| {
        // SAFETY: the list keeps its buffers, and Polars never changes storage that is shared.
        unsafe {
            Buffer::from_custom_allocation(
                NonNull::from(&bytes[..]).cast(),
                bytes.len(),
                owner.clone(),
            )
        }
    };
    payload.iter().map(lend).collect()
}

pub(super) fn to_arrow_bits(bitmap: &Bitmap) -> BooleanBuffer {
    let (bytes, offset, len) = bitmap.as_slice();
    // SAFETY: Polars never changes storage that is shared.
    BooleanBuffer::new(unsafe { borrow(bytes.into(), bitmap.clone()) }, offset, len)
}

pub(super) fn to_arrow_nulls(validity: Option<&Bitmap>) -> Option<NullBuffer> {
    // SAFETY: Polars counted the nulls in the same bits.
    validity
        .map(|bits| unsafe { NullBuffer::new_unchecked(to_arrow_bits(bits), bits.unset_bits()) })
}

fn storage<T: NativeType>(buffer: &Buffer) -> SharedStorage<T> {
    if buffer.is_empty() {
        return SharedStorage::empty();
    }
    let start = buffer.as_ptr().cast::<T>();
    assert!(start.is_aligned(), "a downloaded buffer is aligned for any type");
    // SAFETY: the slice is aligned and in bounds, and any bits are a native type. The clone keeps
    // the bytes, which are immutable: Polars never writes storage that has a foreign owner.
    unsafe {
        let values = slice::from_raw_parts(start, buffer.len() / size_of::<T>());
        SharedStorage::from_slice_with_owner(values, buffer.clone())
    }
}

pub(super) fn to_polars_buffer<T: NativeType>(buffer: &Buffer) -> PolarsBuffer<T> {
    PolarsBuffer::from_storage(storage(buffer))
}

pub(super) fn to_polars_bits(bits: &BooleanBuffer) -> Bitmap {
    // SAFETY: a `BooleanBuffer`'s range lies within its bytes.
    unsafe { Bitmap::from_inner_unchecked(storage(bits.inner()), bits.offset(), bits.len(), None) }
}

pub(super) fn to_polars_validity(nulls: Option<&NullBuffer>) -> Option<Bitmap> {
    // SAFETY: the range lies within the bytes, and arrow-rs counted the nulls in the same bits.
    nulls.map(|nulls| unsafe {
        Bitmap::from_inner_unchecked(
            storage(nulls.buffer()),
            nulls.offset(),
            nulls.len(),
            Some(nulls.null_count()),
        )
    })
}
