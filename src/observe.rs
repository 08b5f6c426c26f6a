//! Showing calls to `tracing`, and to NVTX where that feature is on.

use tracing::Span;
use tracing::span::EnteredSpan;

/// One call, from its start until this is dropped, on whichever thread.
pub(crate) struct Operation {
    pub(crate) span: Span,
    #[cfg(feature = "nvtx")]
    _range: nvtx::RangeGuard,
}

impl Operation {
    #[cfg_attr(not(feature = "nvtx"), expect(unused_variables))]
    pub(crate) fn new(name: &'static str, span: Span) -> Self {
        Self {
            span,
            #[cfg(feature = "nvtx")]
            _range: nvtx::range!("pinframe {name}"),
        }
    }

    /// For a call that stays on this thread.
    pub(crate) fn entered(self) -> (EnteredSpan, Self) {
        (self.span.clone().entered(), self)
    }
}

/// An [`Operation`] of this name, with `tracing`'s syntax for its fields.
macro_rules! operation {
    ($name:literal, $($fields:tt)*) => {
        $crate::observe::Operation::new($name, tracing::debug_span!(target: "pinframe", $name, $($fields)*))
    };
}
pub(crate) use operation;
