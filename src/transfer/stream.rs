//! Iterators of batches, to the device and back.

use std::collections::HashSet;
use std::iter::{FusedIterator, Map};
use std::{error, fmt, mem};

use arrow_array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow_schema::{ArrowError, SchemaRef};

use self::sealed::Yields;
use super::describe::{Description, Dictionaries};
use super::download::DownloadOptions;
use super::earlier::Earlier;
use super::engine::Engine;
use super::pending::Pending;
use super::pipeline::{Course, Pipeline, Unit};
use crate::column::{DeviceBatch, DeviceColumn, Window};
use crate::driver::Direction;
use crate::error::{Error, Result};
use crate::settings::Settings;

/// What a stream's source may yield: a batch, a reference to one, or a `Result` of one with any
/// error. The trait is sealed.
///
/// An error arrives as itself if it is pinframe's, and otherwise inside [`Error::Arrow`].
pub trait StreamItem<Batch>: Yields<Batch> {}

impl<Batch, Item: Yields<Batch>> StreamItem<Batch> for Item {}

pub(super) mod sealed {
    pub trait Yields<Batch> {
        fn into_batch(self) -> crate::Result<Batch>;
    }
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
                self.map_err(|error| adopt(error.into()))
            }
        }
    };
}

stream_items!(RecordBatch);
stream_items!(DeviceBatch);

fn adopt(error: Box<dyn error::Error + Send + Sync>) -> Error {
    error.downcast::<ArrowError>().map_or_else(ArrowError::ExternalError, |arrow| *arrow).into()
}

type Batches<I, Batch> = Map<I, fn(<I as Iterator>::Item) -> Result<Batch>>;

#[derive(Default)]
struct Up {
    merge_up_to: usize,
    counted: Dictionaries,
    sent: Dictionaries,
}

impl Course for Up {
    type In = RecordBatch;
    type Out = DeviceBatch;

    const DIRECTION: Direction = Direction::Upload;

    fn size(&mut self, batch: &RecordBatch) -> usize {
        Description::size_of(batch.columns(), &mut self.counted)
    }

    fn merges(&self, first: &RecordBatch, next: &RecordBatch, bytes: usize) -> bool {
        bytes <= self.merge_up_to && first.schema_ref() == next.schema_ref()
    }

    fn has_room(&self, bytes: usize) -> bool {
        bytes < self.merge_up_to
    }

    fn forget(&mut self) -> bool {
        self.counted = Dictionaries::default();
        !mem::take(&mut self.sent).is_empty()
    }

    fn launch(
        &mut self,
        engine: &Engine,
        units: &[Unit<RecordBatch>],
        _: usize,
    ) -> Result<Pending<Vec<DeviceBatch>>> {
        engine.upload_batches(units.iter().map(|unit| &unit.batches[..]), Some(&mut self.sent))
    }
}

/// Gives a batch that is cheaper to download, if there is one.
pub(crate) type Trim = Box<dyn Fn(&DeviceBatch) -> Option<DeviceBatch> + Send + Sync>;

struct Down {
    trim: Trim,
    options: DownloadOptions,
    /// The addresses of the last batch's dictionary buffers.
    counted: HashSet<u64>,
    earlier: Earlier,
}

impl Course for Down {
    type In = DeviceBatch;
    type Out = RecordBatch;

    const DIRECTION: Direction = Direction::Download;

    fn size(&mut self, batch: &DeviceBatch) -> usize {
        let (before, mut repeated) = (mem::take(&mut self.counted), 0);
        let mut count = |window: Window<'_>| {
            let is_new = self.counted.insert(window.address) && !before.contains(&window.address);
            repeated += if is_new { 0 } else { window.len };
        };
        let mut bytes = 0;
        for column in batch.columns() {
            column.for_each_window(&mut |window| bytes += window.len);
            column.for_each_dictionary(&mut |values| values.for_each_window(&mut count));
        }
        bytes - repeated
    }

    fn may_fail_on_landing(batch: &DeviceBatch) -> bool {
        !batch.columns().iter().all(DeviceColumn::is_trusted)
    }

    fn forget(&mut self) -> bool {
        self.earlier.forget()
    }

    fn launch(
        &mut self,
        engine: &Engine,
        units: &[Unit<DeviceBatch>],
        own_transfers: usize,
    ) -> Result<Pending<Vec<RecordBatch>>> {
        let trimmed = |batch| (self.trim)(batch).unwrap_or_else(|| batch.clone());
        let batches = units.iter().flat_map(|unit| &unit.batches).map(trimmed).collect();
        self.earlier.pending = own_transfers;
        engine.download_batches(batches, &self.options, Some(&mut self.earlier))
    }
}

/// Device batches from a source of host batches; see
/// [`Device::upload_stream`](crate::Device::upload_stream).
#[must_use = "a stream moves nothing until it is iterated"]
pub struct UploadStream<I: Iterator>(Pipeline<Up, Batches<I, RecordBatch>>);

/// Host batches from a source of device batches; see
/// [`Device::download_stream`](crate::Device::download_stream).
#[must_use = "a stream moves nothing until it is iterated"]
pub struct DownloadStream<I: Iterator>(Pipeline<Down, Batches<I, DeviceBatch>>);

impl<I: Iterator<Item: StreamItem<RecordBatch>>> UploadStream<I> {
    pub(crate) fn new(engine: &Engine, settings: &Settings, source: I) -> Self {
        Self(Pipeline::new(engine, settings, Up::default(), source.map(Yields::into_batch as _)))
    }

    /// Merges neighbouring batches of one schema while they come to at most `bytes`, like
    /// [`Device::upload_merged`](crate::Device::upload_merged). Larger batches stay whole, and
    /// those that cannot be merged stay apart. By default nothing is merged.
    pub fn merge_up_to(mut self, bytes: usize) -> Self {
        self.0.course.merge_up_to = bytes;
        self
    }
}

impl<I: Iterator<Item: StreamItem<DeviceBatch>>> DownloadStream<I> {
    pub(crate) fn new(engine: &Engine, settings: &Settings, trim: Trim, source: I) -> Self {
        let (options, counted, earlier) = Default::default();
        Self(Pipeline::new(
            engine,
            settings,
            Down { trim, options, counted, earlier },
            source.map(Yields::into_batch as _),
        ))
    }

    /// Downloads every batch with these options.
    pub fn with_options(mut self, options: &DownloadOptions) -> Self {
        self.0.course.options = options.clone();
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
                self.0.window.units = batches.max(1);
                self
            }

            /// No further batch is read while those in flight hold this much. The default is
            /// 128 MiB, or a quarter of the device or host budget where that is less.
            pub fn bytes_in_flight(mut self, bytes: usize) -> Self {
                self.0.window.bytes = bytes.max(1);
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
