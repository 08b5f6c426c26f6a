// Decoding pages of text or bytes, to offsets or to views. The same kernel first measures them.
#pragma once

#include "strings.cuh"

constexpr u32 LONGEST_INLINE = 12;

// The text of one tile, in shared memory.
struct TextTile {
    // Where each place's bytes end in the tile's part of the payload.
    u32 ends[TILE];
    // These are first the places' strings, and then how far their bytes lie from where they go.
    u32 sources[TILE];

    // Turns sizes into their ends, and returns the last.
    INLINE u32 add_up() {
        __syncthreads();
        u32* mine = ends + threadIdx.x * STEPS;
        u32 sum = 0, total;
        EACH_STEP(k) sum += mine[k];
        sum = scan_block(sum, total);
        EACH_STEP(k) mine[k] = sum += mine[k];
        __syncthreads();
        return total;
    }

    INLINE u32 place_of(u32 byte) const {
        u32 place = 0;
        for (u32 step = TILE / 2; step; step /= 2)
            if (ends[place + step - 1] <= byte) place += step;
        return place;
    }

    // A thread takes an aligned word of the payload, so the work is even whatever the lengths.
    INLINE void copy(u8* to, const u8* from, u32 len) const {
        __syncthreads();
        u32 skipped = u64(to) % 8;
        for (u32 word = 8 * threadIdx.x; len && word < skipped + len; word += 8 * THREADS) {
            u32 first = max(word, skipped) - skipped, end = min(word + 8 - skipped, len);
            u32 place = place_of(first);
            bool is_whole = end - first == 8;
            u64 bytes = 0;
            if (is_whole && ends[place] >= end) {
                bytes = load_u64(from + (first + sources[place]));
            } else {
#pragma unroll 1
                for (u32 i = first; i < end; i++) {
                    if (ends[place] <= i && ends[++place] <= i) place = place_of(i);
                    u8 byte = from[i + sources[place]];
                    bytes |= u64(byte) << 8 * (i - first);
                    if (!is_whole) to[i] = byte;
                }
            }
            if (is_whole) *(u64*)(to + first) = bytes;
        }
    }
};

INLINE uint4 make_view(const u8* text, u32 len, u32 buffer, u32 offset) {
    if (len > LONGEST_INLINE) return {len, load_u32(text), buffer, offset};
    u32 words[3] = {};
#pragma unroll
    for (u32 i = 0; i < 3; i++)
        if (4 * i < len) words[i] = load_bits(text + 4 * i, 0, 8 * min(len - 4 * i, 4u));
    return {len, words[0], words[1], words[2]};
}

// Views of long entries point into one copy of their dictionary's page.
INLINE void share_dictionary(const PageRange& a, const OpenPage& open) {
    Strings entries = Strings::of(a, open.page);
    bool has_long = false;
    for (u32 i = threadIdx.x; i < open.page.values; i += THREADS) has_long |= entries.own_len(i) > LONGEST_INLINE;
    if (!__syncthreads_or(has_long)) return;
    if (!a.is_measuring()) copy_bytes(open.column.payload + a.starts[a.my_index()], entries.bytes, open.page.len);
    else if (threadIdx.x == 0) a.sizes[a.my_index()] = open.page.len;
}

KERNEL(decode_text, PageRange) {
    __shared__ OpenPage open;
    __shared__ TextTile tile;
    constexpr u32 NO_STRING = ~0u;
    if (!open.open(a)) return;
    const ColumnInfo& column = open.column;
    bool has_views = column.width, shares_entries = has_views && open.has_keys();
    if (open.page.is_dictionary) return has_views ? share_dictionary(a, open) : void();
    if (shares_entries && a.is_measuring()) return;

    const PageInfo& source = open.has_keys() ? a.pages[open.chunk.dictionary] : open.page;
    Strings strings = Strings::of(a, source);
    u32 available = a.unpacked_count(source), before = 0, nulls = 0;
    u32 next_byte = a.is_measuring() ? 0 : a.starts[shares_entries ? open.chunk.dictionary : a.my_index()];
    u64 measured = 0;
    for (u32 first = 0, end = open.flat_end(); first < end; first += TILE) {
        u32 count = min(TILE, end - first), first_row = open.page.first_row + first;
        if (!open.read_levels(count) || !open.read_keys()) return a.refuse();
        EACH_IN_TILE(i) {
            bool is_valid = open.is_valid.has(i) && open.wants(first_row + i);
            u32 index = is_valid ? open.index_at(i, before) : NO_STRING;
            if (is_valid && index >= available) a.refuse(), index = NO_STRING;
            u32 len = index == NO_STRING || shares_entries ? 0 : strings.len(index);
            measured += tile.ends[i] = has_views && len <= LONGEST_INLINE ? 0 : len;
            tile.sources[i] = index;
        }
        before += open.is_valid.total();
        if (a.is_measuring()) continue;

        u32 total = shares_entries ? 0 : tile.add_up();
        EACH_IN_TILE(i) {
            u32 row = first_row + i, index = tile.sources[i];
            bool is_valid = index != NO_STRING;
            set_bits(column.validity, row, is_valid);
            if (i >= count || !open.wants(row)) continue;
            nulls += !is_valid;
            u32 start = i && total ? tile.ends[i - 1] : 0;
            u32 from = is_valid ? strings.starts[index] : 0, len = is_valid ? strings.len(index) : 0;
            const u8* text = strings.bytes + from;
            uint4* view = (uint4*)column.values + row;
            if (is_valid && strings.prefixes) {
                u8* to = has_views && len <= LONGEST_INLINE ? (u8*)view + 4 : column.payload + next_byte + start;
                strings.assemble(index, to);
                if (column.is_utf8 && !is_utf8(to, len)) a.refuse();
                text = to;
            }
            tile.sources[i] = from - start;
            if (has_views) {
                *view = make_view(text, len, column.payload_index, next_byte + (shares_entries ? from : start));
            } else {
                column.offsets.set(row, next_byte + start);
                if (row + 1 == column.rows) column.offsets.set(row + 1, column.total);
            }
        }
        if (!strings.prefixes) tile.copy(column.payload + next_byte, strings.bytes, total);
        next_byte += total;
    }
    add_block(a.is_measuring() ? a.sizes + a.my_index() : a.nulls + 2 * open.chunk.column,
              a.is_measuring() ? measured : nulls);
}
