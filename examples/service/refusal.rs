//! Errors as HTTP statuses.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use pinframe::{Error, ErrorKind};

pub(super) struct Refusal {
    status: StatusCode,
    reason: String,
}

impl Refusal {
    pub(super) fn new(status: StatusCode, reason: impl ToString) -> Self {
        Self { status, reason: reason.to_string() }
    }

    pub(super) fn bad_input(reason: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, reason)
    }

    pub(super) fn busy(reason: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    pub(super) fn bug(reason: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, reason)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        if let Error::OutOfMemory { can_fit: false, .. } = error {
            return Self::new(StatusCode::INSUFFICIENT_STORAGE, error);
        }
        match error.kind() {
            ErrorKind::BadInput => Self::bad_input(error),
            ErrorKind::Retry => Self::busy(error),
            // After a lost device /health fails too, which tells a supervisor to restart us.
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let is_busy = self.status == StatusCode::SERVICE_UNAVAILABLE;
        let retry = is_busy.then_some([(header::RETRY_AFTER, "1")]);
        (self.status, retry, self.reason + "\n").into_response()
    }
}
