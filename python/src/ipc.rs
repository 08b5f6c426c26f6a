//! A table as an Arrow IPC stream, which is how pickles store it.

use std::panic::catch_unwind;

use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamEncoder;
use pinframe::arrow_array::RecordBatch;
use pinframe::arrow_buffer::Buffer;
use pinframe::arrow_schema::{ArrowError, SchemaRef};
use pinframe::{DeviceBatch, DeviceColumn, DeviceTable, DownloadOptions, Error, Result};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::device::Device;
use crate::failure::CallResult;
use crate::gil::wait;
use crate::resident::Resident;

/// Downloads a table as a stream with a batch for each chunk.
#[pyfunction]
pub(crate) fn to_ipc<'py>(py: Python<'py>, rows: &Resident) -> CallResult<Bound<'py, PyBytes>> {
    let pieces = wait(py, || encode(&rows.device, &rows.table))?;
    let len = pieces.iter().map(Buffer::len).sum();
    Ok(PyBytes::new_with(py, len, |mut rest| {
        for piece in &pieces {
            let (place, after) = rest.split_at_mut(piece.len());
            place.copy_from_slice(piece);
            rest = after;
        }
        Ok(())
    })?)
}

fn encode(device: &Device, table: &DeviceTable) -> Result<Vec<Buffer>> {
    let batches = table.batches().iter().map(|batch| with_own_rows(device, batch));
    let table = DeviceTable::try_new(table.schema().clone(), batches.collect::<Result<_>>()?)?;
    let mut encoder = StreamEncoder::try_new(table.schema())?;
    let mut pieces = Vec::new();
    for batch in device.download_with(&table, &DownloadOptions::new().pinned(false))? {
        pieces.extend(encoder.encode(&batch)?);
    }
    pieces.extend(encoder.finish()?);
    Ok(pieces)
}

/// Compacts nested columns and views, for which the encoder would also write other rows' values.
fn with_own_rows(device: &Device, batch: &DeviceBatch) -> Result<DeviceBatch> {
    use pinframe::arrow_schema::DataType::{BinaryView, Dictionary, Utf8View};
    let needs_it = |column: &DeviceColumn| match column.data_type() {
        BinaryView | Utf8View => true,
        Dictionary(..) => false,
        _ => !column.children().is_empty(),
    };
    if !batch.columns().iter().any(needs_it) {
        return Ok(batch.clone());
    }
    let eager = pinframe::bindings::without_waiting(device);
    let compact = |column: &DeviceColumn| match needs_it(column).then(|| eager.contiguous(column)) {
        // A larger pickle is better than none.
        None | Some(Err(Error::OutOfMemory { .. })) => Ok(column.clone()),
        Some(compacted) => compacted,
    };
    let columns = batch.columns().iter().map(compact).collect::<Result<_>>()?;
    DeviceBatch::try_new(batch.schema().clone(), columns)
}

/// Checks a stream, and uploads it with a chunk for each batch.
#[pyfunction]
pub(crate) fn from_ipc(py: Python<'_>, device: &Device, stream: &[u8]) -> CallResult<Resident> {
    wait(py, || {
        // arrow-rs panics at some damage, such as a dense union's offsets that are not aligned.
        let (schema, batches) = catch_unwind(|| decode(stream))
            .unwrap_or_else(|_| Err(ArrowError::IpcError("the stream is damaged".into())))?;
        if batches.is_empty() {
            return Resident::empty(device, schema);
        }
        Ok(Resident::new(device, device.upload(&batches[..])?))
    })
}

fn decode(stream: &[u8]) -> Result<(SchemaRef, Vec<RecordBatch>), ArrowError> {
    let reader = StreamReader::try_new(stream, None)?;
    Ok((reader.schema(), reader.collect::<Result<_, _>>()?))
}
