// The interpreter's operations on one row's text, and its lookups in sets.
#pragma once

#include "eval_numbers.cuh"

struct Text {
    const u8* bytes;
    u64 len;

    INLINE explicit Text(i128 bits) : bytes((const u8*)u64(bits)), len(bits >> 64) {}

    // Returns how many of the other's first bytes it has at this place, up to `most`.
    INLINE u64 shared_with(Text other, u64 place, u64 most) const {
        u64 shared = 0;
#pragma unroll 1
        while (shared < most && bytes[place + shared] == other.bytes[shared]) shared++;
        return shared;
    }

    INLINE bool has_at(u64 place, Text part) const { return shared_with(part, place, part.len) == part.len; }

    INLINE u32 order_with(Text other) const {
        u64 most = min(len, other.len), shared = shared_with(other, 0, most);
        return shared < most ? order_of(bytes[shared], other.bytes[shared]) : order_of(len, other.len);
    }

    // A rolling hash keeps the time from growing with the product of the lengths. The part must not be longer.
    INLINE bool contains(Text part) const {
        constexpr u32 BASE = 0x9e3779b1;
        u32 wanted = 0, hash = 0, oldest = 1;
#pragma unroll 1
        for (u64 i = 0; i < part.len; i++) {
            wanted = wanted * BASE + part.bytes[i];
            hash = hash * BASE + bytes[i];
            oldest *= BASE;
        }
#pragma unroll 1
        for (u64 place = 0;; place++) {
            if (hash == wanted && has_at(place, part)) return true;
            if (place + part.len == len) return false;
            hash = hash * BASE + bytes[place + part.len] - bytes[place] * oldest;
        }
    }
};

OUTLINE u32 order_of_texts(i128 one, i128 other) { return Text(one).order_with(Text(other)); }

INLINE Outcome look_up(u32 code, bool has_text, i128 key, const u64* set, u64 data) {
    u64 low = 0, high = set[0];
    while (low < high) {
        u64 middle = low + (high - low) / 2;
        const u64* member = set + 1 + 3 * middle;
        i128 own = join_words(member[0] + (has_text ? data : 0), member[1]);
        u32 order = has_text ? Text(key).order_with(Text(own)) : order_of(key, own);
        if (order == EQUAL) return {code == RANK ? member[2] : 1};
        if (order == LESS) high = middle;
        else low = middle + 1;
    }
    return code == RANK ? OVERFLOWED : Outcome{0};
}

OUTLINE Outcome apply_with_memory(u32 code, u32 mode, i128 left, i128 right, u64 data) {
    if (code >= IS_IN) return look_up(code, mode, left, (const u64*)u64(right), data);
    Text text(left), other(right);
    if (code == TEXT_COMPARE) {
        bool needs_order = !(mode & LESS) != !(mode & GREATER);
        return {((!needs_order && text.len != other.len ? LESS : text.order_with(other)) & mode) != 0};
    }
    if (other.len > text.len) return {false};
    return {code == CONTAINS ? text.contains(other) : text.has_at(code == ENDS_WITH ? text.len - other.len : 0, other)};
}
