//! An open file, which any thread reads with `pread`. A mapping would crash when the file shrinks.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use tempfile::{NamedTempFile, TempPath};

use super::{Outcome, Problem};
use crate::error::{Error, Result};
use crate::io::chunk::{Chunk, Flat, Part, Unit};
use crate::system::memory_limit;

/// The most that is decoded at once.
static LARGEST_PART: LazyLock<usize> = LazyLock::new(|| memory_limit() / 4);

pub(super) struct Input {
    path: PathBuf,
    file: File,
    pub(super) len: usize,
    /// What a pipe was copied to.
    copy: Option<TempPath>,
}

impl Input {
    pub(super) fn open(path: PathBuf) -> Result<Self> {
        let open = || -> Outcome<_> {
            let file = File::open(&path)?;
            let metadata = file.metadata()?;
            if metadata.is_file() {
                return Ok((metadata.len(), file, None));
            }
            let (len, copy) = copy_to_temporary_file(file)?;
            let (file, path) = copy.into_parts();
            Ok((len, file, Some(path)))
        };
        match open() {
            Ok((len, file, copy)) => Ok(Self { path, file, len: len as usize, copy }),
            Err(problem) => Err(problem.into_error(&path)),
        }
    }

    pub(super) fn is_copy(&self) -> bool {
        self.copy.is_some()
    }

    /// Where a library that opens files itself finds the same bytes.
    pub(super) fn place(&self) -> Outcome<&Path> {
        Ok(self.copy.as_deref().unwrap_or(&self.path))
    }

    /// For a library that reads zeros past a file's end.
    pub(super) fn check_not_shrunk(&self) -> Outcome<()> {
        let is_whole = self.file.metadata()?.len() >= self.len as u64;
        if is_whole { Ok(()) } else { Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()) }
    }

    /// For a library that has just opened [`Self::place`].
    pub(super) fn check_not_replaced(&self) -> Outcome<()> {
        let identity = |file: fs::Metadata| (file.dev(), file.ino());
        let is_same = identity(fs::metadata(self.place()?)?) == identity(self.file.metadata()?);
        if is_same { Ok(()) } else { Err(Problem::changed()) }
    }

    pub(super) fn read_into(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(out, offset as u64)
    }

    /// Allocates only for bytes that the file has.
    pub(super) fn read(&self, bytes: Range<usize>) -> Outcome<Vec<u8>> {
        if bytes.end > self.len {
            return Err(Problem::CutOff(format!(
                "it has {} bytes, and refers to {bytes:?}",
                self.len
            )));
        }
        let mut out = vec![0; Self::check_size(bytes.len())?];
        Ok(self.read_into(bytes.start, &mut out).map(|()| out)?)
    }

    pub(super) fn check_size(bytes: usize) -> Outcome<usize> {
        if bytes <= *LARGEST_PART { Ok(bytes) } else { Err(Problem::TooLarge(bytes)) }
    }

    pub(super) fn admit(unit: Unit) -> Outcome<Unit> {
        Self::check_size(unit.bytes).map(|_| unit)
    }

    pub(super) fn error(&self, problem: Problem) -> Error {
        problem.into_error(&self.path)
    }

    /// Runs a decoder. Those of other crates panic at some damaged files.
    pub(super) fn guard<T>(&self, decode: impl FnOnce() -> Outcome<T>) -> Result<T> {
        let panicked = |_| Err(Problem::corrupt("its contents contradict each other"));
        catch_unwind(AssertUnwindSafe(decode)).unwrap_or_else(panicked).map_err(|it| self.error(it))
    }

    pub(super) fn part(
        self: &Arc<Self>,
        columns: usize,
        decode: impl FnOnce(&Arc<Self>) -> Outcome<Vec<Chunk>> + Send + 'static,
    ) -> Part {
        let input = self.clone();
        Part { columns, decode: Box::new(move || input.guard(|| decode(&input))) }
    }
}

/// Gives the bytes that a pipe or a device had, and their copy.
fn copy_to_temporary_file(mut source: File) -> Outcome<(u64, NamedTempFile)> {
    let mut head = Vec::new();
    (&mut source).take(super::format::HEAD_BYTES as u64).read_to_end(&mut head)?;
    let mut copy = NamedTempFile::new().map_err(|error| {
        let action = "make a temporary copy of a pipe (TMPDIR names the folder)";
        Problem::Named(Error::System { action, source: Arc::new(error) })
    })?;
    // An endless device such as /dev/zero is told by its start, and must not fill the disk.
    let rest = if super::format::by_signature(&head).is_ok() { u64::MAX } else { 0 };
    let len = io::copy(&mut head.chain(source.take(rest)), copy.as_file_mut())?;
    Ok((len, copy))
}

/// Values that lie end to end in a file.
pub(super) struct Contiguous {
    pub(super) input: Arc<Input>,
    pub(super) start: usize,
    pub(super) width: usize,
    pub(super) is_swapped: bool,
}

impl Flat for Contiguous {
    fn read(&self, first: usize, out: &mut [u8]) -> Result<()> {
        self.input.guard(|| Ok(self.input.read_into(self.start + first * self.width, out)?))?;
        if self.is_swapped {
            swap(out, self.width);
        }
        Ok(())
    }

    fn file(&self) -> Option<usize> {
        Some(Arc::as_ptr(&self.input).addr())
    }
}

/// Reverses the bytes of each value.
pub(super) fn swap(values: &mut [u8], width: usize) {
    fn each<const N: usize>(values: &mut [u8]) {
        values.as_chunks_mut::<N>().0.iter_mut().for_each(|value| value.reverse());
    }
    match width {
        2 => each::<2>(values),
        4 => each::<4>(values),
        8 => each::<8>(values),
        _ => values.chunks_mut(width).for_each(<[u8]>::reverse),
    }
}
