//! The values that a training loader's order and its digest of the data depend on. They are not for tuning, since stored
//! checkpoints need them to stay.

#![cfg_attr(not(feature = "files"), allow(dead_code))]

use crate::system::{KIB, MIB};

/// A window this large holds many row groups of the usual sizes, and leaves most of any GPU to the model.
pub(crate) const WINDOW_BYTES: usize = 1024 * MIB;

/// A budget must hold two windows, a copy of one's largest column while it is joined, the scratch of a load, the
/// steps that are made ahead, and those that the model has yet to finish with.
pub(crate) const BUDGET_PER_WINDOW: usize = 6;

/// Arrays can be read from any row, so a window mixes this many parts. Each is still megabytes long by default.
pub(crate) const SPLITS_OF_ARRAYS_PER_WINDOW: usize = 256;

/// Row groups are cut so that a window mixes this many parts.
pub(crate) const SPLITS_OF_ROW_GROUPS_PER_WINDOW: usize = 16;

/// Finding a part of a row group can take a pass over all of it, so it is cut into at most this many.
pub(crate) const MAX_CUTS_OF_ROW_GROUP: usize = 16;

/// Even so, a window has this many parts. With a filter it loads those at its ends whole.
pub(crate) const FEWEST_SPLITS_PER_WINDOW: usize = 8;

/// The size of rows that vary is measured on this many rows from each of this many places.
pub(crate) const SAMPLED_ROWS: usize = 64;
pub(crate) const SAMPLED_PLACES: usize = 16;

/// The digest of files has this many blocks of this size from this many files, so it is quick on any storage.
pub(crate) const IDENTIFYING_BLOCKS: usize = 8;
pub(crate) const IDENTIFYING_BLOCK_BYTES: usize = 16 * KIB;
pub(crate) const IDENTIFYING_FILES: usize = 8;

/// The digest of a table has this many rows.
pub(crate) const IDENTIFYING_ROWS: usize = 64;
