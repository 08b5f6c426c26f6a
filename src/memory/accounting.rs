//! Asking an application's own accounting before the pools grow.

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::error::MemoryKind;
thread_local! {
    /// The kind that this thread's call was last refused.
    static REFUSED: Cell<Option<MemoryKind>> = const { Cell::new(None) };
}

/// An application's own accounting of memory, such as a query engine's pool; see
/// [`DeviceBuilder::accountant`](crate::DeviceBuilder::accountant).
///
/// | Kind | Counts |
/// | --- | --- |
/// | [`MemoryKind::Device`] | Each allocation while it is in use |
/// | [`MemoryKind::Host`] | Each region that the pool holds, pinned or not: results, the cache and the staging ring |
///
/// Any thread may call it, one that drops a column included, so it should be quick. It must neither
/// call the device nor drop any of its columns or results.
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
}

impl Accounting {
    pub(super) fn new(accountant: Option<Arc<dyn Accountant>>) -> Self {
        Self { accountant }
    }

    pub(super) fn try_grow(&self, memory: MemoryKind, bytes: usize) -> bool {
        let Some(accountant) = &self.accountant else { return true };
        let granted =
            catch_unwind(AssertUnwindSafe(|| accountant.try_grow(memory, bytes))).unwrap_or(false);
        if !granted {
            REFUSED.set(Some(memory));
        }
        granted
    }

    pub(super) fn shrink(&self, memory: MemoryKind, bytes: usize) {
        if let Some(accountant) = &self.accountant {
            let _ = catch_unwind(AssertUnwindSafe(|| accountant.shrink(memory, bytes)));
        }
    }

    /// What this thread was refused since it last asked.
    pub(super) fn take_refusal(&self) -> Option<MemoryKind> {
        self.accountant.as_ref().and_then(|_| REFUSED.take())
    }
}
