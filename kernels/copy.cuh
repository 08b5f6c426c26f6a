// Copies of many pieces in one launch.
#pragma once

#include "common.cuh"

struct Piece {
    u64 from, to, len, shift, limit, first_block;
};

struct Pieces {
    u64 blocks, count;
    Piece list[80];

    // Returns this block's piece, and sets its number among that piece's blocks.
    INLINE const Piece& mine(u64& block) const {
        const Piece& piece =
            list[first_above([&](u64 i) { return list[i].first_block; }, count, blockIdx.x) - 1];
        block = blockIdx.x - piece.first_block;
        return piece;
    }
};

constexpr u32 COPIED_BYTES = 16 * TILE;

struct CopyBytes {
    Pieces pieces;
};

KERNEL(copy_bytes, CopyBytes) {
    u64 block;
    const Piece& piece = a.pieces.mine(block);
    const u8* from = (const u8*)piece.from + block * COPIED_BYTES;
    u8* to = (u8*)piece.to + block * COPIED_BYTES;
    u32 len = min(piece.len - block * COPIED_BYTES, u64(COPIED_BYTES));

    // The copy uses the widest unit for which both sides can be aligned at once.
    u32 apart = u32(piece.from ^ piece.to) | 16;
    with_unit(apart & -apart, [&](auto unit) {
        using Unit = decltype(unit);
        u32 head = min(len, u32(-u64(to) % sizeof(Unit)));
        u32 units = (len - head) / sizeof(Unit);
        u32 tail = head + units * sizeof(Unit) + threadIdx.x;
        for (u32 first = threadIdx.x; first < units; first += TILE) {
            Unit values[STEPS];
            EACH_STEP(k) {
                if (first + k * THREADS < units) values[k] = ((const Unit*)(from + head))[first + k * THREADS];
            }
            EACH_STEP(k) {
                if (first + k * THREADS < units) ((Unit*)(to + head))[first + k * THREADS] = values[k];
            }
        }
        if (threadIdx.x < head) to[threadIdx.x] = from[threadIdx.x];
        if (tail < len) to[tail] = from[tail];
    });
}

struct CopyBits {
    Pieces pieces;
};

KERNEL(copy_bits, CopyBits) {
    u64 block;
    const Piece& piece = a.pieces.mine(block);
    u64 word = piece.to / 32 + block * THREADS + threadIdx.x;
    u64 start = max(word * 32, piece.to), end = min(word * 32 + 32, piece.to + piece.len);
    if (start >= end) return;
    u32 bits = Bits{piece.from}.word(start - piece.to, end - start) << start % 32;
    // Pieces share the words at their ends.
    if (end - start == 32) *(u32*)(word * 4) = bits;
    else atomicOr((u32*)(word * 4), bits);
}

struct ShiftIntegers {
    u64 from_width, to_width;
    Pieces pieces;
};

KERNEL(shift_integers, ShiftIntegers) {
    u64 block;
    const Piece& piece = a.pieces.mine(block);
    u64 i = block * THREADS + threadIdx.x;
    if (i >= piece.len) return;
    i64 value = Integers{(void*)piece.from, a.from_width, true}.at(i) + piece.shift;
    Integers{(void*)piece.to, a.to_width, true}.set(i, min(value, i64(piece.limit)));
}

constexpr u32 INLINE_VIEW = 12;

struct alignas(16) View {
    u32 len, prefix, buffer, offset;
};

struct ShiftViews {
    Pieces pieces;
};

KERNEL(shift_views, ShiftViews) {
    u64 block;
    const Piece& piece = a.pieces.mine(block);
    u64 i = block * THREADS + threadIdx.x;
    if (i >= piece.len) return;
    View view = ((const View*)piece.from)[i];
    if (view.len > INLINE_VIEW) view.buffer = view.buffer < piece.limit ? view.buffer + piece.shift : ~0u;
    ((View*)piece.to)[i] = view;
}

struct ShiftUnion {
    const u8* type_ids;
    u32* offsets;
    u64 len;
    u32 shifts[256];
};

KERNEL(shift_union, ShiftUnion) {
    u64 row = thread_index();
    if (row < a.len) a.offsets[row] += a.shifts[a.type_ids[row]];
}

struct StoreWords {
    u64* to;
    u64 len;
    u64 words[THREADS];
};

KERNEL(store_words, StoreWords) {
    if (threadIdx.x < a.len) a.to[threadIdx.x] = a.words[threadIdx.x];
}
