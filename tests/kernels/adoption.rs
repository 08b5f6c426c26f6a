//! Columns of foreign memory, and what becomes of its owners.

use std::sync::Arc;
use std::time::Duration;
use std::{panic, ptr, thread};

use arrow_array::{Array, BooleanArray, Decimal128Array, Int64Array, StringArray, UInt32Array};
use arrow_buffer::ToByteSlice;
use arrow_schema::UnionMode::Sparse;
use arrow_schema::{DataType, Field, TimeUnit};
use cudarc::driver::CudaContext;
use libtest_mimic::Trial;
use pinframe::testing::Strict;
use pinframe::{Device, DeviceBatch, DeviceColumn, DeviceSelector, Error, MAX_NESTING};
use rand::Rng;

use crate::devices::{assert_clean_in_the_end, miniature, standard, with_device, with_driver};
use crate::foreign::{Drops, Memory, Parts, adopt_exactly, adopt_shifted};
use crate::gpu::{Gpu, gpu_trial};
use crate::support::arrays::{self, array, window};
use crate::support::oracle::{Keys, assert_same_array, compare_rows};
use crate::support::rig::assert_clean;
use crate::support::schemas::{self, layouts};
use crate::support::seeds::{for_each_seed, on_failure, seeded};
use crate::{eventually, trial};

pub(crate) fn trials() -> Vec<Trial> {
    let anywhere: [(_, fn()); _] = named![
        every_layout_at_any_offset_and_alignment,
        random_nested_arrays,
        only_a_misaligned_buffer_is_copied,
        adopted_memory_is_outside_the_budget,
        adopted_memory_alone_is_not_spilled,
        adopted_memory_that_was_spilled_with_other_counts_once_it_is_back,
        an_owner_goes_once_after_the_last_handle,
        an_owner_outlives_the_work_on_its_memory,
        dropping_the_device_waits_for_an_owner_that_is_going,
        an_owner_may_use_the_device_as_it_goes,
        an_owner_may_hold_the_last_handle_of_the_device,
        an_owner_may_panic_as_it_goes,
        an_impossible_range_is_refused,
        the_builder_refuses_missing_extra_and_short_parts,
        the_builder_refuses_impossible_types_and_sizes,
        the_builder_refuses_parts_of_another_device,
    ];
    let on_a_gpu: [(_, fn(&Gpu)); _] =
        named![a_slice_of_any_type_or_length, memory_that_the_gpu_cannot_read_is_refused];
    let anywhere = anywhere.map(|(name, test)| trial(name, test));
    anywhere.into_iter().chain(on_a_gpu.map(|(name, test)| gpu_trial(name, test))).collect()
}

/// Checks a download, and the kernels that read the memory: a concat and a filter.
#[track_caller]
fn assert_usable(device: &Device, column: &DeviceColumn, source: &dyn Array) {
    assert_same_array(&device.download(column).unwrap(), source);
    let rows = source.len();
    let twice = device.concat(&[column.clone(), column.clone()]).unwrap();
    let twice = device.download(&twice).unwrap();
    let all = device.upload(&BooleanArray::from(vec![true; rows])).unwrap();
    let kept = device.download(&device.filter(column, &all).unwrap()).unwrap();
    for copy in [twice.slice(0, rows), twice.slice(rows, rows), kept] {
        copy.to_data().validate_full().unwrap();
        compare_rows(Keys::LookedUp, &copy.to_data(), &source.to_data()).unwrap();
    }
}

/// The same buffers, with the rows chosen by the offset alone.
fn windowed(whole: &dyn Array, start: usize, len: usize) -> Parts {
    let parts = Parts::of(whole);
    Parts { offset: parts.offset + start, len, ..parts }
}

fn every_layout_at_any_offset_and_alignment() {
    with_driver(miniature(), Strict::with_delays(1), |device, _| {
        for (seed, data_type) in (0..).zip(layouts()) {
            let whole = array(&mut seeded(seed), &data_type, 131);
            for (start, len, shift) in
                [(0, 131, 0), (3, 70, 1), (67, 64, 4), (9, 1, 8), (131, 0, 0)]
            {
                let _note = on_failure(format!("{len} rows from {start} of {data_type}, +{shift}"));
                let parts = windowed(&whole, start, len);
                let column = match shift {
                    0 => parts.adopt(device),
                    _ => parts.build(device, &|bytes| adopt_shifted(device, bytes, shift)),
                };
                assert_usable(device, &column.unwrap(), &whole.slice(start, len));
            }
        }
    });
}

fn random_nested_arrays() {
    with_device(miniature(), |device, _| {
        for_each_seed(150, |random| {
            let field = schemas::field(random, 200);
            let _note = on_failure(field.data_type().to_string());
            let whole = arrays::column(random, &field, 100);
            let ((start, len), shift) = (window(random, 100), random.random_range(0..=16));
            let parts = windowed(&whole, start, len);
            let column = parts.build(device, &|bytes| adopt_shifted(device, bytes, shift));
            assert_usable(device, &column.unwrap(), &whole.slice(start, len));
        });
    });
}

fn only_a_misaligned_buffer_is_copied() {
    with_device(standard(), |device, _| {
        let decimals = Decimal128Array::from_iter_values((0..999).map(|row| row << 70 | row));
        let indices = device.upload(&UInt32Array::from(vec![998, 0])).unwrap();
        for (shift, is_shared) in [(0, true), (8, false), (16, true), (48, true), (63, false)] {
            let buffer = adopt_shifted(device, decimals.values().inner(), shift);
            let builder = device.column_builder(decimals.data_type(), 999);
            let column = builder.buffer(buffer.clone()).build().unwrap();
            let address = column.buffers()[0].address();
            assert_eq!((address == buffer.address(), address % 16), (is_shared, 0), "+{shift}");
            assert_usable(device, &column, &decimals);
            let ends = Decimal128Array::from(vec![decimals.value(998), 0]);
            assert_same_array(
                &device.download(&device.take(&column, &indices).unwrap()).unwrap(),
                &ends,
            );
        }
    });
}

fn adopted_memory_is_outside_the_budget() {
    with_device(standard().device_budget(64), |device, _| {
        let (column, _) = owned_numbers(device, ());
        assert_eq!(device.statistics().device.used, 0);
        assert_same_array(&device.download(&column).unwrap(), &numbers());
    });
}

fn adopted_memory_alone_is_not_spilled() {
    with_device(standard().device_budget(100_000), |device, _| {
        let adopted = device.spillable(owned_numbers(device, ()).0).unwrap();
        let own = device.spillable(device.upload(&numbers()).unwrap()).unwrap();
        device.upload(&numbers()).unwrap();
        assert_eq!((adopted.is_on_device(), own.is_on_device()), (true, false));
    });
}

fn adopted_memory_that_was_spilled_with_other_counts_once_it_is_back() {
    with_device(standard().device_budget(100_000), |device, _| {
        let own = device.allocate_column(&DataType::Int8, numbers().len()).unwrap();
        let columns = [("adopted", owned_numbers(device, ()).0), ("own", own)];
        let table = device.spillable(DeviceBatch::from_columns(columns).unwrap()).unwrap();
        for _ in 0..2 {
            device.allocate::<u8>(95_000).unwrap();
            assert!(!table.is_on_device());
            let back = device.download(&*table.get(device).unwrap()).unwrap();
            assert_same_array(back.column(0), &numbers());
        }
    });
}

fn numbers() -> Int64Array {
    Int64Array::from_iter_values(0..10_000)
}

/// [`numbers`] in foreign memory, whose owner also holds `extra`.
fn owned_numbers(device: &Device, extra: impl Send + Sync + 'static) -> (DeviceColumn, Drops) {
    let source = numbers();
    let bytes = source.values().to_byte_slice();
    let memory = Memory::new(device, bytes);
    let drops = memory.drops.clone();
    let buffer = memory.adopt(device, (0, bytes.len()), extra);
    (device.column_builder(&DataType::Int64, source.len()).buffer(buffer).build().unwrap(), drops)
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn an_owner_goes_once_after_the_last_handle() {
    let strict = Strict::new();
    let device = standard().strict(&strict).build().unwrap();
    let (column, drops) = owned_numbers(&device, ());
    let slice = column.slice(9_000, 5).unwrap();
    drop(column);
    device.trim().unwrap();
    assert_eq!(drops.count(), 0);
    assert_same_array(&device.download(&slice).unwrap(), &numbers().slice(9_000, 5));
    drop(slice);
    eventually("the owner was dropped", || drops.count() == 1);

    let (survivor, later_drops) = owned_numbers(&device, ());
    drop(device);
    assert_eq!(later_drops.count(), 0);
    drop(survivor);
    eventually("an owner was dropped after its device", || later_drops.count() == 1);
    assert_clean_in_the_end(&strict);
    assert_eq!((drops.count(), later_drops.count()), (1, 1));
}

fn an_owner_outlives_the_work_on_its_memory() {
    with_driver(standard(), Strict::with_delays(2), |device, _| {
        for _ in 0..30 {
            let (column, drops) = owned_numbers(device, ());
            let floats = device.cast_lossy(&column, &DataType::Float64).unwrap();
            drop(column);
            device.trim().unwrap();
            let back = device.cast_lossy(&floats, &DataType::Int64).unwrap();
            assert_same_array(&device.download(&back).unwrap(), &numbers());
            eventually("the owner was dropped", || drops.count() == 1);
        }
    });
}

fn dropping_the_device_waits_for_an_owner_that_is_going() {
    let strict = Strict::new();
    let device = standard().strict(&strict).build().unwrap();
    let slow = OnDrop(|| thread::sleep(Duration::from_millis(100)));
    let (column, drops) = owned_numbers(&device, slow);
    drop(column);
    eventually("the owner began to go", || drops.count() == 1);
    drop(device);
    assert_clean(&strict);
}

/// The drop runs inside pinframe, which must hold no lock meanwhile.
fn an_owner_may_use_the_device_as_it_goes() {
    let strict = Strict::new();
    let device = standard().strict(&strict).build().unwrap();
    let (inner, inner_drops) = owned_numbers(&device, ());
    let handle = device.clone();
    let busy = OnDrop(move || {
        assert_same_array(
            &handle.download(&handle.upload(&numbers()).unwrap()).unwrap(),
            &numbers(),
        );
        handle.trim().unwrap();
    });
    drop(owned_numbers(&device, (busy, inner)));
    eventually("the column that the owner held was released", || inner_drops.count() == 1);
    assert_eq!(device.statistics().downloads.bytes(), 80_000);
    drop(device);
    assert_clean_in_the_end(&strict);
}

fn an_owner_may_hold_the_last_handle_of_the_device() {
    let strict = Strict::new();
    let device = standard().strict(&strict).build().unwrap();
    let (column, drops) = owned_numbers(&device, device.clone());
    drop(device);
    drop(column);
    eventually("the owner was dropped", || drops.count() == 1);
    assert_clean_in_the_end(&strict);
}

fn an_owner_may_panic_as_it_goes() {
    with_device(standard(), |device, _| {
        // Either the background thread or `trim` drops it.
        for trims in [false, true] {
            let (column, drops) =
                owned_numbers(device, OnDrop(|| panic::resume_unwind(Box::new(()))));
            drop(column);
            if trims {
                device.trim().unwrap();
            }
            eventually("the owner was dropped", || drops.count() == 1);
        }
        let (column, drops) = owned_numbers(device, ());
        assert_usable(device, &column, &numbers());
        drop(column);
        eventually("a later owner was dropped", || drops.count() == 1);
    });
}

fn an_impossible_range_is_refused() {
    with_device(standard(), |device, _| {
        let mut ranges = vec![(0, 8, None), (u64::MAX - 3, 8, None), (4_096, usize::MAX, None)];
        let memory = Memory::new(device, &[0; 8]);
        if !device.info().is_gpu() {
            ranges.push((memory.address, 8, Some(ptr::null_mut())));
        }
        for (address, bytes, stream) in ranges {
            let owner = Memory::new(device, &[0]);
            let drops = owner.drops.clone();
            // SAFETY: a buffer, if one came of it, would not be read.
            let refusal = unsafe { device.adopt_raw(address, bytes, stream, owner) };
            assert!(matches!(refusal, Err(Error::InvalidArgument { .. })), "{refusal:?}");
            eventually("the refused owner was dropped", || drops.count() == 1);
        }
    });
}

#[track_caller]
fn assert_invalid(device: &Device, parts: &Parts, change: &str) {
    let refusal = parts.adopt(device);
    let data_type = &parts.data_type;
    assert!(
        matches!(refusal, Err(Error::InvalidArray { .. })),
        "{data_type}, {change}: {refusal:?}"
    );
}

fn the_builder_refuses_missing_extra_and_short_parts() {
    use DataType::*;
    with_device(standard(), |device, _| {
        for (seed, data_type) in (0..).zip(layouts()) {
            let whole = array(&mut seeded(seed), &data_type, 100);
            // After a round trip, no buffer has a byte to spare.
            let sound = Parts::of(&device.download(&device.upload(&whole).unwrap()).unwrap());
            sound.adopt(device).unwrap();
            let refuse = |change: &str, apply: &dyn Fn(&mut Parts)| {
                let mut parts = sound.clone();
                apply(&mut parts);
                assert_invalid(device, &parts, change);
            };
            let stranger = Parts::of(&UInt32Array::from(vec![1; 1_000]));
            refuse("an extra child", &|parts| parts.children.push(stranger.clone()));
            refuse("a short bitmap", &|parts| parts.validity = Some(vec![0xFF; 12]));
            if matches!(data_type, Null | Union(..) | RunEndEncoded(..)) {
                refuse("a bitmap", &|parts| parts.validity = Some(vec![0xFF; 13]));
            }
            let has_payloads = matches!(data_type, BinaryView | Utf8View);
            if !has_payloads {
                refuse("an extra buffer", &|parts| parts.buffers.push(vec![0; 4_096]));
            }
            if !sound.buffers.is_empty() {
                let kept = if has_payloads { 0 } else { sound.buffers.len() - 1 };
                refuse("a missing buffer", &|parts| parts.buffers.truncate(kept));
            }
            let sized_by_rows = match data_type {
                FixedSizeBinary(0) => 0,
                ListView(_) | LargeListView(_) | Union(..) => sound.buffers.len(),
                _ => sound.buffers.len().min(1),
            };
            for buffer in 0..sized_by_rows {
                refuse("a short buffer", &|parts| _ = parts.buffers[buffer].pop());
                refuse("an offset", &|parts| (parts.offset, parts.validity) = (8, None));
            }
            if !sound.children.is_empty() {
                refuse("a missing child", &|parts| _ = parts.children.pop());
                refuse("a child of another type", &|parts| parts.children[0] = stranger.clone());
                if let Struct(_) | FixedSizeList(_, 1..) | Union(_, Sparse) | RunEndEncoded(..) =
                    data_type
                {
                    refuse("a short child", &|parts| parts.children.last_mut().unwrap().len -= 1);
                }
            }
        }
    });
}

fn the_builder_refuses_impossible_types_and_sizes() {
    use DataType::*;
    with_device(standard(), |device, _| {
        let of = |data_type, len, buffers: usize, children: &[&Parts]| Parts {
            data_type,
            len,
            offset: 0,
            validity: None,
            buffers: vec![vec![0; 64]; buffers],
            children: children.iter().copied().cloned().collect(),
        };
        let field = |data_type| Arc::new(Field::new("item", data_type, true));
        let (floats, longs) = (of(Float64, 1, 1, &[]), of(Int64, 1, 1, &[]));
        let impossible = [
            of(Int64, usize::MAX / 8 + 2, 1, &[]),
            of(Utf8, usize::MAX, 2, &[]),
            Parts { offset: usize::MAX, ..of(Int8, 2, 1, &[]) },
            Parts { offset: usize::MAX, ..of(Null, 2, 0, &[]) },
            of(FixedSizeList(field(Int64), 4), usize::MAX / 4 + 1, 0, &[&longs]),
            of(FixedSizeBinary(-1), 0, 1, &[]),
            of(FixedSizeList(field(Int64), -1), 0, 0, &[&longs]),
            of(schemas::dictionary(Float64, Int64), 1, 1, &[&longs]),
            of(RunEndEncoded(field(Float64), field(Int64)), 1, 0, &[&floats, &longs]),
            of(Map(field(Int64), false), 1, 1, &[&longs]),
            of(Time32(TimeUnit::Nanosecond), 1, 1, &[]),
        ];
        for parts in &impossible {
            assert_invalid(device, parts, &format!("{} rows from {}", parts.len, parts.offset));
        }

        let mut nested = longs;
        for _ in 0..=MAX_NESTING {
            nested = of(Struct([field(nested.data_type.clone())].into()), 1, 0, &[&nested]);
        }
        let refusal = nested.adopt(device);
        assert!(matches!(refusal, Err(Error::NestingTooDeep { .. })), "{refusal:?}");
    });
}

fn the_builder_refuses_parts_of_another_device() {
    with_device(standard(), |device, _| {
        let other = standard().build().unwrap();
        let (ours, theirs) = (device.allocate::<u8>(8).unwrap(), adopt_exactly(&other, &[0; 8]));
        let text = other.upload(&StringArray::from(vec!["a"])).unwrap();
        let keys =
            || device.column_builder(&schemas::dictionary(DataType::Int8, DataType::Utf8), 1);
        let builders = [
            device.column_builder(&DataType::Int8, 1).buffer(theirs.clone()),
            device.column_builder(&DataType::Int8, 1).buffer(ours.clone()).validity(theirs),
            keys().buffer(ours).child(text),
        ];
        for builder in builders {
            let refusal = builder.build();
            assert!(matches!(refusal, Err(Error::WrongDevice { .. })), "{refusal:?}");
        }
    });
}

fn a_slice_of_any_type_or_length(gpu: &Gpu) {
    // cudarc frees a slice without making its context current, unless that has made a stream. It
    // keeps the error for the next call.
    let streamless = CudaContext::new(gpu.context.ordinal()).unwrap();
    for stream in [gpu.new_stream(), streamless.default_stream()] {
        with_device(standard(), |device, _| {
            let source = numbers();
            let slices = [stream.clone_htod(&source.values()[..]), stream.null::<i64>()];
            for (slice, rows) in slices.into_iter().zip([source.len(), 0]) {
                let buffer = device.adopt(slice.unwrap()).unwrap();
                assert_eq!(buffer.len(), 8 * rows);
                let column = device.column_builder(&DataType::Int64, rows).buffer(buffer).build();
                assert_usable(device, &column.unwrap(), &source.slice(0, rows));
            }
            eventually("the slices were dropped", || Arc::strong_count(&stream) == 1);
            stream.context().check_err().unwrap();
        });
    }
    with_device(standard().device(DeviceSelector::Host), |host, _| {
        let refusal = host.adopt(gpu.new_stream().alloc_zeros::<u8>(8).unwrap());
        assert!(matches!(refusal, Err(Error::InvalidArgument { .. })), "{refusal:?}");
    });
}

fn memory_that_the_gpu_cannot_read_is_refused(_: &Gpu) {
    with_device(standard(), |device, _| {
        let ordinary = vec![0_u8; 64];
        // SAFETY: a buffer, if one came of it, would not be read.
        let refusal = unsafe { device.adopt_raw(ordinary.as_ptr() as u64, 64, None, ordinary) };
        assert!(matches!(refusal, Err(Error::InvalidArgument { .. })), "{refusal:?}");
    });
}
