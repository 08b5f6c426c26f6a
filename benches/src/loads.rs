//! The cases that load a cached file. Each call opens it anew.

use std::path::Path;
use std::time::{Duration, Instant};

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;

use crate::background::compute_for;
use crate::host_data::same_rows;
use crate::measurement::{Cost, Measurement, Route, gb_per_s, median, process_time, timed};
use crate::references::References;
use crate::{Direction, Failure};
use pinframe::raw::RawStream;
use pinframe::{
    Device, DeviceBatch, DeviceTable, DownloadOptions, LoadBatches, LoadOptions, Loader, Result,
};

pub(crate) struct Loading<'a> {
    pub(crate) name: &'a str,
    pub(crate) device: &'a Device,
    pub(crate) references: &'a References,
    pub(crate) runs: usize,
    pub(crate) path: &'a Path,
    /// The rows that the file holds.
    pub(crate) expected: RecordBatch,
}

impl Loading<'_> {
    pub(crate) fn whole(&self) -> Result<Measurement, Failure> {
        let load = || self.device.load(Loader::file(self.path).open()?, &LoadOptions::new());
        let mut runs = Vec::new();
        let mut ceilings = Vec::new();
        let mut cpu_seconds = Vec::new();
        let mut wire_bytes = 0;
        let mut result = load()?;
        for _ in 0..self.runs {
            // SAFETY: the result is this call's own, and dropped unread.
            unsafe { self.references.poison_upload(&DeviceTable::from(result))? };
            ceilings.push(self.references.ceiling(Direction::Upload)?);
            let (cpu_before, sent_before) =
                (process_time(), self.device.statistics().uploads.wire_bytes);
            let seconds;
            (seconds, result) = timed(load)?;
            cpu_seconds.push((process_time() - cpu_before).as_secs_f64());
            wire_bytes = (self.device.statistics().uploads.wire_bytes - sent_before) as usize;
            runs.push(seconds);
        }
        self.verify(&result, &self.expected)?;
        let cost = Some(Cost { cpu_seconds: Some(median(&cpu_seconds)), wire_bytes });
        Ok(Measurement {
            cost,
            ..Measurement::new(self.name.into(), Route::Upload, result.bytes(), &runs, &ceilings)
        })
    }

    /// Times a load in batches, each of which gets a kernel that fills the GPU. Together the
    /// kernels take as long as the load. The ceiling is the slower of the two alone.
    pub(crate) fn beside_kernels(&self) -> Result<Measurement, Failure> {
        let mut sizes = Vec::new();
        let mut rows = 0;
        for batch in self.batches()? {
            let batch = batch?;
            self.verify(&batch, &self.expected.slice(rows, batch.num_rows()))?;
            rows += batch.num_rows();
            sizes.push(batch.bytes());
        }
        let bytes = sizes.iter().sum();
        let stream = RawStream::new(self.device)?;
        // A batch's kernel gets its share of `seconds`, by its size.
        let compute = |seconds: f64, size: usize| {
            compute_for(&stream, Duration::from_secs_f64(seconds * size as f64 / bytes as f64))
        };
        let load_alone = || self.time_batches(|_| Ok(()));
        let kernels_alone = |seconds| -> Result<f64> {
            let start = Instant::now();
            for &size in &sizes {
                compute(seconds, size)?;
            }
            Ok(start.elapsed().as_secs_f64())
        };
        // A kernel's blocks run in waves, so it takes a multiple of the time that each is given.
        let mut seconds = load_alone()?;
        for _ in 0..3 {
            seconds *= load_alone()? / kernels_alone(seconds)?;
        }
        let mut runs = Vec::new();
        let mut ceilings = Vec::new();
        for _ in 0..self.runs {
            ceilings.push(gb_per_s(bytes, load_alone()?.max(kernels_alone(seconds)?)));
            runs.push(self.time_batches(|batch| compute(seconds, batch.bytes()))?);
        }
        Ok(Measurement::new(self.name.into(), Route::Upload, bytes, &runs, &ceilings))
    }

    /// Returns the seconds that it takes to load the file in batches, and to do `work` on each.
    fn time_batches(&self, work: impl Fn(&DeviceBatch) -> Result<()>) -> Result<f64> {
        let start = Instant::now();
        for batch in self.batches()? {
            work(&batch?)?;
        }
        Ok(start.elapsed().as_secs_f64())
    }

    fn batches(&self) -> Result<LoadBatches> {
        self.device.load_batches(Loader::file(self.path).open()?, &LoadOptions::new())
    }

    fn verify(&self, loaded: &DeviceBatch, expected: &RecordBatch) -> Result<(), Failure> {
        let loaded = self.device.download_with(loaded, &DownloadOptions::new().pinned(false))?;
        for (index, expected) in expected.columns().iter().enumerate() {
            let column = loaded.column(index);
            let values = column.as_fixed_size_list_opt().map_or(column, |rows| rows.values());
            if !same_rows(values, expected) {
                return Err(Failure::WrongResult(loaded.schema().field(index).name().clone()));
            }
        }
        Ok(())
    }
}
