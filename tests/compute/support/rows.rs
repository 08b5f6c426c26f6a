//! The model of reshaping: each row of a result is some row of some source, or null.
//!
//! arrow-select cannot judge every random type. It loses the length of zero-width columns, refuses
//! null indices into some unions, and may choose another union variant for a null.

use std::slice;

use arrow_array::{Array, ArrayRef, DictionaryArray, RecordBatch, UInt32Array};
use arrow_data::ArrayData;

use super::oracle::{Keys, compare_rows};
use super::samples::batch_of;

#[derive(Clone)]
pub(crate) struct Rows {
    sources: Vec<RecordBatch>,
    /// A source and its row.
    picks: Vec<Option<(usize, usize)>>,
}

impl Rows {
    /// All rows of the batches, in order.
    pub(crate) fn of(sources: &[RecordBatch]) -> Self {
        let rows_of = |source: usize| (0..sources[source].num_rows()).map(move |row| (source, row));
        let picks = (0..sources.len()).flat_map(rows_of).map(Some).collect();
        Self { sources: sources.into(), picks }
    }

    pub(crate) fn of_arrays(sources: &[ArrayRef]) -> Self {
        Self::of(&sources.iter().map(|source| batch_of([source.clone()])).collect::<Vec<_>>())
    }

    pub(crate) fn len(&self) -> usize {
        self.picks.len()
    }

    pub(crate) fn take(&self, rows: impl IntoIterator<Item = Option<usize>>) -> Self {
        let picks = rows.into_iter().map(|row| self.picks[row?]).collect();
        Self { sources: self.sources.clone(), picks }
    }

    pub(crate) fn slice(&self, offset: usize, len: usize) -> Self {
        self.take((offset..offset + len).map(Some))
    }

    pub(crate) fn filter(&self, mask: impl IntoIterator<Item = Option<bool>>) -> Self {
        let kept = mask.into_iter().enumerate().filter(|&(_, keep)| keep == Some(true));
        self.take(kept.map(|(row, _)| Some(row)))
    }

    #[track_caller]
    pub(crate) fn assert_in_array(&self, actual: ArrayRef) {
        self.assert_in_batch(&batch_of([actual]));
    }

    #[track_caller]
    pub(crate) fn assert_in_batch(&self, actual: &RecordBatch) {
        self.assert_in(slice::from_ref(actual));
    }

    /// Checks that the batches pass Arrow's full validation and hold these rows.
    #[track_caller]
    pub(crate) fn assert_in(&self, actual: &[RecordBatch]) {
        assert_eq!(actual.iter().map(RecordBatch::num_rows).sum::<usize>(), self.len(), "rows");
        let mut rest = &self.picks[..];
        for batch in actual {
            let picks = rest.split_off(..batch.num_rows()).unwrap();
            for (index, column) in batch.columns().iter().enumerate() {
                if let Err(reason) = self.compare(column, index, picks) {
                    panic!("{reason}\nin a column of {}", column.data_type());
                }
            }
        }
    }

    fn compare(
        &self,
        actual: &ArrayRef,
        column: usize,
        picks: &[Option<(usize, usize)>],
    ) -> Result<(), String> {
        actual.to_data().validate_full().map_err(|error| error.to_string())?;
        let nulls = actual.logical_nulls();
        let mut by_source = vec![(Vec::new(), Vec::new()); self.sources.len()];
        for (position, pick) in picks.iter().enumerate() {
            if let &Some((source, row)) = pick {
                by_source[source].0.push(position as u32);
                by_source[source].1.push(row as u32);
            } else if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(position)) {
                return Err(format!("row {position} is not null"));
            }
        }
        self.sources.iter().zip(by_source).try_for_each(|(source, (positions, rows))| {
            let expected = pointing_at(source.column(column), rows);
            compare_rows(Keys::LookedUp, &pointing_at(actual, positions), &expected)
        })
    }
}

/// A dictionary picks rows without any kernel touching them.
fn pointing_at(array: &ArrayRef, rows: Vec<u32>) -> ArrayData {
    DictionaryArray::new(UInt32Array::from(rows), array.clone()).into_data()
}
