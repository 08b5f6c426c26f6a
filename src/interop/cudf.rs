//! Columns in the types and the form that cuDF's `from_arrow_device` takes.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_schema::{DataType, FieldRef};
use smallvec::smallvec;

use crate::column::{DeviceColumn, DeviceTable, Kept, Layout, Node, reads_as_storage};
use crate::compute::{Compute, Exactness};
use crate::error::{Error, Result};

/// cuDF counts rows in 32 bits.
const MAX_ROWS: usize = i32::MAX as usize;

pub(crate) fn for_cudf(compute: &Compute, table: &DeviceTable) -> Result<DeviceTable> {
    let fields = table.schema().fields();
    for (index, field) in fields.iter().enumerate() {
        check_type(field.data_type(), table.extension_at(index), field.name())?;
    }
    table.map_columns(|field, chunks| {
        let mut conversion =
            CudfConversion { compute, name: field.name(), children: HashMap::new() };
        let chunks = chunks.into_iter().map(|chunk| conversion.within_row_limit(chunk));
        let chunks = chunks.collect::<Result<Vec<_>>>()?;
        let field = converted_field(field, &chunks.iter().collect::<Vec<_>>());
        let converted = chunks.iter().map(|chunk| conversion.column(chunk, field.data_type()));
        let converted = converted.collect::<Result<_>>()?;
        Ok((field, converted))
    })
}

/// Refuses the types that cuDF lacks or would misread.
fn check_type(data_type: &DataType, extension: Option<&str>, name: &str) -> Result<()> {
    use DataType::*;
    if let Some(extension) = extension.filter(|extension| !reads_as_storage(extension)) {
        let reason = format!(
            "cuDF would take the extension type {extension:?} for its storage, {data_type}"
        );
        return Err(Error::CannotConvert { column: name.into(), reason });
    }
    let check_child = |it: &FieldRef| check_type(it.data_type(), it.extension_type_name(), name);
    match data_type {
        List(item) | LargeList(item) => check_child(item),
        Struct(fields) => {
            for field in fields {
                check_child(field)?;
            }
            Ok(())
        }
        Dictionary(_, values) => check_type(values, None, name),
        Null | Boolean | Float32 | Float64 | Utf8 | LargeUtf8 | Utf8View => Ok(()),
        Date32 | Timestamp(..) | Duration(_) | Decimal32(..) | Decimal64(..) | Decimal128(..) => {
            Ok(())
        }
        integers if integers.is_integer() => Ok(()),
        other => Err(Error::CannotConvert {
            column: name.into(),
            reason: format!("cuDF has no type for {other}"),
        }),
    }
}

fn converted_field(field: &FieldRef, chunks: &[&DeviceColumn]) -> FieldRef {
    Arc::new((**field).clone().with_data_type(converted_type(field.data_type(), chunks)))
}

/// Returns the type that cuDF gets. Unsigned keys become signed, and keep their width if every
/// dictionary is short enough for that.
fn converted_type(data_type: &DataType, chunks: &[&DeviceColumn]) -> DataType {
    use DataType::*;
    let children = |index| chunks.iter().map(|chunk| &chunk.children()[index]).collect::<Vec<_>>();
    match data_type {
        List(item) | LargeList(item) => List(converted_field(item, &children(0))),
        Struct(fields) => {
            let converted = |(index, field)| converted_field(field, &children(index));
            Struct(fields.iter().enumerate().map(converted).collect())
        }
        Dictionary(keys, values) => {
            let longest = children(0).iter().map(|values| values.len()).max().unwrap_or(0);
            let keys = match **keys {
                UInt8 if longest <= 1 << 7 => Int8,
                UInt8 => Int16,
                UInt16 if longest <= 1 << 15 => Int16,
                UInt16 | UInt32 => Int32,
                UInt64 => Int64,
                ref signed => signed.clone(),
            };
            Dictionary(keys.into(), converted_type(values, &children(0)).into())
        }
        other => other.clone(),
    }
}

struct CudfConversion<'a> {
    compute: &'a Compute,
    name: &'a str,
    /// The children that have been converted, since chunks often share them. The source is kept
    /// beside the result, so that no other memory can reuse its addresses.
    children: HashMap<(Vec<u64>, DataType), [DeviceColumn; 2]>,
}

impl CudfConversion<'_> {
    /// Refuses a column that has more rows than cuDF can count. A small slice of a huge column is
    /// copied, and then fits.
    fn within_row_limit(&self, column: DeviceColumn) -> Result<DeviceColumn> {
        fn fits(column: &DeviceColumn) -> bool {
            column.rows().end <= MAX_ROWS && column.children().iter().all(fits)
        }
        self.compute.engine.check_owns(&column)?;
        let is_worth_copying = !fits(&column) && column.is_slice() && column.len() <= MAX_ROWS;
        let column = if is_worth_copying { self.compute.copy_rows(&column)? } else { column };
        if fits(&column) {
            return Ok(column);
        }
        let reason = format!("cuDF takes at most {MAX_ROWS} rows or list items; slice it");
        Err(Error::TooLarge { column: self.name.into(), reason })
    }

    /// Converts a child, and copies it if it has an offset. cuDF's own children never have one, and
    /// some of its code ignores it.
    fn child(&mut self, child: &DeviceColumn, to: &DataType) -> Result<DeviceColumn> {
        let key = (child.identity(), to.clone());
        if let Some([source, converted]) = self.children.get(&key)
            && source.data_type() == child.data_type()
        {
            return Ok(converted.clone());
        }
        let from_zero = if child.offset() > 0 { &self.compute.copy_rows(child)? } else { child };
        let converted = self.column(from_zero, to)?;
        self.children.insert(key, [child.clone(), converted.clone()]);
        Ok(converted)
    }

    fn column(&mut self, column: &DeviceColumn, to: &DataType) -> Result<DeviceColumn> {
        // cuDF reads fields and items without their parent's bitmap. Views need no change, since
        // cuDF copies them according to their own bitmap.
        let compute = self.compute;
        let column = &compute.with_empty_nulls(&compute.with_null_fields(column)?, self.name)?;
        let mut node = column.to_node();
        let types = Layout::of(to).map(|to| to.children()).unwrap_or_default();
        let children = column.children().iter().zip(types).map(|(it, to)| self.child(it, to));
        node.children = children.collect::<Result<_>>()?;
        match (column.data_type(), to) {
            (DataType::LargeList(_), _) => {
                let offsets = self.cast(column, &DataType::Int64, 1, &DataType::Int32)?;
                node.buffers = smallvec![offsets.buffers()[0].clone()];
            }
            (DataType::Dictionary(from, _), DataType::Dictionary(to, _)) => {
                if node.children[0].null_count() != Some(0) {
                    return Err(Error::CannotConvert {
                        column: self.name.into(),
                        reason: "cuDF would ignore the nulls among its dictionary's values".into(),
                    });
                }
                if from.primitive_width() != to.primitive_width() {
                    node.buffers = smallvec![self.cast(column, from, 0, to)?.buffers()[0].clone()];
                }
            }
            _ => {}
        }
        // cuDF takes the count as given, and reads a bitmap by words and up to its padding.
        let nulls = compute.bitmap_null_count(column)?;
        node.validity = match node.validity.filter(|_| nulls > 0) {
            Some(bits) if !bits.is_padded() => Some(compute.copy(&bits)?),
            bits => bits,
        };
        let node = Node { data_type: to.clone(), null_count: Some(nulls), ..node };
        let kept = if column.data_type() == to { Kept::Order } else { Kept::Name };
        // SAFETY: it has the same rows, in types that hold each valid key and offset.
        let converted = unsafe { DeviceColumn::new(node, compute.engine.id, column.is_trusted()) };
        Ok(converted.sliced_like(column).with_origin_of(column, kept))
    }

    /// Converts the first buffer up to `more` values past the last row, so that the column's offset
    /// stays valid.
    fn cast(
        &self,
        column: &DeviceColumn,
        from: &DataType,
        more: usize,
        to: &DataType,
    ) -> Result<DeviceColumn> {
        let values = Node::bare(from.clone(), column.rows().end + more);
        let values = Node { buffers: smallvec![column.buffers()[0].clone()], ..values };
        let exactness = if column.is_trusted() { Exactness::Lossy } else { Exactness::Checked };
        match self.compute.cast_column(&self.compute.assemble(values, self.name)?, to, exactness) {
            Err(Error::LossyCast { .. }) => {
                Err(Error::invalid_array(self.name, "an offset points out of bounds"))
            }
            converted => converted,
        }
    }
}
