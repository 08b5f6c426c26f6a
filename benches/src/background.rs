//! Work that stands in for an application's own, in the cases that run beside it.

use std::hint::black_box;
use std::num::NonZero;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use pinframe::raw::{RawBlock, RawKernel, RawStream};
use pinframe::{Device, Result};

use crate::measurement::timed;

static OCCUPY: RawKernel = RawKernel::new("occupy", include_str!("occupy.ptx"), c"occupy");
static COMPUTE: RawKernel = RawKernel::new("compute", include_str!("occupy.ptx"), c"compute");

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
        match self {
            Self::BusyCores => beside_busy_cores(calls),
            Self::LongKernel => beside_a_long_kernel(device, LONGEST, calls),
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
        thread::sleep(HEAD_START);
        calls()
    })
}

/// Runs `calls` while a kernel fills the GPU. Each of its blocks gives up after `longest`.
pub(crate) fn beside_a_long_kernel<T>(
    device: &Device,
    longest: Duration,
    calls: impl FnOnce() -> Result<T>,
) -> Result<T> {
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
    let argument = [stop_flag.address(), longest.as_nanos() as u64];
    // SAFETY: the argument is the kernel's struct, and the flag outlives the wait below.
    let launched = unsafe { kernel_stream.launch(&OCCUPY, BLOCKS, &argument, twin) };
    thread::sleep(HEAD_START);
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

/// Short kernels of a fixed amount of work that follow each other, as a model's layers do.
pub(crate) struct KernelLoop {
    stream: RawStream,
    words: RawBlock,
    blocks: u32,
    steps: usize,
}

impl KernelLoop {
    /// A kernel has this many blocks at scale 1, and takes a fraction of a millisecond.
    const BLOCKS: f64 = 65_536.0;
    const BLOCK_BYTES: usize = 256 * size_of::<u32>();
    /// The loop has this many steps at scale 1, and waits for the kernels after each.
    const STEPS: f64 = 50.0;
    const KERNELS_PER_STEP: usize = 8;

    pub(crate) fn new(device: &Device, scale: f64) -> Result<Self> {
        let stream = RawStream::new(device)?;
        // The loop is as much smaller as the cases of real data are.
        let share = (10.0 * scale).min(1.0);
        let blocks = (Self::BLOCKS * share).ceil() as u32;
        let words = stream.allocate(blocks as usize * Self::BLOCK_BYTES)?;
        Ok(Self { stream, words, blocks, steps: (Self::STEPS * share).ceil() as usize })
    }

    /// Runs the loop, and returns its kernels per second.
    pub(crate) fn rate(&self) -> Result<f64> {
        let (seconds, ()) = timed(|| (0..self.steps).try_for_each(|_| self.step()))?;
        Ok((self.steps * Self::KERNELS_PER_STEP) as f64 / seconds)
    }

    /// Runs the loop on another thread, and repeats `call` until it ends. Returns the kernels per
    /// second, and the mean seconds of a call.
    pub(crate) fn beside(&self, mut call: impl FnMut() -> Result<()>) -> Result<(f64, f64)> {
        thread::scope(|scope| {
            let kernels = scope.spawn(|| self.rate());
            let mut calls = 0;
            let flooded = timed(|| -> Result<()> {
                while calls == 0 || !kernels.is_finished() {
                    call()?;
                    calls += 1;
                }
                Ok(())
            });
            let rate = kernels.join().unwrap_or_else(|panic| resume_unwind(panic))?;
            Ok((rate, flooded?.0 / f64::from(calls)))
        })
    }

    fn step(&self) -> Result<()> {
        let argument = [self.words.address()];
        // SAFETY: the argument is the kernel's struct. It names a word for each thread, and those
        // outlive the wait below.
        let launch = |_| unsafe { self.stream.launch(&COMPUTE, self.blocks, &argument, || ()) };
        (0..Self::KERNELS_PER_STEP).try_for_each(launch).and(self.stream.synchronize())
    }
}
