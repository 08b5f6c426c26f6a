// Listing a part of a random permutation, with no table and no sort.
#pragma once

#include "common.cuh"

struct Permutation {
    static constexpr u64 ROUNDS = 12;
    u64 key, len, low_bits, high_bits;

    static INLINE u64 mix(u64 value) {
        value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
        value = (value ^ value >> 27) * 0x94d049bb133111eb;
        return value ^ value >> 31;
    }

    INLINE u64 at(u64 position) const {
        do {
            for (u64 round = 1; round <= ROUNDS; round++) {
                u64 low = position & ((1ull << low_bits) - 1);
                u64 high = position >> low_bits ^ mix((key + round * 0x9e3779b97f4a7c15) ^ low);
                position = low << high_bits | (high & ((1ull << high_bits) - 1));
            }
        } while (position >= len);
        return position;
    }
};

struct ListPermuted {
    Permutation permutation;
    u64 first, len;
    u64* to;
};

KERNEL(list_permuted, ListPermuted) {
    u64 i = thread_index();
    if (i < a.len) a.to[i] = a.permutation.at(a.first + i);
}
