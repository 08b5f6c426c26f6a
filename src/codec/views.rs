//! Packing string and binary views.
//!
//! A view's *head* is its length and first four bytes. Its *tail* is the rest of a short string, or
//! the place of a long one. That place is first made relative to the end of the long string before
//! it, which leaves zero where strings follow each other, and makes repeats of one string equal.

use std::hint::select_unpredictable;
use std::mem;

use arrow_data::MAX_INLINE_VIEW_LEN;

use super::words::Word;
use super::{BLOCK, BURST, Block, Burst, Codec, Header, PagePrefetcher, Sink};
use crate::tuning::{MAX_COMPARED_VIEWS, VIEW_HASH_BITS};

const VIEW: usize = 16;
const ROWS: usize = BLOCK / VIEW;
const ROWS_PER_BURST: usize = BURST / VIEW;

/// A dictionary has at most this many entries. They are in the order of their first rows, and are
/// followed by the codes unless there is only one.
const ENTRIES: usize = 64;

/// The text codec stores each row's length, then each row's first four bytes, and then the tails
/// that are not zero. This bit of a length says that the row has such a tail.
const HAS_TAIL: u64 = 1 << 15;
const PREFIXES: usize = 2 * ROWS;
const TAILS: usize = PREFIXES + 4 * ROWS;

#[derive(Clone, Copy, Default)]
struct View {
    head: u64,
    tail: u64,
}

impl View {
    #[inline(always)]
    fn load(views: &[u8], row: usize) -> Self {
        let word = |index| i64::load(views, index).widen();
        Self { head: word(2 * row), tail: word(2 * row + 1) }
    }

    #[inline(always)]
    fn store(self, views: &mut [u8], row: usize) {
        i64::narrow(self.head).store(views, 2 * row);
        i64::narrow(self.tail).store(views, 2 * row + 1);
    }

    #[inline(always)]
    fn is_long(self) -> bool {
        self.head as u32 > MAX_INLINE_VIEW_LEN
    }

    /// Undoes the relative form. `end` is where the last long string ended.
    #[inline(always)]
    fn absolute(self, end: &mut u64) -> Self {
        let tail = self.tail.wrapping_add(select_unpredictable(self.is_long(), *end, 0));
        *end = end.wrapping_add(select_unpredictable(self.is_long(), self.step(), 0));
        Self { tail, ..self }
    }

    /// Returns where a long string ends, or how far a relative one moves the end. The offset is the
    /// tail's upper half.
    #[inline(always)]
    fn step(self) -> u64 {
        self.tail.wrapping_add(self.head << 32)
    }

    #[inline(always)]
    fn hash(self) -> usize {
        let mixed = (self.head ^ self.tail.rotate_left(7)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (mixed >> (64 - VIEW_HASH_BITS)) as usize
    }

    #[inline(always)]
    fn equals(self, other: Self) -> bool {
        (self.head ^ other.head) | (self.tail ^ other.tail) == 0
    }
}

/// A burst's relative views, with their halves apart so that they can be compared as vectors.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Rows {
    heads: [u64; ROWS_PER_BURST],
    tails: [u64; ROWS_PER_BURST],
}

impl Rows {
    /// Loads views in their relative form. `end` is where the last long string ended.
    #[inline(always)]
    fn relative(burst: &Burst, end: &mut u64) -> Self {
        let mut rows = Self { heads: [0; _], tails: [0; _] };
        let mut has_long = false;
        for row in 0..ROWS_PER_BURST {
            let view = View::load(burst, row);
            (rows.heads[row], rows.tails[row]) = (view.head, view.tail);
            has_long |= view.is_long();
        }
        if has_long {
            for row in 0..ROWS_PER_BURST {
                let view = View::load(burst, row);
                let before =
                    mem::replace(end, select_unpredictable(view.is_long(), view.step(), *end));
                rows.tails[row] =
                    select_unpredictable(view.is_long(), view.tail.wrapping_sub(before), view.tail);
            }
        }
        rows
    }
}

struct Dictionary {
    entries: [View; ENTRIES],
    count: usize,
    /// A hash table of the entries' codes, with linear probing.
    table: [u8; 1 << VIEW_HASH_BITS],
}

impl Dictionary {
    const NO_CODE: u8 = ENTRIES as u8;

    /// Finds the rows' codes by comparing them with every entry. Returns false if there are too
    /// many entries for that, or a row is not among them.
    #[inline(always)]
    fn compare(&self, rows: &Rows, codes: &mut [u8; ROWS_PER_BURST]) -> bool {
        if self.count > MAX_COMPARED_VIEWS {
            return false;
        }
        let mut found = [u64::from(Self::NO_CODE); ROWS_PER_BURST];
        let mut all = 0;
        for (code, entry) in (0..).zip(&self.entries[..self.count]) {
            for (row, found) in found.iter_mut().enumerate() {
                let is_it = entry.equals(View { head: rows.heads[row], tail: rows.tails[row] });
                *found = if is_it { code } else { *found };
            }
        }
        for (code, found) in codes.iter_mut().zip(found) {
            *code = found as u8;
            all |= *code;
        }
        all < Self::NO_CODE
    }

    /// Finds or adds a view, or returns `None` if it is new and the dictionary is full.
    #[inline(always)]
    fn code_of(&mut self, view: View) -> Option<u8> {
        let mut place = view.hash();
        while let Some(entry) = self.entries.get(usize::from(self.table[place])) {
            if entry.equals(view) {
                return Some(self.table[place]);
            }
            place = (place + 1) % self.table.len();
        }
        *self.entries.get_mut(self.count)? = view;
        self.table[place] = self.count as u8;
        self.count += 1;
        Some(self.table[place])
    }
}

#[inline(always)]
pub(super) fn pack(
    block: &Block,
    payload: &mut Block,
    prefetcher: &mut PagePrefetcher,
) -> Option<Header> {
    match pack_dictionary(block, payload, prefetcher) {
        None => pack_text(block, payload, prefetcher),
        packed => packed,
    }
}

#[inline(always)]
fn pack_dictionary(
    block: &Block,
    payload: &mut Block,
    prefetcher: &mut PagePrefetcher,
) -> Option<Header> {
    let mut dictionary =
        Dictionary { entries: [View::default(); _], count: 0, table: [Dictionary::NO_CODE; _] };
    let mut codes = [0; ROWS];
    let mut end = 0;
    for (burst, codes) in block.as_chunks().0.iter().zip(codes.as_chunks_mut().0) {
        prefetcher.step();
        let rows = Rows::relative(burst, &mut end);
        if !dictionary.compare(&rows, codes) {
            for (row, code) in codes.iter_mut().enumerate() {
                *code =
                    dictionary.code_of(View { head: rows.heads[row], tail: rows.tails[row] })?;
            }
        }
    }
    let count = dictionary.count;
    for (code, entry) in dictionary.entries[..count].iter().enumerate() {
        entry.store(payload, code);
    }
    let start = count * VIEW;
    let len = if count > 1 { ROWS } else { 0 };
    payload[start..][..len].copy_from_slice(&codes[..len]);
    Some(Header { extra: count as u64, ..Header::padding(Codec::Dictionary, payload, start + len) })
}

#[inline(always)]
fn pack_text(
    block: &Block,
    payload: &mut Block,
    prefetcher: &mut PagePrefetcher,
) -> Option<Header> {
    let mut end = 0;
    let mut kept = 0;
    let mut all_heads = 0;
    for (index, burst) in block.as_chunks().0.iter().enumerate() {
        prefetcher.step();
        let Rows { heads, tails } = Rows::relative(burst, &mut end);
        let mut has_tail = 0_u32;
        for row in 0..ROWS_PER_BURST {
            let head = heads[row];
            let at = index * ROWS_PER_BURST + row;
            i16::narrow(head | (u64::from(tails[row] != 0) * HAS_TAIL)).store(payload, at);
            i32::narrow(head >> 32).store(&mut payload[PREFIXES..], at);
            has_tail |= u32::from(tails[row] != 0) << row;
            all_heads |= head;
        }
        while has_tail != 0 {
            i64::narrow(tails[has_tail.trailing_zeros() as usize])
                .store(&mut payload[TAILS..], kept);
            has_tail &= has_tail - 1;
            kept += 1;
        }
    }
    let lengths_fit = u64::from(all_heads as u32) < HAS_TAIL;
    lengths_fit.then(|| Header::padding(Codec::Text, payload, TAILS + 8 * kept))
}

#[inline(always)]
pub(super) fn unpack(header: &Header, payload: &Block, sink: &mut impl Sink) {
    let count = header.extra as usize;
    let codes = if count > 1 { &payload[count * VIEW..][..ROWS] } else { &[0; ROWS] };
    let entry = |code: u8| View::load(payload, usize::from(code));
    match header.codec {
        Codec::Text => {
            let mut tails = 0;
            put_rows::<true>(sink, |row| {
                let length = i16::load(payload, row).widen();
                let prefix = i32::load(&payload[PREFIXES..], row).widen();
                let tail = i64::load(&payload[TAILS..], tails % ROWS).widen();
                tails += (length / HAS_TAIL) as usize;
                let tail = select_unpredictable(length >= HAS_TAIL, tail, 0);
                View { head: prefix << 32 | (length % HAS_TAIL), tail }
            });
        }
        _ if (0..count as u8).any(|code| entry(code).is_long()) => {
            put_rows::<true>(sink, |row| entry(codes[row]));
        }
        _ => put_rows::<false>(sink, |row| entry(codes[row])),
    }
}

#[inline(always)]
fn put_rows<const HAS_LONG: bool>(sink: &mut impl Sink, mut relative: impl FnMut(usize) -> View) {
    let mut burst = [0; BURST];
    let mut end = 0;
    for first in (0..ROWS).step_by(ROWS_PER_BURST) {
        for row in 0..ROWS_PER_BURST {
            let view = relative(first + row);
            if HAS_LONG { view.absolute(&mut end) } else { view }.store(&mut burst, row);
        }
        sink.put(&burst);
    }
}
