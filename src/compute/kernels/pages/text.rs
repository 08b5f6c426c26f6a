//! Pages of text or bytes.

use std::ffi::CStr;

use arrow_array::builder::make_view;
use arrow_data::MAX_INLINE_VIEW_LEN;

use super::reading::OpenPage;
use super::unpacking::check_text;
use super::{PARQUET, PageEncoding, PageInfo, PageRange};
use crate::driver::{Kernel, Memory, Module};

/// Measures or decodes unpacked pages, to offsets or to views. The payload gets each wanted string, unless
/// its view holds it. Views of a dictionary's entries point into one copy of the dictionary's page instead.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct DecodeText(pub(crate) PageRange);

impl Kernel for DecodeText {
    const MODULE: &Module = &PARQUET;
    const NAME: &CStr = c"decode_text";

    fn blocks(&self) -> u64 {
        self.0.count
    }

    fn twin(&self, memory: &Memory) {
        self.0.for_each_page(memory, |open| {
            if open.page.is_dictionary == 0 {
                return decode_rows(open);
            }
            if open.column.width > 0 {
                share_dictionary(&open);
            }
            Some(())
        });
    }
}

/// The strings of a page, as `UnpackPages` has left them.
struct PageStrings<'a> {
    memory: &'a Memory,
    page: PageInfo,
    bytes: u64,
    count: u32,
    starts: u64,
}

impl<'a> PageStrings<'a> {
    fn of(open: &OpenPage<'a>, page: PageInfo) -> Self {
        let (count, starts) = open.range.unpacked(open.memory, &page);
        Self { memory: open.memory, page, bytes: open.range.address_of(&page), count, starts }
    }

    fn start(&self, index: u32) -> u32 {
        self.memory.get(self.starts, index.into())
    }

    fn prefix(&self, index: u32) -> u32 {
        let has_prefixes = self.page.encoding == PageEncoding::PREFIXES;
        if has_prefixes { self.start(self.page.values + 1 + index) } else { 0 }
    }

    fn len(&self, index: u32) -> u32 {
        let gap = if self.page.encoding == PageEncoding::PLAIN { 4 } else { 0 };
        self.start(index + 1) - self.start(index) - gap + self.prefix(index)
    }

    fn text(&self, mut index: u32) -> Vec<u8> {
        let mut end = self.len(index);
        let mut text = vec![0; end as usize];
        loop {
            let prefix = self.prefix(index);
            let own =
                self.memory.read(self.bytes + u64::from(self.start(index)), (end - prefix).into());
            text[prefix as usize..end as usize].copy_from_slice(&own);
            if prefix == 0 {
                return text;
            }
            (index, end) = (self.start(2 * self.page.values + 1 + index), prefix);
        }
    }
}

fn share_dictionary(open: &OpenPage<'_>) {
    let OpenPage { memory, range, index, page, .. } = *open;
    let entries = PageStrings::of(open, page);
    if (0..entries.count).all(|entry| entries.len(entry) <= MAX_INLINE_VIEW_LEN) {
        return;
    }
    if range.is_measuring() {
        open.add(range.sizes, index, page.len.into());
    } else {
        let to = open.column.payload + memory.get::<u64>(range.starts, index);
        memory.copy(entries.bytes, to, page.len.into());
    }
}

fn decode_rows(mut open: OpenPage<'_>) -> Option<()> {
    let OpenPage { memory, range, column, .. } = open;
    let has_views = column.width > 0;
    let shares_entries = has_views && open.has_keys();
    let strings =
        PageStrings::of(&open, if open.has_keys() { open.dictionary() } else { open.page });
    let owner = if shares_entries { open.chunk.dictionary.into() } else { open.index };
    let mut next_byte = if range.is_measuring() { 0 } else { memory.get(range.starts, owner) };

    open.for_each_row(|open, row, index| {
        if index.is_some_and(|index| index >= strings.count) {
            return None;
        }
        let len = index.map_or(0, |index| strings.len(index));
        let is_copied = !shares_entries && (!has_views || len > MAX_INLINE_VIEW_LEN);
        let size = if is_copied { u64::from(len) } else { 0 };
        if range.is_measuring() {
            open.add(range.sizes, open.index, size);
            return Some(());
        }
        let text = index.map(|index| strings.text(index)).unwrap_or_default();
        if strings.page.encoding == PageEncoding::PREFIXES {
            check_text(open, &text)?;
        }
        memory.write(column.payload + next_byte, &text[..size as usize]);
        if has_views {
            let within = index.filter(|_| shares_entries).map_or(0, |index| strings.start(index));
            let view = make_view(&text, column.payload_index as u32, next_byte as u32 + within);
            memory.set(column.values, row, view);
        } else {
            open.set_offset(row, next_byte);
        }
        next_byte += size;
        Some(())
    })
}
