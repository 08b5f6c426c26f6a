//! A huge number in the place of each count and length, in small files of each layout and filter.

use std::ops::Range;
use std::path::Path;

use pinframe::{Error, FileFault, Loader};
use rust_hdf5::LibverBound::{Earliest, V110};
use rust_hdf5::format::checksum::checksum_metadata;
use rust_hdf5::{
    BloscCompressor, BloscShuffle, DatatypeMessage, FilterPipeline, H5File, LibverBound, ScaleType,
};

use super::refusal_of;
use super::writers::{add_records, counting, hdf5_of, npz};
use crate::files::{file, npy, overwritten};
use crate::heap::{allocated_by, alone};
use crate::support::MIB;

/// The first is the largest count. The second makes any field huge whose top byte it lands on.
const HUGE: [&[u8]; 2] = [&[0xff; 4], &[0x7f]];

/// What any load may take, whatever its file says.
const ALLOWANCE: usize = 32 * MIB;

/// Damages each byte near one that is not zero, as a file's free space is.
fn damage_everywhere(bytes: &[u8]) {
    let (path, checksummed) = (file(bytes), checksummed_blocks(bytes));
    read(&path).unwrap();
    let mut refusals = 0;
    for (offset, mut damaged) in overwritten(bytes, &HUGE, 1) {
        if bytes[offset.saturating_sub(7)..=offset].iter().all(|&byte| byte == 0) {
            continue;
        }
        for block in &checksummed {
            let checksum = checksum_metadata(&damaged[block.clone()]);
            damaged[block.end..][..4].copy_from_slice(&checksum.to_le_bytes());
        }
        std::fs::write(&path, damaged).unwrap();
        let (outcome, cost) = allocated_by(|| read(&path));
        assert!(matches!(outcome, Ok(()) | Err(Error::BadFile { .. })), "{offset}: {outcome:?}");
        let is_bounded = cost.peak < ALLOWANCE || cost.peak < ALLOWANCE + declared_bytes(&path);
        assert!(is_bounded, "{offset}: {cost:?}, {outcome:?}");
        refusals += usize::from(outcome.is_err());
    }
    assert!(refusals > 0);
}

fn read(path: &Path) -> Result<(), Error> {
    let dataset = Loader::file(path).dataset("/").rows(1..12).open()?;
    // With a larger shape, a chunked dataset is still sound: the rest of it was never written.
    if dataset.least_bytes() > MIB {
        return Ok(());
    }
    dataset.read().try_for_each(|batch| batch.map(drop))
}

/// HDF5's newer blocks end in a checksum, which would keep damage from reaching their parsers.
fn checksummed_blocks(bytes: &[u8]) -> Vec<Range<usize>> {
    let starts = (0..bytes.len() - 4)
        .filter(|&at| at == 0 || bytes[at..at + 4].iter().all(u8::is_ascii_uppercase));
    let block_at = |start: usize| {
        let mut blocks = (start + 8..bytes.len() - 3).take(2048).map(|end| start..end);
        blocks
            .find(|it| bytes[it.end..][..4] == checksum_metadata(&bytes[it.clone()]).to_le_bytes())
    };
    starts.filter_map(block_at).collect()
}

/// Damage can leave a sound description of large chunks or elements, which a load may then allocate,
/// up to its limit of a quarter of the memory.
fn declared_bytes(path: &Path) -> usize {
    let h5 = H5File::open(path).expect("only HDF5 declares such sizes");
    let names = h5.root_group().link_names().unwrap();
    let sizes = names.iter().filter_map(|name| h5.dataset(name).ok()).map(|dataset| {
        let chunk = dataset.chunk_dims().into_iter().flatten();
        chunk.fold(dataset.element_size(), |all, len| all.saturating_mul(len as usize))
    });
    let memory = std::fs::read_to_string("/proc/meminfo").unwrap();
    let memory = 1024 * memory.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap();
    3 * sizes.max().unwrap().min(memory / 4)
}

fn add_numbers(h5: &H5File, name: &str, filters: FilterPipeline, most: [Option<u64>; 2]) {
    let dataset = h5.new_dataset::<i32>().shape([16, 4]).chunk(&[8, 4]).max_shape(&most);
    let values: Vec<i32> = (0..64).map(|index| index / 16).collect();
    dataset.filter_pipeline(filters).create(name).unwrap().write_raw(&values).unwrap();
}

#[test]
fn no_count_in_a_filter_is_allocated_unchecked() {
    let blosc = |codec| FilterPipeline::blosc(codec, 5, BloscShuffle::Byte).unwrap();
    let pipelines = [
        FilterPipeline::shuffle_deflate(1),
        FilterPipeline::zstd(1),
        FilterPipeline::lz4(),
        FilterPipeline::bshuf_lz4(),
        blosc(BloscCompressor::BloscLz),
        FilterPipeline::nbit(),
        FilterPipeline::scaleoffset(ScaleType::Int, 0).unwrap(),
    ];
    alone(|| {
        for filters in pipelines {
            damage_everywhere(&hdf5_of(V110, |h5| {
                add_numbers(h5, "x", filters, [Some(16), Some(4)]);
            }));
        }
    });
}

#[test]
fn no_count_in_an_index_of_chunks_is_allocated_unchecked() {
    alone(|| {
        for most in [[None, Some(4)], [None, None]] {
            let filters = FilterPipeline::deflate(1);
            damage_everywhere(&hdf5_of(V110, |h5| add_numbers(h5, "x", filters, most)));
        }
        for version in [Earliest, V110] {
            damage_everywhere(&hdf5_of(version, |h5| add_records(h5, "x", 16, Some(8))));
        }
    });
}

#[test]
fn no_count_in_a_header_or_a_heap_is_allocated_unchecked() {
    let mixed = |version: LibverBound| {
        hdf5_of(version, |h5| {
            h5.write_vlen_strings("text", &["a", "", "näme"]).unwrap();
            let compact = h5.new_dataset::<u8>().shape([3]).compact().create("compact").unwrap();
            compact.write_raw(&[1_u8, 2, 3]).unwrap();
            add_records(h5, "records", 3, None);
            // Past eight, links and attributes move to heaps of their own.
            for index in 0..if version == Earliest { 1 } else { 9 } {
                h5.create_soft_link(&format!("l{index}"), "compact").unwrap();
                h5.set_attr_numeric(&format!("a{index}"), &1_u8).unwrap();
            }
        })
    };
    alone(|| {
        for version in [Earliest, V110] {
            damage_everywhere(&mixed(version));
        }
    });
}

#[test]
fn no_count_in_an_archive_is_allocated_unchecked() {
    let arrays = [("x", counting(4)), ("y", npy("'<U1'", true, "(4, 2)", &[0; 32]))];
    alone(|| {
        for is_compressed in [false, true] {
            damage_everywhere(&npz(&arrays, is_compressed));
        }
    });
}

#[test]
fn values_that_take_no_room_in_the_file_are_held_to_the_limit() {
    let empty_strings = npy("[('a', '|S0', (2000000000,))]", false, "(1, 2000000000)", &[]);
    let never_written = hdf5_of(Earliest, |h5| {
        let wide = DatatypeMessage::array(vec![1 << 20], DatatypeMessage::f64_type());
        let dataset = h5.new_dataset::<u8>().datatype(wide).shape([1, 1 << 30]);
        dataset.chunk(&[1, 1]).max_shape(&[None, None]).create("x").unwrap();
    });
    for bytes in [empty_strings, never_written] {
        assert_eq!(refusal_of(&bytes).0, FileFault::TooLarge);
    }
}

#[test]
fn many_references_to_one_long_string_are_held_to_the_limit() {
    const COUNT: usize = 500_000;
    let long = "x".repeat(8 * MIB);
    let mut strings = vec![""; COUNT];
    strings[0] = &long;
    let mut bytes = hdf5_of(Earliest, |h5| {
        h5.write_vlen_strings_nd("x", &strings, &[1, COUNT as u64]).unwrap();
    });
    let heaps = bytes.windows(4).enumerate().filter(|(_, it)| it == b"GCOL");
    let start_of =
        |(heap, _)| [&(long.len() as u32).to_le_bytes()[..], &(heap as u64).to_le_bytes()].concat();
    let starts: Vec<_> = heaps.map(start_of).collect();
    let first = bytes.windows(12).position(|it| starts.iter().any(|start| start == it)).unwrap();
    // Each claims that its string is empty.
    let reference = [&[0; 4], &bytes[first + 4..first + 16]].concat();
    bytes[first..][..16 * COUNT].copy_from_slice(&reference.repeat(COUNT));
    assert_eq!(refusal_of(&bytes).0, FileFault::TooLarge);
}
