//! A record batch on a device.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_schema::{Schema, SchemaRef};

use super::DeviceColumn;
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

    /// The first column of that name.
    pub fn column_by_name(&self, name: &str) -> Option<&DeviceColumn> {
        self.column(self.schema.fields().find(name)?.0)
    }

    /// The sum of [`DeviceColumn::bytes`].
    pub fn bytes(&self) -> usize {
        self.columns.iter().map(DeviceColumn::bytes).sum()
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
    pub(super) fn projected(&self, schema: SchemaRef, indices: &[usize]) -> Self {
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

pub(super) fn positions_of(schema: &Schema, names: &[&str]) -> Result<Vec<usize>> {
    let mut unique: HashMap<&str, Option<usize>> = HashMap::new();
    for (index, field) in schema.fields().iter().enumerate() {
        unique.entry(field.name()).and_modify(|seen| *seen = None).or_insert(Some(index));
    }
    let position = |&name: &&str| match unique.get(name) {
        Some(&Some(index)) => Ok(index),
        Some(None) => Err(Error::AmbiguousColumn { column: name.into() }),
        None => Err(Error::NoSuchColumn { column: name.into(), count: schema.fields().len() }),
    };
    names.iter().map(position).collect()
}
