//! Uploads whose caller goes on before they land.

use arrow_schema::DataType;
use pinframe::Error;
use pinframe::testing::{Fault, Strict};

use crate::support::oracle::assert_same_batch;
use crate::support::rig::{miniature, standard};
use crate::support::samples::{assert_clean_in_the_end, batch_of, every_layout, integers};
use crate::support::seeds::first_seed;
use crate::support::{KIB, MIB};
use crate::with_device;

#[test]
fn a_pinned_batch_is_handed_out_while_none_of_it_has_landed() {
    with_device(standard(), |device, strict| {
        let source = batch_of((0..24).map(|seed| integers(seed, 3 * MIB)));
        let pinned = device.download(&device.upload(&source).unwrap()).unwrap();
        let held = strict.hold_copies();
        let resident = device.enqueue_upload(&pinned).unwrap();
        drop(pinned);
        let floats = device.cast_lossy(&resident, &DataType::Float32).unwrap();
        assert_eq!(device.statistics().uploads.in_flight, 1);
        drop((held, floats));
        assert!(device.download(&resident).unwrap() == source);
    });
}

#[test]
fn every_use_comes_after_the_copies_however_late_they_are() {
    let strict = Strict::with_delays(first_seed());
    let device = miniature().strict(&strict).build().unwrap();
    for rows in [0, 1, 90] {
        let ordinary = every_layout(1, rows);
        let pinned = device.download(&device.upload(&ordinary).unwrap()).unwrap();
        for source in [ordinary, pinned] {
            drop(device.enqueue_upload(&source).unwrap());
            let resident = device.enqueue_upload(&source).unwrap();
            assert_same_batch(&device.download(&resident).unwrap(), &source);
            let joined =
                device.concat(&[device.enqueue_upload(&source).unwrap(), resident]).unwrap();
            assert_same_batch(&device.download(&joined.slice(0, rows).unwrap()).unwrap(), &source);
        }
    }
    drop(device);
    assert_clean_in_the_end(&strict);
}

#[test]
fn a_failure_at_each_call_is_an_error_or_changes_nothing() {
    let source = batch_of([integers(1, KIB), integers(2, KIB)]);
    with_device(miniature(), |device, strict| {
        for call in 0..90 {
            strict.fail_nth(call, Fault::Transient);
            match device.enqueue_upload(&source).and_then(|resident| device.download(&resident)) {
                Ok(back) => assert_same_batch(&back, &source),
                Err(error) => assert!(matches!(error, Error::Driver { .. }), "{error:?}"),
            }
            strict.clear_faults();
        }
        assert!(strict.faults_injected() > 20);
    });
}
