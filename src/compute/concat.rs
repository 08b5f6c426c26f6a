//! Joining chunks of any layout into memory of their own.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;

use arrow_schema::{DataType, Field, UnionFields};
use smallvec::smallvec;

use super::Job;
use super::dictionaries::{origin_of_joined, shared_dictionary};
use super::job::{Contents, out_of_bounds};
use super::kernels::{
    Bits, CopyBits, CopyBytes, Piece, SearchQuery, ShiftIntegers, ShiftUnion, ShiftViews,
};
use super::ranges::max_signed;
use super::take::{ChosenRows, integers_of};
use super::views::NewViews;
use crate::column::{DeviceBuffer, DeviceColumn, Layout, Node, Window};
use crate::error::{Error, Result};

impl Job<'_> {
    /// Joins each field's chunks, of which there must be at least one.
    ///
    /// # Safety
    /// The job must hold the chunks, and each must have its field's type.
    pub(super) unsafe fn concat<'c>(
        &mut self,
        columns: impl IntoIterator<Item = (&'c Field, Vec<DeviceColumn>)>,
    ) -> Result<Vec<DeviceColumn>> {
        let mut concatenator =
            Concatenator { job: self, name: "", bytes: Vec::new(), bits: Vec::new() };
        let join = |(field, chunks): (&'c Field, Vec<DeviceColumn>)| {
            concatenator.name = field.name();
            concatenator.column(&chunks, field).map(|joined| origin_of_joined(joined, &chunks))
        };
        let joined = columns.into_iter().map(join).collect::<Result<_>>()?;
        concatenator.launch_copies()?;
        Ok(joined)
    }

    /// Copies an input's rows.
    pub(super) fn concat_one(&mut self, column: &DeviceColumn) -> Result<DeviceColumn> {
        let field = Field::new("", column.data_type().clone(), true);
        // SAFETY: an input is held.
        Ok(unsafe { self.concat([(&field, vec![column.clone()])])? }.swap_remove(0))
    }
}

/// The state of one call of [`Job::concat`], whose safety promise covers all that its methods get.
struct Concatenator<'a, 'job> {
    job: &'a mut Job<'job>,
    name: &'a str,
    /// Plain copies wait here, so that thousands of small ones take few launches.
    bytes: Vec<Piece>,
    bits: Vec<Piece>,
}

impl Concatenator<'_, '_> {
    fn column(&mut self, chunks: &[DeviceColumn], field: &Field) -> Result<DeviceColumn> {
        let data_type = chunks[0].data_type();
        let trusted = chunks.iter().all(DeviceColumn::is_trusted);
        let len = self.total(chunks.iter().map(DeviceColumn::len), 8, "rows")?;
        let has_nulls = chunks.iter().any(|chunk| chunk.nulls().is_some());
        let validity = has_nulls.then(|| self.bits(chunks, len, Bits::validity)).transpose()?;
        let (buffers, children) = match chunks[0].layout() {
            Layout::Null => (smallvec![], vec![]),
            Layout::Bits => (smallvec![self.bits(chunks, len, Bits::values)?], vec![]),
            Layout::Fixed(_) => (smallvec![self.buffer(chunks, 0)?], vec![]),
            Layout::Bytes(width) => {
                let (offsets, reached) = self.offsets(chunks, len, width)?;
                let data = chunks
                    .iter()
                    .zip(reached)
                    .map(|(chunk, bytes)| chunk.buffers()[1].window(bytes));
                (smallvec![offsets, self.windows(data.collect())?], vec![])
            }
            Layout::Views => self.views(chunks, len, validity.as_ref(), trusted)?,
            Layout::List(item, width) => {
                let (offsets, reached) = self.offsets(chunks, len, width)?;
                let items = chunks
                    .iter()
                    .zip(reached)
                    .map(|(chunk, rows)| chunk.children()[0].slice_rows(rows));
                (smallvec![offsets], vec![self.column(&items.collect::<Vec<_>>(), item)?])
            }
            Layout::ListView(item, width) => self.list_view(chunks, item, width)?,
            Layout::FixedList(item, _) => (smallvec![], vec![self.child(chunks, 0, item)?]),
            Layout::Struct(fields) => {
                (smallvec![], self.children(chunks, fields.iter().map(|field| &**field))?)
            }
            Layout::SparseUnion(fields) => (
                smallvec![self.buffer(chunks, 0)?],
                self.children(chunks, fields.iter().map(|(_, field)| &**field))?,
            ),
            Layout::DenseUnion(fields) => self.dense_union(chunks, fields)?,
            Layout::Dictionary { keys, .. } => match shared_dictionary(chunks) {
                Some(values) => (smallvec![self.buffer(chunks, 0)?], vec![values.clone()]),
                // SAFETY: the chunks are held, and dictionaries with these keys.
                None => unsafe {
                    self.job.unite(chunks, keys, &field.clone().with_name(self.name))?
                },
            },
            Layout::RunEnds { ends, values } => self.runs(chunks, ends.data_type(), values)?,
        };
        let data_type = data_type.clone();
        let null_count = chunks.iter().map(DeviceColumn::bitmap_null_count).sum();
        let node = Node { data_type, len, offset: 0, null_count, validity, buffers, children };
        // SAFETY: each part has all the rows, and rows of valid arrays are valid.
        Ok(unsafe { DeviceColumn::new(node, self.job.engine.id, trusted) })
    }

    fn child(
        &mut self,
        chunks: &[DeviceColumn],
        index: usize,
        field: &Field,
    ) -> Result<DeviceColumn> {
        self.column(
            &chunks.iter().filter_map(|chunk| chunk.sliced_child(index)).collect::<Vec<_>>(),
            field,
        )
    }

    fn children<'f>(
        &mut self,
        chunks: &[DeviceColumn],
        fields: impl Iterator<Item = &'f Field>,
    ) -> Result<Vec<DeviceColumn>> {
        fields.enumerate().map(|(index, field)| self.child(chunks, index, field)).collect()
    }

    fn bits(
        &mut self,
        chunks: &[DeviceColumn],
        len: usize,
        bits_of: fn(&DeviceColumn) -> Bits,
    ) -> Result<DeviceBuffer> {
        let to = self.job.zeroed(len.div_ceil(8))?;
        let places = chunks.iter().zip(starts(chunks.iter().map(DeviceColumn::len)));
        self.bits.extend(
            places.map(|(chunk, row)| {
                Piece::new(bits_of(chunk).0, Bits::of(&to, row).0, chunk.len())
            }),
        );
        Ok(to)
    }

    fn buffer(&mut self, chunks: &[DeviceColumn], index: usize) -> Result<DeviceBuffer> {
        self.windows(chunks.iter().map(|chunk| chunk.window(index)).collect())
    }

    fn windows(&mut self, windows: Vec<Window<'_>>) -> Result<DeviceBuffer> {
        let lens = windows.iter().map(|window| window.len);
        let to = self.job.allocate(lens.clone().fold(0, usize::saturating_add))?;
        let places = windows.iter().zip(starts(lens));
        self.bytes.extend(
            places.map(|(from, at)| Piece::new(from.address, to.address() + at as u64, from.len)),
        );
        Ok(to)
    }

    fn launch_copies(&mut self) -> Result<()> {
        // SAFETY: each piece is a chunk's window, and has its place in a buffer allocated for all.
        unsafe {
            self.job.launch_all(CopyBytes::each(&mem::take(&mut self.bytes)))?;
            self.job.launch_all(CopyBits::each(&mem::take(&mut self.bits)))
        }
    }

    /// Returns offsets that run on through all chunks, and the range that each chunk's own offsets
    /// reach.
    fn offsets(
        &mut self,
        chunks: &[DeviceColumn],
        len: usize,
        width: usize,
    ) -> Result<(DeviceBuffer, Vec<Range<usize>>)> {
        let reached = self.job.reached_ranges(chunks, width, self.name)?;
        self.total(reached.iter().map(Range::len), width, "offsets")?;
        let bytes = (len + 1).saturating_mul(width);
        let to = if len == 0 { self.job.zeroed(bytes)? } else { self.job.allocate(bytes)? };
        let places = starts(chunks.iter().map(DeviceColumn::len))
            .zip(starts(reached.iter().map(Range::len)));
        let pieces =
            chunks.iter().zip(&reached).zip(places).filter(|((chunk, _), _)| !chunk.is_empty());
        let pieces = pieces.map(|((chunk, range), (row, position))| {
            // A later chunk's first offset equals the last of the chunk before it.
            let skipped = usize::from(row > 0);
            let from = chunk.window(0).address + (skipped * width) as u64;
            let to = to.address() + ((row + skipped) * width) as u64;
            Piece::new(from, to, chunk.len() + 1 - skipped).moved(range.start, position)
        });
        // SAFETY: a chunk has one more offset than rows, and so has the result.
        unsafe {
            self.job.launch_all(ShiftIntegers::each(&pieces.collect::<Vec<_>>(), width, width))?
        };
        Ok((to, reached))
    }

    fn views(
        &mut self,
        chunks: &[DeviceColumn],
        len: usize,
        validity: Option<&DeviceBuffer>,
        trusted: bool,
    ) -> Result<Contents> {
        let views = self.job.allocate(len.saturating_mul(16))?;
        let mut payload = Vec::new();
        let mut seen = HashMap::new();
        let mut pieces = Vec::new();
        for (chunk, row) in chunks.iter().zip(starts(chunks.iter().map(DeviceColumn::len))) {
            // Batches often share their payload.
            let own = &chunk.buffers()[1..];
            let identity: Vec<_> = own.iter().map(|bytes| (bytes.address(), bytes.len())).collect();
            let first = *seen.entry(identity).or_insert_with(|| {
                payload.extend_from_slice(own);
                payload.len() - own.len()
            });
            let piece =
                Piece::new(chunk.window(0).address, views.address() + 16 * row as u64, chunk.len());
            pieces.push(piece.moved(0, first).limited(own.len()));
        }
        self.launch_copies()?;
        // SAFETY: the result has a view for each row, and they and their validity are queued first.
        unsafe {
            self.job.launch_all(ShiftViews::each(&pieces))?;
            self.job.settle_payload(
                NewViews { views, validity, payload: &payload, trusted },
                1,
                self.name,
            )
        }
    }

    /// Returns chunks whose children can be joined whole. A slice's children hold too much, and a
    /// bad offset would come to point into a neighbour. A take mends both.
    fn tight(&mut self, chunks: &[DeviceColumn]) -> Result<Vec<DeviceColumn>> {
        let tight = |chunk: &DeviceColumn| {
            if chunk.len() >= chunk.unsliced_len() && chunk.is_trusted() {
                return Ok(chunk.clone());
            }
            // SAFETY: the chunk is held, and has its own rows.
            unsafe { self.job.take_one(self.name, chunk, &ChosenRows::first(chunk.len())) }
        };
        chunks.iter().map(tight).collect()
    }

    fn list_view(
        &mut self,
        chunks: &[DeviceColumn],
        item: &Field,
        width: usize,
    ) -> Result<Contents> {
        let chunks = self.tight(chunks)?;
        let items = chunks.iter().map(|chunk| chunk.children()[0].len());
        self.total(items.clone(), width, "offsets")?;
        let sizes = self.buffer(&chunks, 1)?;
        let offsets = self.job.allocate(sizes.len())?;
        let places = starts(chunks.iter().map(DeviceColumn::len)).zip(starts(items));
        let pieces = chunks.iter().zip(places).map(|(chunk, (row, first_item))| {
            Piece::new(
                chunk.window(0).address,
                offsets.address() + (row * width) as u64,
                chunk.len(),
            )
            .moved(0, first_item)
        });
        // SAFETY: each row has an offset on both sides.
        unsafe {
            self.job.launch_all(ShiftIntegers::each(&pieces.collect::<Vec<_>>(), width, width))?
        };
        Ok((smallvec![offsets, sizes], vec![self.child(&chunks, 0, item)?]))
    }

    fn dense_union(&mut self, chunks: &[DeviceColumn], fields: &UnionFields) -> Result<Contents> {
        let chunks = self.tight(chunks)?;
        for index in 0..fields.len() {
            self.total(chunks.iter().map(|chunk| chunk.children()[index].len()), 4, "offsets")?;
        }
        let type_ids = self.buffer(&chunks, 0)?;
        let offsets = self.buffer(&chunks, 1)?;
        self.launch_copies()?;
        let mut shifts = [0; 256];
        for (chunk, row) in chunks.iter().zip(starts(chunks.iter().map(DeviceColumn::len))) {
            let type_ids = type_ids.address() + row as u64;
            let offsets = offsets.address() + 4 * row as u64;
            // SAFETY: these are the chunk's rows in the result, whose copies are queued.
            unsafe {
                self.job.launch(ShiftUnion {
                    type_ids,
                    offsets,
                    len: chunk.len() as u64,
                    shifts,
                })?
            };
            for ((id, _), child) in fields.iter().zip(chunk.children()) {
                shifts[usize::from(id as u8)] += child.len() as u32;
            }
        }
        Ok((
            smallvec![type_ids, offsets],
            self.children(&chunks, fields.iter().map(|(_, field)| &**field))?,
        ))
    }

    /// Copies the runs that the rows lie in, with each chunk's first and last cut to them.
    fn runs(
        &mut self,
        chunks: &[DeviceColumn],
        end_type: &DataType,
        field: &Field,
    ) -> Result<Contents> {
        let width = end_type.primitive_width().unwrap_or(0);
        self.total(chunks.iter().map(DeviceColumn::len), width, "run ends")?;
        for chunk in chunks {
            self.job.check_runs(chunk, self.name)?;
        }
        let queries = chunks.iter().flat_map(|chunk| {
            let ends = &chunk.children()[0];
            let rows = chunk.rows();
            let run_of = |row| SearchQuery {
                sorted: integers_of(ends, end_type),
                len: ends.len() as u64,
                target: row as u64,
            };
            [run_of(rows.start), run_of(rows.end.saturating_sub(1))]
        });
        // SAFETY: a held chunk's run ends are held.
        let found = unsafe { self.job.search(&queries.collect::<Vec<_>>())? };
        let runs_of =
            |(chunk, found): (&DeviceColumn, &[(usize, usize)])| match (found[0].0, found[1].0) {
                _ if chunk.is_empty() => Ok(0..0),
                (first, last) if first <= last && last < chunk.children()[0].len() => {
                    Ok(first..last + 1)
                }
                _ => Err(out_of_bounds(self.name)),
            };
        let runs = chunks.iter().zip(found.chunks(2)).map(runs_of).collect::<Result<Vec<_>>>()?;
        let count: usize = runs.iter().map(Range::len).sum();
        let ends = self.job.allocate(count * width)?;

        let mut pieces = Vec::new();
        let mut values = Vec::new();
        let places =
            starts(chunks.iter().map(DeviceColumn::len)).zip(starts(runs.iter().map(Range::len)));
        for ((chunk, runs), (row, run)) in chunks.iter().zip(&runs).zip(places) {
            let from = chunk.children()[0].slice_rows(runs.clone()).window(0).address;
            let piece = Piece::new(from, ends.address() + (run * width) as u64, runs.len());
            pieces.push(piece.moved(chunk.offset(), row).limited(row + chunk.len()));
            values.push(chunk.children()[1].slice_rows(runs.clone()));
        }
        // SAFETY: each run has an end on both sides.
        let ends = unsafe {
            self.job.launch_all(ShiftIntegers::each(&pieces, width, width))?;
            self.job.column(end_type, count, None, (smallvec![ends], vec![]), true)
        };
        Ok((smallvec![], vec![ends, self.column(&values, field)?]))
    }

    /// Returns the sum, or an error if it does not fit a signed integer of this width.
    fn total(&self, lens: impl Iterator<Item = usize>, width: usize, what: &str) -> Result<usize> {
        match lens.fold(0, usize::saturating_add) {
            total if total <= max_signed(width) => Ok(total),
            total => {
                let reason = format!("{}-bit {what} cannot reach {total}", 8 * width);
                Err(Error::CannotMerge { column: self.name.into(), reason })
            }
        }
    }
}

/// Returns where each part starts when they lie end to end.
pub(super) fn starts(lens: impl Iterator<Item = usize>) -> impl Iterator<Item = usize> {
    lens.scan(0_usize, |next, len| Some(mem::replace(next, next.saturating_add(len))))
}
