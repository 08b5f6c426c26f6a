//! Turns decoded leaves into the values that were written, where the `parquet` crate does not.

use std::slice;

use arrow_array::cast::AsArray;
use arrow_array::types::{Date32Type, IntervalMonthDayNanoType};
use arrow_array::{Array, FixedSizeBinaryArray, Int64Array, PrimitiveArray, make_array};
use arrow_buffer::{IntervalMonthDayNano, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::{DataType, TimeUnit};

use super::column::Leaf;
use super::spark::Calendar;
use crate::error::Remedy;
use crate::expr::nanoseconds_in;
use crate::io::fields::children;
use crate::io::files::{FileResult, Problem};

const NANOSECONDS_PER_DAY: i64 = 86_400_000_000_000;

/// The Julian day number of 1 January 1970.
const JULIAN_DAY_OF_EPOCH: i64 = 2_440_588;

#[derive(Clone, Copy)]
pub(super) enum LeafConversion {
    /// The nanoseconds of a day and its Julian day number become a timestamp of this unit.
    Int96(TimeUnit, Calendar),
    /// Months, days and milliseconds become months, days and nanoseconds.
    Interval,
    LegacyDates,
    LegacyInstants(TimeUnit, Calendar),
}

impl LeafConversion {
    /// Returns whether the conversion starts from each value's 12 raw bytes.
    pub(super) fn is_raw(self) -> bool {
        matches!(self, Self::Int96(..) | Self::Interval)
    }

    /// Converts a decoded leaf. Slots that are not `valid` hold no value, and cannot fail.
    fn apply(
        self,
        data: ArrayData,
        valid: Option<NullBuffer>,
        name: &str,
    ) -> FileResult<ArrayData> {
        let len = data.len();
        let nulls = data.nulls().cloned();
        let times = |time_at: &dyn Fn(usize) -> Result<i64, TimeError>| {
            let is_valid = |slot| valid.as_ref().is_none_or(|valid| valid.is_valid(slot));
            let mut times = vec![0; len];
            for slot in (0..len).filter(|&slot| is_valid(slot)) {
                times[slot] = time_at(slot).map_err(|error| error.into_problem(name))?;
            }
            Ok(Int64Array::new(times.into(), nulls.clone()).into_data())
        };
        match self {
            Self::Int96(unit, calendar) => {
                let raw = FixedSizeBinaryArray::from(data);
                let values = raw.value_data().as_chunks().0;
                times(&|slot| from_int96(values[slot], unit, calendar))
            }
            Self::LegacyInstants(unit, calendar) => {
                times(&|slot| rebase(data.buffer::<i64>(0)[slot], unit, calendar))
            }
            Self::LegacyDates => {
                // The earliest dates move towards the present, so none leaves the type's range.
                let rebased =
                    |day: i32| Calendar::Legacy.rebase(day.into()).map_or(day, |it| it as i32);
                let dates = make_array(data);
                Ok(dates.as_primitive::<Date32Type>().unary::<_, Date32Type>(rebased).into_data())
            }
            Self::Interval => {
                let raw = FixedSizeBinaryArray::from(data);
                let values = raw.value_data().as_chunks().0.iter().copied().map(from_interval);
                let intervals =
                    PrimitiveArray::<IntervalMonthDayNanoType>::new(values.collect(), nulls);
                Ok(intervals.into_data())
            }
        }
    }
}

/// Gives a decoded array its column's type. `parent_nulls` are those of the structs around it.
pub(super) fn convert(
    data: ArrayData,
    target: &DataType,
    leaves: &mut slice::Iter<Leaf>,
    parent_nulls: Option<&NullBuffer>,
) -> FileResult<ArrayData> {
    let nulls = NullBuffer::union(parent_nulls, data.nulls());
    let converted = if let Some(fields) = children(target) {
        let nulls = nulls.filter(|_| matches!(target, DataType::Struct(_)));
        let children = (data.child_data().iter().zip(fields))
            .map(|(child, field)| convert(child.clone(), field.data_type(), leaves, nulls.as_ref()))
            .collect::<FileResult<_>>()?;
        data.into_builder().child_data(children)
    } else if let Some(Leaf { conversion: Some(conversion), descriptor, .. }) = leaves.next() {
        conversion.apply(data, nulls, &descriptor.path().string())?.into_builder()
    } else {
        return Ok(data);
    };
    Ok(converted.data_type(target.clone()).build()?)
}

/// Why a time has no exact value in its column's type.
enum TimeError {
    TooFine,
    TooFar(TimeUnit),
    LegacyZone,
}

impl TimeError {
    fn into_problem(self, column: &str) -> Problem {
        let problem =
            |what: &str| Problem::Unsupported(format!("the column {column:?} has {what}"));
        match self {
            Self::TooFine => problem("an INT96 time that is finer than its type's unit")
                .with_remedy(Remedy::Int96Nanoseconds),
            Self::TooFar(TimeUnit::Nanosecond) => {
                problem("an INT96 time outside the years 1677 to 2262, which nanoseconds can hold")
            }
            Self::TooFar(_) => problem("a time that is too far from 1970 for 64 bits"),
            Self::LegacyZone => problem(
                "a time before 1900 in Spark's legacy calendar; write it again with Spark's \
                 rebase modes set to CORRECTED",
            ),
        }
    }
}

fn from_int96(bytes: [u8; 12], unit: TimeUnit, calendar: Calendar) -> Result<i64, TimeError> {
    let [nanoseconds @ .., d0, d1, d2, d3] = bytes;
    let nanoseconds = i64::from_le_bytes(nanoseconds);
    let step = nanoseconds_in(unit) as i64;
    if nanoseconds % step != 0 {
        return Err(TimeError::TooFine);
    }
    let day = i64::from(i32::from_le_bytes([d0, d1, d2, d3])) - JULIAN_DAY_OF_EPOCH;
    let time =
        i128::from(day) * i128::from(NANOSECONDS_PER_DAY / step) + i128::from(nanoseconds / step);
    rebase(time.try_into().map_err(|_| TimeError::TooFar(unit))?, unit, calendar)
}

fn rebase(time: i64, unit: TimeUnit, calendar: Calendar) -> Result<i64, TimeError> {
    if calendar == Calendar::Gregorian || time >= 0 {
        return Ok(time);
    }
    let steps_per_day = NANOSECONDS_PER_DAY / nanoseconds_in(unit) as i64;
    let day = time.div_euclid(steps_per_day);
    let shift = calendar.rebase(day).ok_or(TimeError::LegacyZone)? - day;
    time.checked_add(shift * steps_per_day).ok_or(TimeError::TooFar(unit))
}

/// DuckDB, which writes these, reads months and days as signed, and milliseconds as unsigned.
fn from_interval(bytes: [u8; 12]) -> IntervalMonthDayNano {
    let words = bytes.as_chunks().0;
    let nanoseconds = i64::from(u32::from_le_bytes(words[2])) * 1_000_000;
    IntervalMonthDayNano::new(
        i32::from_le_bytes(words[0]),
        i32::from_le_bytes(words[1]),
        nanoseconds,
    )
}
