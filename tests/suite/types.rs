//! Every type keeps its parameters, its metadata and its bits.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Float32Type, Float64Type, Int64Type, UInt8Type};
use arrow_array::{
    Array, ArrayRef, Decimal128Array, DictionaryArray, Float32Array, Float64Array, Int64Array,
    NullArray, RecordBatch, StringArray, UInt8Array,
};
use arrow_buffer::NullBuffer;
use arrow_schema::{DataType, Field, Schema};

use crate::support::arrays::{self, array};
use crate::support::rig::{miniature, standard, with_device};
use crate::support::samples::{batch_of, round_trip, round_trip_batch, schema_of};
use crate::support::schemas::{KEY_TYPES, containers_of, dictionary, layouts, leaf_types};
use crate::support::seeds::seeded;

fn decimal(digits: i128, precision: u8, scale: i8) -> ArrayRef {
    let column = Decimal128Array::from(vec![digits]).with_precision_and_scale(precision, scale);
    Arc::new(column.unwrap())
}

#[test]
fn every_leaf_type_and_key_type_comes_back() {
    let dictionaries = KEY_TYPES.map(|key| dictionary(key, DataType::Utf8));
    let schema = schema_of(leaf_types().into_iter().chain(dictionaries));
    for builder in [standard(), miniature()] {
        with_device(builder, |device, strict| {
            for seed in 0..4 {
                round_trip_batch(device, strict, &arrays::batch(&mut seeded(seed), &schema, 131));
            }
        });
    }
}

#[test]
fn every_layout_comes_back_inside_every_container() {
    let random = &mut seeded(0);
    for builder in [standard(), miniature()] {
        with_device(builder, |device, strict| {
            for data_type in layouts().iter().flat_map(containers_of) {
                round_trip(device, strict, &array(random, &data_type, 41));
            }
        });
    }
}

#[test]
fn decimals_keep_precision_scale_and_digits_even_beyond_their_precision() {
    let source = batch_of([
        decimal(12_345, 5, 2),
        decimal(10_i128.pow(38) - 1, 38, 10),
        decimal(i128::MIN, 5, 2),
    ]);
    with_device(standard(), |device, strict| {
        round_trip_batch(device, strict, &source);
    });
}

#[test]
fn a_decimal_packed_after_one_integer_is_aligned() {
    let source = batch_of([Arc::new(Int64Array::from(vec![1])), decimal(7, 38, 0)]);
    with_device(standard(), |device, strict| {
        let back = round_trip_batch(device, strict, &source);
        let digits = back.column(1).as_primitive::<Decimal128Type>().values();
        assert_eq!(digits.as_ptr().addr() % 64, 0);
    });
}

#[test]
fn floats_keep_nan_payloads_and_signed_zeros() {
    let doubles = [0x7ff0_0000_0000_0001, 0xfff8_dead_beef_0001, 1 << 63, 1];
    let singles = [0x7f80_0001, 0xffc0_beef, 1 << 31, 1];
    let source = batch_of([
        Arc::new(Float64Array::from_iter_values(doubles.map(f64::from_bits))) as ArrayRef,
        Arc::new(Float32Array::from_iter_values(singles.map(f32::from_bits))),
    ]);
    with_device(standard(), |device, strict| {
        let back = round_trip_batch(device, strict, &source);
        let back_doubles = back.column(0).as_primitive::<Float64Type>().values();
        let back_singles = back.column(1).as_primitive::<Float32Type>().values();
        assert_eq!(back_doubles.inner().typed_data::<u64>(), doubles);
        assert_eq!(back_singles.inner().typed_data::<u32>(), singles);
    });
}

#[test]
fn values_under_nulls_are_moved_too() {
    let source = Int64Array::new(vec![-1, 2, i64::MIN].into(), Some(NullBuffer::new_null(3)));
    with_device(standard(), |device, strict| {
        let back = round_trip(device, strict, &source);
        assert_eq!(back.as_primitive::<Int64Type>().values(), source.values());
    });
}

#[test]
fn an_enum_keeps_its_metadata_its_order_and_its_unused_categories() {
    let categories = Arc::new(StringArray::from(vec!["low", "medium", "high"]));
    let column = DictionaryArray::new(UInt8Array::from(vec![1, 1]), categories.clone());
    let field = Field::new("level", column.data_type().clone(), false)
        .with_dict_is_ordered(true)
        .with_metadata([("_PL_ENUM_VALUES2", "3;low6;medium4;high")]);
    let schema = Arc::new(Schema::new(vec![field]));
    let source = RecordBatch::try_new(schema, vec![Arc::new(column)]).unwrap();
    with_device(standard(), |device, strict| {
        let back = round_trip_batch(device, strict, &source);
        // Field equality ignores this flag.
        assert_eq!(back.schema().field(0).dict_is_ordered(), Some(true));

        let alone = round_trip(device, strict, source.column(0));
        let values = alone.as_dictionary::<UInt8Type>().values();
        assert_eq!(values.as_string::<i32>(), &*categories);
    });
}

#[test]
fn extension_types_and_schema_metadata_travel_at_every_level() {
    let uuid = Field::new("id", DataType::FixedSizeBinary(16), true)
        .with_metadata([("ARROW:extension:name", "arrow.uuid")]);
    let tagged = Field::new_list("ids", uuid.clone(), true).with_metadata([
        ("ARROW:extension:name", "example.unknown"),
        ("ARROW:extension:metadata", "\0\n語"),
    ]);
    let schema = Schema::new(vec![uuid, tagged]).with_metadata([("pandas", "{}")]);
    let source = arrays::batch(&mut seeded(0), &Arc::new(schema), 20);
    with_device(standard(), |device, strict| {
        round_trip_batch(device, strict, &source);
    });
}

#[test]
fn a_null_column_has_a_length_and_no_buffers() {
    let source = NullArray::new(1);
    with_device(standard(), |device, strict| {
        let resident = device.upload(&source).unwrap();
        assert!(resident.validity().is_none() && resident.buffers().is_empty());
        let back = round_trip(device, strict, &source);
        assert_eq!(back.logical_null_count(), 1);
    });
}
