// The module that makes tensors of lists and of categories.

#include "codes.cuh"
#include "numbers.cuh"

// The index of a place that lies past the end of its list.
constexpr u64 PADDING = NONE - 1;

struct ItemMap {
    const u64 *starts, *lens;
    u64 lists_per_row, places_per_list, group;

    INLINE u32 width() const { return lists_per_row * places_per_list; }

    INLINE u64 at(u64 row, u32 place) const {
        if (!starts) return row * places_per_list + place;
        u64 list = row * lists_per_row + place / u32(places_per_list), start = starts[list];
        u32 within = place % u32(places_per_list);
        if (start >= PADDING) return start;
        return lens && within >= lens[list] * group ? PADDING : start * group + within;
    }
};

struct MeasureLists {
    ItemMap map;
    u64 rows;
    Bits validity;
    Integers offsets, sizes;
    u64 fixed_size, limit, if_null;
    u64 *starts, *lens, *extremes;
    FaultWord fault;
};

KERNEL(measure_lists, MeasureLists) {
    u64 position = thread_index(), width = a.map.width();
    if (position >= a.rows * width) return;
    u64 row = position / width, list = a.map.at(row, position % width), start = list, len = 0;
    if (list < PADDING && !a.validity.at(list)) {
        start = a.if_null;
    } else if (list < PADDING) {
        start = list * a.fixed_size;
        len = a.fixed_size;
        if (a.offsets.address) {
            start = a.offsets.at(list);
            len = a.sizes.address ? a.sizes.at(list) : a.offsets.at(list + 1) - start;
        }
        if (start > a.limit || len > a.limit - start) {
            a.fault.report(row);
            start = PADDING;
            len = 0;
        } else if (a.extremes) {
            raise(a.extremes, len);
            raise(a.extremes + 1, ~len);
        }
    }
    a.starts[position] = start;
    a.lens[position] = len;
}

struct CoefficientCycle {
    const double* values;
    u64 repeats, period;

    INLINE double at(u32 place, double otherwise) const {
        return values ? values[place / u32(repeats) % u32(period)] : otherwise;
    }
};

struct ConvertItems {
    Conversion items;
    ItemMap map;
    CoefficientCycle scales, shifts;
    u64 rows, to, row_stride, place_stride, type, if_null, padding;
};

// Neighbouring threads take neighbouring places of a row, so both the reads and the writes are contiguous.
KERNEL(convert_items, ConvertItems) {
    const Numbers& from = a.items.from;
    u32 width = a.map.width();
    u64 first = u64(blockIdx.x) * TILE + threadIdx.x, first_row = first / width;
    u32 steps = steps_below(first, THREADS, a.rows * width);

    // The rows count from first_row. A thread divides once, and from then on only adds.
    u32 rows[STEPS], places[STEPS], row = 0, place = first - first_row * width;
    u32 rows_a_step = THREADS / width, places_a_step = THREADS % width;
    EACH_STEP(k) {
        rows[k] = row;
        places[k] = place;
        row += rows_a_step;
        place += places_a_step;
        if (place >= width) {
            place -= width;
            row++;
        }
    }

    u64 values[STEPS];
    u32 valid = 0, nulls = 0;
    EACH_STEP(k) {
        u64 item = k < steps ? a.map.at(first_row + rows[k], places[k]) : PADDING;
        bool is_valid = item < PADDING && from.validity.at(item);
        valid |= u32(is_valid) << k;
        nulls |= u32(!is_valid && item != PADDING) << k;
        values[k] = item;
    }
    if (from.type == BIT) {
        EACH_STEP(k) values[k] = (valid >> k & 1) && Bits{from.values}.at(values[k]);
    } else {
        with_word(width_of(from.type), [&](auto word) {
            EACH_STEP(k) values[k] = valid >> k & 1 ? ((const decltype(word)*)from.values)[values[k]] : 0;
        });
    }
    from.extend(values);

    const Scaling& scaling = a.items.scaling;
    if (scaling.is_set) {
        EACH_STEP(k) {
            double scale = a.scales.at(places[k], scaling.scale), shift = a.shifts.at(places[k], scaling.shift);
            values[k] = scaled(from, values[k], scale, shift);
        }
    }
    u32 changed = valid & convert_steps(from.is_float() || scaling.is_set, from.is_signed(), a.type, values);
    if (changed && a.items.inexact.word) a.items.inexact.report((first + (__ffs(changed) - 1) * THREADS) / width);
    if (nulls && a.items.null.word) a.items.null.report((first + (__ffs(nulls) - 1) * THREADS) / width);

    with_word(width_of(a.type), [&](auto word) {
        auto to = (decltype(word)*)a.to + first_row * a.row_stride;
        EACH_STEP(k) {
            u64 value = valid >> k & 1 ? values[k] : nulls >> k & 1 ? a.if_null : a.padding;
            if (k < steps) to[rows[k] * a.row_stride + places[k] * a.place_stride] = value;
        }
    });
}
