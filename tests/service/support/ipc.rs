//! Bodies, written and read by Arrow's own writers and reader.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Int64Array, RecordBatch};
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use arrow_schema::{Schema, SchemaRef};

use super::samples::{batch_of, integers};

pub(crate) fn stream(batches: &[RecordBatch]) -> Vec<u8> {
    stream_with(&batches[0].schema(), batches, IpcWriteOptions::default())
}

pub(crate) fn stream_with(
    schema: &Schema,
    batches: &[RecordBatch],
    options: IpcWriteOptions,
) -> Vec<u8> {
    let mut writer = StreamWriter::try_new_with_options(Vec::new(), schema, options).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.into_inner().unwrap()
}

pub(crate) fn file(batches: &[RecordBatch]) -> Vec<u8> {
    let mut writer = FileWriter::try_new(Vec::new(), &batches[0].schema()).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.into_inner().unwrap()
}

/// A stream of `bytes` random bytes of data, which the server gives back byte for byte.
pub(crate) fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    stream(&[batch_of([integers(seed, bytes)])])
}

/// A stream of one column, `id`.
pub(crate) fn numbered(ids: Range<i64>) -> Vec<u8> {
    let ids = Arc::new(Int64Array::from_iter_values(ids));
    stream(&[RecordBatch::try_from_iter([("id", ids as _)]).unwrap()])
}

pub(crate) fn ids_in(stream: &[u8]) -> Vec<i64> {
    let ids = |batch: &RecordBatch| batch["id"].as_primitive::<Int64Type>().values().to_vec();
    read(stream).1.iter().flat_map(ids).collect()
}

pub(crate) fn read(stream: &[u8]) -> (SchemaRef, Vec<RecordBatch>) {
    let reader = StreamReader::try_new(stream, None).unwrap();
    (reader.schema(), reader.map(Result::unwrap).collect())
}
