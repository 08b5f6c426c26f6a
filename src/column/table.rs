//! Batches on a device that share a schema.

use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Schema, SchemaRef};

use super::array::checked_range;
use super::batch::{positions_of, project_schema};
use super::size::{distinct_bytes, retained_bytes};
use super::{DeviceBatch, DeviceColumn, Tabular, check_nesting, check_no_extension, extension_of};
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
        Ok(Self::from_checked(schema, batches))
    }

    /// Gathers batches that have passed [`check_schemas`].
    pub(crate) fn from_checked(schema: SchemaRef, batches: Vec<DeviceBatch>) -> Self {
        Self { schema, batches }
    }

    /// Replaces each field and its chunks, of which there is one for each batch.
    pub(crate) fn map_columns(
        &self,
        mut map: impl FnMut(&FieldRef, Vec<DeviceColumn>) -> Result<(FieldRef, Vec<DeviceColumn>)>,
    ) -> Result<Self> {
        let mut fields = Vec::new();
        let mut columns = vec![Vec::new(); self.batches.len()];
        for (index, field) in self.schema.fields().iter().enumerate() {
            let (field, chunks) = map(
                field,
                self.batches.iter().map(|batch| batch.columns()[index].clone()).collect(),
            )?;
            assert_eq!(chunks.len(), self.batches.len());
            for ((columns, batch), chunk) in columns.iter_mut().zip(&self.batches).zip(chunks) {
                assert!(chunk.len() == batch.num_rows() && chunk.data_type() == field.data_type());
                columns.push(chunk);
            }
            fields.push(field);
        }
        let schema = Arc::new(Schema::new_with_metadata(fields, self.schema.metadata().clone()));
        let batches = columns.into_iter().zip(&self.batches).map(|(columns, batch)| {
            // SAFETY: each column's type and length were asserted above.
            unsafe { DeviceBatch::new(schema.clone(), columns.into(), batch.num_rows()) }
        });
        Ok(Self { batches: batches.collect(), schema })
    }

    /// The [extension type](extension_of) of the column at a position.
    pub(crate) fn extension_at(&self, index: usize) -> Option<&str> {
        extension_of(
            self.schema.field(index),
            self.batches.iter().map(|batch| &batch.columns()[index]),
        )
    }

    /// Refuses extension types, for calls that would mistake a column's storage for its values.
    pub(crate) fn check_no_extensions(&self) -> Result<()> {
        for (index, field) in self.schema.fields().iter().enumerate() {
            check_no_extension(field.name(), field.data_type(), self.extension_at(index))?;
        }
        Ok(())
    }

    /// Splits the table between batches into `count` tables of about equal bytes. A batch goes to
    /// the table in which its middle byte falls.
    pub(crate) fn split_evenly(&self, count: usize) -> impl Iterator<Item = Self> + use<> {
        let weights: Vec<u128> =
            self.batches.iter().map(|batch| batch.bytes() as u128 + 1).collect();
        let total: u128 = weights.iter().sum();
        let mut tables = vec![Self::from_checked(self.schema.clone(), Vec::new()); count];
        let mut before = 0;
        for (batch, weight) in self.batches.iter().zip(weights) {
            let index = (2 * before + weight) * count as u128 / (2 * total);
            tables[index as usize].batches.push(batch.clone());
            before += weight;
        }
        tables.into_iter()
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
        self.batches.iter().map(DeviceBatch::num_rows).fold(0, usize::saturating_add)
    }

    /// The [`DeviceColumn::bytes`] of all batches together. Bytes that they share, such as those of
    /// a dictionary, count once.
    pub fn bytes(&self) -> usize {
        distinct_bytes(self.all_columns())
    }

    /// The [`DeviceColumn::retained_bytes`] of all batches together. Each allocation counts once.
    pub fn retained_bytes(&self) -> usize {
        retained_bytes(self.all_columns())
    }

    /// Returns `len` rows from `offset` on: the batches that have any of them, each sliced as by
    /// [`DeviceBatch::slice`]. A slice without rows keeps one empty batch, for its dictionaries.
    ///
    /// # Errors
    /// [`Error::SliceOutOfBounds`].
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        let mut rest = checked_range(self.num_rows(), offset, len)?;
        let mut batches = Vec::new();
        for batch in &self.batches {
            let count = batch.num_rows();
            let rows = rest.start.min(count)..rest.end.min(count);
            rest = rest.start - rows.start..rest.end - rows.end;
            if !rows.is_empty() {
                batches.push(batch.slice_rows(rows));
            }
        }
        if batches.is_empty() {
            batches.extend(self.batches.first().map(|first| first.slice_rows(0..0)));
        }
        Ok(Self { schema: self.schema.clone(), batches })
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

/// Checks that chunks without a schema can be joined: there is at least one, and all have one type.
pub(crate) fn check_chunk_types<'a>(types: impl Iterator<Item = &'a DataType>) -> Result<()> {
    let refuse = |reason: String| Err(Error::CannotMerge { column: String::new(), reason });
    let mut first = None;
    for (index, found) in types.enumerate() {
        check_nesting(found, "")?;
        let expected = *first.get_or_insert(found);
        if found != expected {
            return refuse(format!("chunk {index} is {found}, not {expected}"));
        }
    }
    first.map_or_else(|| refuse("without a chunk it has no type".into()), |_| Ok(()))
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
