//! Other libraries' forms of Arrow data.

pub(crate) mod c_device;
mod c_stream;
mod cudf;
pub(crate) mod dlpack;
mod loan;
#[cfg(any(feature = "arrow-58", feature = "arrow-59"))]
pub(crate) mod older_arrow;
mod place;
#[cfg(feature = "polars")]
pub(crate) mod polars;
pub(crate) mod wide_integers;

#[cfg_attr(not(feature = "bindings"), allow(unreachable_pub))]
pub use c_stream::Root;
pub(crate) use c_stream::read_c_stream;
pub(crate) use cudf::for_cudf;
pub use loan::{Borrower, Lent, LentMut, Loan, OnHost, OnStream};
pub(crate) use loan::{LoanStream, is_primary_of};
