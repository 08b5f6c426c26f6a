//! Finding the buffer that holds a column's values, and giving a column its own copy of it.

use arrow_schema::DataType;

use super::job::Contents;
use super::{Compute, Job};
use crate::column::{DeviceColumn, Kept, Layout, Node};
use crate::error::{Error, Result};

/// The column below any fixed-size lists, cut to their rows, and the index of its buffer of values.
pub(crate) struct Values {
    pub(crate) column: DeviceColumn,
    pub(crate) buffer: usize,
}

pub(crate) fn values_of(column: &DeviceColumn) -> Result<Values> {
    match (column.layout(), column.sliced_child(0)) {
        (Layout::FixedList(..), Some(items)) => values_of(&items),
        (layout, _) => match layout.values_buffer() {
            Some(buffer) => Ok(Values { column: column.clone(), buffer }),
            None => Err(Error::wrong_type(
                "",
                column.data_type(),
                "a type with values of its own; lend a child, or to write it `ColumnMut::into_children`",
            )),
        },
    }
}

impl Compute {
    /// Copies the values unless only this handle can see them, and a Boolean's start on a byte.
    pub(crate) fn make_writable(&self, column: &mut DeviceColumn) -> Result<()> {
        let Values { column: leaf, .. } = values_of(column)?;
        let starts_on_a_byte =
            *leaf.data_type() != DataType::Boolean || leaf.offset().is_multiple_of(8);
        drop(leaf);
        if !starts_on_a_byte || !column.has_exclusive_values() {
            *column = self.run([&*column], |job| job.with_own_values(column))?;
        }
        column.forget_values();
        Ok(())
    }
}

impl Job<'_> {
    /// Returns an input's buffers and children as those of a column without an offset. Only the
    /// bits of a Boolean are copied. The input must not be run-end encoded.
    pub(super) fn contents_from_zero(&mut self, column: &DeviceColumn) -> Result<Contents> {
        let layout = column.layout();
        let buffers = column.buffers().iter().enumerate().map(|(index, buffer)| match layout {
            Layout::Bits if column.offset() > 0 => self.copy_bits(column, buffer),
            _ => Ok(buffer.slice(layout.stride(index).reach(column.rows(), buffer.len()))),
        });
        Ok((buffers.collect::<Result<_>>()?, column.sliced_children().collect()))
    }

    /// Copies a column's values. Its offsets stay where they are, since the same loan may have lent
    /// them already.
    fn with_own_values(&mut self, column: &DeviceColumn) -> Result<DeviceColumn> {
        let (mut buffers, mut children) = self.contents_from_zero(column)?;
        match column.layout().values_buffer() {
            None => children[0] = self.with_own_values(&children[0])?,
            Some(index) => {
                let values = buffers[index].window(0..buffers[index].len());
                // SAFETY: it is part of an input, or the job's own.
                buffers[index] = unsafe { self.copy(values)? };
            }
        }
        let data_type = column.data_type().clone();
        let len = column.len();
        let null_count = column.bitmap_null_count();
        let node = Node {
            data_type,
            len,
            offset: 0,
            null_count,
            validity: self.validity_of(column)?,
            buffers,
            children,
        };
        // SAFETY: it has the same rows.
        Ok(unsafe { DeviceColumn::new(node, self.engine.id, column.is_trusted()) }
            .sliced_like(column)
            .with_origin_of(column, Kept::Type))
    }
}
