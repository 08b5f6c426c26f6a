//! Writes a table as Arrow IPC, whole or not at all.

mod dictionaries;

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use arrow_ipc::writer::{FileWriter, StreamWriter};
use pinframe::Dataset;
use pinframe::arrow_array::RecordBatch;
use pinframe::arrow_schema::{ArrowError, Schema};
use tempfile::NamedTempFile;

use crate::console::Failure;
use crate::table::Table;

pub(crate) struct Destination<'a> {
    /// The path as the user gave it.
    name: &'a Path,
    /// Where it leads, so that a symbolic link is followed and not replaced.
    target: PathBuf,
    /// Those of the file that is being replaced.
    permissions: Option<Permissions>,
}

impl<'a> Destination<'a> {
    /// Refuses a path that cannot be written, before any long work.
    pub(crate) fn check(name: &'a Path) -> Result<Self, Failure> {
        let refuse = |cause| Err(Failure::of_file(name, cause));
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
            target: fs::canonicalize(name).unwrap_or_else(|_| name.to_owned()),
            permissions: existing.map(|file| file.permissions()),
        };
        match destination.draft().map_err(|error| error.kind()) {
            Ok(_) => Ok(destination),
            Err(io::ErrorKind::NotFound) => refuse("cannot write it: no such directory"),
            Err(cause) => Err(destination.failure(cause)),
        }
    }

    /// Refuses to replace one of the dataset's own files.
    pub(crate) fn check_against(&self, dataset: &Dataset) -> Result<(), Failure> {
        let identity = |path: &PathBuf| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
        let existing = identity(&self.target);
        if existing.is_some() && dataset.files().iter().any(|file| identity(file) == existing) {
            return Err(Failure::of_file(self.name, "the output would overwrite the input"));
        }
        Ok(())
    }

    /// Unlike a [`Draft`], it joins the dictionaries of the batches where a file needs that.
    pub(crate) fn write(&self, table: &Table) -> Result<(), Failure> {
        let batches = match self.is_stream() {
            true => table.batches.clone(),
            false => dictionaries::unify(table).map_err(|error| self.arrow_failure(error))?,
        };
        let mut draft = self.begin(&table.schema)?;
        batches.iter().try_for_each(|batch| draft.write(batch))?;
        draft.finish()
    }

    pub(crate) fn begin(&self, schema: &Schema) -> Result<Draft<'_>, Failure> {
        let begin = || -> Result<_, ArrowError> {
            let file = self.draft()?;
            let sink = BufWriter::new(file.as_file().try_clone()?);
            let writer = match self.is_stream() {
                true => Writer::Stream(StreamWriter::try_new(sink, schema)?),
                false => Writer::File(FileWriter::try_new(sink, schema)?),
            };
            Ok(Draft { destination: self, file, writer })
        };
        begin().map_err(|error| self.arrow_failure(error))
    }

    fn is_stream(&self) -> bool {
        self.name.extension().is_some_and(|extension| extension == "arrows")
    }

    /// A file beside the target, so that renaming it is atomic. It is removed when dropped.
    fn draft(&self) -> io::Result<NamedTempFile> {
        let draft = tempfile::Builder::new()
            .prefix(".pinframe-")
            // Narrowed by the umask, as for any new file. The default is private to the owner.
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(self.target.parent().unwrap_or(Path::new(".")))?;
        if let Some(permissions) = &self.permissions {
            draft.as_file().set_permissions(permissions.clone())?;
        }
        Ok(draft)
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::of_file(self.name, format_args!("cannot write it: {cause}"))
    }

    fn arrow_failure(&self, error: ArrowError) -> Failure {
        match error {
            ArrowError::IoError(_, error) => self.failure(error),
            ArrowError::InvalidArgumentError(reason) if reason.contains("replacement") => self
                .failure(
                    "an IPC file has one dictionary a column, and the batches have several; \
                 end the name in .arrows to write a stream",
                ),
            ArrowError::InvalidArgumentError(reason) => self.failure(reason),
            other => self.failure(other),
        }
    }
}

/// An output that is being written. Unless it is finished, nothing is left of it.
pub(crate) struct Draft<'a> {
    destination: &'a Destination<'a>,
    file: NamedTempFile,
    writer: Writer,
}

enum Writer {
    File(FileWriter<BufWriter<File>>),
    Stream(StreamWriter<BufWriter<File>>),
}

impl Draft<'_> {
    pub(crate) fn write(&mut self, batch: &RecordBatch) -> Result<(), Failure> {
        let written = match &mut self.writer {
            Writer::File(writer) => writer.write(batch),
            Writer::Stream(writer) => writer.write(batch),
        };
        written.map_err(|error| self.destination.arrow_failure(error))
    }

    pub(crate) fn finish(self) -> Result<(), Failure> {
        let Self { destination, file, writer } = self;
        let finish = || -> Result<(), ArrowError> {
            let mut sink = match writer {
                Writer::File(writer) => writer.into_inner()?,
                Writer::Stream(writer) => writer.into_inner()?,
            };
            sink.flush()?;
            file.as_file().sync_all()?;
            Ok(file.persist(&destination.target).map(drop).map_err(io::Error::from)?)
        };
        finish().map_err(|error| destination.arrow_failure(error))
    }
}
