// Bitmaps, and the rows that they mark.
#pragma once

#include "common.cuh"

struct AndBits {
    u32* to;
    u64 len, count;
    Bits inputs[32];
};

KERNEL(and_bits, AndBits) {
    u64 word = thread_index();
    if (word * 32 >= a.len) return;
    u32 count = min(a.len - word * 32, 32ull), bits = ALL_LANES;
    for (u32 input = 0; input < a.count; input++) bits &= a.inputs[input].word(word * 32, count);
    a.to[word] = bits;
}

struct PackBytes {
    const u8* from;
    u32* to;
    u64 len;
};

KERNEL(pack_bytes, PackBytes) {
    u64 first = u64(blockIdx.x) * TILE + threadIdx.x;
    u32 steps = steps_below(first, THREADS, a.len);
    u8 bytes[STEPS];
    EACH_STEP(k) bytes[k] = k < steps ? a.from[first + k * THREADS] : 0;
    EACH_STEP(k) {
        u32 word = __ballot_sync(ALL_LANES, bytes[k] != 0);
        if (lane() == 0 && k < steps) a.to[(first + k * THREADS) / WARP] = word;
    }
}

// A warp takes a stretch of 32 words, a word to a lane.
struct Stretches {
    const u32* words;
    u64 len;
    u64* counts;

    INLINE u32 my_word() const { return thread_index() < len ? words[thread_index()] : 0; }
    INLINE bool has_mine() const { return thread_index() - lane() < len; }
    INLINE u64& my_count() const { return counts[thread_index() / WARP]; }
};

KERNEL(count_bits, Stretches) {
    u32 count = __popc(a.my_word());
    for (u32 distance = WARP / 2; distance; distance /= 2) count += __shfl_xor_sync(ALL_LANES, count, distance);
    if (lane() == 0 && a.has_mine()) a.my_count() = count;
}

struct ListBits {
    Stretches stretches;
    u64 first_row, first, end;
    u64* to;
};

KERNEL(list_bits, ListBits) {
    if (!a.stretches.has_mine()) return;
    u32 mine = a.stretches.my_word();
    u64 rank = a.stretches.my_count();
    u64 row = a.first_row + (thread_index() - lane()) * 32 + lane();
    for (u32 i = 0; i < WARP; i++, row += 32) {
        u32 word = __shfl_sync(ALL_LANES, mine, i);
        u64 own = rank + __popc(word & ((1u << lane()) - 1));
        if (word >> lane() & 1 && own >= a.first && own < a.end) a.to[own - a.first] = row;
        rank += __popc(word);
    }
}

struct MarkRows {
    const u64* indices;
    u64 len;
    u32* words;
};

KERNEL(mark_rows, MarkRows) {
    u64 row = thread_index() < a.len ? a.indices[thread_index()] : NONE;
    if (row != NONE) atomicOr(&a.words[row / 32], 1u << row % 32);
}

struct RankRows {
    u64* indices;
    u64 len;
    const u64* sorted;
    u64 sorted_len;
};

KERNEL(rank_rows, RankRows) {
    u64 row = thread_index() < a.len ? a.indices[thread_index()] : NONE;
    if (row == NONE) return;
    a.indices[thread_index()] = first_above([&](u64 i) { return a.sorted[i]; }, a.sorted_len, row) - 1;
}
