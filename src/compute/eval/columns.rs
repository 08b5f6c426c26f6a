//! Expressions as new columns.

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_schema::{DataType, Field};
use smallvec::smallvec;

use super::LoadedProgram;
use crate::column::{DeviceColumn, DeviceTable, Tabular};
use crate::compute::job::Contents;
use crate::compute::kernels::{Evaluate, Evaluation, Output, RowRanges};
use crate::compute::segments::NumberedRows;
use crate::compute::{Compute, Job};
use crate::error::Result;
use crate::expr::{Expr, Lowering, Opcode, Program, Storage};

/// The column that a program stores.
struct NewColumn<'a> {
    data_type: &'a DataType,
    may_have_nulls: bool,
    /// The entries of a dictionary, whose keys the program stores.
    categories: Option<ArrayRef>,
}

impl Compute {
    /// Returns an expression's values in one column, with a field that has no name yet.
    pub(crate) fn evaluate(
        &self,
        rows: NumberedRows<'_>,
        expression: &Expr,
    ) -> Result<(Field, DeviceColumn)> {
        let (table, schema) = (rows.table, rows.table.schema());
        if let Some(name) = expression.column_name() {
            return self.whole_column(table, name);
        }
        let categories = |position| self.categories(table, position);
        let mut lowering = Lowering::new(schema, [expression], &categories)?;
        let typed = lowering.values(expression)?;
        let (field, term, categories) = match typed.ordered_by {
            Some(position) => {
                let field = schema.field(position).clone().with_nullable(true);
                (field, lowering.dictionary_key(&typed, position)?, lowering.categories(position)?)
            }
            None => (Field::new("", typed.of_type.data_type(), true), typed.term, None),
        };
        let stored = match field.data_type() {
            DataType::Null => {
                let nulls =
                    self.run([], |job| job.zeroed_column(&DataType::Null, table.num_rows(), ""))?;
                return Ok((field, nulls));
            }
            DataType::Dictionary(keys, _) => keys,
            plain => plain,
        };
        let has_nulls = |position: usize| {
            table.batches().iter().any(|it| it.columns()[position].null_count() != Some(0))
        };
        let may_have_nulls = lowering.terms.may_be_null(term, has_nulls);
        let mut program = Program::new(&lowering.terms, schema);
        program.consume(term, Opcode::STORE.with(Storage::of(stored).0), 0);
        let new = NewColumn { data_type: field.data_type(), may_have_nulls, categories };
        let column = self.new_column(rows, &program, expression, &new)?;
        Ok((field, column))
    }

    /// Returns the numbers of the rows that a mask keeps.
    pub(crate) fn kept_row_numbers(
        &self,
        rows: NumberedRows<'_>,
        mask: &DeviceColumn,
    ) -> Result<DeviceColumn> {
        let (_, numbers) = self.evaluate(rows, &Expr::row_number())?;
        self.filter(&numbers.to_table(), mask).map(DeviceColumn::from_table)
    }

    /// Blocks to download one value of a column of row numbers.
    pub(crate) fn fetch_row_number(
        &self,
        numbers: &DeviceColumn,
        position: usize,
    ) -> Result<usize> {
        let number = self.fetch_column(&numbers.slice(position, 1)?, "")?;
        Ok(number.as_primitive::<Int64Type>().value(0) as usize)
    }

    /// Returns Booleans without nulls that tell where a condition is true.
    pub(crate) fn mask(&self, rows: NumberedRows<'_>, condition: &Expr) -> Result<DeviceColumn> {
        self.mask_with_categories(rows, condition, |_| None)
    }

    /// Works like [`Self::mask`] on a part of a larger table, whose categories `known` may give by a column's position.
    pub(crate) fn mask_with_categories(
        &self,
        rows: NumberedRows<'_>,
        condition: &Expr,
        known: impl Fn(usize) -> Option<ArrayRef>,
    ) -> Result<DeviceColumn> {
        let schema = rows.table.schema();
        let categories = |position| match known(position) {
            None => self.categories(rows.table, position),
            known => Ok(known),
        };
        let mut lowering = Lowering::new(schema, [condition], &categories)?;
        let term = lowering.condition(condition)?;
        let mut program = Program::new(&lowering.terms, schema);
        program.restrict(term, 0);
        program.store_mask();
        let new =
            NewColumn { data_type: &DataType::Boolean, may_have_nulls: false, categories: None };
        self.new_column(rows, &program, condition, &new)
    }

    fn whole_column(&self, table: &DeviceTable, name: &str) -> Result<(Field, DeviceColumn)> {
        let alone = table.select(&[name])?;
        let batch = match alone.batches() {
            [only] => only.clone(),
            _ => self.join(&alone)?,
        };
        Ok((alone.schema().field(0).clone(), batch.columns()[0].clone()))
    }

    fn new_column(
        &self,
        rows: NumberedRows<'_>,
        program: &Program<'_>,
        expression: &Expr,
        new: &NewColumn<'_>,
    ) -> Result<DeviceColumn> {
        let (table, len) = (rows.table, rows.table.num_rows());
        let is_trusted = |position: usize| {
            table.batches().iter().all(|batch| batch.columns()[position].is_trusted())
        };
        self.run_programs(table, [program], |job| {
            let mut loaded = job.load_program(program, rows)?;
            let validity = new.may_have_nulls.then(|| job.zeroed(len.div_ceil(8))).transpose()?;
            loaded.evaluation.output.validity = validity.as_ref().map_or(0, |bits| bits.address());
            // SAFETY: the job holds the program's columns, and the program stores values of the new type.
            let (buffers, mut children) =
                unsafe { job.stored_values(&mut loaded, new.data_type, len)? };
            job.finish_program(&loaded, &[expression])?;
            if let Some(categories) = &new.categories {
                let pending = self.engine.upload_column(job.call, [&**categories], None)?;
                children.push(self.engine.wait(pending)?);
            }
            // Text is copied as it is, so it is UTF-8 only if its source is.
            let trusted = *new.data_type != DataType::LargeUtf8
                || program.inputs.iter().all(|it| is_trusted(it.position));
            // SAFETY: every row is written, and a key is a rank among the categories.
            Ok(unsafe { job.column(new.data_type, len, validity, (buffers, children), trusted) })
        })
    }
}

impl Job<'_> {
    /// Starts a program, and returns the buffers of what it stores.
    ///
    /// # Safety
    /// The job must hold the program's columns, of which there are `len` rows. It must store values of this type, or
    /// a dictionary's keys.
    unsafe fn stored_values(
        &mut self,
        loaded: &mut LoadedProgram<'_>,
        data_type: &DataType,
        len: usize,
    ) -> Result<Contents> {
        let output = loaded.evaluation.output;
        let stored = if let DataType::Dictionary(keys, _) = data_type { keys } else { data_type };
        let values = match stored.primitive_width() {
            Some(width) => self.allocate(len.saturating_mul(width))?,
            None if *stored == DataType::Boolean => self.zeroed(len.div_ceil(8))?,
            None => {
                let into = |ranges: RowRanges| {
                    let output = Output { values: ranges.starts, lens: ranges.lens, ..output };
                    Evaluate::<true>(Evaluation { output, ..loaded.evaluation })
                };
                // SAFETY: the caller's promise. Text needs the wide kernel, and lies in a column or in the program.
                return unsafe {
                    let measured = self.measure(len, into)?;
                    let offsets = self.narrowed(&measured.positions, len + 1, 8)?;
                    Ok((
                        smallvec![offsets, self.reached_bytes(&measured, 0..measured.total, 0)?],
                        vec![],
                    ))
                };
            }
        };
        loaded.evaluation.output.values = values.address();
        // SAFETY: the caller's promise, and there is room for each row.
        unsafe { self.start_program(loaded)? };
        Ok((smallvec![values], vec![]))
    }
}
