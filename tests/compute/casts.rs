//! Casts between all numeric types, checked and lossy.

use std::sync::Arc;

use arrow_array::{Array, Float64Array, Int8Array, Int64Array, RecordBatch, new_null_array};
use arrow_schema::{DataType, Field, Schema};
use pinframe::{Device, DeviceBatch, DeviceColumn, Error};

use crate::support::inputs::{amid_junk, shared, split};
use crate::support::numbers::*;
use crate::support::oracle::assert_same_batches;
use crate::support::samples::batch_of;
use crate::support::schemas::dictionary;
use crate::support::seeds::{Random, on_failure, seeded};
use crate::support::{arrays, on_standard_device};

fn for_each_pair(test: impl Fn(&Device, &mut Random, &DataType, &DataType)) {
    on_standard_device(|device| {
        let random = &mut seeded(0);
        for from in &NUMBER_TYPES {
            for to in &NUMBER_TYPES {
                let _note = on_failure(format!("from {from} to {to}"));
                test(device, random, from, to);
            }
        }
    });
}

/// Checks `result` against what the lossy model makes of `source`.
#[track_caller]
fn assert_cast(device: &Device, result: &DeviceColumn, source: &dyn Array, to: &DataType) {
    let (back, from) = (device.download(result).unwrap(), source.data_type());
    assert_eq!((back.data_type(), back.len()), (to, source.len()));
    for (actual, bits) in bits_of(&back).into_iter().zip(bits_of(source)) {
        let expected = bits.map(|bits| lossy(bits, from, to));
        assert!(actual == expected, "{bits:x?} became {actual:x?}, not {expected:x?}");
    }
}

#[test]
fn a_lossy_cast_does_what_as_does() {
    for_each_pair(|device, random, from, to| {
        for source in [numbers(from, awkward(from), None), arrays::array(random, from, 9_001)] {
            let result = device.cast_lossy(&amid_junk(device, random, &source), to).unwrap();
            assert_cast(device, &result, &source, to);
        }
    });
}

#[test]
fn a_checked_cast_passes_what_stays_the_same_and_ignores_what_lies_under_nulls() {
    for_each_pair(|device, random, from, to| {
        let bits = awkward(from);
        let valid = bits.iter().map(|&bits| exact(bits, from, to).is_some()).collect();
        let source = numbers(from, bits, Some(valid));
        let result = device.cast(&amid_junk(device, random, &source), to).unwrap();
        assert_cast(device, &result, &source, to);
    });
}

#[test]
fn a_checked_cast_refuses_each_value_that_would_change() {
    for_each_pair(|device, _, from, target| {
        let bits = awkward(from);
        let column = device.upload(&numbers(from, bits.clone(), None)).unwrap();
        let mut start = 0;
        for bad in (0..bits.len()).filter(|&row| exact(bits[row], from, target).is_none()) {
            let _note = on_failure(format!("for {:?}", value_of(bits[bad], from)));
            let rest = column.slice(start, bits.len() - start).unwrap();
            assert_fails!(
                device.cast(&rest, target),
                Error::LossyCast { row, to, .. } if row == bad - start && to == *target
            );
            start = bad + 1;
        }
    });
}

#[test]
fn every_float16_and_every_tie_between_two_of_them() {
    use DataType::*;
    on_standard_device(|device| {
        let halves = numbers(&Float16, 0..=0xffff, None);
        for wide in [Float32, Float64] {
            let widened = device.cast(&device.upload(&halves).unwrap(), &wide).unwrap();
            assert_cast(device, &widened, &halves, &wide);

            let float = |bits| half::f16::from_bits(bits).to_f64();
            let tie = |bits| bits_for(Number::Float(float(bits).midpoint(float(bits + 1))), &wide);
            let near = (0..0x7bff).map(tie).flat_map(|tie| [tie - 1, tie, tie + 1]);
            let source = numbers(&wide, near, None);
            let rounded = device.cast_lossy(&device.upload(&source).unwrap(), &Float16).unwrap();
            assert_cast(device, &rounded, &source, &Float16);
        }
    });
}

#[test]
fn the_model_knows_the_traps() {
    use DataType::*;
    assert_eq!(lossy((1.0 + 1.0 / 2048.0_f64).to_bits() + 1, &Float64, &Float16), 0x3c01);
    assert_eq!(lossy((1 << 60) + (1 << 36) + 1, &Int64, &Float32), 0x5d80_0001);
    assert_eq!([65_519, 65_520].map(|n| lossy(n, &Int32, &Float16)), [0x7bff, 0x7c00]);
    assert_eq!(exact(i64::MAX as u64, &Int64, &Float64), None);
    assert_eq!(exact((-0.0_f64).to_bits(), &Float64, &UInt8), Some(0));
}

#[test]
fn a_table_keeps_its_batches_names_and_metadata() {
    let table_of = |types: [DataType; 2]| {
        let field = |name, index: usize| Field::new(name, types[index].clone(), index == 0);
        let fields = vec![field("a", 0).with_metadata([("unit", "µs")]), field("b", 1)];
        let values = [Int8Array::from(vec![Some(1), None, Some(-3)]), vec![4, 5, 6].into()];
        let columns = values.iter().zip(&types).map(|(v, to)| arrow_cast::cast(v, to).unwrap());
        let schema = Arc::new(Schema::new(fields).with_metadata([("kept", "yes")]));
        split(&RecordBatch::try_new(schema, columns.collect()).unwrap(), &[1, 0, 2])
    };
    on_standard_device(|device| {
        let table = device.upload(&table_of([DataType::Int64, DataType::Float32])).unwrap();
        let to = DataType::Float32;
        for result in [device.cast(&table, &to), device.cast_lossy(&table, &to)] {
            let back = device.download(&result.unwrap()).unwrap();
            assert_same_batches(&back, &table_of([to.clone(), to.clone()]));
        }
    });
}

#[test]
fn the_first_lossy_row_is_counted_over_the_table() {
    let fine = shared(Int64Array::from(vec![1; 50_000]));
    let halves = (0..50_000).map(|row| if row < 33_333 { 1.0 } else { 0.5 });
    let mut columns = vec![fine; 140];
    columns[135] = shared(Float64Array::from_iter_values(halves));
    let sources = split(&batch_of(columns), &[10_000, 0, 30_000, 10_000]);
    on_standard_device(|device| {
        let table = device.upload(&sources).unwrap().slice(3, 49_000).unwrap();
        assert_fails!(
            device.cast(&table, &DataType::Int8),
            Error::LossyCast { column, row: 33_330, .. } if column == "c135"
        );
    });
}

#[test]
fn only_numbers_are_cast() {
    use DataType::*;
    on_standard_device(|device| {
        let upload = |data_type| device.upload(&batch_of([new_null_array(data_type, 2)])).unwrap();
        let others = [Null, Boolean, Utf8, Date32, Decimal128(5, 0), dictionary(Int8, Int8)];
        for other in &others {
            for cast in [Device::cast::<DeviceBatch>, Device::cast_lossy] {
                if !other.is_null() {
                    assert_fails!(cast(device, &upload(other), &Int32), Error::WrongType { .. });
                }
                assert_fails!(cast(device, &upload(&Int32), other), Error::InvalidArgument { .. });
            }
        }
    });
}
