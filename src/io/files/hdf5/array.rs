//! The chosen block of one HDF5 dataset.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_schema::Field;
use parking_lot::Mutex;
use rust_hdf5::format::messages::filter::{
    FILTER_DEFLATE, FILTER_FLETCHER32, FILTER_LZF, FILTER_NBIT, FILTER_SCALEOFFSET, FILTER_SHUFFLE,
};
use rust_hdf5::swmr::SwmrFileReader;
use rust_hdf5::{FileLocking, FillTime, FillValue, H5Dataset, H5Type, StorageLayout};

use super::types::element_of;
use crate::error::Result;
use crate::io::chunk::{Flat, Plain, Stored, Values};
use crate::io::files::element::{Element, Member, Places, product, strings, tensor_of};
use crate::io::files::input::Input;
use crate::io::files::{Outcome, Problem};

const KNOWN_FILTERS: [u16; 6] = [
    FILTER_DEFLATE,
    FILTER_SHUFFLE,
    FILTER_FLETCHER32,
    FILTER_NBIT,
    FILTER_SCALEOFFSET,
    FILTER_LZF,
];

pub(super) struct Array {
    input: Arc<Input>,
    dataset: H5Dataset,
    path: String,
    /// Where the block starts, and its shape. A scalar has neither.
    starts: Vec<usize>,
    shape: Vec<usize>,
    pub(super) rows: usize,
    pub(super) members: Vec<Member>,
    pub(super) is_record: bool,
    element_bytes: usize,
    /// Whether a read leaves its buffer as it was where the file has no values.
    may_skip_values: bool,
    /// The rows and the bytes of one chunk.
    chunk: Option<(usize, usize)>,
    /// The crate reads a block of elements of any size only through one of these, which takes one
    /// thread at a time.
    raw_readers: Mutex<Vec<SwmrFileReader>>,
}

impl Array {
    pub(super) fn open(
        input: &Arc<Input>,
        dataset: H5Dataset,
        path: &str,
        block: &[Range<usize>],
    ) -> Outcome<Self> {
        let whole: Vec<usize> = dataset.shape()?.into_iter().map(|len| len as usize).collect();
        if block.len() > whole.len() {
            let (count, dimensions) = (block.len(), whole.len());
            return Err(Problem::Mismatch(format!(
                "{path} has {dimensions} dimension(s), and the block {count}"
            )));
        }
        let cut = |(axis, &len): (usize, &usize)| match block.get(axis) {
            Some(range) => (range.start.min(len), range.end.min(len) - range.start.min(len)),
            None => (0, len),
        };
        let (starts, shape): (Vec<_>, Vec<_>) = whole.iter().enumerate().map(cut).unzip();
        let (element, element_bytes) = (element_of(&dataset.datatype()?), dataset.element_size());
        product(&[product(&shape)?, element_bytes])?;
        let chunk = dataset.chunk_dims().map(|dims| {
            let bytes =
                dims.iter().fold(element_bytes, |all, &len| all.saturating_mul(len as usize));
            (dims.first().map_or(1, |&rows| rows.max(1) as usize), bytes)
        });
        Ok(Self {
            input: input.clone(),
            path: path.into(),
            rows: shape.first().copied().unwrap_or(usize::from(!dataset.is_null())),
            is_record: matches!(element, Element::Record(_)),
            members: element.into_columns(path.rsplit('/').next().unwrap_or(path)),
            may_skip_values: dataset.fill_time()? == FillTime::Never
                || dataset.fill_value()? == FillValue::Undefined,
            dataset,
            starts,
            shape,
            element_bytes,
            chunk,
            raw_readers: Mutex::default(),
        })
    }

    pub(super) fn row_shape(&self) -> &[usize] {
        self.shape.get(1..).unwrap_or_default()
    }

    pub(super) fn row_bytes(&self) -> usize {
        // A string's text lies beyond its element.
        let bytes = if self.is_text() { 256 } else { self.element_bytes };
        self.row_shape().iter().fold(bytes, |all, &len| all.saturating_mul(len))
    }

    /// The rows of a chunk, and how far into one the block starts.
    pub(super) fn chunk_rows(&self) -> Option<(usize, usize)> {
        self.chunk.map(|(rows, _)| (rows, self.starts.first().map_or(0, |start| start % rows)))
    }

    pub(super) fn chunk_bytes(&self) -> usize {
        self.chunk.map_or(0, |(_, bytes)| bytes)
    }

    fn is_text(&self) -> bool {
        !self.is_record && matches!(self.members[0].element, Element::VariableText)
    }

    fn is_numbers(&self) -> bool {
        !self.is_record && matches!(self.members[0].element, Element::Number { .. })
    }

    pub(super) fn is_stored(&self) -> bool {
        self.is_numbers() && self.chunk.is_none()
    }

    pub(super) fn check(&self, member: usize) -> Outcome<()> {
        let (path, unsupported) = (&self.path, |what: String| Err(Problem::Unsupported(what)));
        // Those could name any file's bytes as their values.
        if self.dataset.storage_layout()? == StorageLayout::Virtual
            || !self.dataset.external_files()?.is_empty()
        {
            return unsupported(format!("{path} lies in other files; load those"));
        }
        if let Some(filter) =
            self.dataset.filters()?.iter().find(|it| !KNOWN_FILTERS.contains(&it.id))
        {
            let name = filter.name.as_deref().unwrap_or("unknown");
            return unsupported(format!(
                "{path} needs the filter {} ({name:.40}); write it with gzip or LZF",
                filter.id
            ));
        }
        Input::check_size(self.chunk_bytes())?;
        let Member { name, offset, element } = &self.members[member];
        if self.is_text() {
            Ok(())
        } else {
            element.check(name, self.element_bytes.saturating_sub(*offset))
        }
    }

    /// Some members of some rows, each with its field.
    pub(super) fn read(
        self: &Arc<Self>,
        members: &[(usize, Arc<Field>)],
        rows: Range<usize>,
    ) -> Outcome<Vec<Values>> {
        if self.is_numbers()
            && let Some(plain) = Plain::of(members[0].1.data_type())
        {
            let stored = Values::Stored(Stored {
                flat: self.clone(),
                plain,
                first_row: rows.start,
                nulls: None,
            });
            if self.is_stored() {
                return Ok(vec![stored]);
            }
            let array =
                stored.to_array(members[0].1.data_type(), rows.len()).map_err(Problem::Named)?;
            return Ok(vec![Values::Decoded(array)]);
        }
        let count = rows.len() * self.row_shape().iter().product::<usize>();
        let (starts, counts) = self.slab(&[rows.start], rows.len());
        let items: Vec<ArrayRef> = match self.is_text() {
            true if count == 0 => vec![strings([Ok(""); 0].into_iter())?],
            true if self.shape.is_empty() => {
                vec![strings(self.dataset.read_strings()?.into_iter().map(Ok))?]
            }
            true => vec![strings(
                self.dataset.read_strings_slice(&starts, &counts)?.into_iter().map(Ok),
            )?],
            false => {
                let bytes = if count == 0 { Vec::new() } else { self.read_raw(&starts, &counts)? };
                let places = Places { bytes: &bytes, offset: 0, stride: self.element_bytes, count };
                let decode = |Member { name, offset, element }: &Member| {
                    element.decode(name, places.after(*offset))
                };
                members
                    .iter()
                    .map(|(member, _)| decode(&self.members[*member]))
                    .collect::<Outcome<_>>()?
            }
        };
        self.input.check_not_shrunk()?;
        let column = |(items, (_, field)): (_, &(_, Arc<Field>))| {
            tensor_of(items, field, self.row_shape(), rows.len())
        };
        items.into_iter().zip(members).map(|it| column(it).map(Values::Decoded)).collect()
    }

    fn read_raw(&self, starts: &[u64], counts: &[u64]) -> Outcome<Vec<u8>> {
        if starts.is_empty() {
            return Ok(self.dataset.read_raw_bytes()?);
        }
        let spare = self.raw_readers.lock().pop();
        let open = || {
            let reader =
                SwmrFileReader::open_with_locking(self.input.place()?, FileLocking::Disabled)?;
            self.input.check_not_replaced().map(|()| reader)
        };
        let mut reader = spare.map_or_else(open, Ok)?;
        let bytes = reader.read_slice_raw(&self.path, starts, counts)?;
        self.raw_readers.lock().push(reader);
        Ok(bytes)
    }

    /// One index on each axis of `at` but its last, `len` on that, and all of each later axis.
    fn slab(&self, at: &[usize], len: usize) -> (Vec<u64>, Vec<u64>) {
        let axis = |axis: usize| match at.get(axis) {
            Some(index) => (self.starts[axis] + index, if axis + 1 == at.len() { len } else { 1 }),
            None => (self.starts[axis], self.shape[axis]),
        };
        (0..self.shape.len()).map(axis).map(|(start, count)| (start as u64, count as u64)).unzip()
    }

    /// Covers a range of values with the largest slabs that fit, of which there are under two an axis.
    fn read_values<T: H5Type>(&self, mut first: usize, out: &mut [u8]) -> Outcome<()> {
        // SAFETY: `T` is an unsigned integer, of which any bytes are a value.
        let ([], mut out, []) = (unsafe { out.align_to_mut::<T>() }) else {
            unreachable!("slots and buffers are aligned, and hold whole values")
        };
        if self.shape.is_empty() && !out.is_empty() {
            return Ok(self.dataset.read_raw_into(out)?);
        }
        let steps: Vec<usize> =
            (1..=self.shape.len()).map(|axis| self.shape[axis..].iter().product()).collect();
        while !out.is_empty() {
            let fits = |&step: &usize| first.is_multiple_of(step) && step <= out.len();
            let axis = steps.iter().position(fits).expect("the last step is one");
            let at: Vec<usize> =
                (0..=axis).map(|axis| first / steps[axis] % self.shape[axis]).collect();
            let len = (out.len() / steps[axis]).min(self.shape[axis] - at[axis]);
            let (starts, counts) = self.slab(&at, len);
            let slab = out.split_off_mut(..len * steps[axis]).expect("it fits");
            self.dataset.read_slice_into(slab, &starts, &counts)?;
            first += slab.len();
        }
        Ok(())
    }
}

impl Flat for Array {
    fn read(&self, first: usize, out: &mut [u8]) -> Result<()> {
        if self.may_skip_values {
            out.fill(0);
        }
        self.input.guard(|| {
            let read = match self.element_bytes {
                1 => self.read_values::<u8>(first, out),
                2 => self.read_values::<u16>(first, out),
                4 => self.read_values::<u32>(first, out),
                _ => self.read_values::<u64>(first, out),
            };
            self.input.check_not_shrunk().and(read)
        })
    }
}
