//! A load's reports of its progress.

use std::ops::ControlFlow;
use std::sync::mpsc;

use pinframe::{Decoder, Error, LoadOptions, Loader};

use crate::files::{file, in_each_format, parts};
use crate::support::MIB;
use crate::support::oracle::assert_same_batch;
use crate::support::rig::standard;
use crate::support::samples::{batch_of, integers};
use crate::with_device;

#[test]
fn each_format_reports_in_steps_and_stops_when_it_is_told_to() {
    let whole = batch_of([integers(0, MIB)]);
    let rows = whole.num_rows();
    for bytes in in_each_format(&parts(&whole, rows / 8)) {
        let path = file(&bytes);
        let open = || Loader::file(&path).open().unwrap();
        with_device(standard(), |device, _| {
            for decoder in [Decoder::Host, Decoder::Device] {
                let (sender, reports) = mpsc::channel();
                let options = LoadOptions::new().decoder(decoder).batch_bytes(MIB / 8);
                let noting = options.clone().progress(move |rows, total| {
                    sender.send((rows, total)).unwrap();
                    ControlFlow::Continue(())
                });
                let loaded = device.load(open(), &noting).unwrap();
                assert_same_batch(&device.download(&loaded).unwrap(), &whole);
                let reports: Vec<_> = reports.try_iter().collect();
                assert!(reports.len() > 4 && reports.is_sorted_by(|a, b| a.0 < b.0), "{reports:?}");
                assert_eq!((reports[0].0, reports[reports.len() - 1].0), (0, rows));
                assert!(reports.iter().all(|(_, total)| *total == open().num_rows()));

                let stopping = options.progress(|rows, _| match rows {
                    0 => ControlFlow::Continue(()),
                    _ => ControlFlow::Break(()),
                });
                assert!(matches!(device.load(open(), &stopping), Err(Error::Cancelled { .. })));
                let mut batches = device.load_batches(open(), &stopping).unwrap();
                assert!(matches!(batches.next(), Some(Err(Error::Cancelled { .. }))));
                assert!(batches.next().is_none());
            }
        });
    }
}

#[test]
fn a_load_that_barely_fits_still_does_with_reports() {
    let whole = batch_of([integers(0, 6 * MIB)]);
    let [bytes, ..] = in_each_format(&[whole]);
    let path = file(&bytes);
    with_device(standard().device_budget(8 * MIB), |device, _| {
        let options = LoadOptions::new().progress(|_, _| ControlFlow::Continue(()));
        let loaded = device.load(Loader::file(&path).open().unwrap(), &options).unwrap();
        assert_eq!(loaded.bytes(), 6 * MIB);
    });
}
