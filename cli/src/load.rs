//! `pinframe load`: files of any size through the device, a batch at a time.

use std::time::Instant;

use indicatif::{HumanCount, ProgressBar};
use pinframe::{Device, LoadBatches, LoadOptions, Loader};
use serde_json::json;

use crate::args::{LoadArgs, Options};
use crate::console::{self, Failure};
use crate::input;
use crate::output::{Destination, Output};
use crate::report::{self, fact};

#[derive(Default)]
struct Totals {
    rows: usize,
    batches: usize,
    bytes: usize,
}

pub(crate) fn run(args: &LoadArgs, options: &Options) -> Result<(), Failure> {
    let output = args.output.as_deref();
    let destination = output.map(Destination::check).transpose()?;
    let builder = options.device_builder();
    let device =
        args.budget.into_iter().fold(builder, |it, bytes| it.device_budget(bytes)).build()?;

    let start = Instant::now();
    let (totals, columns, warnings) = input::contained(&args.sources, || {
        let dataset = loader(args).open()?;
        if let Some(destination) = &destination {
            destination.check_against(&dataset)?;
        }
        let progress = console::progress(dataset.num_rows().unwrap_or(0));
        let (columns, warnings) = (dataset.schema().fields().len(), dataset.warnings().to_vec());
        let batches = device.load_batches(dataset, &load_options(args))?;
        let output = destination.as_ref().map(|it| it.begin(batches.schema())).transpose()?;
        Ok((stream(&device, batches, output, &progress)?, columns, warnings))
    })?;
    let seconds = start.elapsed().as_secs_f64();
    warnings.iter().for_each(|warning| console::complain(warning));

    let (memory, Totals { rows, batches, bytes }) = (device.statistics().device, totals);
    let gb_per_s = bytes as f64 / seconds / 1e9;
    if options.json {
        let fields = json!({
            "rows": rows,
            "columns": columns,
            "batches": batches,
            "bytes": bytes,
            "seconds": seconds,
            "gb_per_s": gb_per_s,
            "device_budget": memory.budget,
            "peak_device_bytes": memory.peak,
            "warnings": warnings,
        });
        return console::print(report::join([report::device_fields(device.info()), fields]));
    }
    let (rows, bytes) = (HumanCount(rows as u64), report::bytes(bytes));
    let (peak, budget) = (report::bytes(memory.peak), report::bytes(memory.budget));
    let mut lines = vec![
        fact("device", report::device(device.info())),
        fact("loaded", format_args!("rows {rows}, columns {columns}, batches {batches}")),
        fact("speed", format_args!("{bytes} in {}, {gb_per_s:.2} GB/s", report::duration(seconds))),
        fact("memory", format_args!("at most {peak} on the device, of a budget of {budget}")),
    ];
    lines.extend(output.map(|path| fact("output", path.display())));
    lines.extend(report::caveats(device.info().is_gpu()).map(str::to_owned));
    console::print(lines.join("\n"))
}

fn loader(args: &LoadArgs) -> Loader {
    let loader = match args.sources.as_slice() {
        [only] => Loader::file(only),
        several => Loader::files(several),
    };
    let loader = args.reading.apply_to(loader).partitions(!args.no_partitions);
    let loader = args.columns.iter().fold(loader, Loader::columns);
    let loader = args.rows.clone().into_iter().fold(loader, Loader::rows);
    args.block.clone().into_iter().fold(loader, Loader::block)
}

fn load_options(args: &LoadArgs) -> LoadOptions {
    let checked = args.cast.iter().cloned().fold(LoadOptions::new(), |it, (a, b)| it.cast(a, b));
    args.cast_lossy.iter().cloned().fold(checked, |it, (from, to)| it.cast_lossy(from, to))
}

fn stream(
    device: &Device,
    batches: LoadBatches,
    mut output: Option<Output>,
    progress: &ProgressBar,
) -> Result<Totals, Failure> {
    let mut totals = Totals::default();
    for batch in batches {
        let batch = batch?;
        if let Some(output) = &mut output {
            output.write(&device.download(&batch)?)?;
        }
        totals.rows += batch.num_rows();
        totals.batches += 1;
        totals.bytes += batch.bytes();
        progress.inc(batch.num_rows() as u64);
        progress.set_message(format!("{} loaded", report::bytes(totals.bytes)));
    }
    output.map_or(Ok(()), Output::finish).map(|()| totals)
}
