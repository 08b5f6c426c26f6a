//! Work on the device: reshaping, and the glue around users' kernels.
//!
//! Each call is one [`Job`] on a stream that it has to itself. A job waits only where the host needs
//! an answer, such as a size. Otherwise it leaves fences on the memory that it used, and returns.

mod assemble;
mod bitmaps;
mod cast;
mod concat;
#[cfg(any(feature = "bindings", feature = "polars"))]
mod conversions;
mod decimal;
mod detach;
mod dictionaries;
mod eval;
mod fill;
mod filter;
#[cfg(feature = "bindings")]
mod for_bindings;
mod job;
mod kernels;
mod matrix;
mod nulls;
mod ordering;
#[cfg_attr(not(feature = "parquet"), allow(unused_imports, reason = "only that reader needs some"))]
pub(crate) mod pages;
#[cfg(feature = "bindings")]
mod pandas;
mod peers;
mod ranges;
mod segments;
mod shuffle;
mod sparse;
mod streams;
mod tables;
mod take;
mod take_text;
mod tensor;
#[cfg(test)]
mod tests;
#[cfg(any(feature = "bindings", feature = "polars"))]
mod text;
mod trial;
mod under_nulls;
mod uses;
mod value;
mod views;
mod writable;

use std::sync::Arc;

pub(crate) use cast::Exactness;
#[cfg(feature = "parquet")]
pub(crate) use dictionaries::each_key;
pub(crate) use kernels::Permutation;
pub use matrix::{DeviceMatrix, MatrixOptions, MatrixOrder};
#[cfg(feature = "bindings")]
pub use pandas::{PandasForm, SentColumn};
pub(crate) use segments::NumberedRows;
pub use sparse::{DeviceSparseMatrix, SparseFormat};
pub use tensor::{Coefficients, DeviceTensor, TensorSpec, TensorType};
pub(crate) use uses::Uses;
pub use value::FillValue;
pub(crate) use writable::{Values, values_of};

use self::job::Job;
use self::streams::Streams;
use crate::call::Call;
use crate::column::DeviceColumn;
use crate::completion::CallOptions;
use crate::error::{Error, MemoryKind, Result};
use crate::memory::Inputs;
use crate::system::LeakedByChild;
use crate::transfer::Engine;

#[derive(Clone)]
pub(crate) struct Compute {
    /// This field comes first, so that the streams are idle before the pools close.
    streams: LeakedByChild<Arc<Streams>>,
    pub(crate) engine: Engine,
}

impl Compute {
    pub(crate) fn new(engine: Engine) -> Self {
        Self { streams: LeakedByChild::new(Arc::default()), engine }
    }

    pub(crate) fn with_call_options(&self, options: CallOptions) -> Self {
        Self { streams: self.streams.clone(), engine: self.engine.with_call_options(options) }
    }

    /// Runs a job that reads these columns. A job that runs short of memory starts again after a
    /// wait.
    fn run<'a, T>(
        &self,
        inputs: impl IntoIterator<Item = &'a DeviceColumn>,
        mut work: impl FnMut(&mut Job<'_>) -> Result<T>,
    ) -> Result<T> {
        let inputs: Vec<_> = inputs.into_iter().collect();
        let (pools, health) = (&self.engine.pools, self.engine.health());
        self.engine.call().run(pools, health, Some(&|| blocks_of(&inputs)), |call| {
            self.attempt(call, &inputs, &mut work)
                .map_err(|error| count_inputs_in_shortage(&inputs, error))
        })
    }

    fn attempt<T>(
        &self,
        call: &mut Call,
        inputs: &[&DeviceColumn],
        work: impl FnOnce(&mut Job<'_>) -> Result<T>,
    ) -> Result<T> {
        let writes = self.engine.unfinished_writes(inputs.iter().copied())?;
        let stream = self.streams.take(self.engine.driver(), &writes)?;
        for write in &writes {
            write.make_stream_wait(&stream)?;
        }
        let mut job = Job::new(&self.engine, call, &stream, writes);
        for column in inputs {
            job.hold(column);
        }
        let outcome = work(&mut job).and_then(|made| job.settle_checks().map(|()| made));
        let fence = job.end();
        self.streams.give_back(stream, fence.as_ref().ok().cloned());
        outcome.and_then(|made| fence.map(|_| made))
    }
}

/// Marks a shortage as hopeless if the job cannot fit beside its own inputs, which no wait can
/// free.
fn count_inputs_in_shortage(inputs: &[&DeviceColumn], mut error: Error) -> Error {
    if let Error::OutOfMemory { memory: MemoryKind::Device, asked, budget, can_fit, .. } =
        &mut error
    {
        *can_fit &= asked.saturating_add(blocks_of(inputs).values().sum()) <= *budget;
    }
    error
}

fn blocks_of(inputs: &[&DeviceColumn]) -> Inputs {
    let mut blocks = Inputs::new();
    for column in inputs {
        column.for_each_buffer(&mut |buffer| {
            let own = buffer.block().filter(|block| !block.is_foreign());
            blocks.extend(own.map(|block| (block.address(), block.footprint())));
        });
    }
    blocks
}
