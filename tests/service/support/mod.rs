//! A server to test, a client for it, and the suite's devices and inputs.

pub(crate) mod client;
pub(crate) mod ipc;
pub(crate) mod rerun;
pub(crate) mod server;

#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../suite/support/arrays.rs"]
pub(crate) mod arrays;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../suite/support/image.rs"]
pub(crate) mod image;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../suite/support/oracle.rs"]
pub(crate) mod oracle;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../suite/support/rig.rs"]
pub(crate) mod rig;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../suite/support/samples.rs"]
pub(crate) mod samples;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../suite/support/schemas.rs"]
pub(crate) mod schemas;
#[path = "../../suite/support/seeds.rs"]
pub(crate) mod seeds;

use std::thread;
use std::time::{Duration, Instant};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// Whatever takes this long has hung.
pub(crate) const HUNG: Duration = Duration::from_secs(120);
/// Longer than any test waits.
pub(crate) const FOR_EVER: Duration = Duration::from_secs(3600);

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let give_up = Instant::now() + HUNG;
    while !holds() {
        assert!(Instant::now() < give_up, "this never came true: {what}");
        thread::sleep(Duration::from_millis(2));
    }
}
