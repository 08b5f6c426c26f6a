//! Each kernel's argument, and its twin: the plain Rust that says what it does, and does it on the
//! host device. The files here match those under `kernels/`, and each struct matches its namesake
//! word for word. An address of zero stands for "none".

mod codes;
mod common;
#[cfg(any(feature = "bindings", feature = "polars"))]
mod conversion;
mod copy;
mod eval;
mod gather;
mod masks;
mod numbers;
mod numeric;
mod pages;
mod ranges;
mod scan;
mod shuffle;
mod take_text;
mod tensor;

pub(super) use self::codes::*;
pub(super) use self::common::*;
#[cfg(any(feature = "bindings", feature = "polars"))]
pub(super) use self::conversion::*;
pub(super) use self::copy::*;
pub(super) use self::eval::*;
pub(super) use self::gather::*;
pub(super) use self::masks::*;
pub(super) use self::numbers::*;
pub(super) use self::numeric::*;
pub(crate) use self::pages::*;
pub(super) use self::ranges::*;
pub(super) use self::scan::*;
pub(crate) use self::shuffle::*;
pub(super) use self::take_text::*;
pub(super) use self::tensor::*;
use crate::driver::{Module, ptx_module};

/// The kernels that move rows. They share a module because one take or filter uses most of them,
/// and each further module costs a compilation and a wait for the GPU.
static RESHAPE: Module = ptx_module!("reshape");
/// The kernels that convert numbers.
static NUMERIC: Module = ptx_module!("numeric");
/// The kernels that make tensors of lists and of categories.
static TENSOR: Module = ptx_module!("tensor");
/// The kernels that convert columns for pandas and Polars.
#[cfg(any(feature = "bindings", feature = "polars"))]
static CONVERSION: Module = ptx_module!("conversion");
