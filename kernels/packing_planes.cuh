// Packing as a base and narrow distances. The twin is src/codec/planes.rs.
#pragma once

// Returns the sum of what the threads before this one give. Every thread must call it.
INLINE u64 sum_before(Work& work, u64 own, u64* total = nullptr) {
    u64 sum = own;
    for (u32 step = 1; step < WARP; step *= 2) {
        u64 other = __shfl_up_sync(ALL_LANES, sum, step);
        if (lane() >= step) sum += other;
    }
    __syncthreads();
    if (lane() == WARP - 1) work.partial[threadIdx.x / WARP][0][0] = sum;
    __syncthreads();
    u64 all = 0;
    for (u32 warp = 0; warp < WARPS; warp++) {
        if (warp == threadIdx.x / WARP) sum += all;
        all += work.partial[warp][0][0];
    }
    if (total) *total = all;
    return sum - own;
}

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

    // Adds or subtracts what puts a whole number into a float's low bits.
    INLINE u64 shifted(u64 bits, int sign) const {
        if (word == 4) return __float_as_uint(__fadd_rn(__uint_as_float(bits), sign * 0x1.8p23f));
        return __double_as_longlong(__dadd_rn(__longlong_as_double(bits), sign * 0x1.8p52));
    }

    INLINE bool is_whole(u64 bits) const {
        bool is_small = word == 4 ? fabsf(__uint_as_float(bits)) < 0x1p22f : fabs(__longlong_as_double(bits)) < 0x1p51;
        return is_small && shifted(shifted(bits, 1), -1) == bits;
    }
};

INLINE u32 width_of(u64 range) { return range >> 32 ? 8 : range >> 16 ? 4 : range >> 8 ? 2 : range ? 1 : 0; }

// A thread's words are all of one plane, since the planes divide the threads.
INLINE void pack_planes(Work& work, u32 shape) {
    const Rows rows(shape);
    const Integers words{work.block, rows.word, 0};
    u32 codec = shape >= OFFSETS32 ? LENGTHS : PLANES;
    if (shape == FLOATS32 || shape == FLOATS64) {
        bool are_whole = true;
#pragma unroll 1
        for (u32 i = threadIdx.x; i < rows.words(); i += THREADS) are_whole &= rows.is_whole(words.at(i));
        if (__syncthreads_and(are_whole)) codec = WHOLE;
    }
    auto value = [&](u32 i) {
        if (codec == LENGTHS) i = max(i, 1u);
        u64 word = words.at(i);
        return codec == LENGTHS ? word - words.at(i - 1) : codec == WHOLE ? rows.shifted(word, 1) : word;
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
    const Integers words{work.block, rows.word, 0};
    const u32 plane = threadIdx.x % rows.planes, width = work.header.widths[plane];
    u32 start = 0;
    for (u32 other = 0; other < plane; other++) start += rows.count() * work.header.widths[other];
    const Integers distances{work.payload + start, width, 0};
#pragma unroll 1
    for (u32 i = threadIdx.x; i < rows.words(); i += THREADS) {
        u64 word = work.header.bases[plane] + (width ? distances.at(i / rows.planes) : 0);
        words.set(i, work.header.codec == WHOLE ? rows.shifted(word, -1) : word);
    }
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
