//! Random schemas: every Arrow type, nested in any way, with metadata at every level.

use std::sync::Arc;

use arrow_schema::{
    DataType, Field, FieldRef, IntervalUnit, Schema, SchemaRef, TimeUnit, UnionFields, UnionMode,
};
use rand::Rng;
use rand::seq::{IndexedRandom, index};

use super::arrays::{MAX_LIST_LEN, MAX_MARGIN};
use super::seeds::Random;

const MAX_DEPTH: usize = 3;

pub(crate) const KEY_TYPES: [DataType; 8] = [
    DataType::Int8,
    DataType::Int16,
    DataType::Int32,
    DataType::Int64,
    DataType::UInt8,
    DataType::UInt16,
    DataType::UInt32,
    DataType::UInt64,
];

/// A schema whose columns can hold up to `rows` rows.
pub(crate) fn schema(random: &mut Random, rows: usize) -> SchemaRef {
    let fields: Vec<_> = (0..random.random_range(0..=6)).map(|_| field(random, rows)).collect();
    let schema = Schema::new(fields);
    Arc::new(match random.random() {
        true => schema.with_metadata([("origin", "généré"), ("", "")]),
        false => schema,
    })
}

/// A field whose column can hold up to `rows` rows.
pub(crate) fn field(random: &mut Random, rows: usize) -> FieldRef {
    let depth = random.random_range(0..=MAX_DEPTH);
    nested_field(random, depth, rows)
}

/// Every type that has no children.
pub(crate) fn leaf_types() -> Vec<DataType> {
    use DataType::*;
    use TimeUnit::*;
    let mut types = vec![
        Null,
        Boolean,
        Float16,
        Float32,
        Float64,
        Date32,
        Date64,
        Time32(Second),
        Time32(Millisecond),
        Time64(Microsecond),
        Time64(Nanosecond),
        Timestamp(Nanosecond, Some("America/New_York".into())),
        Timestamp(Second, Some("+05:45".into())),
        Interval(IntervalUnit::YearMonth),
        Interval(IntervalUnit::DayTime),
        Interval(IntervalUnit::MonthDayNano),
        Decimal32(3, 1),
        Decimal64(12, -2),
        Decimal128(5, 2),
        Decimal128(38, 10),
        Decimal256(50, 20),
    ];
    for unit in [Second, Millisecond, Microsecond, Nanosecond] {
        types.extend([Timestamp(unit, None), Duration(unit)]);
    }
    types.extend(KEY_TYPES);
    types.extend(byte_types());
    types
}

/// Every way to nest `inner` one level deeper.
pub(crate) fn containers_of(inner: &DataType) -> Vec<DataType> {
    let item = Arc::new(Field::new("item", inner.clone(), true));
    let flag = Arc::new(Field::new("flag", DataType::Boolean, true));
    let variants = UnionFields::try_new([127, 5], [item.clone(), flag.clone()]).unwrap();
    let mut types = vec![
        DataType::List(item.clone()),
        DataType::LargeList(item.clone()),
        DataType::ListView(item.clone()),
        DataType::LargeListView(item.clone()),
        DataType::FixedSizeList(item.clone(), 0),
        DataType::FixedSizeList(item.clone(), 3),
        DataType::Struct([flag, item.clone()].into()),
        map(DataType::Utf8, item.clone(), false),
        DataType::Union(variants.clone(), UnionMode::Sparse),
        DataType::Union(variants, UnionMode::Dense),
        dictionary(DataType::UInt8, inner.clone()),
    ];
    let run_ends = [DataType::Int16, DataType::Int32, DataType::Int64];
    types.extend(run_ends.map(|ends| run_end_encoded(ends, item.clone())));
    types
}

/// One type for each way that bytes can lie in a column without children.
pub(crate) fn leaf_layouts() -> Vec<DataType> {
    let fixed = [
        DataType::Null,
        DataType::Boolean,
        DataType::Int8,
        DataType::Float64,
        DataType::Decimal256(50, 20),
        DataType::Struct(Default::default()),
    ];
    fixed.into_iter().chain(byte_types()).collect()
}

/// Every leaf layout, and every container of strings.
pub(crate) fn layouts() -> Vec<DataType> {
    [leaf_layouts(), containers_of(&DataType::Utf8)].concat()
}

pub(crate) fn dictionary(key: DataType, values: DataType) -> DataType {
    DataType::Dictionary(Box::new(key), Box::new(values))
}

fn byte_types() -> [DataType; 9] {
    [
        DataType::Binary,
        DataType::LargeBinary,
        DataType::BinaryView,
        DataType::Utf8,
        DataType::LargeUtf8,
        DataType::Utf8View,
        DataType::FixedSizeBinary(0),
        DataType::FixedSizeBinary(3),
        DataType::FixedSizeBinary(67),
    ]
}

fn map(key: DataType, value: FieldRef, sorted: bool) -> DataType {
    let pair = DataType::Struct([Arc::new(Field::new("key", key, false)), value].into());
    DataType::Map(Arc::new(Field::new("entries", pair, false)), sorted)
}

fn run_end_encoded(ends: DataType, values: FieldRef) -> DataType {
    DataType::RunEndEncoded(Arc::new(Field::new("run_ends", ends, false)), values)
}

fn nested_field(random: &mut Random, depth: usize, rows: usize) -> FieldRef {
    let data_type = match depth {
        0 => leaf(random),
        _ => container(random, depth, rows + 2 * MAX_MARGIN),
    };
    let nullable = hides_nulls(&data_type) || random.random_bool(0.8);
    let name = *["a", "b", "item", "", "größe"].choose(random).unwrap();
    let field = Field::new(name, data_type, nullable).with_dict_is_ordered(random.random());
    Arc::new(match random.random_range(0..5) {
        0 => field.with_metadata([("unit", "µs")]),
        1 => field.with_metadata([
            ("ARROW:extension:name", "example.tagged"),
            ("ARROW:extension:metadata", r#"{"version":2}"#),
        ]),
        _ => field,
    })
}

/// Whether rows can be null without a validity bitmap to say so.
fn hides_nulls(data_type: &DataType) -> bool {
    match data_type {
        DataType::Null | DataType::Union(..) | DataType::RunEndEncoded(..) => true,
        DataType::Dictionary(_, values) => hides_nulls(values),
        _ => false,
    }
}

/// Half are drawn by layout, or the many primitive types would crowd out the hard cases.
fn leaf(random: &mut Random) -> DataType {
    let types = match random.random() {
        true => leaf_types(),
        false => leaf_layouts(),
    };
    types.choose(random).unwrap().clone()
}

fn container(random: &mut Random, depth: usize, rows: usize) -> DataType {
    let child = |random: &mut Random| {
        let depth = depth - random.random_range(1..=depth.min(2));
        nested_field(random, depth, rows * MAX_LIST_LEN + 2 * MAX_MARGIN)
    };
    match random.random_range(0..11) {
        0 => DataType::List(child(random)),
        1 => DataType::LargeList(child(random)),
        2 => DataType::ListView(child(random)),
        3 => DataType::LargeListView(child(random)),
        4 => DataType::FixedSizeList(child(random), random.random_range(0..=MAX_LIST_LEN as i32)),
        5 => DataType::Struct((0..random.random_range(0..=3)).map(|_| child(random)).collect()),
        6 => {
            let keys = [DataType::Utf8, DataType::Int32, DataType::BinaryView];
            let key = keys.choose(random).unwrap().clone();
            map(key, child(random), random.random())
        }
        kind @ (7 | 8) => {
            let count = random.random_range(1..=3);
            let ids = index::sample(random, 128, count).into_iter();
            let variants = ids.map(|id| (id as i8, child(random))).collect();
            DataType::Union(variants, [UnionMode::Sparse, UnionMode::Dense][kind - 7])
        }
        9 => {
            let key = KEY_TYPES.choose(random).unwrap().clone();
            dictionary(key, child(random).data_type().clone())
        }
        _ => {
            let widths = [DataType::Int16, DataType::Int32, DataType::Int64];
            let wide_enough = &widths[usize::from(rows > i16::MAX as usize)..];
            let ends = wide_enough.choose(random).unwrap().clone();
            run_end_encoded(ends, child(random))
        }
    }
}
