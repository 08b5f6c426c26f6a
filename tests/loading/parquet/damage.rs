//! Counts and lengths that claim more than a file has.

use std::io::Write;
use std::sync::Arc;

use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding};
use parquet::column::page::CompressedPage;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader, ParquetMetaDataWriter};
use parquet::file::properties::{WriterProperties, WriterVersion};
use pinframe::FileFault;
use pinframe::arrow_array::types::{Int8Type, Int32Type};
use pinframe::arrow_array::{
    ArrayRef, BooleanArray, DictionaryArray, FixedSizeBinaryArray, FixedSizeListArray, Int64Array,
    ListArray, StringArray, StringViewArray,
};
use pinframe::arrow_schema::DataType;

use super::{Handmade, count_rows, data_page, first_entry_repeated, length_prefixed, run, varint};
use crate::files::overwritten;
use crate::heap::{allocated_by, alone};
use crate::support::MIB;
use crate::support::samples::batch_of;

const WORDS: [Option<&str>; 4] = [Some("abcd"), None, Some("abxy"), Some("abcd")];

/// Varints for about 2^30 and 2^35, and an integer of four bytes.
const HUGE: [&[u8]; 3] = [b"\xfe\xff\xff\xff\x03", b"\xff\xff\xff\xff\xff", b"\xff\xff\xff\x7f"];

fn write(
    array: ArrayRef,
    encoding: Option<Encoding>,
    version: WriterVersion,
    codec: Compression,
) -> Vec<u8> {
    let mut properties =
        WriterProperties::builder().set_writer_version(version).set_compression(codec);
    if let Some(encoding) = encoding {
        properties = properties.set_dictionary_enabled(false).set_encoding(encoding);
    }
    let batch = batch_of([array]);
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

fn text() -> ArrayRef {
    Arc::new(StringArray::from_iter(WORDS))
}

fn fixed_binary() -> ArrayRef {
    Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(WORDS.into_iter(), 4).unwrap())
}

fn lists() -> [ArrayRef; 2] {
    let rows = || [Some([Some(1), None]), None, Some([Some(2), Some(3)])];
    [
        Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(rows())),
        Arc::new(FixedSizeListArray::from_iter_primitive::<Int32Type, _, _>(rows(), 2)),
    ]
}

fn footer_start(file: &[u8]) -> usize {
    let end = file.len() - 8;
    end - u32::from_le_bytes(file[end..][..4].try_into().unwrap()) as usize
}

fn with_footer(start: &[u8], footer: &[u8]) -> Vec<u8> {
    [start, footer, &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat()
}

/// Puts a varint of five bytes in place of one byte. Unlike overwriting, this keeps the fields after it.
fn spliced(bytes: &[u8], offset: usize) -> Vec<u8> {
    [&bytes[..offset], HUGE[0], &bytes[offset + 1..]].concat()
}

/// Gives the file's rows or its fault. It must not have taken much memory to tell.
#[track_caller]
fn read_in_little_memory(file: &[u8], what: impl Fn() -> String) -> Result<usize, FileFault> {
    let (outcome, allocated) = allocated_by(|| count_rows(file));
    assert!(allocated.peak < 24 * MIB, "{} took {allocated:?}", what());
    outcome
}

/// Damages each byte of the pages of a file with one chunk.
fn damage_pages(file: &[u8], name: &str) {
    assert!(count_rows(file).is_ok(), "{name}");
    let footer = ParquetMetaDataReader::decode_metadata(&file[footer_start(file)..]).unwrap();
    let (group, chunk) = (footer.row_group(0), footer.row_group(0).column(0));
    let (pages, rest) = file.split_at(4 + chunk.compressed_size() as usize);

    let longer =
        chunk.clone().into_builder().set_total_compressed_size(chunk.compressed_size() + 4);
    let group = group.clone().into_builder().set_column_metadata(vec![longer.build().unwrap()]);
    let footer = ParquetMetaData::new(footer.file_metadata().clone(), vec![group.build().unwrap()]);
    let mut after_splice = Vec::new();
    ParquetMetaDataWriter::new(&mut after_splice, &footer).finish().unwrap();

    let overwrites = overwritten(pages, &HUGE, 1).map(|(at, pages)| (at, [&pages, rest].concat()));
    let splices =
        (0..pages.len()).map(|at| (at, [spliced(pages, at), after_splice.clone()].concat()));
    let mut refusals = 0;
    for (offset, damaged) in overwrites.chain(splices).filter(|&(offset, _)| offset >= 4) {
        let outcome = read_in_little_memory(&damaged, || format!("byte {offset} of {name}"));
        refusals += usize::from(outcome.is_err());
    }
    assert!(refusals > pages.len(), "{name}");
}

#[test]
fn no_count_in_a_page_of_any_encoding_is_allocated_unchecked() {
    use Encoding::*;
    alone(|| {
        let of_text = &[PLAIN, DELTA_LENGTH_BYTE_ARRAY, DELTA_BYTE_ARRAY][..];
        let [list, _] = lists();
        let cases: [(ArrayRef, &[Encoding]); _] = [
            (text(), of_text),
            (Arc::new(StringViewArray::from_iter(WORDS)), of_text),
            (Arc::new(DictionaryArray::<Int8Type>::from_iter(WORDS)), &[DELTA_BYTE_ARRAY]),
            (fixed_binary(), &[PLAIN, DELTA_BYTE_ARRAY, BYTE_STREAM_SPLIT]),
            (Arc::new(Int64Array::from(vec![1, 9, 4])), &[DELTA_BINARY_PACKED, BYTE_STREAM_SPLIT]),
            (Arc::new(BooleanArray::from(vec![Some(true), None])), &[RLE]),
            (list, &[PLAIN, DELTA_BINARY_PACKED]),
        ];
        for (array, encodings) in cases {
            for encoding in encodings.iter().copied().map(Some).chain([None]) {
                for version in [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0] {
                    let file = write(array.clone(), encoding, version, Compression::UNCOMPRESSED);
                    damage_pages(
                        &file,
                        &format!("{} in {encoding:?}, {version:?}", array.data_type()),
                    );
                }
            }
        }
    });
}

#[test]
fn no_size_of_a_compressed_page_is_allocated_unchecked() {
    use Compression::*;
    alone(|| {
        let leveled =
            [GZIP(Default::default()), BROTLI(Default::default()), ZSTD(Default::default())];
        for codec in [SNAPPY, LZ4, LZ4_RAW].into_iter().chain(leveled) {
            let file = write(text(), Some(Encoding::PLAIN), WriterVersion::PARQUET_1_0, codec);
            damage_pages(&file, &codec.to_string());
        }
    });
}

#[test]
fn no_count_in_a_footer_is_allocated_unchecked() {
    alone(|| {
        let [_, fixed_list] = lists();
        for (array, encoding) in
            [(fixed_binary(), Some(Encoding::DELTA_BYTE_ARRAY)), (text(), None), (fixed_list, None)]
        {
            let file =
                write(array, encoding, WriterVersion::PARQUET_1_0, Compression::UNCOMPRESSED);
            let (start, footer) = file[..file.len() - 8].split_at(footer_start(&file));
            // The slashes are bytes of all ones in the Arrow schema, which is in Base64.
            let overwrites = overwritten(&file, &[HUGE[0], HUGE[2], b"////"], 1);
            let splices = (0..footer.len())
                .map(|at| (start.len() + at, with_footer(start, &spliced(footer, at))));
            let mut refusals = 0;
            for (offset, damaged) in overwrites.chain(splices).filter(|it| it.0 >= start.len()) {
                let outcome = read_in_little_memory(&damaged, || format!("byte {offset}"));
                refusals += usize::from(outcome.is_err());
            }
            assert!(refusals > 100);
        }
    });
}

#[test]
fn five_ff_bytes_on_the_count_of_delta_lengths_are_corrupt() {
    alone(|| {
        let encoding = Some(Encoding::DELTA_LENGTH_BYTE_ARRAY);
        let mut file =
            write(text(), encoding, WriterVersion::PARQUET_1_0, Compression::UNCOMPRESSED);
        // Blocks have 128 values in 4 miniblocks, and there are 3 values.
        let header = file.windows(4).position(|bytes| bytes == [0x80, 1, 4, 3]).unwrap();
        file[header + 3..][..5].fill(0xff);
        assert_eq!(read_in_little_memory(&file, String::new), Err(FileFault::Corrupt));
    });
}

#[test]
fn a_page_is_not_decompressed_past_its_size() {
    alone(|| {
        let zeros = vec![0; 64 * MIB];
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&zeros[..MIB]).unwrap();
        let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
        lz4.write_all(&zeros).unwrap();
        let mut brotli = brotli::CompressorWriter::new(Vec::new(), 4096, 0, 20);
        brotli.write_all(&zeros).unwrap();
        for (codec, compressed) in [
            (Compression::GZIP(Default::default()), gzip.finish().unwrap().repeat(64)),
            (Compression::LZ4, lz4.finish().unwrap()),
            (Compression::BROTLI(Default::default()), brotli.into_inner()),
        ] {
            let page = data_page(1, Encoding::PLAIN, compressed).compressed_page().clone();
            let pages = vec![CompressedPage::new(page, 4)];
            let file = Handmade { codec, ..Handmade::new("required int32 x;", 1, pages) }.bytes();
            assert_eq!(read_in_little_memory(&file, || codec.to_string()), Err(FileFault::Corrupt));
        }
    });
}

/// Each of these is consistent, and stands for terabytes in one batch.
#[test]
fn a_small_file_of_huge_values_is_too_large() {
    const ROWS: usize = 1 << 17;
    alone(|| {
        let list = "required group x (LIST) { repeated binary item; }";
        let long = vec![b'a'; 2 * MIB];
        let mut keys = first_entry_repeated(&[&long], 0);
        let levels = |values| {
            let repetition = length_prefixed(&[run(0, 1), run(1, values - 1)].concat());
            [repetition, length_prefixed(&run(1, values))].concat()
        };
        let page = [levels(ROWS << 4), vec![8], run(0, ROWS << 4)].concat();
        keys[1] = data_page(ROWS << 4, Encoding::RLE_DICTIONARY, page);
        let mut in_a_list = Handmade::new(list, 1, keys);
        // Without the encodings in the footer, only the pages tell the size.
        in_a_list.hides_encodings = true;

        // Each value has all of the one before, and one more byte.
        let count = 2 * MIB;
        let deltas = |first: u8, delta: u8| {
            [varint(count), vec![1], varint(count), vec![first << 1, delta << 1, 0]].concat()
        };
        let page = [levels(count), deltas(0, 1), deltas(1, 0), long.clone()].concat();
        let prefixes =
            Handmade::new(list, 1, vec![data_page(count, Encoding::DELTA_BYTE_ARRAY, page)]);

        let nested = "required group x (LIST) { repeated group list {
            optional group item (LIST) { repeated group list { required int64 item; } }
        } }";
        let huge = DataType::new_fixed_size_list(DataType::Int64, i32::MAX, false);
        let null_lists =
            Handmade::new(nested, 1, vec![data_page(ROWS, Encoding::PLAIN, levels(ROWS))])
                .with_arrow_type(DataType::new_list(huge, true));

        for (name, file) in
            [("keys", in_a_list), ("prefixes", prefixes), ("null lists", null_lists)]
        {
            assert_eq!(
                read_in_little_memory(&file.bytes(), || name.into()),
                Err(FileFault::TooLarge),
                "{name}"
            );
        }
    });
}

#[test]
fn a_very_deep_schema_is_refused_without_recursion() {
    const DEPTH: usize = 2_000_000;
    alone(|| {
        // Each is a required group named `a` with one child, and the last is a required INT32.
        let groups = b"\x35\x00\x18\x01a\x15\x02\x00".repeat(DEPTH);
        let nodes =
            [b"\xfc", &*varint(DEPTH + 1), &groups, b"\x15\x02\x25\x00\x18\x01a\x00"].concat();
        let footer = [b"\x15\x02\x19", &*nodes, b"\x16\x00\x19\x0c\x00"].concat();
        assert_eq!(count_rows(&with_footer(b"PAR1", &footer)), Err(FileFault::Unsupported));

        // The crate would read the schema's field as a list even where it is marked as an integer.
        let disguised = [b"\x15\x02\x15", &footer[3..]].concat();
        assert_eq!(count_rows(&with_footer(b"PAR1", &disguised)), Err(FileFault::Corrupt));

        let unknown_structs = [vec![0xfc; DEPTH], vec![0; DEPTH + 1]].concat();
        assert_eq!(count_rows(&with_footer(b"PAR1", &unknown_structs)), Err(FileFault::Corrupt));
    });
}
