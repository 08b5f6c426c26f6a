//! The same transfer by each of the four routes, and the copies that it makes.

use std::sync::{Arc, Mutex};

use arrow_array::RecordBatch;
use futures::FutureExt;
use pinframe::testing::{Call, Strict};
use pinframe::{Device, DeviceBuilder, DeviceTable, MemoryKind, Result, Traffic, Transfer};

use super::samples::{batch_of, integers, to_ordinary_memory};
use super::seeds::on_failure;
use super::watch::{eventually, on_device};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Route {
    StagedUpload,
    DirectUpload,
    StagedDownload,
    DirectDownload,
}

impl Route {
    pub(crate) const ALL: [Self; 4] =
        [Self::StagedUpload, Self::DirectUpload, Self::StagedDownload, Self::DirectDownload];

    pub(crate) fn is_upload(self) -> bool {
        matches!(self, Self::StagedUpload | Self::DirectUpload)
    }

    pub(crate) fn traffic(self, device: &Device) -> Traffic {
        let statistics = device.statistics();
        if self.is_upload() { statistics.uploads } else { statistics.downloads }
    }

    /// Blocks until the sender has this many bytes, which with copies held it cannot finish.
    #[track_caller]
    pub(crate) fn await_queued(self, device: &Device, bytes: usize) {
        let what = format!("{bytes} bytes are queued");
        eventually(&what, || self.traffic(device).queued_bytes >= bytes);
    }

    /// A cancellation is counted a moment after its transfer has ended.
    #[track_caller]
    pub(crate) fn await_cancellations(self, device: &Device, count: u64) {
        let what = format!("{count} cancellations are counted");
        eventually(&what, || self.traffic(device).cancellations == count);
    }

    /// A random column, ready to take this route.
    pub(crate) fn load(self, device: &Device, seed: u64, bytes: usize) -> Load {
        self.load_batches(device, vec![batch_of([integers(seed, bytes)])])
    }

    pub(crate) fn load_batches(self, device: &Device, expected: Vec<RecordBatch>) -> Load {
        let upload = || device.upload(&expected).unwrap();
        let start = match self {
            Self::StagedUpload => Start::Host(expected.clone()),
            Self::DirectUpload => {
                let resident = upload();
                device.reserve(MemoryKind::Pinned, 2 * resident.bytes()).unwrap();
                Start::Host(device.download(&resident).unwrap())
            }
            _ => Start::Device(upload()),
        };
        Load { route: self, start, expected }
    }
}

pub(crate) fn on_each_route(
    routes: &[Route],
    builder: DeviceBuilder,
    test: fn(Route, &Device, &Strict),
) {
    for &route in routes {
        let _note = on_failure(format!("{route:?}"));
        on_device(builder.clone(), move |device, strict| test(route, device, strict));
    }
}

pub(crate) struct Load {
    route: Route,
    start: Start,
    expected: Vec<RecordBatch>,
}

enum Start {
    Host(Vec<RecordBatch>),
    Device(DeviceTable),
}

pub(crate) enum Trip {
    Up(Transfer<DeviceTable>),
    Down(Transfer<Vec<RecordBatch>>),
}

impl Load {
    pub(crate) fn send(&self, device: &Device) -> Trip {
        match &self.start {
            Start::Host(batches) => Trip::Up(device.upload_async(batches)),
            Start::Device(table) if self.route == Route::StagedDownload => {
                Trip::Down(device.download_with_async(table, &to_ordinary_memory()))
            }
            Start::Device(table) => Trip::Down(device.download_async(table)),
        }
    }

    #[track_caller]
    pub(crate) fn assert_arrives(&self, device: &Device, trip: Trip) {
        assert!(trip.finish(device).unwrap() == self.expected, "wrong bytes");
    }
}

impl Trip {
    /// Polls it once.
    pub(crate) fn is_pending(&mut self) -> bool {
        match self {
            Self::Up(transfer) => transfer.now_or_never().is_none(),
            Self::Down(transfer) => transfer.now_or_never().is_none(),
        }
    }

    /// Waits, and fetches what an upload left on the device.
    pub(crate) fn finish(self, device: &Device) -> Result<Vec<RecordBatch>> {
        match self {
            Self::Up(transfer) => device.download_with(&transfer.wait()?, &to_ordinary_memory()),
            Self::Down(transfer) => transfer.wait(),
        }
    }
}

/// The lengths of one direction's copies from now on, in the order queued.
pub(crate) struct Copies(Arc<Mutex<Vec<usize>>>);

impl Copies {
    pub(crate) fn record(strict: &Strict, route: Route) -> Self {
        let wanted = if route.is_upload() { Call::CopyToDevice } else { Call::CopyToHost };
        let lens = Arc::new(Mutex::new(Vec::new()));
        let log = lens.clone();
        strict
            .on_copy(move |call, len| log.lock().unwrap().extend((call == wanted).then_some(len)));
        Self(lens)
    }

    pub(crate) fn lens(&self) -> Vec<usize> {
        self.0.lock().unwrap().clone()
    }

    /// The places of the copies of `len` bytes.
    pub(crate) fn places_of(&self, len: usize) -> Vec<usize> {
        let lens = self.lens();
        (0..lens.len()).filter(|&place| lens[place] == len).collect()
    }

    #[track_caller]
    pub(crate) fn await_first(&self) {
        eventually("a copy is queued", || !self.lens().is_empty());
    }
}
