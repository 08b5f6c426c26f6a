//! Giving a file's arrays the types of the common schema, without changing any value.

use std::collections::HashMap;
use std::sync::Arc;
use std::{iter, ptr};

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type, UInt64Type};
use arrow_array::{
    Array, ArrayRef, FixedSizeListArray, GenericListViewArray, LargeListArray, ListArray, MapArray,
    OffsetSizeTrait, StringArray, StructArray, UInt32Array, make_array, new_null_array,
};
use arrow_buffer::OffsetBuffer;
use arrow_cast::cast;
use arrow_cast::display::array_value_to_string;
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field, FieldRef, Fields};
use arrow_select::take::take;
use parking_lot::Mutex;

use super::input::InputFile;
use super::schema::{common_data_type, has_categories_of, keys_of, ticks_per_day};
use super::{FileResult, Problem};
use crate::column::categories_of;
use crate::io::dataset::least_bytes;
use crate::io::fields::unnamed;

/// Returns whether arrays of one field can be used as the other's without conversion.
pub(super) fn is_alike(from: &Field, to: &Field) -> bool {
    from.data_type() == to.data_type() && has_categories_of(from, to)
}

/// Converts the arrays of one column. The new field must be the common field of the old one and
/// some others, unless an array has only nulls.
pub(super) struct ColumnConversion {
    pub(super) from: FieldRef,
    pub(super) to: FieldRef,
    /// The last dictionary at each position in the new type, by the address of that position.
    /// Chunks that share a dictionary then share its conversion, so that it is made and uploaded
    /// once.
    dictionaries: Mutex<HashMap<usize, NewDictionary>>,
}

#[derive(Clone)]
struct NewDictionary {
    old_values: ArrayData,
    values: ArrayRef,
    /// The new key for each old one, or `None` if the keys stay.
    keys: Option<UInt32Array>,
}

impl ColumnConversion {
    pub(super) fn new(from: FieldRef, to: FieldRef) -> Self {
        Self { from, to, dictionaries: Mutex::default() }
    }

    pub(super) fn apply(&self, array: &ArrayRef) -> FileResult<ArrayRef> {
        self.array(array, &self.from, &self.to)
    }

    /// Estimates the bytes of the result, apart from text and items that are as large in the array
    /// itself.
    pub(super) fn result_bytes(&self, array: &dyn Array) -> usize {
        let stays_encoded = matches!(self.to.data_type(), DataType::Dictionary(..));
        let repeated = if stays_encoded { 0 } else { repeated_bytes(array) };
        least_bytes(self.to.data_type(), array.len()).saturating_add(repeated)
    }

    fn array(&self, array: &ArrayRef, from: &Field, to: &Field) -> FileResult<ArrayRef> {
        use DataType::*;
        let target = to.data_type();
        if is_alike(from, to) {
            return Ok(array.clone());
        }
        InputFile::check_size(least_bytes(target, array.len()))?;
        match (array.data_type(), target) {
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
                let nulls = array.nulls().cloned();
                let len = array.len();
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
    ) -> FileResult<ArrayRef> {
        let dictionary = array.as_any_dictionary();
        let new = self.new_dictionary(dictionary.values(), to, value_type)?;
        let keys = match &new.keys {
            Some(new_keys) => take(new_keys, dictionary.keys(), None)?,
            None => make_array(dictionary.keys().to_data()),
        };
        let keys = cast(&keys, key_type)?.to_data().into_builder();
        let data = keys.data_type(to.data_type().clone()).child_data(vec![new.values.to_data()]);
        self.check_nothing_lost(array, make_array(data.build()?))
    }

    fn new_dictionary(
        &self,
        old: &ArrayRef,
        to: &Field,
        value_type: &DataType,
    ) -> FileResult<NewDictionary> {
        let address = ptr::from_ref(value_type).addr();
        let old_values = old.to_data();
        let last = self.dictionaries.lock().get(&address).cloned();
        if let Some(last) = last.filter(|last| last.old_values.ptr_eq(&old_values)) {
            return Ok(last);
        }
        let mut values = old.clone();
        let mut keys = None;
        // An Enum's keys are indices into its list of categories.
        if let Some(categories) = categories_of(to) {
            let positions: HashMap<&str, u32> = categories.iter().copied().zip(0..).collect();
            let own = cast(old, &DataType::LargeUtf8)?;
            keys =
                Some(own.as_string::<i64>().iter().map(|it| positions.get(it?).copied()).collect());
            values = Arc::new(StringArray::from(categories));
        }
        let values = self.array(&values, &unnamed(values.data_type()), &unnamed(value_type))?;
        let new = NewDictionary { old_values, values, keys };
        // Another thread may have been quicker, and its values are the ones that are shared.
        let mut dictionaries = self.dictionaries.lock();
        let last = dictionaries.entry(address).or_insert_with(|| new.clone());
        if !last.old_values.ptr_eq(&new.old_values) {
            *last = new;
        }
        Ok(last.clone())
    }

    /// Decodes a dictionary or runs to plain values, and converts those.
    fn decoded(&self, array: &ArrayRef, values: &DataType, to: &Field) -> FileResult<ArrayRef> {
        InputFile::check_size(repeated_bytes(array))?;
        // Text that is repeated may outgrow the offsets of the dictionary's own.
        let plain = match (array.as_any_dictionary_opt(), values) {
            (Some(dictionary), DataType::Utf8 | DataType::Binary) if values != to.data_type() => {
                let values = self.array(dictionary.values(), &unnamed(values), to)?;
                take(&values, dictionary.keys(), None)?
            }
            _ => cast(array, values)?,
        };
        self.array(&plain, &unnamed(plain.data_type()), to)
    }

    /// Converts a struct. `sources` yields the position in `array` of each wanted member.
    fn members(
        &self,
        array: &StructArray,
        wanted: &Fields,
        sources: impl Iterator<Item = Option<usize>>,
    ) -> FileResult<ArrayRef> {
        let member = |(to, source): (&FieldRef, Option<usize>)| match source {
            Some(at) => self.array(array.column(at), &array.fields()[at], to),
            None => Ok(new_null_array(to.data_type(), array.len())),
        };
        let members = wanted.iter().zip(sources).map(member).collect::<FileResult<_>>()?;
        let nulls = array.nulls().cloned();
        Ok(Arc::new(StructArray::try_new_with_length(wanted.clone(), members, nulls, array.len())?))
    }

    /// Converts any kind of list or map, by way of a large list.
    fn lists(&self, array: &ArrayRef, wanted: &FieldRef, to: &DataType) -> FileResult<ArrayRef> {
        use DataType::*;
        InputFile::check_size(repeated_bytes(array))?;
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
            _ => return Err(self.inexact_value(array, first_value(array), to)),
        };
        let (item, offsets, items, nulls) = large.as_list::<i64>().clone().into_parts();
        // A slice keeps the items of other rows too.
        let start = offsets[0];
        let end = offsets[offsets.len() - 1];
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

    fn values(&self, array: &ArrayRef, to: &DataType) -> FileResult<ArrayRef> {
        let from = array.data_type();
        let is_widening =
            common_data_type(from, to).as_ref() == Some(to) || from.is_integer() && to.is_decimal();
        let converted = match (ticks_per_day(from), ticks_per_day(to)) {
            (Some(coarse), Some(fine)) if fine % coarse == 0 => rescaled(array, fine / coarse, to)?,
            _ if from.is_integer() && *to == DataType::Float64 => exact_floats(array)?,
            _ if is_widening => cast(array, to)?,
            // The header said that the column has no values, so its type did not count.
            _ => return Err(self.inexact_value(array, first_value(array), to)),
        };
        self.check_nothing_lost(array, converted)
    }

    /// Refuses a result that has new nulls, which a cast leaves where it cannot keep a value.
    fn check_nothing_lost(&self, array: &ArrayRef, converted: ArrayRef) -> FileResult<ArrayRef> {
        if converted.logical_null_count() == array.logical_null_count() {
            return Ok(converted);
        }
        let before = array.logical_nulls();
        let after = converted.logical_nulls();
        let is_lost = |&row: &usize| {
            before.as_ref().is_none_or(|it| it.is_valid(row))
                && after.as_ref().is_some_and(|it| it.is_null(row))
        };
        Err(self.inexact_value(
            array,
            (0..array.len()).find(is_lost).unwrap_or(0),
            converted.data_type(),
        ))
    }

    fn inexact_value(&self, array: &ArrayRef, row: usize, to: &DataType) -> Problem {
        // The time is shown in UTC, since showing a named zone's would need a database of zones.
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
            self.to.name(),
            value.unwrap_or_else(|| "of a row".into()),
        ))
    }
}

/// Estimates the bytes of the text and items that keys, runs or list views expand to.
fn repeated_bytes(array: &dyn Array) -> usize {
    fn lengths<O: OffsetSizeTrait>(offsets: &[O]) -> impl Fn(usize) -> usize {
        |at| offsets.get(at..at + 2).map_or(0, |ends| (ends[1] - ends[0]).as_usize())
    }
    fn items<O: OffsetSizeTrait>(lists: &GenericListViewArray<O>) -> usize {
        let count = lists.sizes().iter().map(|size| size.as_usize()).fold(0, usize::saturating_add);
        count.saturating_mul(average_bytes(&lists.values().to_data()))
    }
    fn average_bytes(values: &ArrayData) -> usize {
        values.get_slice_memory_size().unwrap_or(0).div_ceil(values.len().max(1))
    }
    let of_keys = |length: &dyn Fn(usize) -> usize| {
        let keys = array.as_any_dictionary().normalized_keys();
        keys.into_iter().map(length).fold(0, usize::saturating_add)
    };
    match array.data_type() {
        DataType::ListView(_) => items(array.as_list_view::<i32>()),
        DataType::LargeListView(_) => items(array.as_list_view::<i64>()),
        DataType::RunEndEncoded(..) => {
            average_bytes(&array.to_data().child_data()[1]).saturating_mul(array.len())
        }
        DataType::Dictionary(..) => {
            let values = array.as_any_dictionary().values();
            match values.data_type() {
                _ if values.is_empty() => 0,
                DataType::Utf8 => of_keys(&lengths(values.as_string::<i32>().offsets())),
                DataType::Binary => of_keys(&lengths(values.as_binary::<i32>().offsets())),
                DataType::LargeUtf8 => of_keys(&lengths(values.as_string::<i64>().offsets())),
                DataType::LargeBinary => of_keys(&lengths(values.as_binary::<i64>().offsets())),
                _ => average_bytes(&values.to_data()).saturating_mul(array.len()),
            }
        }
        _ => 0,
    }
}

fn first_value(array: &ArrayRef) -> usize {
    array.logical_nulls().and_then(|nulls| nulls.valid_indices().next()).unwrap_or(0)
}

/// Reinterprets an array as another type of the same width.
fn relabelled(array: &dyn Array, to: &DataType) -> FileResult<ArrayRef> {
    Ok(make_array(array.to_data().into_builder().data_type(to.clone()).build()?))
}

/// Converts times to a finer unit. Arrow's own cast would shift some between zones, and wrap
/// others.
fn rescaled(times: &ArrayRef, factor: i64, to: &DataType) -> FileResult<ArrayRef> {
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

fn exact_floats(integers: &ArrayRef) -> FileResult<ArrayRef> {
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
