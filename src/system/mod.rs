//! What the host offers: pages, limits, threads and fast copies. Nothing here knows a device.

mod blocking_pool;
mod clock;
mod copy;
mod fair_pool;
mod fork;
mod heap;
#[cfg_attr(not(feature = "bindings"), allow(unreachable_pub))]
pub(crate) mod interrupt;
mod limits;
mod mapping;
#[cfg(feature = "parquet")]
mod parallel_map;
mod ranges;
pub(crate) mod sync;
mod team;
mod workers;

pub(crate) use blocking_pool::{BlockingPool, while_blocked};
pub(crate) use clock::thread_time;
pub(crate) use copy::{Stores, prefetch, prefetch_to_write};
#[cfg(feature = "files")]
pub(crate) use fair_pool::reader_threads;
pub(crate) use fair_pool::{FairPool, JobQueue};
pub(crate) use fork::{Birth, LeakedByChild, around_forks, check_first_process};
pub(crate) use heap::Heap;
#[cfg(feature = "files")]
pub(crate) use limits::address_space_limit;
pub(crate) use limits::{descriptor_limit, last_level_cache, memory_limit};
pub(crate) use mapping::{HUGE_PAGE, Mapping, page_size};
#[cfg(feature = "parquet")]
pub(crate) use parallel_map::map_with_idle_threads;
pub(crate) use ranges::cut;
pub(crate) use team::Team;
pub(crate) use workers::{Touching, Workers, run_users_code, spawn_thread};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
