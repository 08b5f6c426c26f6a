//! Writes batches as Arrow IPC or Parquet, whole or not at all.

mod draft;
mod ipc_file;
mod merge;
mod parquet;

use std::fmt::Display;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use arrow_ipc::writer::StreamWriter;
use pinframe::Dataset;
use pinframe::arrow_array::RecordBatch;
use pinframe::arrow_schema::{ArrowError, SchemaRef};

use self::draft::Draft;
use self::ipc_file::IpcFileWriter;
use self::parquet::ParquetWriter;
use crate::console::Failure;

/// These suffixes are refused, since a user who gives one expects another format.
const FOREIGN_SUFFIXES: &str = "7z avro br bz2 csv db ddb duckdb gz h5 hdf hdf5 he5 htm html json \
    jsonl lance lz4 mat nc ndjson npy npz orc pickle pkl psv pt pth safetensors snappy sqlite tar \
    tfrecord tgz tsv txt xls xlsx xml xz yaml yml zarr zip zst zstd";

#[derive(Clone, Copy, PartialEq)]
enum Format {
    IpcFile,
    IpcStream,
    Parquet,
}

impl Format {
    fn of(name: &Path) -> Result<Self, Failure> {
        let suffix = name.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        match suffix.as_str() {
            "parquet" | "parq" | "pq" => Ok(Self::Parquet),
            "arrows" => Ok(Self::IpcStream),
            _ if FOREIGN_SUFFIXES.split(' ').any(|foreign| foreign == suffix) => {
                let advice = "end the name in .parquet, .arrow or .arrows";
                Err(Failure::of_file(name, format_args!("cannot write .{suffix}; {advice}")))
            }
            _ => Ok(Self::IpcFile),
        }
    }
}

pub(crate) struct Destination<'a> {
    /// The path as the user gave it.
    name: &'a Path,
    format: Format,
    /// The path with its symbolic links resolved, so that a link is followed and not replaced.
    target: PathBuf,
    /// The permissions of the file that is being replaced.
    permissions: Option<Permissions>,
}

impl<'a> Destination<'a> {
    /// Refuses a path that cannot be written, before any long work.
    pub(crate) fn check(name: &'a Path) -> Result<Self, Failure> {
        let refuse = |cause| Err(Failure::of_file(name, cause));
        let format = Format::of(name)?;
        let existing = fs::metadata(name).ok();
        if let Some(existing) = &existing {
            if !existing.is_file() {
                return refuse("cannot write it: it is not a regular file");
            }
            if existing.permissions().readonly() {
                return refuse("cannot write it: it is read-only");
            }
        }
        let destination = Self {
            name,
            format,
            target: fs::canonicalize(name).unwrap_or_else(|_| name.to_owned()),
            permissions: existing.map(|file| file.permissions()),
        };
        draft::remove_on_signal().map_err(|error| destination.failure(error))?;
        match destination.draft().map_err(|error| error.kind()) {
            Ok(_) => Ok(destination),
            Err(io::ErrorKind::NotFound) => refuse("cannot write it: no such directory"),
            Err(cause) => Err(destination.failure(cause)),
        }
    }

    /// Refuses to replace one of the dataset's own files, or to write what the format cannot hold.
    pub(crate) fn check_against(&self, dataset: &Dataset) -> Result<(), Failure> {
        let identity = |path: &PathBuf| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
        let existing = identity(&self.target);
        if existing.is_some() && dataset.files().iter().any(|file| identity(file) == existing) {
            return Err(Failure::of_file(self.name, "the output would overwrite the input"));
        }
        if self.format == Format::Parquet {
            parquet::stored_schema(dataset.schema()).map_err(|error| self.arrow_failure(error))?;
        }
        Ok(())
    }

    pub(crate) fn begin(&self, schema: &SchemaRef) -> Result<Output<'_>, Failure> {
        let begin = || -> Result<_, ArrowError> {
            let draft = self.draft()?;
            let sink = BufWriter::new(draft.file().try_clone()?);
            let writer = match self.format {
                Format::IpcFile => Writer::IpcFile(IpcFileWriter::new(sink, schema)?),
                Format::IpcStream => Writer::IpcStream(StreamWriter::try_new(sink, schema)?),
                Format::Parquet => Writer::Parquet(ParquetWriter::new(sink, schema)?),
            };
            Ok(Output { destination: self, draft, writer })
        };
        begin().map_err(|error| self.arrow_failure(error))
    }

    fn draft(&self) -> io::Result<Draft> {
        let draft = Draft::beside(&self.target)?;
        if let Some(permissions) = &self.permissions {
            draft.file().set_permissions(permissions.clone())?;
        }
        Ok(draft)
    }

    fn failure(&self, cause: impl Display) -> Failure {
        Failure::of_file(self.name, format_args!("cannot write it: {cause}"))
    }

    fn arrow_failure(&self, error: ArrowError) -> Failure {
        match error {
            ArrowError::IoError(_, error) => self.failure(error),
            ArrowError::InvalidArgumentError(reason) => self.failure(reason),
            other => self.failure(other),
        }
    }
}

/// An output that is being written. Unless it is finished, nothing is left of it.
pub(crate) struct Output<'a> {
    destination: &'a Destination<'a>,
    draft: Draft,
    writer: Writer,
}

enum Writer {
    IpcFile(IpcFileWriter<BufWriter<File>>),
    IpcStream(StreamWriter<BufWriter<File>>),
    Parquet(ParquetWriter<BufWriter<File>>),
}

impl Output<'_> {
    pub(crate) fn write(&mut self, batch: &RecordBatch) -> Result<(), Failure> {
        let written = match &mut self.writer {
            Writer::IpcFile(writer) => writer.write(batch),
            Writer::IpcStream(writer) => writer.write(batch),
            Writer::Parquet(writer) => writer.write(batch),
        };
        written.map_err(|error| self.destination.arrow_failure(error))
    }

    pub(crate) fn finish(self) -> Result<(), Failure> {
        let Self { destination, draft, writer } = self;
        let finish = || -> Result<(), ArrowError> {
            let mut sink = match writer {
                Writer::IpcFile(writer) => writer.finish()?,
                Writer::IpcStream(writer) => writer.into_inner()?,
                Writer::Parquet(writer) => writer.finish()?,
            };
            sink.flush()?;
            Ok(draft.replace(&destination.target)?)
        };
        finish().map_err(|error| destination.arrow_failure(error))
    }
}
