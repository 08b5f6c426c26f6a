//! What the library that a column was uploaded from knows about it, and how much of that still
//! applies.

use std::any::Any;
use std::sync::Arc;

/// The facts about an uploaded column that Arrow's type does not hold, such as its Polars dtype.
#[derive(Clone)]
#[cfg_attr(not(feature = "polars"), allow(dead_code))]
pub(crate) struct Origin {
    pub(crate) name: Arc<str>,
    /// The name of the column's extension type, if it has one.
    pub(crate) extension: Option<Arc<str>>,
    /// The library's own record. All batches of one upload share it.
    pub(crate) about: Arc<dyn Any + Send + Sync>,
    /// The index of the column's batch in that upload.
    pub(crate) batch: usize,
    pub(crate) kept: Kept,
}

/// What a column still has in common with the one that was uploaded. Each level includes those
/// before it, and no operation raises it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kept {
    Name,
    Type,
    /// Each row is one of the original's, or wholly null.
    Values,
    /// The rows are in their original order, and none is repeated.
    Order,
}
