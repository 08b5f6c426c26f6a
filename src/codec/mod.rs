//! Lossless codecs for columns in transit.
//!
//! A *block* of 8 KiB is packed on its own into the front of a *cell*, which has room for the worst
//! case. Only that front crosses the link. Since cells lie at fixed places, neither side needs
//! another block's size. The format is never stored, and may change in any release.

mod cell;
mod decimal;
mod host;
mod kernels;
mod patched;
mod piece;
mod planes;
mod scaled;
mod shape;
mod stream;
#[cfg(test)]
mod tests;
mod views;
mod words;

pub(crate) use self::cell::{BLOCK, Block, CELL};
use self::cell::{Cell, Codec, HEADER, Header};
pub(crate) use self::host::{Blocks, pack, packed_len, unpack};
pub(crate) use self::kernels::{
    CellRun, Sample, empty_kernel, enqueue_measurement, enqueue_packed_copy, load_kernels,
};
pub(crate) use self::piece::{MAX_PIECES, Piece};
pub(crate) use self::shape::Shape;
use self::stream::{BURST, Burst, PagePrefetcher, Sink};

// Everything below is inlined into each instruction set's entry point, so that it is vectorised for
// it.

/// Fills in the cell's payload and gives its header. A raw block's payload is the block itself, and
/// is left for the caller to copy.
#[inline(always)]
fn pack_block(
    shape: Shape,
    block: &Block,
    payload: &mut Block,
    scratch: &mut Block,
    prefetcher: &mut PagePrefetcher,
) -> Header {
    let packed = match shape {
        Shape::Words16 => planes::pack::<i16, 1>(block, payload, prefetcher),
        Shape::Words32 => planes::pack_integers::<i32>(block, payload, scratch, prefetcher),
        Shape::Words64 => planes::pack_integers::<i64>(block, payload, scratch, prefetcher),
        Shape::Words128 => planes::pack::<i64, 2>(block, payload, prefetcher),
        Shape::Words256 => planes::pack::<i64, 4>(block, payload, prefetcher),
        Shape::Floats32 => planes::pack_floats::<f32>(block, payload, scratch, prefetcher),
        Shape::Floats64 => planes::pack_floats::<f64>(block, payload, scratch, prefetcher),
        Shape::Offsets32 => planes::pack_offsets::<i32>(block, payload, scratch, prefetcher),
        Shape::Offsets64 => planes::pack_offsets::<i64>(block, payload, scratch, prefetcher),
        Shape::Views => views::pack(block, payload, prefetcher),
    };
    packed.unwrap_or(Header::new(Codec::Raw, BLOCK))
}

#[inline(always)]
fn unpack_block(shape: Shape, header: &Header, payload: &Block, sink: &mut impl Sink) {
    match shape {
        _ if header.codec == Codec::Raw => {
            for burst in payload.as_chunks().0 {
                sink.put(burst);
            }
        }
        Shape::Words16 => planes::unpack::<i16, 1>(header, payload, sink),
        Shape::Words32 => planes::unpack_integers::<i32>(header, payload, sink),
        Shape::Words64 => planes::unpack_integers::<i64>(header, payload, sink),
        Shape::Words128 => planes::unpack::<i64, 2>(header, payload, sink),
        Shape::Words256 => planes::unpack::<i64, 4>(header, payload, sink),
        Shape::Floats32 => planes::unpack_floats::<f32>(header, payload, sink),
        Shape::Floats64 => planes::unpack_floats::<f64>(header, payload, sink),
        Shape::Offsets32 => planes::unpack_offsets::<i32>(header, payload, sink),
        Shape::Offsets64 => planes::unpack_offsets::<i64>(header, payload, sink),
        Shape::Views => views::unpack(header, payload, sink),
    }
}

fn split_cell(cell: &Cell) -> (Header, &Block) {
    let (header, rest) = cell.split_first_chunk::<HEADER>().expect("a cell has a header");
    (Header::read(header), rest.first_chunk().expect("a cell has room for a block"))
}
