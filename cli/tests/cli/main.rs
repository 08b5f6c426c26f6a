//! Runs the built command, on the device that `PINFRAME_DEVICE` names.
//!
//! On a machine without cargo, `PINFRAME_BIN` names the command and `PINFRAME_ROOT` the repository.

mod bad_input;
mod bench;
mod bench_parts;
mod bench_real;
mod bench_training;
mod command;
mod doctor;
mod files;
mod load;
mod output;
mod roundtrip;
mod terminal;
mod usage;
mod via_polars;
