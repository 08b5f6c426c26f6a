//! Moving columns. A transfer flows one way: describe the buffers, plan, allocate, enqueue,
//! wait once, wrap.

mod bytes;
mod describe;
mod download;
mod earlier;
mod engine;
mod pending;
mod pipeline;
mod plan;
mod runs;
mod shapes;
mod shelf;
mod source;
mod spill;
mod stream;
mod traffic;
mod upload;
mod wrap;
mod writes;

pub(crate) use describe::{Description, Dictionaries, PlainPart};
pub use download::DownloadOptions;
pub(crate) use engine::Engine;
pub(crate) use pending::Pending;
pub(crate) use shapes::sealed::{Started, Via};
pub use shapes::{Download, Upload, UploadMerged};
pub(crate) use source::Computed;
pub(crate) use spill::Shelved;
pub(crate) use stream::sealed::Yields;
pub use stream::{DownloadStream, StreamItem, UploadStream};
pub use traffic::Traffic;
