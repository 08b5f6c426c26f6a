// The coding of integers that only look wide. The twin is src/codec/scaled.rs.
#pragma once

#include "packing_patched.cuh"

template <class Bits>
struct ScaledCoding {
    using Word = Bits;

    static constexpr u32 CODEC = SCALED;
    static constexpr Word LOWEST = Word(1) << (8 * sizeof(Word) - 1);

    Word origin, filler;
    u32 scale, twos, inverse;

    INLINE ScaledCoding(Word origin, u32 scale, Word filler) : origin(origin), filler(filler), scale(scale) {
        twos = __ffs(scale) - 1;
        const u32 odd = scale >> twos;
        inverse = odd;
        for (u32 step = 0; step < 4; step++) inverse *= 2 - odd * inverse;
    }

    static INLINE ScaledCoding choose(Word sampled) {
        const Word filler = count_lanes(sampled == LOWEST) ? Word(LOWEST) : Word(0);
        const bool is_value = sampled != 0 && sampled != LOWEST;
        const Word middle = first_chosen(is_value, sampled, Word(0));
        const i64 value = !is_value ? 0 : sizeof(Word) == 8 ? i64(sampled) : i64(i32(sampled));
        u32 scale = 1;
        if (__all_sync(ALL_LANES, value % 1000 == 0)) scale = 1000;
        if (__all_sync(ALL_LANES, value % 1000000 == 0)) scale = 1000000;
        if (__all_sync(ALL_LANES, value % 1000000000 == 0)) scale = 1000000000;
        return ScaledCoding(middle - (Word(scale) << (CODE_BITS<Word> - 1)), scale, filler);
    }

    INLINE Word origin_at(u32 code) const { return decode(code); }

    INLINE u32 encode(Word word) const {
        const u32 code = u32((word - origin) >> twos) * inverse & ~0u >> (32 - CODE_BITS<Word>);
        return decode(code) == word && word != filler ? code : MISS;
    }

    INLINE Word decode(u32 code) const { return origin + Word(code) * scale; }
};
