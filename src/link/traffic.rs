//! Counting what crosses the link, for the statistics and for the `metrics` facade.

use std::sync::Arc;
#[cfg(feature = "metrics")]
use std::time::Instant;

use parking_lot::Mutex;

use crate::driver::{DeviceSelector, Direction};
use crate::error::Error;

/// The transfers in one direction. Bytes include each buffer's padding to 64.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The number of transfers that have succeeded.
    pub transfers: u64,
    /// The number of those that were small, and ran on their caller's thread with no hand-off.
    pub small_transfers: u64,
    /// The bytes that went straight between the device and pinned memory.
    pub direct_bytes: u64,
    /// The bytes that were copied through the staging ring.
    pub staged_bytes: u64,
    /// The bytes that travelled packed, counted at their full width.
    pub packed_bytes: u64,
    /// The bytes that crossed the link for those three kinds together.
    pub wire_bytes: u64,
    /// The number of transfers that have failed.
    pub failures: u64,
    /// The number of transfers that were stopped because their future was dropped.
    pub cancellations: u64,
    /// The number of transfers that have their memory now, and have not landed.
    pub in_flight: usize,
    /// The bytes of those transfers that wait for the link now, or are on it.
    pub queued_bytes: usize,
}

impl Traffic {
    /// Returns the columns' bytes: direct, staged and packed together.
    pub fn bytes(&self) -> u64 {
        self.direct_bytes + self.staged_bytes + self.packed_bytes
    }

    pub(crate) fn add_bytes(&mut self, is_staged: bool, len: usize) {
        if is_staged {
            self.staged_bytes += len as u64;
        } else {
            self.direct_bytes += len as u64;
        }
    }
}

/// What one transfer adds to the [`Counters`] if it succeeds.
pub(crate) struct TransferStats {
    pub(crate) direction: Direction,
    /// The direct and staged bytes, as they were submitted.
    pub(crate) submitted: Traffic,
    /// The part of those that the sender has packed instead, and its bytes on the wire.
    pub(crate) packed: Option<Arc<Mutex<Traffic>>>,
    /// Whether the transfer wanted pinned memory and got ordinary.
    pub(crate) fell_back: bool,
    /// Whether the transfer went through the sender's thread or a team, as all but small ones do.
    pub(crate) was_handed_off: bool,
    #[cfg(feature = "metrics")]
    started: Instant,
}

impl TransferStats {
    pub(crate) fn new(direction: Direction) -> Self {
        Self {
            direction,
            submitted: Traffic::default(),
            packed: None,
            fell_back: false,
            was_handed_off: false,
            #[cfg(feature = "metrics")]
            started: Instant::now(),
        }
    }

    /// Returns the bytes by the paths that they took in the end.
    fn by_path(&self) -> Traffic {
        let packed = self.packed.as_ref().map(|packed| *packed.lock()).unwrap_or_default();
        Traffic {
            direct_bytes: self.submitted.direct_bytes - packed.direct_bytes,
            staged_bytes: self.submitted.staged_bytes - packed.staged_bytes,
            packed_bytes: packed.bytes(),
            wire_bytes: self.submitted.bytes() - packed.bytes() + packed.wire_bytes,
            ..Traffic::default()
        }
    }
}

/// The totals of one device's transfers.
pub(crate) struct Counters {
    /// The traffic by [`Direction`], and the number of transfers that fell back to ordinary memory.
    totals: Mutex<([Traffic; 2], u64)>,
    /// The loaded bytes that the device has decoded, and the others.
    loaded: Mutex<(u64, u64)>,
    #[cfg(feature = "metrics")]
    device: Arc<str>,
}

impl Counters {
    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(crate) fn new(device: DeviceSelector) -> Self {
        Self {
            totals: Mutex::default(),
            loaded: Mutex::default(),
            #[cfg(feature = "metrics")]
            device: device.to_string().into(),
        }
    }

    /// Returns the totals of the transfers that have ended.
    pub(crate) fn traffic(&self, direction: Direction) -> Traffic {
        self.totals.lock().0[direction as usize]
    }

    pub(crate) fn pin_fallbacks(&self) -> u64 {
        self.totals.lock().1
    }

    pub(crate) fn loaded(&self) -> (u64, u64) {
        *self.loaded.lock()
    }

    pub(crate) fn add_loaded(&self, on_device: usize, on_host: usize) {
        {
            let mut loaded = self.loaded.lock();
            loaded.0 += on_device as u64;
            loaded.1 += on_host as u64;
        }
        #[cfg(feature = "metrics")]
        for (decoder, bytes) in [("device", on_device), ("host", on_host)] {
            metrics::counter!("pinframe_loaded_bytes_total", "device" => self.device.clone(), "decoder" => decoder).increment(bytes as u64);
        }
    }

    pub(crate) fn add_success(&self, transfer: &TransferStats) {
        let paths = transfer.by_path();
        {
            let (traffic, pin_fallbacks) = &mut *self.totals.lock();
            *pin_fallbacks += u64::from(transfer.fell_back);
            let total = &mut traffic[transfer.direction as usize];
            total.transfers += 1;
            total.small_transfers += u64::from(!transfer.was_handed_off && paths.bytes() > 0);
            total.direct_bytes += paths.direct_bytes;
            total.staged_bytes += paths.staged_bytes;
            total.packed_bytes += paths.packed_bytes;
            total.wire_bytes += paths.wire_bytes;
        }
        #[cfg(feature = "metrics")]
        self.publish_success(transfer, &paths);
    }

    pub(crate) fn add_failure(&self, direction: Direction, error: &Error) {
        let was_cancelled = matches!(error, Error::Cancelled);
        {
            let total = &mut self.totals.lock().0[direction as usize];
            total.cancellations += u64::from(was_cancelled);
            total.failures += u64::from(!was_cancelled);
        }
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

    fn publish_success(&self, transfer: &TransferStats, paths: &Traffic) {
        self.publish_outcome(transfer.direction, "ok");
        let (device, direction) = (|| self.device.clone(), transfer.direction.name());
        for (path, bytes) in [
            ("direct", paths.direct_bytes),
            ("staged", paths.staged_bytes),
            ("packed", paths.packed_bytes),
        ] {
            metrics::counter!("pinframe_transfer_bytes_total", "device" => device(), "direction" => direction, "path" => path).increment(bytes);
        }
        metrics::counter!("pinframe_wire_bytes_total", "device" => device(), "direction" => direction).increment(paths.wire_bytes);
        metrics::counter!("pinframe_pin_fallbacks_total", "device" => device())
            .increment(transfer.fell_back.into());
        metrics::histogram!("pinframe_transfer_seconds", "device" => device(), "direction" => direction).record(transfer.started.elapsed());
    }
}
