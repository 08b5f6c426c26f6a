//! Polars trusts its sortedness flags, so they come back exactly when they still hold.

use pinframe::DeviceTable;
use polars::prelude::*;
use polars::series::IsSorted;

use crate::support::frames::{self, frame_of};
use crate::support::seeds::seeded;
use crate::support::{dtypes, on_standard_device};

fn in_three_chunks(sorted: &Series, flag: IsSorted) -> Series {
    let third = sorted.len() / 3;
    let mut series = sorted.slice(0, third);
    series.append(&sorted.slice(third as i64, third)).unwrap();
    series.append(&sorted.slice(2 * third as i64, third)).unwrap();
    series.set_sorted_flag(flag);
    series
}

#[test]
fn the_flag_of_every_sortable_dtype_survives() {
    // Polars keeps no flag for these.
    let sortable =
        |dtype: &DataType| !(dtype.is_null() || dtype.is_nested() || dtype.is_categorical());
    on_standard_device(|device| {
        for dtype in dtypes::leaves().into_iter().filter(sortable) {
            for flag in [IsSorted::Ascending, IsSorted::Descending, IsSorted::Not] {
                let order = SortOptions::new().with_order_descending(flag == IsSorted::Descending);
                let sorted = frames::series(&mut seeded(0), &dtype, &[30]).sort(order).unwrap();
                let series = in_three_chunks(&sorted, flag);
                let frame = frame_of(series.clone());
                let table = device.download_polars(&device.upload_polars(&frame).unwrap());
                let merged = device.download_polars(&device.upload_polars_merged(&frame).unwrap());
                let lone = device.download_polars(&device.upload_polars(&series).unwrap());
                for back in [table.unwrap(), merged.unwrap(), frame_of(lone.unwrap())] {
                    assert_eq!(back.columns()[0].is_sorted_flag(), flag, "{dtype}");
                }
            }
        }
    });
}

#[test]
fn batches_put_together_in_another_way_lose_the_flag() {
    on_standard_device(|device| {
        let upload = |values: [i32; 6]| {
            let series = in_three_chunks(&Series::new("n".into(), values), IsSorted::Ascending);
            device.upload_polars(&frame_of(series)).unwrap()
        };
        let (high, low) = (upload([11, 12, 13, 14, 15, 16]), upload([1, 2, 3, 4, 5, 6]));
        let plain = device.upload(&device.download(&low).unwrap()).unwrap();
        let (high, low, plain) = (high.batches(), low.batches(), plain.batches());
        let cases = [
            ([&high[0], &high[2]], IsSorted::Ascending, [11, 12, 15, 16]),
            ([&high[1], &high[0]], IsSorted::Not, [11, 12, 13, 14]),
            ([&high[1], &high[1]], IsSorted::Not, [13, 13, 14, 14]),
            ([&high[0], &low[1]], IsSorted::Not, [3, 4, 11, 12]),
            ([&high[0], &plain[1]], IsSorted::Not, [3, 4, 11, 12]),
        ];
        for (batches, flag, sorted) in cases {
            let schema = batches[0].schema().clone();
            let table = DeviceTable::try_new(schema, batches.map(Clone::clone).into()).unwrap();
            let frame = device.download_polars(&table).unwrap();
            let series = frame.columns()[0].as_materialized_series();
            assert_eq!(series.is_sorted_flag(), flag);
            assert_eq!(series.sort(SortOptions::new()).unwrap(), Series::new("n".into(), sorted));
        }
    });
}

/// Other flags say that nulls have been pushed into nested values, or that no list is empty.
#[test]
fn no_other_flag_is_claimed() {
    on_standard_device(|device| {
        let lists = DataType::List(DataType::Int8.into());
        for dtype in dtypes::containers_of(&lists) {
            let series = frames::series(&mut seeded(0), &dtype, &[30]);
            let back = device.download_polars(&device.upload_polars(&series).unwrap()).unwrap();
            assert!(back.get_flags().is_empty(), "{dtype}: {:?}", back.get_flags());
        }
    });
}
