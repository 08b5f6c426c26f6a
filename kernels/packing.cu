// Packs and unpacks blocks on their way across the link. src/codec/ describes the format, and
// writes the very same bytes. A thread block takes one cell at a time, and works on it in shared
// memory, so that the link sees only whole, consecutive lines.

#include "common.cuh"

constexpr u32 BLOCK = 8192;
constexpr u32 LINE = 64;
constexpr u32 CELL = BLOCK + 2 * LINE;
constexpr u32 WARPS = THREADS / WARP;

enum Shape : u32 { WORDS16, WORDS32, WORDS64, WORDS128, WORDS256, FLOATS32, FLOATS64, OFFSETS32, OFFSETS64, VIEWS };
enum Codec : u32 { RAW, PLANES, DECIMAL, SCALED, LENGTHS, DICTIONARY, TEXT };

constexpr u32 MAX_PIECES = 64;
constexpr u32 PLAIN = 0xffff;

struct PieceEntry {
    u8* device;
    u32 len;
    u16 end_cell;
    u16 shape;
};

struct PackingArgument {
    u8* cells;
    u16 count;
    u16 blocks;
    u32 cells_per_task;
    PieceEntry pieces[MAX_PIECES];
};

struct MeasureArgument {
    ulonglong2* samples;
    u64 count;
};

struct Header {
    u64 len;
    u64 codec;
    u8 widths[8];
    u64 extra;
    u64 bases[4];
};

// This is a block's shared memory. The header and the payload together are a cell.
struct alignas(16) Work {
    Header header;
    u8 payload[BLOCK];
    u8 block[BLOCK];
    i64 partial[WARPS][4][2];
};

#include "packing_planes.cuh"
#include "packing_views.cuh"

template <class Unit>
INLINE void copy_units(void* to, const void* from, u32 len) {
#pragma unroll 2
    for (u32 i = threadIdx.x; i < len / sizeof(Unit); i += THREADS) ((Unit*)to)[i] = ((const Unit*)from)[i];
}

// The bytes that one cell stands for, on the host and on the device.
struct CellContent {
    u8* host;
    u8* device;
    u32 len;
    u32 shape;
};

// Finds a cell's piece. The search starts at `piece`, and leaves it at the one that was found.
INLINE CellContent content_of(const PackingArgument& a, u32 cell, u32& piece) {
    while (cell >= a.pieces[piece].end_cell) piece++;
    const PieceEntry& entry = a.pieces[piece];
    u32 first = piece ? a.pieces[piece - 1].end_cell : 0;
    u32 start = (cell - first) * BLOCK;
    // Within one task, plain bytes lie end to end.
    u32 from = entry.shape == PLAIN ? max(first, cell - cell % a.cells_per_task) : cell;
    return {a.cells + from * CELL + (cell - from) * BLOCK, entry.device + start, min(entry.len - start, BLOCK), entry.shape};
}

// Reads device memory into work.block. A slice may start and end at any row.
INLINE void load_block(Work& work, const u8* from, u32 len) {
    if ((u64(from) | len) % 16 == 0) copy_units<uint4>(work.block, from, len);
    else if ((u64(from) | len) % 4 == 0) copy_units<u32>(work.block, from, len);
    else copy_units<u8>(work.block, from, len);
}

// Packs a block into work. It writes the header, and the payload unless the block is raw.
INLINE void pack(Work& work, const u8* from, u32 shape) {
    load_block(work, from, BLOCK);
    if (threadIdx.x == 0) work.header = {LINE + BLOCK, RAW};
    __syncthreads();
    if (shape == VIEWS) pack_views(work);
    else pack_planes(work, shape);
    __syncthreads();
}

KERNEL(pack_blocks, PackingArgument) {
    __shared__ Work work;
    for (u32 index = blockIdx.x, piece = 0; index < a.count; index += gridDim.x) {
        CellContent content = content_of(a, index, piece);
        u8* cell = content.host;
        if (content.shape == PLAIN) {
            // The cell is written in whole units, so the last one is filled up.
            u32 padded = (content.len + 15) / 16 * 16;
            load_block(work, content.device, content.len);
            if (content.len + threadIdx.x < padded) work.block[content.len + threadIdx.x] = 0;
            __syncthreads();
            copy_units<uint4>(cell, work.block, padded);
        } else {
            pack(work, content.device, content.shape);
            if (work.header.codec == RAW) copy_units<uint4>(work.payload, work.block, BLOCK);
            __syncthreads();
            copy_units<uint4>(cell, &work, work.header.len);
        }
        __syncthreads();
    }
}

KERNEL(measure_blocks, MeasureArgument) {
    __shared__ Work work;
    __shared__ ulonglong2 sample;
    if (a.count == 0) return;
    ulonglong2* on_host = a.samples + blockIdx.x;
    if (threadIdx.x == 0) sample = *on_host;
    __syncthreads();
    pack(work, (const u8*)sample.x, sample.y);
    if (threadIdx.x == 0) on_host->y = work.header.len;
}

// Copies up to a block from the host. Each thread asks for all its units before it waits for one, since
// each wait is a round trip across the link.
INLINE void pull(void* to, const void* from, u32 len) {
    constexpr u32 UNITS = BLOCK / sizeof(uint4) / THREADS;
    uint4 units[UNITS];
#pragma unroll
    for (u32 k = 0, i = threadIdx.x; k < UNITS; k++, i += THREADS)
        if (i < len / sizeof(uint4)) units[k] = ((const uint4*)from)[i];
#pragma unroll
    for (u32 k = 0, i = threadIdx.x; k < UNITS; k++, i += THREADS)
        if (i < len / sizeof(uint4)) ((uint4*)to)[i] = units[k];
}

KERNEL(unpack_blocks, PackingArgument) {
    __shared__ Work work;
    for (u32 index = blockIdx.x, piece = 0; index < a.count; index += gridDim.x) {
        CellContent content = content_of(a, index, piece);
        const u8* cell = content.host;
        if (content.shape == PLAIN) {
            pull(content.device, cell, content.len);
            continue;
        }
        // The GPU reads two lines at a time, so the second comes with the header.
        pull(&work, cell, 2 * LINE);
        __syncthreads();
        pull(work.payload + LINE, cell + 2 * LINE, max(u32(work.header.len), 2 * LINE) - 2 * LINE);
        __syncthreads();
        const u8* block = work.block;
        if (work.header.codec == RAW) block = work.payload;
        else if (content.shape == VIEWS) unpack_views(work);
        else unpack_planes(work, content.shape);
        __syncthreads();
        copy_units<uint4>(content.device, block, BLOCK);
        __syncthreads();
    }
}
