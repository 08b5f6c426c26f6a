//! `pinframe load`: files of any size through the device, a batch at a time.

use std::time::Instant;

use indicatif::HumanCount;
use pinframe::{Decoder, Device, LoadOptions, Loader};
use serde_json::json;

use crate::args::{DecoderArg, LoadArgs, Options};
use crate::console::{self, Failure};
use crate::input;
use crate::output::Destination;
use crate::report::{self, fact};

#[derive(Default)]
struct Totals {
    rows: usize,
    columns: usize,
    batches: usize,
    bytes: usize,
    warnings: Vec<String>,
}

pub(crate) fn run(args: &LoadArgs, options: &Options) -> Result<(), Failure> {
    let output = args.output.as_deref();
    let destination = output.map(Destination::check).transpose()?;
    let mut builder = options.device_builder();
    if let Some(bytes) = args.budget {
        builder = builder.device_budget(bytes);
    }
    let device = builder.build()?;

    let start = Instant::now();
    let totals = input::contained(&args.sources, || load(args, &device, destination.as_ref()))?;
    let seconds = start.elapsed().as_secs_f64();
    let Totals { rows, columns, batches, bytes, warnings } = totals;
    for warning in &warnings {
        console::complain(warning);
    }

    let statistics = device.statistics();
    let memory = statistics.device;
    let gb_per_s = bytes as f64 / seconds / 1e9;
    if options.json {
        let fields = json!({
            "rows": rows,
            "columns": columns,
            "batches": batches,
            "bytes": bytes,
            "bytes_decoded_on_device": statistics.bytes_decoded_on_device,
            "bytes_decoded_on_host": statistics.bytes_decoded_on_host,
            "seconds": seconds,
            "gb_per_s": gb_per_s,
            "device_budget": memory.budget,
            "peak_device_bytes": memory.peak,
            "warnings": warnings,
        });
        return console::print(report::join([report::device_fields(device.info()), fields]));
    }
    let rows = HumanCount(rows as u64);
    let bytes = report::bytes(bytes);
    let peak = report::bytes(memory.peak);
    let budget = report::bytes(memory.budget);
    let mut lines = vec![
        fact("device", report::device(device.info())),
        fact("loaded", format_args!("rows {rows}, columns {columns}, batches {batches}")),
        fact("speed", format_args!("{bytes} in {}, {gb_per_s:.2} GB/s", report::duration(seconds))),
        fact("memory", format_args!("at most {peak} on the device, of a budget of {budget}")),
    ];
    if statistics.bytes_decoded_on_device > 0 {
        let [on_device, on_host] =
            [statistics.bytes_decoded_on_device, statistics.bytes_decoded_on_host]
                .map(|it| report::bytes(it as usize));
        lines.push(fact(
            "decoded",
            format_args!("{on_device} on the device, {on_host} on the host"),
        ));
    }
    lines.extend(output.map(|path| fact("output", path.display())));
    lines.extend(report::caveats(device.info().is_gpu()).map(str::to_owned));
    console::print(lines.join("\n"))
}

fn loader(args: &LoadArgs) -> Loader {
    let mut loader = match args.sources.as_slice() {
        [only] => Loader::file(only),
        several => Loader::files(several),
    };
    loader = args.reading.apply_to(loader).partitions(!args.no_partitions);
    if let Some(columns) = &args.columns {
        loader = loader.columns(columns);
    }
    if let Some(rows) = &args.rows {
        loader = loader.rows(rows.clone());
    }
    if let Some(block) = &args.block {
        loader = loader.block(block.clone());
    }
    loader
}

fn load_options(args: &LoadArgs) -> LoadOptions {
    let mut options = LoadOptions::new().decoder(match args.decoder {
        DecoderArg::Auto => Decoder::Auto,
        DecoderArg::Host => Decoder::Host,
        DecoderArg::Device => Decoder::Device,
    });
    for (from, to) in &args.cast {
        options = options.cast(from.clone(), to.clone());
    }
    for (from, to) in &args.cast_lossy {
        options = options.cast_lossy(from.clone(), to.clone());
    }
    options
}

/// Loads each batch, and writes it to the destination if there is one.
fn load(
    args: &LoadArgs,
    device: &Device,
    destination: Option<&Destination>,
) -> Result<Totals, Failure> {
    let dataset = loader(args).open()?;
    if let Some(destination) = destination {
        destination.check_against(&dataset)?;
    }
    let progress = console::progress(dataset.num_rows().unwrap_or(0));
    let mut totals = Totals {
        columns: dataset.schema().fields().len(),
        warnings: dataset.warnings().to_vec(),
        ..Totals::default()
    };
    let batches = device.load_batches(dataset, &load_options(args))?;
    let mut output = match destination {
        Some(destination) => Some(destination.begin(batches.schema())?),
        None => None,
    };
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
    if let Some(output) = output {
        output.finish()?;
    }
    Ok(totals)
}
