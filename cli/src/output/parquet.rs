//! Writes Parquet from which any reader gets the same values.

use std::collections::HashSet;
use std::io::{self, Write};
use std::iter::zip;
use std::sync::Arc;

use arrow_cast::{CastOptions, can_cast_types, cast_with_options};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::properties::WriterProperties;
use pinframe::arrow_array::cast::AsArray;
use pinframe::arrow_array::types::Decimal128Type;
use pinframe::arrow_array::{Array, ArrayRef, RecordBatch, make_array};
use pinframe::arrow_buffer::ArrowNativeType;
use pinframe::arrow_schema::{ArrowError, DataType, Field, Schema, SchemaRef, TimeUnit};

use crate::table::{child_fields, map_child_fields};

/// The writer holds one row group in memory.
const ROW_GROUP_BYTES: usize = 128 << 20;

/// A dictionary or runs can take much more room as plain values, so few rows are converted at once.
const ROWS_AT_ONCE: usize = 16 << 10;

/// Polars keeps an Enum's categories, in their order, in its field's metadata under this key.
const POLARS_ENUM: &str = "_PL_ENUM_VALUES2";

pub(super) struct ParquetWriter<W: Write + Send> {
    writer: ArrowWriter<W>,
    stored: SchemaRef,
}

impl<W: Write + Send> ParquetWriter<W> {
    pub(super) fn new(sink: W, schema: &Schema) -> Result<Self, ArrowError> {
        let stored = Arc::new(stored_schema(schema)?);
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
            // The parts of lists and maps then have the names that the format asks for.
            .set_coerce_types(true)
            .build();
        let writer = ArrowWriter::try_new(sink, stored.clone(), Some(properties)).map_err(cause)?;
        Ok(Self { writer, stored })
    }

    pub(super) fn write(&mut self, batch: &RecordBatch) -> Result<(), ArrowError> {
        for start in (0..batch.num_rows()).step_by(ROWS_AT_ONCE) {
            let rows = batch.slice(start, ROWS_AT_ONCE.min(batch.num_rows() - start));
            let columns = zip(rows.columns(), self.stored.fields()).map(|(column, field)| {
                convert(column, field).map_err(|error| {
                    ArrowError::InvalidArgumentError(format!("column {:?}: {error}", field.name()))
                })
            });
            let rows =
                RecordBatch::try_new(self.stored.clone(), columns.collect::<Result<_, _>>()?)?;
            self.writer.write(&rows).map_err(cause)?;
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Result<W, ArrowError> {
        self.writer.into_inner().map_err(cause)
    }
}

/// Unwraps an I/O error, so that a full disk is not reported as an error of Parquet's.
fn cause(error: ParquetError) -> ArrowError {
    match error {
        ParquetError::External(error) => io::Error::other(error).into(),
        other => other.into(),
    }
}

/// Returns the file's schema, or refuses a column whose values would not be read back the same.
pub(super) fn stored_schema(schema: &Schema) -> Result<Schema, ArrowError> {
    let refuse = |what: String| {
        let reason =
            format!("Parquet cannot hold {what}; end the name in .arrow to write Arrow IPC");
        Err(ArrowError::InvalidArgumentError(reason))
    };
    if schema.fields().is_empty() {
        return refuse("a table without columns".into());
    }
    let mut names = HashSet::new();
    let mut fields = Vec::new();
    for field in schema.fields() {
        let name = field.name();
        let stored = stored_field(field);
        if !names.insert(name) {
            return refuse(format!("two columns named {name:?}"));
        }
        if let Some(obstacle) = obstacle(field) {
            return refuse(format!("column {name:?}, which has {obstacle}"));
        }
        if !can_cast_types(field.data_type(), stored.data_type()) {
            return refuse(format!("column {name:?}, which is {}", field.data_type()));
        }
        // A dictionary or runs can have nulls among their values, whatever their field says.
        let may_hide_nulls =
            matches!(field.data_type(), DataType::Dictionary(..) | DataType::RunEndEncoded(..));
        fields.push(stored.with_nullable(field.is_nullable() || may_hide_nulls));
    }
    Ok(Schema::new_with_metadata(fields, schema.metadata().clone()))
}

/// Names anything in the field, at any depth, that Parquet has no type for. Some readers would give
/// other values for it, or none.
fn obstacle(field: &Field) -> Option<&'static str> {
    use DataType::*;
    if matches!(field.extension_type_name(), Some("pinframe.int128" | "pinframe.uint128")) {
        return Some("128-bit integers");
    }
    if field.dict_is_ordered() == Some(true) && !field.metadata().contains_key(POLARS_ENUM) {
        return Some("ordered categories");
    }
    match field.data_type() {
        Interval(_) => Some("intervals"),
        Date64 => Some("dates in milliseconds"),
        Union(..) => Some("a union"),
        Struct(members) if members.is_empty() => Some("a struct without members"),
        FixedSizeBinary(0) | FixedSizeList(_, 0) => Some("values of size zero"),
        Decimal32(digits, scale)
        | Decimal64(digits, scale)
        | Decimal128(digits, scale)
        | Decimal256(digits, scale) => match u8::try_from(*scale) {
            _ if *digits > 38 => Some("decimals of over 38 digits"),
            Ok(scale) if scale <= *digits => None,
            _ => Some("decimals whose scale lies outside their digits"),
        },
        Dictionary(_, values) => obstacle(&Field::new("", (**values).clone(), true)),
        other => child_fields(other).into_iter().find_map(|child| obstacle(child)),
    }
}

fn stored_field(field: &Field) -> Field {
    // The writer lists categories as it meets them, so their order in the file means nothing.
    field.clone().with_dict_is_ordered(false).with_data_type(stored_type(field.data_type()))
}

/// Returns a type that has the same values, and that all readers know.
fn stored_type(data_type: &DataType) -> DataType {
    use DataType::*;
    match data_type {
        Timestamp(TimeUnit::Second, zone) => Timestamp(TimeUnit::Millisecond, zone.clone()),
        Time32(TimeUnit::Second) => Time32(TimeUnit::Millisecond),
        Decimal32(digits, scale) | Decimal64(digits, scale) | Decimal256(digits, scale) => {
            Decimal128(*digits, *scale)
        }
        ListView(item) => List(stored_field(item).into()),
        LargeListView(item) => LargeList(stored_field(item).into()),
        Dictionary(_, values) if values.is_string() => data_type.clone(),
        Dictionary(_, values) => stored_type(values),
        RunEndEncoded(_, values) => stored_type(values.data_type()),
        other => map_child_fields(other, stored_field),
    }
}

fn convert(column: &ArrayRef, stored: &Field) -> Result<ArrayRef, ArrowError> {
    let exact = CastOptions { safe: false, ..CastOptions::default() };
    let column = cast_with_options(column, stored.data_type(), &exact)?;
    check_digits(&column)?;
    Ok(column)
}

/// The writer would cut off a decimal that has more digits than its type says.
fn check_digits(array: &dyn Array) -> Result<(), ArrowError> {
    if let Some(decimals) = array.as_primitive_opt::<Decimal128Type>() {
        return decimals.validate_decimal_precision(decimals.precision());
    }
    if let Some(items) = items_of(array) {
        return check_digits(&items);
    }
    for member in array.as_struct_opt().into_iter().flat_map(|it| it.columns()) {
        check_digits(member)?;
    }
    Ok(())
}

/// Returns only the items that the rows of a list or a map reach. A slice's child also holds the
/// items of all the other rows.
fn items_of(array: &dyn Array) -> Option<ArrayRef> {
    let (first, end) = match array.data_type() {
        DataType::FixedSizeList(..) => return Some(array.as_fixed_size_list().values().clone()),
        DataType::List(_) => bounds(array.as_list::<i32>().value_offsets()),
        DataType::LargeList(_) => bounds(array.as_list::<i64>().value_offsets()),
        DataType::Map(..) => bounds(array.as_map().value_offsets()),
        _ => return None,
    };
    Some(make_array(array.to_data().child_data()[0].clone()).slice(first, end - first))
}

fn bounds<T: ArrowNativeType>(offsets: &[T]) -> (usize, usize) {
    (offsets[0].as_usize(), offsets[offsets.len() - 1].as_usize())
}
