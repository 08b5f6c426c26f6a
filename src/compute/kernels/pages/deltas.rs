//! DELTA_BINARY_PACKED numbers, in which the other delta encodings store their lengths too.

use super::reading::{PageCursor, unpack};

/// Writers use 4 or 8. The limit bounds the kernel's work for each value.
const MOST_MINIBLOCKS: u64 = 64;

/// Reads up to `most` numbers of `width` bytes, and leaves the cursor after them. Their higher bytes
/// mean nothing.
pub(super) fn read_deltas(from: &mut PageCursor<'_>, most: u32, width: usize) -> Option<Vec<u64>> {
    let block_len = from.varint().filter(|len| (1..=1 << 24).contains(len) && len % 128 == 0)?;
    let miniblocks = from.varint().filter(|count| (1..=MOST_MINIBLOCKS).contains(count))?;
    let count = from.varint().filter(|&count| count <= most.into())? as usize;
    let mut last = from.zigzag()?;
    if block_len % (32 * miniblocks) != 0 {
        return None;
    }
    let miniblock_len = (block_len / miniblocks) as usize;
    let mut numbers = vec![last; count.min(1)];
    while numbers.len() < count {
        let least = from.zigzag()?;
        for &bits in from.take(miniblocks as usize)? {
            let len = miniblock_len.min(count - numbers.len());
            // The miniblocks after the last value have no bytes, whatever their widths say.
            if len == 0 {
                break;
            }
            let bits = Some(usize::from(bits)).filter(|&bits| bits <= 8 * width)?;
            let packed = from.take(miniblock_len / 8 * bits)?;
            for index in 0..len {
                last = last.wrapping_add(least).wrapping_add(unpack(packed, bits, index));
                numbers.push(last);
            }
        }
    }
    Some(numbers)
}
