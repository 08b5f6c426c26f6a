//! Columns, batches and tables, for the calls that take any of them.

use std::sync::Arc;

use arrow_schema::{Field, Schema};

use super::{DeviceBatch, DeviceColumn, DeviceTable};

/// A [`DeviceColumn`], a [`DeviceBatch`] or a [`DeviceTable`]. The trait is sealed.
#[expect(private_bounds, reason = "it seals the trait, and hides its methods")]
pub trait Resident: Tabular + Clone + Send + Sync + 'static {
    /// The same rows in one piece: a batch for a table, and otherwise `Self`.
    type Contiguous: Resident;
}

pub(crate) trait Tabular: Clone {
    /// Wraps the data in a table. A column gets an empty name.
    fn to_table(&self) -> DeviceTable;
    /// The table must have as many batches and columns as `Self` can.
    fn from_table(table: DeviceTable) -> Self;
    fn all_columns(&self) -> impl Iterator<Item = &DeviceColumn>;
}

impl Resident for DeviceColumn {
    type Contiguous = Self;
}

impl Tabular for DeviceColumn {
    fn to_table(&self) -> DeviceTable {
        let schema =
            Arc::new(Schema::new([Arc::new(Field::new("", self.data_type().clone(), true))]));
        // SAFETY: the field and the row count are the column's own.
        unsafe { DeviceBatch::new(schema, Arc::new([self.clone()]), self.len()) }.into()
    }

    fn from_table(table: DeviceTable) -> Self {
        table.batches()[0].columns()[0].clone()
    }

    fn all_columns(&self) -> impl Iterator<Item = &DeviceColumn> {
        std::iter::once(self)
    }
}

impl Resident for DeviceBatch {
    type Contiguous = Self;
}

impl Tabular for DeviceBatch {
    fn to_table(&self) -> DeviceTable {
        self.clone().into()
    }

    fn from_table(table: DeviceTable) -> Self {
        table.into_batches().swap_remove(0)
    }

    fn all_columns(&self) -> impl Iterator<Item = &DeviceColumn> {
        self.columns().iter()
    }
}

impl Resident for DeviceTable {
    type Contiguous = DeviceBatch;
}

impl Tabular for DeviceTable {
    fn to_table(&self) -> DeviceTable {
        self.clone()
    }

    fn from_table(table: DeviceTable) -> Self {
        table
    }

    fn all_columns(&self) -> impl Iterator<Item = &DeviceColumn> {
        self.batches().iter().flat_map(DeviceBatch::columns)
    }
}
