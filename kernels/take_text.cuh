// Choosing rows of short text, with no scratch space for each row. A warp takes a tile of rows. Both kernels follow
// the column's own offsets or views, so both check them.
#pragma once

#include "copy.cuh"
#include "gather.cuh"

constexpr u32 TEXT_TILE = WARP * STEPS;

struct ChosenText {
    Selection selection;
    Bits validity;
    Integers offsets;
    const View* views;
    u64 payload, limit;
    u64* sums;

    INLINE u64 tile() const { return thread_index() / WARP; }
    INLINE u64 first() const { return tile() * TEXT_TILE + lane(); }

    // Finds the bytes that a row has outside its view, unless it points out of bounds.
    INLINE bool find(u64 i, View& view, u64& address, u64& len) const {
        view = {}, address = len = 0;
        u64 row = i < selection.len ? selection.at(i) : NONE;
        if (row == NONE || !validity.at(row)) return true;
        if (!views) {
            u64 start = offsets.at(row), end = offsets.at(row + 1);
            if (start > end || end > limit) return false;
            address = payload + start, len = end - start;
            return true;
        }
        view = views[row];
        if (view.len <= INLINE_VIEW) return true;
        const u64* buffer = (const u64*)payload + 2ull * view.buffer;
        if (view.buffer >= limit || u64(view.offset) + view.len > buffer[1]) return false;
        address = buffer[0] + view.offset, len = view.len;
        return true;
    }
};

struct MeasureText {
    ChosenText text;
    u64* sizes;
    FaultWord fault;
};

KERNEL(measure_text, MeasureText) {
    if (a.text.tile() * TEXT_TILE >= a.text.selection.len) return;
    u64 sum = 0, address, len;
    View view;
#pragma unroll 2
    for (u32 k = 0; k < STEPS; k++) {
        if (!a.text.find(a.text.first() + k * WARP, view, address, len)) a.fault.report(0);
        sum += len;
    }
    for (u32 distance = WARP / 2; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if (lane()) return;
    a.text.sums[a.text.tile()] = sum;
    if (sum) atomicAdd(a.sizes, sum), raise(a.sizes + 1, sum);
}

// Eight lanes copy each of the warp's rows together, so that their accesses are contiguous.
INLINE void copy_rows(u8* to, u64 address, u32 start, u32 len) {
    constexpr u32 TEAM = 8, TEAMS = WARP / TEAM;
    u32 owner = lane() / TEAM;
    for (u32 pending = __ballot_sync(ALL_LANES, len); pending; pending >>= TEAMS, owner += TEAMS) {
        const u8* from = (const u8*)__shfl_sync(ALL_LANES, address, owner) + lane() % TEAM;
        u8* own = to + __shfl_sync(ALL_LANES, start, owner) + lane() % TEAM;
#pragma unroll 1
        for (i32 left = __shfl_sync(ALL_LANES, len, owner) - lane() % TEAM; left > 0; left -= TEAM * STEPS) {
            u8 bytes[STEPS];
            EACH_STEP(k) bytes[k] = i32(k * TEAM) < left ? __ldg(from + k * TEAM) : 0;
            EACH_STEP(k) if (i32(k * TEAM) < left) own[k * TEAM] = bytes[k];
            from += TEAM * STEPS, own += TEAM * STEPS;
        }
    }
}

struct CopyText {
    ChosenText text;
    u64 rows;
    u8* bytes;
};

KERNEL(copy_text, CopyText) {
    const ChosenText& text = a.text;
    if (text.tile() * TEXT_TILE >= text.selection.len) return;
    u64 base = text.sums[text.tile()];
    u32 room = a.bytes ? text.sums[text.tile() + 1] - base : 0, filled = 0;
#pragma unroll 1
    for (u32 k = 0; k < STEPS; k++) {
        u64 i = text.first() + k * WARP, address, wanted;
        View view;
        text.find(i, view, address, wanted);
        // Another library may have changed the rows since they were measured.
        u32 len = min(wanted, u64(room)), end = len;
        for (u32 distance = 1; distance < WARP; distance *= 2) {
            u32 earlier = __shfl_up_sync(ALL_LANES, end, distance);
            if (lane() >= distance) end += earlier;
        }
        u32 start = min(filled + end - len, room);
        end = min(filled + end, room);
        if (i < text.selection.len && text.views) {
            if (a.bytes && view.len > INLINE_VIEW) view.buffer = 0, view.offset = base + start;
            ((View*)a.rows)[i] = view;
        } else if (i < text.selection.len) {
            Integers offsets{(void*)a.rows, text.offsets.width, true};
            if (i == 0) offsets.set(0, 0);
            offsets.set(i + 1, base + end);
        }
        copy_rows(a.bytes + base, address, start, end - start);
        filled = __shfl_sync(ALL_LANES, end, WARP - 1);
    }
}
