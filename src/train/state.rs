//! Where a training loader stands, as a checkpoint stores it.

use std::collections::HashMap;
use std::iter::zip;

use super::order::RowOrder;
use crate::error::{Error, Result};

const VERSION: u64 = 1;

/// The names of all that the order depends on. The rank is not among them, so one rank's state serves all.
const SETTINGS: [&str; 8] =
    ["batch_size", "shuffle", "seed", "drop_last", "world_size", "rows", "data", "window_rows"];

/// The next step that a [`DataLoader`](super::DataLoader) hands out, with its settings and a digest of its data.
///
/// It is a few named integers, which [`LoaderState::entries`] gives for any format. No method blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoaderState {
    pub(super) epoch: u64,
    pub(super) step: usize,
    settings: [u64; SETTINGS.len()],
}

impl LoaderState {
    pub(super) fn at_start(order: &RowOrder, digest: u64) -> Self {
        let RowOrder { rows, window_rows, batch_size, shuffle, seed, drop_last, .. } = *order;
        let settings = [
            batch_size as u64,
            shuffle.into(),
            seed,
            drop_last.into(),
            order.world_size as u64,
            rows as u64,
            // Every reader of JSON keeps 53 bits.
            digest >> 11,
            if shuffle { window_rows.min(rows) as u64 } else { 0 },
        ];
        Self { epoch: 0, step: 0, settings }
    }

    pub(super) fn at(self, epoch: u64, step: usize) -> Self {
        Self { epoch, step, ..self }
    }

    /// The epoch of the next step, from zero.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The number of that epoch's steps that were handed out.
    pub fn step(&self) -> usize {
        self.step
    }

    /// Returns the state as names and numbers, with its version among them.
    pub fn entries(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let position = [("version", VERSION), ("epoch", self.epoch), ("step", self.step as u64)];
        position.into_iter().chain(zip(SETTINGS, self.settings))
    }

    /// Reads what [`LoaderState::entries`] gave, in any order.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if an entry is missing, or a later release wrote them.
    pub fn from_entries<'a>(entries: impl IntoIterator<Item = (&'a str, u64)>) -> Result<Self> {
        let entries: HashMap<_, _> = entries.into_iter().collect();
        let entry = |name: &str| {
            let missing = || format!("it is no state of a loader, since it lacks {name:?}");
            entries.get(name).copied().ok_or_else(|| Error::invalid_argument(missing()))
        };
        let version = entry("version")?;
        if version != VERSION {
            return Err(Error::invalid_argument(format!(
                "the loader's state has version {version}, and this release reads only {VERSION}"
            )));
        }
        let mut settings = [0; SETTINGS.len()];
        for (setting, name) in zip(&mut settings, SETTINGS) {
            *setting = entry(name)?;
        }
        Ok(Self { epoch: entry("epoch")?, step: entry("step")? as usize, settings })
    }

    /// Refuses a state whose order would differ from that of a loader with the state `own` and this many steps.
    pub(super) fn check_suits(&self, own: &Self, steps: usize) -> Result<()> {
        let mut pairs = zip(SETTINGS, zip(self.settings, own.settings));
        let reason = match pairs.find(|(_, (theirs, ours))| theirs != ours) {
            Some(("data", _)) => "is of other data, other columns or another filter".into(),
            Some(("rows", (theirs, ours))) => {
                format!("is of other data, with {theirs} rows and not {ours}")
            }
            Some(("window_rows", (theirs, ours))) => format!(
                "mixes {theirs} rows at once, and this loader {ours}; give both the same window_bytes"
            ),
            Some((name, (theirs, ours))) => {
                format!("has {name} {theirs}, and this loader has {ours}")
            }
            None if self.step > steps => format!("is at step {} of {steps}", self.step),
            None => return Ok(()),
        };
        Err(Error::invalid_argument(format!("the state {reason}")))
    }
}
