//! Every Arrow IPC and Parquet file under `PINFRAME_TEST_DATA`, whole and sliced.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_ipc::reader::{FileReader, StreamReader};
use libtest_mimic::{Completion, Failed, Trial};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use pinframe::testing::Strict;
use pinframe::{Device, DeviceTable};

use crate::image::assert_holds_batches;
use crate::oracle::assert_same_batches;
use crate::rig::{miniature, standard, with_device};

pub(crate) fn trials() -> Vec<Trial> {
    ["arrow", "parquet"].into_iter().flat_map(folder).collect()
}

fn folder(name: &str) -> Vec<Trial> {
    let Some(root) = env::var_os("PINFRAME_TEST_DATA") else {
        let skip = || Ok(Completion::ignored_with("PINFRAME_TEST_DATA is not set"));
        return vec![Trial::ignorable_test(format!("{name}::files"), skip)];
    };
    let folder = Path::new(&root).join(name);
    let trial = |path: PathBuf| {
        let file = path.strip_prefix(&folder).unwrap().display();
        Trial::test(format!("{name}::{file}"), move || check(&path))
    };
    let problem = match data_files(&folder) {
        Ok(files) if files.is_empty() => "no data files".to_owned(),
        Ok(files) => return files.into_iter().map(trial).collect(),
        Err(error) => error.to_string(),
    };
    let fail = move || Err(format!("{}: {problem}", folder.display()).into());
    vec![Trial::test(format!("{name}::files"), fail)]
}

/// Everything but licences and notes, so that a file of an unknown kind fails and is noticed.
fn data_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(data_files(&path)?);
        } else if !matches!(extension(&path), "txt" | "md") {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

fn extension(path: &Path) -> &str {
    path.extension().and_then(|e| e.to_str()).unwrap_or("")
}

fn open(path: &Path) -> Result<Box<dyn RecordBatchReader>, Failed> {
    let file = File::open(path)?;
    Ok(match extension(path) {
        "parquet" => Box::new(ParquetRecordBatchReaderBuilder::try_new(file)?.build()?),
        "stream" | "arrows" => Box::new(StreamReader::try_new(file, None)?),
        _ => Box::new(FileReader::try_new(file, None)?),
    })
}

fn check(path: &Path) -> Result<(), Failed> {
    let reader = open(path)?;
    let schema = reader.schema();
    let whole = reader.collect::<Result<Vec<_>, _>>()?;
    let sliced: Vec<_> = whole.iter().flat_map(slices).collect();
    for builder in [standard(), miniature()] {
        with_device(builder, |device, strict| {
            for sources in [&whole, &sliced] {
                let batches = device.upload(sources).unwrap().into_batches();
                let table = DeviceTable::try_new(schema.clone(), batches).unwrap();
                assert_comes_back(device, strict, &table, sources);
            }
        });
    }
    Ok(())
}

fn slices(batch: &RecordBatch) -> [RecordBatch; 3] {
    let rows = batch.num_rows();
    let (second, middle) = (rows.min(1), rows / 2);
    [batch.slice(second, rows - second), batch.slice(middle, rows / 3), batch.slice(middle, 0)]
}

fn assert_comes_back(
    device: &Device,
    strict: &Strict,
    table: &DeviceTable,
    sources: &[RecordBatch],
) {
    assert_holds_batches(strict, table.batches(), sources);
    assert_same_batches(&device.download(table).unwrap(), sources);
}
