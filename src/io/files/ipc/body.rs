//! The buffers of one record batch, column by column.

use std::ops::Range;
use std::sync::Arc;

use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow_ipc::{CompressionType, FieldNode, MetadataVersion, RecordBatch};
use arrow_schema::{DataType, Field, Schema};

use super::frames::{MessageFrame, unreadable};
use super::selection::BodySelection;
use crate::column::Layout;
use crate::io::chunk::{PlainLayout, Stored};
use crate::io::files::input::{ContiguousValues, InputFile};
use crate::io::files::{FileResult, Problem};
use crate::tuning::ipc::MIN_STORED_BYTES;

pub(super) struct BatchBody {
    pub(super) rows: usize,
    version: MetadataVersion,
    codec: Option<CompressionType>,
    /// No node has a negative count, or more nulls than rows.
    nodes: Vec<FieldNode>,
    /// The range of each buffer in the file. All lie within the body.
    buffers: Vec<Range<usize>>,
    /// The number of payload buffers of each array of views.
    payload_counts: Vec<i64>,
    /// Where each column starts in those three lists, and then where the last one ends.
    bounds: Vec<BodyPosition>,
}

impl BatchBody {
    pub(super) fn of(
        frame: &MessageFrame,
        batch: RecordBatch<'_>,
        schema: &Schema,
    ) -> FileResult<Self> {
        let version = frame.message()?.version();
        Self::checked(&frame.body, batch, version, schema).ok_or_else(|| unreadable(frame.start))
    }

    fn checked(
        body: &Range<usize>,
        batch: RecordBatch<'_>,
        version: MetadataVersion,
        schema: &Schema,
    ) -> Option<Self> {
        let range_of = |buffer: &arrow_ipc::Buffer| {
            let start = body.start.checked_add(buffer.offset().try_into().ok()?)?;
            let end = start.checked_add(buffer.length().try_into().ok()?)?;
            (end <= body.end).then_some(start..end)
        };
        let buffers: Vec<_> =
            batch.buffers().into_iter().flatten().map(range_of).collect::<Option<_>>()?;
        let nodes: Vec<_> = batch.nodes().into_iter().flatten().copied().collect();
        let payload_counts: Vec<_> = batch.variadicBufferCounts().into_iter().flatten().collect();
        // Buffers that overlap could make a small body into large columns.
        let claimed = buffers.iter().map(Range::len).fold(0, usize::saturating_add);
        let is_possible = |node: &FieldNode| (0..=node.length()).contains(&node.null_count());
        if claimed > body.len() || !nodes.iter().all(is_possible) {
            return None;
        }

        let mut cursor = BodyPosition::default();
        let mut bounds = vec![cursor];
        for field in schema.fields() {
            if nodes.get(cursor.node)?.length() != batch.length() {
                return None;
            }
            cursor.advance(field.data_type(), version, &payload_counts)?;
            bounds.push(cursor);
        }
        if cursor.node > nodes.len() || cursor.buffer > buffers.len() {
            return None;
        }
        let rows = batch.length().try_into().ok()?;
        let codec = batch.compression().map(|compression| compression.codec());
        Some(Self { rows, version, codec, nodes, buffers, payload_counts, bounds })
    }

    fn nodes_of(&self, column: usize) -> &[FieldNode] {
        &self.nodes[self.bounds[column].node..self.bounds[column + 1].node]
    }

    fn buffers_of(&self, column: usize) -> &[Range<usize>] {
        &self.buffers[self.bounds[column].buffer..self.bounds[column + 1].buffer]
    }

    /// Returns the bytes of text in an uncompressed column of strings, and zero for any other.
    pub(super) fn text_bytes(&self, column: usize, data_type: &DataType) -> usize {
        let is_text =
            matches!(Layout::of(data_type), Some(Layout::Bytes(_))) && self.codec.is_none();
        if is_text { self.buffers_of(column)[2].len() } else { 0 }
    }

    /// Returns a column's layout, if its values can go to the device as they lie in the file.
    pub(super) fn plain(&self, column: usize, data_type: &DataType) -> Option<PlainLayout> {
        let plain = PlainLayout::of(data_type)?;
        let values = self.buffers_of(column).last()?;
        let items = data_type.is_nested().then(|| self.nodes_of(column)[1]);
        let count = self.rows.checked_mul(plain.values_per_row)?;
        let are_whole =
            items.is_none_or(|items| items.null_count() == 0 && items.length() as usize == count);
        (self.codec.is_none() && are_whole && count.checked_mul(plain.width)? <= values.len())
            .then_some(plain)
    }

    pub(super) fn is_worth_storing(&self, column: usize, data_type: &DataType) -> bool {
        self.plain(column, data_type)
            .is_some_and(|it| self.rows * it.row_bytes() >= MIN_STORED_BYTES)
    }

    pub(super) fn null_count(&self, column: usize) -> usize {
        self.nodes_of(column)[0].null_count() as usize
    }

    /// Returns a column as it lies in the file, if it is worth storing. Only its validity is read.
    pub(super) fn stored(
        &self,
        input: &Arc<InputFile>,
        column: usize,
        field: &Field,
    ) -> FileResult<Option<Stored>> {
        let plain = self
            .plain(column, field.data_type())
            .filter(|_| self.is_worth_storing(column, field.data_type()));
        let (Some(plain), [validity, .., values]) = (plain, self.buffers_of(column)) else {
            return Ok(None);
        };
        let nulls = match self.null_count(column) {
            0 => None,
            count => {
                let bits = Buffer::from(input.read(validity.clone())?);
                let nulls = (8 * bits.len() >= self.rows)
                    .then(|| NullBuffer::new(BooleanBuffer::new(bits, 0, self.rows)));
                let nulls =
                    nulls.filter(|nulls| nulls.null_count() == count && field.is_nullable());
                Some(nulls.ok_or_else(|| {
                    Problem::corrupt(format!("the nulls of {:?} are not as it says", field.name()))
                })?)
            }
        };
        let flat = ContiguousValues {
            input: input.clone(),
            start: values.start,
            width: plain.width,
            is_swapped: false,
        };
        Ok(Some(Stored { flat: Arc::new(flat), plain, first_row: 0, nulls }))
    }

    pub(super) fn select(&self, columns: &[usize]) -> BodySelection {
        let mut selection = BodySelection::new(self.rows, self.version, self.codec);
        for &column in columns {
            let views = self.bounds[column].views..self.bounds[column + 1].views;
            let nodes = self.nodes_of(column);
            let buffers = self.buffers_of(column);
            selection.add_column(nodes, buffers, &self.payload_counts[views]);
        }
        selection
    }
}

/// A position in a header's lists of nodes, of buffers and of arrays of views.
#[derive(Clone, Copy, Default)]
struct BodyPosition {
    node: usize,
    buffer: usize,
    views: usize,
}

impl BodyPosition {
    /// Moves past an array of this type.
    fn advance(
        &mut self,
        data_type: &DataType,
        version: MetadataVersion,
        payload_counts: &[i64],
    ) -> Option<()> {
        let layout = Layout::of(data_type)?;
        self.node += 1;
        self.buffer += usize::from(layout.has_validity()) + layout.buffer_count();
        match layout {
            Layout::Dictionary { .. } => return Some(()),
            Layout::Views => {
                self.buffer += u32::try_from(*payload_counts.get(self.views)?).ok()? as usize;
                self.views += 1;
            }
            // Before version 5 of the metadata, unions had a validity buffer.
            Layout::SparseUnion(_) | Layout::DenseUnion(_) if version < MetadataVersion::V5 => {
                self.buffer += 1;
            }
            _ => {}
        }
        for child in layout.children() {
            self.advance(child, version, payload_counts)?;
        }
        Some(())
    }
}
