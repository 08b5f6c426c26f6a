//! A training loader's settings.

use std::sync::Arc;

use crate::column::DeviceColumn;
use crate::compute::TensorSpec;
use crate::io::LoadOptions;

/// Choices for a [`DataLoader`](super::DataLoader). No method copies data, calls the device or blocks.
#[derive(Clone, Debug)]
#[must_use]
pub struct DataLoaderOptions {
    pub(super) batch_size: usize,
    pub(super) shuffle: bool,
    pub(super) seed: u64,
    pub(super) drop_last: bool,
    pub(super) rank: usize,
    pub(super) world_size: usize,
    pub(super) window_bytes: Option<usize>,
    pub(super) tensors: Vec<(Arc<str>, TensorSpec)>,
    #[cfg_attr(not(feature = "files"), expect(dead_code))]
    pub(super) load: LoadOptions,
    /// The rows of a resident table that pass Python's filter. Errors still count all of them.
    pub(crate) mask: Option<DeviceColumn>,
}

impl DataLoaderOptions {
    /// Steps of this many rows, in the data's order, as tables, for one rank.
    pub fn new(batch_size: usize) -> Self {
        Self {
            batch_size,
            shuffle: false,
            seed: 0,
            drop_last: false,
            rank: 0,
            world_size: 1,
            window_bytes: None,
            tensors: Vec::new(),
            load: LoadOptions::new(),
            mask: None,
        }
    }

    /// Whether each epoch has a random order of its own.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// The seed of that order, which must be the same on all ranks. The default is zero.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether all steps are full. That leaves out less than one step of all ranks together.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// Makes this the loader of one among `world_size` processes, which share each epoch's rows.
    pub fn rank(self, rank: usize, world_size: usize) -> Self {
        Self { rank, world_size, ..self }
    }

    /// How many bytes of loaded rows are mixed at once. Files that fit stay on the device. Of larger ones the loader
    /// holds two windows, and loads one while it hands out the other.
    ///
    /// The default is 1 GiB, or a sixth of a [device budget](crate::DeviceBuilder::device_budget) if that is less. The
    /// order depends on it, so all ranks need the same.
    pub fn window_bytes(self, bytes: usize) -> Self {
        Self { window_bytes: Some(bytes), ..self }
    }

    /// Adds a named tensor to each step, which then has no table. Only the tensors' columns are read.
    pub fn tensor(mut self, name: &str, spec: TensorSpec) -> Self {
        self.tensors.push((name.into(), spec));
        self
    }

    /// The casts and the decoder with which files are loaded.
    pub fn load_options(self, load: LoadOptions) -> Self {
        Self { load, ..self }
    }
}
