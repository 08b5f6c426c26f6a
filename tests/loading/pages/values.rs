//! Sound files.

use std::sync::Arc;

use parquet::basic::Encoding;
use parquet::file::properties::WriterProperties;
use pinframe::arrow_array::types::Int32Type;
use pinframe::arrow_array::{
    ArrayRef, Decimal128Array, Int64Array, ListArray, NullArray, RecordBatch, StringViewArray,
};
use pinframe::arrow_schema::DataType;
use pinframe::{LoadOptions, Loader};
use rand::Rng;

use super::parquet_files::{random_file, write};
use super::{Way, assert_same_as_host, load, on_device};
use crate::files::{parquet, table};
use crate::lingering::with_device;
use crate::parquet::{Handmade, data_page, length_prefixed, run};
use crate::support::oracle::assert_same_batch;
use crate::support::rig::{miniature, standard};
use crate::support::samples::batch_of;
use crate::support::seeds::for_each_seed;

#[test]
fn random_files_load_as_on_the_host() {
    // Nearly every page outgrows a miniature slot.
    for (builder, cases, most_rows) in [(standard(), 150, 7000), (miniature(), 40, 300)] {
        with_device(builder, |device, _| {
            for_each_seed(cases, |random| {
                let (table, file) = random_file(random, most_rows);
                let start = random.random_range(0..table.num_rows());
                let some = start..random.random_range(start + 1..=table.num_rows());
                let rows = if random.random() { some } else { 0..table.num_rows() };
                let batch_bytes = table.get_array_memory_size() / random.random_range(1..9);
                let options = if random.random() {
                    on_device()
                } else {
                    on_device().batch_bytes(batch_bytes)
                };
                let loader = || Loader::bytes(file.clone()).rows(rows.clone());
                assert_same_as_host(device, loader, &options, Way::Device);
            });
        });
    }
}

#[test]
fn the_bundled_flights_load_as_on_the_host() {
    with_device(standard(), |device, _| {
        let loader = || Loader::file("datasets/flights.parquet").rows(100_000..150_000);
        assert_same_as_host(device, loader, &on_device().batch_bytes(3 << 20), Way::Device);
    });
}

#[test]
fn by_default_only_a_gpu_decodes_and_only_enough_data() {
    with_device(standard(), |device, _| {
        let way = |loader| load(device, loader, &LoadOptions::new()).1;
        assert_eq!(way(Loader::bytes(parquet(&[table(1000)]))), Way::Host);
        let of_flights = if device.info().is_gpu() { Way::Device } else { Way::Host };
        // Other tests' kernels may hold the GPU up for a moment.
        assert!((0..50).any(|_| way(Loader::file("datasets/flights.parquet")) == of_flights));
    });
}

#[test]
fn other_columns_go_through_the_host_in_the_same_load() {
    const ROWS: usize = 300_000;
    let plain = table(ROWS);
    let nested = pinframe::arrow_array::StructArray::from(plain.clone());
    let decimals = Decimal128Array::from_iter_values(0..ROWS as i128);
    let mixed = batch_of([
        plain.column(2).clone(),
        Arc::new(nested),
        plain.column(1).clone(),
        Arc::new(decimals),
        Arc::new(NullArray::new(ROWS)),
    ]);
    // The kernels take no values of one width with prefixes.
    let of_decimals = || mixed.schema().field(3).name().as_str().into();
    let properties = WriterProperties::builder()
        .set_column_dictionary_enabled(of_decimals(), false)
        .set_column_encoding(of_decimals(), Encoding::DELTA_BYTE_ARRAY);
    let file = write(&mixed, properties.build());
    with_device(standard(), |device, _| {
        let loader = || Loader::bytes(file.clone()).rows(11..);
        let loaded =
            assert_same_as_host(device, loader, &on_device().batch_bytes(8 << 20), Way::Both);
        assert_same_batch(&loaded, &mixed.slice(11, ROWS - 11));
    });
}

#[test]
fn a_list_may_go_on_through_several_pages() {
    // Each page has its repetition levels, and as many values as those.
    let mut next = 0_i32;
    let pages = [&[0, 1, 0, 1][..], &[1, 1], &[1], &[1, 0, 0, 1], &[0]].map(|levels| {
        let repetition: Vec<u8> = levels.iter().flat_map(|&level| run(level, 1)).collect();
        let values: Vec<u8> = (next..).take(levels.len()).flat_map(i32::to_le_bytes).collect();
        next += levels.len() as i32;
        let bytes = [length_prefixed(&repetition), length_prefixed(&run(1, levels.len())), values];
        data_page(levels.len(), Encoding::PLAIN, bytes.concat())
    });
    let file =
        Handmade::new("required group x (LIST) { repeated int32 item; }", 5, pages.into()).bytes();
    let lists = [0..2, 2..8, 8..9, 9..11, 11..12].map(|items| Some(items.map(Some)));
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>(lists);
    with_device(standard(), |device, _| {
        for (start, end) in (0..5).flat_map(|start| (start + 1..=5).map(move |end| (start, end))) {
            let loader = || Loader::bytes(file.clone()).rows(start..end);
            let loaded =
                assert_same_as_host(device, loader, &on_device().batch_bytes(1), Way::Device);
            let loaded =
                arrow_cast::cast(loaded.column(0), &DataType::new_list(DataType::Int32, true))
                    .unwrap();
            assert_eq!(&loaded, &(Arc::new(lists.slice(start, end - start)) as ArrayRef));
        }
    });
}

#[test]
fn int96_times_are_exact_or_left_to_the_host() {
    let file = |nanoseconds: i64| {
        let days = [2_440_588_i32, 2_440_587, 2_460_000];
        let bytes = days
            .iter()
            .flat_map(|day| [&nanoseconds.to_le_bytes()[..], &day.to_le_bytes()].concat());
        Handmade::new("required int96 x;", 3, vec![data_page(3, Encoding::PLAIN, bytes.collect())])
            .bytes()
    };
    with_device(standard(), |device, _| {
        let times =
            assert_same_as_host(device, || Loader::bytes(file(7000)), &on_device(), Way::Device);
        let micros = Int64Array::from(vec![7, 7 - 86_400_000_000, 7 + 19_412 * 86_400_000_000]);
        assert_eq!(&*arrow_cast::cast(times.column(0), &DataType::Int64).unwrap(), &micros);
        assert_same_as_host(
            device,
            || Loader::bytes(file(7001)).int96_nanoseconds(true),
            &on_device(),
            Way::Device,
        );
        assert_same_as_host(device, || Loader::bytes(file(-7000)), &on_device(), Way::Host);
        let error = load(device, Loader::bytes(file(7001)), &on_device()).0.unwrap_err();
        assert!(error.to_string().contains("finer than its type's unit"), "{error}");
    });
}

#[test]
fn views_share_their_dictionary_and_nothing_else_is_kept() {
    const ROWS: usize = 100_000;
    let words = |words: [&'static str; 2]| {
        Arc::new(StringViewArray::from_iter_values((0..ROWS).map(|row| words[row % 2]))) as ArrayRef
    };
    let table: RecordBatch =
        batch_of([words(["a", "twelve bytes"]), words(["b", "more than twelve bytes"])]);
    with_device(standard(), |device, _| {
        let loaded = device
            .load(
                Loader::bytes(parquet(std::slice::from_ref(&table))).open().unwrap(),
                &on_device(),
            )
            .unwrap();
        let payloads = |column: usize| {
            loaded.columns()[column].buffers()[1..].iter().map(|it| it.len()).collect::<Vec<_>>()
        };
        assert_eq!((payloads(0), payloads(1)), (vec![], vec![4 + 1 + 4 + 22]));
        assert!(loaded.columns().iter().all(|column| column.validity().is_none()));
        assert!(device.statistics().device.used < 2 * 16 * ROWS + 4096);
        assert_same_batch(&device.download(&loaded).unwrap(), &table);
    });
}
