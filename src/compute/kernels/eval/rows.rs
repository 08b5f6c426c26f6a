//! The twin's interpreter, which runs a program on one row at a time.

use std::cmp::Ordering;

use arrow_data::{ByteView, MAX_INLINE_VIEW_LEN};
use half::f16;

use super::top::Candidate;
use super::{Evaluation, Input, Status, text_at};
use crate::compute::kernels::{Bits, Integers, first_above, raise};
use crate::driver::Memory;
use crate::expr::{
    Instruction, Op, Opcode, OperandSource, Order, Storage, Value, join_words, nearest_f16,
};

pub(super) struct RowInterpreter<'a> {
    pub(super) memory: &'a Memory,
    pub(super) is_wide: bool,
    evaluation: Evaluation,
    code: Vec<Instruction>,
    stack: Vec<Value>,
}

impl<'a> RowInterpreter<'a> {
    pub(super) fn new(
        memory: &'a Memory,
        evaluation: Evaluation,
        code: Vec<Instruction>,
        is_wide: bool,
    ) -> Self {
        Self { memory, is_wide, evaluation, code, stack: Vec::new() }
    }

    /// Runs the program on a row of a segment, which has this place in the output and this number in reports.
    pub(super) fn run(
        &mut self,
        inputs: &[Input],
        row: u64,
        place: u64,
        number: u64,
        mut accumulate: impl FnMut(usize, Value),
    ) {
        let (mut current, mut is_doubtful) = (Value::NULL, false);
        for &Instruction { op, source, is_swapped, argument, operand, tag } in &self.code {
            if op.code.0 < Opcode::PUSH.0 {
                let operand = match source {
                    OperandSource::CONSTANT => Value::of(operand),
                    OperandSource::DATA => Value::of(operand + i128::from(self.evaluation.data)),
                    OperandSource::STACK | OperandSource::STACKED_BOOLEAN => {
                        self.stack.pop().expect("it was pushed")
                    }
                    OperandSource::ROW_NUMBER => Value::of(number),
                    OperandSource::INPUT => {
                        let (index, [.., storage, keys, _, _]) =
                            (operand as u32, (operand as u64).to_le_bytes());
                        self.load(&inputs[index as usize], Storage(storage), Storage(keys), row)
                            .unwrap_or_else(|| {
                                self.report(Status::OUT_OF_BOUNDS, number, index.into());
                                Value::of(0)
                            })
                    }
                    _ => Value::NULL,
                };
                current = if is_swapped {
                    self.apply(op, operand, current)
                } else {
                    self.apply(op, current, operand)
                };
                continue;
            }
            let is_result = op.code.0 >= Opcode::STORE.0;
            if is_result && current.is_faulty || op.code == Opcode::REPORT && is_doubtful {
                self.report(Status::OVERFLOW, number, tag);
            }
            let sound = if current.is_sound() { current } else { Value::NULL };
            match op.code {
                Opcode::PUSH => self.stack.push(current),
                Opcode::RESTRICT_TO_RANGE => {
                    let storage = Storage((operand >> 32) as u8);
                    let value =
                        self.load(&inputs[operand as u32 as usize], storage, Storage::NONE, row);
                    let value = value
                        .filter(|it| it.is_valid)
                        .map(|it| it.bits.clamp(i64::MIN.into(), i64::MAX.into()));
                    if !value
                        .is_some_and(|value| (operand >> 64..=(tag as i64).into()).contains(&value))
                    {
                        return;
                    }
                }
                Opcode::RESTRICT if current.is_faulty => is_doubtful = true,
                Opcode::RESTRICT if sound.bits == 0 => return,
                Opcode::SAMPLE
                    if i128::from((place as u32).wrapping_mul(0x9e37_79b9)) >= operand =>
                {
                    return;
                }
                Opcode::RESTRICT | Opcode::SAMPLE | Opcode::REPORT => {}
                Opcode::STORE => self.store(Storage(op.mode), sound, place),
                Opcode::OFFER => {
                    let candidate =
                        Candidate { key: sound.bits, row: place, is_null: !sound.is_valid };
                    let count = self.evaluation.status + 8 * Status::OFFERED as u64;
                    self.evaluation.candidates.offer(self.memory, op.mode, candidate, count);
                }
                _ => accumulate(argument as usize, sound),
            }
        }
    }

    fn report(&self, word: usize, number: u64, tag: u64) {
        raise(
            self.memory,
            self.evaluation.status + 8 * word as u64,
            !(number << Status::TAG_BITS | tag),
        );
    }

    fn apply(&self, op: Op, left: Value, right: Value) -> Value {
        let result = match op.code.reads_memory() {
            true => left
                .unsound(right)
                .unwrap_or_else(|| self.apply_with_memory(op, left.bits, right.bits)),
            false => op.apply(left, right),
        };
        match i64::try_from(result.bits) {
            Err(_) if self.is_wide => result,
            Err(_) if op == Opcode::MULTIPLY.with(1) => {
                Value::of(result.bits.clamp(i64::MIN.into(), i64::MAX.into()))
            }
            Err(_) => Value::FAULTY,
            Ok(_) => result,
        }
    }

    fn apply_with_memory(&self, op: Op, left: i128, right: i128) -> Value {
        let text = |bits| text_at(self.memory, bits);
        match op.code {
            Opcode::TEXT_COMPARE => {
                Value::of(Order::is_among(text(left).cmp(&text(right)), op.mode))
            }
            Opcode::IS_IN => Value::of(self.rank(left, right as u64, op.mode == 1).is_some()),
            Opcode::RANK => {
                self.rank(left, right as u64, op.mode == 1).map_or(Value::FAULTY, Value::of)
            }
            search => Value::of(search.finds(&text(left), &text(right))),
        }
    }

    fn rank(&self, key: i128, set: u64, has_text: bool) -> Option<u64> {
        let memory = self.memory;
        let member = |index| memory.get::<[u64; 3]>(set + 8, index);
        let order = |index| match member(index) {
            [offset, len, _] if has_text => {
                memory.read(self.evaluation.data + offset, len).cmp(&text_at(memory, key))
            }
            [low, high, _] => join_words(low, high).cmp(&key),
        };
        let len = memory.get(set, 0);
        let found = first_above(|index| order(index).is_ge().into(), len, 0);
        (found < len && order(found) == Ordering::Equal).then(|| member(found)[2])
    }

    /// Returns `None` for a row that points out of bounds.
    fn load(&self, input: &Input, storage: Storage, keys: Storage, mut row: u64) -> Option<Value> {
        let (memory, &Input { values, payload, limit, .. }) = (self.memory, input);
        if keys != Storage::NONE {
            if !input.key_validity.at(memory, row) {
                return Some(Value::NULL);
            }
            row = Some(integers(input.keys, keys).at(memory, row))
                .filter(|&key| key < input.entries)?;
        }
        if !input.validity.at(memory, row) {
            return Some(Value::NULL);
        }
        Some(Value::of(match storage {
            Storage::NONE => 0,
            Storage::U64 => memory.get::<u64>(values, row).into(),
            Storage::I128 => {
                join_words(memory.get(values, 2 * row), memory.get(values, 2 * row + 1))
            }
            Storage::F16 => {
                return Some(Value::of_float(f16::from_bits(memory.get(values, row)).into()));
            }
            Storage::F32 => {
                return Some(Value::of_float(f32::from_bits(memory.get(values, row)).into()));
            }
            Storage::BITS => Bits(values).at(memory, row).into(),
            Storage::FIXED_BYTES => join_words(values + row * limit, limit),
            Storage::OFFSETS | Storage::LARGE_OFFSETS => {
                let offsets =
                    Integers::signed(values, if storage == Storage::OFFSETS { 4 } else { 8 });
                let (start, end) = (offsets.at(memory, row), offsets.at(memory, row + 1));
                (start <= end && end <= limit).then(|| join_words(payload + start, end - start))?
            }
            Storage::VIEWS => {
                let view = ByteView::from(join_words(
                    memory.get(values, 2 * row),
                    memory.get(values, 2 * row + 1),
                ) as u128);
                let [len, buffer, offset] =
                    [view.length, view.buffer_index, view.offset].map(u64::from);
                if view.length <= MAX_INLINE_VIEW_LEN {
                    return Some(Value::of(join_words(values + 16 * row + 4, len)));
                }
                let [address, size] =
                    (buffer < limit).then(|| memory.get(self.evaluation.data + payload, buffer))?;
                (offset + len <= size).then(|| join_words(address + offset, len))?
            }
            _ => (integers(values, storage).at(memory, row) as i64).into(),
        }))
    }

    fn store(&self, storage: Storage, value: Value, place: u64) {
        let (memory, output) = (self.memory, self.evaluation.output);
        let set_bit = |bitmap: u64| memory.set_bits(bitmap + place / 32 * 4, 1 << (place % 32));
        let words = [value.bits as u64, (value.bits >> 64) as u64];
        match storage {
            Storage::BITS if value.bits == 0 => {}
            Storage::BITS => set_bit(output.values),
            Storage::F16 => memory.set(output.values, place, nearest_f16(value.float()).to_bits()),
            Storage::F32 => memory.set(output.values, place, (value.float() as f32).to_bits()),
            Storage::I128 => memory.set(output.values, place, words),
            Storage::LARGE_OFFSETS => {
                memory.set(output.values, place, words[0]);
                memory.set(output.lens, place, words[1]);
            }
            _ => integers(output.values, storage).set(memory, place, words[0]),
        }
        if output.validity != 0 && value.is_valid {
            set_bit(output.validity);
        }
    }
}

fn integers(address: u64, storage: Storage) -> Integers {
    Integers::new(address, 1 << ((storage.0 - Storage::I8.0) % 4), storage.0 <= Storage::I64.0)
}
