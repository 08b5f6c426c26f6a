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
use super::packer::GpuRest;
use super::piece::Piece;
use super::ring::Slot;
use crate::completion::{Fence, Health, Ticket};
use crate::driver::{Direction, SharedDriver};
use crate::error::{Error, Result};
use crate::memory::DevicePool;
use crate::settings::{Settings, Sizes};
use crate::system::{Workers, spawn_thread};

/// What a sender shares with the rest of its device.
#[derive(Clone)]
pub(super) struct Equipment {
    pub(super) driver: SharedDriver,
    pub(super) device_pool: Arc<DevicePool>,
    pub(super) workers: Arc<Workers>,
    pub(super) health: Arc<Health>,
    pub(super) gpu_rest: Arc<GpuRest>,
}

/// Dropped once its piece is queued on a stream, or given up.
pub(super) type Receipt = mpsc::Sender<Infallible>;

pub(super) struct Sender {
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
pub(super) struct Passing<'a>(&'a Gauges);

impl Drop for Passing<'_> {
    fn drop(&mut self) {
        self.0.passing.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Sender {
    pub(super) fn start(
        direction: Direction,
        equipment: &Equipment,
        settings: &Settings,
        sizes: &Sizes,
        slots: Vec<Slot>,
    ) -> Result<Self> {
        let (inbox, messages) = mpsc::channel();
        let pump = Pump::new(direction, equipment, settings, sizes, slots, inbox.clone())?;
        let gauges = pump.gauges.clone();
        let thread = spawn_thread("pinframe-sender", move || pump.run(&messages))?;
        Ok(Self { inbox, gauges, thread: Some(thread) })
    }

    pub(super) fn queued_bytes(&self) -> usize {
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
    pub(super) fn fence(&self) -> Result<Arc<Fence>> {
        let (reply, answer) = mpsc::channel();
        let _ = self.inbox.send(Message::Fence(reply));
        answer.recv().unwrap_or(Err(Error::Internal { reason: "a sender has stopped" }))
    }

    /// Hands pieces over, each with a share of the ticket. Those that `pass` count as small.
    pub(super) fn send(
        &self,
        pieces: Vec<Piece>,
        ticket: &Ticket,
        turn: usize,
        receipt: Option<&Receipt>,
        passes: impl Fn(&Piece) -> bool,
    ) {
        self.gauges.queued_bytes.fetch_add(pieces.iter().map(Piece::len).sum(), Ordering::Relaxed);
        let job = |piece| {
            let is_small = passes(&piece);
            Job::new(piece, ticket, turn, receipt.cloned(), is_small)
        };
        // Were the thread gone, the dropped tickets would fail the transfer.
        let _ = self.inbox.send(Message::New(pieces.into_iter().map(job).collect()));
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let _ = self.inbox.send(Message::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
