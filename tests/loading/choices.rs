//! Which values arrive: every layout, and the chosen files, columns, rows, blocks and types.

use pinframe::arrow_array::cast::AsArray;
use pinframe::arrow_array::types::{Float32Type, Int32Type};
use pinframe::arrow_array::{RecordBatch, RecordBatchIterator};
use pinframe::arrow_schema::DataType::*;
use pinframe::{Error, FileFault, LoadOptions, Loader};
use rand::Rng;

use crate::files::{file, hdf5, in_each_format, ipc_stream, npy, parts, table};
use crate::support::oracle::assert_same_batch;
use crate::support::rig::{miniature, standard};
use crate::support::samples::every_layout;
use crate::support::seeds::for_each_seed;
use crate::{assert_same_rows, load, with_device};

fn tensor_values(batch: &RecordBatch) -> Vec<i32> {
    batch.column(0).as_fixed_size_list().values().as_primitive::<Int32Type>().values().to_vec()
}

#[test]
fn every_layout_reads_as_arrow_itself_reads_it() {
    let all = every_layout(1, 40);
    with_device(miniature(), |device, _| {
        for column in 0..all.num_columns() {
            let sources =
                [every_layout(2, 25), all.clone()].map(|it| it.project(&[column]).unwrap());
            let Ok((bytes, _)) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                ipc_stream(&sources, Default::default())
            })) else {
                assert!(
                    matches!(all.column(column).data_type(), Dictionary(..)),
                    "IPC cannot hold it"
                );
                continue;
            };
            let theirs = arrow_ipc::reader::StreamReader::try_new(&bytes[..], None).unwrap();
            let path = file(&bytes);
            let ours = Loader::file(&path).open().unwrap().read().collect::<Vec<_>>();
            assert_eq!(ours.len(), 2);
            for (index, (ours, theirs)) in ours.into_iter().zip(theirs).enumerate() {
                let (theirs, first) = (theirs.unwrap(), 25 * index);
                assert_same_batch(&ours.unwrap(), &theirs);
                let dataset = Loader::file(&path).rows(first..first + theirs.num_rows()).open();
                assert_same_batch(&load(device, dataset.unwrap()).unwrap(), &theirs);
            }
        }
    });
}

#[test]
fn random_rows_and_columns_of_several_files_arrive_whole_and_in_batches() {
    let whole = table(90_000);
    let (first, second) = (whole.slice(0, 50_000), whole.slice(50_000, 40_000));
    let firsts = in_each_format(&parts(&first, 20_000)).map(|bytes| file(&bytes));
    let seconds = in_each_format(&parts(&second, 999)).map(|bytes| file(&bytes));
    for builder in [standard(), miniature()] {
        with_device(builder, |device, _| {
            for_each_seed(12, |random| {
                let paths =
                    [&firsts[random.random_range(0..4)], &seconds[random.random_range(0..4)]];
                let start = random.random_range(0..90_000);
                let end = random.random_range(start..100_000);
                let columns: Vec<_> =
                    (0..random.random_range(1..5)).map(|_| random.random_range(0..3)).collect();
                let names = || columns.iter().map(|index| format!("c{index}"));
                let open =
                    || Loader::files(paths).columns(names()).rows(start..end).open().unwrap();
                let expected =
                    whole.slice(start, end.min(90_000) - start).project(&columns).unwrap();

                assert_eq!(open().num_rows(), Some(expected.num_rows()));
                assert_same_batch(&load(device, open()).unwrap(), &expected);
                let options = LoadOptions::new().batch_bytes(random.random_range(20_000..400_000));
                let batches = device.load_batches(open(), &options).unwrap();
                assert_same_rows(
                    batches.map(|it| device.download(&it.unwrap()).unwrap()),
                    &expected,
                );
            });
        });
    }
}

#[test]
fn a_reader_is_a_source_like_a_file() {
    let whole = table(1000);
    let reader = RecordBatchIterator::new(parts(&whole, 64).into_iter().map(Ok), whole.schema());
    let dataset = Loader::reader(reader).columns(["c2", "c0"]).rows(70..=900).open().unwrap();
    assert_eq!(dataset.num_rows(), None);
    with_device(standard(), |device, _| {
        let expected = whole.slice(70, 831).project(&[2, 0]).unwrap();
        assert_same_batch(&load(device, dataset).unwrap(), &expected);
    });
}

#[test]
fn no_rows_give_an_empty_batch_with_the_schema() {
    with_device(standard(), |device, _| {
        for bytes in in_each_format(&[table(10)]) {
            let path = file(&bytes);
            let dataset = Loader::file(&path).rows(10..).open().unwrap();
            assert_same_batch(&load(device, dataset).unwrap(), &table(0));
        }
    });
}

#[test]
fn more_files_than_stay_open() {
    let whole = table(400);
    let paths: Vec<_> =
        parts(&whole, 10).into_iter().map(|it| file(&in_each_format(&[it])[0])).collect();
    with_device(standard(), |device, _| {
        assert_same_batch(&load(device, Loader::files(&paths).open().unwrap()).unwrap(), &whole);
        let dataset = Loader::files(&paths).open().unwrap();
        std::fs::write(&paths[39], &in_each_format(&[table(9)])[0]).unwrap();
        let outcome = load(device, dataset);
        assert!(
            matches!(outcome, Err(Error::BadFile { fault: FileFault::Mismatch, .. })),
            "{outcome:?}"
        );
    });
}

#[test]
fn a_matrix_is_the_same_in_any_order_and_format() {
    const ROWS: i32 = 5003;
    let c_order: Vec<i32> = (0..ROWS * 6).collect();
    let fortran =
        (0..3).flat_map(|k| (0..2).flat_map(move |j| (0..ROWS).map(move |i| 6 * i + 3 * j + k)));
    let little: Vec<u8> = c_order.iter().flat_map(|it| it.to_le_bytes()).collect();
    let big: Vec<u8> = fortran.flat_map(i32::to_be_bytes).collect();
    let files = [
        npy("'<i4'", false, "(5003, 2, 3)", &little),
        npy("'>i4'", true, "(5003, 2, 3)", &big),
        hdf5(&[5003, 2, 3], None),
        hdf5(&[5003, 2, 3], Some(&[700, 1, 2])),
    ];
    let paths = files.map(|bytes| file(&bytes));
    for builder in [standard(), miniature()] {
        with_device(builder, |device, _| {
            for path in &paths {
                let batch = load(device, Loader::file(path).rows(7..).open().unwrap()).unwrap();
                assert_eq!(tensor_values(&batch), c_order[42..]);
                let field = batch.schema_ref().field(0);
                assert_eq!(field.extension_type_metadata(), Some(r#"{"shape":[2,3]}"#));
            }
        });
    }
}

#[test]
fn a_block_is_cut_on_every_axis() {
    with_device(miniature(), |device, _| {
        for chunk in [None, Some(&[3, 2, 4][..])] {
            let path = file(&hdf5(&[10, 4, 5], chunk));
            let dataset =
                Loader::file(&path).dataset("x").block([2..9, 1..3, 3..99]).rows(1..3).open();
            let expected = [68, 69, 73, 74, 88, 89, 93, 94];
            assert_eq!(tensor_values(&load(device, dataset.unwrap()).unwrap()), expected);
        }
    });
}

#[test]
fn casts_narrow_on_the_way_and_name_the_row_that_would_change() {
    let path = file(&in_each_format(&parts(&table(40_000), 9000))[0]);
    let open = || Loader::file(&path).open().unwrap();
    let options = LoadOptions::new().batch_bytes(50_000).cast_lossy(Float64, Float32);
    with_device(standard(), |device, _| {
        let narrow = device.load(open(), &options.clone().cast(Int64, Int32)).unwrap();
        let narrow = device.download(&narrow).unwrap();
        assert!(narrow["c0"].as_primitive::<Int32Type>().values().iter().copied().eq(0..40_000));
        let halves = narrow["c1"].as_primitive::<Float32Type>();
        assert!(
            halves.iter().eq((0..40_000).map(|row| (row % 7 != 3).then_some(row as f32 / 2.0)))
        );

        let error = device.load(open(), &options.clone().cast(Int64, Int16)).unwrap_err();
        assert!(
            matches!(&error, Error::LossyCast { column, row: 32_768, .. } if column == "c0"),
            "{error}"
        );
        let error = device.load(open(), &options.cast(Utf8, Int32)).unwrap_err();
        assert!(matches!(error, Error::InvalidArgument { .. }), "{error}");
        assert!(error.to_string().ends_with("and not Utf8"), "{error}");
    });
}

#[test]
fn tensors_of_other_shapes_do_not_join() {
    let paths = ["(1, 2, 3)", "(1, 3, 2)"].map(|shape| file(&npy("'|u1'", false, shape, &[0; 6])));
    assert!(Loader::files(&paths).open().unwrap_err().to_string().contains("[3,2]"));
}
