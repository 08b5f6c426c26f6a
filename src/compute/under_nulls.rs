//! Clearing what lies under nulls. Arrow allows anything there, and some of its readers do not.

use std::slice;

use super::kernels::Bits;
use super::take::ChosenRows;
use super::{Compute, Job};
use crate::column::{DeviceColumn, Kept, Layout, Node};
use crate::error::Result;

impl Compute {
    /// Returns strings or lists whose null rows are empty, and whose first offset is zero. It
    /// blocks to find out whether that takes a copy. Any other layout is shared.
    pub(crate) fn with_empty_nulls(
        &self,
        column: &DeviceColumn,
        name: &str,
    ) -> Result<DeviceColumn> {
        let (Layout::Bytes(width) | Layout::List(_, width)) = column.layout() else {
            return Ok(column.clone());
        };
        self.run([column], |job| {
            let all = ChosenRows::first(column.len());
            let reached = job.reached_ranges(slice::from_ref(column), width, name)?.remove(0);
            // A slice's first row has the offsets of earlier rows before it.
            let starts_at_zero = reached.start == 0 || column.offset() > 0;
            // The measure counts a null row as empty, and so does the take.
            if starts_at_zero
                && (column.nulls().is_none()
                    || job.measure_ranges(column, width, &all, name)?.total == reached.len())
            {
                return Ok(column.clone());
            }
            // SAFETY: an input is held, and has its own rows.
            Ok(unsafe { job.take_one(name, column, &all)? }.with_origin_of(column, Kept::Order))
        })
    }

    /// Returns a struct whose fields have no offset, and are null wherever it is. It blocks to find
    /// out which fields need a new bitmap. Any other layout is shared.
    pub(crate) fn with_null_fields(&self, column: &DeviceColumn) -> Result<DeviceColumn> {
        if !matches!(column.layout(), Layout::Struct(_)) {
            return Ok(column.clone());
        }
        self.run([column], |job| {
            let exposed =
                column.sliced_children().map(|field| job.is_valid_under_null(&field, column));
            let exposed = exposed.collect::<Result<Vec<bool>>>()?;
            // A new bitmap also covers the rows before a slice, which may be far more than its own.
            let is_far = exposed.contains(&true) && column.offset() > column.len();
            let has_offsets = column.children().iter().any(|field| field.offset() > 0);
            let column =
                if is_far || has_offsets { job.concat_one(column)? } else { column.clone() };
            let Some(nulls) = column.nulls().filter(|_| exposed.contains(&true)) else {
                return Ok(column);
            };

            let mut node = column.to_node();
            let end = column.rows().end;
            for (field, _) in node.children.iter_mut().zip(exposed).filter(|(_, exposed)| *exposed)
            {
                let shown = field.slice_rows(0..end);
                // SAFETY: both bitmaps reach the struct's last row, and hiding the rows that it hides
                // keeps a field valid.
                *field = unsafe {
                    let validity =
                        Some(job.and(&[Bits::of(nulls, 0), Bits::validity(&shown)], end)?);
                    let hidden = Node { validity, null_count: None, ..shown.to_node() };
                    DeviceColumn::new(hidden, job.engine.id, shown.is_trusted()).sliced_like(&shown)
                };
            }
            // SAFETY: it has the same rows.
            let masked = unsafe { DeviceColumn::new(node, job.engine.id, column.is_trusted()) };
            Ok(masked.sliced_like(&column).with_origin_of(&column, Kept::Order))
        })
    }
}

impl Job<'_> {
    /// Returns whether a field is valid in a row where its struct is null. Both must be held, and
    /// equally long.
    fn is_valid_under_null(&mut self, field: &DeviceColumn, parent: &DeviceColumn) -> Result<bool> {
        if parent.nulls().is_none() || !field.layout().has_validity() {
            return Ok(false);
        }
        let own = Bits::validity(field);
        let len = field.len();
        // SAFETY: both have a bit for each row.
        unsafe {
            Ok(self.count_and(&[own, Bits::validity(parent)], len)?
                < self.count_and(&[own], len)?)
        }
    }
}
