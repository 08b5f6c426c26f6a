// Packing as a base and narrow distances. The twin is src/codec/planes.rs.
#pragma once

#include "packing_decimal.cuh"
#include "packing_scaled.cuh"
#include "packing_steps.cuh"

constexpr u32 WIDE = 4;

struct Rows {
    u32 word;
    u32 planes;

    INLINE explicit Rows(u32 shape) {
        bool is_short = shape == WORDS32 || shape == FLOATS32 || shape == OFFSETS32;
        word = shape == WORDS16 ? 2 : is_short ? 4 : 8;
        planes = shape == WORDS128 ? 2 : shape == WORDS256 ? 4 : 1;
    }

    INLINE u32 words() const { return BLOCK / word; }
    INLINE u32 count() const { return words() / planes; }
    INLINE u64 mask() const { return ~0ull >> (64 - 8 * word); }
    INLINE i64 as_signed(u64 bits) const { return i64(bits << (64 - 8 * word)) >> (64 - 8 * word); }
};

// A thread's words are all of one plane, since the planes divide the threads.
INLINE void pack_planes(Work& work, u32 shape) {
    if (shape == FLOATS32 && pack_patched<DecimalCoding<u32>>(work, 4)) return;
    if (shape == FLOATS64 && pack_patched<DecimalCoding<u64>>(work, 8)) return;
    const Rows rows(shape);
    const Integers words{work.block, rows.word, 0};
    const u32 codec = shape >= OFFSETS32 ? LENGTHS : PLANES;
    auto value = [&](u32 i) {
        if (codec == LENGTHS) i = max(i, 1u);
        u64 word = words.at(i);
        return codec == LENGTHS ? word - words.at(i - 1) : word;
    };

    const u32 plane = threadIdx.x % rows.planes;
    const u64 first = value(plane);
    i64 low = 0, high = 0;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < rows.words(); i += THREADS) {
        i64 distance = rows.as_signed(value(i) - first);
        low = min(low, distance);
        high = max(high, distance);
    }
    for (u32 step = rows.planes; step < WARP; step *= 2) {
        low = min(low, __shfl_xor_sync(ALL_LANES, low, step));
        high = max(high, __shfl_xor_sync(ALL_LANES, high, step));
    }
    if (lane() < rows.planes) {
        work.partial[threadIdx.x / WARP][plane][0] = low;
        work.partial[threadIdx.x / WARP][plane][1] = high;
    }
    __syncthreads();
    for (u32 warp = 0; warp < WARPS; warp++) {
        low = min(low, work.partial[warp][plane][0]);
        high = max(high, work.partial[warp][plane][1]);
    }

    const u32 width = width_of(u64(high) - u64(low));
    if (shape == WORDS32 && width >= WIDE && pack_patched<ScaledCoding<u32>>(work, width)) return;
    if (shape == WORDS64 && width >= WIDE && pack_patched<ScaledCoding<u64>>(work, width)) return;
    u32 start = 0, len = 0;
    for (u32 other = 0; other < rows.planes; other++) {
        if (other == plane) start = len;
        len += rows.count() * __shfl_sync(ALL_LANES, width, other);
    }
    if (len == BLOCK) return;

    const u64 base = (first + low) & rows.mask();
    const Integers distances{work.payload + start, width, 0};
#pragma unroll 1
    for (u32 i = threadIdx.x; width && i < rows.words(); i += THREADS) distances.set(i / rows.planes, value(i) - base);
    if (threadIdx.x < rows.planes) {
        work.header.widths[plane] = width;
        work.header.bases[plane] = base;
    }
    if (threadIdx.x == 0) {
        work.header.len = LINE + len;
        work.header.codec = codec;
        if (codec == LENGTHS) work.header.extra = (words.at(0) - first) & rows.mask();
    }
}

INLINE void unpack_planes(Work& work, u32 shape) {
    const Rows rows(shape);
    if (work.header.codec == DECIMAL)
        return rows.word == 4 ? unpack_patched<DecimalCoding<u32>>(work) : unpack_patched<DecimalCoding<u64>>(work);
    if (work.header.codec == SCALED)
        return rows.word == 4 ? unpack_patched<ScaledCoding<u32>>(work) : unpack_patched<ScaledCoding<u64>>(work);
    const Integers words{work.block, rows.word, 0};
    const u32 plane = threadIdx.x % rows.planes, width = work.header.widths[plane];
    u32 start = 0;
    for (u32 other = 0; other < plane; other++) start += rows.count() * work.header.widths[other];
    const Integers distances{work.payload + start, width, 0};
#pragma unroll 1
    for (u32 i = threadIdx.x; i < rows.words(); i += THREADS)
        words.set(i, work.header.bases[plane] + (width ? distances.at(i / rows.planes) : 0));
    if (work.header.codec != LENGTHS) return;

    __syncthreads();
    const u32 each = rows.words() / THREADS, first = threadIdx.x * each;
    u64 offset = 0;
#pragma unroll 1
    for (u32 i = first; i < first + each; i++) offset += words.at(i);
    offset = work.header.extra + sum_before(work, offset);
#pragma unroll 1
    for (u32 i = first; i < first + each; i++) words.set(i, offset += words.at(i));
}
