//! The form in which a real table lies on the host, and the default calls that move it.

#[cfg(not(feature = "polars"))]
pub use self::batches::*;
#[cfg(feature = "polars")]
pub use self::frames::*;

#[cfg(feature = "polars")]
mod frames {
    use arrow_array::RecordBatch;
    use pinframe::polars::prelude::DataFrame;
    use pinframe::{Device, DeviceTable, Result};

    /// The library whose tables the cases of real data move.
    pub const REAL_FORM: &str = "polars";
    pub(crate) const STRINGS_ARE_VIEWS: bool = true;

    pub(crate) type Host = DataFrame;

    pub(crate) fn of(chunks: &[RecordBatch]) -> Result<Host> {
        pinframe::raw::frame_of(chunks)
    }

    pub(crate) fn upload(device: &Device, source: &Host) -> Result<DeviceTable> {
        device.upload_polars(source)
    }

    pub(crate) fn download(device: &Device, resident: &DeviceTable) -> Result<Host> {
        device.download_polars(resident)
    }
}

#[cfg(not(feature = "polars"))]
mod batches {
    use arrow_array::RecordBatch;
    use pinframe::{Device, DeviceTable, Result};

    /// The library whose tables the cases of real data move.
    pub const REAL_FORM: &str = "arrow";
    pub(crate) const STRINGS_ARE_VIEWS: bool = false;

    pub(crate) type Host = Vec<RecordBatch>;

    pub(crate) fn of(chunks: &[RecordBatch]) -> Result<Host> {
        Ok(chunks.to_vec())
    }

    pub(crate) fn upload(device: &Device, source: &Host) -> Result<DeviceTable> {
        device.upload(source.as_slice())
    }

    pub(crate) fn download(device: &Device, resident: &DeviceTable) -> Result<Host> {
        device.download(resident)
    }
}
