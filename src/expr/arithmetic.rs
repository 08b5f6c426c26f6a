//! Lowering arithmetic on numbers, decimals and times.

use std::f64::consts::E;

use arrow_schema::TimeUnit;

use super::cast::common_unit;
use super::terms::TermId;
use super::types::{IntegerType, MAX_DIGITS, NANOSECONDS_PER_DAY, nanoseconds_in};
use super::{
    Arithmetic, Lowering, MAX_EXPRESSION_SIZE, MAX_TERMS_PER_PART, Method, Op, Opcode, Order,
    Typed, Value, ValueType,
};
use crate::error::{Error, Result};

impl Arithmetic {
    fn of_integers(self) -> Opcode {
        match self {
            Self::Add => Opcode::ADD,
            Self::Subtract => Opcode::SUBTRACT,
            Self::Multiply => Opcode::MULTIPLY,
            Self::Divide | Self::FloorDivide => Opcode::FLOOR_DIVIDE,
            Self::Modulo => Opcode::MODULO,
            Self::Power => Opcode::POWER,
        }
    }

    fn of_floats(self) -> Opcode {
        match self {
            Self::Add => Opcode::FLOAT_ADD,
            Self::Subtract => Opcode::FLOAT_SUBTRACT,
            Self::Multiply => Opcode::FLOAT_MULTIPLY,
            Self::Divide => Opcode::FLOAT_DIVIDE,
            Self::FloorDivide => Opcode::FLOAT_FLOOR_DIVIDE,
            Self::Modulo => Opcode::FLOAT_MODULO,
            Self::Power => Opcode::FLOAT_POWER,
        }
    }
}

impl Lowering<'_> {
    pub(super) fn arithmetic(
        &mut self,
        arithmetic: Arithmetic,
        left: &Typed,
        right: &Typed,
    ) -> Result<Typed> {
        let symbol = arithmetic.symbol();
        if left.of_type.tick().is_some() || right.of_type.tick().is_some() {
            return self.of_times(arithmetic, left, right);
        }
        let are_literals = [left, right]
            .iter()
            .all(|it| it.literals.is_some() && self.terms.value_of(it.term).is_some());
        let of_type = match (self.supertype(left, right, symbol)?, arithmetic) {
            (ValueType::Integer(_) | ValueType::Boolean, Arithmetic::Divide) => ValueType::FLOAT64,
            (ValueType::Integer(_), _) if are_literals => {
                ValueType::Integer(IntegerType::signed(128))
            }
            (ValueType::Boolean, Arithmetic::Add) => ValueType::Integer(IntegerType::unsigned(32)),
            (ValueType::Float(_), Arithmetic::Power)
                if left.of_type.is_float() && left.literals.is_none() =>
            {
                left.of_type.clone()
            }
            (ValueType::Decimal { scale, .. }, _) if arithmetic != Arithmetic::Power => {
                return self.of_decimals(arithmetic, left, right, scale);
            }
            (of_type @ (ValueType::Null | ValueType::Integer(_) | ValueType::Float(_)), _) => {
                of_type
            }
            _ => return Err(self.refuse_pair(left, right, symbol)),
        };
        let mut operand = |typed| self.convert_operand(typed, &of_type);
        let (one, other) = (operand(left)?, operand(right)?);
        let op = match of_type {
            ValueType::Float(bytes) => arithmetic.of_floats().with(bytes),
            _ => arithmetic.of_integers().into(),
        };
        let result = self.checked_result(op, one, other, of_type);
        if are_literals { self.as_literal(result) } else { Ok(result) }
    }

    /// An integer needs no conversion to a type that holds it.
    fn convert_operand(&mut self, typed: &Typed, to: &ValueType) -> Result<TermId> {
        match (&typed.of_type, to) {
            (ValueType::Integer(_), ValueType::Integer(_)) => Ok(typed.term),
            _ => Ok(self.cast(typed, to)?.term),
        }
    }

    fn checked_result(
        &mut self,
        op: impl Into<Op>,
        left: TermId,
        right: TermId,
        of_type: ValueType,
    ) -> Typed {
        let term = self.terms.binary(op, left, right);
        Typed::new(self.checked(term, &of_type), of_type)
    }

    /// Every result has the greater of the two scales.
    fn of_decimals(
        &mut self,
        arithmetic: Arithmetic,
        left: &Typed,
        right: &Typed,
        scale: u8,
    ) -> Result<Typed> {
        let of_type = ValueType::Decimal { precision: MAX_DIGITS, scale };
        let [left_scale, right_scale] =
            [left, right].map(|typed| typed.of_type.scale().unwrap_or(0));
        let mut scaled =
            |typed: &Typed, digits| self.scale_up(Opcode::MULTIPLY.into(), typed.term, digits);
        let (op, one, other) = match arithmetic {
            Arithmetic::Multiply => {
                (Opcode::DECIMAL_MULTIPLY.with(left_scale.min(right_scale)), left.term, right.term)
            }
            Arithmetic::Divide => {
                let digits = scale - left_scale + right_scale;
                let at_once = digits.min(MAX_DIGITS);
                (Opcode::DECIMAL_DIVIDE.with(at_once), scaled(left, digits - at_once), right.term)
            }
            _ => {
                // Unlike an integer, a decimal that is divided by zero is an error.
                let op = arithmetic.of_integers().with(1);
                (op, scaled(left, scale - left_scale), scaled(right, scale - right_scale))
            }
        };
        let mut term = self.terms.binary(op, one, other);
        if arithmetic == Arithmetic::FloorDivide {
            term = self.scale_up(Opcode::MULTIPLY.into(), term, scale);
        }
        Ok(Typed::new(self.checked(term, &of_type), of_type))
    }

    fn of_times(&mut self, arithmetic: Arithmetic, left: &Typed, right: &Typed) -> Result<Typed> {
        use Arithmetic::{Add, Divide, Multiply, Subtract};
        use ValueType::*;
        let code = arithmetic.of_integers();
        let fine = |unit: TimeUnit| unit.max(TimeUnit::Millisecond);
        match (&left.of_type, arithmetic, &right.of_type) {
            (Duration(_), Add, Date | Timestamp(..))
            | (Integer(_) | Float(_), Multiply, Duration(_)) => {
                self.of_times(arithmetic, right, left)
            }
            (Date, Add | Subtract, &Duration(unit)) => {
                let unit = unit.min(TimeUnit::Microsecond);
                let zero = self.terms.constant(Value::of(0));
                let ticks = self.cast(right, &Duration(unit))?.term;
                let ticks =
                    if arithmetic == Add { ticks } else { self.terms.binary(code, zero, ticks) };
                let days = self.retick(
                    ticks,
                    nanoseconds_in(unit),
                    NANOSECONDS_PER_DAY,
                    Opcode::FLOOR_DIVIDE,
                );
                Ok(self.checked_result(Opcode::ADD, left.term, days, Date))
            }
            (Timestamp(own, zone), Add | Subtract, &Duration(unit)) => {
                let unit = common_unit(*own, unit);
                let of_type = Timestamp(unit, zone.clone());
                let (time, ticks) =
                    (self.cast(left, &of_type)?, self.cast(right, &Duration(unit))?);
                Ok(self.checked_result(code, time.term, ticks.term, of_type))
            }
            (Duration(_), Add, Duration(_)) | (_, Subtract, _)
                if left.of_type.has_clock_of(&right.of_type) =>
            {
                let (common, unit) = match self.supertype(left, right, arithmetic.symbol())? {
                    Date => (Timestamp(TimeUnit::Microsecond, None), TimeUnit::Microsecond),
                    common @ (Timestamp(unit, _) | Duration(unit)) => (common, unit),
                    _ => (Time(TimeUnit::Nanosecond), TimeUnit::Nanosecond),
                };
                let (one, other) = (self.cast(left, &common)?, self.cast(right, &common)?);
                Ok(self.checked_result(code, one.term, other.term, Duration(unit)))
            }
            (&Duration(unit), Multiply | Divide, Integer(_)) => {
                let ticks = self.cast(left, &Duration(fine(unit)))?;
                Ok(self.checked_result(code, ticks.term, right.term, ticks.of_type))
            }
            (&Duration(unit), Multiply | Divide, Float(_)) => {
                let ticks = self.cast(left, &Duration(fine(unit)))?;
                let float = self.cast(&ticks, &ValueType::FLOAT64)?.term;
                let scaled = self.terms.binary(arithmetic.of_floats().with(8), float, right.term);
                let whole = self.terms.unary(Opcode::TO_INTEGER, scaled);
                Ok(Typed::new(self.checked(whole, &ticks.of_type), ticks.of_type))
            }
            (&Duration(one), Divide, &Duration(other)) => {
                let mut float = |typed: &Typed, unit| {
                    let ticks = self.terms.unary(Opcode::TO_FLOAT.with(8), typed.term);
                    let factor = nanoseconds_in(unit) / nanoseconds_in(one.max(other));
                    self.terms.with_float(Opcode::FLOAT_MULTIPLY.with(8), ticks, factor as f64)
                };
                let (one, other) = (float(left, one), float(right, other));
                Ok(self.checked_result(
                    Opcode::FLOAT_DIVIDE.with(8),
                    one,
                    other,
                    ValueType::FLOAT64,
                ))
            }
            _ => Err(self.refuse_pair(left, right, arithmetic.symbol())),
        }
    }

    /// Lowers a negation or an absolute value.
    pub(super) fn with_sign(&mut self, method: Method, typed: &Typed) -> Result<Typed> {
        let is_literal = typed.literals.is_some() && self.terms.value_of(typed.term).is_some();
        let term = match (method, &typed.of_type) {
            (Method::Abs, &ValueType::Float(bytes)) => {
                self.terms.unary(Opcode::FLOAT_ABS.with(bytes), typed.term)
            }
            (_, &ValueType::Float(bytes)) => {
                self.terms.with_float(Opcode::FLOAT_MULTIPLY.with(bytes), typed.term, -1.0)
            }
            (Method::Negate, ValueType::Integer(integer)) if !integer.is_signed && !is_literal => {
                return Err(self.refuse(typed, "a type with a sign, for -"));
            }
            (
                _,
                ValueType::Null
                | ValueType::Integer(_)
                | ValueType::Decimal { .. }
                | ValueType::Duration(_),
            ) => match method {
                Method::Abs => self.terms.unary(Opcode::ABS, typed.term),
                _ => self.terms.with_integer(Opcode::MULTIPLY, typed.term, -1),
            },
            _ => {
                return Err(
                    self.refuse(typed, format!("a number or a duration, for {}", method.name()))
                );
            }
        };
        if is_literal {
            return self.as_literal(Typed::new(term, typed.of_type.clone()));
        }
        Ok(Typed::new(self.checked(term, &typed.of_type), typed.of_type.clone()))
    }

    /// Lowers a square root, an exponential or a logarithm.
    pub(super) fn float_function(&mut self, method: Method, operands: &[Typed]) -> Result<Typed> {
        let float = self.float_of(&operands[0], method.name())?;
        let bytes = if let ValueType::Float(bytes) = float.of_type { bytes } else { 8 };
        let base = operands.get(1).map(|base| self.float_of(base, method.name())).transpose()?;
        let terms = &mut self.terms;
        let term = match (method, base) {
            (Method::Sqrt, _) => terms.unary(Opcode::SQRT.with(bytes), float.term),
            (_, None) => terms.unary(Opcode::EXP.with(bytes), float.term),
            (_, Some(base)) if terms.value_of(base.term) == Some(Value::of_float(E)) => {
                terms.unary(Opcode::LOG.with(bytes), float.term)
            }
            (_, Some(base)) => {
                let [own, of_base] =
                    [float.term, base.term].map(|term| terms.unary(Opcode::LOG.with(8), term));
                terms.binary(Opcode::FLOAT_DIVIDE.with(bytes), own, of_base)
            }
        };
        Ok(Typed { term, ..float })
    }

    pub(super) fn clip(&mut self, typed: &Typed, lower: &Typed, upper: &Typed) -> Result<Typed> {
        let of_type = &typed.of_type;
        if *of_type == ValueType::Boolean || !of_type.is_numeric() && of_type.tick().is_none() {
            return Err(self.refuse(typed, "a number or a time, for clip"));
        }
        let mut convert = |bound: &Typed| match of_type.is_comparable_with(&bound.of_type) {
            true => self.convert_operand(bound, of_type),
            false => Err(self.refuse_pair(typed, bound, "clip")),
        };
        let (lower, upper) = (convert(lower)?, convert(upper)?);
        let upper = self.upper_bound(typed, lower, upper);
        let kind = if of_type.is_float() { Op::OF_FLOATS } else { 0 };
        let raised =
            self.terms.binary(Opcode::CLIP.with(Op::GREATER_WINS | kind), typed.term, lower);
        let term = self.terms.binary(Opcode::CLIP.with(kind), raised, upper);
        // The upper bound may compute the value again, so nested clips can double the program at each level.
        if self.terms.size(term) > MAX_TERMS_PER_PART * MAX_EXPRESSION_SIZE {
            return Err(Error::ExpressionTooLarge { limit: MAX_EXPRESSION_SIZE });
        }
        Ok(Typed::new(self.checked(term, of_type), of_type.clone()))
    }

    /// A value below the lower bound gets that bound, even where the upper one is less. So it has no upper bound.
    fn upper_bound(&mut self, typed: &Typed, lower: TermId, upper: TermId) -> TermId {
        let is_float = typed.of_type.is_float();
        let compare = if is_float { Opcode::FLOAT_COMPARE } else { Opcode::COMPARE };
        let do_cross = self.terms.binary(compare.with(Order::GREATER), lower, upper);
        let is = |term, value| self.terms.value_of(term) == Some(value);
        if is(lower, Value::NULL) || is(upper, Value::NULL) || is(do_cross, Value::of(false)) {
            return upper;
        }
        let mut applies =
            self.terms.binary(compare.with(Order::GREATER | Order::EQUAL), typed.term, lower);
        if is_float {
            let is_nan = self.terms.with_float(compare.with(Order::EQUAL), lower, f64::NAN);
            applies = self.terms.binary(Opcode::OR, applies, is_nan);
        }
        let applies = self.terms.with_integer(Opcode::FILL_NULL, applies, 1);
        self.terms.binary(Opcode::CHOOSE, upper, applies)
    }
}
