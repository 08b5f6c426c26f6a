// The module that converts columns to and from the forms of pandas and Polars. It is loaded when a
// device opens, so it stays small.

#include "common.cuh"

struct Ping {
    u64 unused;
};

KERNEL(ping, Ping) {}

struct MissingValues {
    u64 mask, low, high;

    INLINE bool include(u64 value) const { return low <= (value & mask) && (value & mask) <= high; }
};

// Each column of a launch gets the same number of blocks, which are neighbours.
template <class Column, u32 CAPACITY>
struct PerColumn {
    u64 blocks_each, count;
    Column columns[CAPACITY];

    INLINE const Column& my_column() const { return columns[blockIdx.x / u32(blocks_each)]; }
    INLINE u64 my_block() const { return blockIdx.x % u32(blocks_each); }
};

// Reads a thread's values of a tile, as unsigned numbers. Those past its last step are zero.
INLINE void load_tile(u64 (&values)[STEPS], u64 from, u32 width, u64 first, u32 steps) {
    with_word(width, [&](auto word) {
        const auto* words = (const decltype(word)*)from + first;
        EACH_STEP(k) values[k] = k < steps ? words[k * THREADS] : 0;
    });
}

struct NullSearch {
    u64 from, width, len;
    MissingValues missing;
    u32* to;
    u64* missing_count;
};

using FindNulls = PerColumn<NullSearch, 48>;

KERNEL(find_nulls, FindNulls) {
    const NullSearch& column = a.my_column();
    u64 first = a.my_block() * TILE + threadIdx.x;
    u32 steps = steps_below(first, THREADS, column.len);
    u64 values[STEPS];
    load_tile(values, column.from, column.width, first, steps);
    u32 count = 0;
    EACH_STEP(k) {
        bool is_missing = column.missing.include(values[k]);
        u32 word = __ballot_sync(ALL_LANES, k < steps && !is_missing);
        count += __popc(__ballot_sync(ALL_LANES, k < steps && is_missing));
        if (lane() == 0 && k < steps) column.to[(first + k * THREADS) / WARP] = word;
    }
    if (lane() == 0 && count) atomicAdd(column.missing_count, u64(count));
}

struct NullMarking {
    u64 from, from_width, len;
    Bits validity;
    MissingValues missing;
    u64 marker, kept_bits, to, to_width;
};

using MarkNulls = PerColumn<NullMarking, 40>;

KERNEL(mark_nulls, MarkNulls) {
    const NullMarking& column = a.my_column();
    u64 first = a.my_block() * TILE + threadIdx.x;
    u32 steps = steps_below(first, THREADS, column.len);
    u64 values[STEPS];
    if (column.from_width) {
        load_tile(values, column.from, column.from_width, first, steps);
    } else {
        EACH_STEP(k) values[k] = k < steps && Bits{column.from}.at(first + k * THREADS);
    }
    EACH_STEP(k) {
        bool is_valid = k < steps && column.validity.at(first + k * THREADS);
        bool is_kept = is_valid && !column.missing.include(values[k]);
        values[k] = is_kept ? values[k] & column.kept_bits : column.marker;
    }
    with_word(column.to_width, [&](auto word) {
        auto* words = (decltype(word)*)column.to + first;
        EACH_STEP(k) if (k < steps) words[k * THREADS] = values[k];
    });
}

struct SplitRows {
    u64 from, row_len, width, len, count;
    struct {
        u64 item, to;
    } columns[128];
};

// A thread reads a few neighbours in one row, which share their memory sectors, and a warp writes
// a run of each of those columns. Neighbouring blocks take the same rows.
KERNEL(split_rows, SplitRows) {
    u32 groups = (u32(a.count) + STEPS - 1) / STEPS;
    u64 row = u64(blockIdx.x / groups) * THREADS + threadIdx.x;
    if (row >= a.len) return;
    u32 first = blockIdx.x % groups * STEPS;
    u32 steps = steps_below(first, 1, a.count);
    with_word(a.width, [&](auto word) {
        using Word = decltype(word);
        const Word* items = (const Word*)a.from + row * a.row_len;
        Word values[STEPS];
        EACH_STEP(k) values[k] = k < steps ? items[a.columns[first + k].item] : 0;
        EACH_STEP(k) if (k < steps) ((Word*)a.columns[first + k].to)[row] = values[k];
    });
}

constexpr u32 LONGEST_INLINE = 12;

struct ViewMaking {
    Integers offsets;
    u64 len;
    Bits validity;
    const u8* payload;
    uint4* to;
    u64* has_long;
};

using MakeViews = PerColumn<ViewMaking, 56>;

KERNEL(make_views, MakeViews) {
    const ViewMaking& column = a.my_column();
    u64 row = a.my_block() * THREADS + threadIdx.x;
    if (row >= column.len) return;
    u32 start = column.offsets.at(row);
    u32 len = column.validity.at(row) ? u32(column.offsets.at(row + 1)) - start : 0;
    u32 copied = len > LONGEST_INLINE ? 4 : len;
    u32 words[3] = {};
#pragma unroll
    for (u32 i = 0; i < LONGEST_INLINE; i++)
        if (i < copied) words[i / 4] |= u32(column.payload[start + i]) << 8 * (i % 4);
    if (len > LONGEST_INLINE) {
        words[2] = start;
        raise(column.has_long, 1);
    }
    column.to[row] = uint4{len, words[0], words[1], words[2]};
}
