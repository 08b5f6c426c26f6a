//! Walking and rebuilding a field at every depth.

use std::slice;
use std::sync::Arc;

use arrow_schema::{DataType, Field, FieldRef};

/// Returns the members of a struct, or the item of a list or a map. Any other type gives `None`.
pub(crate) fn children(data_type: &DataType) -> Option<&[FieldRef]> {
    use DataType::*;
    match data_type {
        Struct(members) => Some(members),
        List(item)
        | LargeList(item)
        | ListView(item)
        | LargeListView(item)
        | FixedSizeList(item, _)
        | Map(item, _) => Some(slice::from_ref(item)),
        _ => None,
    }
}

/// Returns the field with each child changed. A dictionary's values count as a child, and run ends
/// do not.
pub(super) fn map_children(field: &Field, mut change: impl FnMut(&Field) -> Field) -> Field {
    use DataType::*;
    let mut child = |child: &FieldRef| Arc::new(change(child));
    let data_type = match field.data_type() {
        List(item) => List(child(item)),
        LargeList(item) => LargeList(child(item)),
        ListView(item) => ListView(child(item)),
        LargeListView(item) => LargeListView(child(item)),
        FixedSizeList(item, size) => FixedSizeList(child(item), *size),
        Map(entries, is_sorted) => Map(child(entries), *is_sorted),
        Struct(members) => Struct(members.iter().map(child).collect()),
        Union(members, mode) => {
            Union(members.iter().map(|(id, it)| (id, child(it))).collect(), *mode)
        }
        RunEndEncoded(ends, values) => RunEndEncoded(ends.clone(), child(values)),
        Dictionary(keys, values) => {
            Dictionary(keys.clone(), change(&unnamed(values)).data_type().clone().into())
        }
        _ => return field.clone(),
    };
    field.clone().with_data_type(data_type)
}

/// Returns the field changed at every depth, from the leaves up.
pub(super) fn map_all(field: &Field, change: &impl Fn(Field) -> Field) -> Field {
    change(map_children(field, |child| map_all(child, change)))
}

pub(super) fn unnamed(data_type: &DataType) -> Field {
    Field::new("", data_type.clone(), true)
}

/// Returns how many values keys of this type can index, if they have 8 or 16 bits.
pub(super) fn narrow_key_capacity(keys: &DataType) -> Option<usize> {
    match keys {
        DataType::Int8 => Some(1 << 7),
        DataType::UInt8 => Some(1 << 8),
        DataType::Int16 => Some(1 << 15),
        DataType::UInt16 => Some(1 << 16),
        _ => None,
    }
}

/// Widens a key type, keeping its sign, until it can index this many values or has 32 bits.
pub(super) fn keys_for(keys: &DataType, values: usize) -> DataType {
    if narrow_key_capacity(keys).is_none_or(|capacity| values <= capacity) {
        return keys.clone();
    }
    let wider = match keys {
        DataType::Int8 => DataType::Int16,
        DataType::UInt8 => DataType::UInt16,
        DataType::Int16 => DataType::Int32,
        _ => DataType::UInt32,
    };
    keys_for(&wider, values)
}

/// Applies [`keys_for`] to a dictionary's field. Any other field stays as it is.
pub(super) fn with_keys_for(field: Field, values: usize) -> Field {
    let DataType::Dictionary(keys, value_type) = field.data_type() else { return field };
    let data_type = DataType::Dictionary(keys_for(keys, values).into(), value_type.clone());
    field.with_data_type(data_type)
}
