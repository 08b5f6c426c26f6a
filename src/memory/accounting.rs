//! Asking an application's own accounting before the pools grow.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::error::MemoryKind;
use crate::system::sync::atomic::{AtomicBool, Ordering};

/// An application's own accounting of memory, such as a query engine's pool; see
/// [`DeviceBuilder::accountant`](crate::DeviceBuilder::accountant).
///
/// | Kind | Counts |
/// | --- | --- |
/// | [`MemoryKind::Device`] | Each allocation while it is in use |
/// | [`MemoryKind::Host`] | Each region that the pool holds, pinned or not: results, the cache and the staging ring |
///
/// Any thread may call it, one that drops a column included, so it should be quick. It may read
/// [`Device::statistics`](crate::Device::statistics), and make no other call on the device.
pub trait Accountant: Send + Sync {
    /// Whether pinframe may take this much more, which its own budgets allow. After a refusal or a
    /// panic it gives back its cached host memory and asks again, and then memory counts as short.
    fn try_grow(&self, memory: MemoryKind, bytes: usize) -> bool;

    /// It has given back this much of what was granted.
    fn shrink(&self, memory: MemoryKind, bytes: usize);
}

impl fmt::Debug for dyn Accountant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Accountant")
    }
}

/// Call it outside the books' locks.
pub(super) struct Accounting {
    accountant: Option<Arc<dyn Accountant>>,
    has_refused: AtomicBool,
}

impl Accounting {
    pub(super) fn new(accountant: Option<Arc<dyn Accountant>>) -> Self {
        Self { accountant, has_refused: AtomicBool::new(false) }
    }

    pub(super) fn try_grow(&self, memory: MemoryKind, bytes: usize) -> bool {
        let Some(accountant) = &self.accountant else { return true };
        let granted =
            catch_unwind(AssertUnwindSafe(|| accountant.try_grow(memory, bytes))).unwrap_or(false);
        self.has_refused.fetch_or(!granted, Ordering::Relaxed);
        granted
    }

    pub(super) fn shrink(&self, memory: MemoryKind, bytes: usize) {
        if let Some(accountant) = &self.accountant {
            let _ = catch_unwind(AssertUnwindSafe(|| accountant.shrink(memory, bytes)));
        }
    }

    /// Whether there was a refusal since the last call.
    pub(super) fn take_refusal(&self) -> bool {
        self.accountant.is_some() && self.has_refused.swap(false, Ordering::Relaxed)
    }
}
