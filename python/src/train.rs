//! The training loader.

use std::collections::HashMap;

use parking_lot::Mutex;
use pinframe::{DataLoaderOptions, LoaderState, Minibatch, TrainingData, bindings};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::device::Device;
use crate::failure::CallResult;
use crate::gil::{CustomDrop, wait};
use crate::load::{Choices, Dataset};
use crate::resident::Resident;
use crate::tensor::{Tensor, TensorSpec};

/// The fields of the package's `_Order`.
#[derive(FromPyObject)]
pub(crate) struct Order {
    batch_size: usize,
    shuffle: bool,
    seed: u64,
    drop_last: bool,
    rank: usize,
    world_size: usize,
    window_bytes: Option<usize>,
}

type NamedSpecs<'py> = Vec<(String, Bound<'py, TensorSpec>)>;

impl Order {
    fn with_tensors(self, tensors: NamedSpecs<'_>) -> DataLoaderOptions {
        let mut options = DataLoaderOptions::new(self.batch_size)
            .shuffle(self.shuffle)
            .seed(self.seed)
            .drop_last(self.drop_last)
            .rank(self.rank, self.world_size);
        if let Some(bytes) = self.window_bytes {
            options = options.window_bytes(bytes);
        }
        tensors.iter().fold(options, |all, (name, spec)| all.tensor(name, spec.get().0.clone()))
    }
}

#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct DataLoader {
    /// No call waits or runs Python while it holds this lock.
    loader: CustomDrop<Mutex<pinframe::DataLoader>>,
    device: Device,
}

impl DataLoader {
    fn new(
        py: Python<'_>,
        device: &Device,
        data: TrainingData,
        options: &DataLoaderOptions,
    ) -> CallResult<Self> {
        let loader = wait(py, || pinframe::DataLoader::new(device, data, options))?;
        Ok(Self { loader: CustomDrop::without_gil(loader.into()), device: device.clone() })
    }
}

#[pymethods]
impl DataLoader {
    #[staticmethod]
    fn of_table(
        py: Python<'_>,
        table: &Resident,
        mask: Option<&Resident>,
        order: Order,
        tensors: NamedSpecs<'_>,
    ) -> CallResult<Self> {
        let mask = wait(py, || mask.map(Resident::column).transpose())?;
        let options = bindings::with_mask(order.with_tensors(tensors), mask);
        Self::new(py, &table.device, table.table.clone().into(), &options)
    }

    /// It also returns the names of the columns whose type changes.
    #[staticmethod]
    fn of_files(
        py: Python<'_>,
        device: &Device,
        dataset: &Dataset,
        choices: Choices<'_>,
        order: Order,
        tensors: NamedSpecs<'_>,
    ) -> CallResult<(Self, Vec<String>)> {
        let (files, load) = dataset.start(choices)?;
        let options = order.with_tensors(tensors).load_options(load);
        let made = Self::new(py, device, files.into(), &options)?;
        let names = dataset.cast_names(made.loader.lock().schema());
        Ok((made, names))
    }

    fn steps(&self) -> usize {
        self.loader.lock().len()
    }

    fn num_rows(&self) -> usize {
        self.loader.lock().num_rows()
    }

    fn epoch(&self) -> u64 {
        self.loader.lock().epoch()
    }

    fn set_epoch(&self, epoch: u64) {
        self.loader.lock().set_epoch(epoch);
    }

    fn next_epoch(&self) -> CallResult<Epoch> {
        let steps = self.loader.lock().next_epoch()?;
        Ok(Epoch {
            steps: CustomDrop::without_gil(Some(steps).into()),
            device: self.device.clone(),
        })
    }

    fn state(&self) -> Vec<(&'static str, u64)> {
        self.loader.lock().state().entries().collect()
    }

    fn restore(&self, entries: HashMap<String, u64>) -> CallResult<()> {
        let state = LoaderState::from_entries(entries.iter().map(|(name, &it)| (&**name, it)))?;
        Ok(self.loader.lock().restore(&state)?)
    }
}

/// Only one generator of the package has it, so its calls never overlap.
#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Epoch {
    /// The steps, or `None` once the epoch is closed.
    steps: CustomDrop<Mutex<Option<pinframe::Epoch>>>,
    device: Device,
}

impl Epoch {
    fn step(&self, py: Python<'_>) -> CallResult<Option<Minibatch>> {
        // Beside a busy Python thread, getting the GIL back would take far longer than a step.
        let ready = self.steps.lock().as_mut().and_then(pinframe::Epoch::next_ready);
        match ready {
            Some(step) => Ok(Some(step)),
            None => wait(py, || self.steps.lock().as_mut().and_then(Iterator::next).transpose()),
        }
    }
}

#[pymethods]
impl Epoch {
    /// Returns a table, a list of tensors, or `None` at the end.
    fn next<'py>(&self, py: Python<'py>) -> CallResult<Option<Bound<'py, PyAny>>> {
        let Some(step) = self.step(py)? else { return Ok(None) };
        let step = match step.table() {
            Some(batch) => Resident::new(&self.device, batch.clone().into()).into_bound_py_any(py),
            None => {
                let tensors = step.into_tensors().map(|tensor| Tensor::new(&self.device, tensor));
                tensors.collect::<Vec<_>>().into_bound_py_any(py)
            }
        };
        Ok(Some(step?))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| *self.steps.lock() = None);
    }
}
