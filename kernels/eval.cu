// The module that evaluates expressions. A warp runs the whole program on one tile of rows after another, so
// values stay in registers, and choosing an operation costs once for a tile.

#include "eval_reduce.cuh"
#include "eval_top.cuh"

struct Output {
    u64 values;
    u64* lens;
    u32* validity;
};

struct Evaluation {
    Status* status;
    const Instruction* code;
    u64 code_len, data;
    const u64* segments;
    u64 segment_count, segment_words, tiles;
    u64 blocks, warps, warp_bytes;
    const u64* accumulator_ops;
    u64 accumulators;
    Accumulator* partials;
    Output output;
    Candidates candidates;
};

INLINE void report(u64& word, u32 rows, u64 first_number, u64 tag) {
    if (rows) raise(&word, ~(first_number + (__ffs(rows) - 1) * WARP << TAG_BITS | tag));
}

// Sets a tile's bits in a zeroed bitmap. A segment may start within a word, which it then shares.
template <class Number>
INLINE void store_bits(u32* bitmap, u64 row, u32 mask) {
    u32 word = 0;
    EACH_ROW(k) {
        u32 all = __ballot_sync(ALL_LANES, has(mask, k));
        if (lane() == k) word = all;
    }
    u64 first = row - lane(), shifted = u64(word) << first % 32;
    if (u32(shifted)) atomicOr(bitmap + first / 32 + lane(), u32(shifted));
    if (shifted >> 32) atomicOr(bitmap + first / 32 + lane() + 1, u32(shifted >> 32));
}

// A null or faulty row is stored as zero.
template <class Number>
INLINE void store(const Output& to, u32 storage, const Rows<Number>& rows, u64 row, u32 live) {
    u32 sound = live & rows.valid & ~rows.faulty;
    auto store_as = [&](u64 address, auto convert) {
        auto* values = (decltype(convert(Number()))*)address + row;
        EACH_ROW(k) if (has(live, k)) values[k * WARP] = convert(has(sound, k) ? rows.bits[k] : 0);
    };
    switch (storage) {
        case I8: case U8: store_as(to.values, [](Number bits) { return u8(bits); }); break;
        case I16: case U16: store_as(to.values, [](Number bits) { return u16(bits); }); break;
        case I32: case U32: store_as(to.values, [](Number bits) { return u32(bits); }); break;
        case F16: store_as(to.values, [](Number bits) { return to_half(as_float(bits)); }); break;
        case F32: store_as(to.values, [](Number bits) { return float(as_float(bits)); }); break;
        case BITS: store_bits<Number>((u32*)to.values, row, sound & rows.truth); break;
        case I128: if constexpr (IS_WIDE<Number>) store_as(to.values, [](i128 bits) { return bits; }); break;
        default:
            store_as(to.values, [](Number bits) { return u64(bits); });
            if constexpr (IS_WIDE<Number>) if (to.lens) store_as(u64(to.lens), [](i128 bits) { return u64(bits >> 64); });
    }
    if (to.validity) store_bits<Number>(to.validity, row, sound);
}

template <class Number, class Unsigned, bool IS_PLAIN>
INLINE void run_tile(const Evaluation& a, const Segment& segment, u64 row, Accumulator* accumulators) {
    u8* stack = (u8*)(accumulators + a.accumulators);
    u32 live = (1u << min(steps_below(row, WARP, segment.rows), ROWS<Number>)) - 1, doubtful = 0;
    const Input* inputs = (const Input*)(&segment + 1);
    Rows<Number> current{};
    for (const Instruction *next = a.code, *end = next + a.code_len; next < end; next++) {
        ulonglong2 head = __ldg((const ulonglong2*)next);
        u32 code = u8(head.x), mode = u8(head.x >> 8), source = u8(head.x >> 16), argument = head.x >> 32;
        if (code >= PUSH) {
            u32 faulty = code == REPORT ? doubtful : code >= STORE ? current.faulty : 0;
            if (faulty & live) report(a.status->overflow, faulty & live, segment.first_number + row, next->tag);
            switch (code) {
                case PUSH:
                    // Slots differ in size, so this one may lie on what other lanes have just popped.
                    __syncwarp();
                    current.push(stack + argument, mode);
                    break;
                case REPORT: break;
                case RESTRICT_TO_RANGE:
                    live = rows_in_range<Number>(inputs[u32(head.y)], u8(head.y >> 32), row, live, next->high, next->tag);
                    if (!__any_sync(ALL_LANES, live)) return;
                    break;
                case RESTRICT:
                case SAMPLE:
                    // Multiples of the golden ratio fall evenly, in step with no period of the rows.
                    if (code == SAMPLE) live &= MASK_OF(k, u32(segment.first_row + row + k * WARP) * 0x9e3779b9u < head.y);
                    else live &= current.valid & (current.truth | current.faulty), doubtful |= current.faulty;
                    if (!__any_sync(ALL_LANES, live)) return;
                    break;
                case STORE: store(a.output, mode, current, segment.first_row + row, live); break;
                case OFFER:
                    if constexpr (!IS_PLAIN) EACH_ROW(k) {
                        Candidate candidate{current.bits[k], segment.first_row + row + k * WARP, !has(current.valid & ~current.faulty, k)};
                        if (has(live, k)) offer(a.candidates, mode, candidate, &a.status->offered);
                    }
                    break;
                default:
                    accumulate<Number, Unsigned>(code, mode, current, live & current.valid & ~current.faulty, accumulators[argument]);
            }
            continue;
        }

        // Loading a column in its place spares a copy of all the registers.
        if (code == MOVE && source == INPUT && u16(head.y >> 32) <= I128 && u16(head.y >> 32) != U64) {
            current.faulty = 0;
            load<true>(current, inputs[u32(head.y)], u8(head.y >> 32), NO_STORAGE, row, live, 0);
            continue;
        }
        Rows<Number> operand{{}, ALL_ROWS};
        switch (source) {
            case INPUT: {
                u32 bad = load<IS_PLAIN>(operand, inputs[u32(head.y)], u8(head.y >> 32), u8(head.y >> 40), row, live, a.data);
                report(a.status->out_of_bounds, bad, segment.first_number + row, u32(head.y));
                break;
            }
            case STACK:
            case STACKED_BOOLEAN: operand.pop(stack + head.y, source == STACKED_BOOLEAN); break;
            case ROW_NUMBER: EACH_ROW(k) operand.bits[k] = segment.first_number + row + k * WARP; break;
            default: {
                Number constant = join_words(head.y + (source == DATA ? a.data : 0), IS_WIDE<Number> ? next->high : 0);
                EACH_ROW(k) operand.bits[k] = constant;
                operand.truth = constant & 1 ? ALL_ROWS : 0;
                if (source == NULL_CONSTANT) operand.valid = 0;
            }
        }
        if (code == MOVE || u8(head.x >> 24)) {
            Rows<Number> earlier = current;
            current = operand;
            if (code == MOVE) continue;
            operand = earlier;
        }
        if (code < NOT) apply_to_nulls(code, mode, current, operand);
        else apply<Number, Unsigned, IS_PLAIN>(code, mode, current, operand, live, a.data);
    }
}

// Each warp has its own accumulators and stack in shared memory. Where those are large, some warps stay idle.
template <class Number, class Unsigned, bool IS_PLAIN>
INLINE void interpret(const Evaluation& a) {
    extern __shared__ Accumulator shared[];
    auto accumulators_of = [&](u32 warp) { return (Accumulator*)((u8*)shared + warp * u32(a.warp_bytes)); };
    auto segment_at = [&](u64 index) { return (const Segment*)(a.segments + index * a.segment_words); };
    // The shuffle shows the compiler that all lanes go the same way through the program.
    u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    if (warp < a.warps) {
        for (u32 index = lane(); index < a.accumulators; index += WARP) accumulators_of(warp)[index] = {};
        __syncwarp();
        for (u64 tile = blockIdx.x * a.warps + warp; tile < a.tiles; tile += a.blocks * a.warps) {
            const Segment& segment = *segment_at(first_above([&](u64 i) { return segment_at(i + 1)->first_tile; }, a.segment_count - 1, tile));
            run_tile<Number, Unsigned, IS_PLAIN>(a, segment, (tile - segment.first_tile) * ROWS<Number> * WARP + lane(), accumulators_of(warp));
        }
    }
    if (!a.accumulators) return;
    __syncthreads();
    u32 index = threadIdx.x;
    if (index >= a.accumulators) return;
    for (u32 other = 1; other < a.warps; other++) merge(a.accumulator_ops[index], shared[index], accumulators_of(other)[index]);
    a.partials[index * a.blocks + blockIdx.x] = shared[index];
}

DENSE_KERNEL(evaluate_plain, Evaluation, 3) { interpret<i64, u64, true>(a); }

DENSE_KERNEL(evaluate_narrow, Evaluation, 2) { interpret<i64, u64, false>(a); }

DENSE_KERNEL(evaluate_wide, Evaluation, 3) { interpret<i128, u128, false>(a); }
