//! Wraps downloaded bytes in Arrow arrays, without copying them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, ArrowPrimitiveType, PrimitiveArray, downcast_primitive, make_array};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType};

use crate::column::{DeviceColumn, Layout};

/// A download's columns on their way to being arrays.
pub(super) struct Wrapping(Vec<WrapState>);

enum WrapState {
    Wrapped(ArrayRef),
    Unwrapped(DeviceColumn, Vec<Buffer>),
}

impl Wrapping {
    /// Builds the arrays that can be built before their bytes have arrived. One that is built through
    /// `ArrayData` cannot, since any crate in a build may turn on the feature that makes `ArrayData` validate
    /// its bytes.
    ///
    /// # Safety
    /// `buffers` must have an aligned buffer for each of the columns' windows, in their order. Each must be a
    /// copy of its window by the time of [`Wrapping::finish`].
    pub(super) unsafe fn start(columns: Vec<DeviceColumn>, buffers: Vec<Buffer>) -> Self {
        let mut buffers = buffers.into_iter();
        let mut states = Vec::with_capacity(columns.len());
        for column in columns {
            // SAFETY: the caller's promise, and with a known null count nothing is read.
            let early =
                column.null_count().and_then(|_| unsafe { primitive(&column, &mut buffers) });
            if let Some(array) = early {
                states.push(WrapState::Wrapped(array));
            } else {
                let mut own = Vec::new();
                column.for_each_window(&mut |_| own.extend(buffers.next()));
                states.push(WrapState::Unwrapped(column, own));
            }
        }
        Self(states)
    }

    /// Builds the other arrays. Only an untrusted column costs a pass over its rows. The host's copy is the
    /// one that is checked, since it cannot change afterwards. An error comes with its column's index.
    pub(super) fn finish(self) -> Result<Vec<ArrayRef>, (usize, ArrowError)> {
        let mut validated = ValidatedChildren::default();
        let mut arrays = Vec::with_capacity(self.0.len());
        for (index, state) in self.0.into_iter().enumerate() {
            let (column, mut buffers) = match state {
                WrapState::Wrapped(array) => {
                    arrays.push(array);
                    continue;
                }
                WrapState::Unwrapped(column, buffers) => (column, buffers.into_iter()),
            };
            // SAFETY: the promise that `start` was given.
            if let Some(array) = unsafe { primitive(&column, &mut buffers) } {
                arrays.push(array);
                continue;
            }
            // SAFETY: as above, and what is not trusted is checked before any use.
            let data = unsafe { unchecked(&column, &mut buffers) };
            validated.check(&column, &data).map_err(|error| (index, error))?;
            arrays.push(make_array(data));
        }
        Ok(arrays)
    }
}

/// The untrusted children that one download has found valid, by their address on the host. Batches
/// often share children.
#[derive(Default)]
struct ValidatedChildren(HashMap<usize, ArrayData>);

impl ValidatedChildren {
    fn check(&mut self, column: &DeviceColumn, data: &ArrayData) -> Result<(), ArrowError> {
        if column.is_trusted() {
            return Ok(());
        }
        for (child, data) in column.sliced_children().zip(data.child_data()) {
            let address = data.buffers().first().map_or(0, |buffer| buffer.as_ptr().addr());
            let is_known = |known: &ArrayData| known.ptr_eq(data);
            if !child.is_trusted() && !self.0.get(&address).is_some_and(is_known) {
                self.check(&child, data)?;
                self.0.insert(address, data.clone());
            }
        }
        data.validate_data().and_then(|()| check_list_view_items(data))
    }
}

/// Checks the one rule that arrow-rs's constructors enforce and its validation does not.
fn check_list_view_items(data: &ArrayData) -> Result<(), ArrowError> {
    if let DataType::ListView(item) | DataType::LargeListView(item) = data.data_type()
        && !item.is_nullable()
        && data.child_data()[0].null_count() > 0
    {
        let reason = "a list view's items have nulls, and their field is not nullable";
        return Err(ArrowError::InvalidArgumentError(reason.into()));
    }
    Ok(())
}

fn first_bit(column: &DeviceColumn) -> usize {
    if column.is_empty() { 0 } else { column.offset() % 8 }
}

/// # Safety
/// `downloaded` must yield a copy of each of the column's windows, here and in the next functions. They need
/// not have landed for a primitive column whose null count is known.
unsafe fn nulls(
    column: &DeviceColumn,
    downloaded: &mut dyn Iterator<Item = Buffer>,
) -> Option<NullBuffer> {
    let nulls = column.validity().and_then(|_| downloaded.next()).map(|bits| {
        let bits = BooleanBuffer::new(bits, first_bit(column), column.len());
        match column.bitmap_null_count() {
            // SAFETY: a column's null count is true.
            Some(count) => unsafe { NullBuffer::new_unchecked(bits, count) },
            None => NullBuffer::new(bits),
        }
    });
    nulls.filter(|nulls| nulls.null_count() > 0)
}

/// Returns `None`, and takes no buffer, for a column of any other type.
unsafe fn primitive(
    column: &DeviceColumn,
    downloaded: &mut dyn Iterator<Item = Buffer>,
) -> Option<ArrayRef> {
    macro_rules! wrap_as {
        ($type:ty) => {
            // SAFETY: the caller's promise.
            Some(unsafe { primitive_of::<$type>(column, downloaded) })
        };
    }
    downcast_primitive! {
        column.data_type() => (wrap_as),
        _ => None,
    }
}

unsafe fn primitive_of<T: ArrowPrimitiveType>(
    column: &DeviceColumn,
    downloaded: &mut dyn Iterator<Item = Buffer>,
) -> ArrayRef {
    // SAFETY: the caller's promise.
    let nulls = unsafe { nulls(column, downloaded) };
    let array = PrimitiveArray::<T>::new(downloaded.next().unwrap_or_default().into(), nulls);
    Arc::new(array.with_data_type(column.data_type().clone()))
}

unsafe fn unchecked(
    column: &DeviceColumn,
    downloaded: &mut impl Iterator<Item = Buffer>,
) -> ArrayData {
    // SAFETY: the caller's promise.
    let nulls = unsafe { nulls(column, downloaded) };
    // Every other layout's windows start at its first row.
    let offset = match column.layout() {
        _ if column.is_empty() => 0,
        Layout::Bits => first_bit(column),
        Layout::RunEnds { .. } => column.offset(),
        _ => 0,
    };
    let buffers = downloaded.take(column.buffers().len()).collect();
    // SAFETY: the caller's promise.
    unsafe {
        let children = column.sliced_children().map(|child| unchecked(&child, downloaded));
        ArrayData::builder(column.data_type().clone())
            .len(column.len())
            .offset(offset)
            .nulls(nulls)
            .buffers(buffers)
            .child_data(children.collect())
            .build_unchecked()
    }
}
