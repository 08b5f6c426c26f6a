//! The command line's grammar.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::PossibleValuesParser;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use pinframe::arrow_schema::DataType;
use pinframe::{Device, DeviceBuilder, DeviceSelector, Loader};

/// Moves Arrow columns to a GPU and back, and measures how fast.
#[derive(Parser)]
#[command(name = "pinframe", version)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) options: Options,
}

impl Args {
    /// Parses the process's arguments, and exits on wrong usage.
    pub(crate) fn read() -> Self {
        let args = Self::parse();
        if let Command::Load(load) = &args.command
            && let Some(from) = load.type_cast_twice()
        {
            let message = format!("--cast and --cast-lossy name {from} more than once");
            Self::command().error(ErrorKind::ArgumentConflict, message).exit();
        }
        args
    }
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Upload a file, download it, compare, and print the rates
    Roundtrip(RoundtripArgs),
    /// Stream files of any size through the device, within a budget
    Load(LoadArgs),
    /// Run benchmark cases beside the ceiling and the baseline
    Bench(BenchArgs),
    /// Describe this machine, measure its ceilings, and say what to change
    Doctor,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Options of every command")]
pub(crate) struct Options {
    /// auto, cuda:N or host; auto is $PINFRAME_DEVICE, else cuda:0, else host
    #[arg(long, global = true, default_value = "auto")]
    pub(crate) device: DeviceSelector,
    /// Threads that stage ordinary memory [default: from the CPU quota]
    #[arg(long, global = true, value_name = "N", value_parser = count)]
    threads: Option<NonZeroUsize>,
    /// CUDA streams in each direction
    #[arg(long, global = true, value_name = "N", value_parser = count)]
    streams: Option<NonZeroUsize>,
    /// Send every byte at its full width
    #[arg(long, global = true)]
    no_packing: bool,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

impl Options {
    pub(crate) fn device_builder(&self) -> DeviceBuilder {
        let mut builder = Device::builder().device(self.device).packing(!self.no_packing);
        if let Some(threads) = self.threads {
            builder = builder.threads(threads.get());
        }
        if let Some(streams) = self.streams {
            builder = builder.streams(streams.get());
        }
        builder
    }
}

/// How a command reads a file.
#[derive(clap::Args)]
pub(crate) struct ReadArgs {
    /// The HDF5 dataset or group, or the array in an .npz; / is all of them [default: the only one]
    #[arg(long, value_name = "PATH")]
    dataset: Option<String>,
    /// Read Parquet's INT96 times in nanoseconds, which hold only the years 1678 to 2261
    #[arg(long)]
    int96_nanoseconds: bool,
    /// Accept an IPC stream that has no end marker, and so may have been cut off
    #[arg(long)]
    allow_unterminated: bool,
}

impl ReadArgs {
    pub(crate) fn apply_to(&self, loader: Loader) -> Loader {
        let loader = loader
            .int96_nanoseconds(self.int96_nanoseconds)
            .allow_unterminated(self.allow_unterminated);
        match &self.dataset {
            Some(path) => loader.dataset(path),
            None => loader,
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct RoundtripArgs {
    /// An Arrow IPC, Parquet, NumPy or HDF5 file, or a folder or glob of them
    pub(crate) file: PathBuf,
    #[command(flatten)]
    pub(crate) reading: ReadArgs,
    /// Write what came back: as Parquet (.parquet), an Arrow IPC stream (.arrows) or file (.arrow)
    #[arg(long, short, value_name = "OUT")]
    pub(crate) output: Option<PathBuf>,
    /// Send Arrow batches or a Polars frame, which needs the feature `polars`
    #[arg(long, value_name = "FORM", default_value = "arrow")]
    pub(crate) via: Via,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Via {
    Arrow,
    Polars,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum DecoderArg {
    Auto,
    Host,
    Device,
}

#[derive(clap::Args)]
pub(crate) struct LoadArgs {
    /// Arrow IPC, Parquet, NumPy or HDF5 files, folders or globs, whose rows follow each other
    #[arg(value_name = "SOURCE", required = true)]
    pub(crate) sources: Vec<PathBuf>,
    /// Make no columns of key=value folders
    #[arg(long)]
    pub(crate) no_partitions: bool,
    /// The most device memory to use, such as 1GiB or 500MB [default: all of it]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub(crate) budget: Option<usize>,
    #[command(flatten)]
    pub(crate) reading: ReadArgs,
    /// Only this column; repeat it for more
    #[arg(long = "column", value_name = "NAME")]
    pub(crate) columns: Option<Vec<String>>,
    /// Only these rows, such as 100..200 or ..1000
    #[arg(long, value_name = "RANGE", value_parser = range)]
    pub(crate) rows: Option<Range<usize>>,
    /// Only this block of an HDF5 dataset, such as ..100,8..16
    #[arg(long, value_name = "RANGES", value_delimiter = ',', value_parser = range)]
    pub(crate) block: Option<Vec<Range<usize>>>,
    /// Change a number type, such as Int64=Int32, and fail if a value would change
    #[arg(long, value_name = "FROM=TO", value_parser = cast)]
    pub(crate) cast: Vec<(DataType, DataType)>,
    /// Change a number type, such as Float64=Float32, even where values change
    #[arg(long, value_name = "FROM=TO", value_parser = cast)]
    pub(crate) cast_lossy: Vec<(DataType, DataType)>,
    /// Who decodes Parquet's pages
    #[arg(long, value_name = "WHO", default_value = "auto")]
    pub(crate) decoder: DecoderArg,
    /// Write the batches: as Parquet (.parquet), an Arrow IPC stream (.arrows) or file (.arrow)
    #[arg(long, short, value_name = "OUT")]
    pub(crate) output: Option<PathBuf>,
}

impl LoadArgs {
    fn type_cast_twice(&self) -> Option<&DataType> {
        let mut seen = HashSet::new();
        self.cast
            .iter()
            .chain(&self.cast_lossy)
            .map(|(from, _)| from)
            .find(|&from| !seen.insert(from))
    }
}

#[derive(clap::Args)]
pub(crate) struct BenchArgs {
    /// The cases to run, which --list names [default: all, or with --data the real-* ones]
    #[arg(value_name = "CASE", value_parser = case_names(), hide_possible_values = true)]
    pub(crate) cases: Vec<String>,
    /// The table that the real-* and train-* cases repeat: any that `load` reads [default: the
    /// bundled flights]
    #[arg(long, value_name = "FILE")]
    pub(crate) data: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) reading: ReadArgs,
    /// Shrink the workloads to this share, up to 1 [default: the largest that fits]
    #[arg(long, value_name = "S", value_parser = share)]
    pub(crate) scale: Option<f64>,
    /// Timed runs of each case
    #[arg(long, value_name = "N", default_value = "5", value_parser = count)]
    pub(crate) runs: NonZeroUsize,
    /// Write the cases' files in this folder, and keep them [default: a temporary one]
    #[arg(long, value_name = "FOLDER")]
    pub(crate) files: Option<PathBuf>,
    /// Name the cases and run nothing
    #[arg(long)]
    pub(crate) list: bool,
}

fn case_names() -> PossibleValuesParser {
    PossibleValuesParser::new(pinframe_benches::cases().iter().map(|case| case.name))
}

fn count(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().or(Err("expected a whole number, 1 or more"))
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&share| share > 0.0 && share <= 1.0)
        .ok_or("expected a number above 0 and at most 1")
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = text.parse::<ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok());
    bytes.filter(|&bytes| bytes > 0).ok_or("expected a size, such as 1GiB or 500MB")
}

fn range(text: &str) -> Result<Range<usize>, &'static str> {
    let bound = |text: &str, open| if text.is_empty() { Some(open) } else { text.parse().ok() };
    text.split_once("..")
        .and_then(|(start, end)| Some(bound(start, 0)?..bound(end, usize::MAX)?))
        .filter(|range| range.start <= range.end)
        .ok_or("expected START..END, of which either may be left out")
}

fn cast(text: &str) -> Result<(DataType, DataType), &'static str> {
    let number =
        |name: &str| name.parse().ok().filter(|it: &DataType| it.is_integer() || it.is_floating());
    text.split_once('=')
        .and_then(|(from, to)| number(from).zip(number(to)))
        .ok_or("expected two of Arrow's integer or float types, such as Float64=Float32")
}
