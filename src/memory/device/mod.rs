//! The device pool: a budget and deferred frees, over the driver's stream-ordered pool.
//!
//! A call first takes bytes from the budget, and then allocates blocks from the driver against them.
//! The driver's pool does the caching, and the reaper trims it to what was needed lately.
//!
//! Dropping a block only lists it in the pool's state. It then passes through these steps, and counts as
//! used until it reaches the last:
//!
//! 1. If it was exported, it gets a fence for all the work on the device, since another library may use it.
//! 2. It is *pending* until all its fences have passed.
//! 3. The next allocation or the reaper frees it, or drops its owner if the memory is foreign.

mod allocate;
mod block;
mod pool;
mod state;

pub(crate) use block::DeviceBlock;
pub(crate) use pool::{DevicePool, Room};
pub(super) use state::SharedDeviceState;
