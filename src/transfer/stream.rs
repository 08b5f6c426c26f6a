//! The blocking streams: iterators of batches, to the device and back.

use std::iter::{FusedIterator, Map};
use std::time::{Duration, Instant};
use std::{error, fmt, mem, vec};

use arrow_array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow_schema::{ArrowError, SchemaRef};

use super::batches::{BatchDownload, BatchUpload};
use super::download::DownloadOptions;
use super::engine::Engine;
use super::prefetch::{Amount, BatchTransfer, Prefetch};
use crate::column::DeviceBatch;
use crate::error::{Error, Result};
use crate::settings::Settings;

/// What a stream's source may yield: a batch, a reference to one, or a `Result` of one with any
/// error. The trait is sealed.
///
/// An error arrives as itself if it is pinframe's, and otherwise inside [`Error::Arrow`].
#[expect(private_bounds, reason = "it seals the trait, and hides its methods")]
pub trait StreamItem<Batch>: Yields<Batch> {}

impl<Batch, Item: Yields<Batch>> StreamItem<Batch> for Item {}

pub(crate) trait Yields<Batch> {
    fn into_batch(self) -> Result<Batch>;
}

macro_rules! stream_items {
    ($batch:ty) => {
        impl Yields<$batch> for $batch {
            fn into_batch(self) -> Result<$batch> {
                Ok(self)
            }
        }

        impl Yields<$batch> for &$batch {
            fn into_batch(self) -> Result<$batch> {
                Ok(self.clone())
            }
        }

        impl<E: Into<Box<dyn error::Error + Send + Sync>>> Yields<$batch> for Result<$batch, E> {
            fn into_batch(self) -> Result<$batch> {
                self.map_err(|error| from_source(error.into()))
            }
        }
    };
}

stream_items!(RecordBatch);
stream_items!(DeviceBatch);

/// Keeps an error of pinframe's as it is, and wraps any other.
fn from_source(error: Box<dyn error::Error + Send + Sync>) -> Error {
    error.downcast::<ArrowError>().map_or_else(ArrowError::ExternalError, |arrow| *arrow).into()
}

type Batches<I, Batch> = Map<I, fn(<I as Iterator>::Item) -> Result<Batch>>;

/// Feeds a [`Prefetch`] from an iterator, on the thread that asks for the next batch.
struct PrefetchIter<T: BatchTransfer, Source> {
    /// This is dropped once it has ended, or the stream has failed.
    source: Option<Source>,
    source_is_slow: bool,
    /// The rest of the group that landed last.
    landed: vec::IntoIter<T::Out>,
    prefetch: Prefetch<T>,
}

impl<T: BatchTransfer, Source: Iterator<Item = Result<T::In>>> PrefetchIter<T, Source> {
    fn new(engine: &Engine, settings: &Settings, transfer: T, source: Source) -> Self {
        // Two streams in a row, and their user, must all find room.
        let share = settings.device_budget.min(settings.host_budget) / 4;
        let bytes = share.clamp(1, engine.tuning.prefetch_bytes);
        let limit = Amount { units: engine.tuning.prefetch_batches, bytes };
        let prefetch = Prefetch::new(engine, Box::new(transfer), limit);
        Self {
            source: Some(source),
            source_is_slow: false,
            landed: vec::IntoIter::default(),
            prefetch,
        }
    }

    fn next(&mut self) -> Option<Result<T::Out>> {
        if let Err(forked) = self.prefetch.engine.check_process()
            && !self.prefetch.is_exhausted()
        {
            self.prefetch.fail(forked);
        }
        if self.landed.len() == 0 {
            self.fill_window();
            if let Some(group) = self.prefetch.pending.pop() {
                match self.prefetch.engine.wait(group) {
                    Ok(batches) => self.landed = batches.into_iter(),
                    Err(error) => self.prefetch.fail(error),
                }
            }
        }
        if self.prefetch.is_closed() {
            self.source = None;
        }
        match self.landed.next() {
            Some(batch) => Some(Ok(batch)),
            None => self.prefetch.take_failure().map(Err),
        }
    }

    /// Reads and starts groups, but only as many as keep the link ahead of the user. Reading ahead in a
    /// slow source would gain little, and hold back batches that are ready.
    fn fill_window(&mut self) {
        if self.prefetch.pending.is_empty() {
            self.read_group();
            self.prefetch.start_needed();
        }
        while !self.source_is_slow {
            self.read_group();
            if self.prefetch.start_early().is_none() || self.prefetch.pending.has_oldest_landed() {
                return;
            }
        }
    }

    fn read_group(&mut self) {
        let started = Instant::now();
        let longest = self.prefetch.engine.tuning.longest_grouping;
        while self.prefetch.wants_more()
            && (self.prefetch.waiting().units == 0 || started.elapsed() < longest)
            && let Some(source) = &mut self.source
        {
            match source.next().transpose() {
                Ok(Some(batch)) => self.prefetch.push(batch),
                end => self.prefetch.close(end.err()),
            }
        }
        // A source is slow below a byte a nanosecond.
        let bytes = self.prefetch.waiting().bytes;
        self.source_is_slow = started.elapsed() > longest + Duration::from_nanos(bytes as u64);
    }
}

/// Device batches from a source of host batches; see
/// [`Device::upload_stream`](crate::Device::upload_stream).
#[must_use = "a stream moves nothing until it is iterated"]
pub struct UploadStream<I: Iterator>(PrefetchIter<BatchUpload, Batches<I, RecordBatch>>);

/// Host batches from a source of device batches; see
/// [`Device::download_stream`](crate::Device::download_stream).
#[must_use = "a stream moves nothing until it is iterated"]
pub struct DownloadStream<I: Iterator>(PrefetchIter<BatchDownload, Batches<I, DeviceBatch>>);

impl<I: Iterator<Item: StreamItem<RecordBatch>>> UploadStream<I> {
    pub(crate) fn new(engine: &Engine, settings: &Settings, source: I) -> Self {
        let source = source.map(Yields::into_batch as _);
        Self(PrefetchIter::new(engine, settings, BatchUpload::default(), source))
    }

    /// Merges neighbouring batches of one schema while they come to at most `bytes`, like
    /// [`Device::upload_merged`](crate::Device::upload_merged). Larger batches stay whole, and
    /// those that cannot be merged stay apart. By default nothing is merged.
    pub fn merge_up_to(mut self, bytes: usize) -> Self {
        self.0.prefetch.merge_up_to = bytes;
        self
    }
}

impl<I: Iterator<Item: StreamItem<DeviceBatch>>> DownloadStream<I> {
    pub(crate) fn new(
        engine: &Engine,
        settings: &Settings,
        transfer: BatchDownload,
        source: I,
    ) -> Self {
        Self(PrefetchIter::new(engine, settings, transfer, source.map(Yields::into_batch as _)))
    }

    /// Downloads every batch with these options.
    pub fn with_options(mut self, options: &DownloadOptions) -> Self {
        self.0.prefetch.transfer.options = options.clone();
        self
    }

    /// The same batches for code that takes an Arrow reader. A batch that does not have `schema`
    /// is an error, which ends the reader.
    pub fn into_reader(self, schema: SchemaRef) -> impl RecordBatchReader + use<I> {
        let expected = schema.clone();
        let checked = self.enumerate().map(move |(index, batch)| match batch? {
            batch if *batch.schema_ref() == expected => Ok(batch),
            other => Err(Error::SchemaMismatch {
                batch: index,
                expected: expected.clone(),
                found: other.schema(),
            }
            .into()),
        });
        let until_error = checked.scan(false, |has_failed, batch: Result<_, ArrowError>| {
            (!mem::replace(has_failed, batch.is_err())).then_some(batch)
        });
        RecordBatchIterator::new(until_error.fuse(), schema)
    }
}

macro_rules! stream {
    ($stream:ident, $from:ty => $to:ty) => {
        impl<I: Iterator<Item: StreamItem<$from>>> $stream<I> {
            /// The most batches that are read and not yet handed out, a merged one counting once.
            /// The default is 256. With 1, or 0, the stream reads ahead only to find where a merged
            /// batch ends.
            pub fn in_flight(mut self, batches: usize) -> Self {
                self.0.prefetch.limit.units = batches.max(1);
                self
            }

            /// No further batch is read while those in flight hold this much. The default is
            /// 128 MiB, or a quarter of the device or host budget where that is less.
            pub fn bytes_in_flight(mut self, bytes: usize) -> Self {
                self.0.prefetch.limit.bytes = bytes.max(1);
                self
            }
        }

        impl<I: Iterator<Item: StreamItem<$from>>> Iterator for $stream<I> {
            type Item = Result<$to>;

            fn next(&mut self) -> Option<Self::Item> {
                self.0.next()
            }
        }

        impl<I: Iterator<Item: StreamItem<$from>>> FusedIterator for $stream<I> {}

        impl<I: Iterator> fmt::Debug for $stream<I> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($stream)).finish_non_exhaustive()
            }
        }
    };
}

stream!(UploadStream, RecordBatch => DeviceBatch);
stream!(DownloadStream, DeviceBatch => RecordBatch);
