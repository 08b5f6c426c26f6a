//! The Arrow type of one leaf, from its Parquet type and the hint of a stored Arrow schema.

use arrow_schema::extension::{EXTENSION_TYPE_METADATA_KEY, EXTENSION_TYPE_NAME_KEY};
use arrow_schema::{DataType, Field, IntervalUnit, TimeUnit};
use parquet::basic::{ConvertedType, LogicalType, Type};
use parquet::schema::types::ColumnDescriptor;

use super::convert::LeafConversion;
use super::spark::{Calendar, Calendars};
use crate::io::files::reader::ZONE_UNKNOWN;

/// The rules that decide the types of a file's times.
#[derive(Clone, Copy)]
pub(super) struct TimeRules {
    pub(super) calendars: Calendars,
    pub(super) int96_nanoseconds: bool,
}

pub(super) struct LeafType<'a> {
    pub(super) descriptor: &'a ColumnDescriptor,
    /// The type that the `parquet` crate gives the leaf without a hint.
    pub(super) plain: &'a DataType,
    pub(super) hint: Option<&'a Field>,
}

impl LeafType<'_> {
    /// Returns the type of the hint's values, however they were encoded.
    fn hinted_values(&self) -> Option<&DataType> {
        Some(match self.hint?.data_type() {
            DataType::Dictionary(_, values) => values,
            DataType::RunEndEncoded(_, values) => values.data_type(),
            other => other,
        })
    }

    /// Returns the key type of categories of text or bytes. Other categories load as plain values,
    /// as in pyarrow, since the `parquet` crate would lose their order.
    pub(super) fn keys(&self) -> Option<&DataType> {
        use DataType::*;
        match (self.plain, self.hint?.data_type()) {
            (Utf8 | Binary, Dictionary(keys, values)) => {
                matches!(**values, Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView)
                    .then_some(keys)
            }
            _ => None,
        }
    }

    pub(super) fn conversion(&self, rules: TimeRules) -> Option<LeafConversion> {
        use DataType::*;
        let Calendars { dates, instants, int96 } = rules.calendars;
        match (self.plain, self.hinted_values()) {
            (Timestamp(..), hint) if self.descriptor.physical_type() == Type::INT96 => {
                let unit = match hint {
                    _ if rules.int96_nanoseconds => TimeUnit::Nanosecond,
                    Some(Timestamp(unit, _)) => *unit,
                    _ => TimeUnit::Microsecond,
                };
                Some(LeafConversion::Int96(unit, int96))
            }
            // Spark never wrote local times in its legacy calendar.
            (Timestamp(unit, Some(_)), _) if instants != Calendar::Gregorian => {
                Some(LeafConversion::LegacyInstants(*unit, instants))
            }
            (Date32, _) if dates != Calendar::Gregorian => Some(LeafConversion::LegacyDates),
            (Interval(_), Some(Interval(IntervalUnit::YearMonth | IntervalUnit::DayTime))) => None,
            (Interval(_), _) => Some(LeafConversion::Interval),
            _ => None,
        }
    }

    /// Returns the type to ask the `parquet` crate for. The crate ignores a hint that does not suit
    /// the leaf, except in the cases that are corrected here. `keys` are those of [`Self::keys`],
    /// or wider.
    pub(super) fn request(&self, rules: TimeRules, keys: Option<DataType>) -> DataType {
        use DataType::*;
        match (self.plain, self.hinted_values().unwrap_or(self.plain), keys) {
            (_, values, Some(keys)) => Dictionary(keys.into(), values.clone().into()),
            // A writer may have changed the unit, since Parquet has no seconds. It kept the zone.
            (Timestamp(unit, _), Timestamp(_, zone), _) => Timestamp(*unit, zone.clone()),
            (Date32, ..) if self.conversion(rules).is_some() => Date32,
            (Decimal128(..), hint, _) if !self.can_be_decimal(hint) => self.plain.clone(),
            (_, hint, _) => hint.clone(),
        }
    }

    fn can_be_decimal(&self, hint: &DataType) -> bool {
        use DataType::*;
        let stored_bytes = match self.descriptor.physical_type() {
            Type::INT32 => 4,
            Type::INT64 => 8,
            Type::FIXED_LEN_BYTE_ARRAY => self.descriptor.type_length() as usize,
            _ => 16,
        };
        let (Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal256(precision, scale)) = *hint
        else {
            return false;
        };
        *self.plain == Decimal128(precision, scale) && hint.primitive_width() >= Some(stored_bytes)
    }

    /// Returns the leaf's field as it is loaded, given the field that the `parquet` crate decodes.
    pub(super) fn finish(&self, decoded: &Field, rules: TimeRules) -> Field {
        let mut field = decoded.clone();
        match (self.conversion(rules), self.hinted_values()) {
            (Some(LeafConversion::Int96(unit, _)), Some(DataType::Timestamp(_, zone))) => {
                field.set_data_type(DataType::Timestamp(unit, zone.clone()));
            }
            (Some(LeafConversion::Int96(unit, _)), _) => {
                field.set_data_type(DataType::Timestamp(unit, None));
                field.metadata_mut().insert(ZONE_UNKNOWN.to_owned(), String::new());
            }
            (Some(LeafConversion::Interval), _) => {
                field.set_data_type(DataType::Interval(IntervalUnit::MonthDayNano));
            }
            _ => {}
        }
        if field.extension_type_name().is_some() {
            return field;
        }
        let metadata = field.metadata_mut();
        if let Some(name) = self.canonical_extension() {
            metadata.insert(EXTENSION_TYPE_NAME_KEY.to_owned(), name.to_owned());
            metadata.insert(EXTENSION_TYPE_METADATA_KEY.to_owned(), String::new());
        }
        field
    }

    fn canonical_extension(&self) -> Option<&'static str> {
        if self.descriptor.logical_type_ref() == Some(&LogicalType::Uuid) {
            return Some("arrow.uuid");
        }
        let is_json = self.descriptor.converted_type() == ConvertedType::JSON;
        (is_json && self.keys().is_none()).then_some("arrow.json")
    }
}
