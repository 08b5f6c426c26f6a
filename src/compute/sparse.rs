//! Sparse matrices, as lists of index and value.

use std::sync::Arc;

use arrow_schema::{DataType, Field, Fields};
use smallvec::smallvec;

use super::kernels::CheckAscending;
use super::take::integers_of;
use super::{Compute, Exactness};
#[cfg(feature = "bindings")]
use crate::column::Tabular;
use crate::column::{DeviceColumn, Layout, Node, check_no_extension};
use crate::error::{Error, Result};

/// The axis along which a sparse matrix is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SparseFormat {
    /// A list of entries for each row.
    Csr,
    /// A list of entries for each column.
    Csc,
}

impl SparseFormat {
    /// Turns rows and columns into lists and their width, or back.
    pub(crate) fn oriented(self, (rows, columns): (usize, usize)) -> (usize, usize) {
        match self {
            Self::Csr => (rows, columns),
            Self::Csc => (columns, rows),
        }
    }
}

/// A CSR or CSC matrix on a device, as cuSPARSE and CuPy take one: its pointers start at zero, and
/// have the type of its indices, Int32 or Int64. Entries need not be sorted, and may repeat or be zero.
///
/// A clone shares the memory. No method copies data, calls the device or blocks.
#[derive(Clone, Debug)]
pub struct DeviceSparseMatrix {
    format: SparseFormat,
    /// The length of the other axis, which every index is below.
    width: usize,
    lists: DeviceColumn,
    pointers: DeviceColumn,
}

impl DeviceSparseMatrix {
    /// Whether its lists are rows or columns.
    pub fn format(&self) -> SparseFormat {
        self.format
    }

    /// The numbers of rows and of columns.
    pub fn shape(&self) -> (usize, usize) {
        self.format.oriented((self.lists.len(), self.width))
    }

    /// Where each list's entries start, and where the last one's end.
    pub fn pointers(&self) -> &DeviceColumn {
        &self.pointers
    }

    /// Each entry's column in CSR, or its row in CSC.
    pub fn indices(&self) -> &DeviceColumn {
        &self.lists.children()[0].children()[0]
    }

    /// Each entry's value: an integer, a float or a Boolean. Booleans are bits, which
    /// [`Device::to_bytes`](crate::Device::to_bytes) unpacks for cuSPARSE and CuPy.
    pub fn values(&self) -> &DeviceColumn {
        &self.lists.children()[0].children()[1]
    }

    /// The same memory as a `List` or `LargeList` of `Struct<index, value>`, to download or export.
    pub fn lists(&self) -> &DeviceColumn {
        &self.lists
    }

    fn is_large(&self) -> bool {
        *self.pointers.data_type() == DataType::Int64
    }
}

fn refuse<T>(reason: impl std::fmt::Display) -> Result<T> {
    Err(Error::invalid_argument(format!("no sparse matrix: {reason}")))
}

impl Compute {
    pub(crate) fn sparse_from_lists(
        &self,
        format: SparseFormat,
        width: usize,
        lists: &DeviceColumn,
    ) -> Result<DeviceSparseMatrix> {
        let pair = match lists.layout() {
            Layout::List(entry, _)
                if let DataType::Struct(pair) = entry.data_type()
                    && pair.len() == 2 =>
            {
                pair
            }
            _ => return Err(Error::wrong_type("", lists.data_type(), "lists of index and value")),
        };
        for field in pair {
            check_no_extension(field.name(), field.data_type(), field.extension_type_name())?;
        }
        self.engine.check_owns(lists)?;
        let [first, last] = self.ends(&self.pointers_of(lists)?)?;
        let is_tight = first == 0 && last == lists.children()[0].len() as i64;
        let lists = if is_tight { lists.clone() } else { self.copy_rows(lists)? };
        if self.null_count(&lists)? + self.null_count(&lists.children()[0])? > 0 {
            return refuse("a list or an entry is null");
        }
        let mut entries: Vec<_> = lists.children()[0].sliced_children().collect();
        if pair[0].name() == "value" && pair[1].name() == "index" {
            entries.reverse();
        }
        let shape = format.oriented((lists.len(), width));
        self.sparse_from_parts(
            format,
            shape,
            [&self.pointers_of(&lists)?, &entries[0], &entries[1]],
        )
    }

    pub(crate) fn sparse_from_parts(
        &self,
        format: SparseFormat,
        shape: (usize, usize),
        [pointers, indices, values]: [&DeviceColumn; 3],
    ) -> Result<DeviceSparseMatrix> {
        let (len, width) = format.oriented(shape);
        for (name, part) in [("pointers", pointers), ("indices", indices), ("values", values)] {
            let data_type = part.data_type();
            let is_values = name == "values";
            let is_value_type = data_type.is_floating() || *data_type == DataType::Boolean;
            if !(data_type.is_integer() || (is_values && is_value_type)) {
                let expected = if is_values { "integers, floats or Booleans" } else { "integers" };
                return Err(Error::wrong_type(name, data_type, expected));
            }
            part.check_no_extension(name)?;
            if self.null_count(part)? > 0 {
                return refuse(format_args!("its {name} have nulls"));
            }
        }
        Error::check_len("pointers", len.saturating_add(1), pointers.len())?;
        Error::check_len("values", indices.len(), values.len())?;
        let (highest, has_negative) = self.highest(indices)?;
        if has_negative || (!indices.is_empty() && highest >= width as u64) {
            return refuse(format_args!("an index is negative, or not below {width}"));
        }

        // Pointers decide the width, so that a list's own offsets are never copied.
        let is_large = pointers.data_type().primitive_width() == Some(8)
            || len.max(width).max(indices.len()) > i32::MAX as usize;
        let index_type = if is_large { DataType::Int64 } else { DataType::Int32 };
        let pointers = self.cast_column(pointers, &index_type, Exactness::Checked)?;
        let indices = self.cast_column(indices, &index_type, Exactness::Lossy)?;
        if self.ends(&pointers)? != [0, indices.len() as i64] || !self.never_falls(&pointers)? {
            return refuse(format_args!("its pointers do not rise from 0 to {}", indices.len()));
        }
        self.of_lists(format, width, self.lists_of([&pointers, &indices, values])?)
    }

    /// Puts checked parts together, without a copy. The pointers and the indices have one type.
    fn lists_of(&self, [pointers, indices, values]: [&DeviceColumn; 3]) -> Result<DeviceColumn> {
        let is_large = *pointers.data_type() == DataType::Int64;
        let fields = [("index", indices), ("value", values)]
            .map(|(name, part)| Field::new(name, part.data_type().clone(), false));
        let entries = Node::bare(DataType::Struct(Fields::from_iter(fields)), indices.len());
        let children = vec![indices.clone().without_validity(), values.clone().without_validity()];
        let entries = self.assemble(Node { children, ..entries }, "")?;
        let entry = Arc::new(Field::new_list_field(entries.data_type().clone(), false));
        let lists = Node::bare(
            if is_large { DataType::LargeList(entry) } else { DataType::List(entry) },
            pointers.len() - 1,
        );
        let lists =
            Node { buffers: smallvec![pointers.values_slice()], children: vec![entries], ..lists };
        self.assemble(lists, "")
    }

    /// Copies these lists of one matrix, or all of several, into one.
    pub(crate) fn sparse_of(
        &self,
        like: &DeviceSparseMatrix,
        chunks: Vec<DeviceColumn>,
    ) -> Result<DeviceSparseMatrix> {
        self.of_lists(like.format, like.width, self.copy_chunks(chunks)?)
    }

    pub(crate) fn stack_sparse(
        &self,
        matrices: &[DeviceSparseMatrix],
    ) -> Result<DeviceSparseMatrix> {
        let Some(first) = matrices.first() else { return refuse("there is nothing to stack") };
        let differs =
            |it: &&DeviceSparseMatrix| (it.format, it.width) != (first.format, first.width);
        if let Some(other) = matrices.iter().find(differs) {
            let [first, other] =
                [first, other].map(|it| format!("{:?} {:?}", it.format, it.shape()));
            return refuse(format_args!("{other} does not stack on {first}"));
        }
        let types = |matrix: &DeviceSparseMatrix| matrix.values().data_type().clone();
        if let Some(other) = matrices.iter().map(types).find(|other| *other != types(first)) {
            let reason = format!("values of {other} do not stack on {}", types(first));
            return Err(Error::CannotMerge { column: String::new(), reason });
        }
        let total = |count: fn(&DeviceSparseMatrix) -> usize| {
            matrices.iter().map(count).fold(0, usize::saturating_add)
        };
        let is_large = matrices.iter().any(DeviceSparseMatrix::is_large)
            || total(|it| it.lists.len()).max(total(|it| it.indices().len())) > i32::MAX as usize;
        let lists = matrices.iter().map(|matrix| match is_large {
            true => self.large_lists(matrix),
            false => Ok(matrix.lists.clone()),
        });
        self.sparse_of(first, lists.collect::<Result<_>>()?)
    }

    /// Copies the lists at these positions into a matrix. Its indices need no second check.
    #[cfg(feature = "bindings")]
    pub(crate) fn take_sparse(
        &self,
        matrix: &DeviceSparseMatrix,
        positions: &DeviceColumn,
    ) -> Result<DeviceSparseMatrix> {
        if self.null_count(positions)? > 0 {
            return refuse("a position is null, and a matrix has no null rows");
        }
        let needs_large = positions.len() > i32::MAX as usize;
        let lists = if needs_large { self.large_lists(matrix)? } else { matrix.lists.clone() };
        let taken = self.take(&lists.to_table(), positions)?;
        self.of_lists(matrix.format, matrix.width, taken.columns()[0].clone().without_validity())
    }

    /// Returns a matrix's lists with 64-bit pointers and indices, which it copies if they are narrower.
    fn large_lists(&self, matrix: &DeviceSparseMatrix) -> Result<DeviceColumn> {
        let widen = |part| self.cast_column(part, &DataType::Int64, Exactness::Lossy);
        self.lists_of([&widen(matrix.pointers())?, &widen(matrix.indices())?, matrix.values()])
    }

    fn of_lists(
        &self,
        format: SparseFormat,
        width: usize,
        lists: DeviceColumn,
    ) -> Result<DeviceSparseMatrix> {
        Ok(DeviceSparseMatrix { format, width, pointers: self.pointers_of(&lists)?, lists })
    }

    fn pointers_of(&self, lists: &DeviceColumn) -> Result<DeviceColumn> {
        let is_large = matches!(lists.layout(), Layout::List(_, 8));
        let pointers =
            Node::bare(if is_large { DataType::Int64 } else { DataType::Int32 }, lists.len() + 1);
        self.assemble(Node { buffers: smallvec![lists.values_slice()], ..pointers }, "")
    }

    fn never_falls(&self, pointers: &DeviceColumn) -> Result<bool> {
        let checked = self.run([pointers], |job| {
            let fault = job.check(|position| Error::IndexOutOfBounds { position, rows: 0 })?;
            let ends = integers_of(pointers, pointers.data_type());
            let len = pointers.len() as u64;
            // SAFETY: it reads an input's rows.
            unsafe { job.launch(CheckAscending { ends, len, least_step: 0, fault }) }
        });
        match checked {
            Err(Error::IndexOutOfBounds { .. }) => Ok(false),
            checked => checked.map(|()| true),
        }
    }

    /// Blocks to read the first and the last value of an Int32 or Int64 column.
    fn ends(&self, pointers: &DeviceColumn) -> Result<[i64; 2]> {
        let at = |row: usize| -> Result<i64> {
            let bytes = self.read_back(&pointers.slice_rows(row..row + 1).values_slice())?;
            let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | i64::from(byte));
            Ok(if bytes.len() == 4 { i64::from(bits as i32) } else { bits })
        };
        Ok([at(0)?, at(pointers.len() - 1)?])
    }
}
