//! What devices, columns, batches and tables say about themselves, and selecting from them.

use std::env;
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{Array, ArrayRef, Int64Array, ListArray, RecordBatch};
use arrow_schema::{DataType, Schema};
use pinframe::{DeviceBatch, DeviceColumn, DeviceSelector, DeviceTable, Error};

use crate::support::MIB;
use crate::support::oracle::{assert_same_array, assert_same_batch, assert_same_batches};
use crate::support::rig::{defaults, miniature, standard, with_device};
use crate::support::samples::{all_buffers, every_layout, integers, nullable_integers};

fn addresses(column: &DeviceColumn) -> Vec<u64> {
    all_buffers(column).iter().map(|b| b.address()).collect()
}

#[test]
fn the_suite_runs_on_the_device_that_was_asked_for() {
    let device = standard().build().unwrap();
    let info = device.info();
    let asked = env::var("PINFRAME_DEVICE").map(|name| name.parse().unwrap());
    match asked.unwrap_or_default() {
        DeviceSelector::Auto => assert_eq!(info.fallback_reason().is_none(), info.is_gpu()),
        asked => assert_eq!(info.selector(), asked),
    }
    assert_eq!(info.is_gpu(), info.selector() != DeviceSelector::Host);
    assert_eq!(info.is_gpu(), info.pci_bus_id().is_some());
    assert_eq!(info.is_gpu(), info.cuda_version().is_some());
    assert!(info.to_string().starts_with(&info.selector().to_string()));
    assert!(info.total_memory() > 0);
}

#[test]
fn selectors_parse_and_print() {
    for (text, selector) in [
        ("auto", DeviceSelector::Auto),
        ("host", DeviceSelector::Host),
        ("cuda:3", DeviceSelector::Cuda(3)),
    ] {
        assert_eq!(text.parse::<DeviceSelector>().unwrap(), selector);
        assert_eq!(selector.to_string(), text);
    }
    let first_gpu: DeviceSelector = "cuda".parse().unwrap();
    assert_eq!(first_gpu, DeviceSelector::Cuda(0));
}

#[test]
fn a_device_without_the_strict_driver_moves_small_and_large_data() {
    let device = defaults().build().unwrap();
    let (small, large) = (every_layout(1, 100), integers(1, 24 * MIB));
    let back = device.download(&device.upload(&small).unwrap()).unwrap();
    assert_same_batch(&back, &small);
    let back = device.download(&device.upload(&large).unwrap()).unwrap();
    assert_same_array(&back, &large);
}

#[test]
fn a_column_describes_itself() {
    let rows = [Some(vec![Some(1), None, Some(3)]), None, Some(vec![None])];
    let source = ListArray::from_iter_primitive::<Int32Type, _, _>(rows);
    with_device(standard(), |device, _| {
        let column = device.upload(&source).unwrap();
        assert_eq!(column.data_type(), source.data_type());
        assert_eq!((column.len(), column.null_count()), (3, Some(1)));
        assert!(!column.is_empty());
        assert_eq!(column.validity().unwrap().len(), 1);
        assert_eq!(column.buffers()[0].len(), 16);

        let items = &column.children()[0];
        assert_eq!(items.data_type(), &DataType::Int32);
        assert_eq!((items.len(), items.null_count()), (4, Some(2)));
        assert_eq!((items.bytes(), column.bytes()), (17, 34));
    });
}

#[test]
fn buffers_do_not_overlap_and_add_up_to_the_bytes_reported() {
    for builder in [standard(), miniature()] {
        with_device(builder, |device, _| {
            let batch = device.upload(&every_layout(3, 500)).unwrap();
            let mut buffers: Vec<_> = batch.columns().iter().flat_map(all_buffers).collect();
            buffers.retain(|buffer| !buffer.is_empty());
            buffers.sort_by_key(|buffer| buffer.address());
            for pair in buffers.windows(2) {
                assert!(pair[0].address() + pair[0].len() as u64 <= pair[1].address());
            }
            assert_eq!(batch.bytes(), buffers.iter().map(|b| b.len()).sum());
        });
    }
}

#[test]
fn an_array_uploads_through_any_kind_of_reference() {
    let typed = Int64Array::from(vec![Some(1), None]);
    let shared: ArrayRef = Arc::new(typed.clone());
    with_device(standard(), |device, _| {
        let erased: &dyn Array = &typed;
        let columns = [device.upload(&typed), device.upload(&shared), device.upload(erased)];
        for column in columns {
            assert_same_array(&device.download(&column.unwrap()).unwrap(), &typed);
        }
    });
}

#[test]
fn selecting_columns_shares_their_memory_and_calls_no_driver() {
    let plain = nullable_integers(4, 100);
    let schema = Schema::clone(&plain.schema()).with_metadata([("kept", "yes")]);
    let source = plain.with_schema(Arc::new(schema)).unwrap();
    let expected = source.project(&[3, 0, 3]).unwrap();
    with_device(standard(), |device, strict| {
        let table = device.upload(&[source.clone(), source.clone()]).unwrap();
        let batch = &table.batches()[0];
        strict.reset_counts();
        let (indices, names) = ([3, 0, 3], ["c3", "c0", "c3"]);
        let batches = [batch.project(&indices), batch.select(&names)].map(Result::unwrap);
        let tables = [table.project(&indices), table.select(&names)].map(Result::unwrap);
        assert_eq!(strict.total(), 0);

        for selected in &batches {
            let (first, origin) = (selected.column(0), batch.column_by_name("c3"));
            assert_eq!(addresses(first.unwrap()), addresses(origin.unwrap()));
            assert_same_batch(&device.download(selected).unwrap(), &expected);
        }
        for selected in &tables {
            let back = device.download(selected).unwrap();
            assert_same_batches(&back, &[expected.clone(), expected.clone()]);
        }
    });
}

#[test]
fn selecting_no_columns_keeps_the_rows() {
    with_device(standard(), |device, _| {
        let batch = device.upload(&nullable_integers(2, 9)).unwrap();
        let nothing = batch.select(&[]).unwrap();
        assert_eq!((nothing.num_columns(), nothing.bytes()), (0, 0));
        assert_eq!(device.download(&nothing).unwrap().num_rows(), 9);
    });
}

#[test]
fn missing_and_ambiguous_columns_are_errors_that_name_them() {
    let twins = [("twin", integers(1, 8)), ("twin", integers(2, 8))];
    let source = RecordBatch::try_from_iter(twins).unwrap();
    with_device(standard(), |device, _| {
        let batch = device.upload(&source).unwrap();
        assert!(batch.column(2).is_none());
        let no_batches = DeviceTable::try_new(source.schema(), vec![]).unwrap();
        for (error, named) in [
            (batch.column_by_name("absent").unwrap_err(), "absent"),
            (batch.select(&["absent"]).unwrap_err(), "absent"),
            (batch.project(&[0, 17]).unwrap_err(), "17"),
            (no_batches.select(&["absent"]).unwrap_err(), "absent"),
            (no_batches.project(&[17]).unwrap_err(), "17"),
        ] {
            assert!(matches!(error, Error::NoSuchColumn { .. }), "{error:?}");
            assert!(error.to_string().contains(named), "{error}");
        }
        for error in
            [batch.select(&["twin"]).unwrap_err(), batch.column_by_name("twin").unwrap_err()]
        {
            assert!(matches!(error, Error::AmbiguousColumn { .. }), "{error:?}");
            assert!(error.to_string().contains("twin"), "{error}");
        }
    });
}

#[test]
fn a_table_gathers_batches_from_separate_uploads() {
    let sources = [every_layout(1, 30), every_layout(2, 12)];
    with_device(standard(), |device, _| {
        let batches: Vec<_> = sources.iter().map(|s| device.upload(s).unwrap()).collect();
        let bytes: usize = batches.iter().map(DeviceBatch::bytes).sum();
        let table = DeviceTable::try_new(sources[0].schema(), batches).unwrap();
        assert_eq!((table.num_rows(), table.bytes()), (42, bytes));
        assert_same_batches(&device.download(&table).unwrap(), &sources);

        let last = table.into_batches().pop().unwrap();
        assert_same_batch(&device.download(&last).unwrap(), &sources[1]);
    });
}

#[test]
fn a_column_outlives_its_batch_and_its_source() {
    with_device(standard(), |device, _| {
        let batch = device.upload(&nullable_integers(3, 1_000)).unwrap();
        let kept = batch.column(1).unwrap().clone();
        drop(batch);
        let _next_tenant = device.upload(&nullable_integers(4, 750)).unwrap();
        let back = device.download(&kept).unwrap();
        assert_same_array(&back, nullable_integers(3, 1_000).column(1));
    });
}
