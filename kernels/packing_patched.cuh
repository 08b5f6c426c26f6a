// Packing as narrow codes, with a filler and exceptions. The twin is src/codec/patched.rs.
//
// Each warp holds the whole sample, a word in each lane, and so chooses the same coding as the others
// without waiting for them.
#pragma once

#include "packing_steps.cuh"

constexpr u32 ROWS_PER_EXCEPTION = 4;
constexpr u32 MAX_SAMPLED_EXCEPTIONS = 12;
constexpr u32 MISS = 0;

template <class Word>
constexpr u32 CODE_BITS = sizeof(Word) == 8 ? 32 : 17;

// Returns the word of the first lane that is chosen, or the default if none is.
template <class Word>
INLINE Word first_chosen(bool is_chosen, Word word, Word otherwise) {
    const u32 lanes = __ballot_sync(ALL_LANES, is_chosen);
    const Word first = __shfl_sync(ALL_LANES, word, lanes ? __ffs(lanes) - 1 : 0);
    return lanes ? first : otherwise;
}

INLINE u32 count_lanes(bool is_counted) { return __popc(__ballot_sync(ALL_LANES, is_counted)); }

struct CodeRange {
    u32 below = ~0u;
    u32 high = MISS;

    INLINE void add(u32 other_below, u32 other_high) {
        below = min(below, other_below);
        high = max(high, other_high);
    }

    INLINE void add(u32 code) { add(code - 1, code); }

    INLINE void add_other_lanes() {
#pragma unroll 1
        for (u32 step = 1; step < WARP; step *= 2)
            add(__shfl_xor_sync(ALL_LANES, below, step), __shfl_xor_sync(ALL_LANES, high, step));
    }

    INLINE u32 base(bool has_miss) const { return has_miss ? min(below, high) : below + 1; }
    INLINE u32 width(bool has_miss) const { return width_of(high - base(has_miss)); }
};

// Packs the block and returns true, if it takes fewer than width_to_beat bytes a row. Otherwise it
// leaves the cell as it was. Every thread must call it, and all get the same answer.
template <class Coding>
INLINE bool pack_patched(Work& work, u32 width_to_beat) {
    using Word = typename Coding::Word;
    constexpr u32 COUNT = BLOCK / sizeof(Word), EACH = COUNT / THREADS, EXCEPTION = sizeof(Word) + sizeof(u16);
    const Word* words = (const Word*)work.block;

    const Word sampled = words[lane() * (COUNT / WARP + 1)];
    const Coding coding = Coding::choose(sampled);
    const u32 sampled_code = coding.encode(sampled);
    const u32 sampled_exceptions = count_lanes(sampled_code == MISS && sampled != coding.filler);
    CodeRange range;
    range.add(sampled_code);
    range.add_other_lanes();
    const u32 sampled_len = WARP * range.width(count_lanes(sampled_code == MISS)) + sampled_exceptions * EXCEPTION;
    if (sampled_exceptions > MAX_SAMPLED_EXCEPTIONS || sampled_len >= WARP * width_to_beat) return false;

    // A thread's rows are neighbours, so that one sum over the threads puts the exceptions in order.
    const u32 first = threadIdx.x * EACH;
    u32 own_exceptions = 0;
    bool has_own_miss = false;
#pragma unroll 1
    for (u32 row = first; row < first + EACH; row++) {
        const u32 code = coding.encode(words[row]);
        range.add(code);
        has_own_miss |= code == MISS;
        own_exceptions += code == MISS && words[row] != coding.filler;
    }
    range.add_other_lanes();
    // The first of a warp's slots belongs to the sum, and to the planes.
    if (lane() == 0) {
        work.partial[threadIdx.x / WARP][1][0] = range.below;
        work.partial[threadIdx.x / WARP][1][1] = range.high;
    }
    const bool has_miss = __syncthreads_or(has_own_miss);
#pragma unroll 1
    for (u32 warp = 0; warp < WARPS; warp++) range.add(work.partial[warp][1][0], work.partial[warp][1][1]);
    u64 exceptions = 0;
    u32 listed = has_miss ? sum_before(work, own_exceptions, &exceptions) : 0;
    // The caller may use the slots again.
    __syncthreads();

    const u32 base = range.base(has_miss), width = range.width(has_miss);
    const u32 len = COUNT * width + exceptions * EXCEPTION;
    if (exceptions > COUNT / ROWS_PER_EXCEPTION || len >= COUNT * width_to_beat) return false;

    const Integers distances{work.payload, width, 0};
    Word* listed_words = (Word*)(work.payload + COUNT * width);
    u16* listed_rows = (u16*)(listed_words + exceptions);
    // Encoding again is cheap beside the link, and keeping the codes would unroll both loops.
#pragma unroll 1
    for (u32 row = first; row < first + EACH; row++) {
        const u32 code = coding.encode(words[row]);
        if (width) distances.set(row, max(code, base) - base);
        if (code == MISS && words[row] != coding.filler) {
            listed_words[listed] = words[row];
            listed_rows[listed++] = row;
        }
    }
    finish(work, Coding::CODEC, len, exceptions);
    if (threadIdx.x == 0) {
        work.header.widths[0] = width;
        work.header.bases[0] = coding.origin_at(base);
        work.header.bases[1] = coding.scale;
        work.header.bases[2] = coding.filler;
        work.header.bases[3] = has_miss;
    }
    return true;
}

template <class Coding>
INLINE void unpack_patched(Work& work) {
    using Word = typename Coding::Word;
    constexpr u32 COUNT = BLOCK / sizeof(Word);
    Word* words = (Word*)work.block;
    const Coding coding(work.header.bases[0], work.header.bases[1], work.header.bases[2]);
    const u32 width = work.header.widths[0], exceptions = work.header.extra;
    const bool has_miss = work.header.bases[3];
    const Integers distances{work.payload, width, 0};
#pragma unroll 1
    for (u32 i = threadIdx.x; i < COUNT; i += THREADS) {
        const u32 distance = width ? distances.at(i) : 0;
        words[i] = has_miss && distance == 0 ? coding.filler : coding.decode(distance);
    }
    __syncthreads();
    const Word* listed_words = (const Word*)(work.payload + COUNT * width);
    const u16* listed_rows = (const u16*)(listed_words + exceptions);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < exceptions; i += THREADS) words[listed_rows[i] % COUNT] = listed_words[i];
}
