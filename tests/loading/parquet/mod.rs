//! Parquet files that are made here. tests/readers/test_parquet.py has those of other libraries.

mod damage;
mod growth;
mod values;

use std::sync::Arc;

use parquet::basic::{Compression, Encoding};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, KeyValue, ParquetMetaData, ParquetMetaDataWriter,
    RowGroupMetaData,
};
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::parser::parse_message_type;
use parquet::schema::types::SchemaDescriptor;
use pinframe::arrow_array::RecordBatch;
use pinframe::arrow_schema::{DataType, Field, Schema};
use pinframe::{Error, FileFault, Loader, Result};

use crate::files::file;

fn read_with(bytes: &[u8], choose: impl FnOnce(Loader) -> Loader) -> Result<Vec<RecordBatch>> {
    let path = file(bytes);
    choose(Loader::file(&path)).open()?.read().collect()
}

/// Reads a file a batch at a time. Gives its rows, which are those that it promised, or its fault.
fn count_rows(bytes: &[u8]) -> Result<usize, FileFault> {
    let path = file(bytes);
    let count = || {
        let dataset = Loader::file(&path).open()?;
        let promised = dataset.num_rows();
        let rows = dataset.read().map(|batch| Ok(batch?.num_rows())).sum::<Result<_>>()?;
        assert_eq!(Some(rows), promised);
        Ok(rows)
    };
    count().map_err(|error| match error {
        Error::BadFile { fault, .. } => fault,
        other => panic!("it names no file: {other}"),
    })
}

pub(crate) fn varint(mut value: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

/// A run of one level or key of up to eight bits.
pub(crate) fn run(value: u8, len: usize) -> Vec<u8> {
    [varint(len << 1), vec![value]].concat()
}

pub(crate) fn length_prefixed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

pub(crate) fn data_page(values: usize, encoding: Encoding, bytes: Vec<u8>) -> CompressedPage {
    let len = bytes.len();
    let page = Page::DataPage {
        buf: bytes.into(),
        num_values: values as u32,
        encoding,
        def_level_encoding: Encoding::RLE,
        rep_level_encoding: Encoding::RLE,
        statistics: None,
    };
    CompressedPage::new(page, len)
}

/// A dictionary of up to 256 entries, and a page whose keys all refer to the first.
pub(crate) fn first_entry_repeated(entries: &[&[u8]], rows: usize) -> Vec<CompressedPage> {
    let bytes: Vec<u8> = entries.iter().flat_map(|entry| length_prefixed(entry)).collect();
    let (len, num_values) = (bytes.len(), entries.len() as u32);
    let (buf, encoding) = (bytes.into(), Encoding::PLAIN);
    let dictionary = Page::DictionaryPage { buf, num_values, encoding, is_sorted: false };
    let keys = data_page(rows, Encoding::RLE_DICTIONARY, [vec![8], run(0, rows)].concat());
    vec![CompressedPage::new(dictionary, len), keys]
}

/// A file of one row group, made page by page. Each leaf gets the same pages.
pub(crate) struct Handmade {
    /// The fields of the schema, in Parquet's notation.
    fields: &'static str,
    rows: usize,
    pages: Vec<CompressedPage>,
    codec: Compression,
    metadata: Vec<KeyValue>,
    hides_encodings: bool,
}

impl Handmade {
    pub(crate) fn new(fields: &'static str, rows: usize, pages: Vec<CompressedPage>) -> Self {
        let (codec, metadata) = (Compression::UNCOMPRESSED, Vec::new());
        Self { fields, rows, pages, codec, metadata, hides_encodings: false }
    }

    pub(crate) fn with_codec(self, codec: Compression) -> Self {
        Self { codec, ..self }
    }

    fn with_metadata(mut self, key: &str, value: &str) -> Self {
        self.metadata.push(KeyValue::new(key.into(), value.to_owned()));
        self
    }

    /// Stores an Arrow schema for the column `x`.
    fn with_arrow_type(self, data_type: DataType) -> Self {
        let schema = Schema::new(vec![Field::new("x", data_type, true)]);
        self.with_metadata("ARROW:schema", &parquet::arrow::encode_arrow_schema(&schema))
    }

    pub(crate) fn bytes(self) -> Vec<u8> {
        let message = parse_message_type(&format!("message m {{ {} }}", self.fields)).unwrap();
        let schema = Arc::new(SchemaDescriptor::new(message.into()));
        let data_pages = self.pages.iter().filter(|it| it.compressed_page().is_data_page());
        let values = data_pages.map(|page| i64::from(page.num_values())).sum();
        let listed = self.pages.iter().filter(|_| !self.hides_encodings);
        let encodings: Vec<_> = listed.map(CompressedPage::encoding).collect();

        let mut sink = TrackedWrite::new(b"PAR1".to_vec());
        for page in self.pages {
            SerializedPageWriter::new(&mut sink).write_page(page).unwrap();
        }
        let len = sink.bytes_written() as i64;
        let chunks = schema.columns().iter().map(|leaf| {
            let chunk = ColumnChunkMetaData::builder(leaf.clone()).set_compression(self.codec);
            let chunk = chunk.set_encodings(encodings.clone()).set_num_values(values);
            let chunk = chunk.set_total_compressed_size(len).set_total_uncompressed_size(len);
            chunk.set_data_page_offset(4).build().unwrap()
        });
        let group = RowGroupMetaData::builder(schema.clone()).set_num_rows(self.rows as i64);
        let group = group.set_column_metadata(chunks.collect()).build().unwrap();
        let file = FileMetaData::new(1, self.rows as i64, None, Some(self.metadata), schema, None);
        let mut bytes = sink.into_inner().unwrap();
        let footer = ParquetMetaData::new(file, vec![group]);
        ParquetMetaDataWriter::new(&mut bytes, &footer).finish().unwrap();
        bytes
    }
}
