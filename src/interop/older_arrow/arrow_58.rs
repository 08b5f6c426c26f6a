//! Batches, arrays and readers of arrow-rs 58, which lance 14 and iceberg 0.11 use.
//!
//! The `import_` functions turn that version's types into the ones that pinframe's calls take, and
//! the `export_` functions turn them back. The result shares its source's buffers, so no data is
//! copied. This module needs the feature `arrow-58`.
//!
//! ```
//! use std::sync::Arc;
//!
//! // These are the same types as those of your own `arrow-array = "58"`.
//! use pinframe::arrow_58::arrow_array::{ArrayRef, Int64Array, RecordBatch, RecordBatchIterator};
//! use pinframe::{Device, arrow_58};
//!
//! let delays: ArrayRef = Arc::new(Int64Array::from(vec![Some(11), None, Some(-4)]));
//! let batch = RecordBatch::try_from_iter([("delay", delays)])?;
//!
//! let device = Device::auto()?;
//! let resident = device.upload(&arrow_58::import_batch(&batch)?)?;
//! assert_eq!(arrow_58::export_batch(&device.download(&resident)?)?, batch);
//!
//! // A reader goes through the device a few batches at a time.
//! let reader = RecordBatchIterator::new([Ok(batch.clone())], batch.schema());
//! let on_device = device.upload_stream(arrow_58::import_reader(reader)?);
//! let back = arrow_58::export_reader(resident.schema(), device.download_stream(on_device))?;
//! assert_eq!(back.collect::<Result<Vec<_>, _>>()?, [batch]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! For an asynchronous stream of batches, call [`import_batch`] on each of them.

#[path = "api.rs"]
mod api;

pub use api::*;
pub use {
    arrow_array_58 as arrow_array, arrow_buffer_58 as arrow_buffer, arrow_data_58 as arrow_data,
    arrow_schema_58 as arrow_schema,
};

use crate::arrow_58 as older;
