// Running sums, and searches in them.
#pragma once

#include "common.cuh"

// Addition saturates, so that a total too large to count is still too large.
INLINE u64 add(u64 one, u64 other) { return one + other < one ? ~0ull : one + other; }

// Returns the sum of the values of the block's earlier threads.
INLINE u64 sum_before(u64 value) {
    __shared__ u64 warp_sums[THREADS / WARP];
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        u64 earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane() >= distance) value = add(value, earlier);
    }
    if (lane() == WARP - 1) warp_sums[threadIdx.x / WARP] = value;
    __syncthreads();
    u64 sum = __shfl_up_sync(ALL_LANES, value, 1);
    if (lane() == 0) sum = 0;
    for (u32 warp = 0; warp < threadIdx.x / WARP; warp++) sum = add(sum, warp_sums[warp]);
    return sum;
}

struct Tiles {
    u64* values;
    u64 len;
    u64* sums;

    // Loads this thread's run of values, and gives their sum.
    INLINE u64 load(u64 (&mine)[STEPS]) const {
        u64 first = thread_index() * STEPS, sum = 0;
        EACH_STEP(k) mine[k] = first + k < len ? values[first + k] : 0;
        EACH_STEP(k) sum = add(sum, mine[k]);
        return sum;
    }
};

KERNEL(sum_tiles, Tiles) {
    u64 mine[STEPS], sum = a.load(mine), before = sum_before(sum);
    if (threadIdx.x == THREADS - 1) a.sums[blockIdx.x] = add(before, sum);
}

KERNEL(scan_tiles, Tiles) {
    u64 mine[STEPS], first = thread_index() * STEPS;
    u64 sum = add(sum_before(a.load(mine)), a.sums ? a.sums[blockIdx.x] : 0);
    EACH_STEP(k) {
        if (first + k <= a.len) a.values[first + k] = sum;
        sum = add(sum, mine[k]);
    }
}

struct CheckAscending {
    Integers ends;
    u64 len, least_step;
    FaultWord fault;
};

KERNEL(check_ascending, CheckAscending) {
    u64 i = thread_index();
    if (i >= a.len) return;
    i64 value = a.ends.at(i), before = i ? a.ends.at(i - 1) : 0;
    if (value < before || (value == before && a.least_step)) a.fault.report(i);
}

struct SearchQuery {
    Integers sorted;
    u64 len, target;
};

struct Search {
    u64* to;
    u64 count;
    SearchQuery queries[96];
};

KERNEL(search, Search) {
    if (threadIdx.x >= a.count) return;
    const SearchQuery& query = a.queries[threadIdx.x];
    u64 index = first_above([&](u64 i) { return query.sorted.at(i); }, query.len, query.target);
    a.to[2 * threadIdx.x] = index;
    a.to[2 * threadIdx.x + 1] = index < query.len ? query.sorted.at(index) : NONE;
}
