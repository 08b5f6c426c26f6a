//! The encodings that can be read only in order.

use std::ffi::CStr;

use super::deltas::read_deltas;
use super::reading::OpenPage;
use super::{PARQUET, PageEncoding, PageRange};
use crate::compute::kernels::{Integers, NONE};
use crate::driver::{Kernel, Memory, Module};

/// Leaves in scratch space the number of a page's values, in a word of its own, and then arrays.
///
/// Deltas become plain numbers. Strings get an array of their starts in the page, with one more after the
/// last, and are checked as UTF-8. Those with prefixes are not checked yet, and get two more arrays: each
/// prefix's length, and its *parent*, which is the last string before it with a shorter prefix. Each array has
/// room for all the page's places.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct UnpackPages(pub(crate) PageRange);

impl UnpackPages {
    /// Returns the scratch space that a page of text or of deltas takes.
    pub(crate) fn scratch_len(encoding: PageEncoding, places: usize, width: usize) -> usize {
        8 + match encoding {
            PageEncoding::DELTAS => places * width,
            PageEncoding::PREFIXES => 4 * (3 * places + 1),
            _ => 4 * (places + 1),
        }
    }
}

impl Kernel for UnpackPages {
    const MODULE: &Module = &PARQUET;
    const NAME: &CStr = c"unpack_pages";

    fn blocks(&self) -> u64 {
        self.0.count
    }

    fn twin(&self, memory: &Memory) {
        self.0.for_each_page(memory, |mut open| {
            if open.page.unpacked == NONE {
                return Some(());
            }
            let header = self.0.scratch + open.page.unpacked;
            let count = match open.page.encoding {
                // A page of nulls may have no bytes of values.
                _ if open.values.rest().is_empty() => 0,
                PageEncoding::DELTAS => unpack_numbers(&mut open, header + 8)?,
                PageEncoding::PLAIN => unpack_plain_strings(&mut open, header + 8)?,
                _ => unpack_joined_strings(&mut open, header + 8)?,
            };
            memory.set(header, 0, count);
            (open.page.is_dictionary == 0 || count == open.page.values).then_some(())
        });
    }
}

fn unpack_numbers(open: &mut OpenPage<'_>, to: u64) -> Option<u32> {
    let width = open.chunk.format.width as usize;
    let numbers = read_deltas(&mut open.values, open.page.values, width)?;
    for (index, &number) in (0..).zip(&numbers) {
        Integers::signed(to, width).set(open.memory, index, number);
    }
    Some(numbers.len() as u32)
}

fn unpack_plain_strings(open: &mut OpenPage<'_>, starts: u64) -> Option<u32> {
    let mut count = 0;
    loop {
        open.memory.set(starts, count.into(), open.values.position as u32 + 4);
        if count == open.page.values {
            return Some(count);
        }
        let len = open.values.number(4);
        let Some(text) = len.and_then(|len| open.values.take(len as usize)) else {
            return Some(count);
        };
        check_text(open, text)?;
        count += 1;
    }
}

fn unpack_joined_strings(open: &mut OpenPage<'_>, starts: u64) -> Option<u32> {
    let places = open.page.values;
    let has_prefixes = open.page.encoding == PageEncoding::PREFIXES;
    let mut read_lens = || {
        let lens = read_deltas(&mut open.values, places, 4)?;
        Some(lens.into_iter().map(|len| len as u32).collect::<Vec<_>>())
    };
    let prefixes = if has_prefixes { Some(read_lens()?) } else { None };
    let lens = read_lens()?;
    open.memory.set(starts, 0, open.values.position as u32);
    for (next, &len) in (1..).zip(&lens) {
        let text = open.values.take(len as usize)?;
        open.memory.set(starts, next, open.values.position as u32);
        if !has_prefixes {
            check_text(open, text)?;
        }
    }
    if let Some(prefixes) = prefixes {
        link_prefixes(open, &prefixes, &lens, starts + 4 * (u64::from(places) + 1))?;
    }
    Some(lens.len() as u32)
}

fn link_prefixes(open: &OpenPage<'_>, prefixes: &[u32], lens: &[u32], to: u64) -> Option<()> {
    let parents = to + 4 * u64::from(open.page.values);
    let mut ancestors = Vec::<u32>::new();
    let mut previous_len = 0;
    for (index, (&prefix, &len)) in (0..).zip(prefixes.iter().zip(lens)) {
        previous_len = Some(prefix).filter(|&prefix| prefix <= previous_len)? + len;
        while ancestors.pop_if(|&mut it| prefixes[it as usize] >= prefix).is_some() {}
        open.memory.set(to, index.into(), prefix);
        open.memory.set(parents, index.into(), ancestors.last().copied().unwrap_or_default());
        ancestors.push(index);
    }
    (prefixes.len() == lens.len()).then_some(())
}

pub(super) fn check_text(open: &OpenPage<'_>, text: &[u8]) -> Option<()> {
    (open.column.is_utf8 == 0 || str::from_utf8(text).is_ok()).then_some(())
}
