//! The cases that stay on the device: each one's inputs, its public calls, and the right answer.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type, Int32Type, Int64Type};
use arrow_array::{Array, ArrayRef, BooleanArray, Float32Array, RecordBatch, UInt32Array};
use arrow_buffer::BooleanBuffer;
use arrow_schema::{ArrowError, DataType};
use arrow_select::filter::filter;
use arrow_select::take::take;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;

use crate::Failure;
use crate::host_data::same_rows;
use crate::questions;
use crate::references::device_buffers;
use crate::workload::values;
use pinframe::{
    Device, DeviceBatch, DeviceBuffer, DeviceColumn, DeviceTable, MatrixOptions, MatrixOrder,
    Query, Result, Scalar,
};

const CONCAT_BATCHES: usize = 100;
/// No workload's column has this seed.
const SEED: u64 = 1 << 20;

/// Work on resident columns. All but `Concat`, `Filter` and `Take` need `Tall`'s columns.
#[derive(Clone, Copy, Debug)]
pub enum Reshape {
    /// Joins 100 separately uploaded batches of uneven odd lengths, with `contiguous`.
    Concat,
    /// Casts the integers to Int32 with a check, and the floats to Float32 without one.
    Cast,
    /// Keeps each row with a chance of one half.
    Filter,
    /// Takes the first half of a random permutation of the rows, by UInt32 indices.
    Take,
    /// Makes a Float32 matrix, without checking the values.
    Matrix(MatrixOrder),
    /// Computes `a * b + c > d` over four Float64 columns.
    Expression,
    /// Finds the sum, the minimum and the maximum of each column, in one call.
    Reduce,
}

/// One part of what a [`Reshape`] gives.
#[derive(Debug)]
pub enum Output {
    /// A column on the device.
    Column(DeviceColumn),
    /// A reduction's answer, on the host.
    Answer(Scalar),
}

impl Output {
    fn column(&self) -> Option<&DeviceColumn> {
        if let Self::Column(column) = self { Some(column) } else { None }
    }

    fn answer(&self) -> Option<&Scalar> {
        if let Self::Answer(answer) = self { Some(answer) } else { None }
    }
}

/// A [`Reshape`] with its inputs on the device.
pub struct Reshaping {
    device: Device,
    source: RecordBatch,
    inputs: Inputs,
}

enum Inputs {
    Concat(DeviceTable),
    Cast { integers: DeviceBatch, floats: DeviceBatch },
    Filter(DeviceBatch, OnBothSides<BooleanArray>),
    Take(DeviceBatch, OnBothSides<UInt32Array>),
    Matrix(DeviceBatch, MatrixOrder),
    Expression(DeviceBatch),
    Reduce(DeviceBatch),
}

struct OnBothSides<A> {
    host: A,
    resident: DeviceColumn,
}

impl<A: Array + Clone + 'static> OnBothSides<A> {
    fn new(device: &Device, host: A) -> Result<Self> {
        let array: ArrayRef = Arc::new(host.clone());
        Ok(Self { resident: device.upload(&array)?, host })
    }
}

impl Reshaping {
    /// Makes the inputs from `source`, and uploads them.
    pub fn new(reshape: Reshape, device: &Device, source: RecordBatch) -> Result<Self> {
        let rows = source.num_rows();
        let whole = || device.upload(&source);
        let only = |data_type: DataType| {
            let has_type = |&index: &usize| *source.column(index).data_type() == data_type;
            let indices: Vec<usize> = (0..source.num_columns()).filter(has_type).collect();
            device.upload(&source.project(&indices)?)
        };
        let inputs = match reshape {
            Reshape::Concat => {
                let parts = uneven_parts(&source);
                let batches = parts.iter().map(|part| device.upload(part));
                let batches = batches.collect::<Result<_>>()?;
                Inputs::Concat(DeviceTable::try_new(source.schema(), batches)?)
            }
            Reshape::Cast => {
                Inputs::Cast { integers: only(DataType::Int64)?, floats: only(DataType::Float64)? }
            }
            Reshape::Filter => {
                Inputs::Filter(whole()?, OnBothSides::new(device, coin_flips(rows))?)
            }
            Reshape::Take => Inputs::Take(whole()?, OnBothSides::new(device, shuffled_half(rows))?),
            Reshape::Matrix(order) => Inputs::Matrix(whole()?, order),
            Reshape::Expression => {
                Inputs::Expression(device.upload(&questions::operands(&source)?)?)
            }
            Reshape::Reduce => Inputs::Reduce(whole()?),
        };
        Ok(Self { device: device.clone(), source, inputs })
    }

    /// Makes the calls that are timed, and blocks until the device has written the result.
    pub fn call(&self) -> Result<Vec<Output>> {
        let device = &self.device;
        let finished =
            |batch: DeviceBatch| device.wait_for(&batch).map(|()| batch.columns().to_vec());
        let columns = match &self.inputs {
            Inputs::Concat(table) => finished(device.contiguous(table)?),
            Inputs::Cast { integers, floats } => {
                let integers = device.cast(integers, &DataType::Int32)?;
                let floats = device.cast_lossy(floats, &DataType::Float32)?;
                Ok([finished(integers)?, finished(floats)?].concat())
            }
            Inputs::Filter(batch, mask) => finished(device.filter(batch, &mask.resident)?),
            Inputs::Take(batch, indices) => finished(device.take(batch, &indices.resident)?),
            Inputs::Matrix(batch, order) => {
                let options = MatrixOptions::new(DataType::Float32).order(*order).lossy(true);
                let values = device.matrix(batch, &options)?.into_values();
                device.wait_for(&values).map(|()| vec![values])
            }
            Inputs::Expression(batch) => {
                let values = Query::new(device, batch.clone()).evaluate(&questions::expression())?;
                device.wait_for(&values).map(|()| vec![values])
            }
            Inputs::Reduce(batch) => {
                let reductions = questions::reductions(batch.schema());
                let answers = Query::new(device, batch.clone()).reduce(&reductions)?;
                return Ok(answers.into_iter().map(Output::Answer).collect());
            }
        };
        Ok(columns?.into_iter().map(Output::Column).collect())
    }

    /// Compares every row of a result with the answer of arrow-rs or plain Rust.
    pub fn verify(&self, result: &[Output]) -> Result<(), Failure> {
        let source = &self.source;
        let expected = match &self.inputs {
            Inputs::Concat(_) => source.clone(),
            Inputs::Cast { .. } => map_columns(source, |column| Ok(narrowed(column)))?,
            Inputs::Filter(_, mask) => map_columns(source, |column| filter(column, &mask.host))?,
            Inputs::Take(_, indices) => {
                map_columns(source, |column| take(column, &indices.host, None))?
            }
            Inputs::Matrix(_, order) => named("matrix", matrix(source, *order))?,
            Inputs::Expression(_) => named("expression", questions::evaluated(source)?)?,
            Inputs::Reduce(_) => {
                return questions::verify_answers(source, result.iter().filter_map(Output::answer));
            }
        };
        for (index, field) in expected.schema().fields().iter().enumerate() {
            let column = result.get(index).and_then(Output::column);
            let actual = column.map(|column| self.device.download(column)).transpose()?;
            if !actual.is_some_and(|actual| same_rows(&actual, expected.column(index))) {
                return Err(Failure::WrongResult(field.name().clone()));
            }
        }
        Ok(())
    }

    /// Returns the bytes of the inputs and the result, less those that they share and nobody moved.
    /// A filter passes over all its input, and a take reads only the rows that it names.
    pub(crate) fn bytes(&self, result: &[Output]) -> usize {
        let sum = |buffers: Vec<&DeviceBuffer>| buffers.iter().map(|buffer| buffer.len()).sum();
        let written: usize = sum(self.written(result));
        let read = match &self.inputs {
            Inputs::Take(_, indices) => written + indices.resident.bytes(),
            _ => sum(apart_from(self.input_buffers(), &output_buffers(result))),
        };
        read + written
    }

    /// Returns the buffers of a result that share no memory with the inputs.
    pub(crate) fn written<'a>(&self, result: &'a [Output]) -> Vec<&'a DeviceBuffer> {
        apart_from(output_buffers(result), &self.input_buffers())
    }

    fn input_buffers(&self) -> Vec<&DeviceBuffer> {
        match &self.inputs {
            Inputs::Concat(table) => {
                device_buffers(table.batches().iter().flat_map(DeviceBatch::columns))
            }
            Inputs::Cast { integers, floats } => {
                device_buffers(integers.columns().iter().chain(floats.columns()))
            }
            Inputs::Filter(batch, OnBothSides { resident, .. })
            | Inputs::Take(batch, OnBothSides { resident, .. }) => {
                device_buffers(batch.columns().iter().chain([resident]))
            }
            Inputs::Matrix(batch, _) | Inputs::Expression(batch) | Inputs::Reduce(batch) => {
                device_buffers(batch.columns())
            }
        }
    }
}

fn output_buffers(result: &[Output]) -> Vec<&DeviceBuffer> {
    device_buffers(result.iter().filter_map(Output::column))
}

fn named(name: &str, column: ArrayRef) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter([(name, column)])?)
}

/// Cuts a batch into parts of odd lengths, so that most are not aligned with their place in the
/// result. The last part has the remaining rows.
fn uneven_parts(batch: &RecordBatch) -> Vec<RecordBatch> {
    let mut rng = SmallRng::seed_from_u64(SEED);
    let rows = batch.num_rows();
    let weights: Vec<f64> = (0..CONCAT_BATCHES).map(|_| rng.random_range(0.5..1.5)).collect();
    let rows_per_weight = rows as f64 / weights.iter().sum::<f64>();
    let odd_lengths = weights[1..].iter().map(|weight| (weight * rows_per_weight) as usize | 1);
    let mut parts = Vec::new();
    let mut start = 0;
    for len in odd_lengths.chain([rows]) {
        let len = len.min(rows - start);
        parts.push(batch.slice(start, len));
        start += len;
    }
    parts
}

fn coin_flips(rows: usize) -> BooleanArray {
    let words = values::<u64>(rows.div_ceil(64), SEED, Rng::random);
    BooleanBuffer::new(words.into_inner(), 0, rows).into()
}

fn shuffled_half(rows: usize) -> UInt32Array {
    let mut indices: Vec<u32> = (0..rows as u32).collect();
    let (half, _) = indices.partial_shuffle(&mut SmallRng::seed_from_u64(SEED), rows.div_ceil(2));
    half.to_vec().into()
}

fn map_columns(
    batch: &RecordBatch,
    map: impl Fn(&ArrayRef) -> Result<ArrayRef, ArrowError> + Send + Sync,
) -> Result<RecordBatch> {
    let columns: Vec<ArrayRef> = batch.columns().par_iter().map(map).collect::<Result<_, _>>()?;
    let names = batch.schema_ref().fields().iter().map(|field| field.name());
    Ok(RecordBatch::try_from_iter(names.zip(columns))?)
}

fn narrowed(column: &ArrayRef) -> ArrayRef {
    match column.as_primitive_opt::<Int64Type>() {
        Some(integers) => Arc::new(integers.unary::<_, Int32Type>(|value| value as i32)),
        None => {
            let floats = column.as_primitive::<Float64Type>();
            Arc::new(floats.unary::<_, Float32Type>(|value| value as f32))
        }
    }
}

fn matrix(batch: &RecordBatch, order: MatrixOrder) -> ArrayRef {
    enum Numbers<'a> {
        Integers(&'a [i64]),
        Floats(&'a [f64]),
    }
    let numbers =
        batch.columns().iter().map(|column| match column.as_primitive_opt::<Int64Type>() {
            Some(integers) => Numbers::Integers(integers.values()),
            None => Numbers::Floats(column.as_primitive::<Float64Type>().values()),
        });
    let numbers: Vec<Numbers> = numbers.collect();
    let rows = batch.num_rows();
    let cell = |index: usize| {
        let (row, column) = match order {
            MatrixOrder::RowMajor => (index / numbers.len(), index % numbers.len()),
            MatrixOrder::ColumnMajor => (index % rows, index / rows),
        };
        match numbers[column] {
            Numbers::Integers(values) => values[row] as f32,
            Numbers::Floats(values) => values[row] as f32,
        }
    };
    let cells: Vec<f32> = (0..rows * numbers.len()).into_par_iter().map(cell).collect();
    Arc::new(Float32Array::from(cells))
}

/// Keeps the `buffers` that overlap none of `others`. Those must not overlap one another.
fn apart_from<'a>(
    mut buffers: Vec<&'a DeviceBuffer>,
    others: &[&DeviceBuffer],
) -> Vec<&'a DeviceBuffer> {
    let extent = |buffer: &DeviceBuffer| (buffer.address(), buffer.address() + buffer.len() as u64);
    let ends: BTreeMap<u64, u64> = others.iter().map(|other| extent(other)).collect();
    buffers.retain(|buffer| {
        let (start, end) = extent(buffer);
        ends.range(..end).next_back().is_none_or(|(_, &other_end)| other_end <= start)
    });
    buffers
}
