// Reading numbers of any type, and converting them. Types are chosen at run time, outside the
// unrolled loops: a kernel for each pair would take the driver seconds to compile.
#pragma once

#include "common.cuh"

enum Type { I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, BIT, BF16 };

INLINE u32 width_of(u32 type) { return type < F16 ? 1 << type % 4 : type == BF16 ? 2 : 2 << (type - F16); }

INLINE double as_double(u64 bits) { return __longlong_as_double(bits); }

// The hardware's conversions change a NaN's payload, so those go by their bits.
template <u32 EXPONENT, u32 MANTISSA>
struct Float {
    static constexpr u64 PAYLOAD = (1ull << MANTISSA) - 1;
    static constexpr u64 INFINITE = ((1ull << EXPONENT) - 1) << MANTISSA;

    static INLINE double widen(u32 bits) {
        if ((bits & (INFINITE | PAYLOAD)) > INFINITE) {
            u64 sign = u64(bits >> (EXPONENT + MANTISSA)) << 63;
            return as_double(sign | 0x7ffull << 52 | (bits & PAYLOAD) << (52 - MANTISSA));
        }
        float value = __uint_as_float(MANTISSA == 7 ? bits << 16 : bits);
        if (MANTISSA == 10) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
        return value;
    }

    static INLINE u32 narrow(double value) {
        if (value != value) {
            u64 bits = __double_as_longlong(value), payload = bits >> (52 - MANTISSA) & PAYLOAD;
            return bits >> 63 << (EXPONENT + MANTISSA) | INFINITE | (payload ? payload : (PAYLOAD + 1) / 2);
        }
        if (MANTISSA == 23) return __float_as_uint(float(value));
        if (MANTISSA == 7) {
            // Rounding the first time to odd makes the second rounding the only one that counts.
            float toward_zero = __double2float_rz(value);
            u32 odd = __float_as_uint(toward_zero) | (double(toward_zero) != value);
            return (odd + 0x7fff + (odd >> 16 & 1)) >> 16;
        }
        u16 half;
        asm("cvt.rn.f16.f64 %0, %1;" : "=h"(half) : "d"(value));
        return half;
    }
};

using Half = Float<5, 10>;
using BFloat = Float<8, 7>;
using Single = Float<8, 23>;

struct Numbers {
    u64 values, type;
    Bits validity;

    // Loads one thread's steps as i64, u64 or double, whichever holds the type. Gives a bit for each
    // step that is not null.
    template <u32 STRIDE>
    INLINE u32 load(u64 first, u32 steps, u64 (&wide)[STEPS]) const {
        u32 valid = (1 << steps) - 1;
        if (type == BIT) {
            EACH_STEP(k) wide[k] = k < steps && Bits{values}.at(first + k * STRIDE);
        } else {
            with_word(width_of(type), [&](auto word) {
                auto from = (const decltype(word)*)values + first;
                EACH_STEP(k) wide[k] = k < steps ? from[k * STRIDE] : 0;
            });
        }
        if (validity.position) {
            EACH_STEP(k) valid ^= (k < steps && !validity.at(first + k * STRIDE)) << k;
        }
        extend(wide);
        return valid;
    }

    // Turns the bits of values into i64, u64 or double.
    INLINE void extend(u64 (&wide)[STEPS]) const {
        switch (type) {
            case I8: EACH_STEP(k) wide[k] = i8(wide[k]); break;
            case I16: EACH_STEP(k) wide[k] = i16(wide[k]); break;
            case I32: EACH_STEP(k) wide[k] = i32(wide[k]); break;
            case F16: EACH_STEP(k) wide[k] = __double_as_longlong(Half::widen(wide[k])); break;
            case F32: EACH_STEP(k) wide[k] = __double_as_longlong(Single::widen(wide[k])); break;
        }
    }

    INLINE bool is_signed() const { return type <= I64; }
    INLINE bool is_float() const { return type >= F16 && type <= F64; }
};

// Each conversion below works in place, and gives a bit for each step whose value it changed.

struct IntegerRange {
    i64 least;
    u64 most;

    INLINE explicit IntegerRange(u32 type) {
        most = ~0ull >> (64 - 8 * width_of(type) + (type <= I64));
        least = type <= I64 ? ~most : 0;
    }

    // Wrapping is left to the store, which drops the high bytes.
    INLINE u32 from_integers(bool is_signed, u64 (&wide)[STEPS]) const {
        u64 low = is_signed ? least : 0, high = is_signed ? min(most, ~0ull >> 1) : most;
        u32 changed = 0;
        EACH_STEP(k) changed |= (wide[k] - low > high - low) << k;
        return changed;
    }

    INLINE u32 from_floats(u64 (&wide)[STEPS]) const {
        double past_most = 2.0 * (most / 2 + 1);
        u32 changed = 0;
        EACH_STEP(k) {
            double value = as_double(wide[k]), whole = trunc(value);
            bool fits = whole >= double(least) && whole < past_most;
            changed |= (!fits || whole != value) << k;
            if (fits) wide[k] = whole < 0 ? u64(i64(whole)) : u64(whole);
            else wide[k] = whole < 0 ? least : whole > 0 ? most : 0;
        }
        return changed;
    }
};

INLINE u32 integers_to_floats(bool is_signed, u32 type, u64 (&wide)[STEPS]) {
    u32 digits = type == BF16 ? 8 : type == F16 ? 11 : type == F32 ? 24 : 53, changed = 0;
    EACH_STEP(k) {
        bool is_negative = is_signed && i64(wide[k]) < 0;
        u64 size = is_negative ? -wide[k] : wide[k];
        // The conversion is exact if no bit lies further above the lowest than the type has digits.
        changed |= (size && (size >> digits >= (size & -size) || (type == F16 && size > 65504))) << k;
        // Bits that a double lacks leave a trace in a higher one, so that there is only one rounding.
        if (type == BF16 && size >> 53) size = (size | (size & 2047) + 2047) & ~2047ull;
        // It converts straight to F32, since going through a double would round twice.
        if (type == F32) wide[k] = __float_as_uint(float(size)) | u32(is_negative) << 31;
        else wide[k] = __double_as_longlong(double(size)) | u64(is_negative) << 63;
    }
    if (type == F16) EACH_STEP(k) wide[k] = Half::narrow(as_double(wide[k]));
    if (type == BF16) EACH_STEP(k) wide[k] = BFloat::narrow(as_double(wide[k]));
    return changed;
}

template <class Narrow>
INLINE u32 narrow_floats(u64 (&wide)[STEPS]) {
    u32 changed = 0;
    EACH_STEP(k) {
        double value = as_double(wide[k]);
        wide[k] = Narrow::narrow(value);
        changed |= (value == value && Narrow::widen(wide[k]) != value) << k;
    }
    return changed;
}

INLINE u32 convert_steps(bool is_float, bool is_signed, u32 type, u64 (&wide)[STEPS]) {
    if (!is_float) {
        if (type < F16) return IntegerRange(type).from_integers(is_signed, wide);
        return integers_to_floats(is_signed, type, wide);
    }
    if (type < F16) return IntegerRange(type).from_floats(wide);
    if (type == F64) return 0;
    if (type == F32) return narrow_floats<Single>(wide);
    return type == F16 ? narrow_floats<Half>(wide) : narrow_floats<BFloat>(wide);
}

// Returns the bits of a double. Processors differ in the NaN that arithmetic makes, so there is only one.
INLINE u64 scaled(const Numbers& from, u64 wide, double scale, double shift) {
    double value = from.is_float() ? as_double(wide) : from.is_signed() ? double(i64(wide)) : double(wide);
    value = __dadd_rn(__dmul_rn(value, scale), shift);
    return value != value ? 0x7ff8ull << 48 : __double_as_longlong(value);
}

struct Scaling {
    u64 is_set;
    double scale, shift;
};

struct Conversion {
    Numbers from;
    Scaling scaling;
    FaultWord inexact, null;

    // Leaves the bits of one thread's steps in the low bytes of out.
    template <u32 STRIDE>
    INLINE void run(u64 first, u32 steps, u32 type, u64 if_null, u64 (&out)[STEPS]) const {
        u32 valid = from.load<STRIDE>(first, steps, out);
        if (scaling.is_set) EACH_STEP(k) out[k] = scaled(from, out[k], scaling.scale, scaling.shift);
        u32 changed = convert_steps(from.is_float() || scaling.is_set, from.is_signed(), type, out);
        if (changed & valid) inexact.report(first + (__ffs(changed & valid) - 1) * STRIDE);
        if (u32 nulls = valid ^ ((1 << steps) - 1)) {
            null.report(first + (__ffs(nulls) - 1) * STRIDE);
            EACH_STEP(k) out[k] = nulls >> k & 1 ? if_null : out[k];
        }
    }
};
