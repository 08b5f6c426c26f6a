//! The thread that makes the driver calls which a drop must not make.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::bell::Bell;
use super::{DevicePool, HostPool};
use crate::error::Result;
use crate::system::spawn_thread;

const LINGER: Duration = Duration::from_millis(10);

/// Device memory that goes unused for one whole period is given back.
const DECAY_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Janitor {
    rounds: Rounds,
    thread: Option<JoinHandle<()>>,
}

#[derive(Clone)]
struct Rounds {
    device: Arc<DevicePool>,
    host: Arc<HostPool>,
    bell: Arc<Bell>,
}

impl Janitor {
    pub(super) fn start(
        device: &Arc<DevicePool>,
        host: &Arc<HostPool>,
        bell: &Arc<Bell>,
    ) -> Result<Self> {
        let rounds = Rounds { device: device.clone(), host: host.clone(), bell: bell.clone() };
        let on_thread = rounds.clone();
        let thread = spawn_thread("pinframe-janitor", move || on_thread.run())?;
        Ok(Self { rounds, thread: Some(thread) })
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        self.rounds.bell.close();
        self.rounds.device.collect();
        self.rounds.device.drop_owners();
        // The owner of adopted memory may hold the device's last handle.
        if self.rounds.all_returned()
            && let Some(thread) = self.thread.take()
            && thread.thread().id() != thread::current().id()
        {
            let _ = thread.join();
        }
    }
}

// Nobody is there to hear of a failure here. What fails stays in its pool for the next round.
impl Rounds {
    fn run(self) {
        let mut next_decay = None;
        while !self.bell.is_closed() {
            self.sleep(next_decay);
            self.device.collect();
            let _ = self.device.free_returned();
            self.device.drop_owners();
            let now = Instant::now();
            next_decay = match next_decay {
                Some(due) if now < due => Some(due),
                Some(_) if self.device.decay() => None,
                _ => Some(now + DECAY_PERIOD),
            };
        }
        // Results may outlive their device. The thread stays until the last is dropped.
        while !self.all_returned() {
            let retry = (!self.trim()).then(|| Instant::now() + DECAY_PERIOD);
            if !self.all_returned() {
                self.sleep(retry);
            }
        }
        if !self.trim() {
            self.trim();
        }
    }

    /// The end of a kernel rings no bell, so dropped blocks that it uses are looked after by the clock.
    fn sleep(&self, deadline: Option<Instant>) {
        let soon = self.device.has_lingering().then(|| Instant::now() + LINGER);
        self.bell.wait(deadline.into_iter().chain(soon).min(), LINGER);
    }

    fn trim(&self) -> bool {
        self.device.trim().is_ok() & self.host.trim().is_ok()
    }

    fn all_returned(&self) -> bool {
        self.device.is_unused() && self.host.is_unused()
    }
}
