//! pinframe's errors as the exceptions of `pinframe/_errors.py`.

use pinframe::arrow_schema::ArrowError;
use pinframe::{Error, ErrorKind, FileFault, Remedy};
use pyo3::prelude::*;

pub(crate) type CallResult<T> = Result<T, Failure>;

pub(crate) enum Failure {
    Call(Error),
    /// An argument is wrong, for this reason.
    Input(String),
    /// A column cannot be a tensor, for this reason.
    NoTensor(String),
    Python(PyErr),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Call(error)
    }
}

impl From<ArrowError> for Failure {
    fn from(error: ArrowError) -> Self {
        Self::Call(error.into())
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

fn class_of(error: &Error) -> &'static str {
    match (error, error.kind()) {
        (Error::OutOfMemory { .. } | Error::DoesNotFit { .. }, _) => "OutOfMemoryError",
        (Error::NoSuchColumn { .. }, _) => "NoSuchColumnError",
        (Error::IndexOutOfBounds { .. } | Error::SliceOutOfBounds { .. }, _) => "OutOfBoundsError",
        (Error::Overflow { .. }, _) => "OutOfRangeError",
        (Error::WrongType { .. }, _) => "WrongTypeError",
        (Error::BadFile { fault: FileFault::NotFound, .. }, _) => "NoSuchFileError",
        (Error::BadFile { .. }, _) => "BadFileError",
        (Error::Arrow(_), ErrorKind::Retry) => "SourceError",
        (_, ErrorKind::BadInput) => "InputError",
        (_, ErrorKind::Unavailable) => "DeviceUnavailableError",
        (_, ErrorKind::DeviceLost) => "DeviceLostError",
        _ => "DeviceError",
    }
}

/// Returns an error's message, with any remedy worded for Python.
fn message_of(error: &Error) -> String {
    if let Error::LossyCast { .. } | Error::LossyBFloat16 { .. } = error {
        return format!("{error}: pass `lossy=True`");
    }
    let Error::BadFile { path, reason, remedy: Some(remedy), .. } = error else {
        return error.to_string();
    };
    // Bytes and open files have a name in angle brackets, and no path.
    let file = match path.to_string_lossy() {
        name if name.starts_with('<') => "file".into(),
        name => format!("{name:?}"),
    };
    let through = |module: &str, call: String| {
        format!("import {module}, and use `pinframe.load({module}.{call})`")
    };
    let advice = match remedy {
        Remedy::ReadCsv { delimiter: ',', .. } => {
            through("pyarrow.csv", format!("read_csv({file})"))
        }
        Remedy::ReadCsv { delimiter, .. } => {
            let options =
                format!("parse_options=pyarrow.csv.ParseOptions(delimiter={delimiter:?})");
            through("pyarrow.csv", format!("read_csv({file}, {options})"))
        }
        Remedy::ReadJsonLines => through("pyarrow.json", format!("read_json({file})")),
        Remedy::ReadJsonArray => through("polars", format!("read_json({file})")),
        Remedy::Int96Nanoseconds => "`int96_nanoseconds=True` keeps nanoseconds".into(),
        Remedy::AllowUnterminated => "`allow_unterminated=True` accepts such a stream".into(),
        Remedy::NoPartitions => "`partitions=False` leaves the folders' names out".into(),
        other => other.to_string(),
    };
    format!("{}: {reason}; {advice}", path.display())
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        let (class, message, can_retry) = match failure {
            Failure::Python(error) => return error,
            Failure::Input(reason) => ("InputError", reason, false),
            Failure::NoTensor(reason) => ("TensorError", reason, false),
            Failure::Call(error) => {
                (class_of(&error), message_of(&error), error.kind() == ErrorKind::Retry)
            }
        };
        let exception = |py: Python<'_>| {
            let exception = py.import("pinframe._errors")?.getattr(class)?.call1((message,))?;
            exception.setattr("can_retry", can_retry)?;
            Ok(Self::from_value(exception))
        };
        Python::attach(exception).unwrap_or_else(|error| error)
    }
}
