//! `pinframe bench`: runs the benchmark suite and prints each row as it is measured.

use std::path::{Path, PathBuf};

use pinframe::{Device, Settings};
use pinframe_benches::{
    Case, KernelRates, Latency, Measurement, REAL_FORM, RealTable, Route, Suite,
};
use serde_json::{Value, json};

use crate::args::{BenchArgs, Options};
use crate::console::{self, Failure};
use crate::input;
use crate::link::Link;
use crate::report::{self, fact};

const FLIGHTS: &str = "datasets/flights.parquet";

pub(crate) fn run(args: &BenchArgs, options: &Options) -> Result<(), Failure> {
    // The cases run in the suite's order, whatever the user's, so each workload is generated once.
    let is_chosen = |case: &&Case| match args.cases.as_slice() {
        [] => args.data.is_none() || case.is_real(),
        names => names.iter().any(|name| name == case.name),
    };
    let cases: Vec<&Case> = pinframe_benches::cases().iter().filter(is_chosen).collect();
    if args.list {
        return list(&cases, options.json);
    }

    let builder = options.device_builder();
    let scale = match args.scale {
        Some(scale) => scale,
        None => pinframe_benches::fitting_scale(&builder.clone().build()?),
    };
    let mut suite = Suite::new(builder, scale, args.runs.get())
        .map_err(|failure| Failure::Message(failure.to_string()))?;
    if let Some(folder) = &args.files {
        suite.keep_files_in(folder);
    }
    let data = args.data.clone().or_else(bundled_flights);
    let data = data.as_deref().filter(|_| cases.iter().any(|case| case.needs_table()));
    if let Some(file) = data {
        suite.repeat(real_table(file, args, suite.device())?);
    }
    let device = suite.device().info();
    let link = Link::of(device);
    let peak = link.as_ref().ok().map(|link| link.peak_gb_per_s());
    let conditions = report::join([
        report::device_fields(device),
        json!({
            "scale": scale,
            "threads": suite.device().settings().threads,
            "streams": suite.device().settings().streams,
            "packing": suite.device().settings().packing,
            "pcie_peak_gb_per_s": peak,
        }),
    ]);
    if options.json {
        for caveat in report::caveats(device.is_gpu()) {
            console::complain(caveat);
        }
    } else {
        console::print(heading(&suite, &link, scale, data))?;
    }

    let progress = console::progress(cases.len());
    let mut failed = Vec::new();
    for case in cases {
        progress.set_message(case.name);
        let mut on_step = |step: &str| progress.set_message(format!("{}: {step}", case.name));
        match suite.run(case, &mut on_step) {
            Ok(measurements) => {
                for measurement in &measurements {
                    let line = if options.json {
                        let table = table_fields(case, data);
                        report::join([fields(measurement, peak), table, conditions.clone()])
                            .to_string()
                    } else {
                        row(measurement, peak)
                    };
                    progress.suspend(|| console::print(line))?;
                }
            }
            // One case that does not fit should not cost the others' results.
            Err(failure) => {
                progress.suspend(|| console::complain(&format!("{}: {failure}", case.name)));
                failed.push(case.name);
            }
        }
        progress.inc(1);
    }
    if failed.is_empty() {
        Ok(())
    } else {
        Err(Failure::Message(format!("failed cases: {}", failed.join(", "))))
    }
}

/// Looks for the flights in the working directory, and then in the checkout that was built.
fn bundled_flights() -> Option<PathBuf> {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).parent()?;
    [FLIGHTS.into(), checkout.join(FLIGHTS)].into_iter().find(|path: &PathBuf| path.is_file())
}

fn real_table(file: &Path, args: &BenchArgs, device: &Device) -> Result<RealTable, Failure> {
    let input = input::read(file, &args.reading, None, device.settings().memory_limit)?;
    for warning in &input.warnings {
        console::complain(warning);
    }
    RealTable::new(device, &input.table.batches).map_err(|cause| Failure::of_file(file, cause))
}

fn list(cases: &[&Case], as_json: bool) -> Result<(), Failure> {
    for Case { name, about, .. } in cases {
        if as_json {
            console::print(json!({ "case": name, "about": about }))?;
        } else {
            console::print(format_args!("{name:<32}{about}"))?;
        }
    }
    Ok(())
}

fn table_fields(case: &Case, data: Option<&Path>) -> Value {
    let data = data.map(Path::to_string_lossy);
    if case.is_real() {
        json!({ "data": data, "form": REAL_FORM })
    } else if case.needs_table() {
        json!({ "data": data })
    } else {
        Value::Null
    }
}

fn fields(measurement: &Measurement, peak: Option<f64>) -> Value {
    let mut object = json!({
        "case": measurement.case,
        "direction": match measurement.route {
            Route::Upload => Some("upload"),
            Route::Download => Some("download"),
            Route::BothWays => Some("both"),
            Route::OnDevice | Route::Nowhere => None,
        },
        "bytes": measurement.bytes,
        "seconds": measurement.seconds,
        "min_seconds": measurement.min_seconds,
        "max_seconds": measurement.max_seconds,
        "runs": measurement.runs,
        "gb_per_s": measurement.gb_per_s(),
        "of_ceiling": measurement.of_ceiling(),
        "of_pcie_peak": of_pcie_peak(measurement, peak),
        "over_baseline": measurement.over_baseline(),
        "ceiling_gb_per_s": measurement.ceiling_gb_per_s,
        "baseline_gb_per_s": measurement.baseline_gb_per_s,
    });
    if let Some(latency) = &measurement.latency {
        object["p50_us"] = latency.p50_us.into();
        object["p99_us"] = latency.p99_us.into();
        object["latency_calls"] = latency.calls.into();
    }
    if let Some(seconds) = measurement.setup_seconds {
        object["setup_seconds"] = seconds.into();
    }
    if let Some(bytes) = measurement.held_bytes {
        object["held_bytes"] = bytes.into();
    }
    if let Some(cost) = measurement.cost {
        object["cpu_seconds"] = cost.cpu_seconds.into();
        object["wire_bytes"] = cost.wire_bytes.into();
    }
    if let Some(unpacked) = measurement.unpacked {
        object["unpacked_seconds"] = unpacked.seconds.into();
        object["unpacked_cpu_seconds"] = unpacked.cpu_seconds.into();
        object["over_unpacked"] = (unpacked.seconds / measurement.seconds).into();
    }
    if let Some(kernels) = measurement.kernels {
        object["kernels_per_s_alone"] = kernels.alone.into();
        object["kernels_per_s_beside_copies"] = kernels.beside_copies.into();
        object["kernels_per_s"] = kernels.beside_uploads.into();
        object["kernels_over_copies"] = (kernels.beside_uploads / kernels.beside_copies).into();
        object["copies_gb_per_s"] = kernels.copies_gb_per_s.into();
    }
    if let Some(epoch) = measurement.epoch {
        object["rows"] = epoch.rows.into();
        object["steps"] = epoch.steps.into();
        object["rows_per_s"] = epoch.rows_per_s(measurement.seconds).into();
    }
    object
}

/// The link has its peak each way at once, and work that stays on the device uses none of it.
fn of_pcie_peak(measurement: &Measurement, peak: Option<f64>) -> Option<f64> {
    let peak = match measurement.route {
        Route::Upload | Route::Download => peak?,
        Route::BothWays => 2.0 * peak?,
        Route::OnDevice | Route::Nowhere => return None,
    };
    Some(measurement.gb_per_s() / peak)
}

fn heading(suite: &Suite, link: &Result<Link, String>, scale: f64, data: Option<&Path>) -> String {
    let device = suite.device().info();
    let settings = suite.device().settings();
    let Settings { threads, streams, .. } = settings;
    let mut lines = vec![
        fact("device", report::device(device)),
        fact("link", report::link(link, device.is_gpu())),
        fact("settings", format_args!("scale {scale}, threads {threads}, streams {streams}")),
    ];
    lines.extend(data.map(|file| fact("data", format_args!("{}, as {REAL_FORM}", file.display()))));
    lines.extend(report::caveats(device.is_gpu()).map(str::to_owned));
    if settings.packing {
        lines.push(report::COLUMN_BYTES.into());
    }
    lines.push(String::new());
    lines.push(align([
        "case",
        "data",
        "median",
        "spread",
        "GB/s",
        "of PCIe peak",
        "of ceiling",
        "over baseline",
        "",
    ]));
    lines.join("\n")
}

fn row(measurement: &Measurement, peak: Option<f64>) -> String {
    let spread = (measurement.max_seconds - measurement.min_seconds) / measurement.seconds;
    let known = |figure: f64| (!figure.is_nan()).then_some(figure);
    let cpu = |seconds: f64| format!("CPU {}", report::duration(seconds));
    let notes = [
        measurement.cost.map(|cost| format!("wire {}", report::bytes(cost.wire_bytes))),
        measurement.cost.and_then(|cost| cost.cpu_seconds).map(cpu),
        measurement.unpacked.map(|unpacked| {
            let cost = unpacked.cpu_seconds.map(|seconds| format!(" with {}", cpu(seconds)));
            format!("unpacked {}{}", report::duration(unpacked.seconds), cost.unwrap_or_default())
        }),
        (measurement.route == Route::OnDevice).then(|| "on the device".to_owned()),
        measurement.latency.map(|Latency { p50_us, p99_us, calls }| match measurement.epoch {
            Some(_) => format!("{p50_us:.1} µs a step"),
            None => format!("p50 {p50_us:.1} µs, p99 {p99_us:.1} µs of {calls} calls"),
        }),
        measurement.kernels.map(|KernelRates { alone, beside_copies, beside_uploads, .. }| {
            format!(
                "{beside_uploads:.0} kernels/s, {beside_copies:.0} beside copies, {alone:.0} alone"
            )
        }),
        measurement.epoch.map(|epoch| {
            let millions = epoch.rows_per_s(measurement.seconds) / 1e6;
            format!("{millions:.1} million rows/s in {} steps", epoch.steps)
        }),
        (measurement.setup_seconds).map(|seconds| format!("setup {}", report::duration(seconds))),
        (measurement.held_bytes).map(|bytes| format!("holds {}", report::bytes(bytes))),
    ];
    align([
        &measurement.case,
        &report::bytes(measurement.bytes),
        &report::duration(measurement.seconds),
        &report::percent((measurement.runs > 1).then_some(spread)),
        &known(measurement.gb_per_s()).map_or("-".into(), |rate| format!("{rate:.2}")),
        &report::percent(of_pcie_peak(measurement, peak)),
        &report::percent(known(measurement.of_ceiling())),
        &measurement.over_baseline().map_or("-".into(), |multiple| format!("{multiple:.1}x")),
        &notes.into_iter().flatten().collect::<Vec<_>>().join(", "),
    ])
}

/// The widths are fixed, because a row is printed before the later ones are known.
fn align(cells: [&str; 9]) -> String {
    let [case, data, median, spread, rate, peak, ceiling, baseline, notes] = cells;
    let line = format!(
        "{case:<30} {data:>9} {median:>10} {spread:>8} {rate:>7} {peak:>13} {ceiling:>11} \
         {baseline:>14}  {notes}"
    );
    line.trim_end().to_owned()
}
