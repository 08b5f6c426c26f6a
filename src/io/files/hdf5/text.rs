//! Strings of variable length, which lie in heaps. A dataset holds a reference to each.

use rust_hdf5::{H5Dataset, Hdf5Error};

use super::chunks::Hyperslab;
use crate::io::files::input::InputFile;
use crate::io::files::{FileResult, Problem};

/// A reference starts with its string's length, and the rest says where the string is.
const LENGTH_BYTES: usize = 4;

/// The text exists three times at once: in its heap, in a string and in the column.
const COPIES: usize = 3;

/// Refuses a slab whose strings would take too much memory. Any number of its references may lead
/// to one long string, and `rust_hdf5` ignores the lengths that they claim. So such a string is
/// measured.
pub(super) fn check_size(
    dataset: &H5Dataset,
    slab: &Hyperslab,
    references: &[u8],
) -> FileResult<()> {
    let references = references.chunks(dataset.element_size());
    let references = references.filter_map(<[u8]>::split_first_chunk::<LENGTH_BYTES>);
    let mut places: Vec<_> =
        references.enumerate().map(|(index, (len, place))| (place, index, len)).collect();
    places.sort_unstable();
    let mut bytes = 0_usize;
    for same in places.chunk_by(|a, b| a.0 == b.0) {
        let len = match same {
            [(_, _, claimed)] => u32::from_le_bytes(**claimed) as usize,
            _ => read(dataset, &element_of(slab, same[0].1))?.iter().map(String::len).sum(),
        };
        bytes =
            InputFile::check_size(bytes.saturating_add(len.saturating_mul(COPIES * same.len())))?;
    }
    Ok(())
}

pub(super) fn read(dataset: &H5Dataset, slab: &Hyperslab) -> FileResult<Vec<String>> {
    let strings = if slab.starts.is_empty() {
        dataset.read_strings()
    } else {
        dataset.read_strings_slice(&slab.starts, &slab.counts)
    };
    strings.map_err(|error| match error {
        // HDF5 itself does not hold text to the character set that its type declares.
        Hdf5Error::InvalidState(why) if why.contains(" declares ") => {
            Problem::Unsupported(format!("{} has text in another encoding ({why})", dataset.name()))
        }
        other => other.into(),
    })
}

/// Returns the hyperslab of one element of `slab`. Elements are counted in C order.
fn element_of(slab: &Hyperslab, index: usize) -> Hyperslab {
    let mut element = slab.clone();
    let mut index = index as u64;
    for (start, count) in element.starts.iter_mut().zip(&mut element.counts).rev() {
        (*start, index) = (*start + index % *count, index / *count);
        *count = 1;
    }
    element
}
