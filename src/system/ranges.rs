//! Cutting a range into parts.

use std::ops::Range;

/// Cuts a range into parts of length `len`, and a shorter last one.
pub(crate) fn cut(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(len).map(move |start| start..end.min(start.saturating_add(len)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_cover_their_range_once() {
        assert_eq!(cut(64..400, 128).collect::<Vec<_>>(), [64..192, 192..320, 320..400]);
        assert_eq!(cut(64..400, usize::MAX).map(|part| part.len()).collect::<Vec<_>>(), [336]);
        assert_eq!(cut(64..64, 128).count(), 0);
    }
}
