//! The tests that a machine may be unable to run, which then show as ignored.
//!
//! - `arrow::` and `parquet::` read the folder that `PINFRAME_TEST_DATA` names.
//! - `huge::` needs gigabytes of memory.
//! - `driver::` needs a machine with, or without, the NVIDIA driver.
//! - `fakes::` needs `cc`, to build stand-ins for the driver and for a small machine.

#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../suite/support/image.rs"]
mod image;
#[path = "../suite/support/oracle.rs"]
mod oracle;
#[path = "../suite/support/rig.rs"]
mod rig;

mod driver;
mod fakes;
mod files;
mod huge;

use std::process::ExitCode;

use libtest_mimic::Arguments;

fn main() -> ExitCode {
    let trials = [driver::trials(), fakes::trials(), files::trials(), huge::trials()];
    let trials = trials.into_iter().flatten().collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
