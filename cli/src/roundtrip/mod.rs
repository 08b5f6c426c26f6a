//! `pinframe roundtrip`: a file to the device and back, checked and timed.

mod payload;
mod summary;

use std::path::Path;
use std::time::Instant;

use indicatif::ProgressBar;
use pinframe::Device;

use self::payload::Payload;
use self::summary::{Summary, Times};
use crate::args::{Options, RoundtripArgs, Via};
use crate::console::{self, Failure};
use crate::link::{Ceilings, Link};
use crate::output::Destination;
use crate::{input, report};

/// The number is odd, so that the median is one of the runs.
const WARM_RUNS: usize = 5;

pub(crate) fn run(args: &RoundtripArgs, options: &Options) -> Result<(), Failure> {
    if matches!(args.via, Via::Polars) && !cfg!(feature = "polars") {
        let advice =
            "--via polars needs a build with Polars: cargo build --release --features polars";
        return Err(Failure::Message(advice.into()));
    }
    let file = args.file.as_path();
    let output = args.output.as_deref();
    let destination = output.map(Destination::check).transpose()?;
    let device = options.device_builder().build()?;

    let progress = console::progress(WARM_RUNS + 3);
    progress.set_message(format!("reading {}", file.display()));
    let memory_limit = device.settings().memory_limit;
    let input = input::read(file, &args.reading, destination.as_ref(), memory_limit)?;
    let trips = Trips { device: &device, file, destination, progress: &progress };
    let Measured { bytes, upload, download } = match args.via {
        Via::Arrow => trips.measure(&input.table)?,
        #[cfg(feature = "polars")]
        Via::Polars => trips.measure(&crate::frame::import(&input.table, file)?)?,
        #[cfg(not(feature = "polars"))]
        Via::Polars => unreachable!("it was refused before the file was read"),
    };

    // The ceilings come last, so that they warm nothing for the first call.
    progress.set_message("measuring the ceilings");
    let is_gpu = device.info().is_gpu();
    let summary = Summary {
        file,
        output,
        input: &input,
        via: args.via,
        bytes,
        device: report::device(device.info()),
        link: Link::of(device.info()),
        ceilings: is_gpu.then(|| Ceilings::measure(&device).map_err(|error| error.to_string())),
        upload,
        download,
    };
    drop(progress);

    for warning in &input.warnings {
        console::complain(warning);
    }
    if options.json {
        console::print(report::join([report::device_fields(device.info()), summary.to_json()]))
    } else {
        console::print(summary.to_text())
    }
}

/// The state that all the round trips of one run share.
struct Trips<'a> {
    device: &'a Device,
    file: &'a Path,
    destination: Option<Destination<'a>>,
    progress: &'a ProgressBar,
}

struct Measured {
    bytes: usize,
    upload: Times,
    download: Times,
}

/// One upload of the whole table and one download of it.
struct Trip<P> {
    returned: P,
    bytes: usize,
    upload_seconds: f64,
    download_seconds: f64,
}

impl Trips<'_> {
    /// Makes the first trip and the warm ones, checks the first and the last, and writes the last.
    fn measure<P: Payload>(&self, sent: &P) -> Result<Measured, Failure> {
        self.progress.inc(1);
        self.progress.set_message("first round trip");
        let mut trip = self.make(sent)?;
        self.verify(sent, &trip.returned)?;
        let mut uploads = vec![trip.upload_seconds];
        let mut downloads = vec![trip.download_seconds];

        self.progress.set_message("warm round trips");
        for _ in 0..WARM_RUNS {
            self.progress.inc(1);
            // The previous trip's memory goes back to the pools, where the next trip finds it.
            drop(trip);
            trip = self.make(sent)?;
            uploads.push(trip.upload_seconds);
            downloads.push(trip.download_seconds);
        }
        self.verify(sent, &trip.returned)?;

        self.progress.inc(1);
        if let Some(destination) = &self.destination {
            self.progress.set_message("writing the output");
            let table = trip.returned.into_table(self.device);
            let table = table.map_err(|error| self.failed("conversion to Arrow", error))?;
            let mut output = destination.begin(&table.schema)?;
            for batch in &table.batches {
                output.write(batch)?;
            }
            output.finish()?;
        }
        Ok(Measured {
            bytes: trip.bytes,
            upload: Times::of(uploads),
            download: Times::of(downloads),
        })
    }

    fn make<P: Payload>(&self, sent: &P) -> Result<Trip<P>, Failure> {
        let start = Instant::now();
        let resident = sent.upload(self.device).map_err(|error| self.failed("upload", error))?;
        let turn = Instant::now();
        let returned = P::download(self.device, &resident, sent);
        let end = Instant::now();
        Ok(Trip {
            returned: returned.map_err(|error| self.failed("download", error))?,
            bytes: resident.bytes(),
            upload_seconds: (turn - start).as_secs_f64(),
            download_seconds: (end - turn).as_secs_f64(),
        })
    }

    fn verify<P: Payload>(&self, sent: &P, returned: &P) -> Result<(), Failure> {
        match sent.difference(returned) {
            None => Ok(()),
            Some(difference) => Err(Failure::of_file(
                self.file,
                format_args!("what came back is not what was sent: {difference}"),
            )),
        }
    }

    fn failed(&self, step: &str, error: pinframe::Error) -> Failure {
        Failure::of_file(self.file, format_args!("the {step} failed: {error}"))
    }
}
