//! Columns, matrices and tensors as DLPack's tensors on the same memory.

use std::borrow::Cow;
use std::ptr::{self, NonNull};

use arrow_schema::DataType;

use super::{
    BFLOAT, BOOL, DlpackTensor, FLOAT, MAJOR_VERSION, ManagedTensor, READ_ONLY, SIGNED, Tensor,
    UNSIGNED,
};
use crate::column::{DeviceBuffer, DeviceColumn, Layout, check_no_extension};
use crate::compute::{Compute, DeviceMatrix, DeviceTensor, MatrixOrder, TensorType};
use crate::driver::{DeviceSelector, StreamId};
use crate::error::{Error, Result};
use crate::interop::place::{CPU, CUDA};

/// What [`Device::export_dlpack`](crate::Device::export_dlpack) takes: a [`DeviceColumn`], a
/// [`DeviceMatrix`] or a [`DeviceTensor`]. The trait is sealed.
#[expect(private_bounds, reason = "it seals the trait, and hides its methods")]
pub trait AsTensor: TensorView {}

impl AsTensor for DeviceColumn {}
impl AsTensor for DeviceMatrix {}
impl AsTensor for DeviceTensor {}

pub(crate) trait TensorView {
    /// Returns a tensor on the same memory.
    fn view(&self, compute: &Compute) -> Result<Cow<'_, DeviceTensor>>;
}

impl TensorView for DeviceColumn {
    fn view(&self, compute: &Compute) -> Result<Cow<'_, DeviceTensor>> {
        view_of(compute, self, vec![self.len()], MatrixOrder::RowMajor)
    }
}

impl TensorView for DeviceMatrix {
    fn view(&self, compute: &Compute) -> Result<Cow<'_, DeviceTensor>> {
        view_of(compute, self.values(), vec![self.num_rows(), self.num_columns()], self.order())
    }
}

impl TensorView for DeviceTensor {
    fn view(&self, _: &Compute) -> Result<Cow<'_, DeviceTensor>> {
        Ok(Cow::Borrowed(self))
    }
}

fn view_of(
    compute: &Compute,
    column: &DeviceColumn,
    mut shape: Vec<usize>,
    order: MatrixOrder,
) -> Result<Cow<'static, DeviceTensor>> {
    let values = innermost(compute, column.clone(), &mut shape)?;
    let tensor_type = TensorType::of(values.data_type()).filter(|&it| it != TensorType::Bool);
    let tensor_type = tensor_type.ok_or_else(|| no_tensor_of(values.data_type()))?;
    Ok(Cow::Owned(DeviceTensor::shared(values, tensor_type, shape, order)))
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
}

pub(crate) fn export_tensor(
    compute: &Compute,
    source: &impl AsTensor,
    waiter: TensorWaiter<'_>,
) -> Result<DlpackTensor> {
    compute.engine.begin_call()?;
    let tensor = source.view(compute)?;
    let exported = export_unordered(compute, &tensor)?;
    // A consumer may ignore the read-only flag and write, so it must wait for the readers too.
    for fence in tensor.values().window(0).block.map(|block| block.uses()).unwrap_or_default() {
        match waiter {
            TensorWaiter::Caller => compute.engine.wait_for(&fence)?,
            TensorWaiter::Stream(stream) => fence.make_stream_wait(stream)?,
        }
    }
    Ok(exported)
}

/// Exports a tensor, and makes nobody wait for the work on it. It calls no driver and never blocks.
pub(crate) fn export_unordered(compute: &Compute, source: &DeviceTensor) -> Result<DlpackTensor> {
    compute.engine.health().check()?;
    compute.engine.check_owns(source.values())?;
    let values = source.values().values_slice();
    if let Some(block) = values.block() {
        block.note_export();
        block.note_overwritable(values.address()..values.address() + values.len() as u64);
    }
    let shape: Vec<i64> = source.shape().iter().map(|&len| len as i64).collect();
    let strides = match source.order() {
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
        code: code_of(source.tensor_type()),
        bits: 8 * source.tensor_type().width() as u8,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    let managed = ManagedTensor {
        version: [MAJOR_VERSION, 0],
        manager_ctx: ptr::null_mut(),
        deleter: Some(delete),
        flags: if source.is_writable() { 0 } else { READ_ONLY },
        tensor,
    };
    let allocation = Box::leak(Box::new(TensorAllocation { managed, shape, strides, values }));
    Ok(DlpackTensor(NonNull::from(allocation).cast()))
}

fn code_of(tensor_type: TensorType) -> u8 {
    use TensorType::*;
    match tensor_type {
        Bool => BOOL,
        Int8 | Int16 | Int32 | Int64 => SIGNED,
        UInt8 | UInt16 | UInt32 | UInt64 => UNSIGNED,
        Float16 | Float32 | Float64 => FLOAT,
        BFloat16 => BFLOAT,
    }
}

/// Returns the items under any fixed-size lists, and adds the size of each list to `shape`.
fn innermost(
    compute: &Compute,
    column: DeviceColumn,
    shape: &mut Vec<usize>,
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
            shape.push(size);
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
