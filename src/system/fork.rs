//! Detecting that this process is a forked child. A child has none of its parent's threads, whose
//! locks may stay held for ever, and its calls to the driver could harm the parent.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use crate::error::{Error, Result};

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Birth(u32);

impl Birth {
    pub(crate) fn here() -> Self {
        static IS_WATCHING: AtomicBool = AtomicBool::new(false);

        extern "C" fn note_fork() {
            GENERATION.fetch_add(1, Ordering::Relaxed);
        }
        // This is no `Once`, because a fork could leave that locked. A second handler does no harm.
        if !IS_WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only adds to an atomic, as a forked child may.
            unsafe { libc::pthread_atfork(None, None, Some(note_fork)) };
            IS_WATCHING.store(true, Ordering::Release);
        }
        Self(GENERATION.load(Ordering::Relaxed))
    }

    pub(crate) fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Ordering::Relaxed)
    }

    pub(crate) fn check(self) -> Result<()> {
        if self.is_inherited() { Err(Error::Forked) } else { Ok(()) }
    }
}

/// Fails in a child of a process that has ever opened a device. Such a child can open none of its
/// own: CUDA refuses, and `parking_lot`'s table of sleeping threads lists some that are gone.
pub(crate) fn check_first_process() -> Result<()> {
    const NONE_YET: u32 = u32::MAX;
    static FIRST: AtomicU32 = AtomicU32::new(NONE_YET);

    let first = match FIRST.load(Ordering::Relaxed) {
        NONE_YET => Birth::here().0,
        first => return Birth(first).check(),
    };
    FIRST.store(first, Ordering::Relaxed);
    Ok(())
}

/// Has the thread that forks call `before` just before each fork, and `after` in the parent just after.
pub(crate) fn around_forks(before: extern "C" fn(), after: extern "C" fn()) {
    // SAFETY: both run in the parent, where any code may.
    unsafe { libc::pthread_atfork(Some(before), Some(after), None) };
}

/// A value that a forked child leaks, and does not drop.
#[derive(Clone)]
pub(crate) struct LeakedByChild<T> {
    value: ManuallyDrop<T>,
    pub(crate) birth: Birth,
}

impl<T> LeakedByChild<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), birth: Birth::here() }
    }
}

impl<T> Deref for LeakedByChild<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for LeakedByChild<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for LeakedByChild<T> {
    fn drop(&mut self) {
        if !self.birth.is_inherited() {
            // SAFETY: nothing uses the value after this.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}
