//! Anonymous memory straight from the kernel, on huge pages where it has them.

use std::ops::Range;
use std::sync::Arc;
use std::{io, mem, ptr};

use super::MIB;

pub(crate) const HUGE_PAGE: usize = 2 * MIB;

pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Whole pages that start on a huge page boundary, unmapped on drop.
#[derive(Debug)]
pub(crate) struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    /// Maps at least `len` bytes. They cost no memory until they are written.
    pub(crate) fn new(len: usize) -> io::Result<Self> {
        let len = len
            .max(1)
            .checked_next_multiple_of(page_size())
            .filter(|&len| len <= isize::MAX as usize)
            .ok_or(io::ErrorKind::OutOfMemory)?;
        let with_slack = len + HUGE_PAGE;
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping aliases nothing.
        let base = unsafe { libc::mmap(ptr::null_mut(), with_slack, protection, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let base = base as usize;
        let address = base.next_multiple_of(HUGE_PAGE);
        // SAFETY: both ranges are slack of the mapping just made.
        unsafe {
            unmap(base..address);
            unmap(address + len..base + with_slack);
        }
        #[cfg(target_os = "linux")]
        // SAFETY: advice changes no contents. A refusal only means small pages.
        unsafe {
            libc::madvise(address as *mut _, len, libc::MADV_HUGEPAGE)
        };
        Ok(Self { address, len })
    }

    /// Maps memory that a forked child does not get, until [`Self::retire`]. A fork would copy
    /// every pinned page. Before Linux 5.9, it could instead leave the parent with other pages than
    /// the device sees.
    pub(crate) fn for_this_process(len: usize) -> io::Result<Self> {
        let mapping = Self::new(len)?;
        #[cfg(target_os = "linux")]
        // SAFETY: advice changes no contents. After a refusal, a child only gets more than it needs.
        unsafe {
            libc::madvise(mapping.address as *mut _, mapping.len, libc::MADV_DONTFORK)
        };
        Ok(mapping)
    }

    /// Lets forked children inherit the mapping, and stops Linux from refilling discarded pages to
    /// make huge ones.
    pub(crate) fn retire(&self) {
        #[cfg(target_os = "linux")]
        for advice in [libc::MADV_DOFORK, libc::MADV_NOHUGEPAGE] {
            // SAFETY: this advice changes no contents.
            unsafe { libc::madvise(self.address as *mut _, self.len, advice) };
        }
    }

    /// Gives the whole pages at these addresses back to the kernel.
    ///
    /// # Safety
    /// Nothing may rely on their contents.
    pub(crate) unsafe fn discard(&self, pages: Range<usize>) {
        assert!(self.address <= pages.start && pages.end <= self.address + self.len);
        // SAFETY: the pages are this value's own by the assertion, and unused by the caller's promise.
        unsafe { libc::madvise(pages.start as *mut _, pages.len(), libc::MADV_DONTNEED) };
    }

    pub(crate) fn address(&self) -> usize {
        self.address
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Gives the pages back, but keeps the addresses from ever being used again. This is for memory
    /// that a driver will not unpin, since the driver would take any new pages there for the old
    /// ones.
    ///
    /// # Safety
    /// Nothing may rely on the contents.
    pub(crate) unsafe fn abandon(self: Arc<Self>) {
        // SAFETY: the caller's promise.
        unsafe { self.discard(self.address..self.address + self.len) };
        mem::forget(self);
    }

    /// Faults in the pages of `range` by writing a zero to each.
    ///
    /// # Safety
    /// Nothing else may use that range meanwhile, or rely on its contents.
    pub(crate) unsafe fn touch(&self, range: Range<usize>) {
        assert!(range.end <= self.len);
        for offset in range.step_by(page_size()) {
            // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
            unsafe { ((self.address + offset) as *mut u8).write_volatile(0) };
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the pages are this value's own, and whoever uses them keeps it alive.
        unsafe { unmap(self.address..self.address + self.len) };
    }
}

/// # Safety
/// The pages must be the caller's own, and no longer used.
unsafe fn unmap(range: Range<usize>) {
    if !range.is_empty() {
        // SAFETY: the caller's promise.
        unsafe { libc::munmap(range.start as *mut _, range.len()) };
    }
}
