//! Data that stays on the device while there is room.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use super::Device;
use crate::column::{DeviceTable, Resident};
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::transfer::SpillableTable;

impl Device {
    /// Lets a table, a batch or a column move to the host whenever a call on this device runs short of
    /// memory. Those used longest ago go first, into ordinary memory within the host budget. It neither
    /// copies nor blocks.
    ///
    /// Moving it frees only memory that nothing else holds, so keep no clone or slice of it. It stays
    /// where it is if all its memory is foreign, or if the budget could never take it back.
    ///
    /// # Errors
    /// [`Error::WrongDevice`].
    pub fn spillable<R: Resident>(&self, resident: R) -> Result<Spillable<R>> {
        self.engine.check_process()?;
        for column in resident.all_columns() {
            self.engine.check_owns(column)?;
        }
        let table = SpillableTable::new(&self.engine, resident.to_table());
        Ok(Spillable { table, _form: PhantomData })
    }
}

/// Resident data that may be on the host between its uses; see [`Device::spillable`]. A clone is a
/// handle to the same data, and each keeps the device open.
#[derive(Clone)]
pub struct Spillable<R = DeviceTable> {
    table: Arc<SpillableTable>,
    _form: PhantomData<R>,
}

impl<R: Resident> Spillable<R> {
    /// Returns the data on the device, where it stays until the result is dropped. If it has moved, this
    /// uploads it and blocks, as a call of `device`: with its [`Device::when_short`], and cancelled
    /// with its [`Device::spawn`]. Calls that ask for it together share one upload.
    ///
    /// # Errors
    /// [`Error::WrongDevice`], and those of [`Device::upload`], after which it is still on the host.
    pub fn get(&self, device: &Device) -> Result<InUse<R>> {
        let resident = R::from_table(self.table.acquire(&device.engine)?);
        Ok(InUse { resident, _guard: UseGuard(self.table.clone()) })
    }

    /// Returns whether the data is on the device now, and not moving. It does not block.
    pub fn is_on_device(&self) -> bool {
        self.table.is_on_device()
    }
}

/// The data of a [`Spillable`], which does not move while this lives.
pub struct InUse<R = DeviceTable> {
    /// This comes first, so that it is gone by the time that the data may move.
    resident: R,
    _guard: UseGuard,
}

struct UseGuard(Arc<SpillableTable>);

impl Drop for UseGuard {
    fn drop(&mut self) {
        self.0.release();
    }
}

impl<R> Deref for InUse<R> {
    type Target = R;

    fn deref(&self) -> &R {
        &self.resident
    }
}

impl<R: fmt::Debug> fmt::Debug for InUse<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("InUse").field(&self.resident).finish()
    }
}

impl<R> fmt::Debug for Spillable<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Spillable").field("is_on_device", &self.table.is_on_device()).finish()
    }
}
