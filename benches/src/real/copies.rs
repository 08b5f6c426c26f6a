//! The copies of a real table among which a case's calls take turns.

use std::slice;

use arrow_array::{BooleanArray, RecordBatch};
use arrow_buffer::BooleanBuffer;
use arrow_select::filter::filter_record_batch;
use pinframe::{Device, Result};
use rand::Rng;
use rayon::prelude::*;

use super::form;
use super::repeat::{repeated, with_own_payloads, with_views};
use crate::workload::{LARGEST_BYTES, concatenated, values};
use crate::{Failure, Outcome};

const GB: usize = 1_000_000_000;
const CHUNK_ROWS: usize = 50_000;

/// A case's copies add up to this, which is four times the largest last-level cache measured on.
const ROTATION_BYTES: usize = 1_200_000_000;

/// A row counts as at least this long, which bounds the indices that repeat a table of bits.
const MIN_ROW_BYTES: f64 = 4.0;

/// The rows that each call of a case moves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Extract {
    /// One chunk of this many megabytes.
    Megabytes(usize),
    /// A gigabyte, in chunks of 50,000 rows that each have memory of their own.
    Chunks,
    /// A slice with a tenth of a gigabyte's rows.
    Slice,
    /// A random quarter of a gigabyte's rows, whose views still point into the whole payload.
    Filter,
}

/// The table that the cases of real data repeat.
pub struct RealTable {
    batch: RecordBatch,
    row_bytes: f64,
}

impl RealTable {
    /// Joins the batches of the first gigabyte, and uploads them once to learn a row's size.
    pub fn new(device: &Device, batches: &[RecordBatch]) -> Outcome<Self> {
        let mut bytes = 0;
        let is_needed = |batch: &&RecordBatch| {
            let before = bytes;
            for column in batch.columns() {
                bytes += column.to_data().get_slice_memory_size().unwrap_or(0);
            }
            before < GB
        };
        let batches: Vec<_> = batches.iter().take_while(is_needed).cloned().collect();
        if bytes == 0 || batches.iter().all(|batch| batch.num_rows() == 0) {
            return Err(Failure::NoTable("it has no values to repeat"));
        }
        let mut batch = concatenated(&batches)?;
        if form::STRINGS_ARE_VIEWS {
            batch = with_views(&batch)?;
        }
        let row_bytes = reached_bytes(device, &batch)? as f64 / batch.num_rows() as f64;
        Ok(Self { batch, row_bytes: row_bytes.max(MIN_ROW_BYTES) })
    }

    pub(crate) fn batch(&self) -> &RecordBatch {
        &self.batch
    }

    /// Makes `count` tables of `rows` rows, in chunks of at most `chunk_rows`. Each goes on where
    /// the one before it ended, and no two neighbours start at the same row.
    fn repeat(&self, count: usize, rows: usize, chunk_rows: usize) -> Result<Vec<Chunks>> {
        let stride = rows + usize::from(rows.is_multiple_of(self.batch.num_rows()));
        let table = |index: usize| {
            let chunk =
                |start| repeated(&self.batch, index * stride + start, chunk_rows.min(rows - start));
            (0..rows).into_par_iter().step_by(chunk_rows).map(chunk).collect()
        };
        (0..count).into_par_iter().map(table).collect()
    }
}

type Chunks = Vec<RecordBatch>;

/// Distinct tables of about one size, which together overflow the processor's cache.
pub(crate) struct Copies {
    pub(crate) extract: Extract,
    sources: Vec<form::Host>,
    /// The bytes that each source's rows reach.
    sizes: Vec<usize>,
    mean_size: usize,
}

impl Copies {
    /// Makes the copies on all cores. No table is larger than the largest workload at this scale.
    pub(crate) fn new(
        device: &Device,
        table: &RealTable,
        extract: Extract,
        scale: f64,
    ) -> Result<Self> {
        let largest = (LARGEST_BYTES * scale).ceil() as usize;
        let (whole_bytes, parts) = match extract {
            Extract::Megabytes(megabytes) => (megabytes * 1_000_000, 1),
            Extract::Chunks => (GB, 1),
            Extract::Slice => (GB, 10),
            Extract::Filter => (GB, 4),
        };
        let whole_bytes = whole_bytes.min(largest);
        let rows = ((whole_bytes as f64 / table.row_bytes) as usize).max(parts);
        let count = (ROTATION_BYTES.min(largest) * parts).div_ceil(whole_bytes).max(2);
        let chunk_rows = if extract == Extract::Chunks { CHUNK_ROWS } else { rows };
        let wholes = table.repeat(count.div_ceil(parts), rows, chunk_rows)?;

        let copy = |index: usize| -> Result<(form::Host, usize)> {
            let (whole, part) = (&wholes[index / parts], index % parts);
            let batch = match extract {
                Extract::Slice => whole[0].slice(part * (rows / parts), rows / parts),
                Extract::Filter => filter_record_batch(&whole[0], &mask(rows, part, parts))?,
                Extract::Megabytes(_) | Extract::Chunks => {
                    let source = form::of(whole)?;
                    let bytes = form::upload(device, &source)?.bytes();
                    return Ok((source, bytes));
                }
            };
            Ok((form::of(slice::from_ref(&batch))?, reached_bytes(device, &batch)?))
        };
        let (sources, sizes): (Vec<_>, Vec<_>) = (0..count).map(copy).collect::<Result<_>>()?;
        let mean_size = sizes.iter().sum::<usize>() / count;
        Ok(Self { extract, sources, sizes, mean_size })
    }

    pub(super) fn len(&self) -> usize {
        self.sources.len()
    }

    /// Returns the mean of the copies' bytes.
    pub(super) fn bytes(&self) -> usize {
        self.mean_size
    }

    pub(super) fn source(&self, turn: usize) -> &form::Host {
        &self.sources[turn % self.len()]
    }

    /// Returns the factor that scales a figure of this turn's copy to one of the mean size.
    pub(super) fn weight(&self, turn: usize) -> f64 {
        self.mean_size as f64 / self.sizes[turn % self.len()].max(1) as f64
    }
}

/// Returns the size on the device of these rows alone, whatever else an upload of them would send.
fn reached_bytes(device: &Device, batch: &RecordBatch) -> Result<usize> {
    Ok(form::upload(device, &form::of(&[with_own_payloads(batch)?])?)?.bytes())
}

/// Deals the rows out at random among `parts`, and keeps those of one part.
fn mask(rows: usize, part: usize, parts: usize) -> BooleanArray {
    let dealt = values(rows, 0, |rng| rng.random_range(0..parts as u8));
    BooleanBuffer::collect_bool(rows, |row| usize::from(dealt[row]) == part).into()
}
