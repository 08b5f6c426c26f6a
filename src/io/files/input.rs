//! An open file, which any thread reads with `pread`. A mapping would crash when the file shrinks.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{self, Path, PathBuf};
use std::sync::{Arc, LazyLock, OnceLock};

use tempfile::{NamedTempFile, TempPath};

use super::stamp::FileStamp;
use super::{FileResult, Problem};
use crate::error::{Error, Result};
use crate::io::chunk::{DecodeTask, DecodeUnit, OpenFile, RowChunk, ValueReader};
use crate::system::{address_space_limit, memory_limit};

/// The most bytes that may be decoded at once. A file that claims more is refused.
static MAX_DECODED_BYTES: LazyLock<usize> =
    LazyLock::new(|| memory_limit().min(address_space_limit()) / 4);

type FileBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Where a loader finds files.
#[derive(Clone)]
pub enum FileSource {
    /// A file, a folder or a glob.
    Path(PathBuf),
    /// The name that errors give a file, and its contents.
    Bytes(PathBuf, FileBytes),
}

pub(super) struct InputFile {
    /// The path as it was given.
    name: PathBuf,
    storage: InputStorage,
    pub(super) len: usize,
}

enum InputStorage {
    /// A regular file. The path is absolute, so that it stays valid after a change of directory.
    File { file: File, path: PathBuf, stamp: FileStamp },
    /// The temporary copy of a pipe or a device.
    Copy(NamedTempFile),
    /// Contents in memory. They are copied to a file only for a library that needs a path.
    Memory { contents: FileBytes, copy: OnceLock<TempPath> },
}

/// The information that is needed to open the same file again. It holds no descriptor where a path
/// is enough.
#[derive(Clone)]
pub(super) enum FileLocator {
    Closed { name: PathBuf, path: PathBuf, stamp: FileStamp },
    Open(Arc<InputFile>),
}

impl FileLocator {
    pub(super) fn name(&self) -> &Path {
        match self {
            Self::Closed { name, .. } => name,
            Self::Open(input) => &input.name,
        }
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Closed { stamp, .. } => stamp.len as usize,
            Self::Open(input) => input.len,
        }
    }

    pub(super) fn open(&self) -> Result<Arc<InputFile>> {
        let (name, path, earlier) = match self {
            Self::Closed { name, path, stamp } => (name, path, stamp),
            Self::Open(input) => return Ok(input.clone()),
        };
        let input = InputFile::at(name, path)?;
        match &input.storage {
            InputStorage::File { stamp, .. } if stamp.is_same_file_as(earlier) => {
                Ok(Arc::new(input))
            }
            _ => Err(input.error(Problem::changed())),
        }
    }
}

impl InputFile {
    pub(super) fn open(source: FileSource) -> Result<Self> {
        match source {
            FileSource::Path(name) => Self::at(&name, &name),
            FileSource::Bytes(name, contents) => {
                let len = (*contents).as_ref().len();
                Ok(Self {
                    name,
                    storage: InputStorage::Memory { contents, copy: OnceLock::new() },
                    len,
                })
            }
        }
    }

    fn at(name: &Path, path: &Path) -> Result<Self> {
        let open = || -> FileResult<_> {
            let file = File::open(path)?;
            let metadata = file.metadata()?;
            if !metadata.is_file() {
                let (len, copy) = copy_to_temporary_file(file)?;
                return Ok((len, InputStorage::Copy(copy)));
            }
            let path = path::absolute(path)?;
            let stamp = FileStamp::of(&metadata);
            Ok((metadata.len(), InputStorage::File { file, path, stamp }))
        };
        let (len, storage) = open().map_err(|problem| problem.into_error(name))?;
        Ok(Self { name: name.into(), storage, len: len as usize })
    }

    pub(super) fn locator(self: &Arc<Self>) -> FileLocator {
        match &self.storage {
            InputStorage::File { path, stamp, .. } => {
                FileLocator::Closed { name: self.name.clone(), path: path.clone(), stamp: *stamp }
            }
            _ => FileLocator::Open(self.clone()),
        }
    }

    /// Returns a path with the same bytes, for a library that opens files itself.
    pub(super) fn path(&self) -> FileResult<&Path> {
        Ok(match &self.storage {
            InputStorage::File { path, .. } => path,
            InputStorage::Copy(copy) => copy.path(),
            InputStorage::Memory { contents, copy } => match copy.get() {
                Some(copy) => copy,
                None => {
                    let mut made = temporary_file()?;
                    made.write_all((**contents).as_ref())?;
                    copy.get_or_init(|| made.into_temp_path())
                }
            },
        })
    }

    /// Checks that the path still names this file, after a library has opened [`Self::path`].
    pub(super) fn check_not_replaced(&self) -> FileResult<()> {
        let InputStorage::File { path, stamp, .. } = &self.storage else { return Ok(()) };
        let is_same = FileStamp::of(&fs::metadata(path)?).is_same_file_as(stamp);
        if is_same { Ok(()) } else { Err(Problem::changed()) }
    }

    /// Checks that the file has not been written since it was opened. That also protects against a
    /// library that reads zeros past a file's end.
    pub(super) fn check_not_written(&self) -> FileResult<()> {
        let InputStorage::File { file, stamp, .. } = &self.storage else { return Ok(()) };
        let metadata = file.metadata()?;
        if metadata.len() < self.len as u64 {
            return Err(Problem::CutOff("it has changed, and shrunk, since it was opened".into()));
        }
        if FileStamp::of(&metadata).has_contents_of(stamp) {
            Ok(())
        } else {
            Err(Problem::changed())
        }
    }

    pub(super) fn read_into(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        match &self.storage {
            InputStorage::File { file, .. } => file.read_exact_at(out, offset as u64),
            InputStorage::Copy(copy) => copy.as_file().read_exact_at(out, offset as u64),
            InputStorage::Memory { contents, .. } => {
                (**contents).as_ref().get(offset..).unwrap_or_default().read_exact(out)
            }
        }
    }

    /// Reads a range of bytes. It allocates only after checking that the file has them.
    pub(super) fn read(&self, bytes: Range<usize>) -> FileResult<Vec<u8>> {
        if bytes.end > self.len {
            return Err(Problem::CutOff(format!(
                "it has {} bytes, and refers to {bytes:?}",
                self.len
            )));
        }
        let mut out = vec![0; Self::check_size(bytes.len())?];
        self.read_into(bytes.start, &mut out)?;
        Ok(out)
    }

    /// Refuses a size that is too large to decode at once.
    pub(super) fn check_size(bytes: usize) -> FileResult<usize> {
        if bytes <= *MAX_DECODED_BYTES { Ok(bytes) } else { Err(Problem::TooLarge(bytes)) }
    }

    pub(super) fn check_unit_size(unit: DecodeUnit) -> FileResult<DecodeUnit> {
        Self::check_size(unit.bytes).map(|_| unit)
    }

    pub(super) fn error(&self, problem: Problem) -> Error {
        problem.into_error(&self.name)
    }

    /// Runs a decoder, and turns its problem or panic into an error that names the file. Other
    /// crates' decoders panic at some damaged files.
    pub(super) fn guard<T>(&self, decode: impl FnOnce() -> FileResult<T>) -> Result<T> {
        let panicked = |_| Err(Problem::corrupt("its contents contradict each other"));
        let outcome = catch_unwind(AssertUnwindSafe(decode)).unwrap_or_else(panicked);
        // A file that is being overwritten only seems damaged, so that cause is reported first.
        outcome.map_err(|problem| self.error(self.check_not_written().err().unwrap_or(problem)))
    }

    /// Wraps a decoder of this many columns in a task that runs it inside [`Self::guard`].
    pub(super) fn task(
        self: &Arc<Self>,
        columns: usize,
        decode: impl FnOnce(&Arc<Self>) -> FileResult<Vec<RowChunk>> + Send + 'static,
    ) -> DecodeTask {
        let input = self.clone();
        let decode = move || {
            let chunks = input.guard(|| decode(&input))?;
            // For stored columns the file is checked later, when they have been read.
            if chunks.iter().any(RowChunk::has_decoded) {
                input.check_unchanged()?;
            }
            Ok(chunks)
        };
        DecodeTask { columns, decode: Box::new(decode) }
    }
}

impl OpenFile for InputFile {
    fn check_unchanged(&self) -> Result<()> {
        self.check_not_written().map_err(|problem| self.error(problem))
    }
}

fn temporary_file() -> FileResult<NamedTempFile> {
    NamedTempFile::new().map_err(|error| {
        let action = "make a temporary copy of the input (TMPDIR names the folder)";
        Problem::Named(Error::System { action, source: Arc::new(error) })
    })
}

/// Copies a pipe or a device to a temporary file, and returns the length and the copy.
fn copy_to_temporary_file(mut source: File) -> FileResult<(u64, NamedTempFile)> {
    let mut head = Vec::new();
    (&mut source).take(super::format::HEAD_BYTES as u64).read_to_end(&mut head)?;
    let mut copy = temporary_file()?;
    // An endless device such as /dev/zero is recognised by its start, and must not fill the disk.
    let rest = if super::format::by_signature(&head).is_ok() { u64::MAX } else { 0 };
    let len = io::copy(&mut head.chain(source.take(rest)), copy.as_file_mut())?;
    Ok((len, copy))
}

/// Values that lie end to end in a file.
pub(super) struct ContiguousValues {
    pub(super) input: Arc<InputFile>,
    pub(super) start: usize,
    pub(super) width: usize,
    pub(super) is_swapped: bool,
}

impl ValueReader for ContiguousValues {
    fn read(&self, first: usize, out: &mut [u8]) -> Result<()> {
        self.input.guard(|| Ok(self.input.read_into(self.start + first * self.width, out)?))?;
        if self.is_swapped {
            swap_bytes(out, self.width);
        }
        Ok(())
    }
}

/// Reverses the bytes of each value.
pub(super) fn swap_bytes(values: &mut [u8], width: usize) {
    fn each<const N: usize>(values: &mut [u8]) {
        for value in values.as_chunks_mut::<N>().0 {
            value.reverse();
        }
    }
    match width {
        2 => each::<2>(values),
        4 => each::<4>(values),
        8 => each::<8>(values),
        _ => {
            for value in values.chunks_mut(width) {
                value.reverse();
            }
        }
    }
}
