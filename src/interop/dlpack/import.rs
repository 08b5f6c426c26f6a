//! Foreign tensors as columns and matrices on the same memory.

use std::slice;
use std::sync::Arc;

use arrow_schema::{DataType, Field};
use smallvec::smallvec;

use super::export::row_major_strides;
use super::{BOOL, DlpackTensor, MAJOR_VERSION, TYPES, UNSIGNED};
use crate::column::{DeviceBuffer, DeviceColumn, MAX_NESTING, Node};
use crate::completion::Fence;
use crate::compute::{Compute, DeviceMatrix, MatrixOrder};
use crate::error::{Error, Result};
use crate::interop::place::check_device;

/// A tensor's type, shape and address, once they have been checked.
struct TensorLayout {
    data_type: DataType,
    shape: Vec<i64>,
    strides: Vec<i64>,
    address: u64,
    len: usize,
    bytes: usize,
}

fn refuse<T>(reason: impl std::fmt::Display) -> Result<T> {
    Err(Error::invalid_argument(format!("the tensor {reason}")))
}

impl TensorLayout {
    fn of(compute: &Compute, tensor: &DlpackTensor) -> Result<Self> {
        // SAFETY: it is live, and nothing but the version is read unless that is known.
        let tensor = unsafe {
            match (*tensor.0.as_ptr()).version {
                [MAJOR_VERSION, _] => &(*tensor.0.as_ptr()).tensor,
                [major, minor] => return refuse(format!("is of DLPack {major}.{minor}, not 1.x")),
            }
        };
        check_device(compute.engine.driver().info(), tensor.device_type, tensor.device_id.into())?;
        let code = if tensor.code == BOOL { UNSIGNED } else { tensor.code };
        let bits = tensor.bits;
        let found =
            TYPES.into_iter().find(|known| (known.1, known.2, 1) == (code, bits, tensor.lanes));
        let Some((data_type, ..)) = found else {
            return refuse(format!(
                "has type code {}, {bits} bits and {} lane(s), which Arrow has no type for; convert \
                 it to integers or IEEE floats first",
                tensor.code, tensor.lanes
            ));
        };
        let dimensions = usize::try_from(tensor.ndim).unwrap_or(usize::MAX);
        if dimensions > MAX_NESTING || (dimensions > 0 && tensor.shape.is_null()) {
            return refuse(format!("has {} dimensions, or no shape", tensor.ndim));
        }
        // SAFETY: a list that is not null has an entry for each dimension.
        let list = |list: *const i64| unsafe {
            (!list.is_null() && dimensions > 0).then(|| slice::from_raw_parts(list, dimensions))
        };
        let shape = list(tensor.shape).unwrap_or(&[1]).to_vec();
        let strides = list(tensor.strides).map_or_else(|| row_major_strides(&shape), Vec::from);
        let times = |all: usize, &len: &i64| all.checked_mul(usize::try_from(len).ok()?);
        let len = shape.iter().try_fold(1, times);
        let bytes = len.and_then(|len| len.checked_mul(usize::from(bits / 8)));
        let address = (tensor.data as u64).checked_add(tensor.byte_offset);
        match (len, bytes, address) {
            (Some(len), Some(bytes), Some(address)) if len == 0 || !tensor.data.is_null() => {
                Ok(Self { data_type, shape, strides, address, len, bytes })
            }
            _ => refuse(format!("of shape {shape:?} cannot lie at {:?}", tensor.data)),
        }
    }

    /// Returns whether the tensor has these strides. The stride of a dimension of one value does
    /// not matter.
    fn has_strides(&self, expected: &[i64]) -> bool {
        let fits = |axis: usize| self.shape[axis] == 1 || self.strides[axis] == expected[axis];
        self.len == 0 || (0..self.shape.len()).all(fits)
    }

    fn refuse_strides<T>(&self, other_remedy: &str) -> Result<T> {
        let Self { shape, strides, .. } = self;
        refuse(format!(
            "of shape {shape:?} has the strides {strides:?}; make it contiguous first{other_remedy}"
        ))
    }

    fn values(
        &self,
        compute: &Compute,
        tensor: DlpackTensor,
        ready: Option<Arc<Fence>>,
    ) -> Result<DeviceColumn> {
        let values = match self.bytes {
            0 => DeviceBuffer::EMPTY,
            bytes => compute.adopt(self.address, bytes, ready.as_ref(), tensor)?,
        };
        let node =
            Node { buffers: smallvec![values], ..Node::bare(self.data_type.clone(), self.len) };
        compute.assemble(node, "")
    }
}

/// Imports a tensor as a column, in which each dimension after the first is a level of fixed-size
/// lists.
///
/// # Safety
/// The rules of [`Device::import_dlpack`](crate::Device::import_dlpack) apply.
pub(crate) unsafe fn import_tensor(
    compute: &Compute,
    tensor: DlpackTensor,
    ready: Option<Arc<Fence>>,
) -> Result<DeviceColumn> {
    let layout = TensorLayout::of(compute, &tensor)?;
    let shape = &layout.shape;
    if !layout.has_strides(&row_major_strides(shape)) {
        return layout.refuse_strides(", or if it is column-major, use `import_dlpack_matrix`");
    }
    let mut column = layout.values(compute, tensor, ready)?;
    for axis in (1..shape.len()).rev() {
        let Ok(size) = i32::try_from(shape[axis]) else {
            return refuse("is too wide for a fixed-size list; use `import_dlpack_matrix`");
        };
        let item = Field::new_list_field(column.data_type().clone(), false);
        let len = shape[..axis].iter().fold(1, |all: usize, &len| all.saturating_mul(len as usize));
        let lists = Node::bare(DataType::FixedSizeList(item.into(), size), len);
        column = compute.assemble(Node { children: vec![column], ..lists }, "")?;
    }
    Ok(column)
}

/// # Safety
/// The rules of [`Device::import_dlpack`](crate::Device::import_dlpack) apply.
pub(crate) unsafe fn import_matrix(
    compute: &Compute,
    tensor: DlpackTensor,
    ready: Option<Arc<Fence>>,
) -> Result<DeviceMatrix> {
    let layout = TensorLayout::of(compute, &tensor)?;
    let [rows, columns] = layout.shape[..] else {
        return refuse(format!("of shape {:?} is no matrix; use `import_dlpack`", layout.shape));
    };
    let order = match [[columns, 1], [1, rows]].map(|strides| layout.has_strides(&strides)) {
        [true, _] => MatrixOrder::RowMajor,
        [_, true] => MatrixOrder::ColumnMajor,
        _ => return layout.refuse_strides(""),
    };
    let values = layout.values(compute, tensor, ready)?;
    Ok(DeviceMatrix { values, rows: rows as usize, columns: columns as usize, order })
}
