//! The description of a tensor that is to be made from a table's columns.

use std::sync::Arc;

use arrow_array::Array;
use arrow_schema::Schema;

use super::categories::{CategoryList, LastEnum};
use super::plan::TensorPlan;
use super::{Coefficients, TensorType};
use crate::column::positions_of;
use crate::compute::FillValue;
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;

/// Says how to make one tensor from a table's columns, for [`Query::tensor`](crate::Query::tensor).
///
/// Without a [`fill`](Self::fill), a null is NaN in a tensor of floats, and an error in any other. Only
/// [`codes_in`](Self::codes_in) does any work here, and clones share its result.
///
/// # Errors
/// Making the tensor first fails as [`check`](Self::check) does. Then these name the first such row:
/// [`Error::UnexpectedNull`], [`Error::LossyCast`], [`Error::LossyBFloat16`], [`Error::UnequalLists`]
/// and [`Error::UnknownCategory`]. A row of 2³¹ values or more is [`Error::TooLarge`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TensorSpec {
    columns: Vec<String>,
    pub(super) kind: TensorKind,
    pub(super) dtype: Option<TensorType>,
    pub(super) fill: Option<FillValue>,
    pub(super) lossy: Option<bool>,
    pub(super) scale: Option<Coefficients>,
    pub(super) shift: Option<Coefficients>,
    pub(super) unknown: Option<i64>,
    pub(super) includes_end: bool,
    /// For each column, the length that the lists of each level must have. Past these, any one length will do.
    pub(crate) list_lengths: Vec<Vec<usize>>,
}

#[derive(Clone, Debug)]
pub(super) enum TensorKind {
    Column,
    Matrix,
    Padded { length: Option<usize>, value: FillValue },
    Lengths,
    Items,
    Offsets,
    OwnCodes(Arc<LastEnum>),
    CodesIn(Arc<CategoryList>),
}

impl TensorSpec {
    fn new(kind: TensorKind, columns: Vec<String>) -> Self {
        Self {
            columns,
            kind,
            dtype: None,
            fill: None,
            lossy: None,
            scale: None,
            shift: None,
            unknown: None,
            includes_end: false,
            list_lengths: Vec::new(),
        }
    }

    /// A column's numbers or Booleans. Each level of lists is one more dimension, so its lists must be
    /// equally long, and a fixed-shape tensor has its shape. A null list counts as a list of nulls.
    ///
    /// With a [`dtype`](Self::dtype), dates, times and durations give the integers that they are stored
    /// as, and decimals give floats, by way of the nearest Float64.
    pub fn column(name: impl Into<String>) -> Self {
        Self::new(TensorKind::Column, vec![name.into()])
    }

    /// These columns side by side, each as for [`column`](Self::column). A column of lists gives as many
    /// of the matrix's columns as each of its rows has values.
    ///
    /// Without a [`dtype`](Self::dtype), one of the columns must have a type that holds any value of all
    /// the others' types.
    pub fn matrix(names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self::new(TensorKind::Matrix, names.into_iter().map(Into::into).collect())
    }

    /// A column's lists, each cut or padded with `value` at its end. With no length, they are as long
    /// as the longest. A null list counts as an empty one. The value must suit as a [`fill`](Self::fill)
    /// does.
    pub fn padded(
        name: impl Into<String>,
        length: Option<usize>,
        value: impl Into<FillValue>,
    ) -> Self {
        Self::new(TensorKind::Padded { length, value: value.into() }, vec![name.into()])
    }

    /// The length of each list, by default as Int64. That of a null list is zero.
    pub fn lengths(name: impl Into<String>) -> Self {
        Self::new(TensorKind::Lengths, vec![name.into()])
    }

    /// The items of all lists, one list after the other. A null list has none.
    pub fn items(name: impl Into<String>) -> Self {
        Self::new(TensorKind::Items, vec![name.into()])
    }

    /// Where each list starts among the [`items`](Self::items), from zero on and by default as Int64. The
    /// end of the last list is left out, unless you [`include_end`](Self::include_end).
    pub fn offsets(name: impl Into<String>) -> Self {
        Self::new(TensorKind::Offsets, vec![name.into()])
    }

    /// Each row's position among the categories of a dictionary or an Enum, by default as Int64. Where
    /// the chunks' dictionaries differ, they are united as [`Device::concat`](crate::Device::concat)
    /// does. So except for an Enum, two tables may give one value different codes.
    pub fn codes(name: impl Into<String>) -> Self {
        Self::new(TensorKind::OwnCodes(Arc::default()), vec![name.into()])
    }

    /// Each row's position in these categories, by default as Int64. They are text, bytes or integers,
    /// and so is the column, which may also be a dictionary or runs of them.
    ///
    /// This copies the categories into a hash table. The first tensor uploads that, and it stays on the
    /// device until the spec and its clones are dropped.
    ///
    /// # Errors
    /// [`Error::WrongType`], and [`Error::InvalidArgument`] for a null or a duplicate.
    pub fn codes_in(name: impl Into<String>, categories: &dyn Array) -> Result<Self> {
        let categories = Arc::new(CategoryList::new(categories)?);
        Ok(Self::new(TensorKind::CodesIn(categories), vec![name.into()]))
    }

    /// Sets the tensor's type. Only Booleans give Bool.
    pub fn dtype(self, dtype: TensorType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Sets the number that stands for a null in the tensor, where it is neither scaled nor shifted. A
    /// float is rounded to a float type, and anything else must fit exactly.
    pub fn fill(self, value: impl Into<FillValue>) -> Self {
        Self { fill: Some(value.into()), ..self }
    }

    /// Sets whether values convert as in [`Device::cast_lossy`](crate::Device::cast_lossy). Codes, lengths
    /// and offsets refuse that.
    pub fn lossy(self, lossy: bool) -> Self {
        Self { lossy: Some(lossy), ..self }
    }

    /// Multiplies the values. `value * scale + shift` is computed in Float64 in two steps, and then
    /// rounded to the tensor's type. That must be a float type, and for integers is Float32 by default.
    pub fn scale(self, scale: impl Into<Coefficients>) -> Self {
        Self { scale: Some(scale.into()), ..self }
    }

    /// Adds to the values, after any [`scale`](Self::scale).
    pub fn shift(self, shift: impl Into<Coefficients>) -> Self {
        Self { shift: Some(shift.into()), ..self }
    }

    /// Sets the code for a value that is not among the categories of [`codes_in`](Self::codes_in).
    pub fn unknown(self, code: i64) -> Self {
        Self { unknown: Some(code), ..self }
    }

    /// Sets whether [`offsets`](Self::offsets) end with the number of all items.
    pub fn include_end(self, includes_end: bool) -> Self {
        Self { includes_end, ..self }
    }

    /// The names of the columns that it reads.
    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    /// Finds all that is wrong without looking at any rows.
    ///
    /// # Errors
    /// [`Error::NoSuchColumn`], [`Error::AmbiguousColumn`], [`Error::WrongType`], and
    /// [`Error::InvalidArgument`] for an option that does not suit.
    pub fn check(&self, schema: &Schema) -> Result<()> {
        self.plan(schema).map(drop)
    }

    /// Gives a spec of a column or a matrix these options, where it has none of its own.
    #[cfg_attr(not(feature = "bindings"), allow(dead_code))]
    pub(crate) fn or_defaults(
        mut self,
        dtype: Option<TensorType>,
        fill: Option<FillValue>,
        lossy: bool,
    ) -> Self {
        if matches!(self.kind, TensorKind::Column | TensorKind::Matrix) {
            self.dtype = self.dtype.or(dtype);
            self.fill = self.fill.or(fill);
            self.lossy = self.lossy.or(Some(lossy));
        }
        self
    }

    /// Returns whether a slice of the tensor equals the tensor of the same slice of the rows.
    pub(crate) fn is_row_wise(&self) -> bool {
        !matches!(
            self.kind,
            TensorKind::Items | TensorKind::Offsets | TensorKind::Padded { length: None, .. }
        )
    }

    /// Returns whether the codes follow the column's own categories.
    pub(crate) fn has_own_codes(&self) -> bool {
        matches!(self.kind, TensorKind::OwnCodes(_))
    }

    /// Returns the bytes that the tensor has for each row, where no row need be seen for that.
    pub(crate) fn row_bytes(&self, schema: &Schema) -> Option<usize> {
        let plan = self.plan(schema).ok()?;
        let shape = plan.known_row_shape().filter(|_| !matches!(self.kind, TensorKind::Items))?;
        shape.into_iter().try_fold(plan.tensor_type.width(), usize::checked_mul)
    }

    pub(super) fn positions(&self, schema: &Schema) -> Result<Vec<usize>> {
        positions_of(schema, &self.columns.iter().map(String::as_str).collect::<Vec<_>>())
    }

    fn plan(&self, schema: &Schema) -> Result<TensorPlan<'_>> {
        TensorPlan::new(self, schema.project(&self.positions(schema)?)?.fields())
    }
}

#[cfg(test)]
mod tests {
    use arrow_schema::{DataType, Field};

    use super::*;

    #[test]
    fn a_spec_tells_the_size_of_its_rows_where_the_types_do() {
        let schema = Schema::new(vec![
            Field::new("n", DataType::Int16, true),
            Field::new("fixed", DataType::new_fixed_size_list(DataType::UInt8, 6, true), true),
            Field::new("list", DataType::new_list(DataType::Float32, true), true),
        ]);
        let cases = [
            (TensorSpec::column("n"), Some(2), true),
            (TensorSpec::column("fixed").scale(2.0), Some(24), true),
            (TensorSpec::column("list"), None, true),
            (TensorSpec::matrix(["n", "fixed"]), Some(14), true),
            (TensorSpec::padded("list", Some(5), 0), Some(20), true),
            (TensorSpec::padded("list", None, 0), None, false),
            (TensorSpec::lengths("list"), Some(8), true),
            (TensorSpec::offsets("list"), Some(8), false),
            (TensorSpec::items("fixed"), None, false),
        ];
        for (spec, bytes, is_row_wise) in cases {
            assert_eq!(
                (spec.row_bytes(&schema), spec.is_row_wise()),
                (bytes, is_row_wise),
                "{spec:?}"
            );
        }
    }
}
