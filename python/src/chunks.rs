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
    assert_eq!(count, schema.fields().len(), "each column has a stream");
    let streams: Vec<_> = streams.into_iter().map(|it| Mutex::new(Some(Box::new(it)))).collect();
    let fields = schema.fields().clone();
    // Each thread checks its own arrays, which are in its cache. It returns them with their lengths.
    let read = move |index: usize| -> Result<Option<(Vec<ArrayRef>, Vec<usize>)>> {
        let stream = streams[index].lock().take().expect("each task runs once");
        // SAFETY: the caller's promise.
        let (_, chunks) =
            unsafe { bindings::read_stream(stream, |_| Root::Column, adopt_thread_safe)? };
        let chunks: Vec<ArrayRef> =
            chunks.map(|chunk| Ok(chunk?.column(0).clone())).collect::<Result<_>>()?;
        let field = &fields[index];
        let suits = |chunk: &ArrayRef| {
            let has_its_nulls = field.is_nullable() || chunk.null_count() == 0;
            !chunk.is_empty() && chunk.data_type() == field.data_type() && has_its_nulls
        };
        let lens = chunks.iter().map(|chunk| chunk.len()).collect();
        Ok(chunks.iter().all(suits).then_some((chunks, lens)))
    };
    let columns = or_stop_at_exit(|| bindings::in_parallel(device, count, read))?;
    let Some(columns) = columns.into_iter().collect::<Result<Option<Vec<_>>>>()? else {
        return Ok(None);
    };
    let (columns, lens): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
    let Some(first) = lens.first().filter(|first| !first.is_empty()) else { return Ok(None) };
    if lens.iter().any(|lens| lens != first) {
        return Ok(None);
    }
    let mut columns: Vec<_> = columns.into_iter().map(Vec::into_iter).collect();
    let batch = |&rows: &usize| {
        let mut chunks = Vec::with_capacity(count);
        chunks.extend(columns.iter_mut().filter_map(Iterator::next));
        // SAFETY: there is a chunk for each field, which suits that field and has this many rows.
        unsafe { RecordBatch::new_unchecked(schema.clone(), chunks, rows) }
    };
    Ok(Some(first.iter().map(batch).collect()))
}
