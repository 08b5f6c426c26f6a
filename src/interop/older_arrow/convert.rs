//! Turns the types of one version of arrow-rs, `from`, into those of another, `to`.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{VALIDATES, from, to};

type Converted<T> = Result<T, to::arrow_schema::ArrowError>;

/// Converts a batch's columns, and puts them under a schema that is converted already.
pub(in super::super) fn batch(
    source: &from::arrow_array::RecordBatch,
    schema: to::arrow_schema::SchemaRef,
) -> Converted<to::arrow_array::RecordBatch> {
    let columns = source.columns().iter().map(|column| array(column)).collect::<Converted<_>>()?;
    // The source may have been built with this leniency about the names of nested fields.
    let options = to::arrow_array::RecordBatchOptions::new()
        .with_match_field_names(false)
        .with_row_count(Some(source.num_rows()));
    to::arrow_array::RecordBatch::try_new_with_options(schema, columns, &options)
}

pub(in super::super) fn array(
    source: &dyn from::arrow_array::Array,
) -> Converted<to::arrow_array::ArrayRef> {
    // The versions disagree on what an offset means for the children of a struct or a sparse union.
    // `to_data` gives those no offset, and children that are sliced already.
    let data = data(&source.to_data())?;
    if VALIDATES {
        data.validate()?;
    }
    Ok(to::arrow_array::make_array(data))
}

fn data(source: &from::arrow_data::ArrayData) -> Converted<to::arrow_data::ArrayData> {
    let builder = to::arrow_data::ArrayData::builder(data_type(source.data_type())?)
        .len(source.len())
        .offset(source.offset())
        .nulls(source.nulls().map(nulls))
        .buffers(source.buffers().iter().map(buffer).collect())
        .child_data(source.child_data().iter().map(data).collect::<Converted<_>>()?);
    // SAFETY: `Array` is an unsafe trait, so the source is valid Arrow. These are the same type,
    // bytes and addresses, and `array` checks the rules that only the newer version has.
    Ok(unsafe { builder.build_unchecked() })
}

fn nulls(source: &from::arrow_buffer::NullBuffer) -> to::arrow_buffer::NullBuffer {
    let bits = to::arrow_buffer::BooleanBuffer::new(
        buffer(source.buffer()),
        source.offset(),
        source.len(),
    );
    // SAFETY: the source has counted the same bits.
    unsafe { to::arrow_buffer::NullBuffer::new_unchecked(bits, source.null_count()) }
}

fn buffer(source: &from::arrow_buffer::Buffer) -> to::arrow_buffer::Buffer {
    let (start, owner) = (NonNull::from(source.as_slice()).cast(), Arc::new(source.clone()));
    // SAFETY: the clone keeps the bytes alive, and stops the source's version from changing them.
    // No version writes to a custom allocation.
    unsafe { to::arrow_buffer::Buffer::from_custom_allocation(start, source.len(), owner) }
}

pub(in super::super) fn schema(
    source: &from::arrow_schema::Schema,
) -> Converted<to::arrow_schema::SchemaRef> {
    let (fields, metadata) = (fields(source.fields())?, metadata(source.metadata().iter()));
    Ok(Arc::new(to::arrow_schema::Schema::new_with_metadata(fields, metadata)))
}

fn fields(source: &from::arrow_schema::Fields) -> Converted<to::arrow_schema::Fields> {
    source.iter().map(|child| field(child)).collect()
}

fn field(source: &from::arrow_schema::Field) -> Converted<to::arrow_schema::FieldRef> {
    let data_type = data_type(source.data_type())?;
    let field = to::arrow_schema::Field::new(source.name(), data_type, source.is_nullable())
        .with_dict_is_ordered(source.dict_is_ordered() == Some(true))
        .with_metadata(metadata(source.metadata().iter()));
    Ok(Arc::new(field))
}

fn metadata<'a>(source: impl Iterator<Item = (&'a String, &'a String)>) -> HashMap<String, String> {
    source.map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// Matches a value of one of arrow-schema's enums. The listed variants become their namesakes, with
/// the same contents, and the arms that follow handle the others.
macro_rules! namesake {
    ($value:expr, $enum:ident: [$($name:ident $(($($part:ident),+))?),+ $(,)?] $($arms:tt)*) => {
        match $value {
            $(from::arrow_schema::$enum::$name $(($($part),+))? => {
                to::arrow_schema::$enum::$name $(($($part),+))?
            })+
            $($arms)*
        }
    };
}

fn data_type(source: &from::arrow_schema::DataType) -> Converted<to::arrow_schema::DataType> {
    use from::arrow_schema::DataType as Source;
    use to::arrow_schema::DataType as Target;

    let time = |unit| namesake!(unit, TimeUnit: [Second, Millisecond, Microsecond, Nanosecond]);
    Ok(namesake! { *source, DataType: [
            Null, Boolean, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64,
            Float16, Float32, Float64, Date32, Date64,
            Binary, LargeBinary, BinaryView, FixedSizeBinary(width), Utf8, LargeUtf8, Utf8View,
            Decimal32(precision, scale), Decimal64(precision, scale),
            Decimal128(precision, scale), Decimal256(precision, scale),
        ]
        Source::Timestamp(unit, ref zone) => Target::Timestamp(time(unit), zone.clone()),
        Source::Time32(unit) => Target::Time32(time(unit)),
        Source::Time64(unit) => Target::Time64(time(unit)),
        Source::Duration(unit) => Target::Duration(time(unit)),
        Source::Interval(unit) => {
            Target::Interval(namesake!(unit, IntervalUnit: [YearMonth, DayTime, MonthDayNano]))
        }
        Source::List(ref item) => Target::List(field(item)?),
        Source::LargeList(ref item) => Target::LargeList(field(item)?),
        Source::ListView(ref item) => Target::ListView(field(item)?),
        Source::LargeListView(ref item) => Target::LargeListView(field(item)?),
        Source::FixedSizeList(ref item, len) => Target::FixedSizeList(field(item)?, len),
        Source::Map(ref entries, is_sorted) => Target::Map(field(entries)?, is_sorted),
        Source::Struct(ref children) => Target::Struct(fields(children)?),
        Source::Union(ref children, mode) => {
            Target::Union(union_fields(children)?, namesake!(mode, UnionMode: [Sparse, Dense]))
        }
        Source::Dictionary(ref keys, ref values) => {
            Target::Dictionary(data_type(keys)?.into(), data_type(values)?.into())
        }
        Source::RunEndEncoded(ref ends, ref values) => {
            Target::RunEndEncoded(field(ends)?, field(values)?)
        }
    })
}

fn union_fields(
    source: &from::arrow_schema::UnionFields,
) -> Converted<to::arrow_schema::UnionFields> {
    let children = source.iter().map(|(_, child)| field(child)).collect::<Converted<Vec<_>>>()?;
    to::arrow_schema::UnionFields::try_new(source.iter().map(|(id, _)| id), children)
}

pub(in super::super) fn error(
    source: from::arrow_schema::ArrowError,
) -> to::arrow_schema::ArrowError {
    namesake! { source, ArrowError: [
        ExternalError(cause), IoError(text, cause), OffsetOverflowError(offset),
        DivideByZero, DictionaryKeyOverflowError, RunEndIndexOverflowError,
        NotYetImplemented(text), CastError(text), MemoryError(text), ParseError(text),
        SchemaError(text), ComputeError(text), ArithmeticOverflow(text), CsvError(text),
        JsonError(text), AvroError(text), IpcError(text), InvalidArgumentError(text),
        ParquetError(text), CDataInterface(text),
    ] }
}
