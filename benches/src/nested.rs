//! The `nested` workload: about 112 bytes a row, with nulls at every level.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, DictionaryArray, Float64Array, Int32Array, Int64Array, ListArray, RecordBatch,
    StringArray, StructArray,
};
use arrow_buffer::OffsetBuffer;
use arrow_schema::Field;
use rand::Rng;

use crate::workload::{batch_of, nulls, values};
use pinframe::Result;

/// The batch is sliced at this row, so an upload must shift every bitmap and rebase all offsets.
const FIRST_ROW: usize = 3;

pub(crate) fn batch(rows: usize) -> Result<RecordBatch> {
    let len = rows + FIRST_ROW;
    let floats = Arc::new(Float64Array::new(values(len, 1, Rng::random), nulls(len, 2)));
    let columns = [
        list(len, 8, 10, |items| Ok(integers(items, 20)))?,
        record(len, 30, vec![floats, strings(len, 24, 40)?])?,
        strings(len, 32, 50)?,
        list(len, 4, 60, |items| dictionary(items, 70))?,
        dictionary(len, 80)?,
    ];
    Ok(batch_of(columns)?.slice(FIRST_ROW, rows))
}

fn integers(len: usize, seed: u64) -> ArrayRef {
    Arc::new(Int64Array::new(values(len, seed, Rng::random), nulls(len, seed + 1)))
}

fn offsets(len: usize, longest: u8, seed: u64) -> (OffsetBuffer<i32>, usize) {
    let lens = values(len, seed, |rng| rng.random_range(1..=longest));
    let offsets = OffsetBuffer::from_lengths(lens.iter().map(|&len| usize::from(len)));
    let items = offsets[len] as usize;
    (offsets, items)
}

fn strings(len: usize, longest: u8, seed: u64) -> Result<ArrayRef> {
    let (offsets, bytes) = offsets(len, longest, seed);
    let letters = values(bytes, seed + 1, |rng| rng.random_range(b'a'..=b'z'));
    Ok(Arc::new(StringArray::try_new(offsets, letters.into_inner(), nulls(len, seed + 2))?))
}

fn dictionary(len: usize, seed: u64) -> Result<ArrayRef> {
    let keys = values(len, seed, |rng| rng.random_range(0..1000));
    let keys = Int32Array::new(keys, nulls(len, seed + 1));
    Ok(Arc::new(DictionaryArray::try_new(keys, strings(1000, 20, seed + 2)?)?))
}

fn list(
    len: usize,
    longest: u8,
    seed: u64,
    child: impl FnOnce(usize) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    let (offsets, items) = offsets(len, longest, seed);
    let child = child(items)?;
    let field = Arc::new(Field::new_list_field(child.data_type().clone(), true));
    Ok(Arc::new(ListArray::try_new(field, offsets, child, nulls(len, seed + 1))?))
}

fn record(len: usize, seed: u64, children: Vec<ArrayRef>) -> Result<ArrayRef> {
    let fields = batch_of(children.clone())?.schema().fields().clone();
    Ok(Arc::new(StructArray::try_new(fields, children, nulls(len, seed))?))
}
