//! `pinframe roundtrip`: a file to the device and back, checked and timed.

mod summary;

use std::collections::HashSet;
use std::path::Path;
use std::time::Instant;

use pinframe::{Device, DeviceTable};

use self::summary::{Summary, Times};
use crate::args::{Options, RoundtripArgs};
use crate::console::{self, Failure};
use crate::link::{Ceilings, Link};
use crate::output::Destination;
use crate::table::Table;
use crate::{compare, input, report};

/// Odd, so that the median is one of them.
const WARM_RUNS: usize = 5;

pub(crate) fn run(args: &RoundtripArgs, options: &Options) -> Result<(), Failure> {
    let file = args.file.as_path();
    let output = args.output.as_deref();
    let destination = output.map(|path| Destination::check(path, file)).transpose()?;
    let device = options.device_builder().build()?;

    let progress = console::progress(WARM_RUNS + 3);
    progress.set_message(format!("reading {}", file.display()));
    let input = input::read(file, device.settings().memory_limit)?;
    let sent = &input.table;

    progress.inc(1);
    progress.set_message("first round trip");
    let mut trip = Trip::make(&device, sent, file)?;
    trip.verify(sent, file)?;
    let (mut uploads, mut downloads) = (vec![trip.upload_seconds], vec![trip.download_seconds]);

    progress.set_message("warm round trips");
    for _ in 0..WARM_RUNS {
        progress.inc(1);
        // Its memory goes back to the pools, where the next trip finds it.
        drop(trip);
        trip = Trip::make(&device, sent, file)?;
        uploads.push(trip.upload_seconds);
        downloads.push(trip.download_seconds);
    }
    trip.verify(sent, file)?;

    progress.inc(1);
    if let Some(destination) = destination {
        progress.set_message("writing the output");
        destination.write(&trip.returned)?;
    }
    let bytes = trip.bytes;
    drop(trip);

    // Last, so that it warms nothing for the first call.
    progress.set_message("measuring the ceilings");
    let is_gpu = device.info().is_gpu();
    let summary = Summary {
        file,
        output,
        input: &input,
        bytes,
        device: report::device(device.info()),
        link: Link::of(device.info()),
        ceilings: is_gpu.then(|| Ceilings::measure(&device).map_err(|error| error.to_string())),
        upload: Times::of(uploads),
        download: Times::of(downloads),
    };
    drop(progress);

    if let Some(warning) = input.warning {
        console::complain(&format!("{}: warning: {warning}", file.display()));
    }
    if options.json {
        console::print(report::join([report::device_fields(device.info()), summary.to_json()]))
    } else {
        console::print(summary.to_text())
    }
}

/// One upload of the whole table and one download of it.
struct Trip {
    returned: Table,
    bytes: usize,
    upload_seconds: f64,
    download_seconds: f64,
}

impl Trip {
    fn make(device: &Device, sent: &Table, file: &Path) -> Result<Self, Failure> {
        let failed =
            |call, error| Failure::of_file(file, format_args!("the {call} failed: {error}"));
        let start = Instant::now();
        let resident = device.upload(&sent.batches).map_err(|error| failed("upload", error))?;
        let turn = Instant::now();
        let batches = device.download(&resident).map_err(|error| failed("download", error))?;
        let end = Instant::now();
        Ok(Self {
            returned: Table { schema: sent.schema.clone(), batches },
            bytes: distinct_bytes(&resident),
            upload_seconds: (turn - start).as_secs_f64(),
            download_seconds: (end - turn).as_secs_f64(),
        })
    }

    fn verify(&self, sent: &Table, file: &Path) -> Result<(), Failure> {
        match compare::difference(sent, &self.returned.batches) {
            None => Ok(()),
            Some(difference) => Err(Failure::of_file(
                file,
                format_args!("what came back is not what was sent: {difference}"),
            )),
        }
    }
}

/// Unlike `DeviceTable::bytes`, counts a buffer that batches share once, as it travels.
fn distinct_bytes(table: &DeviceTable) -> usize {
    let mut columns: Vec<_> = table.batches().iter().flat_map(|batch| batch.columns()).collect();
    let mut buffers = HashSet::new();
    while let Some(column) = columns.pop() {
        let own = column.buffers().iter().chain(column.validity());
        buffers.extend(own.map(|buffer| (buffer.address(), buffer.len())));
        columns.extend(column.children());
    }
    buffers.iter().map(|(_, bytes)| bytes).sum()
}
