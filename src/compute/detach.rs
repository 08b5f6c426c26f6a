//! Giving rows memory of their own, where they keep much more alive than they need.

use std::collections::HashMap;

use super::kernels::{Bits, CopyBytes, FaultWord, Piece};
use super::take::ChosenRows;
use super::{Compute, Job};
use crate::column::{
    Allocation, DeviceBatch, DeviceBuffer, DeviceColumn, DeviceTable, Kept, Layout, Stride, Tabular,
};
use crate::error::Result;
use crate::memory::footprint;
use crate::tuning::{MIN_COMPACTED_BYTES, TOLERATED_WASTE_DIVISOR, VIEWS_MEASURED_AT_ONCE};

/// The allocation, address and length that identify some bytes.
type PartId = (Allocation, u64, usize);

impl Compute {
    /// Joins as [`Self::join`] does, with a result that keeps little more memory alive than its
    /// rows need.
    pub(crate) fn contiguous(&self, table: &DeviceTable) -> Result<DeviceBatch> {
        self.run(table.all_columns(), |job| {
            let joined = job.join(table.schema(), table.batches())?;
            let mut columns = joined.columns().to_vec();
            if let [only] = table.batches() {
                let sources = only.columns().iter().zip(only.schema().fields());
                for (column, (source, field)) in columns.iter_mut().zip(sources) {
                    // The join has compacted each slice already.
                    if !source.is_slice() {
                        *column = job.compacted(source, field.name())?;
                    }
                }
            }
            let copies = job.copy_from_wasteful_allocations(&columns)?;
            let columns = columns.iter().map(|it| with_copies(it, &copies).unwrap_or(it.clone()));
            // SAFETY: each column has the type and the rows that it had in the joined batch.
            Ok(unsafe {
                DeviceBatch::new(joined.schema().clone(), columns.collect(), joined.num_rows())
            })
        })
    }
}

impl Job<'_> {
    /// Returns an input, or a copy of it if its rows reach at most half of what they point into.
    fn compacted(&mut self, column: &DeviceColumn, name: &str) -> Result<DeviceColumn> {
        if column.bytes() < MIN_COMPACTED_BYTES || !self.reaches_little(column, name)? {
            return Ok(column.clone());
        }
        // SAFETY: an input is held, and has its own rows.
        let copy = unsafe { self.take_one(name, column, &ChosenRows::first(column.len()))? };
        Ok(copy.with_origin_of(column, Kept::Order))
    }

    /// Returns whether an input's rows reach at most half of what they point into, at any depth. It
    /// waits for their sizes.
    fn reaches_little(&mut self, column: &DeviceColumn, name: &str) -> Result<bool> {
        let (reached, whole) = match column.layout() {
            // Unused values are part of a dictionary's meaning.
            Layout::Dictionary { .. } => return Ok(false),
            Layout::Bytes(width) | Layout::List(_, width) => {
                let reached = self.reached_ranges(std::slice::from_ref(column), width, name)?;
                (reached[0].len(), column.offset_limit())
            }
            Layout::ListView(_, width) => {
                let measured =
                    self.measure_ranges(column, width, &ChosenRows::first(column.len()), name)?;
                (measured.total, column.offset_limit())
            }
            Layout::Views => self.reached_payload(column)?,
            // A row reaches one value or one run at most.
            Layout::DenseUnion(_) => (
                column.len(),
                column.children().iter().map(DeviceColumn::len).fold(0, usize::saturating_add),
            ),
            Layout::RunEnds { .. } => (column.len(), column.children()[0].len()),
            _ => (0, 0),
        };
        if whole > 0 && reached <= whole / 2 {
            return Ok(true);
        }
        for child in column.sliced_children() {
            if child.is_slice() || self.reaches_little(&child, name)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns how many bytes an input's views reach, and how many its payload has. Counting stops
    /// past half.
    fn reached_payload(&mut self, column: &DeviceColumn) -> Result<(usize, usize)> {
        let payload = &column.buffers()[1..];
        let mut reached = 0;
        let whole = payload.iter().map(DeviceBuffer::len).sum();
        for start in (0..column.len()).step_by(VIEWS_MEASURED_AT_ONCE) {
            if whole == 0 || reached > whole / 2 {
                break;
            }
            let views = column
                .slice_rows(start..column.len().min(start + VIEWS_MEASURED_AT_ONCE))
                .values_slice();
            // SAFETY: an input is held, and no view is written where none counts as null.
            reached +=
                unsafe { self.measure_views(&views, Bits::ALL, payload, FaultWord::default())? }
                    .total;
        }
        Ok((reached, whole))
    }

    /// Copies what held columns need out of each allocation that is much larger than those copies
    /// would be.
    fn copy_from_wasteful_allocations(
        &mut self,
        columns: &[DeviceColumn],
    ) -> Result<HashMap<PartId, DeviceBuffer>> {
        let mut parts = HashMap::new();
        let mut unvisited = Vec::from_iter(columns);
        while let Some(column) = unvisited.pop() {
            parts.extend(needed_parts(column).flatten());
            unvisited.extend(column.children());
        }
        let mut needed: HashMap<Allocation, usize> = HashMap::new();
        for &(allocation, _, len) in parts.keys() {
            *needed.entry(allocation).or_default() += footprint(len);
        }
        parts.retain(|(allocation, ..), _| {
            allocation.bytes > needed[allocation] + needed[allocation] / TOLERATED_WASTE_DIVISOR
        });

        let mut pieces = Vec::new();
        for part in parts.values_mut() {
            let copy = self.allocate(part.len())?;
            pieces.push(Piece::new(part.address(), copy.address(), part.len()));
            *part = copy;
        }
        // SAFETY: the job holds each part, and has allocated a copy of its length.
        unsafe { self.launch_all(CopyBytes::each(&pieces))? };
        Ok(parts)
    }
}

/// Returns the validity and then each buffer, up to the last row, or `None` for one that holds no
/// memory. They keep their starts, so that all offsets hold in a copy.
fn needed_parts(column: &DeviceColumn) -> impl Iterator<Item = Option<(PartId, DeviceBuffer)>> {
    let validity = column.validity().map(|bits| (bits, Stride::Bit));
    let buffers = column.buffers().iter().enumerate();
    let buffers = buffers.map(|(index, buffer)| (buffer, column.layout().stride(index)));
    validity.into_iter().chain(buffers).map(|(buffer, stride)| {
        let part = buffer.slice(stride.reach(0..column.rows().end, buffer.len()));
        Some(((buffer.allocation()?, part.address(), part.len()), part))
    })
}

/// Rebuilds a column on the copies of its parts, or returns `None` if none of them has a copy.
fn with_copies(
    column: &DeviceColumn,
    copies: &HashMap<PartId, DeviceBuffer>,
) -> Option<DeviceColumn> {
    let mut node = column.to_node();
    let mut has_copies = false;
    let buffers = node.validity.iter_mut().chain(&mut node.buffers);
    for (buffer, part) in buffers.zip(needed_parts(column)) {
        if let Some(copy) = part.and_then(|(id, _)| copies.get(&id)) {
            *buffer = copy.clone();
            has_copies = true;
        }
    }
    for child in &mut node.children {
        if let Some(copy) = with_copies(child, copies) {
            *child = copy;
            has_copies = true;
        }
    }
    // SAFETY: each copy is aligned, and has the bytes that the rows reach at the same positions.
    has_copies.then(|| unsafe {
        DeviceColumn::new(node, column.device(), column.is_trusted())
            .with_origin_of(column, Kept::Order)
    })
}
