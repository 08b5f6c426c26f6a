//! A list of categories as the hash table in which kernels look values up.

use std::fmt;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, UInt64Array, downcast_integer_array};
use arrow_schema::{DataType, Field};
use parking_lot::Mutex;

use crate::column::{DeviceColumn, categories_of, enum_entry};
use crate::compute::Job;
use crate::compute::kernels::{CategoryTable, NONE, hash_of_bytes, hash_of_word};
use crate::compute::nulls::is_null_type;
use crate::error::{Error, Result};

pub(super) struct CategoryList {
    len: usize,
    kind: CategoryKind,
    slots: usize,
    /// The slots, the offsets and the bytes of a [`CategoryTable`], one after the other.
    words: UInt64Array,
    /// The same words on the device that used them last.
    resident: Mutex<Option<DeviceColumn>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum CategoryKind {
    Text,
    Signed,
    Unsigned,
}

impl CategoryList {
    pub(super) fn new(categories: &dyn Array) -> Result<Self> {
        if categories.logical_null_count() > 0 {
            return Err(Error::invalid_argument(
                "a category cannot be null; `fill` gives nulls a code",
            ));
        }
        fn text<'a, T: AsRef<[u8]> + ?Sized + 'a>(
            values: impl IntoIterator<Item = Option<&'a T>>,
        ) -> Result<CategoryList> {
            CategoryList::of_text(&values.into_iter().flatten().map(T::as_ref).collect::<Vec<_>>())
        }
        downcast_integer_array! {
            categories => {
                let values: Vec<_> = categories.values().iter().map(|&it| i128::from(it)).collect();
                Self::of_integers(&values)
            }
            DataType::Utf8 => text(categories.as_string::<i32>()),
            DataType::LargeUtf8 => text(categories.as_string::<i64>()),
            DataType::Utf8View => text(categories.as_string_view()),
            DataType::Binary => text(categories.as_binary::<i32>()),
            DataType::LargeBinary => text(categories.as_binary::<i64>()),
            DataType::BinaryView => text(categories.as_binary_view()),
            other => Err(Error::wrong_type("", other, "categories of text, bytes or integers")),
        }
    }

    fn of_integers(values: &[i128]) -> Result<Self> {
        let is_signed = values.iter().any(|&value| value < 0);
        let kind = if is_signed { CategoryKind::Signed } else { CategoryKind::Unsigned };
        let words = slots_of(values, |&value| hash_of_word(value as u64), i128::to_string)?;
        Ok(Self::of_words(values.len(), kind, words.len() / 2, words))
    }

    fn of_text(values: &[&[u8]]) -> Result<Self> {
        let in_words = |text: &&[u8]| format!("{:?}", String::from_utf8_lossy(text));
        let mut words = slots_of(values, |text| hash_of_bytes(text), in_words)?;
        let slots = words.len() / 2;
        let mut bytes = Vec::new();
        words.push(0);
        for text in values {
            bytes.extend_from_slice(text);
            words.push(bytes.len() as u64);
        }
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        words.extend(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes));
        Ok(Self::of_words(values.len(), CategoryKind::Text, slots, words))
    }

    fn of_words(len: usize, kind: CategoryKind, slots: usize, words: Vec<u64>) -> Self {
        Self { len, kind, slots, words: words.into(), resident: Mutex::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Returns what a column must be to be looked up here, unless this type is that.
    pub(super) fn expected_instead_of(&self, data_type: &DataType) -> Option<&'static str> {
        let values = match data_type {
            DataType::Dictionary(_, values) => values,
            DataType::RunEndEncoded(_, values) => values.data_type(),
            other => other,
        };
        let is_text = values.is_string()
            || matches!(values, DataType::Binary | DataType::LargeBinary | DataType::BinaryView);
        match self.kind {
            _ if is_null_type(values) || self.len == 0 && (is_text || values.is_integer()) => None,
            CategoryKind::Text => (!is_text).then_some("text, as the categories are"),
            _ => (!values.is_integer()).then_some("integers, as the categories are"),
        }
    }

    /// Returns the table in memory that the job holds. The first use on a device blocks to upload it.
    pub(super) fn table(&self, job: &mut Job<'_>) -> Result<CategoryTable> {
        let known = self.resident.lock().clone().filter(|words| words.device() == job.engine.id);
        let words = match known {
            Some(words) => job.read(&words.buffers()[0]).map(|()| words)?,
            None => job.upload_input(&self.words)?,
        };
        let slots = words.window(0).address;
        // What is replaced outlives the lock, since dropping it may call the driver.
        let _replaced = self.resident.lock().replace(words);
        let offsets = slots + 16 * self.slots as u64;
        Ok(CategoryTable {
            slots,
            mask: self.slots as u64 - 1,
            offsets,
            bytes: offsets + 8 * (self.len as u64 + 1),
            is_signed: (self.kind == CategoryKind::Signed).into(),
        })
    }
}

/// Returns the slots of a table of these values, and refuses a duplicate.
fn slots_of<T: PartialEq>(
    values: &[T],
    hash_of: impl Fn(&T) -> u64,
    in_words: impl Fn(&T) -> String,
) -> Result<Vec<u64>> {
    let mut slots = vec![[0, NONE]; (2 * values.len()).next_power_of_two()];
    let mask = slots.len() - 1;
    for (code, value) in values.iter().enumerate() {
        let hash = hash_of(value);
        let mut slot = hash as usize & mask;
        while let [other_hash, other] = slots[slot]
            && other != NONE
        {
            if other_hash == hash && values[other as usize] == *value {
                return Err(Error::invalid_argument(format!(
                    "the categories have {} twice, at the positions {other} and {code}",
                    in_words(value)
                )));
            }
            slot = (slot + 1) & mask;
        }
        slots[slot] = [hash, code as u64];
    }
    Ok(slots.into_flattened())
}

/// Equal lists print alike, so that a spec's text stands for the spec.
impl fmt::Debug for CategoryList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hash = self.words.values().iter().fold(0, |hash, &word| hash_of_word(hash ^ word));
        write!(f, "{} categories of {:?} with the hash {hash:016x}", self.len, self.kind)
    }
}

/// The categories of the Enum that a spec met last, with the metadata that lists them.
#[derive(Default)]
pub(super) struct LastEnum(Mutex<Option<(String, Arc<CategoryList>)>>);

impl LastEnum {
    /// Returns a field's categories, if it is an Enum.
    pub(super) fn categories(&self, field: &Field) -> Result<Option<Arc<CategoryList>>> {
        let Some((_, metadata)) = enum_entry(field) else { return Ok(None) };
        if let Some((_, list)) = self.0.lock().as_ref().filter(|(known, _)| known == metadata) {
            return Ok(Some(list.clone()));
        }
        let names = categories_of(field).ok_or_else(|| {
            Error::invalid_array(field.name(), "its Enum's categories cannot be read")
        })?;
        let names: Vec<_> = names.into_iter().map(str::as_bytes).collect();
        let list = Arc::new(CategoryList::of_text(&names)?);
        let _replaced = self.0.lock().replace((metadata.clone(), list.clone()));
        Ok(Some(list))
    }
}

/// A spec prints the same whatever it has met.
impl fmt::Debug for LastEnum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
