//! Putting columns together as batches, and adding, replacing and renaming them.

use std::sync::Arc;

use arrow_schema::{Field, Schema, SchemaRef};

use super::batch::position_of;

use super::{DeviceBatch, DeviceColumn, DeviceTable, Tabular};
use crate::error::{Error, Result};

impl DeviceBatch {
    /// Gathers columns into a batch. Without columns it has no rows.
    ///
    /// # Errors
    /// [`Error::WrongType`], [`Error::LengthMismatch`], [`Error::WrongDevice`],
    /// [`Error::InvalidArray`] where a field is not nullable and its column may have nulls, and
    /// [`Error::InvalidArgument`] where there are more fields than columns, or fewer.
    pub fn try_new(schema: SchemaRef, columns: Vec<DeviceColumn>) -> Result<Self> {
        let fields = schema.fields();
        let count = columns.len();
        if fields.len() != count {
            let reason = format!("the schema has {} fields, for {count} columns", fields.len());
            return Err(Error::invalid_argument(reason));
        }
        let rows = columns.first().map_or(0, DeviceColumn::len);
        for (field, column) in fields.iter().zip(&columns) {
            check_column(field, column, rows, columns.first())?;
        }
        let columns = fields.iter().zip(columns).map(|(field, column)| column.named(field.name()));
        // SAFETY: each column's type and length were checked above.
        Ok(unsafe { Self::new(schema.clone(), columns.collect(), rows) })
    }

    /// Gathers columns as [`DeviceBatch::try_new`] does, with a nullable field for each name.
    pub fn from_columns(
        columns: impl IntoIterator<Item = (impl AsRef<str>, DeviceColumn)>,
    ) -> Result<Self> {
        let (fields, columns): (Vec<Field>, Vec<DeviceColumn>) = columns
            .into_iter()
            .map(|(name, column)| (plain_field(name.as_ref(), &column), column))
            .unzip();
        Self::try_new(Arc::new(Schema::new(fields)), columns)
    }

    /// Returns a batch with this column in place of the one of that name, or else at the end. The
    /// column's field is nullable and has no metadata.
    ///
    /// # Errors
    /// [`Error::LengthMismatch`], [`Error::AmbiguousColumn`] and [`Error::WrongDevice`].
    pub fn with_column(&self, name: &str, column: DeviceColumn) -> Result<Self> {
        self.with_field(plain_field(name, &column), column)
    }

    /// Works like [`DeviceBatch::with_column`] with a field of your own, which is checked as by
    /// [`DeviceBatch::try_new`].
    pub fn with_field(&self, field: Field, column: DeviceColumn) -> Result<Self> {
        self.to_table().with_field(field, column).map(Self::from_table)
    }

    /// Returns a batch in which one column has another name, and keeps its metadata.
    ///
    /// # Errors
    /// [`Error::NoSuchColumn`], [`Error::AmbiguousColumn`], and [`Error::InvalidArgument`] where
    /// another column has that name.
    pub fn rename(&self, from: &str, to: &str) -> Result<Self> {
        self.to_table().rename(from, to).map(Self::from_table)
    }
}

impl DeviceTable {
    /// Works like [`DeviceBatch::with_column`]. The column has all the table's rows, and each batch
    /// gets a slice of it.
    pub fn with_column(&self, name: &str, column: DeviceColumn) -> Result<Self> {
        self.with_field(plain_field(name, &column), column)
    }

    /// Works like [`DeviceBatch::with_field`], for a column with all the table's rows.
    pub fn with_field(&self, field: Field, column: DeviceColumn) -> Result<Self> {
        check_column(&field, &column, self.num_rows(), self.all_columns().next())?;
        let position = match position_of(self.schema(), field.name()) {
            Err(Error::NoSuchColumn { count, .. }) => count,
            found => found?,
        };
        let column = column.named(field.name());
        let mut start = 0;
        Ok(self.with_column_at(position, field, |batch| {
            start += batch.num_rows();
            column.slice_rows(start - batch.num_rows()..start)
        }))
    }

    /// Works like [`DeviceBatch::rename`].
    pub fn rename(&self, from: &str, to: &str) -> Result<Self> {
        let position = position_of(self.schema(), from)?;
        if from != to && self.schema().fields().find(to).is_some() {
            return Err(Error::invalid_argument(format!("another column is named {to:?}")));
        }
        let field = self.schema().field(position).clone().with_name(to);
        Ok(self
            .with_column_at(position, field, |batch| batch.columns()[position].clone().named(to)))
    }

    /// `column_of` must give each batch a column that fits it and the field.
    fn with_column_at(
        &self,
        position: usize,
        field: Field,
        mut column_of: impl FnMut(&DeviceBatch) -> DeviceColumn,
    ) -> Self {
        let fields = with_item_at(self.schema().fields(), position, Arc::new(field));
        let schema = Arc::new(Schema::new_with_metadata(fields, self.schema().metadata().clone()));
        let batches = self.batches().iter().map(|batch| {
            let columns = with_item_at(batch.columns(), position, column_of(batch));
            // SAFETY: the new column fits, and the others are as they were.
            unsafe { DeviceBatch::new(schema.clone(), columns.into(), batch.num_rows()) }
        });
        Self::from_checked(schema.clone(), batches.collect())
    }
}

/// Returns a copy in which `item` replaces the one at `position`, or follows the last.
fn with_item_at<T: Clone>(items: &[T], position: usize, item: T) -> Vec<T> {
    let mut items = items.to_vec();
    items.splice(position..items.len().min(position + 1), [item]);
    items
}

fn plain_field(name: &str, column: &DeviceColumn) -> Field {
    Field::new(name, column.data_type().clone(), true)
}

fn check_column(
    field: &Field,
    column: &DeviceColumn,
    rows: usize,
    other_column: Option<&DeviceColumn>,
) -> Result<()> {
    let name = field.name();
    if other_column.is_some_and(|other_column| other_column.device() != column.device()) {
        return Err(Error::WrongDevice);
    }
    if column.data_type() != field.data_type() {
        return Err(Error::wrong_type(name, column.data_type(), field.data_type()));
    }
    if !field.is_nullable() && column.bitmap_null_count() != Some(0) {
        return Err(Error::invalid_array(name, "it may have nulls, and its field is not nullable"));
    }
    Error::check_len(name, rows, column.len())
}
