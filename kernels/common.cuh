// What every kernel shares. Each kernel takes one struct of 64-bit words, which its Rust twin under
// src/ declares too, and documents. Rows and positions are 64-bit throughout.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

#define KERNEL(name, Arguments) \
    extern "C" __global__ void __launch_bounds__(THREADS) name(const __grid_constant__ Arguments a)
// The compiler keeps this kernel to the registers with which `blocks` blocks share a multiprocessor.
#define DENSE_KERNEL(name, Arguments, blocks) \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks) name(const __grid_constant__ Arguments a)
#define INLINE __device__ __forceinline__
#define EACH_STEP(k) _Pragma("unroll") for (u32 k = 0; k < STEPS; k++)

constexpr u32 THREADS = 256;
constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = ~0u;
// A thread issues this many loads before it uses one, which is what fills the memory bus.
constexpr u32 STEPS = 8;
constexpr u32 TILE = THREADS * STEPS;
// The index of a null row.
constexpr u64 NONE = ~0ull;

INLINE u64 thread_index() { return u64(blockIdx.x) * THREADS + threadIdx.x; }

INLINE u32 lane() { return threadIdx.x % WARP; }

// Returns how many of first, first + stride, ... lie below len, up to STEPS.
INLINE u32 steps_below(u64 first, u32 stride, u64 len) {
    return first < len ? (u32(min(len - first, u64(stride) * STEPS)) + stride - 1) / stride : 0;
}

struct Bits {
    u64 position;

    INLINE bool at(u64 row) const {
        u64 bit = position + row;
        return !position || (*(const u8*)(bit / 8) >> bit % 8 & 1);
    }

    // Reads 1 to 32 bits. Reading by bytes never strays past a foreign buffer's end.
    INLINE u32 word(u64 row, u32 count) const {
        u32 wanted = ALL_LANES >> (32 - count);
        if (!position) return wanted;
        const u8* bytes = (const u8*)((position + row) / 8);
        u32 skipped = (position + row) % 8;
        u64 bits = 0;
#pragma unroll
        for (u32 i = 0; i < 5; i++)
            if (8 * i < skipped + count) bits |= u64(bytes[i]) << 8 * i;
        return u32(bits >> skipped) & wanted;
    }
};

struct Integers {
    void* address;
    u64 width;
    u64 is_signed;

    INLINE u64 at(u64 i) const {
        switch (width) {
            case 1: return is_signed ? u64(((i8*)address)[i]) : ((u8*)address)[i];
            case 2: return is_signed ? u64(((i16*)address)[i]) : ((u16*)address)[i];
            case 4: return is_signed ? u64(((i32*)address)[i]) : ((u32*)address)[i];
            default: return ((u64*)address)[i];
        }
    }

    INLINE void set(u64 i, u64 value) const {
        switch (width) {
            case 1: ((u8*)address)[i] = value; break;
            case 2: ((u16*)address)[i] = value; break;
            case 4: ((u32*)address)[i] = value; break;
            default: ((u64*)address)[i] = value;
        }
    }
};

// Reading the word first spares the atomic unit, which takes one thread at a time.
INLINE void raise(u64* word, u64 value) {
    if (*(volatile u64*)word < value) atomicMax(word, value);
}

struct FaultWord {
    u64* word;
    u64 first_row;

    INLINE void report(u64 row) const {
        if (word) raise(word, ~(first_row + row));
    }
};

// Returns the first index below len whose value exceeds target, or len.
template <class Sorted>
INLINE u64 first_above(const Sorted& value_at, u64 len, u64 target) {
    u64 low = 0;
    while (low < len) {
        u64 middle = low + (len - low) / 2;
        if (value_at(middle) <= target) low = middle + 1;
        else len = middle;
    }
    return low;
}

// Calls body with a value of the unsigned type that has this many bytes.
template <class Body>
INLINE void with_word(u32 width, const Body& body) {
    switch (width) {
        case 1: body(u8()); break;
        case 2: body(u16()); break;
        case 4: body(u32()); break;
        default: body(u64());
    }
}

// Calls body as with_word does, with a vector type for 16 bytes.
template <class Body>
INLINE void with_unit(u32 width, const Body& body) {
    if (width == 16) body(ulonglong2());
    else with_word(width, body);
}
