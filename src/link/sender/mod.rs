//! The thread that keeps one direction of the link busy, and the handle to it.

mod job;
mod policy;
mod pump;
mod track;

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use self::job::{Job, Message};
use self::pump::Pump;
use super::chunk::Chunk;
use super::packer::GpuRest;
use super::ring::Slot;
use crate::completion::{Fence, Health, Ticket};
use crate::driver::{Direction, SharedDriver};
use crate::error::{Error, Result};
use crate::memory::DevicePool;
use crate::settings::Settings;
use crate::system::{Workers, spawn_thread};
use crate::tuning::Tuning;

/// What a sender shares with the rest of its device.
#[derive(Clone)]
pub(crate) struct Equipment {
    pub(crate) driver: SharedDriver,
    pub(crate) device_pool: Arc<DevicePool>,
    pub(crate) workers: Arc<Workers>,
    pub(crate) health: Arc<Health>,
    pub(crate) gpu_rest: Arc<GpuRest>,
}

/// Dropped once its chunk is queued on a stream, or given up.
pub(crate) type Receipt = mpsc::Sender<Infallible>;

pub(crate) struct Sender {
    inbox: mpsc::Sender<Message>,
    gauges: Arc<Gauges>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Gauges {
    queued_bytes: AtomicUsize,
    /// Whether a small transfer has come since the sender last looked.
    saw_small: AtomicBool,
    /// Small transfers that are waiting for the link beside it now.
    passing: AtomicUsize,
}

impl Gauges {
    fn is_passing(&self) -> bool {
        self.passing.load(Ordering::Relaxed) > 0
    }
}

/// A small transfer on a lane, for which the sender makes way while this lives.
pub(crate) struct Passing<'a>(&'a Gauges);

impl Drop for Passing<'_> {
    fn drop(&mut self) {
        self.0.passing.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Sender {
    pub(crate) fn start(
        direction: Direction,
        equipment: &Equipment,
        settings: &Settings,
        tuning: &Tuning,
        slots: Vec<Slot>,
    ) -> Result<Self> {
        let (inbox, messages) = mpsc::channel();
        let pump = Pump::new(direction, equipment, settings, tuning, slots, inbox.clone())?;
        let gauges = pump.gauges.clone();
        let thread = spawn_thread("pinframe-sender", move || pump.run(&messages))?;
        Ok(Self { inbox, gauges, thread: Some(thread) })
    }

    pub(crate) fn queued_bytes(&self) -> usize {
        self.gauges.queued_bytes.load(Ordering::Relaxed)
    }

    /// Hears of a small transfer in its direction. Only one that meets others is a reason to yield.
    pub(super) fn note_small(&self) {
        if self.queued_bytes() > 0 {
            self.gauges.saw_small.store(true, Ordering::Relaxed);
        }
    }

    pub(super) fn make_way(&self) -> Passing<'_> {
        self.gauges.passing.fetch_add(1, Ordering::Relaxed);
        Passing(&self.gauges)
    }

    /// The end of all the copies that the driver has from this sender.
    pub(crate) fn fence(&self) -> Result<Arc<Fence>> {
        let (reply, answer) = mpsc::channel();
        let _ = self.inbox.send(Message::Fence(reply));
        answer.recv().unwrap_or(Err(Error::Internal { reason: "a sender has stopped" }))
    }

    /// Hands chunks over, each with a share of the ticket. Those that `pass` count as small.
    pub(crate) fn send(
        &self,
        chunks: Vec<Chunk>,
        ticket: &Ticket,
        turn: u64,
        receipt: Option<&Receipt>,
        passes: impl Fn(&Chunk) -> bool,
    ) {
        self.gauges.queued_bytes.fetch_add(chunks.iter().map(Chunk::len).sum(), Ordering::Relaxed);
        let job = |chunk| {
            let is_small = passes(&chunk);
            Job::new(chunk, ticket, turn as usize, receipt.cloned(), is_small)
        };
        // Were the thread gone, the dropped tickets would fail the transfer.
        let _ = self.inbox.send(Message::New(chunks.into_iter().map(job).collect()));
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let _ = self.inbox.send(Message::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
