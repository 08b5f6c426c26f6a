//! The integers that the codecs compute with. All their arithmetic wraps.

pub(super) trait Word: Copy + Ord + Default {
    const BYTES: usize = size_of::<Self>();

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

/// The bits of a float.
///
/// Adding 1.5 times the power of two at which floats are one apart leaves a whole number in the
/// sum's low bits. Unlike a conversion, that is one vector instruction on every processor.
pub(super) trait FloatBits: Word {
    fn shifted(self) -> Self;
    fn unshifted(self) -> Self;
    /// Returns whether the float survives the shift. Fractions, -0.0, NaNs and huge numbers do not.
    fn is_whole(self) -> bool;
}

macro_rules! float_bits {
    ($($bits:ty, $float:ty;)*) => {$(
        const _: () = {
            const LIMIT: $float = (1_u64 << (<$float>::MANTISSA_DIGITS - 2)) as $float;
            const SHIFT: $float = 3.0 * LIMIT;

            impl FloatBits for $bits {
                #[inline(always)]
                fn shifted(self) -> Self {
                    (<$float>::from_bits(self as _) + SHIFT).to_bits() as Self
                }

                #[inline(always)]
                fn unshifted(self) -> Self {
                    (<$float>::from_bits(self as _) - SHIFT).to_bits() as Self
                }

                #[inline(always)]
                fn is_whole(self) -> bool {
                    let is_small = <$float>::from_bits(self as _).abs() < LIMIT;
                    is_small & (self.shifted().unshifted() == self)
                }
            }
        };
    )*};
}

float_bits!(i32, f32; i64, f64;);
