//! The Arrow schema that a writer may store in the footer. It refines Parquet's types and changes no
//! value, so a file whose schema cannot be parsed is read without it.

use arrow_ipc::convert::try_fb_to_schema;
use arrow_ipc::{Int, root_as_message_with_opts};
use arrow_schema::{DataType, Field, Schema};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::column::{INT128, MAX_NESTING, UINT128};
use crate::io::files::format::CONTINUATION;
use crate::system::MIB;

/// Parts of a flatbuffer may be shared, and arrow-rs copies them for each use. Polars shares the
/// categories of equal Enums, so even a sound schema can grow a thousandfold.
const MOST_EXPANDED_BYTES: usize = 256 * MIB;

/// arrow-rs has no integers of 128 bits. They are given as those of 64: see [`wide_integer`].
pub(super) fn parse(encoded: &str) -> Option<Schema> {
    let mut bytes = BASE64_STANDARD.decode(encoded).ok()?;
    let start = if bytes.starts_with(&CONTINUATION) { 8 } else { 0 };
    let message = bytes.get_mut(start..)?;

    let mut places = Vec::new();
    for field in verified(message)?.fields()? {
        find_wide_integers(field, &mut places);
    }
    for place in places {
        message[place..][..size_of::<i32>()].copy_from_slice(&64_i32.to_le_bytes());
    }
    try_fb_to_schema(verified(message)?).ok()
}

/// The extension type of a leaf that Polars wrote from 128-bit integers. No writer stores a 64-bit
/// integer in 16 bytes, so only [`parse`] makes this pair.
pub(super) fn wide_integer(stored: &DataType, hint: &Field) -> Option<&'static str> {
    match (stored, hint.data_type()) {
        (DataType::FixedSizeBinary(16), DataType::Int64) => Some(INT128),
        (DataType::FixedSizeBinary(16), DataType::UInt64) => Some(UINT128),
        _ => None,
    }
}

fn verified(message: &[u8]) -> Option<arrow_ipc::Schema<'_>> {
    // arrow-ipc does not export the type of these options, so it is inferred.
    fn default_options<'a, Options: Default, Root>(_: fn(&Options, &'a [u8]) -> Root) -> Options {
        Options::default()
    }
    let mut options = default_options(root_as_message_with_opts);
    options.max_depth = 2 * MAX_NESTING;
    // Unless its parent is shared, each use of a table takes an offset of four bytes.
    options.max_tables = message.len() / 4;
    options.max_apparent_size = MOST_EXPANDED_BYTES;
    root_as_message_with_opts(&options, message).ok()?.header_as_schema()
}

/// Collects where in the message each width of 128 bits is written.
fn find_wide_integers(field: arrow_ipc::Field, places: &mut Vec<usize>) {
    if let Some(int) = field.type_as_int().filter(|int| int.bitWidth() == 128) {
        places.push(int._tab.loc() + usize::from(int._tab.vtable().get(Int::VT_BITWIDTH)));
    }
    for child in field.children().into_iter().flatten() {
        find_wide_integers(child, places);
    }
}
