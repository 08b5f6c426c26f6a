//! The scratch space and the waits of filters and takes.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, BooleanArray, ListArray, StringArray, StringViewArray, UInt8Array, UInt32Array,
};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::Field;
use arrow_select::filter::filter_record_batch;
use pinframe::testing::Call;

use crate::support::MIB;
use crate::support::inputs::{shared, split};
use crate::support::rig::{standard, with_device};
use crate::support::rows::Rows;
use crate::support::samples::{batch_of, nullable_integers};

const BYTES: usize = 3 * MIB;

fn bytes() -> ArrayRef {
    let nulls = NullBuffer::from_iter((0..BYTES).map(|row| row % 11 != 0));
    shared(UInt8Array::new((0..BYTES).map(|row| (row % 251) as u8).collect(), Some(nulls)))
}

/// Filters under a budget that a list of all the kept bytes would pass three times over.
fn assert_filters_in_little_memory(column: ArrayRef, lens: &[usize]) {
    let mask = BooleanArray::from_iter(
        (0..column.len()).map(|row| row % 7 != 3 && !(40_000..50_000).contains(&row)),
    );
    let batch = batch_of([column]);
    let expected = filter_record_batch(&batch, &mask).unwrap();
    with_device(standard().device_budget(10 * MIB), |device, _| {
        let table = device.upload(&split(&batch, lens)).unwrap();
        let kept = device.filter(&table, &device.upload(&mask).unwrap()).unwrap();
        let kept =
            arrow_select::concat::concat_batches(&batch.schema(), &device.download(&kept).unwrap());
        assert!(kept.unwrap() == expected);
    });
}

#[test]
fn bytes_are_filtered_in_little_memory() {
    assert_filters_in_little_memory(bytes(), &[BYTES]);
    assert_filters_in_little_memory(bytes(), &[BYTES / 48; 48]);
}

#[test]
fn lists_of_bytes_are_copied_by_ranges() {
    let (items, rows) = (bytes(), BYTES / 96);
    let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    let lists = ListArray::new(
        field,
        OffsetBuffer::from_lengths((0..rows).map(|row| [0, 191, 97][row % 3])),
        items,
        None,
    );
    assert_filters_in_little_memory(shared(lists), &[rows]);
}

#[test]
fn more_columns_of_text_add_no_wait() {
    let words = || (0..1000).map(|row| format!("a word that is long enough, {row}"));
    let pair = [
        shared(StringArray::from_iter_values(words())),
        shared(StringViewArray::from_iter_values(words())),
    ];
    with_device(standard(), |device, strict| {
        let mask =
            device.upload(&BooleanArray::from_iter((0..1000).map(|row| row % 3 == 0))).unwrap();
        let waits = [1, 8].map(|pairs| {
            let batch =
                device.upload(&batch_of(pair.iter().cycle().take(2 * pairs).cloned())).unwrap();
            strict.reset_counts();
            device.filter(&batch, &mask).unwrap();
            strict.count(Call::Synchronize)
        });
        assert!(waits[0] > 0 && waits[1] == waits[0], "{waits:?}");
    });
}

#[test]
fn a_take_of_few_rows_needs_nothing_for_the_others_and_many_rows_come_out_the_same() {
    let batch = nullable_integers(1, 1 << 20);
    with_device(standard(), |device, _| {
        let table = device.upload(&split(&batch, &[1 << 14; 64])).unwrap();
        for count in [2, 20_000] {
            let rows = (0..count).map(|at| (at != 5).then_some((at * 777_777 + 3) % (1 << 20)));
            let indices = device
                .upload(&UInt32Array::from_iter(rows.clone().map(|row| row.map(|row| row as u32))))
                .unwrap();
            let before = device.statistics().device;
            let taken = device.take(&table, &indices).unwrap();
            assert!(count > 2 || device.statistics().device.peak < before.peak + 16_384);
            Rows::of(std::slice::from_ref(&batch))
                .take(rows)
                .assert_in_batch(&device.download(&taken).unwrap());
        }
    });
}
