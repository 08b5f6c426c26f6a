//! The headers of a column chunk's pages, as plain data.

use std::ops::Range;
use std::sync::Arc;

use parquet::basic::Encoding;

use super::cursor::{ByteCursor, ParseError, ParseResult};
use super::thrift::{ThriftType, WireType};
use crate::io::files::input::InputFile;
use crate::io::files::{FileResult, Problem};
use crate::tuning::parquet::PAGE_HEADER_READ_BYTES;

#[derive(Clone, Debug)]
pub(super) struct PageHeader {
    pub(super) kind: PageKind,
    /// The number of values. In a data page it counts nulls and empty lists too.
    pub(super) values: usize,
    pub(super) encoding: Encoding,
    /// The range of the page in the file, which lies inside its column chunk.
    pub(super) body: Range<usize>,
    /// The length that the header claims, which has not been checked.
    pub(super) uncompressed_len: usize,
    pub(super) crc: Option<u32>,
}

impl PageHeader {
    /// Checks the page's body against its checksum, if it has one.
    pub(super) fn verify(&self, body: &[u8]) -> FileResult<()> {
        if self.crc.is_some_and(|crc| crc != crc32fast::hash(body)) {
            return Err(Problem::corrupt("a page does not match its checksum"));
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PageKind {
    Dictionary,
    /// A data page that is compressed whole. The fields are the encodings of its levels.
    DataV1 {
        repetition: Encoding,
        definition: Encoding,
    },
    /// A data page whose levels come first, and are never compressed.
    DataV2 {
        rows: usize,
        nulls: usize,
        repetition_len: usize,
        definition_len: usize,
        is_compressed: bool,
    },
}

/// Walks through a chunk's dictionary and data pages without reading their bodies.
pub(super) struct PageHeaders {
    input: Arc<InputFile>,
    rest: Range<usize>,
    values_left: usize,
}

impl PageHeaders {
    /// Starts a walk through bytes that hold this many values, according to the footer.
    pub(super) fn new(input: Arc<InputFile>, bytes: Range<usize>, values: usize) -> Self {
        Self { input, rest: bytes, values_left: values }
    }

    pub(super) fn values_left(&self) -> usize {
        self.values_left
    }

    /// Reads a page's body as it lies in the file.
    pub(super) fn body(&self, header: &PageHeader) -> FileResult<Vec<u8>> {
        let body = self.input.read(header.body.clone())?;
        header.verify(&body)?;
        Ok(body)
    }

    pub(super) fn next(&mut self) -> FileResult<Option<PageHeader>> {
        while !self.rest.is_empty() {
            let fields = self.read_fields()?;
            let body_len = fields.page.count(3)?;
            if body_len > self.rest.len() {
                return Err(ParseError::TooShort.within("a page"));
            }
            let body = self.rest.start..self.rest.start + body_len;
            self.rest.start = body.end;
            let Some(header) = fields.into_header(body)? else { continue };
            if header.kind == PageKind::Dictionary {
                return Ok(Some(header));
            }
            self.values_left = (self.values_left.checked_sub(header.values))
                .ok_or_else(|| Problem::corrupt("its pages count more values than its footer"))?;
            // The decoder would take an empty page for the end of the chunk.
            if header.values > 0 {
                return Ok(Some(header));
            }
        }
        Ok(None)
    }

    fn read_fields(&mut self) -> FileResult<RawPageHeader> {
        let mut len = PAGE_HEADER_READ_BYTES;
        loop {
            len = len.min(self.rest.len());
            let bytes = self.input.read(self.rest.start..self.rest.start + len)?;
            let mut cursor = ByteCursor::new(&bytes);
            match RawPageHeader::parse(&mut cursor) {
                Ok(fields) => {
                    self.rest.start += len - cursor.rest().len();
                    return Ok(fields);
                }
                Err(ParseError::TooShort) if len < self.rest.len() => len *= 8,
                Err(error) => return Err(error.within("a page's header")),
            }
        }
    }
}

/// The integers and Booleans of a Thrift struct, by the ids that parquet.thrift gives them.
#[derive(Default)]
struct IntegerFields([Option<i32>; 8]);

impl IntegerFields {
    fn read(&mut self, cursor: &mut ByteCursor, id: i16, kind: WireType) -> ParseResult<()> {
        match (self.0.get_mut(id as usize), kind) {
            (Some(number), WireType::Integer) => *number = Some(cursor.integer(kind)?),
            (Some(number), WireType::Bool(value)) => *number = Some(value.into()),
            _ => _ = cursor.skip(kind, ThriftType::Any)?,
        }
        Ok(())
    }

    fn count(&self, id: usize) -> FileResult<usize> {
        let count = self.0[id].and_then(|number| usize::try_from(number).ok());
        count.ok_or_else(|| ParseError::Invalid.within("a page's header"))
    }

    fn encoding(&self, id: usize) -> FileResult<Encoding> {
        let code = self.count(id)?;
        let known = Encoding::VARIANTS.iter().find(|&&encoding| encoding as usize == code);
        known.copied().ok_or_else(|| Problem::Unsupported(format!("Parquet's encoding {code}")))
    }
}

/// Thrift's `PageHeader`, with the struct in it for each type of page.
#[derive(Default)]
struct RawPageHeader {
    page: IntegerFields,
    data_v1: IntegerFields,
    dictionary: IntegerFields,
    data_v2: IntegerFields,
}

impl RawPageHeader {
    fn parse(cursor: &mut ByteCursor) -> ParseResult<Self> {
        let mut all = Self::default();
        cursor.fields(WireType::Struct, |cursor, id, kind| {
            let inner = match id {
                5 => &mut all.data_v1,
                7 => &mut all.dictionary,
                8 => &mut all.data_v2,
                _ => return all.page.read(cursor, id, kind),
            };
            cursor.fields(kind, |cursor, id, kind| inner.read(cursor, id, kind))
        })?;
        Ok(all)
    }

    /// Returns the header, or `None` for an index page, which holds no values.
    fn into_header(self, body: Range<usize>) -> FileResult<Option<PageHeader>> {
        let Self { page, data_v1: v1, dictionary, data_v2: v2 } = self;
        let (kind, values, encoding) = match page.count(1)? {
            0 => {
                let definition = v1.encoding(3)?;
                let repetition = v1.encoding(4)?;
                (PageKind::DataV1 { repetition, definition }, v1.count(1)?, v1.encoding(2)?)
            }
            1 => return Ok(None),
            2 => (PageKind::Dictionary, dictionary.count(1)?, dictionary.encoding(2)?),
            3 => {
                let kind = PageKind::DataV2 {
                    nulls: v2.count(2)?,
                    rows: v2.count(3)?,
                    definition_len: v2.count(5)?,
                    repetition_len: v2.count(6)?,
                    is_compressed: v2.0[7] != Some(0),
                };
                (kind, v2.count(1)?, v2.encoding(4)?)
            }
            _ => return Err(ParseError::Invalid.within("a page's header")),
        };
        let uncompressed_len = page.count(2)?;
        let crc = page.0[4].map(i32::cast_unsigned);
        Ok(Some(PageHeader { kind, values, encoding, body, uncompressed_len, crc }))
    }
}
