//! What the cases are measured against: plain driver copies, with none of pinframe's engine.
//!
//! A *ceiling* is one large copy, which is the best that the hardware can do. A *baseline* is one
//! copy for each buffer with ordinary memory, which is what a program without pinframe would do.

use std::collections::HashSet;
use std::slice;

use arrow_array::ArrayRef;
use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use pinframe::raw::{RawBlock, RawMapping, RawPin, RawStream};
use pinframe::{Device, DeviceBatch, DeviceBuffer, DeviceColumn, DeviceTable, Result};
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};
use rayon::prelude::*;

use crate::measurement::{gb_per_s, median, timed};
use crate::{Direction, MIB};

const HUGE_PAGE: usize = 2 * MIB;

/// Returns the median rate in GB/s of five pinned copies of `bytes`. It allocates that much on
/// both sides.
pub fn ceiling(device: &Device, direction: Direction, bytes: usize) -> Result<f64> {
    let references = References::new(device, bytes)?;
    let rates = (0..5).map(|_| references.ceiling(direction)).collect::<Result<Vec<_>>>()?;
    Ok(median(&rates))
}

/// A stream, and equally many random bytes in pinned memory and on the device.
pub(crate) struct References {
    stream: RawStream,
    _pin: RawPin,
    host: RawMapping,
    resident: RawBlock,
    device: Device,
}

impl References {
    pub(crate) fn new(device: &Device, ceiling_bytes: usize) -> Result<Self> {
        let host = RawMapping::new(ceiling_bytes)?;
        // SAFETY: the mapping is new, zeroed, and not yet shared.
        let bytes = unsafe { slice::from_raw_parts_mut(host.address() as *mut u8, host.size()) };
        bytes.par_chunks_mut(16 * MIB).enumerate().for_each(|(seed, chunk)| {
            SmallRng::seed_from_u64(seed as u64).fill_bytes(chunk);
        });

        let stream = RawStream::new(device)?;
        // SAFETY: every method waits for the copies that it queues.
        let pin = unsafe { host.pin(device)? };
        let resident = stream.allocate(host.size())?;
        let references = Self { stream, _pin: pin, host, resident, device: device.clone() };
        // This upload puts the random bytes on the device, so that a download moves them too.
        references.ceiling(Direction::Upload)?;
        Ok(references)
    }

    /// Returns the rate in GB/s of one large copy with pinned memory.
    pub(crate) fn ceiling(&self, direction: Direction) -> Result<f64> {
        let (host, device, len) = (self.host.address(), self.resident.address(), self.host.size());
        // SAFETY: both ends are this value's own, and equally long.
        let seconds = self.run_copies(|stream| unsafe {
            match direction {
                Direction::Upload => stream.upload(host, device, len),
                Direction::Download => stream.download(device, host, len),
            }
        })?;
        Ok(gb_per_s(len, seconds))
    }

    /// Uploads `bytes` of pinned memory by plain copies, and waits for them.
    pub(crate) fn pinned_upload(&self, bytes: usize) -> Result<()> {
        self.run_copies(|stream| {
            for (_, len) in self.pieces(bytes) {
                // SAFETY: both ends are this value's own, and no piece is longer than they are.
                unsafe { stream.upload(self.host.address(), self.resident.address(), len)? };
            }
            Ok(())
        })?;
        Ok(())
    }

    /// Returns a function that times two pinned copies at once, one each way on a stream of its
    /// own, and gives the rate in GB/s of both together. Each copy has half of the memory.
    pub(crate) fn ceiling_both_ways(&self) -> Result<impl Fn() -> Result<f64>> {
        let second_stream = RawStream::new(&self.device)?;
        let (host, device) = (self.host.address(), self.resident.address());
        let half = self.host.size() / 2;
        Ok(move || {
            // SAFETY: the halves are this value's own and apart, and both streams are waited for.
            let (seconds, ()) = timed(|| unsafe {
                let down = second_stream.download(device + half as u64, host + half, half);
                let up = self.stream.upload(host, device, half);
                down.and(up).and(self.stream.synchronize()).and(second_stream.synchronize())
            })?;
            Ok(gb_per_s(2 * half, seconds))
        })
    }

    /// Returns a function that times one large copy within the device, and gives the rate in GB/s
    /// of the bytes read and written. The function holds the copy's destination.
    pub(crate) fn ceiling_on_device(&self) -> Result<impl Fn() -> Result<f64>> {
        let len = self.host.size();
        let destination = self.stream.allocate(len)?;
        Ok(move || {
            // A copy takes a millisecond, so one delay would flatter the case. The best one counts.
            let mut best = f64::INFINITY;
            for _ in 0..3 {
                // SAFETY: the destination is this closure's own, and as long as the source.
                let seconds = self.run_copies(|stream| unsafe {
                    stream.copy_on_device(self.resident.address(), destination.address(), len)
                })?;
                best = best.min(seconds);
            }
            Ok(gb_per_s(2 * len, best))
        })
    }

    /// Returns the seconds for one allocation and one copy for each buffer, from where it is.
    pub(crate) fn baseline_upload(&self, arrays: &[ArrayRef]) -> Result<f64> {
        let buffers = host_buffers(arrays);
        let mut blocks = Vec::new();
        self.run_copies(|stream| {
            for buffer in &buffers {
                let block = blocks.push_mut(stream.allocate(buffer.len())?);
                // SAFETY: `buffers` and `blocks` outlive the copies.
                unsafe { stream.upload(buffer.as_ptr() as usize, block.address(), buffer.len())? };
            }
            Ok(())
        })
    }

    /// Returns the seconds for one copy for each buffer into fresh memory, with huge pages advised
    /// where they fit.
    pub(crate) fn baseline_download(&self, table: &DeviceTable) -> Result<f64> {
        let buffers = table_buffers(table);
        let mut small: Vec<Vec<u8>> = Vec::new();
        let mut large = Vec::new();
        self.run_copies(|stream| {
            for buffer in buffers {
                let host = if buffer.len() < HUGE_PAGE {
                    small.push_mut(Vec::with_capacity(buffer.len())).as_mut_ptr() as usize
                } else {
                    large.push_mut(RawMapping::new(buffer.len())?).address()
                };
                // SAFETY: the table and the new memory outlive the copies.
                unsafe { stream.download(buffer.address(), host, buffer.len())? };
            }
            Ok(())
        })
    }

    /// Returns the seconds for a download that pins fresh memory for each buffer, and unpins it
    /// afterwards. Unmapping the memory is not timed, since it would be the caller's result.
    pub(crate) fn pin_each_call(&self, table: &DeviceTable) -> Result<f64> {
        let mut mappings = Vec::new();
        let (seconds, _) = timed(|| {
            let mut pins = Vec::new();
            self.run_copies(|stream| {
                for buffer in table_buffers(table) {
                    let mapping = mappings.push_mut(RawMapping::new(buffer.len())?);
                    // SAFETY: the table, the mapping and its pin outlive the copies.
                    unsafe {
                        pins.push(mapping.pin(&self.device)?);
                        stream.download(buffer.address(), mapping.address(), buffer.len())?;
                    }
                }
                Ok(())
            })
        })?;
        Ok(seconds)
    }

    /// Overwrites the result of an upload with random bytes, so that a later call which reuses its
    /// memory and skips a copy cannot pass the check.
    ///
    /// # Safety
    /// The result must share its memory with nothing, and be dropped unread.
    pub(crate) unsafe fn poison_upload(&self, table: &DeviceTable) -> Result<()> {
        self.run_copies(|stream| {
            for buffer in table_buffers(table) {
                for (offset, len) in self.pieces(buffer.len()) {
                    let to = buffer.address() + offset as u64;
                    // SAFETY: the caller's promise, and no piece is longer than the source.
                    unsafe { stream.upload(self.host.address(), to, len)? };
                }
            }
            Ok(())
        })?;
        Ok(())
    }

    /// Overwrites the result of a download with random bytes.
    ///
    /// # Safety
    /// The rules of [`Self::poison_upload`] apply.
    pub(crate) unsafe fn poison_download(&self, arrays: &[ArrayRef]) -> Result<()> {
        self.run_copies(|stream| {
            for buffer in host_buffers(arrays) {
                for (offset, len) in self.pieces(buffer.len()) {
                    let to = buffer.as_ptr() as usize + offset;
                    // SAFETY: the caller's promise, `arrays` keeps the buffer alive, and no piece
                    // is longer than the source.
                    unsafe { stream.download(self.resident.address(), to, len)? };
                }
            }
            Ok(())
        })?;
        Ok(())
    }

    /// Overwrites the buffers that a reshape wrote with random bytes.
    ///
    /// # Safety
    /// The rules of [`Self::poison_upload`] apply, and no work on the buffers may be under way.
    pub(crate) unsafe fn poison_on_device(&self, buffers: &[&DeviceBuffer]) -> Result<()> {
        self.run_copies(|stream| {
            for buffer in buffers {
                for (offset, len) in self.pieces(buffer.len()) {
                    let to = buffer.address() + offset as u64;
                    // SAFETY: the caller's promise, and no piece is longer than the source.
                    unsafe { stream.copy_on_device(self.resident.address(), to, len)? };
                }
            }
            Ok(())
        })?;
        Ok(())
    }

    /// Cuts `len` bytes into offsets and lengths that the random bytes can cover.
    fn pieces(&self, len: usize) -> impl Iterator<Item = (usize, usize)> {
        let longest = self.host.size();
        (0..len).step_by(longest).map(move |offset| (offset, longest.min(len - offset)))
    }

    /// Lets `queue` put copies on the stream, and waits for them even after a failure. Returns the
    /// seconds that both steps took.
    fn run_copies(&self, queue: impl FnOnce(&RawStream) -> Result<()>) -> Result<f64> {
        let (seconds, ()) = timed(|| queue(&self.stream).and(self.stream.synchronize()))?;
        Ok(seconds)
    }
}

/// Returns each buffer that has bytes, once however many arrays share it.
fn host_buffers(arrays: &[ArrayRef]) -> Vec<Buffer> {
    fn collect(data: &ArrayData, buffers: &mut Vec<Buffer>) {
        buffers.extend(data.nulls().map(|nulls| nulls.buffer().clone()));
        buffers.extend_from_slice(data.buffers());
        for child in data.child_data() {
            collect(child, buffers);
        }
    }
    let mut buffers = Vec::new();
    for array in arrays {
        collect(&array.to_data(), &mut buffers);
    }
    let mut seen = HashSet::new();
    buffers.retain(|buffer| !buffer.is_empty() && seen.insert((buffer.as_ptr(), buffer.len())));
    buffers
}

fn table_buffers(table: &DeviceTable) -> Vec<&DeviceBuffer> {
    device_buffers(table.batches().iter().flat_map(DeviceBatch::columns))
}

/// Returns each buffer that has bytes.
pub(crate) fn device_buffers<'a>(
    columns: impl IntoIterator<Item = &'a DeviceColumn>,
) -> Vec<&'a DeviceBuffer> {
    fn collect<'a>(column: &'a DeviceColumn, buffers: &mut Vec<&'a DeviceBuffer>) {
        buffers.extend(column.validity());
        buffers.extend(column.buffers());
        for child in column.children() {
            collect(child, buffers);
        }
    }
    let mut buffers = Vec::new();
    for column in columns {
        collect(column, &mut buffers);
    }
    buffers.retain(|buffer| !buffer.is_empty());
    buffers
}
