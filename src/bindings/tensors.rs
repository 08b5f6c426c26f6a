//! Making and exporting tensors, beyond the public API.

use crate::device::observe;
use crate::interop::dlpack::export_unordered;
use crate::interop::dlpack::foreign::ExportedTensor;
use crate::{
    Device, DeviceTable, DeviceTensor, FillValue, MatrixOrder, Result, TensorSpec, TensorType,
};

/// DLPack's and CUDA's name for the legacy default stream.
const LEGACY_STREAM: usize = 1;

/// Gives a spec of a column or a matrix these options, where it has none of its own.
pub fn with_defaults(
    spec: TensorSpec,
    dtype: Option<TensorType>,
    fill: Option<FillValue>,
    lossy: bool,
) -> TensorSpec {
    spec.or_defaults(dtype, fill, lossy)
}

/// Works like [`Query::tensor`](crate::Query::tensor), but takes the table's columns for the spec's,
/// whatever their names. Only a matrix heeds the order.
pub fn tensor_of_all(
    device: &Device,
    table: &DeviceTable,
    spec: &TensorSpec,
    order: MatrixOrder,
) -> Result<DeviceTensor> {
    observe!(device, "tensor");
    device.compute.tensor_of_all(table, spec, order)
}

/// Returns a read-only tensor in the memory of a table's one column, or else the reason why that takes
/// a copy. It blocks only to count nulls that the host does not know of.
pub fn shared_tensor(
    device: &Device,
    table: &DeviceTable,
) -> Result<Result<DeviceTensor, &'static str>> {
    device.engine.check_process()?;
    device.compute.shared_tensor(table)
}

/// Queues a writable copy of a tensor.
pub fn copy_tensor(device: &Device, tensor: &DeviceTensor) -> Result<DeviceTensor> {
    let values = super::copy_numbers(device, tensor.values())?;
    Ok(tensor.with_values(values, tensor.shape().to_vec()))
}

/// Returns whether no table shares a tensor's memory.
pub fn is_writable(tensor: &DeviceTensor) -> bool {
    tensor.is_writable()
}

/// Returns the order of a tensor's values. Only a matrix of [`tensor_of_all`] can be column-major.
pub fn order_of(tensor: &DeviceTensor) -> MatrixOrder {
    tensor.order()
}

/// The party that waits until an exported tensor is ready.
#[derive(Clone, Copy, Debug)]
pub enum Consumer {
    /// The calling thread.
    Thread,
    /// This `CUstream`.
    Stream(usize),
    /// Nobody waits, because the consumer has said that this is not needed.
    Unordered,
}

/// Exports a tensor if nobody need wait for it, and otherwise returns `None`. It never blocks.
///
/// # Safety
/// The consumer's stream, if it has one, must be live.
pub unsafe fn export_if_ready(
    device: &Device,
    tensor: &DeviceTensor,
    consumer: Consumer,
) -> Result<Option<ExportedTensor>> {
    device.engine.check_process()?;
    let is_ready = || tensor.values().window(0).block.is_none_or(|block| block.is_known_idle());
    match consumer {
        Consumer::Unordered => {}
        _ if !is_ready() => return Ok(None),
        // The legacy stream belongs to every context and cannot be captured, so it needs no check.
        Consumer::Thread | Consumer::Stream(LEGACY_STREAM) => {}
        // SAFETY: the caller's promise.
        Consumer::Stream(stream) => _ = unsafe { device.engine.driver().borrow_stream(stream)? },
    }
    Ok(Some(ExportedTensor(export_unordered(&device.compute, tensor)?)))
}

/// Exports a tensor as [`Device::export_dlpack`] does.
///
/// # Safety
/// The consumer's stream, if it has one, must be live.
pub unsafe fn export_tensor(
    device: &Device,
    tensor: &DeviceTensor,
    consumer: Consumer,
) -> Result<ExportedTensor> {
    device.engine.check_process()?;
    let exported = match consumer {
        Consumer::Thread => device.export_dlpack(tensor)?,
        // SAFETY: the caller's promise.
        Consumer::Stream(stream) => unsafe { device.export_dlpack_on(tensor, stream as _)? },
        Consumer::Unordered => export_unordered(&device.compute, tensor)?,
    };
    // A fence remembers that it has passed, so other slices of the block are then ready at once.
    for fence in tensor.values().window(0).block.map(|block| block.uses()).unwrap_or_default() {
        fence.has_passed()?;
    }
    Ok(ExportedTensor(exported))
}
