//! NumPy's and HDF5's arrays as columns, and the files that are taken for them.

mod damage;
mod growth;
mod writers;

use std::path::Path;

use pinframe::arrow_array::cast::AsArray;
use pinframe::arrow_array::types::Int32Type;
use pinframe::{Error, FileFault, Loader, Remedy};

use self::writers::{counting, npz};
use crate::files::{file, npy};
use crate::support::rig::miniature;
use crate::{load, with_device};

fn fault_of(loader: Loader) -> (FileFault, String, Option<Remedy>) {
    match loader.open().and_then(|dataset| dataset.read().collect::<Result<Vec<_>, _>>()) {
        Err(Error::BadFile { fault, reason, remedy, .. }) => (fault, reason, remedy),
        other => panic!("the file was not refused: {other:?}"),
    }
}

fn refusal_of(contents: &[u8]) -> (FileFault, String, Option<Remedy>) {
    let path = file(contents);
    fault_of(Loader::file(&path))
}

fn count_rows(loader: Loader) -> usize {
    loader.open().unwrap().read().map(|batch| batch.unwrap().num_rows()).sum()
}

fn descriptors_of(path: &Path) -> usize {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    descriptors.filter(|it| it.path().read_link().is_ok_and(|target| target == path)).count()
}

#[test]
fn an_archive_arrives_on_the_device_whether_it_is_stored_or_compressed() {
    let arrays = [("a", counting(50_000)), ("b", counting(50_000))];
    with_device(miniature(), |device, _| {
        for is_compressed in [false, true] {
            let path = file(&npz(&arrays, is_compressed));
            let batch = load(device, Loader::file(&path).rows(7..).open().unwrap()).unwrap();
            for name in ["a", "b"] {
                let values = batch[name].as_primitive::<Int32Type>().values();
                assert!(values.iter().copied().eq(7..50_000));
            }
        }
    });
}

#[test]
fn a_compressed_array_is_held_to_its_checksum() {
    for array in [counting(100), npy("'|u1'", true, "(2, 2)", &[0; 4])] {
        let mut bytes = npz(&[("x", array)], true);
        let directory = bytes.windows(4).rposition(|it| it == b"PK\x01\x02").unwrap();
        bytes[directory + 16] ^= 1;
        let (fault, reason, _) = refusal_of(&bytes);
        assert!(fault == FileFault::Corrupt && reason.contains("checksum"), "{reason}");
    }
}

#[test]
fn every_cut_of_an_archive_is_noticed() {
    let bytes = npz(&[("x", counting(4))], false);
    for len in 0..bytes.len() {
        assert_eq!(refusal_of(&bytes[..len]).0, FileFault::CutOff, "at {len}");
    }
}

#[test]
fn a_group_without_the_chosen_columns_has_the_rows_that_its_arrays_agree_on() {
    let scalar = npy("'<i4'", false, "()", &[0; 4]);
    let path = file(&npz(&[("a", counting(3)), ("b", counting(3)), ("c", scalar)], false));
    assert_eq!(count_rows(Loader::file(&path).columns([""; 0])), 3);

    let path = file(&npz(&[("a", counting(3)), ("b", counting(4))], false));
    let (fault, reason, _) = fault_of(Loader::file(&path).columns(["z"]));
    assert!(fault == FileFault::Mismatch && reason.contains(r#""b" (4 rows)"#), "{reason}");
}

#[test]
fn the_array_of_another_length_is_named_among_many() {
    let names: Vec<_> = (0..50).map(|index| format!("a{index}")).collect();
    let arrays = names.iter().map(|name| (name.as_str(), counting(2 + usize::from(name == "a40"))));
    let (_, reason, _) = refusal_of(&npz(&arrays.collect::<Vec<_>>(), false));
    assert!(reason.contains(r#""a40" (3 rows)"#), "{reason}");
}

#[test]
fn a_header_from_python_2_loads() {
    let path = file(&npy("[(u'2L (((((((((((', '<i4')]", false, "(2L, 1L)", &[0; 8]));
    let dataset = Loader::file(&path).open().unwrap();
    assert_eq!(dataset.schema().field(0).name(), "2L (((((((((((");
    assert_eq!(count_rows(Loader::file(&path)), 2);
}

#[test]
fn text_is_refused_with_the_reader_that_it_needs() {
    for (text, expected) in [
        ("ORCID,PARENT\n1,2\n", ','),
        ("\u{feff}a;\"b,c,d\"\n1,5;2\n", ';'),
        ("a\tb, c\n", '\t'),
        ("a|b\n", '|'),
        ("price\n1\n2\n", ','),
    ] {
        let (fault, reason, remedy) = refusal_of(text.as_bytes());
        assert!(fault == FileFault::Unsupported && reason.ends_with("like CSV"), "{reason}");
        assert!(matches!(remedy, Some(Remedy::ReadCsv { delimiter, .. }) if delimiter == expected));
    }
    for (text, expected) in [
        ("{\"a\": 1, \"b\": 2}\n", Some(Remedy::ReadJsonLines)),
        ("\n[{\"a\": 1}]", Some(Remedy::ReadJsonArray)),
        ("<html>a, b", None),
        ("Some notes\non the data\n", None),
    ] {
        assert_eq!(refusal_of(text.as_bytes()).2, expected, "{text}");
    }
}
