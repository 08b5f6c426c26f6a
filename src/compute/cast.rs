//! Converting numbers from one type to another.

use std::sync::Arc;

use arrow_schema::{DataType, FieldRef};

use super::concat::starts;
use super::kernels::{Conversion, Convert, FaultWord, NUMERIC_TYPES, Numbers, Survey, Type};
use super::nulls::is_null_type;
use super::{Compute, Job};
use crate::column::{DeviceColumn, DeviceTable, Tabular};
use crate::error::{Error, Result};

/// Whether a value that the new type cannot hold is an error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Exactness {
    Checked,
    Lossy,
}

pub(super) fn numeric_type(data_type: &DataType, name: &str) -> Result<Type> {
    Type::of(data_type).ok_or_else(|| Error::wrong_type(name, data_type, "integers or floats"))
}

/// Checks the type that a call is asked to convert to.
pub(super) fn target_type(to: &DataType) -> Result<Type> {
    let refusal = || format!("numbers convert only to integer and float types, and not to {to}");
    Type::of(to).ok_or_else(|| Error::invalid_argument(refusal()))
}

pub(super) fn numbers_of(column: &DeviceColumn) -> Result<Numbers> {
    Numbers::of(column).ok_or_else(|| Error::wrong_type("", column.data_type(), "numbers"))
}

/// Returns whether every value of one type is a value of the other, so that no check need be waited
/// for.
pub(super) fn always_fits(from: Type, to: Type) -> bool {
    match (from.is_float(), to.is_float()) {
        _ if from == Type::Bit => true,
        (false, false) => to.bounds().0 <= from.bounds().0 && from.bounds().1 <= to.bounds().1,
        (false, true) => from.width() < to.width(),
        (true, to_float) => from == to || to_float && from.width() < to.width(),
    }
}

impl Compute {
    pub(crate) fn to_bytes(&self, booleans: &DeviceColumn) -> Result<DeviceColumn> {
        if *booleans.data_type() != DataType::Boolean {
            return Err(Error::wrong_type("", booleans.data_type(), DataType::Boolean));
        }
        self.run([booleans], |job| job.convert(booleans, &DataType::UInt8, FaultWord::default()))
    }

    pub(crate) fn cast(
        &self,
        table: &DeviceTable,
        to: &DataType,
        exactness: Exactness,
    ) -> Result<DeviceTable> {
        target_type(to)?;
        table.check_no_extensions()?;
        for field in table.schema().fields() {
            if !is_null_type(field.data_type()) {
                numeric_type(field.data_type(), field.name())?;
            }
        }
        self.run(table.all_columns(), |job| {
            table.map_columns(|field, chunks| job.cast(field, chunks, to, exactness))
        })
    }

    pub(crate) fn cast_column(
        &self,
        column: &DeviceColumn,
        to: &DataType,
        exactness: Exactness,
    ) -> Result<DeviceColumn> {
        self.cast(&column.to_table(), to, exactness).map(DeviceColumn::from_table)
    }

    /// Returns the highest of some integers (at least zero), and whether any is negative.
    pub(super) fn highest(&self, integers: &DeviceColumn) -> Result<(u64, bool)> {
        self.run([integers], |job| {
            let survey = job.zeroed_scratch(2)?;
            let column = numbers_of(integers)?;
            // SAFETY: it reads an input's rows, and has its two words.
            unsafe {
                job.launch(Survey { column, len: integers.len() as u64, to: survey.address() })?
            };
            job.fetch(&survey).map(|survey| (survey[0], survey[1] > 0))
        })
    }

    pub(crate) fn shrink(&self, table: &DeviceTable) -> Result<DeviceTable> {
        let fields = table.schema().fields();
        let shrinkable = |(index, field): (usize, &FieldRef)| {
            Type::of(field.data_type()).filter(|_| table.extension_at(index).is_none())
        };
        let types: Vec<Option<Type>> = fields.iter().enumerate().map(shrinkable).collect();
        self.run(table.all_columns(), |job| {
            let surveys = job.zeroed_scratch(2 * fields.len())?;
            for batch in table.batches() {
                let places =
                    types.iter().zip(batch.columns()).zip((surveys.address()..).step_by(16));
                for ((_, column), to) in places.filter(|((from, _), _)| from.is_some()) {
                    // SAFETY: it reads an input's rows, and each field has two words.
                    unsafe {
                        job.launch(Survey {
                            column: numbers_of(column)?,
                            len: column.len() as u64,
                            to,
                        })?
                    };
                }
            }
            let surveys = job.fetch(&surveys)?;
            let mut surveys = types.iter().zip(surveys.chunks(2));
            table.map_columns(|field, chunks| match surveys.next() {
                Some((&Some(from), &[above, below])) => {
                    job.cast(field, chunks, &narrowest(from, above, below), Exactness::Lossy)
                }
                _ => Ok((field.clone(), chunks)),
            })
        })
    }
}

/// Picks the narrowest type that holds a column, given the two words that a [`Survey`] of it wrote.
fn narrowest(from: Type, above: u64, below: u64) -> DataType {
    let holds = |to: Type| {
        if from.is_float() {
            to.is_float() && to.width() as u64 >= above
        } else {
            !to.is_float()
                && to.bounds().0 <= -i128::from(below)
                && i128::from(above) <= to.bounds().1
        }
    };
    let fitting = NUMERIC_TYPES.into_iter().filter(|&(to, _)| to == from || holds(to));
    let best = fitting.min_by_key(|(to, _)| (to.width(), to.is_signed() != from.is_signed()));
    best.expect("the column's own type fits").1
}

impl Job<'_> {
    /// Returns a check for a conversion that must be exact and can fail, and otherwise an empty
    /// one.
    fn check_exact(
        &mut self,
        name: &str,
        from: Type,
        to: &DataType,
        exactness: Exactness,
    ) -> Result<FaultWord> {
        if exactness == Exactness::Lossy || always_fits(from, target_type(to)?) {
            return Ok(FaultWord::default());
        }
        let column = name.to_owned();
        let to = to.clone();
        self.check(move |row| Error::LossyCast { column, row, to })
    }

    /// Converts one field's chunks, which must be inputs.
    fn cast(
        &mut self,
        field: &FieldRef,
        chunks: Vec<DeviceColumn>,
        to: &DataType,
        exactness: Exactness,
    ) -> Result<(FieldRef, Vec<DeviceColumn>)> {
        if field.data_type() == to {
            return Ok((field.clone(), chunks));
        }
        if is_null_type(field.data_type()) {
            let chunks = chunks.iter().map(|chunk| self.typed_nulls(chunk, to));
            let field = (**field).clone().with_data_type(to.clone()).with_nullable(true);
            return Ok((Arc::new(field), chunks.collect::<Result<_>>()?));
        }
        let inexact = self.check_exact(
            field.name(),
            numeric_type(field.data_type(), field.name())?,
            to,
            exactness,
        )?;
        let places = chunks.iter().zip(starts(chunks.iter().map(DeviceColumn::len)));
        let chunks = places.map(|(chunk, row)| {
            self.convert(chunk, to, FaultWord { first_row: row as u64, ..inexact })
        });
        let field = (**field).clone().with_data_type(to.clone());
        Ok((Arc::new(field), chunks.collect::<Result<_>>()?))
    }

    fn convert(
        &mut self,
        input: &DeviceColumn,
        to: &DataType,
        inexact: FaultWord,
    ) -> Result<DeviceColumn> {
        let to_type = target_type(to)?;
        let len = input.len();
        let column = Conversion { from: numbers_of(input)?, inexact, ..Conversion::default() };
        let values = self.allocate(len * to_type.width())?;
        // SAFETY: each row has a value on both sides.
        unsafe {
            self.launch(Convert {
                column,
                len: len as u64,
                to: values.address(),
                to_type,
                if_null: 0,
            })?;
            self.with_values(input, to, values)
        }
    }
}
