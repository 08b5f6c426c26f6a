//! Work that stands in for an application's own, in the cases that run beside it.

use std::hint::black_box;
use std::num::NonZero;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use pinframe::raw::{RawKernel, RawStream};
use pinframe::{Device, Result};

static OCCUPY: RawKernel = RawKernel::new("occupy", include_str!("occupy.ptx"), c"occupy");

/// The kernel has more blocks than any GPU runs at once.
const BLOCKS: u32 = 2048;

/// A long kernel ends by itself after this time.
const LONGEST: Duration = Duration::from_secs(5);

/// The timed calls wait this long, so that the other work is under way.
const HEAD_START: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Background {
    /// One computing thread for each core.
    BusyCores,
    /// One kernel that fills the GPU, and whose blocks do not end.
    LongKernel,
}

impl Background {
    /// Starts the work, runs `calls`, and then stops the work.
    pub(crate) fn beside<T>(self, device: &Device, calls: impl FnOnce() -> Result<T>) -> Result<T> {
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
    let kernel_stream = RawStream::new(device)?;
    let flag_stream = RawStream::new(device)?;
    // The kernel reads the first word and may write the second. Blocks have at least 64 bytes.
    let stop_flag = flag_stream.allocate(64)?;
    let set_flag = |value: u32| {
        let host = (&raw const value) as usize;
        // SAFETY: both ends outlive the wait, and the kernel reads the word as volatile.
        unsafe { flag_stream.upload(host, stop_flag.address(), size_of::<u32>()) }
            .and(flag_stream.synchronize())
    };
    set_flag(0)?;

    let stop_twin = Arc::new(OnceLock::new());
    let twin = {
        let stop_twin = stop_twin.clone();
        move || *stop_twin.wait()
    };
    let argument = [stop_flag.address(), LONGEST.as_nanos() as u64];
    // SAFETY: the argument is the kernel's struct, and the flag outlives the wait below.
    let launched = unsafe { kernel_stream.launch(&OCCUPY, BLOCKS, &argument, twin) };
    let outcome = launched.and_then(|()| calls());
    stop_twin.get_or_init(|| ());
    set_flag(1).and(kernel_stream.synchronize()).and(outcome)
}

/// Fills the GPU with blocks that each compute for `time`, and waits for them.
pub(crate) fn compute_for(stream: &RawStream, time: Duration) -> Result<()> {
    let argument = [0, time.as_nanos() as u64];
    // SAFETY: the argument is the kernel's struct, and it names no memory.
    unsafe { stream.launch(&OCCUPY, BLOCKS, &argument, move || thread::sleep(time))? };
    stream.synchronize()
}
