//! Taking rows in a random order, and cutting the result into a model's steps.

use std::ops::Range;

use arrow_schema::DataType;
use smallvec::smallvec;

use super::kernels::{CopyBytes, ListPermuted, Piece};
use super::{Compute, DeviceTensor, Permutation};
use crate::column::{DeviceBatch, DeviceTable};
use crate::error::Result;
use crate::memory::ALIGNMENT;

impl Compute {
    /// Copies the rows that a permutation of a table's rows has at these positions.
    pub(crate) fn take_permuted(
        &self,
        table: &DeviceTable,
        permutation: Permutation,
        positions: Range<usize>,
    ) -> Result<DeviceBatch> {
        assert!(positions.end <= permutation.len());
        let (first, len) = (positions.start as u64, positions.len());
        let indices = self.run([], |job| {
            let to = job.allocate(8 * len)?;
            // SAFETY: the kernel writes a word for each position, and those are the column's values.
            unsafe {
                job.launch(ListPermuted { permutation, first, len: len as u64, to: to.address() })?;
                Ok(job.column(&DataType::UInt64, len, None, (smallvec![to], vec![]), true))
            }
        })?;
        self.take(table, &indices)
    }

    /// Cuts a row-major tensor into these ranges of its rows. JAX takes only aligned memory, so they are copied
    /// apart if one would not start so.
    pub(crate) fn split_tensor(
        &self,
        tensor: &DeviceTensor,
        ranges: &[Range<usize>],
    ) -> Result<Vec<DeviceTensor>> {
        let slices = ranges.iter().map(|rows| tensor.slice(rows.start, rows.len()));
        let slices = slices.collect::<Result<Vec<_>>>()?;
        let windows: Vec<_> = slices.iter().map(|slice| slice.values().window(0)).collect();
        if windows.iter().all(|window| window.address.is_multiple_of(ALIGNMENT as u64)) {
            return Ok(slices);
        }
        let lens: Vec<_> = windows.iter().map(|window| window.len).collect();
        self.run([tensor.values()], |job| {
            let buffers = job.allocate_together(&lens, false)?;
            let pieces = windows.iter().zip(&buffers);
            let pieces = pieces.map(|(from, to)| Piece::new(from.address, to.address(), from.len));
            // SAFETY: each window lies in the input, and is as long as its buffer.
            unsafe { job.launch_all(CopyBytes::each(&pieces.collect::<Vec<_>>()))? };
            let copy = |(slice, buffer): (&DeviceTensor, _)| {
                let (values, contents) = (slice.values(), (smallvec![buffer], vec![]));
                // SAFETY: the buffer has the slice's numbers.
                let values =
                    unsafe { job.column(values.data_type(), values.len(), None, contents, true) };
                slice.with_values(values, slice.shape().to_vec())
            };
            Ok(slices.iter().zip(buffers).map(copy).collect())
        })
    }
}
