//! Several devices: two on the one under test, and the host device beside it.

use pinframe::testing::{Call, Fault, Strict};
use pinframe::{Device, DeviceSelector, DeviceTable, Error};

use crate::support::arrays::{self, row_count, window};
use crate::support::oracle::{assert_same_batch, assert_same_batches};
use crate::support::rig::standard;
use crate::support::samples::{batch_of, every_layout, integers};
use crate::support::seeds::for_each_seed;
use crate::support::{KIB, MIB, schemas};
use crate::{assert_refused, with_device};

/// By peer copies, and then through the host.
fn by_both_routes(test: impl Fn(&Device, &Device, &Strict)) {
    for is_reachable in [true, false] {
        with_device(standard(), |source, _| {
            with_device(standard(), |target, strict| {
                if !is_reachable {
                    strict.fail_every(Call::ReachPeer, Fault::Transient);
                }
                test(source, target, strict);
                assert_eq!(strict.count(Call::CopyFromPeer) > 0, is_reachable);
                assert_eq!(strict.count(Call::CopyToDevice) > 0, !is_reachable);
            });
        });
    }
}

#[test]
fn the_list_has_the_gpu_under_test() {
    let (listed, device) = (Device::list().unwrap(), standard().build().unwrap());
    assert!(listed.iter().zip(0..).all(|(gpu, at)| gpu.selector() == DeviceSelector::Cuda(at)));
    let is_it = |gpu: &pinframe::DeviceInfo| gpu.pci_bus_id() == device.info().pci_bus_id();
    assert_eq!(listed.iter().any(is_it), device.info().is_gpu());
}

#[test]
fn random_slices_arrive_whole_and_belong_to_their_new_device() {
    by_both_routes(|source, target, _| {
        for_each_seed(80, |random| {
            let (schema, rows) = (schemas::schema(random, 200), row_count(random, 200));
            let (batch, (start, len)) =
                (arrays::batch(random, &schema, rows), window(random, rows));
            let slice = source.upload(&batch).unwrap().slice(start, len).unwrap();
            let copy = source.copy_to(&slice, target).unwrap();
            assert_same_batch(&target.download(&copy).unwrap(), &batch.slice(start, len));
            if !schema.fields().is_empty() {
                assert!(matches!(source.download(&copy), Err(Error::WrongDevice { .. })));
                assert!(matches!(target.copy_to(&slice, source), Err(Error::WrongDevice { .. })));
            }
        });
    });
}

#[test]
fn a_slice_takes_only_its_rows_and_shared_buffers_travel_once() {
    by_both_routes(|source, target, _| {
        let whole = source.upload(&batch_of([integers(1, 8 * MIB)])).unwrap();
        let slice = whole.slice(100_003, 1000).unwrap();
        let table = DeviceTable::try_new(slice.schema().clone(), vec![slice; 3]).unwrap();
        let _copy = source.copy_to(&table, target).unwrap();
        assert_eq!(target.statistics().device.used, 8 * KIB);
    });
}

#[test]
fn a_batch_goes_to_the_host_device_and_back() {
    with_device(standard(), |device, _| {
        let (host, source) = (Device::host().unwrap(), every_layout(1, 100));
        let there = device.copy_to(&device.upload(&source).unwrap(), &host).unwrap();
        assert_same_batch(&host.download(&there).unwrap(), &source);
        assert_same_batch(
            &device.download(&host.copy_to(&there, device).unwrap()).unwrap(),
            &source,
        );
    });
}

#[test]
fn a_target_that_is_short_or_fails_keeps_nothing() {
    let batch = batch_of([integers(1, 2 * MIB), integers(2, 2 * MIB)]);
    with_device(standard(), |source, _| {
        let resident = source.upload(&batch).unwrap();
        with_device(standard().device_budget(3 * MIB), |target, _| {
            assert!(matches!(source.copy_to(&resident, target), Err(Error::OutOfMemory { .. })));
        });
        with_device(standard(), |target, strict| {
            for call in 0..16 {
                strict.fail_nth(call, Fault::Transient);
                let copy = source.copy_to(&resident, target);
                strict.clear_faults();
                match copy {
                    Ok(copy) => assert!(target.download(&copy).unwrap() == batch),
                    Err(error) => assert!(matches!(error, Error::Driver { .. }), "{error:?}"),
                }
            }
        });
    });
}

#[test]
fn a_table_is_spread_in_order_and_evenly_by_bytes() {
    let sources =
        [6, 1, 1, 2, 2, 0, 3, 3].map(|size| batch_of([integers(size, size as usize * KIB)]));
    with_device(standard(), |home, _| {
        let devices = [standard().build().unwrap(), home.clone(), Device::host().unwrap()];
        let table = home.upload(&sources).unwrap();
        let shares = home.spread(&table, &devices).unwrap();
        assert_eq!(shares.iter().map(DeviceTable::bytes).collect::<Vec<_>>(), [6 * KIB; 3]);
        let back =
            devices.iter().zip(&shares).flat_map(|(device, share)| device.download(share).unwrap());
        assert_same_batches(&back.collect::<Vec<_>>(), &sources);
        let address = |table: &DeviceTable, at: usize| {
            table.batches()[at].columns()[0].buffers()[0].address()
        };
        assert_eq!(address(&shares[1], 0), address(&table, 1));

        let few = home.spread(&table.slice(0, 1).unwrap(), &devices).unwrap();
        assert_eq!(few.iter().map(DeviceTable::num_rows).sum::<usize>(), 1);
        assert_refused(home.spread(&table, &[]), "no device");
        assert!(matches!(devices[0].spread(&table, &devices[..1]), Err(Error::WrongDevice { .. })));
    });
}
