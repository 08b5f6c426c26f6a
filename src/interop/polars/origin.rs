//! What Polars knew about a column that Arrow has no place for.

use std::sync::Arc;

use arrow_schema::Field;
use polars::prelude::{Column, DataType};
use polars::series::IsSorted;

use crate::column::{DeviceColumn, Kept, Origin};

pub(super) struct PolarsInfo {
    /// Holding the dtype also keeps a categorical's mapping alive, and so the meaning of its keys.
    pub(super) dtype: DataType,
    sorted: IsSorted,
}

/// Returns the origin of the column's first batch.
pub(super) fn origin_of(column: &Column, field: &Field) -> Origin {
    let about =
        Arc::new(PolarsInfo { dtype: column.dtype().clone(), sorted: column.is_sorted_flag() });
    let extension = field.extension_type_name().map(Arc::from);
    Origin { name: column.name().as_str().into(), extension, about, batch: 0, kept: Kept::Order }
}

impl PolarsInfo {
    /// Returns what Polars knew about a column, if at least `kept` of it still applies.
    pub(super) fn of(column: &DeviceColumn, kept: Kept) -> Option<&Self> {
        column.origin.as_ref().filter(|_| column.kept() >= kept)?.about.downcast_ref()
    }

    /// Returns the sorted flag of these chunks, which Polars trusts. A user can combine batches in
    /// any way, so the flag is kept only for batches of one upload in their original order.
    pub(super) fn sortedness(chunks: &[&DeviceColumn]) -> IsSorted {
        let follows = |one: &DeviceColumn, later: &DeviceColumn| match (&one.origin, &later.origin)
        {
            (Some(one), Some(next)) => {
                Arc::ptr_eq(&one.about, &next.about)
                    && one.batch < next.batch
                    && later.kept() == Kept::Order
            }
            _ => false,
        };
        let info = chunks.first().and_then(|first| Self::of(first, Kept::Order));
        info.filter(|_| chunks.is_sorted_by(|one, next| follows(one, next)))
            .map_or(IsSorted::Not, |info| info.sorted)
    }
}
