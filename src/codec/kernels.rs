//! The device's side of packing: the kernels of `kernels/packing.cu`, and their twins.
//!
//! They read and write cells in pinned memory, across the link. So they need no device memory, and
//! nobody has to learn a chunk's packed size before it travels.

use std::ffi::CStr;
use std::ops::Range;

use super::cell::LINE;
use super::host::Isa;
use super::{BLOCK, Block, CELL, Cell, HEADER, Header, MAX_PIECES, Piece, Shape};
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

/// Returns a kernel that [`load_kernels`] loads, and that uses no memory.
pub(crate) fn empty_kernel() -> impl Kernel {
    MeasureBlocks { samples: 0, count: 0 }
}

/// The cells of one launch, which lie end to end in pinned memory.
#[derive(Clone, Copy)]
pub(crate) struct CellRun {
    pub(crate) address: usize,
    /// The host works on this many cells at a time. Within those, a plain piece's bytes lie end to end from
    /// its first cell on, so that one copy moves them.
    pub(crate) cells_per_task: usize,
    /// At most this many thread blocks share the cells.
    pub(crate) max_blocks: usize,
}

impl CellRun {
    /// Returns cells that one thread works on, and that get a thread block each.
    pub(crate) fn of_slot(address: usize) -> Self {
        Self { address, cells_per_task: u32::MAX as usize, max_blocks: usize::MAX }
    }
}

/// Queues the kernel that takes the place of some copies: it unpacks an upload, or packs a download. With
/// no pieces, it only shows that such a kernel can run.
///
/// # Safety
/// As for [`Driver::copy`], with the cells as the host's side. They must be pinned and aligned to 16 bytes.
/// An upload's pieces must start and end so aligned too, and its cells be packed under their pieces' shapes.
pub(crate) unsafe fn enqueue_packed_copy(
    direction: Direction,
    cells: CellRun,
    pieces: impl IntoIterator<Item = Piece>,
    driver: &dyn Driver,
    stream: &StreamId,
) -> Result<()> {
    let (cells_access, device_access) = match direction {
        Direction::Upload => (Access::Read, Access::Write),
        Direction::Download => (Access::Write, Access::Read),
    };
    let allowed = AllowedRanges::new(driver);
    let mut entries = [PieceEntry::default(); MAX_PIECES];
    let mut count = 0;
    for (index, piece) in pieces.into_iter().enumerate() {
        let span =
            Span { host: cells.address + count * CELL, device: piece.device, len: piece.len };
        allowed.allow(span.device, span.len, device_access);
        driver.note_packed_copy(span, stream);
        count += piece.cells();
        entries[index] = PieceEntry {
            device: piece.device,
            len: piece.len as u32,
            end_cell: count.try_into().expect("no slot has so many cells"),
            shape: piece.shape.map_or(PLAIN, |shape| shape as u16),
        };
    }
    allowed.allow(cells.address as u64, count * CELL, cells_access);
    let argument = PackingArgument {
        cells: cells.address as u64,
        count: count as u16,
        blocks: count.clamp(1, cells.max_blocks) as u16,
        cells_per_task: cells.cells_per_task as u32,
        pieces: entries,
    };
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
    let kernel = MeasureBlocks { samples: samples as u64, count: count as u64 };
    let allowed = AllowedRanges::new(driver);
    allowed.allow(kernel.samples, count * Sample::BYTES, Access::Write);
    for range in memory {
        allowed.allow(range.start, (range.end - range.start) as usize, Access::Read);
    }
    // SAFETY: the caller's promise.
    unsafe { kernel.launch(&allowed, driver, stream) }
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

/// This stands in place of a shape for a piece of plain bytes.
const PLAIN: u16 = u16::MAX;

/// A [`Piece`] as the kernels see it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct PieceEntry {
    device: u64,
    len: u32,
    /// The number of cells that this piece and those before it take.
    end_cell: u16,
    shape: u16,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct PackingArgument {
    /// The address of the cells, in pinned memory.
    cells: u64,
    count: u16,
    blocks: u16,
    cells_per_task: u32,
    pieces: [PieceEntry; MAX_PIECES],
}

impl PackingArgument {
    /// Returns the piece that each cell stands for, with the address of its bytes on the host.
    fn cells(&self) -> impl Iterator<Item = (u64, Piece)> {
        self.pieces.iter().flat_map(move |entry| {
            let shape = Shape::ALL.get(usize::from(entry.shape)).copied();
            let piece = Piece { offset: 0, device: entry.device, len: entry.len as usize, shape };
            let first = usize::from(entry.end_cell) - piece.cells();
            (first..entry.end_cell.into()).map(move |cell| {
                let task_start = cell - cell % self.cells_per_task as usize;
                let from = if shape.is_some() { cell } else { first.max(task_start) };
                let address = self.cells + (from * CELL + (cell - from) * BLOCK) as u64;
                (address, piece.cut(cell - first..cell - first + 1))
            })
        })
    }
}

/// Packs one block, and returns how many bytes of the cell it used.
fn pack_one(shape: Shape, block: Block, cell: &mut Cell) -> usize {
    Isa::PORTABLE.pack(shape, &&[block][..], cell, Stores::Cached)
}

fn copy_plain(memory: &Memory, from: u64, to: u64, len: usize) {
    for line in 0..len / LINE {
        memory.set(to, line as u64, memory.get::<[u8; LINE]>(from, line as u64));
    }
    for byte in len / LINE * LINE..len {
        memory.set(to, byte as u64, memory.get::<u8>(from, byte as u64));
    }
}

/// Packs pieces on the device, at any address, into cells.
#[derive(Clone, Copy)]
#[repr(C)]
struct PackBlocks(PackingArgument);

impl Kernel for PackBlocks {
    const MODULE: &Module = &PACKING;
    const NAME: &CStr = c"pack_blocks";

    fn blocks(&self) -> u64 {
        self.0.blocks.into()
    }

    fn twin(&self, memory: &Memory) {
        for (address, piece) in self.0.cells() {
            let Some(shape) = piece.shape else {
                copy_plain(memory, piece.device, address, piece.len);
                continue;
            };
            let mut cell = [0; CELL];
            let len = pack_one(shape, memory.get(piece.device, 0), &mut cell);
            for (position, &line) in (0..).zip(cell[..len].as_chunks::<LINE>().0) {
                memory.set(address, position, line);
            }
        }
    }
}

/// Unpacks cells into pieces on the device, which are aligned to 16 bytes.
#[derive(Clone, Copy)]
#[repr(C)]
struct UnpackBlocks(PackingArgument);

impl Kernel for UnpackBlocks {
    const MODULE: &Module = &PACKING;
    const NAME: &CStr = c"unpack_blocks";

    fn blocks(&self) -> u64 {
        self.0.blocks.into()
    }

    fn twin(&self, memory: &Memory) {
        for (address, piece) in self.0.cells() {
            let Some(shape) = piece.shape else {
                copy_plain(memory, address, piece.device, piece.len);
                continue;
            };
            let len = Header::read(&memory.get::<[u8; HEADER]>(address, 0)).len.min(CELL);
            let mut cell = [0; CELL];
            for (position, line) in (0..).zip(cell[..len].as_chunks_mut::<LINE>().0) {
                *line = memory.get(address, position);
            }
            let mut block = [0; BLOCK];
            Isa::PORTABLE.unpack(shape, &cell, &mut block);
            memory.set(piece.device, 0, block);
        }
    }
}

/// Packs each sample's block only to learn its length.
#[derive(Clone, Copy)]
#[repr(C)]
struct MeasureBlocks {
    /// The address of the samples, in pinned memory.
    samples: u64,
    count: u64,
}

impl Kernel for MeasureBlocks {
    const MODULE: &Module = &PACKING;
    const NAME: &CStr = c"measure_blocks";

    fn blocks(&self) -> u64 {
        self.count.max(1)
    }

    fn twin(&self, memory: &Memory) {
        for index in 0..self.count {
            let [address, shape]: [u64; 2] = memory.get(self.samples, index);
            let len = pack_one(Shape::ALL[shape as usize], memory.get(address, 0), &mut [0; CELL]);
            memory.set(self.samples, 2 * index + 1, len as u64);
        }
    }
}
