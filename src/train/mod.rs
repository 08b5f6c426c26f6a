//! Feeding a model: shuffled steps from a resident table or from files, for any number of ranks.

mod epoch;
mod list_lengths;
mod lookahead;
mod minibatch;
mod options;
mod order;
mod source;
mod state;

use std::fmt;
use std::sync::Arc;

use arrow_schema::SchemaRef;

pub use self::epoch::Epoch;
use self::epoch::Progress;
pub use self::minibatch::Minibatch;
use self::minibatch::StepMaker;
pub use self::options::DataLoaderOptions;
use self::order::RowOrder;
use self::source::RowSource;
pub use self::source::TrainingData;
pub use self::state::LoaderState;
use crate::device::{Device, observe};
use crate::error::{Error, Result};
use crate::order_constants::{BUDGET_PER_WINDOW, WINDOW_BYTES};

/// Hands out a table's or a dataset's rows in a model's steps, epoch after epoch.
///
/// ```
/// # #[cfg(feature = "parquet")] {
/// use pinframe::{DataLoader, DataLoaderOptions, Device, Loader, TensorSpec, TensorType};
///
/// let flights = Loader::file("datasets/flights.parquet").open()?;
/// let features = TensorSpec::matrix(["dep_delay", "distance"]).dtype(TensorType::Float32);
/// let options = DataLoaderOptions::new(8192).shuffle(true).tensor("x", features);
/// let mut loader = DataLoader::new(&Device::auto()?, flights, &options)?;
///
/// let mut rows = 0;
/// for step in loader.next_epoch()? {
///     rows += step?.tensor("x").unwrap().shape()[0];
/// }
/// assert_eq!((loader.len(), rows), (42, 336_776));
/// # }
/// # Ok::<(), pinframe::Error>(())
/// ```
///
/// The order depends only on the data, the seed, the epoch and the settings. A resident table, or files that fit the
/// [window](DataLoaderOptions::window_bytes), are shuffled uniformly. Of larger files, the row groups are dealt to the
/// ranks in random order, and their rows are mixed within each window.
pub struct DataLoader {
    device: Device,
    maker: Arc<StepMaker>,
    start: LoaderState,
    /// The epoch of the latest pass and how far it has come, or what was set for the next pass since.
    position: (u64, Arc<Progress>),
    next_epoch: u64,
    /// The state that was restored, until a pass starts.
    restored: Option<LoaderState>,
}

impl DataLoader {
    /// Plans the epochs. It blocks to read a few rows, which tell their size and identify the data, and with a filter to
    /// count the rows that pass. It copies a table of several batches into one if that fits the window.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] for a reader, for settings that would leave a step empty, for a window that cannot
    /// fit, and for codes that could differ between steps. A tensor's names and types are checked here too.
    pub fn new(
        device: &Device,
        data: impl Into<TrainingData>,
        options: &DataLoaderOptions,
    ) -> Result<Self> {
        observe!(device, "data_loader");
        let DataLoaderOptions { batch_size, shuffle, seed, drop_last, rank, world_size, .. } =
            *options;
        let window_bytes = options.window_bytes.unwrap_or_else(|| default_window_bytes(device));
        if batch_size == 0 || window_bytes == 0 {
            return Err(Error::invalid_argument("batch_size and window_bytes must not be zero"));
        }
        if rank >= world_size {
            let reason = format!("the rank {rank} is not below the world_size {world_size}");
            return Err(Error::invalid_argument(reason));
        }
        let source = RowSource::open(device, data.into(), options, window_bytes)?;
        let (rows, window_rows) = (source.split_rows.iter().sum(), source.window_rows);
        let order =
            RowOrder { rows, window_rows, batch_size, shuffle, seed, drop_last, rank, world_size };
        order.check()?;
        Ok(Self {
            device: device.clone(),
            start: LoaderState::at_start(&order, source.digest),
            maker: Arc::new(StepMaker::new(source, order, &options.tensors, window_bytes)),
            position: (0, Progress::at(0)),
            next_epoch: 0,
            restored: None,
        })
    }

    /// The number of steps in a whole epoch, which is the same on all ranks.
    pub fn len(&self) -> usize {
        self.maker.order.steps()
    }

    /// Whether an epoch has no step.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of rows that all ranks share, after any filter.
    pub fn num_rows(&self) -> usize {
        self.maker.order.rows
    }

    /// The columns that it reads, after any casts. A step's table has this schema.
    pub fn schema(&self) -> &SchemaRef {
        &self.maker.source.schema
    }

    /// The number of the epoch that the next pass gives.
    pub fn epoch(&self) -> u64 {
        self.next_epoch
    }

    /// Chooses the epoch of the next pass. If that is the epoch of a restored state, the pass still resumes it.
    /// From here on, [`DataLoader::state`] follows that pass and no earlier one.
    pub fn set_epoch(&mut self, epoch: u64) {
        let resumed = self.restored.filter(|state| state.epoch == epoch);
        self.position = (epoch, Progress::at(resumed.map_or(0, |state| state.step)));
        self.next_epoch = epoch;
    }

    /// Starts a pass over the next epoch, and does not block. Two threads of its own load and make steps ahead, on
    /// streams that wait for no other. They allocate up to two windows, and about one more for their work.
    ///
    /// # Errors
    /// Each item can be an error of [`Device::load`], or of making a tensor. Those count the source's rows.
    pub fn next_epoch(&mut self) -> Result<Epoch> {
        self.device.engine.begin_call()?;
        let number = self.next_epoch;
        self.set_epoch(number);
        let epoch = Epoch::start(
            &self.device.compute,
            self.maker.clone(),
            number,
            self.position.1.clone(),
        )?;
        (self.next_epoch, self.restored) = (number.wrapping_add(1), None);
        Ok(epoch)
    }

    /// Returns the state from which [`DataLoader::restore`] resumes at the first step that the latest pass has not
    /// handed out. It does not block.
    pub fn state(&self) -> LoaderState {
        let (epoch, step) = (self.position.0, self.position.1.get());
        if step > self.len() {
            self.start.at(epoch.wrapping_add(1), 0)
        } else {
            self.start.at(epoch, step)
        }
    }

    /// Makes the next pass resume at a state, which may be another rank's. That pass loads only the windows that it
    /// has yet to hand out.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] for a state of other settings or other data. Files are told apart by their sizes
    /// and a sample of their bytes, and tables by a sample of their rows, so the data may have moved.
    pub fn restore(&mut self, state: &LoaderState) -> Result<()> {
        state.check_suits(&self.start, self.len())?;
        self.restored = Some(*state);
        self.set_epoch(state.epoch);
        if state.step == self.len() && state.step > 0 {
            self.next_epoch = state.epoch.wrapping_add(1);
        }
        Ok(())
    }
}

/// A default budget follows the GPU, and ranks on different GPUs must agree, so only one that was set counts.
fn default_window_bytes(device: &Device) -> usize {
    let settings = device.settings();
    let budget = if settings.has_device_budget { settings.device_budget } else { usize::MAX };
    (budget / BUDGET_PER_WINDOW).clamp(1, WINDOW_BYTES)
}

impl fmt::Debug for DataLoader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataLoader").field("state", &self.state()).finish_non_exhaustive()
    }
}
