//! Folders, globs, lists and bytes as sources, their partitions, and files that change meanwhile.

use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use arrow_cast::display::array_value_to_string;
use pinframe::arrow_array::{ArrayRef, Date32Array, Int32Array, Int64Array, RecordBatch};
use pinframe::arrow_schema::DataType;
use pinframe::{Error, FileFault, LoadOptions, Loader, Remedy};
use tempfile::TempDir;

use crate::files::{hdf5, in_each_format, ipc_file, npy, parquet, parts, table};
use crate::heap::alone;
use crate::support::rig::standard;
use crate::{assert_same_rows, load, with_device};

pub(crate) fn write(path: impl AsRef<Path>, contents: &[u8]) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

fn numbers(values: impl IntoIterator<Item = i64>) -> RecordBatch {
    let values: ArrayRef = Arc::new(Int64Array::from_iter_values(values));
    RecordBatch::try_from_iter([("x", values)]).unwrap()
}

/// Each file has one row, whose `x` is the file's position here.
fn folder_of(names: &[&str]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, position) in names.iter().zip(0..) {
        write(folder.path().join(name), &parquet(&[numbers([position])]));
    }
    folder
}

/// The names with their types, and then the rows.
fn shown(loader: Loader) -> Vec<String> {
    let dataset = loader.open().unwrap();
    let fields = dataset.schema().fields().iter();
    let header: Vec<_> = fields.map(|it| format!("{}:{}", it.name(), it.data_type())).collect();
    let mut lines = vec![header.join(",")];
    for batch in dataset.read().map(Result::unwrap) {
        for row in 0..batch.num_rows() {
            let cell = |column: &ArrayRef| match column.is_null(row) {
                true => "null".into(),
                false => array_value_to_string(column, row).unwrap(),
            };
            lines.push(batch.columns().iter().map(cell).collect::<Vec<_>>().join(","));
        }
    }
    lines
}

#[track_caller]
fn refusal(loader: Loader) -> (PathBuf, FileFault, String) {
    match loader.open().unwrap_err() {
        Error::BadFile { path, fault, reason, .. } => (path, fault, reason),
        other => panic!("{other}"),
    }
}

#[test]
fn a_folder_is_searched_in_depth_and_in_order_without_what_writers_hide() {
    let folder = folder_of(&["b/2", "a", "b/10", "c.parquet/part-0", "_temporary/0", ".draft"]);
    for marker in ["_SUCCESS", "b/.2.crc", "b_$folder$"] {
        write(folder.path().join(marker), b"");
    }
    assert_eq!(shown(Loader::file(&folder)), ["x:Int64", "1", "2", "0", "3"]);
    let found = Loader::file(&folder).open().unwrap().files().to_vec();
    assert_eq!(found, ["a", "b/10", "b/2", "c.parquet/part-0"].map(|it| folder.path().join(it)));
}

#[test]
fn a_glob_matches_in_order_and_a_list_keeps_its_own() {
    let names =
        ["b.pq", "a.pq", "_c.pq", "in/d.pq", "in/e.other", "_out/f.pq", "[ab].pq", "[x]/g.pq"];
    let folder = folder_of(&names);
    let at = |pattern: &str| folder.path().join(pattern);
    for (pattern, expected) in [
        ("?.pq", &["1", "0"][..]),
        ("*.pq", &["6", "1", "0"]),
        ("**/*.pq", &["6", "7", "1", "0", "3"]),
        ("in/**", &["3", "4"]),
        ("**/[di]*", &["3", "4"]),
        ("*/e.other", &["4"]),
        ("_*.pq", &["2"]),
        ("_out/*", &["5"]),
        // These paths exist, so their brackets are no pattern.
        ("[ab].pq", &["6"]),
        ("[x]/*.pq", &["7"]),
    ] {
        assert_eq!(shown(Loader::file(at(pattern)))[1..], *expected, "{pattern}");
    }
    let list = Loader::files(["in", "b.pq", "_c.pq", "?.pq"].map(at));
    assert_eq!(shown(list)[1..], ["3", "4", "0", "2", "1", "0"]);
}

#[test]
fn no_match_and_a_stray_file_are_errors_by_name() {
    let folder = folder_of(&["data/a", "empty/_hidden", "loop/a", "socket/a"]);
    let at = |name: &str| folder.path().join(name);
    for name in ["data/*.parquet", "nowhere/*", "empty", "data/[a", "data/b", "s3://a/b"] {
        let (path, fault, _) = refusal(Loader::file(at(name)));
        assert_eq!((path, fault), (at(name), FileFault::NotFound));
    }
    write(at("data/README"), b"Trips by month");
    symlink(at("loop"), at("loop/again")).unwrap();
    let _listener = UnixListener::bind(at("socket/b")).unwrap();
    for (name, stray) in [("data", "data/README"), ("loop", "loop/again"), ("socket", "socket/b")] {
        let (path, fault, _) = refusal(Loader::file(at(name)));
        assert_eq!((path, fault), (at(stray), FileFault::Unsupported));
    }
}

#[test]
fn a_table_that_keeps_old_files_is_refused_as_what_it_is() {
    for (mark, name) in [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("_spark_metadata/0", "streaming"),
    ] {
        let folder = folder_of(&["table/data/day=1/a.parquet"]);
        let at = |name: &str| folder.path().join(name);
        write(at("table").join(mark), b"{}");
        for source in ["", "table", "table/data/day=1", "**/*.parquet", "table/data/*/a.parquet"] {
            let (_, fault, reason) = refusal(Loader::file(at(source)));
            assert!(fault == FileFault::Unsupported && reason.contains(name), "{source}: {reason}");
        }
        assert_eq!(shown(Loader::files([at("table/data/day=1/a.parquet")]))[1], "0,1");
    }
}

#[test]
fn the_folders_that_count_as_partitions_depend_on_the_source() {
    let names = ["site=a/year=2020/m=1/f", "site=a/year=2021/late/m=2/f"];
    let folder = folder_of(&names);
    let at = |name: &str| folder.path().join(name);
    let below = ["x:Int64,year:Int64,m:Int64", "0,2020,1", "1,2021,2"];
    assert_eq!(shown(Loader::file(at("site=a"))), below);
    let adjacent = ["x:Int64,site:Utf8,year:Int64,m:Int64", "0,a,2020,1", "1,null,null,2"];
    assert_eq!(shown(Loader::files(names.map(at))), adjacent);
    assert_eq!(shown(Loader::file(at("**/f"))), adjacent);
    assert_eq!(shown(Loader::files([at("site=a/year=2020")]))[1..], adjacent[1..2]);
    assert_eq!(shown(Loader::file(at(names[0]))), ["x:Int64", "0"]);
    assert_eq!(shown(Loader::file(&folder).partitions(false)), ["x:Int64", "0", "1"]);
    assert_eq!(
        shown(Loader::file(&folder).columns(["m", "m"]).rows(1..)),
        ["m:Int64,m:Int64", "2,2"]
    );
}

#[test]
fn partitions_are_integers_only_where_that_changes_no_value() {
    for (values, expected) in [
        (["-7", "__HIVE_DEFAULT_PARTITION__"], ["Int64", "-7", "null"]),
        (["01234", "98765"], ["Utf8", "01234", "98765"]),
        (["+1", "1"], ["Utf8", "+1", "1"]),
        (["-0", "1"], ["Utf8", "-0", "1"]),
        (["1", "9223372036854775808"], ["Utf8", "1", "9223372036854775808"]),
        (["", "a%2Fb+%C3%A9=100%"], ["Utf8", "", "a/b+é=100%"]),
    ] {
        let names = values.map(|value| format!("_my%20key={value}/f"));
        let folder = folder_of(&[&names[0], &names[1]]);
        let [data_type, first, second] = expected;
        let expected =
            [format!("x:Int64,_my key:{data_type}"), format!("0,{first}"), format!("1,{second}")];
        assert_eq!(shown(Loader::file(&folder)), expected);
    }
    let ambiguous = folder_of(&["k=1/k=2/f"]);
    assert!(refusal(Loader::file(&ambiguous)).2.contains("two values"));
}

#[test]
fn a_partition_that_some_files_hold_too_is_one_column_of_their_type() {
    let folder = folder_of(&["day=1970-01-02/n=07/f"]);
    let held = RecordBatch::try_from_iter([
        ("day", Arc::new(Date32Array::from(vec![2])) as ArrayRef),
        ("n", Arc::new(Int32Array::from(vec![8]))),
    ]);
    write(folder.path().join("day=1970-01-03/n=08/f"), &parquet(&[held.unwrap()]));
    let expected = ["x:Int64,day:Date32,n:Int32", "0,1970-01-02,7", "null,1970-01-03,8"];
    assert_eq!(shown(Loader::file(&folder)), expected);

    write(folder.path().join("day=never/n=1/f"), &parquet(&[numbers([1])]));
    let error = Loader::file(&folder).open().unwrap_err();
    assert!(matches!(error, Error::BadFile { remedy: Some(Remedy::NoPartitions), .. }), "{error}");
}

#[test]
fn bytes_load_as_their_file_does() {
    let expected = table(5000);
    with_device(standard(), |device, _| {
        for bytes in in_each_format(&parts(&expected, 3000)) {
            let loaded = load(device, Loader::bytes(bytes).open().unwrap()).unwrap();
            assert_same_rows([loaded].into_iter(), &expected);
        }
    });
    assert_eq!(shown(Loader::bytes(hdf5(&[2], None))), ["x:Int32", "0", "1"]);
    assert_eq!(shown(Loader::bytes(npy("'|u1'", false, "(1,)", &[9]))), ["values:UInt8", "9"]);
    assert_eq!(refusal(Loader::bytes(b"PAR1 and no more")).1, FileFault::CutOff);
}

#[test]
fn relative_paths_outlast_a_change_of_directory() {
    alone(|| {
        let names: Vec<String> = (0..40).map(|file| format!("{file:02}")).collect();
        let mut names: Vec<&str> = names.iter().map(String::as_str).collect();
        let here = folder_of(&names);
        env::set_current_dir(&here).unwrap();
        let datasets = [Loader::files(&names), Loader::file("*")].map(|it| it.open().unwrap());
        names.reverse();
        let there = folder_of(&names);
        env::set_current_dir(&there).unwrap();
        for dataset in datasets {
            assert_same_rows(dataset.read().map(Result::unwrap), &numbers(0..40));
        }
    });
}

#[test]
fn a_file_that_is_saved_over_or_replaced_never_gives_its_new_rows() {
    let formats: [fn(RecordBatch) -> Vec<u8>; 2] =
        [|rows| parquet(&[rows]), |rows| ipc_file(&[rows], Default::default())];
    let cases = [(0, false, false), (39, false, false), (0, true, true), (39, true, false)];
    with_device(standard(), |device, _| {
        for (contents, (changed, is_replaced, still_loads)) in
            formats.iter().flat_map(|it| cases.map(|case| (it, case)))
        {
            let folder = TempDir::new().unwrap();
            let at = |file: usize| folder.path().join(format!("{file:02}"));
            for file in 0..40 {
                write(at(file), &contents(numbers([1; 4096])));
            }
            // The clock may not have moved by the time of the second write.
            let long_ago = std::time::UNIX_EPOCH;
            fs::File::options()
                .write(true)
                .open(at(changed))
                .unwrap()
                .set_modified(long_ago)
                .unwrap();
            let dataset = Loader::file(&folder).open().unwrap();
            write(at(if is_replaced { 99 } else { changed }), &contents(numbers([2; 4096])));
            if is_replaced {
                fs::rename(at(99), at(changed)).unwrap();
            }
            let batches = device.load_batches(dataset, &LoadOptions::new().batch_bytes(1 << 15));
            let outcome: Result<Vec<_>, _> =
                batches.unwrap().map(|it| device.download(&it?)).collect();
            match outcome {
                Ok(batches) if still_loads => {
                    assert_same_rows(batches.into_iter(), &numbers(vec![1; 40 * 4096]));
                }
                Err(Error::BadFile { path, reason, .. }) if !still_loads => {
                    assert!(path == at(changed) && reason.contains("changed"), "{reason}")
                }
                other => panic!("{changed}, {is_replaced}: {:?}", other.map(|it| it.len())),
            }
        }
    });
}

#[test]
fn a_partition_beside_stored_values_keeps_to_the_batch_size() {
    let folder = TempDir::new().unwrap();
    write(
        folder.path().join("k=some text/f"),
        &npy("'|u1'", false, "(1000000,)", &vec![1; 1_000_000]),
    );
    with_device(standard(), |device, _| {
        let dataset = Loader::file(&folder).open().unwrap();
        assert_eq!(dataset.schema().field(1).data_type(), &DataType::Utf8);
        let mut rows = 0;
        for batch in device.load_batches(dataset, &LoadOptions::new().batch_bytes(1 << 20)).unwrap()
        {
            let batch = batch.unwrap();
            assert!(batch.bytes() < 1_100_000, "{}", batch.bytes());
            rows += batch.num_rows();
        }
        assert_eq!(rows, 1_000_000);
    });
}

#[test]
fn a_partition_is_never_rounded_to_the_type_of_other_files() {
    for (data_type, exact, inexact) in [
        ("Decimal128(3, 2)", "1.2", "1.239"),
        ("Date32", "2024-01-02", "2024-01-02 10%3A30%3A00"),
        ("Timestamp(ms)", "2024-01-02 10%3A30%3A00.123", "2024-01-02 10%3A30%3A00.123456"),
        ("Float64", "0.1", "9007199254740993"),
        ("Float64", "7", "seven"),
    ] {
        let held = arrow_cast::cast(&Int32Array::from(vec![1]), &data_type.parse().unwrap());
        let held = parquet(&[RecordBatch::try_from_iter([("k", held.unwrap())]).unwrap()]);
        for value in [exact, inexact] {
            let folder = folder_of(&[&format!("k={value}/f")]);
            write(folder.path().join("z"), &held);
            assert_eq!(Loader::file(&folder).open().is_ok(), value == exact, "{value}");
        }
    }
}
