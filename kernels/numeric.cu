// The module that converts numbers.

#include "numbers.cuh"

struct Convert {
    Conversion column;
    u64 len, to, type, if_null;
};

KERNEL(convert, Convert) {
    u64 first = u64(blockIdx.x) * TILE + threadIdx.x, values[STEPS];
    u32 steps = steps_below(first, THREADS, a.len);
    a.column.run<THREADS>(first, steps, a.type, a.if_null, values);
    with_word(width_of(a.type), [&](auto word) {
        auto to = (decltype(word)*)a.to + first;
        EACH_STEP(k) {
            if (k < steps) to[k * THREADS] = values[k];
        }
    });
}

constexpr u32 STRIP = WARP * STEPS;

struct Interleave {
    u64 len, to, type, if_null, row_width, strips, count;
    Conversion columns[32];
};

// Each warp converts strips of one column into a tile in shared memory, which the block then writes
// row by row. So both the reads and the writes are contiguous.
DENSE_KERNEL(interleave, Interleave, 5) {
    extern __shared__ u64 tile[];
    // An odd pitch puts a column's rows in different banks.
    u32 count = a.count, pitch = count | 1, strips = a.strips, width = width_of(a.type);
    u64 first_row = u64(blockIdx.x) * strips * STRIP;
    for (u32 task = threadIdx.x / WARP; task < count * strips; task += THREADS / WARP) {
        u32 column = task % count, row = task / count * STRIP + lane();
        u32 steps = steps_below(first_row + row, WARP, a.len);
        u64 values[STEPS];
        a.columns[column].run<WARP>(first_row + row, steps, a.type, a.if_null, values);
        with_word(width, [&](auto word) {
            EACH_STEP(k) ((decltype(word)*)tile)[(row + k * WARP) * pitch + column] = values[k];
        });
    }
    __syncthreads();

    // A thread stays in one column, so that it only ever adds.
    u32 rows = min(a.len - first_row, u64(strips) * STRIP), rows_a_step = THREADS / count;
    u32 column = threadIdx.x % count, row = threadIdx.x / count;
    if (row >= rows_a_step) return;
    with_word(width, [&](auto word) {
        auto from = (const decltype(word)*)tile + row * pitch + column;
        auto to = (decltype(word)*)a.to + (first_row + row) * a.row_width + column;
#pragma unroll 4
        for (; row < rows; row += rows_a_step, from += rows_a_step * pitch, to += rows_a_step * a.row_width) {
            *to = *from;
        }
    });
}

struct Survey {
    Numbers column;
    u64 len;
    u64* to;
};

template <class Narrow>
INLINE bool keeps_bits(u64 bits) {
    return __double_as_longlong(Narrow::widen(Narrow::narrow(as_double(bits)))) == bits;
}

KERNEL(survey, Survey) {
    u64 first = u64(blockIdx.x) * TILE + threadIdx.x, values[STEPS], above = 0, below = 0;
    u32 valid = a.column.load<THREADS>(first, steps_below(first, THREADS, a.len), values);
    EACH_STEP(k) {
        u64 value = valid >> k & 1 ? values[k] : 0;
        if (a.column.is_float()) value = keeps_bits<Half>(value) ? 2 : keeps_bits<Single>(value) ? 4 : 8;
        if (a.column.is_signed() && i64(value) < 0) below = max(below, -value);
        else above = max(above, value);
    }
    for (u32 distance = WARP / 2; distance; distance /= 2) {
        above = max(above, __shfl_xor_sync(ALL_LANES, above, distance));
        below = max(below, __shfl_xor_sync(ALL_LANES, below, distance));
    }
    if (lane() == 0) {
        raise(a.to, above);
        raise(a.to + 1, below);
    }
}
