//! Leaving out the row groups in which no row can pass a load's filter.

use std::collections::HashMap;

use arrow_schema::{DataType, FieldRef, Schema};

use super::plan::{PlannedFile, Split};
use crate::error::Result;
use crate::expr::{ColumnBounds, Scalar, may_be_true};
use crate::io::filter::RowFilter;

/// The bounds in each row group of a file, for each of the filter's columns that it has.
pub(super) type FileBounds = HashMap<String, Vec<ColumnBounds>>;

/// Removes splits, and tells the filter where that leaves gaps.
pub(super) fn prune(
    filter: &mut RowFilter,
    schema: &Schema,
    files: &[PlannedFile],
    bounds: &[FileBounds],
    splits: &mut Vec<Split>,
) -> Result<()> {
    let (terms, condition) = filter.lowered(schema)?;
    let may_pass = |split: &Split| {
        let bounds_of = |position: usize| {
            let field = &schema.fields()[position];
            match bounds[split.file].get(field.name()) {
                Some(groups) => groups.get(split.row_group).cloned(),
                None => added_value(&files[split.file], field).map(ColumnBounds::of_value),
            }
            .unwrap_or(ColumnBounds::UNKNOWN)
        };
        may_be_true(&terms, condition, schema, bounds_of)
    };
    let mut are_read: Vec<bool> = splits.iter().map(may_pass).collect();
    // Even a table without rows has its categories, and only a row group tells them.
    let has_categories =
        filter.schema.fields().iter().any(|it| matches!(it.data_type(), DataType::Dictionary(..)));
    if has_categories && !are_read.contains(&true) {
        are_read = vec![true];
    }
    let (mut are_read, mut read, mut source) = (are_read.into_iter(), 0, 0);
    splits.retain(|split| {
        let is_read = are_read.next() == Some(true);
        source += split.rows.len();
        if is_read {
            read += split.rows.len();
        } else {
            filter.resume_at(read, source);
        }
        is_read
    });
    Ok(())
}

/// Returns the value that all rows get in a column that their file lacks, if they get just one.
fn added_value(file: &PlannedFile, field: &FieldRef) -> Option<Scalar> {
    if file.range.as_ref().is_some_and(|range| range.name == *field.name()) {
        return None;
    }
    match file.partitions.iter().find(|partition| partition.key == *field.name()) {
        Some(partition) => Scalar::from_array(&partition.to_array(field).ok()?).ok()?.pop(),
        None => Some(Scalar::Null),
    }
}
