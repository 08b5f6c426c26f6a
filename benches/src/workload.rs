//! The data that the benchmarks move. It is the same on every run, and in ordinary memory.

use std::sync::Arc;

use arrow_array::{ArrayRef, Float64Array, Int64Array, RecordBatch};
use arrow_buffer::{ArrowNativeType, BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use arrow_select::concat::concat;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::Poisson;
use rayon::prelude::*;
use tpchgen::generators::LineItemGenerator;
use tpchgen_arrow::LineItemArrow;

use pinframe::Result;

const TALL_ROWS: f64 = 125e6;

/// The bytes of the largest workload at scale 1.
pub(crate) const LARGEST_BYTES: f64 = TALL_ROWS * 80.0;

/// A benchmark's data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workload {
    /// 125,000,000 rows: 5 Int64 columns, Poisson with mean 1,000, and 5 Float64 in [-1, 1).
    Tall,
    /// This share of `Tall`'s rows, with every bit random.
    Random(f64),
    /// TPC-H lineitem at scale 5: decimals, dates and string views.
    Lineitem,
    /// About 2 GB of nullable lists, structs, strings and dictionaries, sliced at row 3.
    Nested,
    /// This many nullable Int64 columns of 1,024 rows.
    Wide(usize),
    /// One Int64 column of 128 rows.
    Tiny,
}

impl Workload {
    /// Makes the batch on all cores. `scale` shrinks the workloads that take gigabytes.
    pub fn generate(self, scale: f64) -> Result<RecordBatch> {
        let rows = |full: f64| ((full * scale) as usize).max(1);
        match self {
            Self::Tall => {
                let poisson = Poisson::new(1000.0_f64).expect("the mean is positive");
                let int = |rng: &mut SmallRng| rng.sample(poisson) as i64;
                numbers(rows(TALL_ROWS), 0, int, |rng| rng.random_range(-1.0..1.0))
            }
            Self::Random(share) => random_numbers(rows(TALL_ROWS * share), 0),
            Self::Lineitem => concatenated(&lineitem_parts(scale, 64)?.concat()),
            Self::Nested => crate::nested::batch(rows(18e6)),
            Self::Wide(columns) => batch_of((0..columns as u64).map(|seed| {
                let nulls = nulls(1024, !seed);
                Arc::new(Int64Array::new(values(1024, seed, Rng::random), nulls)) as ArrayRef
            })),
            Self::Tiny => {
                batch_of([Arc::new(Int64Array::new(values(128, 0, Rng::random), None)) as _])
            }
        }
    }
}

pub(crate) fn batch_of(columns: impl IntoIterator<Item = ArrayRef>) -> Result<RecordBatch> {
    let named = columns.into_iter().enumerate().map(|(index, array)| (format!("c{index}"), array));
    Ok(RecordBatch::try_from_iter(named)?)
}

pub(crate) fn values<T: ArrowNativeType>(
    len: usize,
    seed: u64,
    draw: impl Fn(&mut SmallRng) -> T + Sync,
) -> ScalarBuffer<T> {
    let mut values = vec![T::default(); len];
    values.par_chunks_mut(1 << 20).enumerate().for_each(|(index, chunk)| {
        let mut rng = SmallRng::seed_from_u64(seed.rotate_left(32) ^ index as u64);
        chunk.fill_with(|| draw(&mut rng));
    });
    values.into()
}

/// Makes a validity bitmap in which one row in eight is null.
pub(crate) fn nulls(len: usize, seed: u64) -> Option<NullBuffer> {
    let word = |rng: &mut SmallRng| rng.random::<u64>() | rng.random::<u64>() | rng.random::<u64>();
    let words: Buffer = values(len.div_ceil(64), seed, word).into_inner();
    Some(BooleanBuffer::new(words, 0, len).into())
}

/// Makes batches of 8,192 rows with `Random`'s columns, each in memory of its own.
pub(crate) fn small_batches(scale: f64) -> Result<Vec<RecordBatch>> {
    let count = ((4000.0 * scale) as u64).max(1);
    let batches: Vec<_> = (0..count)
        .into_par_iter()
        .map(|index| random_numbers(8192, 10 * index))
        .collect::<Result<_>>()?;
    // The batches share one schema, as a reader's would.
    let schema = batches[0].schema();
    Ok(batches
        .into_iter()
        .map(|batch| batch.with_schema(schema.clone()))
        .collect::<Result<_, _>>()?)
}

fn random_numbers(rows: usize, seed: u64) -> Result<RecordBatch> {
    numbers(rows, seed, Rng::random, |rng| f64::from_bits(rng.random()))
}

fn numbers(
    rows: usize,
    seed: u64,
    int: impl Fn(&mut SmallRng) -> i64 + Sync,
    float: impl Fn(&mut SmallRng) -> f64 + Sync,
) -> Result<RecordBatch> {
    let ints =
        (seed..seed + 5).map(|seed| Arc::new(Int64Array::new(values(rows, seed, &int), None)) as _);
    let floats = (seed + 5..seed + 10)
        .map(|seed| Arc::new(Float64Array::new(values(rows, seed, &float), None)) as _);
    batch_of(ints.chain(floats))
}

/// Makes TPC-H lineitem in this many parts. Each part is a list of the generator's batches.
pub(crate) fn lineitem_parts(scale: f64, parts: i32) -> Result<Vec<Vec<RecordBatch>>> {
    // Below this, the generator has no suppliers to draw from.
    let scale_factor = (5.0 * scale).max(0.001);
    let part =
        |part| LineItemArrow::new(LineItemGenerator::new(scale_factor, part, parts)).collect();
    Ok((1..=parts).into_par_iter().map(part).collect::<Result<_, _>>()?)
}

pub(crate) fn concatenated(batches: &[RecordBatch]) -> Result<RecordBatch> {
    let schema = batches[0].schema();
    let column = |index| concat(&batches.iter().map(|b| &**b.column(index)).collect::<Vec<_>>());
    let columns =
        (0..schema.fields().len()).into_par_iter().map(column).collect::<Result<_, _>>()?;
    Ok(RecordBatch::try_new(schema, columns)?)
}
