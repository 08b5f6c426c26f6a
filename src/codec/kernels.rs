//! The device's side of packing: the kernels of `kernels/packing.cu`, and their twins.
//!
//! They read and write cells in pinned memory, across the link. So they need no device memory, and
//! nobody has to learn a chunk's packed size before it travels.

use std::ffi::CStr;
use std::ops::Range;

use super::cell::LINE;
use super::host::Isa;
use super::{BLOCK, Block, CELL, Cell, HEADER, Header, Shape};
use crate::driver::{
    Access, AllowedRanges, Direction, Driver, Kernel, Memory, Module, Span, StreamId, ptx_module,
};
use crate::error::Result;
use crate::system::Stores;

static PACKING: Module = ptx_module!("packing");

/// Loads the kernels ahead of their first launch. Loading waits for all work on the GPU, so no transfer
/// may be the one to do it.
pub(crate) fn load_kernels(driver: &dyn Driver) -> Result<()> {
    for name in [PackBlocks::NAME, UnpackBlocks::NAME, MeasureBlocks::NAME] {
        driver.load(&PACKING, name)?;
    }
    Ok(())
}

/// Queues the kernel that takes the place of a copy: it unpacks an upload, or packs a download. The
/// span's host address is that of the cells, and its length is that of the blocks on the device.
///
/// # Safety
/// As for [`Driver::copy`], with a cell on the host for each block. The cells must be pinned and
/// aligned to 16 bytes. An upload's blocks must be aligned too, and its cells packed under this shape.
pub(crate) unsafe fn enqueue_packed_copy(
    direction: Direction,
    shape: Shape,
    span: Span,
    driver: &dyn Driver,
    stream: &StreamId,
) -> Result<()> {
    let count = span.len / BLOCK;
    let argument = PackingArgument {
        host: span.host as u64,
        device: span.device,
        shape: shape as u64,
        count: count as u64,
    };
    let (cells_access, blocks_access) = match direction {
        Direction::Upload => (Access::Read, Access::Write),
        Direction::Download => (Access::Write, Access::Read),
    };
    let allowed = AllowedRanges::new(driver);
    allowed.allow(argument.host, count * CELL, cells_access);
    allowed.allow(argument.device, span.len, blocks_access);
    driver.note_packed_copy(span, stream);
    // SAFETY: the caller's promise.
    unsafe {
        match direction {
            Direction::Upload => UnpackBlocks(argument).launch(&allowed, driver, stream),
            Direction::Download => PackBlocks(argument).launch(&allowed, driver, stream),
        }
    }
}

/// Queues the kernel that finds the packed length of each of the `count` [`Sample`]s at `samples`. With
/// none, it only shows that a kernel can run.
///
/// # Safety
/// The samples must be pinned and aligned to 16 bytes, and each must name a block within `memory`. Until
/// the kernel is done, both must stay valid, nothing may write the memory, and nothing may use the samples.
pub(crate) unsafe fn enqueue_measurement(
    samples: usize,
    count: usize,
    memory: impl IntoIterator<Item = Range<u64>>,
    driver: &dyn Driver,
    stream: &StreamId,
) -> Result<()> {
    let argument =
        PackingArgument { host: samples as u64, device: 0, shape: 0, count: count as u64 };
    let allowed = AllowedRanges::new(driver);
    allowed.allow(argument.host, count * Sample::BYTES, Access::Write);
    for range in memory {
        allowed.allow(range.start, (range.end - range.start) as usize, Access::Read);
    }
    // SAFETY: the caller's promise.
    unsafe { MeasureBlocks(argument).launch(&allowed, driver, stream) }
}

/// A block on the device to measure. It is written as two words, and the kernel replaces the second with
/// the block's packed length.
pub(crate) struct Sample {
    pub(crate) address: u64,
    pub(crate) shape: Shape,
}

impl Sample {
    pub(crate) const BYTES: usize = 16;

    pub(crate) fn write(&self, to: &mut [u8; Self::BYTES]) {
        to.copy_from_slice([self.address, self.shape as u64].map(u64::to_le_bytes).as_flattened());
    }

    pub(crate) fn packed_len(measured: &[u8; Self::BYTES]) -> usize {
        u64::from_le_bytes(measured.as_chunks().0[1]) as usize
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct PackingArgument {
    /// The address of the cells or the samples, in pinned memory.
    host: u64,
    /// The address of the blocks on the device.
    device: u64,
    shape: u64,
    count: u64,
}

impl PackingArgument {
    fn cell_address(&self, index: u64) -> u64 {
        self.host + index * CELL as u64
    }
}

/// Packs one block, and returns how many bytes of the cell it used.
fn pack_one(shape: u64, block: Block, cell: &mut Cell) -> usize {
    Isa::PORTABLE.pack(Shape::ALL[shape as usize], &&[block][..], cell, Stores::Cached)
}

/// Packs blocks on the device, at any address, into cells.
#[derive(Clone, Copy)]
#[repr(C)]
struct PackBlocks(PackingArgument);

impl Kernel for PackBlocks {
    const MODULE: &Module = &PACKING;
    const NAME: &CStr = c"pack_blocks";

    fn blocks(&self) -> u64 {
        self.0.count
    }

    fn twin(&self, memory: &Memory) {
        for index in 0..self.0.count {
            let mut cell = [0; CELL];
            let len = pack_one(self.0.shape, memory.get(self.0.device, index), &mut cell);
            for (position, &line) in (0..).zip(cell[..len].as_chunks::<LINE>().0) {
                memory.set(self.0.cell_address(index), position, line);
            }
        }
    }
}

/// Unpacks cells into blocks on the device, which are aligned to 16 bytes.
#[derive(Clone, Copy)]
#[repr(C)]
struct UnpackBlocks(PackingArgument);

impl Kernel for UnpackBlocks {
    const MODULE: &Module = &PACKING;
    const NAME: &CStr = c"unpack_blocks";

    fn blocks(&self) -> u64 {
        self.0.count
    }

    fn twin(&self, memory: &Memory) {
        for index in 0..self.0.count {
            let from = self.0.cell_address(index);
            let len = Header::read(&memory.get::<[u8; HEADER]>(from, 0)).len.min(CELL);
            let mut cell = [0; CELL];
            for (position, line) in (0..).zip(cell[..len].as_chunks_mut::<LINE>().0) {
                *line = memory.get(from, position);
            }
            let mut block = [0; BLOCK];
            Isa::PORTABLE.unpack(Shape::ALL[self.0.shape as usize], &cell, &mut block);
            memory.set(self.0.device, index, block);
        }
    }
}

/// Packs each sample's block only to learn its length.
#[derive(Clone, Copy)]
#[repr(C)]
struct MeasureBlocks(PackingArgument);

impl Kernel for MeasureBlocks {
    const MODULE: &Module = &PACKING;
    const NAME: &CStr = c"measure_blocks";

    fn blocks(&self) -> u64 {
        self.0.count.max(1)
    }

    fn twin(&self, memory: &Memory) {
        for index in 0..self.0.count {
            let [address, shape]: [u64; 2] = memory.get(self.0.host, index);
            let len = pack_one(shape, memory.get(address, 0), &mut [0; CELL]);
            memory.set(self.0.host, 2 * index + 1, len as u64);
        }
    }
}
