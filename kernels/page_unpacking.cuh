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

constexpr u32 UNKNOWN = ~0u;

// Strings that each follow their length. Only one's length tells where the next one starts.
struct PlainStrings {
    const u8* bytes;
    u32 len;

    // Returns where the string after this one starts, or UNKNOWN if none can start here.
    INLINE u32 next(u32 position) const {
        if (len - position < 4) return UNKNOWN;
        u32 string_len = load_u32(bytes + position);
        return string_len <= len - position - 4 ? position + 4 + string_len : UNKNOWN;
    }

    // Follows the strings from `position` until one starts at `end` or later, and counts them.
    INLINE u32 walk(u32 position, u32 end, u32& count) const {
        while (position < end && (position = next(position)) != UNKNOWN) count++;
        return position;
    }

    // Four bytes of text are a length past any page, so few places pass for a start. The commonest
    // false one is the byte before a true one.
    INLINE u32 guess_start(u32 first, u32 end) const {
        constexpr u32 LONGEST_SEARCH = 1024;
        for (u32 position = first; position < min(end, first + LONGEST_SEARCH); position++) {
            u32 second = next(position);
            if (second == UNKNOWN || next(position + 1) != UNKNOWN) continue;
            if (second == len || next(second) != UNKNOWN) return position;
        }
        return UNKNOWN;
    }
};

// Finds up to `most` such strings. Each thread takes a part of the page, and walks it from a guess.
// It then joins up with the thread before it, again and again until none changes. So a wrong guess
// costs only time: each round settles at least one more thread.
INLINE u32 find_plain_strings(Cursor from, u32 most, u32* starts) {
    __shared__ u32 exits[THREADS], first_stuck;
    PlainStrings strings{from.bytes, from.len};
    u32 part = from.left() / THREADS + 1;
    u32 first = min(from.position + threadIdx.x * part, from.len), end = min(first + part, from.len);
    u32 guess = threadIdx.x ? strings.guess_start(first, end) : first, guessed_count = 0;
    u32 guessed_exit = strings.walk(guess, end, guessed_count);
    u32 entry = guess, exit = guessed_exit, count = guessed_count;
    if (threadIdx.x == 0) first_stuck = THREADS, starts[0] = first + 4;
    for (bool has_changed = true;;) {
        exits[threadIdx.x] = exit;
        if (!__syncthreads_or(has_changed)) break;
        u32 earlier = threadIdx.x ? exits[threadIdx.x - 1] : UNKNOWN;
        __syncthreads();
        has_changed = earlier != UNKNOWN && earlier != entry;
        if (!has_changed) continue;
        entry = earlier, count = 0;
        exit = strings.walk(entry, min(guess, end), count);
        if (exit == guess) exit = guessed_exit, count += guessed_count;
        else exit = strings.walk(exit, end, count);
    }
    // The strings end where a thread is stuck, and what later ones have found is chance.
    if (exit == UNKNOWN) atomicMin(&first_stuck, threadIdx.x);
    __syncthreads();
    if (threadIdx.x > first_stuck) count = 0;
    u32 total, before = scan_block(count, total);
    for (u32 i = before; i < min(before + count, most); i++) starts[i + 1] = 4 + (entry = strings.next(entry));
    return min(total, most);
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
