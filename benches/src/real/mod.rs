//! The cases that move a real table, in the sizes and shapes that a service has.

mod copies;
mod form;
mod repeat;

use std::thread;
use std::time::Duration;

use pinframe::raw::wire_bytes;
use pinframe::{Device, DeviceTable, Result};

pub use self::copies::RealTable;
pub(crate) use self::copies::{Copies, Extract};
pub use self::form::REAL_FORM;
pub(crate) use self::repeat::repeated;
use crate::background::{KernelLoop, beside_a_long_kernel};
use crate::host_data::HostData;
use crate::measurement::{
    Cost, KernelRates, Latency, Measurement, gb_per_s, median, process_time, timed,
};
use crate::references::References;
use crate::{Direction, Failure, Outcome};

/// The threads have this long to go to sleep before and after each call, as between requests.
const PAUSE: Duration = Duration::from_millis(1);

/// A run has a call for each copy, up to this many.
const MAX_CALLS_PER_RUN: usize = 40;

/// The pools are warm after this many calls. A pool's first download leaves pinning to its second.
const MIN_WARM_UP_CALLS: usize = 4;

/// The long kernel ends by itself after this time, which bounds a call that waits for it.
const LONG_KERNEL_TIME: Duration = Duration::from_millis(100);

/// What a case does with the copies.
#[derive(Clone, Copy, Debug)]
pub(crate) enum RealMethod {
    Upload,
    Download,
    UploadBesideLongKernel,
    UploadFlood,
}

/// A case of a real table, ready to run.
pub(crate) struct RealTrial<'a> {
    pub(crate) name: &'a str,
    pub(crate) device: &'a Device,
    pub(crate) references: &'a References,
    pub(crate) copies: &'a Copies,
    pub(crate) scale: f64,
    pub(crate) runs: usize,
    pub(crate) progress: &'a mut dyn FnMut(&str),
}

/// The figures of one call.
struct CallSample {
    seconds: f64,
    cpu_seconds: f64,
    wire_bytes: f64,
}

impl RealTrial<'_> {
    pub(crate) fn run(self, method: RealMethod) -> Outcome<Measurement> {
        let Self { device, copies, .. } = self;
        let upload = |turn| form::upload(device, copies.source(turn));
        let download = |resident: DeviceTable| form::download(device, &resident);
        match method {
            RealMethod::Upload => self.time(Direction::Upload, false, upload, download),
            RealMethod::UploadBesideLongKernel => {
                self.time(Direction::Upload, true, upload, download)
            }
            RealMethod::Download => {
                let residents: Vec<_> = (0..copies.len()).map(upload).collect::<Result<_>>()?;
                let call = |turn| form::download(device, &residents[turn % residents.len()]);
                self.time(Direction::Download, false, call, Ok)
            }
            RealMethod::UploadFlood => self.flood(),
        }
    }

    /// Times `call` on one copy after another, and checks the last result. Each result is dropped
    /// before the next call, which finds another copy's rows in the memory that it reuses.
    fn time<T>(
        self,
        direction: Direction,
        has_long_kernel: bool,
        call: impl Fn(usize) -> Result<T>,
        to_host: impl FnOnce(T) -> Result<form::Host>,
    ) -> Outcome<Measurement> {
        let Self { device, copies, .. } = self;
        let mut turn = self.warm_up(&call)?;
        let calls_per_run = copies.len().min(MAX_CALLS_PER_RUN);
        let mut result = None;
        let mut samples = Vec::new();
        let mut ceilings = Vec::new();
        for run in 1..=self.runs {
            (self.progress)(&format!("run {run} of {}", self.runs));
            ceilings.push(self.references.ceiling(direction)?);
            for _ in 0..calls_per_run {
                turn += 1;
                drop(result.take());
                let sample = || sample_of(device, copies.weight(turn), || call(turn));
                let (sample, latest) = if has_long_kernel {
                    beside_a_long_kernel(device, LONG_KERNEL_TIME, sample)?
                } else {
                    sample()?
                };
                samples.push(sample);
                result = Some(latest);
            }
        }
        (self.progress)("checking the result");
        self.verify(&to_host(result.expect("a run has calls"))?, turn)?;

        let calls: Vec<f64> = samples.iter().map(|sample| sample.seconds).collect();
        let runs: Vec<f64> = calls.chunks(calls_per_run).map(median).collect();
        // The system accounts for a running thread's time in steps, so only a mean is true.
        let mean = |figure: fn(&CallSample) -> f64| {
            samples.iter().map(figure).sum::<f64>() / samples.len() as f64
        };
        let cost = Cost {
            cpu_seconds: Some(mean(|sample| sample.cpu_seconds)),
            wire_bytes: mean(|sample| sample.wire_bytes) as usize,
        };
        Ok(Measurement {
            latency: Latency::of(&calls),
            cost: Some(cost),
            ..Measurement::new(self.name.into(), direction.into(), copies.bytes(), &runs, &ceilings)
        })
    }

    /// Counts the application's kernels alone, beside plain copies that follow each other without
    /// a pause, and beside uploads that do.
    fn flood(self) -> Outcome<Measurement> {
        let Self { device, references, copies, .. } = self;
        let upload = |turn| form::upload(device, copies.source(turn));
        let mut turn = self.warm_up(upload)?;
        let kernels = KernelLoop::new(device, self.scale)?;
        kernels.rate()?;

        let mut result = None;
        let [mut alone, mut beside_copies, mut beside_uploads] = [const { Vec::new() }; 3];
        let [mut copy_runs, mut upload_runs, mut ceilings] = [const { Vec::new() }; 3];
        let first_turn = turn;
        let sent_before = wire_bytes(device);
        for run in 1..=self.runs {
            (self.progress)(&format!("run {run} of {}", self.runs));
            ceilings.push(references.ceiling(Direction::Upload)?);
            alone.push(kernels.rate()?);

            let (rate, seconds) = kernels.beside(|| references.pinned_upload(copies.bytes()))?;
            beside_copies.push(rate);
            copy_runs.push(seconds);

            let (rate, seconds) = kernels.beside(|| {
                turn += 1;
                drop(result.take());
                upload(turn).map(|resident| result = Some(resident))
            })?;
            beside_uploads.push(rate);
            upload_runs.push(seconds);
        }
        let sent = (wire_bytes(device) - sent_before) as usize;
        (self.progress)("checking the result");
        self.verify(&form::download(device, &result.expect("a run has calls"))?, turn)?;

        let bytes = copies.bytes();
        let route = Direction::Upload.into();
        Ok(Measurement {
            cost: Some(Cost { cpu_seconds: None, wire_bytes: sent / (turn - first_turn) }),
            kernels: Some(KernelRates {
                alone: median(&alone),
                beside_copies: median(&beside_copies),
                beside_uploads: median(&beside_uploads),
                copies_gb_per_s: gb_per_s(bytes, median(&copy_runs)),
            }),
            ..Measurement::new(self.name.into(), route, bytes, &upload_runs, &ceilings)
        })
    }

    /// Gives every copy a turn, so that the next is the one that was read longest ago. Returns the
    /// last turn.
    fn warm_up<T>(&self, call: impl Fn(usize) -> Result<T>) -> Result<usize> {
        let calls = self.copies.len().max(MIN_WARM_UP_CALLS);
        for turn in 0..calls {
            call(turn)?;
        }
        Ok(calls - 1)
    }

    fn verify(&self, result: &form::Host, turn: usize) -> Outcome<()> {
        match result.difference(self.copies.source(turn)) {
            Some(column) => Err(Failure::WrongResult(column)),
            None => Ok(()),
        }
    }
}

/// Times a call between two pauses, and multiplies its figures by `weight`. The CPU time includes
/// the second pause, so that threads which spin on after the call count.
fn sample_of<T>(
    device: &Device,
    weight: f64,
    call: impl FnOnce() -> Result<T>,
) -> Result<(CallSample, T)> {
    let sent_before = wire_bytes(device);
    thread::sleep(PAUSE);
    let cpu_before = process_time();
    let (seconds, result) = timed(call)?;
    thread::sleep(PAUSE);
    let sample = CallSample {
        cpu_seconds: weight * (process_time() - cpu_before).as_secs_f64(),
        seconds: weight * seconds,
        wire_bytes: weight * (wire_bytes(device) - sent_before) as f64,
    };
    Ok((sample, result))
}
