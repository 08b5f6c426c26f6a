//! Arrow goes up and Polars comes down, with the same values in Polars' layouts and units.

use std::sync::Arc;

use arrow_array::types::Int8Type;
use arrow_array::*;
use arrow_buffer::{Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::{DataType as Arrow, Field, SchemaRef, TimeUnit as ArrowUnit};
use pinframe::{Device, DeviceTable, Error};
use polars::prelude::{
    BooleanChunked, Categories, DataType, NamedFrom, Series, TimeUnit, TimeZone,
};
use rand::Rng;

use crate::support::frames::frame_of;
use crate::support::seeds::{Random, for_each_seed, on_failure, seeded};
use crate::support::values::*;
use crate::support::{arrays, dtypes, on_each_device, on_standard_device, schemas, subject};

#[test]
fn every_arrow_type_converts_or_is_refused() {
    let mut leaves = schemas::leaf_types();
    leaves.extend([Arrow::Decimal64(12, 2), Arrow::Decimal256(38, 5)]);
    leaves.extend(schemas::KEY_TYPES.map(|keys| schemas::dictionary(keys, Arrow::LargeUtf8)));
    on_standard_device(|device| {
        let random = &mut seeded(0);
        for leaf in &leaves {
            for data_type in schemas::containers_of(leaf).iter().chain([leaf]) {
                let schema = subject(new_empty_array(data_type), &[]).schema();
                check(device, &[11, 0, 20].map(|rows| batch(random, &schema, rows)));
            }
        }
    });
}

#[test]
fn random_arrow_columns_convert_or_are_refused() {
    on_each_device(|device| {
        for_each_seed(250, |random| {
            let schema = Arc::new(arrow_schema::Schema::new(vec![schemas::field(random, 100)]));
            let lens: Vec<_> =
                (0..random.random_range(1..=3)).map(|_| arrays::row_count(random, 100)).collect();
            check(
                device,
                &lens.iter().map(|&rows| batch(random, &schema, rows)).collect::<Vec<_>>(),
            );
        });
    });
}

#[test]
fn long_columns_get_their_views_on_the_device() {
    on_standard_device(|device| {
        let random = &mut seeded(0);
        for data_type in [Arrow::Utf8, Arrow::LargeUtf8, Arrow::Binary, Arrow::LargeBinary] {
            let schema = subject(new_empty_array(&data_type), &[]).schema();
            check(device, &[11, 0, 70_000].map(|rows| batch(random, &schema, rows)));
        }
    });
}

/// The batches have one column.
fn check(device: &Device, batches: &[RecordBatch]) {
    let field = batches[0].schema_ref().field(0);
    let _note = on_failure(format!("with {}", field.data_type()));
    match device.download_polars(&device.upload(batches).unwrap()) {
        Ok(frame) => {
            assert!(polars_takes(field));
            assert_same_table(&frame, batches);
            let series = frame.columns()[0].as_materialized_series();
            let mask: BooleanChunked = (0..series.len()).map(|row| row % 2 == 0).collect();
            let expected: Vec<_> = of_series(series).into_iter().step_by(2).collect();
            assert_same_values(&of_series(&series.rechunk().filter(&mask).unwrap()), &expected);
            let again = device.download(&device.upload_polars_merged(&frame).unwrap()).unwrap();
            assert_same_table(&frame, &[again]);
        }
        Err(Error::CannotConvert { column, reason, .. }) => {
            assert!(!polars_takes(field), "{reason}");
            assert_eq!(&column, field.name());
        }
        Err(error) => panic!("{error}"),
    }
}

fn polars_takes(field: &arrow_schema::Field) -> bool {
    field.extension_type_name().is_none() && polars_holds(field.data_type())
}

fn polars_holds(data_type: &Arrow) -> bool {
    match data_type {
        Arrow::Union(..) | Arrow::Interval(_) => false,
        Arrow::Decimal64(_, ..0) | Arrow::Decimal256(39.., _) => false,
        // Polars takes an offset only in whole hours.
        Arrow::Timestamp(_, Some(zone)) => !zone.ends_with(":45"),
        Arrow::List(child)
        | Arrow::LargeList(child)
        | Arrow::ListView(child)
        | Arrow::LargeListView(child)
        | Arrow::FixedSizeList(child, _)
        | Arrow::Map(child, _)
        | Arrow::RunEndEncoded(_, child) => polars_takes(child),
        Arrow::Dictionary(_, values) => polars_holds(values),
        Arrow::Struct(fields) => fields.iter().enumerate().all(|(index, field)| {
            fields.find(field.name()).unwrap().0 == index && polars_takes(field)
        }),
        _ => true,
    }
}

fn batch(random: &mut Random, schema: &SchemaRef, rows: usize) -> RecordBatch {
    let column = arrays::column(random, schema.field(0), rows).to_data();
    RecordBatch::try_new(schema.clone(), vec![make_array(within_range(random, column))]).unwrap()
}

/// Replaces the random bits of valid rows where Polars has a narrower range.
fn within_range(random: &mut Random, data: ArrayData) -> ArrayData {
    let range = match *data.data_type() {
        Arrow::Time32(unit) | Arrow::Time64(unit) => 0..NANOSECONDS_A_DAY / nanoseconds_in(unit),
        Arrow::Timestamp(ArrowUnit::Second, _)
        | Arrow::Duration(ArrowUnit::Second)
        | Arrow::Decimal256(..) => -(1 << 53)..1 << 53,
        _ => {
            let children = data.child_data().iter().map(|c| within_range(random, c.clone()));
            let children = children.collect();
            return data.into_builder().child_data(children).build().unwrap();
        }
    };
    let width = data.data_type().primitive_width().unwrap();
    let mut bytes = data.buffers()[0].to_vec();
    for row in (0..data.len()).filter(|&row| data.is_valid(row)) {
        let value = arrow_buffer::i256::from_i128(random.random_range(range.clone()));
        bytes[row * width..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
    }
    data.into_builder().buffers(vec![Buffer::from_slice_ref(bytes)]).build().unwrap()
}

#[test]
fn types_that_polars_lacks_become_their_nearest_dtype() {
    let item = Arc::new(Field::new("item", Arrow::Utf8, true));
    let paris = TimeZone::opt_try_new(Some("Europe/Paris")).unwrap();
    let cases = [
        (Arrow::LargeUtf8, DataType::String),
        (Arrow::LargeBinary, DataType::Binary),
        (Arrow::FixedSizeBinary(16), DataType::Binary),
        (Arrow::Date64, DataType::Datetime(TimeUnit::Milliseconds, None)),
        (Arrow::Time32(ArrowUnit::Second), DataType::Time),
        (Arrow::Duration(ArrowUnit::Second), DataType::Duration(TimeUnit::Milliseconds)),
        (
            Arrow::Timestamp(ArrowUnit::Second, Some("Europe/Paris".into())),
            DataType::Datetime(TimeUnit::Milliseconds, paris),
        ),
        (Arrow::Decimal32(7, 2), DataType::Decimal(7, 2)),
        (Arrow::ListView(item), DataType::List(DataType::String.into())),
        (schemas::dictionary(Arrow::Int8, Arrow::Float32), DataType::Float32),
        (
            schemas::dictionary(Arrow::Int8, Arrow::Utf8),
            DataType::from_categories(Categories::global()),
        ),
    ];
    on_standard_device(|device| {
        for (data_type, dtype) in cases {
            let resident = device.upload(&new_null_array(&data_type, 3)).unwrap();
            let series = device.download_polars(&resident).unwrap();
            assert_eq!((series.dtype(), series.null_count()), (&dtype, 3));
        }
    });
}

#[test]
fn the_fields_of_a_null_struct_become_null() {
    let fields = vec![Field::new("n", Arrow::Int32, false)];
    let numbers = Arc::new(Int32Array::from(vec![1, 2, 3]));
    let nulls = NullBuffer::from(vec![true, false, true]);
    let records: ArrayRef = Arc::new(StructArray::new(fields.into(), vec![numbers], Some(nulls)));
    on_standard_device(|device| {
        let series = device.download_polars(&device.upload(&records).unwrap()).unwrap();
        let field = series.struct_().unwrap().field_by_name("n").unwrap();
        assert_same_series(&field, &Series::new("n".into(), [Some(1), None, Some(3)]));
    });
}

#[test]
fn arrow_batches_beside_polars_batches_get_their_own_keys_translated() {
    let dtype = dtypes::enumeration(["low", "high"]);
    let enumerated = |levels: &[&str]| Series::new("level".into(), levels).cast(&dtype).unwrap();
    on_standard_device(|device| {
        let native = device.upload_polars_merged(&frame_of(enumerated(&["low"]))).unwrap();
        let schema = native.schema().clone();
        let reversed = Arc::new(StringViewArray::from(vec!["high", "low"]));
        let column = Arc::new(DictionaryArray::new(UInt8Array::from(vec![0, 1]), reversed));
        let foreign = device.upload(&RecordBatch::try_new(schema.clone(), vec![column]).unwrap());
        let table = DeviceTable::try_new(schema, vec![foreign.unwrap(), native]).unwrap();
        let expected = frame_of(enumerated(&["high", "low", "low"]));
        assert_same_frame(&device.download_polars(&table).unwrap(), &expected);
    });
}

#[test]
fn batches_may_share_a_dictionary_or_bring_their_own() {
    let shared: DictionaryArray<Int8Type> = ["x", "y", "z", "x"].into_iter().collect();
    let values = Arc::new(StringArray::from(vec![Some("z"), None, Some("z")]));
    let own = DictionaryArray::new(Int8Array::from(vec![Some(2), Some(1), None, Some(0)]), values);
    let columns = [shared.slice(0, 2), shared.slice(2, 2), own, shared];
    on_each_device(|device| check(device, &columns.clone().map(|c| subject(Arc::new(c), &[]))));
}
