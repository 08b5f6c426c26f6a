//! What the cases are measured against: plain driver copies, with none of the engine.

use std::collections::HashSet;
use std::slice;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};
use rayon::prelude::*;

use super::measurement::{gb_per_s, median, timed};
use crate::driver::{Direction, SharedDriver, Span, Stream};
use crate::error::{Error, Result};
use crate::memory::DeviceBlock;
use crate::system::{HUGE_PAGE, MIB, Mapping};
use crate::{Device, DeviceBatch, DeviceBuffer, DeviceColumn, DeviceTable};

/// The median rate in GB/s of five pinned copies of `bytes`. It allocates that much on both sides.
pub fn ceiling(device: &Device, direction: Direction, bytes: usize) -> Result<f64> {
    let references = References::new(device, bytes)?;
    let rates = (0..5).map(|_| references.ceiling(direction)).collect::<Result<Vec<_>>>()?;
    Ok(median(&rates))
}

pub(super) struct References {
    stream: Stream,
    pinned: Pinned,
    target: DeviceBlock,
    device: Device,
}

struct Pinned(SharedDriver, Arc<Mapping>);

impl Pinned {
    fn new(driver: &SharedDriver, mapping: &Arc<Mapping>) -> Result<Self> {
        // SAFETY: this value keeps the mapping until it has unpinned it.
        unsafe { driver.pin(mapping.address(), mapping.len())? };
        Ok(Self(driver.clone(), mapping.clone()))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it pinned this range, and `copy_all` leaves no copy running.
        let _ = unsafe { self.0.unpin(self.1.address()) };
    }
}

fn map(len: usize) -> Result<Arc<Mapping>> {
    let refused = |source| Error::System { action: "map memory", source: Arc::new(source) };
    Mapping::new(len).map(Arc::new).map_err(refused)
}

impl References {
    pub(super) fn new(device: &Device, ceiling_bytes: usize) -> Result<Self> {
        let (driver, mapping) = (device.engine.driver(), map(ceiling_bytes)?);
        // SAFETY: the mapping is new, zeroed, and not yet shared.
        let bytes =
            unsafe { slice::from_raw_parts_mut(mapping.address() as *mut u8, mapping.len()) };
        let fill = |(seed, chunk)| SmallRng::seed_from_u64(seed as u64).fill_bytes(chunk);
        bytes.par_chunks_mut(16 * MIB).enumerate().for_each(fill);

        let (stream, pinned) = (Stream::new(driver)?, Pinned::new(driver, &mapping)?);
        let target = device
            .engine
            .pools
            .device
            .grant(&Default::default())
            .allocate(mapping.len(), Some(&stream))?;
        let references = Self { stream, pinned, target, device: device.clone() };
        // So that a download moves random bits too.
        references.ceiling(Direction::Upload)?;
        Ok(references)
    }

    /// The rate in GB/s of one large copy with pinned memory.
    pub(super) fn ceiling(&self, direction: Direction) -> Result<f64> {
        let host = &self.pinned.1;
        let span = Span { host: host.address(), device: self.target.address(), len: host.len() };
        // SAFETY: both ends are this value's own, and equally long.
        let (seconds, ()) = timed(|| unsafe { self.copy_all(direction, [Ok(span)]) })?;
        Ok(gb_per_s(span.len, seconds))
    }

    /// Each call gives the rate in GB/s of two pinned copies at once, one each way on a stream of
    /// its own, counting the bytes of both. Each has half of the memory.
    pub(super) fn ceiling_both_ways(&self) -> Result<impl Fn() -> Result<f64>> {
        let driver = self.device.engine.driver();
        let (second_stream, len) = (Stream::new(driver)?, self.pinned.1.len() / 2);
        let half = move |at: usize| {
            let (host, device) = (self.pinned.1.address(), self.target.address());
            Span { host: host + at, device: device + at as u64, len }
        };
        let ceiling = move || -> Result<f64> {
            // SAFETY: the halves are this value's own and apart, and both streams are waited for.
            let (seconds, ()) = timed(|| unsafe {
                let down = driver.copy(Direction::Download, half(len), &second_stream);
                let up = self.copy_all(Direction::Upload, [Ok(half(0))]);
                down.and(up).and(driver.synchronize(&second_stream))
            })?;
            Ok(gb_per_s(2 * len, seconds))
        };
        Ok(ceiling)
    }

    /// The ceiling of work on the device: each call gives the rate in GB/s of one large copy there,
    /// counting the bytes read and the bytes written. It holds the copy's destination.
    pub(super) fn ceiling_on_device(&self) -> Result<impl Fn() -> Result<f64>> {
        let len = self.pinned.1.len();
        let block = self
            .device
            .engine
            .pools
            .device
            .grant(&Default::default())
            .allocate(len, Some(&self.stream))?;
        let ceiling = move || -> Result<f64> {
            // SAFETY: the block is this closure's own, and as long as the source.
            let copy = || timed(|| unsafe { self.overwrite([(block.address(), len)]) });
            // A copy takes a millisecond, so one hiccup would flatter the case.
            let seconds = copy()?.0.min(copy()?.0).min(copy()?.0);
            Ok(gb_per_s(2 * len, seconds))
        };
        Ok(ceiling)
    }

    /// Seconds for one allocation and one copy per buffer, from where the buffers are.
    pub(super) fn baseline_upload(&self, arrays: &[ArrayRef]) -> Result<f64> {
        let (buffers, mut blocks) = (host_buffers(arrays), Vec::new());
        let spans = buffers.iter().map(|buffer| {
            let (host, len) = (buffer.as_ptr() as usize, buffer.len());
            let block = self
                .device
                .engine
                .pools
                .device
                .grant(&Default::default())
                .allocate(len, Some(&self.stream))?;
            let device = block.address();
            blocks.push(block);
            Ok(Span { host, device, len })
        });
        // SAFETY: `buffers` and the new `blocks` outlive the call.
        Ok(timed(|| unsafe { self.copy_all(Direction::Upload, spans) })?.0)
    }

    /// Seconds for one copy per buffer into fresh memory, with huge pages advised where they fit.
    pub(super) fn baseline_download(&self, table: &DeviceTable) -> Result<f64> {
        let (mut small, mut large) = (Vec::<Vec<u8>>::new(), Vec::new());
        let spans = table_buffers(table).into_iter().map(|buffer| {
            let host = if buffer.len() < HUGE_PAGE {
                small.push_mut(Vec::with_capacity(buffer.len())).as_mut_ptr() as usize
            } else {
                large.push_mut(map(buffer.len())?).address()
            };
            Ok(Span { host, device: buffer.address(), len: buffer.len() })
        });
        // SAFETY: the table and the new memory outlive the call.
        Ok(timed(|| unsafe { self.copy_all(Direction::Download, spans) })?.0)
    }

    /// Seconds for the same with each destination pinned for the call, and unpinned after it.
    pub(super) fn pin_each_call(&self, table: &DeviceTable) -> Result<f64> {
        let mut results = Vec::new();
        let call = || {
            let mut pins = Vec::new();
            let spans = table_buffers(table).into_iter().map(|buffer| {
                let mapping = results.push_mut(map(buffer.len())?);
                pins.push(Pinned::new(&self.pinned.0, mapping)?);
                Ok(Span { host: mapping.address(), device: buffer.address(), len: buffer.len() })
            });
            // SAFETY: the table and the new memory outlive the call.
            unsafe { self.copy_all(Direction::Download, spans) }
        };
        Ok(timed(call)?.0)
    }

    /// Overwrites a result with random bits, so that a call which reuses its memory and skips a
    /// copy cannot pass the check.
    ///
    /// # Safety
    /// The result must share its memory with nothing, and be dropped unread.
    pub(super) unsafe fn spoil_upload(&self, table: &DeviceTable) -> Result<()> {
        let host = self.pinned.1.address();
        let spans = table_buffers(table).into_iter().flat_map(|buffer| {
            self.stretches(buffer.len())
                .map(|(at, len)| Ok(Span { host, device: buffer.address() + at as u64, len }))
        });
        // SAFETY: the caller's promise, and no stretch is longer than the source.
        unsafe { self.copy_all(Direction::Upload, spans) }
    }

    /// # Safety
    /// As for [`Self::spoil_upload`].
    pub(super) unsafe fn spoil_download(&self, arrays: &[ArrayRef]) -> Result<()> {
        let (buffers, device) = (host_buffers(arrays), self.target.address());
        let spans = buffers.iter().flat_map(|buffer| {
            self.stretches(buffer.len())
                .map(move |(at, len)| Ok(Span { host: buffer.as_ptr() as usize + at, device, len }))
        });
        // SAFETY: the caller's promise, and no stretch is longer than the source.
        unsafe { self.copy_all(Direction::Download, spans) }
    }

    /// # Safety
    /// As for [`Self::spoil_upload`], and no work on the buffers may be under way.
    pub(super) unsafe fn spoil_on_device(&self, buffers: &[&DeviceBuffer]) -> Result<()> {
        let ranges = buffers.iter().flat_map(|buffer| {
            self.stretches(buffer.len()).map(|(at, len)| (buffer.address() + at as u64, len))
        });
        // SAFETY: the caller's promise, and no stretch is longer than the source.
        unsafe { self.overwrite(ranges) }
    }

    /// Copies the random bits of `target` to each address, and waits even after a failure.
    ///
    /// # Safety
    /// Each range must be device memory that nothing else uses, and no longer than `target`.
    unsafe fn overwrite(&self, ranges: impl IntoIterator<Item = (u64, usize)>) -> Result<()> {
        let (driver, from) = (self.device.engine.driver(), self.target.address());
        // SAFETY: the caller's promise.
        let copy = |(to, len)| unsafe {
            driver.copy_from_peer(&driver.as_peer(), from, to, len, &self.stream)
        };
        ranges.into_iter().try_for_each(copy).and(driver.synchronize(&self.stream))
    }

    fn stretches(&self, len: usize) -> impl Iterator<Item = (usize, usize)> {
        let longest = self.pinned.1.len();
        (0..len).step_by(longest).map(move |at| (at, longest.min(len - at)))
    }

    /// Queues the copies on the one stream, and waits for them even after a failure.
    ///
    /// # Safety
    /// As for `Driver::copy`, until this returns.
    unsafe fn copy_all(
        &self,
        direction: Direction,
        spans: impl IntoIterator<Item = Result<Span>>,
    ) -> Result<()> {
        let driver = self.device.engine.driver();
        // SAFETY: the caller's promise.
        let copy = |span: Result<Span>| unsafe { driver.copy(direction, span?, &self.stream) };
        spans.into_iter().try_for_each(copy).and(driver.synchronize(&self.stream))
    }
}

/// Each buffer that has bytes, once however many arrays share it.
fn host_buffers(arrays: &[ArrayRef]) -> Vec<Buffer> {
    fn collect(data: &ArrayData, buffers: &mut Vec<Buffer>) {
        buffers.extend(
            data.nulls().map(|nulls| nulls.buffer()).into_iter().chain(data.buffers()).cloned(),
        );
        data.child_data().iter().for_each(|child| collect(child, buffers));
    }
    let (mut buffers, mut seen) = (Vec::new(), HashSet::new());
    arrays.iter().for_each(|array| collect(&array.to_data(), &mut buffers));
    buffers.retain(|buffer| !buffer.is_empty() && seen.insert((buffer.as_ptr(), buffer.len())));
    buffers
}

fn table_buffers(table: &DeviceTable) -> Vec<&DeviceBuffer> {
    device_buffers(table.batches().iter().flat_map(DeviceBatch::columns))
}

/// Each buffer that has bytes.
pub(super) fn device_buffers<'a>(
    columns: impl IntoIterator<Item = &'a DeviceColumn>,
) -> Vec<&'a DeviceBuffer> {
    let mut buffers = Vec::new();
    columns
        .into_iter()
        .for_each(|column| column.for_each_buffer(&mut |buffer| buffers.push(buffer)));
    buffers.retain(|buffer| !buffer.is_empty());
    buffers
}
