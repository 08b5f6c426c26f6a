//! The cases that load a cached file. Each call opens it anew.

use std::path::Path;
use std::time::Duration;

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;

use crate::measurement::{Measurement, Route, gb_per_s, timed};
use crate::neighbours::compute_for;
use crate::references::References;
use crate::subject::same_rows;
use crate::{Direction, Failure};
use pinframe::raw::RawStream;
use pinframe::{Device, DeviceBatch, DeviceTable, DownloadOptions, LoadOptions, Loader, Result};

pub(crate) struct Loading<'a> {
    pub(crate) name: &'a str,
    pub(crate) device: &'a Device,
    pub(crate) references: &'a References,
    pub(crate) runs: usize,
    pub(crate) path: &'a Path,
    /// What the file holds.
    pub(crate) expected: RecordBatch,
}

impl Loading<'_> {
    pub(crate) fn whole(&self) -> Result<Measurement, Failure> {
        let load = || self.device.load(Loader::file(self.path).open()?, &LoadOptions::new());
        let (mut runs, mut ceilings, mut result) = (Vec::new(), Vec::new(), load()?);
        for _ in 0..self.runs {
            // SAFETY: the result is this call's own, and dropped unread.
            unsafe { self.references.poison_upload(&DeviceTable::from(result))? };
            ceilings.push(self.references.ceiling(Direction::Upload)?);
            let seconds;
            (seconds, result) = timed(load)?;
            runs.push(seconds);
        }
        self.verify(&result, &self.expected)?;
        Ok(Measurement::new(self.name.into(), Route::Upload, result.bytes(), &runs, &ceilings))
    }

    /// Each batch gets a kernel that fills the GPU, and together they take as long as the load. The
    /// ceiling is the slower of the two alone.
    pub(crate) fn beside_kernels(&self) -> Result<Measurement, Failure> {
        let (mut sizes, mut rows) = (Vec::new(), 0);
        for batch in self.batches()? {
            let batch = batch?;
            self.verify(&batch, &self.expected.slice(rows, batch.num_rows()))?;
            rows += batch.num_rows();
            sizes.push(batch.bytes());
        }
        let (bytes, stream) = (sizes.iter().sum(), RawStream::new(self.device)?);
        let compute = |seconds: f64, size: usize| {
            let share = Duration::from_secs_f64(seconds * size as f64 / bytes as f64);
            compute_for(&stream, share)
        };
        let load_alone = || timed(|| self.batches()?.try_for_each(|batch| batch.map(drop)));
        let kernels_alone =
            |seconds| timed(|| sizes.iter().try_for_each(|&it| compute(seconds, it)));
        // A kernel's blocks run in waves, so it takes a multiple of what each is told.
        let mut seconds = load_alone()?.0;
        for _ in 0..3 {
            seconds *= load_alone()?.0 / kernels_alone(seconds)?.0;
        }
        let (mut runs, mut ceilings) = (Vec::new(), Vec::new());
        for _ in 0..self.runs {
            ceilings.push(gb_per_s(bytes, load_alone()?.0.max(kernels_alone(seconds)?.0)));
            let on_each =
                |batch: Result<DeviceBatch>| batch.and_then(|it| compute(seconds, it.bytes()));
            runs.push(timed(|| self.batches()?.try_for_each(on_each))?.0);
        }
        Ok(Measurement::new(self.name.into(), Route::Upload, bytes, &runs, &ceilings))
    }

    fn batches(&self) -> Result<pinframe::LoadBatches> {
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
