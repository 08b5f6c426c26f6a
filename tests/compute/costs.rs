//! What operations cost and leave behind: memory, bytes over the link, waits and padding.

use arrow_array::{BooleanArray, Int64Array, ListViewArray, StringViewArray, UInt32Array};
use arrow_schema::{DataType, Field};
use pinframe::testing::Strict;
use pinframe::{Device, DeviceBatch, DeviceColumn, Error, MatrixOptions, MemoryKind};

use crate::support::inputs::{indices, shared, split};
use crate::support::rig::{miniature, standard, with_device};
use crate::support::rows::Rows;
use crate::support::samples::{all_buffers, every_layout, nullable_integers, schema_of};
use crate::support::schemas::layouts;
use crate::support::seeds::{on_failure, seeded};
use crate::support::{KIB, MIB, arrays, on_standard_device};

fn addresses(columns: &[DeviceColumn]) -> Vec<u64> {
    columns.iter().flat_map(all_buffers).map(|buffer| buffer.address()).collect()
}

/// The device memory in use once queued work has given its share back.
fn used(device: &Device) -> usize {
    device.trim().unwrap();
    device.statistics().device.used
}

#[test]
fn slices_and_what_is_whole_already_share_their_memory() {
    with_device(standard(), |device, strict| {
        let table = device.upload(&split(&every_layout(0, 90), &[30, 30, 30])).unwrap();
        let middle = &table.batches()[1];
        strict.reset_counts();
        let sliced = table.slice(35, 25).unwrap();
        assert_eq!((sliced.batches().len(), strict.total()), (1, 0));
        let whole = device.concat(table.slice(30, 30).unwrap().batches()).unwrap();
        for result in [&sliced.batches()[0], &whole] {
            assert_eq!(addresses(result.columns()), addresses(middle.columns()));
        }
    });
}

#[test]
fn a_small_slice_downloads_and_keeps_little_more_than_its_rows() {
    on_standard_device(|device| {
        let downloaded = |column: &DeviceColumn| {
            let before = device.statistics().downloads.bytes();
            device.download(column).unwrap();
            (device.statistics().downloads.bytes() - before) as usize
        };
        for data_type in layouts() {
            let _note = on_failure(format!("with {data_type}"));
            let source = arrays::array(&mut seeded(0), &data_type, 20_000);
            let alone = downloaded(&device.upload(&source.slice(10_003, 20)).unwrap());
            let slice = device.upload(&source).unwrap().slice(10_003, 20).unwrap();
            let moved = downloaded(&slice);
            assert!(moved <= 2 * alone + 512, "{moved} bytes for {alone}");

            let own = device.contiguous(&slice).unwrap();
            assert_eq!(own.offset(), 0);
            let kept: usize = all_buffers(&own).iter().map(|buffer| buffer.len()).sum();
            assert!(kept <= 2 * alone + 512, "{kept} bytes for {alone}");
        }
    });
}

#[test]
fn payloads_are_kept_only_by_results_that_reach_half_of_them() {
    const ROWS: usize = 20_000;
    let views = StringViewArray::from_iter_values((0..ROWS).map(|row| format!("{row:0100}")));
    let lists = ListViewArray::new(
        Field::new_list_field(DataType::Int64, false).into(),
        (0..ROWS as i32).map(|row| 12 * row).collect(),
        vec![12; ROWS].into(),
        shared(Int64Array::from_iter_values(0..12 * ROWS as i64)),
        None,
    );
    let payload = |column: &DeviceColumn| all_buffers(column).last().unwrap().address();
    for builder in [standard(), miniature()] {
        with_device(builder, |device, _| {
            for source in [shared(views.clone()), shared(lists.clone())] {
                let column = device.upload(&source).unwrap();
                let keep = |percent| {
                    let mask: BooleanArray = (0..ROWS).map(|row| row % 100 < percent).collect();
                    let kept = device.filter(&column, &device.upload(&mask).unwrap()).unwrap();
                    let rows = Rows::of_arrays(std::slice::from_ref(&source)).filter(&mask);
                    rows.assert_in_array(device.download(&kept).unwrap());
                    kept
                };
                assert_eq!(payload(&keep(60)), payload(&column));
                let (few, before) = (keep(1), used(device));
                drop(column);
                assert!(used(device) < before / 20, "{} of {before} bytes", used(device));
                assert!(few.bytes() < 32 * KIB, "{few:?}");
            }
        });
    }
}

#[test]
fn a_few_rows_of_a_table_need_no_room_for_the_table() {
    let random = &mut seeded(0);
    let strings = DataType::new_list(DataType::Utf8, true);
    let schema = schema_of([DataType::Decimal256(50, 0), DataType::Utf8View, strings]);
    let sources = split(&arrays::batch(random, &schema, 60_000), &[20_000; 3]);
    let mut needed = 0;
    on_standard_device(|device| {
        needed = device.upload(&sources).map(|_kept| used(device)).unwrap()
    });
    assert!(needed > 3 * MIB);
    with_device(standard().device_budget(needed + 128 * KIB), |device, _| {
        let table = device.upload(&sources).unwrap();
        let rows = [59_999, 0, 20_000, 31_234];
        let indices = device.upload(&UInt32Array::from(rows.to_vec())).unwrap();
        let taken = device.download(&device.take(&table, &indices).unwrap()).unwrap();
        Rows::of(&sources).take(rows.map(|row| Some(row as usize))).assert_in_batch(&taken);
        assert_fails!(
            device.contiguous(&table),
            Error::OutOfMemory { memory: MemoryKind::Device, .. }
        );
    });
}

/// Fresh memory is poisoned, so padding that nothing wrote is not zero.
#[track_caller]
fn assert_padded(device: &Device, strict: &Strict, column: &DeviceColumn) {
    device.wait_for(column).unwrap();
    for buffer in all_buffers(column) {
        assert_eq!(buffer.address() % 64, 0, "{column:?} is misaligned");
        let padding = strict.read(buffer).unwrap().split_off(buffer.len());
        assert!(padding.iter().all(|&byte| byte == 0), "{column:?} has padding {padding:?}");
    }
}

#[test]
fn results_are_aligned_and_padded_with_zeros() {
    for builder in [standard(), miniature()] {
        with_device(builder, |device, strict| {
            let batch = device.upload(&every_layout(1, 200)).unwrap().slice(3, 77).unwrap();
            let numbers = device.upload(&nullable_integers(3, 99)).unwrap().slice(3, 77).unwrap();
            let mask = BooleanArray::from_iter((0..77).map(|row| row % 3 == 0));
            let (mask, number) = (device.upload(&mask).unwrap(), &numbers.columns()[0]);
            let indices = device.upload(&indices(&mut seeded(0), 77, 41, 0.2).1).unwrap();
            let small = device.cast_lossy(&numbers, &DataType::Int8).unwrap();
            let options = MatrixOptions::new(DataType::Int16).fill(1);
            let batches = [
                device.contiguous(&batch),
                device.concat(&[batch.clone(), batch.clone()]),
                device.filter(&batch, &mask),
                device.take(&batch, &indices),
                device.fill_null(&numbers, 1),
                device.fill_null(
                    &batch.select(&["c9", "c10", "c11"]).unwrap(),
                    "a text too long to be inline",
                ),
                device.cast(&small, &DataType::Float16),
            ];
            let columns = [
                device.to_boolean(&small.columns()[0]),
                device.to_bytes(&mask),
                device.all_valid(&[number, &mask]),
                device.with_validity(&small.columns()[1], &mask),
                device.matrix(&small, &options).map(|matrix| matrix.into_values()),
            ];
            let (batches, columns) = (batches.map(Result::unwrap), columns.map(Result::unwrap));
            for column in batches.iter().flat_map(DeviceBatch::columns).chain(&columns) {
                assert_padded(device, strict, column);
            }
        });
    }
}

#[test]
fn calls_that_need_no_answer_do_not_wait() {
    with_device(standard(), |device, strict| {
        let table = device.upload(&split(&nullable_integers(3, 9_000), &[4_000, 5_000])).unwrap();
        let table = table.slice(3, 8_000).unwrap();
        let counted = device.upload(nullable_integers(1, 9).column(0)).unwrap();
        let whole = device.contiguous(&table).unwrap();
        let bytes = device.cast_lossy(&whole.columns()[0], &DataType::UInt8).unwrap();
        let mask = device.to_boolean(&bytes).unwrap();
        let options = MatrixOptions::new(DataType::Float32).fill(0).lossy(true);
        let calls: [(&str, &dyn Fn() -> bool); 9] = [
            ("contiguous", &|| device.contiguous(&table).is_ok()),
            ("concat", &|| device.concat(table.batches()).is_ok()),
            ("cast_lossy", &|| device.cast_lossy(&table, &DataType::Int8).is_ok()),
            ("to_boolean", &|| device.to_boolean(&bytes).is_ok()),
            ("to_bytes", &|| device.to_bytes(&mask).is_ok()),
            ("all_valid", &|| device.all_valid(&[&mask, &bytes]).is_ok()),
            ("with_validity", &|| device.with_validity(&bytes, &mask).is_ok()),
            ("null_count", &|| device.null_count(&counted).is_ok()),
            ("matrix", &|| device.matrix(&table, &options).is_ok()),
        ];
        for (name, call) in calls {
            strict.reset_counts();
            assert_eq!((call(), strict.waits()), (true, 0), "{name}");
        }
    });
}

#[test]
fn more_fixed_width_columns_and_batches_take_no_more_waits() {
    with_device(standard(), |device, strict| {
        let mask = BooleanArray::from_iter((0..200).map(|row| row % 3 == 0));
        let rows = device.upload(&indices(&mut seeded(0), 200, 50, 0.2).1).unwrap();
        let mask = device.upload(&mask).unwrap();
        let waits = |columns, lens: &[usize]| {
            let table = device.upload(&split(&nullable_integers(columns, 200), lens)).unwrap();
            let small = device.cast_lossy(&table, &DataType::Int16).unwrap();
            strict.reset_counts();
            device.filter(&table, &mask).unwrap();
            device.take(&table, &rows).unwrap();
            device.cast(&device.shrink(&small).unwrap(), &DataType::Float32).unwrap();
            strict.waits()
        };
        let (few, many) = (waits(1, &[100; 2]), waits(5, &[20; 10]));
        assert!(many <= few, "{many} waits against {few}");
    });
}
