//! Waiting for memory. A call that runs short lets go of all that it took, waits its turn, and starts
//! again. No waiter holds anything, so none can keep another waiting.

use std::ptr;
use std::time::{Duration, Instant};

use super::Pools;
use super::line::{Line, Place};
use crate::completion::{Health, Terms};
use crate::error::{Error, MemoryKind, Result};
use crate::observe::operation;

/// How often the first in line looks for what wakes nobody: memory that a kernel, another process or
/// an accountant has let go of, and the loss of the device.
const LOOK_AGAIN: Duration = Duration::from_millis(5);

impl Pools {
    /// Runs `attempt` until it has its memory, fails otherwise, or the terms' deadline has come.
    /// `while_waiting` gives a guard for the time in line.
    pub(crate) fn patiently<T, Guard>(
        &self,
        terms: &Terms,
        health: &Health,
        while_waiting: impl Fn() -> Guard,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let (deadline, mut place) = (terms.deadline(), None::<Place<'_>>);
        loop {
            health.check().and(terms.check())?;
            let mut outcome = attempt();
            if self.accounting.take_refusal()
                && outcome.is_err()
                && self.host.release_cache(false)?
            {
                outcome = attempt();
            }
            let (memory, asked, deadline) = match (&outcome, deadline) {
                (&Err(Error::OutOfMemory { memory, asked, can_fit: true, .. }), Some(deadline)) => {
                    (memory, asked, deadline)
                }
                _ => return outcome.inspect_err(|error| health.note(error)),
            };
            // Its own failed attempt has just freed memory, which is no reason for another.
            let kept = place.take().filter(|place| ptr::eq(place.line, self.line(memory)));
            let earliest =
                Instant::now() + if kept.is_some() { LOOK_AGAIN } else { Duration::ZERO };
            let line = place.insert(kept.unwrap_or_else(|| self.line(memory).join())).line;

            let _waiting =
                (operation!("wait_for_memory", %memory, asked).entered(), while_waiting());
            loop {
                let (now, is_first) = (Instant::now(), line.is_my_turn());
                if now >= deadline {
                    return outcome;
                }
                if is_first && now >= earliest && self.unused(memory) >= asked {
                    break;
                }
                terms.sleep(if is_first {
                    LOOK_AGAIN.min(deadline - now)
                } else {
                    deadline - now
                })?;
                if is_first && now.elapsed() >= LOOK_AGAIN {
                    self.device.probe(health);
                }
                health.check()?;
            }
        }
    }

    pub(crate) fn waiters(&self) -> usize {
        self.device.line().len() + self.host.line().len()
    }

    fn line(&self, memory: MemoryKind) -> &Line {
        match memory {
            MemoryKind::Device => self.device.line(),
            MemoryKind::Pinned | MemoryKind::Host => self.host.line(),
        }
    }

    fn unused(&self, memory: MemoryKind) -> usize {
        let usage = match memory {
            MemoryKind::Device => return self.device.unused(),
            MemoryKind::Pinned => self.host.usage(true),
            MemoryKind::Host => self.host.usage(false),
        };
        usage.budget - usage.used
    }
}
