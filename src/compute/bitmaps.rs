//! Masks and validities.

use std::iter;

use arrow_schema::DataType;
use smallvec::smallvec;

use super::kernels::{
    AndBits, Bits, CountBits, Integers, List, ListBits, PackBytes, SearchQuery, Stretches,
};
use super::nulls::is_null_type;
use super::take::ChosenRows;
use super::{Compute, Job};
use crate::column::{DeviceBuffer, DeviceColumn, Kept, Node};
use crate::error::{Error, Result};

/// A bitmap of whole words whose set bits are counted, and can be listed.
pub(super) struct CountedBits {
    stretches: Stretches,
    _memory: [DeviceBuffer; 2],
    pub(super) count: usize,
}

impl CountedBits {
    fn listing(&self, to: &DeviceBuffer) -> ListBits {
        ListBits {
            stretches: self.stretches,
            first_row: 0,
            first: 0,
            end: self.count as u64,
            to: to.address(),
        }
    }
}

impl Job<'_> {
    /// Returns the AND of the inputs as a new bitmap, which is clear past its end.
    ///
    /// # Safety
    /// There must be an input. Each must have `len` bits, in memory that the job holds.
    pub(super) unsafe fn and(&mut self, inputs: &[Bits], len: usize) -> Result<DeviceBuffer> {
        let to = self.allocate(len.div_ceil(8))?;
        let mut so_far = Bits::ALL;
        for inputs in inputs.chunks(AndBits::INPUTS - 1) {
            let inputs = [inputs, &[so_far]].concat();
            let and = |(_, inputs)| AndBits { to: to.address(), len: len as u64, inputs };
            // SAFETY: the caller's promise, and the padding completes the last word.
            unsafe { self.launch_all(List::each(&inputs).map(and))? };
            so_far = Bits::of(&to, 0);
        }
        Ok(to)
    }

    /// Copies a column's rows of one of its bitmaps. The column must be an input of the job, as
    /// must every column that the methods here take.
    pub(super) fn copy_bits(
        &mut self,
        column: &DeviceColumn,
        bitmap: &DeviceBuffer,
    ) -> Result<DeviceBuffer> {
        // SAFETY: a column's bitmaps have a bit for each of its rows.
        unsafe { self.and(&[Bits::of(bitmap, column.offset())], column.len()) }
    }

    /// Returns the column's validity starting at bit zero. It is copied only if the column has an
    /// offset.
    pub(super) fn validity_of(&mut self, column: &DeviceColumn) -> Result<Option<DeviceBuffer>> {
        let from_zero = |bitmap: &DeviceBuffer| match column.offset() {
            0 => Ok(bitmap.slice(0..column.len().div_ceil(8))),
            _ => self.copy_bits(column, bitmap),
        };
        column.nulls().map(from_zero).transpose()
    }

    /// Returns a bitmap of the mask's rows that are true and not null.
    pub(super) fn true_rows(&mut self, mask: &DeviceColumn) -> Result<DeviceBuffer> {
        let mask = &self.typed_nulls(mask, &DataType::Boolean)?;
        // SAFETY: as in `copy_bits`.
        unsafe { self.and(&[Bits::values(mask), Bits::validity(mask)], mask.len()) }
    }

    /// Makes a column of fixed width from new values and the nulls of `like`.
    ///
    /// # Safety
    /// `values` must have one of this type for each row.
    pub(super) unsafe fn with_values(
        &mut self,
        like: &DeviceColumn,
        data_type: &DataType,
        values: DeviceBuffer,
    ) -> Result<DeviceColumn> {
        let data_type = data_type.clone();
        let validity = self.validity_of(like)?;
        let len = like.len();
        let null_count = like.bitmap_null_count();
        let buffers = smallvec![values];
        let node =
            Node { data_type, len, offset: 0, null_count, validity, buffers, children: vec![] };
        // SAFETY: the caller's promise, and the same bits have the same count.
        Ok(unsafe { DeviceColumn::new(node, self.engine.id, true) }
            .with_origin_of(like, Kept::Name))
    }

    /// Counts a bitmap's set bits, and waits for the count.
    ///
    /// # Safety
    /// The job must have allocated the bitmap, and it must be clear past its end.
    pub(super) unsafe fn count(&mut self, bitmap: DeviceBuffer) -> Result<CountedBits> {
        let len = bitmap.len().div_ceil(4) as u64;
        let counts = self.scratch(len.div_ceil(Stretches::WORDS) as usize + 1)?;
        let stretches = Stretches { words: bitmap.address(), len, counts: counts.address() };
        // SAFETY: the caller's promise, and there is a count for each stretch and one more.
        let count = unsafe {
            self.launch(CountBits(stretches))?;
            self.sum_up(&counts)?
        };
        Ok(CountedBits { stretches, _memory: [bitmap, counts], count })
    }

    /// Waits for the number of rows whose bit is set in every input.
    ///
    /// # Safety
    /// As for [`Job::and`].
    pub(super) unsafe fn count_and(&mut self, inputs: &[Bits], len: usize) -> Result<usize> {
        // SAFETY: the caller's promise, and the job has just made the bitmap.
        unsafe {
            let bitmap = self.and(inputs, len)?;
            Ok(self.count(bitmap)?.count)
        }
    }

    /// Lists the rows whose bits are set, in order.
    pub(super) fn list(&mut self, counted: &CountedBits) -> Result<ChosenRows> {
        let indices = self.scratch(counted.count)?;
        // SAFETY: there is an index for each set bit, and nothing has written the bitmap since.
        unsafe { self.launch(counted.listing(&indices))? };
        Ok(ChosenRows::of(indices, false))
    }

    /// Prepares to list the set rows in windows of this many, which must be a multiple of 32. It waits to find
    /// where each starts. `counted` must be kept until the rows are taken.
    pub(super) fn list_in_windows(
        &mut self,
        counted: &CountedBits,
        len: usize,
    ) -> Result<ChosenRows> {
        let indices = self.scratch(len)?;
        let (all, words) = (counted.listing(&indices), Stretches::WORDS);
        let stretches = all.stretches.len.div_ceil(words);
        let sorted = Integers::new(all.stretches.counts, 8, false);
        let queries: Vec<_> = (0..all.end)
            .step_by(len)
            .map(|target| SearchQuery { sorted, len: stretches, target })
            .collect();
        // SAFETY: each stretch has a count.
        let ends: Vec<_> = unsafe { self.search(&queries)? }
            .iter()
            .map(|&(end, _)| end as u64)
            .chain([stretches])
            .collect();
        let window = |(query, ends): (&SearchQuery, &[u64])| {
            let (skipped, whole) = (ends[0] - 1, all.stretches);
            let stretches = Stretches {
                words: whole.words + 4 * words * skipped,
                len: whole.len.min(ends[1] * words) - words * skipped,
                counts: whole.counts + 8 * skipped,
            };
            let end = all.end.min(query.target + len as u64);
            ListBits { stretches, first_row: 32 * words * skipped, first: query.target, end, ..all }
        };
        let mut rows = ChosenRows::of(indices, false);
        rows.selection.len = all.end;
        rows.windows = queries.iter().zip(ends.windows(2)).map(window).collect();
        Ok(rows)
    }
}

pub(super) fn check_mask(mask: &DeviceColumn, rows: usize) -> Result<()> {
    if *mask.data_type() != DataType::Boolean && !is_null_type(mask.data_type()) {
        return Err(Error::wrong_type("", mask.data_type(), "a Boolean mask"));
    }
    mask.check_no_extension("")?;
    Error::check_len("", rows, mask.len())
}

impl Compute {
    pub(crate) fn to_boolean(&self, bytes: &DeviceColumn) -> Result<DeviceColumn> {
        if !matches!(bytes.data_type(), DataType::UInt8 | DataType::Int8) {
            return Err(Error::wrong_type("", bytes.data_type(), "UInt8 or Int8"));
        }
        self.run([bytes], |job| {
            let from = bytes.window(0).address;
            let bits = job.allocate(bytes.len().div_ceil(8))?;
            // SAFETY: each row has a byte and a bit, and the padding completes the last word.
            unsafe {
                job.launch(PackBytes { from, to: bits.address(), len: bytes.len() as u64 })?;
                job.with_values(bytes, &DataType::Boolean, bits)
            }
        })
    }

    pub(crate) fn with_validity(
        &self,
        column: &DeviceColumn,
        mask: &DeviceColumn,
    ) -> Result<DeviceColumn> {
        let data_type = column.data_type();
        if !column.layout().has_validity() && !is_null_type(data_type) {
            return Err(Error::wrong_type("", data_type, "a type with a validity bitmap"));
        }
        check_mask(mask, column.len())?;
        self.run([column, mask], |job| {
            if is_null_type(data_type) {
                return Ok(column.clone());
            }
            let contents = job.contents_from_zero(column)?;
            let validity = Some(job.true_rows(mask)?);
            // What lay under a null may be anything.
            let trusted = column.is_trusted() && column.nulls().is_none();
            // SAFETY: the rows are the column's own, and hiding some keeps it valid.
            let masked = unsafe {
                job.column(column.data_type(), column.len(), validity, contents, trusted)
            };
            Ok(masked.sliced_like(column).with_origin_of(column, Kept::Type))
        })
    }

    /// Returns [`DeviceColumn::bitmap_null_count`], and blocks to count the nulls where that is not
    /// known.
    pub(crate) fn bitmap_null_count(&self, column: &DeviceColumn) -> Result<usize> {
        self.engine.health().check()?;
        self.engine.check_owns(column)?;
        if let Some(count) = column.bitmap_null_count() {
            return Ok(count);
        }
        // SAFETY: an input's bitmap has a bit for each row.
        let valid = self.run([column], |job| unsafe {
            job.count_and(&[Bits::validity(column)], column.len())
        })?;
        Ok(column.len() - valid)
    }

    /// Returns a column's rows of one of its bitmaps, starting on a byte. They are copied only if
    /// they start within a byte.
    pub(crate) fn whole_bytes(
        &self,
        column: &DeviceColumn,
        bitmap: &DeviceBuffer,
    ) -> Result<DeviceBuffer> {
        let rows = column.rows();
        match rows.start % 8 {
            0 => Ok(bitmap.slice(rows.start / 8..rows.end.div_ceil(8))),
            _ => self.run(iter::once(column), |job| job.copy_bits(column, bitmap)),
        }
    }
}
