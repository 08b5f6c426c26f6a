//! Foreign C structs as columns on the same memory.

use std::sync::Arc;

use arrow_schema::{DataType, Field, SchemaRef};
use smallvec::SmallVec;

use super::{ArrowArray, ArrowDeviceArray, malformed, pointers};
use crate::column::{
    DeviceBatch, DeviceBuffer, DeviceColumn, ImportSize, Layout, MAX_PAYLOAD, Node, Stride,
};
use crate::completion::Fence;
use crate::compute::Compute;
use crate::error::{Error, Result};
use crate::interop::place::{CUDA_HOST, check_device};

/// The import of one root array, which is released when its last buffer is dropped.
struct Import<'a> {
    compute: &'a Compute,
    root: Arc<ArrowDeviceArray>,
    size: ImportSize,
    ready: Option<Arc<Fence>>,
}

/// # Safety
/// The rules of [`Device::import_column`](crate::Device::import_column) apply.
pub(crate) unsafe fn import_column(
    compute: &Compute,
    array: ArrowDeviceArray,
    field: &Field,
) -> Result<DeviceColumn> {
    // SAFETY: the caller's promise.
    unsafe {
        let import = Import::start(compute, array)?;
        import.column(&import.root.array, field.data_type(), field.name())
    }
}

/// # Safety
/// The rules of [`Device::import_column`](crate::Device::import_column) apply.
pub(crate) unsafe fn import_batch(
    compute: &Compute,
    array: ArrowDeviceArray,
    schema: &SchemaRef,
) -> Result<DeviceBatch> {
    let row = Field::new("", DataType::Struct(schema.fields().clone()), false);
    // SAFETY: the caller's promise.
    let rows = unsafe { import_column(compute, array, &row)? };
    let without_nulls = |column: DeviceColumn, name: &str, rule: &str| match column.validity() {
        None => Ok(column),
        Some(_) if compute.bitmap_null_count(&column)? > 0 => Err(Error::invalid_array(name, rule)),
        Some(_) => Ok(column.without_validity()),
    };
    let rows = without_nulls(rows, "", "a batch cannot have null rows; import it as a column")?;
    let mut columns = Vec::with_capacity(schema.fields().len());
    for (field, column) in schema.fields().iter().zip(rows.sliced_children()) {
        columns.push(if field.is_nullable() {
            column
        } else {
            without_nulls(column, field.name(), "it has nulls, and its field is not nullable")?
        });
    }
    // SAFETY: a struct's children have its fields' types, and these are sliced to its rows.
    Ok(unsafe { DeviceBatch::new(schema.clone(), columns.into(), rows.len()) })
}

impl<'a> Import<'a> {
    unsafe fn start(compute: &'a Compute, root: ArrowDeviceArray) -> Result<Self> {
        compute.engine.health().check()?;
        if root.is_released() {
            return Err(malformed("", "it is released"));
        }
        let device = compute.engine.driver().info();
        check_device(device, root.device_type, root.device_id)?;
        // SAFETY: it is null, or points to the handle of an event that lives as long as the array.
        let ready = unsafe {
            let event = root.sync_event.cast::<usize>().as_ref();
            event.map(|&event| compute.after_foreign(event)).transpose()?
        };
        Ok(Self { compute, root: Arc::new(root), size: ImportSize::default(), ready })
    }

    /// # Safety
    /// The array must be null or part of the root. `data_type` may nest no deeper than a batch.
    unsafe fn column(
        &self,
        array: *const ArrowArray,
        data_type: &DataType,
        name: &str,
    ) -> Result<DeviceColumn> {
        let refuse = |reason: &str| malformed(name, reason);
        // SAFETY: the caller's promise.
        let array = unsafe { array.as_ref() }.filter(|array| array.release.is_some());
        let array = array.ok_or_else(|| refuse("a child is missing or released"))?;
        let layout = Layout::of(data_type).ok_or_else(|| refuse("no array has its type"))?;
        let end = array.offset.checked_add(array.length);
        let end = end.filter(|_| array.offset.min(array.length) >= 0);
        let end = end.ok_or_else(|| refuse("its length or offset is negative, or too large"))?;
        if !(-1..=array.length).contains(&array.null_count) {
            return Err(refuse("its null count is impossible"));
        }

        let types = layout.children();
        let is_root = std::ptr::eq(array, &self.root.array);
        let is_dictionary = matches!(layout, Layout::Dictionary { .. });
        // SAFETY: the lists are as long as the struct says.
        let (addresses, children) = unsafe {
            (pointers(array.buffers, array.n_buffers), pointers(array.children, array.n_children))
        };
        let children = match (children, array.dictionary.is_null()) {
            (Some([]), false) if is_dictionary => std::slice::from_ref(&array.dictionary),
            (Some(children), true) if !is_dictionary && children.len() == types.len() => children,
            _ => return Err(refuse("its children or its dictionary do not fit its type")),
        };
        let addresses: Option<SmallVec<[u64; 4]>> =
            addresses.map(|addresses| addresses.iter().map(|&address| address as u64).collect());
        let addresses = addresses.filter(|addresses| has_its_buffers(layout, addresses.len()));
        let addresses = addresses.ok_or_else(|| refuse("its buffers do not fit its type"))?;

        let rows = if array.length == 0 { 0..0 } else { array.offset as usize..end as usize };
        let (validity, addresses) = match (layout, &addresses[..]) {
            (Layout::Null, _) => (None, &[][..]),
            (_, all) if !layout.has_validity() => (None, all),
            (_, [0, ..]) if array.null_count > 0 => {
                return Err(refuse("it has nulls, and no validity"));
            }
            (_, [bits, rest @ ..]) if *bits != 0 && array.null_count != 0 => {
                (Some(self.buffer(*bits, Stride::Bit.bytes(rows.end), name)?), rest)
            }
            (_, all) => (None, &all[1..]),
        };
        let child = |(index, (&child, data_type)): (usize, (&*mut ArrowArray, &DataType))| {
            let name = match layout {
                Layout::Struct(fields) if is_root && name.is_empty() => fields[index].name(),
                _ => name,
            };
            // SAFETY: it is part of the root too.
            unsafe { self.column(child, data_type, name) }
        };
        let node = Node {
            data_type: data_type.clone(),
            len: rows.len(),
            offset: rows.start,
            null_count: None,
            validity,
            // SAFETY: they are the array's own, and as many as the layout has.
            buffers: unsafe { self.buffers(layout, addresses, rows.end, name)? },
            children: children.iter().zip(types).enumerate().map(child).collect::<Result<_>>()?,
        };
        self.compute.assemble(node, name)
    }

    /// Adopts an array's buffers. The interface passes no sizes, so they are worked out from the
    /// rows or read from other buffers.
    unsafe fn buffers(
        &self,
        layout: Layout<'_>,
        addresses: &[u64],
        rows: usize,
        name: &str,
    ) -> Result<SmallVec<[DeviceBuffer; 2]>> {
        let mut buffers = SmallVec::<[DeviceBuffer; 2]>::new();
        for (index, &address) in addresses.iter().enumerate().take(layout.buffer_count()) {
            let len = match (layout, layout.stride(index)) {
                // Not every producer gives an array without rows an offset, or sets it to zero.
                _ if rows == 0 => Some(0),
                (Layout::Bytes(width), Stride::PointedInto) => {
                    let last = buffers[0].slice(rows * width..(rows + 1) * width);
                    parse_size(&self.compute.read_back(&last)?)
                }
                (_, stride) => stride.bytes(rows),
            };
            buffers.push(self.buffer(address, len, name)?);
        }
        if let (Layout::Views, [_, payload @ .., sizes]) = (layout, addresses)
            && !payload.is_empty()
        {
            // SAFETY: the last buffer has a size for each of those before it.
            let sizes = unsafe { self.sizes(*sizes, payload.len(), name)? };
            for (&address, size) in payload.iter().zip(sizes.chunks(8)) {
                // No view reaches further.
                let len = parse_size(size).map(|size| size.min(2 * MAX_PAYLOAD));
                buffers.push(self.buffer(address, len, name)?);
            }
        }
        Ok(buffers)
    }

    /// Reads the sizes of the payload buffers of views. Some producers keep them on the host, and
    /// some on the device.
    unsafe fn sizes(&self, address: u64, count: usize, name: &str) -> Result<Vec<u8>> {
        if address == 0 || self.compute.engine.driver().is_on_device(address)? {
            return self.compute.read_back(&self.buffer(address, Some(8 * count), name)?);
        }
        // In an array of pinned memory, the work that writes the data may write the sizes too.
        if let Some(ready) = self.ready.as_ref().filter(|_| self.root.device_type == CUDA_HOST) {
            self.compute.engine.wait_for(ready)?;
        }
        // SAFETY: the caller's promise, and the driver does not know it as the device's.
        Ok(unsafe { std::slice::from_raw_parts(address as *const u8, 8 * count) }.to_vec())
    }

    fn buffer(&self, address: u64, len: Option<usize>, name: &str) -> Result<DeviceBuffer> {
        match len.ok_or_else(|| malformed(name, "a buffer's size is negative, or too large"))? {
            0 => Ok(DeviceBuffer::EMPTY),
            _ if address == 0 => Err(malformed(name, "a buffer that has bytes is null")),
            len => match self.compute.adopt(address, len, self.ready.as_ref(), self.root.clone()) {
                Err(Error::InvalidArgument { reason }) => Err(malformed(name, reason)),
                adopted => Ok(adopted?.counted_in(&self.size)),
            },
        }
    }
}

fn has_its_buffers(layout: Layout<'_>, count: usize) -> bool {
    let needed = usize::from(layout.has_validity()) + layout.buffer_count();
    match layout {
        // Polars gives a Null array one unused buffer.
        Layout::Null => count <= 1,
        Layout::Views => count > needed,
        _ => count == needed,
    }
}

/// Reads a little-endian signed integer of 4 or 8 bytes, or returns `None` if it is negative.
fn parse_size(bytes: &[u8]) -> Option<usize> {
    let size = bytes.iter().rev().fold(0, |size, &byte| size << 8 | usize::from(byte));
    bytes.last().is_some_and(|&top| top < 0x80).then_some(size)
}
