//! A kernel as a driver sees it: a name in some PTX, and a Rust twin that does the same.

use std::ffi::{CStr, c_void};

/// The threads of every block.
pub(crate) const THREADS: usize = 256;

pub(crate) struct Module {
    pub(crate) name: &'static str,
    pub(crate) ptx: &'static str,
}

pub(crate) type Twin = Box<dyn FnOnce(&Memory) + Send>;

pub(crate) struct Launch<'a> {
    pub(crate) module: &'static Module,
    pub(crate) name: &'static CStr,
    pub(crate) blocks: u32,
    pub(crate) shared_bytes: u32,
    /// The kernel's one argument, which is copied during the launch.
    pub(crate) argument: *const c_void,
    pub(crate) twin: &'a dyn Fn() -> Twin,
}

/// A twin's way to the host device's memory. Only a launch makes one, and whoever launches vouches
/// for every address that the kernel uses.
pub(crate) struct Memory(());

impl Memory {
    /// # Safety
    /// Every value that is read or written through it must be valid and aligned, and free of races.
    pub(super) unsafe fn new() -> Self {
        Self(())
    }

    pub(crate) fn get<T: Copy>(&self, address: u64, index: u64) -> T {
        // SAFETY: promised in `new`.
        unsafe { (address as *const T).add(index as usize).read() }
    }

    pub(crate) fn set<T: Copy>(&self, address: u64, index: u64, value: T) {
        // SAFETY: promised in `new`.
        unsafe { (address as *mut T).add(index as usize).write(value) }
    }

    pub(crate) fn copy(&self, from: u64, to: u64, len: u64) {
        // SAFETY: promised in `new`.
        unsafe { std::ptr::copy(from as *const u8, to as *mut u8, len as usize) }
    }
}
