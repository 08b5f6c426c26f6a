//! What a caller gets when memory is short: a refusal, or its turn.

use std::pin::Pin;
use std::thread;
use std::time::{Duration, Instant};

use arrow_array::{BooleanArray, RecordBatch, StringArray};
use arrow_schema::DataType;
use futures::executor::block_on;
use futures::future::{BoxFuture, maybe_done};
use futures::{FutureExt, StreamExt, TryFutureExt, stream};
use pinframe::{
    Device, DeviceBatch, DeviceColumn, Error, ErrorKind, MemoryKind, Result, WhenShort,
};

use crate::support::rig::standard;
use crate::support::samples::{batch_of, integers, to_ordinary_memory};
use crate::support::seeds::on_failure;
use crate::support::watch::{await_rest, await_waiters, eventually, on_device, used};
use crate::support::{KIB, MIB, PATIENTLY};

/// The most that the ring of a `standard` device takes of the host budget.
const RING: usize = 8 * MIB;

const BRIEFLY: Duration = Duration::from_millis(20);

struct Inputs {
    source: RecordBatch,
    resident: DeviceBatch,
    mask: DeviceColumn,
}

impl Inputs {
    fn new(device: &Device, bytes: usize) -> Self {
        let source = batch_of([integers(1, bytes)]);
        let mask: BooleanArray = (0..source.num_rows()).map(|row| Some(row != 7)).collect();
        let (resident, mask) = (device.upload(&source).unwrap(), device.upload(&mask).unwrap());
        Self { source, resident, mask }
    }
}

/// A call that needs about as much memory as its input has.
type Request = (&'static str, fn(&Device, &Inputs) -> Result<()>);

const FOR_DEVICE_MEMORY: [Request; 7] = [
    ("upload", |device, inputs| device.upload(&inputs.source).map(drop)),
    ("upload_async", |device, inputs| device.upload_async(&inputs.source).wait().map(drop)),
    ("upload_stream", |device, inputs| {
        device.upload_stream([&inputs.source]).next().unwrap().map(drop)
    }),
    ("upload_stream_async", |device, inputs| {
        let mut uploads = device.upload_stream_async(stream::iter([&inputs.source]));
        block_on(uploads.next()).unwrap().map(drop)
    }),
    ("allocate", |device, inputs| device.allocate::<i64>(inputs.source.num_rows()).map(drop)),
    ("filter", |device, inputs| device.filter(&inputs.resident, &inputs.mask).map(drop)),
    ("filter_async", |device, inputs| {
        device.filter_async(&inputs.resident, &inputs.mask).wait().map(drop)
    }),
];

const FOR_HOST_MEMORY: [Request; 6] = [
    ("download", |device, inputs| device.download(&inputs.resident).map(drop)),
    ("download_with", |device, inputs| {
        device.download_with(&inputs.resident, &to_ordinary_memory()).map(drop)
    }),
    ("download_async", |device, inputs| device.download_async(&inputs.resident).wait().map(drop)),
    ("download_stream", |device, inputs| {
        device.download_stream([&inputs.resident]).next().unwrap().map(drop)
    }),
    ("download_stream_async", |device, inputs| {
        let mut downloads = device.download_stream_async(stream::iter([&inputs.resident]));
        block_on(downloads.next()).unwrap().map(drop)
    }),
    ("allocate_pinned", |device, inputs| {
        device.allocate_pinned::<i64>(inputs.source.num_rows()).map(drop)
    }),
];

#[track_caller]
fn assert_short<T>(outcome: Result<T>, of: MemoryKind, could_fit: bool) {
    let error = outcome.err().expect("a refusal");
    let Error::OutOfMemory { memory, can_fit, .. } = error else { panic!("{error:?}") };
    assert_eq!((memory, can_fit), (of, could_fit), "{error}");
    assert_eq!(error.kind(), if could_fit { ErrorKind::Retry } else { ErrorKind::BadInput });
}

type Call<'a> = &'a (dyn Fn(&Device) -> Result<()> + Sync);

/// Runs `test` for each request, with a value that holds all but 1 MiB of the memory it needs.
fn when_full(test: fn(&Device, MemoryKind, Box<dyn Send>, Call<'_>)) {
    let kinds =
        [(MemoryKind::Device, &FOR_DEVICE_MEMORY[..]), (MemoryKind::Host, &FOR_HOST_MEMORY)];
    for (memory, requests) in kinds {
        on_device(standard().device_budget(16 * MIB).host_budget(16 * MIB), move |device, _| {
            let inputs = Inputs::new(device, 4 * MIB);
            let at_rest @ (on_device, on_host) = used(device);
            for (name, request) in requests {
                let _note = on_failure(format!("in {name}"));
                let hog: Box<dyn Send> = match memory {
                    MemoryKind::Device => {
                        Box::new(device.allocate::<u8>(15 * MIB - on_device).unwrap())
                    }
                    _ => Box::new(device.allocate_pinned::<u8>(15 * MIB - on_host).unwrap()),
                };
                test(device, memory, hog, &|device| request(device, &inputs));
                await_rest(device, at_rest);
            }
        });
    }
}

#[test]
fn by_default_a_call_is_refused_at_once() {
    when_full(|device, memory, hog, request| {
        assert_short(request(device), memory, true);
        assert_short(
            request(&device.when_short(PATIENTLY).when_short(WhenShort::Fail)),
            memory,
            true,
        );
        drop(hog);
        request(device).unwrap();
    });
}

#[test]
fn a_waiter_is_refused_at_its_deadline_and_not_before() {
    when_full(|device, memory, _hog, request| {
        let until = || WhenShort::WaitUntil(Instant::now() + BRIEFLY);
        for patience in [|| WhenShort::WaitFor(BRIEFLY), until] {
            let started = Instant::now();
            assert_short(request(&device.when_short(patience())), memory, true);
            assert!(started.elapsed() >= BRIEFLY);
        }
        assert_short(
            request(&device.when_short(WhenShort::WaitUntil(Instant::now()))),
            memory,
            true,
        );
    });
}

#[test]
fn a_waiter_goes_on_when_memory_comes_back() {
    when_full(|device, _, hog, request| {
        thread::scope(|scope| {
            let hog = hog;
            let waiter =
                scope.spawn(|| request(&device.when_short(WhenShort::WaitFor(Duration::MAX))));
            await_waiters(device, 1);
            drop(hog);
            waiter.join().unwrap().unwrap();
        });
    });
}

#[test]
fn a_request_that_can_never_fit_does_not_wait() {
    on_device(standard().device_budget(4 * MIB), |device, _| {
        let (device, mut inputs) = (device.when_short(PATIENTLY), Inputs::new(device, MIB));
        assert_short(device.concat(&vec![inputs.resident.clone(); 5]), MemoryKind::Device, false);
        inputs.source = batch_of([integers(1, 4 * MIB + 8)]);
        for (name, request) in &FOR_DEVICE_MEMORY[..5] {
            let _note = on_failure(format!("in {name}"));
            assert_short(request(&device, &inputs), MemoryKind::Device, false);
        }
    });
    // The smaller one fits the budget, but never beside the ring.
    for bytes in [6 * MIB, 14 * MIB] {
        on_device(standard().host_budget(RING + 4 * MIB), move |device, _| {
            let (device, inputs) = (device.when_short(PATIENTLY), Inputs::new(device, bytes));
            for (name, request) in FOR_HOST_MEMORY {
                let _note = on_failure(format!("in {name} of {bytes} bytes"));
                assert_short(request(&device, &inputs), MemoryKind::Host, false);
            }
        });
    }
}

type Claim = BoxFuture<'static, Result<Box<dyn Send>>>;

/// Runs `test` with 16 MiB of each memory in turn, and a way to ask for some MiB of it.
fn with_sixteen_mib(test: fn(&Device, MemoryKind, &dyn Fn(WhenShort, usize) -> Claim)) {
    fn boxed(memory: impl Send + 'static) -> Box<dyn Send> {
        Box::new(memory)
    }
    on_device(standard().device_budget(16 * MIB), move |device, _| {
        let _note = on_failure("with device memory".into());
        let source = integers(1, 16 * MIB);
        test(device, MemoryKind::Device, &|patience, mib| {
            let rows = source.slice(0, mib * MIB / 8);
            device.when_short(patience).upload_async(&rows).map_ok(boxed).boxed()
        });
    });
    on_device(standard().host_budget(RING + 16 * MIB), move |device, _| {
        let _note = on_failure("with host memory".into());
        let resident = device.upload(&integers(1, 16 * MIB)).unwrap();
        test(device, MemoryKind::Host, &|patience, mib| {
            let rows = resident.slice(0, mib * MIB / 8).unwrap();
            device.when_short(patience).download_async(&rows).map_ok(boxed).boxed()
        });
    });
}

#[test]
fn waiters_are_served_in_order_hold_nothing_and_nobody_barges() {
    with_sixteen_mib(|device, memory, ask| {
        let mut holder = block_on(ask(WhenShort::Fail, 12)).unwrap();
        let held = used(device);
        // The second would fit now, and no two neighbours fit together.
        let arrive = |(earlier, mib)| {
            let claim = ask(PATIENTLY, mib);
            await_waiters(device, earlier + 1);
            claim
        };
        let waiters: Vec<_> = [14, 3, 14, 3].into_iter().enumerate().map(arrive).collect();
        assert_eq!(used(device), held);
        assert_short(block_on(ask(WhenShort::Fail, 1)), memory, true);
        assert_short(block_on(ask(WhenShort::WaitFor(BRIEFLY), 1)), memory, true);

        for (earlier, mut waiter) in waiters.into_iter().enumerate() {
            await_waiters(device, 4 - earlier);
            assert!((&mut waiter).now_or_never().is_none());
            drop(holder);
            holder = block_on(waiter).unwrap();
        }
    });
}

#[test]
fn a_cancelled_waiter_makes_way_for_the_next() {
    with_sixteen_mib(|device, _, ask| {
        let _holder = block_on(ask(WhenShort::Fail, 12)).unwrap();
        let first = ask(PATIENTLY, 14);
        await_waiters(device, 1);
        let second = ask(PATIENTLY, 2);
        await_waiters(device, 2);
        drop(first);
        block_on(second).unwrap();
        await_waiters(device, 0);
    });
}

#[test]
fn a_waiter_past_its_deadline_makes_way_for_the_next() {
    with_sixteen_mib(|device, memory, ask| {
        let _holder = block_on(ask(WhenShort::Fail, 12)).unwrap();
        let mut first = maybe_done(ask(WhenShort::WaitFor(10 * BRIEFLY), 14));
        eventually("the first waits, or has given up", || {
            device.statistics().waiting_for_memory == 1 || (&mut first).now_or_never().is_some()
        });
        block_on(ask(PATIENTLY, 2)).unwrap();
        block_on(&mut first);
        assert_short(Pin::new(&mut first).take_output().unwrap(), memory, true);
    });
}

#[test]
fn more_waiters_than_background_threads_leave_room_for_the_call_that_frees_their_memory() {
    const WAITERS: usize = 300;
    on_device(standard().device_budget(2 * MIB), |device, _| {
        let (patient, source) = (device.when_short(PATIENTLY), integers(1, 2 * MIB));
        let resident = device.upload(&source).unwrap();
        let waiters: Vec<_> =
            (0..WAITERS).map(|_| patient.upload_async(&source.slice(0, 8))).collect();
        await_waiters(device, WAITERS);
        let download = device.download_async(&resident);
        drop(resident);
        download.wait().unwrap();
        waiters.into_iter().for_each(|waiter| drop(waiter.wait().unwrap()));
    });
}

#[test]
fn cached_memory_makes_way_before_anything_is_refused() {
    with_sixteen_mib(|_, _, ask| {
        for mib in [6, 12, 14, 1, 16] {
            block_on(ask(WhenShort::Fail, mib)).unwrap();
        }
    });
}

#[test]
fn a_stream_far_larger_than_the_budgets_gets_through() {
    on_device(standard().device_budget(8 * MIB).host_budget(RING + 8 * MIB), |device, _| {
        let device = device.when_short(PATIENTLY);
        let sources: Vec<_> = (0..24).map(|seed| batch_of([integers(seed, 3 * MIB)])).collect();
        let mut blocking = device.download_stream(device.upload_stream(&sources));
        for source in &sources {
            assert!(blocking.next().unwrap().unwrap() == *source);
        }
        drop(blocking);
        // Later batches must not take the memory that the first one waits for.
        let uploads = device.upload_stream_async(stream::iter(&sources));
        let mut awaited = device.download_stream_async(uploads);
        for source in &sources {
            assert!(block_on(awaited.next()).unwrap().unwrap() == *source);
        }
    });
}

#[test]
fn a_call_that_cannot_fit_beside_its_own_input_fails_at_once() {
    on_device(standard().device_budget(3 * MIB), |device, _| {
        let column = device.upload(&integers(1, 2 * MIB)).unwrap();
        let cast = device.when_short(PATIENTLY).cast_lossy(&column, &DataType::Float64);
        assert!(matches!(cast, Err(Error::OutOfMemory { can_fit: false, .. })), "{cast:?}");
    });
}

#[test]
fn a_waiter_that_has_its_memory_holds_nobody_up() {
    on_device(standard().device_budget(2 * MIB), |device, strict| {
        let all = device.upload(&integers(1, 2 * MIB)).unwrap();
        let waiter = device.when_short(PATIENTLY).upload_async(&integers(2, KIB));
        await_waiters(device, 1);
        // A small upload stays within its call until its copy is done.
        let held = strict.hold_copies();
        drop(all);
        await_waiters(device, 0);
        device.allocate::<u8>(KIB).unwrap();
        assert!(!waiter.is_finished());
        drop(held);
        waiter.wait().unwrap();
    });
}

#[test]
fn a_slice_downloads_only_its_rows_while_others_wait_for_device_memory() {
    on_device(standard().device_budget(2 * MIB), |device, _| {
        let texts = StringArray::from_iter_values((0..10_000).map(|row| format!("{row:0100}")));
        let slice = device.upload(&texts).unwrap().slice(7, 2).unwrap();
        let waiter = device.when_short(PATIENTLY).upload_async(&integers(1, 2 * MIB));
        await_waiters(device, 1);
        assert_eq!(*device.download(&slice).unwrap(), texts.slice(7, 2));
        assert!(device.statistics().downloads.bytes() < 1000);
        drop(slice);
        waiter.wait().unwrap();
    });
}

#[test]
fn a_streams_deadline_holds_while_a_kernel_keeps_dropped_memory() {
    on_device(standard().device_budget(2 * MIB), |device, strict| {
        let column = device.upload(&integers(1, MIB)).unwrap();
        let _held = strict.hold_copies();
        drop((device.cast_lossy(&column, &DataType::Float64).unwrap(), column));
        let batches = stream::iter([batch_of([integers(2, MIB)])]);
        let mut uploads =
            device.when_short(WhenShort::WaitFor(BRIEFLY)).upload_stream_async(batches);
        assert_short(block_on(uploads.next()).unwrap(), MemoryKind::Device, true);
    });
}
