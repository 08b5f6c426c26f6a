//! Temporary storage for the compressed arrays of one archive that cannot be read in the order of
//! their bytes.

use std::collections::HashMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use tempfile::SpooledTempFile;

use super::inflate::{Deflated, Inflater};
use crate::error::{Error, Result};
use crate::io::chunk::ValueReader;
use crate::io::files::{FileResult, Problem};
use crate::system::MIB;
use crate::system::cut;
use crate::tuning::npy::MAX_SPOOL_MEMORY;

pub(in crate::io::files) struct Spool(Mutex<SpoolFile>);

struct SpoolFile {
    file: SpooledTempFile,
    /// Where each array's values start in the file, by where its entry starts in the archive.
    starts: HashMap<usize, u64>,
}

impl Default for Spool {
    fn default() -> Self {
        let file = SpooledTempFile::new(MAX_SPOOL_MEMORY);
        Self(Mutex::new(SpoolFile { file, starts: HashMap::new() }))
    }
}

impl Spool {
    /// Returns the values that follow an entry's header. The first call for an entry inflates them.
    pub(super) fn values_of(
        self: Arc<Self>,
        entry: &Deflated,
        header_len: usize,
        width: usize,
    ) -> FileResult<Arc<dyn ValueReader>> {
        let start = self.0.lock().start_of(entry, header_len)?;
        Ok(Arc::new(Spooled { spool: self, start, width }))
    }
}

impl SpoolFile {
    fn start_of(&mut self, entry: &Deflated, header_len: usize) -> FileResult<u64> {
        if let Some(&start) = self.starts.get(&entry.bytes.start) {
            return Ok(start);
        }
        let failed = |error| Problem::Named(no_room(error));
        let start = self.file.seek(SeekFrom::End(0)).map_err(failed)?;
        let mut inflater = Inflater::new(entry.clone());
        for bytes in cut(header_len..entry.len, MIB) {
            self.file.write_all(&inflater.read(bytes)?).map_err(failed)?;
        }
        self.starts.insert(entry.bytes.start, start);
        Ok(start)
    }
}

struct Spooled {
    spool: Arc<Spool>,
    start: u64,
    width: usize,
}

impl ValueReader for Spooled {
    fn read(&self, first: usize, out: &mut [u8]) -> Result<()> {
        let file = &mut self.spool.0.lock().file;
        file.seek(SeekFrom::Start(self.start + (first * self.width) as u64)).map_err(no_room)?;
        file.read_exact(out).map_err(no_room)
    }
}

fn no_room(error: io::Error) -> Error {
    let action = "keep an inflated array in a temporary file (TMPDIR names the folder)";
    Error::System { action, source: Arc::new(error) }
}
