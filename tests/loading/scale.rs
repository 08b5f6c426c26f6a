//! Many files, counted in descriptors and in bytes allocated.

use std::fs;
use std::sync::Arc;

use pinframe::arrow_array::Int64Array;
use pinframe::{Device, LoadOptions, Loader};
use tempfile::TempDir;

use crate::files::{hdf5, ipc_file, npy, parquet, table};
use crate::folders::write;
use crate::memory::{allocated_by, alone};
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
