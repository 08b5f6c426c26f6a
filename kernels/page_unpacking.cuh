// Turns the encodings that can be read only in order into arrays in scratch space, from which the
// other kernels take any value.
#pragma once

#include "strings.cuh"

// Writers use 4 or 8. The limit bounds the work for each value.
constexpr u32 MOST_MINIBLOCKS = 64;

// Decodes DELTA_BINARY_PACKED numbers, and leaves the cursor after them. Every thread parses every
// header, so all agree on the outcome.
__device__ __noinline__ bool read_deltas(Cursor& from, u32 most, Integers to, u32& count) {
    u64 block_len, miniblocks, claimed, last;
    if (!from.varint(block_len) || !from.varint(miniblocks) || !from.varint(claimed) || !from.zigzag(last))
        return false;
    if (claimed > most || miniblocks - 1 >= MOST_MINIBLOCKS || block_len - 1 >= 1 << 24) return false;
    u32 miniblock_len = u32(block_len) / u32(miniblocks);
    if (block_len % 128 || miniblock_len % 32 || miniblock_len * miniblocks != block_len) return false;
    count = claimed;
    if (count && threadIdx.x == 0) to.set(0, last);

    for (u32 done = 1; done < count; done += block_len) {
        u64 least;
        if (!from.zigzag(least) || miniblocks > from.left()) return false;
        const u8* widths = from.here();
        from.position += miniblocks;
        // The miniblocks after the last value have no bytes, whatever their widths say.
        u32 len = min(u32(block_len), count - done), all_widths = 0;
#pragma unroll 1
        for (u32 miniblock = 0; miniblock * miniblock_len < len; miniblock++) {
            if (widths[miniblock] > 8 * to.width) return false;
            all_widths += widths[miniblock];
        }
        if (u64(all_widths) * (miniblock_len / 8) > from.left()) return false;

        for (u32 first = 0; first < len; first += THREADS) {
            u32 i = first + threadIdx.x;
            u64 delta = 0, total;
            if (i < len) {
                u32 miniblock = i / miniblock_len, width = widths[miniblock], bit = i % miniblock_len * width;
#pragma unroll 1
                for (u32 earlier = 0; earlier < miniblock; earlier++) bit += widths[earlier] * miniblock_len;
                if (width) delta = load_bits(from.here(), bit, min(width, 32u));
                if (width > 32) delta |= u64(load_bits(from.here(), bit + 32, width - 32)) << 32;
                delta += least;
            }
            u64 value = last + scan_block(delta, total) + delta;
            if (i < len) to.set(done + i, value);
            last += total;
        }
        from.position += all_widths * (miniblock_len / 8);
    }
    __syncthreads();
    return true;
}

// Finds up to `most` strings that each follow their length. One thread follows the lengths, through
// windows that all threads bring into shared memory.
INLINE u32 find_plain_strings(Cursor from, u32 most, u32* starts) {
    __shared__ u32 window[TILE + 1], position, count;
    if (threadIdx.x == 0) position = from.position, count = 0, starts[0] = from.position + 4;
    for (;;) {
        __syncthreads();
        u32 first = position, len = min(from.len - first, 4 * TILE);
        if (len < 4 || count == most) return count;
        u32 skipped = u64(from.bytes + first) % 4;
        const u32* words = (const u32*)(from.bytes + first - skipped);
        for (u32 i = threadIdx.x; 4 * i < skipped + len; i += THREADS) window[i] = words[i];
        __syncthreads();
        if (threadIdx.x != 0) continue;
        u32 at = 0, found = count, left = from.len - first;
        while (at + 4 <= len && found < most) {
            u32 word = (skipped + at) / 4;
            u32 string_len = __funnelshift_r(window[word], window[word + 1], (skipped + at) % 4 * 8);
            if (string_len > left - at - 4) {
                at = left;
                break;
            }
            at += 4 + string_len;
            starts[++found] = first + at + 4;
        }
        position = first + at, count = found;
    }
}

// Finds strings that lie end to end after all their lengths.
INLINE bool find_joined_strings(Cursor from, u32 most, u32* starts, u32& count) {
    if (!read_deltas(from, most, {starts + 1, 4}, count)) return false;
    if (threadIdx.x == 0) starts[0] = from.position;
    u64 end = from.position;
    for (u32 first = 0; first < count; first += THREADS) {
        u32 i = first + threadIdx.x;
        u64 len = i < count ? starts[i + 1] : 0, total;
        u64 before = scan_block(len, total);
        if (i < count) starts[i + 1] = end + before + len;
        end += total;
    }
    return end <= from.len;
}

// Checks that no prefix is longer than the string before it, and finds the parents.
INLINE bool link_prefixes(const Strings& strings, u32 count) {
    for (u32 first = 0; first < count; first += THREADS) {
        u32 i = first + threadIdx.x, prefix = i < count ? strings.prefixes[i] : 0;
        bool is_bad = prefix && (i == 0 || prefix > u64(strings.prefixes[i - 1]) + strings.own_len(i - 1));
        if (__syncthreads_or(is_bad)) return false;
        // The first string has no prefix, which ends the search. Earlier rounds' parents shorten it.
        u32 parent = i - 1;
        while (prefix && strings.prefixes[parent] >= prefix)
            parent = parent >= first ? parent - 1 : strings.parents[parent];
        if (i < count) strings.parents[i] = parent;
    }
    return true;
}

INLINE bool unpack_strings(const PageRange& a, const OpenPage& open, u32& count) {
    const PageInfo& page = open.page;
    Strings strings = Strings::of(a, page);
    Cursor from = open.values;
    u32 prefixes = 0;
    if (page.encoding == PLAIN) {
        count = find_plain_strings(from, page.values, strings.starts);
    } else {
        if (strings.prefixes && !read_deltas(from, page.values, {strings.prefixes, 4}, prefixes)) return false;
        if (!find_joined_strings(from, page.values, strings.starts, count)) return false;
    }
    __syncthreads();
    // Strings with prefixes are checked as UTF-8 once they are assembled.
    if (strings.prefixes) return prefixes == count && link_prefixes(strings, count);
    for (u32 i = threadIdx.x; open.column.is_utf8 && i < count; i += THREADS)
        if (!is_utf8(strings.bytes + strings.starts[i], strings.own_len(i))) return false;
    return true;
}

KERNEL(unpack_pages, PageRange) {
    __shared__ OpenPage open;
    if (a.pages[a.my_index()].unpacked == NONE || !open.open(a)) return;
    const PageInfo& page = open.page;
    Cursor from = open.values;
    u32 count = 0;
    // A page of nulls may have no bytes of values.
    bool is_sound = !from.left() || (page.encoding == DELTAS
                                         ? read_deltas(from, page.values, {a.unpacked(page), open.chunk.width}, count)
                                         : unpack_strings(a, open, count));
    if (!is_sound || (page.is_dictionary && count != page.values)) a.refuse();
    if (threadIdx.x == 0) a.unpacked_count(page) = count;
}
