//! pinframe's own pools and completion, compiled over stand-ins for the driver, the system and the
//! clock, and run under shuttle's random and PCT schedulers. `tests/models.rs` lists the models.
//!
//! Shuttle tries interleavings, and takes every atomic as sequentially consistent.

// The models use only some of what pinframe's files offer, and have none of its features.
#![allow(dead_code, unused_imports, unexpected_cfgs)]

// This gives those files shuttle's threads and the virtual clock.
extern crate virtual_std as std;

#[path = "../../src/call.rs"]
mod call;
#[path = "../../src/completion/mod.rs"]
mod completion;
#[path = "../../src/error/mod.rs"]
mod error;
#[path = "../../src/memory/mod.rs"]
mod memory;
#[path = "../../src/settings.rs"]
mod settings;
#[path = "../../src/tuning.rs"]
mod tuning;

#[path = "stand_ins/driver.rs"]
mod driver;
#[path = "stand_ins/observe.rs"]
mod observe;
#[path = "stand_ins/system.rs"]
mod system;

#[warn(dead_code, unused_imports)]
pub mod models;
