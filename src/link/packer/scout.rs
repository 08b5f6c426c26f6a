//! A kernel that goes ahead of a transfer, and that nobody has to wait for.

use std::hint;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::codec::{self, Sample};
use crate::completion::Fence;
use crate::driver::{Access, Stream};
use crate::error::Result;
use crate::link::ring::Slot;
use crate::link::sender::Equipment;
use crate::memory::DeviceBlock;

pub(super) struct Scout {
    equipment: Equipment,
    stream: Stream,
    slot: Slot,
    /// The launch that was given up on. Until it is done, the slot is its own.
    overdue: Option<Arc<Fence>>,
}

impl Scout {
    pub(super) fn new(equipment: &Equipment, slot: Slot) -> Result<Self> {
        let stream = Stream::urgent(&equipment.driver)?;
        Ok(Self { equipment: equipment.clone(), stream, slot, overdue: None })
    }

    /// Each sample's packed length, or `None` if the GPU does not tell in time.
    ///
    /// # Safety
    /// Each sample must lie within one of `blocks`, which no queued work may write.
    pub(super) unsafe fn measure<'a>(
        &mut self,
        samples: &[Sample],
        blocks: impl Iterator<Item = &'a DeviceBlock> + Clone,
        patience: Duration,
    ) -> Result<Option<Vec<usize>>> {
        let is_free = self.overdue.as_ref().map_or(Ok(true), |launch| launch.has_passed())?;
        if !is_free || self.equipment.gpu_rest.is_on() {
            return Ok(None);
        }
        self.overdue = None;
        let mut lens = Vec::with_capacity(samples.len());
        loop {
            let places = self.slot.bytes().as_chunks_mut().0;
            let count = places.len().min(samples.len() - lens.len());
            samples[lens.len()..].iter().zip(places).for_each(|(sample, to)| sample.write(to));
            let Equipment { driver, health, .. } = &self.equipment;
            // SAFETY: the caller's promise. The kernel is waited for, drained, or left as a fence.
            let overdue = unsafe { self.launch(count, blocks.clone(), patience) }
                .inspect_err(|_| health.drain(&**driver, &self.stream))?;
            if let Some(launch) = overdue {
                blocks.for_each(|block| block.read_until(&launch));
                self.equipment.gpu_rest.note_delay(patience);
                self.overdue = Some(launch);
                return Ok(None);
            }
            lens.extend(self.slot.bytes().as_chunks().0[..count].iter().map(Sample::packed_len));
            if lens.len() == samples.len() {
                return Ok(Some(lens));
            }
        }
    }

    /// Gives the launch if it is not done in time.
    unsafe fn launch<'a>(
        &self,
        count: usize,
        blocks: impl Iterator<Item = &'a DeviceBlock> + Clone,
        patience: Duration,
    ) -> Result<Option<Arc<Fence>>> {
        let driver = &self.equipment.driver;
        let samples = self.slot.address_for(count * Sample::BYTES);
        let memory = blocks.clone().map(|block| block.address()..block.end());
        // SAFETY: as for `measure`, which has filled the slot.
        unsafe { codec::enqueue_measurement(samples, count, memory, &**driver, &self.stream)? };
        blocks.for_each(|block| driver.note_use(block.address(), Access::Read, &self.stream));
        let (launch, started) = (Fence::record(driver, &self.stream)?, Instant::now());
        loop {
            // The clock first: the question itself can stall.
            let is_late = started.elapsed() > patience;
            match launch.has_passed()? {
                true => return Ok(None),
                false if is_late => return Ok(Some(launch)),
                false => (0..64).for_each(|_| hint::spin_loop()),
            }
        }
    }
}

impl Drop for Scout {
    fn drop(&mut self) {
        if self.overdue.is_some() {
            self.equipment.health.drain(&*self.equipment.driver, &self.stream);
        }
    }
}
