//! Whether transfers are running that pinning would stall.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::bell::Bell;
use crate::driver::Direction;
use crate::system::sync::thread::{self, ThreadId};

/// Short transfers are seldom in flight at any one moment, so a device that was shared stays so.
const SHARED_FOR: Duration = Duration::from_secs(1);

pub(crate) struct Activity {
    state: Mutex<State>,
    bell: Arc<Bell>,
}

#[derive(Default)]
struct State {
    in_flight: [usize; 2],
    latest_starter: Option<ThreadId>,
    /// When a transfer last started beside another thread's.
    latest_overlap: Option<Instant>,
}

/// One transfer, from its start until its memory is released.
pub(crate) struct InFlight(Arc<Activity>, Direction);

impl Activity {
    pub(super) fn new(bell: &Arc<Bell>) -> Self {
        Self { state: Mutex::default(), bell: bell.clone() }
    }

    pub(crate) fn start(self: &Arc<Self>, direction: Direction) -> InFlight {
        let (me, mut state) = (thread::current().id(), self.state.lock());
        if state.latest_starter.replace(me) != Some(me) && state.in_flight != [0, 0] {
            state.latest_overlap = Some(Instant::now());
        }
        state.in_flight[direction as usize] += 1;
        InFlight(self.clone(), direction)
    }

    pub(crate) fn in_flight(&self, direction: Direction) -> usize {
        self.state.lock().in_flight[direction as usize]
    }

    pub(super) fn is_busy(&self) -> bool {
        self.state.lock().in_flight != [0, 0]
    }

    /// Whether there are transfers beyond this many of the caller's own, or lately were.
    pub(super) fn has_others(&self, own: usize) -> bool {
        let state = self.state.lock();
        state.in_flight.iter().sum::<usize>() > own
            || state.latest_overlap.is_some_and(|at| at.elapsed() < SHARED_FOR)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.state.lock().in_flight[self.1 as usize] -= 1;
        self.0.bell.ring();
    }
}
