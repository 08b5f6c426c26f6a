//! The project's benchmark cases, which `pinframe bench` and the criterion benches share.
//!
//! docs/performance.md explains the method. None of this is stable API.

mod background;
mod cases;
mod files;
#[cfg(feature = "polars")]
mod frames;
mod host_data;
mod loads;
mod measurement;
mod nested;
mod questions;
mod real;
mod references;
mod reshapes;
mod sharing;
mod small_transfers;
mod suite;
mod training;
mod trial;
mod workload;

use std::fmt;

use pinframe::Error;

pub use cases::{Case, cases};
pub use host_data::HostData;
pub use measurement::{
    Cost, EpochSize, KernelRates, Latency, Measurement, Route, Unpacked, median, quantile,
};
pub use real::{REAL_FORM, RealTable};
pub use references::ceiling;
pub use reshapes::{Output, Reshape, Reshaping};
pub use small_transfers::{Interval, SmallTransfers, overlapping};
pub use suite::{Suite, fitting_scale};
pub use training::RowCensus;
pub use workload::Workload;

const MIB: usize = 1 << 20;

/// The way that a transfer's bytes travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the host to the device.
    Upload,
    /// From the device to the host.
    Download,
}

/// The reason why a case gave no figure.
#[derive(Debug)]
pub enum Failure {
    /// A call failed.
    Call(Error),
    /// This column is not what it should be.
    WrongResult(String),
    /// An epoch of a training loader has this fault.
    WrongEpoch(&'static str),
    /// The file for a load could not be written, for this reason.
    NoFile(String),
    /// There is no real table to repeat, for this reason.
    NoTable(&'static str),
}

type Outcome<T> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Call(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Call(error) => error.fmt(f),
            Self::WrongResult(column) => write!(f, "column {column:?} came back wrong"),
            Self::WrongEpoch(fault) => write!(f, "an epoch {fault}"),
            Self::NoFile(reason) => write!(f, "cannot write its file: {reason}"),
            Self::NoTable(reason) => f.write_str(reason),
        }
    }
}

impl std::error::Error for Failure {}
