//! Polars frames and series. Their buffers are shared with Arrow arrays, so they take the same path
//! as Arrow's own.
//!
//! The C data interface is not used: Polars' side of it renumbers and hashes categories, and copies
//! sliced bitmaps.

mod download;
mod dtype;
mod field;
mod from_arrow;
mod memory;
mod origin;
mod relayout;
mod to_arrow;
mod upload;

use polars::prelude::{Column, DataFrame, Series};

pub(crate) use self::upload::upload_merged;
#[cfg(feature = "raw")]
pub(crate) use self::{download::frame_of, upload::arrow_chunks};
use crate::call::Call;
use crate::column::{DeviceBatch, DeviceColumn, DeviceTable, Resident};
use crate::error::{Error, Result};
use crate::transfer::{DownloadOptions, Engine, Pending};

/// What [`Device::upload_polars`](crate::Device::upload_polars) takes. The trait is sealed.
///
/// | From | To |
/// | --- | --- |
/// | [`DataFrame`] | [`DeviceTable`] |
/// | [`Series`] or [`Column`], whose chunks are merged | [`DeviceColumn`] |
#[expect(private_bounds, reason = "it seals the trait, and hides its methods")]
pub trait UploadPolars: SendsPolars<Self::Resident> + Clone + Send + 'static {
    /// The type that the data becomes on the device.
    type Resident: Send + 'static;
}

/// What [`Device::download_polars`](crate::Device::download_polars) takes. The trait is sealed.
///
/// | From | To |
/// | --- | --- |
/// | [`DeviceTable`] or [`DeviceBatch`] | [`DataFrame`] |
/// | [`DeviceColumn`] | [`Series`], with the name that it had in Polars, if any |
#[expect(private_bounds, reason = "it seals the trait, and hides its methods")]
pub trait DownloadPolars: Resident + ReceivesPolars<Self::Host> {
    /// The type that the data becomes on the host.
    type Host: Send + 'static;
}

pub(crate) trait SendsPolars<Resident> {
    fn send_polars(&self, engine: &Engine, call: &mut Call) -> Result<Pending<Resident>>;
}

pub(crate) trait ReceivesPolars<Host> {
    fn receive_polars(
        &self,
        engine: &Engine,
        call: &mut Call,
        options: &DownloadOptions,
    ) -> Result<Pending<Host>>;
}

impl UploadPolars for DataFrame {
    type Resident = DeviceTable;
}

impl SendsPolars<DeviceTable> for DataFrame {
    fn send_polars(&self, engine: &Engine, call: &mut Call) -> Result<Pending<DeviceTable>> {
        upload::upload_table(engine, call, self)
    }
}

impl UploadPolars for Column {
    type Resident = DeviceColumn;
}

impl SendsPolars<DeviceColumn> for Column {
    fn send_polars(&self, engine: &Engine, call: &mut Call) -> Result<Pending<DeviceColumn>> {
        upload::upload_column(engine, call, self)
    }
}

impl UploadPolars for Series {
    type Resident = DeviceColumn;
}

impl SendsPolars<DeviceColumn> for Series {
    fn send_polars(&self, engine: &Engine, call: &mut Call) -> Result<Pending<DeviceColumn>> {
        Column::from(self.clone()).send_polars(engine, call)
    }
}

impl DownloadPolars for DeviceTable {
    type Host = DataFrame;
}

impl ReceivesPolars<DataFrame> for DeviceTable {
    fn receive_polars(
        &self,
        engine: &Engine,
        call: &mut Call,
        options: &DownloadOptions,
    ) -> Result<Pending<DataFrame>> {
        download::download_frame(engine, call, self.schema(), self.batches(), options)
    }
}

impl DownloadPolars for DeviceBatch {
    type Host = DataFrame;
}

impl ReceivesPolars<DataFrame> for DeviceBatch {
    fn receive_polars(
        &self,
        engine: &Engine,
        call: &mut Call,
        options: &DownloadOptions,
    ) -> Result<Pending<DataFrame>> {
        download::download_frame(engine, call, self.schema(), std::slice::from_ref(self), options)
    }
}

impl DownloadPolars for DeviceColumn {
    type Host = Series;
}

impl ReceivesPolars<Series> for DeviceColumn {
    fn receive_polars(
        &self,
        engine: &Engine,
        call: &mut Call,
        options: &DownloadOptions,
    ) -> Result<Pending<Series>> {
        download::download_series(engine, call, self, options)
    }
}

/// The reason why a column cannot be converted. The caller that knows the column's name turns it
/// into an [`Error`].
struct Refusal(String);

type ConvertResult<T> = Result<T, Refusal>;

impl Refusal {
    fn of_column(self, name: &str) -> Error {
        Error::CannotConvert { column: name.into(), reason: self.0 }
    }
}

impl<E: std::error::Error> From<E> for Refusal {
    fn from(error: E) -> Self {
        // Polars' messages go on with advice, over several lines.
        Self(error.to_string().lines().next().unwrap_or_default().into())
    }
}

macro_rules! refuse {
    ($($reason:tt)*) => {
        return Err($crate::interop::polars::Refusal(format!($($reason)*)))
    };
}
use refuse;
