//! Atomics and threads for the code that `models/` checks, which swaps this one file for shuttle's.

pub(crate) use std::sync::atomic;
pub(crate) use std::thread;
