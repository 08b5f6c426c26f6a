//! A cache for allocations that no stream-ordered pool serves: unified memory, and all memory of a
//! GPU without such pools, such as a fractional vGPU.

use std::collections::BTreeMap;

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::context::Context;
use super::library::call;
use crate::driver::{Direction, StreamId, out_of_memory};
use crate::error::{Error, Result};
use crate::tuning::{MIN_SIZE_CLASS, SIZE_CLASS_DIVISOR};

/// Freeing waits for the whole device, so freed blocks are kept for the next of their size.
pub(super) struct BlockCache {
    kind: BlockKind,
    state: Mutex<CachedBlocks>,
}

enum BlockKind {
    Plain,
    Unified {
        /// Past the GPU's memory, pages thrash or the GPU hangs. Only a higher budget allows that.
        keeps_to_free_memory: bool,
    },
}

#[derive(Default)]
struct CachedBlocks {
    idle: BTreeMap<usize, Vec<u64>>,
    /// The bytes of all blocks, in use or not.
    bytes: usize,
}

/// Rounds a length up by at most a sixteenth, so that similar sizes can reuse each other's blocks.
fn size_class(len: usize) -> Option<usize> {
    len.checked_next_multiple_of(
        (len.checked_next_power_of_two()? / SIZE_CLASS_DIVISOR).max(MIN_SIZE_CLASS),
    )
}

impl BlockCache {
    pub(super) fn plain() -> Self {
        Self { kind: BlockKind::Plain, state: Mutex::default() }
    }

    pub(super) fn unified(context: &Context, budget: Option<usize>) -> Result<Self> {
        use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS as CONCURRENT;
        if context.attribute(CONCURRENT)? == 0 {
            let reason = "this GPU cannot share memory with the host while it runs".into();
            return Err(Error::InvalidSetting { setting: "unified", reason });
        }
        let free = context.free_bytes()?;
        let keeps_to_free_memory = budget.is_none_or(|budget| budget <= free);
        Ok(Self { kind: BlockKind::Unified { keeps_to_free_memory }, state: Mutex::default() })
    }

    pub(super) fn bytes(&self) -> usize {
        self.state.lock().bytes
    }

    /// New unified pages start on the GPU, where they count as no longer free.
    pub(super) fn allocate(&self, context: &Context, len: usize, stream: &StreamId) -> Result<u64> {
        let len = size_class(len).ok_or_else(|| out_of_memory("cuMemAlloc"))?;
        if let Some(address) = self.state.lock().idle.get_mut(&len).and_then(Vec::pop) {
            return Ok(address);
        }
        let mut address = 0;
        match self.kind {
            BlockKind::Plain => {
                // SAFETY: writes a local.
                context.with(|| unsafe { call!(cuMemAlloc_v2(&mut address, len)) })?
            }
            BlockKind::Unified { keeps_to_free_memory } => {
                let fits = || Ok::<_, Error>(!keeps_to_free_memory || len <= context.free_bytes()?);
                if !fits()? && !self.trim(context, 0).and_then(|()| fits())? {
                    return Err(out_of_memory("cuMemAllocManaged"));
                }
                let flags = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
                // SAFETY: writes a local.
                context.with(|| unsafe { call!(cuMemAllocManaged(&mut address, len, flags)) })?;
            }
        }
        self.state.lock().bytes += len;
        self.prefetch(context, address, len, Direction::Upload, stream)
            .inspect_err(|_| self.give_back(address, len))
            .map(|()| address)
    }

    /// Keeps a block for reuse. No work may be using it.
    pub(super) fn give_back(&self, address: u64, len: usize) {
        self.state.lock().idle.entry(size_class(len).unwrap_or(len)).or_default().push(address);
    }

    pub(super) fn trim(&self, context: &Context, keep: usize) -> Result<()> {
        loop {
            let mut state = self.state.lock();
            let is_oversized = state.bytes > keep;
            let Some(mut largest) = state.idle.last_entry().filter(|_| is_oversized) else {
                return Ok(());
            };
            let (len, Some(address)) = (*largest.key(), largest.get_mut().pop()) else {
                largest.remove();
                continue;
            };
            state.bytes -= len;
            drop(state);
            // SAFETY: the block is idle, and no longer listed.
            context.with(|| unsafe { call!(cuMemFree_v2(address)) })?;
        }
    }

    /// Queues a move of unified pages. Plain memory stays where it is.
    pub(super) fn prefetch(
        &self,
        context: &Context,
        address: u64,
        len: usize,
        direction: Direction,
        stream: &StreamId,
    ) -> Result<()> {
        const CPU: sys::CUdevice = -1;
        if matches!(self.kind, BlockKind::Plain) {
            return Ok(());
        }
        let to = if direction == Direction::Upload { context.device() } else { CPU };
        // SAFETY: the stream is live, and it changes no contents.
        context.with(|| unsafe { call!(cuMemPrefetchAsync(address, len, to, stream.raw())) })
    }
}

#[cfg(test)]
mod tests {
    use super::size_class;

    #[test]
    fn a_size_class_is_its_own_and_at_most_a_sixteenth_larger() {
        for len in (0..40).flat_map(|bit| [(1 << bit) + 1, 3 << bit, (2 << bit) - 1]) {
            let class = size_class(len).unwrap();
            assert!((len..=len + (len / 16).max(511)).contains(&class), "{len} became {class}");
            assert_eq!(size_class(class), Some(class));
        }
    }
}
