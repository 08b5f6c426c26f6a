//! Telling whether the application's kernels fill the GPU, by how soon an empty one runs.

use std::time::{Duration, Instant};

use super::Compute;
use crate::codec;
use crate::completion::Fence;
use crate::driver::Kernel;
use crate::error::Result;
use crate::tuning::FENCE_POLL_DIVISOR;

impl Compute {
    /// Returns whether a kernel runs within this time. Without packing no kernel is known to be loaded, and loading
    /// one would wait for the GPU. The answer is then yes.
    pub(crate) fn kernels_run_within(&self, patience: Duration) -> Result<bool> {
        // SAFETY: it uses no memory.
        Ok(!self.engine.packs() || unsafe { self.runs_within(codec::empty_kernel(), patience)? })
    }

    /// # Safety
    /// The kernel must use no memory.
    pub(super) unsafe fn runs_within(
        &self,
        kernel: impl Kernel,
        patience: Duration,
    ) -> Result<bool> {
        let end = self.run([], |job| {
            // SAFETY: the caller's promise.
            unsafe { job.launch(kernel)? };
            Fence::record(self.engine.driver(), job.stream)
        })?;
        let started = Instant::now();
        loop {
            // The clock is read first, since a query that stalls must not make the kernel look late.
            let waited = started.elapsed();
            if end.has_passed()? {
                return Ok(true);
            }
            if waited > patience {
                return Ok(false);
            }
            self.engine.call_options.sleep(waited / FENCE_POLL_DIVISOR)?;
        }
    }
}
