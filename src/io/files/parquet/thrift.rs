//! Thrift's compact protocol, in which footers and page headers are written. Nothing here allocates.

use super::cursor::{ByteCursor, ParseError, ParseResult};

/// Parquet's own structures nest about eight deep.
const MAX_DEPTH: usize = 32;

/// The type that the encoded bytes give a field or the items of a list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WireType {
    /// A field holds its value here. An item of a list has it in a byte.
    Bool(bool),
    Byte,
    Integer,
    Double,
    Binary,
    List,
    Struct,
}

impl WireType {
    fn of(header: u8) -> ParseResult<Self> {
        Ok(match header & 0x0f {
            code @ (1 | 2) => Self::Bool(code == 1),
            3 => Self::Byte,
            4..=6 => Self::Integer,
            7 => Self::Double,
            8 => Self::Binary,
            9 | 10 => Self::List,
            12 => Self::Struct,
            _ => return Err(ParseError::Invalid),
        })
    }

    fn must_be(self, expected: Self) -> ParseResult<()> {
        if self == expected { Ok(()) } else { Err(ParseError::Invalid) }
    }
}

/// The type that a value must have.
#[derive(Clone, Copy)]
pub(super) enum ThriftType {
    Any,
    Scalar(WireType),
    List(&'static ThriftType),
    /// The types of the fields 1, 2, and so on. Any later field may have any type.
    Struct(&'static [ThriftType]),
}

impl ThriftType {
    pub(super) fn of_field(self, id: i16) -> Self {
        match self {
            Self::Struct(fields) if id > 0 => {
                fields.get(id as usize - 1).copied().unwrap_or(Self::Any)
            }
            _ => Self::Any,
        }
    }
}

impl<'a> ByteCursor<'a> {
    /// Calls `read` with the id and the kind of each field of a struct. It must consume the value.
    pub(super) fn fields(
        &mut self,
        kind: WireType,
        mut read: impl FnMut(&mut Self, i16, WireType) -> ParseResult<()>,
    ) -> ParseResult<()> {
        kind.must_be(WireType::Struct)?;
        let mut id = 0_i16;
        loop {
            let header = self.byte()?;
            id = match header >> 4 {
                _ if header == 0 => return Ok(()),
                0 => self.zigzag()?,
                step => id.checked_add(step.into()).ok_or(ParseError::Invalid)?,
            };
            read(self, id, WireType::of(header)?)?;
        }
    }

    /// Calls `read` with the position and the kind of each item of a list, and returns their
    /// number.
    pub(super) fn items(
        &mut self,
        kind: WireType,
        mut read: impl FnMut(&mut Self, usize, WireType) -> ParseResult<()>,
    ) -> ParseResult<usize> {
        kind.must_be(WireType::List)?;
        let header = self.byte()?;
        let count = if header >> 4 == 15 { self.count()? } else { usize::from(header >> 4) };
        // Some writers give an empty list no type, so the type is read only for an item.
        for position in 0..count {
            let kind = match WireType::of(header)? {
                WireType::Bool(_) => WireType::Byte,
                other => other,
            };
            read(self, position, kind)?;
        }
        Ok(count)
    }

    pub(super) fn integer(&mut self, kind: WireType) -> ParseResult<i32> {
        kind.must_be(WireType::Integer)?;
        self.zigzag()
    }

    pub(super) fn binary(&mut self, kind: WireType) -> ParseResult<&'a [u8]> {
        kind.must_be(WireType::Binary)?;
        let len = self.count()?;
        self.take(len)
    }

    /// Skips a value, which must have the expected type, and returns the number of items in all its
    /// lists.
    pub(super) fn skip(&mut self, kind: WireType, expected_type: ThriftType) -> ParseResult<usize> {
        self.skip_within(kind, expected_type, MAX_DEPTH)
    }

    fn skip_within(
        &mut self,
        kind: WireType,
        expected_type: ThriftType,
        depth: usize,
    ) -> ParseResult<usize> {
        let depth = depth.checked_sub(1).ok_or(ParseError::Invalid)?;
        match expected_type {
            ThriftType::Any => {}
            ThriftType::Scalar(expected) => kind.must_be(expected)?,
            ThriftType::List(_) => kind.must_be(WireType::List)?,
            ThriftType::Struct(_) => kind.must_be(WireType::Struct)?,
        }
        let mut items = 0;
        match kind {
            WireType::Bool(_) => {}
            WireType::Byte => _ = self.byte()?,
            WireType::Integer => _ = self.varint()?,
            WireType::Double => _ = self.take(size_of::<f64>())?,
            WireType::Binary => _ = self.binary(kind)?,
            WireType::List => {
                let item = if let ThriftType::List(item) = expected_type {
                    *item
                } else {
                    ThriftType::Any
                };
                self.items(kind, |cursor, _, kind| {
                    items += 1 + cursor.skip_within(kind, item, depth)?;
                    Ok(())
                })?;
            }
            WireType::Struct => self.fields(kind, |cursor, id, kind| {
                items += cursor.skip_within(kind, expected_type.of_field(id), depth)?;
                Ok(())
            })?,
        }
        Ok(items)
    }
}
