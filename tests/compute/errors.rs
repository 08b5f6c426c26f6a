//! What reshaping refuses, and what each error says.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int16Type;
use arrow_array::*;
use arrow_buffer::OffsetBuffer;
use arrow_schema::{DataType, Field};
use pinframe::{DeviceBatch, DeviceColumn, Error, MatrixOptions};

use crate::support::inputs::{amid_junk, shared, split};
use crate::support::numbers::{numbers, range_of};
use crate::support::samples::{batch_of, every_layout, integers, nullable_integers};
use crate::support::schemas::KEY_TYPES;
use crate::support::seeds::seeded;
use crate::support::{MIB, on_standard_device};

#[test]
fn a_slice_past_the_end() {
    on_standard_device(|device| {
        let table = device.upload(&split(&nullable_integers(1, 30), &[20, 10])).unwrap();
        let batch = &table.batches()[1];
        let (table, column) = (table.slice(15, 10).unwrap(), &batch.columns()[0]);
        for (at, count) in [(0, 11), (10, 1), (11, 0), (usize::MAX, 2), (2, usize::MAX)] {
            for result in [
                table.slice(at, count).map(drop),
                batch.slice(at, count).map(drop),
                batch.select(&[]).unwrap().slice(at, count).map(drop),
                column.slice(at, count).map(drop),
            ] {
                assert_fails!(
                    result,
                    Error::SliceOutOfBounds { offset, len, rows: 10, .. }
                        if (offset, len) == (at, count)
                );
            }
        }
    });
}

#[test]
fn the_first_index_out_of_bounds_is_named() {
    on_standard_device(|device| {
        let random = &mut seeded(0);
        let table = device.upload(&split(&every_layout(0, 120), &[60, 60])).unwrap();
        let table = table.slice(10, 100).unwrap();
        let column = device.upload(&integers(0, 8 * 120)).unwrap().slice(3, 100).unwrap();
        for data_type in KEY_TYPES {
            let range = range_of(&data_type);
            // The low half of the last would be in bounds.
            let bad = [100, *range.end(), *range.start(), -1, (1 << 32) + 1];
            for bad in bad.into_iter().filter(|bad| *bad != 0 && range.contains(bad)) {
                let index = |row| if row == 5 || row >= 9_000 { bad as u64 } else { 99 };
                let nulls = (0..20_000).map(|row| row != 5).collect();
                let indices = numbers(&data_type, (0..20_000).map(index), Some(nulls));
                let indices = amid_junk(device, random, &indices);
                for result in [
                    device.take(&column, &indices).map(drop),
                    device.take(&table, &indices).map(drop),
                    device.take(&table.select(&[]).unwrap(), &indices).map(drop),
                ] {
                    assert_fails!(
                        result,
                        Error::IndexOutOfBounds { position: 9_000, rows: 100, .. }
                    );
                }
            }
        }
        let first = device.upload(&UInt8Array::from(vec![0])).unwrap();
        let taken = device.take(&table.slice(0, 0).unwrap(), &first);
        assert_fails!(taken, Error::IndexOutOfBounds { position: 0, rows: 0, .. });
    });
}

#[test]
fn masks_and_indices_of_the_wrong_type_or_length() {
    on_standard_device(|device| {
        let table = device.upload(&split(&nullable_integers(1, 9), &[4, 5])).unwrap();
        let upload = |data_type, rows| device.upload(&new_null_array(&data_type, rows)).unwrap();
        for data_type in [DataType::Boolean, DataType::Float32, DataType::Date32] {
            assert_fails!(device.take(&table, &upload(data_type, 9)), Error::WrongType { .. });
        }
        assert_fails!(device.filter(&table, &upload(DataType::UInt8, 9)), Error::WrongType { .. });
        for rows in [0, 4, 10] {
            let kept = device.filter(&table, &upload(DataType::Boolean, rows));
            assert_fails!(kept, Error::LengthMismatch { expected: 9, found, .. } if found == rows);
        }
    });
}

#[test]
fn chunks_of_different_types_or_none() {
    let chunks = [integers(0, 8), integers(1, 8), shared(Int8Array::from(vec![1]))];
    on_standard_device(|device| {
        let columns = chunks.each_ref().map(|chunk| device.upload(chunk).unwrap());
        assert_fails!(
            device.concat(&columns),
            Error::CannotMerge { reason, .. } if reason.contains("Int8")
        );
        assert_fails!(device.concat(&[] as &[DeviceColumn]), Error::CannotMerge { .. });
        let batches = chunks.map(|chunk| device.upload(&batch_of([chunk])).unwrap());
        assert_fails!(device.concat(&batches), Error::SchemaMismatch { batch: 2, .. });
        assert_fails!(device.concat(&[] as &[DeviceBatch]), Error::CannotMerge { .. });
    });
}

#[test]
fn a_type_that_numbers_do_not_convert_to_is_not_blamed_on_the_column() {
    on_standard_device(|device| {
        let column = device.upload(&integers(0, 8)).unwrap();
        for result in [
            device.cast(&column, &DataType::Utf8).map(drop),
            device.cast_lossy(&column, &DataType::Utf8).map(drop),
            device.matrix(&column, &MatrixOptions::new(DataType::Utf8)).map(drop),
        ] {
            assert_fails!(result, Error::InvalidArgument { reason, .. } if reason.ends_with("not to Utf8"));
        }
    });
}

/// One list. Its items are of the Null type, which takes no memory.
fn list(items: usize) -> ArrayRef {
    let item = Arc::new(Field::new_list_field(DataType::Null, true));
    let offsets = OffsetBuffer::from_lengths([items]);
    shared(ListArray::new(item, offsets, shared(NullArray::new(items)), None))
}

fn run(rows: i16) -> ArrayRef {
    let (ends, values) = (Int16Array::from(vec![rows]), Int64Array::from(vec![7]));
    shared(RunArray::<Int16Type>::try_new(&ends, &values).unwrap())
}

#[test]
fn joined_offsets_and_run_ends_may_fill_their_type_but_not_pass_it() {
    on_standard_device(|device| {
        let join = |chunks: &[ArrayRef]| {
            let upload = |chunk: &ArrayRef| device.upload(&batch_of([chunk.clone()])).unwrap();
            device.concat(&chunks.iter().map(upload).collect::<Vec<_>>())
        };
        let full = device.download(&join(&[list(1 << 30), list((1 << 30) - 1)]).unwrap()).unwrap();
        assert_eq!(full.column(0).as_list::<i32>().value_offsets(), [0, 1 << 30, i32::MAX]);
        let full = device.download(&join(&[run(i16::MAX - 1), run(1)]).unwrap()).unwrap();
        assert_eq!(full.column(0).as_run::<Int16Type>().run_ends().max_value(), 32_767);

        let bytes = device.upload(&BinaryArray::from_vec(vec![&vec![7; MIB]])).unwrap();
        assert_fails!(device.concat(&vec![bytes; 2048]), Error::CannotMerge { .. });
        for chunks in [[list(1 << 30), list(1 << 30)], [run(i16::MAX), run(1)]] {
            assert_fails!(join(&chunks), Error::CannotMerge { column, .. } if column == "c0");
        }
    });
}

#[test]
fn taken_offsets_and_run_ends_may_fill_their_type_but_not_pass_it() {
    on_standard_device(|device| {
        let repeat = |row: ArrayRef, times| {
            let batch = device.upload(&batch_of([integers(0, 8), row])).unwrap();
            device.take(&batch, &device.upload(&UInt8Array::from(vec![0; times])).unwrap())
        };
        let full = device.download(&repeat(run(1), 32_767).unwrap()).unwrap();
        assert_eq!(full.column(1).as_run::<Int16Type>().run_ends().max_value(), 32_767);
        let full = device.download(&repeat(list(i32::MAX as usize), 1).unwrap()).unwrap();
        assert_eq!(full.column(1).as_list::<i32>().value_offsets(), [0, i32::MAX]);

        let bytes = shared(BinaryArray::from_vec(vec![&vec![7; MIB]]));
        // The second of each pair wraps around to a small positive number.
        for (row, counts) in
            [(run(1), [32_768, 65_537]), (list(1 << 30), [2, 4]), (bytes, [2048, 4097])]
        {
            for times in counts {
                assert_fails!(
                    repeat(row.clone(), times),
                    Error::TooLarge { column, .. } if column == "c1"
                );
            }
        }
    });
}

#[test]
fn data_of_another_device() {
    let sources = [shared(UInt8Array::from(vec![0, 1])), shared(BooleanArray::from(vec![true; 2]))];
    on_standard_device(|device| {
        on_standard_device(|other| {
            let [bytes, bits] = sources.each_ref().map(|source| device.upload(source).unwrap());
            let [far_bytes, far_bits] =
                sources.each_ref().map(|source| other.upload(source).unwrap());
            let batch = DeviceBatch::from_columns([("x", bytes.clone())]).unwrap();
            let results = [
                device.concat(&[bytes.clone(), far_bytes.clone()]).map(drop),
                device.contiguous(&far_bytes).map(drop),
                device.take(&far_bytes, &bytes).map(drop),
                device.take(&bytes, &far_bytes).map(drop),
                device.filter(&far_bytes, &bits).map(drop),
                device.filter(&bytes, &far_bits).map(drop),
                device.to_boolean(&far_bytes).map(drop),
                device.to_bytes(&far_bits).map(drop),
                device.all_valid(&[&bytes, &far_bytes]).map(drop),
                device.with_validity(&far_bytes, &bits).map(drop),
                device.with_validity(&bytes, &far_bits).map(drop),
                device.null_count(&far_bytes).map(drop),
                device.fill_null(&far_bytes, 0).map(drop),
                device.cast(&far_bytes, &DataType::UInt8).map(drop),
                device.cast_lossy(&far_bytes, &DataType::Int8).map(drop),
                device.shrink(&far_bytes).map(drop),
                device.matrix(&far_bytes, &MatrixOptions::new(DataType::UInt8)).map(drop),
                device.wait_for(&far_bytes),
                batch.with_column("y", far_bytes.clone()).map(drop),
                DeviceBatch::from_columns([("x", bytes), ("y", far_bytes)]).map(drop),
            ];
            for (case, result) in results.into_iter().enumerate() {
                assert!(matches!(result, Err(Error::WrongDevice { .. })), "{case}: {result:?}");
            }
        });
    });
}
