//! Deciding, before a transfer starts, which of its bytes are worth packing.
//!
//! A buffer is judged in *stretches* of a few chunks, by a sample of each. So a column that does not
//! shrink costs only its samples, and one that changes on the way is packed where it can be.

mod scout;

use std::mem;
use std::ops::Range;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::scout::Scout;
use super::ring::{RingShape, Slot};
use super::sender::Equipment;
use crate::codec::{self, BLOCK, CELL, Sample, Shape};
use crate::driver::Direction;
use crate::error::Result;
use crate::memory::DeviceBlock;
use crate::tuning::{Eagerness, Tuning};

/// Of a download's.
const CHUNKS_A_STRETCH: usize = 4;

/// A block that takes more than this is not worth the work.
const WORTHWHILE: usize = BLOCK * 7 / 10;

/// After the GPU has kept a kernel waiting, it is left alone for this many times as long. That
/// bounds what a busy GPU can cost.
const REST_PER_DELAY: u32 = 20;
const LONGEST_REST: Duration = Duration::from_secs(5);

pub(crate) struct Probe {
    scout: Mutex<Scout>,
    ring: RingShape,
    smallest_transfer: usize,
    shortest_buffer: usize,
    eagerness: Eagerness,
}

/// Some whole blocks of a buffer that are worth packing.
pub(crate) struct PackableRange {
    pub(crate) bytes: Range<usize>,
    pub(crate) shape: Shape,
    /// What a sample of it packs to.
    pub(crate) packed_len: usize,
    chunk_len: usize,
}

impl PackableRange {
    /// Cuts `0..len` into the chunks of these stretches, and whatever lies between them.
    pub(crate) fn partition(
        stretches: &[Self],
        len: usize,
    ) -> impl Iterator<Item = (Range<usize>, Option<&Self>)> {
        let mut done = 0;
        let parts = stretches.iter().flat_map(move |stretch| {
            let gap = mem::replace(&mut done, stretch.bytes.end)..stretch.bytes.start;
            let chunks = crate::system::cut(stretch.bytes.clone(), stretch.chunk_len);
            [(gap, None)].into_iter().chain(chunks.map(move |chunk| (chunk, Some(stretch))))
        });
        let rest = stretches.last().map_or(0, |last| last.bytes.end)..len;
        parts.chain([(rest, None)]).filter(|(range, _)| !range.is_empty())
    }
}

/// A buffer on the device that might shrink.
pub(crate) struct PackingCandidate<'a> {
    pub(crate) block: &'a DeviceBlock,
    pub(crate) device: Range<u64>,
    pub(crate) shape: Shape,
}

/// Until when no kernel is to be launched, because the application's own keep the GPU busy.
#[derive(Default)]
pub(crate) struct GpuRest(Mutex<Option<Instant>>);

impl GpuRest {
    pub(crate) fn note_delay(&self, delay: Duration) {
        let until = Instant::now() + (delay * REST_PER_DELAY).min(LONGEST_REST);
        let mut rest = self.0.lock();
        *rest = rest.max(Some(until));
    }

    pub(crate) fn is_on(&self) -> bool {
        self.0.lock().is_some_and(|until| Instant::now() < until)
    }
}

impl Probe {
    /// Whether the kernels load, and can reach the ring, of which this is a slot.
    pub(crate) fn is_possible(equipment: &Equipment, slot: &Slot) -> bool {
        let driver = &*equipment.driver;
        driver.is_mapped(slot.address_for(0)) && codec::load_kernels(driver).is_ok()
    }

    pub(crate) fn new(
        equipment: &Equipment,
        slot: Slot,
        ring: RingShape,
        tuning: &Tuning,
    ) -> Result<Self> {
        Ok(Self {
            ring,
            scout: Mutex::new(Scout::new(equipment, slot)?),
            smallest_transfer: tuning.packed_transfer,
            shortest_buffer: tuning.large_buffer,
            eagerness: tuning.eagerness,
        })
    }

    pub(crate) fn suits(&self, transfer_bytes: usize) -> bool {
        transfer_bytes >= self.smallest_transfer
    }

    pub(crate) fn shortest_buffer(&self) -> usize {
        self.shortest_buffer
    }

    /// Judges a buffer on the host. `measure` packs the block that starts at a position.
    pub(crate) fn sample_host(
        &self,
        len: usize,
        shape: Shape,
        measure: impl Fn(usize) -> usize,
    ) -> Vec<PackableRange> {
        let judge =
            |bytes| self.verdict(Direction::Upload, shape, samples_of(&bytes).map(&measure), bytes);
        self.stretches(len).filter_map(judge).collect()
    }

    /// Judges buffers on the device, in one launch. Nothing is worth packing on a GPU that is too
    /// busy to answer.
    pub(crate) fn sample_device(
        &self,
        candidates: &[PackingCandidate<'_>],
        transfer_bytes: usize,
    ) -> Result<Vec<Vec<PackableRange>>> {
        let stretches = |candidate: &PackingCandidate<'_>| {
            self.stretches((candidate.device.end - candidate.device.start) as usize)
        };
        let samples = candidates.iter().flat_map(|candidate| {
            let sample = |start: usize| Sample {
                address: candidate.device.start + start as u64,
                shape: candidate.shape,
            };
            stretches(candidate).flat_map(|bytes| samples_of(&bytes)).map(sample)
        });
        let (samples, blocks) = (samples.collect::<Vec<_>>(), candidates.iter().map(|of| of.block));
        if samples.is_empty() {
            return Ok(Vec::new());
        }
        let patience = self.patience(transfer_bytes);
        // SAFETY: each sample is a whole block within its candidate, whose writers are done.
        let Some(lens) = (unsafe { self.scout.lock().measure(&samples, blocks, patience)? }) else {
            return Ok(Vec::new());
        };
        let mut pairs = lens.as_chunks::<2>().0.iter();
        let judge = |candidate: &PackingCandidate<'_>| {
            let judge = |(bytes, lens): (_, &[usize; 2])| {
                self.verdict(Direction::Download, candidate.shape, lens.iter().copied(), bytes)
            };
            stretches(candidate).zip(&mut pairs).filter_map(judge).collect()
        };
        Ok(candidates.iter().map(judge).collect())
    }

    /// Whether a kernel would start promptly. Once it is launched, its transfer has to wait for it.
    pub(crate) fn gpu_is_responsive(&self, transfer_bytes: usize) -> Result<bool> {
        let patience = self.patience(transfer_bytes);
        // SAFETY: there is nothing to read.
        Ok(unsafe { self.scout.lock().measure(&[], [].into_iter(), patience)? }.is_some())
    }

    fn stretches(&self, len: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        crate::system::cut(
            0..len - len % BLOCK,
            CHUNKS_A_STRETCH * self.chunk_len(Direction::Download),
        )
    }

    fn chunk_len(&self, direction: Direction) -> usize {
        self.ring.slot_len(direction) / CELL * BLOCK
    }

    /// One good sample is enough, since the other may have met an outlier.
    fn verdict(
        &self,
        direction: Direction,
        shape: Shape,
        mut packed_lens: impl Iterator<Item = usize>,
        bytes: Range<usize>,
    ) -> Option<PackableRange> {
        let is_enough = |&len: &usize| len <= WORTHWHILE || self.eagerness == Eagerness::Always;
        Some(PackableRange {
            bytes,
            shape,
            packed_len: packed_lens.find(is_enough)?,
            chunk_len: self.chunk_len(direction),
        })
    }

    /// About a hundredth of the transfer's time, and more than an idle GPU needs.
    fn patience(&self, transfer_bytes: usize) -> Duration {
        match self.eagerness {
            Eagerness::Measured => {
                Duration::from_micros((transfer_bytes / 5_000_000).clamp(150, 1000) as u64)
            }
            Eagerness::Always => Duration::MAX,
        }
    }
}

/// Where the two samples of a stretch start.
fn samples_of(stretch: &Range<usize>) -> impl Iterator<Item = usize> + use<> {
    let blocks = stretch.len() / BLOCK;
    [blocks / 4, blocks * 3 / 4].map(|block| stretch.start + block * BLOCK).into_iter()
}
