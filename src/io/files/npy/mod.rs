//! NumPy's `.npy`, which is a header and one array, and `.npz`, which is a ZIP archive of those.

mod archive;
mod fortran;
mod header;
mod inflate;
mod spool;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use rawzip::{RangeReader, ReaderAt};

pub(super) use self::archive::open_archive;
use self::fortran::Fortran;
use self::header::ArrayHeader;
use self::inflate::{Deflated, SharedInflater};
use self::spool::Spool;
use super::array::{ArrayInfo, FileArray, Members, ReadTask};
use super::element::Element;
use super::group::ArrayGroup;
use super::input::{ContiguousValues, InputFile};
use super::{FileResult, Problem};
use crate::io::chunk::{ChunkColumn, PlainLayout, Stored, ValueReader};

/// The name of the one column of an array without fields.
const COLUMN: &str = "values";

pub(super) fn open(input: &Arc<InputFile>) -> FileResult<ArrayGroup<Npy>> {
    ArrayGroup::of_one(input, Npy::of_bytes(input, 0..input.len, COLUMN)?)
}

pub(super) struct Npy {
    input: Arc<InputFile>,
    info: ArrayInfo,
    is_fortran: bool,
    /// Where the values start in their storage.
    start: usize,
    storage: NpyStorage,
}

enum NpyStorage {
    File,
    /// A compressed array in C order is inflated as its rows are read.
    Inflated(SharedInflater),
    /// Each row of a compressed array in Fortran order is spread over the whole array, so that is
    /// first inflated whole.
    Spool(Deflated),
}

impl Npy {
    fn of_bytes(input: &Arc<InputFile>, bytes: Range<usize>, name: &str) -> FileResult<Self> {
        let ArrayHeader { info, is_fortran, len } =
            ArrayHeader::read(reader_of(input, &bytes), bytes.len(), name)?;
        Ok(Self {
            input: input.clone(),
            info,
            is_fortran,
            start: bytes.start + len,
            storage: NpyStorage::File,
        })
    }

    fn of_deflated(deflated: Deflated, name: &str) -> FileResult<Self> {
        let ArrayHeader { info, is_fortran, len } =
            ArrayHeader::read(deflated.decoder(), deflated.len, name)?;
        let input = deflated.input.clone();
        let storage = if is_fortran {
            NpyStorage::Spool(deflated)
        } else {
            NpyStorage::Inflated(SharedInflater::new(deflated))
        };
        Ok(Self { input, info, is_fortran, start: len, storage })
    }

    fn in_file(&self, is_swapped: bool) -> Arc<dyn ValueReader> {
        self.in_c_order(Arc::new(ContiguousValues {
            input: self.input.clone(),
            start: self.start,
            width: self.info.element_bytes,
            is_swapped,
        }))
    }

    fn in_c_order(&self, stored: Arc<dyn ValueReader>) -> Arc<dyn ValueReader> {
        if !self.is_fortran {
            return stored;
        }
        let info = &self.info;
        let row_shape = info.row_shape().to_vec();
        Arc::new(Fortran { stored, width: info.element_bytes, rows: info.rows(), row_shape })
    }

    fn decode(
        &self,
        flat: &dyn ValueReader,
        members: &Members,
        rows: Range<usize>,
    ) -> FileResult<Vec<ChunkColumn>> {
        let each = self.info.row_elements();
        let mut bytes = vec![0; rows.len() * (each * self.info.element_bytes)];
        flat.read(rows.start * each, &mut bytes).map_err(Problem::Named)?;
        self.info.decode(members, &bytes, rows.len())
    }
}

impl FileArray for Npy {
    type Shared = Spool;

    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn check(&self, member: usize) -> FileResult<()> {
        self.info.check(member)
    }

    fn is_stored(&self) -> bool {
        matches!(self.storage, NpyStorage::File)
            && matches!(self.info.plain_element(), Some(Element::Number { .. }))
    }

    fn read(self: Arc<Self>, spool: Arc<Spool>, members: Members, rows: Range<usize>) -> ReadTask {
        if self.is_stored()
            && let Some(&Element::Number { is_swapped, .. }) = self.info.plain_element()
            && let Some(plain) = PlainLayout::of(members[0].1.data_type())
        {
            let flat = self.in_file(is_swapped);
            let stored = Stored { flat, plain, first_row: rows.start, nulls: None };
            return Box::new(|| Ok(vec![ChunkColumn::Stored(stored)]));
        }
        let width = self.info.element_bytes;
        match &self.storage {
            NpyStorage::File => {
                Box::new(move || self.decode(&*self.in_file(false), &members, rows))
            }
            NpyStorage::Inflated(stream) => {
                let offset = |row| self.start + row * (self.info.row_elements() * width);
                let request = stream.request(offset(rows.start)..offset(rows.end));
                Box::new(move || self.info.decode(&members, &request.bytes()?, rows.len()))
            }
            NpyStorage::Spool(deflated) => {
                let deflated = deflated.clone();
                Box::new(move || {
                    let values = spool.values_of(&deflated, self.start, width)?;
                    self.decode(&*self.in_c_order(values), &members, rows)
                })
            }
        }
    }
}

fn reader_of(input: &Arc<InputFile>, bytes: &Range<usize>) -> RangeReader<Arc<InputFile>> {
    RangeReader::new(input.clone(), bytes.start as u64..bytes.end as u64)
}

impl ReaderAt for InputFile {
    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize> {
        let offset = self.len.min(offset as usize);
        let len = out.len().min(self.len - offset);
        self.read_into(offset, &mut out[..len]).map(|()| len)
    }
}

/// Classifies a read's error. A decompressor reports damaged data as an I/O error.
fn problem_of(error: io::Error) -> Problem {
    match error.kind() {
        io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => Problem::corrupt(error),
        _ => Problem::Io(error),
    }
}
