//! The leaves of Arrow fields and of Parquet types. Both come in the order of the file's column chunks.

use std::sync::Arc;

use arrow_schema::{DataType, Field};
use parquet::basic::Type as PhysicalType;
use parquet::errors::ParquetError;
use parquet::schema::types::{Type, TypePtr};

use crate::io::fields::{children, map_children};

pub(super) fn leaves(field: &Field) -> Vec<&Field> {
    match children(field.data_type()) {
        Some(children) => children.iter().flat_map(|child| leaves(child)).collect(),
        None => vec![field],
    }
}

/// Replaces each leaf by what `change` makes of its position and itself.
pub(super) fn map_leaves(field: &Field, mut change: impl FnMut(usize, &Field) -> Field) -> Field {
    fn map(field: &Field, change: &mut impl FnMut(&Field) -> Field) -> Field {
        match children(field.data_type()) {
            Some(_) => map_children(field, |child| map(child, change)),
            None => change(field),
        }
    }
    let mut count = 0;
    map(field, &mut |leaf| {
        count += 1;
        change(count - 1, leaf)
    })
}

/// Returns for each leaf how many slots one null can expand to, beyond what the column's row count
/// tells. Those are the slots of a fixed-size list that lies inside a list of variable length.
pub(super) fn slots_of_null_lists(field: &Field) -> Vec<usize> {
    fn collect(data_type: &DataType, slots: Option<usize>, all: &mut Vec<usize>) {
        let Some(children) = children(data_type) else { return all.push(slots.unwrap_or(1)) };
        let slots = match data_type {
            DataType::Struct(_) => slots,
            DataType::FixedSizeList(_, len) => slots.map(|it| it.saturating_mul(*len as usize)),
            _ => slots.or(Some(1)),
        };
        for child in children {
            collect(child.data_type(), slots, all);
        }
    }
    let mut all = Vec::new();
    collect(field.data_type(), None, &mut all);
    all
}

/// Makes some leaves plain values of 12 bytes. Their pages are the same as those of INT96 and INTERVAL,
/// which the `parquet` crate would wrap around or cut short. `is_raw` has an item for each leaf.
pub(super) fn with_raw_leaves(
    node: &TypePtr,
    is_raw: &mut impl Iterator<Item = bool>,
) -> Result<TypePtr, ParquetError> {
    let info = node.get_basic_info();
    let changed = match &**node {
        Type::GroupType { fields, .. } => {
            let fields = fields.iter().map(|field| with_raw_leaves(field, is_raw));
            Type::GroupType { basic_info: info.clone(), fields: fields.collect::<Result<_, _>>()? }
        }
        Type::PrimitiveType { .. } if is_raw.next() == Some(true) => {
            Type::primitive_type_builder(info.name(), PhysicalType::FIXED_LEN_BYTE_ARRAY)
                .with_length(12)
                .with_repetition(info.repetition())
                .with_id(info.has_id().then(|| info.id()))
                .build()?
        }
        Type::PrimitiveType { .. } => return Ok(node.clone()),
    };
    Ok(Arc::new(changed))
}
