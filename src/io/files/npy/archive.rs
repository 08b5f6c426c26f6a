//! An `.npz`: a ZIP archive with an `.npy` for each array.

use std::collections::HashMap;
use std::sync::Arc;

use rawzip::{
    CompressionMethod, ErrorKind, MAX_CENTRAL_DIRECTORY_RECORD_SIZE, ZipArchive,
    ZipArchiveEntryWayfinder, ZipLocator,
};

use super::inflate::Deflated;
use super::{Npy, problem_of};
use crate::io::files::group::{ArrayGroup, no_column};
use crate::io::files::input::InputFile;
use crate::io::files::problem::list;
use crate::io::files::{FileResult, Problem};
use crate::io::loader::ScanOptions;

/// Deflate spends at least two bits on a match, which has at most 258 bytes.
const MAX_DEFLATE_RATIO: usize = 1032;

/// Other kinds of ZIP archive, by how the name of one of their entries ends.
const FOREIGN_ENTRIES: [(&str, &str); 6] = [
    ("xl/workbook.xml", "an Excel workbook"),
    ("[Content_Types].xml", "an Office document"),
    ("META-INF/manifest.xml", "an OpenDocument spreadsheet or text"),
    ("data.pkl", "a PyTorch checkpoint"),
    ("model.weights.h5", "a Keras model"),
    ("", "a ZIP archive without NumPy arrays; unpack it first"),
];

/// The arrays that `scipy.sparse.save_npz` writes for a matrix of any format.
const SPARSE_ARRAYS: [&str; 3] = ["format", "shape", "data"];

pub(in crate::io::files) fn open_archive(
    input: &Arc<InputFile>,
    scan: &ScanOptions,
) -> FileResult<ArrayGroup<Npy>> {
    let archive = Archive::open(input)?;
    archive.check_has_arrays()?;
    match scan.dataset.as_deref().filter(|&name| name != "/") {
        Some(name) => ArrayGroup::of_one(input, archive.array(archive.find(name)?)?),
        None if scan.columns.is_none() && archive.is_sparse_matrix() => {
            let reason = "it is a sparse matrix; read it with `scipy.sparse.load_npz`";
            Err(Problem::Unsupported(reason.into()))
        }
        None => ArrayGroup::of_entries(input, &archive.names, scan.columns.as_deref(), |name| {
            archive.array(name).map(Some)
        }),
    }
}

struct Archive {
    zip: ZipArchive<Arc<InputFile>>,
    /// The entries' names in the archive's order, without `.npy`.
    names: Vec<String>,
    entries: HashMap<String, ArchiveEntry>,
}

struct ArchiveEntry {
    is_array: bool,
    is_encrypted: bool,
    method: CompressionMethod,
    crc: u32,
    wayfinder: ZipArchiveEntryWayfinder,
}

impl Archive {
    fn open(input: &Arc<InputFile>) -> FileResult<Self> {
        let mut buffer = vec![0; MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
        let zip = ZipLocator::new().locate_in_reader(input.clone(), &mut buffer, input.len as u64);
        let zip = zip.map_err(|(_, error)| error)?;
        let mut names = Vec::new();
        let mut entries = HashMap::new();
        let mut records = zip.entries(&mut buffer);
        let mut count = 0_u64;
        let mut bytes = 0_u64;
        while let Some(record) = records.next_entry()? {
            count += 1;
            bytes = bytes.saturating_add(record.compressed_size_hint());
            if record.is_dir() {
                continue;
            }
            let path = String::from_utf8_lossy(record.file_path().as_bytes());
            let name = path.strip_suffix(".npy");
            let entry = ArchiveEntry {
                is_array: name.is_some(),
                is_encrypted: record.flags().is_encrypted(),
                method: record.compression_method(),
                crc: record.crc32(),
                wayfinder: record.wayfinder(),
            };
            // Of two entries with one name, NumPy reads the later.
            let name = name.unwrap_or(&path);
            if entries.insert(name.to_owned(), entry).is_none() {
                names.push(name.to_owned());
            }
        }
        if count != zip.entries_hint() {
            let claimed = zip.entries_hint();
            return Err(Problem::corrupt(format!("it lists {count} of its {claimed} entries")));
        }
        // Entries that share their bytes would let a small file cost any amount of work.
        if bytes > input.len as u64 {
            return Err(Problem::corrupt("its entries claim more bytes than it has"));
        }
        Ok(Self { zip, names, entries })
    }

    fn check_has_arrays(&self) -> FileResult<()> {
        if self.entries.values().any(|entry| entry.is_array) {
            return Ok(());
        }
        let has = |end: &str| self.names.iter().any(|name| name.ends_with(end));
        Err(Problem::Foreign(FOREIGN_ENTRIES.iter().find(|(end, _)| has(end)).map(|it| it.1)))
    }

    /// Returns whether SciPy wrote the archive. A table may have columns of the same names, but its
    /// `format` is not a scalar.
    fn is_sparse_matrix(&self) -> bool {
        let is_scalar = |array: Npy| array.info.shape.is_empty();
        SPARSE_ARRAYS.iter().all(|&name| self.entries.contains_key(name))
            && self.array("format").is_ok_and(is_scalar)
    }

    /// Finds an array by its own name, by a path like an HDF5 dataset's, or by its entry's name.
    fn find<'a>(&self, name: &'a str) -> FileResult<&'a str> {
        let relative = name.trim_start_matches('/');
        let spellings = [name, relative, relative.trim_end_matches(".npy")];
        spellings.into_iter().find(|&it| self.entries.contains_key(it)).ok_or_else(|| {
            let names = list(self.names.iter().map(|name| format!("{name:?}")));
            Problem::Mismatch(format!("it has no array {name:?}; choose one of {names}"))
        })
    }

    fn array(&self, name: &str) -> FileResult<Npy> {
        let entry = &self.entries[name];
        if !entry.is_array {
            return Err(no_column(&format!("{name:?}"), "is no NumPy array"));
        }
        let within = |detail| format!("its array {name:?}: {detail}");
        self.read_header(name, entry).map_err(|problem| match problem {
            Problem::CutOff(detail) | Problem::Corrupt(detail) => Problem::corrupt(within(detail)),
            Problem::Unsupported(detail) => Problem::Unsupported(within(detail)),
            other => other,
        })
    }

    fn read_header(&self, name: &str, entry: &ArchiveEntry) -> FileResult<Npy> {
        if entry.is_encrypted {
            return Err(Problem::Unsupported("it is encrypted".into()));
        }
        let input = self.zip.get_ref();
        let (start, end) = self.zip.get_entry(entry.wayfinder)?.compressed_data_range();
        let bytes = start as usize..end as usize;
        let len = entry.wayfinder.uncompressed_size_hint() as usize;
        let wrong_size = || Problem::corrupt(format!("the bytes {bytes:?} cannot hold its {len}"));
        match entry.method {
            _ if bytes.end > input.len => Err(wrong_size()),
            CompressionMethod::STORE if len != bytes.len() => Err(wrong_size()),
            CompressionMethod::STORE => Npy::of_bytes(input, bytes, name),
            CompressionMethod::DEFLATE if len / MAX_DEFLATE_RATIO > bytes.len() => {
                Err(wrong_size())
            }
            CompressionMethod::DEFLATE => Npy::of_deflated(
                Deflated { input: input.clone(), bytes, len, crc: entry.crc },
                name,
            ),
            other => Err(Problem::Unsupported(format!("it is compressed with {other}"))),
        }
    }
}

impl From<rawzip::Error> for Problem {
    fn from(error: rawzip::Error) -> Self {
        match error.into_kind() {
            ErrorKind::IO(error) => problem_of(error),
            ErrorKind::MissingEndOfCentralDirectory | ErrorKind::Eof => Self::CutOff(
                "it is a ZIP archive, and the directory at its end is not whole".into(),
            ),
            other => Self::corrupt(other),
        }
    }
}
