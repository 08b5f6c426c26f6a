//! What cannot cross is refused with the column's name and the cause.

use std::fmt::{self, Debug, Display};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow_array::types::{Int16Type, Int32Type};
use arrow_array::*;
use arrow_buffer::i256;
use arrow_schema::{DataType as Arrow, Field, IntervalUnit, TimeUnit, UnionFields, UnionMode};
use pinframe::Error;
use polars::polars_utils::total_ord::{TotalEq, TotalHash};
use polars::prelude::{Column, DataType, IntoSeries, NewChunkedArray, ObjectChunked, Scalar};
use polars_arrow::datatypes::{DTYPE_CATEGORICAL_NEW, DTYPE_ENUM_VALUES_NEW};
use polars_core::chunked_array::object::PolarsObject;

use crate::support::frames::frame_of;
use crate::support::{dtypes, on_standard_device, subject};

#[track_caller]
fn assert_refused(result: Result<impl Debug, Error>, cause: &str) {
    match result {
        Err(Error::CannotConvert { column, reason, .. }) => {
            assert_eq!(column, "subject");
            assert!(reason.contains(cause), "{reason:?} does not mention {cause:?}");
        }
        other => panic!("{other:?} where {cause:?} should be refused"),
    }
}

fn assert_downloads_refused(cases: impl IntoIterator<Item = (RecordBatch, &'static str)>) {
    on_standard_device(|device| {
        for (batch, cause) in cases {
            let resident = device.upload(&batch).unwrap();
            assert_refused(device.download_polars(&resident), cause);
            assert_eq!(device.download(&resident).unwrap(), batch);
        }
    });
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Opaque(u8);

impl Display for Opaque {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Debug::fmt(self, f)
    }
}

impl TotalEq for Opaque {
    fn tot_eq(&self, other: &Self) -> bool {
        self == other
    }
}

impl TotalHash for Opaque {
    fn tot_hash<H: Hasher>(&self, state: &mut H) {
        self.hash(state);
    }
}

impl PolarsObject for Opaque {
    fn type_name() -> &'static str {
        "opaque"
    }
}

#[test]
fn objects_at_any_depth() {
    let objects = ObjectChunked::from_slice("subject".into(), &[Opaque(1)]).into_series();
    // Polars cannot materialise these, but a scalar can have the dtype.
    let nested = dtypes::containers_of(&DataType::Object("opaque"))
        .into_iter()
        .map(|dtype| Column::new_scalar("subject".into(), Scalar::null(dtype), 2));
    on_standard_device(|device| {
        for column in nested.chain([objects.into()]) {
            assert_refused(device.upload_polars(&column), "Object");
            assert_refused(device.upload_polars(&frame_of(column.clone())), "Object");
            assert_refused(device.upload_polars_merged(&frame_of(column)), "Object");
        }
    });
}

#[test]
fn types_that_polars_lacks() {
    let number = Field::new("n", Arrow::Int8, true);
    let variants = UnionFields::try_new([0], [number.clone()]).unwrap();
    let zoned = |zone: &str| Arrow::Timestamp(TimeUnit::Millisecond, Some(zone.into()));
    let cases = [
        (Arrow::Union(variants, UnionMode::Sparse), "union"),
        (Arrow::Interval(IntervalUnit::YearMonth), "Interval"),
        (Arrow::new_list(Arrow::Interval(IntervalUnit::MonthDayNano), true), "Interval"),
        (Arrow::Decimal256(39, 0), "precision"),
        (Arrow::Decimal128(10, -1), "scale"),
        (zoned("Mars/Olympus"), "Mars/Olympus"),
        (zoned("+05:45"), "+05:45"),
        (Arrow::Struct(vec![number.clone(), number].into()), "two fields named \"n\""),
    ];
    assert_downloads_refused(cases.map(|(t, cause)| (subject(new_null_array(&t, 2), &[]), cause)));
}

#[test]
fn an_extension_type_whose_storage_means_something_else() {
    const NAME: &str = "ARROW:extension:name";
    let period = Field::new("item", Arrow::Int64, true).with_metadata([(NAME, "pandas.period")]);
    assert_downloads_refused([
        (subject(new_null_array(&Arrow::Int64, 2), &[(NAME, "pandas.period")]), "pandas.period"),
        (subject(new_null_array(&Arrow::List(period.into()), 2), &[]), "pandas.period"),
    ]);
    on_standard_device(|device| {
        let pairs = new_null_array(&Arrow::new_fixed_size_list(Arrow::Int8, 2, true), 2);
        let tensors =
            device.upload(&subject(pairs, &[(NAME, "arrow.fixed_shape_tensor")])).unwrap();
        let dtypes = device.download_polars(&tensors).unwrap().dtypes();
        assert_eq!(dtypes, [DataType::Array(DataType::Int8.into(), 2)]);
    });
}

#[test]
fn a_lone_series_of_an_extension_type_is_not_taken_for_its_storage() {
    use polars::prelude::{NamedFrom, Series};
    use polars_core::datatypes::extension::get_extension_type_or_generic;

    on_standard_device(|device| {
        let tagged = |series: Series| {
            let extension = get_extension_type_or_generic("example.tagged", series.dtype(), None);
            device.upload_polars(&series.into_extension(extension)).unwrap()
        };
        let numbers = tagged(Series::new("n".into(), [Some(0_i64), None]));
        let flags = tagged(Series::new("b".into(), [true, false]));
        for result in [
            device.fill_null(&numbers, 0),
            device.cast(&numbers, &Arrow::Float64),
            device.take(&flags, &numbers),
            device.filter(&numbers, &flags),
        ] {
            let error = result.unwrap_err().to_string();
            assert!(error.contains("example.tagged"), "{error}");
        }
        assert_eq!(device.shrink(&numbers).unwrap().data_type(), &Arrow::Int64);

        let wide = device.upload_polars(&Series::new("w".into(), [Some(1_i128), None])).unwrap();
        let filled = device.download_polars(&device.fill_null(&wide, -2).unwrap()).unwrap();
        assert_eq!(filled, Series::new("w".into(), [1_i128, -2]));
    });
}

#[test]
fn values_outside_the_range_of_polars() {
    let huge = Decimal256Array::from(vec![i256::MAX]).with_precision_and_scale(38, 0).unwrap();
    let cases: [(ArrayRef, _); 7] = [
        (Arc::new(TimestampSecondArray::from(vec![0, i64::MAX])), "9223372036854775807"),
        (Arc::new(DurationSecondArray::from(vec![i64::MIN])), "-9223372036854775808"),
        (Arc::new(Time32SecondArray::from(vec![86_399, 86_400])), "86400"),
        (Arc::new(Time32MillisecondArray::from(vec![-1])), "-1"),
        (Arc::new(Time64MicrosecondArray::from(vec![i64::MAX])), "9223372036854775807"),
        (Arc::new(Time64NanosecondArray::from(vec![86_400_000_000_000])), "86400000000000"),
        (Arc::new(huge), "Decimal256"),
    ];
    assert_downloads_refused(cases.map(|(array, cause)| (subject(array, &[]), cause)));
}

#[test]
fn more_rows_than_polars_can_index() {
    let rows = u32::MAX as usize;
    assert_downloads_refused([(subject(Arc::new(NullArray::new(rows)), &[]), "4294967295 rows")]);
}

#[test]
fn two_columns_of_one_name() {
    let batch = subject(Arc::new(Int8Array::from(vec![1])), &[]).project(&[0, 0]).unwrap();
    assert_downloads_refused([(batch, "two columns")]);
}

#[test]
fn polars_metadata_that_is_damaged_or_does_not_fit() {
    let column: DictionaryArray<Int32Type> = ["low", "high"].into_iter().collect();
    let cases = [
        (DTYPE_ENUM_VALUES_NEW, "3;low9;high", "damaged"),
        (DTYPE_ENUM_VALUES_NEW, "low", "damaged"),
        (DTYPE_ENUM_VALUES_NEW, "1;é", "damaged"),
        (DTYPE_ENUM_VALUES_NEW, "3;low3;low", "unique"),
        (DTYPE_ENUM_VALUES_NEW, "3;low", "\"high\" is not among"),
        (DTYPE_CATEGORICAL_NEW, "", "damaged"),
        (DTYPE_CATEGORICAL_NEW, "0;0;u64;", "damaged"),
    ];
    assert_downloads_refused(
        cases.map(|(key, text, cause)| (subject(Arc::new(column.clone()), &[(key, text)]), cause)),
    );
}

#[test]
fn more_categories_than_the_keys_can_number() {
    let names: Vec<_> = (0..300).map(|number| number.to_string()).collect();
    let column: DictionaryArray<Int16Type> = names.iter().map(String::as_str).collect();
    let batch = subject(Arc::new(column), &[(DTYPE_CATEGORICAL_NEW, "6;narrow0;u8;")]);
    assert_downloads_refused([(batch, "categories")]);
}
