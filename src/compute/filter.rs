//! Filtering a table, which is a take of the rows that its mask lists.
//!
//! A listed row takes eight bytes, which is more than a row of a narrow table. So the batches are filtered in groups,
//! and a long one in windows.

use super::bitmaps::check_mask;
use super::{Compute, Job};
use crate::column::{DeviceBatch, DeviceColumn, DeviceTable, Layout, Tabular};
use crate::error::Result;
use crate::tuning::{FEWEST_LISTED_ROWS, MAX_ROW_LISTS};

impl Compute {
    pub(crate) fn filter(&self, table: &DeviceTable, mask: &DeviceColumn) -> Result<DeviceTable> {
        check_mask(mask, table.num_rows())?;
        let row_bits: usize =
            table.batches().iter().take(1).flat_map(DeviceBatch::columns).map(least_row_bits).sum();
        let affordable = mask.len().saturating_mul(row_bits) / (4 * u64::BITS as usize);
        let most =
            affordable.max(mask.len() / MAX_ROW_LISTS).max(FEWEST_LISTED_ROWS).next_multiple_of(32);
        self.run(table.all_columns().chain([mask]), |job| {
            let (mut kept, mut rest, mut first_row) = (Vec::new(), table.batches(), 0);
            while let [first, others @ ..] = rest {
                let mut rows = first.num_rows();
                let fits = |batch: &&DeviceBatch| {
                    (rows + batch.num_rows() <= most).then(|| rows += batch.num_rows()).is_some()
                };
                let group;
                (group, rest) = rest.split_at(1 + others.iter().take_while(fits).count());
                // SAFETY: the job holds the batches, and the mask's slice has their rows.
                kept.extend(unsafe {
                    job.filter(group, &mask.slice_rows(first_row..first_row + rows), most)?
                });
                first_row += rows;
            }
            Ok(DeviceTable::from_checked(table.schema().clone(), kept))
        })
    }
}

impl Job<'_> {
    /// Filters some batches. One that is alone lists at most `most` rows at once, if its columns allow that.
    ///
    /// # Safety
    /// The job must hold the batches and the mask, which must have all their rows.
    unsafe fn filter(
        &mut self,
        batches: &[DeviceBatch],
        mask: &DeviceColumn,
        most: usize,
    ) -> Result<Vec<DeviceBatch>> {
        let bits = self.true_rows(mask)?;
        // SAFETY: the caller's promise, and the job has just made the bitmap.
        unsafe {
            let counted = self.count(bits)?;
            let parts = match batches {
                _ if counted.count == mask.len() => return Ok(batches.to_vec()),
                [only] if counted.count > most && only.columns().iter().all(has_even_rows) => {
                    vec![self.list_in_windows(&counted, most)?]
                }
                _ => {
                    let rows = self.list(&counted)?;
                    self.by_batch(batches, &rows)?
                }
            };
            batches.iter().zip(parts).map(|(batch, rows)| self.keep(batch, &rows)).collect()
        }
    }
}

/// Returns whether all of a column's rows have one size, so that they can be copied without being measured.
fn has_even_rows(column: &DeviceColumn) -> bool {
    match column.layout() {
        Layout::Null | Layout::Bits | Layout::Fixed(_) | Layout::Dictionary { .. } => true,
        Layout::FixedList(..) | Layout::Struct(_) => column.children().iter().all(has_even_rows),
        _ => false,
    }
}

fn least_row_bits(column: &DeviceColumn) -> usize {
    let layout = column.layout();
    let own: usize =
        (0..layout.buffer_count()).filter_map(|buffer| layout.stride(buffer).bytes(8)).sum();
    let children = column.children().iter().map(least_row_bits).fold(0, usize::saturating_add);
    own.saturating_add(children.saturating_mul(layout.child_rows_per_row().unwrap_or(0)))
}
