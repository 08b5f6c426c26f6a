//! Tables in each format, and files that go with their test.

use std::fs;
use std::sync::Arc;

use arrow_ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use pinframe::arrow_array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use rust_hdf5::H5File;
use tempfile::{NamedTempFile, TempPath};

use crate::support::samples::batch_of;

pub(crate) fn file(contents: &[u8]) -> TempPath {
    let path = NamedTempFile::new().unwrap().into_temp_path();
    fs::write(&path, contents).unwrap();
    path
}

/// Row numbers, their halves with nulls, and text.
pub(crate) fn table(rows: usize) -> RecordBatch {
    let some = || (0..rows).map(|row| (row % 7 != 3).then_some(row));
    batch_of([
        Arc::new(Int64Array::from_iter_values(0..rows as i64)) as ArrayRef,
        Arc::new(Float64Array::from_iter(some().map(|row| Some(row? as f64 / 2.0)))),
        Arc::new(StringArray::from_iter(some().map(|row| Some(format!("näme {}", row?))))),
    ])
}

pub(crate) fn parts(table: &RecordBatch, rows: usize) -> Vec<RecordBatch> {
    let part = |start| table.slice(start, rows.min(table.num_rows() - start));
    (0..table.num_rows().max(1)).step_by(rows).map(part).collect()
}

pub(crate) fn ipc_file(batches: &[RecordBatch], options: IpcWriteOptions) -> Vec<u8> {
    let schema = batches[0].schema();
    let mut writer = FileWriter::try_new_with_options(Vec::new(), &schema, options).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.into_inner().unwrap()
}

/// Also where its schema and each batch end.
pub(crate) fn ipc_stream(
    batches: &[RecordBatch],
    options: IpcWriteOptions,
) -> (Vec<u8>, Vec<usize>) {
    let schema = batches[0].schema();
    let mut writer = StreamWriter::try_new_with_options(Vec::new(), &schema, options).unwrap();
    let mut ends = vec![writer.get_ref().len()];
    for batch in batches {
        writer.write(batch).unwrap();
        ends.push(writer.get_ref().len());
    }
    (writer.into_inner().unwrap(), ends)
}

/// With a row group for each batch.
pub(crate) fn parquet(batches: &[RecordBatch]) -> Vec<u8> {
    let properties = WriterProperties::builder().build();
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batches[0].schema(), Some(properties)).unwrap();
    for batch in batches {
        writer.write(batch).unwrap();
        writer.flush().unwrap();
    }
    writer.into_inner().unwrap()
}

pub(crate) fn in_each_format(batches: &[RecordBatch]) -> [Vec<u8>; 4] {
    let lz4 = IpcWriteOptions::default()
        .try_with_compression(Some(arrow_ipc::CompressionType::LZ4_FRAME));
    [
        ipc_file(batches, Default::default()),
        ipc_file(batches, lz4.unwrap()),
        ipc_stream(batches, Default::default()).0,
        parquet(batches),
    ]
}

pub(crate) fn npy(descr: &str, is_fortran: bool, shape: &str, values: &[u8]) -> Vec<u8> {
    let order = if is_fortran { "True" } else { "False" };
    let header = format!("{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}}}");
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{header:117}\n").as_bytes(), values].concat()
}

/// The numbers from 0 on as the Int32 dataset `x`, in gzip chunks of this shape if there is one.
pub(crate) fn hdf5(shape: &[u64], chunk: Option<&[u64]>) -> Vec<u8> {
    let path = file(b"");
    let h5 = H5File::create(&path).unwrap();
    let dataset = h5.new_dataset::<i32>().shape(shape);
    let dataset = chunk.into_iter().fold(dataset, |it, chunk| it.chunk(chunk).shuffle_deflate(1));
    let values: Vec<i32> = (0..shape.iter().product::<u64>() as i32).collect();
    dataset.create("x").unwrap().write_raw(&values).unwrap();
    h5.close().unwrap();
    fs::read(&path).unwrap()
}

/// A copy of the file for each of these numbers at each `step`th offset, with that offset.
pub(crate) fn overwritten<'a>(
    file: &'a [u8],
    numbers: &'a [&[u8]],
    step: usize,
) -> impl Iterator<Item = (usize, Vec<u8>)> + 'a {
    (0..file.len()).step_by(step).flat_map(move |offset| {
        numbers.iter().filter_map(move |number| {
            let mut copy = file.to_vec();
            copy.get_mut(offset..offset + number.len())?.copy_from_slice(number);
            Some((offset, copy))
        })
    })
}
