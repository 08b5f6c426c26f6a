//! Checked expressions, as operations of the interpreter.

use std::collections::HashMap;
use std::ops::Index;
use std::sync::Arc;

use super::{Op, Opcode, Value};

/// A term's position among its [`Terms`]. Equal terms have one position, which follows those of their operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TermId(pub(super) usize);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Term {
    /// The values of the column at this position.
    Column(usize),
    /// Only the validity of the column at this position.
    Validity(usize),
    RowNumber,
    Constant(Value),
    Text(Arc<[u8]>),
    /// Its members ascend, and each has its rank.
    Set(Arc<[(Key, u64)]>),
    Apply(Op, TermId, Option<TermId>),
}

/// A value that a set or a bound can hold.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Key {
    Bits(i128),
    Text(Arc<[u8]>),
}

/// The terms of one call's expressions.
#[derive(Default)]
pub(crate) struct Terms {
    pub(super) list: Vec<Term>,
    /// How many values wait on the stack at most while each is computed.
    stack_depths: Vec<u8>,
    /// How many terms each is computed from. A program computes one that is used twice two times.
    sizes: Vec<usize>,
    ids: HashMap<Term, TermId, ahash::RandomState>,
    /// Whether any of them needs 128 bits.
    pub(super) is_wide: bool,
}

impl Index<TermId> for Terms {
    type Output = Term;

    fn index(&self, id: TermId) -> &Term {
        &self.list[id.0]
    }
}

impl Terms {
    pub(super) fn add(&mut self, term: Term) -> TermId {
        *self.ids.entry(term).or_insert_with_key(|term| {
            let depth_of = |id: TermId| {
                matches!(self.list[id.0], Term::Apply(..)).then(|| self.stack_depths[id.0])
            };
            let depths = match *term {
                Term::Apply(_, left, right) => (depth_of(left), right.and_then(depth_of)),
                _ => (None, None),
            };
            self.stack_depths.push(match depths {
                (Some(left), Some(right)) if left == right => left + 1,
                (left, right) => left.max(right).unwrap_or(0),
            });
            self.sizes.push(match *term {
                Term::Apply(_, left, right) => {
                    let right = right.map_or(0, |right| self.sizes[right.0]);
                    self.sizes[left.0].saturating_add(right).saturating_add(1)
                }
                _ => 1,
            });
            self.list.push(term.clone());
            TermId(self.list.len() - 1)
        })
    }

    pub(super) fn stack_depth(&self, id: TermId) -> u8 {
        self.stack_depths[id.0]
    }

    pub(super) fn size(&self, id: TermId) -> usize {
        self.sizes[id.0]
    }

    pub(super) fn constant(&mut self, value: Value) -> TermId {
        self.add(Term::Constant(value))
    }

    pub(super) fn value_of(&self, id: TermId) -> Option<Value> {
        if let Term::Constant(value) = self[id] { Some(value) } else { None }
    }

    pub(super) fn unary(&mut self, op: impl Into<Op>, operand: TermId) -> TermId {
        self.apply(op.into(), operand, None)
    }

    pub(super) fn binary(&mut self, op: impl Into<Op>, left: TermId, right: TermId) -> TermId {
        self.apply(op.into(), left, Some(right))
    }

    pub(super) fn with_integer(&mut self, op: impl Into<Op>, left: TermId, right: i128) -> TermId {
        let right = self.constant(Value::of(right));
        self.binary(op, left, right)
    }

    pub(super) fn with_float(&mut self, op: impl Into<Op>, left: TermId, right: f64) -> TermId {
        let right = self.constant(Value::of_float(right));
        self.binary(op, left, right)
    }

    /// Constants are folded, unless they overflow, which is an error only if a row needs them.
    fn apply(&mut self, op: Op, left: TermId, right: Option<TermId>) -> TermId {
        let second = right.map_or(Some(Value::of(0)), |right| self.value_of(right));
        let operands = self.value_of(left).zip(second);
        let operands = operands.filter(|_| op.code != Opcode::CHOOSE && !op.code.reads_memory());
        match operands.map(|(left, right)| op.apply(left, right)) {
            Some(folded) if !folded.is_faulty => self.constant(folded),
            _ => self.add(Term::Apply(op, left, right)),
        }
    }

    /// Returns whether a term can be null, given that for the column at each position.
    pub(crate) fn may_be_null(&self, id: TermId, has_nulls: impl Fn(usize) -> bool) -> bool {
        let mut known: Vec<bool> = Vec::new();
        for term in &self.list[..=id.0] {
            known.push(match *term {
                Term::Column(position) | Term::Validity(position) => has_nulls(position),
                Term::Constant(value) => !value.is_valid,
                Term::RowNumber | Term::Text(_) | Term::Set(_) => false,
                Term::Apply(Op { code: Opcode::IS_NULL, .. }, ..) => false,
                Term::Apply(_, operand, None) => known[operand.0],
                Term::Apply(op, left, Some(right)) => match (op.code, &self[left]) {
                    (Opcode::OTHERWISE, &Term::Apply(_, chosen, _)) => {
                        known[chosen.0] || known[right.0]
                    }
                    (Opcode::FILL_NULL, _) => known[left.0] && known[right.0],
                    (Opcode::CLIP, _) => known[left.0],
                    (Opcode::CHOOSE, _) => true,
                    (Opcode::DIVIDE | Opcode::FLOOR_DIVIDE | Opcode::MODULO, _) => {
                        known[left.0]
                            || self.value_of(right).is_none_or(|divisor| divisor.bits == 0)
                    }
                    _ => known[left.0] || known[right.0],
                },
            });
        }
        known[id.0]
    }
}
