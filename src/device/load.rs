//! Loading datasets.

use super::{Device, observe};
use crate::column::DeviceBatch;
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::io::{Dataset, LoadBatches, LoadOptions, load_whole};

impl Device {
    /// Loads a whole dataset as one batch of contiguous columns, and blocks until it is there.
    ///
    /// Plain columns go from their files straight through the staging ring, and a GPU decodes Parquet's
    /// columns of fixed width into their final place. The others arrive in batches, and joining those
    /// needs room for the largest column once more. Decoding on the host takes up to about 1 GiB of
    /// ordinary memory, outside the budgets.
    ///
    /// A column that its type cannot hold in one piece gets a roomier one: 64-bit offsets for over 2 GiB
    /// of text, wider keys for more categories, and no order for categories whose orders differ.
    ///
    /// # Errors
    /// [`Error::DoesNotFit`], before any row is read where the headers tell the size;
    /// [`Error::BadFile`]; [`Error::LossyCast`]; and [`Error::CannotMerge`] where no such type exists,
    /// as for a map with over 2³¹ entries.
    pub fn load(&self, dataset: Dataset, options: &LoadOptions) -> Result<DeviceBatch> {
        observe!(self, "load");
        load_whole(&self.compute, dataset, options)
    }

    /// Loads a dataset of any size in batches. Threads of its own read, upload and decode a bounded way
    /// ahead, while you work on each batch. It blocks for at most 100 ms, to see whether kernels run.
    ///
    /// Reading ahead never waits for memory or fails for it. A batch that finds no memory starts
    /// when it is asked for, and then waits or fails as this handle is set to.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] for a cast of anything but numbers. Each item can be an error of
    /// [`Device::upload`], [`Error::BadFile`] or [`Error::LossyCast`].
    pub fn load_batches(&self, dataset: Dataset, options: &LoadOptions) -> Result<LoadBatches> {
        LoadBatches::start(&self.compute, dataset, options)
    }
}
