// Choosing rows of fixed width.
#pragma once

#include "common.cuh"

struct Selection {
    const u64* indices;
    u64 base, group, len;

    INLINE u64 at(u64 i) const {
        if (!indices) return i;
        u64 index = indices[group == 1 ? i : i / group];
        if (index == NONE) return NONE;
        return group == 1 ? index - base : (index - base) * group + i % group;
    }

    // Finds the rows of one thread's steps through a tile, which are NONE past the end.
    INLINE void of_steps(u64 first, u32 steps, u64 (&rows)[STEPS]) const {
        if (indices && group == 1) {
            EACH_STEP(k) rows[k] = k < steps ? indices[first + k * THREADS] : NONE;
            EACH_STEP(k) rows[k] -= rows[k] == NONE ? 0 : base;
        } else {
            EACH_STEP(k) rows[k] = k < steps ? at(first + k * THREADS) : NONE;
        }
    }
};

struct Gathered {
    u64 from, to, width, if_none;
};

// Neighbouring blocks take one tile of every column, so that its indices come from the cache.
struct Gathering {
    Selection selection;
    u64 count;
    Gathered columns[120];

    INLINE const Gathered& column() const { return columns[blockIdx.x % u32(count)]; }
    INLINE u64 first() const { return u64(blockIdx.x / u32(count)) * TILE + threadIdx.x; }
};

KERNEL(gather_values, Gathering) {
    const Gathered& column = a.column();
    u64 first = a.first(), rows[STEPS];
    u32 steps = steps_below(first, THREADS, a.selection.len);
    a.selection.of_steps(first, steps, rows);
    with_unit(column.width, [&](auto unit) {
        using Unit = decltype(unit);
        if constexpr (sizeof(Unit) == 1) unit = column.if_none;
        Unit values[STEPS];
        EACH_STEP(k) values[k] = rows[k] == NONE ? unit : ((const Unit*)column.from)[rows[k]];
        EACH_STEP(k) {
            if (k < steps) ((Unit*)column.to)[first + k * THREADS] = values[k];
        }
    });
}

KERNEL(gather_bits, Gathering) {
    const Gathered& column = a.column();
    u64 first = a.first(), rows[STEPS];
    u32 steps = steps_below(first, THREADS, a.selection.len);
    a.selection.of_steps(first, steps, rows);
    bool bits[STEPS];
    EACH_STEP(k) bits[k] = rows[k] != NONE && Bits{column.from}.at(rows[k]);
    EACH_STEP(k) {
        u32 word = __ballot_sync(ALL_LANES, bits[k]);
        if (lane() == 0 && k < steps) ((u32*)column.to)[(first + k * THREADS) / WARP] = word;
    }
}

struct ResolveIndices {
    Integers indices;
    Bits validity;
    u64 len, rows, if_null;
    u64* to;
    FaultWord fault;
};

KERNEL(resolve_indices, ResolveIndices) {
    u64 i = thread_index();
    if (i >= a.len) return;
    u64 index = a.if_null;
    if (a.validity.at(i)) {
        index = a.indices.address ? a.indices.at(i) : i;
        if (index >= a.rows || (a.indices.is_signed && i64(index) < 0)) {
            a.fault.report(i);
            index = NONE;
        }
    }
    a.to[i] = index;
}

struct PatchNulls {
    Bits validity;
    u64 values, value, width, group, len;
};

KERNEL(patch_nulls, PatchNulls) {
    u64 i = thread_index();
    if (i >= a.len || a.validity.at(a.group == 1 ? i : i / a.group)) return;
    with_unit(a.width, [&](auto unit) {
        using Unit = decltype(unit);
        ((Unit*)a.values)[i] = ((const Unit*)a.value)[i % a.group];
    });
}
