// The interpreter's longer operations on one row's numbers.
#pragma once

#include "eval_program.cuh"

constexpr u128 SIGN = u128(1) << 127;

INLINE bool fits_word(i128 value) { return value == i64(value); }
INLINE u128 magnitude(i128 value) { return value < 0 ? -u128(value) : value; }

INLINE u16 to_half(double value) {
    u16 half;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(half) : "d"(value));
    return half;
}

INLINE double from_half(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

INLINE double rounded(double value, u32 bytes) {
    return bytes == 8 ? value : bytes == 4 ? double(float(value)) : from_half(to_half(value));
}

// The bits that are shifted out leave a trace in the last one, so that there is only one rounding.
INLINE double to_double(i128 value) {
    if (fits_word(value)) return i64(value);
    u128 size = magnitude(value);
    u32 shift = 64 - __clzll(size >> 64);
    u64 top = u64(size >> shift) | (size >> shift << shift != size);
    double result = double(top) * as_float(i64(1023 + shift) << 52);
    return value < 0 ? -result : result;
}

INLINE Outcome to_integer(double value) {
    if (fabs(value) < 0x1p63) return {i64(value)};
    if (!(fabs(value) < 0x1p127)) return OVERFLOWED;
    u64 bits = as_bits(value);
    i128 size = i128(bits & ~(~0ull << 52) | 1ull << 52) << (bits >> 52 & 2047) - 1075;
    return {value < 0 ? -size : size};
}

INLINE i64 float_key(double value) {
    constexpr i64 GREATEST = ~0ull >> 1;
    i64 bits = value == 0 ? 0 : as_bits(value);
    return value != value ? GREATEST : bits < 0 ? bits ^ GREATEST : bits;
}

template <class T>
INLINE u32 order_of(T one, T other) { return one < other ? LESS : one == other ? EQUAL : GREATER; }

INLINE u32 order_of_mixed(i128 integer, double value) {
    if (!(value < 0x1p127)) return LESS;
    u32 order = order_of(to_double(integer), value);
    return order != EQUAL ? order : order_of(integer, value == -0x1p127 ? i128(SIGN) : to_integer(value).bits);
}

struct Product {
    u128 high, low;
};

INLINE Product multiply(u128 one, u128 other) {
    u128 lows = u128(u64(one)) * u64(other);
    if (!((one | other) >> 64)) return {0, lows};
    u128 first = (one >> 64) * u64(other) + (lows >> 64), second = (other >> 64) * u64(one) + u64(first);
    return {(one >> 64) * (other >> 64) + (first >> 64) + (second >> 64), second << 64 | u64(lows)};
}

// Leaves the quotient in `low` and the remainder in `high`, which must start below the divisor.
INLINE void divide(Product& number, u128 divisor) {
    if (!number.high && !((number.low | divisor) >> 64)) {
        u64 quotient = u64(number.low) / u64(divisor);
        number = {u64(number.low) - quotient * u64(divisor), quotient};
        return;
    }
#pragma unroll 1
    for (u32 bit = 0; bit < 128; bit++) {
        number = {number.high << 1 | number.low >> 127, number.low << 1};
        if (number.high >= divisor) number = {number.high - divisor, number.low | 1};
    }
}

INLINE u32 leading_zeros(u128 value) { return value >> 64 ? __clzll(value >> 64) : 64 + __clzll(value); }

INLINE double nearest_quotient(i128 dividend, u128 divisor) {
    u128 size = magnitude(dividend);
    if (!((size | divisor) >> 53)) return double(i64(dividend)) / double(u64(divisor));
    u32 shift = max(66 + i32(leading_zeros(size)) - i32(leading_zeros(divisor)), 0);
    Product number = shift >= 128 ? Product{size << shift - 128, 0} : Product{size >> 1 >> 127 - shift, size << shift};
    divide(number, divisor);
    double result = fabs(to_double(number.low | (number.high != 0))) * as_float(i64(1023 - shift) << 52);
    return dividend < 0 ? -result : result;
}

INLINE Outcome with_sign(u128 size, bool is_negative) {
    return size < SIGN + is_negative ? Outcome{i128(is_negative ? -size : size)} : OVERFLOWED;
}

INLINE Outcome checked_product(i128 one, i128 other) {
    Product product = multiply(magnitude(one), magnitude(other));
    return product.high ? OVERFLOWED : with_sign(product.low, (one < 0) != (other < 0));
}

INLINE Outcome checked_power(i128 base, i128 exponent) {
    if (exponent >> 32) return OVERFLOWED;
    Outcome result{1}, square{base};
#pragma unroll 1
    for (u32 rest = exponent; rest;) {
        // Each round either takes a factor or squares it, so that one product serves both.
        bool takes = rest & 1;
        Outcome product = checked_product(takes ? result.bits : square.bits, square.bits);
        if (product.state) return OVERFLOWED;
        if (takes) result = product, rest--;
        else square = product, rest /= 2;
    }
    return result;
}

// All divisions are `left * factor / divisor`, and differ in how they round.
INLINE Outcome quotient_of(u32 code, u32 mode, i128 left, i128 right) {
    bool is_decimal = code >= DECIMAL_MULTIPLY, is_product = code == DECIMAL_MULTIPLY;
    if (!right && !is_product) return is_decimal || mode ? OVERFLOWED : NO_VALUE;
    u128 power = 1;
#pragma unroll 1
    for (u32 digit = 0; is_decimal && digit < mode; digit++) power *= 10;
    u128 divisor = is_product ? power : magnitude(right);
    Product number = multiply(magnitude(left), is_product ? magnitude(right) : power);
    if (number.high >= divisor) return OVERFLOWED;
    divide(number, divisor);
    u128 remainder = number.high, rest = divisor - remainder;
    bool is_negative = (left < 0) != (right < 0), steps_down = is_negative && remainder;
    if (number.low > SIGN) return OVERFLOWED;
    if (code == MODULO) return with_sign(steps_down ? rest : remainder, right < 0);
    bool grows = is_decimal ? remainder > rest || (remainder == rest && number.low & 1) : code == FLOOR_DIVIDE && steps_down;
    return with_sign(number.low + grows, is_negative);
}

INLINE double float_function(u32 code, u32 bytes, double x, double y) {
    switch (code) {
        case FLOAT_FLOOR_DIVIDE:
        case FLOAT_MODULO: {
            double times = floor(rounded(x / y, bytes));
            return code == FLOAT_MODULO ? x - rounded(y * times, bytes) : times;
        }
        case FLOAT_ABS: return fabs(x);
        case LOG: return log(x);
        case EXP: return exp(x);
        default: return code == SQRT || y == 0.5 ? sqrt(x) : y == 2 ? x * x : pow(x, y);
    }
}

OUTLINE Outcome apply_to_numbers(u32 code, u32 mode, i128 left, i128 right) {
    // Prices and rates need only one word.
    if (code == DECIMAL_MULTIPLY && mode <= 9 && !(u128(left | right) >> 31)) {
        u32 power = 1;
#pragma unroll 1
        for (u32 digit = 0; digit < mode; digit++) power *= 10;
        u64 product = u64(u32(left)) * u32(right), quotient = product / power;
        return {quotient + (2 * u32(product - quotient * power) + u32(quotient & 1) > power)};
    }
    switch (code) {
        case MULTIPLY: {
            Outcome product = checked_product(left, right);
            return product.state && mode ? Outcome{i128(SIGN - ((left < 0) == (right < 0)))} : product;
        }
        case TO_FLOAT: return {as_bits(rounded(to_double(left), mode))};
        case DECIMAL_TO_FLOAT: return {as_bits(rounded(nearest_quotient(left, right), mode))};
        case TO_INTEGER: return to_integer(mode ? rint(as_float(left)) : as_float(left));
        case FLOAT_KEY: return {float_key(as_float(left))};
        case MIXED_COMPARE: return {(order_of_mixed(left, as_float(right)) & mode) != 0};
        case ABS: return with_sign(magnitude(left), false);
        case POWER: return checked_power(left, right);
        default:
            if (code >= DIVIDE) return quotient_of(code, mode, left, right);
            return {as_bits(rounded(float_function(code, mode, as_float(left), as_float(right)), mode))};
    }
}
