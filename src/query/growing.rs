//! A table that gains rows at its end and loses them at its start.

use std::collections::VecDeque;
use std::fmt;
use std::iter::zip;
use std::ops::Range;

use arrow_schema::{FieldRef, SchemaRef};
use parking_lot::Mutex;

use crate::column::{DeviceBatch, DeviceTable, Resident, Tabular};
use crate::completion::Role;
use crate::device::{Device, observe};
use crate::error::{Error, ErrorKind, Result};
use crate::tuning::eval::{GROWTH_PER_JOIN, MAX_JOINED_BYTES};

/// A table on a device that any threads can append to, trim and read at the same time.
///
/// Readers take a [snapshot](GrowingTable::snapshot). Its batches never change, so nobody waits for anybody's work:
/// a lock is held only while the list of batches is copied or edited. Small batches are joined as they gather. A join
/// makes a batch at least eight times as long as any of its parts, so each row is copied few times.
pub struct GrowingTable {
    device: Device,
    schema: SchemaRef,
    parts: Mutex<StoredBatches>,
    /// One append at a time joins batches. The others do not wait for it.
    joining: Mutex<()>,
}

#[derive(Default)]
struct StoredBatches {
    list: VecDeque<StoredBatch>,
    rows: usize,
    /// The number of rows that were ever appended.
    appended: u64,
}

#[derive(Clone)]
struct StoredBatch {
    batch: DeviceBatch,
    /// The first row's number among all that were ever appended.
    first_row: u64,
    bytes: usize,
    /// Whether it is never joined again.
    is_final: bool,
}

impl GrowingTable {
    /// Makes a table without rows. It allocates nothing.
    pub fn new(device: &Device, schema: SchemaRef) -> Self {
        Self { device: device.clone(), schema, parts: Mutex::default(), joining: Mutex::default() }
    }

    /// The schema of every snapshot.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The number of rows that it has now.
    pub fn num_rows(&self) -> usize {
        self.parts.lock().rows
    }

    /// Returns the rows that it has now, which later changes never touch. It copies no data, and keeps the rows' memory
    /// alive.
    pub fn snapshot(&self) -> DeviceTable {
        let batches = self.parts.lock().list.iter().map(|part| part.batch.clone()).collect();
        DeviceTable::from_checked(self.schema.clone(), batches)
    }

    /// Adds the rows of a batch or a table at the end, all at once, and shares their memory.
    ///
    /// It may first join up to 256 MiB of earlier batches, and blocks for that as [`Device::concat`] does. If there
    /// is no memory for it, they stay apart for now.
    ///
    /// # Errors
    /// [`Error::SchemaMismatch`] where a field's name, type or metadata differs, [`Error::InvalidArray`] for nulls in a
    /// field that may have none, and [`Error::WrongDevice`]. After any error, the table has the rows that it had.
    pub fn append(&self, rows: &impl Resident) -> Result<()> {
        observe!(self.device, "append");
        let batches = self.checked(&rows.to_table())?;
        if let Some(_joining) = self.joining.try_lock() {
            self.join_newest()?;
        }
        let sizes: Vec<_> = batches.iter().map(DeviceBatch::bytes).collect();
        let mut parts = self.parts.lock();
        for (batch, bytes) in zip(batches, sizes) {
            let (first_row, rows) = (parts.appended, batch.num_rows());
            parts.list.push_back(StoredBatch { batch, first_row, bytes, is_final: false });
            parts.appended += rows as u64;
            parts.rows += rows;
        }
        Ok(())
    }

    /// Drops that many rows from the start, or all if there are fewer. It copies nothing, so a batch's memory is freed
    /// once its last row is gone from here and from every snapshot.
    pub fn drop_oldest(&self, rows: usize) {
        self.parts.lock().drop_oldest(rows);
    }

    /// Drops all but that many rows from the start, as [`GrowingTable::drop_oldest`] does.
    pub fn keep_newest(&self, rows: usize) {
        let mut parts = self.parts.lock();
        let excess = parts.rows.saturating_sub(rows);
        parts.drop_oldest(excess);
    }

    /// Returns the batches that have rows, with this table's schema.
    fn checked(&self, table: &DeviceTable) -> Result<Vec<DeviceBatch>> {
        let (expected, found) = (&self.schema, table.schema());
        let is_alike = |(one, other): (&FieldRef, &FieldRef)| {
            (one.name(), one.data_type(), one.metadata(), one.dict_is_ordered())
                == (other.name(), other.data_type(), other.metadata(), other.dict_is_ordered())
        };
        if expected.fields().len() != found.fields().len()
            || !zip(expected.fields(), found.fields()).all(is_alike)
        {
            return Err(Error::SchemaMismatch {
                batch: 0,
                expected: expected.clone(),
                found: found.clone(),
            });
        }
        if expected.fields().is_empty() {
            return Err(Error::invalid_argument("a table without columns cannot grow"));
        }
        table.all_columns().try_for_each(|column| self.device.engine.check_owns(column))?;
        let batches = table.batches().iter().filter(|batch| batch.num_rows() > 0);
        batches
            .map(|batch| DeviceBatch::try_new(expected.clone(), batch.columns().to_vec()))
            .collect()
    }

    /// Joins the newest batches if they are due. Other threads may append and drop rows meanwhile.
    fn join_newest(&self) -> Result<()> {
        let due: Vec<StoredBatch> = {
            let parts = self.parts.lock();
            parts.list.range(parts.list.len() - parts.due_for_joining()..).cloned().collect()
        };
        let Some(first) = due.first() else { return Ok(()) };
        let table = DeviceTable::from_checked(
            self.schema.clone(),
            due.iter().map(|part| part.batch.clone()).collect(),
        );
        let options = self.device.engine.call_options.without_waiting(Role::Internal);
        let joined = match self.device.compute.with_call_options(options).join(&table) {
            Ok(batch) => Some(StoredBatch { bytes: batch.bytes(), batch, ..first.clone() }),
            Err(Error::OutOfMemory { .. }) => return Ok(()),
            // Their dictionaries may not fit together. They are no less a table, and must not be tried again.
            Err(error) if error.kind() == ErrorKind::BadInput => None,
            Err(error) => return Err(error),
        };
        let mut parts = self.parts.lock();
        if let Ok(start) = parts.list.binary_search_by_key(&first.first_row, |part| part.first_row)
        {
            parts.replace(start..start + due.len(), joined);
        }
        Ok(())
    }
}

impl StoredBatches {
    /// Returns how many of the newest batches are to be joined: the most that are long enough together.
    fn due_for_joining(&self) -> usize {
        let (mut rows, mut longest, mut bytes, mut due) = (0, 0, 0, 0);
        for (count, part) in (1..).zip(self.list.iter().rev()) {
            bytes += part.bytes;
            if part.is_final || bytes > MAX_JOINED_BYTES {
                break;
            }
            rows += part.batch.num_rows();
            longest = part.batch.num_rows().max(longest);
            if rows / GROWTH_PER_JOIN >= longest {
                due = count;
            }
        }
        due
    }

    /// Puts the joined batch in place of its parts, or without one makes sure that those are never joined.
    fn replace(&mut self, range: Range<usize>, joined: Option<StoredBatch>) {
        match joined {
            Some(joined) => {
                self.list.drain(range.start + 1..range.end);
                self.list[range.start] = joined;
            }
            None => self.list[range.end - 1].is_final = true,
        }
    }

    fn drop_oldest(&mut self, rows: usize) {
        let mut rest = rows.min(self.rows);
        self.rows -= rest;
        while let Some(dropped) = self.list.pop_front_if(|part| part.batch.num_rows() <= rest) {
            rest -= dropped.batch.num_rows();
        }
        if let Some(cut) = self.list.front_mut().filter(|_| rest > 0) {
            cut.batch = cut.batch.slice_rows(rest..cut.batch.num_rows());
            cut.first_row += rest as u64;
            // A join would carry the dropped rows' dictionary entries along for ever.
            cut.is_final = true;
        }
    }
}

impl fmt::Debug for GrowingTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GrowingTable")
            .field("schema", &self.schema)
            .field("rows", &self.num_rows())
            .finish_non_exhaustive()
    }
}
