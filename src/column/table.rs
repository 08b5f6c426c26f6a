//! Batches on a device that share a schema.

use std::sync::Arc;

use arrow_schema::SchemaRef;

use super::DeviceBatch;
use super::batch::{positions_of, project_schema};
use crate::error::{Error, Result};

/// Any number of batches that share a schema.
///
/// A clone shares the memory. No method copies data, calls the device or blocks.
#[derive(Clone, Debug)]
pub struct DeviceTable {
    schema: SchemaRef,
    batches: Vec<DeviceBatch>,
}

impl DeviceTable {
    /// Gathers batches into a table.
    ///
    /// # Errors
    /// [`Error::SchemaMismatch`], where a batch's schema differs, if only in metadata.
    pub fn try_new(schema: SchemaRef, batches: Vec<DeviceBatch>) -> Result<Self> {
        check_schemas(&schema, batches.iter().map(DeviceBatch::schema))?;
        Ok(Self::of_checked(schema, batches))
    }

    /// For batches that [`check_schemas`] has passed.
    pub(crate) fn of_checked(schema: SchemaRef, batches: Vec<DeviceBatch>) -> Self {
        Self { schema, batches }
    }

    /// The schema of every batch.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The batches in order, empty ones included.
    pub fn batches(&self) -> &[DeviceBatch] {
        &self.batches
    }

    /// The batches, by value.
    pub fn into_batches(self) -> Vec<DeviceBatch> {
        self.batches
    }

    /// The rows of all batches.
    pub fn num_rows(&self) -> usize {
        self.batches.iter().map(DeviceBatch::num_rows).sum()
    }

    /// The sum of [`DeviceBatch::bytes`]. A dictionary that batches share counts in each.
    pub fn bytes(&self) -> usize {
        self.batches.iter().map(DeviceBatch::bytes).sum()
    }

    /// The columns at these positions, sharing their memory.
    ///
    /// # Errors
    /// [`Error::NoSuchColumn`].
    pub fn project(&self, indices: &[usize]) -> Result<Self> {
        let schema = project_schema(&self.schema, indices)?;
        let batches = self.batches.iter().map(|batch| batch.projected(schema.clone(), indices));
        Ok(Self { batches: batches.collect(), schema })
    }

    /// The columns of these names, sharing their memory.
    ///
    /// # Errors
    /// [`Error::NoSuchColumn`] and [`Error::AmbiguousColumn`].
    pub fn select(&self, names: &[&str]) -> Result<Self> {
        self.project(&positions_of(&self.schema, names)?)
    }
}

impl From<DeviceBatch> for DeviceTable {
    fn from(batch: DeviceBatch) -> Self {
        Self { schema: batch.schema().clone(), batches: vec![batch] }
    }
}

pub(crate) fn check_schemas<'a>(
    expected: &SchemaRef,
    schemas: impl Iterator<Item = &'a SchemaRef>,
) -> Result<()> {
    let differs = |found: &SchemaRef| !Arc::ptr_eq(found, expected) && found != expected;
    match schemas.enumerate().find(|(_, found)| differs(found)) {
        Some((batch, found)) => {
            Err(Error::SchemaMismatch { batch, expected: expected.clone(), found: found.clone() })
        }
        None => Ok(()),
    }
}
