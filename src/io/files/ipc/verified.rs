//! IPC's flatbuffers, checked before they are read.
//!
//! arrow-ipc moves to a new `flatbuffers` even in a minor release, and exports none of its types. A
//! dependency of our own would then be another crate, so those types are inferred and never named.

use std::fmt::Debug;

use arrow_ipc::{Footer, Message, root_as_footer_with_opts, root_as_message_with_opts};

use crate::column::MAX_NESTING;
use crate::io::files::{Outcome, Problem};

/// The default depth would refuse schemas that the library takes.
const MAX_DEPTH: usize = 2 * MAX_NESTING;

/// Parts of a flatbuffer can be shared, and Arrow copies them for each use. Writers share little.
const MOST_EXPANSION: usize = 64;

/// The greatest depth, the most tables, and the most bytes once nothing is shared.
fn limits(bytes: &[u8]) -> (usize, usize, usize) {
    // Unless its parent is shared, each use of a table takes an offset of four bytes.
    (MAX_DEPTH, bytes.len() / 4, (bytes.len() * MOST_EXPANSION).min(i32::MAX as usize))
}

pub(super) fn message(bytes: &[u8], damage: impl FnOnce() -> Problem) -> Outcome<Message<'_>> {
    let mut options = default_options(root_as_message_with_opts);
    (options.max_depth, options.max_tables, options.max_apparent_size) = limits(bytes);
    root_as_message_with_opts(&options, bytes).map_err(|error| too_deep_or(error, damage))
}

pub(super) fn footer(bytes: &[u8], damage: impl FnOnce() -> Problem) -> Outcome<Footer<'_>> {
    let mut options = default_options(root_as_footer_with_opts);
    (options.max_depth, options.max_tables, options.max_apparent_size) = limits(bytes);
    root_as_footer_with_opts(&options, bytes).map_err(|error| too_deep_or(error, damage))
}

fn default_options<'a, Options: Default, Root>(_: fn(&Options, &'a [u8]) -> Root) -> Options {
    Options::default()
}

fn too_deep_or(error: impl Debug, damage: impl FnOnce() -> Problem) -> Problem {
    if format!("{error:?}") == "DepthLimitReached" { Problem::too_deep() } else { damage() }
}
