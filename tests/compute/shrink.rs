//! Shrinking finds the narrowest type that loses nothing.

use std::sync::Arc;

use arrow_array::{Array, Float64Array, Int64Array, RecordBatch};
use arrow_cast::cast;
use arrow_schema::{DataType, Field, Schema};
use rand::seq::IndexedRandom;

use crate::support::arrays;
use crate::support::inputs::{amid_junk, shared, split};
use crate::support::numbers::*;
use crate::support::on_standard_device;
use crate::support::oracle::{assert_same_array, assert_same_batch, assert_same_batches};
use crate::support::samples::{batch_of, schema_of};
use crate::support::schemas::{layouts, leaf_types};
use crate::support::seeds::{on_failure, seeded};

fn narrowest(from: &DataType, values: &[u64]) -> DataType {
    let holds = |to: &&DataType| {
        let returns =
            |&bits: &u64| exact(bits, from, to).is_some_and(|new| lossy(new, to, from) == bits);
        to.is_floating() == from.is_floating() && values.iter().all(returns)
    };
    let rank =
        |to: &&DataType| (to.primitive_width(), to.is_signed_integer() != from.is_signed_integer());
    NUMBER_TYPES.iter().filter(holds).min_by_key(rank).unwrap().clone()
}

#[test]
fn each_awkward_value_gets_its_narrowest_type() {
    on_standard_device(|device| {
        let random = &mut seeded(0);
        for from in &NUMBER_TYPES {
            let all = awkward(from);
            for &value in &all {
                let [other, hidden] = [(); 2].map(|()| *all.choose(random).unwrap());
                let values = [value, *[value, 0, other].choose(random).unwrap()];
                let _note = on_failure(format!("with {values:x?} in {from}"));
                let column = |data_type| {
                    let bits =
                        [values[0], hidden, values[1]].map(|bits| lossy(bits, from, data_type));
                    numbers(data_type, bits, Some(vec![true, false, true].into()))
                };
                let shrunk = device.shrink(&amid_junk(device, random, &column(from))).unwrap();
                let to = narrowest(from, &values);
                assert_same_array(&device.download(&shrunk).unwrap(), &column(&to));
            }
        }
    });
}

#[test]
fn one_row_anywhere_decides_the_type_of_all_batches() {
    const ROWS: usize = 30_000;
    on_standard_device(|device| {
        for position in [0, 8_191, 20_000, ROWS - 1] {
            let integers = (0..ROWS).map(|row| if row == position { -129 } else { 1 });
            let floats = (0..ROWS).map(|row| if row == position { 2049.0 } else { 0.5 });
            let integers = shared(Int64Array::from_iter_values(integers));
            let floats = shared(Float64Array::from_iter_values(floats));
            let narrow = [cast(&integers, &DataType::Int16), cast(&floats, &DataType::Float32)];
            let table_of = |columns| split(&batch_of(columns), &[20_000, 0, 10_000]);
            let shrunk = device.shrink(&device.upload(&table_of([integers, floats])).unwrap());
            let back = device.download(&shrunk.unwrap()).unwrap();
            assert_same_batches(&back, &table_of(narrow.map(Result::unwrap)));
        }
    });
}

#[test]
fn columns_without_values_become_the_narrowest_of_their_kind() {
    on_standard_device(|device| {
        for from in &NUMBER_TYPES {
            for rows in [0, 5] {
                let column = device.upload(&arrow_array::new_null_array(from, rows)).unwrap();
                let back = device.download(&device.shrink(&column).unwrap()).unwrap();
                assert_eq!((back.data_type(), back.null_count()), (&narrowest(from, &[]), rows));
            }
        }
    });
}

#[test]
fn other_types_and_extension_types_are_left_alone() {
    let mut others = [leaf_types(), layouts()].concat();
    others.retain(|data_type| !NUMBER_TYPES.contains(data_type));
    others.push(DataType::new_list(DataType::Int64, true));
    let others = arrays::batch(&mut seeded(0), &schema_of(others), 20);
    let tagged = |plain: DataType| {
        let fields = vec![
            Field::new("tagged", DataType::Int64, true)
                .with_metadata([("ARROW:extension:name", "example.tagged")]),
            Field::new("plain", plain.clone(), false).with_metadata([("unit", "µs")]),
        ];
        let ones = shared(Int64Array::from(vec![1; 3]));
        let columns = vec![ones.clone(), cast(&ones, &plain).unwrap()];
        RecordBatch::try_new(Arc::new(Schema::new(fields)), columns).unwrap()
    };
    on_standard_device(|device| {
        for (source, expected) in
            [(others.clone(), others), (tagged(DataType::Int64), tagged(DataType::Int8))]
        {
            let shrunk = device.shrink(&device.upload(&source).unwrap()).unwrap();
            assert_same_batch(&device.download(&shrunk).unwrap(), &expected);
        }
    });
}
