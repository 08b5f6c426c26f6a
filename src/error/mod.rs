//! What can go wrong, with the numbers that matter.

mod file;
pub(crate) mod kind;

use std::error::Error as StdError;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use arrow_schema::{ArrowError, DataType, SchemaRef};

pub use self::file::{FileFault, Remedy};
pub use self::kind::ErrorKind;

/// The result of a pinframe call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A kind of memory that a [`Device`](crate::Device) pools and budgets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The device's own memory.
    Device,
    /// Page-locked host memory, which the device reads and writes directly.
    Pinned,
    /// Host memory, pinned or not.
    Host,
}

/// Why a call failed. A failed call leaks nothing and leaves its input as it was.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// The NVIDIA driver is missing, too old, or did not start.
    #[non_exhaustive]
    NoDriver {
        /// The cause in words.
        reason: String,
        /// Whether there is a driver. The host device stands in only where there is none.
        is_installed: bool,
    },
    /// The GPU is older than Volta, so it runs none of pinframe's kernels. Transfers still work.
    #[non_exhaustive]
    GpuTooOld {
        /// The GPU's compute capability, as major and minor.
        compute_capability: (u32, u32),
    },
    /// The driver has no GPU with this number.
    #[non_exhaustive]
    NoSuchDevice {
        /// The GPU asked for.
        ordinal: u32,
        /// The number of GPUs that the driver sees.
        count: u32,
    },
    /// A budget or the machine has no room. Dropping columns or results makes room.
    #[non_exhaustive]
    OutOfMemory {
        /// The memory that ran out.
        memory: MemoryKind,
        /// The bytes that the whole call needs.
        asked: usize,
        /// The bytes that were available.
        free: usize,
        /// The budget for this memory, in bytes.
        budget: usize,
        /// Whether the call could have its memory if nothing but its own inputs held any.
        can_fit: bool,
        /// The number of calls that were waiting for this memory when this one gave up, which may
        /// include this one. It is zero for a call that did not wait.
        waiters: usize,
        /// Whether those calls were waiting for each other, because their own inputs left too
        /// little for the first of them.
        is_deadlock: bool,
    },
    /// A column's type nests deeper than [`MAX_NESTING`](crate::MAX_NESTING).
    #[non_exhaustive]
    NestingTooDeep {
        /// The column's name; empty for a lone array.
        column: String,
        /// The most levels allowed.
        limit: usize,
    },
    /// An array breaks a rule of Arrow: one that a kernel wrote, one built from parts, or one that
    /// arrow-rs let pass.
    #[non_exhaustive]
    InvalidArray {
        /// The column's name; empty for a lone array.
        column: String,
        /// The rule that is broken.
        reason: String,
    },
    /// A column's chunks cannot be one array of their type. They can still be uploaded unmerged.
    #[non_exhaustive]
    CannotMerge {
        /// The column's name; empty for lone arrays.
        column: String,
        /// The reason why they cannot be merged.
        reason: String,
    },
    /// A column has no counterpart in Polars, in Arrow or in cuDF.
    #[non_exhaustive]
    CannotConvert {
        /// The column's name; empty for a lone array.
        column: String,
        /// The type, name or value that is refused.
        reason: String,
    },
    /// Batches that must share a schema do not.
    #[non_exhaustive]
    SchemaMismatch {
        /// The position of the first batch that differs.
        batch: usize,
        /// The table's schema.
        expected: SchemaRef,
        /// That batch's schema.
        found: SchemaRef,
    },
    /// No column has this name or position.
    #[non_exhaustive]
    NoSuchColumn {
        /// The name, or the position in decimal.
        column: String,
        /// The number of columns that exist.
        count: usize,
    },
    /// Several columns have this name, so it selects none.
    #[non_exhaustive]
    AmbiguousColumn {
        /// The name that several columns share.
        column: String,
    },
    /// A column's type does not suit the call.
    #[non_exhaustive]
    WrongType {
        /// The column's name; empty for a lone column.
        column: String,
        /// The column's type.
        found: DataType,
        /// The types that the call accepts.
        expected: String,
    },
    /// A column or a mask has a different number of rows than the data that it is used with.
    #[non_exhaustive]
    LengthMismatch {
        /// The column's name; empty for a lone column.
        column: String,
        /// The number of rows that it must have.
        expected: usize,
        /// The number of rows that it has.
        found: usize,
    },
    /// A slice ends past the last row.
    #[non_exhaustive]
    SliceOutOfBounds {
        /// The slice's first row.
        offset: usize,
        /// The slice's length.
        len: usize,
        /// The number of rows that exist.
        rows: usize,
    },
    /// An index is negative, or past the last row.
    #[non_exhaustive]
    IndexOutOfBounds {
        /// The position of the first such index among the indices.
        position: usize,
        /// The number of rows to choose from.
        rows: usize,
    },
    /// A result would not fit its type, such as over 2 GiB of text behind 32-bit offsets.
    #[non_exhaustive]
    TooLarge {
        /// The column's name; empty for a lone column.
        column: String,
        /// The part of the result that would overflow.
        reason: String,
    },
    /// A checked conversion would change a value.
    #[non_exhaustive]
    LossyCast {
        /// The column's name; empty for a lone column.
        column: String,
        /// The first such value's row.
        row: usize,
        /// The type that cannot hold it.
        to: DataType,
    },
    /// A checked conversion to bfloat16 would change a value. Arrow has no such type for
    /// [`Error::LossyCast`] to name.
    #[non_exhaustive]
    LossyBFloat16 {
        /// The column's name; empty for a lone column.
        column: String,
        /// The first such value's row.
        row: usize,
    },
    /// Lists must be equally long to form a tensor, and these are not.
    #[non_exhaustive]
    UnequalLists {
        /// The column's name; empty for a lone column.
        column: String,
        /// The first row with a list of another length than those before it.
        row: usize,
        /// The length of the lists before it.
        expected: usize,
        /// The length of that list.
        found: usize,
    },
    /// A value is not among the categories, and no code was given for such values.
    #[non_exhaustive]
    UnknownCategory {
        /// The column's name; empty for a lone column.
        column: String,
        /// The first such value's row.
        row: usize,
    },
    /// An expression's integer, decimal or time does not fit its type. That includes NaN cast to an integer, a
    /// decimal divided by zero, and a value that is not among the categories that order it.
    #[non_exhaustive]
    Overflow {
        /// The expression, which is cut short if it is large.
        expression: String,
        /// The first such row, or `None` if it is a total that does not fit.
        row: Option<usize>,
    },
    /// An expression has more parts than [`MAX_EXPRESSION_SIZE`](crate::MAX_EXPRESSION_SIZE).
    #[non_exhaustive]
    ExpressionTooLarge {
        /// The most parts allowed.
        limit: usize,
    },
    /// A matrix or a tensor has no nulls, and no fill value was given for this one.
    #[non_exhaustive]
    UnexpectedNull {
        /// The column's name; empty for a lone column.
        column: String,
        /// The first null's row.
        row: usize,
    },
    /// A stream, an address, a name or a fill value does not suit the call.
    #[non_exhaustive]
    InvalidArgument {
        /// The argument, and why it does not suit.
        reason: String,
    },
    /// The data lives on another [`Device`](crate::Device).
    #[non_exhaustive]
    WrongDevice,
    /// A setting is out of range or cannot be parsed.
    #[non_exhaustive]
    InvalidSetting {
        /// The setting's name.
        setting: &'static str,
        /// The rule that the setting must follow.
        reason: String,
    },
    /// A driver call failed. The device is still usable, and the code decides the [kind](Error::kind).
    #[non_exhaustive]
    Driver {
        /// The driver function.
        call: &'static str,
        /// The `CUresult` that the function returned.
        code: i32,
        /// The name of that code.
        name: String,
    },
    /// The device has failed for good, and with it every column on it.
    #[non_exhaustive]
    DeviceLost {
        /// The driver function that reported it.
        call: &'static str,
        /// The `CUresult` that the function returned.
        code: i32,
        /// The name of that code.
        name: String,
    },
    /// This process is a forked child, and its parent had opened a device. It can use neither that one
    /// nor a new one.
    #[non_exhaustive]
    Forked,
    /// The [`Transfer`](crate::Transfer) that this call belongs to was dropped.
    #[non_exhaustive]
    Cancelled,
    /// A file cannot be loaded.
    #[non_exhaustive]
    BadFile {
        /// The path, as it was given.
        path: PathBuf,
        /// The kind of cause.
        fault: FileFault,
        /// The cause in words.
        reason: String,
        /// Another way to load it, if one is known.
        remedy: Option<Remedy>,
    },
    /// A dataset is too large to load whole. It can still be loaded in batches.
    #[non_exhaustive]
    DoesNotFit {
        /// The least device memory that the load needs, in bytes.
        needed: usize,
        /// The bytes that were available.
        free: usize,
        /// The device's budget.
        budget: usize,
    },
    /// A source of batches failed, or arrow-rs refused a C struct or a name with a zero byte. Its
    /// [kind](Error::kind) is `Retry` where a cause is an I/O error that may pass, such as a timeout.
    Arrow(Arc<ArrowError>),
    /// The operating system refused something, such as a thread, a descriptor or a temporary file.
    #[non_exhaustive]
    System {
        /// The action that was refused.
        action: &'static str,
        /// The system's answer.
        source: Arc<io::Error>,
    },
    /// A bug in pinframe ended the call.
    #[non_exhaustive]
    Internal {
        /// A description of what happened.
        reason: &'static str,
    },
}

impl Error {
    pub(crate) fn out_of_memory(
        memory: MemoryKind,
        asked: usize,
        free: usize,
        budget: usize,
        can_fit: bool,
    ) -> Self {
        Self::OutOfMemory { memory, asked, free, budget, can_fit, waiters: 0, is_deadlock: false }
    }

    pub(crate) fn invalid_argument(reason: impl Into<String>) -> Self {
        Self::InvalidArgument { reason: reason.into() }
    }

    pub(crate) fn invalid_array(column: &str, reason: impl ToString) -> Self {
        Self::InvalidArray { column: column.into(), reason: reason.to_string() }
    }

    pub(crate) fn wrong_type(column: &str, found: &DataType, expected: impl ToString) -> Self {
        Self::WrongType {
            column: column.into(),
            found: found.clone(),
            expected: expected.to_string(),
        }
    }

    pub(crate) fn check_len(column: &str, expected: usize, found: usize) -> Result<()> {
        if found != expected {
            return Err(Self::LengthMismatch { column: column.into(), expected, found });
        }
        Ok(())
    }

    /// Returns the row that the error names, for a caller who counts rows in another way.
    pub(crate) fn row_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::LossyCast { row, .. }
            | Self::LossyBFloat16 { row, .. }
            | Self::UnequalLists { row, .. }
            | Self::UnknownCategory { row, .. }
            | Self::UnexpectedNull { row, .. } => Some(row),
            Self::Overflow { row, .. } => row.as_mut(),
            _ => None,
        }
    }

    pub(crate) fn no_batches() -> Self {
        Self::CannotMerge {
            column: String::new(),
            reason: "without a batch it has no schema".into(),
        }
    }

    pub(crate) fn no_thread(source: io::Error) -> Self {
        Self::System { action: "start a thread", source: Arc::new(source) }
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Device => "device",
            Self::Pinned => "pinned",
            Self::Host => "host",
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoDriver { reason, .. } => write!(f, "no usable NVIDIA driver: {reason}"),
            Self::GpuTooOld { compute_capability: (major, minor) } => write!(
                f,
                "this GPU has compute capability {major}.{minor}, and pinframe's kernels need 7.0 \
                 (Volta); only transfers work on it"
            ),
            Self::NoSuchDevice { ordinal, count } => {
                write!(f, "no device cuda:{ordinal}: the driver sees {count} GPU(s)")
            }
            Self::OutOfMemory { memory, asked, free, budget, can_fit, waiters, is_deadlock } => {
                write!(
                    f,
                    "out of {memory} memory: asked for {asked} bytes, {free} free, budget {budget}"
                )?;
                match waiters {
                    _ if !can_fit => f.write_str("; it can never fit"),
                    0 | 1 => Ok(()),
                    _ if *is_deadlock => write!(
                        f,
                        "; {waiters} calls were waiting for each other, since their inputs hold that \
                         memory: run fewer at once"
                    ),
                    _ => write!(
                        f,
                        "; {waiters} calls were waiting, and callers that hold memory meanwhile can \
                         be waiting for each other"
                    ),
                }
            }
            Self::NestingTooDeep { column, limit } => {
                write!(f, "{} nests deeper than the limit of {limit} levels", subject(column))
            }
            Self::InvalidArray { column, reason } => {
                write!(f, "{} is not valid Arrow: {reason}", subject(column))
            }
            Self::CannotMerge { column, reason } => {
                write!(f, "{} cannot be merged: {reason}", subject(column))
            }
            Self::CannotConvert { column, reason } => {
                write!(f, "{} cannot be converted: {reason}", subject(column))
            }
            Self::SchemaMismatch { batch, expected, found } => {
                write!(f, "batch {batch} has another schema than the table: ")?;
                describe_mismatch(expected, found, f)
            }
            Self::NoSuchColumn { column, count } => {
                write!(f, "no column {column:?} among the {count} columns")
            }
            Self::AmbiguousColumn { column } => {
                write!(f, "several columns are named {column:?}; choose one by position")
            }
            Self::WrongType { column, found, expected } => {
                write!(f, "{} is {found}, where this call takes {expected}", subject(column))
            }
            Self::LengthMismatch { column, expected, found } => {
                write!(f, "{} has {found} rows, where {expected} are needed", subject(column))
            }
            Self::SliceOutOfBounds { offset, len, rows } => {
                write!(f, "no {len} rows start at row {offset} of {rows}")
            }
            Self::IndexOutOfBounds { position, rows } => write!(
                f,
                "the index at position {position} names none of the {rows} rows; indices count from \
                 0, and negative ones are refused"
            ),
            Self::TooLarge { column, reason } => {
                write!(f, "{} would be too large: {reason}", subject(column))
            }
            Self::LossyCast { column, row, to } => write!(
                f,
                "{to} cannot hold row {row} of {} exactly; a lossy cast would let it change",
                subject(column)
            ),
            Self::LossyBFloat16 { column, row } => write!(
                f,
                "BFloat16 cannot hold row {row} of {} exactly; a lossy cast would let it change",
                subject(column)
            ),
            Self::UnequalLists { column, row, expected, found } => write!(
                f,
                "row {row} of {} has a list of length {found}, where those before it have \
                 {expected}; `pad` makes lists equally long",
                subject(column)
            ),
            Self::UnknownCategory { column, row } => write!(
                f,
                "row {row} of {} is none of the categories; give a code for the `unknown`",
                subject(column)
            ),
            Self::Overflow { expression, row: Some(row) } => write!(
                f,
                "{expression} overflows at row {row}: it has a value there that its type cannot hold"
            ),
            Self::Overflow { expression, row: None } => {
                write!(f, "the total of {expression} overflows its type")
            }
            Self::ExpressionTooLarge { limit } => write!(
                f,
                "an expression may have at most {limit} parts; use is_in for many values, or \
                 compute a part as a column first"
            ),
            Self::UnexpectedNull { column, row } => {
                write!(f, "row {row} of {} has a null; give a fill value", subject(column))
            }
            Self::InvalidArgument { reason } => f.write_str(reason),
            Self::WrongDevice => f.write_str("the data lives on another Device"),
            Self::InvalidSetting { setting, reason } => write!(f, "invalid {setting}: {reason}"),
            Self::Driver { call, code, name } => write!(f, "{call} failed: {name} ({code})"),
            Self::DeviceLost { call, code, name } => {
                write!(f, "the device is lost: {call} failed: {name} ({code})")
            }
            Self::Forked => f.write_str(
                "a forked child can use no device once its parent has opened one; fork earlier, or spawn",
            ),
            Self::Cancelled => f.write_str("the call was cancelled"),
            Self::BadFile { path, reason, remedy, .. } => {
                write!(f, "{}: {reason}", path.display())?;
                remedy.map_or(Ok(()), |remedy| write!(f, "; {remedy}"))
            }
            Self::DoesNotFit { needed, free, budget } => write!(
                f,
                "the dataset does not fit the device: it needs at least {needed} bytes, {free} free, \
                 budget {budget}; use `load_batches`"
            ),
            Self::Arrow(error) => error.fmt(f),
            Self::System { action, source } => write!(f, "cannot {action}: {source}"),
            Self::Internal { reason } => write!(f, "bug in pinframe: {reason}"),
        }
    }
}

fn subject(column: &str) -> String {
    if column.is_empty() { "the array".into() } else { format!("column {column:?}") }
}

fn describe_mismatch(
    expected: &SchemaRef,
    found: &SchemaRef,
    f: &mut fmt::Formatter<'_>,
) -> fmt::Result {
    let expected = expected.fields();
    let found = found.fields();
    match expected.iter().zip(found).find(|(expected, found)| expected != found) {
        Some((expected, found)) => write!(f, "expected {expected}, found {found}"),
        None if expected.len() == found.len() => f.write_str("the schema's metadata differs"),
        None => write!(f, "expected {} columns, found {}", expected.len(), found.len()),
    }
}

/// A message holds its cause's text too, so that it can be printed alone.
impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self {
            Self::Arrow(error) => Some(&**error),
            Self::System { source, .. } => Some(&**source),
            _ => None,
        }
    }
}

/// One of pinframe's errors that was wrapped for Arrow comes back as itself.
impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        let foreign = match error {
            ArrowError::ExternalError(cause) => match cause.downcast::<Self>() {
                Ok(ours) => return *ours,
                Err(cause) => ArrowError::ExternalError(cause),
            },
            other => other,
        };
        Self::Arrow(Arc::new(foreign))
    }
}

impl From<Error> for ArrowError {
    fn from(error: Error) -> Self {
        Self::ExternalError(Box::new(error))
    }
}
