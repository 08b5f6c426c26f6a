//! Which type holds two others, and the terms that convert between types.

use arrow_schema::{DataType, TimeUnit};

use super::terms::TermId;
use super::types::{
    IntegerType, MAX_DIGITS, NANOSECONDS_PER_DAY, has_no_offset, nanoseconds_in, power_of_ten,
};
use super::{Lowering, Op, Opcode, Order, Typed, Value, ValueType};
use crate::error::Result;

/// Returns the unit in which two times meet. As in Polars it is the coarser one, but seconds count as
/// milliseconds, which is how Polars holds them.
pub(super) fn common_unit(one: TimeUnit, other: TimeUnit) -> TimeUnit {
    if one == other { one } else { one.min(other).max(TimeUnit::Millisecond) }
}

/// Returns the type that holds both, where `one` comes first in the order of these arms.
fn supertype_in_order(one: &Typed, other: &Typed) -> Option<ValueType> {
    use ValueType::*;
    Some(match ((&one.of_type, &one.literals), (&other.of_type, &other.literals)) {
        ((Other(_), _), _) | (_, (Other(_), _)) => return None,
        ((any, _), (Null, _)) | ((any @ (Integer(_) | Float(_) | Boolean), _), (Boolean, _)) => {
            any.clone()
        }
        ((Integer(_), Some(one)), (Integer(_), Some(other))) => Integer(IntegerType::of_literals(
            &(*one.start().min(other.start())..=*one.end().max(other.end())),
        )),
        ((Integer(own), None), (Integer(other), literals)) => {
            Integer(own.widened_for(literals.as_ref().unwrap_or(&other.range())))
        }
        ((&Float(bytes), _), (Integer(_) | Float(_), Some(_))) if one.literals.is_none() => {
            Float(bytes)
        }
        ((&Float(one), None), (&Float(other), None)) => Float(one.max(other)),
        ((&Float(bytes), None), (Integer(integer), None)) => {
            Float(bytes.max(integer.bits / 4).min(8))
        }
        ((Float(_), Some(_)), (Integer(_), _) | (Float(_), Some(_)))
        | ((Float(_), _), (Decimal { .. }, _)) => ValueType::FLOAT64,
        ((&Decimal { scale, .. }, _), (Integer(_), _)) => Decimal { precision: MAX_DIGITS, scale },
        (
            (&Decimal { precision, scale }, _),
            (&Decimal { precision: others, scale: other_scale }, _),
        ) => {
            let whole_digits =
                precision.saturating_sub(scale).max(others.saturating_sub(other_scale));
            let scale = scale.max(other_scale);
            Decimal { precision: MAX_DIGITS.min(whole_digits + scale), scale }
        }
        ((Text, _), (Text, _)) => Text,
        ((Bytes, _), (Text | Bytes, _)) => Bytes,
        ((one, _), (other, _)) if !one.has_clock_of(other) => return None,
        ((Timestamp(one, zone), _), (Timestamp(other, _), _)) => {
            Timestamp(common_unit(*one, *other), zone.clone())
        }
        ((any @ (Timestamp(..) | Date), _), (Date, _)) => any.clone(),
        ((&Duration(one), _), (&Duration(other), _)) => Duration(common_unit(one, other)),
        ((&Time(one), _), (&Time(other), _)) => Time(one.max(other)),
        _ => return None,
    })
}

impl Lowering<'_> {
    pub(super) fn supertype(&self, one: &Typed, other: &Typed, purpose: &str) -> Result<ValueType> {
        let found = supertype_in_order(one, other).or_else(|| supertype_in_order(other, one));
        found.ok_or_else(|| self.refuse_pair(one, other, purpose))
    }

    /// Lowers a user's cast.
    pub(super) fn cast_to(&mut self, typed: &Typed, data_type: &DataType) -> Result<Typed> {
        match ValueType::of(data_type) {
            to if to.data_type() != *data_type
                || matches!(to, ValueType::Null | ValueType::Other(_)) =>
            {
                Err(self.refuse_cast(typed, data_type))
            }
            to => self.cast(typed, &to),
        }
    }

    fn refuse_cast(&self, typed: &Typed, to: &DataType) -> crate::Error {
        self.refuse(typed, format!("a type that an expression can cast to {to}"))
    }

    pub(super) fn cast(&mut self, typed: &Typed, to: &ValueType) -> Result<Typed> {
        let term =
            self.convert(typed, to).ok_or_else(|| self.refuse_cast(typed, &to.data_type()))?;
        Ok(self.noting_width(Typed::new(term, to.clone())))
    }

    /// Works like [`Self::cast`], but a time beyond the new type's range stays beyond all its values.
    pub(super) fn cast_to_compare(
        &mut self,
        typed: &Typed,
        other: &Typed,
        to: &ValueType,
    ) -> Result<TermId> {
        match typed.of_type.tick().zip(to.tick()) {
            Some((from, to)) if from > to => {
                Ok(self.terms.with_integer(Opcode::MULTIPLY.with(1), typed.term, from / to))
            }
            // Beside a literal, Polars rounds even a duration down.
            Some((from, to)) if self.terms.value_of(other.term).is_some() => {
                Ok(self.retick(typed.term, from, to, Opcode::FLOOR_DIVIDE))
            }
            _ => Ok(self.cast(typed, to)?.term),
        }
    }

    /// Converts a number to Float64, unless it is a float.
    pub(super) fn float_of(&mut self, typed: &Typed, purpose: &str) -> Result<Typed> {
        match &typed.of_type {
            ValueType::Float(_) => Ok(Typed::new(typed.term, typed.of_type.clone())),
            other if other.is_numeric() || *other == ValueType::Null => {
                self.cast(typed, &ValueType::FLOAT64)
            }
            _ => Err(self.refuse(typed, format!("a number, for {purpose}"))),
        }
    }

    fn convert(&mut self, typed: &Typed, to: &ValueType) -> Option<TermId> {
        use ValueType::*;
        let (term, from) = (typed.term, &typed.of_type);
        let terms = &mut self.terms;
        let is_nonzero = Order::LESS | Order::GREATER;
        let unchecked = match (from, to) {
            _ if from == to => return Some(term),
            (Null, _) => return Some(terms.constant(Value::NULL)),
            (Text, Bytes) => return Some(term),
            (Boolean, _) if to.is_numeric() => {
                let integer = self.without_boolean(typed);
                return self.convert(&integer, to);
            }
            (Float(_), Boolean) => {
                terms.with_float(Opcode::FLOAT_COMPARE.with(is_nonzero), term, 0.0)
            }
            (Integer(_) | Decimal { .. }, Boolean) => {
                terms.with_integer(Opcode::COMPARE.with(is_nonzero), term, 0)
            }
            (Float(own), Float(bytes)) if own < bytes => term,
            (Float(_), &Float(bytes)) => {
                terms.with_float(Opcode::FLOAT_MULTIPLY.with(bytes), term, 1.0)
            }
            (Float(_), Integer(_)) => terms.unary(Opcode::TO_INTEGER, term),
            (Float(_), &Decimal { scale, .. }) => {
                let digits = terms.with_float(
                    Opcode::FLOAT_MULTIPLY.with(8),
                    term,
                    power_of_ten(scale) as f64,
                );
                terms.unary(Opcode::TO_INTEGER.with(1), digits)
            }
            (&Decimal { scale, .. }, &Float(bytes)) => {
                terms.with_integer(Opcode::DECIMAL_TO_FLOAT.with(bytes), term, power_of_ten(scale))
            }
            (Integer(_) | Date | Timestamp(..) | Duration(_) | Time(_), &Float(bytes)) => {
                terms.unary(Opcode::TO_FLOAT.with(bytes), term)
            }
            (Integer(own), Integer(wider)) if wider.holds(&own.range()) => return Some(term),
            _ if let Some((own, scale)) = from.scale().zip(to.scale()) => match scale
                .checked_sub(own)
            {
                Some(digits) => self.scale_up(Opcode::MULTIPLY.into(), term, digits),
                None => terms.with_integer(Opcode::DECIMAL_DIVIDE, term, power_of_ten(own - scale)),
            },
            (Integer(_), time) | (time, Integer(_)) if time.tick().is_some() => term,
            (Timestamp(unit, zone), Time(_)) if has_no_offset(zone) => {
                let of_day = terms.with_integer(
                    Opcode::MODULO,
                    term,
                    NANOSECONDS_PER_DAY / nanoseconds_in(*unit),
                );
                self.retick(of_day, from.tick()?, to.tick()?, Opcode::FLOOR_DIVIDE)
            }
            (Duration(_), Duration(_)) => {
                self.retick(term, from.tick()?, to.tick()?, Opcode::DIVIDE)
            }
            _ if from.has_clock_of(to) || matches!((from, to), (Timestamp(..), Timestamp(..))) => {
                self.retick(term, from.tick()?, to.tick()?, Opcode::FLOOR_DIVIDE)
            }
            _ => return None,
        };
        Some(self.checked(unchecked, to))
    }

    /// Multiplies by ten to the power of `digits`.
    pub(super) fn scale_up(&mut self, multiply: Op, term: TermId, digits: u8) -> TermId {
        if digits == 0 {
            term
        } else {
            self.terms.with_integer(multiply, term, power_of_ten(digits))
        }
    }

    /// Converts between ticks of these numbers of nanoseconds.
    pub(super) fn retick(&mut self, term: TermId, from: i128, to: i128, divide: Opcode) -> TermId {
        match from.cmp(&to) {
            std::cmp::Ordering::Equal => term,
            std::cmp::Ordering::Greater => {
                self.terms.with_integer(Opcode::MULTIPLY, term, from / to)
            }
            std::cmp::Ordering::Less => self.terms.with_integer(divide, term, to / from),
        }
    }

    /// Makes the values faulty that lie outside a type's range.
    pub(super) fn checked(&mut self, term: TermId, of_type: &ValueType) -> TermId {
        let mut with_bits = |term, integer: IntegerType| {
            self.terms.with_integer(
                Opcode::CHECK_BITS.with(integer.bits),
                term,
                *integer.range().start(),
            )
        };
        let (term, limit) = match *of_type {
            ValueType::Integer(IntegerType { bits: 128, .. }) => (term, power_of_ten(MAX_DIGITS)),
            ValueType::Decimal { precision, .. } => (term, power_of_ten(precision)),
            ValueType::Time(unit) => (
                with_bits(term, IntegerType::unsigned(63)),
                NANOSECONDS_PER_DAY / nanoseconds_in(unit),
            ),
            ValueType::Integer(integer) => return with_bits(term, integer),
            ValueType::Date => return with_bits(term, IntegerType::signed(32)),
            ValueType::Timestamp(..) | ValueType::Duration(_) => {
                return with_bits(term, IntegerType::signed(64));
            }
            _ => return term,
        };
        self.terms.with_integer(Opcode::CHECK_MAGNITUDE, term, limit)
    }
}
