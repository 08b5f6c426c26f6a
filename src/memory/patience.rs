//! Waiting for memory. A call that runs short lets go of all that it took, waits its turn, and starts
//! again.

use std::mem;
use std::time::{Duration, Instant};

use super::Pools;
use super::line::{Demand, Inputs, Line, OnceServed, Place};
use crate::completion::{CallOptions, Health};
use crate::error::{Error, MemoryKind, Result};
use crate::observe::operation;
use crate::system::sync::atomic::Ordering;
use crate::system::sync::thread::ThreadId;

/// How often the first in line looks for what wakes nobody: memory that a kernel, another process or
/// an accountant has let go of, and the loss of the device.
const LOOK_AGAIN: Duration = Duration::from_millis(5);

/// A call that fails although the budget has room is short of something that cannot be watched, so
/// it tries ever less often, up to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(160);

impl Pools {
    /// Runs `attempt` until it has its memory, fails otherwise, or the terms' deadline has come.
    ///
    /// A job gives its `inputs`. It allocates in steps and through nested transfers, so once it is
    /// served it does not queue again; see [`OnceServed`].
    pub(crate) fn patiently<T>(
        &self,
        terms: &CallOptions,
        health: &Health,
        inputs: Option<&dyn Fn() -> Inputs>,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let deadline = terms.deadline();
        let (mut for_device, mut for_host) = (None::<Place<'_>>, None::<Place<'_>>);
        let (mut asked_before, mut pause) = (0, Duration::ZERO);
        loop {
            health.check().and(terms.check())?;
            let mut outcome = attempt();
            if let Some(memory) = self.accounting.take_refusal()
                && let Err(Error::OutOfMemory { asked, .. }) = outcome
                && (self.host.release_cache(memory == MemoryKind::Device)?
                    || (memory == MemoryKind::Host && self.host.release_gaps(asked..=asked)))
            {
                outcome = attempt();
            }
            let (&Err(Error::OutOfMemory { memory, asked, can_fit: true, .. }), Some(deadline)) =
                (&outcome, deadline.filter(|&deadline| Instant::now() < deadline))
            else {
                let has_waited = for_device.is_some() || for_host.is_some();
                return outcome
                    .inspect_err(|error| health.note(error))
                    .map_err(|error| if has_waited { self.with_waiters(error) } else { error });
            };
            let line = self.line(memory);
            // It was tried again only once the budget had room for what it asked before.
            let is_refused_with_room = asked <= mem::replace(&mut asked_before, asked);
            let was_short = line.my_turn().is_some() || asked > self.unused(memory);
            let once_served = match inputs {
                None => OnceServed::Leaves,
                Some(_) if was_short => OnceServed::Stays,
                Some(_) => OnceServed::Passes,
            };
            let mut demand =
                Demand { bytes: asked, inputs: Inputs::new(), once_served, is_refused_with_room };
            // A job may need its turn in both lines at once. It gets them in one order, the device's first.
            let place = if memory == MemoryKind::Device {
                for_host = None;
                demand.inputs = inputs.map(|inputs| inputs()).unwrap_or_default();
                &mut for_device
            } else {
                &mut for_host
            };
            match place {
                Some(place) => place.rejoin(demand),
                None => *place = Some(line.join(demand)),
            }
            if is_refused_with_room {
                pause = (2 * pause).clamp(LOOK_AGAIN, LONGEST_PAUSE);
            }

            let _waiting = operation!("wait_for_memory", %memory, asked).entered();
            // A long pause must not use up the time that is left for another try.
            let began = Instant::now();
            let earliest = began + pause.min((deadline - began) / 2);
            loop {
                let (now, is_first) = (Instant::now(), line.my_turn().is_some());
                if now >= deadline {
                    return outcome.map_err(|error| self.with_waiters(error));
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
                    if memory == MemoryKind::Device {
                        self.device.note_call();
                    }
                }
                health.check()?;
            }
        }
    }

    /// Adds the state of the line to the error of a call that has waited in it.
    fn with_waiters(&self, mut error: Error) -> Error {
        if let Error::OutOfMemory { memory, waiters, is_deadlock, .. } = &mut error {
            let line = self.line(*memory);
            (*waiters, *is_deadlock) = (line.len(), line.is_deadlocked());
        }
        error
    }

    pub(crate) fn waiters(&self) -> usize {
        self.device.line().len() + self.host.line().len()
    }

    /// The error that this other thread waits to get past, if it waits for device memory.
    pub(crate) fn shortage_of(&self, thread: ThreadId) -> Option<Error> {
        let asked = self.device.line().asked_by(thread)?;
        // Room that would do is withheld, by the line or by an accountant.
        let free = Some(self.device.unused()).filter(|&free| free < asked).unwrap_or(0);
        Some(self.device.out_of_memory(asked, free))
    }

    fn line(&self, memory: MemoryKind) -> &Line {
        match memory {
            MemoryKind::Device => self.device.line(),
            MemoryKind::Pinned | MemoryKind::Host => self.host.line(),
        }
    }

    fn unused(&self, memory: MemoryKind) -> usize {
        let usage = match memory {
            MemoryKind::Device => {
                return self.device.unused() + self.device.spillable.load(Ordering::Relaxed);
            }
            MemoryKind::Pinned => self.host.usage(true),
            MemoryKind::Host => self.host.usage(false),
        };
        usage.budget - usage.used
    }
}
