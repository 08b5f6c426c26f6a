//! Time that stands still, or jumps from alarm to alarm whenever the scheduler likes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::{Add, Sub};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use shuttle::thread::{self, Thread};

/// An alarm that is further off than this never rings, so a thread that relies on one shows as a deadlock.
const HORIZON: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Clock {
    now: Instant,
    alarms: BTreeMap<(Instant, u64), Rc<dyn Fn()>>,
    alarms_set: u64,
    ticker: Option<Thread>,
}

thread_local! {
    // Shuttle runs all threads of a model on one real thread.
    static CLOCK: RefCell<Clock> = RefCell::default();
}

/// Starts an execution at time zero. Time stands still outside [`passing`].
pub fn reset() {
    CLOCK.take();
}

/// Lets time pass while `body` runs.
pub fn passing(body: impl FnOnce()) {
    let is_over = Arc::new(AtomicBool::new(false));
    let stop = is_over.clone();
    let ticker = thread::spawn(move || {
        while !is_over.load(Ordering::Relaxed) {
            tick();
        }
    });
    CLOCK.with_borrow_mut(|clock| clock.ticker = Some(ticker.thread().clone()));
    ticker.thread().unpark();
    body();
    CLOCK.with_borrow_mut(|clock| clock.ticker = None);
    stop.store(true, Ordering::Relaxed);
    ticker.thread().unpark();
    ticker.join().unwrap();
}

fn tick() {
    let next = CLOCK.with_borrow_mut(|clock| {
        let (&(due, _), ring) = clock.alarms.first_key_value()?;
        (due - clock.now < HORIZON).then(|| {
            clock.now = clock.now.max(due);
            ring.clone()
        })
    });
    match next {
        Some(ring) => {
            ring();
            thread::yield_now();
        }
        None => thread::park(),
    }
}

/// A timeout. Once it is due, it rings again and again until it is dropped, since its thread may not have
/// been asleep the first time.
pub struct Alarm((Instant, u64));

impl Alarm {
    pub fn set(due: Instant, ring: impl Fn() + 'static) -> Self {
        let (key, ticker) = CLOCK.with_borrow_mut(|clock| {
            clock.alarms_set += 1;
            clock.alarms.insert((due, clock.alarms_set), Rc::new(ring));
            ((due, clock.alarms_set), clock.ticker.clone())
        });
        if let Some(ticker) = ticker {
            ticker.unpark();
        }
        Self(key)
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        CLOCK.with_borrow_mut(|clock| clock.alarms.remove(&self.0));
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(Duration);

impl Instant {
    pub fn now() -> Self {
        CLOCK.with_borrow(|clock| clock.now)
    }

    pub fn elapsed(&self) -> Duration {
        Self::now() - *self
    }

    pub fn checked_add(&self, later: Duration) -> Option<Self> {
        self.0.checked_add(later).map(Self)
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self(self.0 + later)
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}
