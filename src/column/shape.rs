//! The checks that the host can make on a column built from parts: types, counts and sizes.

use std::collections::HashSet;

use arrow_schema::DataType;

use super::layout::Stride;
use super::{DeviceBuffer, DeviceColumn, Layout, Node};

type ShapeResult<T = ()> = Result<T, String>;

fn require(holds: bool, reason: impl FnOnce() -> String) -> ShapeResult {
    if holds { Ok(()) } else { Err(reason()) }
}

/// Checks that each row has its place in every buffer and child that is indexed by row.
pub(crate) fn check_shape(node: &Node<DeviceBuffer, DeviceColumn>) -> ShapeResult {
    let Node { data_type, validity, buffers, children, .. } = node;
    let layout = layout_of(data_type)?;
    let rows = node.offset.checked_add(node.len).filter(|&rows| i64::try_from(rows).is_ok());
    let rows = rows.ok_or("it has too many rows to count")?;

    let needed = layout.buffer_count();
    let is_variadic = matches!(layout, Layout::Views);
    require(buffers.len() == needed || is_variadic && buffers.len() > needed, || {
        format!("{data_type} has {needed} buffer(s) after its validity, not {}", buffers.len())
    })?;
    require(validity.is_none() || layout.has_validity(), || {
        format!("{data_type} has no validity")
    })?;
    let holds_rows = |buffer: &DeviceBuffer, stride: Stride, name: &dyn Fn() -> String| {
        require(stride.bytes(rows).is_some_and(|needed| needed <= buffer.len()), || {
            format!("{} has {} bytes, too few for {rows} rows", name(), buffer.len())
        })
    };
    if let Some(bits) = validity {
        holds_rows(bits, Stride::Bit, &|| "its validity".into())?;
    }
    for (index, buffer) in buffers.iter().enumerate() {
        holds_rows(buffer, layout.stride(index), &|| format!("buffer {index}"))?;
    }

    let types = layout.children();
    require(children.len() == types.len(), || {
        format!("{data_type} has {} child(ren), not {}", types.len(), children.len())
    })?;
    for (index, (child, expected)) in children.iter().zip(types).enumerate() {
        require(child.data_type() == expected, || {
            format!("child {index} is {}, not {expected}", child.data_type())
        })?;
        let needed = layout.child_rows_per_row().map_or(Some(0), |each| rows.checked_mul(each));
        require(needed.is_some_and(|needed| needed <= child.len()), || {
            format!("child {index} has {} rows, too few for {rows} of its parent", child.len())
        })?;
    }
    if let (Layout::RunEnds { .. }, [ends, values]) = (&layout, &children[..]) {
        require(ends.len() == values.len(), || "its run ends and values differ in number".into())?;
        require(ends.null_count() == Some(0), || "its run ends may have nulls".into())?;
    }
    Ok(())
}

/// Refuses the types that `DataType` can express but that no array can have.
fn layout_of(data_type: &DataType) -> ShapeResult<Layout<'_>> {
    use arrow_schema::TimeUnit::*;
    let exists = match data_type {
        DataType::Time32(unit) => matches!(unit, Second | Millisecond),
        DataType::Time64(unit) => matches!(unit, Microsecond | Nanosecond),
        DataType::Dictionary(keys, _) => keys.is_dictionary_key_type(),
        DataType::RunEndEncoded(ends, _) => {
            ends.data_type().is_run_ends_type() && !ends.is_nullable()
        }
        DataType::Map(entry, _) => {
            let is_pair = matches!(entry.data_type(), DataType::Struct(pair) if pair.len() == 2 && !pair[0].is_nullable());
            is_pair && !entry.is_nullable()
        }
        DataType::Union(fields, _) => {
            let mut seen = HashSet::new();
            fields.iter().all(|(id, _)| id >= 0 && seen.insert(id))
        }
        _ => true,
    };
    Layout::of(data_type).filter(|_| exists).ok_or_else(|| format!("no array can be {data_type}"))
}
