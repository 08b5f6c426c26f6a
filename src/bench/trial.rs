//! One run of a case: whole public calls, with their result checked outside the timing.

use super::cases::Method;
use super::measurement::timed;
use super::references::References;
use super::subject::Subject;
use super::{Direction, Failure};
use crate::{Device, DeviceBuilder, DeviceTable, DownloadOptions, Result};

type Outcome<T> = Result<T, Failure>;

#[derive(Default)]
pub(super) struct Sample {
    /// The seconds of each call.
    pub(super) calls: Vec<f64>,
    pub(super) setup_seconds: Option<f64>,
    pub(super) held_bytes: Option<usize>,
}

impl Sample {
    pub(super) fn of(calls: Vec<f64>) -> Self {
        Self { calls, ..Self::default() }
    }

    fn held_by(device: &Device, calls: Vec<f64>) -> Self {
        let host = device.statistics().host;
        let held = (host.used + host.cached).saturating_sub(device.settings().staging_bytes);
        Self { held_bytes: Some(held), ..Self::of(calls) }
    }
}

/// A workload on both sides, and the means to move it.
pub(super) struct Trial<'a, S> {
    pub(super) builder: &'a DeviceBuilder,
    pub(super) device: &'a Device,
    pub(super) references: &'a References,
    pub(super) subject: S,
    pub(super) resident: DeviceTable,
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

    pub(super) fn call(&self, method: Method) -> Outcome<Sample> {
        let (device, options) = (self.device, DownloadOptions::new());
        match method {
            Method::Download | Method::Ladder => {
                self.warm_download(device, &self.resident, &options)
            }
            Method::DownloadUnpinned => {
                self.warm_download(device, &self.resident, &options.pinned(false))
            }
            Method::Upload => self.warm_upload(device, &self.subject),
            Method::UploadWithThreads(threads) => {
                self.warm_upload(&self.builder.clone().threads(threads).build()?, &self.subject)
            }
            Method::UploadPinned => {
                let sample =
                    self.warm_upload(device, &S::download(device, &self.resident, &options)?)?;
                // What the pool holds here is the source.
                Ok(Sample::of(sample.calls))
            }
            Method::DownloadCold => self.cold(|device| {
                let resident = self.subject.upload(device)?;
                let (seconds, result) = timed(|| S::download(device, &resident, &options))?;
                self.verify(|| Ok(result))?;
                Ok(Sample::held_by(device, vec![seconds]))
            }),
            Method::UploadCold => self.cold(|device| {
                let (seconds, resident) = timed(|| self.subject.upload(device))?;
                self.finish_upload(device, vec![seconds], &resident)
            }),
        }
    }

    pub(super) fn download_over(&self, streams: usize) -> Outcome<Sample> {
        let device = self.builder.clone().streams(streams).build()?;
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
        call: impl Fn() -> Result<T>,
        spoil: impl Fn(&T) -> Result<()>,
    ) -> Result<(Vec<f64>, T)> {
        let (mut samples, mut result) = (Vec::with_capacity(self.calls), call()?);
        for remaining in (0..self.calls).rev() {
            if self.check && remaining == 0 {
                spoil(&result)?;
            }
            drop(result);
            let seconds;
            (seconds, result) = timed(&call)?;
            samples.push(seconds);
        }
        Ok((samples, result))
    }

    fn warm_download(
        &self,
        device: &Device,
        resident: &DeviceTable,
        options: &DownloadOptions,
    ) -> Outcome<Sample> {
        // SAFETY: `warm` spoils a result of its own, and drops it next.
        let spoil = |result: &S| unsafe { self.references.spoil_download(&result.arrays()?) };
        let (calls, result) = self.warm(|| S::download(device, resident, options), spoil)?;
        self.verify(|| Ok(result))?;
        Ok(Sample::held_by(device, calls))
    }

    fn warm_upload(&self, device: &Device, source: &S) -> Outcome<Sample> {
        // SAFETY: `warm` spoils a result of its own, and drops it next.
        let spoil = |result: &DeviceTable| unsafe { self.references.spoil_upload(result) };
        let (calls, resident) = self.warm(|| source.upload(device), spoil)?;
        self.finish_upload(device, calls, &resident)
    }

    fn finish_upload(
        &self,
        device: &Device,
        calls: Vec<f64>,
        resident: &DeviceTable,
    ) -> Outcome<Sample> {
        let sample = Sample::held_by(device, calls);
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
