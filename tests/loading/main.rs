//! The loader and spilling, on either device. tests/readers compares the readers with other libraries'.

#[allow(dead_code, unused_imports, reason = "the suite uses the rest")]
#[path = "../suite/support/mod.rs"]
mod support;

#[allow(dead_code, reason = "other targets use the rest")]
#[path = "../suite/support/heap.rs"]
mod heap;

#[path = "../suite/support/lingering.rs"]
mod lingering;

mod arrays;
mod bad_files;
mod batches;
mod choices;
mod files;
mod folders;
mod ipc;
mod pages;
mod parquet;
mod progress;
mod scale;
mod schemas;
mod spilling;
mod threads;
mod training;

use pinframe::arrow_array::RecordBatch;
use pinframe::{Dataset, Device, LoadOptions, Result};

use crate::lingering::with_device;
use crate::support::oracle::assert_same_batch;

fn load(device: &Device, dataset: Dataset) -> Result<RecordBatch> {
    device.download(&device.load(dataset, &LoadOptions::new())?)
}

/// Checks that the batches hold these rows in turn, and gives their number.
#[track_caller]
fn assert_same_rows(batches: impl Iterator<Item = RecordBatch>, expected: &RecordBatch) -> usize {
    let (mut rows, mut count) = (0, 0);
    for batch in batches {
        assert_same_batch(&batch, &expected.slice(rows, batch.num_rows()));
        (rows, count) = (rows + batch.num_rows(), count + 1);
    }
    assert_eq!(rows, expected.num_rows());
    count
}
