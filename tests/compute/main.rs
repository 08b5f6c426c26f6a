//! Work on resident columns: reshaping, nulls, casts and matrices, on either device.
//!
//! The variables of the `suite` target apply here too.

#[macro_use]
mod support;

#[path = "../suite/support/lingering.rs"]
mod lingering;

mod casts;
mod columns;
mod costs;
mod dictionaries;
mod errors;
mod extensions;
mod faults;
mod matrix;
mod null_type;
mod nulls;
mod queries;
mod reshape;
mod scratch;
mod shrink;
mod sizes;
mod tensors;
mod writing;
