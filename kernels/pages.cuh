// The tables that describe a batch's pages, and what every kernel that reads a page needs: its
// sections, its levels and its keys.
#pragma once

#include "cursor.cuh"

enum PageEncoding : u32 { PLAIN, KEYS, BIT_RUNS, SPLIT, DELTAS, LENGTHS, PREFIXES };
enum ValueConversion : u32 { INTEGER, BIG_ENDIAN_INTEGER, INT96_TIME, BYTES, BIT, CATEGORY, TEXT };

constexpr u32 LENGTH_PREFIXED = ~0u;

struct PageInfo {
    u64 start, unpacked;
    u32 len, is_in_scratch, is_dictionary, chunk;
    PageEncoding encoding;
    u32 values, rows;
    i32 first_row;
    u32 repetition_len, definition_len;
};

struct ChunkInfo {
    u32 column, first_row, end_row, dictionary, entries;
    // These are the fields of Rust's ValueFormat.
    u32 item_level, max_level, width;
    ValueConversion conversion;
    u32 time_step, is_gregorian;
};

struct ColumnInfo {
    u64 width, list_len, is_utf8, rows, total;
    u8* values;
    Bits bits, validity, list_validity;
    Integers offsets;
    u8* payload;
    u64 payload_index;
    const u8* categories;
};

struct PageRange {
    const PageInfo* pages;
    const ChunkInfo* chunks;
    const ColumnInfo* columns;
    const u8* sent;
    u8* scratch;
    u64* fault;
    u64* nulls;
    u64* sizes;
    const u64* starts;
    u64 first, count;

    INLINE u32 my_index() const { return first + blockIdx.x; }
    INLINE bool is_measuring() const { return !starts; }
    INLINE void refuse() const { raise(fault, 1); }
    // The answer is the same in all the block's threads.
    INLINE bool has_failed() const { return __syncthreads_or(*(volatile u64*)fault != 0); }

    INLINE const u8* bytes_of(const PageInfo& page) const {
        return (page.is_in_scratch ? scratch : sent) + page.start;
    }

    // What `unpack_pages` leaves of a page starts with the number of its values.
    INLINE u32& unpacked_count(const PageInfo& page) const { return *(u32*)(scratch + page.unpacked); }
    INLINE u8* unpacked(const PageInfo& page) const { return scratch + page.unpacked + 8; }
};

// Takes `len` bytes from the front, or as many as the first four say.
INLINE bool take_section(Cursor& from, u32 len, Cursor& section) {
    if (len == LENGTH_PREFIXED) {
        if (from.left() < 4) return false;
        len = load_u32(from.here());
        from.position += 4;
    }
    if (len > from.left()) return false;
    section = {from.here(), 0, len};
    from.position += len;
    return true;
}

// Parquet's hybrid of run-length encoding and bit packing.
struct Runs {
    Cursor from;
    u32 width;
    // The current run has this many numbers left. `source` is the number, or a packed run's next bit.
    u32 left, source, is_packed;

    INLINE bool next_run() {
        while (!left) {
            u64 header;
            if (!from.varint(header) || header < 2 || header >> 32) return false;
            u32 len = header >> 1, bytes = (width + 7) / 8;
            is_packed = header & 1 && width;
            if (is_packed) {
                // Some writers leave out the end of the last group.
                bool is_whole = u64(len) * width <= from.left();
                bytes = is_whole ? len * width : from.left();
                left = is_whole ? 8 * len : 8 * bytes / width;
                source = 8 * from.position;
            } else {
                if (bytes > from.left()) return false;
                left = header & 1 ? 8 * min(len, 1u << 28) : len;
                source = bytes == 1 ? *from.here() : bytes ? load_bits(from.here(), 0, 8 * bytes) : 0;
            }
            from.position += bytes;
        }
        return true;
    }
};

// Reads the next `count` numbers of a tile, unless there are fewer. One thread lists some runs, and
// then all expand them.
__device__ __noinline__ bool read_runs(Runs& shared_runs, u32 count, u32* numbers) {
    constexpr u32 MOST_LISTED = 128;
    // A run's first place is doubled, and odd if the run is packed.
    __shared__ u32 firsts[MOST_LISTED], sources[MOST_LISTED], listed, covered;
    __syncthreads();
    const u8* bytes = shared_runs.from.bytes;
    u32 width = shared_runs.width;
    for (u32 done = 0; done < count;) {
        __syncthreads();
        if (threadIdx.x == 0) {
            Runs runs = shared_runs;
            u32 run = 0, end = done;
            for (; end < count && run < MOST_LISTED && runs.next_run(); run++) {
                u32 taken = min(runs.left, count - end);
                firsts[run] = 2 * end + runs.is_packed, sources[run] = runs.source;
                if (runs.is_packed) runs.source += taken * width;
                runs.left -= taken, end += taken;
            }
            shared_runs = runs, listed = run, covered = end;
        }
        __syncthreads();
        u32 runs = listed, end = covered;
        if (!runs) return false;
#pragma unroll 2
        for (u32 i = done + threadIdx.x; i < end; i += THREADS) {
            u32 run = 0;
            for (u32 step = 1u << (31 - __clz(runs)); step; step /= 2)
                if (run + step < runs && firsts[run + step] / 2 <= i) run += step;
            u32 first = firsts[run], source = sources[run];
            numbers[i] = first % 2 ? load_bits(bytes, source + (i - first / 2) * width, width) : source;
        }
        done = end;
    }
    __syncthreads();
    return true;
}

// A data page while its tiles are read, in shared memory.
struct OpenPage {
    PageInfo page;
    ChunkInfo chunk;
    ColumnInfo column;
    Runs repetition, definition, keys;
    // The section after the levels.
    Cursor values;
    Ranks is_valid;
    // These are a tile's levels, and then its keys.
    u32 numbers[TILE];

    INLINE bool has_keys() const { return page.encoding == KEYS || page.encoding == BIT_RUNS; }

    // Returns false if the page is refused, or an earlier one was.
    INLINE bool open(const PageRange& a) {
        bool is_bad = threadIdx.x == 0 && !find_sections(a);
        if (is_bad) a.refuse();
        return !__syncthreads_or(is_bad) && !a.has_failed();
    }

    INLINE bool find_sections(const PageRange& a) {
        page = a.pages[a.my_index()];
        chunk = a.chunks[page.chunk];
        column = a.columns[chunk.column];
        repetition = {{}, 1};
        definition = {{}, u32(32 - __clz(chunk.max_level))};
        keys = {{}, 1};
        values = {a.bytes_of(page), 0, page.len};
        if (!take_section(values, page.repetition_len, repetition.from)) return false;
        if (!take_section(values, page.definition_len, definition.from)) return false;
        // A page of nulls may end here.
        if (!values.left()) return true;
        if (page.encoding == BIT_RUNS) return take_section(values, LENGTH_PREFIXED, keys.from);
        if (page.encoding == KEYS) keys = {{values.here() + 1, 0, values.left() - 1}, *values.here()};
        return keys.width <= 32;
    }

    // Reads the definition levels of the next `count` places into `numbers`, and marks the valid.
    INLINE bool read_levels(u32 count) {
        u32 valid = chunk.max_level;
        if (valid && !read_runs(definition, count, numbers)) return false;
        bool is_bad = false;
        is_valid.mark([&](u32 i) {
            if (i >= count || !valid) return i < count;
            is_bad |= numbers[i] > valid;
            return numbers[i] == valid;
        });
        return !__syncthreads_or(is_bad);
    }

    // Replaces `numbers` by the keys of the tile's valid places, if the page has keys.
    INLINE bool read_keys() { return !has_keys() || read_runs(keys, is_valid.total(), numbers); }

    // Returns which value or entry a valid place has. The earlier tiles had `before` values.
    INLINE u32 index_at(u32 i, u32 before) const {
        return has_keys() ? numbers[is_valid.rank(i)] : before + is_valid.rank(i);
    }

    // A row before the batch's first is negative, and so a large number.
    INLINE bool wants(u32 row) const { return row >= chunk.first_row && row < chunk.end_row; }

    // Returns how many of a flat page's places lie before the end of the wanted rows.
    INLINE u32 flat_end() const { return min(page.values, chunk.end_row - page.first_row); }
};
