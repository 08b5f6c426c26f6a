//! What the library that a column came from knows of it, and how much of that is still true.

use std::any::Any;
use std::sync::Arc;

#[derive(Clone)]
#[cfg_attr(not(feature = "polars"), allow(dead_code))]
pub(crate) struct Origin {
    pub(crate) name: Arc<str>,
    /// The name of its extension type, if it has one.
    pub(crate) extension: Option<Arc<str>>,
    /// The library's own record. All batches of one upload share it.
    pub(crate) about: Arc<dyn Any + Send + Sync>,
    /// Which batch of that upload this was.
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
