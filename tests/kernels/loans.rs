//! What a loan shows, and what writing through it does.

use std::sync::Arc;
use std::{mem, ptr, thread};

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{
    Array, ArrayRef, BooleanArray, Float32Array, Int32Array, Int64Array, StringArray,
};
use arrow_schema::{DataType, Field};
use cudarc::cublas::{self, Asum, AsumConfig, CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaContext, CudaStream, DeviceSlice, sys};
use libtest_mimic::{Completion, Trial};
use pinframe::testing::Strict;
use pinframe::{Device, DeviceBatch, DeviceBuilder, DeviceColumn, DeviceSelector, Error};

use crate::devices::{assert_clean_in_the_end, standard, with_device, with_driver};
use crate::foreign::Parts;
use crate::gpu::{Gpu, gpu_trial};
use crate::lender::{Lender, Readable, Writable};
use crate::seen::{Seen, assert_wrong_type};
use crate::support::arrays::array;
use crate::support::oracle::{assert_same_array, assert_same_batch};
use crate::support::samples::{all_buffers, batch_of, integers, nullable_integers};
use crate::support::schemas::{containers_of, leaf_types};
use crate::support::seeds::{on_failure, seeded};
use crate::support::{KIB, MIB};
use crate::{eventually, trial};

pub(crate) fn trials() -> Vec<Trial> {
    let of_every_kind: [(_, fn(&Lender)); _] = named![
        every_layout_is_seen_from_its_first_row,
        a_wrong_type_or_device_is_refused,
        queued_results_are_there_to_read,
        a_column_that_nobody_else_holds_is_written_in_place,
        a_column_that_others_hold_is_copied_first,
        a_download_stream_keeps_what_it_has_read_ahead,
        a_read_view_keeps_its_values_through_a_write,
        a_write_to_a_slice_lands_on_its_rows,
        a_write_comes_after_queued_readers,
        a_batch_lends_one_column_to_write,
        a_shared_buffer_is_copied_first,
        new_memory_is_zeroed,
        new_memory_is_under_the_budget,
        a_column_may_be_dropped_while_lent,
        a_forgotten_loan_leaves_the_device_usable,
        a_written_column_outlives_its_device,
        the_wrong_kind_of_loan_is_refused,
    ];
    let mut trials = Vec::new();
    for (name, test) in of_every_kind {
        trials.extend([
            trial(format!("{name}::on_the_host"), move || test(&Lender::Host)),
            gpu_trial(format!("{name}::on_a_stream"), move |gpu| {
                test(&Lender::Stream(gpu.new_stream()));
            }),
            gpu_trial(format!("{name}::on_a_raw_stream"), move |gpu| {
                test(&Lender::RawStream(gpu.new_stream()));
            }),
            gpu_trial(format!("{name}::on_the_null_stream"), move |gpu| {
                test(&Lender::RawStream(gpu.context.default_stream()));
            }),
        ]);
    }
    let of_streams: [(_, fn(&Gpu)); _] = named![
        views_are_launch_arguments,
        a_capturing_stream_is_refused,
        a_stream_of_another_context_is_refused,
        cudarc_copies_views_on_any_stream,
        cudarc_copies_a_view_on_another_thread,
        cudarc_copies_a_view_in_another_context,
        a_views_stream_outlives_the_loans,
        a_graph_cannot_capture_a_view,
    ];
    trials.extend(of_streams.map(|(name, test)| gpu_trial(name, test)));
    trials.push(Trial::ignorable_test("loans::cublas_multiplies_views", || {
        Ok(match Gpu::get() {
            None => Completion::ignored_with("needs a GPU"),
            // SAFETY: loading cuBLAS runs only its own initialisers.
            Some(_) if !unsafe { cublas::sys::is_culib_present() } => {
                Completion::ignored_with("needs libcublas.so or libcublas.so.12 on LD_LIBRARY_PATH")
            }
            Some(gpu) => {
                cublas_multiplies_views(gpu);
                Completion::Completed
            }
        })
    }));
    trials
}

fn builder(lender: &Lender) -> DeviceBuilder {
    match lender {
        Lender::Host => standard().device(DeviceSelector::Host),
        _ => standard(),
    }
}

fn with_slow_device(lender: &Lender, test: impl FnOnce(&Device)) {
    with_driver(builder(lender), Strict::with_delays(1), |device, _| test(device));
}

fn numbers(array: &dyn Array) -> &[i64] {
    array.as_primitive::<Int64Type>().values()
}

fn invert(values: &mut [i64]) {
    values.iter_mut().for_each(|value| *value = !*value);
}

fn inverted(array: &dyn Array) -> Int64Array {
    array.as_primitive::<Int64Type>().unary(|value| !value)
}

/// Returns the address that was written.
fn invert_column(device: &Device, lender: &Lender, column: &mut DeviceColumn) -> u64 {
    lend!(device, lender, |loan| {
        let address = loan.values_mut::<i64>(column).unwrap().edit(lender, invert);
        loan.end().unwrap();
        address
    })
}

fn every_layout_is_seen_from_its_first_row(lender: &Lender) {
    with_slow_device(lender, |device| {
        for (seed, data_type) in (0..).zip([leaf_types(), containers_of(&DataType::Int32)].concat())
        {
            let source = array(&mut seeded(seed), &data_type, 200);
            let column = device.upload(&source).unwrap();
            // An upload rebases offsets and views, so those of the source would not do.
            let whole = device.download(&column).unwrap();
            assert_same_array(&whole, &source);
            for (start, len) in [(0, 200), (3, 70), (8, 9), (67, 133), (199, 1), (200, 0)] {
                let _note = on_failure(format!("{len} rows from {start} of {data_type}"));
                let seen = Seen { device, lender, column: column.slice(start, len).unwrap() };
                let expected = whole.slice(start, len).to_data();
                seen.assert_validity(&expected);
                seen.assert_offsets(&expected);
                seen.assert_values(&expected);
            }
        }
    });
}

fn a_wrong_type_or_device_is_refused(lender: &Lender) {
    with_slow_device(lender, |device| {
        let source = integers(0, KIB);
        let longs = device.upload(&source).unwrap();
        let mut written = longs.clone();
        let text = device.upload(&StringArray::from(vec!["a"])).unwrap();
        let other = builder(lender).build().unwrap();
        let foreign = other.upload(&source).unwrap();
        let mut foreign_buffer = other.allocate::<u8>(8).unwrap();
        lend!(device, lender, |loan| {
            assert_wrong_type(loan.values::<i32>(&longs));
            assert_wrong_type(loan.values::<u64>(&longs));
            assert_wrong_type(loan.values::<f64>(&longs));
            assert_wrong_type(loan.values::<u8>(&longs));
            assert_wrong_type(loan.values_mut::<f64>(&mut written));
            assert_wrong_type(loan.values::<i32>(&text));
            assert_wrong_type(loan.offsets::<i64>(&text));
            assert!(matches!(loan.values::<i64>(&foreign), Err(Error::WrongDevice { .. })));
            assert!(matches!(loan.validity(&foreign), Err(Error::WrongDevice { .. })));
            assert!(matches!(
                loan.buffer::<u8>(&foreign.buffers()[0]),
                Err(Error::WrongDevice { .. })
            ));
            assert!(matches!(
                loan.buffer_mut::<u8>(&mut foreign_buffer),
                Err(Error::WrongDevice { .. })
            ));
            assert_eq!(loan.values::<i64>(&longs).unwrap().read(lender), numbers(&source));
        });
        assert_same_array(&device.download(&written).unwrap(), &source);
    });
}

fn queued_results_are_there_to_read(lender: &Lender) {
    with_slow_device(lender, |device| {
        for seed in 0..20 {
            let source = integers(seed, 64 * KIB);
            let narrow = device.cast_lossy(&device.upload(&source).unwrap(), &DataType::Int32);
            let narrow = narrow.unwrap();
            let seen =
                lend!(device, lender, |loan| loan.values::<i32>(&narrow).unwrap().read(lender));
            assert!(seen.into_iter().eq(numbers(&source).iter().map(|&value| value as i32)));
        }
    });
}

fn a_column_that_nobody_else_holds_is_written_in_place(lender: &Lender) {
    with_slow_device(lender, |device| {
        let large = nullable_integers(1, MIB / 8).column(0).clone();
        let zeros: ArrayRef = Arc::new(Int64Array::from(vec![0; 100]));
        let result = device.cast_lossy(&device.upload(&zeros).unwrap(), &DataType::Int8).unwrap();
        let columns = [
            (device.upload(&large).unwrap(), large),
            (device.allocate_column(&DataType::Int64, 100).unwrap(), zeros.clone()),
            (device.cast_lossy(&result, &DataType::Int64).unwrap(), zeros),
        ];
        for (mut column, source) in columns {
            let address = column.buffers()[0].address();
            assert_eq!(invert_column(device, lender, &mut column), address);
            assert_same_array(&device.download(&column).unwrap(), &inverted(&source));
            // Neither the first loan nor the download holds it any longer.
            assert_eq!(invert_column(device, lender, &mut column), address);
            assert_same_array(&device.download(&column).unwrap(), &source);
        }
    });
}

fn a_column_that_others_hold_is_copied_first(lender: &Lender) {
    with_slow_device(lender, |device| {
        let source = integers(0, MIB);
        let assert_copied = |column: &mut DeviceColumn| {
            let address = column.buffers()[0].address();
            assert_ne!(invert_column(device, lender, column), address);
            assert_same_array(&device.download(column).unwrap(), &inverted(&source));
        };
        let holders: [&dyn Fn(&DeviceColumn) -> DeviceColumn; 4] = [
            &DeviceColumn::clone,
            &|column| column.slice(3, 100).unwrap(),
            &|column| device.contiguous(column).unwrap(),
            &|column| {
                let builder = device.column_builder(&DataType::UInt64, 5);
                builder.buffer(column.buffers()[0].clone()).build().unwrap()
            },
        ];
        for holder_of in holders {
            let mut column = device.upload(&source).unwrap();
            let holder = holder_of(&column);
            let before = device.download(&holder).unwrap();
            assert_copied(&mut column);
            assert_same_array(&device.download(&holder).unwrap(), &before);
        }
        assert_copied(&mut Parts::of(&source).adopt(device).unwrap());
    });
}

fn a_download_stream_keeps_what_it_has_read_ahead(lender: &Lender) {
    with_slow_device(lender, |device| {
        let sources: Vec<_> = (0..6).map(|seed| batch_of([integers(seed, MIB)])).collect();
        let mut batches: Vec<_> =
            sources.iter().map(|batch| device.upload(batch).unwrap()).collect();
        let mut stream = device.download_stream(batches.clone());
        assert_same_batch(&stream.next().unwrap().unwrap(), &sources[0]);
        for batch in batches.iter_mut().rev() {
            lend!(device, lender, |loan| {
                loan.values_mut::<i64>(batch.column_by_name_mut("c0").unwrap())
                    .unwrap()
                    .edit(lender, invert)
            });
        }
        for source in &sources[1..] {
            assert_same_batch(&stream.next().unwrap().unwrap(), source);
        }
        for (batch, source) in batches.iter().zip(&sources) {
            assert_same_array(
                device.download(batch).unwrap().column(0),
                &inverted(source.column(0)),
            );
        }
    });
}

/// A read view does not borrow its column, so nothing but the loan knows of it.
fn a_read_view_keeps_its_values_through_a_write(lender: &Lender) {
    with_slow_device(lender, |device| {
        let source = integers(0, MIB);
        let mut in_one_loan = device.upload(&source).unwrap();
        let mut in_two_loans = device.upload(&source).unwrap();
        lend!(device, lender, |loan| {
            let views = [&in_one_loan, &in_two_loans].map(|column| loan.values::<i64>(column));
            loan.values_mut::<i64>(&mut in_one_loan).unwrap().edit(lender, invert);
            invert_column(device, lender, &mut in_two_loans);
            for view in views {
                assert!(view.unwrap().read(lender) == numbers(&source));
            }
        });
        for column in [in_one_loan, in_two_loans] {
            assert_same_array(&device.download(&column).unwrap(), &inverted(&source));
        }
    });
}

fn a_write_to_a_slice_lands_on_its_rows(lender: &Lender) {
    with_slow_device(lender, |device| {
        let longs = nullable_integers(1, MIB / 8).column(0).clone();
        let flags = BooleanArray::from_unary(longs.as_primitive::<Int64Type>(), |value| value > 0);
        for (start, len) in [(3, 70), (8, 64), (67, 1_000), (5, 0)] {
            // In turn the last holder of its memory, and one of two.
            for keep_the_whole in [false, true] {
                let _note = on_failure(format!("{len} rows from {start}, {keep_the_whole}"));
                let whole = [device.upload(&longs).unwrap(), device.upload(&flags).unwrap()];
                let [mut some_longs, mut some_flags] =
                    whole.each_ref().map(|column| column.slice(start, len).unwrap());
                let whole = keep_the_whole.then_some(whole);
                invert_column(device, lender, &mut some_longs);
                lend!(device, lender, |loan| {
                    let bytes = loan.values_mut::<u8>(&mut some_flags).unwrap();
                    bytes.edit(lender, |bytes| bytes.iter_mut().for_each(|byte| *byte = !*byte))
                });
                let expected = inverted(&longs.slice(start, len));
                assert_same_array(&device.download(&some_longs).unwrap(), &expected);
                let flipped = BooleanArray::new(!flags.values(), flags.nulls().cloned());
                assert_same_array(
                    &device.download(&some_flags).unwrap(),
                    &flipped.slice(start, len),
                );
                if let Some([all_longs, all_flags]) = whole {
                    assert_same_array(&device.download(&all_longs).unwrap(), &longs);
                    assert_same_array(&device.download(&all_flags).unwrap(), &flags);
                }
            }
        }
    });
}

fn a_write_comes_after_queued_readers(lender: &Lender) {
    with_slow_device(lender, |device| {
        for seed in 0..10 {
            let source = integers(seed, MIB);
            let mut column = device.upload(&source).unwrap();
            let narrow = device.cast_lossy(&column, &DataType::Int32).unwrap();
            invert_column(device, lender, &mut column);
            let expected = source.as_primitive::<Int64Type>();
            let expected: Int32Array = expected.unary(|value| value as i32);
            assert_same_array(&device.download(&narrow).unwrap(), &expected);
        }
    });
}

fn a_batch_lends_one_column_to_write(lender: &Lender) {
    with_slow_device(lender, |device| {
        // Small columns share an allocation, and large ones have their own.
        for rows in [100, MIB / 8] {
            let source = nullable_integers(2, rows);
            let mut batch = device.upload(&source).unwrap();
            assert!(matches!(batch.column_by_name_mut("c2"), Err(Error::NoSuchColumn { .. })));
            let invert_c1 = |batch: &mut DeviceBatch| {
                let before = batch.columns()[1].buffers()[0].address();
                let written = lend!(device, lender, |loan| {
                    let values = loan.values_mut::<i64>(batch.column_by_name_mut("c1").unwrap());
                    values.unwrap().edit(lender, invert)
                });
                written == before
            };
            assert_eq!(invert_c1(&mut batch), rows > 100, "in place");
            let expected =
                batch_of([source.column(0).clone(), Arc::new(inverted(source.column(1)))]);
            let clone = batch.clone();
            assert!(!invert_c1(&mut batch), "in place, under a clone");
            assert_same_batch(&device.download(&clone).unwrap(), &expected);
            assert_same_batch(&device.download(&batch).unwrap(), &source);
        }
    });
}

/// Or safe code could spoil the offsets of a column that is trusted.
fn a_shared_buffer_is_copied_first(lender: &Lender) {
    with_slow_device(lender, |device| {
        let source = StringArray::from(vec!["one", "three"]);
        let column = device.upload(&source).unwrap();
        let mut offsets = column.buffers()[0].clone();
        lend!(device, lender, |loan| {
            loan.buffer_mut::<i32>(&mut offsets).unwrap().edit(lender, |offsets| offsets[1] = -7)
        });
        let seen = lend!(device, lender, |loan| loan.buffer::<i32>(&offsets).unwrap().read(lender));
        assert_eq!(seen, [0, -7, 8]);
        assert_same_array(&device.download(&column).unwrap(), &source);
    });
}

/// The strict driver poisons fresh memory, so zeros do not come by luck.
fn new_memory_is_zeroed(lender: &Lender) {
    use DataType::*;
    with_driver(builder(lender), Strict::with_delays(1), |device, strict| {
        for len in [0, 1, 9, 1_000, MIB / 8 + 1] {
            let mut scratch = device.allocate::<i64>(len).unwrap();
            let address = scratch.address();
            assert_eq!((scratch.len(), address % 64), (8 * len, 0));
            let written = lend!(device, lender, |loan| {
                loan.buffer_mut::<i64>(&mut scratch).unwrap().edit(lender, invert)
            });
            assert!(len == 0 || written == address, "scratch space was copied");
            let seen =
                lend!(device, lender, |loan| loan.buffer::<i64>(&scratch).unwrap().read(lender));
            assert!(seen == vec![-1; len]);
        }
        let field = |data_type| Arc::new(Field::new("item", data_type, false));
        let pairs = FixedSizeList(field(Float32), 2);
        let record = Struct([field(Boolean), field(pairs.clone())].into());
        for data_type in [Null, Boolean, Int8, Decimal256(9, 2), FixedSizeBinary(3), pairs, record]
        {
            let column = device.allocate_column(&data_type, 77).unwrap();
            let back = device.download(&column).unwrap();
            back.to_data().validate_full().unwrap();
            assert_eq!((back.data_type(), back.len(), back.null_count()), (&data_type, 77, 0));
            for buffer in all_buffers(&column) {
                assert!(strict.read(buffer).unwrap().iter().all(|&byte| byte == 0), "{data_type}");
            }
        }
        for data_type in [Utf8, BinaryView, List(field(Int8)), Struct([field(Utf8)].into())] {
            assert_wrong_type(device.allocate_column(&data_type, 1));
        }
    });
}

fn new_memory_is_under_the_budget(lender: &Lender) {
    with_device(builder(lender).device_budget(3 * MIB), |device, _| {
        let is_refused = |error| matches!(error, Some(Error::OutOfMemory { .. }));
        let source = integers(0, 2 * MIB);
        let column = device.upload(&source).unwrap();
        let scratch = device.allocate::<u8>(MIB).unwrap();
        assert_eq!(device.statistics().device.used, 3 * MIB);
        for len in [1, usize::MAX / 8, usize::MAX] {
            assert!(is_refused(device.allocate::<i64>(len).err()), "{len}");
            assert!(is_refused(device.allocate_column(&DataType::Int64, len).err()), "{len}");
        }
        drop(scratch);
        let mut clone = column.clone();
        lend!(device, lender, |loan| assert!(is_refused(loan.values_mut::<i64>(&mut clone).err())));
        assert_same_array(&device.download(&clone).unwrap(), &source);
        drop((column, clone));
        assert_eq!(device.allocate::<u8>(3 * MIB).unwrap().len(), 3 * MIB);
    });
}

fn a_column_may_be_dropped_while_lent(lender: &Lender) {
    with_slow_device(lender, |device| {
        let source = integers(0, MIB);
        let column = device.upload(&source).unwrap();
        lend!(device, lender, |loan| {
            let view = loan.values::<i64>(&column).unwrap();
            drop(column);
            device.trim().unwrap();
            let _next_tenant = device.upload(&integers(1, MIB)).unwrap();
            assert_eq!(device.statistics().device.used, 2 * MIB);
            assert!(view.read(lender) == numbers(&source));
        });
        eventually("the memory came back", || device.statistics().device.used == 0);
    });
}

/// Forgetting may leak, so this device is not checked for leaks.
fn a_forgotten_loan_leaves_the_device_usable(lender: &Lender) {
    let strict = Strict::new();
    let device = builder(lender).strict(&strict).build().unwrap();
    let source = integers(0, MIB);
    let read = device.upload(&source).unwrap();
    let mut written = device.upload(&source).unwrap();
    let mut text = device.upload(&StringArray::from(vec!["text"])).unwrap();
    lend!(device, lender, |loan| {
        loan.values::<i64>(&read).unwrap();
        loan.values_mut::<i64>(&mut written).unwrap().edit(lender, invert);
        loan.values_mut::<u8>(&mut text).unwrap().edit(lender, |bytes| bytes[1] = 0xFF);
        mem::forget(loan);
    });
    assert_same_array(&device.download(&written).unwrap(), &inverted(&source));
    assert!(matches!(device.download(&text), Err(Error::InvalidArray { .. })));
    invert_column(&device, lender, &mut written);
    assert_same_array(&device.download(&written).unwrap(), &source);
    drop((read, written, text));
    if !matches!(lender, Lender::Host) {
        // The stream may still use both, and nobody will say when it is done.
        assert!(device.statistics().device.used >= 2 * MIB);
    }
    drop(device);
    assert_eq!(strict.violations(), Vec::<String>::new());
}

fn a_written_column_outlives_its_device(lender: &Lender) {
    let strict = Strict::with_delays(1);
    let device = builder(lender).strict(&strict).build().unwrap();
    let mut column = device.allocate_column(&DataType::Int64, 8).unwrap();
    invert_column(&device, lender, &mut column);
    drop(device);
    assert_eq!(strict.read(&column.buffers()[0]).unwrap(), [0xFF; 64]);
    drop(column);
    assert_clean_in_the_end(&strict);
}

#[track_caller]
fn assert_invalid_argument<T>(result: pinframe::Result<T>) {
    let error = result.err();
    assert!(matches!(error, Some(Error::InvalidArgument { .. })), "{error:?}");
}

fn the_wrong_kind_of_loan_is_refused(lender: &Lender) {
    with_device(standard().device(DeviceSelector::Host), |host, _| match lender {
        // SAFETY: the null stream is always live.
        Lender::Host => assert_invalid_argument(unsafe { host.lend_raw(ptr::null_mut()) }),
        Lender::Stream(stream) | Lender::RawStream(stream) => {
            assert_invalid_argument(host.lend(stream));
            with_device(standard(), |gpu, _| assert_invalid_argument(gpu.lend_to_host()));
        }
    });
}

fn views_are_launch_arguments(gpu: &Gpu) {
    let context = &gpu.context;
    for stream in [gpu.new_stream(), context.default_stream(), context.per_thread_stream()] {
        with_device(standard(), |device, _| {
            let source = Int64Array::from_iter_values(0..1_000);
            let input = device.upload(&source).unwrap().slice(3, 900).unwrap();
            let mut output = device.allocate_column(&DataType::Int64, 900).unwrap();
            let loan = device.lend(&stream).unwrap();
            let from = loan.values::<i64>(&input).unwrap();
            let to = loan.values_mut::<i64>(&mut output).unwrap();
            assert_eq!(loan.validity(&input).unwrap().address(), 0);
            // SAFETY: both views have 900 rows, and are lent to this stream.
            unsafe { gpu.add(&stream, &to, &from, 7, 900) };
            loan.end().unwrap();
            assert_same_array(&device.download(&output).unwrap(), &source.slice(10, 900));
        });
    }
}

fn a_capturing_stream_is_refused(gpu: &Gpu) {
    with_device(standard(), |device, _| {
        let stream = gpu.new_stream();
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        let refusal = device.lend(&stream).map(drop);
        let mut graph = ptr::null_mut();
        // SAFETY: the stream is live, and the graph is only destroyed.
        unsafe {
            let ended = sys::cuStreamEndCapture(stream.cu_stream(), &mut graph);
            ended.result().expect("the capture is intact");
            sys::cuGraphDestroy(graph).result().unwrap();
        }
        assert_invalid_argument(refusal);
        device.lend(&stream).unwrap().end().unwrap();
    });
}

fn another_context(gpu: &Gpu) -> Arc<CudaContext> {
    type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, sys::CUdevice) -> sys::CUresult;
    let (ordinal, card) = (gpu.context.ordinal(), gpu.context.cu_device());
    // Each version of cudarc's bindings has another `cuCtxCreate`, but every driver has this one.
    // SAFETY: that is its signature, and the wrapper becomes the new context's only owner.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        let create = libc::dlsym(driver, c"cuCtxCreate_v2".as_ptr());
        let create = mem::transmute::<*mut libc::c_void, Option<Create>>(create).unwrap();
        let mut context = ptr::null_mut();
        create(&mut context, 0, card).result().unwrap();
        CudaContext::from_raw_context(ordinal, card, context).unwrap()
    }
}

fn a_stream_of_another_context_is_refused(gpu: &Gpu) {
    let other = another_context(gpu);
    with_device(standard(), |device, _| {
        let stream = other.new_stream().unwrap();
        assert_invalid_argument(device.lend(&stream));
        assert_invalid_argument(device.lend(&other.default_stream()));
        // SAFETY: the stream is live.
        assert_invalid_argument(unsafe { device.lend_raw(stream.cu_stream().cast()) });
    });
}

/// Uses each of cudarc's copies on `copier`, between kernels on the loan's stream.
fn copy_views(gpu: &Gpu, device: &Device, loan_on: &Lender, copier: &Arc<CudaStream>) {
    const ROWS: usize = MIB / 8;
    let counting = |first: i64| Int64Array::from_iter_values((first..).take(ROWS));
    let narrow: Int32Array = (0..ROWS as i32 + 3).collect();
    // The cast may still be running when the copies are queued.
    let input = device.cast_lossy(&device.upload(&narrow).unwrap(), &DataType::Int64).unwrap();
    let input = input.slice(3, ROWS).unwrap();
    let [mut copied, mut filled, mut zeroed] =
        [(); 3].map(|()| device.upload(&counting(-9)).unwrap());
    let (loan, stream) = match loan_on {
        Lender::Stream(stream) => (device.lend(stream).unwrap(), stream),
        Lender::RawStream(stream) => {
            // SAFETY: the stream outlives the loan.
            (unsafe { device.lend_raw(stream.cu_stream().cast()) }.unwrap(), stream)
        }
        Lender::Host => panic!("no stream"),
    };

    let from = loan.values::<i64>(&input).unwrap();
    assert_eq!((DeviceSlice::len(&from), from.num_bytes()), (ROWS, 8 * ROWS));
    let mut seen = vec![0; ROWS];
    copier.memcpy_dtoh(&from, &mut seen).unwrap();
    assert!(seen == numbers(&counting(3)));
    assert!(copier.clone_dtoh(&loan.validity(&zeroed).unwrap()).unwrap().is_empty());

    let mut to = loan.values_mut::<i64>(&mut copied).unwrap();
    copier.memcpy_dtod(&from, &mut to).unwrap();
    // SAFETY: the view has `ROWS` rows, and is lent to this stream.
    unsafe { gpu.add(stream, &to, &to, 4, ROWS) };
    let own = copier.clone_dtod(&to).unwrap();
    assert!(copier.clone_dtoh(&own).unwrap() == numbers(&counting(7)));

    let hundreds = numbers(&counting(100)).to_vec();
    copier.memcpy_htod(&hundreds, &mut loan.values_mut::<i64>(&mut filled).unwrap()).unwrap();
    copier.memset_zeros(&mut loan.values_mut::<i64>(&mut zeroed).unwrap()).unwrap();
    loan.end().unwrap();

    assert_same_array(&device.download(&copied).unwrap(), &counting(7));
    assert_same_array(&device.download(&filled).unwrap(), &counting(100));
    assert_same_array(&device.download(&zeroed).unwrap(), &Int64Array::from(vec![0; ROWS]));
    copier.context().check_err().unwrap();
}

fn cudarc_copies_views_on_any_stream(gpu: &Gpu) {
    let context = &gpu.context;
    let streams =
        [gpu.new_stream(), gpu.new_stream(), context.default_stream(), context.per_thread_stream()];
    with_device(standard(), |device, _| {
        for (own, stream) in streams.iter().enumerate() {
            for (other, copier) in streams.iter().enumerate() {
                let _note = on_failure(format!("lent to stream {own}, copied on stream {other}"));
                copy_views(gpu, device, &Lender::Stream(stream.clone()), copier);
                copy_views(gpu, device, &Lender::RawStream(stream.clone()), copier);
            }
        }
    });
}

/// The handle of the per-thread stream names another stream there.
fn cudarc_copies_a_view_on_another_thread(gpu: &Gpu) {
    for stream in [gpu.new_stream(), gpu.context.per_thread_stream()] {
        with_device(standard(), |device, _| {
            let mut column = device.allocate_column(&DataType::Int64, MIB).unwrap();
            let loan = device.lend(&stream).unwrap();
            let mut values = loan.values_mut::<i64>(&mut column).unwrap();
            // SAFETY: the view has that many rows, and is lent to this stream.
            unsafe { gpu.add(&stream, &values, &values, 7, MIB) };
            thread::scope(|scope| {
                scope.spawn(|| {
                    assert!(stream.clone_dtoh(&values).unwrap() == vec![7; MIB]);
                    stream.memcpy_htod(&vec![8; MIB], &mut values).unwrap();
                });
            });
            loan.end().unwrap();
            assert!(numbers(&device.download(&column).unwrap()) == vec![8; MIB]);
        });
    }
}

fn cudarc_copies_a_view_in_another_context(gpu: &Gpu) {
    let other = another_context(gpu);
    with_device(standard(), |device, _| {
        let (stream, copier) = (gpu.new_stream(), other.new_stream().unwrap());
        let mut column = device.allocate_column(&DataType::Int64, MIB).unwrap();
        let loan = device.lend(&stream).unwrap();
        let mut values = loan.values_mut::<i64>(&mut column).unwrap();
        // SAFETY: the view has that many rows, and is lent to this stream.
        unsafe { gpu.add(&stream, &values, &values, 7, MIB) };
        assert!(copier.clone_dtoh(&values).unwrap() == vec![7; MIB]);
        copier.memcpy_htod(&vec![8; MIB], &mut values).unwrap();
        loan.end().unwrap();
        assert!(numbers(&device.download(&column).unwrap()) == vec![8; MIB]);
    });
}

fn a_views_stream_outlives_the_loans(gpu: &Gpu) {
    with_device(standard(), |device, _| {
        let source = integers(0, MIB);
        let copy = {
            let (stream, column) = (gpu.new_stream(), device.upload(&source).unwrap());
            let loan = device.lend(&stream).unwrap();
            let values = loan.values::<i64>(&column).unwrap();
            values.stream().clone_dtod(&values).unwrap()
        };
        assert_eq!(copy.context(), &gpu.context);
        assert!(copy.stream().clone_dtoh(&copy).unwrap() == numbers(&source));
    });
}

fn a_graph_cannot_capture_a_view(gpu: &Gpu) {
    // cudarc keeps the failure in this wrapper, and so away from the other tests.
    let context = CudaContext::new(gpu.context.ordinal()).unwrap();
    with_device(standard(), |device, _| {
        let (stream, source) = (context.new_stream().unwrap(), integers(0, MIB));
        let mut column = device.upload(&source).unwrap();
        let loan = device.lend(&stream).unwrap();
        let mut values = loan.values_mut::<i64>(&mut column).unwrap();
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
        let zeroed = stream.memset_zeros(&mut values);
        // SAFETY: the stream is live, and the call only writes a local.
        let ended = unsafe { sys::cuStreamEndCapture(stream.cu_stream(), &mut ptr::null_mut()) };
        assert!(ended.result().is_err(), "a graph was made, after {zeroed:?}");
        assert!(matches!(loan.end(), Err(Error::Driver { .. })));
        assert_same_array(&device.download(&column).unwrap(), &source);
    });
}

fn cublas_multiplies_views(gpu: &Gpu) {
    const AS_IT_IS: cublas::sys::cublasOperation_t = cublas::sys::cublasOperation_t::CUBLAS_OP_N;
    let stream = gpu.new_stream();
    for blas_stream in [stream.clone(), gpu.new_stream()] {
        let blas = CudaBlas::new(blas_stream).unwrap();
        with_device(standard(), |device, _| {
            // Each holds a matrix of 2 by 2, column after column.
            let left = device.upload(&Float32Array::from(vec![1.0, 3.0, 2.0, 4.0])).unwrap();
            let right = device.upload(&Float32Array::from(vec![5.0, 7.0, -6.0, -8.0])).unwrap();
            let mut product = device.allocate_column(&DataType::Float32, 4).unwrap();
            let loan = device.lend(&stream).unwrap();
            let [a, b] = [&left, &right].map(|column| loan.values::<f32>(column).unwrap());
            let mut c = loan.values_mut::<f32>(&mut product).unwrap();
            let shape = GemmConfig {
                transa: AS_IT_IS,
                transb: AS_IT_IS,
                m: 2,
                n: 2,
                k: 2,
                alpha: 1.0_f32,
                lda: 2,
                ldb: 2,
                beta: 0.0,
                ldc: 2,
            };
            let mut sum = 0.0_f32;
            // SAFETY: each view has the four values that these shapes reach.
            unsafe {
                blas.gemm(shape, &a, &b, &mut c).unwrap();
                blas.asum(AsumConfig { n: 4, incx: 1 }, &c, &mut sum).unwrap();
            }
            loan.end().unwrap();
            assert_eq!(sum, 134.0);
            let expected = Float32Array::from(vec![19.0, 43.0, -22.0, -50.0]);
            assert_same_array(&device.download(&product).unwrap(), &expected);
        });
    }
}
