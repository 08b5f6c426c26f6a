//! What the cases are measured against: plain driver copies, with none of the engine.

use std::slice;
use std::sync::Arc;

use arrow_array::RecordBatch;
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
use crate::{Device, DeviceBatch, DeviceBuffer};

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
            .grant(mapping.len())?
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

    /// Seconds for one allocation and one copy per buffer, from where the buffers are.
    pub(super) fn baseline_upload(&self, batch: &RecordBatch) -> Result<f64> {
        let (mut buffers, mut blocks) = (Vec::new(), Vec::new());
        batch.columns().iter().for_each(|array| collect_buffers(&array.to_data(), &mut buffers));
        let spans = buffers.iter().filter(|buffer| !buffer.is_empty()).map(|buffer| {
            let (host, len) = (buffer.as_ptr() as usize, buffer.len());
            let block =
                self.device.engine.pools.device.grant(len)?.allocate(len, Some(&self.stream))?;
            let device = block.address();
            blocks.push(block);
            Ok(Span { host, device, len })
        });
        // SAFETY: `buffers` and the new `blocks` outlive the call.
        Ok(timed(|| unsafe { self.copy_all(Direction::Upload, spans) })?.0)
    }

    /// Seconds for one copy per buffer into fresh memory, with huge pages advised where they fit.
    pub(super) fn baseline_download(&self, batch: &DeviceBatch) -> Result<f64> {
        let (mut small, mut large) = (Vec::<Vec<u8>>::new(), Vec::new());
        let spans = device_buffers(batch).into_iter().map(|buffer| {
            let host = if buffer.len() < HUGE_PAGE {
                small.push_mut(Vec::with_capacity(buffer.len())).as_mut_ptr() as usize
            } else {
                large.push_mut(map(buffer.len())?).address()
            };
            Ok(Span { host, device: buffer.address(), len: buffer.len() })
        });
        // SAFETY: the batch and the new memory outlive the call.
        Ok(timed(|| unsafe { self.copy_all(Direction::Download, spans) })?.0)
    }

    /// Seconds for the same with each destination pinned for the call, and unpinned after it.
    pub(super) fn pin_each_call(&self, batch: &DeviceBatch) -> Result<f64> {
        let mut results = Vec::new();
        let call = || {
            let mut pins = Vec::new();
            let spans = device_buffers(batch).into_iter().map(|buffer| {
                let mapping = results.push_mut(map(buffer.len())?);
                pins.push(Pinned::new(&self.pinned.0, mapping)?);
                Ok(Span { host: mapping.address(), device: buffer.address(), len: buffer.len() })
            });
            // SAFETY: the batch and the new memory outlive the call.
            unsafe { self.copy_all(Direction::Download, spans) }
        };
        Ok(timed(call)?.0)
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

fn collect_buffers(data: &ArrayData, buffers: &mut Vec<Buffer>) {
    buffers.extend(
        data.nulls().map(|nulls| nulls.buffer()).into_iter().chain(data.buffers()).cloned(),
    );
    data.child_data().iter().for_each(|child| collect_buffers(child, buffers));
}

fn device_buffers(batch: &DeviceBatch) -> Vec<&DeviceBuffer> {
    let mut buffers = Vec::new();
    batch.columns().iter().for_each(|column| column.for_each_buffer(&mut |b| buffers.push(b)));
    buffers.retain(|buffer| !buffer.is_empty());
    buffers
}
