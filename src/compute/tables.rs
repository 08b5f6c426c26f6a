//! Concat and take of whole tables. A batch or a single column arrives here as a table too.

use std::sync::Arc;

use arrow_schema::{DataType, Field, FieldRef, Schema, SchemaRef};

use super::concat::starts;
use super::kernels::{Integers, MarkRows, NONE, RankRows, SearchQuery};
use super::nulls::is_null_type;
use super::take::{ChosenRows, integers_of};
use super::{Compute, Job};
use crate::column::{
    DeviceBatch, DeviceColumn, DeviceTable, Kept, Resident, Tabular, check_chunk_types,
};
use crate::completion::{CallOptions, Role};
use crate::error::{Error, Result};
use crate::tuning::MAX_HOST_SORTED_ROWS;

impl Compute {
    /// Copies a table's batches into one, or a slice's rows. A column that is in one piece is shared,
    /// whatever else it keeps alive.
    pub(crate) fn join(&self, table: &DeviceTable) -> Result<DeviceBatch> {
        self.run(table.all_columns(), |job| job.join(table.schema(), table.batches()))
    }

    /// Copies a column's rows and only what they reach, even if the column is in one piece.
    pub(crate) fn copy_rows(&self, column: &DeviceColumn) -> Result<DeviceColumn> {
        self.copy_chunks(vec![column.clone()])
    }

    pub(super) fn copy_chunks(&self, chunks: Vec<DeviceColumn>) -> Result<DeviceColumn> {
        check_chunk_types(chunks.iter().map(DeviceColumn::data_type))?;
        let field = Field::new("", chunks[0].data_type().clone(), true);
        self.run(&chunks, |job| {
            // SAFETY: the chunks are inputs, and of that type.
            Ok(unsafe { job.concat([(&field, chunks.clone())])? }.swap_remove(0))
        })
    }

    /// Copies small slices without the many bytes that they do not reach, if there are any such
    /// slices. Returns `None` if memory is short or no kernel can run, since a download can still
    /// send every byte.
    pub(crate) fn trimmed<R: Resident>(&self, resident: &R, options: &CallOptions) -> Option<R> {
        if !resident.all_columns().any(DeviceColumn::is_small_slice) {
            return None;
        }
        let table = resident.to_table();
        let internal = self.with_call_options(options.without_waiting(Role::Internal));
        let trimmed = internal.run(table.all_columns(), |job| {
            table.map_columns(|field, chunks| {
                let trim = |chunk: DeviceColumn| {
                    if chunk.is_small_slice() { job.concat_one(&chunk) } else { Ok(chunk) }
                };
                Ok((field.clone(), chunks.into_iter().map(trim).collect::<Result<_>>()?))
            })
        });
        trimmed.ok().map(R::from_table)
    }

    pub(crate) fn take(&self, table: &DeviceTable, indices: &DeviceColumn) -> Result<DeviceBatch> {
        let index_type = indices.data_type();
        let rows = table.num_rows();
        if !index_type.is_integer() && !is_null_type(index_type) {
            return Err(Error::wrong_type("", index_type, "integer indices"));
        }
        indices.check_no_extension("")?;
        if table.batches().len() > 1 && indices.len() <= MAX_HOST_SORTED_ROWS {
            return self.take_few(table, indices);
        }
        self.run(table.all_columns().chain([indices]), |job| {
            let choice = job.checked_rows(indices, rows)?;
            // Settling here waits only for the check of the indices, and not for the copies after it.
            job.settle_checks()?;
            // SAFETY: the indices are checked against the table, and `collect` points them at its result.
            unsafe {
                match table.batches() {
                    [batch] => job.take_batch(batch, &choice, Kept::Values),
                    _ => {
                        let collected = job.collect(table, &choice)?;
                        job.take_batch(&collected, &choice, Kept::Values)
                    }
                }
            }
        })
    }

    /// Takes a few rows of several batches. The host finds the batches that have them, and touches no other.
    fn take_few(&self, table: &DeviceTable, indices: &DeviceColumn) -> Result<DeviceBatch> {
        let (wanted, has_nulls) = self.run([indices], |job| {
            let choice = job.checked_rows(indices, table.num_rows())?;
            Ok((job.fetch(&choice.indices)?, choice.has_nulls))
        })?;
        let mut distinct: Vec<u64> = wanted.iter().copied().filter(|&row| row != NONE).collect();
        distinct.sort_unstable();
        distinct.dedup();
        let ranks: Vec<u64> = wanted
            .iter()
            .map(|row| distinct.binary_search(row).map_or(NONE, |it| it as u64))
            .collect();
        let mut touched = Vec::new();
        let mut done = 0;
        for (batch, first) in
            table.batches().iter().zip(starts(table.batches().iter().map(DeviceBatch::num_rows)))
        {
            let own =
                distinct[done..].partition_point(|&row| (row as usize) < first + batch.num_rows());
            // If no row is chosen, one batch stays for its dictionaries and its origin.
            if own > 0 || distinct.is_empty() && touched.is_empty() {
                touched.push((batch, first, done..done + own));
            }
            done += own;
        }
        self.run(touched.iter().flat_map(|(batch, ..)| batch.columns()), |job| {
            let sorted = ChosenRows::of(job.store(&distinct)?, false);
            // SAFETY: each batch has its rows, which ascend, and the ranks count among all of those.
            unsafe {
                let parts = touched
                    .iter()
                    .map(|(batch, first, own)| job.keep(batch, &sorted.slice(own.clone(), *first)));
                let parts = parts.collect::<Result<Vec<_>>>()?;
                let collected = job.join(table.schema(), &parts)?;
                let choice = ChosenRows::of(job.store(&ranks)?, has_nulls);
                job.take_batch(&collected, &choice, Kept::Values)
            }
        })
    }
}

impl Job<'_> {
    /// Queues the check of a held column of indices against this many rows.
    fn checked_rows(&mut self, indices: &DeviceColumn, rows: usize) -> Result<ChosenRows> {
        let indices = &self.typed_nulls(indices, &DataType::UInt8)?;
        let fault = self.check(move |position| Error::IndexOutOfBounds { position, rows })?;
        // SAFETY: these are the column's own integers.
        unsafe { self.resolve(indices, integers_of(indices, indices.data_type()), rows, fault) }
    }

    /// Joins batches into one. They must be inputs or results of the job, and have this schema.
    pub(super) fn join(
        &mut self,
        schema: &SchemaRef,
        batches: &[DeviceBatch],
    ) -> Result<DeviceBatch> {
        let rows =
            batches.iter().try_fold(0_usize, |rows, batch| rows.checked_add(batch.num_rows()));
        let too_many = || Error::CannotMerge {
            column: String::new(),
            reason: "it has too many rows to count".into(),
        };
        let rows = rows.ok_or_else(too_many)?;
        let is_whole =
            |index: usize| matches!(batches, [only] if !only.columns()[index].is_slice());
        let chunks_of =
            |index: usize| batches.iter().map(|batch| batch.columns()[index].clone()).collect();
        let fields = schema.fields().iter().map(|field| &**field);
        let columns = if batches.is_empty() {
            fields
                .map(|field| self.zeroed_column(field.data_type(), 0, field.name()))
                .collect::<Result<_>>()?
        } else {
            let split = fields
                .enumerate()
                .filter(|&(index, _)| !is_whole(index))
                .map(|(index, field)| (field, chunks_of(index)));
            // SAFETY: a batch's columns have their fields' types.
            let mut joined = unsafe { self.concat(split)? }.into_iter();
            let whole_or_joined = |(index, whole): (usize, &DeviceColumn)| {
                if is_whole(index) { Some(whole.clone()) } else { joined.next() }
            };
            batches[0].columns().iter().enumerate().filter_map(whole_or_joined).collect()
        };
        // SAFETY: each column has all the rows, and its field's type.
        Ok(unsafe { DeviceBatch::new(schema.clone(), columns, rows) })
    }

    /// Splits ascending rows of some batches into those of each batch.
    pub(super) fn by_batch(
        &mut self,
        batches: &[DeviceBatch],
        rows: &ChosenRows,
    ) -> Result<Vec<ChosenRows>> {
        let firsts: Vec<usize> = starts(batches.iter().map(DeviceBatch::num_rows)).collect();
        let sorted = Integers::new(rows.selection.indices, 8, false);
        let len = rows.selection.len;
        let leading = firsts.partition_point(|&first| first == 0);
        let queries = firsts[leading..].iter().map(|&first| SearchQuery {
            sorted,
            len,
            target: first as u64 - 1,
        });
        // SAFETY: a choice keeps its indices.
        let found = unsafe { self.search(&queries.collect::<Vec<_>>())? };
        let mut edges = vec![0; leading];
        edges.extend(found.iter().map(|&(position, _)| position).chain([rows.len()]));
        Ok(edges
            .windows(2)
            .zip(firsts)
            .map(|(edges, first)| rows.slice(edges[0]..edges[1], first))
            .collect())
    }

    /// Joins only the chosen rows of a table, once each, and rewrites the indices to point at them.
    /// Joining the whole table would need its memory again, however few rows are chosen.
    ///
    /// # Safety
    /// The job must hold the table, and the choice must be plain indices of its rows.
    unsafe fn collect(&mut self, table: &DeviceTable, choice: &ChosenRows) -> Result<DeviceBatch> {
        let indices = choice.selection.indices;
        let len = choice.selection.len;
        let marks = self.zeroed_scratch(table.num_rows().div_ceil(64))?;
        // SAFETY: the caller's promise. Each row has a mark, and each index is among the marked rows.
        unsafe {
            self.launch(MarkRows { indices, len, words: marks.address() })?;
            let counted = self.count(marks)?;
            let rows = self.list(&counted)?;
            self.launch(RankRows {
                indices,
                len,
                sorted: rows.selection.indices,
                sorted_len: rows.selection.len,
            })?;
            let mut parts: Vec<_> =
                table.batches().iter().zip(self.by_batch(table.batches(), &rows)?).collect();
            // If no row is chosen, one batch stays for its dictionaries and its origin.
            if rows.len() == 0 {
                parts.truncate(1)
            } else {
                parts.retain(|(_, rows)| rows.len() > 0)
            }
            let parts = parts
                .iter()
                .map(|(batch, rows)| self.keep(batch, rows))
                .collect::<Result<Vec<_>>>()?;
            self.join(table.schema(), &parts)
        }
    }

    /// # Safety
    /// As for [`Job::take`], and the rows must ascend.
    pub(super) unsafe fn keep(
        &mut self,
        batch: &DeviceBatch,
        rows: &ChosenRows,
    ) -> Result<DeviceBatch> {
        if rows.len() == batch.num_rows() {
            return Ok(batch.clone());
        }
        // SAFETY: the caller's promise.
        unsafe { self.take_batch(batch, rows, Kept::Order) }
    }

    /// # Safety
    /// As for [`Job::take`].
    unsafe fn take_batch(
        &mut self,
        batch: &DeviceBatch,
        choice: &ChosenRows,
        kept: Kept,
    ) -> Result<DeviceBatch> {
        let names = batch.schema().fields().iter().map(|field| field.name().as_str());
        let schema =
            if choice.has_nulls { nullable(batch.schema()) } else { batch.schema().clone() };
        // SAFETY: the caller's promise, and each result has its source's type and the chosen rows.
        unsafe {
            let taken = self.take(names.zip(batch.columns()), choice)?;
            let columns = taken
                .into_iter()
                .zip(batch.columns())
                .map(|(new, source)| new.with_origin_of(source, kept));
            Ok(DeviceBatch::new(schema, columns.collect(), choice.len()))
        }
    }
}

fn nullable(schema: &Schema) -> SchemaRef {
    let fields =
        schema.fields().iter().map(|field| Arc::new((**field).clone().with_nullable(true)));
    Arc::new(Schema::new_with_metadata(
        fields.collect::<Vec<FieldRef>>(),
        schema.metadata().clone(),
    ))
}
