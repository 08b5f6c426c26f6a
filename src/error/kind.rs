//! What a caller can do about an error, judged by its variant, its driver's code or its causes.

use std::error::Error as StdError;
use std::{io, iter};

use super::Error;

/// What to do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The same call may succeed later.
    Retry,
    /// The same call would fail again: change its data or its arguments.
    BadInput,
    /// This process can do no more with the device. Start a new one.
    DeviceLost,
    /// Nobody wants the answer any more. Stop.
    Cancelled,
    /// This machine lacks a driver, a GPU or a feature of one that the call needs.
    Unavailable,
    /// A bug ended the call. Others may still work.
    Bug,
}

impl Error {
    /// Returns what the caller should do about this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::OutOfMemory { can_fit: true, .. } | Self::System { .. } => ErrorKind::Retry,
            Self::Driver { code, .. } => kind_of_driver_code(*code),
            Self::Arrow(error) => kind_of_foreign(&**error),
            Self::DoesNotFit { needed, budget, .. } if needed <= budget => ErrorKind::Retry,
            Self::Cancelled => ErrorKind::Cancelled,
            Self::DeviceLost { .. } | Self::Forked => ErrorKind::DeviceLost,
            Self::NoDriver { .. } | Self::NoSuchDevice { .. } | Self::GpuTooOld { .. } => {
                ErrorKind::Unavailable
            }
            Self::Internal { .. } => ErrorKind::Bug,
            Self::OutOfMemory { can_fit: false, .. }
            | Self::NestingTooDeep { .. }
            | Self::InvalidArray { .. }
            | Self::CannotMerge { .. }
            | Self::CannotConvert { .. }
            | Self::SchemaMismatch { .. }
            | Self::NoSuchColumn { .. }
            | Self::AmbiguousColumn { .. }
            | Self::WrongType { .. }
            | Self::LengthMismatch { .. }
            | Self::SliceOutOfBounds { .. }
            | Self::IndexOutOfBounds { .. }
            | Self::TooLarge { .. }
            | Self::LossyCast { .. }
            | Self::LossyBFloat16 { .. }
            | Self::UnequalLists { .. }
            | Self::UnknownCategory { .. }
            | Self::Overflow { .. }
            | Self::ExpressionTooLarge { .. }
            | Self::UnexpectedNull { .. }
            | Self::InvalidArgument { .. }
            | Self::WrongDevice
            | Self::InvalidSetting { .. }
            | Self::BadFile { .. }
            | Self::DoesNotFit { .. } => ErrorKind::BadInput,
        }
    }
}

fn kind_of_driver_code(code: i32) -> ErrorKind {
    match code {
        // Memory is short, the GPU or the system is busy, a wait timed out, or the cause is unknown.
        2 | 46 | 304 | 600 | 802 | 909 | 999 => ErrorKind::Retry,
        // The MPS server is away or full, or the application is capturing a graph.
        805..=809 | 900..=908 => ErrorKind::Retry,
        // The driver or the GPU is missing, unlicensed or mismatched, or lacks a function.
        3 | 34..=36 | 100..=102 | 500 | 800 | 801 | 803 | 804 => ErrorKind::Unavailable,
        // The driver cannot compile the kernels for this GPU.
        209 | 221..=223 => ErrorKind::Unavailable,
        // The rest say that the call itself was wrong, as an invalid value or handle does.
        _ => ErrorKind::Bug,
    }
}

/// Returns the kind of the first cause that has a known one. A source may have wrapped that cause
/// many times.
fn kind_of_foreign(error: &(dyn StdError + 'static)) -> ErrorKind {
    // An `io::Error` leaves the error that it wraps out of its sources.
    let causes = iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|wrapped| wrapped as _),
        None => error.source(),
    });
    for cause in causes {
        if let Some(ours) = cause.downcast_ref::<Error>() {
            return ours.kind();
        }
        if cause.downcast_ref().is_some_and(is_transient) {
            return ErrorKind::Retry;
        }
    }
    ErrorKind::BadInput
}

/// Returns whether the process or the machine has run out of something, whatever was being read.
pub(crate) fn is_exhaustion(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), OutOfMemory | StorageFull | QuotaExceeded)
        || matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS))
}

fn is_transient(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    let is_busy = matches!(error.kind(), TimedOut | Interrupted | WouldBlock | ResourceBusy);
    let is_disconnected = matches!(
        error.kind(),
        BrokenPipe
            | ConnectionAborted
            | ConnectionRefused
            | ConnectionReset
            | HostUnreachable
            | NetworkDown
            | NetworkUnreachable
            | NotConnected
            | StaleNetworkFileHandle
    );
    // Arrow's C streams give `EIO` for every failure of input or output, a timeout too.
    is_busy || is_disconnected || is_exhaustion(error) || error.raw_os_error() == Some(libc::EIO)
}
