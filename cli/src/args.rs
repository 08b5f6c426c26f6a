//! The command line's grammar.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::{Parser, Subcommand, ValueEnum};
use pinframe::{Device, DeviceBuilder, DeviceSelector};

/// Moves Arrow columns to a GPU and back, and measures how fast.
#[derive(Parser)]
#[command(name = "pinframe", version)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) options: Options,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Upload a file, download it, compare, and print the rates
    Roundtrip(RoundtripArgs),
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
    device: DeviceSelector,
    /// Threads that stage ordinary memory [default: from the CPU quota]
    #[arg(long, global = true, value_name = "N", value_parser = count)]
    threads: Option<NonZeroUsize>,
    /// Streams in the device's pool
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

#[derive(clap::Args)]
pub(crate) struct RoundtripArgs {
    /// An Arrow IPC file, an Arrow IPC stream or a Parquet file
    pub(crate) file: PathBuf,
    /// Write what came back as an Arrow IPC file, or a stream if OUT ends in .arrows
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

#[derive(clap::Args)]
pub(crate) struct BenchArgs {
    /// The cases to run, which --list names [default: all]
    #[arg(value_name = "CASE", value_parser = case_names(), hide_possible_values = true)]
    pub(crate) cases: Vec<String>,
    /// Shrink the workloads to this share, up to 1 [default: the largest that fits]
    #[arg(long, value_name = "S", value_parser = share)]
    pub(crate) scale: Option<f64>,
    /// Timed runs of each case
    #[arg(long, value_name = "N", default_value = "5", value_parser = count)]
    pub(crate) runs: NonZeroUsize,
    /// Name the cases and run nothing
    #[arg(long)]
    pub(crate) list: bool,
}

fn case_names() -> PossibleValuesParser {
    PossibleValuesParser::new(pinframe::bench::cases().iter().map(|case| case.name))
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
