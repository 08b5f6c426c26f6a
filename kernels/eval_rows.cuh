// A thread's rows of one value, how they are loaded, and the operations that give a new value.
#pragma once

#include "eval_text.cuh"

// A thread has 64 bytes of values. Its rows lie a warp apart, and row `k` has bit `k` of each mask.
template <class Number>
constexpr u32 ROWS = 64 / sizeof(Number);
template <class Number>
constexpr bool IS_WIDE = sizeof(Number) == 16;
constexpr u32 ALL_ROWS = 0xff;

#define EACH_ROW(k) _Pragma("unroll") for (u32 k = 0; k < ROWS<Number>; k++)
#define MASK_OF(k, condition) [&] { u32 mask = 0; EACH_ROW(k) if (condition) mask |= 1u << k; return mask; }()

INLINE bool has(u32 mask, u32 k) { return mask & 1u << k; }
INLINE u32 pick(u32 mask, u32 if_set, u32 if_clear) { return (if_set & mask) | (if_clear & ~mask); }

// A Boolean is only its bit in `truth`.
template <class Number>
struct Rows {
    Number bits[ROWS<Number>];
    u32 valid, faulty, truth, chosen;

    INLINE double float_at(u32 k) const { return as_float(bits[k]); }

    INLINE void set(u32 k, Outcome outcome) {
        bits[k] = outcome.bits;
        truth = pick(1u << k, u32(outcome.bits) << k, truth);
        if (outcome.state == Outcome::FAULTY || (!IS_WIDE<Number> && !fits_word(outcome.bits))) faulty |= 1u << k;
        if (outcome.state == Outcome::IS_NULL) valid &= ~(1u << k);
    }

    INLINE void take(u32 mask, const Rows& other) {
        EACH_ROW(k) bits[k] = has(mask, k) ? other.bits[k] : bits[k];
        valid = pick(mask, other.valid, valid);
        faulty = pick(mask, other.faulty, faulty);
        truth = pick(mask, other.truth, truth);
    }

    INLINE void push(u8* slot, bool is_boolean) const {
        ((u32*)slot)[lane()] = __byte_perm(__byte_perm(valid, faulty, 0x40), __byte_perm(truth, chosen, 0x40), 0x5410);
        if (!is_boolean) EACH_ROW(k) ((Number*)(slot + 4 * WARP))[k * WARP + lane()] = bits[k];
    }

    INLINE void pop(const u8* slot, bool is_boolean) {
        u32 flags = ((const u32*)slot)[lane()];
        valid = flags & ALL_ROWS, faulty = flags >> 8 & ALL_ROWS, truth = flags >> 16, chosen = flags >> 24;
        if (!is_boolean) EACH_ROW(k) bits[k] = ((const Number*)(slot + 4 * WARP))[k * WARP + lane()];
    }
};

// Reads one row of text, of a dictionary or of a rare type. It is faulty if it points out of bounds.
OUTLINE Outcome load_row(const Input& input, u32 storage, u32 key_storage, u64 row, u64 data) {
    if (key_storage) {
        row = Integers{(void*)input.keys, 1u << (key_storage - I8) % 4, key_storage <= I64}.at(row);
        if (row >= input.entries) return OVERFLOWED;
        if (!input.validity.at(row)) return NO_VALUE;
    }
    const u64* pair = (const u64*)input.values + 2 * row;
    switch (storage) {
        case NO_STORAGE: return {0};
        case U64: return {((const u64*)input.values)[row]};
        case I128: return {join_words(pair[0], pair[1])};
        case F16: return {as_bits(from_half(((const u16*)input.values)[row]))};
        case F32: return {as_bits(((const float*)input.values)[row])};
        case BITS: return {Bits{input.values}.at(row)};
        case FIXED_BYTES: return {join_words(input.values + row * input.limit, input.limit)};
        case OFFSETS:
        case LARGE_OFFSETS: {
            Integers offsets{(void*)input.values, storage == OFFSETS ? 4u : 8u, true};
            u64 start = offsets.at(row), end = offsets.at(row + 1);
            return start <= end && end <= input.limit ? Outcome{join_words(input.payload + start, end - start)} : OVERFLOWED;
        }
        case VIEWS: {
            u64 len = u32(pair[0]);
            if (len <= 12) return {join_words(u64(pair) + 4, len)};
            u64 place = pair[1], buffer = u32(place), offset = place >> 32;
            const u64* payload = (const u64*)(data + input.payload) + 2 * buffer;
            return buffer < input.limit && offset + len <= payload[1] ? Outcome{join_words(payload[0] + offset, len)} : OVERFLOWED;
        }
        default: return {i64(Integers{(void*)input.values, 1u << (storage - I8) % 4, storage <= I64}.at(row))};
    }
}

template <class Number>
INLINE u32 load_bits(Bits bits, u64 row, u32 live) {
    if (!bits.position) return ALL_ROWS;
    const u8* bytes = (const u8*)((bits.position + row) / 8);
    u32 own = 1u << (bits.position + row) % 8;
    u8 loaded[ROWS<Number>];
    EACH_ROW(k) loaded[k] = has(live, k) ? __ldg(bytes + k * WARP / 8) : 0;
    return MASK_OF(k, loaded[k] & own);
}

// Loads the live rows from `row` on, and returns those that point out of bounds. Text that is not loaded is empty.
template <bool IS_PLAIN, class Number>
INLINE u32 load(Rows<Number>& to, const Input& input, u32 storage, u32 key_storage, u64 row, u32 live, u64 data) {
    auto load_as = [&](auto stored) {
        const auto* values = (const decltype(stored)*)input.values + row;
        EACH_ROW(k) to.bits[k] = has(live, k) ? __ldg(values + k * WARP) : 0;
    };
    switch (!IS_PLAIN && key_storage ? VIEWS : storage) {
        case NO_STORAGE: break;
        case I8: load_as(i8()); break;
        case I16: load_as(i16()); break;
        case I32: load_as(i32()); break;
        case I64: load_as(i64()); break;
        case U8: load_as(u8()); break;
        case U16: load_as(u16()); break;
        case U32: load_as(u32()); break;
        case F32:
            load_as(u32());
            EACH_ROW(k) to.bits[k] = as_bits(__uint_as_float(to.bits[k]));
            break;
        case BITS: to.truth = load_bits<Number>(Bits{input.values}, row, live); break;
        case I128:
            if constexpr (IS_WIDE<Number>) {
                const u64* words = (const u64*)input.values + 2 * row;
                EACH_ROW(k) to.bits[k] = has(live, k) ? join_words(__ldg(words + 2 * k * WARP), __ldg(words + 2 * k * WARP + 1)) : 0;
            }
            break;
        default: {
            if (IS_PLAIN) break;
            to.valid = live & load_bits<Number>(key_storage ? input.key_validity : input.validity, row, live);
            EACH_ROW(k) to.set(k, has(to.valid, k) ? load_row(input, storage, key_storage, row + k * WARP, data) : NO_VALUE);
            u32 out_of_bounds = to.faulty;
            to.faulty = 0;
            return out_of_bounds;
        }
    }
    to.valid = load_bits<Number>(input.validity, row, live);
    return 0;
}

// Returns the live rows of a column of integers that lie in a range. It keeps no value, and so is much shorter than
// a load and two comparisons.
template <class Number>
INLINE u32 rows_in_range(const Input& input, u32 storage, u64 row, u32 live, i64 low, i64 high) {
    Rows<Number> rows{};
    load<true>(rows, input, storage, NO_STORAGE, row, live, 0);
    auto saturated = [](Number bits) { return fits_word(bits) ? i64(bits) : i64((~0ull >> 1) + (bits < 0)); };
    return low > high ? 0 : live & rows.valid & MASK_OF(k, u64(saturated(rows.bits[k])) - low <= u64(high) - low);
}

// Applies the operations that decide for themselves what a null gives.
template <class Number>
INLINE void apply_to_nulls(u32 code, u32 mode, Rows<Number>& left, const Rows<Number>& right) {
    switch (code) {
        case AND:
        case OR: {
            u32 decisive = code == OR ? ALL_ROWS : 0;
            auto decides = [&](const Rows<Number>& rows) { return rows.valid & ~rows.faulty & ~(rows.truth ^ decisive); };
            u32 decided = decides(left) | decides(right);
            left.faulty = (left.faulty | right.faulty) & ~decided;
            left.valid = decided | left.faulty | (left.valid & right.valid);
            left.truth = ~(decided ^ decisive);
            break;
        }
        case IS_NULL: left.truth = ~left.valid, left.valid = ALL_ROWS; break;
        case CHOOSE:
            left.chosen = right.faulty | (right.valid & right.truth);
            left.faulty = right.faulty | (left.faulty & left.chosen);
            left.valid = right.faulty | (left.valid & left.chosen);
            break;
        default: {
            u32 taken = ~(code == OTHERWISE ? left.chosen : left.valid);
            if (code == CLIP) {
                bool is_lower = mode & GREATER_WINS;
                if (mode & OF_FLOATS) taken = MASK_OF(k, is_lower ? left.float_at(k) < right.float_at(k) : left.float_at(k) > right.float_at(k));
                else taken = MASK_OF(k, (left.bits[k] < right.bits[k]) == is_lower);
                taken = (taken | right.faulty) & left.valid & ~left.faulty & right.valid;
            }
            left.take(taken & ALL_ROWS, right);
        }
    }
}

INLINE u32 among_orders(u32 orders, u32 less, u32 equal) {
    return (orders & LESS ? less : 0) | (orders & EQUAL ? equal : 0) | (orders & GREATER ? ~(less | equal) : 0);
}

// Applies the operations for which a null operand gives a null.
template <class Number, class Unsigned, bool IS_PLAIN>
INLINE void apply(u32 code, u32 mode, Rows<Number>& left, const Rows<Number>& right, u32 live, u64 data) {
    left.valid &= right.valid;
    left.faulty |= right.faulty;
    auto with_floats = [&](auto function) {
        EACH_ROW(k) left.bits[k] = as_bits(function(left.float_at(k), right.float_at(k)));
    };
    // Most numbers fit one word, and then need no call.
    bool are_words = true;
    if (IS_WIDE<Number> && (code == MULTIPLY || code == TO_FLOAT)) {
        EACH_ROW(k) are_words &= fits_word(left.bits[k]) && fits_word(right.bits[k]);
    }
    switch (IS_PLAIN || are_words && (IS_WIDE<Number> || code != MULTIPLY || !mode) ? code : RANK) {
        case NOT: left.truth = ~left.truth; break;
        case FROM_BOOLEAN: EACH_ROW(k) left.bits[k] = has(left.truth, k); break;
        case ADD:
            EACH_ROW(k) {
                Number sum = Unsigned(left.bits[k]) + Unsigned(right.bits[k]);
                if (((left.bits[k] ^ sum) & (right.bits[k] ^ sum)) < 0) left.faulty |= 1u << k;
                left.bits[k] = sum;
            }
            break;
        case SUBTRACT:
            EACH_ROW(k) {
                Number difference = Unsigned(left.bits[k]) - Unsigned(right.bits[k]);
                if (((left.bits[k] ^ difference) & (left.bits[k] ^ right.bits[k])) < 0) left.faulty |= 1u << k;
                left.bits[k] = difference;
            }
            break;
        case MULTIPLY:
            EACH_ROW(k) {
                i128 product = join_words(u64(left.bits[k]) * u64(right.bits[k]), __mul64hi(left.bits[k], right.bits[k]));
                if (!IS_WIDE<Number> && !fits_word(product)) left.faulty |= 1u << k;
                left.bits[k] = product;
            }
            break;
        case CHECK_BITS: left.faulty |= MASK_OF(k, Unsigned(left.bits[k]) - Unsigned(right.bits[k]) >> mode != 0); break;
        case CHECK_MAGNITUDE: left.faulty |= MASK_OF(k, left.bits[k] >= right.bits[k] || left.bits[k] <= -right.bits[k]); break;
        case COMPARE:
            left.truth = among_orders(mode, MASK_OF(k, left.bits[k] < right.bits[k]), MASK_OF(k, left.bits[k] == right.bits[k]));
            break;
        case FLOAT_COMPARE: {
            u32 at_most = MASK_OF(k, left.float_at(k) <= right.float_at(k) || right.float_at(k) != right.float_at(k));
            u32 at_least = MASK_OF(k, left.float_at(k) >= right.float_at(k) || left.float_at(k) != left.float_at(k));
            left.truth = among_orders(mode, ~at_least, at_most & at_least);
            break;
        }
        case FLOAT_ADD: with_floats([](double x, double y) { return x + y; }); break;
        case FLOAT_SUBTRACT: with_floats([](double x, double y) { return x - y; }); break;
        case FLOAT_MULTIPLY: with_floats([](double x, double y) { return x * y; }); break;
        case FLOAT_DIVIDE: with_floats([](double x, double y) { return x / y; }); break;
        case TO_FLOAT: EACH_ROW(k) left.bits[k] = as_bits(double(i64(left.bits[k]))); break;
        default: {
            if (IS_PLAIN) break;
            u32 sound = live & left.valid & ~left.faulty;
            EACH_ROW(k) {
                if (!has(sound, k)) continue;
                Outcome outcome = code < TEXT_COMPARE ? apply_to_numbers(code, mode, left.bits[k], right.bits[k])
                                                      : apply_with_memory(code, mode, left.bits[k], right.bits[k], data);
                if (!IS_WIDE<Number> && code == MULTIPLY && !fits_word(outcome.bits)) outcome.bits = i64((~0ull >> 1) + (outcome.bits < 0));
                left.set(k, outcome);
            }
        }
    }
    if (code >= FLOAT_ADD && code <= TO_FLOAT && mode != 8) EACH_ROW(k) left.bits[k] = as_bits(rounded(left.float_at(k), mode));
    left.faulty &= left.valid;
}
