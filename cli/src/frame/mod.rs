//! Polars frames, made and compared by Polars alone, so that they check the library's conversions.

mod compare;
mod import;

pub(crate) use self::compare::difference;
pub(crate) use self::import::import;
