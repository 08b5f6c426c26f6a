//! Arrays and streams through the C Device interface.

use std::sync::Arc;
use std::{iter, ptr, thread};

use arrow_array::ffi::{FFI_ArrowArray, from_ffi, to_ffi};
use arrow_array::{
    Array, Int64Array, RecordBatch, RecordBatchOptions, StringViewArray, StructArray,
};
use arrow_schema::ffi::FFI_ArrowSchema;
use arrow_schema::{DataType, Field, Schema};
use pinframe::testing::{Call, Fault};
use pinframe::{ArrowDeviceArray, Device, DeviceBatch, DeviceColumn, Error};

use crate::structs::{CDeviceArray, fields_of, reimport};
use crate::support::arrays::{self, row_count, window};
use crate::support::oracle::{assert_same_array, assert_same_batch};
use crate::support::rig::standard;
use crate::support::samples::{batch_of, every_layout, integers, nullable_integers};
use crate::support::seeds::for_each_seed;
use crate::support::{MIB, schemas};
use crate::{assert_refused, eventually, with_device};

/// An import makes its own offset for an array without rows.
fn addresses(column: &DeviceColumn) -> Vec<u64> {
    let own = column.validity().into_iter().chain(column.buffers()).filter(|it| !it.is_empty());
    let children = column.children().iter().filter(|child| !child.is_empty());
    own.map(|buffer| buffer.address()).chain(children.flat_map(addresses)).collect()
}

#[test]
fn every_layout_comes_back_on_the_same_memory() {
    with_device(standard(), |device, strict| {
        let source = every_layout(1, 100);
        let resident = device.upload(&source).unwrap();
        strict.reset_counts();
        let imported = reimport(device, &resident, |_| {}).unwrap();
        assert_eq!([Call::Launch, Call::CopyToDevice].map(|call| strict.count(call)), [0, 0]);
        for (theirs, ours) in imported.columns().iter().zip(resident.columns()) {
            assert_eq!(addresses(theirs), addresses(ours), "{}", ours.data_type());
        }
        drop(resident);
        assert!(imported.columns().iter().any(|column| !column.is_trusted()));
        assert_same_batch(&device.download(&imported).unwrap(), &source);
    });
}

#[test]
fn random_slices_come_back_as_batches_and_as_columns() {
    with_device(standard(), |device, _| {
        for_each_seed(150, |random| {
            let (schema, rows) = (schemas::schema(random, 200), row_count(random, 200));
            let source = arrays::batch(random, &schema, rows);
            let (start, len) = window(random, rows);
            let resident = device.upload(&source).unwrap();
            let (slice, expected) = (resident.slice(start, len).unwrap(), source.slice(start, len));
            let by_the_root = |root: &mut CDeviceArray| {
                (root.array.offset, root.array.length) = (start as i64, len as i64);
            };
            for imported in
                [reimport(device, &slice, |_| {}), reimport(device, &resident, by_the_root)]
            {
                assert_same_batch(&device.download(&imported.unwrap()).unwrap(), &expected);
            }
            for (column, expected) in slice.columns().iter().zip(expected.columns()) {
                let (array, schema) = device.export_column(column).unwrap();
                // SAFETY: it is an export.
                let imported = unsafe { device.import_column(array, &schema) }.unwrap();
                assert_same_array(&device.download(&imported).unwrap(), expected);
            }
        });
    });
}

#[test]
fn arrow_rs_reads_the_host_devices_exports_and_makes_its_imports() {
    let (device, source) = (Device::host().unwrap(), every_layout(2, 70));
    let (mut array, schema) = device.export_batch(&device.upload(&source).unwrap()).unwrap();
    assert_eq!((array.device_type(), array.device_id()), (1, -1));
    // SAFETY: a device array starts with a plain one, which here is of ordinary memory.
    let rows = unsafe { from_ffi(FFI_ArrowArray::from_raw((&raw mut array).cast()), &schema) };
    assert!(array.is_released());
    assert_same_array(&StructArray::from(rows.unwrap()), &StructArray::from(source.clone()));

    let (plain, schema) = to_ffi(&StructArray::from(source.clone()).to_data()).unwrap();
    fields_of(&mut array).device_type = 1;
    // SAFETY: as above.
    let imported = unsafe {
        ptr::write((&raw mut array).cast(), plain);
        device.import_batch(array, &schema).unwrap()
    };
    assert_same_batch(&device.download(&imported).unwrap(), &source);
}

#[test]
fn rows_without_columns_and_metadata_survive() {
    with_device(standard(), |device, _| {
        let schema = Schema::empty().with_metadata([("kept".to_owned(), "yes".to_owned())]);
        let options = RecordBatchOptions::new().with_row_count(Some(5));
        let source = RecordBatch::try_new_with_options(schema.into(), vec![], &options).unwrap();
        let imported = reimport(device, &device.upload(&source).unwrap(), |_| {}).unwrap();
        assert_eq!(device.download(&imported).unwrap(), source);
    });
}

#[test]
fn a_child_outlives_its_parent_and_its_device_and_any_thread_releases_it() {
    with_device(standard(), |reader, _| {
        let (writer, source) = (standard().build().unwrap(), nullable_integers(2, MIB / 4));
        let (mut parent, _) = writer.export_batch(&writer.upload(&source).unwrap()).unwrap();
        let mut child = ArrowDeviceArray::empty();
        let (from, to) = (fields_of(&mut parent), fields_of(&mut child));
        std::mem::swap(from.array.child(1), &mut to.array);
        (to.device_type, to.device_id) = (from.device_type, from.device_id);
        thread::spawn(|| drop(parent)).join().unwrap();
        eventually("only the child's memory is left", || writer.statistics().device.used < 3 * MIB);
        drop(writer);

        let schema = FFI_ArrowSchema::try_from(DataType::Int64).unwrap();
        // SAFETY: it is part of an export.
        let column = unsafe { reader.import_column(child, &schema) }.unwrap();
        assert_same_array(&reader.download(&column).unwrap(), source.column(1));
    });
}

#[test]
fn released_memory_waits_for_the_work_that_the_device_has() {
    with_device(standard().device_budget(3 * MIB), |device, strict| {
        let export =
            || device.export_column(&device.upload(&integers(1, 2 * MIB)).unwrap()).unwrap();
        let (exported, held) = (export(), strict.hold_copies());
        strict.reset_counts();
        drop(exported);
        assert_eq!(strict.own_calls(), 0);
        // Each call fences it, or asks about the fence.
        let is_held_while = |what, is_done: &dyn Fn() -> bool| {
            eventually(what, || {
                assert_eq!(device.statistics().device.used, 2 * MIB);
                is_done()
            })
        };
        is_held_while("the fence is asked about", &|| strict.count(Call::QueryEvent) > 1);
        drop(held);
        // To its user that memory is free.
        (0..20).for_each(|_| drop(export()));

        let exported = export();
        strict.fail_every(Call::Record, Fault::Transient);
        drop(exported);
        is_held_while("the fence is tried again", &|| strict.faults_injected() > 1);
        strict.clear_faults();
        eventually("it is free", || device.statistics().device.used == 0);
    });
}

#[test]
fn memory_that_was_exported_is_never_written_in_place() {
    let device = Device::host().unwrap();
    let mut column = device.upload(&integers(1, 2 * MIB)).unwrap();
    let before = addresses(&column);
    drop(device.export_column(&column).unwrap());
    device.lend_to_host().unwrap().values_mut::<i64>(&mut column).unwrap();
    assert_ne!(addresses(&column), before);
}

#[test]
fn the_sizes_of_views_may_lie_on_either_side() {
    with_device(standard(), |device, _| {
        let views = StringViewArray::from_iter_values(["a string of some length"; 9]);
        let source = batch_of([Arc::new(views) as _]);
        let resident = device.upload(&source).unwrap();
        let sizes = [resident.columns()[0].buffers()[1].len() as i64];
        let on_device = device.upload(&Int64Array::from(sizes.to_vec())).unwrap();
        for place in [sizes.as_ptr() as u64, on_device.buffers()[0].address()] {
            let imported = reimport(device, &resident, |root| {
                let own = std::mem::replace(root.array.child(0).buffer(3), place);
                // SAFETY: an export's sizes can be read by the host.
                assert_eq!(unsafe { *(own as *const i64) }, sizes[0]);
            });
            assert_same_batch(&device.download(&imported.unwrap()).unwrap(), &source);
        }
    });
}

#[test]
fn a_misaligned_decimal_is_copied_and_a_null_column_may_have_a_buffer() {
    with_device(standard(), |device, _| {
        let words = device.upload(&Int64Array::from(vec![0, 1234, 0])).unwrap();
        let decimal = arrow_array::Decimal128Array::from(vec![1234]);
        let source =
            batch_of([Arc::new(decimal) as _, Arc::new(arrow_array::NullArray::new(1)) as _]);
        let mut unused = 0;
        let imported = reimport(device, &device.upload(&source).unwrap(), |root| {
            *root.array.child(0).buffer(1) = words.buffers()[0].address() + 8;
            (root.array.child(1).n_buffers, root.array.child(1).buffers) = (1, &raw mut unused);
        });
        assert_same_batch(&device.download(&imported.unwrap()).unwrap(), &source);
    });
}

#[test]
fn a_stream_keeps_its_empty_batches_and_ends_at_its_first_error() {
    with_device(standard(), |device, _| {
        let whole = every_layout(3, 5);
        let sources = [whole.slice(0, 2), whole.slice(2, 0), whole.slice(2, 3)];
        let batches = device.upload(&sources).unwrap().into_batches();
        let stranger = device.upload(&nullable_integers(1, 1)).unwrap();
        let endings: [(Box<dyn Iterator<Item = _> + Send>, _); 4] = [
            (Box::new(iter::empty()), None),
            (Box::new(iter::once(Ok(stranger))), Some("batch 3 has another schema")),
            (Box::new(iter::once(batches[1].slice(0, 2))), Some("no 2 rows start")),
            (Box::new(iter::from_fn(|| std::panic::resume_unwind(Box::new(())))), Some("panicked")),
        ];
        // SAFETY: it is an export.
        let plain =
            unsafe { device.import_stream(device.export_stream(whole.schema(), batches.clone())) };
        assert_eq!(
            plain.unwrap().map(|batch| batch.unwrap().num_rows()).collect::<Vec<_>>(),
            [2, 0, 3]
        );
        for (ending, words) in endings {
            let stream = device
                .export_stream(whole.schema(), batches.clone().into_iter().map(Ok).chain(ending));
            // SAFETY: it is an export.
            let mut imported = unsafe { device.import_stream(stream) }.unwrap();
            assert_eq!(*imported.schema(), whole.schema());
            let kept: Vec<DeviceBatch> = imported.by_ref().take(3).map(Result::unwrap).collect();
            words.inspect(|words| drop(assert_refused(imported.next().unwrap(), words)));
            assert!(imported.next().is_none());
            drop(imported);
            for (batch, source) in kept.iter().zip(&sources) {
                assert_same_batch(&device.download(batch).unwrap(), source);
            }
        }
    });
}

#[test]
fn another_devices_batch_and_a_name_with_a_zero_byte_are_not_exported() {
    with_device(standard(), |device, _| {
        let foreign = standard().build().unwrap().upload(&nullable_integers(1, 9)).unwrap();
        assert!(matches!(device.export_batch(&foreign), Err(Error::WrongDevice { .. })));
        let schema = Schema::new(vec![Field::new("a\0b", DataType::Int64, true)]);
        let source = RecordBatch::try_new(schema.into(), vec![integers(1, 8)]).unwrap();
        assert!(matches!(
            device.export_batch(&device.upload(&source).unwrap()),
            Err(Error::Arrow(_))
        ));
    });
}

#[test]
fn one_column_of_an_import_holds_all_of_it_until_it_is_made_contiguous() {
    with_device(standard(), |device, _| {
        let source = batch_of((0..10).map(|seed| integers(seed, 8_000)));
        let imported = reimport(device, &device.upload(&source).unwrap(), |_| {}).unwrap();
        let address = |column: &DeviceColumn| column.buffers()[0].address();
        let column = &imported.columns()[3];
        assert_eq!(address(&device.contiguous(&imported).unwrap().columns()[3]), address(column));

        let own = device.contiguous(column).unwrap();
        assert_ne!(address(&own), address(column));
        assert_eq!((column.retained_bytes(), own.retained_bytes()), (80_000, 8_192));
        assert_same_array(&device.download(&own).unwrap(), source.column(3));
    });
}

#[test]
fn exports_carry_the_null_count_of_the_bitmap() {
    with_device(standard(), |device, _| {
        let source = every_layout(0, 90);
        let (mut array, _) = device.export_batch(&device.upload(&source).unwrap()).unwrap();
        for (index, column) in source.columns().iter().enumerate() {
            let expected = if column.data_type().is_null() { 90 } else { column.null_count() };
            let exported = fields_of(&mut array).array.child(index).null_count;
            assert_eq!(exported, expected as i64, "{}", column.data_type());
        }
    });
}
