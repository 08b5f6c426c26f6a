//! Loading datasets. A source plans *units* of rows, threads decode each unit into *chunks*, and
//! the chunks are gathered into batches and uploaded.

// Each format uses only some of the shared code.
#![cfg_attr(
    not(all(feature = "hdf5", feature = "ipc", feature = "npy", feature = "parquet")),
    allow(dead_code, unused_imports, unused_variables)
)]

mod batches;
mod categories;
mod chunk;
mod collect;
mod dataset;
mod decoding;
pub(crate) mod fields;
#[cfg(feature = "files")]
#[cfg_attr(not(feature = "bindings"), allow(unreachable_pub, reason = "only they export `Source`"))]
mod files;
mod filter;
mod groups;
mod loader;
mod options;
mod pages;
mod pipeline;
mod progress;
mod retype;
pub(crate) mod sample;
#[cfg(feature = "files")]
mod splits;
mod upload;
mod whole;

pub use self::batches::LoadBatches;
#[cfg(feature = "bindings")]
pub(crate) use self::collect::join_if_possible;
pub(crate) use self::collect::upload_all;
pub use self::dataset::{Dataset, FileFormat};
pub(crate) use self::dataset::{Portion, read_only_once};
#[cfg(all(feature = "bindings", feature = "files"))]
pub use self::files::FileSource;
pub use self::loader::Loader;
pub use self::options::{Decoder, LoadOptions};
#[cfg(feature = "files")]
pub(crate) use self::splits::SplitDataset;
#[cfg(feature = "bindings")]
pub(crate) use self::whole::load_and_count;
pub(crate) use self::whole::load_whole;
