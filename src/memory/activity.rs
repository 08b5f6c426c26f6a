//! The count of a device's transfers in flight, which tells the host pool whether pinning would stall any.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::reaper::ReaperWaker;
use crate::driver::Direction;
use crate::system::sync::thread::{self, ThreadId};

pub(crate) struct Activity {
    state: Mutex<ActivityState>,
    reaper: Arc<ReaperWaker>,
}

#[derive(Default)]
struct ActivityState {
    /// The number of transfers in each direction.
    in_flight: [usize; 2],
    /// The thread that started the latest transfer.
    latest_thread: Option<ThreadId>,
    /// The last time that a transfer started while another thread's was in flight.
    latest_overlap: Option<Instant>,
}

/// A guard that counts one transfer, from its start until its memory is released.
pub(crate) struct InFlight {
    activity: Arc<Activity>,
    direction: Direction,
}

impl Activity {
    pub(super) fn new(reaper: &Arc<ReaperWaker>) -> Self {
        Self { state: Mutex::default(), reaper: reaper.clone() }
    }

    pub(crate) fn start(self: &Arc<Self>, direction: Direction) -> InFlight {
        let me = thread::current().id();
        let mut state = self.state.lock();
        if state.latest_thread.replace(me) != Some(me) && state.in_flight != [0, 0] {
            state.latest_overlap = Some(Instant::now());
        }
        state.in_flight[direction as usize] += 1;
        InFlight { activity: self.clone(), direction }
    }

    pub(crate) fn in_flight(&self, direction: Direction) -> usize {
        self.state.lock().in_flight[direction as usize]
    }

    pub(super) fn is_busy(&self) -> bool {
        self.state.lock().in_flight != [0, 0]
    }

    /// Returns whether more transfers are in flight than the caller's `own`, or whether those of two threads
    /// overlapped within the last `period`.
    pub(super) fn has_others(&self, own: usize, period: Duration) -> bool {
        let state = self.state.lock();
        state.in_flight.iter().sum::<usize>() > own
            || state.latest_overlap.is_some_and(|at| at.elapsed() < period)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.activity.state.lock().in_flight[self.direction as usize] -= 1;
        self.activity.reaper.wake();
    }
}
