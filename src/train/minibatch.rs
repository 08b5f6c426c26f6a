//! One step's rows, and the making of many steps at once.

use std::iter::zip;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::order::RowOrder;
use super::source::{LoadedWindow, RowSource};
use crate::column::{DeviceBatch, DeviceTable};
use crate::compute::{Compute, DeviceTensor, TensorSpec};
use crate::error::{Error, Result};
use crate::tuning::train::{BLOCK_BYTES, BLOCKS_PER_WINDOW, MAX_BLOCK_STEPS, MAX_LONE_STEPS};

/// The rows of one step, which are ready on the device: named tensors, or a table if the loader makes none.
///
/// They are the caller's own to keep or change. Neighbouring steps share an allocation of up to 32 MiB, which lives
/// as long as any of them. No method copies data, calls the device or blocks.
#[derive(Clone, Debug)]
pub struct Minibatch {
    rows: usize,
    table: Option<DeviceBatch>,
    tensors: Vec<(Arc<str>, DeviceTensor)>,
}

impl Minibatch {
    /// The number of rows.
    pub fn num_rows(&self) -> usize {
        self.rows
    }

    /// The rows as a table, unless the loader makes tensors.
    pub fn table(&self) -> Option<&DeviceBatch> {
        self.table.as_ref()
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Option<&DeviceTensor> {
        self.tensors.iter().find(|(own, _)| **own == *name).map(|(_, tensor)| tensor)
    }

    /// The tensors by value, in the order in which they were named.
    pub fn into_tensors(self) -> impl Iterator<Item = DeviceTensor> {
        self.tensors.into_iter().map(|(_, tensor)| tensor)
    }
}

/// Makes a *block* of steps at a time. A take and a conversion cost far more than a step may, however few their rows.
pub(super) struct StepMaker {
    pub(super) source: RowSource,
    pub(super) order: RowOrder,
    pub(super) block_steps: usize,
    tensors: Vec<NamedSpec>,
}

struct NamedSpec {
    name: Arc<str>,
    spec: TensorSpec,
    /// The shape of a row in the first block. The source's first list may not have told that of its inner lists.
    row_shape: OnceLock<Vec<usize>>,
}

impl StepMaker {
    pub(super) fn new(
        source: RowSource,
        order: RowOrder,
        tensors: &[(Arc<str>, TensorSpec)],
        window_bytes: usize,
    ) -> Self {
        let specs = || tensors.iter().map(|(_, spec)| spec);
        // Lists of bytes often become floats.
        let unknown = source.row_bytes.saturating_mul(size_of::<f32>());
        let made = specs().map(|spec| spec.row_bytes(&source.schema).unwrap_or(unknown));
        // The shuffle lists a word for each row.
        let row_bytes = made.fold(0, usize::saturating_add).max(source.row_bytes).max(8);
        let block_rows = BLOCK_BYTES.min(window_bytes / BLOCKS_PER_WINDOW) / row_bytes;
        let most =
            if specs().all(TensorSpec::is_row_wise) { MAX_BLOCK_STEPS } else { MAX_LONE_STEPS };
        let with_lengths = |mut spec: TensorSpec| {
            let lengths = spec.columns().iter().map(|name| source.list_lengths.get(name).to_vec());
            spec.list_lengths = lengths.collect();
            spec
        };
        let named = |(name, spec): &(Arc<str>, TensorSpec)| NamedSpec {
            name: name.clone(),
            spec: with_lengths(spec.clone()),
            row_shape: OnceLock::new(),
        };
        let tensors = tensors.iter().map(named).collect();
        Self { source, order, block_steps: (block_rows / order.batch_size).clamp(1, most), tensors }
    }

    /// Blocks until some of a window's steps are ready, so that handing them out waits for nothing.
    pub(super) fn block(
        &self,
        compute: &Compute,
        window: &LoadedWindow,
        steps: Range<usize>,
    ) -> Result<Vec<Minibatch>> {
        let Range { start, end } = self.order.rows_of(steps.clone());
        let positions = start - window.plan.rows.start..end - window.plan.rows.start;
        let table = match window.plan.permutation {
            Some(permutation) => {
                compute.take_permuted(&window.table, permutation, positions.clone())?.into()
            }
            None => window.table.slice(positions.start, positions.len())?,
        };
        let within_block = |step| {
            let rows = self.order.rows_of(step..step + 1);
            rows.start - start..rows.end - start
        };
        let cuts: Vec<_> = steps.map(within_block).collect();
        let empty = |rows: &Range<_>| Minibatch { rows: rows.len(), table: None, tensors: vec![] };
        let mut block: Vec<_> = cuts.iter().map(empty).collect();

        if self.tensors.is_empty() {
            // A slice would keep its whole window alive, so it is copied.
            let batch = compute.contiguous(&table)?;
            compute.engine.wait_for_writes(batch.columns())?;
            for (step, rows) in zip(&mut block, &cuts) {
                step.table = Some(batch.slice_rows(rows.clone()));
            }
        }
        for named in &self.tensors {
            let tensors = named.make(compute, &table, &cuts).or_else(|mut error| {
                if let Some(row) = error.row_mut() {
                    let position = positions.start + *row;
                    let in_window = window.plan.permutation.map_or(position, |it| it.at(position));
                    *row = self.source.source_row(compute, window, in_window)?;
                }
                Err(error)
            })?;
            for (step, tensor) in zip(&mut block, tensors) {
                step.tensors.push((named.name.clone(), tensor));
            }
        }
        let tensors = block.iter().flat_map(|step| &step.tensors);
        compute.engine.wait_for_writes(tensors.map(|(_, tensor)| tensor.values()))?;
        Ok(block)
    }
}

impl NamedSpec {
    /// Makes a tensor for each of these ranges of a block's rows. An error counts the block's rows.
    fn make(
        &self,
        compute: &Compute,
        table: &DeviceTable,
        cuts: &[Range<usize>],
    ) -> Result<Vec<DeviceTensor>> {
        if !self.spec.is_row_wise() {
            let alone = |rows: &Range<usize>| {
                let made = compute.tensor(&table.slice(rows.start, rows.len())?, &self.spec);
                made.map_err(|mut error| {
                    error.row_mut().into_iter().for_each(|row| *row += rows.start);
                    error
                })
            };
            return cuts.iter().map(alone).collect();
        }
        let tensor = compute.tensor(table, &self.spec)?;
        let shape = &tensor.shape()[1..];
        let first = self.row_shape.get_or_init(|| shape.to_vec());
        if shape != first {
            return Err(Error::invalid_argument(format!(
                "some rows of {:?} have the shape {first:?}, and others {shape:?}; use `pad`",
                self.name
            )));
        }
        compute.split_tensor(&tensor, cuts)
    }
}
