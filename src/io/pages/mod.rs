//! Columns that go to the device as Parquet's pages, and are decoded there.
//!
//! A file's reader walks the pages' headers, and describes them as an [`EncodedChunk`]. For each batch,
//! [`decoder`] lists the pages that its rows lie in, [`source`] stages those, and a job decodes them once they
//! have landed.
//!
//! The device decides nothing hard. If it refuses a page or finds no memory, the load goes on from that row with
//! the host's decoder, which has the answer or the error.

mod chunk;
mod decoder;
mod policy;
mod source;

pub(super) use self::chunk::{Encoded, EncodedChunk, FilePage, PageCodec, PageFile};
pub(super) use self::decoder::{PageDecoder, PendingColumns};
pub(super) use self::policy::{DeviceDecoding, is_worth_another_try};
