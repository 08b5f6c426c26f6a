//! The coding of floats that are short decimals, after ALP (adaptive lossless floating point).
//!
//! A float times a power of ten is rounded to an integer. It has a code only if that integer gives
//! back its very bits, so nothing here has to be exact, only the same on the host and the device.

use super::patched::{Coding, MISS, Parameters, SAMPLES};
use super::words::{Float, Word};
use super::{Codec, PagePrefetcher};

/// The most digits after the point. Both sizes of float hold this power of ten exactly.
const MAX_EXPONENT: usize = 9;

/// These weigh a miss in the sample against a digit. One miss is worth two digits, but not three.
const MISS_COST: usize = 5;
const DIGIT_COST: usize = 2;

#[derive(Clone, Copy)]
pub(super) struct DecimalCoding<F: Float> {
    /// The bits of the shifted integer whose code is zero.
    origin: F::Bits,
    filler: F::Bits,
    power: F,
    /// The power's reciprocal is the sum of these. Multiplying by both rounds as dividing would.
    high: F,
    low: F,
}

impl<F: Float> DecimalCoding<F> {
    /// Chooses the exponent, the codes' middle and the filler.
    #[inline(always)]
    pub(super) fn choose(sample: &[F::Bits; SAMPLES], prefetcher: &mut PagePrefetcher) -> Self {
        let zero = F::Bits::default();
        let mut best = Self::with_power(F::ONE);
        let mut best_cost = usize::MAX;
        let mut power = F::ONE;
        for exponent in 0..=MAX_EXPONENT {
            if exponent * DIGIT_COST >= best_cost {
                break;
            }
            prefetcher.step();
            let coding = Self::with_power(power);
            let mut misses = 0;
            for &word in sample {
                misses += usize::from(!coding.survives(word) & !F::from_word(word).is_nan());
            }
            let cost = misses * MISS_COST + exponent * DIGIT_COST;
            if cost < best_cost {
                (best, best_cost) = (coding, cost);
            }
            power = power * F::TEN;
        }

        // A zero may be a null's, and far from the values.
        let mut middle = zero;
        for &word in sample {
            if word != zero && best.survives(word) {
                middle = word;
                break;
            }
        }
        best.origin = best.shift(middle).minus(F::Bits::narrow(1 << (Self::CODE_BITS - 1)));
        best.filler = match sample.iter().find(|&&word| F::from_word(word).is_nan()) {
            Some(&nan) => nan,
            None if best.encode(zero) == MISS => zero,
            None => F::QUIET_NAN,
        };
        best
    }

    #[inline(always)]
    fn with_power(power: F) -> Self {
        let high = F::ONE / power;
        let low = (-high).mul_add(power, F::ONE) * high;
        Self { origin: F::Bits::default(), filler: F::Bits::default(), power, high, low }
    }

    /// Returns bits whose lowest are the scaled and rounded float.
    #[inline(always)]
    fn shift(self, word: F::Bits) -> F::Bits {
        F::from_word(word).mul_add(self.power, F::SHIFT).to_word()
    }

    #[inline(always)]
    fn unshift(self, shifted: F::Bits) -> F::Bits {
        let integer = F::from_word(shifted) - F::SHIFT;
        integer.mul_add(self.high, integer * self.low).to_word()
    }

    /// Returns whether the float comes back from an integer that the shift has room for.
    #[inline(always)]
    fn survives(self, word: F::Bits) -> bool {
        let shifted = self.shift(word);
        ((F::from_word(shifted) - F::SHIFT).abs() < F::LIMIT) & (self.unshift(shifted) == word)
    }
}

impl<F: Float> Coding for DecimalCoding<F> {
    type Word = F::Bits;

    const CODEC: Codec = Codec::Decimal;

    #[inline(always)]
    fn new(Parameters { origin, scale, filler }: Parameters<F::Bits>) -> Self {
        Self { origin, filler, ..Self::with_power(F::from_word(scale)) }
    }

    #[inline(always)]
    fn parameters(self) -> Parameters<F::Bits> {
        Parameters { origin: self.origin, scale: self.power.to_word(), filler: self.filler }
    }

    #[inline(always)]
    fn origin_at(self, code: u32) -> F::Bits {
        self.origin.plus(F::Bits::narrow(code.into()))
    }

    /// NaNs, whose bits differ between processors after arithmetic, are far outside the codes.
    #[inline(always)]
    fn encode(self, word: F::Bits) -> u32 {
        let shifted = self.shift(word);
        let code = shifted.minus(self.origin).widen();
        let fits = (code >> Self::CODE_BITS == 0) & (self.unshift(shifted) == word);
        if fits { code as u32 } else { MISS }
    }

    #[inline(always)]
    fn decode(self, code: u32) -> F::Bits {
        self.unshift(self.origin_at(code))
    }
}
