//! pinframe's spans, without their NVTX ranges.

macro_rules! operation {
    ($($span:tt)*) => { tracing::debug_span!($($span)*) };
}
pub(crate) use operation;
