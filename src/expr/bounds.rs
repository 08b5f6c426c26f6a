//! Whether a condition can be true for any of some rows, given only bounds on their columns.

use std::cmp::Ordering;

use arrow_schema::Schema;

use super::terms::{Key, Term, TermId};
use super::{Op, Opcode, Order, Scalar, Terms, Value, ValueType};

/// What is known of one column in some rows. It must never leave out a value that is there.
#[derive(Clone, Debug)]
pub(crate) struct ColumnBounds {
    pub(crate) may_be_null: bool,
    pub(crate) may_be_valid: bool,
    /// No value is below the first or above the second. NaN is above all other floats.
    pub(crate) range: Option<(Scalar, Scalar)>,
}

impl ColumnBounds {
    pub(crate) const UNKNOWN: Self = Self { may_be_null: true, may_be_valid: true, range: None };

    /// Returns the bounds of rows that all have this value.
    pub(crate) fn of_value(value: Scalar) -> Self {
        let is_null = value == Scalar::Null;
        Self { may_be_null: is_null, may_be_valid: !is_null, range: Some((value.clone(), value)) }
    }
}

/// The values that a term may have.
#[derive(Clone)]
struct Possible {
    null: bool,
    valid: bool,
    range: Option<(Key, Key)>,
}

impl Possible {
    const ANY: Self = Self { null: true, valid: true, range: None };

    fn of_value(value: Value) -> Self {
        match value {
            Value { is_faulty: true, .. } => Self::ANY,
            Value { is_valid, bits, .. } => {
                Self { null: !is_valid, ..Self::of_key(Key::Bits(bits), is_valid) }
            }
        }
    }

    fn of_key(key: Key, valid: bool) -> Self {
        Self { null: false, valid, range: Some((key.clone(), key)) }
    }

    fn of_booleans(null: bool, may_be_false: bool, may_be_true: bool) -> Self {
        let range = Some((Key::Bits((!may_be_false).into()), Key::Bits(may_be_true.into())));
        Self { null, valid: may_be_false || may_be_true, range }
    }

    fn of_column(of_type: &ValueType, bounds: ColumnBounds) -> Self {
        let key = |scalar: &Scalar| match scalar.as_bytes() {
            Some(bytes) => of_type.is_text().then(|| Key::Text(bytes.into())),
            None => of_type.bits_of(scalar).map(Key::Bits),
        };
        let range = bounds.range.and_then(|(low, high)| key(&low).zip(key(&high)));
        // A writer that ordered the values in another way may have swapped the bounds.
        let compare = if of_type.is_float() { Opcode::FLOAT_COMPARE } else { Opcode::COMPARE };
        let range = range.filter(|(low, high)| order_of(compare, low, high).is_le());
        Self { null: bounds.may_be_null, valid: bounds.may_be_valid, range }
    }

    fn may_be(&self, truth: bool) -> bool {
        let key = Key::Bits(truth.into());
        self.valid && self.range.as_ref().is_none_or(|(low, high)| (low..=high).contains(&&key))
    }

    fn bits(&self) -> Option<(i128, i128)> {
        match self.range {
            Some((Key::Bits(low), Key::Bits(high))) => Some((low, high)),
            _ => None,
        }
    }

    /// Returns its only value that is not null.
    fn only(&self) -> Option<&Key> {
        self.range.as_ref().filter(|(low, high)| low == high).map(|(low, _)| low)
    }
}

/// Returns false only if the condition is false or null in every row that has these bounds.
pub(crate) fn may_be_true(
    terms: &Terms,
    condition: TermId,
    schema: &Schema,
    bounds_of: impl Fn(usize) -> ColumnBounds,
) -> bool {
    let mut known: Vec<Possible> = Vec::new();
    for term in &terms.list[..=condition.0] {
        known.push(match *term {
            Term::Column(position) | Term::Validity(position) => Possible::of_column(
                &ValueType::of_field(schema.field(position)),
                bounds_of(position),
            ),
            Term::Constant(value) => Possible::of_value(value),
            Term::Text(ref text) => Possible::of_key(Key::Text(text.clone()), true),
            Term::RowNumber | Term::Set(_) => Possible::ANY,
            Term::Apply(Op { code: Opcode::IS_IN, .. }, operand, Some(set))
                if let Term::Set(members) = &terms[set] =>
            {
                membership(&known[operand.0], members)
            }
            Term::Apply(op, left, None) => {
                apply(op, &known[left.0], &Possible::of_value(Value::of(0)))
            }
            Term::Apply(op, left, Some(right)) => apply(op, &known[left.0], &known[right.0]),
        });
    }
    known[condition.0].may_be(true)
}

fn membership(operand: &Possible, members: &[(Key, u64)]) -> Possible {
    let may_match = operand.range.as_ref().is_none_or(|(low, high)| {
        members
            .get(members.partition_point(|(key, _)| key < low))
            .is_some_and(|(key, _)| key <= high)
    });
    let must_match = may_match && operand.only().is_some();
    Possible::of_booleans(operand.null, operand.valid && !must_match, operand.valid && may_match)
}

fn apply(op: Op, left: &Possible, right: &Possible) -> Possible {
    let null = left.null || right.null;
    let may_be_both = |truth| left.may_be(truth) && right.may_be(truth);
    let may_be_either = |truth| left.may_be(truth) || right.may_be(truth);
    match op.code {
        Opcode::AND => Possible::of_booleans(null, may_be_either(false), may_be_both(true)),
        Opcode::OR => Possible::of_booleans(null, may_be_both(false), may_be_either(true)),
        Opcode::NOT => Possible::of_booleans(null, left.may_be(true), left.may_be(false)),
        Opcode::IS_NULL => Possible::of_booleans(false, left.valid, left.null),
        Opcode::FILL_NULL if !left.null => left.clone(),
        Opcode::FILL_NULL if !left.valid => right.clone(),
        Opcode::CHOOSE | Opcode::OTHERWISE | Opcode::FILL_NULL | Opcode::CLIP | Opcode::RANK => {
            Possible::ANY
        }
        _ if !left.valid || !right.valid => Possible::of_value(Value::NULL),
        code if code.is_comparison() => {
            let Some(((low, high), (other_low, other_high))) =
                left.range.as_ref().zip(right.range.as_ref())
            else {
                return Possible::ANY;
            };
            let orders = order_of(code, low, other_high)..=order_of(code, high, other_low);
            let may_be = |truth| {
                let all = [Ordering::Less, Ordering::Equal, Ordering::Greater];
                all.iter().any(|order| {
                    orders.contains(order) && Order::is_among(*order, op.mode) == truth
                })
            };
            Possible::of_booleans(null, may_be(false), may_be(true))
        }
        code if code.reads_memory() => {
            let (Some(Key::Text(text)), Some(Key::Text(part))) = (left.only(), right.only()) else {
                return Possible::ANY;
            };
            let is_found = code.finds(text, part);
            Possible::of_booleans(null, !is_found, is_found)
        }
        _ => ends_of(op, left, right).map_or(Possible::ANY, |range| Possible {
            null,
            valid: true,
            range: Some(range),
        }),
    }
}

/// Returns the range of an operation's results, where the ends of its left operand give that.
fn ends_of(op: Op, left: &Possible, right: &Possible) -> Option<(Key, Key)> {
    let (low, high) = left.bits()?;
    let right = Value::of(right.bits().filter(|(low, high)| low == high)?.0);
    let at = |bits: i128| {
        Some(op.apply(Value::of(bits), right))
            .filter(|it| it.is_sound())
            .map(|it| Key::Bits(it.bits))
    };
    let (first, last) = (at(low)?, at(high)?);
    match op.code {
        Opcode::ADD
        | Opcode::SUBTRACT
        | Opcode::MULTIPLY
        | Opcode::DIVIDE
        | Opcode::FLOOR_DIVIDE => Some(if first <= last { (first, last) } else { (last, first) }),
        Opcode::FROM_BOOLEAN
        | Opcode::CHECK_BITS
        | Opcode::CHECK_MAGNITUDE
        | Opcode::TO_FLOAT
        | Opcode::DECIMAL_TO_FLOAT
        | Opcode::FLOAT_KEY => Some((first, last)),
        Opcode::MODULO | Opcode::ABS | Opcode::POWER if low == high => Some((first, last)),
        _ => None,
    }
}

fn order_of(compare: Opcode, one: &Key, other: &Key) -> Ordering {
    let (&Key::Bits(one), &Key::Bits(other)) = (one, other) else { return one.cmp(other) };
    let is = |orders| compare.with(orders).apply(Value::of(one), Value::of(other)).bits;
    is(Order::GREATER).cmp(&is(Order::LESS))
}
