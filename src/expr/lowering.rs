//! Checking an expression against a schema, and turning it into terms. The rules for types are those of Polars.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_schema::{DataType, Field, Schema};

use super::op::{float_key, float_of};
use super::terms::{Key, Term, TermId};
use super::types::{IntegerType, MAX_DIGITS, power_of_ten};
use super::{Expr, Function, Method, Op, Opcode, Order, Scalar, Terms, Value, ValueType};
use crate::column::{check_no_extension, enum_entry, extension_of, positions_of};
use crate::error::{Error, Result};

/// A term with its type.
#[derive(Clone, Debug)]
pub(crate) struct Typed {
    pub(crate) term: TermId,
    pub(crate) of_type: ValueType,
    /// Numbers that come only from literals take the type of what they meet. Integers have this range.
    pub(super) literals: Option<RangeInclusive<i128>>,
    /// The position of the column whose categories give the values their order, if they have no usual one.
    pub(crate) ordered_by: Option<usize>,
    /// The position of the column that it is, which errors then name.
    pub(super) column: Option<usize>,
}

impl Typed {
    pub(super) fn new(term: TermId, of_type: ValueType) -> Self {
        Self { term, of_type, literals: None, ordered_by: None, column: None }
    }
}

/// Returns the categories of the column at a position in their order, or `None` if only types are being checked.
type FindCategories<'a> = &'a dyn Fn(usize) -> Result<Option<ArrayRef>>;

pub(crate) struct Lowering<'a> {
    pub(crate) terms: Terms,
    schema: &'a Schema,
    positions: HashMap<&'a str, usize, ahash::RandomState>,
    find_categories: FindCategories<'a>,
    categories: HashMap<usize, Option<ArrayRef>>,
}

impl<'a> Lowering<'a> {
    /// Finds the columns of all the expressions that are to be lowered.
    pub(crate) fn new(
        schema: &'a Schema,
        expressions: impl IntoIterator<Item = &'a Expr>,
        find_categories: FindCategories<'a>,
    ) -> Result<Self> {
        let mut names = Vec::new();
        for expression in expressions {
            expression.check_size()?;
            names.extend(expression.column_names());
        }
        let positions = positions_of(schema, &names)?;
        let positions = names.into_iter().zip(positions).collect();
        Ok(Self {
            terms: Terms::default(),
            schema,
            positions,
            find_categories,
            categories: HashMap::new(),
        })
    }

    pub(crate) fn lower(&mut self, expression: &Expr) -> Result<Typed> {
        let mut done: Vec<Typed> = Vec::new();
        for Expr(part) in expression.parts() {
            let operands = done.split_off(done.len() - part.operands.len());
            let typed = self.lower_one(&part.function, &operands)?;
            done.push(self.noting_width(typed));
        }
        Ok(done.swap_remove(0))
    }

    /// Lowers an expression that must be Boolean.
    pub(crate) fn condition(&mut self, expression: &Expr) -> Result<TermId> {
        let typed = self.lower(expression)?;
        self.boolean(&typed, "a condition")
    }

    /// Lowers an expression of which only the nulls matter.
    pub(super) fn counted(&mut self, expression: &Expr) -> Result<Typed> {
        let typed = self.lower(expression)?;
        self.check_has_validity(&typed).map(|()| typed)
    }

    fn check_has_validity(&self, typed: &Typed) -> Result<()> {
        use DataType::{Dictionary, RunEndEncoded, Union};
        match typed.of_type {
            ValueType::Other(Union(..) | RunEndEncoded(..) | Dictionary(..)) => {
                Err(self.refuse(typed, "a type with a validity bitmap"))
            }
            _ => Ok(()),
        }
    }

    /// Lowers an expression whose values are read.
    pub(crate) fn values(&mut self, expression: &Expr) -> Result<Typed> {
        match self.lower(expression)? {
            other @ Typed { of_type: ValueType::Other(_), .. } => {
                Err(self.refuse(&other, "a type that expressions take"))
            }
            typed => Ok(typed),
        }
    }

    /// Returns a term whose order as integers or as text is that of the values, and a ranking that says which.
    pub(crate) fn sort_key(&mut self, typed: &Typed) -> Result<(TermId, u8)> {
        Ok(match (typed.ordered_by, &typed.of_type) {
            (Some(column), _) => (self.rank(typed, column)?, 0),
            (_, ValueType::Text | ValueType::Bytes) => (typed.term, Op::OF_TEXT),
            _ => (self.lookup_key(typed), 0),
        })
    }

    pub(crate) fn categories(&mut self, column: usize) -> Result<Option<ArrayRef>> {
        if !self.categories.contains_key(&column) {
            self.categories.insert(column, (self.find_categories)(column)?);
        }
        Ok(self.categories[&column].clone())
    }

    pub(super) fn noting_width(&mut self, typed: Typed) -> Typed {
        self.terms.is_wide |= typed.of_type.is_wide();
        typed
    }

    pub(super) fn refuse(&self, typed: &Typed, expected: impl ToString) -> Error {
        let Some(field) = typed.column.map(|position| self.schema.field(position)) else {
            return Error::wrong_type("", &typed.of_type.data_type(), expected);
        };
        let as_extension =
            check_no_extension(field.name(), field.data_type(), extension_of(field, []));
        as_extension
            .err()
            .unwrap_or_else(|| Error::wrong_type(field.name(), field.data_type(), expected))
    }

    /// Returns the error for two types that do not go together. It names a column if either is one.
    pub(super) fn refuse_pair(&self, left: &Typed, right: &Typed, purpose: &str) -> Error {
        let (named, other) = if left.column.is_none() && right.column.is_some() {
            (right, left)
        } else {
            (left, right)
        };
        let remedy = match (&named.of_type, &other.of_type) {
            (ValueType::Date | ValueType::Timestamp(..) | ValueType::Time(_), ValueType::Text) => {
                "; text is never read as a date or a time, so pass a date or a time"
            }
            _ => "",
        };
        let other = other.of_type.data_type();
        self.refuse(named, format!("a type that goes with {other} in {purpose}{remedy}"))
    }

    fn lower_one(&mut self, function: &Function, operands: &[Typed]) -> Result<Typed> {
        match (function, operands) {
            (Function::Column(name), []) => Ok(self.column(self.positions[name.as_str()])),
            (Function::Literal(value), []) => self.literal(value),
            (Function::RowNumber, []) => {
                Ok(Typed::new(self.terms.add(Term::RowNumber), ValueType::INT64))
            }
            (&Function::Arithmetic(arithmetic), [left, right]) => {
                self.arithmetic(arithmetic, left, right)
            }
            (&Function::Compare(orders), [left, right]) => {
                self.compare(orders, left, right).map(boolean)
            }
            (Function::IsIn(values), [operand]) => self.is_in(operand, values).map(boolean),
            (Function::Cast(to), [operand]) => self.cast_to(operand, to),
            (Function::When, [condition, then, otherwise]) => {
                let condition = self.boolean(condition, "when")?;
                let (mut choice, otherwise) = self.unify(then, otherwise, "when")?;
                choice.term = self.terms.binary(Opcode::CHOOSE, choice.term, condition);
                if self.terms.value_of(otherwise) != Some(Value::NULL) {
                    choice.term = self.terms.binary(Opcode::OTHERWISE, choice.term, otherwise);
                }
                Ok(choice)
            }
            (&Function::Named(method), _) => self.method(method, operands),
            _ => Err(Error::Internal { reason: "an expression is malformed" }),
        }
    }

    fn method(&mut self, method: Method, operands: &[Typed]) -> Result<Typed> {
        let (first, name) = (&operands[0], method.name());
        Ok(boolean(match method {
            Method::And | Method::Or => {
                let (left, right) = (self.boolean(first, name)?, self.boolean(&operands[1], name)?);
                self.terms.binary(
                    if method == Method::And { Opcode::AND } else { Opcode::OR },
                    left,
                    right,
                )
            }
            Method::Not => {
                let operand = self.boolean(first, "not")?;
                self.terms.unary(Opcode::NOT, operand)
            }
            Method::IsNull => {
                self.check_has_validity(first)?;
                self.terms.unary(Opcode::IS_NULL, first.term)
            }
            Method::IsNan
                if matches!(
                    first.of_type,
                    ValueType::Null | ValueType::Integer(_) | ValueType::Float(_)
                ) =>
            {
                let float = self.float_of(first, name)?;
                self.terms.with_float(
                    Opcode::FLOAT_COMPARE.with(Order::EQUAL),
                    float.term,
                    f64::NAN,
                )
            }
            Method::IsNan => return Err(self.refuse(first, "a float, for is_nan")),
            Method::StartsWith => self.search(Opcode::STARTS_WITH, operands, name)?,
            Method::EndsWith => self.search(Opcode::ENDS_WITH, operands, name)?,
            Method::Contains => self.search(Opcode::CONTAINS, operands, name)?,
            Method::FillNull => {
                let (filled, fill) = self.unify(first, &operands[1], name)?;
                return Ok(Typed {
                    term: self.terms.binary(Opcode::FILL_NULL, filled.term, fill),
                    ..filled
                });
            }
            Method::Negate | Method::Abs => return self.with_sign(method, first),
            Method::Sqrt | Method::Exp | Method::Log => {
                return self.float_function(method, operands);
            }
            Method::Clip => return self.clip(first, &operands[1], &operands[2]),
        }))
    }

    fn column(&mut self, position: usize) -> Typed {
        let field = self.schema.field(position);
        let of_type = ValueType::of_field(field);
        let term = self.terms.add(match of_type {
            ValueType::Null => Term::Constant(Value::NULL),
            ValueType::Other(_) => Term::Validity(position),
            _ => Term::Column(position),
        });
        let ordered_by = (is_ordered(field) && of_type != ValueType::Null).then_some(position);
        Typed { ordered_by, column: Some(position), ..Typed::new(term, of_type) }
    }

    fn literal(&mut self, scalar: &Scalar) -> Result<Typed> {
        if let Scalar::Integer(digits) | Scalar::Decimal(digits, _) = *scalar
            && (digits.unsigned_abs() >= power_of_ten(MAX_DIGITS) as u128
                || matches!(scalar, Scalar::Decimal(_, scale) if *scale > MAX_DIGITS))
        {
            return Err(Error::invalid_argument(format!(
                "the literal {scalar} has over {MAX_DIGITS} digits"
            )));
        }
        let of_type = ValueType::of_scalar(scalar);
        let term = self.terms.add(match scalar.as_bytes() {
            Some(bytes) => Term::Text(bytes.into()),
            None => Term::Constant(of_type.bits_of(scalar).map_or(Value::NULL, Value::of)),
        });
        let literals = match *scalar {
            Scalar::Integer(value) => Some(value..=value),
            Scalar::Float(_) => Some(0..=0),
            _ => None,
        };
        Ok(Typed { literals, ..Typed::new(term, of_type) })
    }

    /// Returns a number that was computed from literals alone as a literal again.
    pub(super) fn as_literal(&mut self, typed: Typed) -> Result<Typed> {
        match self.terms.value_of(typed.term).filter(|value| value.is_valid) {
            Some(value) => self.literal(&typed.of_type.scalar(value.bits)),
            None => Ok(typed),
        }
    }

    pub(super) fn boolean(&self, typed: &Typed, purpose: &str) -> Result<TermId> {
        match typed.of_type {
            ValueType::Boolean | ValueType::Null => Ok(typed.term),
            _ => Err(self.refuse(typed, format!("a Boolean, for {purpose}"))),
        }
    }

    /// Converts two alternatives to one type. It returns the first with all that both have in common.
    fn unify(&mut self, one: &Typed, other: &Typed, purpose: &str) -> Result<(Typed, TermId)> {
        let of_type = self.supertype(one, other, purpose)?;
        let ordered_by = self.common_order(one, other)?;
        let literals = match (&one.literals, &other.literals) {
            (Some(one), Some(other)) => {
                Some(*one.start().min(other.start())..=*one.end().max(other.end()))
            }
            (literals, None) if other.of_type == ValueType::Null => literals.clone(),
            _ => None,
        };
        let first = Typed { literals, ordered_by, ..self.cast(one, &of_type)? };
        Ok((first, self.cast(other, &of_type)?.term))
    }

    /// Returns the column whose categories order both.
    fn common_order(&mut self, one: &Typed, other: &Typed) -> Result<Option<usize>> {
        if let Some((first, second)) =
            one.ordered_by.zip(other.ordered_by).filter(|(first, second)| first != second)
        {
            let mut listed = |column| {
                self.categories(column)?.map(|array| Scalar::from_array(&array)).transpose()
            };
            if listed(first)? != listed(second)? {
                return Err(self.refuse(
                    other,
                    format!("the categories of {:?}", self.schema.field(first).name()),
                ));
            }
        }
        Ok(one.ordered_by.or(other.ordered_by))
    }

    fn compare(&mut self, orders: u8, left: &Typed, right: &Typed) -> Result<TermId> {
        const PURPOSE: &str = "a comparison";
        if left.of_type == ValueType::Null || right.of_type == ValueType::Null {
            return Ok(self.terms.constant(Value::NULL));
        }
        if !left.of_type.is_comparable_with(&right.of_type) {
            return Err(self.refuse_pair(left, right, PURPOSE));
        }
        let needs_order = (orders & Order::LESS == 0) != (orders & Order::GREATER == 0);
        if needs_order && let Some(column) = self.common_order(left, right)? {
            let (left, right) = (self.rank(left, column)?, self.rank(right, column)?);
            return Ok(self.terms.binary(Opcode::COMPARE.with(orders), left, right));
        }
        let (left, right) = (&self.without_boolean(left), &self.without_boolean(right));
        let (code, left, right) = match (&left.of_type, &right.of_type) {
            (ValueType::Text | ValueType::Bytes, _) => {
                (Opcode::TEXT_COMPARE, left.term, right.term)
            }
            (ValueType::Float(_), ValueType::Integer(_)) => {
                let mirrored = orders & Order::EQUAL | (orders & Order::LESS) << 2 | orders >> 2;
                return self.compare(mirrored, right, left);
            }
            (ValueType::Integer(integer), ValueType::Float(_)) => {
                let range = left.literals.clone().unwrap_or(integer.range());
                if -1 << f64::MANTISSA_DIGITS <= *range.start()
                    && *range.end() <= 1 << f64::MANTISSA_DIGITS
                {
                    (Opcode::FLOAT_COMPARE, self.cast(left, &ValueType::FLOAT64)?.term, right.term)
                } else {
                    (Opcode::MIXED_COMPARE, left.term, right.term)
                }
            }
            (one, other) if let Some((one, other)) = one.scale().zip(other.scale()) => {
                // A product that saturates is beyond any decimal, as the true one is.
                let mut scaled =
                    |term, digits| self.scale_up(Opcode::MULTIPLY.with(1), term, digits);
                let scale = one.max(other);
                (Opcode::COMPARE, scaled(left.term, scale - one), scaled(right.term, scale - other))
            }
            _ => {
                let common = self.supertype(left, right, PURPOSE)?;
                let code = if common.is_float() { Opcode::FLOAT_COMPARE } else { Opcode::COMPARE };
                (
                    code,
                    self.cast_to_compare(left, right, &common)?,
                    self.cast_to_compare(right, left, &common)?,
                )
            }
        };
        Ok(self.terms.binary(code.with(orders), left, right))
    }

    fn search(&mut self, code: Opcode, operands: &[Typed], purpose: &str) -> Result<TermId> {
        if let Some(other) =
            operands.iter().find(|it| !it.of_type.is_text() && it.of_type != ValueType::Null)
        {
            return Err(self.refuse(other, format!("text or bytes, for {purpose}")));
        }
        Ok(self.terms.binary(code, operands[0].term, operands[1].term))
    }

    fn is_in(&mut self, operand: &Typed, values: &[Scalar]) -> Result<TermId> {
        if operand.of_type == ValueType::Null {
            return Ok(operand.term);
        }
        let mut types =
            [ValueType::Null].into_iter().chain(values.iter().map(ValueType::of_scalar));
        let is_other = matches!(operand.of_type, ValueType::Other(_));
        if let Some(wrong) = types.find(|it| is_other || !operand.of_type.is_comparable_with(it)) {
            return Err(self.refuse_pair(operand, &Typed::new(operand.term, wrong), "is_in"));
        }
        Ok(self.look_up(Opcode::IS_IN, operand, values))
    }

    /// Returns each value's rank as a key of a column's type, which may be too narrow for its last categories.
    pub(crate) fn dictionary_key(&mut self, typed: &Typed, column: usize) -> Result<TermId> {
        let rank = self.rank(typed, column)?;
        Ok(match self.schema.field(column).data_type() {
            DataType::Dictionary(keys, _) if **keys != DataType::UInt64 => {
                self.checked(rank, &ValueType::of(keys))
            }
            _ => rank,
        })
    }

    /// Returns the place of each value among the categories of a column.
    fn rank(&mut self, typed: &Typed, column: usize) -> Result<TermId> {
        let Some(categories) = self.categories(column)? else {
            // Nothing is known of this term, which is all that pruning needs.
            return Ok(self.terms.add(Term::RowNumber));
        };
        let categories = Scalar::from_array(&categories)?;
        let literal = match &self.terms[typed.term] {
            Term::Text(text) => {
                Some((Key::Text(text.clone()), format!("{:?}", String::from_utf8_lossy(text))))
            }
            Term::Constant(value) if value.is_valid => Some((
                lookup_key_of(&typed.of_type, value.bits),
                typed.of_type.scalar(value.bits).to_string(),
            )),
            _ => None,
        };
        let Some((key, shown)) = literal.filter(|_| !categories.is_empty()) else {
            return Ok(self.look_up(Opcode::RANK, typed, &categories));
        };
        let rank = categories
            .iter()
            .position(|category| key_of(&typed.of_type, category).as_ref() == Some(&key));
        let name = self.schema.field(column).name();
        let unknown =
            || Error::invalid_argument(format!("{shown} is not among the categories of {name:?}"));
        Ok(self.terms.constant(Value::of(rank.ok_or_else(unknown)? as u64)))
    }

    fn look_up(&mut self, code: Opcode, typed: &Typed, values: &[Scalar]) -> TermId {
        let members = values
            .iter()
            .zip(0..)
            .filter_map(|(value, rank)| Some((key_of(&typed.of_type, value)?, rank)));
        let mut members: Vec<_> = members.collect();
        members.sort_unstable();
        members.dedup_by(|later, earlier| later.0 == earlier.0);
        let (key, set) = (self.lookup_key(typed), self.terms.add(Term::Set(Arc::from(members))));
        self.terms.binary(code.with(typed.of_type.is_text().into()), key, set)
    }

    fn lookup_key(&mut self, typed: &Typed) -> TermId {
        match typed.of_type {
            ValueType::Float(_) => self.terms.unary(Opcode::FLOAT_KEY, typed.term),
            _ => self.without_boolean(typed).term,
        }
    }

    /// Returns a Boolean as a small integer, and any other value as it is.
    pub(super) fn without_boolean(&mut self, typed: &Typed) -> Typed {
        if typed.of_type != ValueType::Boolean {
            return typed.clone();
        }
        let term = self.terms.unary(Opcode::FROM_BOOLEAN, typed.term);
        Typed { term, of_type: ValueType::Integer(IntegerType::unsigned(8)), ..typed.clone() }
    }
}

fn boolean(term: TermId) -> Typed {
    Typed::new(term, ValueType::Boolean)
}

fn is_ordered(field: &Field) -> bool {
    field.dict_is_ordered() == Some(true) || enum_entry(field).is_some()
}

/// Returns what [`Lowering::lookup_key`] makes of the value of a type that equals this one, if there is any.
fn key_of(of_type: &ValueType, scalar: &Scalar) -> Option<Key> {
    match scalar.as_bytes() {
        Some(bytes) => Some(Key::Text(bytes.into())),
        None => of_type.bits_of(scalar).map(|bits| lookup_key_of(of_type, bits)),
    }
}

fn lookup_key_of(of_type: &ValueType, bits: i128) -> Key {
    Key::Bits(if of_type.is_float() { float_key(float_of(bits)).into() } else { bits })
}
