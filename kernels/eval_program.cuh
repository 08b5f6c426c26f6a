// What the host tells the interpreter. src/expr/op.rs and src/expr/program.rs document these.
#pragma once

#include "common.cuh"

using i128 = __int128;
using u128 = unsigned __int128;

#define OUTLINE __device__ __noinline__

enum Opcode : u8 {
    MOVE, AND, OR, IS_NULL, CHOOSE, OTHERWISE, FILL_NULL, CLIP,
    NOT, FROM_BOOLEAN, ADD, SUBTRACT, MULTIPLY, CHECK_BITS, CHECK_MAGNITUDE, COMPARE, FLOAT_COMPARE,
    FLOAT_ADD, FLOAT_SUBTRACT, FLOAT_MULTIPLY, FLOAT_DIVIDE, TO_FLOAT,
    FLOAT_FLOOR_DIVIDE, FLOAT_MODULO, FLOAT_POWER, FLOAT_ABS, SQRT, LOG, EXP, TO_INTEGER, FLOAT_KEY, MIXED_COMPARE,
    DECIMAL_TO_FLOAT, ABS, POWER, DIVIDE, FLOOR_DIVIDE, MODULO, DECIMAL_MULTIPLY, DECIMAL_DIVIDE,
    TEXT_COMPARE, STARTS_WITH, ENDS_WITH, CONTAINS, IS_IN, RANK,
    PUSH, RESTRICT, RESTRICT_TO_RANGE, REPORT, SAMPLE, STORE, OFFER, COUNT, SUM, FLOAT_SUM, MOMENTS, EXTREME,
};

enum Source : u8 { CONSTANT, NULL_CONSTANT, DATA, INPUT, STACK, STACKED_BOOLEAN, ROW_NUMBER };

enum Storage : u8 {
    NO_STORAGE, I8, I16, I32, I64, U8, U16, U32, U64, I128, F16, F32, BITS, OFFSETS, LARGE_OFFSETS, VIEWS, FIXED_BYTES,
};

constexpr u32 LESS = 1, EQUAL = 2, GREATER = 4;
constexpr u32 GREATER_WINS = 1, OF_FLOATS = 2, OF_TEXT = 4;
// A report is a row's number with a tag of this many bits below it.
constexpr u32 TAG_BITS = 20;

struct alignas(16) Instruction {
    u8 code, mode, source, is_swapped;
    u32 argument;
    u64 low, high, tag;
};

struct Input {
    u64 values;
    Bits validity;
    u64 payload, limit;
    u64 keys;
    Bits key_validity;
    u64 entries;
};

// An `Input` follows for each of the program's columns.
struct Segment {
    u64 first_tile, rows, first_row, first_number;
};

struct Status {
    u64 overflow, out_of_bounds, offered, unused;
};

// One row's value, from a function that is too long to repeat for each of a thread's rows.
struct Outcome {
    enum State : u32 { SOUND, FAULTY, IS_NULL };
    i128 bits;
    State state = SOUND;
};

constexpr Outcome OVERFLOWED{0, Outcome::FAULTY}, NO_VALUE{0, Outcome::IS_NULL};

INLINE double as_float(i64 bits) { return __longlong_as_double(bits); }
INLINE i64 as_bits(double value) { return __double_as_longlong(value); }
INLINE i128 join_words(u64 low, u64 high) { return u128(high) << 64 | low; }
