//! The interpreter's operations, and what each does to one row. Folding constants, pruning and the kernel's twin
//! all use this, and `kernels/eval*` does the same.

use std::cmp::Ordering;

use arrow_buffer::i256;
use half::f16;

use super::types::power_of_ten;

/// The flags of a set of orders, for which a comparison is true.
pub(crate) struct Order;

impl Order {
    pub(crate) const LESS: u8 = 1;
    pub(crate) const EQUAL: u8 = 2;
    pub(crate) const GREATER: u8 = 4;

    pub(crate) fn is_among(order: Ordering, orders: u8) -> bool {
        orders >> (order as i8 + 1) & 1 == 1
    }
}

/// The numbers are those of `kernels/eval_program.cuh`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(crate) struct Opcode(pub(crate) u8);

impl Opcode {
    // These decide for themselves what a null gives.
    /// It gives the right operand.
    pub(crate) const MOVE: Self = Self(0);
    pub(crate) const AND: Self = Self(1);
    pub(crate) const OR: Self = Self(2);
    pub(crate) const IS_NULL: Self = Self(3);
    /// It gives the left operand where the right is true, and marks it as chosen. It is null elsewhere.
    pub(crate) const CHOOSE: Self = Self(4);
    /// It gives the left operand where that was just chosen, and the right one elsewhere.
    pub(crate) const OTHERWISE: Self = Self(5);
    pub(crate) const FILL_NULL: Self = Self(6);
    /// It gives the right operand where that beats the left. The mode is a ranking.
    pub(crate) const CLIP: Self = Self(7);

    // From here on, a null operand gives a null.
    pub(crate) const NOT: Self = Self(8);
    pub(crate) const FROM_BOOLEAN: Self = Self(9);
    pub(crate) const ADD: Self = Self(10);
    pub(crate) const SUBTRACT: Self = Self(11);
    /// With a mode of one, it saturates.
    pub(crate) const MULTIPLY: Self = Self(12);
    /// It checks that an integer has as many bits as the mode says. The right operand is its least value.
    pub(crate) const CHECK_BITS: Self = Self(13);
    /// It checks that an integer's absolute value is below the right operand.
    pub(crate) const CHECK_MAGNITUDE: Self = Self(14);
    /// The mode of a comparison is a set of orders.
    pub(crate) const COMPARE: Self = Self(15);
    pub(crate) const FLOAT_COMPARE: Self = Self(16);
    /// The mode of an operation that gives a float is the number of bytes to which that is rounded.
    pub(crate) const FLOAT_ADD: Self = Self(17);
    pub(crate) const FLOAT_SUBTRACT: Self = Self(18);
    pub(crate) const FLOAT_MULTIPLY: Self = Self(19);
    pub(crate) const FLOAT_DIVIDE: Self = Self(20);
    pub(crate) const TO_FLOAT: Self = Self(21);
    pub(crate) const FLOAT_FLOOR_DIVIDE: Self = Self(22);
    pub(crate) const FLOAT_MODULO: Self = Self(23);
    pub(crate) const FLOAT_POWER: Self = Self(24);
    pub(crate) const FLOAT_ABS: Self = Self(25);
    pub(crate) const SQRT: Self = Self(26);
    pub(crate) const LOG: Self = Self(27);
    pub(crate) const EXP: Self = Self(28);
    /// It truncates, or with a mode of one rounds to even.
    pub(crate) const TO_INTEGER: Self = Self(29);
    /// It gives an integer that has the float's place in the order of floats.
    pub(crate) const FLOAT_KEY: Self = Self(30);
    /// It compares an integer with a float.
    pub(crate) const MIXED_COMPARE: Self = Self(31);
    /// It divides a decimal's digits by the right operand, and gives the nearest float.
    pub(crate) const DECIMAL_TO_FLOAT: Self = Self(32);
    pub(crate) const ABS: Self = Self(33);
    pub(crate) const POWER: Self = Self(34);
    /// A divisor of zero makes these three null, or with a mode of one faulty. The first truncates.
    pub(crate) const DIVIDE: Self = Self(35);
    pub(crate) const FLOOR_DIVIDE: Self = Self(36);
    pub(crate) const MODULO: Self = Self(37);
    /// It divides the exact product by ten to the power of the mode, and rounds to even.
    pub(crate) const DECIMAL_MULTIPLY: Self = Self(38);
    /// It multiplies the exact quotient by ten to the power of the mode, and rounds to even.
    pub(crate) const DECIMAL_DIVIDE: Self = Self(39);

    // These read memory. Text is its address and its length, and so is a set.
    pub(crate) const TEXT_COMPARE: Self = Self(40);
    pub(crate) const STARTS_WITH: Self = Self(41);
    pub(crate) const ENDS_WITH: Self = Self(42);
    pub(crate) const CONTAINS: Self = Self(43);
    /// The mode of these two says whether the set has text. The rank of a value that it lacks is faulty.
    pub(crate) const IS_IN: Self = Self(44);
    pub(crate) const RANK: Self = Self(45);

    // These use the current value, and give no new one. Only the rows that are still live take part.
    /// It saves the value at the offset that its argument gives. With a mode of one, it is a Boolean.
    pub(crate) const PUSH: Self = Self(46);
    /// It leaves the rows live that are true or faulty.
    pub(crate) const RESTRICT: Self = Self(47);
    /// It leaves the rows live in which its input, a column of integers, lies in a range. The operand's second word
    /// and the tag are the bounds. Values beyond Int64 count as its least or its greatest.
    pub(crate) const RESTRICT_TO_RANGE: Self = Self(48);
    /// It reports the live rows that were faulty in any restriction.
    pub(crate) const REPORT: Self = Self(49);
    /// It leaves a share of the rows live, which is its operand divided by 2³².
    pub(crate) const SAMPLE: Self = Self(50);
    /// It writes the result. The mode is a `Storage`.
    pub(crate) const STORE: Self = Self(51);
    /// It lists the rows that are not behind the threshold. The mode is a ranking.
    pub(crate) const OFFER: Self = Self(52);
    /// The argument of the rest is an accumulator. This counts the values, or with a mode of one the true ones.
    pub(crate) const COUNT: Self = Self(53);
    pub(crate) const SUM: Self = Self(54);
    pub(crate) const FLOAT_SUM: Self = Self(55);
    pub(crate) const MOMENTS: Self = Self(56);
    /// It keeps the value that beats all others. The mode is a ranking.
    pub(crate) const EXTREME: Self = Self(57);

    pub(crate) fn reads_memory(self) -> bool {
        (Self::TEXT_COMPARE.0..=Self::RANK.0).contains(&self.0)
    }

    pub(super) fn is_comparison(self) -> bool {
        matches!(
            self,
            Self::COMPARE | Self::FLOAT_COMPARE | Self::MIXED_COMPARE | Self::TEXT_COMPARE
        )
    }

    pub(super) fn gives_boolean(self) -> bool {
        self.is_comparison()
            || matches!(self, Self::AND | Self::OR | Self::NOT | Self::IS_NULL | Self::IS_IN)
            || matches!(self, Self::STARTS_WITH | Self::ENDS_WITH | Self::CONTAINS)
    }

    /// Returns the answer of `STARTS_WITH`, `ENDS_WITH` or `CONTAINS`.
    pub(crate) fn finds(self, text: &[u8], part: &[u8]) -> bool {
        match self {
            Self::STARTS_WITH => text.starts_with(part),
            Self::ENDS_WITH => text.ends_with(part),
            _ => part.is_empty() || text.windows(part.len()).any(|window| window == part),
        }
    }

    pub(crate) const fn with(self, mode: u8) -> Op {
        Op { code: self, mode }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub(crate) struct Op {
    pub(crate) code: Opcode,
    pub(crate) mode: u8,
}

impl From<Opcode> for Op {
    fn from(code: Opcode) -> Self {
        code.with(0)
    }
}

/// One row's value. A Boolean is zero or one, and a float is its bits as a signed integer.
///
/// An overflow makes a value *faulty*, and so is whatever depends on it. Only a faulty result is an error, so
/// a condition can guard against an overflow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Value {
    pub(crate) bits: i128,
    pub(crate) is_valid: bool,
    /// A faulty value counts as valid.
    pub(crate) is_faulty: bool,
    is_chosen: bool,
}

impl Value {
    pub(crate) const NULL: Self =
        Self { bits: 0, is_valid: false, is_faulty: false, is_chosen: false };
    pub(crate) const FAULTY: Self = Self { is_valid: true, is_faulty: true, ..Self::NULL };

    pub(crate) fn of(bits: impl Into<i128>) -> Self {
        Self { bits: bits.into(), is_valid: true, ..Self::NULL }
    }

    pub(crate) fn of_float(value: f64) -> Self {
        Self::of(float_bits(value))
    }

    pub(crate) fn float(self) -> f64 {
        float_of(self.bits)
    }

    /// Returns whether it is neither null nor faulty.
    pub(crate) fn is_sound(self) -> bool {
        self.is_valid && !self.is_faulty
    }

    /// Returns what an operation gives without looking at its operands, unless both are sound.
    pub(crate) fn unsound(self, other: Self) -> Option<Self> {
        let is_valid = self.is_valid && other.is_valid;
        (!self.is_sound() || !other.is_sound()).then_some(if is_valid {
            Self::FAULTY
        } else {
            Self::NULL
        })
    }
}

pub(super) fn float_bits(value: f64) -> i128 {
    (value.to_bits() as i64).into()
}

pub(super) fn float_of(bits: i128) -> f64 {
    f64::from_bits(bits as u64)
}

/// Returns the value that a kernel holds in two words.
pub(crate) fn join_words(low: u64, high: u64) -> i128 {
    i128::from(high) << 64 | i128::from(low)
}

/// Returns the Float16 that a cast rounds a double to. `f16::from_f64` rounds twice, by way of a
/// single.
pub(crate) fn nearest_f16(value: f64) -> f16 {
    // Rounding the first time to odd makes the second rounding the only one that counts.
    let single = value as f32;
    let toward_zero = single.to_bits() - u32::from(f64::from(single).abs() > value.abs());
    let odd = toward_zero | u32::from(f64::from(single) != value);
    f16::from_f32(f32::from_bits(odd))
}

/// Both zeros have one key, and every NaN has the greatest.
pub(super) fn float_key(value: f64) -> i64 {
    match (value + 0.0).to_bits() as i64 {
        _ if value.is_nan() => i64::MAX,
        bits @ 0.. => bits,
        bits => bits ^ i64::MAX,
    }
}

fn order_of_floats(one: f64, other: f64) -> Ordering {
    float_key(one).cmp(&float_key(other))
}

fn order_of_mixed(integer: i128, float: f64) -> Ordering {
    match order_of_floats(integer as f64, float) {
        Ordering::Equal if float >= i128::MAX as f64 => Ordering::Less,
        Ordering::Equal => integer.cmp(&(float as i128)),
        unequal => unequal,
    }
}

/// Returns the float that is nearest to a quotient. The divisor must be positive.
pub(super) fn nearest_quotient(dividend: i128, divisor: i128) -> f64 {
    // The quotient gets more bits than a float has, and the last tells whether there is a remainder.
    let zeros = dividend.unsigned_abs().leading_zeros();
    let shift = (66 + zeros).saturating_sub(divisor.leading_zeros()) as u8;
    let (scaled, divisor) =
        (i256::from_parts(dividend.unsigned_abs(), 0) << shift, i256::from_i128(divisor));
    let bits = (scaled / divisor).as_i128() as u128 | u128::from(scaled % divisor != i256::ZERO);
    (bits as f64 / 2_f64.powi(shift.into())).copysign(dividend as f64)
}

/// Returns `one * other / divisor`, rounded to even.
fn rounded_quotient(one: i128, other: i128, divisor: i128) -> Option<i128> {
    let [one, other, divisor] = [one, other, divisor].map(i256::from_i128);
    let product = one * other;
    let (dividend, magnitude) = (product.wrapping_abs(), divisor.wrapping_abs());
    let quotient = dividend.checked_div(magnitude)?;
    let twice_remainder = (dividend - quotient * magnitude) << 1;
    let rounds_up =
        twice_remainder > magnitude || twice_remainder == magnitude && quotient.as_i128() & 1 == 1;
    let rounded = quotient + i256::from_i128(rounds_up.into());
    if product.is_negative() == divisor.is_negative() { rounded } else { -rounded }.to_i128()
}

impl Op {
    /// The flags of a *ranking*. The lesser of two integers beats the other, unless these say otherwise.
    pub(crate) const GREATER_WINS: u8 = 1;
    pub(crate) const OF_FLOATS: u8 = 2;
    pub(crate) const OF_TEXT: u8 = 4;

    /// Applies an operation that reads no memory. One with a single operand gets any sound value as its second.
    pub(crate) fn apply(self, left: Value, right: Value) -> Value {
        let is = |value: Value, truth: bool| value.is_sound() && value.bits == i128::from(truth);
        match self.code {
            Opcode::MOVE => right,
            Opcode::AND | Opcode::OR => match self.code == Opcode::OR {
                decisive if is(left, decisive) || is(right, decisive) => Value::of(decisive),
                _ if left.is_faulty || right.is_faulty => Value::FAULTY,
                decisive => left.unsound(right).unwrap_or(Value::of(!decisive)),
            },
            Opcode::IS_NULL if left.is_faulty => left,
            Opcode::IS_NULL => Value::of(!left.is_valid),
            Opcode::CHOOSE if right.is_faulty => Value { is_chosen: true, ..Value::FAULTY },
            Opcode::CHOOSE if is(right, true) => Value { is_chosen: true, ..left },
            Opcode::CHOOSE => Value::NULL,
            Opcode::OTHERWISE if left.is_chosen => left,
            Opcode::FILL_NULL if left.is_valid => left,
            Opcode::OTHERWISE | Opcode::FILL_NULL => right,
            Opcode::CLIP if !right.is_valid => left,
            _ => left
                .unsound(right)
                .or_else(|| self.apply_to_sound(left.bits, right.bits))
                .unwrap_or(Value::FAULTY),
        }
    }

    /// Returns `None` for an overflow.
    fn apply_to_sound(self, left: i128, right: i128) -> Option<Value> {
        let Self { code, mode } = self;
        let (x, y) = (float_of(left), float_of(right));
        let compared = |order| Order::is_among(order, mode).into();
        let round = |value: f64| match mode {
            2 => nearest_f16(value).into(),
            4 => (value as f32).into(),
            _ => value,
        };
        let float = |value| float_bits(round(value));
        Some(Value::of(match code {
            Opcode::CLIP => {
                let order = if mode & Self::OF_FLOATS == 0 {
                    Some(right.cmp(&left))
                } else {
                    y.partial_cmp(&x)
                };
                let winning =
                    if mode & Self::GREATER_WINS == 0 { Ordering::Less } else { Ordering::Greater };
                if order == Some(winning) { right } else { left }
            }
            Opcode::NOT => left ^ 1,
            Opcode::FROM_BOOLEAN => left,
            Opcode::ADD => left.checked_add(right)?,
            Opcode::SUBTRACT => left.checked_sub(right)?,
            Opcode::MULTIPLY if mode == 1 => left.saturating_mul(right),
            Opcode::MULTIPLY => left.checked_mul(right)?,
            Opcode::CHECK_BITS => (left.wrapping_sub(right) >> mode == 0).then_some(left)?,
            Opcode::CHECK_MAGNITUDE => (-right < left && left < right).then_some(left)?,
            Opcode::COMPARE => compared(left.cmp(&right)),
            Opcode::FLOAT_COMPARE => compared(order_of_floats(x, y)),
            Opcode::MIXED_COMPARE => compared(order_of_mixed(left, y)),
            Opcode::FLOAT_ADD => float(x + y),
            Opcode::FLOAT_SUBTRACT => float(x - y),
            Opcode::FLOAT_MULTIPLY => float(x * y),
            Opcode::FLOAT_DIVIDE => float(x / y),
            Opcode::TO_FLOAT => float(left as f64),
            Opcode::DECIMAL_TO_FLOAT => float(nearest_quotient(left, right)),
            Opcode::FLOAT_FLOOR_DIVIDE => float(round(x / y).floor()),
            Opcode::FLOAT_MODULO => float(x - round(y * round(x / y).floor())),
            Opcode::FLOAT_POWER if y == 2.0 => float(x * x),
            Opcode::FLOAT_POWER if y == 0.5 => float(x.sqrt()),
            Opcode::FLOAT_POWER => float(x.powf(y)),
            Opcode::FLOAT_ABS => float(x.abs()),
            Opcode::SQRT => float(x.sqrt()),
            Opcode::LOG => float(x.ln()),
            Opcode::EXP => float(x.exp()),
            Opcode::TO_INTEGER => {
                let whole = if mode == 1 { x.round_ties_even() } else { x };
                (whole.abs() < i128::MAX as f64).then_some(whole as i128)?
            }
            Opcode::FLOAT_KEY => float_key(x).into(),
            Opcode::ABS => left.checked_abs()?,
            Opcode::POWER => left.checked_pow(right.try_into().ok()?)?,
            Opcode::DIVIDE | Opcode::FLOOR_DIVIDE | Opcode::MODULO if right == 0 => {
                return (mode == 0).then_some(Value::NULL);
            }
            Opcode::DIVIDE => left.checked_div(right)?,
            Opcode::FLOOR_DIVIDE | Opcode::MODULO => {
                let (quotient, remainder) = (left.checked_div(right)?, left % right);
                let steps_down = i128::from(remainder != 0 && (remainder < 0) != (right < 0));
                if code == Opcode::MODULO {
                    remainder + steps_down * right
                } else {
                    quotient - steps_down
                }
            }
            Opcode::DECIMAL_MULTIPLY => rounded_quotient(left, right, power_of_ten(mode))?,
            Opcode::DECIMAL_DIVIDE => rounded_quotient(left, power_of_ten(mode), right)?,
            other => unreachable!("{other:?} needs memory"),
        }))
    }
}
