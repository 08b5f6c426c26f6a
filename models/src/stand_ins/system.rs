//! A host whose mappings are only addresses.

#[path = "../../../src/system/fork.rs"]
mod fork;
#[path = "../../../src/system/heap.rs"]
mod heap;

use std::cell::RefCell;
use std::sync::Arc;
use std::{io, thread};

pub(crate) use fork::{Birth, LeakedByChild};
pub(crate) use heap::Heap;

use crate::error::Result;
use crate::models::ledger::{Entry, Ledger};

pub(crate) mod sync {
    pub(crate) use std::thread;

    pub(crate) use shuttle::sync::atomic;
}

/// No thread of a model can be interrupted.
pub(crate) mod interrupt {
    pub(crate) fn check() -> crate::error::Result<Option<std::time::Duration>> {
        Ok(None)
    }
}

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
pub(crate) const PAGE: usize = 4 * KIB;
/// Small, so that budgets of a few pages have both rounded and exact regions.
pub(crate) const HUGE_PAGE: usize = 2 * PAGE;

pub(crate) fn page_size() -> usize {
    PAGE
}

thread_local! {
    /// The mappings of the current execution.
    pub(crate) static MAPPED: RefCell<Ledger> = RefCell::new(Ledger::new("mapped memory", 0));
}

pub(crate) struct Mapping(Entry);

impl Mapping {
    pub(crate) fn new(len: usize) -> io::Result<Self> {
        Ok(Self(MAPPED.with_borrow(|mapped| mapped.enter_anywhere(len))))
    }

    pub(crate) fn address(&self) -> usize {
        self.0.range.start
    }

    pub(crate) fn len(&self) -> usize {
        self.0.range.len()
    }

    pub(crate) unsafe fn abandon(self: Arc<Self>) {}
}

pub(crate) struct Workers;

pub(crate) struct Touching;

/// Touching takes time, in which other threads run.
impl Drop for Touching {
    fn drop(&mut self) {
        thread::yield_now();
    }
}

impl Workers {
    pub(crate) unsafe fn touch(&self, _: &Arc<Mapping>) -> Touching {
        Touching
    }
}

pub(crate) fn stepping_aside<T>(wait: impl FnOnce() -> T) -> T {
    wait()
}

pub(crate) fn spawn_thread(
    _name: &str,
    body: impl FnOnce() + Send + 'static,
) -> Result<thread::JoinHandle<()>> {
    Ok(thread::spawn(body))
}
