//! A load's filter, which is applied to each batch on the device.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_schema::{Schema, SchemaRef};

use crate::column::{DeviceBatch, DeviceColumn, DeviceTable, Tabular};
use crate::compute::{Compute, NumberedRows};
use crate::error::Result;
use crate::expr::{Expr, Lowering, TermId, Terms};

#[derive(Clone)]
pub(super) struct RowFilter {
    condition: Expr,
    /// The positions of the chosen columns among those that are read, and their schema.
    chosen: Vec<usize>,
    pub(super) schema: SchemaRef,
    /// Where rows were skipped, the position of the next among the rows that are read, and among the source's.
    resumptions: Vec<(usize, usize)>,
}

/// A batch that has been read, and which of its rows pass.
pub(super) struct MaskedBatch {
    /// The batch is cut where rows were skipped.
    pieces: DeviceTable,
    first_numbers: Vec<usize>,
    mask: DeviceColumn,
}

impl RowFilter {
    /// Checks a condition against the columns that are read. The rows get only those for which `is_chosen` holds.
    pub(super) fn new(
        condition: &Expr,
        read: &Schema,
        is_chosen: impl Fn(&String) -> bool,
    ) -> Result<Self> {
        let chosen: Vec<_> =
            (0..read.fields().len()).filter(|&at| is_chosen(read.field(at).name())).collect();
        let schema = Arc::new(read.project(&chosen)?);
        let filter =
            Self { condition: condition.clone(), chosen, schema, resumptions: vec![(0, 0)] };
        filter.lowered(read)?;
        Ok(filter)
    }

    /// Returns the condition as far as it is known without the columns' categories.
    pub(super) fn lowered(&self, read: &Schema) -> Result<(Terms, TermId)> {
        let mut lowering = Lowering::new(read, [&self.condition], &|_| Ok(None))?;
        let term = lowering.condition(&self.condition)?;
        Ok((lowering.terms, term))
    }

    /// Notes that after `read` rows, the next one that is read has this position in the source.
    #[cfg(feature = "files")]
    pub(super) fn resume_at(&mut self, read: usize, source: usize) {
        self.resumptions.pop_if(|(earlier, _)| *earlier == read);
        self.resumptions.push((read, source));
    }

    /// Tests the rows of a batch, which starts at this position among the rows that are read.
    pub(super) fn test(
        &self,
        compute: &Compute,
        batch: &DeviceBatch,
        first_row: usize,
    ) -> Result<MaskedBatch> {
        let (mut pieces, mut first_numbers) = (Vec::new(), Vec::new());
        let mut start = 0;
        while start < batch.num_rows() {
            let next = self.resumptions.partition_point(|&(read, _)| read <= first_row + start);
            let (read, source) = self.resumptions[next - 1];
            let end = self
                .resumptions
                .get(next)
                .map_or(usize::MAX, |(read, _)| read - first_row)
                .min(batch.num_rows());
            pieces.push(batch.slice_rows(start..end));
            first_numbers.push(source + first_row + start - read);
            start = end;
        }
        let pieces = DeviceTable::from_checked(batch.schema().clone(), pieces);
        let mask = compute.mask(
            NumberedRows { table: &pieces, first_numbers: Some(&first_numbers) },
            &self.condition,
        )?;
        Ok(MaskedBatch { pieces, first_numbers, mask })
    }

    /// Copies the chosen columns of the rows that pass.
    pub(super) fn keep(
        &self,
        compute: &Compute,
        batch: &DeviceBatch,
        masked: &MaskedBatch,
    ) -> Result<DeviceBatch> {
        let chosen = batch.projected(self.schema.clone(), &self.chosen);
        compute.filter(&chosen.into(), &masked.mask).map(DeviceBatch::from_table)
    }
}

impl MaskedBatch {
    /// Returns the positions in the source of the rows that pass.
    pub(super) fn source_rows(&self, compute: &Compute) -> Result<DeviceColumn> {
        let rows = NumberedRows { table: &self.pieces, first_numbers: Some(&self.first_numbers) };
        let (_, numbers) = compute.evaluate(rows, &Expr::row_number())?;
        compute.filter(&numbers.to_table(), &self.mask).map(DeviceColumn::from_table)
    }

    /// Blocks to find one of [`Self::source_rows`].
    pub(super) fn source_row(&self, compute: &Compute, row: usize) -> Result<usize> {
        let number = compute.fetch_column(&self.source_rows(compute)?.slice(row, 1)?, "")?;
        Ok(number.as_primitive::<Int64Type>().value(0) as usize)
    }
}
