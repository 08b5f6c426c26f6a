//! Sending each batch's pages, and having them decoded as soon as they have landed.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};

use arrow_array::ArrayRef;
use arrow_schema::{DataType, FieldRef, SchemaRef};

use super::chunk::EncodedChunk;
use super::policy::DeviceDecoding;
use super::source::{PageLayout, PageSource};
use crate::column::DeviceColumn;
use crate::completion::{CallOptions, Role};
use crate::compute::Compute;
use crate::compute::pages::{ColumnForm, PageBatch, PageTables, PagedColumn, refusal};
use crate::error::{Error, Result};
use crate::io::chunk::{ChunkColumn, RowChunk};
use crate::io::pipeline::Pacing;
use crate::io::upload::ReadError;
use crate::system::interrupt;
use crate::transfer::{Computed, Description, Pending, PlainPart};
use crate::tuning::pages::SEGMENT_BYTES;

/// The device's part of one load.
pub(in crate::io) struct PageDecoder {
    /// This handle spills tables, but never waits for memory.
    compute: Compute,
    schema: SchemaRef,
    decoding: DeviceDecoding,
    /// The device's columns in the order of their kernels, each with its index in the dataset.
    order: Arc<[(usize, ColumnForm)]>,
    /// The decoded bytes that a batch is expected to have at most.
    batch_bytes: usize,
    prefetch: usize,
    next_row: usize,
    progress: Arc<BatchProgress>,
}

/// How many batches have reached each stage.
struct BatchProgress {
    started: AtomicUsize,
    landed: AtomicUsize,
    decoded: AtomicUsize,
    /// This closes once the decoder and all its jobs are gone.
    _running: mpsc::Sender<Infallible>,
}

/// One batch's pages, before they are sent.
pub(in crate::io) struct PlannedPages {
    tables: PageTables,
    source: Option<PageSource>,
    /// The categories of each chunk, for each column in [`PageDecoder::order`].
    categories: Vec<Vec<ArrayRef>>,
    rows: usize,
    failure: ReadError,
}

type Decoded = Result<Vec<Option<DeviceColumn>>>;

/// One batch's columns, while the device decodes them.
pub(in crate::io) struct PendingColumns {
    compute: Compute,
    order: Arc<[(usize, ColumnForm)]>,
    /// A batch that found no memory comes back too.
    outcome: mpsc::Receiver<(Decoded, Option<PageBatch>)>,
}

impl PageDecoder {
    pub(in crate::io) fn new(
        compute: &Compute,
        schema: SchemaRef,
        decoding: DeviceDecoding,
        pacing: &Pacing,
        running: mpsc::Sender<Infallible>,
    ) -> Self {
        let forms = decoding.forms.iter().enumerate();
        let mut order: Vec<_> = forms.filter_map(|(index, form)| Some((index, (*form)?))).collect();
        order.sort_by_key(|(_, form)| form.kernel());
        let [started, landed, decoded] = Default::default();
        Self {
            compute: compute.clone(),
            schema,
            decoding,
            order: order.into(),
            batch_bytes: pacing.batch.largest_encoded(),
            prefetch: pacing.prefetch,
            next_row: 0,
            progress: Arc::new(BatchProgress { started, landed, decoded, _running: running }),
        }
    }

    pub(in crate::io) fn decodes(&self, column: usize) -> bool {
        self.decoding.forms[column].is_some()
    }

    /// Lists the pages that these rows lie in, or refuses them.
    pub(in crate::io) fn plan(
        &self,
        chunks: &[RowChunk],
        failure: &ReadError,
    ) -> Result<PlannedPages> {
        let engine = &self.compute.engine;
        let rows = chunks.iter().map(|chunk| chunk.rows).sum();
        let mut tables = PageTables::new(rows)?;
        let core_share = engine.tuning.fixed_core_share.unwrap_or(self.decoding.core_share.0);
        let mut layout = PageLayout::new(SEGMENT_BYTES.min(engine.upload_slot_len()), core_share);
        let mut categories = Vec::with_capacity(self.order.len());
        for &(column, form) in &*self.order {
            tables.add_column(form);
            let slices =
                if form == ColumnForm::Null { Vec::new() } else { slices_of(chunks, column)? };
            categories.push(add_slices(&mut tables, &mut layout, slices)?);
        }
        if self.decoding.is_better_on_host(&tables, self.batch_bytes) {
            return Err(refusal("a batch's pages are too long"));
        }
        let bytes = tables.place_at(layout.end())?;
        let source = layout.into_source(bytes, failure.clone());
        source.start_long_segments(engine.upload_slot_len(), engine.workers())?;
        Ok(PlannedPages {
            tables,
            source: Some(source),
            categories,
            rows,
            failure: failure.clone(),
        })
    }

    /// Adds the pages to an upload as one column of bytes, and then each column's categories.
    pub(in crate::io) fn describe(
        &self,
        pages: &mut PlannedPages,
        description: &mut Description,
    ) -> Result<()> {
        let values = Box::new(pages.source.take().expect("pages are sent once"));
        description.push_plain(
            &DataType::UInt8,
            vec![PlainPart { rows: values.len(), nulls: None, values }],
        );
        for (&(column, _), arrays) in
            self.order.iter().zip(&pages.categories).filter(|it| !it.1.is_empty())
        {
            description
                .push(arrays.iter().map(|array| &**array), Some(self.schema.field(column)))?;
        }
        Ok(())
    }

    /// Has the pages decoded once their upload has landed. `sent` are the columns that [`Self::describe`] added.
    pub(in crate::io) fn start<T>(
        &mut self,
        pages: PlannedPages,
        sent: Vec<DeviceColumn>,
        upload: &Pending<T>,
    ) -> PendingColumns {
        let PlannedPages { tables, categories, rows, failure, .. } = pages;
        let mut sent = sent.into_iter();
        let bytes = sent.next().expect("the pages are a column");
        let column =
            |(&(index, form), categories): (&(usize, ColumnForm), Vec<ArrayRef>)| PagedColumn {
                field: FieldRef::clone(&self.schema.fields()[index]),
                form,
                categories: if categories.is_empty() { None } else { sent.next() },
                place: self.decoding.places[index].clone(),
            };
        let batch = PageBatch {
            tables,
            sent: bytes,
            columns: self.order.iter().zip(categories).map(column).collect(),
            first_row: self.next_row,
            most_bytes: self.decoding.most_measured(self.batch_bytes),
        };
        self.next_row += rows;
        self.adapt_core_share();

        let (report, outcome) = mpsc::channel();
        let options =
            CallOptions { role: Role::Prefetch, ..self.compute.engine.call_options.clone() };
        let compute = self.compute.with_call_options(options);
        let progress = self.progress.clone();
        let pool = compute.engine.blocking_pool.clone();
        // A sender's thread calls this. Even after a failure, only another may drop the handle to the device.
        upload.when_landed(move |landed| {
            progress.landed.fetch_add(1, Ordering::Relaxed);
            pool.end(Box::new(move |has_thread| {
                let was_read = || failure.get().cloned().map_or(Ok(()), Err);
                let ready = landed.and(has_thread).and_then(|()| was_read());
                // SAFETY: the bytes have landed as the tables lay them out, and each batch has rows of its own.
                let decoded = ready.and_then(|()| unsafe { compute.decode_pages(&batch) });
                let batch =
                    Some(batch).filter(|_| matches!(decoded, Err(Error::OutOfMemory { .. })));
                progress.decoded.fetch_add(1, Ordering::Relaxed);
                let _ = report.send((decoded, batch));
                drop((report, compute, progress));
            }));
        });
        PendingColumns { compute: self.compute.clone(), order: self.order.clone(), outcome }
    }

    fn adapt_core_share(&mut self) {
        let decoded = self.progress.decoded.load(Ordering::Relaxed);
        let landed = self.progress.landed.load(Ordering::Relaxed);
        let started = self.progress.started.fetch_add(1, Ordering::Relaxed);
        self.decoding.core_share.adapt(
            started - landed,
            landed.saturating_sub(decoded),
            self.prefetch,
        );
    }
}

impl PendingColumns {
    /// Blocks until the columns are decoded, and puts those that have no place among the dataset's `columns`.
    pub(in crate::io) fn wait(self, columns: &mut [Option<DeviceColumn>]) -> Result<()> {
        let panicked = Error::Internal { reason: "decoding pages panicked" };
        let decoded = match interrupt::receive(&self.outcome)?.ok_or(panicked)? {
            // Now that its user waits for it, the batch may have tables spilled.
            // SAFETY: only a batch that has landed can run short of memory.
            (_, Some(batch)) => unsafe { self.compute.decode_pages(&batch)? },
            (decoded, None) => decoded?,
        };
        for (&(index, _), column) in self.order.iter().zip(decoded) {
            columns[index] = column;
        }
        Ok(())
    }
}

/// A column chunk, and its rows that a batch takes.
type ChunkSlice<'a> = (&'a Arc<OnceLock<EncodedChunk>>, Range<usize>);

/// Returns one column's slices. Where the host decodes other columns, a row group comes in several chunks of
/// rows, which are one slice again here.
fn slices_of(chunks: &[RowChunk], column: usize) -> Result<Vec<ChunkSlice<'_>>> {
    let mut slices: Vec<ChunkSlice<'_>> = Vec::new();
    for chunk in chunks.iter().filter(|chunk| chunk.rows > 0) {
        let ChunkColumn::Encoded(encoded) = &chunk.columns[column] else {
            return Err(refusal("a file does not give a column as pages"));
        };
        let rows = encoded.first_row..encoded.first_row + chunk.rows;
        match slices.last_mut() {
            Some((last, earlier))
                if Arc::ptr_eq(last, &encoded.chunk) && earlier.end == rows.start =>
            {
                earlier.end = rows.end;
            }
            _ => slices.push((&encoded.chunk, rows)),
        }
    }
    Ok(slices)
}

/// Adds the pages of one column, and returns its chunks' categories.
fn add_slices(
    tables: &mut PageTables,
    layout: &mut PageLayout,
    slices: Vec<ChunkSlice<'_>>,
) -> Result<Vec<ArrayRef>> {
    let mut categories = Vec::new();
    let mut entries = 0..0;
    let mut batch_rows = 0..0;
    for (shared, rows) in slices {
        let chunk = shared.get().ok_or(refusal("a chunk's headers were not read"))?;
        let pages = chunk.pages_of(rows.clone());
        let skipped = rows.start - chunk.pages[pages.start].first_row;
        batch_rows = batch_rows.end..batch_rows.end + rows.len();
        entries =
            entries.end..entries.end + chunk.categories.as_ref().map_or(0, |array| array.len());
        categories.extend(chunk.categories.clone());
        tables.add_chunk(
            chunk.format,
            batch_rows.clone(),
            batch_rows.start as i64 - skipped as i64,
            entries.clone(),
        )?;
        if chunk.has_dictionary && chunk.categories.is_none() {
            tables.add_dictionary(chunk.pages[0].shape, layout.add(shared, 0, &chunk.pages[0]))?;
        }
        for index in pages {
            let page = &chunk.pages[index];
            tables.add_page(page.shape, layout.add(shared, index, page))?;
        }
        tables.end_chunk()?;
    }
    Ok(categories)
}
