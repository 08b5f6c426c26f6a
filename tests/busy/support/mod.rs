//! Watchdogs, transfers by every route, and the suite's devices and inputs.

pub(crate) mod routes;
pub(crate) mod watch;

#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../../suite/support"]
mod suite {
    pub(crate) mod arrays;
    pub(crate) mod image;
    pub(crate) mod narrow;
    pub(crate) mod oracle;
    pub(crate) mod rig;
    pub(crate) mod samples;
    pub(crate) mod schemas;
    pub(crate) mod seeds;
}

use std::time::Duration;

use pinframe::WhenShort;
pub(crate) use suite::{arrays, narrow, oracle, rig, samples, seeds};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// Longer than any watchdog.
pub(crate) const PATIENTLY: WhenShort = WhenShort::WaitFor(Duration::from_secs(3_600));
