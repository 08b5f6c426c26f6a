//! The lengths of a source's first lists, which all its others must have to form tensors. One block cannot tell them,
//! since its lists may all be null, or all be of another length.

use std::collections::HashMap;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;

use crate::column::{DeviceColumn, DeviceTable, Tabular};
use crate::device::Device;
use crate::error::Result;
use crate::expr::col;

/// For each column's name, the length at each level of its first list that is not null, once one is found.
pub(super) struct ListLengths(HashMap<String, Option<Vec<usize>>>);

impl ListLengths {
    pub(super) fn of<'a>(columns: impl Iterator<Item = &'a str>) -> Self {
        Self(columns.map(|name| (name.into(), None)).collect())
    }

    #[cfg(feature = "files")]
    pub(super) fn are_known(&self) -> bool {
        self.0.values().all(Option::is_some)
    }

    /// Returns the lengths from the outermost level on, as far as they are known.
    pub(super) fn get(&self, column: &str) -> &[usize] {
        self.0.get(column).and_then(Option::as_deref).unwrap_or_default()
    }

    /// Blocks to search the source's next rows.
    pub(super) fn search(&mut self, device: &Device, table: &DeviceTable) -> Result<()> {
        for (name, lengths) in &mut self.0 {
            for batch in table.batches().iter().filter(|batch| batch.num_rows() > 0) {
                if lengths.is_none() {
                    *lengths = first_lengths(device, batch.column_by_name(name)?)?;
                }
            }
        }
        Ok(())
    }
}

/// Returns whether a column has lists whose length its type does not tell.
pub(super) fn has_varying_lists(data_type: &DataType) -> bool {
    use DataType::{FixedSizeList, LargeList, LargeListView, List, ListView};
    match data_type {
        FixedSizeList(item, _) => has_varying_lists(item.data_type()),
        other => matches!(other, List(_) | LargeList(_) | ListView(_) | LargeListView(_)),
    }
}

fn first_lengths(device: &Device, lists: &DeviceColumn) -> Result<Option<Vec<usize>>> {
    let row = device.compute.top_rows(&lists.to_table(), 1, &col("").is_null(), false)?;
    let mut lists = device.download(&device.take(lists, &row)?)?;
    let mut lengths = Vec::new();
    while let Some(items) = first_list(&lists) {
        lengths.push(items.len());
        lists = items;
    }
    Ok(Some(lengths).filter(|lengths| !lengths.is_empty()))
}

fn first_list(lists: &dyn Array) -> Option<ArrayRef> {
    let row = (0..lists.len()).find(|&row| lists.is_valid(row))?;
    Some(match lists.data_type() {
        DataType::List(_) => lists.as_list::<i32>().value(row),
        DataType::LargeList(_) => lists.as_list::<i64>().value(row),
        DataType::ListView(_) => lists.as_list_view::<i32>().value(row),
        DataType::LargeListView(_) => lists.as_list_view::<i64>().value(row),
        DataType::FixedSizeList(..) => lists.as_fixed_size_list().value(row),
        _ => return None,
    })
}
