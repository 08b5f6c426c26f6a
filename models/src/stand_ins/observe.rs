//! Spans, without NVTX.

macro_rules! operation {
    ($($span:tt)*) => { tracing::debug_span!($($span)*) };
}
pub(crate) use operation;
