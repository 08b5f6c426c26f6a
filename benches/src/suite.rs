//! Runs a case, and measures its references between the runs.

use std::any::Any;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;

use crate::MIB;
use crate::cases::{Case, Conditions, Data, Method, SharedCase, Work};
use crate::files::InputFile;
use crate::host_data::HostData;
use crate::loads::Loading;
use crate::measurement::{Cost, Latency, Measurement, Route, Unpacked, gb_per_s, median, timed};
use crate::real::{Copies, Extract, RealMethod, RealTable, RealTrial};
use crate::references::References;
use crate::sharing::Sharing;
use crate::training::{TrainingSource, TrainingTrial};
use crate::trial::{Sample, Trial};
use crate::workload::{LARGEST_BYTES, small_batches};
use crate::{Direction, Failure, Reshape, Reshaping, Workload};
use pinframe::{Device, DeviceBuilder, Result};

/// A reference that takes longer is timed only once.
const SLOW_SECONDS: f64 = 1.0;

const NO_TABLE: Failure = Failure::NoTable("name a table with --data");

/// Returns the largest scale, up to 1, at which every case fits this machine.
pub fn fitting_scale(device: &Device) -> f64 {
    let settings = device.settings();
    let by_host = settings.memory_limit as f64 / (5.0 * LARGEST_BYTES);
    let by_device = settings.device_budget as f64 / (5.0 * LARGEST_BYTES);
    ((by_host.min(by_device) * 1000.0).floor() / 1000.0).clamp(0.001, 1.0)
}

/// A device and its references, ready to run cases.
pub struct Suite {
    builder: DeviceBuilder,
    device: Device,
    references: References,
    scale: f64,
    runs: usize,
    /// The data of the latest case, which the next one may need too.
    latest: Option<(Data, Box<dyn Any>)>,
    /// The seconds of each call of the baselines that were slow.
    slow_baselines: Vec<((Data, Direction), Vec<f64>)>,
    files: Option<PathBuf>,
    table: Option<RealTable>,
    /// The copies of the real table that the latest case moved.
    copies: Option<Copies>,
}

/// One row of a case.
#[derive(Clone, Copy)]
enum Step {
    Call(Method),
    Baseline,
    PinEachCall,
    Streams(usize),
}

type Rows = Result<Vec<Measurement>, Failure>;

impl Suite {
    /// Opens the device. Cases that need others make them from the same builder.
    pub fn new(builder: DeviceBuilder, scale: f64, runs: usize) -> Result<Self, Failure> {
        let device = builder.clone().build()?;
        let ceiling_bytes = ((2048.0 * scale) as usize).max(16) * MIB;
        let references = References::new(&device, ceiling_bytes)?;
        Ok(Self {
            builder,
            device,
            references,
            scale,
            runs: runs.max(1),
            latest: None,
            slow_baselines: Vec::new(),
            files: None,
            table: None,
            copies: None,
        })
    }

    /// Writes the cases' files in this folder and leaves them, for other tools to read.
    pub fn keep_files_in(&mut self, folder: &Path) {
        self.files = Some(folder.into());
    }

    /// Sets the table that the cases of real data repeat.
    pub fn repeat(&mut self, table: RealTable) {
        self.table = Some(table);
        self.copies = None;
    }

    /// Returns the device that most cases run on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Measures a case. The latest workload is kept, so run cases in their listed order.
    pub fn run(&mut self, case: &Case, progress: &mut dyn FnMut(&str)) -> Rows {
        progress("making the data");
        self.device.trim()?;
        if !case.is_real() {
            self.copies = None;
        }
        match case.work {
            Work::Real(extract, method) => {
                Ok(vec![self.run_real(case.name, extract, method, progress)?])
            }
            Work::Transfer(data, method, conditions) => {
                self.run_transfer(case.name, data, (method, conditions), progress)
            }
            Work::Reshape(workload, reshape) => {
                let batch =
                    self.host_data(Data::Batch(workload), |scale| workload.generate(scale))?;
                Ok(vec![self.run_reshape(case.name, reshape, batch, progress)?])
            }
            Work::Export => Ok(vec![self.run_export(case.name)?]),
            Work::Shared(kind) => Ok(vec![self.run_shared(case.name, kind, progress)?]),
            Work::LoadWhole(file) => self.run_load(case.name, file, |it| it.whole()),
            Work::LoadBesideKernels => {
                self.run_load(case.name, InputFile::Ipc, |it| it.beside_kernels())
            }
            Work::Train(source) => Ok(vec![self.run_training(case.name, source, progress)?]),
        }
    }

    fn run_training(
        &mut self,
        name: &str,
        source: TrainingSource,
        progress: &mut dyn FnMut(&str),
    ) -> Result<Measurement, Failure> {
        self.latest = None;
        let Self { builder, device, references, scale, runs, table, files, .. } = self;
        let table = table.as_ref().ok_or(NO_TABLE)?;
        let trial =
            TrainingTrial { name, device, references, table, scale: *scale, runs: *runs, progress };
        match source {
            TrainingSource::Resident => trial.resident(),
            TrainingSource::Parquet => {
                let temporary =
                    tempfile::tempdir().map_err(|error| Failure::NoFile(error.to_string()))?;
                let folder = files.as_deref().unwrap_or(temporary.path());
                trial.parquet(builder.clone(), &folder.join(name))
            }
        }
    }

    fn run_real(
        &mut self,
        name: &str,
        extract: Extract,
        method: RealMethod,
        progress: &mut dyn FnMut(&str),
    ) -> Result<Measurement, Failure> {
        self.latest = None;
        let Self { device, references, scale, runs, table, .. } = self;
        let table = table.as_ref().ok_or(NO_TABLE)?;
        let kept = self.copies.take().filter(|copies| copies.extract == extract);
        let copies = kept.map_or_else(|| Copies::new(device, table, extract, *scale), Ok)?;
        let copies = self.copies.insert(copies);
        RealTrial { name, device, references, copies, scale: *scale, runs: *runs, progress }
            .run(method)
    }

    fn run_load(
        &mut self,
        name: &str,
        file: InputFile,
        measure: fn(&Loading) -> Result<Measurement, Failure>,
    ) -> Rows {
        self.latest = None;
        let no_file = |error: &dyn ToString| Failure::NoFile(error.to_string());
        let temporary = tempfile::tempdir().map_err(|error| no_file(&error))?;
        let folder = self.files.as_deref().unwrap_or(temporary.path());
        let path = &folder.join(file.file_name());
        fs::create_dir_all(folder).map_err(|error| no_file(&error))?;
        let expected = file.write(path, self.scale).map_err(|error| no_file(&error))?;
        // Otherwise the system would write the file to disk during the runs.
        File::open(path).and_then(|file| file.sync_all()).map_err(|error| no_file(&error))?;
        let Self { device, references, runs, .. } = self;
        Ok(vec![measure(&Loading { name, device, references, runs: *runs, path, expected })?])
    }

    /// Generates the data, unless the case before had the same.
    fn host_data<S: HostData>(
        &mut self,
        data: Data,
        generate: impl FnOnce(f64) -> Result<S>,
    ) -> Result<S> {
        // Other data is dropped first, since two workloads may not fit in memory together.
        let kept = self.latest.take().filter(|(latest, _)| *latest == data);
        let source: S = match kept.and_then(|(_, source)| source.downcast().ok()) {
            Some(source) => *source,
            None => generate(self.scale)?,
        };
        self.latest = Some((data, Box::new(source.clone())));
        Ok(source)
    }

    /// Checks the last result, and returns the others to the pool as random bytes. So a call finds
    /// the pool warm, and cannot pass the check with what an earlier one left there.
    fn run_reshape(
        &self,
        name: &str,
        reshape: Reshape,
        batch: RecordBatch,
        progress: &mut dyn FnMut(&str),
    ) -> Result<Measurement, Failure> {
        let reshaping = Reshaping::new(reshape, &self.device, batch)?;
        let ceiling = self.references.ceiling_on_device()?;
        let mut runs = Vec::new();
        let mut ceilings = Vec::new();
        let mut result = reshaping.call()?;
        for run in 1..=self.runs {
            progress(&format!("run {run} of {}", self.runs));
            // SAFETY: the call has finished these buffers, and only the result has them. It is
            // dropped unread.
            unsafe { self.references.poison_on_device(&reshaping.written(&result))? };
            ceilings.push(ceiling()?);
            drop(result);
            let seconds;
            (seconds, result) = timed(|| reshaping.call())?;
            runs.push(seconds);
        }
        progress("checking the result");
        reshaping.verify(&result)?;
        Ok(Measurement::new(
            name.into(),
            Route::OnDevice,
            reshaping.bytes(&result),
            &runs,
            &ceilings,
        ))
    }

    /// A run is the median of many round trips. Each result is released in the background meanwhile.
    fn run_export(&mut self, name: &str) -> Result<Measurement, Failure> {
        let batch =
            self.host_data(Data::Batch(Workload::Tall), |scale| Workload::Tall.generate(scale))?;
        let device = &self.device;
        let calls = self.calls_per_run(Data::Batch(Workload::Tiny));
        let resident = device.upload(&batch)?;
        let round_trip = || {
            let (array, schema) = device.export_batch(&resident)?;
            // SAFETY: it is an export.
            unsafe { device.import_batch(array, &schema) }
        };
        let mut seconds = Vec::new();
        for _ in 0..self.runs * calls {
            seconds.push(timed(round_trip)?.0);
        }
        if let Some(column) = device.download(&round_trip()?)?.difference(&batch) {
            return Err(Failure::WrongResult(column));
        }
        let runs: Vec<f64> = seconds.chunks(calls).map(median).collect();
        let measurement =
            Measurement::new(name.into(), Route::Nowhere, resident.bytes(), &runs, &[f64::NAN]);
        Ok(Measurement { latency: Latency::of(&seconds), ..measurement })
    }

    fn run_shared(
        &mut self,
        name: &str,
        kind: SharedCase,
        progress: &mut dyn FnMut(&str),
    ) -> Result<Measurement, Failure> {
        let random = Workload::Random(1.0);
        let bulk =
            |suite: &mut Self| suite.host_data(Data::Batch(random), |scale| random.generate(scale));
        match kind {
            SharedCase::FairDownload(calls) => {
                let bulk = bulk(self)?;
                self.sharing(name, progress).fair_download(&bulk, calls)
            }
            SharedCase::FairUpload(calls) => {
                let bulk = bulk(self)?;
                self.sharing(name, progress).fair_upload(&bulk, calls)
            }
            SharedCase::ConcurrentDownload => {
                self.sharing(name, progress).concurrent_download(self.scale)
            }
            SharedCase::Duplex => {
                let bulk = bulk(self)?;
                self.sharing(name, progress).duplex(&bulk)
            }
        }
    }

    fn sharing<'a>(&'a self, name: &'a str, progress: &'a mut dyn FnMut(&str)) -> Sharing<'a> {
        let Self { device, references, runs, .. } = self;
        Sharing { name, device, references, runs: *runs, progress }
    }

    fn run_transfer(
        &mut self,
        name: &str,
        data: Data,
        method: (Method, Conditions),
        progress: &mut dyn FnMut(&str),
    ) -> Rows {
        match data {
            Data::Batch(workload) => {
                self.run_on(name, data, method, |scale| workload.generate(scale), progress)
            }
            Data::Stream => self.run_on(name, data, method, small_batches, progress),
            #[cfg(feature = "polars")]
            Data::TallFrame => self.run_on(name, data, method, crate::frames::tall, progress),
            #[cfg(feature = "polars")]
            Data::LineitemFrame => {
                self.run_on(name, data, method, crate::frames::lineitem, progress)
            }
        }
    }

    fn run_on<S: HostData>(
        &mut self,
        name: &str,
        data: Data,
        (method, conditions): (Method, Conditions),
        generate: impl FnOnce(f64) -> Result<S>,
        progress: &mut dyn FnMut(&str),
    ) -> Rows {
        let source = self.host_data(data, generate)?;
        let (builder, device) = match conditions {
            Conditions::Threads(threads) => (self.builder.clone().threads(threads), None),
            _ => (self.builder.clone(), Some(self.device.clone())),
        };
        let calls = self.calls_per_run(data);
        let trial_on = |builder: DeviceBuilder, device: Option<Device>| -> Result<_> {
            let device = device.map_or_else(|| builder.clone().build(), Ok)?;
            let trial = Trial {
                resident: source.upload(&device)?,
                builder,
                device,
                references: &self.references,
                source: source.clone(),
                background: if let Conditions::Beside(it) = conditions { Some(it) } else { None },
                calls,
                check: false,
            };
            trial.fill_pool(method)?;
            Ok(trial)
        };
        let mut trial = trial_on(builder.clone(), device)?;
        // Where packing can matter, the case also runs on a device that does not pack.
        let is_compared = trial.device.settings().packing
            && data.has_long_buffers()
            && !matches!(method, Method::Ladder);
        let unpacked =
            if is_compared { Some(trial_on(builder.packing(false), None)?) } else { None };
        let mut unpacked_samples = Vec::new();
        let direction = method.direction();
        let steps = steps_of(name, method);
        let mut samples: Vec<Vec<Sample>> = steps.iter().map(|_| Vec::new()).collect();
        let mut ceilings = Vec::new();
        let mut baselines = Vec::new();
        let slow = self.slow_baselines.iter().find(|(of, _)| *of == (data, direction));
        let mut slow_baseline = slow.map(|(_, calls)| calls.clone());
        for run in 1..=self.runs {
            progress(&format!("run {run} of {}", self.runs));
            let baseline = match &slow_baseline {
                Some(calls) => calls.clone(),
                None => trial.baseline(direction, run == 1)?,
            };
            // Only the first run decides, or one delay would stand for every later run.
            if run == 1 && slow_baseline.is_none() && is_slow(&baseline) {
                self.slow_baselines.push(((data, direction), baseline.clone()));
                slow_baseline = Some(baseline.clone());
            }
            baselines.push(median(&baseline));
            ceilings.push(self.references.ceiling(direction)?);
            trial.check = run == self.runs;
            if let Some(unpacked) = &unpacked {
                unpacked_samples.push(unpacked.call(method)?);
            }
            for ((_, step), samples) in steps.iter().zip(&mut samples) {
                let was_slow = samples.first().is_some_and(|first| is_slow(&first.calls));
                samples.push(match *step {
                    Step::Baseline | Step::PinEachCall if was_slow => continue,
                    Step::Call(method) => trial.call(method)?,
                    Step::Baseline => Sample::of(baseline.clone()),
                    Step::PinEachCall => {
                        Sample::of(vec![self.references.pin_each_call(&trial.resident)?])
                    }
                    Step::Streams(streams) => trial.download_over(streams)?,
                });
            }
        }

        let bytes = trial.resident.bytes();
        let measurement = |((case, _), samples): ((String, Step), Vec<Sample>)| {
            let runs: Vec<f64> = samples.iter().map(|sample| median(&sample.calls)).collect();
            let cost = |wire_bytes: f64| Cost {
                cpu_seconds: median_of(&samples, |sample| sample.cpu_seconds),
                wire_bytes: wire_bytes as usize,
            };
            let unpacked = |seconds| Unpacked {
                seconds,
                cpu_seconds: median_of(&unpacked_samples, |sample| sample.cpu_seconds),
            };
            let calls: Vec<f64> = samples.iter().flat_map(|sample| sample.calls.clone()).collect();
            Measurement {
                baseline_gb_per_s: Some(gb_per_s(bytes, median(&baselines))),
                latency: Latency::of(&calls).filter(|_| calls.len() > runs.len()),
                setup_seconds: median_of(&samples, |sample| sample.setup_seconds),
                cost: median_of(&samples, |sample| sample.wire_bytes).map(cost),
                unpacked: median_of(&unpacked_samples, |sample| Some(median(&sample.calls)))
                    .map(unpacked),
                held_bytes: samples.iter().filter_map(|sample| sample.held_bytes).max(),
                ..Measurement::new(case, direction.into(), bytes, &runs, &ceilings)
            }
        };
        Ok(steps.into_iter().zip(samples).map(measurement).collect())
    }

    /// A run of a small workload is the median of many calls.
    fn calls_per_run(&self, data: Data) -> usize {
        let calls = match data {
            Data::Batch(Workload::Tiny) => 2000,
            Data::Batch(Workload::Wide(columns)) => 100_000 / columns,
            _ => 1,
        };
        ((calls as f64 * self.scale) as usize).max(calls.min(3))
    }
}

fn median_of(samples: &[Sample], figure: fn(&Sample) -> Option<f64>) -> Option<f64> {
    let figures: Vec<f64> = samples.iter().filter_map(figure).collect();
    (!figures.is_empty()).then(|| median(&figures))
}

fn is_slow(calls: &[f64]) -> bool {
    calls.iter().sum::<f64>() > SLOW_SECONDS
}

fn steps_of(case: &str, method: Method) -> Vec<(String, Step)> {
    let Method::Ladder = method else {
        return vec![(case.into(), Step::Call(method))];
    };
    let steps = [
        ("baseline", Step::Baseline),
        ("pin-each-call", Step::PinEachCall),
        ("pool-1-stream", Step::Streams(1)),
        ("pool-2-streams", Step::Streams(2)),
        ("pool-4-streams", Step::Streams(4)),
        ("pool-8-streams", Step::Streams(8)),
        ("packing", Step::Call(Method::Download)),
    ];
    steps.map(|(name, step)| (format!("{case}/{name}"), step)).into()
}
