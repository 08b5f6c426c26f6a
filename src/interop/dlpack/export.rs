//! Columns and matrices as tensors on the same memory.

use std::ptr::{self, NonNull};

use arrow_schema::DataType;

use super::{DlpackTensor, MAJOR_VERSION, ManagedTensor, READ_ONLY, TYPES, Tensor};
use crate::column::{DeviceBuffer, DeviceColumn, Layout, check_no_extension};
use crate::compute::{Compute, DeviceMatrix, MatrixOrder};
use crate::driver::{DeviceSelector, StreamId};
use crate::error::{Error, Result};
use crate::interop::place::{CPU, CUDA};

/// What [`Device::export_dlpack`](crate::Device::export_dlpack) takes: a [`DeviceColumn`] or a
/// [`DeviceMatrix`]. The trait is sealed.
#[expect(private_bounds, reason = "it seals the trait, and hides its methods")]
pub trait AsTensor: Dimensions {}

impl AsTensor for DeviceColumn {}
impl AsTensor for DeviceMatrix {}

pub(crate) trait Dimensions {
    /// Returns the values, the leading dimensions, and their order in memory.
    fn dimensions(&self) -> (&DeviceColumn, Vec<i64>, MatrixOrder);
}

impl Dimensions for DeviceColumn {
    fn dimensions(&self) -> (&DeviceColumn, Vec<i64>, MatrixOrder) {
        (self, vec![self.len() as i64], MatrixOrder::RowMajor)
    }
}

impl Dimensions for DeviceMatrix {
    fn dimensions(&self) -> (&DeviceColumn, Vec<i64>, MatrixOrder) {
        (self.values(), vec![self.num_rows() as i64, self.num_columns() as i64], self.order())
    }
}

/// An exported tensor and all that it points to. The C struct comes first, so that its address is
/// the box's.
#[repr(C)]
struct TensorAllocation {
    managed: ManagedTensor,
    shape: Vec<i64>,
    strides: Vec<i64>,
    values: DeviceBuffer,
}

/// The party that waits for the work that is queued on a tensor's memory.
#[derive(Clone, Copy)]
pub(crate) enum TensorWaiter<'a> {
    Caller,
    Stream(&'a StreamId),
    #[cfg(feature = "bindings")]
    Nobody,
}

pub(crate) fn export_tensor(
    compute: &Compute,
    source: &impl AsTensor,
    waiter: TensorWaiter<'_>,
) -> Result<DlpackTensor> {
    compute.engine.begin_call()?;
    let (column, mut shape, order) = source.dimensions();
    let column = innermost(compute, column.clone(), &mut shape)?;
    let found = TYPES.iter().find(|(data_type, ..)| data_type == column.data_type());
    let &(_, code, bits) = found.ok_or_else(|| no_tensor_of(column.data_type()))?;
    let width = usize::from(bits / 8);
    let values = column.buffers()[0].slice(column.rows().start * width..column.rows().end * width);

    if let Some(block) = values.block() {
        // A consumer may ignore the read-only flag and write, so it must wait for the readers too.
        block.note_export();
        block.note_overwritable(values.address()..values.address() + values.len() as u64);
        for fence in &block.uses() {
            match waiter {
                TensorWaiter::Caller => compute.engine.wait_for(fence)?,
                TensorWaiter::Stream(stream) => fence.make_stream_wait(stream)?,
                #[cfg(feature = "bindings")]
                TensorWaiter::Nobody => {}
            }
        }
    }
    let strides = match order {
        MatrixOrder::RowMajor => row_major_strides(&shape),
        MatrixOrder::ColumnMajor => vec![1, shape[0]],
    };
    // Unified memory too goes as CUDA's, which more consumers take.
    let (device_type, device_id) = match compute.engine.driver().info().selector() {
        DeviceSelector::Cuda(ordinal) => (CUDA, ordinal as i32),
        _ => (CPU, 0),
    };
    let tensor = Tensor {
        data: values.address() as *mut _,
        device_type,
        device_id,
        ndim: shape.len() as i32,
        code,
        bits,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    let managed = ManagedTensor {
        version: [MAJOR_VERSION, 0],
        manager_ctx: ptr::null_mut(),
        deleter: Some(delete),
        flags: READ_ONLY,
        tensor,
    };
    let allocation = Box::leak(Box::new(TensorAllocation { managed, shape, strides, values }));
    Ok(DlpackTensor(NonNull::from(allocation).cast()))
}

/// Returns the items under any fixed-size lists, and adds the size of each list to `shape`.
fn innermost(
    compute: &Compute,
    column: DeviceColumn,
    shape: &mut Vec<i64>,
) -> Result<DeviceColumn> {
    column.check_no_extension("")?;
    let nulls = compute.null_count(&column)?;
    if nulls > 0 {
        return Err(Error::invalid_argument(format!(
            "a tensor has no nulls, and this column has {nulls}; use `fill_null`, or `filter` them out"
        )));
    }
    match (column.layout(), column.sliced_child(0)) {
        (Layout::FixedList(item, size), Some(items)) => {
            check_no_extension("", item.data_type(), item.extension_type_name())?;
            shape.push(size as i64);
            innermost(compute, items, shape)
        }
        _ => Ok(column),
    }
}

pub(super) fn row_major_strides(shape: &[i64]) -> Vec<i64> {
    let after = |axis| shape[axis + 1..].iter().fold(1, |all: i64, &len| all.saturating_mul(len));
    (0..shape.len()).map(after).collect()
}

fn no_tensor_of(data_type: &DataType) -> Error {
    let remedy = match data_type {
        DataType::Boolean => "Booleans are bits, so use `to_bytes`",
        _ => "other types go through `export_column`",
    };
    Error::wrong_type("", data_type, format!("integers or floats; {remedy}"))
}

unsafe extern "C" fn delete(managed: *mut ManagedTensor) {
    // SAFETY: the consumer passes the struct that it got, once.
    drop(unsafe { Box::from_raw(managed.cast::<TensorAllocation>()) });
}
