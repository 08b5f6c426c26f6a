//! One transfer while its chunks are handed to the link.

use std::convert::Infallible;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use super::engine::Engine;
use super::pending::Pending;
use super::plan::Extent;
use crate::call::Call;
use crate::completion::{CallId, Completion, Fence, Ticket};
use crate::driver::{Direction, StreamId};
use crate::error::Result;
use crate::link::{
    Chunk, HeldTeamLane, Lane, Link, Probe, Push, Receipt, TeamTransfer, Traffic, TransferStats,
};
use crate::memory::padded;
use crate::system::Team;

/// The transfer's side of the link, from its first chunk to [`Submission::finish`].
///
/// Dropping it before that drops its ticket unended, which stops what is not yet sent. [`Cleanup`] then blocks
/// until the rest has ended. So a failed attempt has released all its memory by the time that it returns.
pub(super) struct Submission<'a> {
    engine: &'a Engine,
    call: CallId,
    /// Whether the caller may drive the transfer itself, and so block until it has landed.
    may_use_team: bool,
    /// The workers that an upload has woken while it is still being described.
    early_team: Option<Team<'a>>,
    /// A medium transfer holds the team lane from its announcement until it starts on it.
    team_lane: Option<HeldTeamLane<'a>>,
    /// This comes before the ticket, since it uses the memory that the ticket holds.
    team_transfer: Option<Box<dyn TeamTransfer + 'a>>,
    ticket: Ticket,
    /// The bytes of the extents that are planned so far.
    bytes: usize,
    /// A small transfer is one chunk. It takes a lane, or else overtakes the sender's queue.
    is_small: bool,
    /// The answer of the probe, which is asked once an upload has something to pack.
    gpu_is_responsive: Option<bool>,
    /// If the call returns early, each chunk gets a receipt. The channel closes once the driver has them all.
    receipts: Option<(Receipt, mpsc::Receiver<Infallible>)>,
    stats: TransferStats,
    /// This comes after the ticket, since it waits for that to be dropped.
    cleanup: Cleanup<'a>,
    /// The sources that are dropped as the caller takes the result; see [`Call::keeps_sources`]. This comes
    /// after the wait in `cleanup`, so that the caller of a failed upload releases them too.
    kept_sources: Option<Vec<Arc<dyn Send + Sync>>>,
}

/// Returns the lane, and waits for an unfinished submission's chunks.
struct Cleanup<'a> {
    link: &'a Link,
    lane: Option<Lane>,
    completion: Option<Completion>,
}

impl Drop for Cleanup<'_> {
    fn drop(&mut self) {
        if let Some(lane) = self.lane.take() {
            self.link.return_lane(lane);
        }
        if let Some(completion) = self.completion.take() {
            // The attempt returns the error that made it stop.
            let _ = completion.wait();
        }
    }
}

impl<'a> Submission<'a> {
    pub(super) fn new(engine: &'a Engine, call: &Call, direction: Direction) -> Result<Self> {
        engine.health().check()?;
        let (completion, ticket) = Completion::new(call.options().cancellation.clone());
        Ok(Self {
            engine,
            call: call.id(),
            may_use_team: call.waits_at_once(),
            early_team: None,
            team_lane: None,
            team_transfer: None,
            ticket,
            bytes: 0,
            is_small: false,
            gpu_is_responsive: None,
            receipts: call.returns_early.then(mpsc::channel),
            kept_sources: call.keeps_sources.then(Vec::new),
            stats: TransferStats::new(direction),
            cleanup: Cleanup { link: &engine.link, lane: None, completion: Some(completion) },
        })
    }

    /// Keeps the transfer off the team lane. This must come before the first announcement.
    pub(super) fn forgo_team(&mut self) {
        self.may_use_team = false;
        self.early_team = None;
    }

    /// Wakes workers ahead of an upload that seems to be medium, unless it has already.
    pub(super) fn expect_bytes(&mut self, estimate: usize) {
        if self.may_use_team && self.early_team.is_none() {
            self.early_team = self.engine.link.wake_team(estimate);
        }
    }

    /// Announces the extents that are sent next. The first of them put the transfer in flight, and decide
    /// whether it is small or medium. An upload that is sent in several rounds is neither.
    pub(super) fn announce(&mut self, extents: &[Extent]) -> Result<()> {
        let is_first = self.bytes == 0;
        self.bytes += extents.iter().map(|extent| extent.len).sum::<usize>();
        if !is_first {
            return Ok(());
        }
        let (engine, direction) = (self.engine, self.stats.direction);
        self.hold(Arc::new(engine.pools.activity.start(direction)));
        if self.may_use_team {
            self.team_lane = engine.link.take_team_lane(direction, self.bytes)?;
        }
        let small = engine.link.ring.lane_len().min(engine.tuning.large_buffer);
        self.is_small = extents.len() == 1 && self.bytes < small;
        if self.is_small && self.team_lane.is_none() {
            self.cleanup.lane = engine.link.take_lane(direction);
        }
        Ok(())
    }

    /// Returns the team lane and a team, if the upload has the lane. It may still drop them, and send chunks.
    pub(super) fn take_team(&mut self) -> Option<(HeldTeamLane<'a>, Team<'a>)> {
        let (lane, team) = (self.team_lane.take(), self.early_team.take());
        Some((lane?, team.unwrap_or_else(|| Team::new(self.engine.workers()))))
    }

    /// Takes over a transfer that has started on the team lane, which [`Submission::finish`] then lands.
    pub(super) fn land_last(&mut self, transfer: impl TeamTransfer + 'a) {
        self.stats.was_handed_off = true;
        self.team_transfer = Some(Box::new(transfer));
    }

    /// Counts bytes that a team stages, and that so are in no chunk.
    pub(super) fn count_staged(&mut self, len: usize) {
        self.stats.submitted.add_bytes(true, len);
    }

    /// Returns the transfer's bytes, as far as they are announced.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn returns_early(&self) -> bool {
        self.receipts.is_some()
    }

    /// Keeps memory alive until the device is done with this transfer, whatever the caller drops.
    pub(super) fn hold(&self, memory: Arc<dyn Send + Sync>) {
        self.ticket.hold(memory);
    }

    /// Makes the caller the last owner of a source, if the call [keeps its sources](Call::keeps_sources).
    pub(super) fn keep_source(&mut self, source: Arc<dyn Send + Sync>) {
        if let Some(sources) = &mut self.kept_sources {
            sources.push(source);
        }
    }

    /// Returns the stream that a small transfer has to itself. [`Submission::send`] drains it.
    pub(super) fn own_stream(&self) -> Option<&StreamId> {
        self.cleanup.lane.as_ref().map(|lane| &*lane.stream)
    }

    /// Returns the length of a chunk that goes through the ring.
    ///
    /// Even a modest transfer has a chunk for each thread, so that staging and sending overlap. Behind a
    /// long queue it fills whole slots instead, since there are too few of them for short chunks.
    pub(super) fn staged_chunk_len(&self) -> usize {
        let (link, direction) = (&self.engine.link, self.stats.direction);
        let slot = link.ring.slot_len(direction);
        let chunks = self.engine.threads.max(self.engine.tuning.fewest_staged_chunks);
        if link.sender(direction).queued_bytes() >= chunks * slot {
            return slot;
        }
        let lane = link.ring.lane_len();
        let shortest = padded(if self.is_small {
            lane
        } else {
            lane * self.engine.tuning.shortest_staged_thirds / 3
        });
        padded(self.bytes / chunks).max(shortest).min(slot)
    }

    /// Returns the probe, if this transfer is one to pack.
    pub(super) fn probe(&self) -> Option<&'a Probe> {
        if self.is_small || self.returns_early() || self.gpu_is_responsive == Some(false) {
            return None;
        }
        self.engine.link.probe_for(self.bytes, self.team_lane.as_ref())
    }

    pub(super) fn gpu_is_responsive(&mut self, probe: &Probe) -> Result<bool> {
        let answer = match self.gpu_is_responsive {
            Some(known) => known,
            None => probe.gpu_is_responsive(self.bytes)?,
        };
        Ok(*self.gpu_is_responsive.insert(answer))
    }

    /// Returns the sum to which packable chunks add themselves if they are packed.
    pub(super) fn packed_total(&mut self) -> Arc<Mutex<Traffic>> {
        self.stats.packed.get_or_insert_default().clone()
    }

    /// Records that this transfer wanted pinned memory and got ordinary.
    pub(super) fn note_fallback(&mut self) {
        self.stats.fell_back = true;
    }

    /// Hands chunks to the link. The error may be an earlier chunk's, and means that no more need follow.
    pub(super) fn send(&mut self, chunks: Vec<Chunk>) -> Result<()> {
        let receipt = self.receipts.as_ref().map(|(receipt, _)| receipt.clone());
        self.send_with(chunks, receipt)
    }

    /// Sends all the chunks of a download at once, which go on the team lane if it has that.
    pub(super) fn send_all(&mut self, chunks: Vec<Chunk>) -> Result<()> {
        let is_direct = !chunks.iter().any(Chunk::is_staged);
        let Some(lane) = self.team_lane.take().filter(|_| is_direct) else {
            return self.send(chunks);
        };
        self.stats.submitted.add_bytes(false, chunks.iter().map(Chunk::len).sum());
        self.land_last(Push::start(lane, chunks)?);
        Ok(())
    }

    /// Hands chunks to the link, and blocks until the driver has them. They then run while it is stalled.
    pub(super) fn send_to_driver(&mut self, chunks: Vec<Chunk>) -> Result<()> {
        let (receipt, all_returned) = mpsc::channel();
        self.send_with(chunks, Some(receipt))?;
        let Err(mpsc::RecvError) = all_returned.recv();
        self.ticket.status()
    }

    fn send_with(&mut self, chunks: Vec<Chunk>, receipt: Option<Receipt>) -> Result<()> {
        let (link, direction) = (&self.engine.link, self.stats.direction);
        self.team_lane = None;
        for chunk in &chunks {
            self.stats.submitted.add_bytes(chunk.is_staged(), chunk.len());
        }
        if let Some(lane) = &mut self.cleanup.lane {
            return link.send_inline(lane, direction, chunks);
        }
        self.stats.was_handed_off = true;
        // A caller who returns early waits until the driver has its chunks, so its direct ones take no turns.
        let skips_queue =
            |chunk: &Chunk| self.is_small || (self.returns_early() && !chunk.is_staged());
        link.sender(direction).send(
            chunks,
            &self.ticket,
            self.call.0,
            receipt.as_ref(),
            skips_queue,
        );
        self.ticket.status()
    }

    /// If the call returns early, blocks until the driver has every chunk, and returns a fence for their end.
    pub(super) fn fence(&mut self) -> Result<Option<Arc<Fence>>> {
        let receipts = self.receipts.take();
        let Some((own, all_returned)) = receipts.filter(|_| self.stats.was_handed_off) else {
            return Ok(None);
        };
        drop(own);
        let Err(mpsc::RecvError) = all_returned.recv();
        // The status comes last, since a chunk that fails returns its receipt before its error is noted.
        let fence = self.engine.link.sender(self.stats.direction).fence()?;
        self.ticket.status()?;
        Ok(Some(fence))
    }

    /// Ends the submission. `result` is handed out once all the chunks have landed. A transfer on the team
    /// lane lands here, since its caller drives it.
    pub(super) fn finish<T: Send + 'static>(mut self, result: T) -> Pending<T> {
        let outcome = self.land_on_team_lane();
        let Self { engine, ticket, kept_sources, mut stats, mut cleanup, .. } = self;
        stats.fell_back |= stats.submitted.staged_bytes > 0 && !engine.link.ring_is_pinned;
        let completion = cleanup.completion.take().expect("only this takes the completion");
        drop(cleanup);
        ticket.end(outcome);
        let finish = Box::new(move || {
            drop(kept_sources);
            Ok(result)
        });
        Pending { completion, stats, operation: None, finish }
    }

    fn land_on_team_lane(&mut self) -> Result<()> {
        let Some(mut transfer) = self.team_transfer.take() else { return Ok(()) };
        let (packed_bytes, wire_bytes) = transfer.land(&self.ticket)?;
        let total = self.packed_total();
        let mut total = total.lock();
        total.add_bytes(self.stats.direction == Direction::Upload, packed_bytes);
        total.wire_bytes += wire_bytes as u64;
        Ok(())
    }
}
