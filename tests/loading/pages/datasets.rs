//! Folders, choices and casts.

use std::fs;
use std::sync::Arc;

use pinframe::arrow_array::{ArrayRef, Int32Array, Int64Array, RecordBatch};
use pinframe::arrow_schema::DataType::{Float32, Float64, Int8, Int32, Int64};
use pinframe::{Error, FileFault, Loader};

use super::{Way, assert_same_as_host, load, load_batches, on_device};
use crate::files::{file, parquet, parts, table};
use crate::lingering::with_device;
use crate::support::oracle::assert_same_batch;
use crate::support::rig::standard;

#[test]
fn a_folder_with_partitions_and_a_changing_schema_loads_as_on_the_host() {
    let folder = tempfile::tempdir().unwrap();
    for (index, part) in parts(&table(9000), 1000).iter().enumerate() {
        let numbers = 0..1000;
        let widened: ArrayRef = match index % 2 {
            0 => Arc::new(Int32Array::from_iter_values(numbers)),
            _ => Arc::new(Int64Array::from_iter_values(numbers.map(i64::from))),
        };
        let mut columns =
            vec![("text", part.column(2)), ("widened", &widened), ("id", part.column(0))];
        columns.extend((index > 3).then_some(("later", part.column(1))));
        columns.rotate_left(index % 3);
        let part =
            RecordBatch::try_from_iter(columns.into_iter().map(|(name, it)| (name, it.clone())))
                .unwrap();
        let folder = folder.path().join(format!("day={}", index / 2));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(format!("{index}.parquet")), parquet(&parts(&part, 300))).unwrap();
    }
    with_device(standard(), |device, _| {
        let loader = || Loader::file(folder.path()).rows(450..8800);
        for options in
            [on_device(), on_device().batch_bytes(30_000), on_device().cast(Int64, Int32)]
        {
            assert_same_as_host(device, loader, &options, Way::Both);
            assert_same_as_host(
                device,
                || loader().columns(["id", "text", "id"]),
                &options,
                Way::Device,
            );
            assert_same_as_host(
                device,
                || loader().columns(["day", "later", "widened"]),
                &options,
                Way::Host,
            );
        }
    });
}

#[test]
fn casts_apply_and_name_the_row_that_would_change() {
    let bytes = parquet(&parts(&table(2000), 50));
    with_device(standard(), |device, _| {
        let loader = || Loader::bytes(bytes.clone());
        let options = on_device().batch_bytes(2000).cast(Float64, Float32);
        let loaded = assert_same_as_host(device, loader, &options, Way::Device);
        assert_eq!(loaded.column(1).data_type(), &Float32);

        let options = options.cast(Int64, Int8);
        for error in [
            load(device, loader(), &options).0.err(),
            load_batches(device, loader(), &options).0.err(),
        ] {
            assert!(matches!(error, Some(Error::LossyCast { row: 128, .. })), "{error:?}");
        }
    });
}

#[test]
fn a_file_that_is_deleted_once_open_loads_and_one_that_is_written_does_not() {
    let source = table(2000);
    with_device(standard(), |device, _| {
        let path = file(&parquet(&parts(&source, 500)));
        let [written, deleted] = [file(&fs::read(&path).unwrap()), path];
        let datasets = [&written, &deleted].map(|path| Loader::file(path).open().unwrap());
        fs::write(&written, parquet(&parts(&table(3000), 500))).unwrap();
        drop(deleted);
        let [written, deleted] = datasets.map(|dataset| device.load(dataset, &on_device()));
        assert!(
            matches!(written, Err(Error::BadFile { fault: FileFault::Mismatch, .. })),
            "{written:?}"
        );
        assert_same_batch(&device.download(&deleted.unwrap()).unwrap(), &source);
    });
}
