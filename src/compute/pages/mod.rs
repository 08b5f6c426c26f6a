//! Decoding a batch's Parquet pages on the device. It knows no file: the pages come as plain tables.
//!
//! One job takes all the pages of a batch, and each of its launches takes all the columns:
//!
//! 1. Decompress the Snappy pages into scratch space.
//! 2. Unpack the encodings that can be read only in order.
//! 3. Measure text and lists, and wait for their sizes.
//! 4. Allocate the columns that have no place yet, decode, and wait for the verdict.

mod form;
mod output;
mod tables;

use std::sync::Arc;

use arrow_schema::FieldRef;

pub(crate) use self::form::ColumnForm;
pub(crate) use self::output::OutputColumn;
pub(crate) use self::tables::{PageShape, PageTables, SentPage, can_decode, suits};
use super::concat::starts;
use super::kernels::{
    ColumnInfo, DecodeLists, DecodeText, DecodeValues, DecompressPages, PageRange, UnpackPages,
};
pub(crate) use super::kernels::{
    LENGTH_PREFIXED, PageEncoding, ValueConversion, ValueFormat, snappy_start,
};
use super::{Compute, Job};
use crate::column::{DeviceBuffer, DeviceColumn, MAX_PAYLOAD};
use crate::driver::as_bytes;
use crate::error::{Error, Result};

/// Returns the error with which the device leaves rows to the host's decoder. No user sees it.
pub(crate) fn refusal(reason: &'static str) -> Error {
    Error::Internal { reason }
}

/// One column of a [`PageBatch`].
pub(crate) struct PagedColumn {
    pub(crate) field: FieldRef,
    pub(crate) form: ColumnForm,
    /// A row for each entry of each chunk's dictionary, if the column has categories.
    pub(crate) categories: Option<DeviceColumn>,
    /// The longer column that the batch's rows are part of, if they have their final place.
    pub(crate) place: Option<Arc<OutputColumn>>,
}

/// A batch whose pages have been sent.
pub(crate) struct PageBatch {
    pub(crate) tables: PageTables,
    /// The pages' bytes, followed by the tables'.
    pub(crate) sent: DeviceColumn,
    /// These are in the order of the tables.
    pub(crate) columns: Vec<PagedColumn>,
    /// The row at which the batch starts in the columns that have a place.
    pub(crate) first_row: usize,
    /// The batch is refused if its text and items take more than this.
    pub(crate) most_bytes: usize,
}

impl Compute {
    /// Decodes a batch, and blocks until that is done. It returns each column that has no place.
    ///
    /// # Safety
    /// The sent bytes must have landed, and be as the tables say. So must the columns' forms and categories.
    /// A place must have the field and the batch's rows, which nothing else may write.
    pub(crate) unsafe fn decode_pages(
        &self,
        batch: &PageBatch,
    ) -> Result<Vec<Option<DeviceColumn>>> {
        let categories = batch.columns.iter().flat_map(|column| &column.categories);
        // SAFETY: the caller's promise, and these are the job's inputs.
        self.run(categories.chain([&batch.sent]), |job| unsafe { job.decode_pages(batch) })
    }
}

impl Job<'_> {
    /// # Safety
    /// As for [`Compute::decode_pages`], and the job must hold the sent bytes and the categories.
    unsafe fn decode_pages(&mut self, batch: &PageBatch) -> Result<Vec<Option<DeviceColumn>>> {
        let PageBatch { tables, columns, .. } = batch;
        let sent = batch.sent.buffers()[0].address();
        let [pages, snappy, chunks] = tables.starts().map(|start| sent + start as u64);
        let scratch = self.scratch(tables.scratch_len().div_ceil(8))?;
        let (text, lists, flat) = tables.pages_by_kernel();
        // These words are the fault, two for each column's nulls, and each measured page's size.
        let first_size = 1 + 2 * columns.len();
        let results = self.zeroed_scratch(first_size + lists.end)?;
        let forms = self.store_columns(columns.iter().map(|column| column.form.info()))?;
        let all = PageRange {
            pages,
            chunks,
            columns: forms.address(),
            sent,
            scratch: scratch.address(),
            fault: results.address(),
            nulls: results.address() + 8,
            sizes: results.address() + 8 * first_size as u64,
            starts: 0,
            first: 0,
            count: flat.end as u64,
        };

        // 1 to 3. Decompress, unpack and measure.
        let count = tables.snappy_pages() as u64;
        // SAFETY: the tables keep each page within the sent bytes and its own scratch space.
        unsafe {
            let PageRange { scratch, fault, .. } = all;
            self.launch(DecompressPages { pages: snappy, count, sent, scratch, fault })?;
            self.launch(UnpackPages(all.only(tables.unpacked_pages())))?;
            self.launch(DecodeText(all.only(text.clone())))?;
            self.launch(DecodeLists(all.only(lists.clone())))?;
        }
        let sizes = match lists.end {
            0 => Vec::new(),
            _ => self.fetch_verdict(&results)?.split_off(first_size),
        };
        let (totals, page_starts) = add_up(batch, &sizes)?;

        // 4. Allocate and decode.
        let unplaced = columns.iter().zip(&totals).filter(|(column, _)| column.place.is_none());
        let unplaced = unplaced.map(|(it, &total)| (it.field.clone(), it.form, total));
        let mut own = self.allocate_outputs(tables.rows(), unplaced)?.into_iter().map(Arc::new);
        let outputs: Vec<_> =
            columns.iter().flat_map(|it| it.place.clone().or_else(|| own.next())).collect();
        let payload_lens =
            columns.iter().zip(&totals).map(|(it, &total)| it.form.payload_len(total));
        let payloads = self.allocate_together(&payload_lens.collect::<Vec<_>>(), false)?;
        let page_starts = self.store(&page_starts)?;
        // A place keeps its payloads, so nothing that can make the job start again may follow this.
        let infos = self.scratch(columns.len() * size_of::<ColumnInfo>() / 8)?;
        let mut targets = Vec::with_capacity(columns.len());
        for ((column, output), payload) in columns.iter().zip(&outputs).zip(payloads) {
            let first_row = if column.place.is_some() { batch.first_row } else { 0 };
            let categories = column.categories.as_ref().map_or(0, |keys| keys.window(0).address);
            let target = output.open(self, first_row, tables.rows(), payload)?;
            targets.push(ColumnInfo { categories, ..target });
        }
        // Flat pages have no starts, and any address tells their kernel not to measure.
        let starts = page_starts.address().max(1);
        let all = PageRange { columns: infos.address(), starts, ..all };
        // SAFETY: each output has the batch's rows, and room for what its pages have measured.
        unsafe {
            self.store_in(&infos, &words_of(&targets))?;
            self.launch(DecodeText(all.only(text)))?;
            self.launch(DecodeLists(all.only(lists)))?;
            self.launch(DecodeValues(all.only(flat)))?;
        }
        let verdict = self.fetch_verdict(&results.slice(0..8 * first_size))?;

        let mut decoded = Vec::with_capacity(columns.len());
        for ((column, output), nulls) in columns.iter().zip(outputs).zip(verdict[1..].chunks(2)) {
            output.add_rows(tables.rows(), nulls[0] as usize, nulls[1] as usize);
            let finish = || output.finish(self.engine.id, column.categories.as_ref());
            decoded.push(column.place.is_none().then(finish).transpose()?);
        }
        Ok(decoded)
    }

    fn store_columns(&mut self, columns: impl Iterator<Item = ColumnInfo>) -> Result<DeviceBuffer> {
        self.store(&words_of(&columns.collect::<Vec<_>>()))
    }

    /// Waits for the kernels, and returns their results unless one has refused a page.
    fn fetch_verdict(&mut self, results: &DeviceBuffer) -> Result<Vec<u64>> {
        self.wait_asleep()?;
        let words = self.download::<u64>(results.window(0..results.len()))?;
        if words[0] == 0 { Ok(words) } else { Err(refusal("a kernel refused a page")) }
    }
}

fn words_of(columns: &[ColumnInfo]) -> Vec<u64> {
    as_bytes(columns).as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
}

/// Returns each column's items or bytes of payload, and where each measured page's start.
fn add_up(batch: &PageBatch, sizes: &[u64]) -> Result<(Vec<usize>, Vec<u64>)> {
    let mut totals = Vec::with_capacity(batch.columns.len());
    let mut page_starts = Vec::with_capacity(sizes.len());
    let mut bytes = 0;
    for (column, pages) in batch.columns.iter().zip(batch.tables.pages_by_column()) {
        let sizes = sizes.get(pages).unwrap_or_default().iter().map(|&size| size as usize);
        let total = sizes.clone().fold(0, usize::saturating_add);
        if total > MAX_PAYLOAD || !column.form.allows_total(batch.tables.rows(), total) {
            return Err(refusal("a column cannot hold what its pages measure"));
        }
        page_starts.extend(starts(sizes).map(|start| start as u64));
        bytes += column.form.measured_bytes(total);
        totals.push(total);
    }
    if bytes > batch.most_bytes {
        return Err(refusal("a batch is far larger than its headers suggested"));
    }
    Ok((totals, page_starts))
}
