//! What a column knew in Polars that Arrow has no place for.

use std::sync::Arc;

use arrow_schema::Field;
use polars::prelude::{Column, DataType};
use polars::series::IsSorted;

use crate::column::{DeviceColumn, Kept, Origin};

pub(super) struct Facts {
    /// Holding it also keeps a categorical's mapping alive, and so the meaning of its keys.
    pub(super) dtype: DataType,
    sorted: IsSorted,
}

/// The origin of the column's first batch.
pub(super) fn origin_of(column: &Column, field: &Field) -> Origin {
    let about = Arc::new(Facts { dtype: column.dtype().clone(), sorted: column.is_sorted_flag() });
    let extension = field.extension_type_name().map(Arc::from);
    Origin { name: column.name().as_str().into(), extension, about, batch: 0, kept: Kept::Order }
}

impl Facts {
    /// Those of a column that has kept at least this much.
    pub(super) fn of(column: &DeviceColumn, kept: Kept) -> Option<&Self> {
        column.origin.as_ref().filter(|_| column.kept() >= kept)?.about.downcast_ref()
    }

    /// Polars trusts this flag. A user can put batches together in any way, so it holds only for
    /// those of one upload in their own order.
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
        let facts = chunks.first().and_then(|first| Self::of(first, Kept::Order));
        facts
            .filter(|_| chunks.is_sorted_by(|one, next| follows(one, next)))
            .map_or(IsSorted::Not, |facts| facts.sorted)
    }
}
