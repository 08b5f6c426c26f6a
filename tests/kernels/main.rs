//! Users' kernels on resident columns, and pinframe's own kernels.
//!
//! - `loans::` lends columns to the host and to streams.
//! - `ordering::` holds a stream back to see who waits. Skip it under `compute-sanitizer`, which
//!   runs one kernel at a time.
//! - `adoption::` makes columns of foreign memory.
//! - `untrusted::` breaks Arrow's rules in such columns.
//! - `conversions::` makes the forms of pandas and Polars.
//! - `twins::` compares each kernel with its Rust twin.
//! - `huge::` goes past 2^32 elements, and needs most of the card. `scaled_down::` has the same
//!   cases in a size for any device.
//!
//! What needs a GPU shows as ignored on the host device.

#[allow(dead_code, unused_imports, reason = "the suite uses the rest")]
#[path = "../suite/support/mod.rs"]
mod support;

#[allow(dead_code, reason = "the loader's tests use the rest")]
#[path = "../loading/pages/parquet_files.rs"]
mod parquet_files;

/// Pairs each of the named functions with its name, after that of its module.
macro_rules! named {
    ($($test:ident),* $(,)?) => {{
        let group = module_path!().rsplit("::").next().unwrap();
        [$((format!("{group}::{}", stringify!($test)), $test as _)),*]
    }};
}

mod devices;
mod foreign;
mod gpu;
#[macro_use]
mod lender;
mod patterns;
mod seen;

mod adoption;
mod conversions;
mod huge;
mod loans;
mod ordering;
mod twins;
mod untrusted;

use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, thread};

use libtest_mimic::{Arguments, Trial};

fn main() -> ExitCode {
    // Streams that share one of the GPU's queues hold each other back, and by default there are 8.
    // SAFETY: the process has no other thread yet.
    unsafe { env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    // Loading a module, pinning and unpinning wait for every kernel in the process.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let trials = [
        loans::trials(),
        ordering::trials(),
        adoption::trials(),
        untrusted::trials(),
        conversions::trials(),
        twins::trials(),
        huge::trials(),
    ];
    libtest_mimic::run(&arguments, trials.into_iter().flatten().collect()).exit_code()
}

/// A test that runs on any device.
fn trial(name: String, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        test();
        Ok(())
    })
}

/// Waits for what a background thread does.
#[track_caller]
fn eventually(what: &str, condition: impl Fn() -> bool) {
    let give_up = Instant::now() + Duration::from_secs(10);
    while !condition() {
        assert!(Instant::now() < give_up, "never happened: {what}");
        thread::sleep(Duration::from_millis(1));
    }
}
