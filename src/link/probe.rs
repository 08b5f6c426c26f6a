//! Finds out, before a transfer starts, which of its bytes are worth packing.
//!
//! A buffer is judged in ranges of a few chunks, by two sampled blocks of each. So a column that does
//! not shrink costs only its samples, and one that changes along its length is packed where it can be.
//!
//! A kernel samples the buffers on the device, and also shows whether kernels start promptly. Nobody
//! waits long for it: if it is late, the transfer goes raw.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::packing::{self, PackableRange, sample_starts};
use super::ring::{RingShape, Slot};
use super::{LinkContext, spin};
use crate::codec::{self, BLOCK, CELL, Sample, Shape};
use crate::completion::{DrainOnDrop, Fence};
use crate::driver::{Access, Direction, Driver, Stream};
use crate::error::Result;
use crate::memory::DeviceBlock;
use crate::system::cut;

/// A buffer on the device that might shrink. No queued work may write it.
pub(crate) struct PackingCandidate<'a> {
    pub(crate) block: &'a DeviceBlock,
    pub(crate) device: Range<u64>,
    pub(crate) shape: Shape,
}

pub(crate) struct Probe {
    context: Arc<LinkContext>,
    ring: RingShape,
    stream: Stream,
    /// The slot that the kernel reads and writes, and the end of a late kernel that may still use it.
    slot: Mutex<(Slot, Option<Arc<Fence>>)>,
}

impl Probe {
    /// Whether the packing kernels load, and can reach the ring that this slot is part of.
    pub(super) fn can_run(driver: &dyn Driver, slot: &Slot) -> bool {
        driver.is_mapped(slot.address_for(0)) && codec::load_kernels(driver).is_ok()
    }

    pub(super) fn new(context: &Arc<LinkContext>, ring: RingShape, slot: Slot) -> Result<Self> {
        let stream = Stream::urgent(&context.driver)?;
        Ok(Self { context: context.clone(), ring, stream, slot: Mutex::new((slot, None)) })
    }

    /// Returns the length of the shortest buffer that is worth sampling.
    pub(crate) fn shortest_buffer(&self) -> usize {
        self.context.tuning.large_buffer
    }

    /// Returns the packable ranges of a buffer on the host. `packed_len` packs the block that starts at
    /// a position, and returns its length.
    pub(crate) fn sample_host(
        &self,
        len: usize,
        shape: Shape,
        packed_len: impl Fn(usize) -> usize,
    ) -> Vec<PackableRange> {
        let chunk_len = self.chunk_len(Direction::Upload);
        let packable = self.ranges(len).filter_map(|bytes| {
            let lens = sample_starts(&bytes).into_iter().map(&packed_len);
            PackableRange::from_samples(bytes, shape, lens, chunk_len, &self.context.tuning)
        });
        packable.collect()
    }

    /// Returns the packable ranges of each candidate, or an empty list if the GPU is too busy to answer.
    pub(crate) fn sample_device(
        &self,
        candidates: &[PackingCandidate<'_>],
        transfer_bytes: usize,
    ) -> Result<Vec<Vec<PackableRange>>> {
        let mut samples = Vec::new();
        for candidate in candidates {
            for start in self.ranges_of(candidate).flat_map(|bytes| sample_starts(&bytes)) {
                let address = candidate.device.start + start as u64;
                samples.push(Sample { address, shape: candidate.shape });
            }
        }
        if samples.is_empty() {
            return Ok(Vec::new());
        }
        // SAFETY: each sample is a whole block within its candidate, whose writers are done.
        let Some(lens) = (unsafe { self.measure(&samples, candidates, transfer_bytes)? }) else {
            return Ok(Vec::new());
        };

        let tuning = &self.context.tuning;
        let chunk_len = self.chunk_len(Direction::Download);
        let mut pairs = lens.as_chunks::<2>().0.iter();
        let mut packable = Vec::with_capacity(candidates.len());
        for candidate in candidates {
            let ranges = self.ranges_of(candidate).zip(&mut pairs).filter_map(|(bytes, &lens)| {
                PackableRange::from_samples(bytes, candidate.shape, lens, chunk_len, tuning)
            });
            packable.push(ranges.collect());
        }
        Ok(packable)
    }

    /// Whether a kernel would start promptly. An upload asks first, because it must wait for each
    /// packed chunk's kernel once that is launched.
    pub(crate) fn gpu_is_responsive(&self, transfer_bytes: usize) -> Result<bool> {
        // SAFETY: there are no samples to read.
        Ok(unsafe { self.measure(&[], &[], transfer_bytes)? }.is_some())
    }

    /// Cuts a buffer's whole blocks into the ranges that are sampled separately.
    fn ranges(&self, len: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let range_len = self.context.tuning.sampled_chunks * self.chunk_len(Direction::Download);
        cut(0..len - len % BLOCK, range_len)
    }

    fn ranges_of(&self, candidate: &PackingCandidate<'_>) -> impl Iterator<Item = Range<usize>> {
        self.ranges((candidate.device.end - candidate.device.start) as usize)
    }

    /// Returns the raw length of a packed chunk, which has a block for each cell of a slot.
    fn chunk_len(&self, direction: Direction) -> usize {
        self.ring.slot_len(direction) / CELL * BLOCK
    }

    /// Returns each sample's packed length, or `None` if the GPU does not answer in time.
    ///
    /// # Safety
    /// Each sample must lie within one of the candidates, which no queued work may write.
    unsafe fn measure(
        &self,
        samples: &[Sample],
        candidates: &[PackingCandidate<'_>],
        transfer_bytes: usize,
    ) -> Result<Option<Vec<usize>>> {
        let LinkContext { driver, health, tuning, .. } = &*self.context;
        let (slot, late_kernel) = &mut *self.slot.lock();
        let slot_is_free = late_kernel.as_ref().map_or(Ok(true), |end| end.has_passed())?;
        if !slot_is_free || self.context.gpu_is_backed_off(Instant::now()) {
            return Ok(None);
        }
        *late_kernel = None;

        let timeout = packing::probe_timeout(transfer_bytes, tuning);
        let mut lens = Vec::with_capacity(samples.len());
        // Each launch measures as many samples as fit the slot. One runs even if there are none.
        loop {
            let places = slot.bytes().as_chunks_mut().0;
            let count = places.len().min(samples.len() - lens.len());
            for (sample, place) in samples[lens.len()..].iter().zip(places) {
                sample.write(place);
            }

            let drain = DrainOnDrop::new(health, &**driver, &self.stream);
            let address = slot.address_for(count * Sample::BYTES);
            let memory = candidates.iter().map(|it| it.block.address()..it.block.end());
            // SAFETY: the caller vouches for the samples, which are in the slot. The kernel is waited
            // for, drained, or left as a fence on the slot and the candidates.
            unsafe { codec::enqueue_measurement(address, count, memory, &**driver, &self.stream)? };
            for candidate in candidates {
                driver.note_use(candidate.block.address(), Access::Read, &self.stream);
            }
            let end = Fence::record(driver, &self.stream)?;
            let is_in_time = self.spin_until(&end, timeout)?;
            drain.disarm();

            if !is_in_time {
                for candidate in candidates {
                    candidate.block.read_until(&end);
                }
                self.context.note_late_kernel(timeout);
                *late_kernel = Some(end);
                return Ok(None);
            }
            lens.extend(slot.bytes().as_chunks().0[..count].iter().map(Sample::packed_len));
            if lens.len() == samples.len() {
                return Ok(Some(lens));
            }
        }
    }

    /// Returns whether the fence passes within the timeout.
    fn spin_until(&self, fence: &Fence, timeout: Duration) -> Result<bool> {
        let started = Instant::now();
        loop {
            // The clock is read first, since a query that stalls must not make the kernel look late.
            let is_late = started.elapsed() > timeout;
            if fence.has_passed()? {
                return Ok(true);
            }
            if is_late {
                return Ok(false);
            }
            spin(self.context.tuning.probe_spins);
        }
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let (_, late_kernel) = self.slot.get_mut();
        if late_kernel.is_some() {
            self.context.health.drain(&*self.context.driver, &self.stream);
        }
    }
}
