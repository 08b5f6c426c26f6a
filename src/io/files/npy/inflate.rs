//! The compressed entries of an archive, each of which can only be read from its start.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::{Arc, mpsc};

use flate2::CrcReader;
use flate2::bufread::DeflateDecoder;
use parking_lot::Mutex;
use rawzip::RangeReader;

use super::{problem_of, reader_of};
use crate::io::files::input::InputFile;
use crate::io::files::{FileResult, Problem};
use crate::tuning::npy::INFLATE_BUFFER_BYTES;

type EntryDecoder = DeflateDecoder<BufReader<RangeReader<Arc<InputFile>>>>;

/// One compressed entry of an archive.
#[derive(Clone)]
pub(super) struct Deflated {
    pub(super) input: Arc<InputFile>,
    /// The range of the compressed bytes in the archive.
    pub(super) bytes: Range<usize>,
    /// The length of the inflated bytes.
    pub(super) len: usize,
    /// The checksum of the inflated bytes.
    pub(super) crc: u32,
}

impl Deflated {
    pub(super) fn decoder(&self) -> EntryDecoder {
        let reader = reader_of(&self.input, &self.bytes);
        DeflateDecoder::new(BufReader::with_capacity(
            INFLATE_BUFFER_BYTES.min(self.bytes.len()),
            reader,
        ))
    }
}

/// Reads ranges of an entry in ascending order, and checks the entry once one reaches its end.
pub(super) struct Inflater {
    entry: Deflated,
    position: usize,
    /// A decoder is large, so there is none before the first read or after the last.
    decoder: Option<CrcReader<EntryDecoder>>,
}

impl Inflater {
    pub(super) fn new(entry: Deflated) -> Self {
        Self { entry, position: 0, decoder: None }
    }

    pub(super) fn read(&mut self, bytes: Range<usize>) -> FileResult<Vec<u8>> {
        let mut decoder = self.decoder.take().unwrap_or_else(|| {
            self.position = 0;
            CrcReader::new(self.entry.decoder())
        });
        let mut skipped = (&mut decoder).take((bytes.start - self.position) as u64);
        io::copy(&mut skipped, &mut io::sink()).map_err(problem_of)?;
        let mut out = vec![0; InputFile::check_size(bytes.len())?];
        decoder.read_exact(&mut out).map_err(problem_of)?;
        self.position = bytes.end;
        if bytes.end < self.entry.len {
            self.decoder = Some(decoder);
        } else if decoder.read(&mut [0]).map_err(problem_of)? > 0 {
            return Err(Problem::corrupt("an array is longer than the archive says"));
        } else if decoder.crc().sum() != self.entry.crc {
            return Err(Problem::corrupt("an array does not match its checksum"));
        }
        Ok(out)
    }
}

/// An [`Inflater`] for several threads. Ranges are requested in order, and may be awaited in any:
/// a thread that comes early inflates the earlier ranges too, and leaves them for their requests.
pub(super) struct SharedInflater {
    queue: mpsc::Sender<QueuedRange>,
    worker: Arc<Mutex<Worker>>,
}

type QueuedRange = (Range<usize>, mpsc::SyncSender<FileResult<Vec<u8>>>);

struct Worker {
    inflater: Inflater,
    queue: mpsc::Receiver<QueuedRange>,
}

pub(super) struct InflateRequest {
    answer: mpsc::Receiver<FileResult<Vec<u8>>>,
    worker: Arc<Mutex<Worker>>,
}

impl SharedInflater {
    pub(super) fn new(entry: Deflated) -> Self {
        let (sender, queue) = mpsc::channel();
        let worker = Worker { inflater: Inflater::new(entry), queue };
        Self { queue: sender, worker: Arc::new(Mutex::new(worker)) }
    }

    pub(super) fn request(&self, bytes: Range<usize>) -> InflateRequest {
        let (sender, answer) = mpsc::sync_channel(1);
        self.queue.send((bytes, sender)).expect("the stream holds its worker");
        InflateRequest { answer, worker: self.worker.clone() }
    }
}

impl InflateRequest {
    pub(super) fn bytes(self) -> FileResult<Vec<u8>> {
        let mut worker = self.worker.lock();
        loop {
            if let Ok(answer) = self.answer.try_recv() {
                return answer;
            }
            let (bytes, sender) = worker.queue.try_recv().expect("this request is in the queue");
            // Nobody waits for a request whose load was abandoned.
            let _ = sender.send(worker.inflater.read(bytes));
        }
    }
}
