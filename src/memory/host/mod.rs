//! The host pool: memory for results and staging, which is mapped, touched in parallel, pinned, and kept
//! for reuse.
//!
//! The pool maps and pins whole *regions*, and hands out *blocks* of them. A region is *idle* while none of
//! its blocks is in use, and idle regions are the cache. One budget limits all regions, and a second limits
//! the pinned ones.
//!
//! A call *claims* all its blocks at once: from the cache where it can, and otherwise from new regions.
//! Pinning and unpinning stall every CUDA call in the process. So neither happens under the state's lock or
//! in a block's drop, and a large pin is *deferred* to the reaper while other transfers are running.
//!
//! | File | Job |
//! | --- | --- |
//! | `pool.rs` | Reserving memory, and releasing the cache |
//! | `claim.rs` | Choosing where each block of a request comes from |
//! | `region.rs` | Getting a new region past the budgets, and mapping, touching and pinning it |
//! | `retirement.rs` | Giving back the free pages of regions that still hold results |
//! | `state.rs` | The heaps and the budgets, under one lock |
//! | `block.rs` | The block that callers hold |
//! | `pinned_buffer.rs` | A block that a user fills |

mod block;
mod claim;
mod pinned_buffer;
mod pool;
mod region;
mod retirement;
mod state;

pub(crate) use block::{HostBlock, Lease};
pub(crate) use claim::Pinning;
pub use pinned_buffer::PinnedBuffer;
pub(crate) use pool::HostPool;

/// Whether host memory is pinned. Ordinary memory is what CUDA calls pageable.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HostKind {
    Ordinary,
    Pinned,
}

impl HostKind {
    /// Ordinary memory comes first, since it is the cheaper to release.
    const BOTH: [Self; 2] = [Self::Ordinary, Self::Pinned];
}
