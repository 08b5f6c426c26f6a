//! Choosing rows of short text. All columns are measured before one wait, and need no scratch space for each row.

use smallvec::{SmallVec, smallvec};

use super::Job;
use super::job::Contents;
use super::kernels::{Bits, ChosenText, CopyText, Integers, MeasureText};
use super::ranges::max_signed;
use super::take::ChosenRows;
use crate::column::{DeviceBuffer, DeviceColumn, Layout};
use crate::error::Result;
use crate::tuning::MAX_TEXT_TILE_BYTES;

/// A column whose chosen rows are being measured.
pub(super) struct MeasuredText {
    text: ChosenText,
    _memory: [DeviceBuffer; 2],
}

/// Returns whether a column has rows, and those point to bytes.
pub(super) fn has_payload(column: &DeviceColumn) -> bool {
    matches!(column.layout(), Layout::Bytes(_) | Layout::Views)
        && column.buffers().len() > 1
        && !column.is_empty()
}

impl Job<'_> {
    /// Queues the measuring of a column that [has a payload](has_payload). `sizes` gets two words.
    ///
    /// # Safety
    /// As for [`Job::take`], and `sizes` must be two zeroed words of the job's scratch.
    pub(super) unsafe fn measure_text(
        &mut self,
        name: &str,
        column: &DeviceColumn,
        choice: &ChosenRows,
        sizes: u64,
    ) -> Result<MeasuredText> {
        let (rows, payload) = (column.window(0).address, &column.buffers()[1..]);
        let sums = self.scratch(choice.len().div_ceil(ChosenText::TILE_ROWS) + 1)?;
        let (offsets, views, bytes, limit) = match column.layout() {
            Layout::Bytes(width) => {
                (Integers::signed(rows, width), 0, payload[0].clone(), payload[0].len())
            }
            _ => (Integers::default(), rows, self.store_payload(payload)?, payload.len()),
        };
        let text = ChosenText {
            selection: choice.selection,
            validity: Bits::validity(column),
            offsets,
            views,
            payload: bytes.address(),
            limit: limit as u64,
            sums: sums.address(),
        };
        let fault = self.check_bounds(column.is_trusted(), name)?;
        // SAFETY: the caller's promise. The kernel checks where each row points, and each tile has a sum.
        unsafe {
            self.launch(MeasureText { text, sizes, fault })?;
            self.scan(&sums)?;
        }
        Ok(MeasuredText { text, _memory: [sums, bytes] })
    }

    /// Copies the measured rows, given their two sizes. It returns `None` if they are too long for one warp to copy a
    /// tile, or for one buffer.
    ///
    /// # Safety
    /// The sizes must be those that were measured of this column.
    pub(super) unsafe fn copy_text(
        &mut self,
        column: &DeviceColumn,
        measured: &MeasuredText,
        [total, longest]: [u64; 2],
    ) -> Result<Option<Contents>> {
        let (len, total, payload) =
            (measured.text.selection.len as usize, total as usize, &column.buffers()[1..]);
        let (rows_bytes, most, is_shared) = match column.layout() {
            Layout::Bytes(width) => ((len + 1) * width, max_signed(width), false),
            // Views that repeat one long value must never enlarge their payload.
            _ => (
                16 * len,
                self.engine.tuning.payload_span,
                total > payload.iter().map(DeviceBuffer::len).sum::<usize>() / 2,
            ),
        };
        if longest > MAX_TEXT_TILE_BYTES as u64 || total > most && !is_shared {
            return Ok(None);
        }
        let rows = self.allocate(rows_bytes)?;
        let bytes = self.allocate(if is_shared { 0 } else { total })?;
        // SAFETY: the caller's promise. Each row has its place, and a tile writes no more than its measured bytes.
        unsafe {
            self.launch(CopyText {
                text: measured.text,
                rows: rows.address(),
                bytes: bytes.address(),
            })?
        };
        let mut buffers: SmallVec<_> = smallvec![rows];
        match column.layout() {
            _ if is_shared => buffers.extend(payload.iter().cloned()),
            Layout::Views if total == 0 => {}
            _ => buffers.push(bytes),
        }
        Ok(Some((buffers, vec![])))
    }
}
