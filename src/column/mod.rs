//! Arrow data that lives on a device. Every type here is a cheap handle to shared memory.

mod array;
mod batch;
mod buffer;
mod layout;
mod table;

use std::sync::atomic::{AtomicU64, Ordering};

pub use array::DeviceColumn;
pub(crate) use array::Node;
pub use batch::DeviceBatch;
pub use buffer::DeviceBuffer;
pub use layout::MAX_NESTING;
pub(crate) use layout::{Layout, check_nesting};
pub use table::DeviceTable;
pub(crate) use table::check_schemas;

/// Tells one `Device` from every other in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceId(u64);

impl DeviceId {
    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}
