//! Giving new views a payload of their own.

use super::Job;
use super::job::Contents;
use super::kernels::{Bits, FaultWord, Integers, MeasureViews, RepointViews, SearchQuery};
use super::ranges::MeasuredRanges;
use crate::column::DeviceBuffer;
use crate::error::Result;

/// Views that a job has made, and that still point into its inputs.
pub(super) struct NewViews<'a> {
    pub(super) views: DeviceBuffer,
    pub(super) validity: Option<&'a DeviceBuffer>,
    pub(super) payload: &'a [DeviceBuffer],
    pub(super) trusted: bool,
}

/// Lists each buffer's address and length, which is how kernels find what a view points to.
pub(super) fn payload_words(payload: &[DeviceBuffer]) -> impl Iterator<Item = u64> {
    payload.iter().flat_map(|bytes| [bytes.address(), bytes.len() as u64])
}

impl Job<'_> {
    /// Queues the writing of each buffer's address and length to scratch.
    pub(super) fn store_payload(&mut self, payload: &[DeviceBuffer]) -> Result<DeviceBuffer> {
        self.store(&payload_words(payload).collect::<Vec<_>>())
    }

    /// Waits for what each view reaches in the payload, and clears the null ones that reach any.
    ///
    /// # Safety
    /// The job must hold all of these. Unless every row is valid, it must have allocated the views.
    pub(super) unsafe fn measure_views(
        &mut self,
        views: &DeviceBuffer,
        validity: Bits,
        payload: &[DeviceBuffer],
        fault: FaultWord,
    ) -> Result<MeasuredRanges> {
        let table = self.store_payload(payload)?;
        let measure = |ranges| MeasureViews {
            views: views.address(),
            validity,
            payload: table.address(),
            buffers: payload.len() as u64,
            ranges,
            fault,
        };
        // SAFETY: the caller's promise, and the kernel keeps within the table's buffers.
        unsafe { self.measure(views.len() / 16, measure) }
    }

    /// Copies what the views reach if that is at most one part in `divisor` of their payload, and
    /// otherwise shares the payload. So views that repeat one long value never enlarge it.
    ///
    /// # Safety
    /// The job must have allocated the views and queued their writing, and hold the rest.
    pub(super) unsafe fn settle_payload(
        &mut self,
        new: NewViews<'_>,
        divisor: usize,
        name: &str,
    ) -> Result<Contents> {
        let NewViews { views, validity, payload, trusted } = new;
        let with_payload = |payload: Vec<DeviceBuffer>| {
            ([views.clone()].into_iter().chain(payload).collect(), vec![])
        };
        if payload.is_empty() || views.is_empty() {
            return Ok(with_payload(vec![]));
        }
        let validity = validity.map_or(Bits::ALL, |bits| Bits::of(bits, 0));
        let fault = self.check_bounds(trusted, name)?;
        // SAFETY: the caller's promise.
        let measured = unsafe { self.measure_views(&views, validity, payload, fault)? };
        if measured.total > payload.iter().map(DeviceBuffer::len).sum::<usize>() / divisor {
            return Ok(with_payload(payload.to_vec()));
        }
        if measured.total == 0 {
            return Ok(with_payload(vec![]));
        }

        let ranges = measured.ranges();
        let span = self.engine.tuning.payload_span;
        let sorted = Integers::new(ranges.lens, 8, false);
        let first_from =
            |position| SearchQuery { sorted, len: ranges.rows + 1, target: position as u64 - 1 };
        let queries: Vec<SearchQuery> =
            (span..measured.total).step_by(span).map(first_from).collect();
        // SAFETY: the positions are the job's scratch.
        let later = unsafe { self.search(&queries)? }.into_iter().map(|(_, start)| start as u64);
        let edges: Vec<u64> = [0].into_iter().chain(later).chain([measured.total as u64]).collect();
        let starts = self.store(&edges)?;
        let views = views.address();
        let buffer_starts = starts.address();
        let buffer_span = span as u64;
        // SAFETY: each span below the total has a start, which is a row's position, and the measured
        // starts are addresses in the payload.
        unsafe {
            self.launch(RepointViews { ranges, views, buffer_starts, buffer_span })?;
            let buffer =
                |edge: &[u64]| self.reached_bytes(&measured, edge[0] as usize..edge[1] as usize, 0);
            edges.windows(2).map(buffer).collect::<Result<_>>().map(with_payload)
        }
    }
}
