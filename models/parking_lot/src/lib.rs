//! The part of parking_lot that pinframe's pools use, over shuttle.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, PoisonError};

use shuttle::sync;
use virtual_std::clock::Alarm;
use virtual_std::thread::{self, ThreadId};
use virtual_std::time::{Duration, Instant};

#[derive(Default)]
pub struct Mutex<T>(sync::Mutex<T>);

/// The inner guard is absent only while a condition variable waits.
pub struct MutexGuard<'a, T>(Option<sync::MutexGuard<'a, T>>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard(Some(self.0.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().unwrap()
    }
}

/// A re-entrant lock that gives no access to data, since the pools keep none in theirs.
#[derive(Default)]
pub struct ReentrantMutex<T> {
    inner: Mutex<T>,
    holder: std::sync::Mutex<Option<ThreadId>>,
}

/// Only a thread's outermost guard holds the inner lock.
pub struct ReentrantMutexGuard<'a, T>(&'a ReentrantMutex<T>, Option<MutexGuard<'a, T>>);

impl<T> ReentrantMutex<T> {
    pub fn lock(&self) -> ReentrantMutexGuard<'_, T> {
        let me = Some(thread::current().id());
        let is_nested = *self.holder.lock().unwrap() == me;
        let guard = (!is_nested).then(|| self.inner.lock());
        *self.holder.lock().unwrap() = me;
        ReentrantMutexGuard(self, guard)
    }
}

impl<T> Drop for ReentrantMutexGuard<'_, T> {
    fn drop(&mut self) {
        if self.1.is_some() {
            *self.0.holder.lock().unwrap() = None;
        }
    }
}

/// This has no methods, because the pools ignore it.
pub struct WaitTimeoutResult;

#[derive(Default)]
pub struct Condvar(Arc<sync::Condvar>);

impl Condvar {
    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }

    pub fn wait_while<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        condition: impl FnMut(&mut T) -> bool,
    ) {
        let woken = self.0.wait_while(guard.0.take().unwrap(), condition);
        guard.0 = Some(woken.unwrap_or_else(PoisonError::into_inner));
    }

    pub fn wait_while_until<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        mut condition: impl FnMut(&mut T) -> bool,
        deadline: Instant,
    ) -> WaitTimeoutResult {
        let condvar = self.0.clone();
        let _alarm = Alarm::set(deadline, move || condvar.notify_all());
        self.wait_while(guard, |value| condition(value) && Instant::now() < deadline);
        WaitTimeoutResult
    }

    pub fn wait_while_for<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        condition: impl FnMut(&mut T) -> bool,
        most: Duration,
    ) {
        self.wait_while_until(guard, condition, Instant::now() + most);
    }
}
