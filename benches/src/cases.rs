//! The list of cases.

use crate::background::Background;
use crate::files::InputFile;
use crate::real::{Extract, RealMethod};
use crate::sharing::CallStyle;
use crate::training::TrainingSource;
use crate::{Direction, Reshape, Workload};
use pinframe::MatrixOrder;

/// One thing that the benchmarks measure.
#[derive(Debug)]
pub struct Case {
    /// The case's name on the command line.
    pub name: &'static str,
    /// A few words on what the case times.
    pub about: &'static str,
    pub(crate) work: Work,
}

impl Case {
    /// Returns whether the case repeats the table that the user names.
    pub fn needs_table(&self) -> bool {
        matches!(self.work, Work::Real(..) | Work::Train(_))
    }

    /// Returns whether the case transfers a real table.
    pub fn is_real(&self) -> bool {
        matches!(self.work, Work::Real(..))
    }

    /// Returns the workload and the operation, if the case stays on the device.
    pub fn reshape(&self) -> Option<(Workload, Reshape)> {
        match self.work {
            Work::Reshape(workload, reshape) => Some((workload, reshape)),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    Transfer(Data, Method, Conditions),
    Real(Extract, RealMethod),
    Reshape(Workload, Reshape),
    Shared(SharedCase),
    Export,
    LoadWhole(InputFile),
    LoadBesideKernels,
    Train(TrainingSource),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Conditions {
    Defaults,
    Threads(usize),
    Beside(Background),
}

/// The cases in which several transfers share the device.
#[derive(Clone, Copy, Debug)]
pub(crate) enum SharedCase {
    FairDownload(CallStyle),
    FairUpload(CallStyle),
    ConcurrentDownload,
    Duplex,
}

/// What a case moves, and in which form.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Data {
    Batch(Workload),
    /// 4,000 batches of 8,192 rows, which go through the stream adapters.
    Stream,
    #[cfg(feature = "polars")]
    TallFrame,
    /// A frame of 1,000 chunks, which the upload merges.
    #[cfg(feature = "polars")]
    LineitemFrame,
}

impl Data {
    /// Returns whether any buffer is long enough for packing to consider it.
    pub(crate) fn has_long_buffers(self) -> bool {
        !matches!(self, Self::Stream | Self::Batch(Workload::Wide(_) | Workload::Tiny))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Method {
    Download,
    DownloadUnpinned,
    DownloadCold,
    DownloadSecond,
    Ladder,
    Upload,
    UploadPinned,
    UploadCold,
}

impl Method {
    pub(crate) fn direction(self) -> Direction {
        match self {
            Self::Download
            | Self::DownloadUnpinned
            | Self::DownloadCold
            | Self::DownloadSecond
            | Self::Ladder => Direction::Download,
            _ => Direction::Upload,
        }
    }
}

/// Returns every case. The cases of one workload are adjacent, so that it is generated once.
pub fn cases() -> &'static [Case] {
    use Background::*;
    use CallStyle::*;
    use Conditions::*;
    use Extract::{Chunks, Megabytes, Slice};
    use MatrixOrder::*;
    use Method::*;
    use Reshape::*;
    use SharedCase::*;
    use Workload::*;
    const fn case(
        name: &'static str,
        workload: Workload,
        method: Method,
        about: &'static str,
    ) -> Case {
        of(name, Data::Batch(workload), method, about)
    }
    const fn of(name: &'static str, data: Data, method: Method, about: &'static str) -> Case {
        Case { name, about, work: Work::Transfer(data, method, Defaults) }
    }
    const fn under(
        name: &'static str,
        workload: Workload,
        method: Method,
        conditions: Conditions,
    ) -> Case {
        let about = match conditions {
            Defaults | Threads(_) => "on that many threads",
            Beside(BusyCores) => "while a thread computes on each core",
            Beside(LongKernel) => "while one kernel fills the GPU",
        };
        Case { name, about, work: Work::Transfer(Data::Batch(workload), method, conditions) }
    }
    const fn on_device(
        name: &'static str,
        workload: Workload,
        reshape: Reshape,
        about: &'static str,
    ) -> Case {
        Case { name, about, work: Work::Reshape(workload, reshape) }
    }
    const fn shared(name: &'static str, kind: SharedCase, about: &'static str) -> Case {
        Case { name, about, work: Work::Shared(kind) }
    }
    const fn load(name: &'static str, file: InputFile, about: &'static str) -> Case {
        Case { name, about, work: Work::LoadWhole(file) }
    }
    const fn real(
        name: &'static str,
        extract: Extract,
        method: RealMethod,
        about: &'static str,
    ) -> Case {
        Case { name, about, work: Work::Real(extract, method) }
    }
    const CASES: &[Case] = &[
        case("tall-download", Tall, Download, "10 GB of Int64 and Float64, warm pool"),
        case("tall-download-cold", Tall, DownloadCold, "a new Device's first call"),
        case("tall-download-second", Tall, DownloadSecond, "its second, which pins the rest"),
        case("tall-download-unpinned", Tall, DownloadUnpinned, "into ordinary memory"),
        case("tall-upload", Tall, Upload, "from ordinary memory"),
        case("tall-upload-cold", Tall, UploadCold, "a new Device's first call"),
        case("tall-upload-pinned", Tall, UploadPinned, "a download, sent back"),
        under("tall-download-2-threads", Tall, Download, Threads(2)),
        under("tall-download-4-threads", Tall, Download, Threads(4)),
        under("tall-download-8-threads", Tall, Download, Threads(8)),
        under("tall-download-16-threads", Tall, Download, Threads(16)),
        under("tall-upload-2-threads", Tall, Upload, Threads(2)),
        under("tall-upload-4-threads", Tall, Upload, Threads(4)),
        under("tall-upload-8-threads", Tall, Upload, Threads(8)),
        under("tall-upload-16-threads", Tall, Upload, Threads(16)),
        under("tall-upload-pinned-2-threads", Tall, UploadPinned, Threads(2)),
        under("tall-upload-pinned-4-threads", Tall, UploadPinned, Threads(4)),
        under("tall-upload-pinned-8-threads", Tall, UploadPinned, Threads(8)),
        under("tall-upload-pinned-16-threads", Tall, UploadPinned, Threads(16)),
        under("tall-download-busy-cores", Tall, Download, Beside(BusyCores)),
        under("tall-upload-busy-cores", Tall, Upload, Beside(BusyCores)),
        under("tall-download-long-kernel", Tall, Download, Beside(LongKernel)),
        under("tall-upload-long-kernel", Tall, Upload, Beside(LongKernel)),
        case("ladder", Tall, Ladder, "what each idea buys a download of tall"),
        Case {
            name: "export",
            about: "tall through the C Device interface and back",
            work: Work::Export,
        },
        on_device("concat", Tall, Concat, "100 uneven batches of tall into one, on the device"),
        on_device("cast", Tall, Cast, "tall to Int32, checked, and to Float32, lossy"),
        on_device("filter", Tall, Filter, "a random half of tall's rows, by a mask"),
        on_device("take", Tall, Take, "half of tall's rows, in random order"),
        on_device("matrix", Tall, Matrix(RowMajor), "tall to a row-major Float32 matrix"),
        on_device("matrix-column-major", Tall, Matrix(ColumnMajor), "the same, column by column"),
        on_device("expression", Tall, Expression, "a * b + c > d, over Float64 columns of tall"),
        on_device("reduce", Tall, Reduce, "the sum, minimum and maximum of each column of tall"),
        case("random-download", Random(1.0), Download, "10 GB of random bits"),
        case("random-upload", Random(1.0), Upload, "from ordinary memory"),
        under("random-upload-4-threads", Random(1.0), Upload, Threads(4)),
        shared("fair-download", FairDownload(Blocking), "random beside 64 KiB downloads"),
        shared("fair-download-async", FairDownload(Async), "the small ones as futures"),
        shared("fair-upload", FairUpload(Blocking), "random beside 64 KiB uploads"),
        shared("fair-upload-async", FairUpload(Async), "the small ones as futures"),
        shared("concurrent-download", ConcurrentDownload, "64 tasks, 8 MiB of random bits each"),
        shared("duplex", Duplex, "random down and up at once, pinned"),
        case("random-1gb-download", Random(0.1), Download, "a tenth of the rows"),
        case("random-1gb-upload", Random(0.1), Upload, "a tenth of the rows"),
        case("random-100mb-download", Random(0.01), Download, "a hundredth of the rows"),
        case("random-100mb-upload", Random(0.01), Upload, "a hundredth of the rows"),
        case("lineitem-download", Lineitem, Download, "TPC-H lineitem at scale 5"),
        case("lineitem-upload", Lineitem, Upload, "from ordinary memory"),
        on_device("lineitem-filter", Lineitem, Filter, "a random half of the rows, on the device"),
        case("nested-download", Nested, Download, "2 GB of nested columns, sliced"),
        case("nested-upload", Nested, Upload, "from ordinary memory"),
        case("wide-download", Wide(1000), Download, "1,000 columns of 1,024 rows"),
        case("wide-upload", Wide(1000), Upload, "from ordinary memory"),
        case("wide-10000-download", Wide(10_000), Download, "ten times the columns"),
        case("wide-10000-upload", Wide(10_000), Upload, "ten times the columns"),
        case("tiny-download", Tiny, Download, "the latency of one column of 128 rows"),
        case("tiny-upload", Tiny, Upload, "from ordinary memory"),
        of("batches-download", Data::Stream, Download, "a stream of 4,000 batches of 8,192 rows"),
        of("batches-upload", Data::Stream, Upload, "from ordinary memory, unmerged"),
        real("real-1mb-upload", Megabytes(1), RealMethod::Upload, "1 MB of a real table"),
        real("real-1mb-download", Megabytes(1), RealMethod::Download, "the same, down"),
        real("real-4mb-upload", Megabytes(4), RealMethod::Upload, "4 MB of a real table"),
        real("real-4mb-download", Megabytes(4), RealMethod::Download, "the same, down"),
        real("real-16mb-upload", Megabytes(16), RealMethod::Upload, "16 MB of a real table"),
        real("real-16mb-download", Megabytes(16), RealMethod::Download, "the same, down"),
        real(
            "real-16mb-upload-long-kernel",
            Megabytes(16),
            RealMethod::UploadBesideLongKernel,
            "while one kernel fills the GPU",
        ),
        real(
            "real-16mb-upload-flood",
            Megabytes(16),
            RealMethod::UploadFlood,
            "without a pause, and what that costs kernels",
        ),
        real("real-64mb-upload", Megabytes(64), RealMethod::Upload, "64 MB of a real table"),
        real("real-64mb-download", Megabytes(64), RealMethod::Download, "the same, down"),
        real("real-1gb-upload", Megabytes(1000), RealMethod::Upload, "1 GB of a real table"),
        real("real-1gb-download", Megabytes(1000), RealMethod::Download, "the same, down"),
        real("real-chunks-upload", Chunks, RealMethod::Upload, "1 GB in chunks of 50,000 rows"),
        real("real-chunks-download", Chunks, RealMethod::Download, "the same, down"),
        real("real-slice-upload", Slice, RealMethod::Upload, "a slice of a tenth of 1 GB"),
        real("real-filter-upload", Extract::Filter, RealMethod::Upload, "a random quarter of it"),
        load("load-ipc", InputFile::Ipc, "2.5 GB of tall, from a cached Arrow IPC file"),
        Case {
            name: "load-overlap",
            about: "the same in batches, beside kernels that take as long",
            work: Work::LoadBesideKernels,
        },
        load("load-npy", InputFile::Npy, "a Float32 matrix of 2.5 GB"),
        load("load-hdf5", InputFile::Hdf5, "the same, contiguous"),
        load("load-hdf5-gzip", InputFile::Hdf5Gzip, "the same, in gzip chunks of 1 MiB"),
        load("load-parquet", InputFile::Parquet, "TPC-H lineitem at scale 10, with Snappy"),
        load("load-folder", InputFile::Folder, "the same rows in 1,000 files"),
        Case {
            name: "train-resident",
            about: "shuffled steps of 8,192 rows, from 1 GB of a real table's numbers",
            work: Work::Train(TrainingSource::Resident),
        },
        Case {
            name: "train-parquet",
            about: "the same from Parquet, at four times the device's budget",
            work: Work::Train(TrainingSource::Parquet),
        },
        #[cfg(feature = "polars")]
        of("polars-tall-download", Data::TallFrame, Download, "tall, to a frame"),
        #[cfg(feature = "polars")]
        of("polars-tall-upload", Data::TallFrame, Upload, "from a frame in ordinary memory"),
        #[cfg(feature = "polars")]
        of(
            "polars-lineitem-download",
            Data::LineitemFrame,
            Download,
            "one batch, with Categorical and Enum",
        ),
        #[cfg(feature = "polars")]
        of("polars-lineitem-upload", Data::LineitemFrame, Upload, "in 1,000 chunks, merged"),
    ];
    CASES
}
