//! Walking and rebuilding a field at every depth.

use std::slice;
use std::sync::Arc;

use arrow_schema::{DataType, Field, FieldRef};

/// The members of a struct, or the item of a list or a map. Any other type gives `None`.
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

/// The same field, with each child changed. A dictionary's values count as a child, and the ends of
/// runs do not.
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

/// The same field, changed at every depth from the leaves up.
pub(super) fn map_all(field: &Field, change: &impl Fn(Field) -> Field) -> Field {
    change(map_children(field, |child| map_all(child, change)))
}

pub(super) fn unnamed(data_type: &DataType) -> Field {
    Field::new("", data_type.clone(), true)
}

/// A dictionary's field with keys of the same sign that can name this many values. Keys grow to 32
/// bits at most, and any other field stays as it is.
pub(super) fn with_keys_for(field: Field, values: usize) -> Field {
    use DataType::*;
    let Dictionary(keys, value_type) = field.data_type() else { return field };
    let widths = match **keys {
        Int8 | Int16 => [(Int8, 7), (Int16, 15), (Int32, usize::BITS)],
        UInt8 | UInt16 => [(UInt8, 8), (UInt16, 16), (UInt32, usize::BITS)],
        _ => return field,
    };
    let mut candidates = widths.into_iter().skip_while(|(narrower, _)| narrower != &**keys);
    match candidates.find(|(_, bits)| values as u128 <= 1 << bits) {
        Some((keys, _)) => {
            let data_type = Dictionary(keys.into(), value_type.clone());
            field.with_data_type(data_type)
        }
        None => field,
    }
}
