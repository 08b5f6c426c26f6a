//! New columns: zeroed ones, and those that a user puts together from buffers.

use arrow_schema::DataType;

use super::{Compute, Job};
use crate::column::{DeviceBuffer, DeviceColumn, Layout, Node, Stride, check_nesting, check_shape};
use crate::error::{Error, Result};

/// Returns whether every row of this type has one size, so that zeroed buffers make an array of any
/// length.
fn has_fixed_size(data_type: &DataType) -> bool {
    Layout::of(data_type).is_some_and(|layout| match layout {
        Layout::Struct(_) | Layout::FixedList(..) => {
            layout.children().into_iter().all(has_fixed_size)
        }
        _ => layout.is_plain(),
    })
}

/// Returns the alignment that kernels and host slices need of a buffer's address.
fn alignment(data_type: &DataType, stride: Stride) -> u64 {
    match (data_type, stride) {
        (DataType::FixedSizeBinary(_), _) | (_, Stride::Bit | Stride::PointedInto) => 1,
        (_, Stride::Bytes(width) | Stride::Offsets(width)) => width.min(16) as u64,
    }
}

impl Compute {
    pub(crate) fn allocate(&self, bytes: usize) -> Result<DeviceBuffer> {
        self.run([], |job| job.zeroed(bytes))
    }

    pub(crate) fn allocate_column(
        &self,
        data_type: &DataType,
        rows: usize,
    ) -> Result<DeviceColumn> {
        check_nesting(data_type, "")?;
        if !has_fixed_size(data_type) {
            return Err(Error::wrong_type("", data_type, "a type whose rows have one size"));
        }
        self.run([], |job| job.zeroed_column(data_type, rows, ""))
    }

    /// Checks a node's shape, and makes it an untrusted column. The caller has checked the type's
    /// nesting.
    pub(crate) fn assemble(
        &self,
        mut node: Node<DeviceBuffer, DeviceColumn>,
        name: &str,
    ) -> Result<DeviceColumn> {
        let engine = &self.engine;
        for child in &node.children {
            engine.check_owns(child)?;
        }
        for buffer in node.validity.iter().chain(&node.buffers) {
            engine.check_owns_buffer(buffer)?;
        }
        let layout = Layout::of(&node.data_type);
        // Some producers give an array without rows no offset at all.
        if let (Some(Stride::Offsets(width)), Some(offsets)) =
            (layout.map(|layout| layout.stride(0)), node.buffers.first_mut())
            && (node.offset, node.len, offsets.len()) == (0, 0, 0)
        {
            *offsets = self.allocate(width)?;
        }
        check_shape(&node).map_err(|reason| Error::invalid_array(name, reason))?;
        for (index, buffer) in node.buffers.iter_mut().enumerate() {
            let needed =
                layout.map_or(1, |layout| alignment(&node.data_type, layout.stride(index)));
            if !buffer.address().is_multiple_of(needed) {
                *buffer = self.copy(buffer)?;
            }
        }
        // SAFETY: the shape is checked, the buffers are aligned, and nothing is counted or trusted.
        Ok(unsafe { DeviceColumn::new(Node { null_count: None, ..node }, engine.id, false) })
    }

    /// Queues a copy of a buffer, which must be this device's.
    pub(crate) fn copy(&self, buffer: &DeviceBuffer) -> Result<DeviceBuffer> {
        self.run([], |job| {
            job.read(buffer)?;
            // SAFETY: the job holds it now.
            unsafe { job.copy(buffer.window(0..buffer.len())) }
        })
    }
}

impl Job<'_> {
    /// Makes a column of zeros. The type must have a fixed size, unless there are no rows.
    pub(super) fn zeroed_column(
        &mut self,
        data_type: &DataType,
        len: usize,
        name: &str,
    ) -> Result<DeviceColumn> {
        check_nesting(data_type, name)?;
        let no_such_type = || Error::invalid_array(name, format!("no array can be {data_type}"));
        let layout = Layout::of(data_type).ok_or_else(no_such_type)?;
        let buffer = |index| self.zeroed(layout.stride(index).bytes(len).unwrap_or(usize::MAX));
        let buffers = (0..layout.buffer_count()).map(buffer).collect::<Result<_>>()?;
        let child_len = len.saturating_mul(layout.child_rows_per_row().unwrap_or(0));
        let children =
            layout.children().into_iter().map(|child| self.zeroed_column(child, child_len, name));
        let data_type = data_type.clone();
        let children = children.collect::<Result<_>>()?;
        let node = Node {
            data_type,
            len,
            offset: 0,
            null_count: Some(0),
            validity: None,
            buffers,
            children,
        };
        check_shape(&node).map_err(|reason| Error::invalid_array(name, reason))?;
        // SAFETY: the shape is checked, and zeros are valid rows of a fixed size.
        Ok(unsafe { DeviceColumn::new(node, self.engine.id, true) })
    }
}
