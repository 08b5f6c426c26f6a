//! The rule as a table of cases. Types are spelled as Arrow prints them.

use std::sync::Arc;

use arrow_schema::extension::{EXTENSION_TYPE_METADATA_KEY, EXTENSION_TYPE_NAME_KEY};

use super::*;

const CONFLICT: &str = "";

/// Two types, in either order, and the one that holds both.
const CASES: &[(&str, &str, &str)] = &[
    ("Null", "Utf8", "Utf8"),
    ("Null", "Struct(\"a\": non-null Int8)", "Struct(\"a\": non-null Int8)"),
    // Numbers.
    ("Int32", "Int64", "Int64"),
    ("UInt8", "UInt32", "UInt32"),
    ("UInt8", "Int8", "Int16"),
    ("UInt8", "Int32", "Int32"),
    ("UInt32", "Int16", "Int64"),
    ("UInt64", "Int8", "Int64"),
    ("Float16", "Float32", "Float32"),
    ("Float32", "Float64", "Float64"),
    ("Int8", "Float32", "Float64"),
    ("UInt64", "Float64", "Float64"),
    ("Decimal128(9, 2)", "Decimal128(5, 4)", "Decimal128(11, 4)"),
    ("Decimal32(9, 2)", "Decimal32(9, 3)", "Decimal64(10, 3)"),
    ("Decimal32(4, 2)", "Decimal128(4, 2)", "Decimal128(4, 2)"),
    ("Decimal128(38, 2)", "Decimal128(38, 4)", "Decimal256(40, 4)"),
    ("Decimal128(10, 2)", "Int64", "Decimal128(21, 2)"),
    ("Decimal256(76, 0)", "Decimal32(2, 1)", CONFLICT),
    ("Decimal128(10, 2)", "Float64", CONFLICT),
    ("Boolean", "Int8", CONFLICT),
    ("Utf8", "Int64", CONFLICT),
    // Text and bytes.
    ("Utf8", "LargeUtf8", "LargeUtf8"),
    ("LargeUtf8", "Utf8View", "Utf8View"),
    ("Binary", "BinaryView", "BinaryView"),
    ("FixedSizeBinary(4)", "FixedSizeBinary(8)", "Binary"),
    ("FixedSizeBinary(4)", "LargeBinary", "LargeBinary"),
    ("FixedSizeBinary(4)", "BinaryView", "BinaryView"),
    ("Utf8", "Binary", CONFLICT),
    // Times.
    ("Timestamp(ms)", "Timestamp(ns)", "Timestamp(ns)"),
    (
        "Timestamp(s, \"Asia/Tokyo\")",
        "Timestamp(µs, \"Asia/Tokyo\")",
        "Timestamp(µs, \"Asia/Tokyo\")",
    ),
    ("Timestamp(s, \"+00:00\")", "Timestamp(s, \"Etc/UTC\")", "Timestamp(s, \"UTC\")"),
    ("Timestamp(s, \"Asia/Tokyo\")", "Timestamp(ms, \"UTC\")", "Timestamp(ms, \"UTC\")"),
    ("Timestamp(s)", "Timestamp(s, \"UTC\")", CONFLICT),
    ("Date32", "Date64", "Date64"),
    ("Date32", "Timestamp(s)", "Timestamp(s)"),
    ("Date64", "Timestamp(s)", "Timestamp(ms)"),
    ("Date32", "Timestamp(s, \"UTC\")", CONFLICT),
    ("Time32(s)", "Time32(ms)", "Time32(ms)"),
    ("Time32(ms)", "Time64(ns)", "Time64(ns)"),
    ("Duration(s)", "Duration(µs)", "Duration(µs)"),
    ("Interval(YearMonth)", "Interval(DayTime)", "Interval(MonthDayNano)"),
    ("Duration(s)", "Timestamp(s)", CONFLICT),
    ("Date32", "Int32", CONFLICT),
    // Encodings.
    ("Dictionary(Int8, Utf8)", "Dictionary(UInt32, Utf8View)", "Dictionary(Int64, Utf8View)"),
    ("Dictionary(Int8, Utf8)", "LargeUtf8", "LargeUtf8"),
    ("Dictionary(Int8, Int32)", "Float32", "Float64"),
    ("Dictionary(Int8, Null)", "Dictionary(Int8, Utf8)", "Dictionary(Int8, Utf8)"),
    ("Dictionary(Int8, Null)", "Utf8", "Utf8"),
    ("Dictionary(Int8, Utf8)", "Int8", CONFLICT),
    // Nested types.
    ("List(Int32)", "LargeList(Int64)", "LargeList(Int64)"),
    ("List(non-null Int32)", "List(Int32)", "List(Int32)"),
    ("List(Null)", "List(Utf8)", "List(Utf8)"),
    ("List(Utf8)", "ListView(Dictionary(Int8, Utf8))", "List(Utf8)"),
    ("FixedSizeList(2 x Float32)", "FixedSizeList(2 x Float64)", "FixedSizeList(2 x Float64)"),
    ("FixedSizeList(2 x Int8)", "FixedSizeList(3 x Int8)", "List(Int8)"),
    ("FixedSizeList(2 x Int8)", "LargeList(Int8)", "LargeList(Int8)"),
    ("List(List(Int8))", "List(LargeList(Int16))", "List(LargeList(Int16))"),
    ("List(Int8)", "Int8", CONFLICT),
    ("List(Int8)", "List(Utf8)", CONFLICT),
    (
        "Struct(\"a\": non-null Int8)",
        "Struct(\"a\": non-null Int16, \"b\": non-null Utf8)",
        "Struct(\"a\": non-null Int16, \"b\": Utf8)",
    ),
    ("Struct(\"a\": Int8)", "Struct(\"a\": Utf8)", CONFLICT),
    ("Struct(\"a\": Int8)", "List(Int8)", CONFLICT),
];

fn field(data_type: &str) -> Field {
    Field::new("x", data_type.parse().unwrap(), true)
}

fn header(field: &Field) -> ColumnHeader {
    ColumnHeader {
        field: Arc::new(field.clone()),
        has_only_nulls: false,
        dictionaries: Vec::new(),
        page_bytes: None,
    }
}

fn of_headers(headers: impl IntoIterator<Item = ColumnHeader>) -> Result<Field, Conflict> {
    let mut schema = CommonSchema::default();
    for header in headers {
        schema.add_file(vec![header]);
    }
    schema.field(&("x".into(), 0)).map(Option::unwrap)
}

fn common(fields: &[&Field]) -> Option<Field> {
    of_headers(fields.iter().map(|field| header(field))).ok()
}

#[test]
fn two_types_widen_to_one_that_holds_both() {
    for &(one, other, expected) in CASES {
        let one = field(one);
        let other = field(other);
        let expected = (expected != CONFLICT).then(|| field(expected));
        assert_eq!(common(&[&one, &other]), expected, "{one} and {other}");
        assert_eq!(common(&[&other, &one]), expected, "{other} and {one}");
        for same in [one, other] {
            assert_eq!(common(&[&same, &same]), Some(same));
        }
    }
}

#[test]
fn names_inside_lists_and_maps_and_the_order_of_members_do_not_matter() {
    let pair = |key: &str, value: &str, numbers: &str| {
        vec![Field::new(key, DataType::Utf8, false), field(numbers).with_name(value)]
    };
    let map = |entries: &str, pair: Vec<Field>| {
        let entries = Field::new_struct(entries, pair, false);
        Field::new("x", DataType::Map(entries.into(), false), true)
    };
    let list = |item: Field| Field::new_list("x", item, true);
    let entries = |numbers| Field::new_struct("item", pair("key", "value", numbers), true);
    let with_id = |field: Field, id| field.with_metadata([("PARQUET:field_id", id)]);
    let cases = [
        (
            list(with_id(field("Int8"), "1")),
            list(with_id(field("Int8").with_name("element"), "2")),
            list(field("Int8")),
        ),
        (
            map("key_value", pair("key", "value", "Int8")),
            map("entries", pair("keys", "values", "Int16")),
            map("key_value", pair("key", "value", "Int16")),
        ),
        (
            list(entries("Int8")),
            map("entries", pair("keys", "values", "Int16")),
            list(entries("Int16")),
        ),
        (
            field("Struct(\"a\": Int8, \"b\": Utf8)"),
            field("Struct(\"c\": Int8, \"b\": Utf8, \"a\": Int8)"),
            field("Struct(\"a\": Int8, \"b\": Utf8, \"c\": Int8)"),
        ),
    ];
    for (one, other, expected) in cases {
        assert_eq!(common(&[&one, &other]), Some(expected));
    }
}

#[test]
fn an_extension_type_stays_if_all_have_it_and_is_never_taken_for_other_values() {
    let extension = |storage: &str, name: &str, parameters: &str| {
        field(storage).with_metadata([
            (EXTENSION_TYPE_NAME_KEY, name),
            (EXTENSION_TYPE_METADATA_KEY, parameters),
        ])
    };
    let tensor =
        |parameters| extension("FixedSizeList(6 x Int8)", "arrow.fixed_shape_tensor", parameters);
    let json = |storage, parameters| extension(storage, "arrow.json", parameters);
    let period = |freq| extension("Int64", "pandas.period", freq);
    let shaped = tensor("{\"shape\":[2,3]}");
    let cases = [
        (json("Utf8", ""), json("LargeUtf8", "{}"), Some(json("LargeUtf8", ""))),
        (json("Utf8", ""), field("Utf8"), Some(field("Utf8"))),
        (
            shaped.clone(),
            tensor("{\"permutation\": [0, 1], \"shape\": [2, 3]}"),
            Some(shaped.clone()),
        ),
        (shaped.clone(), tensor("{\"permutation\":[1,0],\"shape\":[2,3]}"), None),
        (shaped, tensor("{\"shape\":[3,2]}"), None),
        (period("{\"freq\": \"M\"}"), field("Null"), Some(period("{\"freq\": \"M\"}"))),
        (period("{\"freq\": \"M\"}"), period("{\"freq\": \"D\"}"), None),
        (period("{\"freq\": \"M\"}"), field("Int64"), None),
    ];
    for (one, other, expected) in cases {
        assert_eq!(common(&[&one, &other]), expected, "{one} and {other}");
    }
}

#[test]
fn times_of_an_unknown_zone_take_that_of_the_others() {
    let unknown = field("Timestamp(µs)").with_metadata([(ZONE_UNKNOWN, "")]);
    let local = field("Timestamp(µs)");
    let zoned = field("Timestamp(µs, \"UTC\")");
    assert_eq!(common(&[&unknown, &unknown]), Some(local.clone()));
    assert_eq!(common(&[&unknown, &unknown, &zoned, &unknown]), Some(zoned.clone()));
    assert_eq!(common(&[&unknown, &local, &zoned]), None);
}

#[test]
fn an_enum_takes_the_categories_that_include_all_others() {
    let of = |categories: &str| {
        field("Dictionary(UInt8, Utf8)")
            .with_dict_is_ordered(true)
            .with_metadata([("_PL_ENUM_VALUES2", categories)])
    };
    let longer = common(&[&of("3;low4;high"), &of("3;low3;m;d4;high"), &of("3;low")]).unwrap();
    assert_eq!(categories_of(&longer), Some(vec!["low", "m;d", "high"]));
    assert_eq!(longer.dict_is_ordered(), Some(true));
    let contrary = common(&[&of("1;a1;b"), &of("1;b1;a")]).unwrap();
    assert_eq!((contrary.dict_is_ordered(), contrary.metadata().len()), (Some(false), 0));
}

#[test]
fn keys_widen_for_all_the_dictionaries_that_differ() {
    let keys_for = |sizes: &[(u64, usize)]| {
        let headers = sizes.iter().map(|&(fingerprint, len)| ColumnHeader {
            dictionaries: vec![DictionarySize { fingerprint, len }],
            ..header(&field("List(Dictionary(Int8, Utf8))"))
        });
        of_headers(headers).unwrap()
    };
    assert_eq!(keys_for(&[(1, 100), (1, 100), (2, 28)]), field("List(Dictionary(Int8, Utf8))"));
    assert_eq!(keys_for(&[(1, 100), (2, 29)]), field("List(Dictionary(Int16, Utf8))"));
    assert_eq!(keys_for(&[(1, 32_769)]), field("List(Dictionary(Int32, Utf8))"));
}

#[test]
fn the_type_of_a_column_without_values_counts_only_if_no_file_has_any() {
    let empty = |data_type| ColumnHeader { has_only_nulls: true, ..header(&field(data_type)) };
    let text = header(&field("Utf8").with_nullable(false));
    assert_eq!(of_headers([empty("Float64"), text, empty("Int32")]).unwrap(), field("Utf8"));
    assert_eq!(of_headers([empty("Null"), empty("Int32"), empty("Utf8")]).unwrap(), field("Int32"));
}

#[test]
fn a_column_that_loses_its_encoding_may_have_nulls() {
    let [encoded, plain] =
        ["Dictionary(Int8, Int64)", "Int64"].map(|it| field(it).with_nullable(false));
    assert_eq!(common(&[&encoded, &plain]), Some(field("Int64")));
    assert_eq!(common(&[&encoded, &encoded]), Some(encoded));
}

#[test]
fn a_conflict_names_two_files_that_really_have_its_types() {
    let types = ["Null", "UInt8", "Int8", "Utf8", "Boolean"];
    let Conflict(one, other) = of_headers(types.map(|it| header(&field(it)))).unwrap_err();
    assert_eq!((one.file, one.field.data_type()), (1, &DataType::UInt8));
    assert_eq!((other.file, other.field.data_type()), (3, &DataType::Utf8));
}

#[test]
fn columns_are_matched_by_name_and_are_nullable_where_a_file_lacks_them() {
    let mut schema = CommonSchema::default();
    for names in [["a", "b", "a"], ["c", "b", "a"]] {
        schema.add_file(names.map(|name| header(&Field::new(name, DataType::Int8, false))).into());
    }
    let describe =
        |key: &ColumnKey| (key.0.clone(), schema.field(key).unwrap().unwrap().is_nullable());
    let expected =
        [("a", false), ("b", false), ("a", true), ("c", true)].map(|it| (it.0.into(), it.1));
    assert_eq!(schema.keys().map(describe).collect::<Vec<_>>(), expected);
}
