//! Work on the device keeps what Polars knows of a column only where it is still true.

use arrow_array::{BooleanArray, Time64NanosecondArray, UInt32Array};
use pinframe::{Device, DeviceBatch, DeviceColumn, DeviceSelector, DeviceTable, Error};
use polars::prelude::*;
use polars::series::IsSorted;
use rand::Rng;

use crate::support::frames::{self, frame_of};
use crate::support::rig::{standard, with_device};
use crate::support::seeds::{for_each_seed, on_failure, seeded};
use crate::support::values::*;
use crate::support::{dtypes, on_standard_device};

/// Runs a test on the host device, where it can write through a loan as a kernel would.
fn on_host_device(test: impl FnOnce(&Device)) {
    with_device(standard().device(DeviceSelector::Host), |device, _| test(device));
}

fn mask(device: &Device, bits: impl IntoIterator<Item = bool>) -> DeviceColumn {
    device.upload(&BooleanArray::from_iter(bits)).unwrap()
}

fn indices(device: &Device, rows: &[u32]) -> DeviceColumn {
    device.upload(&UInt32Array::from(rows.to_vec())).unwrap()
}

fn flagged(name: &str, values: impl IntoIterator<Item = Option<i32>>, flag: IsSorted) -> Series {
    let mut series = Int32Chunked::from_iter(values).with_name(name.into()).into_series();
    series.set_sorted_flag(flag);
    series
}

/// Makes a series named `n`, of two nulls and then 124 to 131.
fn ascending() -> Series {
    flagged("n", (122..132).map(|n| (n >= 124).then_some(n)), IsSorted::Ascending)
}

fn table_of(batches: impl IntoIterator<Item = DeviceBatch>) -> DeviceTable {
    let batches: Vec<_> = batches.into_iter().collect();
    DeviceTable::try_new(batches[0].schema().clone(), batches).unwrap()
}

fn first_series(device: &Device, table: &DeviceTable) -> Series {
    device.download_polars(table).unwrap().columns()[0].as_materialized_series().clone()
}

/// Checks the flag, and the answers for which Polars trusts it.
#[track_caller]
fn assert_flag(series: &Series, flag: IsSorted) {
    let values = series.cast(&DataType::Int32).unwrap();
    let mut values: Vec<_> = values.i32().unwrap().iter().collect();
    values.sort_unstable();
    let extremes = (values.iter().find_map(|value| *value), *values.last().unwrap());
    assert_eq!((series.min::<i32>().unwrap(), series.max::<i32>().unwrap()), extremes);
    let sorted = series.sort(SortOptions::new()).unwrap().cast(&DataType::Int32).unwrap();
    assert_eq!(sorted.i32().unwrap().iter().collect::<Vec<_>>(), values);
    assert_eq!(series.is_sorted_flag(), flag);
}

#[test]
fn sortedness_survives_slices_and_filters() {
    on_standard_device(|device| {
        for flag in [IsSorted::Ascending, IsSorted::Descending] {
            let order = SortOptions::new().with_order_descending(flag == IsSorted::Descending);
            let whole = ascending().sort(order).unwrap();
            let mut series = whole.slice(0, 4);
            series.append(&whole.slice(4, 6)).unwrap();
            series.set_sorted_flag(flag);
            let odd = mask(device, (0..10).map(|row| row % 2 == 1));

            let table = device.upload_polars(&frame_of(series.clone())).unwrap();
            assert_eq!(table.batches().len(), 2);
            let kept = device.filter(&table, &odd).unwrap();
            let twice = device.filter(&table.slice(1, 8).unwrap(), &odd.slice(0, 8).unwrap());
            for result in [table.slice(1, 7), kept.slice(1, 3), Ok(kept), twice] {
                assert_flag(&first_series(device, &result.unwrap()), flag);
            }
            let column = device.upload_polars(&series).unwrap();
            for result in [column.slice(3, 5), device.filter(&column, &odd)] {
                assert_flag(&device.download_polars(&result.unwrap()).unwrap(), flag);
            }
        }
    });
}

#[test]
fn whatever_may_reorder_a_column_clears_its_sortedness() {
    on_standard_device(|device| {
        let column = device.upload_polars(&ascending()).unwrap();
        let (low, high) = (column.slice(2, 4).unwrap(), column.slice(6, 4).unwrap());
        let results = [
            device.take(&column, &indices(device, &[5, 9, 2, 4])),
            device.concat(&[high.clone(), low.clone()]),
            device.concat(&[low.clone(), low]),
            device.fill_null(&column, 1_000),
            device.with_validity(&column, &mask(device, (0..10).map(|row| row % 3 == 2))),
            device.cast_lossy(&column, &arrow_schema::DataType::Int8),
        ];
        for (case, result) in results.into_iter().enumerate() {
            let _note = on_failure(format!("in case {case}"));
            assert_flag(&device.download_polars(&result.unwrap()).unwrap(), IsSorted::Not);
        }
        assert_flag(&device.download_polars(&column).unwrap(), IsSorted::Ascending);
    });
}

#[test]
fn parts_of_a_sorted_batch_in_another_order_are_not_sorted() {
    on_standard_device(|device| {
        let batch = device.upload_polars_merged(&frame_of(ascending())).unwrap();
        let slice = |offset, len| batch.slice(offset, len).unwrap();
        let keep = |test: fn(i32) -> bool| device.filter(&batch, &mask(device, (0..10).map(test)));
        let (even, late) = (keep(|row| row % 2 == 0).unwrap(), keep(|row| row > 6).unwrap());
        let other = flagged("n", [Some(1), Some(2)], IsSorted::Ascending);
        let other = device.upload_polars_merged(&frame_of(other)).unwrap();
        let cases = [
            [slice(6, 4), slice(2, 4)],
            [slice(2, 4), slice(2, 4)],
            [slice(2, 6), slice(4, 2)],
            [slice(6, 4).slice(0, 2).unwrap(), slice(2, 4).slice(2, 2).unwrap()],
            [even.clone(), late.clone()],
            [late.clone(), late.clone()],
            // Row 0 of the filtered rows comes after row 2 of the whole.
            [late.slice(0, 2).unwrap(), slice(2, 3)],
            [late.slice(0, 2).unwrap(), even.slice(2, 1).unwrap()],
            [slice(2, 4), other],
        ];
        for (case, batches) in cases.into_iter().enumerate() {
            let _note = on_failure(format!("in case {case}"));
            let table = table_of(batches);
            let all = mask(device, vec![true; table.num_rows()]);
            let joined = device.contiguous(&table).map(DeviceTable::from);
            for result in [device.filter(&table, &all), table.rename("n", "m"), joined, Ok(table)] {
                assert_flag(&first_series(device, &result.unwrap()), IsSorted::Not);
            }
        }
    });
}

#[test]
fn a_replaced_column_leaves_no_facts_behind() {
    on_standard_device(|device| {
        let batch = device.upload_polars_merged(&frame_of(ascending())).unwrap();
        let table = table_of([batch.slice(0, 5).unwrap(), batch.slice(5, 5).unwrap()]);
        let shuffled = flagged("x", (0..10).map(|n| Some((n * 7 + 3) % 10)), IsSorted::Not);
        let column = device.upload_polars(&shuffled).unwrap();
        let last = table.batches()[1].with_column("n", column.slice(0, 5).unwrap()).unwrap();
        let last_replaced = table_of([table.batches()[0].clone(), last]);
        for table in [table.with_column("n", column).unwrap(), last_replaced] {
            assert_flag(&first_series(device, &table), IsSorted::Not);
        }

        let fruit = Series::new("n".into(), ["pear"; 10]);
        let fruit = fruit.cast(&dtypes::enumeration(["pear"])).unwrap();
        let times = frames::series(&mut seeded(0), &DataType::Time, &[10]).with_name("n".into());
        let mut table = table;
        for series in [fruit, times, ascending()] {
            table = table.with_column("n", device.upload_polars(&series).unwrap()).unwrap();
            assert_same_series(&first_series(device, &table), &series);
        }
    });
}

#[test]
fn writing_a_column_clears_its_sortedness_and_not_that_of_its_clones() {
    on_host_device(|device| {
        let mut batch = device.upload_polars_merged(&frame_of(ascending())).unwrap();
        let mut alone = device.upload_polars(&ascending()).unwrap();
        let untouched = batch.clone();
        let loan = device.lend_to_host().unwrap();
        loan.values_mut::<i32>(batch.column_by_name_mut("n").unwrap()).unwrap()[5] = 1_000;
        loan.values_mut::<i32>(&mut alone).unwrap()[5] = -1_000;
        loan.end().unwrap();
        assert_flag(&first_series(device, &batch.into()), IsSorted::Not);
        assert_flag(&device.download_polars(&alone).unwrap(), IsSorted::Not);
        assert_flag(&first_series(device, &untouched.into()), IsSorted::Ascending);
    });
}

/// Runs each reshaping on the device and in Polars.
fn check_reshaping(device: &Device, frame: &DataFrame, random: &mut impl Rng) {
    let _note = on_failure(format!("in a frame of {:?}", frame.schema()));
    let (table, rows) = (device.upload_polars(frame).unwrap(), frame.height());
    let check = |result: DeviceTable, expected: DataFrame| {
        assert_same_frame(&device.download_polars(&result).unwrap(), &expected);
    };
    let (offset, len) = (rows / 7, rows / 3);
    check(table.slice(offset, len).unwrap(), frame.slice(offset as i64, len));

    let bits: Vec<bool> = (0..rows).map(|_| random.random()).collect();
    let expected = frame.filter(&BooleanChunked::new("".into(), &bits)).unwrap();
    check(device.filter(&table, &mask(device, bits)).unwrap(), expected);

    let pick =
        |_| (rows > 0 && random.random_bool(0.8)).then(|| random.random_range(0..rows as u32));
    let picks: Vec<_> = (0..20).map(pick).collect();
    let taken = device.take(&table, &device.upload(&UInt32Array::from(picks.clone())).unwrap());
    check(taken.unwrap().into(), frame.take(&IdxCa::from_iter(picks)).unwrap());

    let again = device.upload_polars(frame).unwrap();
    let stacked = device.concat(&[table.batches(), again.batches()].concat()).unwrap();
    check(stacked.into(), frame.vstack(frame).unwrap());
}

#[test]
fn every_dtype_is_reshaped_as_polars_would() {
    on_standard_device(|device| {
        let random = &mut seeded(0);
        for dtype in dtypes::all() {
            check_reshaping(device, &frame_of(frames::series(random, &dtype, &[9, 0, 21])), random);
        }
    });
}

#[test]
fn random_frames_are_reshaped_as_polars_would() {
    on_standard_device(|device| {
        for_each_seed(60, |random| check_reshaping(device, &frames::frame(random), random));
    });
}

#[test]
fn a_slice_without_rows_keeps_its_dtype() {
    on_standard_device(|device| {
        for dtype in dtypes::all() {
            let frame = frame_of(frames::series(&mut seeded(0), &dtype, &[3, 4]));
            let nothing = device.upload_polars(&frame).unwrap().slice(3, 0).unwrap();
            assert_same_frame(&device.download_polars(&nothing).unwrap(), &frame.clear());
        }
    });
}

/// Among other things, the fields of a null struct must be null too.
#[test]
fn a_new_bitmap_keeps_every_dtype_and_polars_rules() {
    on_standard_device(|device| {
        let random = &mut seeded(1);
        for dtype in dtypes::all().into_iter().filter(|dtype| !dtype.to_storage().is_null()) {
            let _note = on_failure(format!("with {dtype:?}"));
            let series = frames::series(random, &dtype, &[30]);
            let mut values = of_series(&series);
            for value in values.iter_mut().step_by(3) {
                *value = Value::Null;
            }
            let shown = mask(device, values.iter().map(|value| *value != Value::Null));
            let masked = device.with_validity(&device.upload_polars(&series).unwrap(), &shown);
            let back = device.download_polars(&masked.unwrap()).unwrap();
            assert_eq!(back.dtype(), &dtype);
            assert_same_values(&of_series(&back), &values);
        }
    });
}

fn categorical_dtypes() -> [DataType; 2] {
    let categories = Categories::new("facts".into(), "".into(), CategoricalPhysical::U8);
    [DataType::from_categories(categories), dtypes::enumeration(["pear", "fig"])]
}

fn fruit(dtype: &DataType, names: &[Option<&str>]) -> Series {
    Series::new("fruit".into(), names).cast(dtype).unwrap()
}

#[track_caller]
fn assert_refused<T>(result: pinframe::Result<T>) {
    let error = result.map(drop).unwrap_err();
    assert!(matches!(error, Error::InvalidArray { .. } | Error::CannotConvert { .. }), "{error:?}");
}

#[test]
fn a_written_key_or_time_is_checked_and_keeps_its_dtype() {
    on_host_device(|device| {
        for dtype in categorical_dtypes() {
            let mut column =
                device.upload_polars(&fruit(&dtype, &[Some("pear"), Some("fig")])).unwrap();
            let mut write = |key| {
                device.lend_to_host().unwrap().values_mut::<u8>(&mut column).unwrap()[0] = key;
                device.download_polars(&column)
            };
            assert_same_series(&write(1).unwrap(), &fruit(&dtype, &[Some("fig"); 2]));
            assert_refused(write(2));
        }
        let mut times =
            device.upload_polars(&Series::new("t".into(), [0_i64]).into_time()).unwrap();
        let mut write = |time| {
            device.lend_to_host().unwrap().values_mut::<i64>(&mut times).unwrap()[0] = time;
            device.download_polars(&device.take(&times, &indices(device, &[0])).unwrap())
        };
        assert_same_series(&write(7).unwrap(), &Series::new("t".into(), [7_i64]).into_time());
        assert_refused(write(-1));
        assert_refused(write(NANOSECONDS_A_DAY as i64 + 1));
    });
}

#[test]
fn a_bad_key_or_time_from_under_a_null_a_fill_or_a_concat_is_refused() {
    on_standard_device(|device| {
        let hidden = |chunk: polars_arrow::array::ArrayRef, dtype: &DataType| {
            let chunk = chunk.with_validity(Some([true, false].into()));
            // SAFETY: the chunk is of the physical type, and its only valid row is in range.
            let series =
                unsafe { Series::from_chunks_and_dtype_unchecked("x".into(), vec![chunk], dtype) };
            device.upload_polars(&series).unwrap()
        };
        let uncover = |column: &DeviceColumn| {
            device.download_polars(&device.with_validity(column, &mask(device, [true; 2]))?)
        };
        for dtype in categorical_dtypes() {
            let _known = fruit(&dtype, &[Some("pear")]);
            assert_refused(uncover(&hidden(
                polars_arrow::array::UInt8Array::from_vec(vec![0, 200]).boxed(),
                &dtype,
            )));
        }
        let times =
            hidden(polars_arrow::array::Int64Array::from_vec(vec![0, -1]).boxed(), &DataType::Time);
        assert_refused(uncover(&times));

        let filled = device.fill_null(&times, Time64NanosecondArray::new_scalar(-1)).unwrap();
        assert_refused(device.download_polars(&filled));
        let foreign = device.upload(&Time64NanosecondArray::from(vec![-1])).unwrap();
        assert_refused(device.download_polars(&device.concat(&[times, foreign]).unwrap()));
    });
}

#[test]
fn new_categories_never_come_back_as_old_ones() {
    on_standard_device(|device| {
        let [categorical, enumeration] = categorical_dtypes();
        let upload =
            |dtype, name| device.upload_polars(&fruit(dtype, &[Some(name), None])).unwrap();
        let fill =
            |dtype, name| device.download_polars(&device.fill_null(&upload(dtype, "pear"), name)?);
        for (dtype, name) in [(&enumeration, "fig"), (&categorical, "pear"), (&categorical, "kiwi")]
        {
            assert_same_series(
                &fill(dtype, name).unwrap(),
                &fruit(dtype, &[Some("pear"), Some(name)]),
            );
        }
        assert_refused(fill(&enumeration, "kiwi"));

        let reversed = dtypes::enumeration(["fig", "pear"]);
        let joined = device.concat(&[upload(&enumeration, "pear"), upload(&reversed, "fig")]);
        let back = device.download_polars(&joined.unwrap()).unwrap();
        let expected = fruit(&enumeration, &[Some("pear"), None, Some("fig"), None]);
        assert_same_values(&of_series(&back), &of_series(&expected));
    });
}

#[test]
fn a_cast_changes_the_dtype_and_a_fill_keeps_it() {
    on_standard_device(|device| {
        let column = device.upload_polars(&ascending()).unwrap();
        let floats = device.cast(&column, &arrow_schema::DataType::Float32);
        for (result, dtype) in
            [(floats, DataType::Float32), (device.shrink(&column), DataType::UInt8)]
        {
            let back = device.download_polars(&result.unwrap()).unwrap();
            assert_eq!((back.dtype(), back.is_sorted_flag()), (&dtype, IsSorted::Not));
            assert_same_values(&of_series(&back), &of_series(&ascending().cast(&dtype).unwrap()));
        }
        let wide = |last| Series::new("w".into(), [Some(i128::MIN), last]);
        let value = arrow_array::FixedSizeBinaryArray::new_scalar(7_i128.to_le_bytes());
        let filled = device.fill_null(&device.upload_polars(&wide(None)).unwrap(), value).unwrap();
        assert_same_series(&device.download_polars(&filled).unwrap(), &wide(Some(7)));
    });
}

#[test]
fn a_lone_column_has_the_name_that_it_has_in_its_batch() {
    on_standard_device(|device| {
        let batch = device.upload_polars_merged(&frame_of(ascending())).unwrap();
        let wider = batch.rename("n", "renamed").unwrap();
        let wider = wider.with_column("added", batch.columns()[0].clone()).unwrap();
        let table = DeviceTable::from(wider.clone()).rename("added", "last").unwrap();
        for (batch, name) in
            [(&batch, "n"), (&wider, "renamed"), (&wider, "added"), (&table.batches()[0], "last")]
        {
            let back = device.download_polars(batch.column_by_name(name).unwrap()).unwrap();
            assert_same_series(&back, &ascending().with_name(name.into()));
        }
        assert_eq!(device.download_polars(&table).unwrap().get_column_names(), ["renamed", "last"]);
    });
}
