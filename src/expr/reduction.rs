//! Reductions: which accumulators each needs, and its answer from those.

use std::fmt;

use arrow_buffer::i256;
use arrow_schema::TimeUnit;

use super::terms::TermId;
use super::types::{IntegerType, power_of_ten};
use super::{Expr, Lowering, Op, Opcode, Scalar, ValueType, join_words, lit};
use crate::error::Result;

/// One value that sums up an expression's rows, for [`Query::reduce`](crate::Query::reduce). It leaves out
/// nulls. Making one calls no device, and a clone shares the expression.
#[derive(Clone)]
#[must_use]
pub struct Reduction {
    kind: ReductionKind,
    pub(crate) values: Expr,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ReductionKind {
    Count,
    Sum,
    Min,
    Max,
    Mean,
    Std { ddof: u8 },
    Any,
    All,
}

/// Counts rows, whether they have nulls or not.
pub fn len() -> Reduction {
    lit(true).count()
}

impl Expr {
    fn reduced(self, kind: ReductionKind) -> Reduction {
        Reduction { kind, values: self }
    }

    /// Counts the values that are not null.
    pub fn count(self) -> Reduction {
        self.reduced(ReductionKind::Count)
    }

    /// Adds numbers or durations, or counts true Booleans. Integers and decimals are added exactly, whatever their
    /// width. The sum of no values is zero.
    pub fn sum(self) -> Reduction {
        self.reduced(ReductionKind::Sum)
    }

    /// Finds the least value, or null if there is none. It is NaN only if all are.
    pub fn min(self) -> Reduction {
        self.reduced(ReductionKind::Min)
    }

    /// Finds the greatest value, or null if there is none. It is NaN only if all are.
    pub fn max(self) -> Reduction {
        self.reduced(ReductionKind::Max)
    }

    /// Finds the mean, or null if there is no value. That of numbers is a float, and that of dates a timestamp.
    pub fn mean(self) -> Reduction {
        self.reduced(ReductionKind::Mean)
    }

    /// Finds the standard deviation, with the count less `ddof` as its divisor. That is 1 for a sample. It is null
    /// unless the divisor is positive.
    pub fn std(self, ddof: u8) -> Reduction {
        self.reduced(ReductionKind::Std { ddof })
    }

    /// Tells whether any Boolean is true.
    pub fn any(self) -> Reduction {
        self.reduced(ReductionKind::Any)
    }

    /// Tells whether no Boolean is false.
    pub fn all(self) -> Reduction {
        self.reduced(ReductionKind::All)
    }
}

impl fmt::Debug for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {}", self.kind, self.values)
    }
}

/// What the kernel has gathered. All zeros stand for no rows.
///
/// | Operation | Words |
/// | --- | --- |
/// | A count or a sum | The sums of the values' lower and upper halves, in two words each |
/// | A sum of floats | The sum |
/// | Moments | The count, the mean and the sum of squared deviations, all as floats |
/// | An extreme | The value in two words, and whether there is one |
#[derive(Clone, Copy, Default)]
pub(crate) struct Accumulator(pub(crate) [u64; 4]);

impl Accumulator {
    pub(crate) const WORDS: usize = 4;

    pub(crate) fn of_integers(first: i128, second: i128) -> Self {
        Self([first as u64, (first >> 64) as u64, second as u64, (second >> 64) as u64])
    }

    pub(crate) fn integers(self) -> [i128; 2] {
        [0, 2].map(|at| join_words(self.0[at], self.0[at + 1]))
    }

    pub(crate) fn floats(self) -> [f64; 4] {
        self.0.map(f64::from_bits)
    }

    fn sum(self, is_wide: bool) -> i256 {
        let [lower, upper] = self.integers().map(i256::from_i128);
        lower + (upper << if is_wide { 64 } else { 32 })
    }
}

/// A reduction that has been checked.
pub(crate) struct PlannedReduction<'a> {
    reduction: &'a Reduction,
    pub(crate) term: TermId,
    /// Each of these fills an accumulator.
    pub(crate) ops: Vec<Op>,
    of_type: ValueType,
    /// If the term is a rank, these are the values that it stands for.
    categories: Option<Vec<Scalar>>,
}

impl Reduction {
    pub(crate) fn plan(&self, lowering: &mut Lowering<'_>) -> Result<PlannedReduction<'_>> {
        use ReductionKind::*;
        let (count, count_true) = (Opcode::COUNT.with(0), Opcode::COUNT.with(1));
        let mut typed = if self.kind == Count {
            lowering.counted(&self.values)?
        } else {
            lowering.values(&self.values)?
        };
        let mut categories = None;
        let sum = match typed.of_type {
            ValueType::Boolean => count_true,
            ValueType::Float(_) => Opcode::FLOAT_SUM.into(),
            _ => Opcode::SUM.into(),
        };
        let ops = match (self.kind, &typed.of_type) {
            (Count, _) => vec![count],
            (Any | All, ValueType::Boolean | ValueType::Null) => vec![count_true, count],
            (Any | All, _) => return Err(lowering.refuse(&typed, "a Boolean, for any and all")),
            (Sum, of_type)
                if of_type.is_numeric()
                    || matches!(of_type, ValueType::Null | ValueType::Duration(_)) =>
            {
                vec![sum]
            }
            (Sum, _) => return Err(lowering.refuse(&typed, "a number or a duration, for sum")),
            (Mean, ValueType::Text | ValueType::Bytes) => {
                return Err(lowering.refuse(&typed, "a number or a time, for mean"));
            }
            (Mean, _) => vec![sum, count],
            (Std { .. }, _) => {
                typed = lowering.float_of(&typed, "std")?;
                vec![Opcode::MOMENTS.into()]
            }
            (Min | Max, of_type) => {
                let mut ranking = Op::OF_FLOATS;
                if !of_type.is_float() || typed.ordered_by.is_some() {
                    (typed.term, ranking) = lowering.sort_key(&typed)?;
                }
                if let Some(listed) = typed
                    .ordered_by
                    .map(|column| lowering.categories(column))
                    .transpose()?
                    .flatten()
                {
                    categories = Some(Scalar::from_array(&listed)?);
                }
                vec![
                    Opcode::EXTREME
                        .with(ranking | if self.kind == Max { Op::GREATER_WINS } else { 0 }),
                ]
            }
        };
        Ok(PlannedReduction {
            reduction: self,
            term: typed.term,
            ops,
            of_type: typed.of_type,
            categories,
        })
    }
}

impl PlannedReduction<'_> {
    pub(crate) fn values(&self) -> &Expr {
        &self.reduction.values
    }

    /// Returns the answer, given the accumulator of each operation. `read` fetches text by its address and length.
    pub(crate) fn answer(
        &self,
        accumulators: &[Accumulator],
        is_wide: bool,
        read: impl FnOnce(u64, usize) -> Result<Vec<u8>>,
    ) -> Result<Scalar> {
        use ReductionKind::*;
        let (first, of_type) = (accumulators[0], &self.of_type);
        let count = accumulators[accumulators.len() - 1].integers()[0];
        let checked = |total: i256, of_type: &ValueType| {
            let range =
                IntegerType::signed(if of_type.tick().is_some() { 64 } else { 128 }).range();
            let total = total.to_i128().filter(|total| range.contains(total));
            total
                .map(|total| of_type.scalar(total))
                .ok_or_else(|| self.reduction.values.overflow(None))
        };
        Ok(match (self.reduction.kind, of_type) {
            (Count, _) | (Sum, ValueType::Boolean) => Scalar::Integer(count),
            (Any, _) => Scalar::Boolean(first.integers()[0] > 0),
            (All, _) => Scalar::Boolean(first.integers()[0] == count),
            (Sum, ValueType::Float(_)) => Scalar::Float(first.floats()[0]),
            (Sum, _) => checked(first.sum(is_wide), of_type)?,
            (Mean, _) if count == 0 => Scalar::Null,
            (Mean, ValueType::Float(_)) => Scalar::Float(first.floats()[0] / count as f64),
            (Mean, _) if let Some(tick) = of_type.tick() => {
                let finer = match of_type {
                    ValueType::Date => ValueType::Timestamp(TimeUnit::Microsecond, None),
                    ValueType::Timestamp(unit, zone) => {
                        ValueType::Timestamp(TimeUnit::Millisecond.max(*unit), zone.clone())
                    }
                    ValueType::Duration(unit) => {
                        ValueType::Duration(TimeUnit::Millisecond.max(*unit))
                    }
                    _ => ValueType::Time(TimeUnit::Nanosecond),
                };
                let factor = tick / finer.tick().unwrap_or(tick);
                checked(
                    first.sum(is_wide) * i256::from_i128(factor) / i256::from_i128(count),
                    &finer,
                )?
            }
            (Mean, _) => {
                let total = first.sum(is_wide);
                let total = total.to_i128().map_or_else(
                    || (total >> 64_u8).as_i128() as f64 * 2_f64.powi(64),
                    |it| it as f64,
                );
                Scalar::Float(
                    total / power_of_ten(of_type.scale().unwrap_or(0)) as f64 / count as f64,
                )
            }
            (Std { ddof }, _) => {
                let [count, _, squares, _] = first.floats();
                (count > f64::from(ddof))
                    .then(|| (squares / (count - f64::from(ddof))).sqrt())
                    .into()
            }
            (Min | Max, _) => match (first.integers(), &self.categories) {
                ([_, 0], _) => Scalar::Null,
                ([rank, _], Some(categories)) => categories[rank as usize].clone(),
                ([text, _], None) if of_type.is_text() => {
                    let bytes = read(text as u64, (text >> 64) as usize)?;
                    match of_type {
                        ValueType::Text => String::from_utf8(bytes)
                            .map_err(|error| crate::Error::invalid_array("", error))?
                            .into(),
                        _ => bytes.into(),
                    }
                }
                ([bits, _], None) => of_type.scalar(bits),
            },
        })
    }
}
