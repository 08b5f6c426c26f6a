//! Bulk copies that bypass the cache.

use super::KIB;

/// Below this, the closing fence costs more than streaming saves.
const STREAM_FROM: usize = 16 * KIB;

/// `copy_from_slice` for bytes that this core will not read again. Non-temporal stores skip the
/// read of each destination line, which is a third of an ordinary copy's memory traffic.
pub(crate) fn copy_streaming(destination: &mut [u8], source: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if source.len() >= STREAM_FROM {
        return x86::copy(destination, source);
    }
    destination.copy_from_slice(source);
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    const LINE: usize = 64;
    const PAGE: usize = 4096;

    pub(super) fn copy(destination: &mut [u8], source: &[u8]) {
        assert_eq!(destination.len(), source.len());
        let knob = |n| crate::settings::knob(n);
        static K: std::sync::OnceLock<(usize, usize, usize, usize)> = std::sync::OnceLock::new();
        let &(ways, ahead, width, hint) = K.get_or_init(|| {
            (
                knob("WAYS").unwrap_or(4),
                knob("AHEAD").unwrap_or(0),
                knob("WIDTH").unwrap_or(64),
                knob("HINT").unwrap_or(0),
            )
        });
        if width == 0 {
            return destination.copy_from_slice(source);
        }
        let head = destination.as_ptr().align_offset(LINE).min(source.len());
        let body = (source.len() - head) / (ways * PAGE) * (ways * PAGE);
        destination[..head].copy_from_slice(&source[..head]);
        let (to, from) = (destination[head..].as_mut_ptr(), source[head..].as_ptr());
        // SAFETY: trial.
        unsafe {
            if width == 64 && is_x86_feature_detected!("avx512f") {
                a512(to, from, body, ways, ahead, hint)
            } else if width >= 32 && is_x86_feature_detected!("avx") {
                a256(to, from, body, ways, ahead, hint)
            } else {
                a128(to, from, body, ways, ahead, hint)
            }
            _mm_sfence();
        }
        destination[head + body..].copy_from_slice(&source[head + body..]);
    }
    macro_rules! k {
        ($n:ident, $f:literal, $w:literal, $l:ident, $s:ident) => {
            #[target_feature(enable = $f)]
            unsafe fn $n(
                to: *mut u8,
                from: *const u8,
                len: usize,
                ways: usize,
                ahead: usize,
                hint: usize,
            ) {
                // SAFETY: trial.
                unsafe {
                    for group in (0..len).step_by(ways * PAGE) {
                        for line in (0..PAGE).step_by(2 * LINE) {
                            for way in 0..ways {
                                let at = group + way * PAGE + line;
                                if ahead > 0 {
                                    let p = from.wrapping_add(at + ahead).cast::<i8>();
                                    if hint == 0 {
                                        _mm_prefetch::<_MM_HINT_T1>(p);
                                        _mm_prefetch::<_MM_HINT_T1>(p.wrapping_add(64));
                                    } else {
                                        _mm_prefetch::<_MM_HINT_T0>(p);
                                        _mm_prefetch::<_MM_HINT_T0>(p.wrapping_add(64));
                                    }
                                }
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
    k!(a256, "avx", 32, _mm256_loadu_si256, _mm256_stream_si256);
    k!(a128, "sse2", 16, _mm_loadu_si128, _mm_stream_si128);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_exactly_at_every_alignment() {
        let source: Vec<u8> = (0..100_000_u32).map(|i| (i ^ (i >> 8)) as u8).collect();
        for start in 0..=64 {
            for len in [0, 1, STREAM_FROM - 1, STREAM_FROM, 4 * STREAM_FROM + 77] {
                let mut actual = vec![0xEE; len + 128];
                let mut expected = actual.clone();
                copy_streaming(&mut actual[start..][..len], &source[3..][..len]);
                expected[start..][..len].copy_from_slice(&source[3..][..len]);
                assert!(actual == expected, "{len} bytes at {start}");
            }
        }
    }
}
