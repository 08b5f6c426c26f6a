// Packs and unpacks blocks on their way across the link. src/codec/ describes the format, and
// writes the very same bytes. A thread block takes one block, and works on it in shared memory,
// so that the link sees only whole, consecutive lines.

#include "common.cuh"

constexpr u32 BLOCK = 8192;
constexpr u32 LINE = 64;
constexpr u32 CELL = BLOCK + 2 * LINE;
constexpr u32 WARPS = THREADS / WARP;

enum Shape : u32 { WORDS16, WORDS32, WORDS64, WORDS128, WORDS256, FLOATS32, FLOATS64, OFFSETS32, OFFSETS64, VIEWS };
enum Codec : u32 { RAW, PLANES, WHOLE, LENGTHS, DICTIONARY, TEXT };

struct PackingArgument {
    u8* host;
    u8* device;
    u64 shape;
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

// Packs a block into work. It writes the header, and the payload unless the block is raw.
INLINE void pack(Work& work, const u8* from, u32 shape) {
    // A slice may start at any row.
    if (u64(from) % 16 == 0) copy_units<uint4>(work.block, from, BLOCK);
    else if (u64(from) % 4 == 0) copy_units<u32>(work.block, from, BLOCK);
    else copy_units<u8>(work.block, from, BLOCK);
    if (threadIdx.x == 0) work.header = {LINE + BLOCK, RAW};
    __syncthreads();
    if (shape == VIEWS) pack_views(work);
    else pack_planes(work, shape);
    __syncthreads();
}

KERNEL(pack_blocks, PackingArgument) {
    __shared__ Work work;
    pack(work, a.device + u64(blockIdx.x) * BLOCK, a.shape);
    if (work.header.codec == RAW) copy_units<uint4>(work.payload, work.block, BLOCK);
    __syncthreads();
    copy_units<uint4>(a.host + u64(blockIdx.x) * CELL, &work, work.header.len);
}

KERNEL(measure_blocks, PackingArgument) {
    __shared__ Work work;
    __shared__ ulonglong2 sample;
    if (a.count == 0) return;
    ulonglong2* on_host = (ulonglong2*)a.host + blockIdx.x;
    if (threadIdx.x == 0) sample = *on_host;
    __syncthreads();
    pack(work, (const u8*)sample.x, sample.y);
    if (threadIdx.x == 0) on_host->y = work.header.len;
}

KERNEL(unpack_blocks, PackingArgument) {
    __shared__ Work work;
    // The GPU reads two lines at a time, so the second comes with the header.
    const u8* cell = a.host + u64(blockIdx.x) * CELL;
    copy_units<uint4>(&work, cell, 2 * LINE);
    __syncthreads();
    copy_units<uint4>(work.payload + LINE, cell + 2 * LINE, max(u32(work.header.len), 2 * LINE) - 2 * LINE);
    __syncthreads();
    const u8* block = work.block;
    if (work.header.codec == RAW) block = work.payload;
    else if (a.shape == VIEWS) unpack_views(work);
    else unpack_planes(work, a.shape);
    __syncthreads();
    copy_units<uint4>(a.device + u64(blockIdx.x) * BLOCK, block, BLOCK);
}
