//! Running a case: its runs, interleaved with the references.

use std::any::Any;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;

use crate::MIB;
use crate::cases::{Case, Conditions, Data, Load, Method, Work};
use crate::files::Stored;
use crate::loads::Loading;
use crate::measurement::{Cost, Latency, Measurement, Route, Unpacked, gb_per_s, median, timed};
use crate::references::References;
use crate::sharing::Sharing;
use crate::subject::Subject;
use crate::trial::{Sample, Trial};
use crate::workload::{LARGEST, small_batches};
use crate::{Direction, Failure, Reshape, Reshaping, Workload};
use pinframe::{Device, DeviceBuilder};

/// A reference that takes longer is timed only once.
const SLOW_SECONDS: f64 = 1.0;

/// The largest scale, up to 1, at which every case fits this machine.
pub fn fitting_scale(device: &Device) -> f64 {
    let settings = device.settings();
    let by_host = settings.memory_limit as f64 / (5.0 * LARGEST);
    let by_device = settings.device_budget as f64 / (5.0 * LARGEST);
    ((by_host.min(by_device) * 1000.0).floor() / 1000.0).clamp(0.001, 1.0)
}

/// A device and its references, ready to run cases.
pub struct Suite {
    builder: DeviceBuilder,
    device: Device,
    references: References,
    scale: f64,
    runs: usize,
    latest: Option<(Data, Box<dyn Any>)>,
    /// The seconds of each call of the baselines that were slow.
    slow_baselines: Vec<((Data, Direction), Vec<f64>)>,
    files: Option<PathBuf>,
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
        let (runs, slow_baselines) = (runs.max(1), Vec::new());
        Ok(Self {
            builder,
            device,
            references,
            scale,
            runs,
            latest: None,
            slow_baselines,
            files: None,
        })
    }

    /// Writes the load cases' files in this folder and leaves them, for other tools to read.
    pub fn keep_files_in(&mut self, folder: &Path) {
        self.files = Some(folder.into());
    }

    /// The device that most cases run on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Measures a case. The latest workload is kept, so run cases in their listed order.
    pub fn run(&mut self, case: &Case, progress: &mut dyn FnMut(&str)) -> Rows {
        progress("making the data");
        self.device.trim()?;
        match case.work {
            Work::Transfer(data, method, conditions) => {
                self.run_transfer(case.name, data, (method, conditions), progress)
            }
            Work::Reshape(workload, reshape) => {
                let batch =
                    self.subject(Data::Batch(workload), |scale| workload.generate(scale))?;
                Ok(vec![self.run_reshape(case.name, reshape, batch, progress)?])
            }
            Work::Export => Ok(vec![self.run_export(case.name)?]),
            Work::Shared(load) => Ok(vec![self.run_shared(case.name, load, progress)?]),
            Work::LoadWhole(stored) => self.run_load(case.name, stored, |it| it.whole()),
            Work::LoadBesideKernels => {
                self.run_load(case.name, Stored::Ipc, |it| it.beside_kernels())
            }
        }
    }

    fn run_load(
        &mut self,
        name: &str,
        stored: Stored,
        measure: fn(&Loading) -> Result<Measurement, Failure>,
    ) -> Rows {
        self.latest = None;
        let no_file = |error: &dyn ToString| Failure::NoFile(error.to_string());
        let temporary = tempfile::tempdir().map_err(|error| no_file(&error))?;
        let folder = self.files.as_deref().unwrap_or(temporary.path());
        let path = &folder.join(stored.file_name());
        fs::create_dir_all(folder).map_err(|error| no_file(&error))?;
        let expected = stored.write(path, self.scale).map_err(|error| no_file(&error))?;
        // Or the system writes it out during the runs.
        File::open(path).and_then(|file| file.sync_all()).map_err(|error| no_file(&error))?;
        let Self { device, references, runs, .. } = self;
        Ok(vec![measure(&Loading { name, device, references, runs: *runs, path, expected })?])
    }

    /// Generates the data, unless the case before had the same.
    fn subject<S: Subject>(
        &mut self,
        data: Data,
        generate: impl FnOnce(f64) -> pinframe::Result<S>,
    ) -> pinframe::Result<S> {
        let kept = self.latest.take().filter(|(latest, _)| *latest == data);
        let kept = kept.and_then(|(_, subject)| subject.downcast().ok());
        let subject: S = kept.map_or_else(|| generate(self.scale), |subject| Ok(*subject))?;
        self.latest = Some((data, Box::new(subject.clone())));
        Ok(subject)
    }

    /// Every result but the last, which is checked, goes back to the pool as random bits. So a call
    /// finds the pool warm, and cannot pass on what an earlier one left there.
    fn run_reshape(
        &self,
        name: &str,
        reshape: Reshape,
        batch: RecordBatch,
        progress: &mut dyn FnMut(&str),
    ) -> Result<Measurement, Failure> {
        let reshaping = Reshaping::new(reshape, &self.device, batch)?;
        let ceiling = self.references.ceiling_on_device()?;
        let (mut runs, mut ceilings) = (Vec::new(), Vec::new());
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
            self.subject(Data::Batch(Workload::Tall), |scale| Workload::Tall.generate(scale))?;
        let (device, calls) = (&self.device, self.calls_per_run(Data::Batch(Workload::Tiny)));
        let resident = device.upload(&batch)?;
        let round_trip = || {
            let (array, schema) = device.export_batch(&resident)?;
            // SAFETY: it is an export.
            unsafe { device.import_batch(array, &schema) }
        };
        let seconds = (0..self.runs * calls).map(|_| Ok(timed(round_trip)?.0));
        let seconds = seconds.collect::<pinframe::Result<Vec<_>>>()?;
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
        load: Load,
        progress: &mut dyn FnMut(&str),
    ) -> Result<Measurement, Failure> {
        let random = Workload::Random(1.0);
        let bulk =
            |suite: &mut Self| suite.subject(Data::Batch(random), |scale| random.generate(scale));
        match load {
            Load::FairDownload(calls) => {
                let bulk = bulk(self)?;
                self.sharing(name, progress).fair_download(&bulk, calls)
            }
            Load::FairUpload(calls) => {
                let bulk = bulk(self)?;
                self.sharing(name, progress).fair_upload(&bulk, calls)
            }
            Load::ConcurrentDownload => {
                self.sharing(name, progress).concurrent_download(self.scale)
            }
            Load::Duplex => {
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

    fn run_on<S: Subject>(
        &mut self,
        name: &str,
        data: Data,
        (method, conditions): (Method, Conditions),
        generate: impl FnOnce(f64) -> pinframe::Result<S>,
        progress: &mut dyn FnMut(&str),
    ) -> Rows {
        let subject = self.subject(data, generate)?;
        let (builder, device) = match conditions {
            Conditions::Threads(threads) => (self.builder.clone().threads(threads), None),
            _ => (self.builder.clone(), Some(self.device.clone())),
        };
        let calls = self.calls_per_run(data);
        let trial_on = |builder: DeviceBuilder, device: Option<Device>| {
            let device = device.map_or_else(|| builder.clone().build(), Ok)?;
            let trial = Trial {
                resident: subject.upload(&device)?,
                builder,
                device,
                references: &self.references,
                subject: subject.clone(),
                neighbour: if let Conditions::Beside(it) = conditions { Some(it) } else { None },
                calls,
                check: false,
            };
            trial.fill_pool(method).map(|()| trial)
        };
        let mut trial = trial_on(builder.clone(), device)?;
        let is_compared = trial.device.settings().packing
            && data.has_long_buffers()
            && !matches!(method, Method::Ladder);
        let unpacked = is_compared.then(|| trial_on(builder.packing(false), None)).transpose()?;
        let mut unpacked_samples = Vec::new();
        let (direction, steps) = (method.direction(), steps_of(name, method));
        let mut samples: Vec<Vec<Sample>> = steps.iter().map(|_| Vec::new()).collect();
        let (mut ceilings, mut baselines) = (Vec::new(), Vec::new());
        let slow = self.slow_baselines.iter().find(|(of, _)| *of == (data, direction));
        let mut slow_baseline = slow.map(|(_, calls)| calls.clone());
        for run in 1..=self.runs {
            progress(&format!("run {run} of {}", self.runs));
            let baseline = match &slow_baseline {
                Some(calls) => calls.clone(),
                None => trial.baseline(direction, run == 1)?,
            };
            // Only the first decides, or one hiccup would stand for every later run.
            if run == 1 && slow_baseline.is_none() && is_slow(&baseline) {
                self.slow_baselines.push(((data, direction), baseline.clone()));
                slow_baseline = Some(baseline.clone());
            }
            baselines.push(median(&baseline));
            ceilings.push(self.references.ceiling(direction)?);
            trial.check = run == self.runs;
            unpacked_samples.extend(unpacked.as_ref().map(|trial| trial.call(method)).transpose()?);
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
