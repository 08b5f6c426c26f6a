//! Moving columns between host and device. Start at `upload.rs` or `download.rs`.

mod batches;
mod buffers;
mod describe;
mod dictionary_cache;
mod download;
mod engine;
mod extent_source;
mod pending;
mod plan;
mod prefetch;
mod runs;
mod source;
mod spill;
mod stream;
mod submission;
mod traits;
mod upload;
mod wrap;
mod writes;

pub(crate) use batches::{BatchDownload, BatchUpload};
pub(crate) use describe::{Description, Dictionaries, PlainPart};
pub use download::DownloadOptions;
pub(crate) use engine::Engine;
pub(crate) use pending::Pending;
pub(crate) use plan::place;
pub(crate) use prefetch::{Amount, BatchTransfer, PendingGroups, Prefetch, Unit};
pub(crate) use source::Computed;
pub(crate) use spill::SpillableTable;
pub(crate) use stream::Yields;
pub use stream::{DownloadStream, StreamItem, UploadStream};
pub use traits::{Download, Upload, UploadMerged};
