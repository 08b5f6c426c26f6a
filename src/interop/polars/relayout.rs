//! Conversions of the Arrow layouts and units that Polars lacks. Only these conversions allocate
//! and take a pass over the rows.

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, GenericByteArray};
use arrow_buffer::{ArrowNativeType, Buffer};
use arrow_schema::{DataType as Arrow, TimeUnit};
use polars::prelude::{
    CategoricalPhysical, CompatLevel, DataType, IdxCa, IdxSize, PlSmallStr, Series, UInt32Chunked,
};
use polars_arrow::array::{self as pl, Array as _, ArrayRef as PolarsArray, View};
use polars_arrow::bitmap::Bitmap;
use polars_arrow::compute::utils::combine_validities_and;
use polars_arrow::datatypes::ArrowDataType;
use polars_arrow::types::NativeType;

use super::memory::to_polars_buffer;
use super::{ConvertResult, refuse};
use crate::column::MAX_PAYLOAD;

const NANOSECONDS_PER_DAY: i64 = 86_400_000_000_000;

pub(super) fn physical_type(dtype: &DataType) -> ArrowDataType {
    dtype.to_physical().to_arrow(CompatLevel::newest())
}

pub(super) fn check_rows(rows: usize) -> ConvertResult<()> {
    if rows >= IdxSize::MAX as usize {
        refuse!("this build of Polars cannot index {rows} rows");
    }
    Ok(())
}

/// Returns the values in Polars' unit or width, or `None` if they have it already.
pub(super) fn rescaled(
    array: &dyn Array,
    validity: &Option<Bitmap>,
) -> ConvertResult<Option<PolarsArray>> {
    let milliseconds = |seconds: i64| seconds.checked_mul(1000);
    let time = |value: i64, unit: i64| {
        value.checked_mul(unit).filter(|at| (0..NANOSECONDS_PER_DAY).contains(at))
    };
    Ok(Some(match array.data_type() {
        Arrow::Timestamp(TimeUnit::Second, _) => {
            map::<TimestampSecondType, _>(array, validity, milliseconds)?
        }
        Arrow::Duration(TimeUnit::Second) => {
            map::<DurationSecondType, _>(array, validity, milliseconds)?
        }
        Arrow::Time32(TimeUnit::Second) => {
            map::<Time32SecondType, _>(array, validity, |at| time(at.into(), 1_000_000_000))?
        }
        Arrow::Time32(_) => {
            map::<Time32MillisecondType, _>(array, validity, |at| time(at.into(), 1_000_000))?
        }
        Arrow::Time64(TimeUnit::Microsecond) => {
            map::<Time64MicrosecondType, _>(array, validity, |at| time(at, 1000))?
        }
        Arrow::Time64(_) => {
            // Polars would turn a time outside the day into null.
            for checked in convert::<Time64NanosecondType, _>(array, |at| time(at, 1)) {
                checked?;
            }
            return Ok(None);
        }
        Arrow::Decimal32(..) => {
            map::<Decimal32Type, _>(array, validity, |digits| Some(i128::from(digits)))?
        }
        Arrow::Decimal64(..) => {
            map::<Decimal64Type, _>(array, validity, |digits| Some(i128::from(digits)))?
        }
        Arrow::Decimal256(..) => {
            map::<Decimal256Type, _>(array, validity, |digits| digits.to_i128())?
        }
        _ => return Ok(None),
    }))
}

fn convert<From: ArrowPrimitiveType, To: Default>(
    array: &dyn Array,
    change: impl Fn(From::Native) -> Option<To>,
) -> impl Iterator<Item = ConvertResult<To>> {
    let values = array.as_primitive::<From>().values();
    values.iter().enumerate().map(move |(row, &value)| match change(value) {
        Some(changed) => Ok(changed),
        None if array.is_null(row) => Ok(To::default()),
        None => refuse!("the {} value {value:?} is outside Polars' range", array.data_type()),
    })
}

fn map<From: ArrowPrimitiveType, To: NativeType>(
    array: &dyn Array,
    validity: &Option<Bitmap>,
    change: impl Fn(From::Native) -> Option<To>,
) -> ConvertResult<PolarsArray> {
    let mut values = Vec::with_capacity(array.len());
    for value in convert::<From, To>(array, change) {
        values.push(value?);
    }
    Ok(pl::PrimitiveArray::from_vec(values).with_validity(validity.clone()).boxed())
}

/// Builds views of strings or bytes, without copying what they point to.
pub(super) fn views_of_bytes(
    array: &dyn Array,
    validity: Option<Bitmap>,
) -> ConvertResult<PolarsArray> {
    fn by_offsets<T: ByteArrayType>(
        array: &GenericByteArray<T>,
        validity: Option<Bitmap>,
    ) -> ConvertResult<pl::BinaryViewArray> {
        views(array.values(), array.len(), |row| array.offsets()[row].as_usize(), validity)
    }
    let views = match array.data_type() {
        Arrow::Utf8 => by_offsets(array.as_string::<i32>(), validity)?,
        Arrow::LargeUtf8 => by_offsets(array.as_string::<i64>(), validity)?,
        Arrow::Binary => by_offsets(array.as_binary::<i32>(), validity)?,
        Arrow::LargeBinary => by_offsets(array.as_binary::<i64>(), validity)?,
        &Arrow::FixedSizeBinary(width) => views(
            array.as_fixed_size_binary().values(),
            array.len(),
            |row| row * width as usize,
            validity,
        )?,
        other => refuse!("{other} holds no strings"),
    };

    Ok(if array.data_type().is_string() {
        // SAFETY: every value of an Arrow string array is UTF-8.
        unsafe { views.to_utf8view_unchecked() }.boxed()
    } else {
        views.boxed()
    })
}

fn views(
    bytes: &Buffer,
    len: usize,
    offset: impl Fn(usize) -> usize,
    validity: Option<Bitmap>,
) -> ConvertResult<pl::BinaryViewArray> {
    let mut views = Vec::with_capacity(len);
    let mut payload = Vec::new();
    let shared = to_polars_buffer::<u8>(bytes);
    let mut buffer_start = offset(0);
    for row in 0..len {
        let start = offset(row);
        let end = offset(row + 1);
        if end - start > MAX_PAYLOAD {
            refuse!("a value of {} bytes is too long for a view", end - start);
        }
        if end - buffer_start > MAX_PAYLOAD {
            payload.push(shared.clone().sliced(buffer_start..start));
            buffer_start = start;
        }
        views.push(View::new_from_bytes(
            &bytes[start..end],
            payload.len() as u32,
            (start - buffer_start) as u32,
        ));
    }
    payload.push(shared.sliced(buffer_start..offset(len)));
    let payload_len = offset(len) - offset(0);
    // SAFETY: each view was just made from the bytes that it points to.
    Ok(unsafe {
        pl::BinaryViewArray::new_unchecked(
            ArrowDataType::BinaryView,
            views.into(),
            payload.into(),
            validity,
            None,
            payload_len,
        )
    })
}

/// Makes a struct's fields null wherever the struct is, since Polars reads them without its
/// validity. Polars' own routine for this can skip any field but the first.
pub(super) fn with_null_fields(records: pl::StructArray) -> PolarsArray {
    if records.null_count() == 0 {
        return records.boxed();
    }
    let validity = records.validity();
    let masked = |field: &PolarsArray| {
        let field = field.with_validity(combine_validities_and(field.validity(), validity));
        field.as_any().downcast_ref().cloned().map_or(field, with_null_fields)
    };
    let fields = records.values().iter().map(masked).collect();
    pl::StructArray::new(records.dtype().clone(), records.len(), fields, validity.cloned()).boxed()
}

/// A dictionary's values in Polars' physical type.
#[derive(Clone)]
pub(super) struct DictionaryValues {
    pub(super) chunk: PolarsArray,
    /// The width in bytes of Polars' keys, if each value is a category whose key equals its
    /// position. Arrow's keys of that width can then be used as they are.
    pub(super) own_key_width: Option<usize>,
}

/// Returns each string's key in a Categorical or an Enum, so that a dictionary's values are hashed
/// and not its rows.
pub(super) fn category_keys(
    strings: &dyn pl::Array,
    dtype: &DataType,
) -> ConvertResult<DictionaryValues> {
    let Some(strings) = strings.as_any().downcast_ref::<pl::Utf8ViewArray>() else {
        refuse!("it is no {dtype}")
    };
    let mapping = dtype.cat_mapping()?;
    let key = |text: &str| match mapping.get_cat(text) {
        Some(key) => Ok(key),
        None if dtype.is_enum() => refuse!("{text:?} is not among the categories of its Enum"),
        None => Ok(mapping.insert_cat(text)?),
    };
    let keys: UInt32Chunked =
        strings.iter().map(|text| text.map(key).transpose()).collect::<ConvertResult<_>>()?;
    let in_place = keys.iter().zip(0..).all(|(key, position)| key == Some(position));
    let width = match dtype.cat_physical()? {
        CategoricalPhysical::U8 => 1,
        CategoricalPhysical::U16 => 2,
        CategoricalPhysical::U32 => 4,
    };
    let chunk = Series::from(keys).cast(&dtype.to_physical())?.rechunk().chunks()[0].clone();
    Ok(DictionaryValues { chunk, own_key_width: in_place.then_some(width) })
}

/// Returns the values at these positions, with a null for each `None`.
pub(super) fn gather(
    values: PolarsArray,
    dtype: &DataType,
    rows: impl Iterator<Item = Option<usize>>,
) -> ConvertResult<PolarsArray> {
    check_rows(values.len())?;
    check_rows(rows.size_hint().0)?;
    let rows: IdxCa = rows.map(|row| row.map(|row| row as IdxSize)).collect();
    if values.is_empty() {
        return Ok(pl::new_null_array(values.dtype().clone(), rows.len()));
    }
    // SAFETY: the chunk is a physical array of that dtype.
    let values = unsafe {
        Series::from_chunks_and_dtype_unchecked(
            PlSmallStr::EMPTY,
            vec![values],
            &dtype.to_physical(),
        )
    };
    Ok(values.take(&rows)?.rechunk().chunks()[0].clone())
}
