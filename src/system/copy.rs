//! Bulk copies, through the cache or past it.

/// How a copy writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    /// The copy writes into the cache, which suits a reader that comes before the lines are
    /// evicted.
    Cached,
    /// The copy writes straight to memory and never reads the destination, which is fastest for a
    /// core.
    Streaming,
}

impl Stores {
    pub(crate) fn copy(self, destination: &mut [u8], source: &[u8]) {
        #[cfg(target_arch = "x86_64")]
        if source.len() >= 2 * x86::STRIDE
            && let Some(copy_loop) = x86::best_loop(self)
        {
            return x86::copy(destination, source, copy_loop);
        }
        destination.copy_from_slice(source);
    }
}

/// Asks for a line to be brought into the core's second cache. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(_address));
    }
}

/// Asks for the lines of a range that is about to be written. Any addresses will do.
#[inline(always)]
pub(crate) fn prefetch_to_write(_addresses: std::ops::Range<usize>) {
    // Only the very first x86-64 processors refuse the instruction, and Rust cannot ask for it.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        for line in _addresses.step_by(x86::LINE) {
            // SAFETY: it changes no state that a program can see, and never faults.
            unsafe {
                std::arch::asm!("prefetchw [{}]", in(reg) line, options(readonly, nostack, preserves_flags))
            };
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::sync::LazyLock;

    use super::{Stores, prefetch};
    use crate::tuning::COPY_PAGES_SIDE_BY_SIDE;

    pub(super) const LINE: usize = 64;
    const PAGE: usize = 4096;

    /// Only Intel's processors gain from reading several pages side by side.
    const SIDE_BY_SIDE: usize = COPY_PAGES_SIDE_BY_SIDE;
    const IN_ORDER: usize = 1;
    pub(super) const STRIDE: usize = SIDE_BY_SIDE * PAGE;

    /// The processor is asked only once, since in a virtual machine the question is a trap.
    static IS_INTEL: LazyLock<bool> = LazyLock::new(|| {
        let vendor = __cpuid(0);
        [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"GenuineIntel"
    });

    /// A loop that copies whole strides to a destination that starts on a cache line.
    pub(super) type CopyLoop = unsafe fn(to: *mut u8, from: *const u8, len: usize);

    pub(super) fn best_loop(stores: Stores) -> Option<CopyLoop> {
        if *IS_INTEL {
            copy_loops::<SIDE_BY_SIDE>(stores).next()
        } else {
            copy_loops::<IN_ORDER>(stores).next()
        }
    }

    /// Returns the loops that this processor can run, widest first.
    fn copy_loops<const PAGES: usize>(stores: Stores) -> impl Iterator<Item = CopyLoop> {
        const { assert!(STRIDE.is_multiple_of(PAGES * PAGE)) };
        let all: [CopyLoop; 3] = match stores {
            Stores::Cached => [avx512::<false, PAGES>, avx::<false, PAGES>, sse2::<false, PAGES>],
            Stores::Streaming => [avx512::<true, PAGES>, avx::<true, PAGES>, sse2::<true, PAGES>],
        };
        let runs = [is_x86_feature_detected!("avx512f"), is_x86_feature_detected!("avx"), true];
        all.into_iter().zip(runs).filter_map(|(copy_loop, runs)| runs.then_some(copy_loop))
    }

    /// Copies with a loop, which must be one of `copy_loops`.
    pub(super) fn copy(destination: &mut [u8], source: &[u8], copy_loop: CopyLoop) {
        assert_eq!(destination.len(), source.len());
        let start = destination.as_ptr().align_offset(LINE).min(source.len());
        let end = start + (source.len() - start) / STRIDE * STRIDE;
        destination[..start].copy_from_slice(&source[..start]);
        // SAFETY: the processor runs the loop, and both slices have these aligned, whole strides.
        // The fence orders the stores before whatever this thread does next.
        unsafe {
            copy_loop(destination[start..].as_mut_ptr(), source[start..].as_ptr(), end - start);
            _mm_sfence();
        }
        destination[end..].copy_from_slice(&source[end..]);
    }

    /// Asks for two lines of the next stride, which may be past the end.
    #[inline(always)]
    fn prefetch_ahead(at: *const u8) {
        for ahead in [STRIDE, STRIDE + LINE] {
            prefetch(at.addr().wrapping_add(ahead));
        }
    }

    macro_rules! copy_loop {
        ($name:ident, $feature:literal, $width:literal, $load:ident, $store:ident, $stream:ident) => {
            #[target_feature(enable = $feature)]
            unsafe fn $name<const STREAM: bool, const PAGES: usize>(
                to: *mut u8,
                from: *const u8,
                len: usize,
            ) {
                for stride in (0..len).step_by(PAGES * PAGE) {
                    for in_page in (0..PAGE).step_by(2 * LINE) {
                        for page in 0..PAGES {
                            let at = stride + page * PAGE + in_page;
                            if PAGES == SIDE_BY_SIDE {
                                prefetch_ahead(from.wrapping_add(at));
                                if !STREAM {
                                    prefetch_ahead(to.wrapping_add(at));
                                }
                            }
                            for at in (0..2 * LINE / $width).map(|index| at + index * $width) {
                                // SAFETY: within `len`, and aligned like the destination.
                                unsafe {
                                    let to = to.add(at).cast();
                                    let bytes = $load(from.add(at).cast());
                                    if STREAM { $stream(to, bytes) } else { $store(to, bytes) }
                                }
                            }
                        }
                    }
                }
            }
        };
    }

    copy_loop!(avx512, "avx512f", 64, _mm512_loadu_si512, _mm512_store_si512, _mm512_stream_si512);
    copy_loop!(avx, "avx", 32, _mm256_loadu_si256, _mm256_store_si256, _mm256_stream_si256);
    copy_loop!(sse2, "sse2", 16, _mm_loadu_si128, _mm_store_si128, _mm_stream_si128);

    #[cfg(test)]
    mod tests {
        use super::*;

        #[test]
        fn every_loop_copies_exactly_at_every_alignment() {
            let source: Vec<u8> =
                (0..100_000_u32).map(|i| (i ^ (i >> 8) ^ (i >> 16)) as u8).collect();
            let both =
                |stores| copy_loops::<SIDE_BY_SIDE>(stores).chain(copy_loops::<IN_ORDER>(stores));
            for copy_loop in both(Stores::Cached).chain(both(Stores::Streaming)) {
                for start in 0..=LINE {
                    for len in [0, 1, STRIDE - 1, STRIDE + LINE, 2 * STRIDE + 77] {
                        let mut actual = vec![0xEE; len + 2 * LINE];
                        let mut expected = actual.clone();
                        copy(&mut actual[start..][..len], &source[3..][..len], copy_loop);
                        expected[start..][..len].copy_from_slice(&source[3..][..len]);
                        assert!(actual == expected, "{len} bytes at {start}");
                    }
                }
            }
        }
    }
}
