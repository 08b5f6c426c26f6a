//! What a field's type says about the shape and the values of its rows.

use arrow_schema::{DataType, Field};

use crate::column::{Layout, check_nesting, check_no_extension, extension_of};
use crate::compute::kernels::Type;
use crate::compute::nulls::is_null_type;
use crate::error::{Error, Result};

const FIXED_SHAPE_TENSOR: &str = "arrow.fixed_shape_tensor";

/// Levels of lists, and the values under them.
pub(super) struct RowType {
    pub(super) name: String,
    /// The dimensions that each level gives, from the outermost on, if its lists have a fixed size.
    pub(super) levels: Vec<Option<Vec<usize>>>,
    pub(super) values: ValueKind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ValueKind {
    Numbers(Type),
    /// Dates, times or durations, which are stored as these integers.
    Times(Type),
    Decimals,
    Nulls,
}

impl ValueKind {
    fn of(data_type: &DataType) -> Option<Self> {
        use DataType::*;
        Some(match data_type {
            Boolean => Self::Numbers(Type::Bit),
            Date32 | Time32(_) => Self::Times(Type::I32),
            Date64 | Time64(_) | Timestamp(..) | Duration(_) => Self::Times(Type::I64),
            Decimal32(_, 0..=38) | Decimal64(_, 0..=38) | Decimal128(_, 0..=38) => Self::Decimals,
            other if is_null_type(other) => Self::Nulls,
            other => Self::Numbers(Type::of(other)?),
        })
    }

    /// Returns the type that kernels read. Decimals and nulls are converted to it first.
    pub(super) fn numbers(self) -> Type {
        match self {
            Self::Numbers(numbers) | Self::Times(numbers) => numbers,
            Self::Decimals => Type::F64,
            Self::Nulls => Type::Bit,
        }
    }
}

impl RowType {
    pub(super) fn of(column: &Field) -> Result<Self> {
        let name = column.name();
        check_nesting(column.data_type(), name)?;
        let mut levels = Vec::new();
        let mut field = column;
        loop {
            check_no_extension(name, field.data_type(), extension_of(field, []))?;
            let Some((item, size)) = list_of(field.data_type()) else { break };
            levels.push(size.map(|size| dimensions(field, size, name)).transpose()?);
            field = item;
        }
        let values = ValueKind::of(field.data_type()).ok_or_else(|| {
            let expected = match field.data_type() {
                data_type if data_type.is_decimal() => {
                    "decimals of up to 128 bits, with a scale of 0 to 38"
                }
                _ if levels.is_empty() && has_categories(field.data_type()) => {
                    "numbers; `codes` makes numbers of text and of categories"
                }
                _ => "numbers, Booleans, times or decimals, or lists of them",
            };
            Error::wrong_type(name, column.data_type(), expected)
        })?;
        Ok(Self { name: name.clone(), levels, values })
    }
}

fn has_categories(data_type: &DataType) -> bool {
    data_type.is_string() || matches!(data_type, DataType::Dictionary(..))
}

/// Returns the items of any kind of list, and its size if that is fixed.
pub(super) fn list_of(data_type: &DataType) -> Option<(&Field, Option<usize>)> {
    match Layout::of(data_type)? {
        Layout::List(item, _) | Layout::ListView(item, _) => Some((item, None)),
        Layout::FixedList(item, size) => Some((item, Some(size))),
        _ => None,
    }
}

/// Returns the shape that a field of fixed-size lists gives each of them.
fn dimensions(field: &Field, size: usize, name: &str) -> Result<Vec<usize>> {
    let is_tensor = field.extension_type_name() == Some(FIXED_SHAPE_TENSOR);
    let metadata = field.extension_type_metadata().filter(|_| is_tensor).unwrap_or_default();
    if json_integers(metadata, "permutation").is_some_and(|order| !order.is_sorted()) {
        let expected = "tensors whose dimensions are not permuted";
        return Err(Error::wrong_type(name, field.data_type(), expected));
    }
    let shape = json_integers(metadata, "shape").unwrap_or_else(|| vec![size]);
    if shape.iter().try_fold(1, |all: usize, &len| all.checked_mul(len)) != Some(size) {
        let reason = format!("lists of {size} items cannot be tensors of the shape {shape:?}");
        return Err(Error::invalid_array(name, reason));
    }
    Ok(shape)
}

/// Reads the list of integers under a key of a flat JSON object.
fn json_integers(json: &str, key: &str) -> Option<Vec<usize>> {
    // A dimension may have the key as its name, but no colon follows that.
    let quoted = format!("\"{key}\"");
    let value = json.split(&quoted).skip(1).find_map(|rest| rest.trim_start().strip_prefix(':'))?;
    let (list, _) = value.trim_start().strip_prefix('[')?.split_once(']')?;
    list.trim().split_terminator(',').map(|number| number.trim().parse().ok()).collect()
}
