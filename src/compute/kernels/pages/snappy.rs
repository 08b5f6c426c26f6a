//! Snappy.

use std::ffi::CStr;

use super::PARQUET;
use super::reading::PageCursor;
use crate::compute::kernels::raise;
use crate::driver::{AnyBytes, Kernel, Memory, Module};

/// A page in the sent bytes, and its place in scratch space. Its first `plain_len` bytes are levels that
/// are not compressed.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SnappyPage {
    pub(crate) from: u64,
    pub(crate) to: u64,
    pub(crate) from_len: u32,
    pub(crate) to_len: u32,
    pub(crate) plain_len: u32,
    pub(crate) unused: u32,
}

// SAFETY: its fields are integers with no gaps between them.
unsafe impl AnyBytes for SnappyPage {}

/// Decompresses pages, and refuses any that does not come to its length.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct DecompressPages {
    pub(crate) pages: u64,
    pub(crate) count: u64,
    pub(crate) sent: u64,
    pub(crate) scratch: u64,
    pub(crate) fault: u64,
}

impl Kernel for DecompressPages {
    const MODULE: &Module = &PARQUET;
    const NAME: &CStr = c"decompress_pages";

    fn blocks(&self) -> u64 {
        self.count
    }

    fn twin(&self, memory: &Memory) {
        for index in 0..self.count {
            let page: SnappyPage = memory.get(self.pages, index);
            let from = memory.read(self.sent + page.from, page.from_len.into());
            let (plain, compressed) = from.split_at(page.plain_len as usize);
            match decompress(compressed, (page.to_len - page.plain_len) as usize) {
                Some(rest) => memory.write(self.scratch + page.to, &[plain, &rest].concat()),
                None => raise(memory, self.fault, 1),
            }
        }
    }
}

fn decompress(compressed: &[u8], len: usize) -> Option<Vec<u8>> {
    let mut from = PageCursor::new(compressed);
    if from.varint()? != len as u64 || from.position > 5 {
        return None;
    }
    let mut out = Vec::new();
    while !from.rest().is_empty() && out.len() <= len {
        append_element(&mut from, &mut out)?;
    }
    (out.len() == len).then_some(out)
}

/// Decompresses the start of a stream, which may be cut off. It stops at about `wanted` bytes, or at the
/// first that it cannot tell.
#[cfg_attr(not(feature = "parquet"), expect(dead_code))]
pub(crate) fn snappy_start(compressed: &[u8], wanted: usize) -> Vec<u8> {
    let mut from = PageCursor::new(compressed);
    let mut out = Vec::new();
    if from.varint().is_some() {
        while out.len() < wanted && append_element(&mut from, &mut out).is_some() {}
    }
    out
}

/// A literal that is cut off fails, after its bytes have been appended.
fn append_element(from: &mut PageCursor<'_>, out: &mut Vec<u8>) -> Option<()> {
    let tag = from.number(1)?;
    let code = tag >> 2;
    let (len, offset) = match tag & 3 {
        0 => {
            let len = 1 + if code < 60 { code } else { from.number(code as usize - 59)? } as usize;
            out.extend_from_slice(&from.rest()[..len.min(from.rest().len())]);
            return from.take(len).map(drop);
        }
        1 => ((code & 7) + 4, code >> 3 << 8 | from.number(1)?),
        2 => (code + 1, from.number(2)?),
        _ => (code + 1, from.number(4)?),
    };
    let start = out.len().checked_sub(offset as usize).filter(|_| offset > 0)?;
    // A copy may overlap its own output.
    for index in start..start + len as usize {
        out.push(out[index]);
    }
    Some(())
}
