//! Walking through run-length and delta encodings, to learn what decoding them would take.

use super::cursor::{ByteCursor, ParseError, ParseResult};

/// Calls `visit` with each run's value and length, for the first `count` values of Parquet's hybrid of
/// run-length encoding and bit packing. There may be fewer, since nulls have no dictionary key.
pub(super) fn for_each_run(
    bytes: &[u8],
    bit_width: usize,
    mut count: usize,
    mut visit: impl FnMut(usize, usize),
) -> ParseResult<()> {
    if bit_width > 32 {
        return Err(ParseError::Invalid);
    }
    let mut cursor = ByteCursor::new(bytes);
    while count > 0 && !cursor.rest().is_empty() {
        let header = cursor.count()?;
        // Some writers pad a page with zeros.
        if header == 0 {
            break;
        }
        let len = header >> 1;
        let is_packed = header & 1 == 1;
        let mut values = count.min(if is_packed { 8 * len } else { len });
        if !is_packed {
            visit(unpack(cursor.take(bit_width.div_ceil(8))?, bit_width, 0) as usize, values);
        } else if bit_width == 0 {
            visit(0, values);
        } else {
            // Some writers leave out the end of the last group.
            let packed = cursor.take_up_to(len * bit_width);
            values = values.min(8 * packed.len() / bit_width);
            for position in 0..values {
                visit(unpack(packed, bit_width, position) as usize, 1);
            }
        }
        count -= values;
    }
    Ok(())
}

/// Returns the number at this position among numbers of up to 32 bits. Bytes that are missing read
/// as zeros.
fn unpack(packed: &[u8], bit_width: usize, position: usize) -> u32 {
    let bit = position * bit_width;
    let rest = packed.get(bit / 8..).unwrap_or_default();
    let word = match rest.first_chunk() {
        Some(bytes) => u64::from_le_bytes(*bytes),
        None => rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)),
    };
    (word >> (bit % 8) & ((1 << bit_width) - 1)) as u32
}

/// The header of DELTA_BINARY_PACKED numbers. The other two delta encodings store their lengths in
/// this encoding.
pub(super) struct DeltaHeader {
    miniblocks: usize,
    miniblock_len: usize,
    pub(super) count: usize,
    first: i64,
}

impl DeltaHeader {
    /// Reads a header, and refuses one that claims more than `most` values.
    pub(super) fn read(cursor: &mut ByteCursor, most: usize) -> ParseResult<Self> {
        let block_len = cursor.count()?;
        let miniblocks = cursor.count()?;
        let count = cursor.count()?;
        let first = cursor.zigzag()?;
        let miniblock_len = block_len.checked_div(miniblocks).unwrap_or(0);
        if count > most {
            return Err(ParseError::TooShort);
        }
        if count > 1 && (miniblock_len == 0 || miniblock_len % 8 != 0) {
            return Err(ParseError::Invalid);
        }
        Ok(Self { miniblocks, miniblock_len, count, first })
    }

    /// Adds up the 32-bit lengths that follow the header, and leaves the cursor after them.
    pub(super) fn sum_of_lengths(&self, cursor: &mut ByteCursor) -> ParseResult<usize> {
        let Some(mut left) = self.count.checked_sub(1) else { return Ok(0) };
        let mut length = self.first as u32;
        let mut sum = length as usize;
        while left > 0 {
            let least_delta = cursor.zigzag::<i64>()? as u32;
            for &bit_width in cursor.take(self.miniblocks)? {
                let bit_width = usize::from(bit_width);
                let values = left.min(self.miniblock_len);
                // The miniblocks after the last value have no bytes, whatever their widths say.
                if values == 0 {
                    break;
                }
                if bit_width > 32 {
                    return Err(ParseError::Invalid);
                }
                let packed = cursor.take(self.miniblock_len / 8 * bit_width)?;
                for position in 0..values {
                    let delta = least_delta.wrapping_add(unpack(packed, bit_width, position));
                    length = length.wrapping_add(delta);
                    sum += length as usize;
                }
                left -= values;
            }
        }
        Ok(sum)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_repeated_or_packed() {
        // Five times 6, and then the specification's example of 0 to 7 in three bits each.
        let bytes = [5 << 1, 6, 1 << 1 | 1, 0b1000_1000, 0b1100_0110, 0b1111_1010];
        let mut values = Vec::new();
        for_each_run(&bytes, 3, 12, |value, len| values.extend([value].repeat(len))).unwrap();
        assert_eq!(values, [6, 6, 6, 6, 6, 0, 1, 2, 3, 4, 5, 6]);
    }

    #[test]
    fn deltas_add_up_to_lengths() {
        // The specification's example of 7, 5, 3, 1, 2, 3, 4, 5.
        let bytes = [8, 1, 8, 14, 3, 2, 0b1100_0000, 0b0011_1111, 99];
        let mut cursor = ByteCursor::new(&bytes);
        let header = DeltaHeader::read(&mut cursor, 8).unwrap();
        assert_eq!(header.sum_of_lengths(&mut cursor), Ok(30));
        assert_eq!(cursor.rest(), [99]);
        assert!(DeltaHeader::read(&mut ByteCursor::new(&bytes), 7).is_err());
    }
}
