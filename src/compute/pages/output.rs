//! A column that is allocated once, and filled by the jobs of one batch or of many.

use std::sync::Arc;

use arrow_schema::{Field, FieldRef};
use parking_lot::Mutex;
use smallvec::smallvec;

use super::form::{ColumnForm, PageKernel};
use super::refusal;
use crate::column::{DeviceBuffer, DeviceColumn, DeviceId, Layout, Node};
use crate::compute::kernels::{Bits, ColumnInfo, Integers};
use crate::compute::{Compute, Job};
use crate::error::Result;

/// Jobs on several streams may write it at once, each its own rows. Each waits for its kernels before it
/// reports those rows, so the finished column needs no fence.
pub(crate) struct OutputColumn {
    field: FieldRef,
    form: ColumnForm,
    rows: usize,
    /// The items of all lists, or the bytes of all text.
    total: usize,
    /// A buffer that the form does not have is empty.
    values: DeviceBuffer,
    offsets: DeviceBuffer,
    bits: DeviceBuffer,
    validity: DeviceBuffer,
    list_validity: DeviceBuffer,
    written: Mutex<WrittenRows>,
}

#[derive(Default)]
struct WrittenRows {
    rows: usize,
    nulls: usize,
    null_lists: usize,
    payloads: Vec<DeviceBuffer>,
}

impl Compute {
    /// Allocates columns of forms that [can be placed](ColumnForm::can_be_placed).
    pub(crate) fn allocate_places(
        &self,
        rows: usize,
        columns: &[(FieldRef, ColumnForm)],
    ) -> Result<Vec<Arc<OutputColumn>>> {
        self.run([], |job| {
            let columns = columns.iter().map(|(field, form)| (field.clone(), *form, 0));
            let outputs = job.allocate_outputs(rows, columns)?;
            Ok(outputs.into_iter().map(Arc::new).collect())
        })
    }
}

impl Job<'_> {
    /// Allocates a column of this many rows for each field, with its form and its total.
    pub(super) fn allocate_outputs(
        &mut self,
        rows: usize,
        columns: impl Iterator<Item = (FieldRef, ColumnForm, usize)> + Clone,
    ) -> Result<Vec<OutputColumn>> {
        let mut lens = Vec::new();
        let mut bitmap_lens = Vec::new();
        for (field, form, total) in columns.clone() {
            let slots = form.slots(rows, total);
            lens.extend([
                slots.saturating_mul(form.width()),
                (rows + 1).saturating_mul(form.offset_width()),
            ]);
            let is_list = form.kernel() == PageKernel::Lists;
            let has_null_slots = match form {
                ColumnForm::Null => false,
                ColumnForm::List { .. } => item_of(&field).is_nullable(),
                _ => field.is_nullable() || item_of(&field).is_nullable(),
            };
            let bitmaps = [
                (form == ColumnForm::Bits, rows),
                (has_null_slots, slots),
                (is_list && field.is_nullable(), rows),
            ];
            bitmap_lens.extend(
                bitmaps.map(|(is_needed, bits)| if is_needed { bits.div_ceil(8) } else { 0 }),
            );
        }
        // Most bitmaps turn out to mark no null, and are dropped. So they share no memory with values.
        let buffers = self.allocate_together(&lens, false)?;
        let bitmaps = self.allocate_together(&bitmap_lens, true)?;
        let output = |(index, (field, form, total)): (usize, _)| OutputColumn {
            field,
            form,
            rows,
            total,
            values: buffers[2 * index].clone(),
            offsets: buffers[2 * index + 1].clone(),
            bits: bitmaps[3 * index].clone(),
            validity: bitmaps[3 * index + 1].clone(),
            list_validity: bitmaps[3 * index + 2].clone(),
            written: Mutex::default(),
        };
        Ok(columns.enumerate().map(output).collect())
    }
}

/// Returns a list's item, or any other field itself.
fn item_of(field: &Field) -> &Field {
    match Layout::of(field.data_type()) {
        Some(Layout::List(item, _) | Layout::FixedList(item, _)) => item,
        _ => field,
    }
}

impl OutputColumn {
    /// Lets a job write some rows, and returns where they go. The column keeps their payload.
    pub(super) fn open(
        &self,
        job: &mut Job<'_>,
        first_row: usize,
        rows: usize,
        payload: DeviceBuffer,
    ) -> Result<ColumnInfo> {
        assert!(first_row + rows <= self.rows, "a batch outgrew its column");
        for buffer in [&self.values, &self.offsets, &self.bits, &self.validity, &self.list_validity]
        {
            job.share_for_writing(buffer)?;
        }
        let first_slot = self.form.slots(first_row, 0);
        let bits_from = |bitmap: &DeviceBuffer, first| {
            if bitmap.is_empty() { Bits::ALL } else { Bits::of(bitmap, first) }
        };
        let mut written = self.written.lock();
        let info = ColumnInfo {
            rows: rows as u64,
            total: self.total as u64,
            values: self.values.address() + (first_slot * self.form.width()) as u64,
            bits: bits_from(&self.bits, first_row),
            validity: bits_from(&self.validity, first_slot),
            list_validity: bits_from(&self.list_validity, first_row),
            offsets: Integers::signed(self.offsets.address(), self.form.offset_width()),
            payload: payload.address(),
            payload_index: written.payloads.len() as u64,
            ..self.form.info()
        };
        written.payloads.extend(Some(payload).filter(|payload| !payload.is_empty()));
        Ok(info)
    }

    /// Records that kernels have written some rows, and have refused no page.
    pub(super) fn add_rows(&self, rows: usize, nulls: usize, null_lists: usize) {
        let mut written = self.written.lock();
        written.rows += rows;
        written.nulls += nulls;
        written.null_lists += null_lists;
    }

    /// Makes the column, once all its rows are written. One of categories takes the dictionary of `categories`.
    pub(crate) fn finish(
        &self,
        device: DeviceId,
        categories: Option<&DeviceColumn>,
    ) -> Result<DeviceColumn> {
        let written = self.written.lock();
        if written.rows != self.rows {
            return Err(refusal("a column has rows that no batch wrote"));
        }
        let column = |field: &Field, len, nulls, bitmap: &DeviceBuffer, buffers, children| {
            if nulls > 0 && bitmap.is_empty() {
                return Err(refusal("a column has nulls that its field does not allow"));
            }
            let validity = (nulls > 0).then(|| bitmap.clone());
            let node = Node {
                null_count: Some(nulls),
                validity,
                buffers,
                children,
                ..Node::bare(field.data_type().clone(), len)
            };
            // SAFETY: the kernels have written every row, counted the nulls, and checked each offset, key and
            // string.
            Ok(unsafe { DeviceColumn::new(node, device, true) })
        };
        let mut payloads = written.payloads.iter().cloned();
        let buffers = match self.form {
            ColumnForm::Null => smallvec![],
            ColumnForm::Bits => smallvec![self.bits.clone()],
            ColumnForm::Text { .. } => {
                smallvec![self.offsets.clone(), payloads.next().unwrap_or(DeviceBuffer::EMPTY)]
            }
            _ => [self.values.clone()].into_iter().chain(payloads).collect(),
        };
        let dictionary = categories.map(|keys| keys.children().to_vec()).unwrap_or_default();
        let slots = self.form.slots(self.rows, self.total);
        let values = column(
            item_of(&self.field),
            slots,
            written.nulls,
            &self.validity,
            buffers,
            dictionary,
        )?;
        let buffers = match self.form {
            ColumnForm::List { .. } => smallvec![self.offsets.clone()],
            ColumnForm::FixedList { .. } => smallvec![],
            _ => return Ok(values),
        };
        column(
            &self.field,
            self.rows,
            written.null_lists,
            &self.list_validity,
            buffers,
            vec![values],
        )
    }
}
