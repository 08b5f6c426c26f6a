//! Putting a value in place of nulls.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_schema::{DataType, Field, FieldRef};
use smallvec::smallvec;

use super::kernels::{Bits, FaultWord, Integers, PatchNulls, ResolveIndices};
use super::nulls::is_null_type;
use super::take::{ChosenRows, integers_of, unit_of};
use super::{Compute, FillValue, Job};
use crate::column::{DeviceColumn, DeviceTable, Kept, Layout, Node, Tabular, Window, extension_of};
use crate::error::{Error, Result};

/// Returns the index of the child whose nulls count as the column's own.
fn values_child(column: &DeviceColumn) -> Option<usize> {
    match column.layout() {
        Layout::Dictionary { .. } => Some(0),
        Layout::RunEnds { .. } => Some(1),
        _ => None,
    }
}

impl Compute {
    pub(crate) fn fill_null(&self, table: &DeviceTable, value: &FillValue) -> Result<DeviceTable> {
        let is_alone = table.schema().fields().len() == 1;
        self.run(table.all_columns(), |job| {
            table.map_columns(|field, chunks| job.fill_null(field, chunks, value, is_alone))
        })
    }
}

impl Job<'_> {
    /// Fills one field's chunks, which must be inputs. If the field is the table's only one, the
    /// value must suit it even if it has no nulls.
    fn fill_null(
        &mut self,
        field: &FieldRef,
        chunks: Vec<DeviceColumn>,
        value: &FillValue,
        is_alone: bool,
    ) -> Result<(FieldRef, Vec<DeviceColumn>)> {
        let name = field.name();
        let extension = extension_of(field, &chunks);
        let has_no_type = is_null_type(field.data_type()) && extension.is_none();
        if !is_alone && !has_no_type && chunks.iter().all(|chunk| chunk.null_count() == Some(0)) {
            return Ok((field.clone(), chunks));
        }
        let data_type = if has_no_type { value.own_type() } else { field.data_type().clone() };
        let stored = match extension {
            Some(extension) => value.stored_as(extension, &data_type, name),
            None => Ok(value.clone()),
        };
        let value = match stored.and_then(|value| value.to_row(&data_type, name).map(|_| value)) {
            Ok(value) => value,
            Err(unsuitable) => {
                let counts = chunks.iter().map(|chunk| self.null_count(chunk, name));
                if is_alone || counts.sum::<Result<usize>>()? > 0 {
                    return Err(unsuitable);
                }
                return Ok((field.clone(), chunks));
            }
        };

        let mut filler = NullFiller {
            job: self,
            value: &value,
            name,
            is_ordered: field.dict_is_ordered() == Some(true),
            rows: Vec::new(),
            extended: HashMap::new(),
            filled_values: HashMap::new(),
        };
        if has_no_type {
            let chunks = chunks.iter().map(|chunk| filler.repeated(chunk, &data_type));
            let chunks = chunks.collect::<Result<_>>()?;
            return Ok((Arc::new((**field).clone().with_data_type(data_type)), chunks));
        }
        Ok((field.clone(), chunks.iter().map(|chunk| filler.column(chunk)).collect::<Result<_>>()?))
    }
}

/// Fills one column's chunks, which are the job's inputs.
struct NullFiller<'a, 'job> {
    job: &'a mut Job<'job>,
    value: &'a FillValue,
    name: &'a str,
    is_ordered: bool,
    /// The value on the device, in each type that it was needed in.
    rows: Vec<DeviceColumn>,
    /// The value as one row, for each dictionary that was extended by it. Batches often share
    /// dictionaries.
    extended: HashMap<Vec<u64>, DeviceColumn>,
    /// The values of dictionaries and runs whose own nulls were filled, which batches share too.
    filled_values: HashMap<Vec<u64>, DeviceColumn>,
}

impl NullFiller<'_, '_> {
    fn column(&mut self, column: &DeviceColumn) -> Result<DeviceColumn> {
        if column.null_count() == Some(0) {
            return Ok(column.clone());
        }
        if let DataType::Union(..) = column.data_type() {
            return Ok(self.taken(column)?.with_origin_of(column, Kept::Type));
        }
        let mut node = match column.layout() {
            _ if column.nulls().is_none() => column.to_node(),
            Layout::Fixed(_) => {
                let row = self.row(column.data_type())?;
                self.patched(column, &row)?.to_node()
            }
            Layout::Dictionary { keys, .. } => {
                let row = self.extension(column, keys)?;
                self.patched(column, &row)?.to_node()
            }
            _ => self.taken(column)?.to_node(),
        };
        if let Some(index) = values_child(column) {
            let values = &mut node.children[index];
            let identity = values.identity();
            *values = self
                .filled_values
                .get(&identity)
                .cloned()
                .map_or_else(|| self.column(values), Ok)?;
            self.filled_values.insert(identity, values.clone());
        }
        let node = Node { validity: None, null_count: Some(0), ..node };
        // SAFETY: each null row has been replaced by a valid one.
        let filled = unsafe { DeviceColumn::new(node, self.job.engine.id, column.is_trusted()) };
        let filled = if column.nulls().is_none() { filled.sliced_like(column) } else { filled };
        Ok(filled.with_origin_of(column, Kept::Type))
    }

    /// Repeats the value for each row of a column of the Null type.
    fn repeated(&mut self, column: &DeviceColumn, data_type: &DataType) -> Result<DeviceColumn> {
        let row = self.row(data_type)?;
        let zeros = self.job.zeroed_scratch(column.len())?;
        // SAFETY: the job holds the row, and every index is zero.
        let rows = unsafe { self.job.take_one(self.name, &row, &ChosenRows::of(zeros, false))? };
        Ok(rows.with_origin_of(column, Kept::Name))
    }

    fn row(&mut self, data_type: &DataType) -> Result<DeviceColumn> {
        if let Some(row) = self.rows.iter().find(|row| row.data_type() == data_type) {
            return Ok(row.clone());
        }
        let engine = self.job.engine;
        let row = self.value.to_row(data_type, self.name)?;
        let row = engine.wait(engine.upload_column(self.job.call, [&*row], None)?)?;
        self.job.hold(&row);
        Ok(self.rows.push_mut(row).clone())
    }

    /// Returns the value as one row, whose dictionary extends the column's so that its keys keep
    /// their meaning.
    fn extension(&mut self, column: &DeviceColumn, keys: &DataType) -> Result<DeviceColumn> {
        let values = &column.children()[0];
        if !column.is_trusted() {
            // Otherwise a bad key could come to name the new value.
            let fault = self.job.check_bounds(false, self.name)?;
            // SAFETY: these are an input's keys.
            unsafe { self.job.resolve(column, integers_of(column, keys), values.len(), fault)? };
        }
        if let Some(row) = self.extended.get(&values.identity()) {
            return Ok(row.clone());
        }
        let row = self.appended(&column.slice_rows(0..0))?;
        if self.is_ordered && row.children()[0].len() > values.len() {
            let reason =
                format!("the ordered dictionary of column {:?} lacks the fill value", self.name);
            return Err(Error::invalid_argument(reason));
        }
        Ok(self.extended.entry(values.identity()).or_insert(row).clone())
    }

    fn appended(&mut self, column: &DeviceColumn) -> Result<DeviceColumn> {
        let chunks = vec![column.clone(), self.row(column.data_type())?];
        let field = Field::new(self.name, column.data_type().clone(), true);
        // SAFETY: both chunks are held, and of one type.
        Ok(unsafe { self.job.concat([(&field, chunks)])? }.swap_remove(0))
    }

    /// Overwrites the nulls in a copy of values or keys of one width. `row` must be held, and of
    /// the column's type.
    fn patched(&mut self, column: &DeviceColumn, row: &DeviceColumn) -> Result<DeviceColumn> {
        let Window { address: value, len: width, .. } = row.window(0);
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
                (smallvec![values], row.children().to_vec()),
                column.is_trusted(),
            ))
        }
    }

    /// Fills any layout, by appending the value as one more row that each null row then takes.
    fn taken(&mut self, column: &DeviceColumn) -> Result<DeviceColumn> {
        let joined = self.appended(column)?;
        let validity = self.job.valid_rows(column, self.name)?;
        let to = self.job.scratch(column.len())?;
        let len = column.len() as u64;
        // SAFETY: the job made `joined`, and no index is past the appended row.
        unsafe {
            self.job.launch(ResolveIndices {
                indices: Integers::default(),
                validity,
                len,
                rows: len,
                if_null: len,
                to: to.address(),
                fault: FaultWord::default(),
            })?;
            self.job.take_one(self.name, &joined, &ChosenRows::of(to, false))
        }
    }
}
