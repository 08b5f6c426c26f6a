//! The chunks of a dataset: their filters, and the memory that decoding them takes.

use std::ops::Range;

use rust_hdf5::Filter;
use rust_hdf5::format::messages::filter::{
    FILTER_BLOSC, FILTER_BSHUF, FILTER_DEFLATE, FILTER_FLETCHER32, FILTER_LZ4, FILTER_LZF,
    FILTER_NBIT, FILTER_SCALEOFFSET, FILTER_SHUFFLE, FILTER_ZSTD,
};

use crate::io::files::input::InputFile;
use crate::io::files::{FileResult, Problem};
use crate::tuning::hdf5::MAX_TOUCHED_BYTES;

const COMPRESSORS: [u16; 6] =
    [FILTER_DEFLATE, FILTER_LZF, FILTER_ZSTD, FILTER_LZ4, FILTER_BLOSC, FILTER_BSHUF];

const OTHER_FILTERS: [u16; 4] =
    [FILTER_SHUFFLE, FILTER_FLETCHER32, FILTER_NBIT, FILTER_SCALEOFFSET];

/// `rust_hdf5` lets a filter decode to this many times a chunk for each compressor that is yet to
/// be undone.
const GROWTH: usize = 5;

/// `rust_hdf5` keeps about this many bytes of records for each chunk of a read.
const BOOKKEEPING_BYTES: usize = 256;

/// A range of indices on each axis.
#[derive(Clone)]
pub(super) struct Hyperslab {
    pub(super) starts: Vec<u64>,
    pub(super) counts: Vec<u64>,
}

impl Hyperslab {
    pub(super) fn len(&self) -> usize {
        self.counts.iter().product::<u64>() as usize
    }
}

pub(super) struct ChunkLayout {
    pub(super) shape: Vec<u64>,
    pub(super) bytes: usize,
}

impl ChunkLayout {
    pub(super) fn new(shape: Vec<u64>, element_bytes: usize) -> Self {
        let shape: Vec<_> = shape.into_iter().map(|len| len.max(1)).collect();
        let bytes = shape.iter().fold(element_bytes, |all, &len| all.saturating_mul(len as usize));
        Self { shape, bytes }
    }

    /// Refuses unknown filters, and chunks that are too large to decode. `rust_hdf5` checks what
    /// each filter's own header claims against the size of a chunk, so bounding that size bounds
    /// them all.
    pub(super) fn check(&self, filters: &[Filter], path: &str) -> FileResult<()> {
        let mut most = self.bytes;
        for (position, filter) in filters.iter().enumerate() {
            if !COMPRESSORS.contains(&filter.id) && !OTHER_FILTERS.contains(&filter.id) {
                let id = filter.id;
                let name = filter.name.as_deref().unwrap_or("unknown");
                return Err(Problem::Unsupported(format!(
                    "{path} needs the filter {id} ({name:.40}); write it with gzip or Zstandard"
                )));
            }
            let is_followed = filters[position + 1..].iter().any(|it| it.id != FILTER_FLETCHER32);
            if COMPRESSORS.contains(&filter.id) && is_followed {
                most = most.saturating_add(BOOKKEEPING_BYTES).saturating_mul(GROWTH);
            }
        }
        InputFile::check_size(most).map(drop)
    }

    /// Returns the range of chunks that a hyperslab touches on each axis.
    pub(super) fn touched_by(&self, slab: &Hyperslab) -> Vec<Range<u64>> {
        let axes = slab.starts.iter().zip(&slab.counts).zip(&self.shape);
        axes.map(|((start, count), &len)| start / len..(start + count).div_ceil(len)).collect()
    }

    /// Fills `out` with a slab, by reads that each touch few enough chunks.
    pub(super) fn read_in_parts<T: Clone + Default>(
        &self,
        slab: &Hyperslab,
        out: &mut [T],
        read: &impl Fn(&Hyperslab, &mut [T]) -> FileResult<()>,
    ) -> FileResult<()> {
        let Some((axis, first, second)) = self.halve(slab) else { return read(slab, out) };
        // Each index on the earlier axes has a run in `out`, which the halves share.
        let runs = slab.counts[..axis].iter().product::<u64>() as usize;
        let run_len = out.len() / runs;
        let middle = run_len / slab.counts[axis] as usize * first.counts[axis] as usize;
        for (half, share) in [(first, 0..middle), (second, middle..run_len)] {
            if runs == 1 {
                self.read_in_parts(&half, &mut out[share], read)?;
                continue;
            }
            let mut values = vec![T::default(); runs * share.len()];
            self.read_in_parts(&half, &mut values, read)?;
            for (run, values) in out.chunks_mut(run_len).zip(values.chunks_mut(share.len())) {
                run[share.clone()].swap_with_slice(values);
            }
        }
        Ok(())
    }

    /// Cuts a slab that touches too many chunks between two of them, and returns the axis and the
    /// halves.
    fn halve(&self, slab: &Hyperslab) -> Option<(usize, Hyperslab, Hyperslab)> {
        let touched = self.touched_by(slab);
        let counts = || touched.iter().map(|range| (range.end - range.start) as usize);
        let each = self.bytes.saturating_add(BOOKKEEPING_BYTES);
        if counts().fold(each, usize::saturating_mul) <= MAX_TOUCHED_BYTES {
            return None;
        }
        let axis = counts().position(|count| count > 1)?;
        let middle = touched[axis].start.midpoint(touched[axis].end) * self.shape[axis];
        let mut first = slab.clone();
        let mut second = slab.clone();
        first.counts[axis] = middle - slab.starts[axis];
        second.counts[axis] -= first.counts[axis];
        second.starts[axis] = middle;
        Some((axis, first, second))
    }
}
