//! Seeded Parquet files of every type and encoding that the device decodes.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, FixedSizeListArray, Int32Array, Int64Array, LargeListArray, ListArray, RecordBatch,
    StringArray, UInt32Array,
};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_cast::cast;
use arrow_schema::{DataType, Field, Schema, TimeUnit};
use arrow_select::take::take;
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{Compression, Encoding, Type};
use parquet::file::properties::{WriterProperties, WriterVersion};
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::support::arrays::column;
use crate::support::seeds::Random;

/// Returns a table of up to this many rows, and a file of it.
pub(crate) fn random_file(random: &mut Random, most_rows: usize) -> (RecordBatch, Vec<u8>) {
    let table = random_table(random, most_rows);
    let codec = pick(random, &codecs());
    let file = random_encoding(random, &table, codec);
    (table, file)
}

pub(crate) fn codecs() -> [Compression; 9] {
    use Compression::*;
    let [gzip, brotli, zstd] =
        [GZIP(Default::default()), BROTLI(Default::default()), ZSTD(Default::default())];
    [UNCOMPRESSED, SNAPPY, SNAPPY, SNAPPY, LZ4, LZ4_RAW, gzip, brotli, zstd]
}

pub(crate) fn random_table(random: &mut Random, most_rows: usize) -> RecordBatch {
    let most = pick(random, &[most_rows.min(70), most_rows, most_rows]);
    let rows = random.random_range(1..=most);
    let (fields, columns): (Vec<_>, Vec<_>) = (0..random.random_range(1..7))
        .map(|index| {
            let field = random_field(random).with_name(format!("c{index}"));
            let array = values(random, &field, rows);
            (field, array)
        })
        .unzip();
    RecordBatch::try_new(Arc::new(Schema::new(fields)), columns).unwrap()
}

fn pick<T: Clone>(random: &mut Random, choices: &[T]) -> T {
    choices.choose(random).unwrap().clone()
}

fn random_field(random: &mut Random) -> Field {
    use DataType::*;
    #[rustfmt::skip]
    let numbers = [
        Int8, Int16, Int32, Int32, Int64, Int64, Int64, UInt8, UInt16, UInt32, UInt64, Float16, Float32, Float64,
        Date32, Date64, Time32(TimeUnit::Millisecond), Time64(TimeUnit::Nanosecond), Duration(TimeUnit::Second),
        Timestamp(TimeUnit::Microsecond, Some("+02:00".into())), Timestamp(TimeUnit::Second, None),
        Decimal32(7, 1), Decimal64(12, 2), Decimal128(5, 2), Decimal128(15, 2), Decimal128(21, 0),
        Decimal128(38, 10), Decimal256(30, 3),
    ];
    let number = pick(random, &numbers);
    let item = Arc::new(Field::new("item", number.clone(), random.random()));
    let data_type = match random.random_range(0..10) {
        0..3 => number,
        3..6 => pick(
            random,
            &[Utf8, Utf8, LargeUtf8, Utf8View, Utf8View, Binary, LargeBinary, BinaryView],
        ),
        6 => pick(
            random,
            &[Boolean, Boolean, FixedSizeBinary(1), FixedSizeBinary(3), FixedSizeBinary(19)],
        ),
        7 => Dictionary(
            pick(random, &[Int16, Int32, UInt32]).into(),
            pick(random, &[Utf8, LargeUtf8, Binary]).into(),
        ),
        8 => pick(random, &[List(item.clone()), List(item.clone()), LargeList(item)]),
        _ => FixedSizeList(item, pick(random, &[1, 3, 40])),
    };
    Field::new("", data_type, random.random_bool(0.75))
}

/// Nulls that are absent, rare, frequent, in runs or everywhere.
fn nulls(random: &mut Random, field: &Field, rows: usize) -> Option<NullBuffer> {
    let (share, change) =
        pick(random, &[(0.0, 1.0), (0.02, 1.0), (0.5, 1.0), (0.4, 0.02), (0.5, 0.001), (1.0, 1.0)]);
    let mut is_valid = !random.random_bool(share);
    let mut next = |_| {
        if random.random_bool(change) {
            is_valid = !random.random_bool(share);
        }
        is_valid
    };
    field.is_nullable().then(|| (0..rows).map(&mut next).collect())
}

fn values(random: &mut Random, field: &Field, rows: usize) -> ArrayRef {
    let nulls = nulls(random, field, rows);
    let mut lens = || {
        let longest = pick(random, &[0, 2, 9, 30]);
        let len = |row| match nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            true => 0,
            false if random.random_bool(0.0005) => 5000,
            false => random.random_range(0..=longest),
        };
        (0..rows).map(len).collect::<Vec<usize>>()
    };
    match field.data_type() {
        DataType::List(item) => {
            let lens = lens();
            let items = values(random, item, lens.iter().sum());
            Arc::new(ListArray::new(item.clone(), OffsetBuffer::from_lengths(lens), items, nulls))
        }
        DataType::LargeList(item) => {
            let lens = lens();
            let items = values(random, item, lens.iter().sum());
            Arc::new(LargeListArray::new(
                item.clone(),
                OffsetBuffer::from_lengths(lens),
                items,
                nulls,
            ))
        }
        DataType::FixedSizeList(item, len) => {
            let items = values(random, item, rows * *len as usize);
            Arc::new(FixedSizeListArray::new(item.clone(), *len, items, nulls))
        }
        data_type => {
            // Few distinct values and runs give short keys, both kinds of run, and copies in Snappy.
            let count = pick(random, &[1, 2, 7, 300, rows.max(1), rows.max(1)]);
            let distinct = distinct_values(random, data_type, count);
            let (change, is_in_order) =
                (pick(random, &[1.0, 1.0, 0.3, 0.01]), random.random_bool(0.4));
            let mut index = 0;
            let mut next = |_| {
                if random.random_bool(change) {
                    index = if is_in_order {
                        (index + 1) % count
                    } else {
                        random.random_range(0..count)
                    };
                }
                index as u32
            };
            take(&distinct, &UInt32Array::new((0..rows).map(&mut next).collect(), nulls), None)
                .unwrap()
        }
    }
}

fn distinct_values(random: &mut Random, data_type: &DataType, count: usize) -> ArrayRef {
    use DataType::*;
    let step = pick(random, &[1, 50, 100_000]);
    let array: ArrayRef = match data_type {
        Int32 | Int64 if random.random() => {
            let numbers = (0..count as i32)
                .map(|it| it.wrapping_mul(step) / 2 - random.random_range(0..step));
            let numbers = Int32Array::from_iter_values(numbers);
            Arc::new(Int64Array::from_unary(&numbers, i64::from))
        }
        Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView | Dictionary(..) => {
            text(random, count)
        }
        _ => return column(random, &Field::new("", data_type.clone(), false), count),
    };
    match data_type {
        Dictionary(_, values) => cast(&cast(&array, values).unwrap(), data_type).unwrap(),
        _ => cast(&array, data_type).unwrap(),
    }
}

/// Strings on both sides of a view's length, a few long ones, and sorted ones that share their starts.
fn text(random: &mut Random, count: usize) -> ArrayRef {
    let words =
        ["a", "be", "the ", "quick ", "näme", "€", "😀", "https://example.org/", "0123456789ab"];
    let most = pick(random, &[1, 3, 12]);
    let mut strings: Vec<String> = (0..count)
        .map(|_| {
            let len = if random.random_bool(0.002) { 3000 } else { random.random_range(0..=most) };
            (0..len).map(|_| pick(random, &words)).collect()
        })
        .collect();
    if random.random() {
        strings.sort();
    }
    Arc::new(StringArray::from(strings))
}

/// Writes a table with random encodings, and sizes of pages and row groups.
pub(crate) fn random_encoding(
    random: &mut Random,
    table: &RecordBatch,
    codec: Compression,
) -> Vec<u8> {
    use Encoding::*;
    let rows = table.num_rows();
    let page_rows = pick(random, &[rows / 40 + 1, rows / 3 + 1, rows]);
    let mut properties = WriterProperties::builder()
        .set_compression(codec)
        .set_writer_version(pick(random, &[WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0]))
        .set_max_row_group_row_count(Some(pick(random, &[rows / 5 + 1, rows / 2 + 1, rows, rows])))
        .set_data_page_row_count_limit(page_rows)
        .set_write_batch_size(page_rows.min(pick(random, &[37, 1024])));
    let schema = ArrowSchemaConverter::new().convert(table.schema_ref()).unwrap();
    for (leaf, field) in schema.columns().iter().zip(table.schema_ref().fields()) {
        let encodings: &[_] = match leaf.physical_type() {
            Type::BOOLEAN => &[PLAIN, RLE],
            Type::INT32 | Type::INT64 => &[PLAIN, DELTA_BINARY_PACKED, BYTE_STREAM_SPLIT],
            Type::BYTE_ARRAY => &[PLAIN, DELTA_LENGTH_BYTE_ARRAY, DELTA_BYTE_ARRAY],
            _ => &[PLAIN, BYTE_STREAM_SPLIT],
        };
        let is_category = matches!(field.data_type(), DataType::Dictionary(..));
        // A chunk leaves a small dictionary midway.
        let dictionary_bytes = if is_category { 1 << 30 } else { pick(random, &[200, 1 << 20]) };
        properties = properties
            .set_column_encoding(leaf.path().clone(), pick(random, encodings))
            .set_column_dictionary_enabled(leaf.path().clone(), is_category || random.random())
            .set_column_dictionary_page_size_limit(leaf.path().clone(), dictionary_bytes);
    }
    write(table, properties.build())
}

pub(crate) fn write(table: &RecordBatch, properties: WriterProperties) -> Vec<u8> {
    let mut writer = ArrowWriter::try_new(Vec::new(), table.schema(), Some(properties)).unwrap();
    writer.write(table).unwrap();
    writer.into_inner().unwrap()
}
