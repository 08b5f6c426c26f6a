//! Arrow columns on a GPU, moved there and back at the speed of the link.
//!
//! ```
//! use std::sync::Arc;
//!
//! use pinframe::Device;
//! use pinframe::arrow_array::{ArrayRef, Int64Array, RecordBatch};
//!
//! let delays: ArrayRef = Arc::new(Int64Array::from(vec![Some(11), None, Some(-4)]));
//! let batch = RecordBatch::try_from_iter([("delay", delays)])?;
//!
//! let device = Device::auto()?;
//! let resident = device.upload(&batch)?;
//! assert_eq!(device.download(&resident)?, batch);
//! # Ok::<(), pinframe::Error>(())
//! ```
//!
//! Start at [`Device`]. Every Arrow layout travels, nested in any way, and comes back bit for bit.
//! [`Device::lend`] hands columns to your own kernels, and [`Device::filter`] and its neighbours
//! reshape them where they are, and a [`Query`] answers questions about them.
//! [`Device::export_batch`] and [`Device::export_dlpack`] pass them to
//! other GPU libraries. The crate builds without a CUDA toolkit and starts without a driver.
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `polars` | Transfers of Polars frames and series |
//! | `ipc`, `parquet`, `npy`, `hdf5` | Those files, for a [`Loader`] |
//! | `arrow-58`, `arrow-59` | The modules `arrow_58` and `arrow_59`, which convert batches of those versions of arrow-rs |
//! | `preview` | `Preview`, which shows a table's first and last rows as text or HTML |
//! | `metrics`, `nvtx` | Reports to the `metrics` facade, and ranges for Nsight Systems |
//! | `testing` | A strict driver that counts calls and injects failures |

#[cfg(not(all(unix, target_pointer_width = "64", target_endian = "little")))]
compile_error!("pinframe needs a 64-bit little-endian Unix; a GPU needs Linux");

#[cfg(feature = "bindings")]
#[doc(hidden)]
pub mod bindings;
/// Compiles and runs the manual's examples. The README's need Polars, so tests/polars runs those.
#[cfg(all(doctest, feature = "parquet"))]
#[doc = include_str!("../docs/data.md")]
#[doc = include_str!("../docs/getting-started-rust.md")]
#[doc = include_str!("../docs/interop.md")]
#[doc = include_str!("../docs/kernels.md")]
#[doc = include_str!("../docs/loading.md")]
#[doc = include_str!("../docs/memory.md")]
#[doc = include_str!("../docs/notebooks.md")]
#[doc = include_str!("../docs/packing.md")]
#[doc = include_str!("../docs/parquet.md")]
#[doc = include_str!("../docs/queries.md")]
#[doc = include_str!("../docs/services.md")]
#[doc = include_str!("../docs/tensors.md")]
#[doc = include_str!("../docs/testing.md")]
#[doc = include_str!("../docs/training.md")]
struct Manual;

// An application's features can bring this crate among our dependencies' own. Its comparisons with integers then make
// some types ambiguous, which the tests' build must notice.
#[cfg(test)]
use serde_json as _;

mod call;
mod codec;
mod column;
mod completion;
mod compute;
mod device;
mod driver;
mod error;
mod expr;
mod interop;
mod io;
mod link;
mod memory;
mod observe;
mod order_constants;
#[cfg(feature = "preview")]
mod preview;
mod query;
#[cfg(feature = "raw")]
#[doc(hidden)]
pub mod raw;
mod settings;
mod system;
#[cfg(feature = "testing")]
pub mod testing;
mod train;
mod transfer;
mod tuning;

pub use column::{
    ColumnMut, DeviceBatch, DeviceBuffer, DeviceColumn, DeviceTable, MAX_NESTING, Resident,
};
pub use completion::{Transfer, WhenShort};
pub use compute::{
    Coefficients, DeviceMatrix, DeviceSparseMatrix, DeviceTensor, FillValue, MatrixOptions,
    MatrixOrder, SparseFormat, TensorSpec, TensorType,
};
pub use device::{
    ColumnBuilder, Concat, Device, DeviceBuilder, InUse, Spillable, Statistics, TransferStream,
};
pub use driver::{DeviceInfo, DeviceSelector};
pub use error::{Error, ErrorKind, FileFault, MemoryKind, Remedy, Result};
pub use expr::{Expr, MAX_EXPRESSION_SIZE, Reduction, Scalar, Then, When, col, len, lit, when};
pub use interop::c_device::{ArrowDeviceArray, ArrowDeviceArrayStream, ImportedStream};
pub use interop::dlpack::{AsTensor, DlpackTensor};
#[cfg(feature = "arrow-58")]
pub use interop::older_arrow::arrow_58;
#[cfg(feature = "arrow-59")]
pub use interop::older_arrow::arrow_59;
#[cfg(feature = "polars")]
pub use interop::polars::{DownloadPolars, UploadPolars};
pub use interop::{Borrower, Lent, LentMut, Loan, OnHost, OnStream};
pub use io::{Dataset, Decoder, FileFormat, LoadBatches, LoadOptions, Loader};
pub use link::Traffic;
pub use memory::{Accountant, MemoryUsage, PinnedBuffer};
#[cfg(feature = "polars")]
pub use polars;
#[cfg(feature = "preview")]
pub use preview::Preview;
pub use query::{GrowingTable, Query};
pub use settings::Settings;
pub use train::{DataLoader, DataLoaderOptions, Epoch, LoaderState, Minibatch, TrainingData};
pub use transfer::{
    Download, DownloadOptions, DownloadStream, StreamItem, Upload, UploadMerged, UploadStream,
};
pub use {arrow_array, arrow_buffer, arrow_data, arrow_schema, cudarc};
