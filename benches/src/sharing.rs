//! The cases in which several transfers share one device.

use std::sync::Arc;

use arrow_array::{Int64Array, RecordBatch};
use rand::Rng;

use crate::host_data::HostData;
use crate::measurement::{Latency, Measurement, Route};
use crate::references::References;
use crate::small_transfers::{Interval, SmallTransfers, overlapping};
use crate::workload::{batch_of, values};
use crate::{Direction, Failure, MIB, Outcome};
use futures::executor::block_on;
use futures::future::join_all;
use pinframe::{Device, DeviceBatch, DeviceTable, MemoryKind, Result};

const SMALL_BYTES: usize = 64 << 10;
/// The small transfers take turns among this many batches, so that none finds its own bytes in
/// the memory that it reuses.
const SMALL_BATCHES: u64 = 16;
const TASKS: u64 = 64;
const TASK_BYTES: usize = 8 * MIB;
const DOWNLOADS_PER_TASK: usize = 20;
/// A reserved pool has this much extra room, for the small transfers and for padding.
const SLACK: usize = 16 * MIB;
/// No workload's column has this seed, or a higher one.
const SEED: u64 = 1 << 21;

/// The kind of call that the small transfers use.
#[derive(Clone, Copy, Debug)]
pub(crate) enum CallStyle {
    Blocking,
    Async,
}

/// A case that shares the device, ready to run.
pub(crate) struct Sharing<'a> {
    pub(crate) name: &'a str,
    pub(crate) device: &'a Device,
    pub(crate) references: &'a References,
    pub(crate) runs: usize,
    pub(crate) progress: &'a mut dyn FnMut(&str),
}

/// The timed calls of a case, and the last one's result.
struct Runs<T> {
    calls: Vec<Interval>,
    ceilings: Vec<f64>,
    result: T,
}

impl Sharing<'_> {
    pub(crate) fn fair_download(
        self,
        bulk: &RecordBatch,
        calls: CallStyle,
    ) -> Outcome<Measurement> {
        let Self { device, references, .. } = self;
        let sources = random_batches(SMALL_BATCHES, SMALL_BYTES)?;
        let resident = device.upload(bulk)?;
        let small = upload_each(device, &sources)?;
        reserve(device, MemoryKind::Pinned, resident.bytes())?;
        let small_transfers = SmallTransfers::new(&small, |resident| match calls {
            CallStyle::Blocking => device.download(resident),
            CallStyle::Async => device.download_async(resident).wait(),
        });
        self.beside(
            small_transfers,
            Direction::Download,
            resident.bytes(),
            || device.download(&resident),
            // SAFETY: `time` poisons a result of its own, and drops it next.
            |result| unsafe { references.poison_download(result.columns()) },
            |result, small| verify([&result], [bulk]).and(verify(&small, &sources)),
        )
    }

    pub(crate) fn fair_upload(self, bulk: &RecordBatch, calls: CallStyle) -> Outcome<Measurement> {
        let Self { device, references, .. } = self;
        let sources = random_batches(SMALL_BATCHES, SMALL_BYTES)?;
        let bytes = device.upload(bulk)?.bytes();
        reserve(device, MemoryKind::Device, bytes)?;
        let small_transfers = SmallTransfers::new(&sources, |source| match calls {
            CallStyle::Blocking => device.upload(source),
            CallStyle::Async => device.upload_async(source).wait(),
        });
        self.beside(
            small_transfers,
            Direction::Upload,
            bytes,
            || device.upload(bulk),
            // SAFETY: `time` poisons a result of its own, and drops it next.
            |result| unsafe { references.poison_upload(&DeviceTable::from(result.clone())) },
            |result, small| {
                verify([&device.download(&result)?], [bulk])?;
                let small = small.iter().map(|resident| device.download(resident));
                verify(&small.collect::<Result<Vec<_>>>()?, &sources)
            },
        )
    }

    pub(crate) fn concurrent_download(mut self, scale: f64) -> Outcome<Measurement> {
        let Self { device, references, .. } = self;
        let sources = random_batches(TASKS, (TASK_BYTES as f64 * scale) as usize)?;
        let residents = upload_each(device, &sources)?;
        let bytes: usize = residents.iter().map(DeviceBatch::bytes).sum();
        reserve(device, MemoryKind::Pinned, bytes)?;
        let task = async |resident: &DeviceBatch| {
            for _ in 1..DOWNLOADS_PER_TASK {
                drop(device.download_async(resident).await?);
            }
            device.download_async(resident).await
        };
        let runs = self.time(
            || references.ceiling(Direction::Download),
            || {
                Interval::of(|| {
                    block_on(join_all(residents.iter().map(&task))).into_iter().collect()
                })
            },
            // SAFETY: `time` poisons results of its own, and drops them next.
            |results: &Vec<RecordBatch>| unsafe { references.poison_download(&results.arrays()?) },
        )?;
        verify(&runs.result, &sources)?;
        Ok(self.measurement(Route::Download, bytes * DOWNLOADS_PER_TASK, &runs))
    }

    pub(crate) fn duplex(mut self, bulk: &RecordBatch) -> Outcome<Measurement> {
        let Self { device, references, .. } = self;
        let resident = device.upload(bulk)?;
        reserve(device, MemoryKind::Pinned, 2 * resident.bytes())?;
        reserve(device, MemoryKind::Device, resident.bytes())?;
        let pinned = device.download(&resident)?;
        let both = || {
            let down = device.download_async(&resident);
            let up = device.upload_async(&pinned);
            Ok((down.wait()?, up.wait()?))
        };
        let runs = self.time(
            references.ceiling_both_ways()?,
            || Interval::of(both),
            // SAFETY: `time` poisons results of its own, and drops them next.
            |(down, up)| unsafe {
                references.poison_download(down.columns())?;
                references.poison_upload(&DeviceTable::from(up.clone()))
            },
        )?;
        let measurement = self.measurement(Route::BothWays, 2 * resident.bytes(), &runs);
        let (down, up) = runs.result;
        verify([&down], [bulk])?;
        drop(down);
        verify([&device.download(&up)?], [bulk])?;
        Ok(measurement)
    }

    /// Times `bulk` while the small transfers go on. They pause while a ceiling is measured.
    fn beside<S: Sync, R: Send, T>(
        mut self,
        mut small_transfers: SmallTransfers<'_, S, R, impl Fn(&S) -> Result<R> + Sync>,
        direction: Direction,
        bytes: usize,
        bulk: impl Fn() -> Result<T>,
        poison: impl Fn(&T) -> Result<()>,
        verify: impl FnOnce(T, Vec<R>) -> Outcome<()>,
    ) -> Outcome<Measurement> {
        let references = self.references;
        let runs = self.time(
            || references.ceiling(direction),
            || small_transfers.during(|| Interval::of(&bulk)),
            poison,
        )?;
        let (small_calls, small_results) = small_transfers.finish();
        let latency = Latency::of(&overlapping(&small_calls, &runs.calls));
        let measurement = self.measurement(direction.into(), bytes, &runs);
        verify(runs.result, small_results)?;
        Ok(Measurement { latency, ..measurement })
    }

    /// Makes one call that is not timed, and then times a ceiling and a call for each run. The last
    /// call finds random bytes in the memory that it reuses.
    fn time<T>(
        &mut self,
        ceiling: impl Fn() -> Result<f64>,
        mut call: impl FnMut() -> Result<(Interval, T)>,
        poison: impl Fn(&T) -> Result<()>,
    ) -> Result<Runs<T>> {
        let mut calls = Vec::new();
        let mut ceilings = Vec::new();
        let (_, mut result) = call()?;
        for run in 1..=self.runs {
            (self.progress)(&format!("run {run} of {}", self.runs));
            if run == self.runs {
                poison(&result)?;
            }
            ceilings.push(ceiling()?);
            drop(result);
            let interval;
            (interval, result) = call()?;
            calls.push(interval);
        }
        (self.progress)("checking the result");
        Ok(Runs { calls, ceilings, result })
    }

    fn measurement<T>(&self, route: Route, bytes: usize, runs: &Runs<T>) -> Measurement {
        let seconds: Vec<f64> = runs.calls.iter().map(Interval::seconds).collect();
        Measurement::new(self.name.into(), route, bytes, &seconds, &runs.ceilings)
    }
}

/// Warms a pool. An untimed call cannot do that here, since the pinned pool does not grow while
/// transfers share the device.
fn reserve(device: &Device, memory: MemoryKind, bytes: usize) -> Result<()> {
    device.reserve(memory, bytes + SLACK)
}

/// Makes batches that each have one column of different random bits.
fn random_batches(count: u64, bytes: usize) -> Result<Vec<RecordBatch>> {
    let rows = (bytes / size_of::<i64>()).max(1);
    let column = |seed| Arc::new(Int64Array::new(values(rows, seed, Rng::random), None)) as _;
    (SEED..SEED + count).map(|seed| batch_of([column(seed)])).collect()
}

fn upload_each(device: &Device, sources: &[RecordBatch]) -> Result<Vec<DeviceBatch>> {
    sources.iter().map(|source| device.upload(source)).collect()
}

fn verify<'a>(
    results: impl IntoIterator<Item = &'a RecordBatch>,
    sources: impl IntoIterator<Item = &'a RecordBatch>,
) -> Outcome<()> {
    for (result, source) in results.into_iter().zip(sources) {
        if let Some(column) = result.difference(source) {
            return Err(Failure::WrongResult(column));
        }
    }
    Ok(())
}
