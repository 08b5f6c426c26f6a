//! Checks that what came back is what was sent.
//!
//! Arrow's equality compares bits, NaN payloads included, in every layout. It is blind in two
//! places, which this module covers: it compares a dictionary array only by the values that its
//! keys pick, and a field without its `dict_is_ordered` flag.

use std::iter::zip;

use pinframe::arrow_array::RecordBatch;
use pinframe::arrow_data::ArrayData;
use pinframe::arrow_schema::{DataType, Field, FieldRef, Schema};

use crate::table::{Table, child_fields, has_dictionary, keys_type};

/// Describes the first difference, if there is one.
pub(crate) fn difference(sent: &Table, returned: &[RecordBatch]) -> Option<String> {
    if sent.batches.len() != returned.len() {
        let sent = sent.batches.len();
        let returned = returned.len();
        return Some(format!("{sent} batches were sent and {returned} came back"));
    }
    let mut columns = vec![ColumnCheck::default(); sent.schema.fields().len()];
    for (index, (ours, theirs)) in zip(&sent.batches, returned).enumerate() {
        if !same_schema(&sent.schema, theirs.schema_ref()) {
            return Some(format!("batch {index} has another schema"));
        }
        if ours.num_rows() != theirs.num_rows() {
            let ours = ours.num_rows();
            let theirs = theirs.num_rows();
            return Some(format!("batch {index} has {theirs} rows instead of {ours}"));
        }
        for (column, check) in columns.iter_mut().enumerate() {
            if !check.same(ours.column(column).to_data(), theirs.column(column).to_data()) {
                let name = sent.schema.field(column).name();
                return Some(format!("column {name:?} differs in batch {index}"));
            }
        }
    }
    None
}

fn same_schema(ours: &Schema, theirs: &Schema) -> bool {
    ours == theirs && zip(ours.fields(), theirs.fields()).all(|(a, b)| same_ordering(a, b))
}

fn same_ordering(ours: &Field, theirs: &Field) -> bool {
    fn children(field: &Field) -> Vec<&FieldRef> {
        match field.data_type() {
            DataType::Dictionary(_, values) => child_fields(values),
            other => child_fields(other),
        }
    }
    ours.dict_is_ordered() == theirs.dict_is_ordered()
        && zip(children(ours), children(theirs)).all(|(a, b)| same_ordering(a, b))
}

/// Compares one column batch by batch. It remembers the dictionaries last found equal, since
/// thousands of batches may share a large one.
#[derive(Clone, Default)]
struct ColumnCheck {
    equal_dictionaries: Vec<(ArrayData, ArrayData)>,
}

impl ColumnCheck {
    fn same(&mut self, ours: ArrayData, theirs: ArrayData) -> bool {
        if ours.data_type() != theirs.data_type() {
            return false;
        }
        let mut our_values = Vec::new();
        let mut their_values = Vec::new();
        if split_keys(ours, &mut our_values) != split_keys(theirs, &mut their_values) {
            return false;
        }
        let dictionaries: Vec<_> = zip(our_values, their_values).collect();
        let same = dictionaries.iter().enumerate().all(|(at, (ours, theirs))| {
            let known = self.equal_dictionaries.get(at);
            known.is_some_and(|(a, b)| a.ptr_eq(ours) && b.ptr_eq(theirs))
                || Self::default().same(ours.clone(), theirs.clone())
        });
        if same {
            self.equal_dictionaries = dictionaries;
        }
        same
    }
}

/// Replaces each dictionary array by its keys, and moves its values to `dictionaries`.
fn split_keys(data: ArrayData, dictionaries: &mut Vec<ArrayData>) -> ArrayData {
    if !has_dictionary(data.data_type()) {
        return data;
    }
    let mut children = data.child_data().to_vec();
    if matches!(data.data_type(), DataType::Dictionary(..)) {
        dictionaries.append(&mut children);
    }
    let children = children.into_iter().map(|child| split_keys(child, dictionaries));
    let data_type = keys_type(data.data_type());
    let keys = data.into_builder().data_type(data_type);
    keys.child_data(children.collect())
        .build()
        .expect("a dictionary's keys are a valid array wherever the dictionary was")
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::Arc;

    use pinframe::arrow_array::types::Int32Type;
    use pinframe::arrow_array::{
        Array, ArrayRef, DictionaryArray, Float64Array, Int32Array, ListArray, ListViewArray,
        RunArray, StringArray, StringViewArray, UnionArray,
    };
    use pinframe::arrow_buffer::OffsetBuffer;

    use super::*;

    fn batch(column: impl Array + 'static) -> RecordBatch {
        RecordBatch::try_from_iter([("x", Arc::new(column) as ArrayRef)]).unwrap()
    }

    fn compare(sent: &[RecordBatch], returned: &[RecordBatch]) -> Option<String> {
        let (schema, batches) = (sent[0].schema(), sent.to_vec());
        difference(&Table { schema, batches }, returned)
    }

    /// `make(false)` must equal itself and differ from `make(true)`.
    #[track_caller]
    fn assert_notices<A: Array + 'static>(make: impl Fn(bool) -> A) {
        let sent = [batch(make(false))];
        assert_eq!(compare(&sent, &[batch(make(false))]), None);
        assert_eq!(
            compare(&sent, &[batch(make(true))]).as_deref(),
            Some("column \"x\" differs in batch 0")
        );
    }

    fn nans(changed: bool) -> ArrayRef {
        let payload = f64::from_bits(f64::NAN.to_bits() + u64::from(changed));
        Arc::new(Float64Array::from(vec![f64::NAN, payload]))
    }

    fn item(values: &dyn Array) -> FieldRef {
        Arc::new(Field::new_list_field(values.data_type().clone(), true))
    }

    fn dictionary(keys: &[i32], values: &[&str]) -> DictionaryArray<Int32Type> {
        DictionaryArray::new(keys.to_vec().into(), Arc::new(StringArray::from(values.to_vec())))
    }

    #[test]
    fn notices_one_bit_in_each_layout() {
        assert_notices(nans);
        assert_notices(|changed| Float64Array::from(vec![if changed { -0.0 } else { 0.0 }]));
        assert_notices(|changed| Int32Array::from(vec![changed.then_some(0), None]));
        assert_notices(|changed| {
            StringViewArray::from(vec![format!("longer than a view {}", u8::from(changed))])
        });
        assert_notices(|changed| {
            let runs = RunArray::<Int32Type>::try_new(&vec![3, 7].into(), &nans(changed));
            runs.unwrap().slice(2, 3)
        });
        assert_notices(|changed| {
            let values = nans(changed);
            ListViewArray::new(item(&values), vec![1, 0].into(), vec![1, 1].into(), values, None)
        });
        for offsets in [None, Some(vec![0, 1].into())] {
            assert_notices(|changed| {
                let values = nans(changed);
                let fields = [(4, item(&values))].into_iter().collect();
                UnionArray::try_new(fields, vec![4, 4].into(), offsets.clone(), vec![values])
                    .unwrap()
            });
        }
    }

    #[test]
    fn notices_dictionary_changes_that_leave_the_rows_alike() {
        assert_notices(|changed| dictionary(&[0], &["a", if changed { "c" } else { "b" }]));
        assert_notices(|changed| dictionary(&[i32::from(changed)], &["a", "a"]));
        assert_notices(|changed| {
            let values = Arc::new(dictionary(&[0, i32::from(changed)], &["a", "a"]));
            ListArray::new(item(&*values), OffsetBuffer::from_lengths([1, 1]), values, None)
        });
    }

    #[test]
    fn notices_a_changed_dictionary_after_a_shared_one() {
        let shared = batch(dictionary(&[0], &["a", "b"]));
        let changed = batch(dictionary(&[0], &["a", "c"]));
        let found = compare(&[shared.clone(), shared.clone()], &[shared, changed]);
        assert_eq!(found.as_deref(), Some("column \"x\" differs in batch 1"));
    }

    #[test]
    fn notices_lost_metadata_and_ordering() {
        let plain = batch(dictionary(&[0], &["a"]));
        let field = plain.schema_ref().field(0).clone();
        let metadata = HashMap::from([("unit".to_owned(), "m".to_owned())]);
        for schema in [
            Schema::new(vec![field.clone()]).with_metadata(metadata.clone()),
            Schema::new(vec![field.clone().with_metadata(metadata)]),
            Schema::new(vec![field.with_dict_is_ordered(true)]),
        ] {
            let sent = RecordBatch::try_new(Arc::new(schema), plain.columns().to_vec()).unwrap();
            let found = compare(&[sent], std::slice::from_ref(&plain));
            assert_eq!(found.as_deref(), Some("batch 0 has another schema"));
        }
    }

    #[test]
    fn notices_lost_batches_and_rows() {
        let sent = [batch(nans(false)).project(&[]).unwrap()];
        assert_eq!(compare(&sent, &[]).as_deref(), Some("1 batches were sent and 0 came back"));
        assert_eq!(
            compare(&sent, &[sent[0].slice(0, 1)]).as_deref(),
            Some("batch 0 has 1 rows instead of 2")
        );
    }
}
