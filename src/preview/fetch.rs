//! Downloading the few bytes that a preview reads.
//!
//! Offsets and keys decide which bytes are needed next. So the preview is written several times, and
//! after each pass, all the bytes that it lacked come in one download. No kernel runs, so a busy GPU
//! or a full budget does not hold a preview up.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use arrow_array::cast::AsArray;
use arrow_array::types::UInt8Type;

use crate::column::{DeviceBuffer, DeviceColumn};
use crate::completion::Role;
use crate::device::Device;
use crate::driver::Direction;
use crate::error::Result;
use crate::memory::ALIGNMENT;
use crate::transfer::{DownloadOptions, Engine};

/// The longest that a preview waits for the kernels that write its columns.
const KERNEL_PATIENCE: Duration = Duration::from_secs(2);
const KERNEL_POLL: Duration = Duration::from_millis(1);

/// The reason why some bytes cannot be given.
pub(super) enum Unread {
    /// They come with the next download.
    Pending,
    /// They do not exist, since a column that is not trusted points out of bounds.
    Invalid,
}

/// The address and the length of a piece of a buffer.
type PieceKey = (u64, usize);

#[derive(Default)]
pub(super) struct Fetcher {
    fetched: HashMap<PieceKey, Vec<u8>>,
    wanted: HashMap<PieceKey, DeviceColumn>,
}

impl Fetcher {
    /// Repeats `pass` until it has had all the bytes that it asks for. An error is a reason in words.
    pub(super) fn run<T>(
        device: &Device,
        mut pass: impl FnMut(&mut Self) -> T,
    ) -> Result<T, String> {
        // In a forked child, any lock may be held for ever, so this check comes first.
        device.engine.check_process().map_err(|error| error.to_string())?;
        let mut engine = device.engine.clone();
        engine.call_options = engine.call_options.without_waiting(Role::Internal);
        let deadline = Instant::now() + KERNEL_PATIENCE;
        let mut fetcher = Self::default();
        loop {
            let outcome = pass(&mut fetcher);
            if fetcher.wanted.is_empty() {
                return Ok(outcome);
            }
            if !fetcher.wait_for_writes(&engine, deadline).map_err(|error| error.to_string())? {
                return Err("the device is still computing them".into());
            }
            fetcher.download(&engine).map_err(|error| error.to_string())?;
        }
    }

    /// Returns some bytes of one of the column's own buffers.
    pub(super) fn bytes(
        &mut self,
        column: &DeviceColumn,
        buffer: &DeviceBuffer,
        range: Range<usize>,
    ) -> Result<Vec<u8>, Unread> {
        if range.start > range.end || range.end > buffer.len() {
            return Err(Unread::Invalid);
        }
        let mut bytes = Vec::with_capacity(range.len());
        let mut next = range.start;
        while next < range.end {
            let start = next - next % ALIGNMENT;
            let end = (start + ALIGNMENT).min(buffer.len());
            let key = (buffer.address() + start as u64, end - start);
            if let Some(piece) = self.fetched.get(&key) {
                bytes.extend(&piece[next - start..end.min(range.end) - start]);
            } else {
                self.wanted.entry(key).or_insert_with(|| column.bytes_of(buffer, start..end));
            }
            next = end;
        }
        if bytes.len() == range.len() { Ok(bytes) } else { Err(Unread::Pending) }
    }

    /// Returns whether the wanted bytes were all written before the deadline.
    fn wait_for_writes(&self, engine: &Engine, deadline: Instant) -> Result<bool> {
        engine.health().check()?;
        for piece in self.wanted.values() {
            engine.check_owns(piece)?;
            let Some(write) = piece.buffers()[0].unfinished_write() else { continue };
            while !write.has_passed()? {
                if Instant::now() >= deadline {
                    return Ok(false);
                }
                engine.call_options.sleep(KERNEL_POLL)?;
            }
        }
        Ok(true)
    }

    fn download(&mut self, engine: &Engine) -> Result<()> {
        let (keys, pieces): (Vec<_>, Vec<_>) = self.wanted.drain().unzip();
        // Pinning new memory would stall every CUDA call in the process.
        let options = DownloadOptions::new().pinned(false);
        let pending = engine.start(&mut engine.call(), Direction::Download, |call| {
            engine.download(call, pieces.clone(), |_| String::new(), &options, None)
        })?;
        for (key, piece) in keys.into_iter().zip(engine.wait(pending)?) {
            self.fetched.insert(key, piece.as_primitive::<UInt8Type>().values().to_vec());
        }
        Ok(())
    }
}
