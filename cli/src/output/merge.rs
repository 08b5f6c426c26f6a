//! One growing dictionary in place of the different ones of a column's batches.
//!
//! Arrow's `concat` would need all the batches at once, and drops unused values and their order.

use std::collections::HashMap;
use std::slice;

use arrow_row::{RowConverter, SortField};
use arrow_select::concat::concat;
use pinframe::arrow_array::types::ArrowDictionaryKeyType;
use pinframe::arrow_array::{
    Array, ArrayRef, DictionaryArray, downcast_dictionary_array, new_empty_array,
};
use pinframe::arrow_buffer::ArrowNativeType;
use pinframe::arrow_data::ArrayData;
use pinframe::arrow_schema::{ArrowError, DataType, Field};

/// The first batch's dictionary as it is, followed by each new value in order of first appearance.
pub(super) struct MergedDictionary {
    name: String,
    is_ordered: bool,
    value_type: DataType,
    parts: Vec<ArrayRef>,
    len: usize,
    /// The position of each value, by its encoding as a row. It stays empty until dictionaries differ.
    positions: HashMap<Box<[u8]>, usize>,
    /// The dictionary of the batch before, and its values' positions unless it is the first.
    latest: Option<(ArrayData, Option<Vec<usize>>)>,
}

impl MergedDictionary {
    pub(super) fn new(field: &Field, value_type: &DataType) -> Self {
        Self {
            name: field.name().clone(),
            is_ordered: field.dict_is_ordered() == Some(true),
            value_type: value_type.clone(),
            parts: Vec::new(),
            len: 0,
            positions: HashMap::new(),
            latest: None,
        }
    }

    /// Adds the array's dictionary, and returns the keys of its rows in the merged one.
    pub(super) fn keys_of(&mut self, array: &dyn Array) -> Result<ArrayData, ArrowError> {
        downcast_dictionary_array!(
            array => self.typed_keys_of(array),
            other => unreachable!("{other} is no dictionary")
        )
    }

    fn typed_keys_of<K: ArrowDictionaryKeyType>(
        &mut self,
        array: &DictionaryArray<K>,
    ) -> Result<ArrayData, ArrowError> {
        let values = array.values().to_data();
        if !self.latest.as_ref().is_some_and(|(it, _)| it.ptr_eq(&values) || *it == values) {
            self.latest = Some((values, self.add(array.values())?));
        }
        let Some((_, Some(positions))) = &self.latest else { return Ok(array.keys().to_data()) };
        let too_many = || self.refusal("hold more values than its keys can number");
        let keys = array.keys().try_unary::<_, K, _>(|key| {
            K::Native::from_usize(positions[key.as_usize()]).ok_or_else(too_many)
        })?;
        Ok(keys.into_data())
    }

    fn add(&mut self, values: &ArrayRef) -> Result<Option<Vec<usize>>, ArrowError> {
        let Some(first) = self.parts.first() else {
            self.parts.push(values.clone());
            self.len = values.len();
            return Ok(None);
        };
        let converter = RowConverter::new(vec![SortField::new(self.value_type.clone())])?;
        if self.positions.is_empty() {
            let rows = converter.convert_columns(slice::from_ref(first))?;
            for (position, row) in rows.iter().enumerate() {
                self.positions.entry(row.data().into()).or_insert(position);
            }
        }

        let rows = converter.convert_columns(slice::from_ref(values))?;
        let mut positions = Vec::with_capacity(values.len());
        let mut new_rows = Vec::new();
        for row in &rows {
            if !self.positions.contains_key(row.data()) {
                self.positions.insert(row.data().into(), self.len + new_rows.len());
                new_rows.push(row);
            }
            positions.push(self.positions[row.data()]);
        }
        // New values are known to be the greatest only if they follow the greatest so far.
        let are_new_last =
            new_rows.is_empty() || self.len == 0 || positions.contains(&(self.len - 1));
        if self.is_ordered && !(positions.is_sorted() && are_new_last) {
            return Err(self.refusal("cannot be joined in order"));
        }
        if !new_rows.is_empty() {
            self.len += new_rows.len();
            // This makes a copy, where `take` could keep all of the batch's memory.
            let new_values = converter.convert_rows(new_rows)?.remove(0);
            if *new_values.data_type() != self.value_type {
                return Err(self.refusal("have values of a type that cannot be joined"));
            }
            self.parts.push(new_values);
        }
        Ok(Some(positions))
    }

    pub(super) fn into_values(self) -> Result<ArrayRef, ArrowError> {
        let parts: Vec<&dyn Array> = self.parts.iter().map(AsRef::as_ref).collect();
        if parts.is_empty() { Ok(new_empty_array(&self.value_type)) } else { concat(&parts) }
    }

    fn refusal(&self, reason: &str) -> ArrowError {
        ArrowError::InvalidArgumentError(format!(
            "an IPC file has one dictionary a column, and those of {:?} {reason}; \
             end the name in .arrows to write a stream",
            self.name
        ))
    }
}
