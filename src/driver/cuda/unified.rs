//! Unified memory, which the driver has no stream-ordered pool for before CUDA 13.

use std::collections::BTreeMap;

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::Cuda;
use super::context::{call, check, symbol};
use crate::driver::{Direction, Driver, StreamId, out_of_memory};
use crate::error::{Error, Result};

/// Freeing waits for the whole device, so freed blocks are kept for the next of their size.
pub(super) struct Unified {
    ordinal: u32,
    /// Unless the budget asks for more. Past the GPU's memory, pages thrash or the GPU hangs.
    keeps_to_free_memory: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    idle: BTreeMap<usize, Vec<u64>>,
    /// Of all blocks, in use or not.
    bytes: usize,
}

/// Up to a sixteenth more, so that similar sizes meet.
fn size_class(len: usize) -> Option<usize> {
    len.checked_next_multiple_of((len.checked_next_power_of_two()? / 32).max(512))
}

impl Unified {
    pub(super) fn new(cuda: &Cuda, ordinal: u32, budget: Option<usize>) -> Result<Self> {
        use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS as CONCURRENT;
        let mut is_concurrent = 0;
        // SAFETY: writes a local.
        cuda.with(|| unsafe {
            call!(cuDeviceGetAttribute(&mut is_concurrent, CONCURRENT, ordinal as _))
        })?;
        if is_concurrent == 0 {
            let reason = "this GPU cannot share memory with the host while it runs".into();
            return Err(Error::InvalidSetting { setting: "unified", reason });
        }
        let free = cuda.free_bytes()?;
        let keeps_to_free_memory = budget.is_none_or(|budget| budget <= free);
        Ok(Self { ordinal, keeps_to_free_memory, state: Mutex::default() })
    }

    pub(super) fn bytes(&self) -> usize {
        self.state.lock().bytes
    }

    /// New pages start on the GPU, where they count as no longer free.
    pub(super) fn allocate(&self, cuda: &Cuda, len: usize, stream: &StreamId) -> Result<u64> {
        const CALL: &str = "cuMemAllocManaged";
        let len = size_class(len).ok_or_else(|| out_of_memory(CALL))?;
        if let Some(address) = self.state.lock().idle.get_mut(&len).and_then(Vec::pop) {
            return Ok(address);
        }
        let fits = || Ok::<_, Error>(!self.keeps_to_free_memory || len <= cuda.free_bytes()?);
        if !fits()? && !self.trim(cuda, 0).and_then(|()| fits())? {
            return Err(out_of_memory(CALL));
        }
        let (mut address, flags) = (0, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32);
        // SAFETY: writes a local.
        cuda.with(|| unsafe { call!(cuMemAllocManaged(&mut address, len, flags)) })?;
        self.state.lock().bytes += len;
        self.prefetch(cuda, address, len, Direction::Upload, stream)
            .inspect_err(|_| self.give_back(address, len))
            .map(|()| address)
    }

    /// No work may be using the block.
    pub(super) fn give_back(&self, address: u64, len: usize) {
        self.state.lock().idle.entry(size_class(len).unwrap_or(len)).or_default().push(address);
    }

    pub(super) fn trim(&self, cuda: &Cuda, keep: usize) -> Result<()> {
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
            cuda.with(|| unsafe { call!(cuMemFree_v2(address)) })?;
        }
    }

    pub(super) fn prefetch(
        &self,
        cuda: &Cuda,
        address: u64,
        len: usize,
        direction: Direction,
        stream: &StreamId,
    ) -> Result<()> {
        type Prefetch =
            unsafe extern "C" fn(u64, usize, sys::CUdevice, sys::CUstream) -> sys::CUresult;
        const CPU: sys::CUdevice = -1;
        let to = if direction == Direction::Upload { self.ordinal as _ } else { CPU };
        // SAFETY: every driver has it with this signature, though CUDA 13's bindings do not. It
        // changes no contents.
        cuda.with(|| unsafe {
            let prefetch = symbol::<Prefetch>(c"cuMemPrefetchAsync");
            prefetch.map_or(Ok(()), |it| {
                check("cuMemPrefetchAsync", it(address, len, to, stream.raw()))
            })
        })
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
