//! The numbers that the codecs compute with. All the integers' arithmetic wraps.

use std::ops::{Div, Mul, Neg, Sub};

pub(super) trait Word: Copy + Ord + Default + Into<i64> {
    const BYTES: usize = size_of::<Self>();
    const MIN: Self;

    /// Reads the word at this index among the bytes.
    fn load(bytes: &[u8], index: usize) -> Self;
    fn store(self, bytes: &mut [u8], index: usize);
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    /// Extends the word with zeros.
    fn widen(self) -> u64;
    fn narrow(bits: u64) -> Self;
}

macro_rules! words {
    ($($signed:ty, $unsigned:ty;)*) => {$(
        impl Word for $signed {
            const MIN: Self = <$signed>::MIN;

            #[inline(always)]
            fn load(bytes: &[u8], index: usize) -> Self {
                Self::from_le_bytes(bytes.as_chunks().0[index])
            }

            #[inline(always)]
            fn store(self, bytes: &mut [u8], index: usize) {
                bytes.as_chunks_mut().0[index] = self.to_le_bytes();
            }

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                self.wrapping_sub(other)
            }

            #[inline(always)]
            fn widen(self) -> u64 {
                (self as $unsigned).into()
            }

            #[inline(always)]
            fn narrow(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}

words!(i8, u8; i16, u16; i32, u32; i64, u64;);

/// Returns the bytes that hold every distance up to this one.
#[inline(always)]
pub(super) fn width_of(range: u64) -> usize {
    match range {
        0 => 0,
        1..0x100 => 1,
        0x100..0x1_0000 => 2,
        0x1_0000..0x1_0000_0000 => 4,
        _ => 8,
    }
}

pub(super) trait Float:
    Copy
    + PartialOrd
    + Neg<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    type Bits: Word;

    const ONE: Self;
    const TEN: Self;
    /// Adding this rounds a number to an integer, and leaves that in the sum's low bits. Unlike a
    /// conversion, it is one vector instruction on every processor.
    const SHIFT: Self;
    /// The shift has room for numbers below this size.
    const LIMIT: Self;
    /// The NaN that NumPy and pandas write.
    const QUIET_NAN: Self::Bits;

    fn from_word(word: Self::Bits) -> Self;
    fn to_word(self) -> Self::Bits;
    fn mul_add(self, factor: Self, term: Self) -> Self;
    fn abs(self) -> Self;
    fn is_nan(self) -> bool;
}

macro_rules! floats {
    ($($float:ty, $bits:ty, $nan:literal;)*) => {$(
        impl Float for $float {
            type Bits = $bits;

            const ONE: Self = 1.0;
            const TEN: Self = 10.0;
            const SHIFT: Self = 3.0 * Self::LIMIT;
            const LIMIT: Self = (1_u64 << (Self::MANTISSA_DIGITS - 2)) as Self;
            const QUIET_NAN: $bits = $nan;

            #[inline(always)]
            fn from_word(word: $bits) -> Self {
                Self::from_bits(word.cast_unsigned())
            }

            #[inline(always)]
            fn to_word(self) -> $bits {
                self.to_bits().cast_signed()
            }

            #[inline(always)]
            fn mul_add(self, factor: Self, term: Self) -> Self {
                <$float>::mul_add(self, factor, term)
            }

            #[inline(always)]
            fn abs(self) -> Self {
                <$float>::abs(self)
            }

            #[inline(always)]
            fn is_nan(self) -> bool {
                <$float>::is_nan(self)
            }
        }
    )*};
}

floats!(f32, i32, 0x7FC0_0000; f64, i64, 0x7FF8_0000_0000_0000;);
