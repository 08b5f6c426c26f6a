//! Resident data in other hands: the C Device interface, DLPack, cuDF's form, sparse matrices,
//! unified memory and other devices. Every test runs on either device. Those of `peer::` need `cc`.

#[allow(dead_code, unused_imports, reason = "the suite uses the rest")]
#[path = "../suite/support/mod.rs"]
mod support;

#[path = "../suite/support/lingering.rs"]
mod lingering;

mod c_device;
mod cudf;
mod devices;
mod dlpack;
mod enqueue;
mod malformed;
mod peer;
mod sparse;
mod structs;
mod unified;

use std::thread;
use std::time::{Duration, Instant};

use pinframe::{Error, Result};

use crate::lingering::with_device;

#[track_caller]
fn eventually(what: &str, condition: impl Fn() -> bool) {
    let give_up = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < give_up, "never happened: {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Checks that the input is refused with these words, and gives the error.
#[track_caller]
fn assert_refused<T>(outcome: Result<T>, words: &str) -> Error {
    let error = outcome.err().unwrap_or_else(|| panic!("nothing failed with {words:?}"));
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    assert_eq!(error.kind(), pinframe::ErrorKind::BadInput, "{error}");
    error
}
