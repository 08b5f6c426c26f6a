//! examples/service.rs over real sockets, and what the library shows of itself to those who run it.

#[allow(dead_code, reason = "the tests call `run` in place of `main`")]
#[path = "../../examples/service.rs"]
mod example;
mod support;

mod appends;
mod hang_ups;
mod load;
mod malformed;
mod metrics;
mod nvtx;
mod process;
mod questions;
mod refusals;
mod spans;
mod tables;
