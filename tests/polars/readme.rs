//! Compiles and runs the examples of the README and of docs/polars.md, which need Polars.
//!
//! They run in this folder, where the link `datasets` lets them find their file.

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/polars.md")]
struct Manual;
