//! The cases that feed a model: epochs of shuffled steps, as tensors that are exported and dropped.

use std::iter::zip;
use std::path::Path;

use arrow_array::cast::AsArray;
use arrow_array::types::Float32Type;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::DataType;
use pinframe::{
    DataLoader, DataLoaderOptions, Device, DeviceBuilder, Loader, Minibatch, Result, TensorSpec,
    TensorType,
};

use crate::files::write_copies;
use crate::measurement::{EpochSize, Latency, Measurement, Route, timed};
use crate::real::{RealTable, repeated};
use crate::references::References;
use crate::{Direction, Failure, Outcome};

const STEP_ROWS: usize = 8192;
const RESIDENT_BYTES: f64 = 1e9;
const BUDGET_BYTES: f64 = 1.5e9;
const DATA_PER_BUDGET: usize = 4;
const GROUP_ROWS: f64 = 1e6;

/// The budget of a smaller scale would not hold a few steps and the scratch of a load.
const MIN_SCALE: f64 = 0.01;

/// Where a case's rows are.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TrainingSource {
    Resident,
    Parquet,
}

/// A case of training, ready to run.
pub(crate) struct TrainingTrial<'a> {
    pub(crate) name: &'a str,
    pub(crate) device: &'a Device,
    pub(crate) references: &'a References,
    pub(crate) table: &'a RealTable,
    pub(crate) scale: f64,
    pub(crate) runs: usize,
    pub(crate) progress: &'a mut dyn FnMut(&str),
}

impl TrainingTrial<'_> {
    pub(crate) fn resident(self) -> Outcome<Measurement> {
        let Self { device, references, .. } = self;
        let numbers = self.numbers()?;
        let rows = (RESIDENT_BYTES * self.scale.max(MIN_SCALE)) as usize / row_bytes(&numbers);
        let resident = device.upload(&repeated(&numbers, 0, rows)?)?;
        let loader = DataLoader::new(device, resident, &options(&numbers))?;
        let census = RowCensus::new(&numbers, rows, 1);
        // As in the other cases on the device, each byte counts as read and as written.
        let bytes = 2 * rows * row_bytes(&numbers);
        let ceiling = references.ceiling_on_device()?;
        self.time(device, loader, census, (Route::OnDevice, bytes), ceiling)
    }

    /// Writes the files in `folder`, and reads them on a device of its own that has a budget.
    pub(crate) fn parquet(self, builder: DeviceBuilder, folder: &Path) -> Outcome<Measurement> {
        let Self { references, .. } = self;
        let numbers = self.numbers()?;
        let scale = self.scale.max(MIN_SCALE);
        let budget = (BUDGET_BYTES * scale) as usize;
        let rows = (DATA_PER_BUDGET * budget).div_ceil(row_bytes(&numbers));
        let files = rows.div_ceil((GROUP_ROWS * scale) as usize);
        let file_rows = rows.div_ceil(files);
        write_copies(folder, repeated(&numbers, 0, file_rows)?, files)
            .map_err(|error| Failure::NoFile(error.to_string()))?;

        let device = builder.device_budget(budget).build()?;
        let loader = DataLoader::new(&device, Loader::file(folder).open()?, &options(&numbers))?;
        let census = RowCensus::new(&numbers, file_rows, files);
        let bytes = files * file_rows * row_bytes(&numbers);
        let ceiling = || references.ceiling(Direction::Upload);
        self.time(&device, loader, census, (Route::Upload, bytes), ceiling)
    }

    /// Returns the table's integers and floats as Float32, with their nulls.
    fn numbers(&self) -> Outcome<RecordBatch> {
        let (device, table) = (self.device, self.table.batch());
        let mut columns = Vec::new();
        for (field, column) in zip(table.schema_ref().fields(), table.columns()) {
            if field.data_type().is_integer() || field.data_type().is_floating() {
                let floats = device.cast_lossy(&device.upload(column)?, &DataType::Float32)?;
                columns.push((field.name(), device.download(&floats)?));
            }
        }
        if columns.len() < 2 {
            return Err(Failure::NoTable("the table needs two columns of integers or floats"));
        }
        Ok(RecordBatch::try_from_iter(columns).map_err(pinframe::Error::from)?)
    }

    /// Checks one epoch, which also warms the pools, and times the next ones.
    fn time(
        self,
        device: &Device,
        mut loader: DataLoader,
        mut census: RowCensus,
        (route, bytes): (Route, usize),
        ceiling: impl Fn() -> Result<f64>,
    ) -> Outcome<Measurement> {
        (self.progress)("checking an epoch");
        for step in loader.next_epoch()? {
            let [x, y] = download(device, &step?)?;
            let [x, y] = [&x, &y].map(|it| it.as_primitive::<Float32Type>().values());
            census.add(x, y);
        }
        census.verify()?;

        let mut runs = Vec::new();
        let mut ceilings = Vec::new();
        for run in 1..=self.runs {
            (self.progress)(&format!("run {run} of {}", self.runs));
            ceilings.push(ceiling()?);
            let (seconds, rows) = timed(|| export_epoch(device, &mut loader))?;
            if rows != census.rows {
                return Err(Failure::WrongEpoch("has too many rows or too few"));
            }
            runs.push(seconds);
        }
        let per_step: Vec<_> = runs.iter().map(|seconds| seconds / loader.len() as f64).collect();
        Ok(Measurement {
            latency: Latency::of(&per_step),
            epoch: Some(EpochSize { rows: census.rows, steps: loader.len() }),
            ..Measurement::new(self.name.into(), route, bytes, &runs, &ceilings)
        })
    }
}

fn row_bytes(numbers: &RecordBatch) -> usize {
    numbers.num_columns() * size_of::<f32>()
}

fn options(numbers: &RecordBatch) -> DataLoaderOptions {
    let names: Vec<_> = numbers.schema_ref().fields().iter().map(|field| field.name()).collect();
    let (last, others) = names.split_last().expect("there are two columns or more");
    let filled = |spec: TensorSpec| spec.dtype(TensorType::Float32).fill(0.0);
    DataLoaderOptions::new(STEP_ROWS)
        .shuffle(true)
        .tensor("x", filled(TensorSpec::matrix(others.iter().copied())))
        .tensor("y", filled(TensorSpec::column(*last)))
}

/// Returns the number of rows that the epoch had.
fn export_epoch(device: &Device, loader: &mut DataLoader) -> Result<usize> {
    let mut rows = 0;
    for step in loader.next_epoch()? {
        let step = step?;
        rows += step.num_rows();
        for tensor in step.into_tensors() {
            drop(device.export_dlpack(&tensor)?);
        }
    }
    Ok(rows)
}

fn download(device: &Device, step: &Minibatch) -> Outcome<[ArrayRef; 2]> {
    let values = |name| -> Outcome<_> {
        let tensor = step.tensor(name).ok_or(Failure::WrongEpoch("lacks a tensor"))?;
        Ok(device.download(tensor.values())?)
    };
    Ok([values("x")?, values("y")?])
}

/// Compares an epoch with its source by the rows' hashes. Their sum does not depend on the order,
/// and changes with a row that is lost, doubled or altered. Equal rows cannot be told apart.
pub struct RowCensus {
    /// The hashes of the table's rows, which each copy repeats from its start.
    hashes: Vec<u64>,
    features: usize,
    copy_rows: usize,
    rows: usize,
    seen: usize,
    /// The rows that differ from the source's row at the same position.
    moved: usize,
    /// The hashes that were seen, less those of as many rows of the source.
    balance: u64,
}

impl RowCensus {
    /// Expects `copies` copies of a table of Float32 that is repeated to `copy_rows` rows, with zero
    /// for its nulls.
    pub fn new(numbers: &RecordBatch, copy_rows: usize, copies: usize) -> Self {
        let mut hashes = vec![0; numbers.num_rows().min(copy_rows)];
        for column in numbers.columns() {
            for (hash, value) in zip(&mut hashes, column.as_primitive::<Float32Type>()) {
                *hash = mix(*hash, value.unwrap_or(0.0));
            }
        }
        let (features, rows) = (numbers.num_columns() - 1, copy_rows * copies);
        Self { hashes, features, copy_rows, rows, seen: 0, moved: 0, balance: 0 }
    }

    /// Counts a step, from its row-major matrix and its last column.
    pub fn add(&mut self, matrix: &[f32], last: &[f32]) {
        for (features, &last) in zip(matrix.chunks(self.features), last) {
            let hash = mix(features.iter().copied().fold(0, mix), last);
            let in_source = self.hashes[self.seen % self.copy_rows % self.hashes.len()];
            self.balance = self.balance.wrapping_add(hash).wrapping_sub(in_source);
            self.moved += usize::from(hash != in_source);
            self.seen += 1;
        }
    }

    /// Fails unless the steps had each row once, in another order than the source's.
    pub fn verify(&self) -> Outcome<()> {
        if self.seen != self.rows || self.balance != 0 {
            return Err(Failure::WrongEpoch("does not hold each row once"));
        }
        if self.moved == 0 && self.hashes.iter().any(|&hash| hash != self.hashes[0]) {
            return Err(Failure::WrongEpoch("is in the source's order"));
        }
        Ok(())
    }
}

fn mix(hash: u64, value: f32) -> u64 {
    let product = (hash ^ u64::from(value.to_bits()) ^ 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 29)
}
