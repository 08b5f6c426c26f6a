//! Counting transfers, for the statistics and for the `metrics` facade.

use std::sync::Arc;
#[cfg(feature = "metrics")]
use std::time::Instant;

use parking_lot::Mutex;

use crate::driver::{DeviceSelector, Direction};
use crate::error::Error;
use crate::link::Savings;

/// The transfers in one direction. Bytes include each buffer's padding to 64.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// How many have succeeded.
    pub transfers: u64,
    /// Those of them that were small, and ran on their caller's thread with no hand-off.
    pub small_transfers: u64,
    /// Their bytes that went straight between the device and pinned memory.
    pub direct_bytes: u64,
    /// Their bytes that were copied through the staging ring.
    pub staged_bytes: u64,
    /// Their bytes that travelled packed, at their full width.
    pub packed_bytes: u64,
    /// What crossed the link for all those bytes together.
    pub wire_bytes: u64,
    /// How many have failed.
    pub failures: u64,
    /// How many were stopped because their future was dropped.
    pub cancellations: u64,
    /// How many have their memory now, and have not landed.
    pub in_flight: usize,
    /// Their bytes that wait for the link now, or are on it.
    pub queued_bytes: usize,
}

impl Traffic {
    /// The columns' bytes: direct, staged and packed together.
    pub fn bytes(&self) -> u64 {
        self.direct_bytes + self.staged_bytes + self.packed_bytes
    }
}

/// What one transfer adds to the counters if it succeeds.
pub(super) struct Tally {
    pub(super) direction: Direction,
    pub(super) direct_bytes: u64,
    pub(super) staged_bytes: u64,
    pub(super) savings: Option<Arc<Savings>>,
    pub(super) fell_back: bool,
    pub(super) handed_off: bool,
    #[cfg(feature = "metrics")]
    pub(super) started: Instant,
}

impl Tally {
    pub(super) fn new(direction: Direction) -> Self {
        Self {
            direction,
            direct_bytes: 0,
            staged_bytes: 0,
            savings: None,
            fell_back: false,
            handed_off: false,
            #[cfg(feature = "metrics")]
            started: Instant::now(),
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.direct_bytes + self.staged_bytes
    }

    /// The bytes by the paths that they took in the end.
    fn paths(&self) -> Traffic {
        let packed = self.savings.as_ref().map(|savings| savings.get()).unwrap_or_default();
        Traffic {
            direct_bytes: self.direct_bytes - packed.direct_bytes,
            staged_bytes: self.staged_bytes - packed.staged_bytes,
            packed_bytes: packed.direct_bytes + packed.staged_bytes,
            wire_bytes: self.bytes() - packed.direct_bytes - packed.staged_bytes
                + packed.wire_bytes,
            ..Traffic::default()
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    /// By [`Direction`].
    pub(crate) traffic: [Traffic; 2],
    pub(crate) pin_fallbacks: u64,
}

pub(super) struct Counters {
    pub(super) totals: Mutex<Totals>,
    #[cfg(feature = "metrics")]
    device: Arc<str>,
}

impl Counters {
    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(super) fn new(device: DeviceSelector) -> Self {
        Self {
            totals: Mutex::default(),
            #[cfg(feature = "metrics")]
            device: device.to_string().into(),
        }
    }

    pub(super) fn success(&self, tally: &Tally) {
        let (paths, mut totals) = (tally.paths(), self.totals.lock());
        totals.pin_fallbacks += u64::from(tally.fell_back);
        let sum = &mut totals.traffic[tally.direction as usize];
        sum.transfers += 1;
        sum.small_transfers += u64::from(!tally.handed_off && tally.bytes() > 0);
        sum.direct_bytes += paths.direct_bytes;
        sum.staged_bytes += paths.staged_bytes;
        sum.packed_bytes += paths.packed_bytes;
        sum.wire_bytes += paths.wire_bytes;
        drop(totals);
        #[cfg(feature = "metrics")]
        self.publish_success(tally, &paths);
    }

    pub(super) fn failure(&self, direction: Direction, error: &Error) {
        let was_cancelled = matches!(error, Error::Cancelled);
        let mut totals = self.totals.lock();
        let sum = &mut totals.traffic[direction as usize];
        *if was_cancelled { &mut sum.cancellations } else { &mut sum.failures } += 1;
        drop(totals);
        #[cfg(feature = "metrics")]
        self.publish_outcome(direction, if was_cancelled { "cancelled" } else { "failed" });
    }
}

#[cfg(feature = "metrics")]
impl Counters {
    fn publish_outcome(&self, direction: Direction, outcome: &'static str) {
        let (device, direction) = (self.device.clone(), direction.name());
        metrics::counter!("pinframe_transfers_total", "device" => device, "direction" => direction, "outcome" => outcome).increment(1);
    }

    fn publish_success(&self, tally: &Tally, paths: &Traffic) {
        self.publish_outcome(tally.direction, "ok");
        let (device, direction) = (|| self.device.clone(), tally.direction.name());
        for (path, bytes) in [
            ("direct", paths.direct_bytes),
            ("staged", paths.staged_bytes),
            ("packed", paths.packed_bytes),
        ] {
            metrics::counter!("pinframe_transfer_bytes_total", "device" => device(), "direction" => direction, "path" => path).increment(bytes);
        }
        metrics::counter!("pinframe_wire_bytes_total", "device" => device(), "direction" => direction).increment(paths.wire_bytes);
        metrics::counter!("pinframe_pin_fallbacks_total", "device" => device())
            .increment(tally.fell_back.into());
        metrics::histogram!("pinframe_transfer_seconds", "device" => device(), "direction" => direction).record(tally.started.elapsed());
    }
}
