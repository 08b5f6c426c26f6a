//! Bytes and bits, validity bitmaps, and filling nulls.

use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, UInt8Type};
use arrow_array::*;
use arrow_cast::cast;
use arrow_data::layout;
use arrow_schema::{DataType, Field};
use half::f16;
use pinframe::{Device, DeviceColumn, Error, FillValue};
use rand::Rng;

use crate::support::arrays::{self, row_count};
use crate::support::inputs::*;
use crate::support::numbers::{NUMBER_TYPES, Number, bits_for, bits_of};
use crate::support::on_standard_device;
use crate::support::oracle::{assert_same_array, assert_same_batches};
use crate::support::rig::{miniature, standard, with_device};
use crate::support::rows::Rows;
use crate::support::samples::batch_of;
use crate::support::schemas::{self, dictionary, layouts, leaf_types};
use crate::support::seeds::{Random, for_each_seed, on_failure, seeded};

const SIZES: [usize; 8] = [0, 1, 31, 32, 33, 65, 300, 20_001];

fn has_a_bitmap(data_type: &DataType) -> bool {
    layout(data_type).can_contain_null_mask
}

#[test]
fn bytes_become_bits_and_back_with_their_nulls() {
    on_standard_device(|device| {
        let random = &mut seeded(0);
        for (rows, data_type) in
            SIZES.into_iter().flat_map(|n| [(n, DataType::UInt8), (n, DataType::Int8)])
        {
            let noise = arrays::array(random, &DataType::UInt8, rows);
            let source: UInt8Array = noise.as_primitive::<UInt8Type>().unary(|byte| byte & 0x82);
            let source = source.into_data().into_builder().data_type(data_type).build().unwrap();
            let source = make_array(source);
            let bits = device.to_boolean(&amid_junk(device, random, &source)).unwrap();
            let expected = cast(&source, &DataType::Boolean).unwrap();
            assert_same_array(&device.download(&bits).unwrap(), &expected);

            let bytes = device.to_bytes(&amid_junk(device, random, &expected)).unwrap();
            let expected = cast(&expected, &DataType::UInt8).unwrap();
            assert_same_array(&device.download(&bytes).unwrap(), &expected);
        }
        let wide = device.upload(&Int16Array::from(vec![1])).unwrap();
        assert_fails!(device.to_boolean(&wide), Error::WrongType { .. });
        assert_fails!(device.to_bytes(&wide), Error::WrongType { .. });
    });
}

#[test]
fn nulls_are_counted_in_slices_of_every_layout() {
    on_standard_device(|device| {
        let random = &mut seeded(1);
        let long = vec![(DataType::Int8, 70_001); 6];
        let short = layouts_two_deep().into_iter().zip(SIZES[..7].iter().copied().cycle());
        for (data_type, rows) in short.chain(long) {
            let (source, column) = sliced_column(device, random, &data_type, rows);
            let nulls = source.logical_null_count();
            assert_eq!(device.null_count(&column).unwrap(), nulls, "{data_type}");
            assert!(column.null_count().is_none_or(|known| known == nulls), "{data_type}");
        }
    });
}

fn is_valid(array: &dyn Array) -> BooleanArray {
    let nulls = array.logical_nulls();
    (0..array.len()).map(|row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))).collect()
}

#[test]
fn counts_and_masks_agree_with_arrow_on_the_nulls_of_nested_encodings() {
    on_standard_device(|device| {
        let is_encoded = |data_type: &DataType| {
            matches!(data_type, DataType::Dictionary(..)) || !has_a_bitmap(data_type)
        };
        let encodings =
            |inner: DataType| schemas::containers_of(&inner).into_iter().filter(is_encoded);
        let random = &mut seeded(6);
        for data_type in
            [DataType::Null, DataType::Int8].into_iter().flat_map(encodings).flat_map(encodings)
        {
            let _note = on_failure(format!("with {data_type}"));
            let (source, column) = sliced_column(device, random, &data_type, 300);
            assert_eq!(device.null_count(&column).unwrap(), source.logical_null_count());
            let valid = device.download(&device.all_valid(&[&column]).unwrap()).unwrap();
            assert_same_array(&valid, &is_valid(&source));
        }
    });
}

#[test]
fn all_valid_keeps_the_rows_that_are_null_in_no_column() {
    on_standard_device(|device| {
        let random = &mut seeded(2);
        let check = |sources: &[ArrayRef], columns: &[DeviceColumn]| {
            let valid = device.all_valid(&columns.iter().collect::<Vec<_>>()).unwrap();
            let each: Vec<_> = sources.iter().map(|source| is_valid(source)).collect();
            let all = |row| each.iter().all(|valid| valid.value(row));
            let expected: BooleanArray = (0..sources[0].len()).map(all).collect();
            assert_same_array(&device.download(&valid).unwrap(), &expected);
        };
        for data_type in layouts() {
            let rows = row_count(random, 300);
            let (source, column) = sliced_column(device, random, &data_type, rows);
            let (other, resident) = sliced_column(device, random, &DataType::Int8, rows);
            check(&[source, other], &[column, resident]);
        }
        for (rows, count) in [(20_001, 3), (700, 140)] {
            let value = |_| random.random_bool(1.0 - 0.5 / count as f64).then_some(0);
            let values = Int8Array::from_iter((0..rows * count).map(value));
            let sources: Vec<_> =
                (0..count).map(|n| shared(values.slice(n * rows, rows))).collect();
            let columns: Vec<_> = sources.iter().map(|s| amid_junk(device, random, s)).collect();
            check(&sources, &columns);
        }
    });
}

#[test]
fn types_without_a_bitmap_and_unfit_masks_are_refused() {
    on_standard_device(|device| {
        let mask = device.upload(&BooleanArray::from(vec![true; 9])).unwrap();
        for data_type in layouts().into_iter().filter(|it| !has_a_bitmap(it) && !it.is_null()) {
            let (_, column) = sliced_column(device, &mut seeded(3), &data_type, 9);
            assert_fails!(device.with_validity(&column, &mask), Error::WrongType { .. });
        }
        let (short, bytes) = (mask.slice(0, 8).unwrap(), device.to_bytes(&mask).unwrap());
        assert_fails!(device.all_valid(&[]), Error::InvalidArgument { .. });
        assert_fails!(device.with_validity(&mask, &bytes), Error::WrongType { .. });
        for result in [device.all_valid(&[&mask, &short]), device.with_validity(&mask, &short)] {
            assert_fails!(result, Error::LengthMismatch { expected: 9, found: 8, .. });
        }
    });
}

#[test]
fn a_new_bitmap_hides_rows_of_every_layout() {
    on_standard_device(|device| {
        let random = &mut seeded(4);
        for data_type in layouts_two_deep().into_iter().filter(has_a_bitmap) {
            let _note = on_failure(format!("with {data_type}"));
            let (source, column) = sliced_column(device, random, &data_type, 70);
            let (bits, nulls) = mask(random, 70).into_parts();
            let bits = source.nulls().map_or(bits.clone(), |valid| valid.inner() & &bits);
            let mask = BooleanArray::new(bits, nulls);
            let masked = device.with_validity(&column, &amid_junk(device, random, &mask)).unwrap();
            let shown = mask.iter().enumerate().map(|(row, bit)| bit?.then_some(row));
            Rows::of_arrays(&[source])
                .take(shown)
                .assert_in_array(device.download(&masked).unwrap());
        }
    });
}

/// What lay under a null need not be a value of the type.
#[test]
fn a_new_bitmap_uncovers_values_but_never_invalid_arrow() {
    on_standard_device(|device| {
        let everything = device.upload(&BooleanArray::from(vec![true; 70])).unwrap();
        let numbers =
            Int32Array::new((0..70).collect(), Some((0..70).map(|n| n % 3 == 0).collect()));
        let uncovered = device.with_validity(&device.upload(&numbers).unwrap(), &everything);
        let back = device.download(&uncovered.unwrap()).unwrap();
        assert_same_array(&back, &Int32Array::from_iter_values(0..70));

        for_each_seed(300, |random| {
            let data_type = schemas::field(random, 500).data_type().clone();
            if !has_a_bitmap(&data_type) {
                return;
            }
            let _note = on_failure(format!("with {data_type}"));
            let (_, mut column) = sliced_column(device, random, &data_type, 70);
            if random.random() {
                // A take makes up what lies under its nulls, children included.
                let indices = device.upload(&indices(random, 70, 70, 0.3).1).unwrap();
                column = device.take(&column, &indices).unwrap();
            }
            let before = device.download(&column).unwrap();
            match device.with_validity(&column, &everything).and_then(|new| device.download(&new)) {
                Ok(back) => {
                    assert_eq!(back.null_count(), 0);
                    let old = (0..70).map(|row| if before.is_valid(row) { row } else { 70 + row });
                    Rows::of_arrays(&[before.clone(), back.clone()])
                        .take(old.map(Some))
                        .assert_in_array(back);
                }
                Err(Error::InvalidArray { .. }) => assert_ne!(before.null_count(), 0),
                Err(error) => panic!("{error:?}"),
            }
        });
    });
}

/// Fills the nulls of `source`, which must then hold the one row of `filler`.
#[track_caller]
fn check_fill(
    device: &Device,
    (source, column): (ArrayRef, DeviceColumn),
    value: FillValue,
    filler: ArrayRef,
) {
    let _note = on_failure(format!("with {}", source.data_type()));
    let (rows, nulls) = (source.len(), source.logical_nulls());
    let is_null = |row| nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
    let picks = (0..rows).map(|row| Some(if is_null(row) { rows } else { row }));
    let back = device.download(&device.fill_null(&column, value).unwrap()).unwrap();
    Rows::of_arrays(&[source, filler]).take(picks).assert_in_array(back);
}

/// The value that a row of a dictionary or of runs stands for.
fn decoded(row: &ArrayRef) -> ArrayRef {
    let values = downcast_run_array!(
        row => row.values().slice(row.get_physical_index(0), 1),
        DataType::Dictionary(..) => {
            let row = row.as_any_dictionary();
            row.values().slice(row.normalized_keys()[0], 1)
        }
        _ => return row.clone(),
    );
    decoded(&values)
}

fn fill_with_a_scalar(device: &Device, random: &mut Random, data_type: &DataType, rows: usize) {
    let mut fillers = (0..30).map(|_| arrays::array(random, data_type, 1));
    let Some(filler) = fillers.find(|row| row.logical_null_count() == 0) else { return };
    let value = decoded(&filler);
    let input = sliced_column(device, random, data_type, rows);
    // A scalar's own dictionaries may be of another order, or too many for their keys.
    let joins = device.upload_merged(&[input.0.clone(), filler.clone()]).is_ok();
    if joins {
        check_fill(device, input, Scalar::new(value).into(), filler);
    }
}

#[test]
fn a_scalar_fills_the_nulls_of_every_type() {
    on_standard_device(|device| {
        let random = &mut seeded(5);
        for data_type in [leaf_types(), leaf_types(), layouts_two_deep()].concat() {
            fill_with_a_scalar(device, random, &data_type, 70);
        }
        for data_type in layouts() {
            fill_with_a_scalar(device, random, &data_type, 9_000);
        }
    });
}

#[test]
fn a_scalar_fills_the_nulls_of_random_types() {
    for builder in [standard(), miniature()] {
        with_device(builder, |device, _| {
            for_each_seed(200, |random| {
                let (field, rows) = (schemas::field(random, 500), row_count(random, 100));
                fill_with_a_scalar(device, random, field.data_type(), rows);
            });
        });
    }
}

#[test]
fn text_fills_every_string_type() {
    use DataType::*;
    let field = |name, data_type| Field::new(name, data_type, name == "values").into();
    let runs = RunEndEncoded(field("run_ends", Int32), field("values", Utf8));
    let plain = [Utf8, LargeUtf8, Utf8View, Binary, LargeBinary, BinaryView];
    let source = StringArray::from(vec![None, Some("größe"), None, None, Some("")]);
    on_standard_device(|device| {
        for data_type in plain.into_iter().chain([dictionary(Int8, Utf8), runs]) {
            let source = cast(&source, &data_type).unwrap();
            for text in ["", "größe", "twelve bytes", "thirteen byte"] {
                let filler = cast(&StringArray::from(vec![text]), &data_type).unwrap();
                let bytes = data_type.is_binary().then(|| text.as_bytes().into());
                for value in bytes.into_iter().chain([text.into()]) {
                    let input = (source.clone(), device.upload(&source).unwrap());
                    check_fill(device, input, value, filler.clone());
                }
            }
        }
    });
}

#[test]
fn a_number_fills_the_types_that_hold_it_exactly() {
    use Number::*;
    // Which of NUMBER_TYPES hold each.
    let cases: [(FillValue, Number, &[u8; 11]); 10] = [
        (7_u8.into(), Integer(7), b"yyyyyyyyyyy"),
        ((-128_i16).into(), Integer(-128), b"yyyy....yyy"),
        (2049_u16.into(), Integer(2049), b".yyy.yyy.yy"),
        (16_777_217_u32.into(), Integer(16_777_217), b"..yy..yy..y"),
        (i64::MAX.into(), Integer(i64::MAX.into()), b"...y...y..."),
        (u64::MAX.into(), Integer(u64::MAX.into()), b".......y..."),
        (200.0_f64.into(), Float(200.0), b".yyyyyyyyyy"),
        (f16::from_f32(0.5).into(), Float(0.5), b"........yyy"),
        (0.1_f32.into(), Float(0.1_f32.into()), b".........yy"),
        (f64::NEG_INFINITY.into(), Float(f64::NEG_INFINITY), b"........yyy"),
    ];
    on_standard_device(|device| {
        for (value, number, holds) in cases {
            for (data_type, holds) in NUMBER_TYPES.iter().zip(holds) {
                let _note = on_failure(format!("{number:?} in {data_type}"));
                let column = device.upload(&new_null_array(data_type, 3)).unwrap();
                let filled = device.fill_null(&column, value.clone());
                if *holds == b'y' {
                    let back = device.download(&filled.unwrap()).unwrap();
                    assert_eq!(bits_of(&back), [Some(bits_for(number, data_type)); 3]);
                } else {
                    assert_fails!(filled, Error::InvalidArgument { .. });
                }
            }
        }
    });
}

#[test]
fn a_number_fills_the_decimals_that_have_its_digits() {
    use DataType::*;
    let cases: [(FillValue, DataType, Option<&str>); 20] = [
        (0.into(), Decimal32(1, 1), Some("0")),
        ((-0.0).into(), Decimal64(3, -2), Some("0")),
        (1.5.into(), Decimal32(3, 2), Some("150")),
        (0.1.into(), Decimal64(18, 18), Some("100000000000000000")),
        (0.1_f32.into(), Decimal128(12, 10), Some("1000000000")),
        (f16::from_f32(0.25).into(), Decimal32(2, 2), Some("25")),
        ((-999).into(), Decimal128(5, 2), Some("-99900")),
        ((-1200).into(), Decimal64(2, -2), Some("-12")),
        (u64::MAX.into(), Decimal128(20, 0), Some("18446744073709551615")),
        ((-1e40).into(), Decimal256(42, 1), Some("-100000000000000000000000000000000000000000")),
        (0.001.into(), Decimal128(2, 4), Some("10")),
        (1000.into(), Decimal128(5, 2), None),
        (1.into(), Decimal32(1, 1), None),
        (1250.into(), Decimal64(5, -2), None),
        (0.125.into(), Decimal128(9, 2), None),
        ((0.1 + 0.2).into(), Decimal128(9, 2), None),
        (1e300.into(), Decimal256(76, 0), None),
        (f64::NAN.into(), Decimal128(9, 2), None),
        (f64::INFINITY.into(), Decimal128(9, 2), None),
        (true.into(), Decimal128(9, 2), None),
    ];
    on_standard_device(|device| {
        for (value, data_type, unscaled) in cases {
            let _note = on_failure(format!("{value:?} in {data_type}"));
            let column = device.upload(&new_null_array(&data_type, 1)).unwrap();
            let filled = device.fill_null(&column, value);
            let Some(unscaled) = unscaled else {
                assert_fails!(filled, Error::InvalidArgument { .. });
                continue;
            };
            let back = device.download(&filled.unwrap()).unwrap().to_data();
            let expected = arrow_buffer::i256::from_string(unscaled).unwrap().to_le_bytes();
            assert_eq!((back.data_type(), back.null_count()), (&data_type, 0));
            assert_eq!(*back.buffers()[0], expected[..data_type.primitive_width().unwrap()]);
        }
    });
}

#[test]
fn unsuitable_values_fill_nothing() {
    let cases: [(DataType, FillValue); 8] = [
        (DataType::Int32, "1".into()),
        (DataType::Int32, f64::NAN.into()),
        (DataType::Int32, Scalar::new(Int32Array::new_null(1)).into()),
        (DataType::Utf8, 1.into()),
        (DataType::Utf8View, [0xff_u8].as_slice().into()),
        (DataType::FixedSizeBinary(3), "four".into()),
        (DataType::Date32, 1.into()),
        (DataType::Date32, Date64Array::new_scalar(0).into()),
    ];
    on_standard_device(|device| {
        for (data_type, value) in cases {
            let _note = on_failure(format!("with {data_type}"));
            let column = device.upload(&new_null_array(&data_type, 3)).unwrap();
            assert_fails!(device.fill_null(&column, value), Error::InvalidArgument { .. });
        }
    });
}

#[test]
fn a_full_dictionary_is_filled_only_with_one_of_its_values() {
    let words = |keys: Vec<Option<i8>>| {
        shared(DictionaryArray::new(keys.into(), shared(Int32Array::from_iter_values(0..128))))
    };
    on_standard_device(|device| {
        let source = words(vec![None, Some(127)]);
        let column = device.upload(&source).unwrap();
        assert_fails!(
            device.fill_null(&column, 128),
            Error::TooLarge { .. } | Error::CannotMerge { .. }
        );
        check_fill(device, (source, column), 5.into(), words(vec![Some(5)]));
    });
}

#[test]
fn a_table_is_filled_in_the_columns_that_can_have_nulls() {
    let batch = |numbers: Vec<Option<i32>>| {
        let numbers = shared(PrimitiveArray::<Int32Type>::from(numbers));
        let floats = cast(&numbers, &DataType::Float32).unwrap();
        split(&batch_of([numbers, shared(StringArray::from(vec!["x"; 4])), floats]), &[1, 0, 3])
    };
    on_standard_device(|device| {
        let table = device.upload(&batch(vec![Some(1), None, Some(3), None])).unwrap();
        let filled = device.download(&device.fill_null(&table, -1).unwrap()).unwrap();
        assert_same_batches(&filled, &batch([1, -1, 3, -1].map(Some).into()));

        let flags =
            device.upload(&BooleanArray::from(vec![None, Some(false), Some(true)])).unwrap();
        for value in [false, true] {
            let filled = device.download(&device.fill_null(&flags, value).unwrap()).unwrap();
            assert_same_array(&filled, &BooleanArray::from(vec![value, false, true]));
        }
    });
}

#[test]
fn a_value_need_not_suit_a_column_whose_rows_turn_out_to_have_no_null() {
    let texts = shared(StringArray::from(vec![None, Some("a"), Some("b")]));
    let words = shared(DictionaryArray::new(Int8Array::from(vec![0, 1, 2]), texts.clone()));
    let with = |last| {
        batch_of([
            texts.clone(),
            words.clone(),
            shared(Int8Array::from(vec![Some(1), Some(2), last])),
        ])
    };
    on_standard_device(|device| {
        let batch = device.upload(&with(None)).unwrap();
        let filled = device.fill_null(&batch.slice(1, 2).unwrap(), 7).unwrap();
        assert_same_batches(&[device.download(&filled).unwrap()], &[with(Some(7)).slice(1, 2)]);
        for name in ["c0", "c1"] {
            let refused = device.fill_null(&batch.select(&[name, "c2"]).unwrap(), 7);
            assert_fails!(refused, Error::InvalidArgument { reason, .. } if reason.contains(name));
        }
    });
}
