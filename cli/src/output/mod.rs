//! Writes a table as Arrow IPC, whole or not at all.

mod dictionaries;

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use arrow_ipc::writer::{FileWriter, StreamWriter};
use pinframe::arrow_schema::ArrowError;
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
    /// Refuses a path that cannot be written, or must not be, before any long work.
    pub(crate) fn check(name: &'a Path, input: &Path) -> Result<Self, Failure> {
        let refuse = |cause| Err(Failure::of_file(name, cause));
        let existing = fs::metadata(name).ok();
        if let Some(existing) = &existing {
            let identity = |file: &fs::Metadata| (file.dev(), file.ino());
            if !existing.is_file() {
                return refuse("cannot write it: it is not a regular file");
            }
            if existing.permissions().readonly() {
                return refuse("cannot write it: it is read-only");
            }
            if fs::metadata(input).is_ok_and(|input| identity(&input) == identity(existing)) {
                return refuse("the output would overwrite the input");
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

    pub(crate) fn write(&self, table: &Table) -> Result<(), Failure> {
        self.replace_with(table).map_err(|error| match error {
            ArrowError::IoError(_, error) => self.failure(error),
            ArrowError::InvalidArgumentError(reason) => self.failure(reason),
            other => self.failure(other),
        })
    }

    fn replace_with(&self, table: &Table) -> Result<(), ArrowError> {
        let draft = self.draft()?;
        if self.name.extension().is_some_and(|extension| extension == "arrows") {
            write_stream(draft.as_file(), table)?;
        } else {
            write_file(draft.as_file(), table)?;
        }
        draft.as_file().sync_all()?;
        draft.persist(&self.target).map_err(io::Error::from)?;
        Ok(())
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
}

fn write_stream(file: &File, table: &Table) -> Result<(), ArrowError> {
    let mut writer = StreamWriter::try_new_buffered(file, &table.schema)?;
    for batch in &table.batches {
        writer.write(batch)?;
    }
    writer.finish()?;
    writer.flush()
}

fn write_file(file: &File, table: &Table) -> Result<(), ArrowError> {
    let mut writer = FileWriter::try_new_buffered(file, &table.schema)?;
    for batch in dictionaries::unify(table)? {
        writer.write(&batch)?;
    }
    writer.finish()?;
    writer.flush()
}
