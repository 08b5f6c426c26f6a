//! Turns a hang into a failure.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{panic, thread};

use pinframe::testing::Strict;
use pinframe::{Device, DeviceBuilder};

use super::samples::assert_clean_in_the_end;

pub(crate) const WATCHDOG: Duration = Duration::from_secs(90);

/// Runs `test` on a thread of its own, which is left behind if it outlasts `limit`.
pub(crate) fn within(limit: Duration, test: impl FnOnce() + Send + 'static) {
    let (alive, ended) = mpsc::channel::<()>();
    let running = thread::spawn(move || {
        let _alive = alive;
        test();
    });
    assert_eq!(ended.recv_timeout(limit), Err(RecvTimeoutError::Disconnected), "the test hangs");
    running.join().unwrap_or_else(|failure| panic::resume_unwind(failure));
}

/// Runs `test` on a new device, which must break no rule and leak nothing.
pub(crate) fn on_device(
    builder: DeviceBuilder,
    test: impl FnOnce(&Device, &Strict) + Send + 'static,
) {
    owning_device(builder, Strict::new(), |device, strict| test(&device, strict));
}

/// Like [`on_device`], for a test that prepares the driver or drops the device itself.
pub(crate) fn owning_device(
    builder: DeviceBuilder,
    strict: Strict,
    test: impl FnOnce(Device, &Strict) + Send + 'static,
) {
    within(WATCHDOG, move || {
        test(builder.strict(&strict).build().expect("a device"), &strict);
        assert_clean_in_the_end(&strict);
    });
}

/// Blocks until `condition` holds.
#[track_caller]
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let give_up = Instant::now() + WATCHDOG / 3;
    while !condition() {
        assert!(Instant::now() < give_up, "it never happened that {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// The device and host memory in use.
pub(crate) fn used(device: &Device) -> (usize, usize) {
    let statistics = device.statistics();
    (statistics.device.used, statistics.host.used)
}

#[track_caller]
pub(crate) fn await_waiters(device: &Device, count: usize) {
    let what = format!("{count} calls wait for memory");
    eventually(&what, || device.statistics().waiting_for_memory == count);
}

/// Blocks until nothing is under way and the memory in use is `expected`.
#[track_caller]
pub(crate) fn await_rest(device: &Device, expected: (usize, usize)) {
    eventually("all transfers end", || {
        let statistics = device.statistics();
        let ways = [statistics.uploads, statistics.downloads];
        ways.iter().all(|traffic| traffic.in_flight == 0 && traffic.queued_bytes == 0)
    });
    await_waiters(device, 0);
    eventually("the memory comes back", || used(device) == expected);
}
