//! Run-end encoding.

use arrow_array::RunArray;
use arrow_array::types::{Int16Type, Int32Type, Int64Type, RunEndIndexType};
use arrow_buffer::ArrowNativeType;
use arrow_schema::{DataType, Field};
use smallvec::smallvec;

use super::rows::{ArraySlice, ColumnChunks, OffsetAllocator, map_chunks};
use super::{BuffersAndChildren, ColumnDescription, DescribeError, Description, Source};
use crate::column::Node;

impl Description<'_> {
    pub(super) fn runs(
        &mut self,
        chunks: &[ArraySlice<'_>],
        ends: &DataType,
        values: &Field,
    ) -> BuffersAndChildren {
        match ends {
            DataType::Int16 => self.runs_of::<Int16Type>(chunks, values),
            DataType::Int32 => self.runs_of::<Int32Type>(chunks, values),
            _ => self.runs_of::<Int64Type>(chunks, values),
        }
    }

    /// Sends the runs that the rows lie in, with the first and last shortened to fit.
    fn runs_of<R: RunEndIndexType>(
        &mut self,
        chunks: &[ArraySlice<'_>],
        field: &Field,
    ) -> BuffersAndChildren {
        let mut allocator = OffsetAllocator::default();
        let mut values = ColumnChunks::new();
        let ends = map_chunks(chunks, |rows| {
            let array = rows.downcast::<RunArray<R>>()?;
            let ends = array.run_ends().inner();
            let first = array.run_ends().offset() + rows.start;
            let run_of = |row| ends.partition_point(|end| end.as_usize() <= row);
            let runs =
                if rows.len == 0 { 0..0 } else { run_of(first)..run_of(first + rows.len - 1) + 1 };
            if runs.end > ends.len() {
                return Err(DescribeError::Invalid("the runs end before the rows do"));
            }
            let start = allocator.place::<R::Native>(rows.len)?.as_usize();
            let len = rows.len;
            let rebase = move |_, end: R::Native| {
                R::Native::usize_as((end.as_usize() - first).min(len) + start)
            };
            values.push(ArraySlice::of(array.values(), runs.clone()));
            Ok(Source::mapped(ends.slice(runs.start, runs.len()), rebase))
        })?;
        let ends = ColumnDescription::New(Node {
            data_type: R::DATA_TYPE,
            len: values.iter().map(|runs| runs.len).sum(),
            offset: 0,
            null_count: Some(0),
            validity: None,
            buffers: smallvec![self.add_chain(ends)],
            children: vec![],
        });
        Ok((smallvec![], vec![ends, self.describe_node(&values, Some(field))?]))
    }
}
