// What the threads of one block do together. Every thread must make each call.
#pragma once

#include "common.cuh"

constexpr u32 WARPS = THREADS / WARP;

// Loops over a thread's places in a tile. Neighbouring threads get neighbouring places.
#define EACH_IN_TILE(i) _Pragma("unroll 1") for (u32 i = threadIdx.x; i < TILE; i += THREADS)

template <class T>
INLINE T sum_in_warp_up_to_me(T value) {
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        T earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane() >= distance) value += earlier;
    }
    return value;
}

// Returns the wrapping sum of the earlier threads' values, and sets `total` to that of all.
template <class T>
INLINE T scan_block(T value, T& total) {
    // The compiler reads these 16 bytes at a time, which must not take in a neighbour that other threads write.
    alignas(16) __shared__ T warp_sums[WARPS];
    T sum = sum_in_warp_up_to_me(value);
    __syncthreads();
    if (lane() == WARP - 1) warp_sums[threadIdx.x / WARP] = sum;
    __syncthreads();
    T before = sum - value;
    total = 0;
    for (u32 warp = 0; warp < WARPS; warp++) {
        if (warp == threadIdx.x / WARP) before += total;
        total += warp_sums[warp];
    }
    return before;
}

// Adds all threads' values to a word, with one atomic operation.
INLINE void add_block(u64* word, u64 value) {
    u64 total;
    scan_block(value, total);
    if (threadIdx.x == 0 && total) atomicAdd(word, total);
}

// A flag for each place of a tile, in shared memory, with the number of flags before each.
struct Ranks {
    u32 words[TILE / WARP];
    u32 before[TILE / WARP + 1];

    template <class IsSet>
    INLINE void mark(const IsSet& is_set) {
        __syncthreads();
        EACH_IN_TILE(i) {
            u32 word = __ballot_sync(ALL_LANES, is_set(i));
            if (lane() == 0) words[i / WARP] = word;
        }
        count();
    }

    // Counts the flags once all the words are written.
    INLINE void count() {
        __syncthreads();
        if (threadIdx.x < WARP) {
            u32 first = __popc(words[2 * lane()]), second = __popc(words[2 * lane() + 1]);
            u32 sum = sum_in_warp_up_to_me(first + second);
            before[2 * lane() + 1] = sum - second;
            before[2 * lane() + 2] = sum;
            if (lane() == 0) before[0] = 0;
        }
        __syncthreads();
    }

    INLINE bool has(u32 i) const { return words[i / WARP] >> i % WARP & 1; }
    INLINE u32 rank(u32 i) const { return before[i / WARP] + __popc(words[i / WARP] & ~(~0u << i % WARP)); }
    INLINE u32 total() const { return before[TILE / WARP]; }
};

// Sets one bit of a zeroed bitmap for each lane that has `is_set`. Other blocks may share its words.
INLINE void set_bits(Bits bitmap, u32 index, bool is_set) {
    u32 flags = __ballot_sync(ALL_LANES, is_set);
    if (!flags || !bitmap.position) return;
    u32 leader = __ffs(flags) - 1;
    u32 first = __shfl_sync(ALL_LANES, index, leader);
    // Neighbouring lanes mostly have neighbouring bits, which one lane can then set.
    bool is_run = __all_sync(ALL_LANES, !is_set || index - first == lane() - leader);
    if (is_run ? lane() != leader : !is_set) return;
    u64 position = bitmap.position + index;
    u64 bits = u64(is_run ? flags >> leader : 1) << position % 32;
    u32* word = (u32*)(position / 32 * 4);
    atomicOr(word, u32(bits));
    if (bits >> 32) atomicOr(word + 1, u32(bits >> 32));
}

// Reads 1 to 32 bits at any place. It touches only the aligned words that hold them.
INLINE u32 load_bits(const u8* bytes, u32 bit, u32 count) {
    u64 address = u64(bytes) + bit / 8;
    const u32* words = (const u32*)(address & ~3ull);
    u32 shift = address % 4 * 8 + bit % 8;
    u32 high = shift + count > 32 ? words[1] : 0;
    return __funnelshift_r(words[0], high, shift) & ~0u >> (32 - count);
}

INLINE u32 load_u32(const u8* bytes) { return load_bits(bytes, 0, 32); }

INLINE u64 load_u64(const u8* bytes) { return u64(load_u32(bytes + 4)) << 32 | load_u32(bytes); }

// Copies between ranges of any alignment.
__device__ __noinline__ void copy_bytes(u8* to, const u8* from, u32 len) {
    u32 head = min(len, u32(-u64(to) % 4)), words = (len - head) / 4, tail = head + 4 * words;
    for (u32 first = threadIdx.x; first < words; first += TILE) {
        u32 steps = steps_below(first, THREADS, words), values[STEPS];
        EACH_STEP(k) if (k < steps) values[k] = load_u32(from + head + 4 * (first + k * THREADS));
        EACH_STEP(k) if (k < steps) ((u32*)(to + head))[first + k * THREADS] = values[k];
    }
    if (threadIdx.x < head) to[threadIdx.x] = from[threadIdx.x];
    if (tail + threadIdx.x < len) to[tail + threadIdx.x] = from[tail + threadIdx.x];
}
