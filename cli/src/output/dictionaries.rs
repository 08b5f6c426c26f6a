//! Gives all batches the same dictionaries, as an Arrow IPC file requires.
//!
//! Arrow's `concat` would join the batches too, and drops unused values and their order.

use std::collections::HashMap;
use std::iter::zip;

use arrow_row::{RowConverter, SortField};
use arrow_select::interleave::interleave;
use pinframe::arrow_array::types::ArrowDictionaryKeyType;
use pinframe::arrow_array::{
    Array, ArrayRef, DictionaryArray, RecordBatch, RecordBatchOptions, downcast_dictionary_array,
    make_array,
};
use pinframe::arrow_buffer::ArrowNativeType;
use pinframe::arrow_data::ArrayData;
use pinframe::arrow_schema::{ArrowError, DataType, Field};

use crate::table::{Table, child_fields, has_dictionary};

pub(super) fn unify(table: &Table) -> Result<Vec<RecordBatch>, ArrowError> {
    let mut columns_by_batch = vec![Vec::new(); table.batches.len()];
    for (index, field) in table.schema.fields().iter().enumerate() {
        let chunks = table.batches.iter().map(|batch| batch.column(index).to_data());
        for (columns, chunk) in zip(&mut columns_by_batch, unify_chunks(field, chunks.collect())?) {
            columns.push(make_array(chunk));
        }
    }
    zip(&table.batches, columns_by_batch)
        .map(|(batch, columns)| {
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            RecordBatch::try_new_with_options(table.schema.clone(), columns, &options)
        })
        .collect()
}

/// `chunks` are one field's arrays, one from each batch.
fn unify_chunks(field: &Field, chunks: Vec<ArrayData>) -> Result<Vec<ArrayData>, ArrowError> {
    if chunks.len() < 2 || !has_dictionary(field.data_type()) {
        return Ok(chunks);
    }
    if matches!(field.data_type(), DataType::Dictionary(..)) {
        return unify_dictionary(field, chunks);
    }
    let mut children_by_chunk = vec![Vec::new(); chunks.len()];
    for (index, child_field) in child_fields(field.data_type()).into_iter().enumerate() {
        let child_chunks = chunks.iter().map(|chunk| chunk.child_data()[index].clone());
        let unified = unify_chunks(child_field, child_chunks.collect())?;
        for (children, child) in zip(&mut children_by_chunk, unified) {
            children.push(child);
        }
    }
    zip(chunks, children_by_chunk)
        .map(|(chunk, children)| chunk.into_builder().child_data(children).build())
        .collect()
}

fn unify_dictionary(field: &Field, chunks: Vec<ArrayData>) -> Result<Vec<ArrayData>, ArrowError> {
    let runs: Vec<_> =
        chunks.chunk_by(|a, b| a.child_data()[0].ptr_eq(&b.child_data()[0])).collect();
    if runs.len() == 1 {
        return Ok(chunks);
    }
    let dictionaries: Vec<_> =
        runs.iter().map(|run| make_array(run[0].child_data()[0].clone())).collect();
    let (merged, positions) = merge(&dictionaries)?;

    let refuse = |reason| {
        ArrowError::InvalidArgumentError(format!(
            "an IPC file has one dictionary a column, and those of {:?} {reason}; \
             end the name in .arrows to write a stream",
            field.name()
        ))
    };
    if field.dict_is_ordered() == Some(true) && !positions.iter().all(|new| new.is_sorted()) {
        return Err(refuse("cannot be joined in order"));
    }
    let mut unified = Vec::with_capacity(chunks.len());
    for (run, positions) in zip(runs, &positions) {
        for chunk in run {
            let chunk: &dyn Array = &make_array(chunk.clone());
            let renumbered = downcast_dictionary_array!(
                chunk => renumber(chunk, positions, &merged),
                other => unreachable!("{other} is no dictionary")
            );
            unified.push(
                renumbered.ok_or_else(|| refuse("hold more values than its keys can number"))?,
            );
        }
    }
    Ok(unified)
}

/// The distinct values in order of first appearance, and where each dictionary's lie among them.
fn merge(dictionaries: &[ArrayRef]) -> Result<(ArrayRef, Vec<Vec<usize>>), ArrowError> {
    let converter = RowConverter::new(vec![SortField::new(dictionaries[0].data_type().clone())])?;
    let mut seen = HashMap::new();
    let mut picks = Vec::new();
    let mut positions = Vec::new();
    for (source, values) in dictionaries.iter().enumerate() {
        let rows = converter.convert_columns(std::slice::from_ref(values))?;
        let placed = rows.iter().enumerate().map(|(index, row)| {
            *seen.entry(row.owned()).or_insert_with(|| {
                picks.push((source, index));
                picks.len() - 1
            })
        });
        positions.push(placed.collect());
    }
    let sources: Vec<_> = dictionaries.iter().map(AsRef::as_ref).collect();
    Ok((interleave(&sources, &picks)?, positions))
}

/// `None` if a position does not fit the key type.
fn renumber<K: ArrowDictionaryKeyType>(
    chunk: &DictionaryArray<K>,
    positions: &[usize],
    values: &ArrayRef,
) -> Option<ArrayData> {
    let keys = chunk
        .keys()
        .try_unary(|key| K::Native::from_usize(positions[key.as_usize()]).ok_or(()))
        .ok()?;
    Some(DictionaryArray::<K>::new(keys, values.clone()).into_data())
}
