//! Arrow's streams of resident tables, for other libraries to read.

use std::iter;

use pinframe::arrow_schema::{ArrowError, Schema, SchemaRef};
use pinframe::{DeviceTable, Error, Result, bindings};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::capsules::{Capsule, CapsuleStruct};
use crate::device::Device;
use crate::exit::unless_exiting;
use crate::gil::{CustomDrop, handling_signals, without_gil};
use crate::host::stream_capsule;
use crate::resident::Resident;

pub(crate) type Tables = Box<dyn Iterator<Item = Result<DeviceTable>> + Send>;

/// Yields the tables that a Python function returns, until it returns `None`.
pub(crate) fn tables_of(next: Py<PyAny>) -> Tables {
    let next = CustomDrop::with_gil(next);
    let call = move |py: Python<'_>| {
        let table = next.call0(py).and_then(|it| Ok(it.extract::<Option<Py<Resident>>>(py)?));
        match table {
            Ok(table) => table.map(|table| Ok(table.get().table.clone())),
            Err(exception) => Some(Err(for_consumer(py, &exception))),
        }
    };
    Box::new(iter::from_fn(move || {
        let answer = unless_exiting(|| Python::try_attach(&call)).flatten();
        answer.unwrap_or_else(|| Some(Err(failure("the interpreter is exiting".into()))))
    }))
}

/// Turns a Python exception into an error for the consumer. The interface passes only text, so
/// Ctrl-C is raised again once the consumer returns.
fn for_consumer(py: Python<'_>, exception: &PyErr) -> Error {
    // This comes first, since making the text would handle a signal that is pending.
    let error = failure(exception.to_string());
    if exception.is_instance_of::<PyKeyboardInterrupt>(py) {
        // SAFETY: it only sets a flag.
        unsafe { ffi::PyErr_SetInterrupt() };
    }
    error
}

fn failure(reason: String) -> Error {
    ArrowError::ExternalError(reason.into()).into()
}

/// Exports a host stream that downloads the tables slice by slice, as the consumer asks.
pub(crate) fn host_stream<'py>(
    py: Python<'py>,
    device: &Device,
    root: (&Schema, bool),
    tables: Tables,
) -> PyResult<Capsule<'py>> {
    let device = device.clone();
    let download = move |table: Result<DeviceTable>| {
        let (table, failure) = (table.as_ref().ok().cloned(), table.err());
        let pieces = table.map(|table| device.download_stream(bindings::pieces(&device, table)));
        pieces.into_iter().flatten().chain(failure.map(Err))
    };
    let mut batches = CustomDrop::without_gil(tables.flat_map(download));
    let next = move || {
        without_gil(|| handling_signals(|| batches.next()))
            .unwrap_or_else(|raised| Some(Err(Python::attach(|py| for_consumer(py, &raised)))))
    };
    stream_capsule(py, root, iter::from_fn(next))
}

/// Exports a device stream that shares the tables' own memory.
pub(crate) fn device_stream<'py>(
    py: Python<'py>,
    device: &Device,
    schema: &SchemaRef,
    tables: Tables,
) -> PyResult<Capsule<'py>> {
    // The stream holds this handle, so that releasing the stream closes the device only without the
    // GIL.
    let handle = device.clone();
    let metadata = schema.metadata().clone();
    let batches = tables.flat_map(move |table| {
        let _ = &handle;
        match table.map(|table| bindings::with_metadata(&table, metadata.clone().into())) {
            Ok(table) => table.into_batches().into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        }
    });
    device.export_stream(schema.clone(), batches).into_capsule(py)
}
