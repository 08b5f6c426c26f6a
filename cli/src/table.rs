//! A table in host memory.

use pinframe::arrow_array::RecordBatch;
use pinframe::arrow_schema::{DataType, Field, FieldRef, SchemaRef};

/// Batches that share a schema, which the table keeps even when there are none.
pub(crate) struct Table {
    pub(crate) schema: SchemaRef,
    pub(crate) batches: Vec<RecordBatch>,
}

impl Table {
    /// Counts the rows. The sum saturates, since a batch without buffers can claim any number.
    pub(crate) fn rows(&self) -> usize {
        let rows = self.batches.iter().map(RecordBatch::num_rows);
        rows.fold(0, usize::saturating_add)
    }
}

/// Returns the fields of a type's children, in the order of its arrays' child data. A dictionary's
/// values have no field, so they are left out.
pub(crate) fn child_fields(data_type: &DataType) -> Vec<&FieldRef> {
    use DataType::*;
    match data_type {
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) => vec![item],
        FixedSizeList(item, _) | Map(item, _) => vec![item],
        Struct(fields) => fields.iter().collect(),
        Union(fields, _) => fields.iter().map(|(_, field)| field).collect(),
        RunEndEncoded(run_ends, values) => vec![run_ends, values],
        _ => Vec::new(),
    }
}

/// Returns the type with each of its [`child_fields`] changed.
pub(crate) fn map_child_fields(data_type: &DataType, change: fn(&Field) -> Field) -> DataType {
    use DataType::*;
    let child = |field: &FieldRef| FieldRef::new(change(field));
    match data_type {
        List(item) => List(child(item)),
        LargeList(item) => LargeList(child(item)),
        ListView(item) => ListView(child(item)),
        LargeListView(item) => LargeListView(child(item)),
        FixedSizeList(item, size) => FixedSizeList(child(item), *size),
        Map(entries, is_sorted) => Map(child(entries), *is_sorted),
        Struct(fields) => Struct(fields.iter().map(child).collect()),
        Union(fields, mode) => {
            Union(fields.iter().map(|(id, it)| (id, child(it))).collect(), *mode)
        }
        RunEndEncoded(run_ends, values) => RunEndEncoded(child(run_ends), child(values)),
        other => other.clone(),
    }
}

/// Returns the type with each dictionary replaced by the type of its keys.
pub(crate) fn keys_type(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Dictionary(keys, _) => (**keys).clone(),
        other => map_child_fields(other, as_keys),
    }
}

pub(crate) fn as_keys(field: &Field) -> Field {
    field.clone().with_data_type(keys_type(field.data_type()))
}

/// Returns whether the type is a dictionary, or has one at any depth.
pub(crate) fn has_dictionary(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Dictionary(..))
        || child_fields(data_type).iter().any(|field| has_dictionary(field.data_type()))
}
