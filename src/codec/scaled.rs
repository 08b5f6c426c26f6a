//! The coding of integers that only look wide: timestamps in a finer unit than they were taken in,
//! and values that lie far from their nulls or from a few outliers.

use super::Codec;
use super::patched::{Coding, MISS, Parameters, SAMPLES};
use super::words::Word;

/// The ratios between the units of time, each a multiple of the last.
const SCALES: [i64; 3] = [1_000, 1_000_000, 1_000_000_000];

#[derive(Clone, Copy)]
pub(super) struct ScaledCoding<W> {
    origin: W,
    filler: W,
    scale: u32,
    /// A multiple of the scale is divided by shifting out the scale's twos, and multiplying by the
    /// inverse of its odd part modulo 2³².
    twos: u32,
    inverse: u32,
}

impl<W: Word> ScaledCoding<W> {
    /// Chooses the scale, the codes' middle and the filler. That is the lowest integer, which is
    /// pandas' NaT, or else zero.
    #[inline(always)]
    pub(super) fn choose(sample: &[W; SAMPLES]) -> Self {
        let zero = W::default();
        let filler = if sample.contains(&W::MIN) { W::MIN } else { zero };
        let values = || sample.iter().copied().filter(|&word| word != zero && word != W::MIN);
        let middle = values().next().unwrap_or(zero);
        let mut scale = 1;
        for candidate in SCALES {
            if values().any(|word| word.into() % candidate != 0) {
                break;
            }
            scale = candidate as u64;
        }
        let origin = middle.minus(W::narrow(scale << (Self::CODE_BITS - 1)));
        Self::new(Parameters { origin, scale: W::narrow(scale), filler })
    }
}

impl<W: Word> Coding for ScaledCoding<W> {
    type Word = W;

    const CODEC: Codec = Codec::Scaled;

    #[inline(always)]
    fn new(Parameters { origin, scale, filler }: Parameters<W>) -> Self {
        let scale = scale.widen() as u32;
        let twos = scale.trailing_zeros() % u32::BITS;
        let odd = scale >> twos;
        // An odd number is its own inverse in three bits, and each of Newton's steps doubles them.
        let mut inverse = odd;
        for _ in 0..4 {
            inverse = inverse.wrapping_mul(2_u32.wrapping_sub(odd.wrapping_mul(inverse)));
        }
        Self { origin, filler, scale, twos, inverse }
    }

    #[inline(always)]
    fn parameters(self) -> Parameters<W> {
        Parameters { origin: self.origin, scale: W::narrow(self.scale.into()), filler: self.filler }
    }

    #[inline(always)]
    fn origin_at(self, code: u32) -> W {
        self.decode(code)
    }

    #[inline(always)]
    fn encode(self, word: W) -> u32 {
        let quotient = (word.minus(self.origin).widen() >> self.twos) as u32;
        let code = quotient.wrapping_mul(self.inverse) & (u32::MAX >> (32 - Self::CODE_BITS));
        if (self.decode(code) == word) & (word != self.filler) { code } else { MISS }
    }

    #[inline(always)]
    fn decode(self, code: u32) -> W {
        self.origin.plus(W::narrow(u64::from(code) * u64::from(self.scale)))
    }
}
