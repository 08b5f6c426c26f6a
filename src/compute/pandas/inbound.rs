//! Making Arrow columns of pandas' arrays, which were uploaded as they lay on the host.

use std::collections::BTreeMap;

use arrow_schema::DataType;
use smallvec::smallvec;

use super::null_values;
use crate::column::{DeviceBatch, DeviceBuffer, DeviceColumn, DeviceTable, Layout, Node, Tabular};
use crate::compute::kernels::{FindNulls, List, MissingValues, NullSearch, SplitColumn, SplitRows};
use crate::compute::{Compute, Job};
use crate::error::{Error, Result};

/// Where one column of a frame is, among the columns that were uploaded.
#[derive(Clone, Copy, Debug)]
pub enum SentColumn {
    /// The column at this position is Arrow already.
    Arrow(usize),
    /// These are NumPy's values: numbers or times, bytes for Booleans, or the codes of categories.
    Numpy {
        /// The position of the values, which may have any type of the right width.
        position: usize,
        /// Their place in each row, if that position has a matrix as fixed-size lists.
        item: Option<usize>,
        /// The position of bytes that are not zero at each null. Without those, the nulls are NaN,
        /// NaT, and any code that names no category.
        mask: Option<usize>,
    },
}

/// A column whose nulls may still have to be counted.
enum Uncounted {
    Finished(DeviceColumn),
    /// The count of the node's bitmap, if it has one, is the search's at this index.
    New(Node<DeviceBuffer, DeviceColumn>, usize),
}

/// The kernels' work for all batches.
#[derive(Default)]
struct InboundWork {
    splits: Vec<SplitRows>,
    searches: Vec<NullSearch>,
}

impl Compute {
    /// Makes a table with the schema and the dictionaries of `like`. Values are shared, unless they
    /// are Booleans or in a matrix. It waits once, for the counts of the nulls.
    pub(crate) fn of_pandas(
        &self,
        sent: &DeviceTable,
        columns: &[SentColumn],
        like: &DeviceBatch,
    ) -> Result<DeviceTable> {
        Error::check_len("", like.num_columns(), columns.len())?;
        self.for_conversion().run(sent.all_columns().chain(like.columns()), |job| {
            let mut work = InboundWork::default();
            let mut batches = Vec::new();
            for batch in sent.batches() {
                batches.push(work.add_batch(job, batch, columns, like)?);
            }
            let counts = job.zeroed_scratch(work.searches.len())?;
            for (index, search) in (0..).zip(&mut work.searches) {
                search.missing_count = counts.address() + 8 * index;
            }
            // SAFETY: each kernel reads the rows of an input or of a split's result, and writes a
            // buffer that the job has allocated for as many.
            unsafe {
                job.launch_all(work.splits)?;
                job.launch_all(FindNulls::each(&work.searches))?;
            }
            let counts = job.fetch(&counts)?;

            let finish = |column| match column {
                Uncounted::Finished(column) => column,
                Uncounted::New(mut node, search) => {
                    let count = node.validity.as_ref().map_or(0, |_| counts[search] as usize);
                    node.null_count = Some(count);
                    node.validity.take_if(|_| count == 0);
                    // SAFETY: there is a value for each row, and any key outside its dictionary is null.
                    unsafe { DeviceColumn::new(node, self.engine.id, true) }
                }
            };
            let batches = batches.into_iter().map(|columns| {
                let columns = columns.into_iter().map(finish).collect();
                DeviceBatch::try_new(like.schema().clone(), columns)
            });
            DeviceTable::try_new(like.schema().clone(), batches.collect::<Result<_>>()?)
        })
    }
}

impl InboundWork {
    fn add_batch(
        &mut self,
        job: &mut Job<'_>,
        batch: &DeviceBatch,
        columns: &[SentColumn],
        like: &DeviceBatch,
    ) -> Result<Vec<Uncounted>> {
        let len = batch.num_rows();
        let sent = |position| batch.column(position).ok_or_else(misdescribed);
        let mut matrices: BTreeMap<usize, (SplitRows, Vec<SplitColumn>)> = BTreeMap::new();
        let mut made = Vec::with_capacity(columns.len());
        for (&column, like) in columns.iter().zip(like.columns()) {
            let (position, item, mask) = match column {
                SentColumn::Arrow(position) => {
                    made.push(Uncounted::Finished(sent(position)?.clone()));
                    continue;
                }
                SentColumn::Numpy { position, item, mask } => (position, item, mask),
            };
            let (width, missing) = numpy_layout(like, mask.is_some())?;
            let mut values = match item {
                None => values_of(sent(position)?, width)?,
                Some(item) => {
                    let split = split_of(sent(position)?, item, width)?;
                    let to = job.allocate(len * width)?;
                    let (_, columns) = matrices.entry(position).or_insert((split, Vec::new()));
                    columns.push(SplitColumn { item: item as u64, to: to.address() });
                    to
                }
            };
            if like.data_type() == &DataType::Boolean {
                values = self.search(job, &values, 1, MissingValues::between(0, 0))?;
            }
            let search = self.searches.len();
            let validity = match (mask, missing) {
                (Some(mask), _) => {
                    let bytes = values_of(sent(mask)?, 1)?;
                    Some(self.search(job, &bytes, 1, MissingValues::between(1, u64::MAX))?)
                }
                (None, Some(missing)) => Some(self.search(job, &values, width, missing)?),
                (None, None) => None,
            };
            let node = Node {
                validity,
                buffers: smallvec![values],
                children: like.children().to_vec(),
                ..Node::bare(like.data_type().clone(), len)
            };
            made.push(Uncounted::New(node, search));
        }
        for (split, mut columns) in matrices.into_values() {
            // A thread reads neighbours in the list, which should be neighbours in memory too.
            columns.sort_by_key(|column| column.item);
            let splits = List::each(&columns).map(|(_, columns)| SplitRows { columns, ..split });
            self.splits.extend(splits);
        }
        Ok(made)
    }

    /// Allocates a bitmap, which the kernel will clear at each missing value.
    fn search(
        &mut self,
        job: &mut Job<'_>,
        values: &DeviceBuffer,
        width: usize,
        missing: MissingValues,
    ) -> Result<DeviceBuffer> {
        let len = values.len() / width;
        let bits = job.allocate(len.div_ceil(8))?;
        self.searches.push(NullSearch {
            from: values.address(),
            width: width as u64,
            len: len as u64,
            missing,
            to: bits.address(),
            missing_count: 0,
        });
        Ok(bits)
    }
}

/// Returns the width of NumPy's values for a column of this type, and those that stand for a null.
fn numpy_layout(like: &DeviceColumn, is_masked: bool) -> Result<(usize, Option<MissingValues>)> {
    match like.layout() {
        Layout::Bits => Ok((1, None)),
        Layout::Fixed(width @ (1 | 2 | 4 | 8)) => {
            Ok((width, null_values(like.data_type()).map(|(_, missing)| missing)))
        }
        Layout::Dictionary { keys, .. } if !is_masked => {
            let width = keys.primitive_width().ok_or_else(misdescribed)?;
            let first_negative = 1 << (8 * width - 1);
            let categories = (like.children()[0].len() as u64).min(first_negative);
            Ok((width, Some(MissingValues::between(categories, u64::MAX))))
        }
        _ => Err(misdescribed()),
    }
}

/// Returns the bytes of a column's rows, which must be numbers of this width.
fn values_of(column: &DeviceColumn, width: usize) -> Result<DeviceBuffer> {
    let is_number = column.data_type().is_integer() || column.data_type().is_floating();
    let fits = is_number && column.data_type().primitive_width() == Some(width);
    fits.then(|| column.values_slice()).ok_or_else(misdescribed)
}

/// Returns a kernel without columns for a matrix, which must have this item in its rows.
fn split_of(matrix: &DeviceColumn, item: usize, width: usize) -> Result<SplitRows> {
    match (matrix.layout(), matrix.sliced_child(0)) {
        (Layout::FixedList(_, row_len), Some(items)) if item < row_len => Ok(SplitRows {
            from: values_of(&items, width)?.address(),
            row_len: row_len as u64,
            width: width as u64,
            len: matrix.len() as u64,
            columns: List::default(),
        }),
        _ => Err(misdescribed()),
    }
}

fn misdescribed() -> Error {
    Error::invalid_argument("a frame's column is not as it was described")
}
