//! Arrow's flatbuffers, checked before they are read. IPC's headers are flatbuffers, and so is the
//! schema that a writer may store in Parquet's footer.
//!
//! arrow-ipc moves to a new `flatbuffers` even in a minor release, and exports none of its types. A
//! dependency of our own would then be another crate, so those types are inferred and never named.

mod schema;

use std::fmt::Debug;

use arrow_ipc::{Footer, Message, root_as_footer_with_opts, root_as_message_with_opts};

pub(super) use self::schema::read_schema;
use crate::column::MAX_NESTING;
use crate::io::files::{FileResult, Problem};
use crate::system::MIB;

/// The default depth would refuse schemas that the library takes.
const MAX_DEPTH: usize = 2 * MAX_NESTING;

/// Parts of a flatbuffer can be shared, and arrow-rs copies them for each use. Polars shares the
/// categories of equal Enums, so even a sound schema can grow a thousandfold.
const MAX_EXPANDED_BYTES: usize = 256 * MIB;

/// Returns the verifier's limits: the depth, the number of tables, and the bytes once nothing is
/// shared.
fn limits(bytes: &[u8]) -> (usize, usize, usize) {
    // Unless its parent is shared, each use of a table takes an offset of four bytes.
    (MAX_DEPTH, bytes.len() / 4, MAX_EXPANDED_BYTES)
}

pub(super) fn message(bytes: &[u8], damage: impl FnOnce() -> Problem) -> FileResult<Message<'_>> {
    let mut options = default_options(root_as_message_with_opts);
    (options.max_depth, options.max_tables, options.max_apparent_size) = limits(bytes);
    root_as_message_with_opts(&options, bytes).map_err(|error| over_limit_or(error, damage))
}

pub(super) fn footer(bytes: &[u8], damage: impl FnOnce() -> Problem) -> FileResult<Footer<'_>> {
    let mut options = default_options(root_as_footer_with_opts);
    (options.max_depth, options.max_tables, options.max_apparent_size) = limits(bytes);
    root_as_footer_with_opts(&options, bytes).map_err(|error| over_limit_or(error, damage))
}

fn default_options<'a, Options: Default, Root>(_: fn(&Options, &'a [u8]) -> Root) -> Options {
    Options::default()
}

fn over_limit_or(error: impl Debug, damage: impl FnOnce() -> Problem) -> Problem {
    match format!("{error:?}").as_str() {
        "DepthLimitReached" => Problem::too_deep(),
        "ApparentSizeTooLarge" => {
            Problem::Unsupported(format!("a header expands to over {MAX_EXPANDED_BYTES} bytes"))
        }
        _ => damage(),
    }
}
