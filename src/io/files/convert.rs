//! Giving a file's arrays the types of the common schema, without changing any value.

use std::collections::HashMap;
use std::iter;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type, UInt64Type};
use arrow_array::{
    Array, ArrayRef, FixedSizeListArray, LargeListArray, ListArray, MapArray, StringArray,
    StructArray, UInt32Array, make_array, new_null_array,
};
use arrow_buffer::OffsetBuffer;
use arrow_cast::cast;
use arrow_cast::display::array_value_to_string;
use arrow_schema::{DataType, Field, FieldRef, Fields};
use arrow_select::take::take;

use super::input::Input;
use super::schema::{categories_of, common_data_type, keys_of, ticks_a_day};
use super::{Outcome, Problem};
use crate::io::fields::unnamed;

/// Whether arrays of one field can stand for the other's as they are.
pub(super) fn is_alike(from: &Field, to: &Field) -> bool {
    from.data_type() == to.data_type()
        && categories_of(to).is_none_or(|categories| categories_of(from) == Some(categories))
}

/// `to` must be a common field of `from`, unless the array has only nulls.
pub(super) fn convert(array: &ArrayRef, from: &Field, to: &Field) -> Outcome<ArrayRef> {
    Conversion { column: to.name() }.array(array, from, to)
}

/// Text as values of a field, if it spells any.
pub(super) fn parse(text: &ArrayRef, to: &Field) -> Option<ArrayRef> {
    if text.null_count() == text.len() {
        return Some(new_null_array(to.data_type(), text.len()));
    }
    let parsed = cast(text, to.data_type()).ok().filter(|_| !to.data_type().is_nested())?;
    let converted = convert(&parsed, &unnamed(to.data_type()), to).ok()?;
    (converted.logical_null_count() == text.null_count()).then_some(converted)
}

struct Conversion<'a> {
    column: &'a str,
}

impl Conversion<'_> {
    fn array(&self, array: &ArrayRef, from: &Field, to: &Field) -> Outcome<ArrayRef> {
        use DataType::*;
        let target = to.data_type();
        match (array.data_type(), target) {
            _ if is_alike(from, to) => Ok(array.clone()),
            _ if array.logical_null_count() == array.len() => {
                Ok(new_null_array(target, array.len()))
            }
            (Dictionary(..), Dictionary(keys, values)) => self.dictionary(array, to, keys, values),
            (Dictionary(_, values), _) => self.decoded(array, values, to),
            (RunEndEncoded(_, values), _) => self.decoded(array, values.data_type(), to),
            (Struct(members), Struct(wanted)) => {
                let positions: HashMap<_, _> = keys_of(members).into_iter().zip(0..).collect();
                let sources = keys_of(wanted).into_iter().map(|key| positions.get(&key).copied());
                self.members(array.as_struct(), wanted, sources)
            }
            (FixedSizeList(item, size), FixedSizeList(wanted, same)) if size == same => {
                let items = self.array(array.as_fixed_size_list().values(), item, wanted)?;
                let (nulls, len) = (array.nulls().cloned(), array.len());
                let lists = FixedSizeListArray::try_new_with_length(
                    wanted.clone(),
                    *size,
                    items,
                    nulls,
                    len,
                );
                Ok(Arc::new(lists?))
            }
            (
                _,
                List(item) | LargeList(item) | ListView(item) | LargeListView(item) | Map(item, _),
            ) => self.lists(array, item, target),
            _ => self.values(array, target),
        }
    }

    fn dictionary(
        &self,
        array: &ArrayRef,
        to: &Field,
        key_type: &DataType,
        value_type: &DataType,
    ) -> Outcome<ArrayRef> {
        let dictionary = array.as_any_dictionary();
        let (mut keys, mut values) =
            (make_array(dictionary.keys().to_data()), dictionary.values().clone());
        // An Enum's keys count in its list of categories.
        if let Some(categories) = categories_of(to) {
            let positions: HashMap<&str, u32> = categories.iter().copied().zip(0..).collect();
            let own = cast(&values, &DataType::LargeUtf8)?;
            let new_keys: UInt32Array =
                own.as_string::<i64>().iter().map(|it| positions.get(it?).copied()).collect();
            keys = take(&new_keys, &keys, None)?;
            values = Arc::new(StringArray::from(categories));
        }
        let keys = cast(&keys, key_type)?.to_data().into_builder();
        let values = self.array(&values, &unnamed(values.data_type()), &unnamed(value_type))?;
        let data = keys.data_type(to.data_type().clone()).child_data(vec![values.to_data()]);
        self.checked(array, make_array(data.build()?))
    }

    /// The plain values of a dictionary or of runs.
    fn decoded(&self, array: &ArrayRef, values: &DataType, to: &Field) -> Outcome<ArrayRef> {
        let encoded = array.to_data().child_data().last().cloned();
        let row_bytes =
            encoded.map_or(0, |it| it.get_slice_memory_size().unwrap_or(0) / it.len().max(1));
        Input::check_size(row_bytes.saturating_mul(array.len()))?;
        self.array(&cast(array, values)?, &unnamed(values), to)
    }

    /// `sources` has the position of each wanted member in the struct.
    fn members(
        &self,
        array: &StructArray,
        wanted: &Fields,
        sources: impl Iterator<Item = Option<usize>>,
    ) -> Outcome<ArrayRef> {
        let member = |(to, source): (&FieldRef, Option<usize>)| match source {
            Some(at) => self.array(array.column(at), &array.fields()[at], to),
            None => Ok(new_null_array(to.data_type(), array.len())),
        };
        let members = wanted.iter().zip(sources).map(member).collect::<Outcome<_>>()?;
        let nulls = array.nulls().cloned();
        Ok(Arc::new(StructArray::try_new_with_length(wanted.clone(), members, nulls, array.len())?))
    }

    /// Any kind of list or map goes by way of a large list.
    fn lists(&self, array: &ArrayRef, wanted: &FieldRef, to: &DataType) -> Outcome<ArrayRef> {
        use DataType::*;
        let large = match array.data_type() {
            Map(entries, _) => {
                let (_, offsets, pairs, nulls, _) = array.as_map().clone().into_parts();
                let lists = ListArray::try_new(entries.clone(), offsets, Arc::new(pairs), nulls)?;
                cast(&lists, &LargeList(entries.clone()))?
            }
            List(item)
            | LargeList(item)
            | ListView(item)
            | LargeListView(item)
            | FixedSizeList(item, _) => cast(array, &LargeList(item.clone()))?,
            _ => return Err(self.misfit(array, first_value(array), to)),
        };
        let (item, offsets, items, nulls) = large.as_list::<i64>().clone().into_parts();
        // A slice keeps the items of other rows too.
        let (start, end) = (offsets[0], offsets[offsets.len() - 1]);
        let items = items.slice(start as usize, (end - start) as usize);
        let offsets = OffsetBuffer::new(offsets.iter().map(|offset| offset - start).collect());
        let items = match (array.data_type(), wanted.data_type()) {
            // A map's entries are matched by position.
            (Map(..), Struct(members)) => self.members(
                items.as_struct(),
                members,
                [Some(0), Some(1)].into_iter().chain(iter::repeat(None)),
            )?,
            _ => self.array(&items, &item, wanted)?,
        };
        let large = LargeListArray::try_new(wanted.clone(), offsets, items, nulls)?;
        let Map(_, is_sorted) = to else { return Ok(cast(&large, to)?) };
        let lists = cast(&large, &List(wanted.clone()))?;
        let (entries, offsets, pairs, nulls) = lists.as_list::<i32>().clone().into_parts();
        Ok(Arc::new(MapArray::try_new(
            entries,
            offsets,
            pairs.as_struct().clone(),
            nulls,
            *is_sorted,
        )?))
    }

    fn values(&self, array: &ArrayRef, to: &DataType) -> Outcome<ArrayRef> {
        let from = array.data_type();
        let is_widening =
            common_data_type(from, to).as_ref() == Some(to) || from.is_integer() && to.is_decimal();
        let converted = match (ticks_a_day(from), ticks_a_day(to)) {
            (Some(coarse), Some(fine)) if fine % coarse == 0 => rescaled(array, fine / coarse, to)?,
            _ if from.is_integer() && *to == DataType::Float64 => exact_floats(array)?,
            _ if is_widening => cast(array, to)?,
            // The header said that the column has no values, so its type did not count.
            _ => return Err(self.misfit(array, first_value(array), to)),
        };
        self.checked(array, converted)
    }

    /// A conversion leaves a null where it cannot keep the value.
    fn checked(&self, array: &ArrayRef, converted: ArrayRef) -> Outcome<ArrayRef> {
        if converted.logical_null_count() == array.logical_null_count() {
            return Ok(converted);
        }
        let (before, after) = (array.logical_nulls(), converted.logical_nulls());
        let is_lost = |&row: &usize| {
            before.as_ref().is_none_or(|it| it.is_valid(row))
                && after.as_ref().is_some_and(|it| it.is_null(row))
        };
        Err(self.misfit(array, (0..array.len()).find(is_lost).unwrap_or(0), converted.data_type()))
    }

    fn misfit(&self, array: &ArrayRef, row: usize, to: &DataType) -> Problem {
        // Naming a zone's own time would need a database of zones.
        let shown = match array.data_type() {
            DataType::Timestamp(unit, Some(_)) => {
                relabelled(array, &DataType::Timestamp(*unit, Some("+00:00".into())))
            }
            _ => Ok(array.clone()),
        };
        let value = shown.ok().and_then(|it| array_value_to_string(&it, row).ok());
        Problem::Mismatch(format!(
            "column {:?} has the value {:.100}, which {to} cannot hold exactly, and the other files \
             need that type",
            self.column,
            value.unwrap_or_else(|| "of a row".into()),
        ))
    }
}

fn first_value(array: &ArrayRef) -> usize {
    array.logical_nulls().and_then(|nulls| nulls.valid_indices().next()).unwrap_or(0)
}

/// The same bytes as another type of their width.
fn relabelled(array: &dyn Array, to: &DataType) -> Outcome<ArrayRef> {
    Ok(make_array(array.to_data().into_builder().data_type(to.clone()).build()?))
}

/// Times in a finer unit. Arrow's own cast would shift some between zones, and wrap others.
fn rescaled(times: &ArrayRef, factor: i64, to: &DataType) -> Outcome<ArrayRef> {
    let integers = |time: &DataType| match time.primitive_width() {
        Some(4) => DataType::Int32,
        _ => DataType::Int64,
    };
    let ticks = cast(&relabelled(times, &integers(times.data_type()))?, &DataType::Int64)?;
    let finer = match factor {
        1 => ticks,
        _ => Arc::new(
            ticks
                .as_primitive::<Int64Type>()
                .unary_opt::<_, Int64Type>(|it| it.checked_mul(factor)),
        ),
    };
    relabelled(&cast(&finer, &integers(to))?, to)
}

fn exact_floats(integers: &ArrayRef) -> Outcome<ArrayRef> {
    // A float has 53 binary digits, wherever they stand.
    let is_exact =
        |size: u64| size.leading_zeros() + size.trailing_zeros() + f64::MANTISSA_DIGITS >= 64;
    Ok(match integers.data_type() {
        DataType::Int64 => Arc::new(
            integers
                .as_primitive::<Int64Type>()
                .unary_opt::<_, Float64Type>(|it| is_exact(it.unsigned_abs()).then_some(it as f64)),
        ),
        DataType::UInt64 => Arc::new(
            integers
                .as_primitive::<UInt64Type>()
                .unary_opt::<_, Float64Type>(|it| is_exact(it).then_some(it as f64)),
        ),
        _ => cast(integers, &DataType::Float64)?,
    })
}
