// The strings of a page, once `unpack_pages` has found them.
#pragma once

#include "pages.cuh"

__device__ __noinline__ bool is_utf8(const u8* text, u32 len) {
    for (u32 i = 0; i < len;) {
        if (len - i >= 4 && !(load_u32(text + i) & 0x80808080)) {
            i += 4;
            continue;
        }
        u32 lead = text[i++];
        if (lead < 0x80) continue;
        u32 more = lead < 0xe0 ? 1 : lead < 0xf0 ? 2 : 3, point = lead & 0x3f >> more;
        if (lead < 0xc2 || lead > 0xf4 || more > len - i) return false;
#pragma unroll 1
        for (u32 end = i + more; i < end; i++) {
            if (text[i] >> 6 != 2) return false;
            point = point << 6 | (text[i] & 0x3f);
        }
        u32 least = more == 1 ? 0x80 : more == 2 ? 0x800 : 0x10000;
        if (point < least || point > 0x10ffff || point >> 11 == 0xd800 >> 11) return false;
    }
    return true;
}

struct Strings {
    const u8* bytes;
    // Where each string's own bytes start in the page, and where one more's would.
    u32* starts;
    // A string of the encoding PREFIXES begins with this many bytes of the one before it. Its parent
    // is the last string before it that has fewer such bytes.
    u32 *prefixes, *parents;
    // The bytes between two strings, which hold a length.
    u32 gap;

    INLINE static Strings of(const PageRange& a, const PageInfo& page) {
        u32* starts = (u32*)a.unpacked(page);
        u32* prefixes = page.encoding == PREFIXES ? starts + page.values + 1 : nullptr;
        return {a.bytes_of(page), starts, prefixes, prefixes + page.values, page.encoding == PLAIN ? 4u : 0};
    }

    INLINE u32 own_len(u32 i) const { return starts[i + 1] - starts[i] - gap; }
    INLINE u32 len(u32 i) const { return own_len(i) + (prefixes ? prefixes[i] : 0); }

    // Writes a string of the encoding PREFIXES, from its end back.
    INLINE void assemble(u32 i, u8* to) const {
        for (u32 end = len(i); end; i = parents[i]) {
            u32 prefix = prefixes[i];
#pragma unroll 1
            for (; end > prefix; end--) to[end - 1] = bytes[starts[i] + end - 1 - prefix];
        }
    }
};
