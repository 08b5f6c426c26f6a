//! Holds every instruction set, and the kernels of the device under test, to the portable codecs.

use std::collections::BTreeSet;
use std::panic::{self, AssertUnwindSafe};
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

/// The shapes whose blocks can have a filler and exceptions.
const PATCHED: [Shape; 4] = [Shape::Words32, Shape::Words64, Shape::Floats32, Shape::Floats64];

fn seeded() -> SmallRng {
    SmallRng::seed_from_u64(env::var("PINFRAME_TEST_SEED").map_or(0, |seed| seed.parse().unwrap()))
}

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

fn is_float(shape: Shape) -> bool {
    matches!(shape, Shape::Floats32 | Shape::Floats64)
}

fn block_of_words(shape: Shape, mut word: impl FnMut(usize) -> u64) -> Block {
    match word_bytes(shape) {
        4 => block_of(|row| (word(row) as u32).to_le_bytes()),
        _ => block_of(|row| word(row).to_le_bytes()),
    }
}

fn float_bits(shape: Shape, value: f64) -> u64 {
    if word_bytes(shape) == 4 { (value as f32).to_bits().into() } else { value.to_bits() }
}

/// Returns the float that a parser reads from this decimal.
fn decimal_bits(shape: Shape, digits: i64, exponent: u32) -> u64 {
    let text = format!("{digits}e-{exponent}");
    match word_bytes(shape) {
        4 => text.parse::<f32>().unwrap().to_bits().into(),
        _ => text.parse::<f64>().unwrap().to_bits(),
    }
}

/// Returns a word that is special as a float or as an integer, or one next to the given word.
fn special(random: &mut SmallRng, shape: Shape, near: u64) -> u64 {
    let sign = 1 << (8 * word_bytes(shape) - 1);
    let [infinity, nan] = [f64::INFINITY, f64::NAN].map(|value| float_bits(shape, value));
    let shift = float_bits(shape, 1.5 * 2_f64.powi(if word_bytes(shape) == 4 { 23 } else { 52 }));
    let any = random.random();
    let words = [0, 1, infinity - 1, infinity, infinity + 1, nan, nan | any, sign - 1, shift, any];
    match random.random_range(0..4) {
        0 => near.wrapping_add_signed(*[-1, 1].choose(random).unwrap()),
        1 => words.choose(random).unwrap() ^ sign,
        _ => *words.choose(random).unwrap(),
    }
}

/// Decimals or multiples of a unit, among nulls and special words. Their ranges are at the edge of
/// each width, and their sizes reach the edge of what the codings hold.
fn patchy(random: &mut SmallRng, shape: Shape) -> Block {
    let limit = 1_i64 << if word_bytes(shape) == 4 { 22 } else { 51 };
    let bits = *[0, 1, 8, 8, 12, 16, 16, 24, 31, 32].choose(random).unwrap();
    let range = (1_i64 << bits) - random.random_range(0..3).min(1 << bits);
    let lows = [0, 1, -range / 2, 1_000_000, 1_700_000_000, limit - range, limit - 9, -limit];
    let low = *lows.choose(random).unwrap();
    let exponent = *[0, 0, 1, 2, 2, 3, 6, 9, 10].choose(random).unwrap();
    // The lowest integer has the bits of a negative zero.
    let usual = float_bits(shape, if is_float(shape) { f64::NAN } else { -0.0 });
    let filler = *[0, usual, special(random, shape, 0)].choose(random).unwrap();
    let nulls = *[0.0, 0.0, 0.002, 0.2, 0.97, 1.0].choose(random).unwrap();
    let specials = *[0.0, 0.0, 0.002, 0.05, 0.25, 0.3].choose(random).unwrap();
    block_of_words(shape, |_| {
        let number = low + *[0, range, random.random_range(0..=range)].choose(random).unwrap();
        let word = match is_float(shape) {
            true => decimal_bits(shape, number, exponent),
            false => number.wrapping_mul(10_i64.pow(exponent)).cast_unsigned(),
        };
        match (random.random_bool(specials), random.random_bool(nulls)) {
            (true, _) => special(random, shape, word),
            (_, true) => filler,
            _ => word,
        }
    })
}

/// Small numbers, with this many exceptions in the last rows that are not sampled.
fn with_exceptions(shape: Shape, count: usize) -> Block {
    let rows = BLOCK / word_bytes(shape);
    let unsampled = (0..rows).rev().filter(|row| row % (rows / patched::SAMPLES + 1) != 0);
    let exceptions: BTreeSet<_> = unsampled.take(count).collect();
    block_of_words(shape, |row| match (exceptions.contains(&row), row as i64 % 200 + 1) {
        (true, _) => float_bits(shape, -1e30) + row as u64,
        (_, number) if is_float(shape) => decimal_bits(shape, number, 2),
        (_, number) => number.cast_unsigned(),
    })
}

fn most_exceptions(shape: Shape) -> usize {
    BLOCK / word_bytes(shape) / patched::ROWS_PER_EXCEPTION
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
    let random = &mut seeded();
    let block = |_| {
        let mut block = match (shape, random.random_range(0..10)) {
            (_, 0) => block_of(|_| random.random::<[u8; 8]>()),
            (Shape::Views, 2..) | (_, 1) => any_views(random),
            (_, 5..) if PATCHED.contains(&shape) => patchy(random, shape),
            _ => ranges(random, shape),
        };
        if random.random_ratio(1, 6) {
            let spots = [0, BLOCK - 1, random.random_range(0..BLOCK)];
            block[*spots.choose(random).unwrap()] = random.random();
        }
        block
    };
    if !PATCHED.contains(&shape) {
        return (0..400).map(block).collect();
    }
    let counts = [1, most_exceptions(shape), most_exceptions(shape) + 1];
    (0..800).map(block).chain(counts.map(|count| with_exceptions(shape, count))).collect()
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
    if actual[..expected.len()] != *expected {
        let at = actual.iter().zip(expected).take_while(|(a, b)| a == b).count();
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
            Shape::Floats32 | Shape::Floats64 => &[Raw, Planes, Decimal],
            Shape::Words32 | Shape::Words64 => &[Raw, Planes, Scaled],
            Shape::Offsets32 | Shape::Offsets64 => &[Raw, Lengths],
            _ => &[Raw, Planes],
        };
        let codecs: BTreeSet<_> = headers(&cells).map(|header| header.codec).collect();
        assert!(codecs.iter().eq(expected), "{shape:?}: {codecs:?}");
        for &codec in expected.iter().filter(|codec| !matches!(codec, Raw | Dictionary | Text)) {
            let of_codec = || headers(&cells).filter(|header| header.codec == codec);
            let widths: BTreeSet<_> = of_codec().map(|header| header.widths[0].into()).collect();
            let narrower = [0, 1, 2, 4].into_iter().filter(|&width| width < word_bytes(shape));
            assert!(widths.is_superset(&narrower.collect()), "{shape:?}, {codec:?}: {widths:?}");
            if matches!(codec, Decimal | Scaled) {
                let has_only_fillers = |header: Header| header.bases[3] == 1 && header.extra == 0;
                assert!(of_codec().any(has_only_fillers), "{shape:?}");
                assert!(of_codec().any(|header| header.extra > 0), "{shape:?}");
            }
        }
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

fn payload_len(shape: Shape, word: impl FnMut(usize) -> u64) -> usize {
    packed_len(shape, &&[block_of_words(shape, word)][..]) - HEADER
}

#[test]
fn decimals_of_every_exponent_take_only_their_digits() {
    let random = &mut seeded();
    for (shape, largest) in [(Shape::Floats32, 1 << 21), (Shape::Floats64, 1 << 40)] {
        for exponent in 0..=9 {
            let low = random.random_range(-largest..largest);
            let word = |_| decimal_bits(shape, low + random.random_range(0..60_000), exponent);
            let rows = BLOCK / word_bytes(shape);
            assert_eq!(payload_len(shape, word), 2 * rows, "{shape:?}, {low}e-{exponent}");
        }
    }
}

#[test]
fn timestamps_take_only_the_unit_that_they_were_taken_in() {
    for scale in [1, 1_000, 1_000_000, 1_000_000_000] {
        for start in [1_700_000_000, -1_700_000_000, -500] {
            let word = |row| ((start + 7 * row as i64) * scale).cast_unsigned();
            assert_eq!(payload_len(Shape::Words64, word), 2048, "{start} times {scale}");
        }
    }
}

#[test]
fn what_lies_under_nulls_widens_no_block() {
    let cases = [
        (Shape::Words64, 1_700_000_000_000_000, [0, 1 << 63]),
        (Shape::Words64, 1_700_000_000, [0, 1 << 63]),
        (Shape::Words32, 1_700_000_000, [0, 1 << 31]),
        (Shape::Floats64, 1_700_000_000_000, [0, f64::NAN.to_bits()]),
        (Shape::Floats64, -100, [f64::NAN.to_bits(), (-f64::NAN).to_bits()]),
        (Shape::Floats32, 1_000_000, [0, f32::NAN.to_bits().into()]),
    ];
    for (shape, low, fillers) in cases {
        for (filler, period) in fillers.into_iter().flat_map(|it| [(it, 2), (it, 7), (it, 5000)]) {
            let word = |row: usize| match low + row as i64 % 255 {
                _ if row.is_multiple_of(period) => filler,
                number if is_float(shape) => decimal_bits(shape, number, 1),
                number => number.cast_unsigned(),
            };
            let rows = BLOCK / word_bytes(shape);
            assert_eq!(payload_len(shape, word), rows, "{shape:?}, {filler:x} in {period}");
        }
    }
}

#[test]
fn up_to_a_quarter_of_the_rows_can_be_exceptions() {
    for shape in PATCHED {
        let (bytes, most) = (word_bytes(shape), most_exceptions(shape));
        let len = |count| packed_len(shape, &&[with_exceptions(shape, count)][..]) - HEADER;
        for count in [0, 1, 7, most] {
            let expected = BLOCK / bytes + count * (bytes + 2);
            assert_eq!(len(count), expected.next_multiple_of(cell::LINE), "{shape:?}, {count}");
        }
        assert_eq!(len(most + 1), BLOCK, "{shape:?}");
    }
}

/// Only a bug can corrupt a cell, so a panic is a fair answer to one.
#[test]
fn a_corrupt_cell_changes_nothing_outside_its_block() {
    let random = &mut seeded();
    for shape in PATCHED {
        let (cells, _) = portable_cells(shape, &blocks_for(shape)[..100]);
        let cells = cells.as_chunks::<CELL>().0;
        for (isa, mut cell) in Isa::all().flat_map(|isa| cells.iter().map(move |&it| (isa, it))) {
            cell[HEADER..].fill_with(|| random.random());
            cell[random.random_range(0..HEADER)] = random.random();
            let mut back = [UNWRITTEN; 3 * BLOCK];
            let unpack = AssertUnwindSafe(|| isa.unpack(shape, &cell, &mut back[BLOCK..]));
            assert!(!panic::catch_unwind(unpack).is_ok_and(|sent| sent > CELL));
            assert!(back[..BLOCK].iter().chain(&back[2 * BLOCK..]).all(|&byte| byte == UNWRITTEN));
        }
    }
}

#[test]
fn the_kernels_write_the_same_cells_and_restore_every_bit() {
    let driver = driver::open(DeviceSelector::Auto, Default::default()).unwrap();
    let stream = Stream::urgent(&driver).unwrap();
    for shape in Shape::ALL {
        let mut blocks = blocks_for(shape);
        // A sanitizer takes minutes for them all. The last ones have the most exceptions.
        if let Ok(cases) = env::var("PINFRAME_TEST_CASES") {
            blocks.drain(..blocks.len().saturating_sub(20 * cases.parse::<usize>().unwrap()));
        }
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
                let cells = CellRun { max_blocks: 7, ..CellRun::of_slot(cells) };
                wait(enqueue_packed_copy(direction, cells, [piece], &*driver, &stream));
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
