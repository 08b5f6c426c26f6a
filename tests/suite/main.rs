//! One suite for both devices: `PINFRAME_DEVICE` (`cuda:0` or `host`) picks which.
//!
//! The property tests print their seed when they fail. `PINFRAME_TEST_SEED` sets the first seed and
//! `PINFRAME_TEST_CASES` the number of cases. Tests that may have to be skipped at run time are in
//! the `conformance` target.

mod support;

mod c_stream;
mod calls;
mod columns;
mod concurrency;
mod empties;
mod errors;
mod faults;
mod medium;
mod memory;
mod merge;
mod older_arrow;
mod packing;
mod pinned_buffers;
mod preview;
mod properties;
mod slices;
mod streams;
mod types;
