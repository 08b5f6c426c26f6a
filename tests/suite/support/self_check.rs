//! The suite is only as good as its oracle and its generators, so they are tested too.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::types::Int8Type;
use arrow_array::{Array, DictionaryArray, Float64Array, Int8Array, Int32Array, StringArray};
use arrow_schema::{DataType, Field};

use super::arrays::array;
use super::oracle::compare;
use super::schemas::{self, KEY_TYPES, containers_of, layouts, leaf_types};
use super::seeds::seeded;

fn differ(left: &dyn Array, right: &dyn Array) -> bool {
    compare(&left.to_data(), &right.to_data()).is_err()
}

#[test]
fn the_oracle_sees_rows_shifted_by_one_in_every_layout() {
    let holds_nothing = |data_type: &DataType| match data_type {
        DataType::Null | DataType::FixedSizeBinary(0) | DataType::FixedSizeList(_, 0) => true,
        DataType::Struct(fields) => fields.is_empty(),
        _ => false,
    };
    for data_type in layouts().iter().filter(|layout| !holds_nothing(layout)) {
        let mut without_nulls = (0..100)
            .map(|seed| array(&mut seeded(seed), data_type, 201))
            .filter(|column| column.null_count() == 0);
        let seen = without_nulls.any(|column| {
            assert!(!differ(&column.slice(1, 200), &column.slice(1, 200)));
            differ(&column.slice(0, 200), &column.slice(1, 200))
        });
        assert!(seen, "{data_type}");
    }
}

#[test]
fn the_oracle_sees_one_bit_of_a_nan_a_moved_null_and_an_unused_category() {
    let nan = |payload: u64| Float64Array::from(vec![f64::from_bits(0x7ff8 << 48 | payload)]);
    assert!(!differ(&nan(1), &nan(1)));
    assert!(differ(&nan(1), &nan(3)));

    let (first, last) = (vec![None, Some(0)], vec![Some(0), None]);
    assert!(differ(&Int32Array::from(first), &Int32Array::from(last)));

    let categories = |unused| {
        let values = Arc::new(StringArray::from(vec!["used", unused]));
        DictionaryArray::<Int8Type>::new(Int8Array::from(vec![0]), values)
    };
    assert!(differ(&categories("a"), &categories("b")));
}

#[test]
fn random_fields_reach_every_kind_of_type() {
    fn kind(data_type: &DataType) -> String {
        match data_type {
            DataType::Dictionary(key, _) => format!("dictionary of {key}"),
            DataType::RunEndEncoded(ends, _) => format!("runs of {}", ends.data_type()),
            DataType::Union(_, mode) => format!("{mode:?} union"),
            nested if nested.is_nested() => format!("{:?}", std::mem::discriminant(nested)),
            leaf => leaf.to_string(),
        }
    }
    let random = &mut seeded(0);
    let fields: Vec<Arc<Field>> = (0..10_000).map(|_| schemas::field(random, 100)).collect();
    let seen: HashSet<_> = fields.iter().map(|field| kind(field.data_type())).collect();
    let dictionaries = KEY_TYPES.map(|key| schemas::dictionary(key, DataType::Utf8));
    let wanted = [leaf_types(), containers_of(&DataType::Utf8), dictionaries.into()];
    for data_type in wanted.concat() {
        assert!(seen.contains(&kind(&data_type)), "{data_type}");
    }
}
