//! What many arrays, long arrays and large chunks cost in memory and in descriptors.

use pinframe::Loader;
use pinframe::arrow_array::cast::AsArray;
use pinframe::arrow_array::types::Int32Type;
use rust_hdf5::LibverBound::{Earliest, V110};

use super::writers::{add_records, counting, hdf5_of, npz};
use super::{count_rows, descriptors_of};
use crate::files::{file, npy};
use crate::heap::{allocated_by, alone};
use crate::support::MIB;

#[test]
fn ten_times_the_arrays_cost_ten_times_as_much() {
    let files_of = |count: usize| {
        let names: Vec<_> = (0..count).map(|index| format!("array {index}")).collect();
        let arrays: Vec<_> = names.iter().map(|name| (name.as_str(), counting(4))).collect();
        let group = |version| {
            hdf5_of(version, |h5| {
                for name in &names {
                    add_records(h5, name, 4, Some(2));
                    h5.create_soft_link(&format!("link to {name}"), name).unwrap();
                }
            })
        };
        [npz(&arrays, false), npz(&arrays, true), group(Earliest), group(V110)]
    };
    let cost = |bytes: Vec<u8>| {
        let path = file(&bytes);
        let (rows, cost) = allocated_by(|| count_rows(Loader::file(&path).dataset("/").rows(1..)));
        assert_eq!(rows, 3);
        cost.total
    };
    alone(|| {
        for (few, many) in files_of(100).map(cost).into_iter().zip(files_of(1000).map(cost)) {
            assert!(many < 13 * few, "{few} bytes, and then {many}");
        }
    });
}

#[test]
fn a_compressed_array_is_inflated_once_and_never_held_whole() {
    const BYTES: usize = 96 * MIB;
    let bytes_read = || {
        let counts = std::fs::read_to_string("/proc/self/io").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    alone(|| {
        for is_fortran in [false, true] {
            let shape = format!("({}, 2)", BYTES / 16);
            let bytes = npz(&[("x", npy("'<i8'", is_fortran, &shape, &vec![0; BYTES]))], true);
            let (path, before) = (file(&bytes), bytes_read());
            let last_rows = Loader::file(&path).rows((BYTES - 12 * MIB) / 16..);
            let (rows, cost) = allocated_by(|| count_rows(last_rows));
            assert_eq!(rows, 12 * MIB / 16);
            assert!(cost.peak < BYTES / 2, "{cost:?}");
            // An array in Fortran order is read back from a temporary file.
            let expected = bytes.len() + if is_fortran { 12 * MIB } else { 0 };
            assert!(bytes_read() - before < expected + bytes.len() / 2);
        }
    });
}

#[test]
fn a_thin_block_does_not_hold_all_the_chunks_that_it_touches() {
    alone(|| {
        // There are 48 chunks of 4 MiB side by side, with three rows of values in each.
        let path = file(&hdf5_of(Earliest, |h5| {
            let dataset = h5.new_dataset::<i32>().shape([3, 48]).max_shape(&[None, None]);
            let dataset =
                dataset.chunk(&[1 << 20, 1]).filter_pipeline(rust_hdf5::FilterPipeline::lz4());
            dataset.create("x").unwrap().write_raw(&(0..144).collect::<Vec<_>>()).unwrap();
        }));
        let read = || Loader::file(&path).open().unwrap().read().next().unwrap().unwrap();
        let (batch, cost) = allocated_by(read);
        let values = batch["x"].as_fixed_size_list().values().as_primitive::<Int32Type>();
        assert!(values.values().iter().copied().eq(0..144));
        assert!(cost.peak < 80 * MIB, "{cost:?}");
    });
}

#[test]
fn an_hdf5_file_has_few_descriptors_however_many_datasets_it_has() {
    let path = file(&hdf5_of(Earliest, |h5| {
        for index in 0..50 {
            add_records(h5, &format!("records {index}"), 4, None);
        }
    }));
    let dataset = Loader::file(&path).dataset("/").rows(1..).open().unwrap();
    assert!(descriptors_of(&path) <= 2);
    let mut batches = dataset.read();
    assert_eq!(batches.next().unwrap().unwrap().num_columns(), 100);
    assert!(descriptors_of(&path) <= 10);
}
