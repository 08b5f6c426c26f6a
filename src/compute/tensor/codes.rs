//! Each row's position among categories.

use std::collections::HashMap;

use super::categories::{CategoryList, LastEnum};
use super::output::from_row;
use super::plan::TensorPlan;
use super::{DeviceTensor, chunks_of};
use crate::column::{DeviceBuffer, DeviceColumn, DeviceTable, Layout, Tabular};
use crate::compute::dictionaries::shared_dictionary;
use crate::compute::kernels::{
    Bits, CategoryTable, FaultWord, FindCategories, Integers, KeyLayout, Type, WriteCodes,
};
use crate::compute::nulls::is_null_type;
use crate::compute::take::{ChosenRows, integers_of};
use crate::compute::{Compute, Job, MatrixOrder};
use crate::error::{Error, Result};

/// A chunk's rows as indices into values.
struct IndexedValues {
    /// Without these, each row has its own value.
    indices: DeviceBuffer,
    validity: Bits,
    /// Without these, an index is the code.
    codes: DeviceBuffer,
}

/// The table has one column.
impl Compute {
    pub(super) fn own_codes(
        &self,
        table: &DeviceTable,
        plan: &TensorPlan<'_>,
        last_enum: &LastEnum,
    ) -> Result<DeviceTensor> {
        // An Enum's dictionaries may have any of its categories, in any order.
        if let Some(categories) = last_enum.categories(table.schema().field(0))? {
            return self.codes(table, plan, Some(&categories));
        }
        let chunks: Vec<_> = table.all_columns().cloned().collect();
        if chunks.is_empty() || shared_dictionary(&chunks).is_some() {
            self.codes(table, plan, None)
        } else {
            self.codes(&self.join(table)?.into(), plan, None)
        }
    }

    /// Without categories, the chunks must share one dictionary, whose keys are the codes.
    pub(super) fn codes(
        &self,
        table: &DeviceTable,
        plan: &TensorPlan<'_>,
        categories: Option<&CategoryList>,
    ) -> Result<DeviceTensor> {
        let name = table.schema().field(0).name();
        let (rows, to_type) = (table.num_rows(), plan.tensor_type.numbers());
        self.run(table.all_columns(), |job| {
            let categories = categories.map(|list| list.table(job)).transpose()?;
            let mut found = HashMap::new();
            let mut chunks = Vec::new();
            for chunk in chunks_of(table, 0) {
                let (values, indices) = job.indices_into_values(chunk, name)?;
                let validity = job.valid_rows(values, name)?;
                // Chunks mostly share their dictionary, which is then looked up once.
                let codes = match (categories, found.get(&values.identity())) {
                    (None, _) => DeviceBuffer::EMPTY,
                    (_, Some(codes)) => DeviceBuffer::clone(codes),
                    (Some(categories), None) => job.find_categories(categories, values, name)?,
                };
                found.insert(values.identity(), codes.clone());
                chunks.push((chunk.len(), IndexedValues { indices, validity, codes }));
            }

            let may_have_nulls = chunks_of(table, 0).any(|chunk| chunk.null_count() != Some(0));
            let null = job.check_no_nulls(plan, may_have_nulls, name)?;
            let inexact = job.check_values_kept(plan, Type::I64, name)?;
            let unknown = if categories.is_some() && plan.if_unknown.is_none() {
                let column = name.clone();
                job.check(|row| Error::UnknownCategory { column, row })?
            } else {
                FaultWord::default()
            };
            let values = job.allocate(rows.saturating_mul(to_type.width()))?;
            let mut first_row = 0;
            for (len, IndexedValues { indices, validity, codes }) in &chunks {
                // SAFETY: the indices are checked against the values, which have a bit and a code each,
                // and each row has its place.
                unsafe {
                    job.launch(WriteCodes {
                        indices: indices.address(),
                        validity: *validity,
                        codes: codes.address(),
                        len: *len as u64,
                        to: values.address() + (first_row * to_type.width()) as u64,
                        to_type,
                        if_null: plan.if_null.unwrap_or(0),
                        if_unknown: plan.if_unknown.unwrap_or(0),
                        inexact: from_row(inexact, first_row),
                        null: from_row(null, first_row),
                        unknown: from_row(unknown, first_row),
                    })?
                };
                first_row += len;
            }
            Ok(job.finish_tensor(values, plan.tensor_type, vec![rows], MatrixOrder::RowMajor))
        })
    }
}

/// The job must hold each column that these methods take.
impl Job<'_> {
    /// Returns the values of a dictionary or of runs, with each row's checked index into them. Any other
    /// column is its own values.
    fn indices_into_values<'a>(
        &mut self,
        column: &'a DeviceColumn,
        name: &str,
    ) -> Result<(&'a DeviceColumn, DeviceBuffer)> {
        Ok(match column.layout() {
            Layout::Dictionary { keys, .. } => {
                let values = &column.children()[0];
                let fault = self.check_bounds(column.is_trusted(), name)?;
                // SAFETY: the keys are the held column's own.
                let rows = unsafe {
                    self.resolve(column, integers_of(column, keys), values.len(), fault)?
                };
                (values, rows.indices)
            }
            Layout::RunEnds { .. } => {
                let runs = self.measure_runs(column, &ChosenRows::first(column.len()), name)?;
                (&column.children()[1], runs.starts)
            }
            _ => (column, DeviceBuffer::EMPTY),
        })
    }

    /// Queues the search for each of these texts or integers. Values of the Null type need no codes.
    fn find_categories(
        &mut self,
        table: CategoryTable,
        column: &DeviceColumn,
        name: &str,
    ) -> Result<DeviceBuffer> {
        if is_null_type(column.data_type()) {
            return Ok(DeviceBuffer::EMPTY);
        }
        let address = column.window(0).address;
        let (layout, values, payload, limit) = match column.layout() {
            Layout::Bytes(width) => {
                let bytes = column.buffers()[1].clone();
                (KeyLayout::Offsets, Integers::signed(address, width), bytes, column.offset_limit())
            }
            Layout::Views => {
                let buffers = &column.buffers()[1..];
                let places = buffers.iter().flat_map(|it| [it.address(), it.len() as u64]);
                let places = self.store(&places.collect::<Vec<_>>())?;
                (KeyLayout::Views, Integers::signed(address, 4), places, buffers.len())
            }
            _ => (
                KeyLayout::Integers,
                integers_of(column, column.data_type()),
                DeviceBuffer::EMPTY,
                0,
            ),
        };
        let codes = self.scratch(column.len())?;
        let fault = self.check_bounds(column.is_trusted(), name)?;
        // SAFETY: it checks each offset and view before it follows it, and each row has a word.
        unsafe {
            self.launch(FindCategories {
                table,
                layout,
                values,
                validity: Bits::validity(column),
                payload: payload.address(),
                limit: limit as u64,
                len: column.len() as u64,
                to: codes.address(),
                fault,
            })?
        };
        Ok(codes)
    }
}
