//! One run of a case: whole public calls, with their result checked outside the timing.

use super::cases::Method;
use super::measurement::timed;
use super::neighbours::Neighbour;
use super::references::References;
use super::subject::Subject;
use super::{Direction, Failure};
use crate::system::process_time;
use crate::{Device, DeviceBuilder, DeviceTable, DownloadOptions, Result};

type Outcome<T> = Result<T, Failure>;

#[derive(Default)]
pub(super) struct Sample {
    /// The seconds of each call.
    pub(super) calls: Vec<f64>,
    pub(super) setup_seconds: Option<f64>,
    pub(super) held_bytes: Option<usize>,
    /// These two are of the last call.
    pub(super) cpu_seconds: Option<f64>,
    pub(super) wire_bytes: Option<f64>,
}

impl Sample {
    pub(super) fn of(calls: Vec<f64>) -> Self {
        Self { calls, ..Self::default() }
    }

    fn time<T>(&mut self, device: &Device, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let wire_bytes = || device.engine.totals().traffic.map(|way| way.wire_bytes).iter().sum();
        let (sent_before, cpu_before): (u64, _) = (wire_bytes(), process_time());
        let (seconds, result) = timed(call)?;
        self.cpu_seconds = Some((process_time() - cpu_before).as_secs_f64());
        self.wire_bytes = Some((wire_bytes() - sent_before) as f64);
        self.calls.push(seconds);
        Ok(result)
    }

    fn held_by(self, device: &Device) -> Self {
        let host = device.statistics().host;
        let held = (host.used + host.cached).saturating_sub(device.settings().staging_bytes);
        Self { held_bytes: Some(held), ..self }
    }
}

/// A workload on both sides, and the means to move it.
pub(super) struct Trial<'a, S> {
    pub(super) builder: DeviceBuilder,
    pub(super) device: Device,
    pub(super) references: &'a References,
    pub(super) subject: S,
    pub(super) resident: DeviceTable,
    pub(super) neighbour: Option<Neighbour>,
    pub(super) calls: usize,
    pub(super) check: bool,
}

impl<S: Subject> Trial<'_, S> {
    /// Like a warm upload, the baseline's finds the device pool warm.
    pub(super) fn baseline(&self, direction: Direction, is_first: bool) -> Result<Vec<f64>> {
        let arrays = self.subject.arrays()?;
        let call = |_| match direction {
            Direction::Upload => self.references.baseline_upload(&arrays),
            Direction::Download => self.references.baseline_download(&self.resident),
        };
        if is_first && direction == Direction::Upload {
            call(0)?;
        }
        (0..self.calls).map(call).collect()
    }

    /// A pool's first download leaves the landing places of packed columns for the next to pin.
    pub(super) fn fill_pool(&self, method: Method) -> Result<()> {
        match method {
            Method::Download | Method::Ladder | Method::UploadPinned => {
                S::download(&self.device, &self.resident, &DownloadOptions::new()).map(drop)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn call(&self, method: Method) -> Outcome<Sample> {
        let (device, options) = (&self.device, DownloadOptions::new());
        match method {
            Method::Download | Method::Ladder => {
                self.warm_download(device, &self.resident, &options)
            }
            Method::DownloadUnpinned => {
                self.warm_download(device, &self.resident, &options.pinned(false))
            }
            Method::Upload => self.warm_upload(&self.subject),
            Method::UploadPinned => {
                let sample = self.warm_upload(&S::download(device, &self.resident, &options)?)?;
                // What the pool holds here is the source.
                Ok(Sample { held_bytes: None, ..sample })
            }
            Method::DownloadCold | Method::DownloadSecond => self.cold(|device| {
                let (resident, mut sample) = (self.subject.upload(device)?, Sample::default());
                if matches!(method, Method::DownloadSecond) {
                    let first = S::download(device, &resident, &options)?;
                    // SAFETY: the result is this call's own, and dropped next.
                    unsafe { self.references.spoil_download(&first.arrays()?)? };
                }
                let result = sample.time(device, || S::download(device, &resident, &options))?;
                self.verify(|| Ok(result))?;
                Ok(sample.held_by(device))
            }),
            Method::UploadCold => self.cold(|device| {
                let mut sample = Sample::default();
                let resident = sample.time(device, || self.subject.upload(device))?;
                self.finish_upload(device, sample, &resident)
            }),
        }
    }

    pub(super) fn download_over(&self, streams: usize) -> Outcome<Sample> {
        let device = self.builder.clone().streams(streams).packing(false).build()?;
        self.warm_download(&device, &self.subject.upload(&device)?, &DownloadOptions::new())
    }

    fn cold(&self, first_call: impl FnOnce(&Device) -> Outcome<Sample>) -> Outcome<Sample> {
        let (setup, device) = timed(|| self.builder.clone().build())?;
        Ok(Sample { setup_seconds: Some(setup), ..first_call(&device)? })
    }

    /// Times calls after one that is not timed, and gives the last result. Each other result is
    /// dropped before the next call, so its memory is in the pool.
    fn warm<T>(
        &self,
        device: &Device,
        call: impl Fn() -> Result<T>,
        spoil: impl Fn(&T) -> Result<()>,
    ) -> Result<(Sample, T)> {
        let (mut sample, mut result) = (Sample::default(), call()?);
        for remaining in (0..self.calls).rev() {
            if self.check && remaining == 0 {
                spoil(&result)?;
            }
            drop(result);
            result = match self.neighbour {
                Some(neighbour) => neighbour.beside(device, || sample.time(device, &call))?,
                None => sample.time(device, &call)?,
            };
        }
        sample.cpu_seconds.take_if(|_| self.neighbour == Some(Neighbour::BusyCores));
        Ok((sample, result))
    }

    fn warm_download(
        &self,
        device: &Device,
        resident: &DeviceTable,
        options: &DownloadOptions,
    ) -> Outcome<Sample> {
        // SAFETY: `warm` spoils a result of its own, and drops it next.
        let spoil = |result: &S| unsafe { self.references.spoil_download(&result.arrays()?) };
        let (sample, result) =
            self.warm(device, || S::download(device, resident, options), spoil)?;
        self.verify(|| Ok(result))?;
        Ok(sample.held_by(device))
    }

    fn warm_upload(&self, source: &S) -> Outcome<Sample> {
        // SAFETY: `warm` spoils a result of its own, and drops it next.
        let spoil = |result: &DeviceTable| unsafe { self.references.spoil_upload(result) };
        let (sample, resident) = self.warm(&self.device, || source.upload(&self.device), spoil)?;
        self.finish_upload(&self.device, sample, &resident)
    }

    fn finish_upload(
        &self,
        device: &Device,
        sample: Sample,
        resident: &DeviceTable,
    ) -> Outcome<Sample> {
        let sample = sample.held_by(device);
        self.verify(|| S::download(device, resident, &DownloadOptions::new()))?;
        Ok(sample)
    }

    fn verify(&self, result: impl FnOnce() -> Result<S>) -> Outcome<()> {
        match self
            .check
            .then(result)
            .transpose()?
            .and_then(|result| result.difference(&self.subject))
        {
            Some(column) => Err(Failure::WrongResult(column)),
            None => Ok(()),
        }
    }
}
