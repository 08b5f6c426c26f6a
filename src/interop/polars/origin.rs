//! What a column knew in Polars that Arrow has no place for.

use std::sync::Arc;

use polars::prelude::{Column, DataType, PlSmallStr};
use polars::series::IsSorted;

use crate::column::DeviceColumn;

pub(super) struct Origin {
    pub(super) name: PlSmallStr,
    /// Holding it also keeps a categorical's mapping alive, and so the meaning of its keys.
    pub(super) dtype: DataType,
    sorted: IsSorted,
}

/// One batch's share of an uploaded column.
struct Share {
    origin: Arc<Origin>,
    position: usize,
}

impl Origin {
    pub(super) fn new(column: &Column) -> Arc<Self> {
        let (name, dtype) = (column.name().clone(), column.dtype().clone());
        Arc::new(Self { name, dtype, sorted: column.is_sorted_flag() })
    }

    pub(super) fn mark(
        self: &Arc<Self>,
        mut column: DeviceColumn,
        position: usize,
    ) -> DeviceColumn {
        column.origin = Some(Arc::new(Share { origin: self.clone(), position }));
        column
    }

    pub(super) fn of(column: &DeviceColumn) -> Option<&Self> {
        share_of(column).map(|share| &*share.origin)
    }

    /// Polars trusts this flag. A user can put batches together in any way, so it holds only for
    /// shares of one upload in their own order.
    pub(super) fn sortedness(chunks: &[&DeviceColumn]) -> IsSorted {
        let follows = |one: &Share, next: &Share| {
            Arc::ptr_eq(&one.origin, &next.origin) && one.position < next.position
        };
        let shares: Option<Vec<&Share>> = chunks.iter().map(|chunk| share_of(chunk)).collect();
        match shares.as_deref() {
            Some(all @ [first, ..]) if all.is_sorted_by(|one, next| follows(one, next)) => {
                first.origin.sorted
            }
            _ => IsSorted::Not,
        }
    }
}

fn share_of(column: &DeviceColumn) -> Option<&Share> {
    column.origin.as_ref()?.downcast_ref()
}
