//! Polars frames: round trips, their memory, and crossing to and from Arrow.

mod support;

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
