//! A table's batches, described so that one launch of the interpreter serves them all.

use std::collections::HashMap;

use arrow_schema::DataType;

use super::kernels::{Bits, Evaluation, Input, Status};
use super::views::payload_words;
use crate::column::{DeviceBuffer, DeviceColumn, DeviceTable, Layout};
use crate::error::{Error, Result};
use crate::expr::Program;

/// Rows to evaluate an expression on.
#[derive(Clone, Copy)]
pub(crate) struct NumberedRows<'a> {
    pub(crate) table: &'a DeviceTable,
    /// The number by which errors name each batch's first row. Without these, the table's rows count from zero.
    pub(crate) first_numbers: Option<&'a [usize]>,
}

impl<'a> From<&'a DeviceTable> for NumberedRows<'a> {
    fn from(table: &'a DeviceTable) -> Self {
        Self { table, first_numbers: None }
    }
}

/// A segment for each batch that has rows, as [`Evaluation`] lays them out.
#[derive(Default)]
pub(super) struct Segments {
    pub(super) words: Vec<u64>,
    pub(super) count: usize,
    pub(super) tiles: usize,
    /// The addresses and the lengths of the views' payload buffers, which follow the program's data.
    pub(super) payloads: Vec<u64>,
    /// Where each list of buffers starts in the data. Slices of one column share theirs.
    listed: HashMap<*const DeviceBuffer, u64>,
}

impl Segments {
    pub(super) fn of(rows: NumberedRows<'_>, program: &Program<'_>) -> Result<Self> {
        let mut segments = Self::default();
        let mut first_row = 0;
        for (index, batch) in
            rows.table.batches().iter().enumerate().filter(|(_, batch)| batch.num_rows() > 0)
        {
            let number = rows.first_numbers.map_or(first_row, |numbers| numbers[index]);
            if number.saturating_add(batch.num_rows()) >= usize::MAX >> Status::TAG_BITS {
                let reason = "it has more rows than an expression can count".into();
                return Err(Error::TooLarge { column: String::new(), reason });
            }
            segments.words.extend(
                [segments.tiles, batch.num_rows(), first_row, number].map(|word| word as u64),
            );
            for input in &program.inputs {
                let column = &batch.columns()[input.position];
                let described = match input.has_values {
                    true => segments.describe(column, program.data.len()),
                    false => Input { validity: Bits::validity(column), ..Input::default() },
                };
                segments.words.extend(described.encode());
            }
            segments.count += 1;
            segments.tiles += batch.num_rows().div_ceil(Evaluation::tile_rows(program.is_wide));
            first_row += batch.num_rows();
        }
        Ok(segments)
    }

    fn describe(&mut self, column: &DeviceColumn, data_words: usize) -> Input {
        let plain = Input {
            values: column.window(0).address,
            validity: Bits::validity(column),
            ..Input::default()
        };
        match (column.layout(), column.buffers()) {
            (Layout::Dictionary { .. }, _) => {
                let entries = &column.children()[0];
                let described = self.describe(entries, data_words);
                Input {
                    keys: plain.values,
                    key_validity: plain.validity,
                    entries: entries.len() as u64,
                    ..described
                }
            }
            (Layout::Bits, _) => Input { values: Bits::values(column).0, ..plain },
            (Layout::Bytes(_), [_, bytes]) => {
                Input { payload: bytes.address(), limit: bytes.len() as u64, ..plain }
            }
            (Layout::Views, [_, buffers @ ..]) => {
                let payload = *self.listed.entry(buffers.as_ptr()).or_insert_with(|| {
                    let start = 8 * (data_words + self.payloads.len()) as u64;
                    self.payloads.extend(payload_words(buffers));
                    start
                });
                Input { payload, limit: buffers.len() as u64, ..plain }
            }
            _ if let DataType::FixedSizeBinary(width) = *column.data_type() => {
                Input { limit: width as u64, ..plain }
            }
            _ => plain,
        }
    }
}
