//! A record batch on a device.

use std::array;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{Schema, SchemaRef};

use super::array::checked_range;
use super::size::{distinct_bytes, retained_bytes};
use super::{ColumnMut, DeviceColumn};
use crate::error::{Error, Result};

/// Equally long columns on a device, with their schema.
///
/// A clone shares the memory. No method copies data, calls the device or blocks.
#[derive(Clone, Debug)]
pub struct DeviceBatch {
    schema: SchemaRef,
    columns: Arc<[DeviceColumn]>,
    num_rows: usize,
}

impl DeviceBatch {
    /// # Safety
    /// The columns must match the schema and the row count: a download does not check it.
    pub(crate) unsafe fn new(schema: SchemaRef, columns: Arc<[DeviceColumn]>, rows: usize) -> Self {
        Self { schema, columns, num_rows: rows }
    }

    /// The schema, with its own and its fields' metadata.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The number of rows, which a batch without columns has too.
    pub fn num_rows(&self) -> usize {
        self.num_rows
    }

    /// The number of columns.
    pub fn num_columns(&self) -> usize {
        self.columns.len()
    }

    /// The columns, in the schema's order.
    pub fn columns(&self) -> &[DeviceColumn] {
        &self.columns
    }

    /// The column at a position.
    pub fn column(&self, index: usize) -> Option<&DeviceColumn> {
        self.columns.get(index)
    }

    /// The column of that name.
    ///
    /// # Errors
    /// [`Error::NoSuchColumn`] and [`Error::AmbiguousColumn`].
    pub fn column_by_name(&self, name: &str) -> Result<&DeviceColumn> {
        Ok(&self.columns[position_of(&self.schema, name)?])
    }

    /// Returns the column of that name for [`Loan::values_mut`](crate::Loan::values_mut). Clones of
    /// the batch will not see what is written.
    pub fn column_by_name_mut(&mut self, name: &str) -> Result<ColumnMut<'_>> {
        self.columns_by_name_mut([name]).map(|[column]| column)
    }

    /// Returns several columns for one loan, as [`DeviceBatch::column_by_name_mut`] does. A name
    /// that is given twice is an [`Error::InvalidArgument`].
    pub fn columns_by_name_mut<const N: usize>(
        &mut self,
        names: [&str; N],
    ) -> Result<[ColumnMut<'_>; N]> {
        let positions = positions_of(&self.schema, &names)?;
        let columns = Arc::make_mut(&mut self.columns)
            .get_disjoint_mut(array::from_fn(|index| positions[index]));
        let twice = |_| Error::invalid_argument(format!("{names:?} names a column twice"));
        Ok(columns.map_err(twice)?.map(ColumnMut))
    }

    /// Returns `len` rows from `offset` on, as [`DeviceColumn::slice`] does.
    ///
    /// # Errors
    /// [`Error::SliceOutOfBounds`].
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        Ok(self.slice_rows(checked_range(self.num_rows, offset, len)?))
    }

    /// Returns a slice of the batch. The rows must exist.
    pub(crate) fn slice_rows(&self, rows: Range<usize>) -> Self {
        let columns = self.columns.iter().map(|column| column.slice_rows(rows.clone())).collect();
        Self { schema: self.schema.clone(), columns, num_rows: rows.len() }
    }

    /// The [`DeviceColumn::bytes`] of all columns together. Bytes that they share count once.
    pub fn bytes(&self) -> usize {
        distinct_bytes(self.columns())
    }

    /// The [`DeviceColumn::retained_bytes`] of all columns together. Each allocation counts once.
    pub fn retained_bytes(&self) -> usize {
        retained_bytes(self.columns())
    }

    /// The columns at these positions, sharing their memory.
    ///
    /// # Errors
    /// [`Error::NoSuchColumn`].
    pub fn project(&self, indices: &[usize]) -> Result<Self> {
        Ok(self.projected(project_schema(&self.schema, indices)?, indices))
    }

    /// The columns of these names, sharing their memory.
    ///
    /// # Errors
    /// [`Error::NoSuchColumn`] and [`Error::AmbiguousColumn`].
    pub fn select(&self, names: &[&str]) -> Result<Self> {
        self.project(&positions_of(&self.schema, names)?)
    }

    /// `schema` must be what [`project_schema`] gives for these indices.
    pub(crate) fn projected(&self, schema: SchemaRef, indices: &[usize]) -> Self {
        let columns = indices.iter().map(|&index| self.columns[index].clone()).collect();
        Self { schema, columns, num_rows: self.num_rows }
    }
}

pub(super) fn project_schema(schema: &Schema, indices: &[usize]) -> Result<SchemaRef> {
    let count = schema.fields().len();
    match indices.iter().find(|&&index| index >= count) {
        Some(index) => Err(Error::NoSuchColumn { column: index.to_string(), count }),
        None => Ok(Arc::new(schema.project(indices)?)),
    }
}

pub(super) fn position_of(schema: &Schema, name: &str) -> Result<usize> {
    let fields = schema.fields();
    let mut named = (0..fields.len()).filter(|&index| fields[index].name() == name);
    match (named.next(), named.next()) {
        (Some(index), None) => Ok(index),
        (Some(_), _) => Err(Error::AmbiguousColumn { column: name.into() }),
        (None, _) => Err(Error::NoSuchColumn { column: name.into(), count: fields.len() }),
    }
}

pub(crate) fn positions_of(schema: &Schema, names: &[&str]) -> Result<Vec<usize>> {
    let mut unique: HashMap<&str, Option<usize>> = HashMap::new();
    for (index, field) in schema.fields().iter().enumerate() {
        unique.entry(field.name()).and_modify(|seen| *seen = None).or_insert(Some(index));
    }
    let position = |&name: &&str| match unique.get(name) {
        Some(&Some(index)) => Ok(index),
        _ => position_of(schema, name),
    };
    names.iter().map(position).collect()
}
