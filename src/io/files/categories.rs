//! Reading the categories by which a load's filter orders a column, before any row group is left out.

use std::collections::HashMap;
use std::sync::Arc;

use super::plan::{PlannedFile, ReadPlan, Split};
use super::schema::{ColumnKey, CommonSchema};
use crate::error::Result;
use crate::io::decoding::{DecodeThreads, ParallelDecoder};
use crate::io::filter::RowFilter;
use crate::io::loader::ScanOptions;
use crate::tuning::DECODE_WINDOW;

/// Blocks to decode the ordered dictionaries that the filter compares, and no other column. Only the first rows are
/// read where the headers tell that a column has one dictionary throughout, as pandas writes it.
pub(super) fn read_categories(
    filter: &mut RowFilter,
    scan: &Arc<ScanOptions>,
    (columns, keys): (&CommonSchema, &[ColumnKey]),
    files: &[PlannedFile],
    splits: &[Split],
) -> Result<()> {
    let mut orders = filter.orders();
    let positions: Vec<usize> = orders.longest.iter().map(|(position, _)| *position).collect();
    if positions.is_empty() {
        return Ok(());
    }
    let schema = Arc::new(orders.schema.project(&positions)?);
    let read_keys = positions.iter().map(|&position| keys[position].clone()).collect();
    let plan = ReadPlan::new(scan.clone(), schema, read_keys, files.to_vec(), splits.to_vec());
    let units = plan.units(HashMap::new(), DECODE_WINDOW, Vec::new());
    for chunk in ParallelDecoder::new(units, DecodeThreads::of_process(), DECODE_WINDOW) {
        orders.add(&chunk?, |position| positions.partition_point(|&it| it < position))?;
        let is_complete = |&(position, _): &(usize, _)| {
            let known = orders.categories(position).map(|values| values.len());
            known.is_some() && known == columns.only_dictionary_len(&keys[position])
        };
        if orders.longest.iter().all(is_complete) {
            break;
        }
    }
    filter.settle(orders)
}
