//! Writing one value of any layout, from only the bytes that fit its cell.
//!
//! A column may not be trusted, so every offset and key is checked before it is followed.

use std::ops::Range;

use arrow_schema::{DataType, Field, UnionFields};
use unicode_width::UnicodeWidthStr;

use super::escape::{MAX_CELL_WIDTH, cut, visible, visible_bytes};
use super::fetch::{Fetcher, Unread};
use super::{ELLIPSIS, scalars};
use crate::column::{DeviceColumn, Layout, STORAGE_KEY};

/// A character takes up to four bytes, so this many overfill a cell unless they have no width.
const MAX_TEXT_BYTES: usize = 4 * MAX_CELL_WIDTH;
/// A view holds text of up to this many bytes itself.
const MAX_INLINE_BYTES: usize = 12;

pub(super) fn cell_text(
    fetcher: &mut Fetcher,
    field: &Field,
    column: &DeviceColumn,
    row: usize,
) -> String {
    let mut writer = CellWriter { fetcher, text: String::new() };
    writer.value(extension_in(field).or(column.extension()), column, row);
    // A number or a time is of no use without its end.
    let is_scalar = !writer.text.contains(['"', '[', '{']);
    if is_scalar { writer.text } else { cut(writer.text, MAX_CELL_WIDTH) }
}

/// Returns the extension type that says what a field's bytes mean.
fn extension_in(field: &Field) -> Option<&str> {
    field.metadata().get(STORAGE_KEY).map(String::as_str).or(field.extension_type_name())
}

struct CellWriter<'a> {
    fetcher: &'a mut Fetcher,
    text: String,
}

impl CellWriter<'_> {
    fn value(&mut self, extension: Option<&str>, column: &DeviceColumn, row: usize) {
        match self.try_value(extension, column, row) {
            Ok(()) => {}
            // The next pass replaces this. It takes room, so that a long list ends in this pass too.
            Err(Unread::Pending) => self.text.push('?'),
            Err(Unread::Invalid) => self.text.push_str("<invalid>"),
        }
    }

    fn try_value(
        &mut self,
        extension: Option<&str>,
        column: &DeviceColumn,
        row: usize,
    ) -> Result<(), Unread> {
        if row >= column.len() {
            return Err(Unread::Invalid);
        }
        let at = column.offset() + row;
        if let Some(validity) = column.nulls()
            && self.fetcher.bytes(column, validity, at / 8..at / 8 + 1)?[0] >> (at % 8) & 1 == 0
        {
            self.text.push_str("null");
            return Ok(());
        }
        let children = column.children();
        match column.layout() {
            Layout::Null => self.text.push_str("null"),
            Layout::Bits => {
                let is_set = self.entry(column, 0, at / 8, 1)?[0] >> (at % 8) & 1 == 1;
                self.text.push_str(if is_set { "true" } else { "false" });
            }
            Layout::Fixed(width) if scalars::is_plain_bytes(column.data_type(), extension) => {
                self.string(column, 0, at * width..(at + 1) * width)?;
            }
            Layout::Fixed(width) => {
                let bytes = self.entry(column, 0, at, width)?;
                self.text.push_str(&scalars::format(column.data_type(), extension, &bytes));
            }
            Layout::Bytes(width) => {
                let bytes = self.between_offsets(column, at, width)?;
                self.string(column, 1, bytes)?;
            }
            Layout::Views => {
                let view = self.entry(column, 0, at, 16)?;
                let len = index_from(&view[..4])?;
                if len <= MAX_INLINE_BYTES {
                    self.quoted(column, &view[4..4 + len], false);
                } else {
                    let (buffer, start) = (index_from(&view[8..12])?, index_from(&view[12..])?);
                    self.string(column, 1 + buffer, start..start + len)?;
                }
            }
            Layout::List(item, width) => {
                let items = self.between_offsets(column, at, width)?;
                match column.data_type() {
                    DataType::Map(..) => self.map(&children[0], items),
                    _ => self.list(item, &children[0], items),
                }
            }
            Layout::ListView(item, width) => {
                let (start, len) =
                    (self.index(column, 0, at, width), self.index(column, 1, at, width));
                let (start, len) = (start?, len?);
                self.list(item, &children[0], start..start.saturating_add(len));
            }
            Layout::FixedList(item, size) => {
                self.list(item, &children[0], at * size..(at + 1) * size)
            }
            Layout::Struct(fields) => {
                self.sequence(['{', '}'], 0..fields.len(), |writer, index| {
                    writer.text.push_str(&visible(fields[index].name()));
                    writer.text.push_str(": ");
                    writer.value(extension_in(&fields[index]), &children[index], at);
                })
            }
            Layout::SparseUnion(fields) => self.variant(fields, column, at, at)?,
            Layout::DenseUnion(fields) => {
                let child_row = self.index(column, 1, at, 4)?;
                self.variant(fields, column, at, child_row)?;
            }
            Layout::Dictionary { keys, .. } => {
                let key = self.entry(column, 0, at, keys.primitive_width().unwrap_or(0))?;
                let key = if keys.is_signed_integer() { index_from(&key)? } else { unsigned(&key) };
                self.value(extension, &children[0], key);
            }
            Layout::RunEnds { values, .. } => {
                let run = self.run_of(&children[0], at)?;
                self.value(extension_in(values), &children[1], run);
            }
        }
        Ok(())
    }

    /// Returns one entry of a buffer whose entries have this width.
    fn entry(
        &mut self,
        column: &DeviceColumn,
        buffer: usize,
        at: usize,
        width: usize,
    ) -> Result<Vec<u8>, Unread> {
        self.fetcher.bytes(column, &column.buffers()[buffer], at * width..(at + 1) * width)
    }

    fn index(
        &mut self,
        column: &DeviceColumn,
        buffer: usize,
        at: usize,
        width: usize,
    ) -> Result<usize, Unread> {
        index_from(&self.entry(column, buffer, at, width)?)
    }

    fn between_offsets(
        &mut self,
        column: &DeviceColumn,
        at: usize,
        width: usize,
    ) -> Result<Range<usize>, Unread> {
        let (start, end) = (self.index(column, 0, at, width), self.index(column, 0, at + 1, width));
        let (start, end) = (start?, end?);
        let is_valid = start <= end && end <= column.offset_limit();
        if is_valid { Ok(start..end) } else { Err(Unread::Invalid) }
    }

    /// Finds the run that has this row, by bisection.
    fn run_of(&mut self, ends: &DeviceColumn, row: usize) -> Result<usize, Unread> {
        let width = ends.data_type().primitive_width().unwrap_or(0);
        let (mut low, mut high) = (0, ends.len());
        while low < high {
            let middle = low.midpoint(high);
            if self.index(ends, 0, ends.offset() + middle, width)? <= row {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        Ok(low)
    }

    fn string(
        &mut self,
        column: &DeviceColumn,
        buffer: usize,
        range: Range<usize>,
    ) -> Result<(), Unread> {
        let buffer = column.buffers().get(buffer).ok_or(Unread::Invalid)?;
        let end = range.end.min(range.start + MAX_TEXT_BYTES);
        let bytes = self.fetcher.bytes(column, buffer, range.start..end)?;
        self.quoted(column, &bytes, end < range.end);
        Ok(())
    }

    fn quoted(&mut self, column: &DeviceColumn, bytes: &[u8], has_more: bool) {
        let is_text = column.data_type().is_string();
        self.text.push_str(if is_text { "\"" } else { "b\"" });
        self.text.push_str(&visible_bytes(bytes, is_text, has_more));
        self.text.push_str(if has_more { ELLIPSIS } else { "\"" });
    }

    fn list(&mut self, item: &Field, items: &DeviceColumn, rows: Range<usize>) {
        self.sequence(['[', ']'], rows, |writer, row| writer.value(extension_in(item), items, row));
    }

    fn map(&mut self, entries: &DeviceColumn, rows: Range<usize>) {
        let Layout::Struct(fields) = entries.layout() else {
            return self.text.push_str("<invalid>");
        };
        self.sequence(['{', '}'], rows, |writer, row| {
            for (index, (field, child)) in fields.iter().zip(entries.children()).enumerate() {
                writer.text.push_str(if index > 0 { ": " } else { "" });
                writer.value(extension_in(field), child, entries.offset() + row);
            }
        });
    }

    fn variant(
        &mut self,
        fields: &UnionFields,
        union: &DeviceColumn,
        at: usize,
        child_row: usize,
    ) -> Result<(), Unread> {
        let type_id = self.entry(union, 0, at, 1)?[0].cast_signed();
        let mut variants = fields.iter().zip(union.children());
        let ((_, field), child) =
            variants.find(|((id, _), _)| *id == type_id).ok_or(Unread::Invalid)?;
        self.value(extension_in(field), child, child_row);
        Ok(())
    }

    /// Writes items between brackets. It reads no more of them once the cell is full.
    fn sequence(
        &mut self,
        [open, close]: [char; 2],
        items: Range<usize>,
        mut write: impl FnMut(&mut Self, usize),
    ) {
        self.text.push(open);
        for item in items.clone() {
            if self.text.width() > MAX_CELL_WIDTH {
                break;
            }
            self.text.push_str(if item > items.start { ", " } else { "" });
            write(self, item);
        }
        self.text.push(close);
    }
}

fn unsigned(bytes: &[u8]) -> usize {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

/// Reads a signed integer of any width, which must not be negative.
fn index_from(bytes: &[u8]) -> Result<usize, Unread> {
    let is_negative = bytes.last().is_some_and(|byte| byte.cast_signed() < 0);
    if is_negative { Err(Unread::Invalid) } else { Ok(unsigned(bytes)) }
}
