//! How much memory the rows of columns take, and how much the columns keep alive.

use std::collections::HashSet;
use std::ops::Range;

use smallvec::SmallVec;

use super::{DeviceBuffer, DeviceColumn};

/// Returns the bytes that the rows of these columns take. Bytes that several share count once.
pub(super) fn distinct_bytes<'a>(columns: impl IntoIterator<Item = &'a DeviceColumn>) -> usize {
    let mut ranges = SmallVec::<[Range<u64>; 8]>::new();
    for column in columns {
        column.for_each_window(&mut |window| {
            ranges.push(window.address..window.address + window.len as u64);
        });
    }
    ranges.sort_unstable_by_key(|range| range.start);

    // Slices of one buffer may overlap in part.
    let mut bytes = 0;
    let mut counted_until = 0;
    for range in ranges {
        bytes += range.end.saturating_sub(range.start.max(counted_until));
        counted_until = counted_until.max(range.end);
    }
    bytes as usize
}

/// Returns the total size of the allocations that these columns keep alive, each counted once.
pub(super) fn retained_bytes<'a>(columns: impl IntoIterator<Item = &'a DeviceColumn>) -> usize {
    let mut allocations = HashSet::new();
    for column in columns {
        column.for_each_buffer(&mut |buffer| allocations.extend(DeviceBuffer::allocation(buffer)));
    }
    allocations.iter().map(|allocation| allocation.bytes).sum()
}
