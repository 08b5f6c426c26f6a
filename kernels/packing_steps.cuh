// Steps that several codecs share.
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

INLINE u32 width_of(u64 range) { return range >> 32 ? 8 : range >> 16 ? 4 : range >> 8 ? 2 : range ? 1 : 0; }

// Zeroes the rest of the payload's last line, and has the first thread write a header.
INLINE void finish(Work& work, u32 codec, u32 len, u32 extra) {
    u32 padded = (len + LINE - 1) / LINE * LINE;
    if (len + threadIdx.x < padded) work.payload[len + threadIdx.x] = 0;
    if (threadIdx.x == 0) work.header = {LINE + padded, codec, {}, extra};
}
