//! Holds every instruction set, and the kernels of the device under test, to the portable codecs.

use std::collections::BTreeSet;
use std::{env, iter, slice, thread};

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::host::Isa;
use super::*;
use crate::completion::Fence;
use crate::driver::{self, DeviceSelector, Direction, Span, Stream};
use crate::error::Error;
use crate::system::{Mapping, Stores};

const UNWRITTEN: u8 = 0xEE;

fn block_of<const N: usize>(mut row: impl FnMut(usize) -> [u8; N]) -> Block {
    let mut block = [0; BLOCK];
    for (index, to) in block.as_chunks_mut().0.iter_mut().enumerate() {
        *to = row(index);
    }
    block
}

fn word_bytes(shape: Shape) -> usize {
    match shape {
        Shape::Words16 => 2,
        Shape::Words32 | Shape::Floats32 | Shape::Offsets32 => 4,
        _ => 8,
    }
}

/// Ranges at the edge of each width, around zero and around where either sign wraps.
fn ranges(random: &mut SmallRng, shape: Shape) -> Block {
    let bytes = word_bytes(shape);
    let is_summed = random.random_ratio(1, 3);
    let planes = *[1, 1, 2, 4].choose(random).unwrap();
    let mut plane = || {
        let bits = *[0, 0, 1, 8, 8, 16, 32, 63].choose(random).unwrap();
        let range = (1_u64 << bits) - random.random_range(0..2);
        let middle = *[0, 1 << (8 * bytes - 1), random.random()].choose(random).unwrap();
        (u64::wrapping_sub(middle, range / 2), range)
    };
    let planes = (0..planes).map(|_| plane()).collect::<Vec<_>>();
    let mut sum = 0_u64;
    let mut block = [0; BLOCK];
    for (word, &(low, range)) in block.chunks_mut(bytes).zip(planes.iter().cycle()) {
        let distance = *[0, range, random.random_range(0..=range)].choose(random).unwrap();
        sum = low.wrapping_add(distance).wrapping_add(if is_summed { sum } else { 0 });
        word.copy_from_slice(&sum.to_le_bytes()[..bytes]);
    }
    block
}

fn floats(random: &mut SmallRng, shape: Shape) -> Block {
    let limit = if shape == Shape::Floats32 { 2_f64.powi(22) } else { 2_f64.powi(51) };
    let middle = *[0.0, 1e6, limit - 101.0, limit, 101.0 - limit, -limit].choose(random).unwrap();
    let odd = [-0.0, 0.5, f64::INFINITY, 5e-324, 1e-40, 3.0 * limit, -3.0 * limit, 1.0];
    let odd = *odd.choose(random).unwrap();
    let odd_row = random.random_range(0..3000);
    let is_constant = random.random_ratio(1, 4);
    let nan = random.random_ratio(1, 5);
    let payload = random.random::<u64>() | 1;
    let mut value = |row| {
        if row == odd_row || is_constant {
            (odd, nan)
        } else {
            (middle + f64::from(random.random_range(-100..=100)), false)
        }
    };
    match shape {
        Shape::Floats32 => block_of(|row| match value(row) {
            (_, true) => (payload as u32 | 0x7F80_0000).to_le_bytes(),
            (value, _) => (value as f32).to_le_bytes(),
        }),
        _ => block_of(|row| match value(row) {
            (_, true) => (payload | 0x7FF << 52).to_le_bytes(),
            (value, _) => value.to_le_bytes(),
        }),
    }
}

/// Rows drawn from this many strings, whose long ones follow each other but for a few jumps.
fn views(random: &mut SmallRng, distinct: usize, longest: u32, jumps: f64) -> Block {
    let mut string = |_| {
        let len = random.random_range(0..=longest);
        let text = random.random::<u128>() & ((1 << (8 * len.min(12))) - 1);
        text << 32 | u128::from(len)
    };
    let strings = (0..distinct).map(&mut string).collect::<Vec<_>>();
    let mut end = 0_u64;
    block_of(|row| {
        let view = *strings.get(row).unwrap_or_else(|| strings.choose(random).unwrap());
        if view as u32 <= 12 {
            return view.to_le_bytes();
        }
        let place = if random.random_bool(jumps) { random.random() } else { end };
        end = place.wrapping_add((view as u64) << 32);
        (u128::from(place) << 64 | u128::from(view as u64)).to_le_bytes()
    })
}

fn any_views(random: &mut SmallRng) -> Block {
    let distinct = *[1, 2, 7, 63, 64, 65, 512].choose(random).unwrap();
    let longest = *[0, 4, 12, 13, 40, 32_767, 33_000, u32::MAX].choose(random).unwrap();
    let jumps = *[0.0, 0.0, 0.01, 1.0].choose(random).unwrap();
    views(random, distinct, longest, jumps)
}

/// Mostly what the shape expects, some of it with a spot of garbage, as under a null.
fn blocks_for(shape: Shape) -> Vec<Block> {
    let seed = env::var("PINFRAME_TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let random = &mut SmallRng::seed_from_u64(seed);
    let block = |_| {
        let mut block = match (shape, random.random_range(0..10)) {
            (_, 0) => block_of(|_| random.random::<[u8; 8]>()),
            (Shape::Views, 2..) | (_, 1) => any_views(random),
            (Shape::Floats32 | Shape::Floats64, 4..) => floats(random, shape),
            _ => ranges(random, shape),
        };
        if random.random_ratio(1, 6) {
            let spots = [0, BLOCK - 1, random.random_range(0..BLOCK)];
            block[*spots.choose(random).unwrap()] = random.random();
        }
        block
    };
    (0..400).map(block).collect()
}

/// Aligned memory that starts out unwritten.
struct AlignedPages(Mapping);

impl AlignedPages {
    fn new(len: usize) -> Self {
        let mut pages = Self(Mapping::new(len).unwrap());
        pages.bytes().fill(UNWRITTEN);
        pages
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this value's own.
        unsafe { slice::from_raw_parts_mut(self.0.address() as *mut u8, self.0.len()) }
    }
}

fn portable_cells(shape: Shape, blocks: &[Block]) -> (Vec<u8>, usize) {
    let mut cells = vec![UNWRITTEN; blocks.len() * CELL];
    let sent = Isa::PORTABLE.pack(shape, &blocks, &mut cells, Stores::Cached);
    (cells, sent)
}

fn headers(cells: &[u8]) -> impl Iterator<Item = Header> {
    cells.as_chunks().0.iter().map(|cell| split_cell(cell).0)
}

#[track_caller]
fn assert_same(actual: &[u8], expected: &[u8], each: usize, what: impl std::fmt::Debug) {
    assert!(actual.len() >= expected.len());
    if let Some(at) = actual.iter().zip(expected).position(|(a, b)| a != b) {
        panic!("{what:?}: byte {} of block {} differs", at % each, at / each);
    }
}

#[test]
fn the_generated_blocks_reach_every_codec_and_width() {
    use Codec::*;
    for shape in Shape::ALL {
        let (cells, _) = portable_cells(shape, &blocks_for(shape));
        let expected: &[Codec] = match shape {
            Shape::Views => &[Raw, Dictionary, Text],
            Shape::Floats32 | Shape::Floats64 => &[Raw, Planes, Whole],
            Shape::Offsets32 | Shape::Offsets64 => &[Raw, Lengths],
            _ => &[Raw, Planes],
        };
        let codecs: BTreeSet<_> = headers(&cells).map(|header| header.codec).collect();
        assert!(codecs.iter().eq(expected), "{shape:?}: {codecs:?}");
        let planes = headers(&cells).filter(|header| matches!(header.codec, Planes | Lengths));
        let widths: BTreeSet<_> = planes.map(|header| usize::from(header.widths[0])).collect();
        let narrower = [0, 1, 2, 4].into_iter().filter(|&width| width < word_bytes(shape));
        assert!(shape == Shape::Views || widths.is_superset(&narrower.collect()), "{shape:?}");
    }
}

#[test]
fn every_instruction_set_writes_the_same_cells_and_restores_every_bit() {
    for shape in Shape::ALL {
        let blocks = blocks_for(shape);
        let (expected, sent) = portable_cells(shape, &blocks);
        // Off a line's start, nothing can be streamed.
        for (isa, start) in Isa::all().flat_map(|isa| [(isa, 0), (isa, 8)]) {
            for stores in [Stores::Cached, Stores::Streaming] {
                let mut cells = AlignedPages::new(start + expected.len());
                let cells = &mut cells.bytes()[start..][..expected.len()];
                assert_eq!(isa.pack(shape, &&blocks[..], cells, stores), sent);
                assert_same(cells, &expected, CELL, (shape, isa, stores));
            }
            let mut back = AlignedPages::new(start + blocks.len() * BLOCK);
            assert_eq!(isa.unpack(shape, &expected, &mut back.bytes()[start..]), sent);
            assert_same(&back.bytes()[start..], blocks.as_flattened(), BLOCK, (shape, isa));
        }
    }
}

#[test]
fn ordinary_columns_shrink_as_far_as_their_values_allow() {
    let random = &mut SmallRng::seed_from_u64(1);
    let byte = |row: usize| (row * 37 % 256) as i64;
    let cases = [
        (Shape::Words64, block_of(|_| i64::MIN.to_le_bytes()), 0),
        (Shape::Words64, block_of(|row| (byte(row) - 100).to_le_bytes()), 1024),
        (Shape::Words64, block_of(|row| i64::MAX.wrapping_add(byte(row)).to_le_bytes()), 1024),
        (Shape::Words32, block_of(|row| (19_000 + row as i32).to_le_bytes()), 4096),
        (Shape::Words128, block_of(|row| i128::from(byte(row) * 100).to_le_bytes()), 1024),
        (Shape::Words128, block_of(|row| i128::from(byte(row) - 9).to_le_bytes()), 1024),
        (Shape::Floats64, block_of(|row| (byte(row) as f64 - 7.0).to_le_bytes()), 1024),
        (Shape::Floats32, block_of(|_| f32::NAN.to_le_bytes()), 0),
        (Shape::Offsets64, block_of(|row| (9_000_000_000 + 36 * row).to_le_bytes()), 0),
        (Shape::Offsets32, block_of(|row| ((row * 99 + row % 7) as i32).to_le_bytes()), 2048),
        (Shape::Views, views(random, 1, 12, 0.0), 64),
        (Shape::Views, views(random, 7, 30, 0.0), 640),
        (Shape::Views, views(random, 512, 4, 0.0), 3072),
    ];
    for (index, (shape, block, payload)) in cases.into_iter().enumerate() {
        assert_eq!(packed_len(shape, &&[block][..]), HEADER + payload, "case {index}");
    }
}

#[test]
fn the_kernels_write_the_same_cells_and_restore_every_bit() {
    let driver = driver::open(DeviceSelector::Auto, Default::default()).unwrap();
    let stream = Stream::urgent(&driver).unwrap();
    for shape in Shape::ALL {
        let blocks = blocks_for(shape);
        let (expected, _) = portable_cells(shape, &blocks);
        let bytes = blocks.as_flattened();
        let count = blocks.len();
        let len = bytes.len();
        let mut pages = AlignedPages::new(expected.len());
        let cells = pages.0.address();
        let memory = driver.allocate(len + 16, &stream).unwrap();
        let mut back = vec![0; len];
        // SAFETY: every range lies in the pages, the allocation or a vector, and each step is
        // waited for.
        unsafe {
            let wait = |queued: crate::Result<()>| queued.and(driver.synchronize(&stream)).unwrap();
            let copy_packed = |direction, device| {
                let piece = Piece { offset: 0, device, len, shape: Some(shape) };
                wait(enqueue_packed_copy(direction, cells, [piece], 7, &*driver, &stream));
            };
            driver.pin(cells, pages.0.len()).unwrap();
            for device in [0, 1, 2, 4, 8].map(|offset| memory + offset) {
                let span = Span { host: bytes.as_ptr() as usize, device, len };
                wait(driver.copy(Direction::Upload, span, &stream));
                for (index, to) in pages.bytes().as_chunks_mut().0[..count].iter_mut().enumerate() {
                    Sample { address: device + (index * BLOCK) as u64, shape }.write(to);
                }
                let sampled = iter::once(device..device + len as u64);
                wait(enqueue_measurement(cells, count, sampled, &*driver, &stream));
                let lens = pages.bytes().as_chunks().0[..count].iter().map(Sample::packed_len);
                assert!(lens.eq(headers(&expected).map(|header| header.len)), "{shape:?}");

                pages.bytes().fill(UNWRITTEN);
                copy_packed(Direction::Download, device);
                assert_same(pages.bytes(), &expected, CELL, (shape, device - memory));
            }
            wait(driver.fill(memory, len, UNWRITTEN, &stream));
            copy_packed(Direction::Upload, memory);
            let span = Span { host: back.as_mut_ptr() as usize, device: memory, len };
            wait(driver.copy(Direction::Download, span, &stream));
            wait(driver.free(memory, len + 16, &stream).and(driver.unpin(cells)));
        }
        assert_same(&back, bytes, BLOCK, shape);
    }
}

#[test]
fn the_host_device_catches_a_sample_outside_the_given_memory() {
    let driver = driver::open(DeviceSelector::Host, Default::default()).unwrap();
    let stream = Stream::new(&driver).unwrap();
    let mut pages = AlignedPages::new(3 * BLOCK);
    let samples = pages.0.address();
    let block = (samples + BLOCK) as u64;
    let mut measure = |address| {
        Sample { address, shape: Shape::Words64 }.write(pages.bytes().first_chunk_mut().unwrap());
        let memory = iter::once(block..block + BLOCK as u64);
        // SAFETY: the pages outlive the wait, and the host device reads nothing outside `memory`.
        unsafe { enqueue_measurement(samples, 1, memory, &*driver, &stream)? };
        let fence = Fence::record(&driver, &stream)?;
        while !fence.has_passed()? {
            thread::yield_now();
        }
        Ok(())
    };
    measure(block).unwrap();
    let Err(Error::DeviceLost { name, .. }) = measure(block + 1) else { panic!("not caught") };
    assert!(name.starts_with("measure_blocks tried to read "), "{name}");
}
