//! Choosing rows of any layout. A filter is a take of the rows that its mask lists.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;

use arrow_schema::{DataType, UnionFields};
use smallvec::smallvec;

use super::Job;
use super::job::Contents;
use super::kernels::{
    Bits, CheckAscending, FaultWord, GatherBits, GatherValues, Gathered, Gathering, Integers, List,
    ListBits, NONE, PlaceOffsets, PlaceRunEnds, PlaceSizes, ResolveIndices, Selection,
};
use super::ranges::{MeasuredRanges, max_signed};
use super::take_text::has_payload;
use super::views::NewViews;
use crate::column::{DeviceBuffer, DeviceColumn, Layout};
use crate::error::{Error, Result};

/// The rows of a result, as positions in its source. They lie in a job's scratch, where nobody can
/// change them once they are checked.
#[derive(Clone)]
pub(super) struct ChosenRows {
    pub(super) selection: Selection,
    /// Whether some of them may be null rows, which have no position.
    pub(super) has_nulls: bool,
    pub(super) indices: DeviceBuffer,
    /// If there are any, `indices` has room for only some of the rows, and each of these lists the next ones in it.
    /// Only columns whose rows all have one size can be taken so.
    pub(super) windows: Vec<ListBits>,
}

impl ChosenRows {
    pub(super) fn of(indices: DeviceBuffer, has_nulls: bool) -> Self {
        let len = indices.len() as u64 / 8;
        let selection = Selection { indices: indices.address(), base: 0, group: 1, len };
        Self { selection, has_nulls, indices, windows: Vec::new() }
    }

    pub(super) fn first(len: usize) -> Self {
        let none = Self::of(DeviceBuffer::EMPTY, false);
        Self { selection: Selection { len: len as u64, ..none.selection }, ..none }
    }

    pub(super) fn len(&self) -> usize {
        self.selection.len as usize
    }

    /// Returns some of the rows, for a source that starts at row `base` of the whole one.
    pub(super) fn slice(&self, rows: Range<usize>, base: usize) -> Self {
        let indices = self.selection.indices + 8 * rows.start as u64;
        let selection = Selection { indices, base: base as u64, group: 1, len: rows.len() as u64 };
        Self { selection, ..self.clone() }
    }

    /// Returns the items of these rows, where each row is made of `size` items.
    fn times(&self, size: usize) -> Option<Self> {
        let len = self
            .selection
            .len
            .checked_mul(size as u64)
            .filter(|&len| i64::try_from(len).is_ok())?;
        let group = self.selection.group.saturating_mul(size as u64);
        Some(Self { selection: Selection { len, group, ..self.selection }, ..self.clone() })
    }
}

/// Returns the widest word in which values of this width at this address can be moved.
pub(super) fn unit_of(width: usize, address: u64) -> usize {
    1 << (width | address as usize | 16).trailing_zeros()
}

/// Describes an integer column's values, or a dictionary's keys, for a kernel.
pub(super) fn integers_of(column: &DeviceColumn, of_type: &DataType) -> Integers {
    let width = of_type.primitive_width().unwrap_or(0);
    Integers::new(column.window(0).address, width, of_type.is_signed_integer())
}

impl Job<'_> {
    /// Turns a column of indices into rows below `rows`. Any other index is reported, and becomes
    /// null.
    ///
    /// # Safety
    /// The job must hold the column, and `indices` must be its own.
    pub(super) unsafe fn resolve(
        &mut self,
        column: &DeviceColumn,
        indices: Integers,
        rows: usize,
        fault: FaultWord,
    ) -> Result<ChosenRows> {
        let to = self.scratch(column.len())?;
        let validity = Bits::validity(column);
        let len = column.len() as u64;
        let rows = rows as u64;
        // SAFETY: the caller's promise, and each row has a word.
        unsafe {
            self.launch(ResolveIndices {
                indices,
                validity,
                len,
                rows,
                if_null: NONE,
                to: to.address(),
                fault,
            })?
        };
        Ok(ChosenRows::of(to, column.validity().is_some()))
    }

    /// Checks that a held column's run ends ascend, unless it is trusted, since a search would not
    /// notice. The caller can report more to the check that this returns.
    pub(super) fn check_runs(&mut self, column: &DeviceColumn, name: &str) -> Result<FaultWord> {
        let ends = &column.children()[0];
        let fault = self.check_bounds(column.is_trusted(), name)?;
        let len = if column.is_trusted() { 0 } else { ends.len() as u64 };
        // SAFETY: it reads the ends' own rows.
        unsafe {
            self.launch(CheckAscending {
                ends: integers_of(ends, ends.data_type()),
                len,
                least_step: 1,
                fault,
            })?
        };
        Ok(fault)
    }

    /// Takes the same rows of several named columns.
    ///
    /// # Safety
    /// The job must hold the columns, and each must have all the chosen rows.
    pub(super) unsafe fn take<'c>(
        &mut self,
        columns: impl IntoIterator<Item = (&'c str, &'c DeviceColumn)>,
        choice: &ChosenRows,
    ) -> Result<Vec<DeviceColumn>> {
        let columns: Vec<_> = columns.into_iter().collect();
        let is_text = |column| choice.len() > 0 && has_payload(column);
        // The other columns are queued first, so that the device has work while the host describes the text.
        let mut taker = Taker {
            job: self,
            name: "",
            values: BTreeMap::new(),
            bits: BTreeMap::new(),
            whole: choice,
        };
        let mut taken = Vec::new();
        for &(name, column) in &columns {
            taker.name = name;
            taken.push((!is_text(column)).then(|| taker.column(column, choice)).transpose()?);
        }
        taker.launch_gathers()?;
        let texts = columns.iter().filter(|(_, column)| is_text(column));
        let sizes = taker.job.zeroed_scratch(2 * texts.clone().count())?;
        let mut measured = Vec::new();
        for (&(name, column), sizes) in texts.zip((sizes.address()..).step_by(16)) {
            // SAFETY: the caller's promise, and each has two words.
            measured.push(unsafe { taker.job.measure_text(name, column, choice, sizes)? });
        }
        let sizes = if measured.is_empty() { Vec::new() } else { taker.job.fetch(&sizes)? };
        let left = columns.iter().zip(&mut taken).filter(|(_, taken)| taken.is_none());
        for ((&(name, column), taken), (measured, &sizes)) in
            left.zip(measured.iter().zip(sizes.as_chunks().0))
        {
            taker.name = name;
            // SAFETY: these are the sizes of that column.
            let contents = unsafe { taker.job.copy_text(column, measured, sizes)? };
            *taken = Some(taker.column_with(column, choice, contents)?);
        }
        taker.launch_gathers()?;
        Ok(taken.into_iter().flatten().collect())
    }

    /// # Safety
    /// As for [`Job::take`].
    pub(super) unsafe fn take_one(
        &mut self,
        name: &str,
        column: &DeviceColumn,
        choice: &ChosenRows,
    ) -> Result<DeviceColumn> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.take([(name, column)], choice)? }.swap_remove(0))
    }
}

/// The state of one call of [`Job::take`], whose safety promise covers all that its methods get.
struct Taker<'a, 'job> {
    job: &'a mut Job<'job>,
    name: &'a str,
    /// Gathers wait here, so that all columns share a launch and one read of the indices.
    values: BTreeMap<Selection, Vec<Gathered>>,
    bits: BTreeMap<Selection, Vec<Gathered>>,
    /// The rows of the outermost columns.
    whole: &'a ChosenRows,
}

impl Taker<'_, '_> {
    fn column(&mut self, column: &DeviceColumn, choice: &ChosenRows) -> Result<DeviceColumn> {
        self.column_with(column, choice, None)
    }

    /// Takes a column, whose buffers after the validity may have been taken already.
    fn column_with(
        &mut self,
        column: &DeviceColumn,
        choice: &ChosenRows,
        taken: Option<Contents>,
    ) -> Result<DeviceColumn> {
        let layout = column.layout();
        let may_have_nulls =
            layout.has_validity() && (choice.has_nulls || column.nulls().is_some());
        let validity =
            may_have_nulls.then(|| self.bits(Bits::validity(column), choice)).transpose()?;
        let contents = match layout {
            _ if let Some(contents) = taken => contents,
            Layout::Null => (smallvec![], vec![]),
            Layout::Bits => (smallvec![self.bits(Bits::values(column), choice)?], vec![]),
            Layout::Fixed(width) => (smallvec![self.fixed(column, width, 0, choice)?], vec![]),
            Layout::Bytes(width) => self.bytes(column, width, choice)?,
            Layout::Views => self.views(column, validity.as_ref(), choice)?,
            Layout::List(_, width) => self.list(column, width, choice)?,
            Layout::ListView(_, width) => self.list_view(column, width, choice)?,
            Layout::FixedList(_, size) => {
                (smallvec![], self.children(column, &self.times(choice, size)?)?)
            }
            Layout::Struct(_) => (smallvec![], self.children(column, choice)?),
            Layout::SparseUnion(fields) => {
                (smallvec![self.type_ids(column, fields, choice)?], self.children(column, choice)?)
            }
            Layout::DenseUnion(fields) => self.dense_union(column, fields, choice)?,
            Layout::Dictionary { keys, .. } => {
                let width = keys.primitive_width().unwrap_or(0);
                (smallvec![self.fixed(column, width, 0, choice)?], column.children().to_vec())
            }
            Layout::RunEnds { ends, .. } => self.runs(column, ends.data_type(), choice)?,
        };
        // SAFETY: each part has the chosen rows, and rows of a valid array are valid.
        Ok(unsafe {
            self.job.column(
                column.data_type(),
                choice.len(),
                validity,
                contents,
                column.is_trusted(),
            )
        })
    }

    fn children(
        &mut self,
        column: &DeviceColumn,
        choice: &ChosenRows,
    ) -> Result<Vec<DeviceColumn>> {
        column.sliced_children().map(|child| self.column(&child, choice)).collect()
    }

    fn bits(&mut self, from: Bits, choice: &ChosenRows) -> Result<DeviceBuffer> {
        let to = self.job.allocate(choice.len().div_ceil(8))?;
        let gathered = Gathered { from: from.0, to: to.address(), ..Gathered::default() };
        self.bits.entry(choice.selection).or_default().push(gathered);
        Ok(to)
    }

    /// Gathers the chosen rows of the column's first buffer.
    fn fixed(
        &mut self,
        column: &DeviceColumn,
        width: usize,
        if_none: u8,
        choice: &ChosenRows,
    ) -> Result<DeviceBuffer> {
        let from = column.window(0).address;
        let to = self.job.allocate(choice.len().saturating_mul(width))?;
        let unit = unit_of(width, from);
        let gathered =
            Gathered { from, to: to.address(), width: unit as u64, if_none: if_none.into() };
        self.values.entry(self.times(choice, width / unit)?.selection).or_default().push(gathered);
        Ok(to)
    }

    fn launch_gathers(&mut self) -> Result<()> {
        let (values, bits) = (mem::take(&mut self.values), mem::take(&mut self.bits));
        if values.is_empty() && bits.is_empty() {
            return Ok(());
        }
        let all_at_once = self.whole.windows.is_empty().then_some(None);
        for window in self.whole.windows.iter().copied().map(Some).chain(all_at_once) {
            // SAFETY: each source has the chosen rows, and each result was allocated for them. The indices have room
            // for any window.
            unsafe {
                self.job.launch_all(window)?;
                self.job.launch_all(gatherings(&values, window).into_iter().map(GatherValues))?;
                self.job.launch_all(gatherings(&bits, window).into_iter().map(GatherBits))?;
            }
        }
        Ok(())
    }

    fn views(
        &mut self,
        column: &DeviceColumn,
        validity: Option<&DeviceBuffer>,
        choice: &ChosenRows,
    ) -> Result<Contents> {
        let views = self.fixed(column, 16, 0, choice)?;
        let payload = &column.buffers()[1..];
        if !payload.is_empty() {
            self.launch_gathers()?;
        }
        // SAFETY: the views are new, and queued if there is a payload to point into.
        unsafe {
            self.job.settle_payload(
                NewViews { views, validity, payload, trusted: column.is_trusted() },
                2,
                self.name,
            )
        }
    }

    fn offsets(
        &mut self,
        measured: &MeasuredRanges,
        width: usize,
        choice: &ChosenRows,
    ) -> Result<DeviceBuffer> {
        self.check_fits(measured.total, width, "offsets")?;
        self.job.narrowed(&measured.positions, choice.len() + 1, width)
    }

    fn bytes(
        &mut self,
        column: &DeviceColumn,
        width: usize,
        choice: &ChosenRows,
    ) -> Result<Contents> {
        let data = &column.buffers()[1];
        let measured = self.job.measure_ranges(column, width, choice, self.name)?;
        let offsets = self.offsets(&measured, width, choice)?;
        // SAFETY: the measured ranges lie in the data.
        let data = unsafe { self.job.reached_bytes(&measured, 0..measured.total, data.address())? };
        Ok((smallvec![offsets, data], vec![]))
    }

    /// Takes the child's rows that `measured` reaches. It must have been checked against this
    /// child.
    fn reached(
        &mut self,
        child: &DeviceColumn,
        measured: MeasuredRanges,
        has_nulls: bool,
    ) -> Result<DeviceColumn> {
        // SAFETY: the job holds a held column's children.
        if !has_nulls && let Some(items) = unsafe { self.job.reached_items(&measured, child)? } {
            return Ok(items);
        }
        let rows = match child.layout() {
            Layout::Null => ChosenRows::first(measured.total),
            _ => self.job.reached_rows(&measured, has_nulls)?,
        };
        drop(measured);
        // SAFETY: the job holds a held column's children, and the rows lie in this one.
        unsafe { self.job.take_one(self.name, child, &rows) }
    }

    fn list(
        &mut self,
        column: &DeviceColumn,
        width: usize,
        choice: &ChosenRows,
    ) -> Result<Contents> {
        let items = &column.children()[0];
        let measured = self.job.measure_ranges(column, width, choice, self.name)?;
        let offsets = self.offsets(&measured, width, choice)?;
        Ok((smallvec![offsets], vec![self.reached(items, measured, false)?]))
    }

    /// Rows may overlap, so the items are copied only where that at least halves them.
    fn list_view(
        &mut self,
        column: &DeviceColumn,
        width: usize,
        choice: &ChosenRows,
    ) -> Result<Contents> {
        let items = &column.children()[0];
        let measured = self.job.measure_ranges(column, width, choice, self.name)?;
        let compacts = measured.total <= (items.len() / 2).min(max_signed(width));
        let starts = if compacts { &measured.positions } else { &measured.starts };
        let offsets = self.job.narrowed(starts, choice.len(), width)?;
        // Sizes are the differences of the positions, which a saturated sum has lost.
        self.check_fits(measured.total, 8, "sizes")?;
        let sizes = self.job.allocate(offsets.len())?;
        // SAFETY: each row has a size.
        unsafe { self.job.launch(PlaceSizes(measured.place(&sizes, width)))? };
        let items = if compacts { self.reached(items, measured, false)? } else { items.clone() };
        Ok((smallvec![offsets, sizes], vec![items]))
    }

    /// A union has no nulls of its own, so a null row is a null of its first field.
    fn type_ids(
        &mut self,
        column: &DeviceColumn,
        fields: &UnionFields,
        choice: &ChosenRows,
    ) -> Result<DeviceBuffer> {
        match fields.iter().next() {
            None if choice.has_nulls && choice.len() > 0 => {
                Err(Error::wrong_type(self.name, column.data_type(), "a type that can be null"))
            }
            first => self.fixed(column, 1, first.map_or(0, |(id, _)| id as u8), choice),
        }
    }

    fn dense_union(
        &mut self,
        column: &DeviceColumn,
        fields: &UnionFields,
        choice: &ChosenRows,
    ) -> Result<Contents> {
        let type_ids = self.type_ids(column, fields, choice)?;
        let offsets = self.job.zeroed(choice.len().saturating_mul(4))?;
        let mut children = Vec::new();
        for ((type_id, _), child) in fields.iter().zip(column.children()) {
            let takes_nulls = choice.has_nulls && children.is_empty();
            let measured =
                self.job.measure_union(column, type_id, child, takes_nulls, choice, self.name)?;
            self.check_fits(measured.total, 4, "offsets")?;
            // SAFETY: each row has an offset.
            unsafe { self.job.launch(PlaceOffsets(measured.place(&offsets, 4)))? };
            children.push(self.reached(child, measured, takes_nulls)?);
        }
        Ok((smallvec![type_ids, offsets], children))
    }

    fn runs(
        &mut self,
        column: &DeviceColumn,
        end_type: &DataType,
        choice: &ChosenRows,
    ) -> Result<Contents> {
        let values = &column.children()[1];
        let width = end_type.primitive_width().unwrap_or(0);
        self.check_fits(choice.len(), width, "run ends")?;
        let measured = self.job.measure_runs(column, choice, self.name)?;
        let ends = self.job.allocate(measured.total * width)?;
        // SAFETY: the result has an end for each run that was found.
        let ends = unsafe {
            self.job.launch(PlaceRunEnds(measured.place(&ends, width)))?;
            self.job.column(end_type, measured.total, None, (smallvec![ends], vec![]), true)
        };
        Ok((smallvec![], vec![ends, self.reached(values, measured, choice.has_nulls)?]))
    }

    fn times(&self, choice: &ChosenRows, size: usize) -> Result<ChosenRows> {
        choice.times(size).ok_or_else(|| self.too_large("it has too many items to count".into()))
    }

    fn check_fits(&self, count: usize, width: usize, what: &str) -> Result<()> {
        if count > max_signed(width) {
            return Err(self.too_large(format!("{}-bit {what} cannot reach {count}", 8 * width)));
        }
        Ok(())
    }

    fn too_large(&self, reason: String) -> Error {
        Error::TooLarge { column: self.name.into(), reason }
    }
}

/// Returns the launches for some waiting gathers, of all their rows or those of one window. A gather of bits has no width.
fn gatherings(
    waiting: &BTreeMap<Selection, Vec<Gathered>>,
    window: Option<ListBits>,
) -> Vec<Gathering> {
    let mut launches = Vec::new();
    for (&all, columns) in waiting {
        let (first, end) =
            window.map_or((0, all.len), |it| (it.first * all.group, it.end * all.group));
        let selection = Selection { len: end - first, ..all };
        let moved = |column: &Gathered| Gathered {
            to: column.to + (first * column.width).max(first / 8),
            ..*column
        };
        let columns: Vec<_> = columns.iter().map(moved).collect();
        launches.extend(List::each(&columns).map(|(_, columns)| Gathering { selection, columns }));
    }
    launches
}
