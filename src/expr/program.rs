//! Terms as instructions for the interpreter.
//!
//! The interpreter has one current value for each row. An instruction fetches an operand, and combines the two.
//! Where both operands of a term are computed, one waits on a stack. The one that needs more of the stack goes
//! first, so the stack grows only with the logarithm of an expression's size.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use arrow_schema::{DataType, Schema};

use super::terms::{Key, Term, TermId};
use super::{Op, Opcode, Order, Terms, Value, join_words};
use crate::column::Layout;

/// Where an instruction's operand comes from. The numbers here are those of `kernels/eval_program.cuh`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub(crate) struct OperandSource(u8);

impl OperandSource {
    /// It is the instruction's two words. An operation without an operand has zero.
    pub(crate) const CONSTANT: Self = Self(0);
    pub(crate) const NULL: Self = Self(1);
    /// The words are an offset in the program's data, and a length.
    pub(crate) const DATA: Self = Self(2);
    /// The first word has the input's index, and from bit 32 on the [`Storage`] of its values and of its keys.
    pub(crate) const INPUT: Self = Self(3);
    /// The first word is an offset in the stack.
    pub(crate) const STACK: Self = Self(4);
    pub(crate) const STACKED_BOOLEAN: Self = Self(5);
    pub(crate) const ROW_NUMBER: Self = Self(6);
}

/// How a column stores its values, or a dictionary its keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Storage(pub(crate) u8);

impl Storage {
    /// There are no keys, or the values are not read.
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const I8: Self = Self(1);
    pub(crate) const I16: Self = Self(2);
    pub(crate) const I32: Self = Self(3);
    /// Float64 is stored as this too.
    pub(crate) const I64: Self = Self(4);
    pub(crate) const U8: Self = Self(5);
    pub(crate) const U16: Self = Self(6);
    pub(crate) const U32: Self = Self(7);
    pub(crate) const U64: Self = Self(8);
    pub(crate) const I128: Self = Self(9);
    pub(crate) const F16: Self = Self(10);
    pub(crate) const F32: Self = Self(11);
    pub(crate) const BITS: Self = Self(12);
    pub(crate) const OFFSETS: Self = Self(13);
    pub(crate) const LARGE_OFFSETS: Self = Self(14);
    pub(crate) const VIEWS: Self = Self(15);
    pub(crate) const FIXED_BYTES: Self = Self(16);

    /// Returns whether Int64 holds all its values.
    fn is_short_integer(self) -> bool {
        (Self::I8.0..=Self::U32.0).contains(&self.0)
    }

    pub(crate) fn of(data_type: &DataType) -> Self {
        match (data_type, Layout::of(data_type)) {
            (DataType::UInt8, _) => Self::U8,
            (DataType::UInt16, _) => Self::U16,
            (DataType::UInt32, _) => Self::U32,
            (DataType::UInt64, _) => Self::U64,
            (DataType::Float16, _) => Self::F16,
            (DataType::Float32, _) => Self::F32,
            (DataType::FixedSizeBinary(_), _) => Self::FIXED_BYTES,
            (_, Some(Layout::Fixed(1))) => Self::I8,
            (_, Some(Layout::Fixed(2))) => Self::I16,
            (_, Some(Layout::Fixed(4))) => Self::I32,
            (_, Some(Layout::Fixed(8))) => Self::I64,
            (_, Some(Layout::Fixed(16))) => Self::I128,
            (_, Some(Layout::Bits)) => Self::BITS,
            (_, Some(Layout::Bytes(4))) => Self::OFFSETS,
            (_, Some(Layout::Bytes(_))) => Self::LARGE_OFFSETS,
            (_, Some(Layout::Views)) => Self::VIEWS,
            _ => Self::NONE,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Instruction {
    pub(crate) op: Op,
    pub(crate) source: OperandSource,
    /// Whether the operand is the left one, and the current value the right.
    pub(crate) is_swapped: bool,
    pub(crate) argument: u32,
    pub(crate) operand: i128,
    /// This tells the host which expression a faulty row belongs to.
    pub(crate) tag: u64,
}

impl Instruction {
    pub(crate) const WORDS: usize = 4;

    pub(crate) fn encode(&self) -> [u64; Self::WORDS] {
        let head = u32::from_le_bytes([
            self.op.code.0,
            self.op.mode,
            self.source.0,
            self.is_swapped.into(),
        ]);
        let head = u64::from(head) | u64::from(self.argument) << 32;
        [head, self.operand as u64, (self.operand >> 64) as u64, self.tag]
    }

    pub(crate) fn decode([head, low, high, tag]: [u64; Self::WORDS]) -> Self {
        let [code, mode, source, is_swapped, ..] = head.to_le_bytes();
        Self {
            op: Opcode(code).with(mode),
            source: OperandSource(source),
            is_swapped: is_swapped == 1,
            argument: (head >> 32) as u32,
            operand: join_words(low, high),
            tag,
        }
    }
}

/// A column that a program reads.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ProgramInput {
    pub(crate) position: usize,
    /// If this is false, only the validity is read.
    pub(crate) has_values: bool,
}

/// The instructions of one launch, and the literals that they point to.
pub(crate) struct Program<'a> {
    terms: &'a Terms,
    schema: &'a Schema,
    pub(crate) code: Vec<Instruction>,
    pub(crate) data: Vec<u64>,
    pub(crate) inputs: Vec<ProgramInput>,
    /// The operation that fills each accumulator.
    pub(crate) accumulators: Vec<Op>,
    /// Whether values have 128 bits, and not 64.
    pub(crate) is_wide: bool,
    /// The size of each warp's stack.
    pub(crate) stack_bytes: u32,
    operands: HashMap<TermId, (OperandSource, i128), ahash::RandomState>,
    current: Option<TermId>,
}

enum Task {
    /// The stack is free from this offset on.
    Compute(TermId, u32),
    Emit(Instruction),
}

impl<'a> Program<'a> {
    /// The stack has a word of flags for each thread of a warp, and unless it is a Boolean 64 bytes of values.
    const STACKED_BYTES: [u32; 2] = [32 * 68, 32 * 4];

    pub(crate) fn new(terms: &'a Terms, schema: &'a Schema) -> Self {
        Self {
            terms,
            schema,
            code: Vec::new(),
            data: Vec::new(),
            inputs: Vec::new(),
            accumulators: Vec::new(),
            is_wide: terms.is_wide,
            stack_bytes: 0,
            operands: HashMap::default(),
            current: None,
        }
    }

    /// Keeps only the rows for which a condition is true. Each of its parts reads only the rows that the parts before
    /// it have left.
    pub(crate) fn restrict(&mut self, condition: TermId, tag: usize) {
        let mut parts = vec![condition];
        while let Some(part) = parts.pop() {
            match self.terms[part] {
                Term::Apply(Op { code: Opcode::AND, .. }, left, Some(right)) => {
                    parts.extend([right, left])
                }
                _ if let Some((column, range)) = self.as_range(part) => {
                    self.restrict_to_range(column, range)
                }
                _ => self.consume(part, Opcode::RESTRICT, tag),
            }
        }
        self.code.push(Instruction {
            op: Opcode::REPORT.into(),
            tag: tag as u64,
            ..Instruction::default()
        });
    }

    /// Returns the column and the range of a condition that compares stored integers with a constant, as most do.
    fn as_range(&self, condition: TermId) -> Option<(TermId, RangeInclusive<i64>)> {
        let Term::Apply(Op { code: Opcode::COMPARE, mode }, column, Some(constant)) =
            self.terms[condition]
        else {
            return None;
        };
        let Term::Column(position) = self.terms[column] else { return None };
        let storage = Storage::of(self.schema.field(position).data_type());
        let constant = self.terms.value_of(constant).filter(|value| value.is_valid)?.bits;
        let is_stored = storage.is_short_integer() || storage == Storage::I128;
        let constant =
            i64::try_from(constant).ok().filter(|it| is_stored && it.unsigned_abs() < 1 << 62)?;
        let step = i64::from(mode & Order::EQUAL == 0);
        let range = match (mode & Order::LESS != 0, mode & Order::GREATER != 0) {
            (true, true) => return None,
            (true, false) => i64::MIN..=constant - step,
            (false, true) => constant + step..=i64::MAX,
            (false, false) => constant..=constant,
        };
        Some((column, range))
    }

    /// Two ranges of one column become one instruction.
    fn restrict_to_range(&mut self, column: TermId, range: RangeInclusive<i64>) {
        let (op, (source, input)) = (Opcode::RESTRICT_TO_RANGE.into(), self.operand(column));
        let (mut low, mut high) = range.into_inner();
        if let Some(last) =
            self.code.pop_if(|last| last.op == op && last.operand as u64 == input as u64)
        {
            (low, high) = (low.max((last.operand >> 64) as i64), high.min(last.tag as i64));
        }
        let operand = i128::from(low) << 64 | input;
        self.code.push(Instruction {
            op,
            source,
            operand,
            tag: high as u64,
            ..Instruction::default()
        });
    }

    /// Returns whether all its instructions are among those that the kernel has inline, in 64 bits.
    pub(crate) fn is_plain(&self) -> bool {
        let is_inline = |instruction: &Instruction| {
            let (Op { code, .. }, [.., storage, keys, _, _]) =
                (instruction.op, (instruction.operand as u64).to_le_bytes());
            let is_plain_column =
                Storage(keys) == Storage::NONE && Storage(storage) != Storage::F16;
            (code.0 <= Opcode::TO_FLOAT.0 || code.0 >= Opcode::PUSH.0)
                && code != Opcode::OFFER
                && instruction.op != Opcode::MULTIPLY.with(1)
                && (instruction.source != OperandSource::INPUT || is_plain_column)
        };
        !self.is_wide && self.code.iter().all(is_inline)
    }

    /// Keeps about `share` of the rows, spread evenly.
    pub(crate) fn sample(&mut self, share: f64) {
        let operand = (share * 2_f64.powi(32)) as i128;
        self.code.push(Instruction {
            op: Opcode::SAMPLE.into(),
            operand,
            ..Instruction::default()
        });
    }

    /// Stores true for the rows that are left.
    pub(crate) fn store_mask(&mut self) {
        self.code.push(Instruction {
            op: Opcode::MOVE.into(),
            operand: 1,
            ..Instruction::default()
        });
        self.code.push(Instruction {
            op: Opcode::STORE.with(Storage::BITS.0),
            ..Instruction::default()
        });
    }

    /// Adds a term's values to a new accumulator, and returns its index.
    pub(crate) fn accumulate(&mut self, term: TermId, op: Op, tag: usize) -> usize {
        self.consume(term, op, tag);
        self.accumulators.push(op);
        self.accumulators.len() - 1
    }

    /// Computes a term, unless it is the current value, and applies an operation that gives no new one.
    pub(crate) fn consume(&mut self, term: TermId, op: impl Into<Op>, tag: usize) {
        if self.current.replace(term) != Some(term) {
            self.compute(term);
        }
        let argument = self.accumulators.len() as u32;
        self.code.push(Instruction {
            op: op.into(),
            argument,
            tag: tag as u64,
            ..Instruction::default()
        });
    }

    /// Returns the name of the column that is the input at this index.
    pub(crate) fn name_of(&self, input: usize) -> &str {
        self.schema.field(self.inputs[input].position).name()
    }

    /// Returns the instructions. In 64 bits, the operations themselves notice what does not fit Int64.
    pub(crate) fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        self.code.iter().filter(|it| self.is_wide || it.op != Opcode::CHECK_BITS.with(64))
    }

    fn compute(&mut self, term: TermId) {
        let mut tasks = vec![Task::Compute(term, 0)];
        while let Some(task) = tasks.pop() {
            let (term, free) = match task {
                Task::Compute(term, free) => (term, free),
                Task::Emit(instruction) => {
                    self.code.push(instruction);
                    continue;
                }
            };
            let Term::Apply(op, left, right) = self.terms[term] else {
                tasks.push(self.with_leaf(Opcode::MOVE.into(), term, false));
                continue;
            };
            let is_leaf = |term| !matches!(self.terms[term], Term::Apply(..));
            match right {
                None => tasks.extend([
                    Task::Emit(Instruction { op, ..Instruction::default() }),
                    Task::Compute(left, free),
                ]),
                Some(right) if is_leaf(right) => {
                    tasks.extend([self.with_leaf(op, right, false), Task::Compute(left, free)])
                }
                Some(right) if is_leaf(left) => {
                    tasks.extend([self.with_leaf(op, left, true), Task::Compute(right, free)])
                }
                Some(right) => {
                    tasks.extend(self.through_stack(op, left, right, free).into_iter().rev())
                }
            }
        }
    }

    fn through_stack(&mut self, op: Op, left: TermId, right: TermId, free: u32) -> [Task; 4] {
        let is_swapped = self.terms.stack_depth(left) > self.terms.stack_depth(right);
        let (first, second) = if is_swapped { (left, right) } else { (right, left) };
        let is_boolean =
            matches!(self.terms[first], Term::Apply(op, ..) if op.code.gives_boolean());
        let end = free + Self::STACKED_BYTES[usize::from(is_boolean)];
        self.stack_bytes = self.stack_bytes.max(end);
        let push = Instruction {
            op: Opcode::PUSH.with(is_boolean.into()),
            argument: free,
            ..Instruction::default()
        };
        let source = if is_boolean { OperandSource::STACKED_BOOLEAN } else { OperandSource::STACK };
        let combine =
            Instruction { op, source, is_swapped, operand: free.into(), ..Instruction::default() };
        [
            Task::Compute(first, free),
            Task::Emit(push),
            Task::Compute(second, end),
            Task::Emit(combine),
        ]
    }

    fn with_leaf(&mut self, op: Op, leaf: TermId, is_swapped: bool) -> Task {
        let (source, operand) = self.operand(leaf);
        Task::Emit(Instruction { op, source, is_swapped, operand, ..Instruction::default() })
    }

    fn operand(&mut self, leaf: TermId) -> (OperandSource, i128) {
        let operand = self.operands.get(&leaf).copied().unwrap_or_else(|| self.new_operand(leaf));
        self.operands.insert(leaf, operand);
        operand
    }

    fn new_operand(&mut self, leaf: TermId) -> (OperandSource, i128) {
        match self.terms[leaf] {
            Term::Column(position) => self.input(ProgramInput { position, has_values: true }),
            Term::Validity(position) => self.input(ProgramInput { position, has_values: false }),
            Term::Constant(Value { is_valid: false, .. }) => (OperandSource::NULL, 0),
            Term::Constant(Value { bits, .. }) => {
                self.is_wide |= i64::try_from(bits).is_err();
                (OperandSource::CONSTANT, bits)
            }
            Term::Text(ref text) => (OperandSource::DATA, self.add_text(text)),
            Term::Set(ref members) => (OperandSource::DATA, self.add_set(members)),
            Term::RowNumber | Term::Apply(..) => (OperandSource::ROW_NUMBER, 0),
        }
    }

    fn input(&mut self, input: ProgramInput) -> (OperandSource, i128) {
        let [values, keys] = match self.schema.field(input.position).data_type() {
            _ if !input.has_values => [Storage::NONE; 2],
            DataType::Dictionary(keys, values) => [Storage::of(values), Storage::of(keys)],
            plain => [Storage::of(plain), Storage::NONE],
        };
        self.inputs.push(input);
        (
            OperandSource::INPUT,
            (self.inputs.len() - 1) as i128 | i128::from(values.0) << 32 | i128::from(keys.0) << 40,
        )
    }

    /// Returns the length above the offset.
    fn add_text(&mut self, text: &[u8]) -> i128 {
        let offset = 8 * self.data.len();
        let word = |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        self.data.extend(text.chunks(8).map(word));
        (text.len() as i128) << 64 | offset as i128
    }

    /// A set is the number of its members, and then two words for the key and one for the rank of each. Text
    /// counts its offset from the start of the data.
    fn add_set(&mut self, members: &[(Key, u64)]) -> i128 {
        let mut words = vec![members.len() as u64];
        for (key, rank) in members {
            let bits = match key {
                Key::Bits(bits) => *bits,
                Key::Text(text) => self.add_text(text),
            };
            words.extend([bits as u64, (bits >> 64) as u64, *rank]);
        }
        let offset = 8 * self.data.len();
        self.data.extend(words);
        offset as i128
    }
}
