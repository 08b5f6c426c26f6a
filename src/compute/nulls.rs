//! Finding the rows that are null. In every call, a row is null if its own bitmap says so, or if
//! the dictionary value, run or union field that it stands for is null.

use arrow_schema::{DataType, UnionFields};
use smallvec::smallvec;

use super::kernels::{
    Bits, FaultWord, GatherBits, Gathered, Gathering, Integers, List, MarkRows, NONE,
    ResolveIndices,
};
use super::take::{ChosenRows, integers_of};
use super::{Compute, Job};
use crate::column::{DeviceColumn, Kept, Layout, Node};
use crate::error::{Error, Result};

/// Returns whether this is the Null type, or a dictionary or runs of it. Such a column has no
/// values to give it a type, so it stands in for one of any type.
pub(super) fn is_null_type(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_null_type(values),
        DataType::RunEndEncoded(_, values) => is_null_type(values.data_type()),
        other => other.is_null(),
    }
}

impl Compute {
    pub(crate) fn null_count(&self, column: &DeviceColumn) -> Result<usize> {
        self.engine.health().check()?;
        self.engine.check_owns(column)?;
        match column.null_count() {
            Some(count) => Ok(count),
            None => self.run([column], |job| job.null_count(column, "")),
        }
    }

    pub(crate) fn all_valid(&self, columns: &[&DeviceColumn]) -> Result<DeviceColumn> {
        let len = columns
            .first()
            .ok_or_else(|| Error::invalid_argument("all_valid needs a column"))?
            .len();
        for column in columns {
            Error::check_len("", len, column.len())?;
        }
        self.run(columns.iter().copied(), |job| {
            let validities = columns.iter().map(|column| job.valid_rows(column, ""));
            let validities = validities.collect::<Result<Vec<_>>>()?;
            // SAFETY: each column has `len` rows, and so has the result.
            unsafe {
                let bits = job.and(&validities, len)?;
                Ok(job.column(&DataType::Boolean, len, None, (smallvec![bits], vec![]), true))
            }
        })
    }
}

/// The job must hold each column that these methods take.
impl Job<'_> {
    /// Counts the nulls and waits for the count, unless the host knows it.
    pub(super) fn null_count(&mut self, column: &DeviceColumn, name: &str) -> Result<usize> {
        if let Some(count) = column.null_count() {
            return Ok(count);
        }
        let valid = self.valid_rows(column, name)?;
        // SAFETY: there is a bit for each row.
        Ok(column.len() - unsafe { self.count_and(&[valid], column.len())? })
    }

    /// Returns a bit for each row, which is set unless the row is null, in memory that the job
    /// holds.
    pub(super) fn valid_rows(&mut self, column: &DeviceColumn, name: &str) -> Result<Bits> {
        if !column.may_have_unmarked_nulls() {
            return Ok(Bits::validity(column));
        }
        let children = column.children();
        // SAFETY: keys and runs are checked against the values, which have a bit each.
        unsafe {
            match column.layout() {
                Layout::Dictionary { keys, .. } => {
                    let values = self.valid_rows(&children[0], name)?;
                    let fault = self.check_bounds(column.is_trusted(), name)?;
                    let keys =
                        self.resolve(column, integers_of(column, keys), children[0].len(), fault)?;
                    self.gather_bits(values, &keys)
                }
                Layout::RunEnds { .. } => {
                    let values = self.valid_rows(&children[1], name)?;
                    let runs = self.measure_runs(column, &ChosenRows::first(column.len()), name)?;
                    self.gather_bits(values, &ChosenRows::of(runs.starts, false))
                }
                Layout::SparseUnion(fields) | Layout::DenseUnion(fields) => {
                    self.valid_rows_of_union(column, fields, name)
                }
                // Only the Null type is left.
                _ => Ok(Bits::of(&self.zeroed(column.len().div_ceil(8))?, 0)),
            }
        }
    }

    /// Marks the rows that are valid in each field in turn.
    fn valid_rows_of_union(
        &mut self,
        column: &DeviceColumn,
        fields: &UnionFields,
        name: &str,
    ) -> Result<Bits> {
        let len = column.len();
        let marks = self.zeroed(len.div_ceil(8))?;
        let rows = self.scratch(len)?;
        for ((type_id, _), field) in fields.iter().zip(column.sliced_children()) {
            let validity = self.valid_rows_in_field(column, type_id, &field, name)?;
            let len = len as u64;
            let indices = rows.address();
            // SAFETY: each row has a bit on both sides, and an index that is its own or none.
            unsafe {
                self.launch(ResolveIndices {
                    indices: Integers::default(),
                    validity,
                    len,
                    rows: len,
                    if_null: NONE,
                    to: indices,
                    fault: FaultWord::default(),
                })?;
                self.launch(MarkRows { indices, len, words: marks.address() })?;
            }
        }
        Ok(Bits::of(&marks, 0))
    }

    /// Returns a bit for each row of a union, which is set if the row has this type id and is valid
    /// in its field.
    fn valid_rows_in_field(
        &mut self,
        column: &DeviceColumn,
        type_id: i8,
        field: &DeviceColumn,
        name: &str,
    ) -> Result<Bits> {
        let len = column.len();
        let valid = self.valid_rows(field, name)?;
        if let Layout::DenseUnion(_) = column.layout() {
            let offsets =
                self.measure_union(column, type_id, field, false, &ChosenRows::first(len), name)?;
            // SAFETY: the offsets are checked against the field.
            return unsafe { self.gather_bits(valid, &ChosenRows::of(offsets.starts, true)) };
        }
        let mut is_this_id = [0; 4];
        is_this_id[usize::from(type_id as u8 / 64)] = 1 << (type_id as u8 % 64);
        let is_this_id = self.store(&is_this_id)?;
        // SAFETY: the table has a bit for each byte, and a sparse union's field has one for each row.
        unsafe {
            let type_ids = integers_of(column, &DataType::UInt8);
            let type_ids = self.resolve(column, type_ids, 256, FaultWord::default())?;
            let in_field = self.gather_bits(Bits::of(&is_this_id, 0), &type_ids)?;
            Ok(Bits::of(&self.and(&[in_field, valid], len)?, 0))
        }
    }

    /// Gathers the chosen bits into a new bitmap, which is clear for a null row.
    ///
    /// # Safety
    /// The job must hold the bits, and they must include each that is chosen.
    unsafe fn gather_bits(&mut self, from: Bits, choice: &ChosenRows) -> Result<Bits> {
        let to = self.allocate(choice.len().div_ceil(8))?;
        let gathered = [Gathered { from: from.0, to: to.address(), ..Gathered::default() }];
        let gather = |(_, columns)| GatherBits(Gathering { selection: choice.selection, columns });
        // SAFETY: the caller's promise, and the result has a bit for each chosen row.
        unsafe { self.launch_all(List::each(&gathered).map(gather))? };
        Ok(Bits::of(&to, 0))
    }

    /// Turns a column of the Null type into nulls of a number type or of Boolean. Any other stays
    /// as it is.
    pub(super) fn typed_nulls(
        &mut self,
        column: &DeviceColumn,
        to: &DataType,
    ) -> Result<DeviceColumn> {
        if !is_null_type(column.data_type()) {
            return Ok(column.clone());
        }
        let len = column.len();
        let zeros = self.zeroed_column(to, len, "")?.to_node();
        let validity = Some(self.zeroed(len.div_ceil(8))?);
        let node = Node { validity, null_count: Some(len), ..zeros };
        // SAFETY: each row has a value, and a bit that is clear.
        Ok(unsafe { DeviceColumn::new(node, self.engine.id, true) }
            .with_origin_of(column, Kept::Name))
    }
}
