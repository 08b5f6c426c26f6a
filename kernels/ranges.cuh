// Choosing rows of varying size: measure what each reaches, sum that up, and spread it out.
// The measuring kernels are the only ones that follow a column's own offsets, and they check them.
#pragma once

#include "copy.cuh"
#include "gather.cuh"

struct RowRanges {
    u64* starts;
    u64* lens;
    u64 rows;

    INLINE void set(u64 i, u64 start, u64 len) const {
        starts[i] = start;
        lens[i] = len;
    }

    // Once summed, lens are positions.
    INLINE u64 position(u64 i) const { return lens[i]; }
    INLINE bool has_any(u64 i) const { return lens[i + 1] > lens[i]; }

    INLINE u64 row_at(u64 position, u64 first) const {
        return first + first_above([&](u64 i) { return lens[first + i + 1]; }, rows - first, position);
    }
};

struct MeasureRanges {
    Selection selection;
    Bits validity;
    Integers offsets, sizes;
    u64 limit;
    RowRanges ranges;
    FaultWord fault;
};

KERNEL(measure_ranges, MeasureRanges) {
    u64 i = thread_index();
    if (i >= a.ranges.rows) return;
    u64 row = a.selection.at(i), start = 0, len = 0;
    if (row != NONE && a.validity.at(row)) {
        start = a.offsets.at(row);
        len = a.sizes.address ? a.sizes.at(row) : a.offsets.at(row + 1) - start;
        if (start > a.limit || len > a.limit - start) {
            a.fault.report(row);
            start = len = 0;
        }
    }
    a.ranges.set(i, start, len);
}

struct MeasureViews {
    View* views;
    Bits validity;
    const u64* payload;
    u64 buffers;
    RowRanges ranges;
    FaultWord fault;
};

KERNEL(measure_views, MeasureViews) {
    u64 i = thread_index();
    if (i >= a.ranges.rows) return;
    View view = a.views[i];
    u64 start = 0, len = 0;
    if (view.len > INLINE_VIEW) {
        if (!a.validity.at(i)) {
            a.views[i] = View{};
        } else if (view.buffer < a.buffers && u64(view.offset) + view.len <= a.payload[2ull * view.buffer + 1]) {
            start = a.payload[2ull * view.buffer] + view.offset;
            len = view.len;
        } else {
            a.fault.report(i);
        }
    }
    a.ranges.set(i, start, len);
}

struct MeasureUnion {
    Selection selection;
    const u8* type_ids;
    const i32* offsets;
    u64 type_id, takes_nulls, limit;
    RowRanges ranges;
    FaultWord fault;
};

KERNEL(measure_union, MeasureUnion) {
    u64 i = thread_index();
    if (i >= a.ranges.rows) return;
    u64 row = a.selection.at(i), start = NONE, len = row == NONE && a.takes_nulls;
    if (row != NONE && a.type_ids[row] == a.type_id) {
        u64 offset = a.offsets[row];
        if (offset < a.limit) start = offset, len = 1;
        else a.fault.report(row);
    }
    a.ranges.set(i, start, len);
}

struct MeasureRuns {
    Selection selection;
    Integers ends;
    u64 runs, offset;
    RowRanges ranges;
    FaultWord fault;

    INLINE u64 run_of(u64 i) const {
        u64 row = selection.at(i);
        if (row == NONE) return NONE;
        u64 run = first_above([&](u64 run) { return ends.at(run); }, runs, offset + row);
        if (run < runs) return run;
        fault.report(row);
        return NONE;
    }
};

KERNEL(measure_runs, MeasureRuns) {
    u64 i = thread_index();
    if (i >= a.ranges.rows) return;
    u64 run = a.run_of(i);
    a.ranges.set(i, run, i + 1 == a.ranges.rows || a.run_of(i + 1) != run);
}

struct Spread {
    RowRanges ranges;
    u64 start, end, from, to, width;

    // The row of a position, where that row ends, and what turns its positions into indices.
    struct Place {
        u64 row, end, shift;
    };

    INLINE Place place_of(u64 row) const {
        return {row, ranges.position(row + 1) * width, (ranges.starts[row] - ranges.position(row)) * width};
    }

    INLINE Place find(u64 position) const { return place_of(ranges.row_at(position / width, 0)); }

    // Visits the indices at one thread's run of positions. One search finds the first, and most of
    // the others follow from it.
    template <u32 COUNT, class Visit>
    INLINE void each_index(u64 first, Place place, const Visit& visit) const {
#pragma unroll 1
        for (u32 k = 0; k < COUNT && first + k < end; k++) {
            u64 next = place.row + 1;
            if (first + k == place.end) place = place_of(ranges.has_any(next) ? next : ranges.row_at(ranges.position(next), next));
            visit(k, first + k + place.shift);
        }
    }
};

KERNEL(spread_indices, Spread) {
    u64 first = a.start + thread_index() * 4;
    u64* to = (u64*)a.to + thread_index() * 4;
    if (first < a.end) a.each_index<4>(first, a.find(first), [&](u32 k, u64 index) { to[k] = index; });
}

KERNEL(spread_bytes, Spread) {
    u64 first = a.start + thread_index() * 16, low = 0, high = 0;
    if (first >= a.end) return;
    Spread::Place place = a.find(first);
    const u32* words = (const u32*)(a.from + first + place.shift);
    if (first + 16 <= place.end && u64(words) % 4 == 0) {
        ((uint4*)a.to)[thread_index()] = {words[0], words[1], words[2], words[3]};
        return;
    }
    a.each_index<16>(first, place, [&](u32 k, u64 index) {
        u64 byte = u64(*(const u8*)(a.from + index)) << k % 8 * 8;
        low |= k < 8 ? byte : 0;
        high |= k < 8 ? 0 : byte;
    });
    ((ulonglong2*)a.to)[thread_index()] = {low, high};
}

KERNEL(spread_bits, Spread) {
    u64 first = a.start + thread_index() * 32;
    if (first >= a.end) return;
    u32 word = 0;
    a.each_index<32>(first, a.find(first), [&](u32 k, u64 index) { word |= u32(Bits{a.from}.at(index)) << k; });
    ((u32*)a.to)[thread_index()] = word;
}

struct Placement {
    RowRanges ranges;
    Integers to;
};

KERNEL(place_offsets, Placement) {
    u64 i = thread_index();
    if (i < a.ranges.rows && a.ranges.has_any(i)) a.to.set(i, a.ranges.position(i));
}

KERNEL(place_sizes, Placement) {
    u64 i = thread_index();
    if (i < a.ranges.rows) a.to.set(i, a.ranges.position(i + 1) - a.ranges.position(i));
}

KERNEL(place_run_ends, Placement) {
    u64 i = thread_index();
    if (i < a.ranges.rows && a.ranges.has_any(i)) a.to.set(a.ranges.position(i), i + 1);
}

struct RepointViews {
    RowRanges ranges;
    View* views;
    const u64* buffer_starts;
    u64 buffer_span;
};

KERNEL(repoint_views, RepointViews) {
    u64 i = thread_index();
    if (i >= a.ranges.rows || !a.ranges.has_any(i)) return;
    u64 position = a.ranges.position(i), buffer = position / a.buffer_span;
    a.views[i].buffer = buffer;
    a.views[i].offset = position - a.buffer_starts[buffer];
}
