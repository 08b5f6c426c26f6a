//! The chosen block of one HDF5 dataset.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_buffer::Buffer;
use rust_hdf5::{Complex64, FillTime, FillValue, H5Dataset, H5Type, StorageLayout};

use super::chunks::{ChunkLayout, Hyperslab};
use super::packing::CfPacking;
use super::raw::{self, RawReaders};
use super::types::element_of;
use super::{conventions, text};
use crate::error::Result;
use crate::io::chunk::{ChunkColumn, PlainLayout, Stored, ValueReader, aligned_buffer};
use crate::io::files::array::{ArrayInfo, Chunking, FileArray, Members, ReadTask};
use crate::io::files::element::{Element, strings};
use crate::io::files::input::InputFile;
use crate::io::files::{FileResult, Problem};

pub(in crate::io::files) struct Hdf5Array {
    input: Arc<InputFile>,
    h5: H5Dataset,
    path: String,
    /// The shape here is that of the block, not of the whole dataset.
    info: ArrayInfo,
    /// The index on each axis at which the block starts.
    starts: Vec<usize>,
    chunks: Option<ChunkLayout>,
    packing: Option<CfPacking>,
    /// Whether a read leaves its buffer as it was where the file has no values.
    may_skip_values: bool,
}

impl Hdf5Array {
    pub(super) fn open(
        input: &Arc<InputFile>,
        h5: H5Dataset,
        path: &str,
        block: &[Range<usize>],
    ) -> FileResult<Self> {
        conventions::check_dataset(&h5, path)?;
        let whole = if h5.is_null() { vec![0] } else { h5.shape()? };
        if block.len() > whole.len() {
            let count = block.len();
            let dimensions = whole.len();
            return Err(Problem::Mismatch(format!(
                "{path} has {dimensions} dimension(s), and the block {count}"
            )));
        }
        let cut = |(axis, len): (usize, usize)| match block.get(axis) {
            Some(range) => (range.start.min(len), range.end.min(len) - range.start.min(len)),
            None => (0, len),
        };
        let (starts, shape) = whole.iter().map(|&len| len as usize).enumerate().map(cut).unzip();
        let mut element = element_of(&h5.datatype()?);
        let element_bytes = h5.element_size();
        let mut packing = None;
        if let Element::Number { data_type, .. } = &mut element {
            packing = CfPacking::of(&h5, data_type)?;
            if let Some(packing) = &packing {
                data_type.clone_from(packing.data_type());
            }
        }
        let info = ArrayInfo::new(conventions::column_name(path), shape, element, element_bytes)?;
        let is_masked = packing.as_ref().is_some_and(CfPacking::has_missing_values);
        Ok(Self {
            input: input.clone(),
            path: path.into(),
            info: ArrayInfo { is_masked, time_units: conventions::time_units(&h5), ..info },
            starts,
            chunks: h5.chunk_dims().map(|shape| ChunkLayout::new(shape, element_bytes)),
            packing,
            may_skip_values: h5.fill_time()? == FillTime::Never
                || h5.fill_value()? == FillValue::Undefined,
            h5,
        })
    }

    fn is_plain_numbers(&self) -> bool {
        self.packing.is_none() && matches!(self.info.plain_element(), Some(Element::Number { .. }))
    }

    fn decode(
        self: Arc<Self>,
        raw: &RawReaders,
        members: &Members,
        rows: Range<usize>,
    ) -> FileResult<Vec<ChunkColumn>> {
        let info = &self.info;
        let field = &members[0].1;
        if let Some(plain) = PlainLayout::of(field.data_type()).filter(|_| self.is_plain_numbers())
        {
            let stored = ChunkColumn::Stored(Stored {
                flat: self.clone(),
                plain,
                first_row: rows.start,
                nulls: None,
            });
            if self.is_stored() {
                return Ok(vec![stored]);
            }
            let array = stored.to_array(field.data_type(), rows.len()).map_err(Problem::Named)?;
            return Ok(vec![ChunkColumn::Decoded(array)]);
        }
        let bytes = self.read_rows(raw, rows.clone())?;
        let columns = match (&self.packing, info.plain_element()) {
            (Some(packing), _) => {
                vec![info.column_of(packing.unpack(&bytes)?, field, rows.len())?]
            }
            (None, Some(Element::VariableText)) => {
                let texts = self.read_text(&self.slab(&[rows.start], rows.len()), &bytes)?;
                vec![info.column_of(texts, field, rows.len())?]
            }
            (None, _) => info.decode(members, &bytes, rows.len())?,
        };
        self.input.check_not_written().map(|()| columns)
    }

    /// Reads the bytes of some rows' elements. Plain numbers come in the host's byte order, and
    /// anything else as it is in the file.
    fn read_rows(&self, raw: &RawReaders, rows: Range<usize>) -> FileResult<Buffer> {
        let each = self.info.row_elements();
        let width = self.info.element_bytes;
        let first = rows.start * each;
        aligned_buffer(rows.len() * (each * width), |out| {
            match (self.info.plain_element(), width) {
                (Some(Element::Number { .. } | Element::Boolean), _) => {
                    self.read_numbers(first, out)
                }
                // Reading the references to strings as any type of their size needs no raw reader.
                (Some(Element::VariableText), 16) => self.read_as::<Complex64>(first, out),
                _ => self.read_slab(&self.slab(&[rows.start], rows.len()), out, |part, out| {
                    out.copy_from_slice(&self.read_raw(raw, part)?);
                    Ok(())
                }),
            }
        })
    }

    fn read_raw(&self, raw: &RawReaders, slab: &Hyperslab) -> FileResult<Vec<u8>> {
        if slab.len() as u64 == self.h5.total_elements()? {
            return Ok(self.h5.read_raw_bytes()?);
        }
        if let Some(chunks) = &self.chunks {
            raw::check_chunks(&self.h5, chunks, slab)?;
        }
        raw::check_attributes(&self.h5)?;
        raw.read(&self.input, &self.path, slab)
    }

    fn read_text(&self, slab: &Hyperslab, references: &[u8]) -> FileResult<ArrayRef> {
        text::check_size(&self.h5, slab, references)?;
        let mut texts = vec![String::new(); slab.len()];
        self.read_slab(slab, &mut texts, |part, out| {
            out.swap_with_slice(&mut text::read(&self.h5, part)?);
            Ok(())
        })?;
        strings(texts.into_iter().map(Ok))
    }

    fn read_numbers(&self, first: usize, out: &mut [u8]) -> FileResult<()> {
        match self.info.element_bytes {
            1 => self.read_as::<u8>(first, out),
            2 => self.read_as::<u16>(first, out),
            4 => self.read_as::<u32>(first, out),
            _ => self.read_as::<u64>(first, out),
        }
    }

    /// Covers a range of values with the largest slabs that fit, of which there are fewer than two
    /// for each axis.
    fn read_as<T: H5Type + Default>(&self, mut first: usize, out: &mut [u8]) -> FileResult<()> {
        if out.is_empty() {
            return Ok(());
        }
        // SAFETY: `H5Type` promises that any bytes are a `T`, and the callers' types have no padding.
        let ([], mut out, []) = (unsafe { out.align_to_mut::<T>() }) else {
            unreachable!("slots and buffers are aligned, and hold whole values")
        };
        let shape = &self.info.shape;
        if shape.is_empty() {
            return Ok(self.h5.read_raw_into(out)?);
        }
        let steps: Vec<usize> =
            (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        while !out.is_empty() {
            let fits = |&step: &usize| first.is_multiple_of(step) && step <= out.len();
            let axis = steps.iter().position(fits).expect("the last step is one");
            let at: Vec<usize> = (0..=axis).map(|axis| first / steps[axis] % shape[axis]).collect();
            let len = (out.len() / steps[axis]).min(shape[axis] - at[axis]);
            let values = out.split_off_mut(..len * steps[axis]).expect("it fits");
            self.read_slab(&self.slab(&at, len), values, |part, out| {
                Ok(self.h5.read_slice_into(out, &part.starts, &part.counts)?)
            })?;
            first += values.len();
        }
        Ok(())
    }

    fn read_slab<T: Clone + Default>(
        &self,
        slab: &Hyperslab,
        out: &mut [T],
        read: impl Fn(&Hyperslab, &mut [T]) -> FileResult<()>,
    ) -> FileResult<()> {
        match &self.chunks {
            _ if out.is_empty() => Ok(()),
            Some(chunks) => chunks.read_in_parts(slab, out, &read),
            None => read(slab, out),
        }
    }

    /// Returns the hyperslab that starts at `at`. It has one index on each axis of `at` but the
    /// last, `len` on that one, and all of each later axis.
    fn slab(&self, at: &[usize], len: usize) -> Hyperslab {
        let axis = |axis: usize| match at.get(axis) {
            Some(index) => (self.starts[axis] + index, if axis + 1 == at.len() { len } else { 1 }),
            None => (self.starts[axis], self.info.shape[axis]),
        };
        let axes = (0..self.starts.len()).map(axis);
        let (starts, counts) = axes.map(|(start, count)| (start as u64, count as u64)).unzip();
        Hyperslab { starts, counts }
    }
}

impl FileArray for Hdf5Array {
    type Shared = RawReaders;

    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn check(&self, member: usize) -> FileResult<()> {
        // Virtual and external storage could name any file's bytes as values.
        if self.h5.storage_layout()? == StorageLayout::Virtual
            || !self.h5.external_files()?.is_empty()
        {
            let path = &self.path;
            return Err(Problem::Unsupported(format!("{path} lies in other files; load those")));
        }
        if let Some(chunks) = &self.chunks {
            chunks.check(&self.h5.filters()?, &self.path)?;
        }
        // Values that were never written take no room in the file, so its length bounds nothing.
        InputFile::check_size(self.info.row_bytes())?;
        match self.info.plain_element() {
            Some(Element::Number { .. } | Element::VariableText) => Ok(()),
            _ => self.info.check(member),
        }
    }

    fn is_stored(&self) -> bool {
        self.is_plain_numbers() && self.chunks.is_none()
    }

    fn chunking(&self) -> Option<Chunking> {
        let chunks = self.chunks.as_ref()?;
        let rows = *chunks.shape.first()? as usize;
        Some(Chunking { rows, skipped_rows: self.starts.first()? % rows, bytes: chunks.bytes })
    }

    fn read(
        self: Arc<Self>,
        raw: Arc<RawReaders>,
        members: Members,
        rows: Range<usize>,
    ) -> ReadTask {
        Box::new(move || self.decode(&raw, &members, rows))
    }
}

impl ValueReader for Hdf5Array {
    fn read(&self, first: usize, out: &mut [u8]) -> Result<()> {
        if self.may_skip_values {
            out.fill(0);
        }
        self.input.guard(|| {
            let read = self.read_numbers(first, out);
            self.input.check_not_written().and(read)
        })
    }
}
