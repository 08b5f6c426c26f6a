//! Reading elements of any size, such as records. `rust_hdf5` does that only through its reader for
//! files that are still being written, which opens the file again and takes one thread at a time.

use std::num::NonZeroU32;

use parking_lot::Mutex;
use rust_hdf5::swmr::SwmrFileReader;
use rust_hdf5::{FileLocking, H5Dataset, Hdf5Error};

use super::chunks::{ChunkLayout, Hyperslab};
use crate::io::files::FileResult;
use crate::io::files::input::InputFile;
use crate::tuning::hdf5::MAX_RAW_READERS;

/// The readers of one file, which are opened as threads need them.
#[derive(Default)]
pub(in crate::io::files) struct RawReaders([Mutex<Option<SwmrFileReader>>; MAX_RAW_READERS]);

impl RawReaders {
    /// The dataset must have passed [`check_attributes`], and the slab's chunks [`check_chunks`].
    pub(super) fn read(
        &self,
        input: &InputFile,
        path: &str,
        slab: &Hyperslab,
    ) -> FileResult<Vec<u8>> {
        let wait = || self.0[rayon::current_thread_index().unwrap_or(0) % MAX_RAW_READERS].lock();
        let mut slot = self.0.iter().find_map(Mutex::try_lock).unwrap_or_else(wait);
        let reader = slot.take().map_or_else(|| open(input), Ok)?;
        Ok(slot.insert(reader).read_slice_raw(path, &slab.starts, &slab.counts)?)
    }
}

fn open(input: &InputFile) -> FileResult<SwmrFileReader> {
    let mut reader = SwmrFileReader::open_with_locking(input.path()?, FileLocking::Disabled)?;
    input.check_not_replaced()?;
    // By default it waits for a writer to mend a wrong checksum.
    reader.set_metadata_read_attempts(NonZeroU32::MIN);
    Ok(reader)
}

/// Checks the chunks that a hyperslab touches. A raw reader expects the file to grow, so it would
/// allocate any length that the index of the chunks claims. The ordinary reader checks those
/// lengths against the file's.
pub(super) fn check_chunks(
    dataset: &H5Dataset,
    chunks: &ChunkLayout,
    slab: &Hyperslab,
) -> FileResult<()> {
    let touched = chunks.touched_by(slab);
    let mut position = vec![0; touched.len()];
    for mut index in 0..touched.iter().map(|range| range.end - range.start).product() {
        for (at, range) in position.iter_mut().zip(&touched).rev() {
            let len = range.end - range.start;
            (*at, index) = (range.start + index % len, index / len);
        }
        match dataset.read_chunk_raw_at(&position) {
            Ok(_) => {}
            Err(Hdf5Error::InvalidState(why)) if why.ends_with("has not been written") => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Checks the attributes that a raw reader will parse. It reads the attributes of a dataset and of
/// the groups above it, whose heaps have lengths too. The ordinary reader reports a damaged one
/// only if it is asked for the attributes.
pub(super) fn check_attributes(dataset: &H5Dataset) -> FileResult<()> {
    dataset.attr_names()?;
    let root = dataset.file().root_group();
    let path = dataset.name();
    root.attr_names()?;
    let groups = path.match_indices('/').filter_map(|(end, _)| root.group(&path[..end]).ok());
    for group in groups {
        group.attr_names()?;
    }
    Ok(())
}
