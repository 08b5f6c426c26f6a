//! Keeping a bounded number of a stream's batches under way, and handing them out in order.
//!
//! Batches travel in groups, since a transfer of its own would cost a small batch more than its bytes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::vec;

use smallvec::{SmallVec, smallvec};

use super::engine::Engine;
use super::pending::Pending;
use crate::driver::Direction;
use crate::error::{Error, Result};
use crate::settings::Settings;
use crate::system::MIB;

/// The window holds this many full groups.
const GROUPS: usize = 8;

/// A source slower than this gains nothing from a fuller group, and its reader would only wait.
const PATIENCE: Duration = Duration::from_millis(1);

/// What even an empty batch counts for, so that bytes bound every gathering.
const LEAST_BYTES: usize = 256;

/// One direction's batches.
pub(super) trait Course {
    type In;
    type Out: 'static;

    const DIRECTION: Direction;

    /// The bytes that the source's next batch adds to those before it.
    fn size(&mut self, batch: &Self::In) -> usize;

    /// Whether the next batch may join a unit that starts with the first, making these bytes in all.
    fn merges(&self, _first: &Self::In, _next: &Self::In, _bytes: usize) -> bool {
        false
    }

    /// Whether a unit of this size could take any more.
    fn has_room(&self, _bytes: usize) -> bool {
        false
    }

    /// Such a batch travels alone, so that it takes no earlier one down with it.
    fn may_fail_on_landing(_batch: &Self::In) -> bool {
        false
    }

    /// Releases what earlier launches kept for later ones. True if there was any.
    fn forget(&mut self) -> bool;

    fn launch(
        &mut self,
        engine: &Engine,
        units: &[Unit<Self::In>],
        own_transfers: usize,
    ) -> Result<Pending<Vec<Self::Out>>>;
}

/// The source's batches that become one batch of the result.
pub(super) struct Unit<Batch> {
    pub(super) batches: SmallVec<[Batch; 1]>,
    bytes: usize,
}

/// An amount of units.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub(super) units: usize,
    pub(super) bytes: usize,
}

impl Load {
    fn of<Batch>(units: &[Unit<Batch>]) -> Self {
        Self { units: units.len(), bytes: units.iter().map(|unit| unit.bytes).sum() }
    }

    fn plus(self, other: Self) -> Self {
        Self { units: self.units + other.units, bytes: self.bytes + other.bytes }
    }

    fn is_under(self, limit: Self) -> bool {
        self.units < limit.units && self.bytes < limit.bytes
    }
}

pub(super) struct Pipeline<C: Course, Source> {
    pub(super) course: C,
    pub(super) window: Load,
    /// Gone once it has ended or failed.
    source: Option<Source>,
    source_is_slow: bool,
    /// Read while merging, and found not to fit.
    next_unit: Option<Unit<C::In>>,
    waiting: Vec<Unit<C::In>>,
    pending: VecDeque<(Load, Pending<Vec<C::Out>>)>,
    landed: vec::IntoIter<C::Out>,
    /// Handed out after every batch that came before it.
    failure: Option<Error>,
    engine: Engine,
}

impl<C: Course, Source: Iterator<Item = Result<C::In>>> Pipeline<C, Source> {
    pub(super) fn new(engine: &Engine, settings: &Settings, course: C, source: Source) -> Self {
        // Two streams in a row, and their reader, must all find room.
        let bytes = (settings.device_budget.min(settings.host_budget) / 4).clamp(1, 128 * MIB);
        Self {
            course,
            window: Load { units: 256, bytes },
            source: Some(source),
            source_is_slow: false,
            next_unit: None,
            waiting: Vec::new(),
            pending: VecDeque::new(),
            landed: Vec::new().into_iter(),
            failure: None,
            engine: engine.clone(),
        }
    }

    pub(super) fn next(&mut self) -> Option<Result<C::Out>> {
        if let Err(forked) = self.engine.check_process()
            && !(self.has_launched_all() && self.pending.is_empty())
        {
            self.fail(forked);
        }
        if self.landed.len() == 0 {
            self.launch_ahead();
            match self.pending.pop_front().map(|(_, group)| self.engine.wait(group)) {
                Some(Ok(batches)) => self.landed = batches.into_iter(),
                Some(Err(error)) => self.fail(error),
                None => {}
            }
        }
        if self.has_launched_all() {
            self.course.forget();
        }
        self.landed.next().map(Ok).or_else(|| self.failure.take().map(Err))
    }

    fn has_launched_all(&self) -> bool {
        self.source.is_none() && self.next_unit.is_none() && self.waiting.is_empty()
    }

    /// Fills the window, but only as far as it takes to keep the link ahead of the reader. Under a
    /// byte a nanosecond, reading ahead would gain little and hold back batches that are ready.
    fn launch_ahead(&mut self) {
        while !self.source_is_slow || self.pending.is_empty() {
            self.gather();
            let launched = !self.waiting.is_empty() && self.launch();
            if !launched || self.pending.len() > 1 && self.pending[0].1.has_landed() {
                return;
            }
        }
    }

    fn gather(&mut self) {
        let full = Load {
            units: self.window.units.div_ceil(GROUPS),
            bytes: self.window.bytes.div_ceil(GROUPS),
        };
        let pending = self.pending.iter().fold(Load::default(), |sum, (load, _)| sum.plus(*load));
        let (mut group, started) = (Load::of(&self.waiting), Instant::now());
        while group.is_under(full)
            && pending.plus(group).is_under(self.window)
            && (group.units == 0 || started.elapsed() < PATIENCE)
            && let Some(unit) = self.read_unit()
        {
            group = group.plus(Load { units: 1, bytes: unit.bytes });
            self.waiting.push(unit);
        }
        self.source_is_slow =
            started.elapsed() > PATIENCE + Duration::from_nanos(group.bytes as u64);
    }

    fn read_unit(&mut self) -> Option<Unit<C::In>> {
        let mut unit = self.next_unit.take().or_else(|| self.read_batch())?;
        while self.course.has_room(unit.bytes)
            && let Some(mut next) = self.read_batch()
        {
            if !self.course.merges(&unit.batches[0], &next.batches[0], unit.bytes + next.bytes) {
                self.next_unit = Some(next);
                break;
            }
            unit.batches.append(&mut next.batches);
            unit.bytes += next.bytes;
        }
        Some(unit)
    }

    fn read_batch(&mut self) -> Option<Unit<C::In>> {
        match self.source.as_mut()?.next() {
            Some(Ok(batch)) => {
                return Some(Unit {
                    bytes: self.course.size(&batch).max(LEAST_BYTES),
                    batches: smallvec![batch],
                });
            }
            Some(Err(error)) => self.failure = Some(error),
            None => {}
        }
        self.source = None;
        None
    }

    /// Launches what is waiting, or else a start of it that will go. Only a batch that fails alone,
    /// with nothing before it under way, waits for memory or ends the stream.
    fn launch(&mut self) -> bool {
        let alone = self.waiting.iter().position(|unit| C::may_fail_on_landing(&unit.batches[0]));
        let mut count = alone.map_or(self.waiting.len(), |position| position.max(1));
        let mut is_last_resort = false;
        loop {
            let (units, engine) = (&self.waiting[..count], &self.engine);
            let launch = || self.course.launch(engine, units, self.pending.len());
            let launched = if is_last_resort {
                engine.start(C::DIRECTION, launch)
            } else {
                engine.observed(C::DIRECTION, launch)
            };
            match launched {
                Ok(group) => {
                    self.pending.push_back((Load::of(units), group));
                    self.waiting.drain(..count);
                    return true;
                }
                // The batches before it may free the memory, and come first in any case.
                Err(_) if !self.pending.is_empty() => return false,
                Err(_) if self.course.forget() => {}
                Err(_) if count > 1 => count /= 2,
                Err(_) if units[0].batches.len() > 1 => self.halve_first_unit(),
                Err(Error::OutOfMemory { .. }) if !is_last_resort => is_last_resort = true,
                Err(error) => {
                    if !is_last_resort {
                        self.engine.note_failure(C::DIRECTION, &error);
                    }
                    self.fail(error);
                    return false;
                }
            }
        }
    }

    fn halve_first_unit(&mut self) {
        let first = &mut self.waiting[0];
        let batches = first.batches.drain(first.batches.len() / 2..).collect();
        first.bytes /= 2;
        let second = Unit { batches, bytes: first.bytes };
        self.waiting.insert(1, second);
    }

    /// Ends the stream here: whatever was read after this point is dropped.
    fn fail(&mut self, error: Error) {
        (self.source, self.next_unit, self.failure) = (None, None, Some(error));
        self.waiting.clear();
        self.pending.clear();
    }
}
