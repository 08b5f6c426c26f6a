//! Asking an application's own accounting before the pools grow.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::MemoryKind;

/// An application's own accounting of memory, such as a query engine's pool; see
/// [`DeviceBuilder::accountant`](crate::DeviceBuilder::accountant).
///
/// | Kind | Counts |
/// | --- | --- |
/// | [`MemoryKind::Device`] | Each allocation while it is in use |
/// | [`MemoryKind::Host`] | Each region that the pool holds, pinned or not: results, the cache and the staging ring |
///
/// Any thread may call it, one that drops a column included, so it should be quick. It must neither
/// call the device nor drop any of its columns or results, nor wait for a lock that any thread holds
/// while it does one of those, even a re-entrant lock.
pub trait Accountant: Send + Sync {
    /// Returns whether pinframe may take this much more, which its own budgets allow. After a refusal or
    /// a panic, pinframe gives back its cached host memory and asks again. Only then is memory short.
    fn try_grow(&self, memory: MemoryKind, bytes: usize) -> bool;

    /// Records that pinframe has given back this much of what was granted. This returns before `try_grow`
    /// is asked for the same room again, so what is granted never passes a budget.
    fn shrink(&self, memory: MemoryKind, bytes: usize);
}

impl fmt::Debug for dyn Accountant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Accountant")
    }
}

/// The pools' way to the accountant, if there is one. Callers must not hold a pool's state locked.
pub(super) struct Accounting {
    accountant: Option<Arc<dyn Accountant>>,
    /// This is held from before a pool counts memory as free until the accountant has heard of it.
    reporting: Mutex<()>,
}

impl Accounting {
    pub(super) fn new(accountant: Option<Arc<dyn Accountant>>) -> Self {
        Self { accountant, reporting: Mutex::default() }
    }

    pub(super) fn try_grow(&self, memory: MemoryKind, bytes: usize) -> bool {
        let Some(accountant) = &self.accountant else { return true };
        // The pool may have granted room whose release is still being reported.
        drop(self.reporting.lock());
        catch_unwind(AssertUnwindSafe(|| accountant.try_grow(memory, bytes))).unwrap_or(false)
    }

    /// Runs `free`, which returns the bytes that it gave back to a budget. Reports and returns that number.
    pub(super) fn release(&self, memory: MemoryKind, free: impl FnOnce() -> usize) -> usize {
        let Some(accountant) = &self.accountant else { return free() };
        let _reporting = self.reporting.lock();
        let bytes = free();
        if bytes > 0 {
            let _ = catch_unwind(AssertUnwindSafe(|| accountant.shrink(memory, bytes)));
        }
        bytes
    }
}
