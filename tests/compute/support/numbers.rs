//! The model of casts, on the bits of one value.
//!
//! arrow-cast is no judge: it drops fractions and rounds without complaint, gives null where `as`
//! wraps or saturates, and rounds to Float16 by way of Float32.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use arrow_array::{Array, ArrayRef, make_array};
use arrow_buffer::{Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::DataType::{self, *};
use half::f16;
use rand::Rng;

use super::seeds::seeded;

pub(crate) const NUMBER_TYPES: [DataType; 11] =
    [Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64, Float16, Float32, Float64];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Number {
    Integer(i128),
    Float(f64),
}

/// An array of the low bytes of each word.
pub(crate) fn numbers(
    data_type: &DataType,
    bits: impl IntoIterator<Item = u64>,
    nulls: Option<NullBuffer>,
) -> ArrayRef {
    let width = data_type.primitive_width().unwrap();
    let bytes: Vec<_> =
        bits.into_iter().flat_map(|word| word.to_le_bytes().into_iter().take(width)).collect();
    let data = ArrayData::builder(data_type.clone()).len(bytes.len() / width).nulls(nulls);
    make_array(data.add_buffer(Buffer::from_slice_ref(bytes)).build().unwrap())
}

/// The bits of each row that is not null.
pub(crate) fn bits_of(array: &dyn Array) -> Vec<Option<u64>> {
    let (data, width) = (array.to_data(), array.data_type().primitive_width().unwrap());
    data.validate_full().unwrap();
    let word = |bytes: &[u8]| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
    let words = data.buffers()[0].chunks(width).map(word).take(data.len());
    words.enumerate().map(|(row, word)| data.is_valid(row).then_some(word)).collect()
}

pub(crate) fn range_of(integer: &DataType) -> RangeInclusive<i128> {
    let count = 1_i128 << width_in_bits(integer);
    if integer.is_signed_integer() { -count / 2..=count / 2 - 1 } else { 0..=count - 1 }
}

pub(crate) fn value_of(bits: u64, data_type: &DataType) -> Number {
    let unused = 64 - width_in_bits(data_type);
    match data_type {
        Float16 => Number::Float(f16::from_bits(bits as u16).to_f64()),
        Float32 => Number::Float(f32::from_bits(bits as u32).into()),
        Float64 => Number::Float(f64::from_bits(bits)),
        Int8 | Int16 | Int32 | Int64 => Number::Integer(((bits << unused) as i64 >> unused).into()),
        _ => Number::Integer(bits.into()),
    }
}

/// What Rust's `as` gives.
pub(crate) fn lossy(bits: u64, from: &DataType, to: &DataType) -> u64 {
    match value_of(bits, from) {
        Number::Float(value) if value.is_nan() && to.is_floating() => nan(bits, from, to),
        number => bits_for(number, to),
    }
}

/// `None` where the value would change.
pub(crate) fn exact(bits: u64, from: &DataType, to: &DataType) -> Option<u64> {
    use Number::*;
    let cast = lossy(bits, from, to);
    let same = match (value_of(bits, from), value_of(cast, to)) {
        (Integer(old), Integer(new)) => old == new,
        (Float(old), Float(new)) => old == new || old.is_nan(),
        (Integer(integer), Float(float)) | (Float(float), Integer(integer)) => {
            float.fract() == 0.0 && float as i128 == integer
        }
    };
    same.then_some(cast)
}

pub(crate) fn bits_for(number: Number, to: &DataType) -> u64 {
    let wrapped = |value: i128| value as u64 & u64::MAX >> (64 - width_in_bits(to));
    match (number, to) {
        // Integers too long for a Float64 are far past the largest Float16.
        (Number::Integer(value), Float16) => nearest_half(value as f64),
        (Number::Integer(value), Float32) => (value as f32).to_bits().into(),
        (Number::Integer(value), Float64) => (value as f64).to_bits(),
        (Number::Integer(value), _) => wrapped(value),
        (Number::Float(value), Float16) => nearest_half(value),
        (Number::Float(value), Float32) => (value as f32).to_bits().into(),
        (Number::Float(value), Float64) => value.to_bits(),
        (Number::Float(value), _) => {
            wrapped((value as i128).clamp(*range_of(to).start(), *range_of(to).end()))
        }
    }
}

/// Values of a type that lie on and beside the edges of every other type, and some random ones.
pub(crate) fn awkward(data_type: &DataType) -> Vec<u64> {
    let width = width_in_bits(data_type);
    let powers = [0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64].map(|power| 1_i128 << power);
    // Just past a tie of Float32, by a bit that a Float64 on the way would lose.
    let traps = [(1 << 60) + (1 << 36) + 1, (1 << 63) + (1 << 39) + 1, 2051, 65_504, 65_520];
    let integers = powers.into_iter().chain(traps).flat_map(|edge| [edge - 1, edge, edge + 1]);
    let mut all: Vec<_> = integers.map(|edge| bits_for(Number::Integer(edge), data_type)).collect();
    if data_type.is_floating() {
        let tiny = [-14, -24, -25, -126, -149, -150, -1022].map(|power| 2_f64.powi(power));
        // Their neighbours in Float64 round the wrong way if they pass through Float32.
        let ties = [1.0 + 1.0 / 2048.0, 1.0 + 3.0 / 2048.0, 1.5 * tiny[1]];
        let others = [0.1, 0.5, 127.5, 255.5, f32::MAX.into(), 3.402_823_567_797_336_6e38];
        let floats = [&tiny[..], &ties, &others, &[f64::INFINITY]].concat();
        all.extend(floats.into_iter().map(|float| bits_for(Number::Float(float), data_type)));
        let infinity = bits_for(Number::Float(f64::INFINITY), data_type);
        let quiet = 1 << (fraction_bits(data_type) - 1);
        all.extend([quiet, quiet >> 1, 2 * quiet - 1].map(|payload| infinity | payload));
        all = all.into_iter().flat_map(|bits| [bits.saturating_sub(1), bits, bits + 1]).collect();
        all.extend(all.clone().into_iter().map(|bits| bits | 1 << (width - 1)));
    } else {
        all.extend(all.clone().into_iter().map(u64::wrapping_neg));
    }
    let random = &mut seeded(0);
    all.extend((0..20).map(|_| random.random::<u64>()));
    all.iter_mut().for_each(|bits| *bits &= u64::MAX >> (64 - width));
    all.sort_unstable();
    all.dedup();
    all
}

fn width_in_bits(data_type: &DataType) -> usize {
    8 * data_type.primitive_width().unwrap()
}

fn fraction_bits(float: &DataType) -> usize {
    match float {
        Float16 => 10,
        Float32 => 23,
        _ => 52,
    }
}

/// The sign and the leading bits of the payload, or the quiet bit where those are all zero.
fn nan(bits: u64, from: &DataType, to: &DataType) -> u64 {
    let payload = match bits << (64 - fraction_bits(from)) >> (64 - fraction_bits(to)) {
        0 => 1 << (fraction_bits(to) - 1),
        payload => payload,
    };
    let sign = bits >> (width_in_bits(from) - 1) << (width_in_bits(to) - 1);
    sign | bits_for(Number::Float(f64::INFINITY), to) | payload
}

/// By search, since `f16::from_f64` rounds twice.
fn nearest_half(value: f64) -> u64 {
    // Infinity rounds as if it were the next power of two.
    static HALVES: LazyLock<Vec<f64>> = LazyLock::new(|| {
        (0..=0x7c00).map(|bits| f16::from_bits(bits).to_f64().min(65_536.0)).collect()
    });
    let above = HALVES.partition_point(|&half| half < value.abs()).clamp(1, 0x7c00);
    let middle = HALVES[above - 1].midpoint(HALVES[above]);
    let down = value.abs() < middle || value.abs() == middle && above % 2 == 1;
    u64::from(value.is_sign_negative()) << 15 | (above - usize::from(down)) as u64
}
