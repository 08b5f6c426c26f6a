//! Values that the `parquet` crate alone would change, and columns that cannot be read.

use parquet::basic::{Compression, Encoding};
use pinframe::arrow_array::cast::AsArray;
use pinframe::arrow_array::types::{Date32Type, TimestampMicrosecondType, TimestampNanosecondType};
use pinframe::arrow_array::{Array, ArrayRef};
use pinframe::arrow_schema::{DataType, TimeUnit};
use pinframe::{Error, FileFault, Remedy, Result};

use super::{Handmade, data_page, length_prefixed, read_with, run};

const MICROSECONDS_A_DAY: i64 = 86_400_000_000;
/// 0001-01-01 and 9999-12-31, in days since 1970.
const FAR_DAYS: [i32; 2] = [-719_162, 2_932_896];

fn int96(day: i32, nanoseconds: i64) -> Vec<u8> {
    [&nanoseconds.to_le_bytes()[..], &(day + 2_440_588).to_le_bytes()].concat()
}

fn plain(fields: &'static str, value: Vec<u8>) -> Handmade {
    Handmade::new(fields, 1, vec![data_page(1, Encoding::PLAIN, value)])
}

fn one_time(day: i32, nanoseconds: i64) -> Handmade {
    plain("required int96 x;", int96(day, nanoseconds))
}

fn column(file: Handmade, nanoseconds: bool) -> Result<ArrayRef> {
    let batches = read_with(&file.bytes(), |loader| loader.int96_nanoseconds(nanoseconds))?;
    Ok(batches[0].column(0).clone())
}

/// Gives the remedy.
#[track_caller]
fn assert_unsupported<T>(outcome: Result<T>, words: &str) -> Option<Remedy> {
    match outcome.err().unwrap() {
        Error::BadFile { fault: FileFault::Unsupported, reason, remedy, .. } => {
            assert!(reason.contains(words), "{reason}");
            remedy
        }
        other => panic!("{other}"),
    }
}

#[test]
fn far_int96_times_load_in_microseconds_and_not_in_nanoseconds() {
    for day in FAR_DAYS {
        let times = column(one_time(day, 7000), false).unwrap();
        assert_eq!(times.data_type(), &DataType::Timestamp(TimeUnit::Microsecond, None));
        let time = times.as_primitive::<TimestampMicrosecondType>().value(0);
        assert_eq!(time, i64::from(day) * MICROSECONDS_A_DAY + 7);
        assert_eq!(assert_unsupported(column(one_time(day, 7000), true), "2262"), None);
    }
    assert_unsupported(column(one_time(2_000_000_000, 0), false), "too far");
}

#[test]
fn a_fine_int96_time_needs_nanoseconds() {
    let remedy = assert_unsupported(column(one_time(-1, 1), false), "finer");
    assert_eq!(remedy, Some(Remedy::Int96Nanoseconds));
    let times = column(one_time(-1, 1), true).unwrap();
    let time = times.as_primitive::<TimestampNanosecondType>().value(0);
    assert_eq!(time, 1 - 1000 * MICROSECONDS_A_DAY);
}

#[test]
fn the_unit_of_an_arrow_schema_neither_cuts_nor_wraps_an_int96_time() {
    let in_unit = |file: Handmade, unit| file.with_arrow_type(DataType::Timestamp(unit, None));
    assert_unsupported(column(in_unit(one_time(0, 1000), TimeUnit::Second), false), "finer");
    let far = in_unit(one_time(FAR_DAYS[1], 0), TimeUnit::Nanosecond);
    assert_unsupported(column(far, false), "2262");
}

#[test]
fn the_empty_slot_under_a_null_struct_is_no_far_time() {
    let page = [length_prefixed(&[run(0, 1), run(1, 1)].concat()), int96(0, 5)].concat();
    let pages = vec![data_page(2, Encoding::PLAIN, page)];
    let records = column(Handmade::new("optional group x { required int96 t; }", 2, pages), true);
    let records = records.unwrap();
    assert!(records.is_null(0));
    assert_eq!(records.as_struct().column(0).as_primitive::<TimestampNanosecondType>().value(1), 5);
}

#[test]
fn the_version_of_spark_tells_its_calendar() {
    // The Julian 1 January 1400 is the Gregorian 9 January.
    const GREGORIAN_1400: i32 = -208_188;
    let by = |file: Handmade, version| file.with_metadata("org.apache.spark.version", version);
    for (version, expected) in [("2.4.8", GREGORIAN_1400), ("3.0.0", GREGORIAN_1400 + 8)] {
        let file = plain("required int32 x (DATE);", (GREGORIAN_1400 + 8).to_le_bytes().into());
        let dates = column(by(file, version), false).unwrap();
        assert_eq!(dates.as_primitive::<Date32Type>().value(0), expected);
    }
    assert_unsupported(column(by(one_time(GREGORIAN_1400, 0), "3.0.3"), false), "legacy calendar");
    assert!(column(by(one_time(-25_567, 0), "3.0.3"), false).is_ok());
    assert!(column(by(one_time(GREGORIAN_1400, 0), "3.1.0"), false).is_ok());
}

#[test]
fn a_type_that_arrow_lacks_matters_only_if_it_is_chosen() {
    let fields = "required binary wide (DECIMAL(300, 0)); required binary x (STRING);";
    let bytes = plain(fields, length_prefixed(b"a")).bytes();
    assert_unsupported(read_with(&bytes, |loader| loader), "\"wide\"");
    let batches = read_with(&bytes, |loader| loader.columns(["x"])).unwrap();
    assert_eq!(batches[0].column(0).as_string::<i32>().value(0), "a");
}

#[test]
fn lzo_is_refused_by_its_name() {
    let file = Handmade { codec: Compression::LZO, ..plain("required int32 x;", vec![0; 4]) };
    assert_unsupported(column(file, false), "LZO");
}
