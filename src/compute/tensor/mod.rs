//! Making a tensor of any column: of numbers, of lists, and of categories.
//!
//! A [`TensorSpec`] is first checked against the fields, which gives a plan. One job then measures
//! the lists, allocates the tensor, and converts each value straight into its place.

mod categories;
mod codes;
mod coefficients;
mod dense;
mod device_tensor;
mod jagged;
mod lists;
mod output;
mod plan;
mod row_type;
#[cfg(feature = "bindings")]
mod shared;
mod spec;
mod tensor_type;

use arrow_schema::DataType;

pub use self::coefficients::Coefficients;
pub use self::device_tensor::DeviceTensor;
use self::lists::{RowPlaces, items_of};
use self::plan::TensorPlan;
use self::row_type::{RowType, ValueKind};
use self::spec::TensorKind;
pub use self::spec::TensorSpec;
pub use self::tensor_type::TensorType;
use super::concat::starts;
use super::{Compute, Exactness, MatrixOrder};
use crate::column::{DeviceBatch, DeviceColumn, DeviceTable, Tabular};
use crate::error::{Error, Result};
use crate::expr::col;

impl Compute {
    /// Makes a row-major tensor in new memory. It waits once for each level of lists whose length it
    /// must learn, and once more if there are values or nulls to check.
    pub(crate) fn tensor(&self, table: &DeviceTable, spec: &TensorSpec) -> Result<DeviceTensor> {
        let columns = table.project(&spec.positions(table.schema())?)?;
        self.tensor_of_all(&columns, spec, MatrixOrder::RowMajor)
    }

    /// Takes a table's columns for the spec's, whatever their names. Only a matrix heeds the order.
    pub(crate) fn tensor_of_all(
        &self,
        table: &DeviceTable,
        spec: &TensorSpec,
        order: MatrixOrder,
    ) -> Result<DeviceTensor> {
        Error::check_len("", spec.columns().len(), table.schema().fields().len())?;
        if !spec.has_own_codes() {
            table.check_no_extensions()?;
        }
        let plan = TensorPlan::new(spec, table.schema().fields())?;
        match &spec.kind {
            TensorKind::OwnCodes(last_enum) => self.own_codes(table, &plan, last_enum),
            TensorKind::CodesIn(categories) => self.codes(table, &plan, Some(categories)),
            TensorKind::Lengths | TensorKind::Offsets => {
                self.run(table.all_columns(), |job| job.lengths_or_offsets(table, &plan))
            }
            _ => self.tensor_of_values(table, &plan, order),
        }
    }

    /// Makes the matrix of [`Compute::matrix`], in which a null is an error unless there is a fill.
    pub(super) fn plain_matrix(
        &self,
        table: &DeviceTable,
        tensor_type: TensorType,
        if_null: Option<u64>,
        exactness: Exactness,
        order: MatrixOrder,
    ) -> Result<DeviceTensor> {
        let spec = TensorSpec::matrix([""; 0]).dtype(tensor_type);
        let plan = TensorPlan::new(&spec, table.schema().fields())?;
        self.tensor_of_values(table, &TensorPlan { if_null, exactness, ..plan }, order)
    }

    fn tensor_of_values(
        &self,
        table: &DeviceTable,
        plan: &TensorPlan<'_>,
        order: MatrixOrder,
    ) -> Result<DeviceTensor> {
        let values_of = |(index, source)| self.innermost_values(table, index, source);
        let values = plan.sources.iter().enumerate().map(values_of).collect::<Result<Vec<_>>>()?;
        let decimals =
            plan.sources.iter().zip(&values).filter(|(it, _)| it.values == ValueKind::Decimals);
        let inputs = table.all_columns().chain(decimals.flat_map(|(_, floats)| floats));
        self.run(inputs, |job| {
            if let TensorKind::Items = plan.spec.kind {
                return job.items(table, plan, &values[0]);
            }
            let mut sources = Vec::new();
            for (index, (source, values)) in plan.sources.iter().zip(&values).enumerate() {
                let mut places = RowPlaces::of_rows(chunks_of(table, index));
                let mut levels = &source.levels[..];
                let mut required = plan.spec.list_lengths.get(index).map_or(&[][..], |it| it);
                if let TensorKind::Padded { length, .. } = plan.spec.kind {
                    job.pad_level(&mut places, length, &source.name)?;
                    (levels, required) = (&levels[1..], required.get(1..).unwrap_or_default());
                }
                job.descend(&mut places, levels, required, values, &source.name)?;
                sources.push(places);
            }
            let order = if plan.is_matrix() { order } else { MatrixOrder::RowMajor };
            job.dense_tensor(plan, &sources, table.num_rows(), order)
        })
    }

    /// Returns the values under each chunk's lists. Decimals are converted, for which it blocks.
    fn innermost_values(
        &self,
        table: &DeviceTable,
        index: usize,
        source: &RowType,
    ) -> Result<Vec<DeviceColumn>> {
        let innermost = |chunk: &DeviceColumn| {
            source.levels.iter().fold(chunk.clone(), |lists, _| items_of(&lists))
        };
        let values: Vec<_> = chunks_of(table, index).map(innermost).collect();
        if source.values != ValueKind::Decimals || values.is_empty() {
            return Ok(values);
        }
        let name = source.name.as_str();
        let batches = values.iter().map(|it| DeviceBatch::from_columns([(name, it.clone())]));
        let batches = batches.collect::<Result<Vec<_>>>()?;
        let decimals = DeviceTable::try_new(batches[0].schema().clone(), batches)?;
        let (_, floats) = self.evaluate((&decimals).into(), &col(name).cast(DataType::Float64))?;
        let lens = values.iter().map(DeviceColumn::len);
        let chunk = |(start, len)| floats.slice_rows(start..start + len);
        Ok(starts(lens.clone()).zip(lens).map(chunk).collect())
    }
}

/// Returns the chunks of a column that have rows.
fn chunks_of(table: &DeviceTable, index: usize) -> impl Iterator<Item = &DeviceColumn> {
    table.batches().iter().map(move |batch| &batch.columns()[index]).filter(|it| !it.is_empty())
}
