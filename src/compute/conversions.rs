//! Deciding whether the device converts columns for another library. The host can always do that
//! too, with a pass over the rows, so a transfer never fails or waits long for a conversion.

use std::time::Duration;

use super::Compute;
use super::kernels::{Ping, load_conversions};
use crate::column::DeviceColumn;
use crate::completion::Role;
use crate::tuning::{CONVERSION_PATIENCE_NANOS, MIN_CONVERSION_PATIENCE};

impl Compute {
    /// Loads the kernels, since that waits for all work on the GPU, and so no transfer may do it. If
    /// they do not load, the host converts.
    pub(crate) fn load_conversions(&self) {
        let driver = self.engine.driver();
        if driver.info().is_gpu() {
            let _ = load_conversions(&**driver);
        }
    }

    /// Returns a handle whose jobs neither spill tables nor queue for memory.
    pub(super) fn for_conversion(&self) -> Self {
        self.with_call_options(self.engine.call_options.without_waiting(Role::Internal))
    }

    /// Returns whether a kernel runs in the time that the host would take to convert this many
    /// values. It first waits for any kernel that writes the inputs, as their download would.
    pub(crate) fn converts_promptly<'a>(
        &self,
        inputs: impl IntoIterator<Item = &'a DeviceColumn>,
        values: usize,
    ) -> bool {
        let nanos = (values as u64).saturating_mul(CONVERSION_PATIENCE_NANOS);
        let patience = Duration::from_nanos(nanos).max(MIN_CONVERSION_PATIENCE);
        // The host device runs no application's kernels, and its choices should not hang on timing.
        let patience = if self.engine.driver().info().is_gpu() { patience } else { Duration::MAX };
        let answer = || {
            for write in self.engine.unfinished_writes(inputs)? {
                self.engine.wait_for(&write)?;
            }
            // SAFETY: it uses no memory.
            unsafe { self.runs_within(Ping::default(), patience) }
        };
        answer().unwrap_or(false)
    }
}
