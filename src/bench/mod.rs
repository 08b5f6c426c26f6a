//! The project's benchmark cases, shared by the command and the criterion benches.
//! docs/performance.md explains the method. None of this is stable API.

mod cases;
mod chatter;
mod executor;
mod files;
#[cfg(feature = "polars")]
mod frames;
mod loads;
mod measurement;
mod neighbours;
mod nested;
mod references;
mod reshapes;
mod sharing;
mod subject;
mod suite;
mod trial;
mod workload;

use std::fmt;

pub use cases::{Case, cases};
pub use measurement::{Cost, Latency, Measurement, Route, Unpacked};
pub use references::ceiling;
pub use reshapes::{Reshape, Reshaping};
pub use suite::{Suite, fitting_scale};
pub use workload::Workload;

use crate::Error;
pub use crate::driver::Direction;

/// Why a case gave no figure.
#[derive(Debug)]
pub enum Failure {
    /// A call failed.
    Call(Error),
    /// This column is not what it should be.
    WrongResult(String),
    /// The file for a load could not be written, for this reason.
    NoFile(String),
}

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
            Self::NoFile(reason) => write!(f, "cannot write its file: {reason}"),
        }
    }
}

impl std::error::Error for Failure {}
