//! Random frames that are valid and as awkward as Polars allows: every level is a slice of
//! something longer, and null rows hold leftovers.

use polars::polars_utils;
use polars::prelude::*;
use polars_arrow::array::{self as pl, ArrayRef as Chunk};
use polars_arrow::bitmap::Bitmap;
use polars_arrow::datatypes::{ArrowDataType, PhysicalType};
use polars_arrow::offset::Offsets;
use polars_arrow::types::NativeType;
use polars_arrow::with_match_primitive_type_full;
use rand::Rng;
use rand::seq::IndexedRandom;

use super::arrays::row_count;
use super::dtypes;
use super::seeds::Random;
use super::values::NANOSECONDS_A_DAY;

/// Makes up to five columns. Some share their chunking, some have their own, and some are scalars.
pub(crate) fn frame(random: &mut Random) -> DataFrame {
    let rows = row_count(random, 200);
    let shared = chunking(random, rows);
    let column = |index| {
        let (name, dtype) = (format!("c{index}"), dtypes::any(random));
        let lens = if random.random_bool(0.7) { shared.clone() } else { chunking(random, rows) };
        let scalar = random.random_bool(0.2).then(|| scalar(random, &dtype, rows)).flatten();
        scalar.unwrap_or_else(|| series(random, &dtype, &lens).into()).with_name(name.into())
    };
    let width = shared.iter().sum::<usize>() % 5 + shared.len() % 2;
    DataFrame::new(rows, (0..width).map(column).collect()).unwrap()
}

pub(crate) fn frame_of(column: impl IntoColumn) -> DataFrame {
    column.into_column().into_frame()
}

/// Makes a series with chunks of exactly these lengths.
pub(crate) fn series(random: &mut Random, dtype: &DataType, lens: &[usize]) -> Series {
    from_chunks(lens.iter().map(|&len| chunk(random, dtype, len)).collect(), dtype)
}

/// Makes a scalar column, or returns `None` if Polars cannot repeat a value of the dtype.
pub(crate) fn scalar(random: &mut Random, dtype: &DataType, rows: usize) -> Option<Column> {
    let unrepeatable = |dtype: &DataType| match dtype {
        DataType::Extension(_, inner) | DataType::List(inner) | DataType::Array(inner, _) => {
            dtypes::holds(inner, DataType::is_extension)
        }
        _ => *dtype == DataType::BinaryOffset,
    };
    (!dtypes::holds(dtype, unrepeatable)).then(|| {
        let value = series(random, dtype, &[1]).get(0).unwrap().into_static();
        Column::new_scalar("subject".into(), Scalar::new(dtype.clone(), value), rows)
    })
}

fn chunking(random: &mut Random, rows: usize) -> Vec<usize> {
    let cuts = random.random_range(0..5);
    let mut ends: Vec<_> = (0..cuts).map(|_| row_count(random, rows)).chain([0, rows]).collect();
    ends.sort_unstable();
    ends.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

fn from_chunks(chunks: Vec<Chunk>, dtype: &DataType) -> Series {
    // SAFETY: `whole` makes physical arrays of the dtype, with keys that are in its mapping.
    unsafe { Series::from_chunks_and_dtype_unchecked("subject".into(), chunks, dtype) }
}

fn chunk(random: &mut Random, dtype: &DataType, rows: usize) -> Chunk {
    let [before, after] = [(); 2].map(|()| *[0, 0, 3, 13].choose(random).unwrap());
    let len = before + rows + after;
    let mut whole = whole(random, &dtype.to_storage(), len);
    if let Some(share) = [None, Some(0.0), Some(0.3), Some(0.3), Some(1.0)].choose(random).unwrap()
    {
        let validity: Bitmap = (0..len + 5).map(|_| !random.random_bool(*share)).collect();
        whole = masked(&*whole, &validity.sliced(5, len));
    }
    whole.sliced(before, rows)
}

/// Adds nulls, which in Polars reach into the fields of a struct.
fn masked(chunk: &dyn pl::Array, validity: &Bitmap) -> Chunk {
    let validity = chunk.validity().map_or_else(|| validity.clone(), |own| own & validity);
    let Some(records) = chunk.as_any().downcast_ref::<pl::StructArray>() else {
        return chunk.with_validity(Some(validity));
    };
    let fields = records.values().iter().map(|field| masked(&**field, &validity)).collect();
    pl::StructArray::new(chunk.dtype().clone(), chunk.len(), fields, Some(validity)).boxed()
}

fn whole(random: &mut Random, dtype: &DataType, rows: usize) -> Chunk {
    match dtype {
        DataType::Null => pl::NullArray::new(ArrowDataType::Null, rows).boxed(),
        DataType::Boolean => {
            pl::BooleanArray::from_slice((0..rows).map(|_| random.random()).collect::<Vec<_>>())
                .boxed()
        }
        DataType::String => pl::Utf8ViewArray::from_slice_values(texts(random, rows)).boxed(),
        DataType::Binary => pl::BinaryViewArray::from_slice_values(texts(random, rows)).boxed(),
        DataType::BinaryOffset => pl::BinaryArray::<i64>::from_slice(texts(random, rows)).boxed(),
        DataType::List(item) => {
            let lens = (0..rows).map(|_| random.random_range(0..=3));
            let offsets = Offsets::<i64>::try_from_lengths(lens).unwrap();
            let items = chunk(random, item, *offsets.last() as usize);
            let list_type = pl::ListArray::<i64>::default_datatype(items.dtype().clone());
            pl::ListArray::new(list_type, offsets.into(), items, None).boxed()
        }
        DataType::Array(item, width) => {
            let items = chunk(random, item, rows * width);
            let array_type =
                pl::FixedSizeListArray::default_datatype(items.dtype().clone(), *width);
            pl::FixedSizeListArray::new(array_type, rows, items, None).boxed()
        }
        DataType::Struct(members) => {
            let children: Vec<_> = members.iter().map(|m| chunk(random, m.dtype(), rows)).collect();
            let fields = members.iter().zip(&children).map(|(member, child)| {
                ArrowField::new(member.name().clone(), child.dtype().clone(), true)
            });
            pl::StructArray::new(ArrowDataType::Struct(fields.collect()), rows, children, None)
                .boxed()
        }
        _ => numbers(random, dtype, rows),
    }
}

fn texts(random: &mut Random, rows: usize) -> Vec<String> {
    let text = |_| {
        let len = random.random_range(0..20);
        (0..len).map(|_| ['a', 'b', 'q', 'z', 'é', '🦀'].choose(random).unwrap()).collect()
    };
    (0..rows).map(text).collect()
}

/// Makes numbers of random bits, or within the dtype's range if it has one.
fn numbers(random: &mut Random, dtype: &DataType, rows: usize) -> Chunk {
    let range = match dtype {
        DataType::Time => 0..NANOSECONDS_A_DAY,
        DataType::Decimal(digits, _) => {
            1 - 10_i128.pow(*digits as u32)..10_i128.pow(*digits as u32)
        }
        DataType::Categorical(_, mapping) | DataType::Enum(_, mapping) => {
            0..mapping.num_cats_upper_bound() as i128
        }
        _ => i128::MIN..i128::MAX,
    };
    let physical = dtype.to_physical().to_arrow(CompatLevel::newest()).to_physical_type();
    let PhysicalType::Primitive(native) = physical else { panic!("{dtype} is no number") };
    let values = (0..rows).map(|_| random.random_range(range.clone()));
    with_match_primitive_type_full!(native, |$T| {
        pl::PrimitiveArray::from_vec(values.map(low_bits::<$T>).collect()).boxed()
    })
}

fn low_bits<T: NativeType>(value: i128) -> T {
    let mut bytes = T::default().to_le_bytes();
    bytes.as_mut().copy_from_slice(&value.to_le_bytes()[..size_of::<T>()]);
    T::from_le_bytes(bytes)
}
