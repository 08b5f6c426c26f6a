//! Bulk copies, through the cache or past it.

use super::KIB;

/// Below this, the closing fence costs more than streaming saves.
const STREAM_FROM: usize = 16 * KIB;

/// How a copy writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    /// Into the cache. Right where the reader comes before the lines are evicted.
    Cached,
    /// Straight to memory, which skips the read of each destination line. The fastest for a core.
    Streaming,
}

impl Stores {
    pub(crate) fn copy(self, destination: &mut [u8], source: &[u8]) {
        #[cfg(target_arch = "x86_64")]
        if source.len() >= STREAM_FROM {
            return x86::copy(destination, source, self == Self::Streaming);
        }
        destination.copy_from_slice(source);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    const LINE: usize = 64;
    const PAGE: usize = 4096;

    pub(super) fn copy(destination: &mut [u8], source: &[u8], streaming: bool) {
        assert_eq!(destination.len(), source.len());
        let knob = |n| crate::settings::knob(n);
        static K: std::sync::OnceLock<(usize, usize, usize)> = std::sync::OnceLock::new();
        let &(ways, ahead, cached) = K.get_or_init(|| {
            (knob("WAYS").unwrap_or(8), knob("AHEAD").unwrap_or(32768), knob("CMODE").unwrap_or(0))
        });
        if !streaming && cached == 0 {
            return destination.copy_from_slice(source);
        }
        if !streaming && cached >= 2 {
            for (d, s) in destination.chunks_mut(4096).zip(source.chunks(4096)) {
                // SAFETY: trial.
                for l in 0..cached {
                    unsafe {
                        _mm_prefetch::<_MM_HINT_T1>(s.as_ptr().wrapping_add(ahead + l * 64).cast())
                    }
                }
                d.copy_from_slice(s);
            }
            return;
        }
        let head = destination.as_ptr().align_offset(LINE).min(source.len());
        let body = (source.len() - head) / (ways * PAGE) * (ways * PAGE);
        destination[..head].copy_from_slice(&source[..head]);
        let (to, from) = (destination[head..].as_mut_ptr(), source[head..].as_ptr());
        // SAFETY: trial.
        unsafe {
            if streaming {
                a512(to, from, body, ways, ahead)
            } else {
                c512(to, from, body, ways, ahead)
            }
            _mm_sfence();
        }
        destination[head + body..].copy_from_slice(&source[head + body..]);
    }
    macro_rules! k {
        ($n:ident, $f:literal, $w:literal, $l:ident, $s:ident) => {
            #[target_feature(enable = $f)]
            unsafe fn $n(to: *mut u8, from: *const u8, len: usize, ways: usize, ahead: usize) {
                // SAFETY: trial.
                unsafe {
                    for group in (0..len).step_by(ways * PAGE) {
                        for line in (0..PAGE).step_by(2 * LINE) {
                            for way in 0..ways {
                                let at = group + way * PAGE + line;
                                let p = from.wrapping_add(at + ahead).cast::<i8>();
                                _mm_prefetch::<_MM_HINT_T1>(p);
                                _mm_prefetch::<_MM_HINT_T1>(p.wrapping_add(64));
                                for i in 0..2 * LINE / $w {
                                    $s(
                                        to.add(at + i * $w).cast(),
                                        $l(from.add(at + i * $w).cast()),
                                    );
                                }
                            }
                        }
                    }
                }
            }
        };
    }
    k!(a512, "avx512f", 64, _mm512_loadu_si512, _mm512_stream_si512);
    k!(c512, "avx512f", 64, _mm512_loadu_si512, _mm512_store_si512);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streaming_copies_exactly_at_every_alignment() {
        let source: Vec<u8> = (0..100_000_u32).map(|i| (i ^ (i >> 8)) as u8).collect();
        for start in 0..=64 {
            for len in [0, 1, STREAM_FROM - 1, STREAM_FROM, 4 * STREAM_FROM + 77] {
                let mut actual = vec![0xEE; len + 128];
                let mut expected = actual.clone();
                Stores::Streaming.copy(&mut actual[start..][..len], &source[3..][..len]);
                expected[start..][..len].copy_from_slice(&source[3..][..len]);
                assert!(actual == expected, "{len} bytes at {start}");
            }
        }
    }
}
