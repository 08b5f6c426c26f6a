//! Tools for testing code that uses a [`Device`](crate::Device), with or without a GPU.

use std::time::Duration;

use crate::codec::{BLOCK, CELL};
pub use crate::driver::strict::{Call, CopiesHeld, Fault, Resources, Strict};
#[doc(hidden)]
pub use crate::tuning::Eagerness;
use crate::tuning::Tuning;

use crate::{DeviceBuffer, Result};

impl Strict {
    /// Copies a buffer's bytes and its padding to a new vector, and blocks until they are there.
    /// The copy is neither counted nor failed, though a wait for a kernel that writes the buffer is.
    ///
    /// # Errors
    /// [`WrongDevice`](crate::Error::WrongDevice) for a buffer of a device that this does not wrap.
    pub fn read(&self, buffer: &DeviceBuffer) -> Result<Vec<u8>> {
        buffer.unfinished_write().map_or(Ok(()), |write| write.wait())?;
        let memory = buffer.window(0..buffer.len()).with_padding();
        // SAFETY: the borrow keeps the buffer and its padding alive, and nothing writes it any more.
        unsafe { self.read_range(memory.start, (memory.end - memory.start) as usize) }
    }
}

impl Tuning {
    /// Returns thresholds so low that a few kilobytes take every path of a large transfer.
    pub(crate) fn miniature() -> Self {
        Self {
            large_buffer: 256,
            shared_extent: 1024,
            early_send_bytes: 512,
            direct_chunk: 512,
            split_len: [128, 256],
            slot: [256; 2],
            kept_dictionary: 64,
            payload_span: 256,
            always_decodes_pages: true,
            fixed_core_share: Some(0.5),
            ..Self::standard()
        }
    }

    /// Returns thresholds at which a few blocks are packed.
    pub(crate) fn miniature_packing(eagerness: Eagerness) -> Self {
        Self {
            large_buffer: 4 * BLOCK,
            shared_extent: 12 * BLOCK,
            packed_buffer: BLOCK,
            carried_plain: 2 * BLOCK,
            team_slots: 0,
            direct_chunk: 8 * BLOCK,
            split_len: [BLOCK, 2 * BLOCK],
            slot: [3 * CELL + 128, 4 * CELL],
            packed_transfer: 0,
            packing_slot: CELL,
            eagerness,
            ..Self::standard()
        }
    }

    /// Returns those thresholds with a team lane of this many slots, which takes every transfer that it can.
    pub(crate) fn miniature_team(eagerness: Eagerness, team_slots: usize) -> Self {
        let patience = Duration::from_millis(200);
        Self {
            team_slots,
            min_team_transfer: 1,
            min_task_cells: 1,
            max_task_cells: [3, 2],
            tasks_per_transfer: 20,
            bytes_per_worker: BLOCK,
            min_launch_cells: 2,
            packed_team_transfer: [2 * BLOCK; 2],
            // The host device's kernels are threads, which a busy machine keeps waiting.
            trial_timeout: patience,
            min_probe_timeout: patience,
            max_probe_timeout: patience,
            late_kernel: patience,
            core_backoff: Duration::ZERO,
            ..Self::miniature_packing(eagerness)
        }
    }
}
