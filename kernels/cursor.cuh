// Reading bytes and variable-length integers, with every length checked.
#pragma once

#include "block.cuh"

// No page is longer than 256 MiB, so its bits can be counted in 32 bits.
struct Cursor {
    const u8* bytes;
    u32 position, len;

    INLINE u32 left() const { return len - position; }
    INLINE const u8* here() const { return bytes + position; }

    INLINE bool varint(u64& value) {
        // Nearly every header of a run is one byte.
        if (position < len && (value = bytes[position]) < 0x80) return position++, true;
        value = 0;
#pragma unroll 1
        for (u32 shift = 0; shift < 64 && position < len; shift += 7) {
            u32 byte = bytes[position++];
            value |= u64(byte & 0x7f) << shift;
            if (byte < 0x80) return true;
        }
        return false;
    }

    INLINE bool zigzag(u64& value) {
        if (!varint(value)) return false;
        value = value >> 1 ^ -(value & 1);
        return true;
    }
};
