//! Files that are cut off, damaged, or claim too much.

use std::fs::File;

use arrow_ipc::MetadataVersion;
use arrow_ipc::writer::IpcWriteOptions;
use pinframe::{Error, FileFault, Loader};
use rand::Rng;

use crate::files::{file, hdf5, in_each_format, ipc_file, ipc_stream, npy, parts, table};
use crate::support::MIB;
use crate::support::rig::standard;
use crate::support::samples::{batch_of, integers};
use crate::support::seeds::for_each_seed;
use crate::{load, with_device};

/// The rows and whether there is a warning, or the fault of an error that names the file.
fn read(bytes: &[u8]) -> Result<(usize, bool), FileFault> {
    read_with(bytes, |loader| loader)
}

fn read_with(bytes: &[u8], choose: fn(Loader) -> Loader) -> Result<(usize, bool), FileFault> {
    let path = file(bytes);
    let count = || {
        let dataset = choose(Loader::file(&path)).open()?;
        let (promised, has_warning) = (dataset.num_rows(), !dataset.warnings().is_empty());
        let rows = dataset.read().map(|batch| Ok(batch?.num_rows())).sum::<Result<_, Error>>()?;
        assert_eq!(Some(rows), promised);
        Ok((rows, has_warning))
    };
    count().map_err(|error| match error {
        Error::BadFile { path: named, fault, .. } if named == *path => fault,
        other => panic!("it names no file: {other}"),
    })
}

fn small_files() -> Vec<Vec<u8>> {
    let record = "[('a', '<i4'), ('b', '<U1')]";
    let arrays = [npy("'<f8'", true, "(4, 2)", &[0; 64]), npy(record, false, "(8,)", &[0; 64])];
    in_each_format(&parts(&table(8), 4)).into_iter().chain(arrays).collect()
}

#[test]
fn no_cut_of_a_stream_goes_unnoticed() {
    let legacy = IpcWriteOptions::try_new(8, true, MetadataVersion::V4).unwrap();
    for options in [IpcWriteOptions::default(), legacy] {
        let (bytes, ends) = ipc_stream(&parts(&table(4).project(&[0]).unwrap(), 2), options);
        assert_eq!(read(&bytes), Ok((4, false)));
        // Less of a legacy stream cannot be told from another kind of file.
        for length in 8..bytes.len() {
            let whole_batches = ends.iter().position(|&end| end == length);
            let expected =
                whole_batches.map(|batches| (2 * batches, true)).ok_or(FileFault::CutOff);
            let cut = &bytes[..length];
            assert_eq!(read(cut), Err(FileFault::CutOff), "at {length}");
            assert_eq!(read_with(cut, |it| it.allow_unterminated(true)), expected, "at {length}");
        }
    }
}

#[test]
fn no_cut_of_another_format_goes_unnoticed() {
    let arrays = [hdf5(&[100, 3], None), hdf5(&[100, 3], Some(&[10, 3]))];
    for bytes in small_files().into_iter().filter(|it| it[0] != 0xff).chain(arrays) {
        assert!(read(&bytes).is_ok());
        for length in (0..bytes.len()).rev().step_by(13) {
            assert_eq!(
                read(&bytes[..length]),
                Err(FileFault::CutOff),
                "{length} of {:?}",
                &bytes[..6]
            );
        }
    }
}

#[test]
fn a_stream_that_ends_in_zeros_or_goes_on_is_corrupt() {
    let (mut bytes, ends) = ipc_stream(&parts(&table(4), 2), Default::default());
    assert_eq!(read(&bytes.repeat(2)), Err(FileFault::Corrupt));
    bytes[ends[1]..].fill(0);
    assert_eq!(read(&bytes), Err(FileFault::Corrupt));
}

#[test]
fn a_footer_that_lists_too_few_batches_is_corrupt() {
    let mut bytes = ipc_file(&parts(&table(4), 2), Default::default());
    let (rest, end) = bytes.split_at(bytes.len() - 10);
    let footer = &rest[rest.len() - usize::from(u16::from_le_bytes([end[0], end[1]]))..];
    let blocks = arrow_ipc::root_as_footer(footer).unwrap().recordBatches().unwrap().bytes();
    // A flatbuffer vector's length lies just before its elements.
    let count = blocks.as_ptr().addr() - bytes.as_ptr().addr() - 4;
    for listed in [0, 1] {
        bytes[count] = listed;
        assert_eq!(read(&bytes), Err(FileFault::Corrupt));
    }
}

#[test]
fn an_array_that_claims_terabytes_or_holds_objects_is_refused() {
    assert_eq!(read(&npy("'<f8'", false, "(1000000000000,)", &[0; 8])), Err(FileFault::CutOff));
    assert_eq!(
        read(&npy("'<f8'", false, "(4294967296, 4294967296)", &[])),
        Err(FileFault::Corrupt)
    );
    assert_eq!(read(&npy("'|O'", false, "(1,)", &[0; 8])), Err(FileFault::Unsupported));
    assert_eq!(read(&npy("'<c16'", false, "(1,)", &[0; 16])), Err(FileFault::Unsupported));
}

/// `PINFRAME_TEST_CASES` makes it as long as you like.
#[test]
fn damage_at_random_gives_an_error_or_the_promised_rows() {
    let files = small_files();
    let mut refusals = 0;
    for_each_seed(1500, |random| {
        let mut bytes = files[random.random_range(0..files.len())].clone();
        for _ in 0..random.random_range(1..4) {
            let at = random.random_range(0..bytes.len());
            bytes[at] =
                [0, 1, 0x7f, 0x80, 0xff, b'(', b'9', random.random()][random.random_range(0..8)];
        }
        refusals += usize::from(read(&bytes).is_err());
    });
    assert!(refusals > 0);
}

#[test]
fn a_file_that_shrinks_during_its_load_gives_an_error() {
    let values = batch_of([integers(0, 4 * MIB)]);
    let files = [
        ipc_file(&[values], Default::default()),
        npy("'<i8'", false, "(524288,)", &vec![1; 4 * MIB]),
        hdf5(&[1 << 20], None),
    ];
    with_device(standard(), |device, _| {
        for bytes in files {
            let path = file(&bytes);
            let dataset = Loader::file(&path).open().unwrap();
            File::options().write(true).open(&path).unwrap().set_len(3 << 20).unwrap();
            let error = load(device, dataset).unwrap_err();
            assert!(matches!(error, Error::BadFile { fault: FileFault::CutOff, .. }), "{error}");
        }
    });
}
