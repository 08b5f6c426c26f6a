//! Other places for resident data: other devices, and the host's side of unified memory.

use std::{panic, thread};

use super::{Device, observe};
use crate::column::{DeviceTable, Resident};
use crate::driver::{self, DeviceInfo, Direction};
use crate::error::{Error, Result};

impl Device {
    /// Lists the GPUs that the driver sees. Without a driver the list is empty. It starts the
    /// driver, which can block for some tenths of a second, and opens none of them.
    ///
    /// # Errors
    /// [`Error::NoDriver`] for a driver that is installed and does not start, [`Error::Forked`], or
    /// a driver's failure.
    pub fn list() -> Result<Vec<DeviceInfo>> {
        driver::list()
    }

    /// Copies a column, a batch or a table of this device to another, and blocks until it is there.
    ///
    /// It allocates on the target only what the rows reach. The driver copies the bytes where the
    /// two GPUs are peers, and a pattern of 1 MiB, sent before the first copy, has arrived intact.
    /// Otherwise they go through this device's pinned pool, 256 MiB or one buffer at a time.
    ///
    /// # Errors
    /// [`Error::WrongDevice`], [`Error::OutOfMemory`], or a driver's failure.
    pub fn copy_to<R: Resident>(&self, resident: &R, target: &Self) -> Result<R> {
        observe!(self, "copy_to");
        let trimmed = self.compute.trimmed(resident, &self.engine.call_options);
        let table = trimmed.as_ref().unwrap_or(resident).to_table();
        self.compute.copy_to(&table, &target.compute).map(R::from_table)
    }

    /// Distributes a table's batches over these devices, in order and about evenly by bytes, and
    /// returns each device's table. It copies to all of them at once, like [`Device::copy_to`]. If
    /// this device is among them, its share is not copied. No batch is split, so a table may come
    /// out empty.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] without a device, and those of [`Device::copy_to`].
    pub fn spread(&self, table: &DeviceTable, targets: &[Self]) -> Result<Vec<DeviceTable>> {
        observe!(self, "spread");
        if targets.is_empty() {
            return Err(Error::invalid_argument("there is no device to spread the table over"));
        }
        self.compute.after_writes(table.batches().iter().flat_map(|batch| batch.columns()))?;
        thread::scope(|scope| {
            let start = |(share, target): (DeviceTable, _)| {
                let target: &Self = target;
                let is_here = target.engine.id == self.engine.id;
                let copy = move || if is_here { Ok(share) } else { self.copy_to(&share, target) };
                thread::Builder::new().spawn_scoped(scope, copy).map_err(Error::no_thread)
            };
            let copies: Vec<_> =
                table.split_evenly(targets.len()).zip(targets).map(start).collect();
            copies
                .into_iter()
                .map(|copy| copy?.join().unwrap_or_else(|it| panic::resume_unwind(it)))
                .collect()
        })
    }

    /// Queues a move of [unified](crate::DeviceBuilder::unified) columns' pages to the host, and
    /// returns. It is a hint: without it they move on first touch, far more slowly.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] on a device that is not unified, and [`Error::WrongDevice`].
    pub fn prefetch_to_host(&self, resident: &impl Resident) -> Result<()> {
        observe!(self, "prefetch");
        self.compute.prefetch(resident.all_columns(), Direction::Download)
    }

    /// Works like [`Device::prefetch_to_host`], but moves the pages back to the GPU.
    pub fn prefetch_to_device(&self, resident: &impl Resident) -> Result<()> {
        observe!(self, "prefetch");
        self.compute.prefetch(resident.all_columns(), Direction::Upload)
    }
}
