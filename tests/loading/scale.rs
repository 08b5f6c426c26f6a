//! Many files and large conversions, counted in descriptors and in bytes allocated.

use std::fs;
use std::sync::Arc;

use pinframe::arrow_array::*;
use pinframe::arrow_schema::{DataType, Field};
use pinframe::{Device, LoadOptions, Loader};
use tempfile::TempDir;

use crate::files::{file, hdf5, ipc_file, npy, parquet, parts, table};
use crate::folders::write;
use crate::heap::{allocated_by, alone};
use crate::support::MIB;
use crate::support::rig::standard;
use crate::support::samples::batch_of;

/// The files are links to one, with ten in each partition.
fn folder_of(contents: &[u8], files: usize) -> TempDir {
    let folder = TempDir::new().unwrap();
    let original = folder.path().join("_original");
    write(&original, contents);
    for file in 0..files {
        let partition = folder.path().join(format!("part={}", file / 10));
        fs::create_dir_all(&partition).unwrap();
        fs::hard_link(&original, partition.join(file.to_string())).unwrap();
    }
    folder
}

fn rows_in_batches(device: &Device, loader: Loader) -> usize {
    let batches = device.load_batches(loader.open().unwrap(), &LoadOptions::new()).unwrap();
    batches.map(|batch| batch.unwrap().num_rows()).sum()
}

#[test]
fn ten_thousand_files_load_under_a_limit_of_256_descriptors() {
    alone(|| {
        let limit = libc::rlimit { rlim_cur: 256, rlim_max: 256 };
        // SAFETY: it only reads the struct.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        let device = standard().build().unwrap();
        // All but Parquet keep their values in the file until they are staged.
        for (contents, files, rows) in [
            (parquet(&[table(3)]), 10_000, 3),
            (ipc_file(&[table(3000)], Default::default()), 1000, 3000),
            (npy("'|u1'", false, "(3,)", &[1; 3]), 1000, 3),
            (hdf5(&[3], None), 1000, 3),
        ] {
            let folder = folder_of(&contents, files);
            assert_eq!(rows_in_batches(&device, Loader::file(&folder)), files * rows);
            let dataset = Loader::file(&folder).partitions(false).open().unwrap();
            assert_eq!(device.load(dataset, &LoadOptions::new()).unwrap().num_rows(), files * rows);
        }
    });
}

#[test]
fn ten_times_the_files_allocate_ten_times_as_much() {
    alone(|| {
        let device = standard().build().unwrap();
        let [few, many] = [100, 1000].map(|files| {
            let folder = folder_of(&parquet(&[table(10)]), files);
            let load = || device.load(Loader::file(&folder).open().unwrap(), &LoadOptions::new());
            allocated_by(|| load().unwrap()).1.total
        });
        assert!(many < 12 * few, "{few} and {many}");
    });
}

#[test]
fn a_batched_load_of_a_folder_holds_a_bounded_part_of_it() {
    alone(|| {
        // It comes to 1.6 GB once it is decoded.
        let rows = Int64Array::from_value(7, 500_000);
        let folder = folder_of(&parquet(&[batch_of([Arc::new(rows) as _])]), 200);
        let device = standard().build().unwrap();
        let (rows, allocated) = allocated_by(|| rows_in_batches(&device, Loader::file(&folder)));
        assert_eq!(rows, 100_000_000);
        assert!(allocated.peak < 768 * MIB, "{allocated:?}");
    });
}

#[test]
fn a_column_that_grows_in_the_common_type_is_converted_a_batch_at_a_time() {
    const ROWS: usize = 200_000;
    let item = Arc::new(Field::new_list_field(DataType::Float32, true));
    let long = StringArray::from(vec!["".into(), "x".repeat(6000)]);
    let keys = DictionaryArray::new(Int8Array::from_value(1, ROWS), Arc::new(long));
    let vector =
        FixedSizeListArray::new(item, 1500, Arc::new(Float32Array::from_value(0.5, 1500)), None);
    let cases: [[ArrayRef; 2]; 2] = [
        [Arc::new(NullArray::new(ROWS)), Arc::new(vector)],
        [Arc::new(keys), Arc::new(LargeStringArray::from(vec!["x"]))],
    ];
    alone(|| {
        let device = standard().build().unwrap();
        for files in cases {
            let files =
                files.map(|column| file(&ipc_file(&[batch_of([column])], Default::default())));
            // Each comes to 1.2 GB.
            let (rows, allocated) =
                allocated_by(|| rows_in_batches(&device, Loader::files(&files)));
            assert!(rows == ROWS + 1 && allocated.peak < 768 * MIB, "{allocated:?}");
        }
    });
}

#[test]
fn a_dictionary_that_batches_share_is_converted_once() {
    alone(|| {
        let [few, many] = [20, 200].map(|batches| {
            let words = StringArray::from_iter_values((0..batches * 500).map(|it| it.to_string()));
            let keys = Int32Array::from_iter_values(0..batches * 500);
            let shared = batch_of([Arc::new(DictionaryArray::new(keys, Arc::new(words))) as _]);
            let large = Arc::new(LargeStringArray::from(vec!["x"]));
            let other =
                batch_of([Arc::new(DictionaryArray::new(Int32Array::from(vec![0]), large)) as _]);
            let files = [parts(&shared, 500), vec![other]]
                .map(|it| file(&ipc_file(&it, Default::default())));
            let read = || Loader::files(&files).open().unwrap().read().map(Result::unwrap).count();
            allocated_by(read).1.total
        });
        assert!(many < 15 * few, "{few} and {many}");
    });
}
