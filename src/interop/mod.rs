//! Other libraries' forms of Arrow data.

mod c_stream;
mod loan;
#[cfg(feature = "polars")]
pub(crate) mod polars;

pub(crate) use c_stream::read_c_stream;
pub use loan::{Borrower, Lent, LentMut, Loan, OnHost, OnStream};
