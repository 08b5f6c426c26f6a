//! Running a case: whole public calls, interleaved with the references, checked outside the timing.

use arrow_array::RecordBatch;
use rayon::prelude::*;

use super::cases::{Case, Method};
use super::measurement::{Latency, Measurement, gb_per_s, median, quantile, timed};
use super::references::References;
use super::workload::LARGEST;
use super::{Direction, Failure, Workload};
use crate::system::MIB;
use crate::{Device, DeviceBatch, DeviceBuilder, DownloadOptions};

type Outcome<T> = Result<T, Failure>;

/// The largest scale, up to 1, at which every case fits this machine.
pub fn fitting_scale(device: &Device) -> f64 {
    let settings = device.settings();
    let by_host = settings.memory_limit as f64 / (5.0 * LARGEST);
    let by_device = settings.device_budget as f64 / (3.0 * LARGEST);
    ((by_host.min(by_device) * 1000.0).floor() / 1000.0).clamp(0.001, 1.0)
}

/// A device and its references, ready to run cases.
pub struct Suite {
    builder: DeviceBuilder,
    device: Device,
    references: References,
    scale: f64,
    runs: usize,
    latest: Option<(Workload, RecordBatch)>,
}

/// What one run of one step gives.
#[derive(Default)]
struct Sample {
    /// The seconds of each call.
    calls: Vec<f64>,
    setup_seconds: Option<f64>,
    held_bytes: Option<usize>,
}

/// One row of a case.
#[derive(Clone, Copy)]
enum Step {
    Call(Method),
    Baseline,
    PinEachCall,
    Streams(usize),
}

/// A workload on both sides.
struct Data {
    batch: RecordBatch,
    resident: DeviceBatch,
    /// A run of a small workload is the median of many calls.
    calls_per_run: usize,
}

impl Suite {
    /// Opens the device. Cases that need others make them from the same builder.
    pub fn new(builder: DeviceBuilder, scale: f64, runs: usize) -> Outcome<Self> {
        let device = builder.clone().build()?;
        let ceiling_bytes = ((2048.0 * scale) as usize).max(16) * MIB;
        let references = References::new(&device, ceiling_bytes)?;
        Ok(Self { builder, device, references, scale, runs: runs.max(1), latest: None })
    }

    /// The device that most cases run on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Measures a case. The latest workload is kept, so run cases in their listed order.
    pub fn run(
        &mut self,
        case: &Case,
        progress: &mut dyn FnMut(&str),
    ) -> Outcome<Vec<Measurement>> {
        progress("making the data");
        let data = self.data(case.workload)?;
        let (direction, steps) = (case.method.direction(), steps_of(case));
        let mut samples: Vec<Vec<Sample>> = steps.iter().map(|_| Vec::new()).collect();
        let (mut ceilings, mut baselines) = (Vec::new(), Vec::new());
        for run in 1..=self.runs {
            progress(&format!("run {run} of {}", self.runs));
            let baseline = self.baseline(direction, &data)?;
            baselines.push(median(&baseline));
            ceilings.push(self.references.ceiling(direction)?);

            let check = run == 1 || run == self.runs;
            for ((_, step), samples) in steps.iter().zip(&mut samples) {
                samples.push(match *step {
                    Step::Call(method) => self.call(method, &data, check)?,
                    Step::Baseline => Sample::of(baseline.clone()),
                    Step::PinEachCall => {
                        Sample::of(vec![self.references.pin_each_call(&data.resident)?])
                    }
                    Step::Streams(streams) => {
                        let device = self.builder.clone().streams(streams).build()?;
                        let resident = device.upload(&data.batch)?;
                        warm_download(&device, &resident, &DownloadOptions::new(), &data, check)?
                    }
                });
            }
        }
        let bytes = data.resident.bytes();
        let measurement = |((case, _), samples): ((String, Step), Vec<Sample>)| {
            let runs: Vec<f64> = samples.iter().map(|sample| median(&sample.calls)).collect();
            let calls: Vec<f64> = samples.iter().flat_map(|sample| sample.calls.clone()).collect();
            let setups: Vec<f64> =
                samples.iter().filter_map(|sample| sample.setup_seconds).collect();
            Measurement {
                case,
                direction,
                bytes,
                runs: runs.len(),
                seconds: median(&runs),
                min_seconds: quantile(&runs, 0.0),
                max_seconds: quantile(&runs, 1.0),
                ceiling_gb_per_s: median(&ceilings),
                baseline_gb_per_s: gb_per_s(bytes, median(&baselines)),
                latency: (calls.len() > runs.len()).then(|| Latency {
                    p50_us: median(&calls) * 1e6,
                    p99_us: quantile(&calls, 0.99) * 1e6,
                }),
                setup_seconds: (!setups.is_empty()).then(|| median(&setups)),
                held_bytes: samples.iter().filter_map(|sample| sample.held_bytes).max(),
            }
        };
        Ok(steps.into_iter().zip(samples).map(measurement).collect())
    }

    fn data(&mut self, workload: Workload) -> Outcome<Data> {
        self.device.trim()?;
        let kept = self.latest.take().filter(|(kept, _)| *kept == workload);
        let batch = kept.map_or_else(|| workload.generate(self.scale), |(_, batch)| Ok(batch))?;
        self.latest = Some((workload, batch.clone()));
        let calls = match workload {
            Workload::Tiny => 2000,
            Workload::Wide(columns) => 100_000 / columns,
            _ => 1,
        };
        let calls_per_run = ((calls as f64 * self.scale) as usize).max(calls.min(3));
        Ok(Data { resident: self.device.upload(&batch)?, batch, calls_per_run })
    }

    fn baseline(&self, direction: Direction, data: &Data) -> crate::Result<Vec<f64>> {
        let call = |_| match direction {
            Direction::Upload => self.references.baseline_upload(&data.batch),
            Direction::Download => self.references.baseline_download(&data.resident),
        };
        (0..data.calls_per_run).map(call).collect()
    }

    fn call(&self, method: Method, data: &Data, check: bool) -> Outcome<Sample> {
        let (device, options) = (&self.device, DownloadOptions::new());
        match method {
            Method::Download | Method::Ladder => {
                warm_download(device, &data.resident, &options, data, check)
            }
            Method::DownloadUnpinned => {
                warm_download(device, &data.resident, &options.pinned(false), data, check)
            }
            Method::Upload => warm_upload(device, &data.batch, data, check),
            Method::UploadWithThreads(threads) => warm_upload(
                &self.builder.clone().threads(threads).build()?,
                &data.batch,
                data,
                check,
            ),
            Method::UploadPinned => {
                let sample = warm_upload(device, &device.download(&data.resident)?, data, check)?;
                // What the pool holds here is the source.
                Ok(Sample::of(sample.calls))
            }
            Method::DownloadCold => self.cold(|device| {
                let resident = device.upload(&data.batch)?;
                let (seconds, result) = timed(|| device.download(&resident))?;
                check.then(|| compare(&result, &data.batch)).transpose()?;
                Ok(Sample::held_by(device, vec![seconds]))
            }),
            Method::UploadCold => self.cold(|device| {
                let (seconds, resident) = timed(|| device.upload(&data.batch))?;
                finish_upload(device, vec![seconds], &resident, data, check)
            }),
        }
    }

    fn cold(&self, first_call: impl FnOnce(&Device) -> Outcome<Sample>) -> Outcome<Sample> {
        let (setup, device) = timed(|| self.builder.clone().build())?;
        Ok(Sample { setup_seconds: Some(setup), ..first_call(&device)? })
    }
}

fn steps_of(case: &Case) -> Vec<(String, Step)> {
    let Method::Ladder = case.method else {
        return vec![(case.name.into(), Step::Call(case.method))];
    };
    let steps = [
        ("baseline", Step::Baseline),
        ("pin-each-call", Step::PinEachCall),
        ("pool-1-stream", Step::Streams(1)),
        ("pool-2-streams", Step::Streams(2)),
        ("pool-4-streams", Step::Streams(4)),
        ("pool-8-streams", Step::Streams(8)),
    ];
    steps.map(|(name, step)| (format!("{}/{name}", case.name), step)).into()
}

impl Sample {
    fn of(calls: Vec<f64>) -> Self {
        Self { calls, ..Self::default() }
    }

    fn held_by(device: &Device, calls: Vec<f64>) -> Self {
        let host = device.statistics().host;
        let held = (host.used + host.cached).saturating_sub(device.settings().staging_bytes);
        Self { held_bytes: Some(held), ..Self::of(calls) }
    }
}

/// Times calls after one that is not timed, and gives the last result. Each other result is
/// dropped before the next call, so its memory is in the pool.
fn warm<T>(calls: usize, call: impl Fn() -> crate::Result<T>) -> Outcome<(Vec<f64>, T)> {
    let (mut samples, mut result) = (Vec::with_capacity(calls), call()?);
    for _ in 0..calls {
        drop(result);
        let seconds;
        (seconds, result) = timed(&call)?;
        samples.push(seconds);
    }
    Ok((samples, result))
}

fn warm_download(
    device: &Device,
    resident: &DeviceBatch,
    options: &DownloadOptions,
    data: &Data,
    check: bool,
) -> Outcome<Sample> {
    let (calls, result) = warm(data.calls_per_run, || device.download_with(resident, options))?;
    check.then(|| compare(&result, &data.batch)).transpose()?;
    Ok(Sample::held_by(device, calls))
}

fn warm_upload(device: &Device, source: &RecordBatch, data: &Data, check: bool) -> Outcome<Sample> {
    let (calls, resident) = warm(data.calls_per_run, || device.upload(source))?;
    finish_upload(device, calls, &resident, data, check)
}

fn finish_upload(
    device: &Device,
    calls: Vec<f64>,
    resident: &DeviceBatch,
    data: &Data,
    check: bool,
) -> Outcome<Sample> {
    let sample = Sample::held_by(device, calls);
    if check {
        compare(&device.download(resident)?, &data.batch)?;
        device.trim()?;
    }
    Ok(sample)
}

/// Arrow compares primitive values by their bits.
fn compare(actual: &RecordBatch, expected: &RecordBatch) -> Outcome<()> {
    const ROWS_PER_JOB: usize = 1 << 20;
    let rows = expected.num_rows();
    let same = |index: usize| {
        let (actual, expected) = (actual.column(index), expected.column(index));
        actual.len() == rows
            && (0..rows).into_par_iter().step_by(ROWS_PER_JOB).all(|start| {
                let len = ROWS_PER_JOB.min(rows - start);
                *actual.slice(start, len) == *expected.slice(start, len)
            })
    };
    match (0..expected.num_columns()).into_par_iter().find_first(|&index| !same(index)) {
        Some(index) => Err(Failure::WrongResult(expected.schema().field(index).name().clone())),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_column_fails_the_check() {
        let batch = Workload::Wide(3).generate(1.0).unwrap();
        let [first, second, _] = batch.columns() else { panic!("three columns") };
        let columns = vec![first.clone(), second.clone(), second.clone()];
        let changed = RecordBatch::try_new(batch.schema(), columns).unwrap();
        assert!(compare(&batch, &batch).is_ok());
        assert!(
            matches!(compare(&changed, &batch), Err(Failure::WrongResult(name)) if name == "c2")
        );
    }
}
