//! Damaged pages. A twin that strays loses the device, as a kernel does under memcheck.

use std::ops::Range;
use std::sync::Arc;

use parquet::basic::{Compression, Encoding};
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::properties::WriterProperties;
use pinframe::arrow_array::{ArrayRef, StringArray, StringViewArray};
use pinframe::{Decoder, Device, Error, FileFault, Loader};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::parquet_files::{random_encoding, random_table, write};
use super::{Way, assert_same_as_host, assert_same_values, load, load_batches, on_device};
use crate::files::{parquet, parts, table};
use crate::lingering::with_device;
use crate::parquet::{Handmade, data_page, first_entry_repeated, length_prefixed, run};
use crate::support::oracle::assert_same_batch;
use crate::support::rig::standard;
use crate::support::samples::batch_of;
use crate::support::seeds::{Random, for_each_seed, on_failure};

/// Returns where each column chunk lies.
fn chunks_of(file: &[u8]) -> Vec<Range<usize>> {
    let end = file.len() - 8;
    let start = end - u32::from_le_bytes(file[end..][..4].try_into().unwrap()) as usize;
    let footer = ParquetMetaDataReader::decode_metadata(&file[start..end]).unwrap();
    let chunks =
        footer.row_groups().iter().flat_map(|group| group.columns()).map(|it| it.byte_range());
    chunks.map(|(start, len)| start as usize..(start + len) as usize).collect()
}

fn damaged(random: &mut Random, file: &[u8], chunks: &[Range<usize>]) -> Vec<u8> {
    let mut file = file.to_vec();
    let chunk = chunks.choose(random).unwrap();
    // A chunk's first page has its counts and widths near the start.
    let end = if random.random() { chunk.end } else { chunk.end.min(chunk.start + 80) };
    let start = random.random_range(chunk.start..end);
    let bytes = &mut file[start..chunk.end.min(start + random.random_range(1..6))];
    match random.random_range(0..4) {
        0 => bytes[0] ^= 1 << random.random_range(0..8),
        1 => bytes.fill(0xff),
        2 => bytes.fill(0),
        _ => random.fill(bytes),
    }
    file
}

#[track_caller]
fn assert_corrupt(device: &Device, file: Vec<u8>, words: &str) {
    match load(device, Loader::bytes(file), &on_device()).0 {
        Err(Error::BadFile { fault: FileFault::Corrupt, reason, .. }) => {
            assert!(reason.contains(words), "{reason}")
        }
        other => panic!("{other:?}"),
    }
}

/// The host's decoder refuses a few oddities that change no row, so the device may load what it does not.
#[test]
fn random_damage_gives_the_rows_of_the_host_or_a_bad_file() {
    with_device(standard(), |device, _| {
        let (mut loaded, mut refused, mut only_on_device) = (0, 0, 0);
        for_each_seed(60, |random| {
            let table = random_table(random, 2500);
            let codec = *[Compression::UNCOMPRESSED, Compression::SNAPPY].choose(random).unwrap();
            let file = random_encoding(random, &table, codec);
            let chunks = chunks_of(&file);
            for attempt in 0..12 {
                let _note = on_failure(format!("attempt {attempt}"));
                let file = damaged(random, &file, &chunks);
                let by_host =
                    load(device, Loader::bytes(file.clone()), &on_device().decoder(Decoder::Host))
                        .0;
                match (load(device, Loader::bytes(file), &on_device()).0, by_host) {
                    (Ok(table), Ok(expected)) => {
                        assert_same_batch(&table, &expected);
                        loaded += 1;
                    }
                    (Err(Error::BadFile { .. }), Err(Error::BadFile { .. })) => refused += 1,
                    (Ok(table), Err(Error::BadFile { reason, .. })) => {
                        assert_same_batch(&table, &table);
                        println!("only the device loads this: {reason}");
                        only_on_device += 1;
                    }
                    outcomes => panic!("{outcomes:?}"),
                }
            }
            assert_same_as_host(device, || Loader::bytes(file.clone()), &on_device(), Way::Device);
        });
        assert!(
            loaded > 0 && refused > 10 * only_on_device,
            "{loaded}, {refused}, {only_on_device}"
        );
    });
}

#[test]
fn text_that_is_no_utf8_is_corrupt_in_every_encoding() {
    const MARK: &str = "QRST";
    let strings = ["€ first", "second, QRST and longer", "QRST", "ä"];
    let arrays: [ArrayRef; 2] = [
        Arc::new(StringArray::from(strings.to_vec())),
        Arc::new(StringViewArray::from(strings.to_vec())),
    ];
    let wrong: [&[u8; 4]; 7] = [
        b"a\x80cd",
        b"ab\xc0\x80",
        b"a\xe0\x9f\xbf",
        b"a\xed\xa0\x80",
        b"\xf4\x90\x80\x80",
        b"\xf0\x8f\xbf\xbf",
        b"ab\xe2\x82",
    ];
    let encodings =
        [Encoding::PLAIN, Encoding::DELTA_LENGTH_BYTE_ARRAY, Encoding::DELTA_BYTE_ARRAY];
    with_device(standard(), |device, _| {
        for (array, encoding) in arrays.iter().flat_map(|it| {
            encodings.map(Some).into_iter().chain([None]).map(move |encoding| (it, encoding))
        }) {
            let properties = WriterProperties::builder().set_dictionary_enabled(encoding.is_none());
            let file = write(
                &batch_of([array.clone()]),
                properties.set_encoding(encoding.unwrap_or(Encoding::PLAIN)).build(),
            );
            let marks = file.windows(4).enumerate().filter(|(_, bytes)| *bytes == MARK.as_bytes());
            for (at, _) in marks.take(2) {
                let with = |bytes: &[u8; 4]| [&file[..at], bytes, &file[at + 4..]].concat();
                let _note = on_failure(format!("{encoding:?} to {} at {at}", array.data_type()));
                for bytes in wrong {
                    assert_corrupt(device, with(bytes), "");
                }
                for right in
                    [b"\xf4\x8f\xbf\xbf", b"a\xed\x9f\xbf", b"a\xe0\xa0\x80", b"ab\xc2\x80"]
                {
                    assert_same_as_host(
                        device,
                        || Loader::bytes(with(right)),
                        &on_device(),
                        Way::Device,
                    );
                }
            }
        }
    });
}

#[test]
fn keys_levels_and_lengths_past_their_limits_are_corrupt() {
    let with_keys = |keys: Vec<u8>| {
        let mut pages = first_entry_repeated(&[b"a", b"b"], 4);
        pages[1] = data_page(4, Encoding::RLE_DICTIONARY, keys);
        Handmade::new("required binary x;", 4, pages).bytes()
    };
    let plain = |fields, bytes| {
        Handmade::new(fields, 4, vec![data_page(4, Encoding::PLAIN, bytes)]).bytes()
    };
    with_device(standard(), |device, _| {
        assert_same_as_host(
            device,
            || Loader::bytes(with_keys([vec![8], run(1, 4)].concat())),
            &on_device(),
            Way::Device,
        );
        for file in [
            with_keys([vec![8], run(2, 4)].concat()),
            with_keys([vec![8], run(1, 3)].concat()),
            with_keys([vec![33], run(1, 4), vec![0; 4]].concat()),
            plain("required int64 x;", vec![0; 31]),
            plain("required binary x;", [vec![0; 12], vec![1, 0, 0, 0]].concat()),
            plain("optional int32 x;", [length_prefixed(&run(1, 3)), vec![0; 16]].concat()),
            plain("optional int32 x;", vec![0xff; 20]),
        ] {
            assert_corrupt(device, file, "");
        }
    });
}

#[test]
fn the_batches_before_a_damaged_page_are_handed_out() {
    let source = table(4000);
    let mut file = parquet(&parts(&source, 1000));
    let text_of_last_group = chunks_of(&file).pop().unwrap();
    let first_umlaut =
        text_of_last_group.into_iter().find(|&at| file[at..].starts_with("nä".as_bytes()));
    file[first_umlaut.unwrap() + 2] = b'!';
    with_device(standard(), |device, _| {
        let options = on_device().batch_bytes(10_000);
        let mut batches: Vec<_> = device
            .load_batches(Loader::bytes(file.clone()).open().unwrap(), &options)
            .unwrap()
            .collect();
        assert!(matches!(
            batches.pop(),
            Some(Err(Error::BadFile { fault: FileFault::Corrupt, .. }))
        ));
        let batches: Vec<_> =
            batches.into_iter().map(|it| device.download(&it.unwrap()).unwrap()).collect();
        assert_same_values(&batches, &source.slice(0, 3000));
        assert_eq!(
            load_batches(device, Loader::bytes(file.clone()).rows(..3000), &options).1,
            Way::Device
        );
    });
}
