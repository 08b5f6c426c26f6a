//! One run of a case: whole public calls, with their result checked outside the timing.

use crate::cases::Method;
use crate::measurement::{process_time, timed};
use crate::neighbours::Neighbour;
use crate::references::References;
use crate::subject::Subject;
use crate::{Direction, Failure};
use pinframe::raw::wire_bytes;
use pinframe::{Device, DeviceBuilder, DeviceTable, DownloadOptions, Result};

type Outcome<T> = Result<T, Failure>;

#[derive(Default)]
pub(crate) struct Sample {
    /// The seconds of each call.
    pub(crate) calls: Vec<f64>,
    pub(crate) setup_seconds: Option<f64>,
    pub(crate) held_bytes: Option<usize>,
    /// These two are of the last call.
    pub(crate) cpu_seconds: Option<f64>,
    pub(crate) wire_bytes: Option<f64>,
}

impl Sample {
    pub(crate) fn of(calls: Vec<f64>) -> Self {
        Self { calls, ..Self::default() }
    }

    fn time<T>(&mut self, device: &Device, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let sent_before = wire_bytes(device);
        let cpu_before = process_time();
        let (seconds, result) = timed(call)?;
        self.cpu_seconds = Some((process_time() - cpu_before).as_secs_f64());
        self.wire_bytes = Some((wire_bytes(device) - sent_before) as f64);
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
pub(crate) struct Trial<'a, S> {
    pub(crate) builder: DeviceBuilder,
    pub(crate) device: Device,
    pub(crate) references: &'a References,
    pub(crate) subject: S,
    pub(crate) resident: DeviceTable,
    pub(crate) neighbour: Option<Neighbour>,
    pub(crate) calls: usize,
    pub(crate) check: bool,
}

impl<S: Subject> Trial<'_, S> {
    /// Like a warm upload, the baseline's finds the device pool warm.
    pub(crate) fn baseline(&self, direction: Direction, is_first: bool) -> Result<Vec<f64>> {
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
    pub(crate) fn fill_pool(&self, method: Method) -> Result<()> {
        match method {
            Method::Download | Method::Ladder | Method::UploadPinned => {
                S::download(&self.device, &self.resident, &DownloadOptions::new()).map(drop)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn call(&self, method: Method) -> Outcome<Sample> {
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
                    unsafe { self.references.poison_download(&first.arrays()?)? };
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

    pub(crate) fn download_over(&self, streams: usize) -> Outcome<Sample> {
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
        poison: impl Fn(&T) -> Result<()>,
    ) -> Result<(Sample, T)> {
        let (mut sample, mut result) = (Sample::default(), call()?);
        for remaining in (0..self.calls).rev() {
            if self.check && remaining == 0 {
                poison(&result)?;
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
        // SAFETY: `warm` poisons a result of its own, and drops it next.
        let poison = |result: &S| unsafe { self.references.poison_download(&result.arrays()?) };
        let (sample, result) =
            self.warm(device, || S::download(device, resident, options), poison)?;
        self.verify(|| Ok(result))?;
        Ok(sample.held_by(device))
    }

    fn warm_upload(&self, source: &S) -> Outcome<Sample> {
        // SAFETY: `warm` poisons a result of its own, and drops it next.
        let poison = |result: &DeviceTable| unsafe { self.references.poison_upload(result) };
        let (sample, resident) = self.warm(&self.device, || source.upload(&self.device), poison)?;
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
