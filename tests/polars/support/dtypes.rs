//! Every Polars dtype, and random nestings of them.

use polars::prelude::*;
use polars_core::datatypes::extension::get_extension_type_or_generic;
use rand::Rng;
use rand::seq::IndexedRandom;

use super::seeds::Random;

/// The categories are unsorted, short and long, and include the separator of Polars' metadata.
pub(crate) const CATEGORIES: [&str; 6] =
    ["pear", "", "3;fig", "a category too long to be inline", "größe", "apple"];

pub(crate) fn leaves() -> Vec<DataType> {
    use DataType::*;
    let zone = TimeZone::opt_try_new(Some("Asia/Kathmandu")).unwrap();
    let mut dtypes = vec![
        Null,
        Boolean,
        Int8,
        Int16,
        Int32,
        Int64,
        Int128,
        UInt8,
        UInt16,
        UInt32,
        UInt64,
        UInt128,
        Float16,
        Float32,
        Float64,
        String,
        Binary,
        BinaryOffset,
        Date,
        Time,
    ];
    dtypes.extend([Decimal(5, 2), Decimal(38, 10), Struct(Vec::new())]);
    dtypes.push(Datetime(TimeUnit::Microseconds, zone));
    for unit in [TimeUnit::Milliseconds, TimeUnit::Microseconds, TimeUnit::Nanoseconds] {
        dtypes.extend([Datetime(unit, None), Duration(unit)]);
    }
    let widths = [CategoricalPhysical::U8, CategoricalPhysical::U16, CategoricalPhysical::U32];
    dtypes.extend(widths.map(categorical));
    let many: Vec<_> = (0..300).rev().map(|number| number.to_string()).collect();
    dtypes.extend([enumeration(CATEGORIES), enumeration(many.iter().map(|text| &**text))]);
    dtypes
}

/// Returns every way to nest `inner` one level deeper.
pub(crate) fn containers_of(inner: &DataType) -> Vec<DataType> {
    let fields = [("flag", DataType::Boolean), ("", inner.clone())];
    let mut dtypes = vec![
        DataType::List(inner.clone().into()),
        DataType::Array(inner.clone().into(), 0),
        DataType::Array(inner.clone().into(), 3),
        DataType::Struct(fields.map(|(name, dtype)| Field::new(name.into(), dtype)).into()),
    ];
    if !inner.is_extension() {
        let tagged = get_extension_type_or_generic("example.tagged", inner, Some("version 2"));
        dtypes.push(DataType::Extension(tagged, inner.clone().into()));
    }
    dtypes
}

/// Returns every leaf, alone and in every container.
pub(crate) fn all() -> Vec<DataType> {
    leaves().iter().flat_map(|leaf| [vec![leaf.clone()], containers_of(leaf)].concat()).collect()
}

pub(crate) fn any(random: &mut Random) -> DataType {
    let leaf = leaves().choose(random).unwrap().clone();
    let depth = random.random_range(0..=3);
    (0..depth).fold(leaf, |inner, _| containers_of(&inner).choose(random).unwrap().clone())
}

pub(crate) fn enumeration<'a>(categories: impl IntoIterator<Item = &'a str>) -> DataType {
    DataType::from_frozen_categories(FrozenCategories::new(categories).unwrap())
}

fn categorical(keys: CategoricalPhysical) -> DataType {
    let categories = Categories::new("fruit;".into(), keys.as_str().into(), keys);
    let dtype = DataType::from_categories(categories);
    for category in CATEGORIES {
        dtype.cat_mapping().unwrap().insert_cat(category).unwrap();
    }
    dtype
}

/// Returns whether the dtype, or any within it, passes the test.
pub(crate) fn holds(dtype: &DataType, test: fn(&DataType) -> bool) -> bool {
    test(dtype)
        || match dtype {
            DataType::Extension(_, inner) | DataType::List(inner) | DataType::Array(inner, _) => {
                holds(inner, test)
            }
            DataType::Struct(fields) => fields.iter().any(|field| holds(field.dtype(), test)),
            _ => false,
        }
}
