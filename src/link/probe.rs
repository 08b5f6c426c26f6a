//! Finds out, before a transfer starts, which of its bytes are worth packing.
//!
//! An extent is judged in ranges of a few chunks, by a few sampled blocks of each. So a column that does
//! not shrink costs only its samples, and one that changes along its length is packed where it can be.
//!
//! A kernel samples the buffers on the device, and also shows whether kernels start promptly. Nobody
//! waits long for it: if it is late, the transfer goes raw.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::packable::PackableRange;
use super::packing;
use super::ring::{RingShape, Slot};
use super::{LinkContext, spin};
use crate::codec::{self, CELL, Piece, Sample, Shape};
use crate::completion::{DrainOnDrop, Fence};
use crate::driver::{Access, Direction, Driver, Stream};
use crate::error::Result;
use crate::memory::DeviceBlock;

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

    /// Returns the length of the shortest buffer that is worth packing.
    pub(crate) fn shortest_buffer(&self) -> usize {
        self.context.tuning.packed_buffer
    }

    /// Returns the ranges that are worth packing of an extent on the host. `packed_len` packs the block that
    /// starts at a position, and returns its length.
    pub(crate) fn sample_host(
        &self,
        pieces: &[Piece],
        packed_len: impl Fn(usize, Shape) -> usize,
    ) -> Vec<PackableRange> {
        let tuning = &self.context.tuning;
        let mut ranges = self.ranges(pieces, Direction::Upload);
        ranges.retain_mut(|range| {
            let samples = range.samples(tuning);
            let lens: Vec<_> = samples.map(|(at, shape)| packed_len(at.offset, shape)).collect();
            range.judge(&lens, tuning)
        });
        ranges
    }

    /// Returns the ranges that are worth packing of each extent on the device. There are none if the GPU is
    /// too busy to answer.
    ///
    /// # Safety
    /// Each piece must lie within one of the blocks, which no queued work may write.
    pub(crate) unsafe fn sample_device(
        &self,
        extents: &[Vec<Piece>],
        blocks: &[&DeviceBlock],
        transfer_bytes: usize,
    ) -> Result<Vec<Vec<PackableRange>>> {
        let tuning = &self.context.tuning;
        let mut packable: Vec<_> =
            extents.iter().map(|pieces| self.ranges(pieces, Direction::Download)).collect();
        let samples = packable.iter().flatten().flat_map(|range| range.samples(tuning));
        let samples: Vec<_> =
            samples.map(|(at, shape)| Sample { address: at.device, shape }).collect();
        if samples.is_empty() {
            return Ok(packable);
        }
        // SAFETY: each sample is a whole block of a piece, for which the caller vouches.
        let lens = unsafe { self.measure(&samples, blocks, transfer_bytes)? }.unwrap_or_default();
        let mut lens = &lens[..];
        for ranges in &mut packable {
            ranges.retain_mut(|range| {
                let own = lens.split_off(..range.samples(tuning).count());
                own.is_some_and(|own| range.judge(own, tuning))
            });
        }
        Ok(packable)
    }

    /// Whether a kernel would start promptly. An upload asks first, because it must wait for each
    /// packed chunk's kernel once that is launched.
    pub(crate) fn gpu_is_responsive(&self, transfer_bytes: usize) -> Result<bool> {
        // SAFETY: there are no samples to read.
        Ok(unsafe { self.measure(&[], &[], transfer_bytes)? }.is_some())
    }

    fn ranges(&self, pieces: &[Piece], direction: Direction) -> Vec<PackableRange> {
        let tuning = &self.context.tuning;
        let slot_cells = |direction| self.ring.slot_len(direction) / CELL;
        let range_cells = tuning.sampled_chunks * slot_cells(Direction::Download);
        PackableRange::find(pieces, range_cells, slot_cells(direction), tuning)
    }

    /// Returns each sample's packed length, or `None` if the GPU does not answer in time.
    ///
    /// # Safety
    /// Each sample must lie within one of the blocks, which no queued work may write.
    unsafe fn measure(
        &self,
        samples: &[Sample],
        blocks: &[&DeviceBlock],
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
            let memory = blocks.iter().map(|block| block.address()..block.end());
            // SAFETY: the caller vouches for the samples, which are in the slot. The kernel is waited
            // for, drained, or left as a fence on the slot and the blocks.
            unsafe { codec::enqueue_measurement(address, count, memory, &**driver, &self.stream)? };
            for block in blocks {
                driver.note_use(block.address(), Access::Read, &self.stream);
            }
            let end = Fence::record(driver, &self.stream)?;
            let is_in_time = self.spin_until(&end, timeout)?;
            drain.disarm();

            if !is_in_time {
                for block in blocks {
                    block.read_until(&end);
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
