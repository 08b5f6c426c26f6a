//! Finding the ranges that rows of varying size reach in their source, and their places in a
//! result.

use std::ops::Range;

use smallvec::smallvec;

use super::Job;
use super::job::out_of_bounds;
use super::kernels::{
    Bits, Integers, List, MeasureRanges, MeasureRuns, MeasureUnion, Piece, Placement, RowRanges,
    ScanTiles, Search, SearchQuery, ShiftIntegers, Spread, SpreadBits, SpreadBytes, SpreadIndices,
    SumTiles, Tiles,
};
use super::take::{ChosenRows, integers_of};
use crate::column::{DeviceBuffer, DeviceColumn, Layout};
use crate::driver::Kernel;
use crate::error::Result;

/// The ranges of some rows, once their lengths are summed.
pub(super) struct MeasuredRanges {
    /// Each row's start in the source.
    pub(super) starts: DeviceBuffer,
    /// Each row's start in the result, and then the total.
    pub(super) positions: DeviceBuffer,
    pub(super) total: usize,
}

impl MeasuredRanges {
    pub(super) fn ranges(&self) -> RowRanges {
        let rows = self.starts.len() as u64 / 8;
        RowRanges { starts: self.starts.address(), lens: self.positions.address(), rows }
    }

    pub(super) fn place(&self, to: &DeviceBuffer, width: usize) -> Placement {
        Placement { ranges: self.ranges(), to: Integers::signed(to.address(), width) }
    }

    fn spread(&self, positions: Range<usize>, from: u64, to: &DeviceBuffer) -> Spread {
        let start = positions.start as u64;
        let end = positions.end as u64;
        Spread { ranges: self.ranges(), start, end, from, to: to.address(), width: 1 }
    }
}

/// Returns the largest value of a signed integer of this many bytes.
pub(super) fn max_signed(width: usize) -> usize {
    usize::MAX >> (65 - 8 * width)
}

impl Job<'_> {
    /// Launches a measuring kernel, and waits for the total.
    ///
    /// # Safety
    /// As for [`Job::launch`], for all but the ranges.
    pub(super) unsafe fn measure<K: Kernel>(
        &mut self,
        rows: usize,
        kernel: impl FnOnce(RowRanges) -> K,
    ) -> Result<MeasuredRanges> {
        let starts = self.scratch(rows)?;
        let positions = self.scratch(rows.saturating_add(1))?;
        let mut measured = MeasuredRanges { starts, positions, total: 0 };
        // SAFETY: the caller's promise, and the ranges are new and have these rows.
        unsafe {
            self.launch(kernel(measured.ranges()))?;
            measured.total = self.sum_up(&measured.positions)?;
        }
        Ok(measured)
    }

    /// Measures some rows of strings, lists or list views, whose offsets have this width. The job must
    /// hold the column, which must have the chosen rows.
    pub(super) fn measure_ranges(
        &mut self,
        column: &DeviceColumn,
        width: usize,
        choice: &ChosenRows,
        name: &str,
    ) -> Result<MeasuredRanges> {
        let integers = |buffer| Integers::signed(column.window(buffer).address, width);
        let has_sizes = matches!(column.layout(), Layout::ListView(..));
        let fault = self.check_bounds(column.is_trusted(), name)?;
        let measure = |ranges| MeasureRanges {
            selection: choice.selection,
            validity: Bits::validity(column),
            offsets: integers(0),
            sizes: if has_sizes { integers(1) } else { Integers::default() },
            limit: column.offset_limit() as u64,
            ranges,
            fault,
        };
        // SAFETY: it reads the chosen rows' offsets, and follows none.
        unsafe { self.measure(choice.len(), measure) }
    }

    /// Measures the rows of a dense union that lie in one child. Each starts at its offset, and the
    /// other rows start at `NONE`. With `takes_nulls`, the child also gets the null rows.
    pub(super) fn measure_union(
        &mut self,
        column: &DeviceColumn,
        type_id: i8,
        child: &DeviceColumn,
        takes_nulls: bool,
        choice: &ChosenRows,
        name: &str,
    ) -> Result<MeasuredRanges> {
        let fault = self.check_bounds(column.is_trusted(), name)?;
        let measure = |ranges| MeasureUnion {
            selection: choice.selection,
            type_ids: column.window(0).address,
            offsets: column.window(1).address,
            type_id: type_id as u64,
            takes_nulls: takes_nulls.into(),
            limit: child.len() as u64,
            ranges,
            fault,
        };
        // SAFETY: it reads the chosen rows' type ids and offsets, and follows none.
        unsafe { self.measure(choice.len(), measure) }
    }

    /// Measures run-end encoded rows. Each row starts at its run, and the total is the number of
    /// the result's runs.
    pub(super) fn measure_runs(
        &mut self,
        column: &DeviceColumn,
        choice: &ChosenRows,
        name: &str,
    ) -> Result<MeasuredRanges> {
        let ends = &column.children()[0];
        let fault = self.check_runs(column, name)?;
        let measure = |ranges| MeasureRuns {
            selection: choice.selection,
            ends: integers_of(ends, ends.data_type()),
            runs: ends.len() as u64,
            offset: column.offset() as u64,
            ranges,
            fault,
        };
        // SAFETY: it searches within the ends.
        unsafe { self.measure(choice.len(), measure) }
    }

    /// Waits for the first and last offset of each held chunk of strings or lists, and checks them.
    /// A bad offset between them stays out of order in a copy, where a download finds it.
    pub(super) fn reached_ranges(
        &mut self,
        chunks: &[DeviceColumn],
        width: usize,
        name: &str,
    ) -> Result<Vec<Range<usize>>> {
        let ends = self.scratch(2 * chunks.len())?;
        let froms = chunks
            .iter()
            .map(|chunk| chunk.window(0))
            .flat_map(|offsets| [offsets.address, offsets.address + (offsets.len - width) as u64]);
        let pieces: Vec<Piece> = froms
            .zip((ends.address()..).step_by(8))
            .map(|(from, to)| Piece::new(from, to, 1))
            .collect();
        // SAFETY: even a chunk without rows has an offset, and each has two words.
        unsafe { self.launch_all(ShiftIntegers::each(&pieces, width, 8))? };
        let ends = self.fetch(&ends)?;
        let range =
            |(chunk, ends): (&DeviceColumn, &[u64])| match ends[0] as usize..ends[1] as usize {
                _ if chunk.is_empty() => Ok(0..0),
                range if range.start <= range.end && range.end <= chunk.offset_limit() => Ok(range),
                _ => Err(out_of_bounds(name)),
            };
        chunks.iter().zip(ends.chunks(2)).map(range).collect()
    }

    /// Replaces each word by the sum of those before it, and waits for the last, which is the
    /// total.
    ///
    /// # Safety
    /// The words must be the job's scratch, and at least one.
    pub(super) unsafe fn sum_up(&mut self, words: &DeviceBuffer) -> Result<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.scan(words)? };
        Ok(self.fetch(&words.slice(words.len() - 8..words.len()))?[0] as usize)
    }

    /// Works like [`Self::sum_up`], without the wait.
    ///
    /// # Safety
    /// As for [`Self::sum_up`].
    pub(super) unsafe fn scan(&mut self, words: &DeviceBuffer) -> Result<()> {
        let mut tiles = Tiles { values: words.address(), len: words.len() as u64 / 8 - 1, sums: 0 };
        let sums = self.scratch(if tiles.count() > 1 { tiles.count() as usize + 1 } else { 0 })?;
        tiles.sums = sums.address();
        // SAFETY: as for `sum_up`, and several tiles have a sum each and one more.
        unsafe {
            if !sums.is_empty() {
                self.launch(SumTiles(tiles))?;
                self.scan(&sums)?;
            }
            self.launch(ScanTiles(tiles))
        }
    }

    /// Waits for the position and the value that answer each query.
    ///
    /// # Safety
    /// The job must hold all that they search.
    pub(super) unsafe fn search(&mut self, queries: &[SearchQuery]) -> Result<Vec<(usize, usize)>> {
        if queries.is_empty() {
            return Ok(Vec::new());
        }
        let answers = self.scratch(2 * queries.len())?;
        let search =
            |(first, queries): (u64, _)| Search { to: answers.address() + 16 * first, queries };
        // SAFETY: the caller's promise, and each has its two words.
        unsafe { self.launch_all(List::each(queries).map(search))? };
        Ok(self
            .fetch(&answers)?
            .chunks(2)
            .map(|pair| (pair[0] as usize, pair[1] as usize))
            .collect())
    }

    /// Copies the first `count` words of some scratch to integers of this width.
    pub(super) fn narrowed(
        &mut self,
        words: &DeviceBuffer,
        count: usize,
        width: usize,
    ) -> Result<DeviceBuffer> {
        let from = words.window(0..8 * count);
        let to = self.allocate(count * width)?;
        let pieces = [Piece::new(from.address, to.address(), count)];
        // SAFETY: both have that many.
        unsafe { self.launch_all(ShiftIntegers::each(&pieces, 8, width))? };
        Ok(to)
    }

    /// Lists the child's rows that the measured rows reach.
    pub(super) fn reached_rows(
        &mut self,
        measured: &MeasuredRanges,
        has_nulls: bool,
    ) -> Result<ChosenRows> {
        let indices = self.scratch(measured.total)?;
        // SAFETY: there is an index for each position.
        unsafe { self.launch(SpreadIndices(measured.spread(0..measured.total, 0, &indices)))? };
        Ok(ChosenRows::of(indices, has_nulls))
    }

    /// Copies the items that the measured rows reach, range by range. It returns `None` unless they have a fixed width.
    ///
    /// # Safety
    /// The job must hold the items, and the ranges must have been checked against them.
    pub(super) unsafe fn reached_items(
        &mut self,
        measured: &MeasuredRanges,
        items: &DeviceColumn,
    ) -> Result<Option<DeviceColumn>> {
        let total = measured.total;
        let spread_bits = |job: &mut Self, from: Bits| {
            let to = job.allocate(total.div_ceil(8))?;
            // SAFETY: the caller's promise, and the padding completes the last word.
            unsafe { job.launch(SpreadBits(measured.spread(0..total, from.0, &to))) }.map(|()| to)
        };
        let values = match items.layout() {
            Layout::Bits => spread_bits(self, Bits::values(items))?,
            Layout::Fixed(width) => {
                let to = self.allocate(total.saturating_mul(width))?;
                let spread = Spread {
                    width: width as u64,
                    ..measured.spread(0..to.len(), items.window(0).address, &to)
                };
                // SAFETY: the caller's promise, and the padding completes the last 16 bytes.
                unsafe { self.launch(SpreadBytes(spread))? };
                to
            }
            _ => return Ok(None),
        };
        let validity =
            items.nulls().map(|_| spread_bits(self, Bits::validity(items))).transpose()?;
        // SAFETY: both buffers have all the items.
        Ok(Some(unsafe {
            self.column(items.data_type(), total, validity, (smallvec![values], vec![]), true)
        }))
    }

    /// Copies the bytes at these positions of the result into a new buffer.
    ///
    /// # Safety
    /// Counted from `from`, the ranges must lie in memory that the job holds. The positions must be
    /// those of whole rows.
    pub(super) unsafe fn reached_bytes(
        &mut self,
        measured: &MeasuredRanges,
        positions: Range<usize>,
        from: u64,
    ) -> Result<DeviceBuffer> {
        let bytes = self.allocate(positions.len())?;
        // SAFETY: the caller's promise, and the padding completes the last 16 bytes.
        unsafe { self.launch(SpreadBytes(measured.spread(positions, from, &bytes)))? };
        Ok(bytes)
    }
}
