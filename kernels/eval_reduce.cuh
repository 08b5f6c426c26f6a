// Accumulators. Floats are always added in the same order: a thread's rows, the warp's lanes, its tiles, the block's
// warps, and the blocks.
#pragma once

#include "eval_rows.cuh"

union Accumulator {
    i128 integers[2];
    double floats[4];
};

template <class T>
INLINE T from_lane_across(T value, u32 distance) {
    if constexpr (sizeof(T) < 16) return __shfl_xor_sync(ALL_LANES, value, distance);
    else return join_words(from_lane_across(u64(value), distance), from_lane_across(u64(value >> 64), distance));
}

template <class T>
INLINE T sum_of_warp(T value) {
#pragma unroll
    for (u32 distance = WARP / 2; distance; distance /= 2) value += from_lane_across(value, distance);
    return value;
}

// Calls body with a function that tells whether one value beats another. Any float beats NaN.
template <class Number, class Body>
INLINE void with_ranking(u32 ranking, const Body& body) {
    switch (ranking) {
        case 0: body([](Number x, Number y) { return x < y; }); break;
        case GREATER_WINS: body([](Number x, Number y) { return x > y; }); break;
        case OF_FLOATS: body([](Number x, Number y) { return !(as_float(x) >= as_float(y)) && as_float(x) == as_float(x); }); break;
        case OF_FLOATS | GREATER_WINS:
            body([](Number x, Number y) { return !(as_float(x) <= as_float(y)) && as_float(x) == as_float(x); });
            break;
        default:
            if constexpr (IS_WIDE<Number>) body([=](i128 x, i128 y) { return order_of_texts(x, y) == (ranking & GREATER_WINS ? GREATER : LESS); });
    }
}

// This is the formula of Chan, Golub and LeVeque.
INLINE void merge_moments(double (&into)[4], double count, double mean, double squares) {
    if (count == 0) return;
    double shift = mean - into[1], share = count / (into[0] + count);
    into[2] += into[0] == 0 ? squares : squares + shift * shift * into[0] * share;
    into[1] += shift * share;
    into[0] += count;
}

// `op` has the opcode, and above that the mode.
OUTLINE void merge(u32 op, Accumulator& into, const Accumulator& other) {
    switch (u8(op)) {
        case FLOAT_SUM: into.floats[0] += other.floats[0]; break;
        case MOMENTS: merge_moments(into.floats, other.floats[0], other.floats[1], other.floats[2]); break;
        case EXTREME:
            with_ranking<i128>(op >> 8, [&](auto beats) {
                if (other.integers[1] && (!into.integers[1] || beats(other.integers[0], into.integers[0]))) into = other;
            });
            break;
        default: into.integers[0] += other.integers[0], into.integers[1] += other.integers[1];
    }
}

// Adds the `wanted` rows of a tile to their warp's accumulator.
template <class Number, class Unsigned>
INLINE void accumulate(u32 code, u32 mode, const Rows<Number>& rows, u32 wanted, Accumulator& into) {
    // Most tiles want all their rows, and then no row needs a test.
    auto each_wanted = [&](auto body) {
        if (!IS_WIDE<Number> && __all_sync(ALL_LANES, wanted == ALL_ROWS)) {
            EACH_ROW(k) body(k);
        } else {
            EACH_ROW(k) if (has(wanted, k)) body(k);
        }
    };
    switch (code) {
        case COUNT: {
            u32 count = sum_of_warp(__popc(mode ? wanted & rows.truth : wanted));
            if (lane() == 0) into.integers[0] += count;
            break;
        }
        case SUM: {
            // The halves are added apart, so neither sum can overflow.
            constexpr u32 HALF = 4 * sizeof(Number);
            Number lower = 0, upper = 0;
            each_wanted([&](u32 k) { lower += Unsigned(rows.bits[k]) << HALF >> HALF, upper += rows.bits[k] >> HALF; });
            lower = sum_of_warp(lower), upper = sum_of_warp(upper);
            if (lane() == 0) into.integers[0] += lower, into.integers[1] += upper;
            break;
        }
        case FLOAT_SUM:
        case MOMENTS: {
            double sum = 0, squares = 0;
            each_wanted([&](u32 k) { sum += rows.float_at(k); });
            sum = sum_of_warp(sum);
            if (code == FLOAT_SUM) {
                if (lane() == 0) into.floats[0] += sum;
                break;
            }
            double count = sum_of_warp(__popc(wanted)), mean = sum / count;
            EACH_ROW(k) if (has(wanted, k)) squares += (rows.float_at(k) - mean) * (rows.float_at(k) - mean);
            squares = sum_of_warp(squares);
            if (lane() == 0) merge_moments(into.floats, count, mean, squares);
            break;
        }
        default:
            with_ranking<Number>(mode, [&](auto beats) {
                Number best = into.integers[0];
                bool has_best = u32(into.integers[1]), improves = !has_best;
                each_wanted([&](u32 k) { improves |= beats(rows.bits[k], best); });
                // Few tiles after the first have a new extreme, so most end here.
                if (!__any_sync(ALL_LANES, improves)) return;
                EACH_ROW(k) if (has(wanted, k) && (!has_best || beats(rows.bits[k], best))) best = rows.bits[k], has_best = true;
#pragma unroll 1
                for (u32 distance = WARP / 2; distance; distance /= 2) {
                    Number other = from_lane_across(best, distance);
                    if (from_lane_across(u32(has_best), distance) && (!has_best || beats(other, best))) best = other, has_best = true;
                }
                __syncwarp();
                if (lane() == 0) into.integers[0] = best, into.integers[1] = has_best;
                __syncwarp();
            });
    }
}

struct MergeAccumulators {
    const u64* ops;
    const Accumulator* partials;
    u64 count, partials_each;
    Accumulator* to;
};

KERNEL(merge_accumulators, MergeAccumulators) {
    __shared__ Accumulator sums[THREADS];
    u32 op = a.ops[blockIdx.x], own = threadIdx.x;
    sums[own] = {};
    for (u64 block = own; block < a.partials_each; block += THREADS) merge(op, sums[own], a.partials[blockIdx.x * a.partials_each + block]);
    for (u32 distance = THREADS / 2; distance; distance /= 2) {
        __syncthreads();
        if (own < distance) merge(op, sums[own], sums[own + distance]);
    }
    if (own == 0) a.to[blockIdx.x] = sums[0];
}
