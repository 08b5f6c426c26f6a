//! Which columns the device decodes, in batches of which size, and how much of Snappy the cores take.

use std::sync::Arc;
use std::time::Duration;

use crate::compute::Compute;
use crate::compute::pages::{ColumnForm, OutputColumn, PageTables};
use crate::error::{Error, Result};
use crate::io::{Dataset, Decoder};
use crate::tuning::pages::{
    BYTES_PER_PATIENT_NANO, CORE_SHARE_STEP, CORES_ALONE_BYTES, FEWEST_WHOLE_BATCHES,
    LARGEST_UNCUT_BYTES, LONG_PAGE_BYTES, MAX_OVERSHOOT, MAX_WORK_FACTOR, MIN_DEVICE_BATCH,
    MIN_DEVICE_BYTES, PATIENCE, SCRATCH_FACTOR, WHOLE_BATCH_BYTES, WHOLE_PREFETCH,
};

/// What one load leaves to the device. Its lists have an item for each of the dataset's columns.
#[derive(Clone)]
pub(in crate::io) struct DeviceDecoding {
    pub(in crate::io) forms: Vec<Option<ColumnForm>>,
    /// The columns that all the batches fill together. No batch has those.
    pub(in crate::io) places: Vec<Option<Arc<OutputColumn>>>,
    /// Whether the device is to decode even where that is slower.
    is_forced: bool,
    pub(super) core_share: CoreShare,
    /// The least bytes that its columns take.
    bytes: usize,
    /// One block would still be at a longer page when the cores had decoded the whole dataset.
    longest_page: usize,
}

impl DeviceDecoding {
    /// Returns `None` if the host is to decode everything. It may wait a moment to see a kernel start.
    pub(in crate::io) fn choose(
        compute: &Compute,
        dataset: &Dataset,
        decoder: Decoder,
        batch_bytes: usize,
    ) -> Result<Option<Self>> {
        let engine = &compute.engine;
        let fields = dataset.schema.fields().iter().zip(&dataset.has_pages);
        let forms: Vec<_> =
            fields.map(|(field, &can)| ColumnForm::of(field.data_type()).filter(|_| can)).collect();
        let rows = dataset.rows.unwrap_or(0);
        if decoder == Decoder::Host
            || rows == 0
            || forms.iter().flatten().all(|&it| it == ColumnForm::Null)
        {
            return Ok(None);
        }
        let sizes =
            dataset.least_bytes_as(&dataset.schema).zip(&forms).filter(|(_, form)| form.is_some());
        let bytes = sizes.map(|(bytes, _)| bytes).fold(0, usize::saturating_add);
        let is_forced = decoder == Decoder::Device || engine.tuning.always_decodes_pages;
        let bytes = bytes.max(dataset.page_bytes);
        let pays = engine.driver().info().is_gpu()
            && bytes >= MIN_DEVICE_BYTES
            && batch_bytes >= bytes.min(MIN_DEVICE_BATCH);
        let patience = Duration::from_nanos((bytes / BYTES_PER_PATIENT_NANO) as u64)
            .clamp(PATIENCE.0, PATIENCE.1);
        // The copy engine passes the application's long kernels, and ours would wait for them.
        if !(is_forced || pays && compute.kernels_run_within(patience)?) {
            return Ok(None);
        }
        // A device that was asked for decompresses too, unless it falls behind.
        let is_small =
            decoder == Decoder::Auto && dataset.page_bytes / engine.threads <= CORES_ALONE_BYTES;
        let longest_page = LONG_PAGE_BYTES.max(dataset.page_bytes / (2 * engine.threads));
        let core_share = CoreShare(if is_small { 1.0 } else { 0.0 });
        Ok(Some(Self {
            places: vec![None; forms.len()],
            forms,
            is_forced,
            core_share,
            bytes,
            longest_page,
        }))
    }

    /// Returns whether the host would be faster at a batch that is expected to have `batch_bytes`.
    pub(super) fn is_better_on_host(&self, tables: &PageTables, batch_bytes: usize) -> bool {
        !self.is_forced
            && (tables.work() / MAX_WORK_FACTOR > batch_bytes
                || tables.longest_page() > self.longest_page)
    }

    /// Returns the most bytes that such a batch's text and items may measure.
    pub(super) fn most_measured(&self, batch_bytes: usize) -> usize {
        if self.is_forced { usize::MAX } else { batch_bytes.saturating_mul(MAX_OVERSHOOT) }
    }

    /// Returns the decoded bytes that a whole load gathers into a batch, and the most that it leaves uncut. Cutting
    /// a row group sends its dictionaries and the pages at the cut twice. `room` is the memory that is to spare.
    pub(in crate::io) fn whole_batch_bytes(&self, room: usize) -> (usize, usize) {
        let uncut = (room / ((WHOLE_PREFETCH + 1) * SCRATCH_FACTOR)).clamp(1, LARGEST_UNCUT_BYTES);
        let (least, most) = WHOLE_BATCH_BYTES;
        ((self.bytes / FEWEST_WHOLE_BATCHES).clamp(least, most).min(uncut), uncut)
    }
}

/// Returns whether the host's decoder should have the rows on which a load with the device's has failed.
pub(in crate::io) fn is_worth_another_try(error: &Error) -> bool {
    !matches!(
        error,
        Error::Cancelled | Error::DeviceLost { .. } | Error::Forked | Error::LossyCast { .. }
    )
}

/// The share of Snappy's pages that the cores decompress. They have the files to read, and the pages cross the
/// link shorter if they leave them. So they take some only while the GPU is what they wait for.
#[derive(Clone, Copy, Default)]
pub(super) struct CoreShare(pub(super) f64);

impl CoreShare {
    /// Moves the share as a batch starts. `on_the_link` earlier ones are being staged or sent, and `on_the_device`
    /// are being decoded, of the `window` that may be under way with this one.
    pub(super) fn adapt(&mut self, on_the_link: usize, on_the_device: usize, window: usize) {
        let is_gpu_behind = on_the_link == 0 && on_the_device >= (window - 1).max(1);
        self.0 = (self.0 + if is_gpu_behind { CORE_SHARE_STEP } else { -CORE_SHARE_STEP })
            .clamp(0.0, 1.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compute::pages::{PageEncoding, PageShape, SentPage, ValueConversion, ValueFormat};

    #[test]
    fn only_by_default_does_the_host_get_pages_that_are_long_or_far_larger_than_a_batch() {
        let (rows, len) = (1000, 8000);
        let mut tables = PageTables::new(rows).unwrap();
        tables.add_column(ColumnForm::Fixed { width: 8 });
        let format = ValueFormat {
            item_level: 0,
            max_level: 0,
            width: 8,
            conversion: ValueConversion::INTEGER,
            time_step: 0,
            is_gregorian: 0,
        };
        tables.add_chunk(format, 0..rows, 0, 0..0).unwrap();
        let encoding = PageEncoding::PLAIN;
        let shape =
            PageShape { len, encoding, values: rows, rows, repetition_len: 0, definition_len: 0 };
        tables.add_page(shape, SentPage::Decompressed { start: 0 }).unwrap();

        let decoding = |is_forced, longest_page| DeviceDecoding {
            forms: Vec::new(),
            places: Vec::new(),
            is_forced,
            core_share: CoreShare::default(),
            bytes: len,
            longest_page,
        };
        assert!(!decoding(false, len).is_better_on_host(&tables, len));
        assert!(decoding(false, len - 1).is_better_on_host(&tables, len));
        assert!(decoding(false, len).is_better_on_host(&tables, len / 5));
        assert!(!decoding(true, 1).is_better_on_host(&tables, 1));
        assert_eq!(decoding(false, len).most_measured(len), 2 * len);
        assert_eq!(decoding(true, len).most_measured(len), usize::MAX);
    }

    #[test]
    fn the_cores_take_more_only_while_they_wait_for_the_gpu() {
        let after = |steps: &[(usize, (usize, usize))]| {
            let mut share = CoreShare::default();
            for &(times, (on_the_link, on_the_device)) in steps {
                for _ in 0..times {
                    share.adapt(on_the_link, on_the_device, 6);
                }
            }
            share.0
        };
        let (gpu_behind, link_behind, reader_behind) = ((0, 5), (1, 4), (0, 2));
        assert_eq!(after(&[(2, gpu_behind)]), 2.0 * CORE_SHARE_STEP);
        assert_eq!(after(&[(100, gpu_behind)]), 1.0);
        assert_eq!(after(&[(100, gpu_behind), (1, link_behind)]), 1.0 - CORE_SHARE_STEP);
        assert_eq!(after(&[(100, gpu_behind), (100, reader_behind)]), 0.0);
    }
}
