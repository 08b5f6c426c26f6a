//! Polars frames: round trips, their memory, and crossing to and from Arrow.

mod support;

#[allow(dead_code, reason = "other targets use the rest")]
#[path = "../suite/support/heap.rs"]
mod heap;

mod allocations;
mod chunks;
mod facts;
mod from_arrow;
mod futures;
mod huge;
mod memory;
mod properties;
mod refusals;
mod sortedness;
