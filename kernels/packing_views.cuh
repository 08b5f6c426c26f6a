// String and binary views. The twin is src/codec/views.rs. A thread has two neighbouring rows.
#pragma once

#include "packing_steps.cuh"

#define EACH_ROW(k) _Pragma("unroll") for (u32 k = 0; k < 2; k++)

constexpr u32 ROWS = 2 * THREADS;
constexpr u32 ENTRIES = 64;
constexpr u32 HAS_TAIL = 1 << 15;
constexpr u32 PREFIXES = 2 * ROWS;
constexpr u32 TAILS = PREFIXES + 4 * ROWS;

struct alignas(16) View {
    u64 head;
    u64 tail;

    INLINE bool is_long() const { return u32(head) > 12; }
    INLINE u64 end() const { return tail + (head << 32); }
};

// Each round makes an entry of the first row that has none.
INLINE bool pack_dictionary(Work& work, const View (&views)[2]) {
    __shared__ u32 first_row[ENTRIES + 1];
    if (threadIdx.x <= ENTRIES) first_row[threadIdx.x] = ROWS;
    __syncthreads();
    View* entries = (View*)work.payload;
    u32 codes[2] = {ENTRIES, ENTRIES}, count = 0;
    for (;; count++) {
        u32 open = codes[0] == ENTRIES ? 0 : codes[1] == ENTRIES ? 1 : ROWS, row = 2 * threadIdx.x + open;
        u32 lanes = __ballot_sync(ALL_LANES, open < ROWS);
        if (lane() + 1 == __ffs(lanes)) atomicMin(&first_row[count], row);
        __syncthreads();
        if (first_row[count] == ROWS) break;
        if (count == ENTRIES) return false;
        if (first_row[count] == row) entries[count] = open ? views[1] : views[0];
        __syncthreads();
        EACH_ROW(k) if (views[k].head == entries[count].head && views[k].tail == entries[count].tail) codes[k] = count;
    }
    u32 start = count * sizeof(View);
    if (count > 1) EACH_ROW(k) work.payload[start + 2 * threadIdx.x + k] = codes[k];
    finish(work, DICTIONARY, start + (count > 1 ? ROWS : 0), count);
    return true;
}

INLINE void pack_text(Work& work, const View (&views)[2]) {
    if (__syncthreads_or(u32(views[0].head | views[1].head) >= HAS_TAIL)) return;
    u64 tails, rank = sum_before(work, (views[0].tail != 0) + (views[1].tail != 0), &tails);
    EACH_ROW(k) {
        ((u16*)work.payload)[2 * threadIdx.x + k] = views[k].head | (views[k].tail ? HAS_TAIL : 0);
        ((u32*)(work.payload + PREFIXES))[2 * threadIdx.x + k] = views[k].head >> 32;
        if (views[k].tail) ((u64*)(work.payload + TAILS))[rank++] = views[k].tail;
    }
    finish(work, TEXT, TAILS + 8 * tails, 0);
}

INLINE void pack_views(Work& work) {
    View views[2];
    EACH_ROW(k) views[k] = ((View*)work.block)[2 * threadIdx.x + k];
    // The long strings' ends, in order, borrow the payload.
    u64* ends = (u64*)work.payload;
    const u32 first = sum_before(work, views[0].is_long() + views[1].is_long());
    u32 rank = first;
    EACH_ROW(k) if (views[k].is_long()) ends[rank++] = views[k].end();
    __syncthreads();
    rank = first;
    EACH_ROW(k) if (views[k].is_long() && rank++ > 0) views[k].tail -= ends[rank - 2];
    if (!pack_dictionary(work, views)) pack_text(work, views);
}

INLINE void unpack_views(Work& work) {
    View views[2];
    if (work.header.codec == TEXT) {
        const u16* lengths = (u16*)work.payload + 2 * threadIdx.x;
        u32 rank = sum_before(work, lengths[0] / HAS_TAIL + lengths[1] / HAS_TAIL);
        EACH_ROW(k) {
            views[k].head = u64(((u32*)(work.payload + PREFIXES))[2 * threadIdx.x + k]) << 32 | lengths[k] % HAS_TAIL;
            views[k].tail = lengths[k] >= HAS_TAIL ? ((u64*)(work.payload + TAILS))[rank++] : 0;
        }
    } else {
        const u32 count = work.header.extra;
        const u8* codes = work.payload + count * sizeof(View) + 2 * threadIdx.x;
        EACH_ROW(k) views[k] = ((View*)work.payload)[count > 1 ? codes[k] : 0];
    }
    u64 end = 0;
    EACH_ROW(k) if (views[k].is_long()) end += views[k].end();
    end = sum_before(work, end);
    EACH_ROW(k) {
        if (views[k].is_long()) {
            views[k].tail += end;
            end = views[k].end();
        }
        ((View*)work.block)[2 * threadIdx.x + k] = views[k];
    }
}
