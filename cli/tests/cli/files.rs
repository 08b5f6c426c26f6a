//! The tables that the tests use, and their encodings.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_ipc::CompressionType;
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use arrow_select::concat::concat_batches;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use pinframe::arrow_array::types::Int32Type;
use pinframe::arrow_array::{
    ArrayRef, Float64Array, ListArray, RecordBatch, RecordBatchReader, StringArray,
    TimestampMillisecondArray,
};
use pinframe::arrow_schema::{Field, Schema, SchemaRef};
use tempfile::TempDir;

/// A folder that is removed with the test.
pub(crate) struct Scratch(TempDir);

impl Scratch {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    pub(crate) fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = fs::read_dir(self.0.path())
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Table {
    pub(crate) schema: SchemaRef,
    pub(crate) batches: Vec<RecordBatch>,
}

impl Table {
    /// Makes 100 rows in batches of 60, 0 and 40, with nulls, NaN payloads and metadata.
    pub(crate) fn sample() -> Self {
        let rows = || (0..100).map(|row| (row % 7 != 0).then_some(row));
        let nans = rows().map(|row| Some(f64::from_bits(f64::NAN.to_bits() + row? as u64)));
        let names = rows().map(|row| Some(format!("näme {}", row?)));
        let times = rows().map(|row| row.map(i64::from));
        let lists = rows().map(|row| Some([row, None].into_iter().take(row? as usize % 3)));
        let columns: Vec<ArrayRef> = vec![
            Arc::new(Float64Array::from_iter(nans)),
            Arc::new(StringArray::from_iter(names)),
            Arc::new(TimestampMillisecondArray::from_iter(times).with_timezone("+01:00")),
            Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists)),
        ];
        let metadata = || HashMap::from([("origin".to_owned(), "test".to_owned())]);
        let fields = columns.iter().zip(["nan", "name", "time", "list"]).map(|(column, name)| {
            Field::new(name, column.data_type().clone(), true).with_metadata(metadata())
        });
        let schema = Arc::new(Schema::new_with_metadata(fields.collect::<Vec<_>>(), metadata()));
        let whole = RecordBatch::try_new(schema.clone(), columns).unwrap();
        let batches = vec![whole.slice(0, 60), whole.slice(60, 0), whole.slice(60, 40)];
        Self { schema, batches }
    }

    /// Makes a table of one column, with a batch for each chunk.
    pub(crate) fn of_chunks(field: Field, chunks: impl IntoIterator<Item = ArrayRef>) -> Self {
        let schema = Arc::new(Schema::new(vec![field]));
        let batch = |chunk| RecordBatch::try_new(schema.clone(), vec![chunk]).unwrap();
        let batches = chunks.into_iter().map(batch).collect();
        Self { schema, batches }
    }

    pub(crate) fn whole(&self) -> RecordBatch {
        concat_batches(&self.schema, &self.batches).unwrap()
    }

    pub(crate) fn read_file(path: &Path) -> Self {
        Self::read(FileReader::try_new(File::open(path).unwrap(), None).unwrap())
    }

    pub(crate) fn read_stream(path: &Path) -> Self {
        Self::read(StreamReader::try_new(File::open(path).unwrap(), None).unwrap())
    }

    fn read(reader: impl RecordBatchReader) -> Self {
        Self { schema: reader.schema(), batches: reader.map(Result::unwrap).collect() }
    }

    pub(crate) fn as_file(&self, compression: Option<CompressionType>) -> Vec<u8> {
        let options = IpcWriteOptions::default().try_with_compression(compression).unwrap();
        let mut writer =
            FileWriter::try_new_with_options(Vec::new(), &self.schema, options).unwrap();
        for batch in &self.batches {
            writer.write(batch).unwrap();
        }
        writer.into_inner().unwrap()
    }

    pub(crate) fn as_stream(&self, compression: Option<CompressionType>) -> Vec<u8> {
        let options = IpcWriteOptions::default().try_with_compression(compression).unwrap();
        let mut writer =
            StreamWriter::try_new_with_options(Vec::new(), &self.schema, options).unwrap();
        for batch in &self.batches {
            writer.write(batch).unwrap();
        }
        writer.into_inner().unwrap()
    }

    /// Encodes the table with a row group for each batch that has rows.
    pub(crate) fn as_parquet(&self, compression: Compression) -> Vec<u8> {
        let properties = WriterProperties::builder().set_compression(compression).build();
        let mut writer =
            ArrowWriter::try_new(Vec::new(), self.schema.clone(), Some(properties)).unwrap();
        for batch in &self.batches {
            writer.write(batch).unwrap();
            writer.flush().unwrap();
        }
        writer.into_inner().unwrap()
    }

    pub(crate) fn in_each_format(&self) -> [Vec<u8>; 3] {
        [self.as_file(None), self.as_stream(None), self.as_parquet(Compression::UNCOMPRESSED)]
    }
}
