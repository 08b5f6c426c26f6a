//! Arrow data that lives on a device. Every type here is a cheap handle to shared memory.

mod array;
mod batch;
mod buffer;
mod edit;
mod enums;
mod extension;
mod layout;
mod mutable;
mod origin;
mod resident;
mod shape;
mod size;
mod structure;
mod table;
mod window;

use std::sync::atomic::{AtomicU64, Ordering};

pub use array::DeviceColumn;
pub(crate) use array::{Node, checked_range};
pub use batch::DeviceBatch;
pub(crate) use batch::positions_of;
pub use buffer::DeviceBuffer;
pub(crate) use buffer::{Allocation, ImportSize};
#[cfg(feature = "polars")]
pub(crate) use enums::take_polars_text;
pub(crate) use enums::{categories_of, enum_entry};
pub(crate) use extension::{
    INT128, STORAGE_KEY, UINT128, check_no_extension, extension_of, reads_as_storage,
};
pub use layout::MAX_NESTING;
pub(crate) use layout::{Layout, MAX_PAYLOAD, Stride, check_nesting};
pub use mutable::ColumnMut;
pub(crate) use origin::{Kept, Origin};
pub use resident::Resident;
pub(crate) use resident::Tabular;
pub(crate) use shape::check_shape;
pub(crate) use structure::TableStructure;
pub use table::DeviceTable;
pub(crate) use table::{check_chunk_types, check_schemas};
pub(crate) use window::Window;

/// Tells one `Device` from every other in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceId(u64);

impl DeviceId {
    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}
