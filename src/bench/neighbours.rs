//! The application's own work, for the cases that run beside it.

use std::hint::black_box;
use std::num::NonZero;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use crate::driver::{Direction, Launch, Module, Span, Stream, Twin};
use crate::memory::ALIGNMENT;
use crate::{Device, Result};

static BENCH: Module = Module { name: "bench", ptx: include_str!("../../kernels/bench.ptx") };

/// More than any GPU holds at once.
const BLOCKS: u32 = 2048;

/// After this a long kernel ends by itself.
const LONGEST: Duration = Duration::from_secs(5);

/// Time for the work to get going.
const HEAD_START: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Neighbour {
    /// A thread for each core, computing.
    BusyCores,
    /// One kernel that fills the GPU, and of which no block ends.
    LongKernel,
}

impl Neighbour {
    /// Works from before `calls` until after them.
    pub(super) fn beside<T>(self, device: &Device, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let calls = || {
            thread::sleep(HEAD_START);
            calls()
        };
        match self {
            Self::BusyCores => beside_busy_cores(calls),
            Self::LongKernel => beside_a_long_kernel(device, calls),
        }
    }
}

fn beside_busy_cores<T>(calls: impl FnOnce() -> T) -> T {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stopping = StopOnDrop(&stop);
        for _ in 0..thread::available_parallelism().map_or(1, NonZero::get) {
            scope.spawn(|| {
                let mut state = 1_u64;
                while !stop.load(Ordering::Relaxed) {
                    state = black_box(state.wrapping_mul(state).wrapping_add(1));
                }
            });
        }
        calls()
    })
}

fn beside_a_long_kernel<T>(device: &Device, calls: impl FnOnce() -> Result<T>) -> Result<T> {
    let (driver, pool) = (device.engine.driver(), &device.engine.pools.device);
    let (running, stopping) = (Stream::new(driver)?, Stream::new(driver)?);
    let flag = pool.grant(&Default::default()).allocate(ALIGNMENT, Some(&stopping))?;
    let (address, twins_flag) = (flag.address(), Arc::new(OnceLock::new()));
    let set = |value: u32| {
        let span = Span { host: (&raw const value).addr(), device: address, len: 4 };
        // SAFETY: both outlive the wait, and the kernel reads the word as volatile.
        unsafe { driver.copy(Direction::Upload, span, &stopping) }
            .and(driver.synchronize(&stopping))
    };
    set(0)?;
    let twin = || {
        let flag = twins_flag.clone();
        Box::new(move |_: &_| *flag.wait()) as Twin
    };
    // SAFETY: the flag outlives the wait below.
    let outcome =
        unsafe { occupy(device, &running, address, LONGEST, &twin) }.and_then(|()| calls());
    twins_flag.get_or_init(|| ());
    set(1).and(driver.synchronize(&running)).and(outcome)
}

/// Fills the GPU with blocks that each compute for this long, and waits for them.
pub(super) fn compute_for(device: &Device, stream: &Stream, time: Duration) -> Result<()> {
    // SAFETY: it has no flag.
    unsafe { occupy(device, stream, 0, time, &|| Box::new(move |_: &_| thread::sleep(time)))? };
    device.engine.driver().synchronize(stream)
}

/// # Safety
/// `stop` must be null, or two words on the device that outlive the kernel.
unsafe fn occupy(
    device: &Device,
    stream: &Stream,
    stop: u64,
    time: Duration,
    twin: &dyn Fn() -> Twin,
) -> Result<()> {
    let argument = [stop, time.as_nanos() as u64];
    let argument = argument.as_ptr().cast();
    let launch =
        Launch { module: &BENCH, name: c"occupy", blocks: BLOCKS, shared_bytes: 0, argument, twin };
    // SAFETY: the caller's promise, and the argument is the kernel's struct.
    unsafe { device.engine.driver().launch(&launch, stream) }
}
