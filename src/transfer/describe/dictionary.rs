//! Dictionaries. All values are sent, used or not: the categories are part of the meaning.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::ArrowDictionaryKeyType;
use arrow_array::{Array, ArrayRef, DictionaryArray, downcast_integer, downcast_primitive_array};
use arrow_buffer::{ArrowNativeType, ToByteSlice};
use arrow_data::ArrayData;
use arrow_schema::DataType;
use smallvec::smallvec;

use super::rows::{ArraySlice, ColumnChunks, append, map_chunks};
use super::{
    BuffersAndChildren, ColumnDescription, DescribeError, DescribeResult, Description, Source,
};
use crate::column::DeviceColumn;

/// The dictionaries of one description, and those of the one before it in a stream.
#[derive(Default)]
pub(crate) struct Dictionaries {
    own: ByAddress<ColumnDescription>,
    earlier: ByAddress<ColumnDescription>,
}

impl Dictionaries {
    pub(crate) fn is_empty(&self) -> bool {
        self.own.0.is_empty()
    }

    /// Returns the state for the next upload of a stream, which may reuse this one's dictionaries
    /// unless another library may have written them.
    pub(super) fn next(&self) -> Self {
        let mut earlier = self.own.clone();
        earlier.0.retain(
            |_, (_, it)| !matches!(it, ColumnDescription::Resident(it) if it.is_overwritable()),
        );
        Self { own: ByAddress::default(), earlier }
    }

    /// Replaces each dictionary's description by its column on the device, or forgets the
    /// dictionary where `column` returns `None`.
    pub(in crate::transfer) fn settle(
        &mut self,
        column: impl Fn(ColumnDescription) -> Option<DeviceColumn>,
    ) {
        self.earlier = ByAddress::default();
        self.own.0.retain(|_, (_, described)| {
            let Some(column) = column(described.clone()) else { return false };
            *described = ColumnDescription::Resident(column);
            true
        });
    }
}

/// A map whose keys are arrays, compared by their addresses and not by their values.
#[derive(Clone)]
struct ByAddress<T>(HashMap<(usize, usize), (ArrayData, T)>);

impl<T> Default for ByAddress<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Clone> ByAddress<T> {
    fn get(&self, data: &ArrayData) -> Option<T> {
        let (seen, known) = self.0.get(&(first_address(data), data.len()))?;
        seen.ptr_eq(data).then(|| known.clone())
    }

    fn insert(&mut self, data: ArrayData, known: T) -> T {
        self.0.insert((first_address(&data), data.len()), (data, known.clone()));
        known
    }
}

fn first_address(data: &ArrayData) -> usize {
    match (data.buffers().first(), data.child_data().first()) {
        (Some(buffer), _) => buffer.as_ptr().addr(),
        (None, child) => child.map_or(0, first_address),
    }
}

impl Description<'_> {
    pub(super) fn dictionary(
        &mut self,
        chunks: &[ArraySlice<'_>],
        keys: &DataType,
        ordered: bool,
    ) -> BuffersAndChildren {
        macro_rules! with_keys {
            ($key:ty) => {
                self.dictionary_of::<$key>(chunks, ordered)
            };
        }
        downcast_integer! {
            keys => (with_keys),
            _ => Err(DescribeError::Invalid("a dictionary's keys are not integers")),
        }
    }

    fn dictionary_of<K: ArrowDictionaryKeyType>(
        &mut self,
        chunks: &[ArraySlice<'_>],
        ordered: bool,
    ) -> BuffersAndChildren {
        let parts = map_chunks(chunks, |rows| {
            let array = rows.downcast::<DictionaryArray<K>>()?;
            Ok((rows.slice(array.keys().values()), array.values()))
        })?;
        let first = parts[0].1;
        if parts.iter().all(|(_, values)| same_memory(values, first)) {
            let values = self.shared_values(first)?;
            let keys = parts.into_iter().map(|(keys, _)| keys.into());
            return Ok((smallvec![self.add_chain(keys)], vec![values]));
        }

        let mut union = ValueUnion::default();
        let mut keys = Vec::new();
        for (old_keys, values) in parts {
            keys.push(match union.add::<K::Native>(values)? {
                None => old_keys.into(),
                Some(_) if ordered => {
                    return Err(DescribeError::CannotMerge("its ordered dictionaries differ"));
                }
                // A null row's key may be anything.
                Some(new_keys) => Source::mapped(old_keys, move |_, key| {
                    K::Native::usize_as(new_keys.get(key.as_usize()).copied().unwrap_or(0))
                }),
            });
        }
        Ok((smallvec![self.add_chain(keys)], vec![self.describe_node(&union.values, None)?]))
    }

    /// Describes a dictionary's values, unless this upload or the previous one has them already.
    fn shared_values(&mut self, values: &ArrayRef) -> DescribeResult<ColumnDescription> {
        let data = values.to_data();
        let Dictionaries { own, earlier } = &self.dictionaries;
        let known = own.get(&data).or_else(|| earlier.get(&data));
        let described = match known {
            Some(known) => known,
            None => self.describe_node(&[ArraySlice::all(values)], None)?,
        };
        Ok(self.dictionaries.own.insert(data, described))
    }
}

fn same_memory(one: &ArrayRef, other: &ArrayRef) -> bool {
    Arc::ptr_eq(one, other) || one.to_data().ptr_eq(&other.to_data())
}

/// The new key for each old key, or `None` where no key changes.
type NewKeys = Option<Arc<[usize]>>;

/// The union of several dictionaries: all of the first, and then the values that each other one
/// adds. The work is in proportion to the dictionaries, not to the rows.
#[derive(Default)]
struct ValueUnion<'a> {
    values: ColumnChunks<'a>,
    len: usize,
    keys: HashMap<Option<&'a [u8]>, usize>,
    seen: ByAddress<NewKeys>,
    latest: Option<(&'a ArrayRef, NewKeys)>,
}

impl<'a> ValueUnion<'a> {
    fn add<K: ArrowNativeType>(&mut self, values: &'a ArrayRef) -> DescribeResult<NewKeys> {
        let data = values.to_data();
        // Nested values have no bytes to look up, so only a repeat of the whole is recognised.
        let repeat =
            || self.latest.clone().filter(|(latest, _)| *latest == values).map(|(_, keys)| keys);
        if let Some(new_keys) = self.seen.get(&data).or_else(repeat) {
            return Ok(new_keys);
        }
        let is_first = self.values.is_empty();
        self.values.push(ArraySlice::of(values, 0..0));
        let new_keys: Vec<usize> =
            (0..values.len()).map(|index| self.key_of(values, index, is_first)).collect();
        let unchanged = new_keys.iter().copied().eq(0..values.len());
        if !unchanged && new_keys.iter().any(|&key| K::from_usize(key).is_none()) {
            return Err(DescribeError::CannotMerge(
                "its dictionaries hold more values than its keys can name",
            ));
        }
        let new_keys = self.seen.insert(data, (!unchanged).then(|| new_keys.into()));
        self.latest = Some((values, new_keys.clone()));
        Ok(new_keys)
    }

    fn key_of(&mut self, values: &'a ArrayRef, index: usize, keep_duplicates: bool) -> usize {
        if let Some(bytes) = value_bytes(values, index) {
            let key = *self.keys.entry(values.is_valid(index).then_some(bytes)).or_insert(self.len);
            if key != self.len && !keep_duplicates {
                return key;
            }
        }
        append(&mut self.values, ArraySlice::of(values, index..index + 1));
        self.len += 1;
        self.len - 1
    }
}

/// Returns the bytes that identify a value, for the types that have such bytes.
fn value_bytes(values: &dyn Array, index: usize) -> Option<&[u8]> {
    Some(downcast_primitive_array!(
        values => values.values()[index].to_byte_slice(),
        DataType::Boolean => if values.as_boolean_opt()?.value(index) { &[1] } else { &[0] },
        DataType::Utf8 => values.as_string_opt::<i32>()?.value(index).as_bytes(),
        DataType::LargeUtf8 => values.as_string_opt::<i64>()?.value(index).as_bytes(),
        DataType::Utf8View => values.as_string_view_opt()?.value(index).as_bytes(),
        DataType::Binary => values.as_binary_opt::<i32>()?.value(index),
        DataType::LargeBinary => values.as_binary_opt::<i64>()?.value(index),
        DataType::BinaryView => values.as_binary_view_opt()?.value(index),
        DataType::FixedSizeBinary(_) => values.as_fixed_size_binary_opt()?.value(index),
        _ => return None,
    ))
}
