//! The elements of NumPy and HDF5 arrays, and arrays of them as Arrow columns.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::builder::StringBuilder;
use arrow_array::{ArrayRef, BooleanArray, FixedSizeListArray, StructArray, make_array};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::extension::{EXTENSION_TYPE_METADATA_KEY, EXTENSION_TYPE_NAME_KEY};
use arrow_schema::{DataType, Field, Fields};

use super::input::swap_bytes;
use super::{FileResult, Problem};
use crate::io::chunk::aligned_buffer;
use crate::tuning::arrays::VARIABLE_TEXT_BYTES;

#[derive(Clone, Debug)]
pub(super) enum Element {
    Number {
        data_type: DataType,
        is_swapped: bool,
    },
    /// NumPy's 64-bit date, time or duration. Its least value is NaT, which becomes null.
    Time {
        data_type: DataType,
        is_swapped: bool,
    },
    Boolean,
    Utf8 {
        len: usize,
        end: TextEnd,
    },
    Utf32 {
        len: usize,
        is_swapped: bool,
    },
    /// Text that lies elsewhere in the file, for its reader to fetch.
    VariableText,
    Array {
        shape: Vec<usize>,
        item: Box<Element>,
        item_bytes: usize,
    },
    Record(Vec<RecordMember>),
    /// A type that cannot be loaded, with its description.
    Unsupported(String),
}

/// Where the text in a field of fixed length ends.
#[derive(Clone, Copy, Debug)]
pub(super) enum TextEnd {
    FirstZero,
    /// The text ends before the trailing run of this padding byte.
    Before(u8),
}

#[derive(Clone, Debug)]
pub(super) struct RecordMember {
    pub(super) name: String,
    pub(super) offset: usize,
    pub(super) element: Element,
}

/// The bytes of `count` elements, which lie `stride` apart from `offset` on.
#[derive(Clone, Copy)]
pub(super) struct StridedBytes<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) offset: usize,
    pub(super) stride: usize,
    pub(super) count: usize,
}

impl<'a> StridedBytes<'a> {
    fn each(self, len: usize) -> impl Iterator<Item = &'a [u8]> {
        (0..self.count).map(move |index| &self.bytes[self.offset + index * self.stride..][..len])
    }

    pub(super) fn after(self, offset: usize) -> Self {
        Self { offset: self.offset + offset, ..self }
    }
}

pub(super) fn number_type(kind: char, bytes: usize) -> Option<DataType> {
    use DataType::*;
    Some(match (kind, bytes) {
        ('i', 1) => Int8,
        ('i', 2) => Int16,
        ('i', 4) => Int32,
        ('i', 8) => Int64,
        ('u', 1) => UInt8,
        ('u', 2) => UInt16,
        ('u', 4) => UInt32,
        ('u', 8) => UInt64,
        ('f', 2) => Float16,
        ('f', 4) => Float32,
        ('f', 8) => Float64,
        _ => return None,
    })
}

pub(super) fn product(shape: &[usize]) -> FileResult<usize> {
    let product = shape.iter().try_fold(1_usize, |all, &len| all.checked_mul(len));
    product.ok_or_else(|| Problem::corrupt(format!("no array can have the shape {shape:?}")))
}

/// Returns the field of a column whose rows each have this shape. It is a tensor, unless the shape
/// is empty.
pub(super) fn tensor_field(item: Field, shape: &[usize]) -> FileResult<Field> {
    if shape.is_empty() {
        return Ok(item);
    }
    let too_wide =
        |_| Problem::Unsupported(format!("a row of shape {shape:?} has over 2^31 values"));
    let size = i32::try_from(product(shape)?).map_err(too_wide)?;
    let extension = [
        (EXTENSION_TYPE_NAME_KEY.to_owned(), "arrow.fixed_shape_tensor".to_owned()),
        (
            EXTENSION_TYPE_METADATA_KEY.to_owned(),
            format!("{{\"shape\":{shape:?}}}").replace(' ', ""),
        ),
    ];
    // The items are nullable, as in pyarrow.
    let lists =
        DataType::FixedSizeList(item.clone().with_name("item").with_nullable(true).into(), size);
    Ok(Field::new(item.name(), lists, false).with_metadata(HashMap::from(extension)))
}

/// Gathers items into `rows` rows of a [`tensor_field`] of this shape.
pub(super) fn tensor_of(
    items: ArrayRef,
    field: &Field,
    shape: &[usize],
    rows: usize,
) -> FileResult<ArrayRef> {
    match field.data_type() {
        DataType::FixedSizeList(item, size) if !shape.is_empty() => Ok(Arc::new(
            FixedSizeListArray::try_new_with_length(item.clone(), *size, items, None, rows)?,
        )),
        _ => Ok(items),
    }
}

impl Element {
    /// Estimates the bytes that one element takes in a column. Even an empty string has an offset
    /// there.
    pub(super) fn decoded_bytes(&self) -> usize {
        match self {
            Self::Number { data_type, .. } => data_type.primitive_width().unwrap_or(0),
            Self::Time { .. } => 8,
            Self::Boolean | Self::Unsupported(_) => 1,
            Self::Utf8 { len, .. } => len.saturating_add(4),
            Self::Utf32 { len, .. } => len.saturating_mul(4).saturating_add(4),
            Self::VariableText => VARIABLE_TEXT_BYTES,
            Self::Array { shape, item, .. } => {
                shape.iter().copied().fold(item.decoded_bytes(), usize::saturating_mul)
            }
            Self::Record(members) => {
                members.iter().map(|it| it.element.decoded_bytes()).fold(0, usize::saturating_add)
            }
        }
    }

    /// Refuses an element that cannot be decoded, or that takes more than `room` bytes.
    pub(super) fn check(&self, name: &str, room: usize) -> FileResult<()> {
        let needed = match self {
            Self::Number { data_type, .. } => data_type.primitive_width().unwrap_or(0),
            Self::Time { .. } => 8,
            Self::Boolean => 1,
            Self::Utf8 { len, .. } => *len,
            Self::Utf32 { len, .. } => len.saturating_mul(4),
            Self::Array { shape, item, item_bytes } => {
                item.check(name, *item_bytes)?;
                product(shape)?.saturating_mul(*item_bytes)
            }
            Self::Record(members) => {
                for member in members {
                    member.element.check(name, room.saturating_sub(member.offset))?;
                }
                return Ok(());
            }
            Self::VariableText | Self::Unsupported(_) => {
                let what = if let Self::Unsupported(what) = self {
                    what
                } else {
                    "nested strings of variable length"
                };
                return Err(Problem::Unsupported(format!(
                    "column {name:?} has {what}; leave it out or convert it"
                )));
            }
        };
        if needed <= room {
            Ok(())
        } else {
            Err(Problem::corrupt(format!("column {name:?} overflows its record")))
        }
    }

    pub(super) fn field(&self, name: &str) -> FileResult<Field> {
        let data_type = match self {
            Self::Number { data_type, .. } => data_type.clone(),
            Self::Time { data_type, .. } => return Ok(Field::new(name, data_type.clone(), true)),
            Self::Boolean => DataType::Boolean,
            Self::Utf8 { .. } | Self::Utf32 { .. } | Self::VariableText => DataType::Utf8,
            Self::Array { shape, item, .. } => return tensor_field(item.field(name)?, shape),
            Self::Record(members) => DataType::Struct(fields_of(members)?),
            Self::Unsupported(_) => DataType::Null,
        };
        Ok(Field::new(name, data_type, false))
    }

    /// Decodes elements of this type, which must have passed [`Self::check`].
    pub(super) fn decode(&self, name: &str, elements: StridedBytes<'_>) -> FileResult<ArrayRef> {
        let gather = |width: usize, is_swapped: bool| {
            aligned_buffer::<Problem>(elements.count * width, |out| {
                if elements.stride == width && !out.is_empty() {
                    out.copy_from_slice(&elements.bytes[elements.offset..][..out.len()]);
                } else {
                    for (to, from) in out.chunks_mut(width.max(1)).zip(elements.each(width)) {
                        to.copy_from_slice(from);
                    }
                }
                if is_swapped {
                    swap_bytes(out, width);
                }
                Ok(())
            })
        };
        let of = |data_type: &DataType| ArrayData::builder(data_type.clone()).len(elements.count);
        let no_text =
            || Problem::Unsupported(format!("column {name:?} has text that is not Unicode"));
        Ok(match self {
            Self::Number { data_type, is_swapped } => {
                let values = gather(data_type.primitive_width().unwrap_or(0), *is_swapped)?;
                make_array(of(data_type).add_buffer(values).build()?)
            }
            Self::Time { data_type, is_swapped } => {
                let mut values = gather(8, *is_swapped)?;
                let times = values.typed_data::<i64>();
                let nulls: NullBuffer = times.iter().map(|&time| time != i64::MIN).collect();
                if *data_type == DataType::Date32 {
                    let day = |&day: &i64| if day == i64::MIN { Ok(0) } else { i32::try_from(day) };
                    let days = times.iter().map(day).collect::<Result<Vec<_>, _>>();
                    let far = |_| {
                        Problem::Unsupported(format!("column {name:?} has a date past 32 bits"))
                    };
                    values = days.map_err(far)?.into();
                }
                make_array(of(data_type).add_buffer(values).nulls(Some(nulls)).build()?)
            }
            Self::Boolean => Arc::new(BooleanArray::from(
                elements.each(1).map(|it| it[0] != 0).collect::<BooleanBuffer>(),
            )),
            Self::Utf8 { len, end } => {
                let text = |bytes| str::from_utf8(end.cut(bytes)).map_err(|_| no_text());
                strings(elements.each(*len).map(text))?
            }
            Self::Utf32 { len, is_swapped } => {
                let read = if *is_swapped { u32::from_be_bytes } else { u32::from_le_bytes };
                strings(elements.each(4 * len).map(|bytes| {
                    let text = bytes.as_chunks().0.iter().map(|&code| char::from_u32(read(code)));
                    let text: String = text.collect::<Option<_>>().ok_or_else(no_text)?;
                    Ok(text.trim_end_matches('\0').to_owned())
                }))?
            }
            Self::Array { shape, item, item_bytes } => {
                let each = product(shape)?;
                let bytes = gather(each * item_bytes, false)?;
                let items = StridedBytes {
                    bytes: &bytes,
                    offset: 0,
                    stride: *item_bytes,
                    count: elements.count * each,
                };
                tensor_of(item.decode(name, items)?, &self.field(name)?, shape, elements.count)?
            }
            Self::Record(members) => {
                let arrays =
                    members.iter().map(|it| it.element.decode(name, elements.after(it.offset)));
                let arrays = arrays.collect::<FileResult<_>>()?;
                Arc::new(StructArray::try_new_with_length(
                    fields_of(members)?,
                    arrays,
                    None,
                    elements.count,
                )?)
            }
            Self::VariableText | Self::Unsupported(_) => unreachable!("it was checked"),
        })
    }
}

fn fields_of(members: &[RecordMember]) -> FileResult<Fields> {
    members.iter().map(|member| member.element.field(&member.name)).collect()
}

pub(super) fn strings(
    texts: impl Iterator<Item = FileResult<impl AsRef<str>>>,
) -> FileResult<ArrayRef> {
    let mut builder = StringBuilder::new();
    for text in texts {
        let text = text?;
        if builder.values_slice().len() + text.as_ref().len() > i32::MAX as usize {
            return Err(Problem::Unsupported("a few of its rows have over 2 GiB of text".into()));
        }
        builder.append_value(text);
    }
    Ok(Arc::new(builder.finish()))
}

impl TextEnd {
    fn cut(self, bytes: &[u8]) -> &[u8] {
        &bytes[..match self {
            Self::FirstZero => bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len()),
            Self::Before(padding) => {
                bytes.iter().rposition(|&it| it != padding).map_or(0, |at| at + 1)
            }
        }]
    }
}
