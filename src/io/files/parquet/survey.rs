//! A pass over a footer's bytes before the `parquet` crate parses them. The crate recurses through the
//! schema, allocates for what each list claims, and does not tell which columns are encrypted.

use std::collections::HashSet;

use parquet::file::metadata::{ColumnChunkMetaData, KeyValue, RowGroupMetaData};

use super::cursor::{ByteCursor, ParseError, ParseResult};
use super::thrift::ThriftType::{Any, List, Scalar, Struct};
use super::thrift::{ThriftType, WireType};

// The crate reads a field as the type that parquet.thrift gives it, whatever type the bytes give it.
// The two must agree, or the crate would see another footer than the one that was checked. It does check
// the type of a Boolean, and it skips the other fields that are `Any` here.
const INTEGER: ThriftType = Scalar(WireType::Integer);
const BINARY: ThriftType = Scalar(WireType::Binary);
const EMPTY: ThriftType = Struct(&[]);
const TIME: ThriftType = Struct(&[Any, Struct(&[EMPTY; 3])]);
#[rustfmt::skip]
const LOGICAL_TYPE: ThriftType = Struct(&[
    EMPTY, EMPTY, EMPTY, EMPTY, Struct(&[INTEGER; 2]), EMPTY, TIME, TIME, Any,
    Struct(&[Scalar(WireType::Byte)]), EMPTY, EMPTY, EMPTY, EMPTY, EMPTY,
    Struct(&[Scalar(WireType::Byte)]), Struct(&[BINARY]), Struct(&[BINARY, INTEGER]), EMPTY,
]);
#[rustfmt::skip]
const SCHEMA_ELEMENT: ThriftType = Struct(&[
    INTEGER, INTEGER, INTEGER, BINARY, INTEGER, INTEGER, INTEGER, INTEGER, INTEGER, LOGICAL_TYPE,
]);
const STATISTICS: ThriftType =
    Struct(&[BINARY, BINARY, INTEGER, INTEGER, BINARY, BINARY, Any, Any, INTEGER]);
const SIZE_STATISTICS: ThriftType = Struct(&[INTEGER, List(&INTEGER), List(&INTEGER)]);
const GEOSPATIAL_STATISTICS: ThriftType =
    Struct(&[Struct(&[Scalar(WireType::Double); 8]), List(&INTEGER)]);
#[rustfmt::skip]
const COLUMN_METADATA: ThriftType = Struct(&[
    INTEGER, List(&INTEGER), Any, INTEGER, INTEGER, INTEGER, INTEGER, Any, INTEGER, INTEGER, INTEGER,
    STATISTICS, List(&Struct(&[INTEGER; 3])), INTEGER, INTEGER, SIZE_STATISTICS, GEOSPATIAL_STATISTICS,
]);
const COLUMN_CHUNK: ThriftType =
    Struct(&[BINARY, INTEGER, COLUMN_METADATA, INTEGER, INTEGER, INTEGER, INTEGER]);
const ROW_GROUP: ThriftType =
    Struct(&[Any, INTEGER, INTEGER, List(&Struct(&[INTEGER])), INTEGER, Any, INTEGER]);
#[rustfmt::skip]
const FILE_METADATA: ThriftType = Struct(&[
    INTEGER, Any, INTEGER, Any, List(&Struct(&[BINARY; 2])), BINARY, List(&Struct(&[EMPTY; 3])),
]);

/// The `parquet` crate and this reader keep about this many bytes for each node of the schema.
const NODE_BYTES: usize = 1024;

#[derive(Default)]
pub(super) struct FooterSurvey {
    /// The most names in the path of a node of the schema.
    pub(super) depth: usize,
    /// An estimate of the memory that the footer takes once it is parsed.
    pub(super) parsed_bytes: usize,
    pub(super) encrypted_leaves: HashSet<usize>,
}

/// A group of the schema, some of whose children are still to come.
struct OpenGroup {
    children_left: usize,
    path_bytes: usize,
}

impl FooterSurvey {
    /// Surveys a footer. The schema is followed down to `max_depth`, and one level further.
    pub(super) fn of(footer: &[u8], max_depth: usize) -> ParseResult<Self> {
        let mut survey = Self { parsed_bytes: footer.len(), ..Self::default() };
        ByteCursor::new(footer).fields(WireType::Struct, |cursor, id, kind| {
            let (count, bytes_each) = match id {
                2 => (survey.schema(cursor, kind, max_depth)?, NODE_BYTES),
                4 => {
                    let groups = cursor.items(kind, |it, _, kind| survey.row_group(it, kind))?;
                    (groups, size_of::<RowGroupMetaData>())
                }
                _ => (cursor.skip(kind, FILE_METADATA.of_field(id))?, size_of::<KeyValue>()),
            };
            survey.add(count, bytes_each);
            Ok(())
        })?;
        Ok(survey)
    }

    fn add(&mut self, count: usize, bytes_each: usize) {
        self.parsed_bytes = self.parsed_bytes.saturating_add(count.saturating_mul(bytes_each));
    }

    /// The schema is a list of nodes in depth-first order, each with its number of children.
    fn schema(
        &mut self,
        cursor: &mut ByteCursor,
        kind: WireType,
        max_depth: usize,
    ) -> ParseResult<usize> {
        let mut ancestors = Vec::<OpenGroup>::new();
        cursor.items(kind, |cursor, _, kind| {
            let (mut name, mut children): (&[u8], _) = (&[], 0);
            cursor.fields(kind, |cursor, id, kind| {
                match id {
                    4 => name = cursor.binary(kind)?,
                    5 => children = cursor.integer(kind)?,
                    _ => _ = cursor.skip(kind, SCHEMA_ELEMENT.of_field(id))?,
                }
                Ok(())
            })?;
            let children_left = usize::try_from(children).map_err(|_| ParseError::Invalid)?;
            while ancestors.pop_if(|group| group.children_left == 0).is_some() {}
            self.depth = self.depth.max(ancestors.len());

            // Each leaf keeps its own copy of its ancestors' names.
            let mut path_bytes = size_of::<String>() + name.len();
            if let Some(parent) = ancestors.last_mut() {
                parent.children_left -= 1;
                path_bytes += parent.path_bytes;
            }
            self.add(1, path_bytes);
            if self.depth <= max_depth {
                ancestors.push(OpenGroup { children_left, path_bytes });
            }
            Ok(())
        })
    }

    fn row_group(&mut self, cursor: &mut ByteCursor, kind: WireType) -> ParseResult<()> {
        cursor.fields(kind, |cursor, id, kind| {
            let (count, bytes_each) = if id == 1 {
                let chunks = cursor.items(kind, |it, leaf, kind| self.chunk(it, leaf, kind))?;
                (chunks, size_of::<ColumnChunkMetaData>())
            } else {
                (cursor.skip(kind, ROW_GROUP.of_field(id))?, size_of::<i64>())
            };
            self.add(count, bytes_each);
            Ok(())
        })
    }

    fn chunk(&mut self, cursor: &mut ByteCursor, leaf: usize, kind: WireType) -> ParseResult<()> {
        const CRYPTO_METADATA: i16 = 8;
        cursor.fields(kind, |cursor, id, kind| {
            if id == CRYPTO_METADATA {
                self.encrypted_leaves.insert(leaf);
            }
            let items = cursor.skip(kind, COLUMN_CHUNK.of_field(id))?;
            self.add(items, size_of::<i64>());
            Ok(())
        })
    }
}
