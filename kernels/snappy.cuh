// Snappy. A stream is a chain of elements, each a literal or a copy of earlier output, and only an
// element tells where the next one starts. So the block reads an element at every byte of a window,
// and finds the true chain by pointer doubling. Copies of copies are resolved in the same way.
#pragma once

#include "cursor.cuh"

constexpr u32 WINDOW = TILE;
// The most bytes that one window's elements produce. Those past it are parsed again.
constexpr u32 WINDOW_OUTPUT = 8 * TILE;
// An element has at least two bytes.
constexpr u32 ELEMENTS_EACH = WINDOW / 2 / THREADS;

struct Element {
    u32 header, len, offset;
    bool is_literal;

    // Reads five bytes, whatever the element's length. Neighbouring threads meet every kind, so this
    // does not branch.
    INLINE static Element at(const u8* window, u32 position) {
        const u32* words = (const u32*)window + position / 4;
        u64 bytes = (u64(words[1]) << 32 | words[0]) >> position % 4 * 8;
        u32 kind = bytes & 3, code = u8(bytes) >> 2;
        bool is_long = !kind && code >= 60;
        u32 extra = is_long ? code - 59 : 0x4210 >> 4 * kind & 7;
        u32 number = u32(bytes >> 8) & u32((1ull << 8 * extra) - 1);
        // A length past any page's need not be exact.
        u32 len = kind == 1 ? (code & 7) + 4 : (is_long ? min(number, 1u << 30) : code) + 1;
        return {1 + extra, len, kind == 1 ? code >> 3 << 8 | number : number, !kind};
    }

    INLINE u32 size() const { return header + (is_literal ? len : 0); }
};

struct SnappyWindow {
    alignas(4) u8 input[WINDOW + 8];
    // For each byte, where a chain from there leaves its warp's part of the window.
    u16 exits[WINDOW];
    Ranks is_element;
    u16 positions[WINDOW / 2];
    // For each element, how far back a copy's source lies. A literal has the complement of how far
    // on its input lies, plus WINDOW_OUTPUT.
    i32 sources[WINDOW / 2];
    // For each 32 bytes of output, those that start an element, and the element of the first.
    u32 starts[WINDOW_OUTPUT / WARP];
    u16 first_element[WINDOW_OUTPUT / WARP];
    // For each byte of a tile of output, its value, or the earlier byte that it equals.
    u16 cells[TILE];
    u32 consumed, produced;

    // Lists the elements that lie wholly in the first `len` bytes.
    INLINE void find_elements(u32 len) {
        u32 start = threadIdx.x / WARP * WARP * STEPS, end = start + WARP * STEPS;
        u32 jumps[STEPS], visited[STEPS];
        EACH_STEP(k) {
            u32 position = start + k * WARP + lane();
            u32 next = position + Element::at(input, position).size();
            jumps[k] = next <= len ? next : WINDOW;
            visited[k] = u32(next <= len) << lane();
            // Four doublings pass the 16 elements that 32 bytes can hold.
            for (u32 round = 0; round < 4; round++) {
                u32 further = __shfl_sync(ALL_LANES, jumps[k], jumps[k] % WARP);
                u32 more = __shfl_sync(ALL_LANES, visited[k], jumps[k] % WARP);
                if (jumps[k] / WARP == position / WARP) jumps[k] = further, visited[k] |= more;
            }
        }
        EACH_STEP(back) {
            u32 k = STEPS - 1 - back;
            exits[start + k * WARP + lane()] = jumps[k] < end ? exits[jumps[k]] : jumps[k];
            __syncwarp();
        }
        __syncthreads();
        u32 entry = 0;
        while (entry < start) entry = exits[entry];
        EACH_STEP(k) {
            u32 word = start / WARP + k;
            u32 chain = __shfl_sync(ALL_LANES, visited[k], entry % WARP);
            u32 next = __shfl_sync(ALL_LANES, jumps[k], entry % WARP);
            if (lane() == 0) is_element.words[word] = entry / WARP == word ? chain : 0;
            if (entry / WARP == word) entry = next;
        }
        is_element.count();
        EACH_STEP(k) {
            u32 i = k * THREADS + threadIdx.x;
            if (is_element.has(i)) positions[is_element.rank(i)] = i;
        }
        __syncthreads();
    }

    // Gives each element its place in the output. `behind` bytes are written, and `ahead` are not.
    INLINE bool place_elements(u32 behind, u32 ahead) {
        u32 first = threadIdx.x * ELEMENTS_EACH, count = is_element.total(), sum = 0, total;
        u32 end = min(first + ELEMENTS_EACH, count);
        for (u32 word = threadIdx.x; word < WINDOW_OUTPUT / WARP; word += THREADS) starts[word] = 0;
#pragma unroll
        for (u32 k = 0; k < ELEMENTS_EACH; k++)
            sum += first + k < end ? Element::at(input, positions[first + k]).len : 0;
        u32 start = scan_block(sum, total);
        bool is_bad = false;
#pragma unroll 1
        for (u32 i = first; i < end && start <= WINDOW_OUTPUT; i++) {
            u32 position = positions[i];
            Element element = Element::at(input, position);
            u32 next = start + element.len;
            if (next > WINDOW_OUTPUT) {
                consumed = position, produced = start;
                break;
            }
            if (i == count - 1) consumed = position + element.size(), produced = next;
            is_bad |= next > ahead || (!element.is_literal && element.offset - 1 >= behind + start);
            sources[i] =
                element.is_literal ? ~(WINDOW_OUTPUT + position + element.header - start) : element.offset;
            atomicOr(&starts[start / WARP], 1u << start % WARP);
#pragma unroll 1
            for (u32 word = (start + WARP - 1) / WARP; word * WARP < next; word++) first_element[word] = i;
            start = next;
        }
        return !__syncthreads_or(is_bad);
    }

    // Writes the tile of the window's output that starts at `first`. All before it must be written.
    INLINE void write_tile(u8* to, u32 first) {
        constexpr u32 KNOWN = 0x8000;
        u32 mine[STEPS], steps = steps_below(first + threadIdx.x, THREADS, produced);
        // The loads of earlier output come after all the lookups, so that they wait together.
        i32 earlier[STEPS];
        u32 up_to_me = (2u << lane()) - 2;
        EACH_STEP(k) {
            u32 place = min(first + k * THREADS + threadIdx.x, produced - 1), word = place / WARP;
            i32 source = sources[first_element[word] + __popc(starts[word] & up_to_me)];
            bool is_literal = source < 0 && k < steps;
            earlier[k] = source < 0 || k >= steps ? i32(first) : i32(place) - source;
            u32 byte = input[is_literal ? place + ~source - WINDOW_OUTPUT : 0];
            mine[k] = source < 0 || k >= steps ? KNOWN | byte : earlier[k] - first;
        }
        EACH_STEP(k) if (earlier[k] < i32(first)) mine[k] = KNOWN | to[earlier[k]];
        for (;;) {
            u32 all = KNOWN;
            EACH_STEP(k) cells[k * THREADS + threadIdx.x] = mine[k], all &= mine[k];
            if (!__syncthreads_or(!all)) break;
            EACH_STEP(k) if (mine[k] < KNOWN) mine[k] = cells[mine[k]];
            __syncthreads();
        }
        EACH_STEP(k) if (k < steps) to[first + k * THREADS + threadIdx.x] = mine[k];
        __syncthreads();
    }
};

INLINE bool decompress(Cursor from, u8* to, u32 len) {
    __shared__ SnappyWindow window;
    u64 claimed;
    if (!from.varint(claimed) || from.position > 5 || claimed != len) return false;
    u32 written = 0;
    while (from.left()) {
        u32 available = min(from.left(), WINDOW);
        __syncthreads();
        EACH_STEP(k) {
            u32 i = k * THREADS + threadIdx.x;
            window.input[i] = i < available ? from.here()[i] : 0;
        }
        __syncthreads();
        Element first = Element::at(window.input, 0);
        if (first.size() > available) {
            // Only a long literal may reach past the window. It is most of what does not compress.
            if (first.size() > from.left() || first.len > len - written) return false;
            copy_bytes(to + written, from.here() + first.header, first.len);
            from.position += first.size(), written += first.len;
            continue;
        }
        window.find_elements(available);
        if (!window.place_elements(written, len - written)) return false;
        for (u32 tile = 0; tile < window.produced; tile += TILE) window.write_tile(to + written, tile);
        from.position += window.consumed, written += window.produced;
    }
    return written == len;
}

struct SnappyPage {
    u64 from, to;
    u32 from_len, to_len, plain_len, unused;
};

struct DecompressPages {
    const SnappyPage* pages;
    u64 count;
    const u8* sent;
    u8* scratch;
    u64* fault;
};

DENSE_KERNEL(decompress_pages, DecompressPages, 4) {
    SnappyPage page = a.pages[blockIdx.x];
    const u8* from = a.sent + page.from;
    u8* to = a.scratch + page.to;
    copy_bytes(to, from, page.plain_len);
    Cursor stream{from + page.plain_len, 0, page.from_len - page.plain_len};
    if (!decompress(stream, to + page.plain_len, page.to_len - page.plain_len)) raise(a.fault, 1);
}
