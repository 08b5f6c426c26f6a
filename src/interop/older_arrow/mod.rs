//! Conversions from and to older major versions of arrow-rs.
//!
//! Each version's types have the same names, so one text serves them all. `api.rs` is compiled once
//! for each older version, and `convert.rs` once for each direction of each.
//!
//! They do not use the C data interface. It passes no buffer sizes, copies a bitmap that does not
//! start on a byte, and refuses a name that holds a NUL.

#![allow(clippy::duplicate_mod, reason = "each copy is compiled against other crates")]

#[cfg(feature = "arrow-58")]
pub mod arrow_58;
#[cfg(feature = "arrow-59")]
pub mod arrow_59;
