//! Finding the files of folders and globs.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use glob::Pattern;

use super::Problem;
use super::input::FileSource;
use super::partitions::{Partition, is_partition, partitions_of};
use crate::error::{Error, Result};
use crate::system::interrupt;

/// The folders that mark a table format, in which obsolete files stay beside the current ones.
const TABLE_MARKERS: [(&str, &str); 3] = [
    ("_delta_log", "a Delta table"),
    (".hoodie", "a Hudi table"),
    ("_spark_metadata", "the output of Spark's streaming"),
];

pub(super) struct FoundFile {
    pub(super) source: FileSource,
    pub(super) partitions: Vec<Partition>,
    /// Whether the file was found in a folder or by a glob, and not named itself.
    pub(super) is_searched: bool,
}

/// Returns the files of each source in turn. Unless `is_list`, there is one source, which was not
/// given in a list.
pub(super) fn search(
    sources: Vec<FileSource>,
    is_list: bool,
    has_partitions: bool,
) -> Result<Vec<FoundFile>> {
    let mut found = Vec::new();
    for source in sources {
        let FileSource::Path(path) = &source else {
            found.push(FoundFile { source, partitions: Vec::new(), is_searched: false });
            continue;
        };
        let is_glob = is_glob(path);
        for (file, depth) in files_of(path, is_glob)? {
            let partitions = if has_partitions {
                partitions_of(&file, depth, is_list || is_glob)
            } else {
                Ok(Vec::new())
            };
            let partitions = partitions.map_err(|problem| problem.into_error(&file))?;
            let is_searched = file != *path;
            found.push(FoundFile { source: FileSource::Path(file), partitions, is_searched });
        }
    }
    Ok(found)
}

fn has_wildcard(text: &OsStr) -> bool {
    text.as_encoded_bytes().iter().any(|byte| b"*?[".contains(byte))
}

fn exists(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok()
}

fn is_glob(path: &Path) -> bool {
    has_wildcard(path.as_os_str()) && !exists(path)
}

/// Returns the files in sorted order, each with the number of folders between it and the one that
/// was searched.
fn files_of(path: &Path, is_glob: bool) -> Result<BTreeMap<PathBuf, usize>> {
    let mut search = FileSearch::default();
    let reason_if_empty = if path.to_string_lossy().contains("://") && !exists(path) {
        "it is a URL, and only local paths are opened; pass its bytes, or a reader of its batches"
    } else if is_glob {
        let parts: Vec<&OsStr> = path.iter().collect();
        search.expand(Path::new(""), &parts, path)?;
        "no file matches it"
    } else if path.is_dir() {
        refuse_inside_table(path)?;
        search.walk(path, 0)?;
        "the folder has no files, but for any whose names begin with `_` or `.`"
    } else {
        return Ok([(path.into(), 0)].into());
    };
    if search.files.is_empty() {
        return Err(Problem::Missing(reason_if_empty.into()).into_error(path));
    }
    Ok(search.files)
}

#[derive(Default)]
struct FileSearch {
    files: BTreeMap<PathBuf, usize>,
    /// The real paths of the folders that are being searched. A link to one of them leads in a circle.
    ancestors: Vec<PathBuf>,
}

impl FileSearch {
    /// Adds all that the folder holds, at any depth.
    fn walk(&mut self, folder: &Path, depth: usize) -> Result<()> {
        self.inside(folder, |search| {
            refuse_table(folder)?;
            for entry in entries(folder)?.iter().filter(|entry| !entry.is_hidden()) {
                match entry.kind {
                    EntryKind::Folder => search.walk(&entry.path, depth + 1)?,
                    _ => search.add(entry, depth)?,
                }
            }
            Ok(())
        })
    }

    /// Adds what these parts of a glob match below `base`.
    fn expand(&mut self, base: &Path, parts: &[&OsStr], glob: &Path) -> Result<()> {
        let Some((&part, rest)) = parts.split_first() else {
            refuse_inside_table(base)?;
            return self.walk(base, 0);
        };
        let literal = base.join(part);
        if exists(&literal) {
            return self.matched(&FolderEntry::at(literal), rest, glob);
        }
        if !has_wildcard(part) {
            return Ok(());
        }
        refuse_inside_table(base)?;
        if part == "**" {
            return self.expand_at_any_depth(base, rest, glob);
        }
        let pattern = Pattern::new(&part.to_string_lossy()).map_err(|error| {
            let reason = format!("there is no such file, and it is no glob either: {}", error.msg);
            Problem::Missing(reason).into_error(glob)
        })?;
        for entry in entries(base)? {
            // As in a shell, a pattern that spells out the first character asks for such names.
            let name = entry.name().to_string_lossy();
            let is_asked_for = pattern.as_str().chars().next() == name.chars().next();
            if (is_asked_for || !entry.is_hidden()) && pattern.matches(&name) {
                self.matched(&entry, rest, glob)?;
            }
        }
        Ok(())
    }

    fn expand_at_any_depth(&mut self, base: &Path, rest: &[&OsStr], glob: &Path) -> Result<()> {
        self.expand(base, rest, glob)?;
        if rest.is_empty() {
            return Ok(());
        }
        self.inside(base, |search| {
            refuse_table(base)?;
            for entry in entries(base)? {
                if entry.kind == EntryKind::Folder && !entry.is_hidden() {
                    search.expand_at_any_depth(&entry.path, rest, glob)?;
                }
            }
            Ok(())
        })
    }

    fn matched(&mut self, entry: &FolderEntry, rest: &[&OsStr], glob: &Path) -> Result<()> {
        match entry.kind {
            EntryKind::Folder => self.expand(&entry.path, rest, glob),
            _ if rest.is_empty() => self.add(entry, 0),
            _ => Ok(()),
        }
    }

    fn add(&mut self, entry: &FolderEntry, depth: usize) -> Result<()> {
        // Opening a pipe would wait for a writer.
        if entry.kind == EntryKind::Special {
            let reason = "it is a pipe, a socket or a device, and was found among files".into();
            return Err(Problem::Unsupported(reason).into_error(&entry.path));
        }
        self.files.entry(entry.path.clone()).or_insert(depth);
        Ok(())
    }

    /// Runs `work` with the folder among the ancestors, and refuses a folder that is there already.
    fn inside(&mut self, folder: &Path, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let real = fs::canonicalize(or_current(folder)).map_err(unreadable(folder))?;
        if self.ancestors.contains(&real) {
            let reason = "it links to a folder that holds it".into();
            return Err(Problem::Unsupported(reason).into_error(folder));
        }
        self.ancestors.push(real);
        work(self)?;
        self.ancestors.pop();
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum EntryKind {
    Folder,
    /// This includes a link that leads nowhere, which fails by name when it is opened.
    File,
    Special,
}

struct FolderEntry {
    path: PathBuf,
    kind: EntryKind,
}

impl FolderEntry {
    /// Looks at what a path names, following links.
    fn at(path: PathBuf) -> Self {
        let kind = match fs::metadata(&path) {
            Ok(metadata) if metadata.is_dir() => EntryKind::Folder,
            Ok(metadata) if !metadata.is_file() => EntryKind::Special,
            _ => EntryKind::File,
        };
        Self { path, kind }
    }

    fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    /// Returns whether the name is of the kind that writers give to markers, checksums and drafts.
    fn is_hidden(&self) -> bool {
        let name = self.name().as_encoded_bytes();
        match self.kind {
            EntryKind::Folder if is_partition(self.name()) => false,
            // Hadoop marks each folder of an object store with an empty file.
            _ => name.starts_with(b"_") || name.starts_with(b".") || name.ends_with(b"_$folder$"),
        }
    }
}

fn entries(folder: &Path) -> Result<Vec<FolderEntry>> {
    interrupt::check()?;
    let entry = |listed: io::Result<fs::DirEntry>| {
        let listed = listed?;
        let path = folder.join(listed.file_name());
        // The listing tells most kinds, which saves a call for each file.
        Ok(if listed.file_type()?.is_file() {
            FolderEntry { path, kind: EntryKind::File }
        } else {
            FolderEntry::at(path)
        })
    };
    let listing = fs::read_dir(or_current(folder));
    listing.and_then(|listing| listing.map(entry).collect()).map_err(unreadable(folder))
}

/// Returns `.` for the empty path. A relative glob starts from the empty path, so that its matches
/// are spelled as the glob is.
fn or_current(folder: &Path) -> &Path {
    if folder.as_os_str().is_empty() { Path::new(".") } else { folder }
}

fn unreadable(folder: &Path) -> impl Fn(io::Error) -> Error {
    |error| Problem::Io(error).into_error(or_current(folder))
}

/// Refuses a table's folder, its partitions, and Iceberg's data folder.
fn refuse_inside_table(folder: &Path) -> Result<()> {
    refuse_table(folder)?;
    let real = fs::canonicalize(or_current(folder)).map_err(unreadable(folder))?;
    let is_inner =
        |folder: &&Path| folder.file_name().is_some_and(|it| is_partition(it) || it == "data");
    for parent in real.ancestors().take_while(is_inner).filter_map(Path::parent) {
        refuse_table(parent)?;
    }
    Ok(())
}

fn refuse_table(folder: &Path) -> Result<()> {
    let marked = TABLE_MARKERS.iter().find(|(mark, _)| folder.join(mark).is_dir());
    let table = match marked {
        Some((_, table)) => table,
        None if is_iceberg(folder) => "an Iceberg table",
        None => return Ok(()),
    };
    let reason = format!(
        "it is {table}, which keeps files that no longer count; pass its own library's reader, or \
         that library's list of its files"
    );
    Err(Problem::Unsupported(reason).into_error(or_current(folder)))
}

fn is_iceberg(folder: &Path) -> bool {
    let mut listing = fs::read_dir(folder.join("metadata")).into_iter().flatten().flatten();
    listing.any(|entry| entry.file_name().to_string_lossy().contains(".metadata.json"))
}
