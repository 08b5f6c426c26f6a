//! Turning strings and binaries with offsets into views, which are Polars' layout.

use std::sync::Arc;

use arrow_schema::{DataType, Field};
use smallvec::smallvec;

use super::kernels::{Bits, Integers, MakeViews, ViewMaking};
use super::{Compute, Job};
use crate::column::{
    DeviceBuffer, DeviceColumn, DeviceTable, Kept, Layout, MAX_PAYLOAD, Node, Resident, Tabular,
};
use crate::error::Result;
use crate::tuning::MIN_CONVERTED_ROWS;

const VIEW_BYTES: usize = 16;

impl Compute {
    /// Returns the same rows with views in place of offsets, or `None` where the host is to make
    /// them: for few rows, or if memory is short or no kernel starts promptly.
    pub(crate) fn for_polars<R: Resident>(&self, resident: &R) -> Option<R> {
        let chunks = resident.all_columns().filter(|chunk| view_type(chunk.data_type()).is_some());
        let values = chunks.map(DeviceColumn::len).sum();
        if values < MIN_CONVERTED_ROWS {
            return None;
        }
        let table = resident.to_table();
        let is_worth_it = table.num_rows() >= MIN_CONVERTED_ROWS
            && (0..table.schema().fields().len()).any(|index| can_have_views(&table, index))
            && self.converts_promptly(table.all_columns(), values);
        is_worth_it.then(|| self.with_views(&table).ok().map(R::from_table))?
    }

    /// Gives views to each column that [can have them](can_have_views). They share its bytes, or
    /// need none if no value is long. It waits once, to learn which.
    pub(crate) fn with_views(&self, table: &DeviceTable) -> Result<DeviceTable> {
        // Views of a slice would no longer show that they reach little of their payload.
        let trimmed = self.trimmed(table, &self.engine.call_options);
        let table = trimmed.as_ref().unwrap_or(table);
        let is_chosen: Vec<bool> =
            (0..table.schema().fields().len()).map(|index| can_have_views(table, index)).collect();
        self.for_conversion().run(table.all_columns(), |job| {
            let chosen: Vec<_> = (0..is_chosen.len()).filter(|&index| is_chosen[index]).collect();
            let has_long = job.zeroed_scratch(chosen.len() * table.batches().len())?;
            let mut views = Vec::new();
            let mut work = Vec::new();
            for index in chosen {
                let chunks: Vec<_> = chunks_of(table, index).collect();
                for (chunk, buffer) in chunks.iter().zip(job.allocate_views(&chunks)?) {
                    let has_long = has_long.address() + 8 * work.len() as u64;
                    work.push(view_making(chunk, &buffer, has_long));
                    views.push(buffer);
                }
            }
            // SAFETY: the chunks are inputs whose offsets are trusted, and each has room for its views.
            unsafe { job.launch_all(MakeViews::each(&work))? };

            let mut made = views.into_iter().zip(job.fetch(&has_long)?);
            let mut is_chosen = is_chosen.iter();
            table.map_columns(|field, chunks| {
                let is_chosen = is_chosen.next() == Some(&true);
                let Some(data_type) = view_type(field.data_type()).filter(|_| is_chosen) else {
                    return Ok((field.clone(), chunks));
                };
                // SAFETY: the kernel has made these views of this chunk.
                let chunks =
                    chunks.iter().zip(&mut made).map(|(chunk, (views, has_long))| unsafe {
                        column_of_views(chunk, &data_type, views, has_long != 0)
                    });
                let chunks = chunks.collect();
                Ok((Arc::new(Field::clone(field).with_data_type(data_type)), chunks))
            })
        })
    }
}

impl Job<'_> {
    /// Allocates the views of a column's chunks at once. A chunk keeps its validity, so its views
    /// start as many rows early as its first bit lies within a byte.
    fn allocate_views(&mut self, chunks: &[&DeviceColumn]) -> Result<Vec<DeviceBuffer>> {
        let len_of = |chunk: &&DeviceColumn| (first_bit(chunk) + chunk.len()) * VIEW_BYTES;
        let len = chunks.iter().map(len_of).sum();
        let has_gaps = chunks.iter().any(|chunk| first_bit(chunk) > 0);
        let all = if has_gaps { self.zeroed(len)? } else { self.allocate(len)? };
        let mut start = 0;
        let mut buffers = Vec::with_capacity(chunks.len());
        for len in chunks.iter().map(len_of) {
            buffers.push(all.slice(start..start + len));
            start += len;
        }
        Ok(buffers)
    }
}

fn view_type(data_type: &DataType) -> Option<DataType> {
    match data_type {
        DataType::Utf8 | DataType::LargeUtf8 => Some(DataType::Utf8View),
        DataType::Binary | DataType::LargeBinary => Some(DataType::BinaryView),
        _ => None,
    }
}

fn chunks_of(table: &DeviceTable, index: usize) -> impl Iterator<Item = &DeviceColumn> {
    table.batches().iter().map(move |batch| &batch.columns()[index])
}

/// Returns whether a column has offsets that need no check, into bytes that one view can reach. An
/// extension type keeps its storage, and so does a column that has its dtype from Polars.
fn can_have_views(table: &DeviceTable, index: usize) -> bool {
    let is_plain = |chunk: &DeviceColumn| {
        chunk.is_trusted() && chunk.offset_limit() <= MAX_PAYLOAD && chunk.kept() == Kept::Name
    };
    view_type(table.schema().field(index).data_type()).is_some()
        && table.extension_at(index).is_none()
        && chunks_of(table, index).all(is_plain)
}

/// Returns the position of a column's first row in the first of its [`validity_bytes`].
pub(super) fn first_bit(column: &DeviceColumn) -> usize {
    column.nulls().map_or(0, |_| column.offset() % 8)
}

/// Returns the bytes of a column's validity that its rows reach.
pub(super) fn validity_bytes(column: &DeviceColumn) -> Option<DeviceBuffer> {
    column.nulls().map(|bits| bits.slice(column.offset() / 8..column.rows().end.div_ceil(8)))
}

fn view_making(chunk: &DeviceColumn, views: &DeviceBuffer, has_long: u64) -> ViewMaking {
    let Layout::Bytes(width) = chunk.layout() else { unreachable!("it has a view type") };
    ViewMaking {
        offsets: Integers::new(chunk.window(0).address, width, false),
        len: chunk.len() as u64,
        validity: Bits::validity(chunk),
        payload: chunk.buffers()[1].address(),
        to: views.address() + (first_bit(chunk) * VIEW_BYTES) as u64,
        has_long,
    }
}

/// # Safety
/// The views must be those of this trusted chunk, after its [`first_bit`] empty ones. Unless it
/// `has_long` values, none may point into its bytes.
unsafe fn column_of_views(
    chunk: &DeviceColumn,
    data_type: &DataType,
    views: DeviceBuffer,
    has_long: bool,
) -> DeviceColumn {
    let mut buffers = smallvec![views];
    if has_long {
        buffers.push(chunk.buffers()[1].clone());
    }
    let node = Node {
        offset: first_bit(chunk),
        null_count: chunk.bitmap_null_count(),
        validity: validity_bytes(chunk),
        buffers,
        ..Node::bare(data_type.clone(), chunk.len())
    };
    // SAFETY: the caller's promise.
    unsafe { DeviceColumn::new(node, chunk.device(), true) }.with_origin_of(chunk, Kept::Name)
}
