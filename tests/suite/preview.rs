//! Previews of every layout, and of devices that cannot give their values.

use std::sync::Arc;

use pinframe::arrow_array::{Array, Int32Array, Int64Array, UInt8Array};
use pinframe::arrow_schema::DataType;
use pinframe::testing::{Call, Fault};
use pinframe::{Device, Preview, Query};

use crate::support::rig::{standard, with_device};
use crate::support::samples::{batch_of, every_layout};

fn values(preview: &Preview) -> Vec<String> {
    assert_eq!(preview.failure(), None);
    preview.to_string().lines().skip(4).map(|line| line.trim().into()).collect()
}

#[test]
fn a_row_of_any_layout_looks_the_same_wherever_it_lies() {
    with_device(standard(), |device, strict| {
        for array in every_layout(1, 40).columns() {
            let column = device.upload(array).unwrap().slice(3, 35).unwrap();
            strict.reset_counts();
            let shown = values(&Preview::new(device, &column));
            assert_eq!(strict.count(Call::Launch) + strict.count(Call::Allocate), 0);
            assert_eq!((shown.len(), shown[5].as_str()), (11, "…"));
            for (line, row) in [(0, 3), (4, 7), (6, 33), (10, 37)] {
                let alone = array.slice(row, 1);
                let expected = values(&Preview::new(device, &device.upload(&alone).unwrap()));
                assert_eq!(shown[line], expected[0], "{}", array.data_type());
                assert_eq!(shown[line] == "null", alone.logical_null_count() == 1);
                assert!(!shown[line].contains("<invalid>"), "{}", array.data_type());
            }
        }
    });
}

#[test]
fn the_limits_reach_across_batches() {
    with_device(standard(), |device, _| {
        let batch = |rows| batch_of([Arc::new(Int64Array::from_iter_values(rows)) as _]);
        let table = device.upload(&[0..1, 1..1, 1..6, 6..7, 7..7].map(batch)[..]).unwrap();
        let limited = |rows| values(&Preview::with_limits(device, &table, rows, 1)).join(" ");
        assert_eq!([0, 3, 4].map(limited), ["…", "0 1 … 6", "0 1 … 5 6"]);
        assert_eq!(values(&Query::new(device, table).preview()).join(" "), "0 1 2 3 4 5 6");
    });
}

#[test]
fn offsets_keys_and_text_that_a_kernel_spoiled_are_not_followed() {
    with_device(standard(), |device, _| {
        let buffer = |array: &dyn Array| device.upload(array).unwrap().buffers()[0].clone();
        let offsets = buffer(&Int32Array::from(vec![0, 2, 1 << 30, -1, 1]));
        let bytes = buffer(&UInt8Array::from(vec![b'a', 0xff]));
        let text = device.column_builder(&DataType::Utf8, 4).buffer(offsets.clone()).buffer(bytes);
        let text = text.build().unwrap();
        let expected = [r#""a\xff""#, "<invalid>", "<invalid>", "<invalid>"];
        assert_eq!(values(&Preview::new(device, &text)), expected);
        let keyed = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
        let keys = device.column_builder(&keyed, 4).buffer(offsets).child(text).build().unwrap();
        assert_eq!(values(&Preview::new(device, &keys)), expected);
    });
}

#[test]
fn a_lost_or_wrong_device_leaves_the_shape_and_the_types() {
    with_device(standard(), |device, strict| {
        let column = device.upload(&Int64Array::from(vec![7])).unwrap();
        let elsewhere = Preview::new(&Device::host().unwrap(), &column);
        strict.fail_every(Call::CopyToHost, Fault::Fatal);
        for preview in [elsewhere, Preview::new(device, &column), Preview::new(device, &column)] {
            let (reason, text) = (preview.failure().unwrap(), preview.to_string());
            assert!(text.starts_with("1 row") && text.contains("int64") && text.ends_with(reason));
            assert!(preview.to_html().contains("not shown"));
        }
    });
}

#[test]
fn it_gives_up_on_values_that_are_long_in_coming() {
    with_device(standard(), |device, strict| {
        let sevens = device.upload(&Int64Array::from(vec![7; 1 << 19])).unwrap();
        let pinned = device.download(&sevens).unwrap();
        let held = strict.hold_copies();
        let column = device.enqueue_upload(&pinned).unwrap();
        assert_eq!(
            Preview::new(device, &column).failure(),
            Some("the device is still computing them")
        );
        drop(held);
        assert_eq!(values(&Preview::new(device, &column))[0], "7");
    });
}
