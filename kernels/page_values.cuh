// Decoding pages of Booleans and of values of one width, flat or in lists.
#pragma once

#include "pages.cuh"

constexpr i64 NANOSECONDS_PER_DAY = 86400000000000;
constexpr i64 JULIAN_DAY_OF_EPOCH = 2440588;

// The cases that this refuses have an answer or an error on the host.
__device__ __noinline__ bool int96_time(const ChunkInfo& chunk, const u8* from, u64& time) {
    i64 nanoseconds = load_u64(from), day = i32(load_u32(from + 8)) - JULIAN_DAY_OF_EPOCH;
    i64 steps_per_day = NANOSECONDS_PER_DAY / chunk.time_step, steps = nanoseconds / chunk.time_step;
    time = u64(day) * steps_per_day + steps;
    return u64(nanoseconds) < NANOSECONDS_PER_DAY && steps * chunk.time_step == nanoseconds &&
           (day < 0 ? -day : day) < i64(NONE / 2) / steps_per_day && (chunk.is_gregorian || day >= 0);
}

// Where a page's values lie, whatever their encoding.
struct Values {
    const u8* first;
    // The distance between two values, and that between two bytes of one.
    u32 step, stride;
    u32 count;

    INLINE static Values of(const PageRange& a, const OpenPage& open) {
        u32 width = open.chunk.width, len = open.values.left();
        if (open.chunk.conversion == BIT) return {open.values.here(), 0, 0, open.has_keys() ? 2 : 8 * len};
        switch (open.page.encoding) {
            case SPLIT: return {open.values.here(), 1, len / width, len / width};
            case DELTAS: return {a.unpacked(open.page), width, 1, a.unpacked_count(open.page)};
            case KEYS: break;
            default: return {open.values.here(), width, 1, len / width};
        }
        const u8* entries = open.chunk.conversion == CATEGORY
                                ? open.column.categories + u64(open.chunk.dictionary) * width
                                : a.bytes_of(a.pages[open.chunk.dictionary]);
        return {entries, width, 1, open.chunk.entries};
    }

    // Writes the value at `index`, or zeros for a null.
    INLINE bool write(const OpenPage& open, u32 slot, bool is_valid, u32 index) const {
        ValueConversion conversion = open.chunk.conversion;
        u32 from_width = open.chunk.width, width = open.column.width;
        const u8* from = first + u64(index) * step;
        u8* to = open.column.values + u64(slot) * width;
        if (conversion == BYTES) {
#pragma unroll 1
            for (u32 i = 0; i < width; i++) to[i] = is_valid ? from[i * stride] : 0;
            return true;
        }
        u64 low = 0, high = 0;
        if (!is_valid) {
        } else if (conversion == INT96_TIME) {
            u64 time;
            if (!int96_time(open.chunk, from, time)) return false;
            low = time;
        } else if (conversion != BIG_ENDIAN_INTEGER && stride == 1 && (from_width == 4 || from_width == 8)) {
            low = from_width == 4 ? i64(i32(load_u32(from))) : load_u64(from);
            high = i64(low) >> 63;
        } else {
            // The bytes are shifted in from the most significant on, which also gives the sign.
#pragma unroll 1
            for (u32 i = 0; i < from_width; i++) {
                u8 byte = from[(conversion == BIG_ENDIAN_INTEGER ? i : from_width - 1 - i) * stride];
                if (i == 0) low = high = i64(i8(byte)) >> 63;
                high = high << 8 | low >> 56, low = low << 8 | byte;
            }
        }
        if (width <= 8) {
            Integers{to, width}.set(0, low);
        } else {
            u64 sign = i64(high) >> 63;
            ((ulonglong2*)to)[0] = {low, high};
            if (width == 32) ((ulonglong2*)to)[1] = {sign, sign};
        }
        return true;
    }

    // Writes the value of a tile's place and its validity, if it is wanted. All lanes must call this.
    INLINE void put(const PageRange& a, const OpenPage& open, u32 i, u32 before, bool is_wanted, u32 slot) const {
        bool is_valid = is_wanted && open.is_valid.has(i);
        u32 index = is_valid ? open.index_at(i, before) : 0;
        if (is_valid && index >= count) a.refuse(), is_valid = false;
        set_bits(open.column.validity, slot, is_valid);
        if (open.chunk.conversion == BIT)
            set_bits(open.column.bits, slot, is_valid && (open.has_keys() ? index : load_bits(first, index, 1)));
        else if (is_wanted && !write(open, slot, is_valid, index))
            a.refuse();
    }
};

KERNEL(decode_values, PageRange) {
    __shared__ OpenPage open;
    if (!open.open(a) || open.page.is_dictionary) return;
    Values values = Values::of(a, open);
    u32 before = 0, nulls = 0;
    for (u32 first = 0, end = open.flat_end(); first < end; first += TILE) {
        u32 count = min(TILE, end - first);
        if (!open.read_levels(count) || !open.read_keys()) return a.refuse();
        EACH_IN_TILE(i) {
            u32 row = open.page.first_row + first + i;
            bool is_wanted = i < count && open.wants(row);
            nulls += is_wanted && !open.is_valid.has(i);
            values.put(a, open, i, before, is_wanted, row);
        }
        before += open.is_valid.total();
    }
    add_block(a.nulls + 2 * open.chunk.column, nulls);
}

// A place of a list's page is an item, or stands for an empty or a null list. A null list of a fixed
// size has slots all the same. A row may have begun in an earlier page.
KERNEL(decode_lists, PageRange) {
    __shared__ OpenPage open;
    __shared__ Ranks starts_row, is_item, is_null_list;
    if (!open.open(a) || open.page.is_dictionary) return;
    const ColumnInfo& column = open.column;
    Values values = Values::of(a, open);
    u32 item_level = open.chunk.item_level, list_len = column.list_len;
    u32 before = 0, next_row = open.page.first_row, null_lists = 0;
    u64 next_slot = a.is_measuring() ? 0 : a.starts[a.my_index()], nulls = 0;
    auto row_at = [&](u32 i) { return next_row + starts_row.rank(i) + starts_row.has(i) - 1; };

    for (u32 first = 0; first < open.page.values; first += TILE) {
        u32 count = min(TILE, open.page.values - first);
        bool is_bad = false;
        if (!read_runs(open.repetition, count, open.numbers)) return a.refuse();
        starts_row.mark([&](u32 i) {
            is_bad |= i < count && open.numbers[i] > 1;
            return i < count && open.numbers[i] == 0;
        });
        if (!open.read_levels(count)) return a.refuse();
        auto is_wanted = [&](u32 i) { return i < count && open.wants(row_at(i)); };
        is_item.mark([&](u32 i) {
            is_bad |= i < count && open.numbers[i] < item_level && !starts_row.has(i);
            return is_wanted(i) && open.numbers[i] >= item_level;
        });
        is_null_list.mark([&](u32 i) { return is_wanted(i) && open.numbers[i] + 1 < item_level; });
        if (__syncthreads_or(is_bad) || (!a.is_measuring() && !open.read_keys())) return a.refuse();

        if (!a.is_measuring()) EACH_IN_TILE(i) {
            u32 row = row_at(i), slot = next_slot + is_item.rank(i) + is_null_list.rank(i) * list_len;
            bool is_start = is_wanted(i) && starts_row.has(i);
            set_bits(column.list_validity, row, is_start && !is_null_list.has(i));
            values.put(a, open, i, before, is_item.has(i), slot);
            nulls += is_item.has(i) && !open.is_valid.has(i);
            if (!is_start) continue;
            if (!list_len) {
                column.offsets.set(row, slot);
                if (row + 1 == column.rows) column.offsets.set(row + 1, column.total);
            } else if (slot != row * list_len) {
                a.refuse();
            } else if (is_null_list.has(i)) {
                nulls += list_len;
#pragma unroll 1
                for (u64 byte = 0; byte < list_len * column.width; byte++)
                    column.values[slot * column.width + byte] = 0;
            }
        }
        before += open.is_valid.total(), next_row += starts_row.total(), null_lists += is_null_list.total();
        next_slot += is_item.total() + u64(is_null_list.total()) * list_len;
    }

    if (next_row - open.page.first_row != open.page.rows) return a.refuse();
    if (a.is_measuring()) {
        if (threadIdx.x == 0) a.sizes[a.my_index()] = next_slot;
    } else {
        add_block(a.nulls + 2 * open.chunk.column, nulls);
        if (threadIdx.x == 0 && null_lists) atomicAdd(a.nulls + 2 * open.chunk.column + 1, u64(null_lists));
    }
}
