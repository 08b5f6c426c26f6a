//! Snappy streams with every kind of element, which no one compressor writes.

use parquet::basic::{Compression, Encoding};
use parquet::column::page::CompressedPage;
use pinframe::arrow_array::cast::AsArray;
use pinframe::arrow_array::types::Int32Type;
use pinframe::{Error, FileFault, Loader};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::{Way, load, on_device};
use crate::lingering::with_device;
use crate::parquet::{Handmade, data_page, varint};
use crate::support::rig::standard;
use crate::support::seeds::{Random, for_each_seed};

/// Returns elements that come to `len` bytes, and those bytes.
fn random_elements(random: &mut Random, len: usize) -> (Vec<u8>, Vec<u8>) {
    let literal_share = *[0.01, 0.3, 0.9].choose(random).unwrap();
    let longest_literal = *[1, 8, 70, 3000, 100_000].choose(random).unwrap();
    let shortest_copy = *[1, 1, 64].choose(random).unwrap();
    let furthest = *[1, 8, 3000, usize::MAX].choose(random).unwrap();
    let (mut elements, mut bytes) = (Vec::new(), Vec::new());
    while bytes.len() < len {
        let left = len - bytes.len();
        if bytes.is_empty() || random.random_bool(literal_share) {
            let count: usize = random.random_range(1..=left.min(longest_literal));
            let width = random.random_range(((count - 1).max(1).ilog2() as usize / 8 + 1)..=4);
            if count <= 60 && random.random_bool(0.9) {
                elements.push((count as u8 - 1) << 2);
            } else {
                elements.push((59 + width as u8) << 2);
                elements.extend(&(count - 1).to_le_bytes()[..width]);
            }
            bytes.extend((0..count).map(|_| random.random::<u8>()));
            elements.extend(&bytes[bytes.len() - count..]);
            continue;
        }
        let count = left.min(random.random_range(shortest_copy..=64));
        let offset = random.random_range(1..=bytes.len().min(furthest));
        if (4..12).contains(&count) && offset < 2048 {
            elements.extend([(offset >> 8 << 5 | (count - 4) << 2 | 1) as u8, offset as u8]);
        } else {
            let (kind, width) =
                if offset < 1 << 16 && random.random_bool(0.9) { (2, 2) } else { (3, 4) };
            elements.push((count as u8 - 1) << 2 | kind);
            elements.extend(&offset.to_le_bytes()[..width]);
        }
        for _ in 0..count {
            bytes.push(bytes[bytes.len() - offset]);
        }
    }
    (elements, bytes)
}

/// A file of Int32 values whose one page is these elements, and claims `len` bytes.
fn file_of(elements: &[u8], len: usize) -> Vec<u8> {
    let page = data_page(len / 4, Encoding::PLAIN, [&varint(len), elements].concat())
        .compressed_page()
        .clone();
    let file = Handmade::new("required int32 x;", len / 4, vec![CompressedPage::new(page, len)]);
    file.with_codec(Compression::SNAPPY).bytes()
}

#[test]
fn random_streams_give_their_bytes() {
    with_device(standard(), |device, _| {
        for_each_seed(100, |random| {
            let most = *[20, 3000, 60_000].choose(random).unwrap();
            let len = 4 * random.random_range(1..most);
            let (elements, bytes) = random_elements(random, len);
            let (loaded, way) = load(device, Loader::bytes(file_of(&elements, len)), &on_device());
            assert!(
                **loaded.unwrap().column(0).as_primitive::<Int32Type>().values().inner() == *bytes
            );
            assert_eq!(way, Way::Device);
        });
    });
}

#[test]
fn streams_that_reach_outside_their_page_are_corrupt() {
    let literal = [&[3 << 2][..], b"abcd"].concat();
    let long_literal = [&[61 << 2, 0x87, 0x13][..], &[7; 5000]].concat();
    let cases: [(&[&[u8]], usize); _] = [
        (&[&literal, &[1, 5]], 8),
        (&[&literal, &[1, 0]], 8),
        (&[&literal, &[3 << 2 | 3, 0xff, 0xff, 0xff, 0xff]], 8),
        (&[&literal, &[1 << 2 | 1, 4]], 8),
        (&[&literal, &[1]], 8),
        (&[&literal], 8),
        (&[&literal, &literal], 4),
        (&[&[63 << 2, 0xff, 0xff, 0xff, 0xff], &literal], 4),
        (&[&long_literal], 4996),
        (&[&long_literal[..4000]], 5000),
    ];
    with_device(standard(), |device, _| {
        for (index, (elements, len)) in cases.into_iter().enumerate() {
            let (outcome, _) =
                load(device, Loader::bytes(file_of(&elements.concat(), len)), &on_device());
            assert!(
                matches!(outcome, Err(Error::BadFile { fault: FileFault::Corrupt, .. })),
                "{index}: {outcome:?}"
            );
        }
        assert_eq!(
            load(device, Loader::bytes(file_of(&long_literal, 5000)), &on_device()).1,
            Way::Device
        );
    });
}
