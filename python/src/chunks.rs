//! Importing a table of many chunks, a column to a thread.
//!
//! Each array takes microseconds to export, to import and to release. On one thread, thousands of
//! them take longer than their upload.

use parking_lot::Mutex;
use pinframe::arrow_array::ffi_stream::FFI_ArrowArrayStream;
use pinframe::arrow_array::{ArrayRef, RecordBatch};
use pinframe::arrow_schema::SchemaRef;
use pinframe::bindings::{self, Root};
use pinframe::{Device, Result};

use crate::exit::or_stop_at_exit;
use crate::gil::adopt_thread_safe;

/// Reads a stream for each column, and returns the table's batches. It returns `None` unless all
/// columns have the same chunks, none of those is empty, and each has the very type of its field. pyarrow
/// lets those types differ in the names and metadata of their children.
///
/// # Safety
/// Each stream's arrays must be valid Arrow of its schema, and any thread must be free to use it.
pub(crate) unsafe fn read_columns(
    device: &Device,
    schema: &SchemaRef,
    streams: Vec<FFI_ArrowArrayStream>,
) -> Result<Option<Vec<RecordBatch>>> {
    let count = streams.len();
    let streams: Vec<_> = streams.into_iter().map(|it| Mutex::new(Some(Box::new(it)))).collect();
    let read = move |index: usize| -> Result<Vec<ArrayRef>> {
        let stream = streams[index].lock().take().expect("each task runs once");
        // SAFETY: the caller's promise.
        let (_, chunks) =
            unsafe { bindings::read_stream(stream, |_| Root::Column, adopt_thread_safe)? };
        chunks.map(|chunk| Ok(chunk?.column(0).clone())).collect()
    };
    let columns = or_stop_at_exit(|| bindings::in_parallel(device, count, read))?;
    let columns = columns.into_iter().collect::<Result<Vec<_>>>()?;

    let Some(first) = columns.first() else { return Ok(None) };
    let lens: Vec<usize> = first.iter().map(|chunk| chunk.len()).collect();
    let is_alike =
        |column: &Vec<ArrayRef>| column.iter().map(|it| it.len()).eq(lens.iter().copied());
    if lens.is_empty() || lens.contains(&0) || !columns.iter().all(is_alike) {
        return Ok(None);
    }
    let mut columns: Vec<_> = columns.into_iter().map(Vec::into_iter).collect();
    let batch = |_| {
        let chunks = columns.iter_mut().filter_map(Iterator::next).collect();
        RecordBatch::try_new(schema.clone(), chunks).ok()
    };
    Ok((0..lens.len()).map(batch).collect())
}
