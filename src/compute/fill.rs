//! Putting a value in place of nulls.

use arrow_schema::{DataType, Field};
use smallvec::smallvec;

use super::kernels::{Bits, Fault, Integers, PatchNulls, ResolveIndices};
use super::take::{Choice, unit_of};
use super::{Compute, Job, Value};
use crate::column::{DeviceColumn, DeviceTable, Kept, Layout, Node, Tabular};
use crate::error::{Error, Result};

/// The child whose nulls are those of the column's own rows.
fn values_child(column: &DeviceColumn) -> Option<usize> {
    match column.layout() {
        Layout::Dictionary { .. } => Some(0),
        Layout::RunEnds { .. } => Some(1),
        _ => None,
    }
}

fn may_have_nulls(column: &DeviceColumn) -> bool {
    let in_values = |index: usize| may_have_nulls(&column.children()[index]);
    let has_no_bitmap = !column.layout().has_validity();
    column.nulls().is_some() || values_child(column).map_or(has_no_bitmap, in_values)
}

impl Compute {
    pub(crate) fn fill_null(&self, table: &DeviceTable, value: &Value) -> Result<DeviceTable> {
        // A lone column's value must suit it, whether or not there are nulls today.
        if let [only] = &table.schema().fields()[..] {
            check_suits(value, only.data_type(), only.name())?;
        }
        self.run(table.all_columns(), |job| {
            table.map_columns(|field, chunks| {
                let mut filling = Filling { job, value, name: field.name(), rows: Vec::new() };
                Ok((
                    field.clone(),
                    chunks.iter().map(|chunk| filling.column(chunk)).collect::<Result<_>>()?,
                ))
            })
        })
    }
}

fn check_suits(value: &Value, data_type: &DataType, name: &str) -> Result<()> {
    match data_type {
        DataType::Null | DataType::Union(..) => {
            Err(Error::wrong_type(name, data_type, "a type with a validity bitmap"))
        }
        _ => value.to_row(data_type, name).map(drop),
    }
}

/// Fills one column's chunks, which are the job's inputs.
struct Filling<'a, 'job> {
    job: &'a mut Job<'job>,
    value: &'a Value,
    name: &'a str,
    /// The value on the device, in each type that it was needed in.
    rows: Vec<DeviceColumn>,
}

impl Filling<'_, '_> {
    fn column(&mut self, column: &DeviceColumn) -> Result<DeviceColumn> {
        if !may_have_nulls(column) {
            return Ok(column.clone());
        }
        check_suits(self.value, column.data_type(), self.name)?;
        let mut node = match column.layout() {
            _ if column.nulls().is_none() => column.to_node(),
            Layout::Fixed(width) => self.patched(column, width)?.to_node(),
            _ => self.taken(column)?.to_node(),
        };
        if let Some(index) = values_child(column) {
            node.children[index] = self.column(&node.children[index])?;
        }
        let node = Node { validity: None, null_count: Some(0), ..node };
        // SAFETY: each null row has been replaced by a valid one.
        let filled = unsafe { DeviceColumn::new(node, self.job.engine.id, column.is_trusted()) };
        Ok(filled.made_from(column, Kept::Type))
    }

    fn row(&mut self, data_type: &DataType) -> Result<DeviceColumn> {
        if let Some(row) = self.rows.iter().find(|row| row.data_type() == data_type) {
            return Ok(row.clone());
        }
        let (engine, row) = (self.job.engine, self.value.to_row(data_type, self.name)?);
        let row = engine.wait(engine.upload_chunks([&*row], None)?)?;
        self.job.hold(&row);
        Ok(self.rows.push_mut(row).clone())
    }

    fn patched(&mut self, column: &DeviceColumn, width: usize) -> Result<DeviceColumn> {
        let value = self.row(column.data_type())?.window(0).address;
        let unit = unit_of(width, value);
        // SAFETY: the copy has `width` bytes for each row, and so has the value.
        unsafe {
            let values = self.job.copy(column.window(0))?;
            self.job.launch(PatchNulls {
                validity: Bits::validity(column),
                values: values.address(),
                value,
                width: unit as u64,
                group: (width / unit) as u64,
                len: (values.len() / unit) as u64,
            })?;
            Ok(self.job.column(
                column.data_type(),
                column.len(),
                None,
                (smallvec![values], vec![]),
                true,
            ))
        }
    }

    /// For any layout: the value is appended as one more row, which each null row then takes.
    fn taken(&mut self, column: &DeviceColumn) -> Result<DeviceColumn> {
        let chunks = vec![column.clone(), self.row(column.data_type())?];
        let field = Field::new(self.name, column.data_type().clone(), true);
        let (to, len) = (self.job.scratch(column.len())?, column.len() as u64);
        // SAFETY: both chunks are held and of one type, and no index is past the appended row.
        unsafe {
            let joined = self.job.concat([(&field, chunks)])?;
            self.job.launch(ResolveIndices {
                indices: Integers::default(),
                validity: Bits::validity(column),
                len,
                rows: len,
                if_null: len,
                to: to.address(),
                fault: Fault::default(),
            })?;
            self.job.take_one(self.name, &joined[0], &Choice::of(to, false))
        }
    }
}
