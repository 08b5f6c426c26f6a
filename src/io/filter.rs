//! A load's filter, which is applied to each batch on the device.

use std::cell::RefCell;
use std::sync::Arc;
use std::{iter, mem};

use arrow_array::ArrayRef;
use arrow_schema::{Schema, SchemaRef};
use parking_lot::Mutex;

use super::Dataset;
use super::categories::CategoryOrders;
use super::chunk::RowChunk;
use super::dataset::{DatasetSource, RowChunks};
use crate::column::{DeviceBatch, DeviceColumn, DeviceTable, Tabular, categories_of};
use crate::compute::{Compute, NumberedRows};
use crate::error::{Error, Result};
use crate::expr::{Expr, Lowering};
#[cfg(feature = "files")]
use crate::expr::{Scalar, TermId, Terms, col, len};

#[derive(Clone)]
pub(super) struct RowFilter {
    condition: Expr,
    /// The positions of the chosen columns among those that are read, and their schema.
    chosen: Vec<usize>,
    pub(super) schema: SchemaRef,
    /// Where rows were skipped, the position of the next among the rows that are read, and among the source's.
    resumptions: Vec<(usize, usize)>,
    /// The thread that pulls a reader adds to these, ahead of the batches that are tested.
    orders: Arc<Mutex<CategoryOrders>>,
    /// Whether the orders are those of the whole dataset.
    is_settled: bool,
}

/// A batch that has been read, and which of its rows pass.
pub(super) struct MaskedBatch {
    /// The batch is cut where rows were skipped.
    pieces: DeviceTable,
    first_numbers: Vec<usize>,
    mask: DeviceColumn,
}

impl RowFilter {
    /// Checks a condition against the columns that are read. The rows get only those for which `is_chosen` holds.
    pub(super) fn new(
        condition: &Expr,
        read: &Schema,
        is_chosen: impl Fn(&String) -> bool,
    ) -> Result<Self> {
        let chosen: Vec<_> =
            (0..read.fields().len()).filter(|&at| is_chosen(read.field(at).name())).collect();
        let schema = Arc::new(read.project(&chosen)?);
        let ranked = RefCell::new(Vec::new());
        let note = |position| {
            ranked.borrow_mut().push(position);
            Ok(None)
        };
        Lowering::new(read, [condition], &note)?.condition(condition)?;
        let mut ranked = ranked.into_inner();
        // An Enum's field lists its categories.
        ranked.retain(|&position| categories_of(read.field(position)).is_none());
        ranked.sort_unstable();
        let longest = ranked.iter().map(|&position| (position, None)).collect();
        let orders = CategoryOrders { schema: Arc::new(read.clone()), longest };
        Ok(Self {
            condition: condition.clone(),
            chosen,
            schema,
            resumptions: vec![(0, 0)],
            orders: Arc::new(Mutex::new(orders)),
            is_settled: ranked.is_empty(),
        })
    }

    /// Returns the same filter for reading only the columns at these ascending positions, its own among them.
    #[cfg(feature = "files")]
    pub(super) fn projected(
        &self,
        positions: &[usize],
        is_chosen: impl Fn(&String) -> bool,
    ) -> Result<Self> {
        let CategoryOrders { schema, mut longest } = self.orders();
        let schema = Arc::new(schema.project(positions)?);
        for (position, _) in &mut longest {
            *position = positions.partition_point(|earlier| earlier < position);
        }
        let mut filter = Self::new(&self.condition, &schema, is_chosen)?;
        filter.settle(CategoryOrders { schema, longest })?;
        Ok(Self { resumptions: self.resumptions.clone(), ..filter })
    }

    #[cfg(feature = "files")]
    pub(super) fn column_names(&self) -> Vec<&str> {
        self.condition.column_names()
    }

    pub(super) fn orders(&self) -> CategoryOrders {
        self.orders.lock().clone()
    }

    /// Sets the orders of the whole dataset. A wrong category is refused here, even if no row is read later.
    pub(super) fn settle(&mut self, orders: CategoryOrders) -> Result<()> {
        self.check(&orders)?;
        self.schema = Arc::new(orders.schema.project(&self.chosen)?);
        *self.orders.lock() = orders;
        self.is_settled = true;
        Ok(())
    }

    fn check(&self, orders: &CategoryOrders) -> Result<()> {
        let categories = |position| Ok(orders.categories(position));
        let mut lowering = Lowering::new(&orders.schema, [&self.condition], &categories)?;
        lowering.condition(&self.condition).map(drop)
    }

    /// Takes in the categories of a reader's next chunk. It fails where the rows that pass would depend on later chunks.
    fn follow(&self, chunk: &RowChunk) -> Result<()> {
        const REMEDY: &str =
            "a reader's categories are not known in advance, so filter the loaded table";
        let known = self.orders();
        let mut orders = known.clone();
        if !orders.add(chunk, |position| position)? {
            return Ok(());
        }
        let is_lost = |at: &usize| !orders.longest.iter().any(|(position, _)| position == at);
        if let Some(position) = known.longest.iter().map(|(position, _)| *position).find(is_lost) {
            let name = known.schema.field(position).name();
            return Err(Error::invalid_argument(format!(
                "the batches order the categories of {name:?} differently; {REMEDY}"
            )));
        }
        self.check(&orders)
            .map_err(|error| Error::invalid_argument(format!("{error}; {REMEDY}")))?;
        *self.orders.lock() = orders;
        Ok(())
    }

    /// Returns a dictionary without rows for each chosen column whose categories were gathered, with its position.
    pub(super) fn whole_dictionaries(&self) -> Vec<(usize, ArrayRef)> {
        let chosen = |(position, longest): (usize, Option<ArrayRef>)| {
            self.chosen.binary_search(&position).ok().zip(longest)
        };
        self.orders().longest.into_iter().filter_map(chosen).collect()
    }

    /// Returns the condition as far as it is known without the columns' categories.
    #[cfg(feature = "files")]
    pub(super) fn lowered(&self, read: &Schema) -> Result<(Terms, TermId)> {
        let mut lowering = Lowering::new(read, [&self.condition], &|_| Ok(None))?;
        let term = lowering.condition(&self.condition)?;
        Ok((lowering.terms, term))
    }

    /// Notes that after `read` rows, the next one that is read has this position in the source. It forgets what was
    /// noted of later rows.
    #[cfg(feature = "files")]
    pub(super) fn resume_at(&mut self, read: usize, source: usize) {
        self.resumptions.truncate(self.resumptions.partition_point(|&(earlier, _)| earlier < read));
        self.resumptions.push((read, source));
    }

    /// Returns the position in the source of one of the rows that are read.
    pub(super) fn source_row(&self, row: usize) -> usize {
        let next = self.resumptions.partition_point(|&(read, _)| read <= row);
        let (read, source) = self.resumptions[next - 1];
        source + row - read
    }

    /// Tests the rows of a batch, which starts at this position among the rows that are read.
    pub(super) fn test(
        &self,
        compute: &Compute,
        batch: &DeviceBatch,
        first_row: usize,
    ) -> Result<MaskedBatch> {
        let orders = self.orders();
        let all: Vec<usize> = (0..batch.columns().len()).collect();
        let batch = &batch.projected(orders.schema.clone(), &all);
        let (mut pieces, mut first_numbers) = (Vec::new(), Vec::new());
        let mut start = 0;
        while start < batch.num_rows() {
            let next = self.resumptions.partition_point(|&(read, _)| read <= first_row + start);
            let end = self
                .resumptions
                .get(next)
                .map_or(usize::MAX, |(read, _)| read - first_row)
                .min(batch.num_rows());
            pieces.push(batch.slice_rows(start..end));
            first_numbers.push(self.source_row(first_row + start));
            start = end;
        }
        let pieces = DeviceTable::from_checked(batch.schema().clone(), pieces);
        let mask = compute.mask_with_categories(
            NumberedRows { table: &pieces, first_numbers: Some(&first_numbers) },
            &self.condition,
            |position| orders.categories(position),
        )?;
        Ok(MaskedBatch { pieces, first_numbers, mask })
    }

    /// Copies the chosen columns of the rows that pass.
    pub(super) fn keep(
        &self,
        compute: &Compute,
        batch: &DeviceBatch,
        masked: &MaskedBatch,
    ) -> Result<DeviceBatch> {
        let chosen = batch.projected(self.schema.clone(), &self.chosen);
        compute.filter(&chosen.into(), &masked.mask).map(DeviceBatch::from_table)
    }
}

impl Dataset {
    /// Lets the filter see each of a reader's chunks, unless it has all the categories that it needs.
    pub(super) fn follow_categories(mut self) -> Self {
        if let Some(filter) = self.filter.clone().filter(|filter| !filter.is_settled)
            && let Some(chunks) = self.reader_chunks()
        {
            let rest = mem::replace(chunks, Box::new(iter::empty()));
            *chunks =
                Box::new(rest.map(move |chunk| {
                    chunk.and_then(|chunk| filter.follow(&chunk).map(|()| chunk))
                }));
        }
        self
    }

    /// Gives the filter the categories of a reader whose batches are all in memory. It copies no row.
    #[cfg(feature = "bindings")]
    pub(crate) fn settle_categories(&mut self) -> Result<()> {
        let Some(mut filter) = self.filter.clone().filter(|filter| !filter.is_settled) else {
            return Ok(());
        };
        let Some(chunks) = self.reader_chunks() else { return Ok(()) };
        let all = chunks.collect::<Result<Vec<_>>>()?;
        let mut orders = filter.orders();
        for chunk in &all {
            orders.add(chunk, |position| position)?;
        }
        *chunks = Box::new(all.into_iter().map(Ok));
        filter.settle(orders)?;
        self.filter = Some(filter);
        Ok(())
    }

    fn reader_chunks(&mut self) -> Option<&mut RowChunks> {
        match &mut self.source {
            DatasetSource::Reader(chunks) => Some(chunks),
            #[cfg(feature = "files")]
            DatasetSource::Files(..) => None,
        }
    }
}

impl MaskedBatch {
    /// Blocks to count those of some rows that pass, and to sum their positions among these rows.
    #[cfg(feature = "files")]
    pub(super) fn count(
        &self,
        compute: &Compute,
        rows: std::ops::Range<usize>,
    ) -> Result<[usize; 2]> {
        let mask = self.mask.slice_rows(rows).to_table();
        match compute.reduce(&mask, Some(&col("")), &[len(), Expr::row_number().sum()])?[..] {
            [Scalar::Integer(count), Scalar::Integer(sum)] => Ok([count as usize, sum as usize]),
            _ => Err(Error::Internal { reason: "a count is no integer" }),
        }
    }

    /// Returns the positions in the source of the rows that pass.
    pub(super) fn source_rows(&self, compute: &Compute) -> Result<DeviceColumn> {
        let rows = NumberedRows { table: &self.pieces, first_numbers: Some(&self.first_numbers) };
        compute.kept_row_numbers(rows, &self.mask)
    }

    /// Blocks to find one of [`Self::source_rows`].
    pub(super) fn source_row(&self, compute: &Compute, row: usize) -> Result<usize> {
        compute.fetch_row_number(&self.source_rows(compute)?, row)
    }
}
