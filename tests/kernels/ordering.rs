//! Who waits for whom, seen with a gate: a kernel that holds its stream back until the test opens it.
//!
//! A gate that stays shut for five seconds gives up. So a call that wrongly waits does not hang,
//! and [`Scene::open`] finds that the gate is no longer shut.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{mem, ptr, thread};

use arrow_array::{BooleanArray, Float64Array, Int64Array};
use arrow_schema::DataType;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, LaunchConfig, PushKernelArg, result, sys,
};
use libtest_mimic::Trial;
use pinframe::testing::Strict;
use pinframe::{Device, DeviceColumn, MemoryKind};

use crate::devices::{assert_clean_in_the_end, standard, with_device};
use crate::eventually;
use crate::foreign::Memory;
use crate::gpu::{Gpu, gpu_trial, grid};
use crate::support::MIB;
use crate::support::oracle::assert_same_array;

/// Enough for a column to have an allocation of its own.
const ROWS: usize = MIB / 8;
const BUDGET: usize = 16 * MIB;

pub(crate) fn trials() -> Vec<Trial> {
    let tests: [(_, fn(&Scene)); _] = named![
        the_host_does_not_wait,
        a_second_stream_sees_the_writes,
        a_download_sees_the_writes,
        cudarcs_copy_on_the_loans_stream_does_not_wait,
        cudarcs_copy_on_another_stream_sees_the_writes,
        a_kernel_sees_cudarcs_copy_on_another_stream,
        work_behind_a_forgotten_guard_ends_before_the_loan,
        wait_for_waits,
        memory_under_a_queued_read_is_not_reused,
        an_allocation_waits_for_memory_that_is_on_its_way_back,
        a_write_in_place_waits_for_a_stream_that_reads,
        a_write_in_place_waits_for_a_cast_that_reads,
        a_copy_made_for_writing_has_the_earlier_writes,
        unrelated_work_goes_on,
        adopted_memory_is_read_after_its_writes,
        an_owner_outlives_a_queued_read,
        a_device_may_be_dropped_under_a_queued_read,
    ];
    let on_both_streams = |(name, test)| {
        [
            gpu_trial(format!("{name}::on_a_stream"), move |gpu| play(gpu, gpu.new_stream(), test)),
            gpu_trial(format!("{name}::on_the_null_stream"), move |gpu| {
                play(gpu, gpu.context.default_stream(), test);
            }),
        ]
    };
    tests.into_iter().flat_map(on_both_streams).collect()
}

/// Loading a kernel and pinning wait for the gate. So the test first runs with the gate open.
fn play(gpu: &Gpu, gated: Arc<CudaStream>, test: fn(&Scene)) {
    with_device(standard().device_budget(BUDGET), |device, _| {
        device.reserve(MemoryKind::Pinned, BUDGET).unwrap();
        let (free, gate) = (gpu.new_stream(), Gate::new(gpu));
        for is_rehearsal in [true, false] {
            test(&Scene { gpu, device, gated: &gated, free: &free, gate: &gate, is_rehearsal });
            gpu.context.synchronize().unwrap();
            eventually("all memory came back", || device.statistics().device.used == 0);
        }
    });
}

/// The words that the kernel `gate` shares with the host.
#[repr(C)]
struct Flags {
    is_open: AtomicU32,
    has_ended: AtomicU32,
}

struct Gate<'a> {
    gpu: &'a Gpu,
    flags: &'a Flags,
    flags_on_gpu: u64,
}

impl<'a> Gate<'a> {
    fn new(gpu: &'a Gpu) -> Self {
        gpu.context.bind_to_thread().unwrap();
        // SAFETY: the allocation fits the flags, is zeroed before use, and lasts until the drop.
        unsafe {
            let on_host = result::malloc_host(size_of::<Flags>(), sys::CU_MEMHOSTALLOC_DEVICEMAP);
            let (on_host, mut flags_on_gpu) = (on_host.unwrap(), 0);
            on_host.write_bytes(0, size_of::<Flags>());
            sys::cuMemHostGetDevicePointer_v2(&mut flags_on_gpu, on_host, 0).result().unwrap();
            Self { gpu, flags: &*on_host.cast(), flags_on_gpu }
        }
    }
}

impl Drop for Gate<'_> {
    fn drop(&mut self) {
        self.flags.is_open.store(1, Ordering::SeqCst);
        if self.gpu.context.synchronize().is_ok() {
            // SAFETY: no kernel runs any longer.
            let _ = unsafe { result::free_host(ptr::from_ref(self.flags).cast_mut().cast()) };
        }
    }
}

struct Scene<'a> {
    gpu: &'a Gpu,
    device: &'a Device,
    gated: &'a Arc<CudaStream>,
    free: &'a Arc<CudaStream>,
    gate: &'a Gate<'a>,
    is_rehearsal: bool,
}

impl Scene<'_> {
    fn shut(&self) {
        let Gate { flags, flags_on_gpu, .. } = self.gate;
        flags.is_open.store(self.is_rehearsal.into(), Ordering::SeqCst);
        flags.has_ended.store(0, Ordering::SeqCst);
        let kernel = self.gpu.kernel("gate");
        let alone = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the kernel takes the flags, which outlive it.
        unsafe { self.gated.launch_builder(&kernel).arg(flags_on_gpu).launch(alone) }.unwrap();
    }

    #[track_caller]
    fn assert_still_shut(&self, after: &str) {
        let has_ended = self.gate.flags.has_ended.load(Ordering::SeqCst) != 0;
        assert!(self.is_rehearsal || !has_ended, "{after} waited for the gate");
    }

    #[track_caller]
    fn open(&self) {
        self.assert_still_shut("something");
        self.gate.flags.is_open.store(1, Ordering::SeqCst);
    }

    fn let_wrong_work_run(&self) {
        thread::sleep(Duration::from_millis(30));
    }

    /// Checks what holds only while the gate is shut.
    #[track_caller]
    fn assert_meanwhile(&self, what: &str, holds: impl FnOnce() -> bool) {
        if !self.is_rehearsal {
            self.let_wrong_work_run();
            let held = holds();
            self.assert_still_shut("something");
            assert!(held, "expected while the gate is shut: {what}");
        }
    }

    /// Checks that `call` returns only once the gate is open, and opens it.
    #[track_caller]
    fn open_for<T: Send>(&self, call: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let caller = scope.spawn(call);
            self.assert_meanwhile("the call waits", || !caller.is_finished());
            self.open();
            caller.join().unwrap()
        })
    }

    /// Checks that the free stream waits for the gate, and opens it.
    #[track_caller]
    fn open_for_the_free_stream(&self) {
        let end = self.free.record_event(None).unwrap();
        self.assert_meanwhile("the other stream waits", || !end.try_is_complete().unwrap());
        self.open();
    }

    fn upload(&self, first: i64) -> DeviceColumn {
        self.device.upload(&counting_from(first)).unwrap()
    }

    /// Queues a new column of `source + addend`.
    fn plus(&self, stream: &CudaStream, source: &DeviceColumn, addend: i64) -> DeviceColumn {
        let mut sums = self.device.allocate_column(&DataType::Int64, ROWS).unwrap();
        let loan = self.device.lend(stream).unwrap();
        let from = loan.values::<i64>(source).unwrap();
        let to = loan.values_mut::<i64>(&mut sums).unwrap();
        // SAFETY: every column here has `ROWS` rows, and both are lent to this stream.
        unsafe { self.gpu.add(stream, &to, &from, addend, ROWS) };
        loan.end().unwrap();
        sums
    }

    /// Queues `column += addend`, and tells whether that is in place.
    fn increase(&self, stream: &CudaStream, column: &mut DeviceColumn, addend: i64) -> bool {
        let address = column.buffers()[0].address();
        let loan = self.device.lend(stream).unwrap();
        let values = loan.values_mut::<i64>(column).unwrap();
        // SAFETY: every column here has `ROWS` rows, and it is lent to this stream.
        unsafe { self.gpu.add(stream, &values, &values, addend, ROWS) };
        values.address() == address
    }

    #[track_caller]
    fn assert_counts_from(&self, column: &DeviceColumn, first: i64) {
        assert_same_array(&self.device.download(column).unwrap(), &counting_from(first));
    }

    #[track_caller]
    fn assert_floats_count_from(&self, column: &DeviceColumn, first: i64) {
        let expected: Float64Array = counting_from(first).unary(|number| number as f64);
        assert_same_array(&self.device.download(column).unwrap(), &expected);
    }
}

fn counting_from(first: i64) -> Int64Array {
    Int64Array::from_iter_values((first..).take(ROWS))
}

fn the_host_does_not_wait(scene: &Scene) {
    let (device, source) = (scene.device, scene.upload(0));
    scene.shut();
    let sums = scene.plus(scene.gated, &source, 1);
    scene.assert_still_shut("a loan");
    let floats = device.cast_lossy(&sums, &DataType::Float64).unwrap();
    scene.assert_still_shut("a lossy cast");
    let later = scene.plus(scene.free, &sums, 1);
    scene.assert_still_shut("a loan to another stream");
    drop((source, sums));
    device.statistics();
    scene.assert_still_shut("a drop");
    scene.open();
    scene.assert_floats_count_from(&floats, 1);
    scene.assert_counts_from(&later, 2);
}

fn a_second_stream_sees_the_writes(scene: &Scene) {
    let mut column = scene.upload(0);
    scene.shut();
    assert!(scene.increase(scene.gated, &mut column, 1));
    let sums = scene.plus(scene.free, &column, 10);
    scene.open_for_the_free_stream();
    scene.assert_counts_from(&sums, 11);
}

fn a_download_sees_the_writes(scene: &Scene) {
    let mut column = scene.upload(0);
    scene.shut();
    scene.increase(scene.gated, &mut column, 1);
    let few = column.slice(5, 10).unwrap();
    let back = thread::scope(|scope| {
        let small = scope.spawn(|| scene.device.download(&few).unwrap());
        let large = scene.open_for(|| scene.device.download(&column).unwrap());
        [large, small.join().unwrap()]
    });
    assert_same_array(&back[0], &counting_from(1));
    assert_same_array(&back[1], &counting_from(1).slice(5, 10));
}

fn wait_for_waits(scene: &Scene) {
    let (read, mut written) = (scene.upload(0), scene.upload(0));
    scene.shut();
    let _sums = scene.plus(scene.gated, &read, 1);
    scene.increase(scene.gated, &mut written, 1);
    scene.device.wait_for(&read).unwrap();
    scene.assert_still_shut("a wait for a column that is only read");
    scene.open_for(|| scene.device.wait_for(&written).unwrap());
}

fn memory_under_a_queued_read_is_not_reused(scene: &Scene) {
    let (device, source) = (scene.device, scene.upload(0));
    let address = source.buffers()[0].address();
    scene.shut();
    let sums = scene.plus(scene.gated, &source, 1);
    drop(source);
    scene.assert_meanwhile("it counts as used", || device.statistics().device.used == 2 * MIB);
    let tenants = [-1, -2, -3].map(|first| scene.upload(first));
    scene.assert_meanwhile("nobody else has it", || {
        tenants.iter().all(|tenant| tenant.buffers()[0].address() != address)
    });
    scene.open();
    scene.assert_counts_from(&sums, 1);
    scene.assert_counts_from(&tenants[0], -1);
}

fn an_allocation_waits_for_memory_that_is_on_its_way_back(scene: &Scene) {
    let source = scene.upload(0);
    scene.shut();
    let sums = scene.plus(scene.gated, &source, 1);
    drop(source);
    scene.open_for(|| scene.device.allocate::<u8>(BUDGET - MIB).unwrap());
    scene.assert_counts_from(&sums, 1);
}

fn a_write_in_place_waits_for_a_stream_that_reads(scene: &Scene) {
    let mut column = scene.upload(0);
    scene.shut();
    let sums = scene.plus(scene.gated, &column, 1);
    assert!(scene.increase(scene.free, &mut column, 10), "not in place");
    scene.open_for_the_free_stream();
    scene.assert_counts_from(&sums, 1);
    scene.assert_counts_from(&column, 10);
}

fn a_write_in_place_waits_for_a_cast_that_reads(scene: &Scene) {
    let mut column = scene.upload(0);
    scene.shut();
    scene.increase(scene.gated, &mut column, 1);
    let floats = scene.device.cast_lossy(&column, &DataType::Float64).unwrap();
    assert!(scene.increase(scene.free, &mut column, 10), "not in place");
    scene.open_for_the_free_stream();
    scene.assert_floats_count_from(&floats, 1);
    scene.assert_counts_from(&column, 11);
}

fn a_copy_made_for_writing_has_the_earlier_writes(scene: &Scene) {
    let mut column = scene.upload(0);
    scene.shut();
    scene.increase(scene.gated, &mut column, 1);
    let mut clone = column.clone();
    assert!(!scene.increase(scene.free, &mut clone, 10), "in place, under a clone");
    scene.open_for_the_free_stream();
    scene.assert_counts_from(&column, 1);
    scene.assert_counts_from(&clone, 11);
}

fn unrelated_work_goes_on(scene: &Scene) {
    let device = scene.device;
    let unrelated_work = |beside: &str| {
        let column = scene.upload(7);
        let mask = BooleanArray::from_unary(&counting_from(0), |row| row >= 100);
        let mask = device.upload(&mask).unwrap();
        scene.assert_still_shut(&format!("an upload beside {beside}"));
        scene.assert_counts_from(&column, 7);
        scene.assert_still_shut(&format!("a download beside {beside}"));
        let kept = device.download(&device.filter(&column, &mask).unwrap()).unwrap();
        assert_same_array(&kept, &counting_from(7).slice(100, ROWS - 100));
        scene.assert_still_shut(&format!("a filter beside {beside}"));
    };
    let mut held = scene.upload(0);
    scene.shut();
    scene.increase(scene.gated, &mut held, 1);
    unrelated_work("a user's kernel");
    let floats = device.cast_lossy(&held, &DataType::Float64).unwrap();
    unrelated_work("a queued cast");
    thread::scope(|scope| {
        let download = scope.spawn(|| scene.assert_floats_count_from(&floats, 1));
        scene.assert_meanwhile("the download waits", || !download.is_finished());
        unrelated_work("a waiting download");
        scene.open();
    });
}

fn adopted_memory_is_read_after_its_writes(scene: &Scene) {
    let (device, stream) = (scene.device, scene.gated);
    let zeros = || stream.alloc_zeros::<i64>(ROWS).unwrap();
    let (mut slice, raw) = (zeros(), zeros());
    let (address, source) = (raw.device_ptr(stream).0, scene.upload(0));
    scene.shut();
    let (loan, kernel) = (device.lend(stream).unwrap(), scene.gpu.kernel("add"));
    let from = loan.values::<i64>(&source).unwrap();
    // SAFETY: all three have `ROWS` rows, and the slices' owners outlive the kernels.
    let raw = unsafe {
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(&mut slice).arg(&from).arg(&1_i64).arg(&ROWS);
        launch.launch(grid(ROWS)).unwrap();
        scene.gpu.add(stream, &address, &from, 2, ROWS);
        device.adopt_raw(address, 8 * ROWS, Some(stream.cu_stream().cast()), raw).unwrap()
    };
    loan.end().unwrap();
    let [slice, raw] = [device.adopt(slice).unwrap(), raw].map(|buffer| {
        device.column_builder(&DataType::Int64, ROWS).buffer(buffer).build().unwrap()
    });
    scene.assert_still_shut("an adoption");
    thread::scope(|scope| {
        scope.spawn(|| scene.assert_counts_from(&slice, 1));
        scene.open_for(|| scene.assert_counts_from(&raw, 2));
    });
}

fn an_owner_outlives_a_queued_read(scene: &Scene) {
    let device = scene.device;
    let memory = Memory::new(device, counting_from(0).values().inner());
    let drops = memory.drops.clone();
    let builder = device.column_builder(&DataType::Int64, ROWS);
    let source = builder.buffer(memory.adopt(device, (0, 8 * ROWS), ())).build().unwrap();
    scene.shut();
    let sums = scene.plus(scene.gated, &source, 1);
    drop(source);
    device.statistics();
    scene.assert_meanwhile("the owner lives", || drops.count() == 0);
    scene.open();
    scene.assert_counts_from(&sums, 1);
    // With no further call, since a user may make none.
    eventually("the owner was dropped", || drops.count() == 1);
}

fn a_device_may_be_dropped_under_a_queued_read(scene: &Scene) {
    let strict = Strict::new();
    let device = standard().strict(&strict).build().unwrap();
    let source = device.upload(&counting_from(0)).unwrap();
    let sums = scene.gated.alloc_zeros::<i64>(ROWS).unwrap();
    let address = sums.device_ptr(scene.gated).0;
    scene.shut();
    let loan = device.lend(scene.gated).unwrap();
    // SAFETY: both have `ROWS` rows, one is lent to the stream, and the other is read from it below.
    unsafe { scene.gpu.add(scene.gated, &address, &loan.values::<i64>(&source).unwrap(), 1, ROWS) };
    loan.end().unwrap();
    thread::scope(|scope| {
        // On a thread of its own, since unpinning waits for the gate.
        scope.spawn(move || drop((source, device)));
        scene.let_wrong_work_run();
        scene.open();
    });
    assert!(scene.gated.clone_dtoh(&sums).unwrap() == **counting_from(1).values());
    assert_clean_in_the_end(&strict);
}

fn cudarcs_copy_on_the_loans_stream_does_not_wait(scene: &Scene) {
    let (source, mut target) = (scene.upload(5), scene.upload(0));
    scene.shut();
    let loan = scene.device.lend(scene.gated).unwrap();
    let from = loan.values::<i64>(&source).unwrap();
    scene.gated.memcpy_dtod(&from, &mut loan.values_mut::<i64>(&mut target).unwrap()).unwrap();
    loan.end().unwrap();
    scene.open_for(|| scene.assert_counts_from(&target, 5));
}

fn cudarcs_copy_on_another_stream_sees_the_writes(scene: &Scene) {
    let source = scene.upload(0);
    scene.shut();
    let sums = scene.plus(scene.gated, &source, 1);
    let seen = scene.open_for(|| {
        let loan = scene.device.lend(scene.gated).unwrap();
        scene.free.clone_dtoh(&loan.values::<i64>(&sums).unwrap()).unwrap()
    });
    assert_same_array(&Int64Array::from(seen), &counting_from(1));
}

fn a_kernel_sees_cudarcs_copy_on_another_stream(scene: &Scene) {
    let (source, mut target) = (scene.upload(5), scene.upload(0));
    scene.shut();
    scene.open_for(|| {
        let loan = scene.device.lend(scene.free).unwrap();
        let mut to = loan.values_mut::<i64>(&mut target).unwrap();
        scene.gated.memcpy_dtod(&loan.values::<i64>(&source).unwrap(), &mut to).unwrap();
        // SAFETY: the view has `ROWS` rows, and is lent to this stream.
        unsafe { scene.gpu.add(scene.free, &to, &to, 1, ROWS) };
    });
    scene.assert_counts_from(&target, 6);
}

fn work_behind_a_forgotten_guard_ends_before_the_loan(scene: &Scene) {
    let mut column = scene.upload(0);
    scene.shut();
    scene.open_for(|| {
        let loan = scene.device.lend(scene.free).unwrap();
        let mut values = loan.values_mut::<i64>(&mut column).unwrap();
        let (address, guard) = values.device_ptr_mut(scene.gated);
        // SAFETY: there are `ROWS` rows at the address, which the view gave for this stream.
        unsafe { scene.gpu.add(scene.gated, &address, &address, 1, ROWS) };
        mem::forget(guard);
        loan.end().unwrap();
        scene.assert_counts_from(&column, 1);
    });
}
