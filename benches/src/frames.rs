//! The workloads as Polars frames.

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::ArrowError;
use pinframe::polars::prelude::{Categories, DataFrame, DataType, FrozenCategories, PolarsResult};
use rayon::prelude::*;

use crate::Workload;
use crate::host_data::HostData;
use crate::workload::{concatenated, lineitem_parts};
use pinframe::raw::{arrow_chunks, frame_of};
use pinframe::{Device, DeviceTable, DownloadOptions, Result};

const SHIP_MODES: [&str; 7] = ["AIR", "FOB", "MAIL", "RAIL", "REG AIR", "SHIP", "TRUCK"];

pub(crate) fn tall(scale: f64) -> Result<DataFrame> {
    frame_of(&[Workload::Tall.generate(scale)?])
}

/// Makes lineitem in 1,000 chunks, each in memory of its own. The flags are Categorical, and the
/// ship mode is an Enum.
pub(crate) fn lineitem(scale: f64) -> Result<DataFrame> {
    let parts = lineitem_parts(scale, 1000)?.into_par_iter().filter(|part| !part.is_empty());
    let chunks: Vec<RecordBatch> = parts.map(|part| concatenated(&part)).collect::<Result<_>>()?;
    let frames: Vec<DataFrame> = chunks.chunks(1).map(frame_of).collect::<Result<_>>()?;
    Ok(encode_and_stack(frames).map_err(|error| ArrowError::CastError(error.to_string()))?)
}

fn encode_and_stack(frames: Vec<DataFrame>) -> PolarsResult<DataFrame> {
    let flag = DataType::from_categories(Categories::global());
    let mode = DataType::from_frozen_categories(FrozenCategories::new(SHIP_MODES)?);
    let dtypes = [("l_returnflag", &flag), ("l_linestatus", &flag), ("l_shipmode", &mode)];
    let encode = |mut frame: DataFrame| {
        for (name, dtype) in dtypes {
            frame.with_column(frame.column(name)?.strict_cast(dtype)?)?;
        }
        Ok(frame)
    };
    let frames: Vec<DataFrame> = frames.into_par_iter().map(encode).collect::<PolarsResult<_>>()?;
    let mut whole = frames[0].clone();
    for frame in &frames[1..] {
        whole.vstack_mut(frame)?;
    }
    Ok(whole)
}

impl HostData for DataFrame {
    fn upload(&self, device: &Device) -> Result<DeviceTable> {
        match self.max_n_chunks() {
            1 => device.upload_polars(self),
            _ => device.upload_polars_merged(self).map(DeviceTable::from),
        }
    }

    fn download(
        device: &Device,
        resident: &DeviceTable,
        options: &DownloadOptions,
    ) -> Result<Self> {
        device.download_polars_with(resident, options)
    }

    fn arrays(&self) -> Result<Vec<ArrayRef>> {
        arrow_chunks(self)
    }

    fn difference(&self, expected: &Self) -> Option<String> {
        let differs = |index: &usize| {
            let actual = &self.columns()[*index];
            let expected = &expected.columns()[*index];
            actual.dtype() != expected.dtype() || !actual.equals_missing(expected)
        };
        let index = (0..expected.width()).into_par_iter().find_first(differs)?;
        Some(expected.columns()[index].name().to_string())
    }
}
