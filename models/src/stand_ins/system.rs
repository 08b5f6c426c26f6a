//! A host whose mappings are only addresses.

#[path = "../../../src/system/fork.rs"]
mod fork;
#[path = "../../../src/system/heap.rs"]
mod heap;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::{io, thread};

pub(crate) use fork::{Birth, LeakedByChild, around_forks, check_first_process};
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
/// This is small, so that budgets of a few pages have both rounded and exact regions.
pub(crate) const HUGE_PAGE: usize = 2 * PAGE;

pub(crate) fn page_size() -> usize {
    PAGE
}

thread_local! {
    static ADDRESSES: Ledger = Ledger::new("addresses", usize::MAX);
    /// The pages of the current execution's mappings, except those that are discarded.
    pub(crate) static MAPPED: RefCell<Ledger> = RefCell::new(Ledger::new("mapped memory", 0));
}

pub(crate) struct Mapping {
    addresses: Entry,
    pages: Mutex<Vec<Entry>>,
}

impl Mapping {
    pub(crate) fn for_this_process(len: usize) -> io::Result<Self> {
        let addresses = ADDRESSES.with(|addresses| addresses.enter_anywhere(len));
        let enter = |page| MAPPED.with_borrow(|mapped| mapped.enter(page..page + PAGE));
        let pages = Mutex::new(addresses.range.clone().step_by(PAGE).map(enter).collect());
        Ok(Self { addresses, pages })
    }

    pub(crate) fn address(&self) -> usize {
        self.addresses.range.start
    }

    pub(crate) fn len(&self) -> usize {
        self.addresses.range.len()
    }

    pub(crate) fn retire(&self) {}

    pub(crate) unsafe fn discard(&self, range: Range<usize>) {
        let mut pages = self.pages.lock().unwrap();
        let before = pages.len();
        pages.retain(|page| !range.contains(&page.range.start));
        assert_eq!((before - pages.len()) * PAGE, range.len(), "a page is discarded twice");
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

pub(crate) fn while_blocked<T>(wait: impl FnOnce() -> T) -> T {
    wait()
}

pub(crate) fn spawn_thread(
    _name: &str,
    body: impl FnOnce() + Send + 'static,
) -> Result<thread::JoinHandle<()>> {
    Ok(thread::spawn(body))
}
