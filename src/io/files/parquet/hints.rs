//! The Arrow schema that a writer may store in the footer. It refines Parquet's types and changes no
//! value, so a file whose schema cannot be parsed is read without it.

use arrow_schema::Schema;
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::io::files::Problem;
use crate::io::files::flatbuffers::{message, read_schema};
use crate::io::files::format::CONTINUATION;

pub(super) fn parse(encoded: &str) -> Option<Schema> {
    let bytes = BASE64_STANDARD.decode(encoded).ok()?;
    let start = if bytes.starts_with(&CONTINUATION) { 8 } else { 0 };
    let damage = || Problem::corrupt("its Arrow schema cannot be read");
    read_schema(bytes.get(start..)?, |it| Ok(message(it, damage)?.header_as_schema())).ok()
}
