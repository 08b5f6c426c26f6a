//! The device's side of a packed piece: the kernels of `kernels/packing.cu`, and their twins.
//!
//! They read and write cells in pinned memory, across the link. So they need no device memory, and
//! nobody has to learn a piece's packed size before it travels.

use std::ffi::CStr;

use super::host::Isa;
use super::{BLOCK, Block, CELL, Cell, HEADER, Header, Shape};
use crate::driver::{Driver, Launch, Memory, Module, StreamId, Twin};
use crate::error::Result;
use crate::system::Stores;

pub(super) static PACKING: Module =
    Module { name: "packing", ptx: include_str!("../../kernels/packing.ptx") };

pub(super) const NAMES: [&CStr; 3] = [c"pack_blocks", c"unpack_blocks", c"measure_blocks"];

/// Loading waits for all work on the GPU, so no transfer may be the one to do it.
pub(crate) fn load_kernels(driver: &dyn Driver) -> Result<()> {
    NAMES.into_iter().try_for_each(|name| driver.load(&PACKING, name))
}

/// A block on the device to measure. The kernel replaces the second word with its packed length.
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
pub(crate) enum Kernel {
    /// From blocks on the device, at any address, to cells.
    Pack { shape: Shape, blocks: u64, cells: usize },
    /// From cells to blocks on the device, which are aligned to 16 bytes.
    Unpack { shape: Shape, blocks: u64, cells: usize },
    /// With no samples, it only shows that a kernel can run.
    Measure { samples: usize },
}

/// The argument of all three.
#[repr(C)]
pub(super) struct Piece {
    host: u64,
    blocks: u64,
    shape: u64,
    count: u64,
}

impl Kernel {
    /// Queues it for this many blocks.
    ///
    /// # Safety
    /// As for [`Driver::launch`]. The cells or samples must be pinned, and aligned to 16 bytes, and
    /// cells to be unpacked must have been packed under the same shape.
    pub(crate) unsafe fn launch(
        self,
        count: usize,
        driver: &dyn Driver,
        stream: &StreamId,
    ) -> Result<()> {
        let (name, host, blocks, shape) = match self {
            Self::Pack { shape, blocks, cells } => (NAMES[0], cells, blocks, shape as u64),
            Self::Unpack { shape, blocks, cells } => (NAMES[1], cells, blocks, shape as u64),
            Self::Measure { samples } => (NAMES[2], samples, 0, 0),
        };
        let piece = Piece { host: host as u64, blocks, shape, count: count as u64 };
        let twin = move |memory: &Memory| (0..count as u64).for_each(|at| self.twin(memory, at));
        let launch = Launch {
            module: &PACKING,
            name,
            blocks: count.max(1) as u32,
            shared_bytes: 0,
            argument: (&raw const piece).cast(),
            twin: &|| Box::new(twin) as Twin,
        };
        // SAFETY: the caller's promise.
        unsafe { driver.launch(&launch, stream) }
    }

    fn twin(self, memory: &Memory, index: u64) {
        let mut cell: Cell = [0; CELL];
        let mut pack = |shape, block: Block| {
            Isa::PORTABLE.pack(shape, &&[block][..], &mut cell, Stores::Cached) as u64
        };
        match self {
            Self::Pack { shape, blocks, cells } => {
                let len = pack(shape, memory.get(blocks, index));
                memory.copy(cell.as_ptr() as u64, cells as u64 + index * CELL as u64, len);
            }
            Self::Unpack { shape, blocks, cells } => {
                let from = cells as u64 + index * CELL as u64;
                let len = Header::read(&memory.get::<[u8; HEADER]>(from, 0)).len.min(CELL);
                memory.copy(from, cell.as_mut_ptr() as u64, len as u64);
                let mut block = [0; BLOCK];
                Isa::PORTABLE.unpack(shape, &cell, &mut block);
                memory.set(blocks, index, block);
            }
            Self::Measure { samples } => {
                let [address, shape]: [u64; 2] = memory.get(samples as u64, index);
                let len = pack(Shape::ALL[shape as usize], memory.get(address, 0));
                memory.set(samples as u64, 2 * index + 1, len);
            }
        }
    }
}
