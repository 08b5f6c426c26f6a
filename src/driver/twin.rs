//! How a kernel's twin reaches memory on the host device. Every address is checked, so a twin is safe
//! Rust, and an overrun that a GPU might let pass is an error here.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;

use super::{Access, Driver};
use crate::error::{Error, Result};
use crate::tuning::TWIN_RECENT_RANGES;

/// CUDA's codes for a kernel that used a bad address, and for one that failed in another way.
const ILLEGAL_ADDRESS: i32 = 700;
const LAUNCH_FAILED: i32 = 719;

/// The memory that some launches may read or write. A GPU cannot check it, so there this holds nothing
/// and its methods return at once.
///
/// Clones share their ranges, so a job's many launches do not each copy them.
#[derive(Clone)]
pub(crate) struct AllowedRanges(Option<Arc<Mutex<RangesByStart>>>);

/// The ranges never overlap.
type RangesByStart = BTreeMap<u64, AllowedRange>;

#[derive(Clone, Copy, Default)]
struct AllowedRange {
    start: u64,
    end: u64,
    is_writable: bool,
}

impl AllowedRange {
    #[inline]
    fn permits(self, address: u64, len: u64, access: Access) -> bool {
        (self.start..self.end).contains(&address)
            && len <= self.end - address
            && (self.is_writable || access == Access::Read)
    }
}

impl AllowedRanges {
    /// Returns a set that allows nothing yet.
    pub(crate) fn new(driver: &dyn Driver) -> Self {
        Self((!driver.info().is_gpu()).then(Arc::default))
    }

    /// Allows `len` bytes to be read, or with [`Access::Write`] to be read and written.
    #[inline]
    pub(crate) fn allow(&self, start: u64, len: usize, access: Access) {
        if let Some(ranges) = &self.0 {
            let is_writable = access == Access::Write;
            insert(
                &mut ranges.lock(),
                AllowedRange { start, end: start + len as u64, is_writable },
            );
        }
    }

    /// Takes back the allocation that starts here. No launch that may use it can still be running.
    pub(crate) fn revoke(&self, start: u64) {
        if let Some(ranges) = &self.0 {
            ranges.lock().remove(&start);
        }
    }

    /// Returns the last range that starts at or before the address.
    fn find(&self, address: u64) -> Option<AllowedRange> {
        let ranges = self.0.as_ref()?.lock();
        ranges.range(..=address).next_back().map(|(_, &range)| range)
    }
}

/// Slices of one buffer overlap, and are merged. Ranges that only touch stay apart, so that no access can
/// span two buffers.
fn insert(ranges: &mut RangesByStart, mut new: AllowedRange) {
    if new.start == new.end {
        return;
    }
    while let Some((_, &old)) = ranges.range(..new.end).next_back()
        && old.end > new.start
    {
        let start = new.start.min(old.start);
        let end = new.end.max(old.end);
        // The merged range is writable only if a writable one covers all of it.
        let covers = |part: AllowedRange| part.permits(start, end - start, Access::Write);
        new = AllowedRange { start, end, is_writable: covers(old) || covers(new) };
        ranges.remove(&old.start);
    }
    ranges.insert(new.start, new);
}

/// A type that a twin can load and store.
///
/// # Safety
/// It must have no padding, and any bytes must be a value of it.
pub(crate) unsafe trait AnyBytes: Copy {}

// SAFETY: any bytes are an integer.
unsafe impl AnyBytes for u8 {}
// SAFETY: as for `u8`.
unsafe impl AnyBytes for u16 {}
// SAFETY: as for `u8`.
unsafe impl AnyBytes for u32 {}
// SAFETY: as for `u8`.
unsafe impl AnyBytes for u64 {}
// SAFETY: as for `u8`.
unsafe impl AnyBytes for u128 {}
// SAFETY: an array adds no padding to its elements.
unsafe impl<T: AnyBytes, const N: usize> AnyBytes for [T; N] {}

/// Returns values as a kernel finds them in memory.
pub(crate) fn as_bytes<T: AnyBytes>(values: &[T]) -> &[u8] {
    // SAFETY: the values have no padding, so all their bytes are initialised.
    unsafe { slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

/// The memory of one launch on the host device. An access that is misaligned or not allowed stops the
/// twin before it happens, and the device is then lost, as a GPU is after a kernel's fault.
pub(crate) struct Memory {
    allowed: AllowedRanges,
    /// The ranges that were last looked up, which spare most accesses the lock and the search.
    recent: [Cell<AllowedRange>; TWIN_RECENT_RANGES],
    next_to_replace: Cell<usize>,
}

/// The description of an access that was refused, with which a twin unwinds.
struct BadAccess(String);

impl Memory {
    /// Runs a twin, and returns the error with which it loses the device, if any.
    ///
    /// # Safety
    /// The allowed ranges must be valid, and no other thread may race with the twin for them.
    pub(super) unsafe fn run(
        kernel: &str,
        allowed: AllowedRanges,
        twin: impl FnOnce(&Self),
    ) -> Result<()> {
        let memory = Self { allowed, recent: Default::default(), next_to_replace: Cell::new(0) };
        let Err(payload) = catch_unwind(AssertUnwindSafe(|| twin(&memory))) else { return Ok(()) };
        let (code, name) = match payload.downcast_ref() {
            Some(BadAccess(access)) => (ILLEGAL_ADDRESS, format!("{kernel} {access}")),
            None => (LAUNCH_FAILED, format!("{kernel} panicked")),
        };
        Err(Error::DeviceLost { call: "a kernel", code, name })
    }

    /// Reads one element of the array that starts at `address`.
    #[inline]
    pub(crate) fn get<T: AnyBytes>(&self, address: u64, index: u64) -> T {
        let element = self.element::<T>(address, index, Access::Read);
        // SAFETY: the element is allowed and aligned, and any bytes are a `T`.
        unsafe { element.read() }
    }

    /// Writes one element of the array that starts at `address`.
    #[inline]
    pub(crate) fn set<T: AnyBytes>(&self, address: u64, index: u64, value: T) {
        let element = self.element::<T>(address, index, Access::Write);
        // SAFETY: the element is writable and aligned.
        unsafe { element.write(value) }
    }

    /// Sets some bits of a word, which twins on other streams may be doing too.
    pub(crate) fn set_bits(&self, address: u64, bits: u32) {
        let word = self.element::<u32>(address, 0, Access::Write);
        // SAFETY: the word is writable and aligned, and whatever else uses it meanwhile is atomic too.
        unsafe { AtomicU32::from_ptr(word) }.fetch_or(bits, Ordering::Relaxed);
    }

    pub(crate) fn read(&self, address: u64, len: u64) -> Vec<u8> {
        if len == 0 {
            return Vec::new();
        }
        self.check(address, len, Access::Read);
        // SAFETY: the range is allowed.
        unsafe { slice::from_raw_parts(address as *const u8, len as usize) }.to_vec()
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.check(address, bytes.len() as u64, Access::Write);
            // SAFETY: the range is writable, and no reference points into it.
            unsafe { slice::from_raw_parts_mut(address as *mut u8, bytes.len()) }
                .copy_from_slice(bytes);
        }
    }

    #[inline]
    pub(crate) fn copy(&self, from: u64, to: u64, len: u64) {
        if len > 0 {
            self.check(from, len, Access::Read);
            self.check(to, len, Access::Write);
            // SAFETY: both ranges are allowed.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, len as usize) }
        }
    }

    #[inline]
    fn element<T>(&self, address: u64, index: u64, access: Access) -> *mut T {
        let len = size_of::<T>() as u64;
        // No range holds the last address, so an index that overflows is refused.
        let address = address.saturating_add(index.saturating_mul(len));
        self.check(address, len, access);
        if !address.is_multiple_of(align_of::<T>() as u64) {
            refuse(address..address + len, access, "misaligned");
        }
        address as *mut T
    }

    #[inline]
    fn check(&self, address: u64, len: u64, access: Access) {
        for range in &self.recent {
            if range.get().permits(address, len, access) {
                return;
            }
        }
        self.look_up(address, len, access);
    }

    #[cold]
    fn look_up(&self, address: u64, len: u64, access: Access) {
        let found = self.allowed.find(address).filter(|range| range.permits(address, len, access));
        let Some(range) = found else {
            refuse(address..address.saturating_add(len), access, "not allowed");
        };
        let index = self.next_to_replace.get();
        self.recent[index].set(range);
        self.next_to_replace.set((index + 1) % TWIN_RECENT_RANGES);
    }
}

/// Unwinds to [`Memory::run`]. Unlike a panic, this prints nothing.
#[cold]
fn refuse(bytes: Range<u64>, access: Access, reason: &str) -> ! {
    let Range { start, end } = bytes;
    let verb = match access {
        Access::Read => "read",
        Access::Write => "write",
    };
    resume_unwind(Box::new(BadAccess(format!(
        "tried to {verb} {start:#x}..{end:#x}, which is {reason}"
    ))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::{self, DeviceSelector};

    /// Runs a twin over 16 words, of which words 2..6 and 4..8 may be read, and 8..12 written. Returns
    /// the error's text, and the words afterwards.
    fn run(twin: impl FnOnce(&Memory, u64)) -> (Option<String>, [u64; 16]) {
        let driver = driver::open(DeviceSelector::Host, Default::default()).unwrap();
        let mut words = [7_u64; 16];
        let base = words.as_mut_ptr() as u64;
        let allowed = AllowedRanges::new(&*driver);
        allowed.allow(base + 8 * 2, 32, Access::Read);
        allowed.allow(base + 8 * 4, 32, Access::Read);
        allowed.allow(base + 8 * 8, 32, Access::Write);
        allowed.allow(base + 8 * 9, 8, Access::Read);
        allowed.allow(base + 8 * 14, 8, Access::Write);
        allowed.revoke(base + 8 * 14);
        // SAFETY: every range lies in the words, which nothing else uses meanwhile.
        let outcome = unsafe { Memory::run("test", allowed, |memory| twin(memory, base)) };
        let refusal = outcome.err().map(|error| match error {
            Error::DeviceLost { code: ILLEGAL_ADDRESS, name, .. } => name,
            other => panic!("{other}"),
        });
        (refusal, words)
    }

    #[track_caller]
    fn assert_refused(verb: &str, reason: &str, twin: impl FnOnce(&Memory, u64)) {
        let (refusal, words) = run(twin);
        let refusal = refusal.expect("the access was let through");
        assert!(refusal.starts_with(&format!("test tried to {verb} ")), "{refusal}");
        assert!(refusal.ends_with(reason), "{refusal}");
        assert_eq!(words, [7; 16]);
    }

    #[test]
    fn a_twin_reaches_every_allowed_byte() {
        let (refusal, words) = run(|memory, base| {
            let sum: u64 = memory.get::<[u64; 6]>(base + 8 * 2, 0).iter().sum();
            memory.set(base + 8 * 8, 0, [sum, 1, 2, 3]);
            memory.copy(base + 8 * 8, base + 8 * 11, 8);
        });
        assert_eq!(refusal, None);
        assert_eq!(words[7..13], [7, 42, 1, 2, 42, 7]);
    }

    #[test]
    fn a_read_outside_the_ranges_is_refused() {
        for index in [1, 12, 14, 1 << 61 | 2] {
            assert_refused("read", "not allowed", |memory, base| {
                memory.get::<u64>(base, 2);
                memory.get::<u64>(base, index);
            });
        }
        assert_refused("read", "not allowed", |memory, base| {
            memory.copy(base + 8 * 7, base + 8 * 10, 9)
        });
    }

    #[test]
    fn a_write_outside_the_writable_ranges_is_refused() {
        for index in [7, 12, 14] {
            assert_refused("write", "not allowed", |memory, base| {
                memory.get::<u64>(base, 7);
                memory.set(base, index, 0_u64);
            });
        }
        assert_refused("write", "not allowed", |memory, base| {
            memory.copy(base + 8 * 2 + 1, base + 8 * 8, 33)
        });
    }

    #[test]
    fn a_misaligned_access_is_refused() {
        assert_refused("read", "misaligned", |memory, base| _ = memory.get::<u32>(base + 18, 0));
    }
}
