//! The tests of `roundtrip --via polars`.

use std::collections::HashMap;
use std::sync::Arc;

use pinframe::arrow_array::cast::AsArray;
use pinframe::arrow_array::types::{Float64Type, Int32Type, UInt32Type};
use pinframe::arrow_array::{
    Array, ArrayRef, Decimal128Array, Decimal256Array, Int8DictionaryArray, Int32Array,
    IntervalYearMonthArray, NullArray, RecordBatch, RecordBatchOptions, RunArray, StringViewArray,
    StructArray, UnionArray,
};
use pinframe::arrow_buffer::i256;
use pinframe::arrow_schema::{DataType, Field, Schema, TimeUnit};

use crate::command::{Outcome, ran_on_gpu, repository, roundtrip};
use crate::files::{Scratch, Table};

const VIA_POLARS: [&str; 2] = ["--via", "polars"];

fn table_of(column: ArrayRef) -> Table {
    Table::of_chunks(Field::new("x", column.data_type().clone(), true), [column])
}

/// Returns the table that `--output` holds after a round trip.
fn returned(table: &Table) -> Table {
    let scratch = Scratch::new();
    let (file, output) = (scratch.file("in", table.as_stream(None)), scratch.path("out.arrow"));
    let (_, stderr) = roundtrip(file).args(VIA_POLARS).arg("--output").arg(&output).exits_with(0);
    assert_eq!(stderr, "");
    Table::read_file(&output)
}

#[test]
fn the_flights_come_back_in_polars_layouts() {
    let scratch = Scratch::new();
    let output = scratch.path("flights.arrow");
    let flights = repository().join("datasets/flights.parquet");
    let report = roundtrip(flights).args(VIA_POLARS).arg("--output").arg(&output).json();
    ran_on_gpu(&report);
    assert_eq!([&report["rows"], &report["columns"]], [336_776, 19]);

    let batch = Table::read_file(&output).whole();
    assert_eq!([batch["dep_time"].null_count(), batch["tailnum"].null_count()], [8255, 2512]);
    assert_eq!(batch["tailnum"].as_string_view().value(0), "N14228");
    let zoned = DataType::Timestamp(TimeUnit::Millisecond, Some("America/New_York".into()));
    assert_eq!(batch["time_hour"].data_type(), &zoned);
}

#[test]
fn the_report_names_the_route() {
    let scratch = Scratch::new();
    for bytes in Table::sample().in_each_format() {
        assert_eq!(roundtrip(scratch.file("in", bytes)).args(VIA_POLARS).json()["via"], "polars");
    }
    assert_eq!(roundtrip(scratch.path("in")).json()["via"], "arrow");
    let text = roundtrip(scratch.path("in")).args(VIA_POLARS).text();
    assert!(text.contains("Polars frame") && !text.contains("bit for bit"), "{text}");
}

#[test]
fn batches_stay_apart_and_nans_keep_their_payloads() {
    let floats = |table: Table| -> Vec<_> {
        let filled = table.batches.iter().filter(|batch| batch.num_rows() > 0);
        filled.map(|batch| batch["nan"].as_primitive::<Float64Type>().to_data()).collect()
    };
    assert_eq!(floats(returned(&Table::sample())), floats(Table::sample()));
}

#[test]
fn differing_dictionaries_become_one_categorical() {
    let rows = [[Some("b"), None, Some("a")], [Some("c"), Some("c"), Some("b")]];
    let chunks = rows.map(|rows| Arc::new(Int8DictionaryArray::from_iter(rows)) as ArrayRef);
    let field = Field::new("x", chunks[0].data_type().clone(), true);
    let batches = returned(&Table::of_chunks(field, chunks)).batches;
    let found = batches.iter().flat_map(|batch| {
        let column = batch["x"].as_dictionary::<UInt32Type>();
        column.downcast_dict::<StringViewArray>().unwrap()
    });
    assert_eq!(found.collect::<Vec<_>>(), rows.concat());
}

#[test]
fn a_null_column_is_written() {
    let table = returned(&table_of(Arc::new(NullArray::new(3))));
    assert_eq!(table.batches[0]["x"].to_data(), NullArray::new(3).to_data());
}

#[test]
fn an_extension_type_travels_as_its_storage() {
    let metadata = HashMap::from([("ARROW:extension:name".to_owned(), "test.unit".to_owned())]);
    let member = Field::new("member", DataType::Int32, true).with_metadata(metadata);
    let values: ArrayRef = Arc::new(Int32Array::from(vec![4, 5]));
    let table = table_of(Arc::new(StructArray::from(vec![(Arc::new(member), values.clone())])));
    assert_eq!(returned(&table).batches[0]["x"].as_struct().columns(), [values]);
}

#[test]
fn a_table_may_lack_batches_or_columns() {
    let no_batches = Table { batches: Vec::new(), ..Table::sample() };
    assert_eq!(returned(&no_batches).schema.fields().len(), 4);

    let schema = Arc::new(Schema::empty());
    let options = RecordBatchOptions::new().with_row_count(Some(5));
    let batch = RecordBatch::try_new_with_options(schema.clone(), Vec::new(), &options).unwrap();
    assert_eq!(returned(&Table { schema, batches: vec![batch] }).batches[0].num_rows(), 5);
}

#[test]
fn what_polars_cannot_hold_gets_one_line_with_the_column() {
    let ints = Arc::new(Int32Array::from(vec![1, 2]));
    let members = [(0, Arc::new(Field::new("a", DataType::Int32, true)))].into_iter().collect();
    let union = UnionArray::try_new(members, vec![0, 0].into(), None, vec![ints.clone()]).unwrap();
    let columns: [ArrayRef; 6] = [
        Arc::new(union.clone()),
        Arc::new(StructArray::try_from(vec![("a", Arc::new(union) as ArrayRef)]).unwrap()),
        Arc::new(RunArray::<Int32Type>::try_new(&ints, &*ints).unwrap()),
        Arc::new(IntervalYearMonthArray::from(vec![1])),
        // Polars panics on this one.
        Arc::new(Decimal256Array::from(vec![i256::ONE])),
        Arc::new(Decimal128Array::from(vec![1]).with_precision_and_scale(5, -2).unwrap()),
    ];
    let twins = RecordBatch::try_from_iter([("x", ints.clone() as ArrayRef), ("x", ints)]).unwrap();
    let twins = Table { schema: twins.schema(), batches: vec![twins] };

    let scratch = Scratch::new();
    for table in columns.map(table_of).iter().chain([&twins]) {
        let file = scratch.file("in", table.as_stream(None));
        let mut command = roundtrip(&file);
        command.args(VIA_POLARS).arg("--output").arg(scratch.path("out"));
        command.fails_on(&file, "Polars cannot hold column \"x\": ");
        assert_eq!(scratch.names(), ["in"]);
    }
}

#[test]
fn more_rows_than_polars_can_index_are_refused() {
    let (scratch, chunk) = (Scratch::new(), Arc::new(NullArray::new(1 << 30)) as ArrayRef);
    let table = Table::of_chunks(Field::new("x", DataType::Null, true), vec![chunk; 4]);
    let file = scratch.file("in", table.as_stream(None));
    roundtrip(&file).args(VIA_POLARS).fails_on(&file, "Polars cannot hold 4294967296 rows");
}
