//! Questions in Rust, against plain loops. The Python package's tests compare expressions with Polars.

use std::sync::Arc;
use std::thread;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int8Type, Int32Type, Int64Type};
use arrow_array::{Array, DictionaryArray, Int64Array, RecordBatch, StringArray};
use arrow_schema::DataType;
use pinframe::testing::{Call, Fault};
use pinframe::{
    Device, Error, Expr, GrowingTable, MAX_EXPRESSION_SIZE, Query, Scalar, col, len, lit, when,
};
use rand::Rng;

use crate::support::inputs::{shared, split};
use crate::support::rig::{standard, with_device};
use crate::support::seeds::seeded;
use crate::support::{KIB, MIB, on_standard_device};

fn numbers(values: impl IntoIterator<Item: Into<Option<i64>>>) -> RecordBatch {
    let column = Int64Array::from_iter(values.into_iter().map(Into::into));
    RecordBatch::try_from_iter_with_nullable([("x", shared(column), true)]).unwrap()
}

fn values_of(device: &Device, query: &Query, expression: &Expr) -> Vec<Option<i64>> {
    let column = device.download(&query.evaluate(expression).unwrap()).unwrap();
    column.as_primitive::<Int64Type>().iter().collect()
}

#[test]
fn slices_of_many_batches_answer_as_a_loop_does() {
    let mut random = seeded(0);
    let all: Vec<_> = (0..20_000)
        .map(|_| random.random_bool(0.9).then(|| random.random_range(-50..50)))
        .collect();
    on_standard_device(|device| {
        let table = device
            .upload(&split(&numbers(all.clone()), &[3, 0, 255, 257, 31, 9000, 10_454]))
            .unwrap();
        let (query, rows) = (Query::new(device, table.slice(1, 19_990).unwrap()), &all[1..19_991]);
        let choice = when(col("x").gt(10)).then(col("x") * 3 - 1).when(col("x").is_null()).then(0);
        let expected = rows.iter().map(|x| x.map_or(Some(0), |x| (x > 10).then(|| x * 3 - 1)));
        assert_eq!(values_of(device, &query, &choice.into()), expected.collect::<Vec<_>>());

        let odd: Vec<i64> = rows.iter().flatten().copied().filter(|x| x % 2 != 0).collect();
        let is_odd = (col("x") % 2).eq(1);
        let answers =
            query.reduce_where(&is_odd, &[len(), col("x").sum(), col("x").min(), col("x").max()]);
        assert_eq!(
            answers.unwrap(),
            [odd.len().into(), odd.iter().sum::<i64>().into(), Scalar::from(-49), 49.into()]
        );
        let kept = values_of(device, &query.filter(&is_odd).unwrap(), &col("x"));
        assert_eq!(kept, odd.into_iter().map(Some).collect::<Vec<_>>());
    });
}

#[test]
fn the_top_rows_are_found_however_the_rows_are_ordered() {
    let rows = 60_000;
    // The last order hides all its great values from a sample.
    let unsampled = |row: i64| i64::from((row as u32).wrapping_mul(0x9e37_79b9) > 1 << 29) * row;
    let orders: [&dyn Fn(i64) -> i64; 4] = [&|row| row, &|row| -row, &|row| row % 7, &unsampled];
    on_standard_device(|device| {
        for (key, k) in orders.into_iter().zip([1, 10, 3000, 5]) {
            let keys = shared(Int64Array::from_iter_values((0..rows).map(key)));
            let batch = RecordBatch::try_from_iter([
                ("key", keys),
                ("x", numbers(0..rows).column(0).clone()),
            ])
            .unwrap();
            let top =
                Query::new(device, device.upload(&batch).unwrap()).top_k(k, &col("key")).unwrap();
            let mut expected: Vec<_> = (0..rows).collect();
            expected.sort_by_key(|&row| -key(row));
            let found = device.download(&top).unwrap();
            assert_eq!(found.column(1).as_primitive::<Int64Type>().values(), &expected[..k]);
        }
    });
}

#[test]
fn the_longest_and_the_bushiest_expressions_run_and_larger_ones_are_refused() {
    on_standard_device(|device| {
        let query = Query::new(device, device.upload(&numbers([Some(1), None, Some(-2)])).unwrap());
        let terms = MAX_EXPRESSION_SIZE as i64 / 2;
        let chain = (1..terms).fold(col("x"), |sum, _| sum + col("x"));
        let tree = (0..terms.ilog2()).fold(col("x"), |half, _| half.clone() + half);
        for sum in [chain, tree] {
            assert_eq!(values_of(device, &query, &sum), [Some(terms), None, Some(-2 * terms)]);
            let many: Vec<_> = (0..70).map(|_| sum.clone().max()).collect();
            assert_eq!(query.reduce(&many).unwrap(), vec![Scalar::from(terms); 70]);
            assert_fails!(query.evaluate(&(sum + 1)), Error::ExpressionTooLarge { .. });
        }
        let endless = (0..1_000_000).fold(lit(0), |sum, _| sum + 1);
        assert_fails!(query.filter(&endless), Error::ExpressionTooLarge { .. });
    });
}

#[test]
fn a_wrong_question_calls_no_driver_and_an_overflow_names_its_row() {
    with_device(standard(), |device, strict| {
        let query =
            Query::new(device, device.upload(&split(&numbers([1, 2, 200, 300]), &[2, 2])).unwrap());
        strict.reset_counts();
        assert_fails!(query.filter(&col("y").gt(1)), Error::NoSuchColumn { .. });
        assert_fails!(query.filter(&col("x")), Error::WrongType { .. });
        assert_fails!(query.top_k(1, &col("x").starts_with("a")), Error::WrongType { .. });
        assert_fails!(query.reduce(&[col("x").any()]), Error::WrongType { .. });
        assert_eq!(strict.count(Call::Launch), 0);
        assert_fails!(
            query.evaluate(&col("x").cast(DataType::Int8)),
            Error::Overflow { row: Some(2), .. }
        );
    });
}

#[test]
fn a_question_can_be_spawned_and_needs_little_memory() {
    with_device(standard().device_budget(8 * MIB + 256 * KIB), |device, _| {
        let batch = device.upload(&numbers(0..MIB as i64)).unwrap();
        let answer = device.spawn(move |device| {
            Query::new(device, batch)
                .reduce_where(&col("x").lt(1000), &[(col("x") * col("x") + 1).sum()])
        });
        assert_eq!(
            futures::executor::block_on(answer).unwrap(),
            [Scalar::from(332_833_500 + 1000)]
        );
    });
}

#[test]
fn small_appends_are_joined_and_snapshots_stay_as_they_were() {
    on_standard_device(|device| {
        let all = device.upload(&numbers(0..2000)).unwrap();
        let grown = GrowingTable::new(device, all.schema().clone());
        let mut early = None;
        for start in (0..2000).step_by(2) {
            grown.append(&all.slice(start, 2).unwrap()).unwrap();
            assert!(grown.snapshot().batches().len() <= 25);
            early = early.or_else(|| (start == 100).then(|| grown.snapshot()));
        }
        grown.drop_oldest(501);
        let rows_of = |table| values_of(device, &Query::new(device, table), &col("x"));
        assert_eq!(rows_of(early.unwrap()), (0..102).map(Some).collect::<Vec<_>>());
        assert_eq!(rows_of(grown.snapshot()), (501..2000).map(Some).collect::<Vec<_>>());
    });
}

#[test]
fn threads_append_drop_and_read_at_once() {
    on_standard_device(|device| {
        let pair = device.upload(&numbers([1, -1])).unwrap();
        let grown = GrowingTable::new(device, pair.schema().clone());
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for round in 0..150 {
                        grown.append(&pair).unwrap();
                        grown.drop_oldest(if round % 3 == 0 { 2 } else { 0 });
                        let total = Query::new(device, grown.snapshot()).reduce(&[col("x").sum()]);
                        assert_eq!(total.unwrap(), [Scalar::from(0)]);
                    }
                });
            }
        });
        assert_eq!((grown.num_rows(), grown.snapshot().num_rows()), (800, 800));
    });
}

#[test]
fn a_failed_append_changes_nothing() {
    with_device(standard(), |device, strict| {
        let row = device.upload(&numbers([7])).unwrap();
        let grown = GrowingTable::new(device, row.schema().clone());
        assert_fails!(grown.append(&row.rename("x", "y").unwrap()), Error::SchemaMismatch { .. });
        (0..8).for_each(|_| grown.append(&row).unwrap());
        strict.fail_nth(0, Fault::Transient);
        assert_fails!(grown.append(&row), Error::Driver { .. });
        strict.clear_faults();
        assert_eq!(grown.snapshot().num_rows(), 8);
        grown.append(&row).unwrap();
        assert_eq!((grown.num_rows(), grown.snapshot().batches().len()), (9, 2));
    });
}

#[test]
fn batches_whose_dictionaries_cannot_be_joined_stay_apart() {
    on_standard_device(|device| {
        let part = |part: usize| {
            let words =
                StringArray::from_iter_values((0..100).map(|word| format!("{part}-{word}")));
            let column = DictionaryArray::<Int8Type>::new((0..100).collect(), Arc::new(words));
            device.upload(&RecordBatch::try_from_iter([("word", shared(column))]).unwrap()).unwrap()
        };
        let grown = GrowingTable::new(device, part(0).schema().clone());
        (0..20).for_each(|index| grown.append(&part(index)).unwrap());
        let query = Query::new(device, grown.snapshot());
        let endings = device
            .download(&query.evaluate(&col("word").ends_with("-7").cast(DataType::Int32)).unwrap())
            .unwrap();
        assert_eq!(
            (endings.len(), endings.as_primitive::<Int32Type>().values().iter().sum()),
            (2000, 20)
        );
        assert_eq!(query.reduce(&[col("word").max()]).unwrap(), [Scalar::from("9-99")]);
    });
}
