//! From landed bytes to an Arrow array on the same memory.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, ArrowPrimitiveType, PrimitiveArray, downcast_primitive, make_array};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType};

use crate::column::{DeviceColumn, Layout};

/// Whether its array can be made while its bytes are still on their way. None that is made through
/// `ArrayData` can: any crate in a build may turn on the feature with which that validates.
pub(super) fn is_wrapped_unread(column: &DeviceColumn) -> bool {
    column.data_type().is_primitive() && column.null_count().is_some()
}

/// Only an untrusted column costs a pass over its rows. It is the host's copy that is checked,
/// since that cannot change afterwards. An error comes with its column's position.
///
/// # Safety
/// `landed` must yield an aligned copy of each of the columns' windows, in their order. Where
/// [`is_wrapped_unread`] holds, it is enough that they are copies before anyone reads the arrays.
pub(super) unsafe fn wrap_all(
    columns: &[DeviceColumn],
    landed: &mut impl Iterator<Item = Buffer>,
) -> Result<Vec<ArrayRef>, (usize, ArrowError)> {
    let mut checked = Checked::default();
    let wrap = |(index, column): (usize, &DeviceColumn)| {
        macro_rules! wrap_as {
            ($type:ty) => {
                // SAFETY: the caller's promise.
                return Ok(unsafe { primitive::<$type>(column, landed) })
            };
        }
        downcast_primitive!(column.data_type() => (wrap_as), _ => {});
        // SAFETY: the caller's promise, and what is not trusted is checked before any use.
        let data = unsafe { unchecked(column, landed) };
        checked.check(column, &data).map(|()| make_array(data)).map_err(|error| (index, error))
    };
    columns.iter().enumerate().map(wrap).collect()
}

/// The untrusted children that one download has found valid, by their place on the host. Batches often share theirs.
#[derive(Default)]
struct Checked(HashMap<usize, ArrayData>);

impl Checked {
    fn check(&mut self, column: &DeviceColumn, data: &ArrayData) -> Result<(), ArrowError> {
        if column.is_trusted() {
            return Ok(());
        }
        for (child, data) in column.sliced_children().zip(data.child_data()) {
            let place = data.buffers().first().map_or(0, |buffer| buffer.as_ptr().addr());
            let is_known = |known: &ArrayData| known.ptr_eq(data);
            if !child.is_trusted() && !self.0.get(&place).is_some_and(is_known) {
                self.check(&child, data)?;
                self.0.insert(place, data.clone());
            }
        }
        data.validate_data().and_then(|()| check_list_view_items(data))
    }
}

/// The one rule that arrow-rs's constructors have, and its validation has not.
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
/// As for [`wrap_all`], like the next two.
unsafe fn nulls(
    column: &DeviceColumn,
    landed: &mut dyn Iterator<Item = Buffer>,
) -> Option<NullBuffer> {
    let nulls = column.validity().and_then(|_| landed.next()).map(|bits| {
        let bits = BooleanBuffer::new(bits, first_bit(column), column.len());
        match column.bitmap_null_count() {
            // SAFETY: a column's null count is true.
            Some(count) => unsafe { NullBuffer::new_unchecked(bits, count) },
            None => NullBuffer::new(bits),
        }
    });
    nulls.filter(|nulls| nulls.null_count() > 0)
}

unsafe fn primitive<T: ArrowPrimitiveType>(
    column: &DeviceColumn,
    landed: &mut dyn Iterator<Item = Buffer>,
) -> ArrayRef {
    // SAFETY: the caller's promise.
    let nulls = unsafe { nulls(column, landed) };
    let array = PrimitiveArray::<T>::new(landed.next().unwrap_or_default().into(), nulls);
    Arc::new(array.with_data_type(column.data_type().clone()))
}

unsafe fn unchecked(column: &DeviceColumn, landed: &mut impl Iterator<Item = Buffer>) -> ArrayData {
    // SAFETY: the caller's promise.
    let nulls = unsafe { nulls(column, landed) };
    // Every other layout's windows start at its first row.
    let offset = match column.layout() {
        _ if column.is_empty() => 0,
        Layout::Bits => first_bit(column),
        Layout::RunEnds { .. } => column.offset(),
        _ => 0,
    };
    let buffers = landed.take(column.buffers().len()).collect();
    // SAFETY: as for `wrap_all`.
    unsafe {
        let children = column.sliced_children().map(|child| unchecked(&child, landed));
        ArrayData::builder(column.data_type().clone())
            .len(column.len())
            .offset(offset)
            .nulls(nulls)
            .buffers(buffers)
            .child_data(children.collect())
            .build_unchecked()
    }
}
