// Looking values up among categories, and writing each row's code.
#pragma once

#include "numbers.cuh"

INLINE u64 hash_of_word(u64 word) {
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return word ^ word >> 31;
}

INLINE u64 hash_of_bytes(const u8* bytes, u64 len) {
    u64 hash = 0xcbf29ce484222325;
#pragma unroll 1
    for (u64 i = 0; i < len; i++) hash = (hash ^ bytes[i]) * 0x100000001b3;
    return hash_of_word(hash);
}

struct CategoryTable {
    const u64* slots;
    u64 mask;
    const u64* offsets;
    const u8* bytes;
    u64 is_signed;

    INLINE bool has_bytes(u64 code, const u8* wanted, u64 len) const {
        u64 start = offsets[code];
        if (offsets[code + 1] - start != len) return false;
#pragma unroll 1
        for (u64 i = 0; i < len; i++)
            if (bytes[start + i] != wanted[i]) return false;
        return true;
    }

    // At least half of the slots are empty, so the search ends.
    template <class IsWanted>
    INLINE u64 find(u64 hash, const IsWanted& is_wanted) const {
        for (u64 slot = hash & mask;; slot = slot + 1 & mask) {
            u64 code = slots[2 * slot + 1];
            if (code == NONE || (slots[2 * slot] == hash && is_wanted(code))) return code;
        }
    }
};

enum KeyLayout { INTEGER_KEYS, OFFSET_KEYS, VIEW_KEYS };

struct FindCategories {
    CategoryTable table;
    u64 layout;
    Integers values;
    Bits validity;
    u64 payload, limit, len;
    u64* to;
    FaultWord fault;

    // Finds a row's bytes, and returns whether they lie within the column.
    INLINE bool locate(u64 row, const u8*& bytes, u64& size) const {
        if (layout == OFFSET_KEYS) {
            u64 start = values.at(row);
            size = values.at(row + 1) - start;
            bytes = (const u8*)payload + start;
            return start <= limit && size <= limit - start;
        }
        const u32* view = (const u32*)values.address + 4 * row;
        size = view[0];
        bytes = (const u8*)(view + 1);
        if (size <= 12) return true;
        u64 buffer = view[2], offset = view[3];
        if (buffer >= limit) return false;
        const u64* entry = (const u64*)payload + 2 * buffer;
        bytes = (const u8*)entry[0] + offset;
        return offset + size <= entry[1];
    }

    INLINE u64 code_at(u64 row) const {
        if (!validity.at(row)) return NONE;
        if (layout == INTEGER_KEYS) {
            u64 value = values.at(row);
            if (value >> 63 && values.is_signed != table.is_signed) return NONE;
            return table.find(hash_of_word(value), [](u64) { return true; });
        }
        const u8* bytes;
        u64 size;
        if (!locate(row, bytes, size)) {
            fault.report(row);
            return NONE;
        }
        return table.find(hash_of_bytes(bytes, size), [&](u64 code) { return table.has_bytes(code, bytes, size); });
    }
};

KERNEL(find_categories, FindCategories) {
    u64 row = thread_index();
    if (row < a.len) a.to[row] = a.code_at(row);
}

struct WriteCodes {
    const u64* indices;
    Bits validity;
    const u64* codes;
    u64 len, to, type, if_null, if_unknown;
    FaultWord inexact, null, unknown;
};

KERNEL(write_codes, WriteCodes) {
    u64 first = u64(blockIdx.x) * TILE + threadIdx.x, values[STEPS];
    u32 steps = steps_below(first, THREADS, a.len), nulls = 0, unknowns = 0;
    EACH_STEP(k) {
        values[k] = 0;
        if (k < steps) {
            u64 row = first + k * THREADS, index = a.indices ? a.indices[row] : row;
            if (index == NONE || !a.validity.at(index)) nulls |= 1 << k;
            else values[k] = a.codes ? a.codes[index] : index;
            unknowns |= u32(values[k] == NONE) << k;
        }
    }
    u32 changed = convert_steps(false, false, a.type, values) & ~unknowns;
    if (changed) a.inexact.report(first + (__ffs(changed) - 1) * THREADS);
    if (nulls) a.null.report(first + (__ffs(nulls) - 1) * THREADS);
    if (unknowns) a.unknown.report(first + (__ffs(unknowns) - 1) * THREADS);
    with_word(width_of(a.type), [&](auto word) {
        auto to = (decltype(word)*)a.to + first;
        EACH_STEP(k) {
            if (k < steps) to[k * THREADS] = nulls >> k & 1 ? a.if_null : unknowns >> k & 1 ? a.if_unknown : values[k];
        }
    });
}
