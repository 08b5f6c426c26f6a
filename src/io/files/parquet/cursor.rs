//! Reading bytes and variable-length integers from a slice, with every length checked.

use crate::io::files::Problem;

/// Why some bytes cannot be parsed. It is small, so that the parsers' results are too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ParseError {
    /// A length or a count reaches past the bytes.
    TooShort,
    Invalid,
}

pub(super) type ParseResult<T> = Result<T, ParseError>;

impl ParseError {
    /// Turns the error into a problem with the file. `part` names what was being parsed.
    pub(super) fn within(self, part: &str) -> Problem {
        Problem::corrupt(match self {
            Self::TooShort => format!("{part} claims more bytes than it has"),
            Self::Invalid => format!("{part} cannot be parsed"),
        })
    }
}

pub(super) struct ByteCursor<'a> {
    rest: &'a [u8],
}

impl<'a> ByteCursor<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    pub(super) fn rest(&self) -> &'a [u8] {
        self.rest
    }

    pub(super) fn take(&mut self, len: usize) -> ParseResult<&'a [u8]> {
        self.rest.split_off(..len).ok_or(ParseError::TooShort)
    }

    /// Takes `len` bytes, or all that are left if there are fewer.
    pub(super) fn take_up_to(&mut self, len: usize) -> &'a [u8] {
        let taken;
        (taken, self.rest) = self.rest.split_at(len.min(self.rest.len()));
        taken
    }

    pub(super) fn array<const N: usize>(&mut self) -> ParseResult<[u8; N]> {
        let (array, rest) = self.rest.split_first_chunk().ok_or(ParseError::TooShort)?;
        self.rest = rest;
        Ok(*array)
    }

    pub(super) fn byte(&mut self) -> ParseResult<u8> {
        Ok(self.array::<1>()?[0])
    }

    /// Takes the bytes that follow their length, which has four little-endian bytes.
    pub(super) fn length_prefixed(&mut self) -> ParseResult<&'a [u8]> {
        let len = u32::from_le_bytes(self.array()?);
        self.take(len as usize)
    }

    pub(super) fn varint(&mut self) -> ParseResult<u64> {
        let mut value = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Ok(value);
            }
        }
        Err(ParseError::Invalid)
    }

    /// Reads a varint that counts something. Parquet's counts have 32 bits.
    pub(super) fn count(&mut self) -> ParseResult<usize> {
        let count = u32::try_from(self.varint()?).map_err(|_| ParseError::Invalid)?;
        Ok(count as usize)
    }

    pub(super) fn zigzag<T: TryFrom<i64>>(&mut self) -> ParseResult<T> {
        let bits = self.varint()?;
        T::try_from((bits >> 1) as i64 ^ -((bits & 1) as i64)).map_err(|_| ParseError::Invalid)
    }
}
