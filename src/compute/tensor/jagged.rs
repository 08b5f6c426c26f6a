//! Lists of any lengths as flat tensors: their lengths, their offsets and their items.

use super::lists::{ChunkPlaces, MeasuredLists, RowPlaces, items_of};
use super::plan::TensorPlan;
use super::spec::TensorKind;
use super::{DeviceTensor, chunks_of};
use crate::column::{DeviceBuffer, DeviceColumn, DeviceTable};
use crate::compute::kernels::{
    Conversion, Convert, ItemMap, Numbers, PADDING, Piece, ShiftIntegers, Type,
};
use crate::compute::ranges::MeasuredRanges;
use crate::compute::{Job, MatrixOrder};
use crate::error::Result;

/// The table has one column of lists, and is the job's input.
impl Job<'_> {
    pub(super) fn lengths_or_offsets(
        &mut self,
        table: &DeviceTable,
        plan: &TensorPlan<'_>,
    ) -> Result<DeviceTensor> {
        let name = table.schema().field(0).name();
        let rows = RowPlaces::of_rows(chunks_of(table, 0));
        let words = self.measure_lists(&rows, PADDING, &DeviceBuffer::EMPTY, name)?.lens;
        if let TensorKind::Offsets = plan.spec.kind {
            // SAFETY: the lengths are scratch, with room for the total.
            unsafe { self.scan(&words)? };
        }
        let len = rows.rows() + usize::from(plan.spec.includes_end);
        let to_type = plan.tensor_type.numbers();
        let values = self.allocate(len * to_type.width())?;
        // No count of items in memory has its top bit set, so Int64 needs no check and no wait.
        let inexact = self.check_values_kept(plan, Type::I64, name)?;
        let column =
            Conversion { from: Numbers::words(words.address()), inexact, ..Conversion::default() };
        // SAFETY: both sides have `len` values.
        unsafe {
            self.launch(Convert {
                column,
                len: len as u64,
                to: values.address(),
                to_type,
                if_null: 0,
            })?
        };
        let settled = self.settle_checks().map_err(|mut error| {
            // The end belongs to the last row.
            if let Some(row) = error.row_mut() {
                *row = (*row).min(rows.rows().saturating_sub(1));
            }
            error
        });
        settled.map(|()| {
            self.finish_tensor(values, plan.tensor_type, vec![len], MatrixOrder::RowMajor)
        })
    }

    /// Makes a tensor with a row for each item. `values` are the innermost ones of each chunk.
    pub(super) fn items(
        &mut self,
        table: &DeviceTable,
        plan: &TensorPlan<'_>,
        values: &[DeviceColumn],
    ) -> Result<DeviceTensor> {
        let source = &plan.sources[0];
        let rows = RowPlaces::of_rows(chunks_of(table, 0));
        let MeasuredLists { starts, lens: positions } =
            self.measure_lists(&rows, PADDING, &DeviceBuffer::EMPTY, &source.name)?;
        let ends = self.count_items(&rows, &positions)?;
        let total = ends.last().copied().unwrap_or(0);
        let measured = MeasuredRanges { starts, positions, total };
        let indices = self.reached_rows(&measured, false)?.indices;

        let mut chunks = Vec::new();
        let mut first_row = 0;
        for (lists, end) in rows.chunks.iter().zip(ends) {
            let map = ItemMap { starts: indices.address() + 8 * first_row as u64, ..ItemMap::ROWS };
            chunks.push(ChunkPlaces {
                column: items_of(&lists.column),
                map,
                first_row,
                rows: end - first_row,
            });
            first_row = end;
        }
        let mut items =
            RowPlaces { chunks, shape: Vec::new(), scratch: vec![indices], has_null_lists: false };
        let convert = || {
            self.descend(&mut items, &source.levels[1..], &[], values, &source.name)?;
            let tensor = self.dense_tensor(plan, &[items], total, MatrixOrder::RowMajor)?;
            self.settle_checks().map(|()| tensor)
        };
        convert().or_else(|mut error| {
            if let Some(row) = error.row_mut() {
                *row = self.row_of_item(&measured.positions, *row)?;
            }
            Err(error)
        })
    }

    /// Turns the lengths of the rows into their positions among all items, and waits for the position
    /// at which each chunk ends.
    fn count_items(&mut self, rows: &RowPlaces, lens: &DeviceBuffer) -> Result<Vec<usize>> {
        let ends = self.scratch(rows.chunks.len())?;
        let piece = |(chunk, to): (&ChunkPlaces, u64)| {
            Piece::new(lens.address() + 8 * (chunk.first_row + chunk.rows) as u64, to, 1)
        };
        let pieces: Vec<_> =
            rows.chunks.iter().zip((ends.address()..).step_by(8)).map(piece).collect();
        // SAFETY: the lengths are scratch with room for the total, and each chunk has a word.
        unsafe {
            self.scan(lens)?;
            self.launch_all(ShiftIntegers::each(&pieces, 8, 8))?;
        }
        Ok(self.fetch(&ends)?.into_iter().map(|end| end as usize).collect())
    }

    /// Returns the last row that starts at or before an item. It blocks for each step of the search.
    fn row_of_item(&self, positions: &DeviceBuffer, item: usize) -> Result<usize> {
        let (mut low, mut high) = (0, positions.len() / 8 - 1);
        while high - low > 1 {
            let middle = low.midpoint(high);
            let start = self.download::<u64>(positions.window(8 * middle..8 * middle + 8))?[0];
            if start <= item as u64 { low = middle } else { high = middle }
        }
        Ok(low)
    }
}
