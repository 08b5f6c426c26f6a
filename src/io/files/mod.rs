//! Files as one dataset. [`search`] finds them, [`survey`] reads their headers and decides one
//! [`schema`] and a [`plan`], and each format's [`reader`] then gives units, which a [`mapping`] turns
//! into the dataset's columns.

#[cfg(any(feature = "hdf5", feature = "npy"))]
mod array;
mod categories;
mod convert;
#[cfg(any(feature = "hdf5", feature = "npy"))]
mod element;
#[cfg(any(feature = "ipc", feature = "parquet"))]
mod flatbuffers;
mod format;
#[cfg(any(feature = "hdf5", feature = "npy"))]
mod group;
#[cfg(feature = "hdf5")]
mod hdf5;
mod header;
mod input;
#[cfg(feature = "ipc")]
mod ipc;
mod mapping;
#[cfg(feature = "npy")]
mod npy;
mod opening;
mod pandas;
#[cfg(feature = "parquet")]
mod parquet;
mod partitions;
mod plan;
mod problem;
mod pruning;
mod reader;
mod schema;
mod search;
mod stamp;
mod survey;

pub use self::input::FileSource;
pub(super) use self::opening::KeptFile;
pub(super) use self::plan::{ReadPlan, Split};
use self::problem::{FileResult, Problem};
use self::reader::{FileUnits, FormatReader};
pub(super) use self::survey::open_all;
