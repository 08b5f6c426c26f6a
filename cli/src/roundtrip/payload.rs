//! The forms in which a file's table makes the trip.

use pinframe::{Device, DeviceTable, Result};

use crate::compare;
use crate::table::Table;

pub(super) trait Payload: Sized {
    fn upload(&self, device: &Device) -> Result<DeviceTable>;

    fn download(device: &Device, resident: &DeviceTable, sent: &Self) -> Result<Self>;

    /// Describes the first difference, if there is one.
    fn difference(&self, returned: &Self) -> Option<String>;

    /// Converts the data to Arrow, so that it can be written.
    fn into_table(self, device: &Device) -> Result<Table>;
}

impl Payload for Table {
    fn upload(&self, device: &Device) -> Result<DeviceTable> {
        device.upload(&self.batches)
    }

    fn download(device: &Device, resident: &DeviceTable, sent: &Self) -> Result<Self> {
        // An upload of no batches cannot know the schema.
        Ok(Self { schema: sent.schema.clone(), batches: device.download(resident)? })
    }

    fn difference(&self, returned: &Self) -> Option<String> {
        compare::difference(self, &returned.batches)
    }

    fn into_table(self, _: &Device) -> Result<Table> {
        Ok(self)
    }
}

#[cfg(feature = "polars")]
impl Payload for pinframe::polars::prelude::DataFrame {
    fn upload(&self, device: &Device) -> Result<DeviceTable> {
        device.upload_polars(self)
    }

    fn download(device: &Device, resident: &DeviceTable, _: &Self) -> Result<Self> {
        device.download_polars(resident)
    }

    fn difference(&self, returned: &Self) -> Option<String> {
        crate::frame::difference(self, returned)
    }

    /// The frame goes through the device, since arrow-rs refuses Polars' export of a Null column.
    fn into_table(self, device: &Device) -> Result<Table> {
        let resident = device.upload_polars(&self)?;
        Ok(Table { schema: resident.schema().clone(), batches: device.download(&resident)? })
    }
}
