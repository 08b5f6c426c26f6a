//! Compiles and runs the README's examples, one of which needs Polars.
//!
//! They run in this folder, where the link `datasets` lets them find their file.

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
