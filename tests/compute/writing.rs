//! Writing several columns and nested ones. The views are slices here, so these use the host device.

use arrow_array::types::Int32Type;
use arrow_array::{Int32Array, ListArray, RecordBatch, RunArray, StringViewArray};
use pinframe::{ColumnMut, Device, Error};

use crate::support::inputs::shared;

#[test]
fn one_loan_writes_several_columns_of_a_batch() {
    let batch = |a: i32, b: i32| {
        let column = |value| shared(Int32Array::from(vec![value]));
        RecordBatch::try_from_iter([("a", column(a)), ("b", column(b))]).unwrap()
    };
    let device = Device::host().unwrap();
    let mut resident = device.upload(&batch(1, 2)).unwrap();
    assert!(matches!(resident.columns_by_name_mut(["a", "a"]), Err(Error::InvalidArgument { .. })));
    let loan = device.lend_to_host().unwrap();
    let [b, a] = resident
        .columns_by_name_mut(["b", "a"])
        .unwrap()
        .map(|column| loan.values_mut::<i32>(column).unwrap());
    a.swap_with_slice(b);
    loan.end().unwrap();
    assert_eq!(device.download(&resident).unwrap(), batch(2, 1));
}

#[test]
fn a_lists_items_change_and_it_stays_trusted() {
    let lists =
        |first| ListArray::from_iter_primitive::<Int32Type, _, _>([Some([Some(first), Some(2)])]);
    let device = Device::host().unwrap();
    let mut resident = device.upload(&lists(1)).unwrap();
    let other_holder = resident.clone();
    let loan = device.lend_to_host().unwrap();
    let items = ColumnMut::from(&mut resident).into_children().remove(0);
    loan.values_mut::<i32>(items).unwrap()[0] = 7;
    loan.end().unwrap();
    assert!(resident.is_trusted());
    assert_eq!(*device.download(&resident).unwrap(), lists(7));
    assert_eq!(*device.download(&other_holder).unwrap(), lists(1));
}

#[test]
fn run_ends_that_were_written_are_checked() {
    let runs: RunArray<Int32Type> = ["a", "a", "b"].into_iter().collect();
    let device = Device::host().unwrap();
    let mut resident = device.upload(&runs).unwrap();
    let loan = device.lend_to_host().unwrap();
    let ends = ColumnMut::from(&mut resident).into_children().remove(0);
    loan.values_mut::<i32>(ends).unwrap()[1] = 1;
    loan.end().unwrap();
    assert!(matches!(device.download(&resident), Err(Error::InvalidArray { .. })));
}

#[test]
fn a_slice_that_was_written_still_downloads_only_its_rows() {
    let texts = StringViewArray::from_iter_values((0..10_000).map(|row| format!("{row:0100}")));
    let device = Device::host().unwrap();
    let mut slice = device.upload(&texts).unwrap().slice(5, 2).unwrap();
    let loan = device.lend_to_host().unwrap();
    loan.values_mut::<u128>(&mut slice).unwrap().reverse();
    loan.end().unwrap();
    let expected = StringViewArray::from(vec![texts.value(6), texts.value(5)]);
    assert_eq!(*device.download(&slice).unwrap(), expected);
    assert!(device.statistics().downloads.bytes() < 1000);
}
