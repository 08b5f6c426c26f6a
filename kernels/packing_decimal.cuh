// The coding of floats that are short decimals. The twin is src/codec/decimal.rs, and each operation
// rounds as it does there.
#pragma once

#include "packing_patched.cuh"

constexpr u32 MAX_EXPONENT = 9;
constexpr u32 MISS_COST = 5;
constexpr u32 DIGIT_COST = 2;

INLINE float from_word(u32 word) { return __uint_as_float(word); }
INLINE double from_word(u64 word) { return __longlong_as_double(word); }
INLINE u32 to_word(float number) { return __float_as_uint(number); }
INLINE u64 to_word(double number) { return __double_as_longlong(number); }
INLINE float mul_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
INLINE double mul_add(double a, double b, double c) { return __fma_rn(a, b, c); }

template <class Bits>
struct DecimalCoding {
    using Word = Bits;
    using Float = decltype(from_word(Word()));

    static constexpr u32 CODEC = DECIMAL;
    static constexpr Float LIMIT = sizeof(Word) == 8 ? 0x1p51 : 0x1p22;
    static constexpr Float SHIFT = 3 * LIMIT;
    static constexpr Word QUIET_NAN = Word(sizeof(Word) == 8 ? 0x7FF8000000000000 : 0x7FC00000);

    Word origin, scale, filler;
    Float high, low;

    INLINE DecimalCoding(Word origin, Word scale, Word filler) : origin(origin), scale(scale), filler(filler) {
        high = Float(1) / from_word(scale);
        low = mul_add(-high, from_word(scale), Float(1)) * high;
    }

    static INLINE DecimalCoding choose(Word sampled) {
        const bool is_nan = isnan(from_word(sampled));
        Float power = 1;
        DecimalCoding best(0, to_word(power), 0);
        u32 best_cost = ~0u;
#pragma unroll 1
        for (u32 exponent = 0; exponent <= MAX_EXPONENT && exponent * DIGIT_COST < best_cost; exponent++) {
            const DecimalCoding coding(0, to_word(power), 0);
            const u32 cost = count_lanes(!coding.survives(sampled) && !is_nan) * MISS_COST + exponent * DIGIT_COST;
            if (cost < best_cost) {
                best = coding;
                best_cost = cost;
            }
            power *= 10;
        }
        const Word middle = first_chosen(sampled != 0 && best.survives(sampled), sampled, Word(0));
        best.origin = best.shift(middle) - (Word(1) << (CODE_BITS<Word> - 1));
        best.filler = first_chosen(is_nan, sampled, best.encode(0) == MISS ? Word(0) : Word(QUIET_NAN));
        return best;
    }

    INLINE Word shift(Word word) const { return to_word(mul_add(from_word(word), from_word(scale), SHIFT)); }

    INLINE Word unshift(Word shifted) const {
        const Float integer = from_word(shifted) - SHIFT;
        return to_word(mul_add(integer, high, integer * low));
    }

    INLINE bool survives(Word word) const {
        const Word shifted = shift(word);
        return fabs(from_word(shifted) - SHIFT) < LIMIT && unshift(shifted) == word;
    }

    INLINE Word origin_at(u32 code) const { return origin + code; }

    INLINE u32 encode(Word word) const {
        const Word shifted = shift(word), code = shifted - origin;
        return code >> CODE_BITS<Word> == 0 && unshift(shifted) == word ? u32(code) : MISS;
    }

    INLINE Word decode(u32 code) const { return unshift(origin_at(code)); }
};
