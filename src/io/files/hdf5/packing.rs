//! netCDF's packed and missing values, as the CF conventions define them.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Float64Type;
use arrow_array::{Array, ArrayRef, make_array};
use arrow_buffer::NullBuffer;
use arrow_cast::cast;
use arrow_schema::DataType;
use rust_hdf5::{H5Dataset, Hdf5Error};

use super::conventions::{is_netcdf, text_attribute};
use super::types::element_of;
use crate::io::files::element::{Element, StridedBytes, number_type};
use crate::io::files::{FileResult, Problem};

/// A variable may name at most this many missing values, since every value is compared with each of
/// them.
const MAX_MISSING_VALUES: usize = 64;

/// How the numbers in a file become a variable's values.
pub(super) struct CfPacking {
    /// The type of the numbers in the file.
    pub(super) stored: DataType,
    /// The bytes of each number that stands for a missing value.
    missing: Vec<Vec<u8>>,
    scale: Option<Scale>,
}

struct Scale {
    factor: f64,
    offset: f64,
    data_type: DataType,
}

impl CfPacking {
    /// Returns a dataset's packing, or `None` if its numbers are its values. `declared` is the
    /// dataset's type.
    pub(super) fn of(dataset: &H5Dataset, declared: &DataType) -> FileResult<Option<Self>> {
        // Other writers give these attributes other meanings.
        if !is_netcdf(dataset)? {
            return Ok(None);
        }
        let is_unsigned = declared.is_signed_integer()
            && text_attribute(dataset, "_Unsigned")
                .is_some_and(|it| it.eq_ignore_ascii_case("true"));
        let unsigned = declared.primitive_width().and_then(|width| number_type('u', width));
        let stored = unsigned.filter(|_| is_unsigned).unwrap_or(declared.clone());
        let missing = missing_numbers(dataset, declared, &stored)?;
        let factor = numbers(dataset, "scale_factor")?;
        let offset = numbers(dataset, "add_offset")?;
        let scale = Scale::of(factor, offset, declared)?;
        let is_plain = missing.is_empty() && scale.is_none() && !is_unsigned;
        Ok((!is_plain).then_some(Self { stored, missing, scale }))
    }

    pub(super) fn data_type(&self) -> &DataType {
        self.scale.as_ref().map_or(&self.stored, |scale| &scale.data_type)
    }

    pub(super) fn has_missing_values(&self) -> bool {
        !self.missing.is_empty()
    }

    /// Turns stored numbers, in the host's byte order, into values.
    pub(super) fn unpack(&self, bytes: &[u8]) -> FileResult<ArrayRef> {
        let width = self.stored.primitive_width().unwrap_or(1);
        let elements = StridedBytes { bytes, offset: 0, stride: width, count: bytes.len() / width };
        let element = Element::Number { data_type: self.stored.clone(), is_swapped: false };
        let is_valid = |number: &[u8]| self.missing.iter().all(|missing| missing != number);
        let nulls: NullBuffer = bytes.chunks(width).map(is_valid).collect();
        let numbers = element.decode("", elements)?.to_data().into_builder().nulls(Some(nulls));
        let numbers = make_array(numbers.build()?);
        let Some(Scale { factor, offset, data_type }) = &self.scale else { return Ok(numbers) };
        let floats = cast(&numbers, &DataType::Float64)?;
        let floats = floats.as_primitive::<Float64Type>();
        let values: ArrayRef = Arc::new(floats.unary::<_, Float64Type>(|it| it * factor + offset));
        Ok(cast(&values, data_type)?)
    }
}

impl Scale {
    fn of(
        factor: Option<ArrayRef>,
        offset: Option<ArrayRef>,
        declared: &DataType,
    ) -> FileResult<Option<Self>> {
        // The values have the attributes' type, unless that could not tell the numbers apart.
        let is_single =
            [&factor, &offset].into_iter().flatten().all(|it| it.data_type() == &DataType::Float32)
                && (declared == &DataType::Float32 || declared.primitive_width() <= Some(2));
        let data_type = if is_single { DataType::Float32 } else { DataType::Float64 };
        let first = |numbers: Option<ArrayRef>, default: f64| -> FileResult<f64> {
            let Some(numbers) = numbers else { return Ok(default) };
            Ok(cast(&numbers, &DataType::Float64)?.as_primitive::<Float64Type>().value(0))
        };
        let factor = first(factor, 1.0)?;
        let offset = first(offset, 0.0)?;
        Ok((factor != 1.0 || offset != 0.0).then_some(Self { factor, offset, data_type }))
    }
}

fn missing_numbers(
    dataset: &H5Dataset,
    declared: &DataType,
    stored: &DataType,
) -> FileResult<Vec<Vec<u8>>> {
    let fill = numbers(dataset, "_FillValue")?;
    let others = numbers(dataset, "missing_value")?;
    let has_default_fill = fill.is_none() && stored == declared;
    let mut missing = Vec::from_iter(default_fill(declared).filter(|_| has_default_fill));
    for values in [fill, others].iter().flatten() {
        if values.len() > MAX_MISSING_VALUES {
            let path = dataset.name();
            let count = values.len();
            return Err(Problem::Unsupported(format!("{path} has {count} kinds of missing value")));
        }
        let floats = cast(values, &DataType::Float64)?;
        let values = cast(values, if values.data_type() == stored { stored } else { declared })?;
        let data = values.to_data();
        let all_bytes = data.buffers()[0].chunks(declared.primitive_width().unwrap_or(1));
        let floats = floats.as_primitive::<Float64Type>().values();
        for (index, (float, bytes)) in floats.iter().zip(all_bytes).enumerate() {
            // NaN needs no null to mark it as missing, and its column then needs no decoding.
            if values.is_valid(index) && !float.is_nan() {
                missing.push(bytes.to_vec());
            }
        }
    }
    Ok(missing)
}

/// Returns what netCDF writes for a missing value if the variable names none. Single bytes have no
/// such default.
fn default_fill(data_type: &DataType) -> Option<Vec<u8>> {
    const FLOAT: f32 = 9.969_21e36;
    Some(match data_type {
        DataType::Int16 => (i16::MIN + 1).to_ne_bytes().into(),
        DataType::Int32 => (i32::MIN + 1).to_ne_bytes().into(),
        DataType::Int64 => (i64::MIN + 2).to_ne_bytes().into(),
        DataType::UInt16 => u16::MAX.to_ne_bytes().into(),
        DataType::UInt32 => u32::MAX.to_ne_bytes().into(),
        DataType::UInt64 => (u64::MAX - 1).to_ne_bytes().into(),
        DataType::Float32 => FLOAT.to_ne_bytes().into(),
        DataType::Float64 => f64::from(FLOAT).to_ne_bytes().into(),
        _ => return None,
    })
}

/// Returns an attribute's numbers, if it has any. netCDF's own readers also ignore one that is
/// text.
fn numbers(dataset: &H5Dataset, name: &str) -> FileResult<Option<ArrayRef>> {
    let attribute = match dataset.attr(name) {
        Err(Hdf5Error::NotFound(_)) => return Ok(None),
        attribute => attribute?,
    };
    let element @ Element::Number { .. } = element_of(&attribute.datatype()?) else {
        return Ok(None);
    };
    let bytes = attribute.read_raw()?;
    let stride = element.decoded_bytes();
    let elements = StridedBytes { bytes: &bytes, offset: 0, stride, count: bytes.len() / stride };
    Ok(Some(element.decode(name, elements)?).filter(|numbers| !numbers.is_empty()))
}
