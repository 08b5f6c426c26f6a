//! One run of a case: whole public calls, with their result checked outside the timing.

use crate::background::Background;
use crate::cases::Method;
use crate::host_data::HostData;
use crate::measurement::{process_time, timed};
use crate::references::References;
use crate::{Direction, Failure, Outcome};
use pinframe::raw::wire_bytes;
use pinframe::{Device, DeviceBuilder, DeviceTable, DownloadOptions, Result};

/// The figures of one run.
#[derive(Default)]
pub(crate) struct Sample {
    /// The seconds of each call.
    pub(crate) calls: Vec<f64>,
    pub(crate) setup_seconds: Option<f64>,
    pub(crate) held_bytes: Option<usize>,
    /// The CPU time of the last call.
    pub(crate) cpu_seconds: Option<f64>,
    /// The bytes that crossed the link in the last call.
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

    /// Records the host memory that the pool holds, apart from the staging ring.
    fn held_by(self, device: &Device) -> Self {
        let host = device.statistics().host;
        let held = (host.used + host.cached).saturating_sub(device.settings().staging_bytes);
        Self { held_bytes: Some(held), ..self }
    }
}

/// A workload on the host and on the device, with all that is needed to time its transfers.
pub(crate) struct Trial<'a, S> {
    pub(crate) builder: DeviceBuilder,
    pub(crate) device: Device,
    pub(crate) references: &'a References,
    pub(crate) source: S,
    pub(crate) resident: DeviceTable,
    pub(crate) background: Option<Background>,
    /// The number of timed calls in a run.
    pub(crate) calls: usize,
    /// Whether this run checks its result.
    pub(crate) check: bool,
}

impl<S: HostData> Trial<'_, S> {
    /// Returns the seconds of each call of the baseline. The first upload is not timed, so that the
    /// baseline finds the device pool as warm as the case does.
    pub(crate) fn baseline(&self, direction: Direction, is_first: bool) -> Result<Vec<f64>> {
        let arrays = self.source.arrays()?;
        let call = |_| match direction {
            Direction::Upload => self.references.baseline_upload(&arrays),
            Direction::Download => self.references.baseline_download(&self.resident),
        };
        if is_first && direction == Direction::Upload {
            call(0)?;
        }
        (0..self.calls).map(call).collect()
    }

    /// Makes one download ahead of the runs. A pool's first download does not pin the memory that
    /// packed columns are unpacked into, and its second does.
    pub(crate) fn fill_pool(&self, method: Method) -> Result<()> {
        match method {
            Method::Download | Method::Ladder | Method::UploadPinned => {
                S::download(&self.device, &self.resident, &DownloadOptions::new()).map(drop)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn call(&self, method: Method) -> Outcome<Sample> {
        let device = &self.device;
        let options = DownloadOptions::new();
        match method {
            Method::Download | Method::Ladder => {
                self.warm_download(device, &self.resident, &options)
            }
            Method::DownloadUnpinned => {
                self.warm_download(device, &self.resident, &options.pinned(false))
            }
            Method::Upload => self.warm_upload(&self.source),
            Method::UploadPinned => {
                let sample = self.warm_upload(&S::download(device, &self.resident, &options)?)?;
                // The pool holds the source here, which is no cost of the upload.
                Ok(Sample { held_bytes: None, ..sample })
            }
            Method::DownloadCold | Method::DownloadSecond => self.cold(|device| {
                let resident = self.source.upload(device)?;
                let mut sample = Sample::default();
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
                let resident = sample.time(device, || self.source.upload(device))?;
                self.finish_upload(device, sample, &resident)
            }),
        }
    }

    pub(crate) fn download_over(&self, streams: usize) -> Outcome<Sample> {
        let device = self.builder.clone().streams(streams).packing(false).build()?;
        self.warm_download(&device, &self.source.upload(&device)?, &DownloadOptions::new())
    }

    fn cold(&self, first_call: impl FnOnce(&Device) -> Outcome<Sample>) -> Outcome<Sample> {
        let (setup, device) = timed(|| self.builder.clone().build())?;
        Ok(Sample { setup_seconds: Some(setup), ..first_call(&device)? })
    }

    /// Times calls after one that is not timed, and returns the last result. Every other result is
    /// dropped before the next call, so its memory is in the pool.
    fn warm<T>(
        &self,
        device: &Device,
        call: impl Fn() -> Result<T>,
        poison: impl Fn(&T) -> Result<()>,
    ) -> Result<(Sample, T)> {
        let mut sample = Sample::default();
        let mut result = call()?;
        for remaining in (0..self.calls).rev() {
            if self.check && remaining == 0 {
                poison(&result)?;
            }
            drop(result);
            result = match self.background {
                Some(background) => background.beside(device, || sample.time(device, &call))?,
                None => sample.time(device, &call)?,
            };
        }
        if self.background == Some(Background::BusyCores) {
            sample.cpu_seconds = None;
        }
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
        if !self.check {
            return Ok(());
        }
        match result()?.difference(&self.source) {
            Some(column) => Err(Failure::WrongResult(column)),
            None => Ok(()),
        }
    }
}
