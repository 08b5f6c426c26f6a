//! Streams keep their order, their bounds and the place of their errors.

use std::cell::Cell;
use std::io;
use std::sync::Arc;

use arrow_array::{
    ArrayRef, DictionaryArray, Int8Array, RecordBatch, RecordBatchIterator, RecordBatchReader,
    StringArray,
};
use arrow_schema::ArrowError;
use arrow_select::concat::concat_batches;
use pinframe::testing::{Call, Fault, Strict};
use pinframe::{Device, DeviceBatch, Error};
use rand::Rng;

use crate::support::arrays::{self, row_count};
use crate::support::oracle::{assert_same_batch, assert_same_batches};
use crate::support::rig::{miniature, standard, with_device, with_driver};
use crate::support::samples::{
    assert_clean_in_the_end, batch_of, integers, round_trip_batch, to_ordinary_memory,
};
use crate::support::seeds::{first_seed, for_each_seed};
use crate::support::{KIB, MIB, schemas};

fn batches(count: u64, bytes: usize) -> Vec<RecordBatch> {
    (0..count).map(|seed| batch_of([integers(seed, bytes)])).collect()
}

fn all<T>(stream: impl Iterator<Item = Result<T, Error>>) -> Vec<T> {
    stream.map(Result::unwrap).collect()
}

fn back(device: &Device, resident: &[DeviceBatch]) -> Vec<RecordBatch> {
    all(device.download_stream(resident))
}

#[test]
fn random_streams_come_back_in_order() {
    with_driver(miniature(), Strict::with_delays(first_seed()), |device, _| {
        for_each_seed(25, |random| {
            let schema = schemas::schema(random, 50);
            let batch = |_| {
                let rows = row_count(random, 50);
                arrays::batch(random, &schema, rows)
            };
            let sources: Vec<_> = (0..12).map(batch).collect();
            let reader = RecordBatchIterator::new(sources.iter().cloned().map(Ok), schema);
            let up = device.upload_stream(reader).in_flight(random.random_range(0..30));
            let down = device.download_stream(up).bytes_in_flight(random.random_range(0..20_000));
            assert_same_batches(&all(down), &sources);
        });
    });
}

#[test]
fn an_empty_batch_is_not_the_end() {
    let sources = [16, 0, 24].map(|bytes| batch_of([integers(1, bytes)]));
    with_device(standard(), |device, _| {
        assert_same_batches(&back(device, &all(device.upload_stream(&sources))), &sources);
        assert_eq!(device.upload_stream(&sources[..0]).count(), 0);
    });
}

#[test]
fn no_more_is_read_ahead_than_the_window_allows() {
    let sources = batches(100, 8 * KIB);
    with_driver(miniature(), Strict::with_delays(first_seed()), |device, _| {
        let resident = all(device.upload_stream(&sources));
        for (count, bytes, most) in [(1, MIB, 1), (5, MIB, 5), (1000, 20 * KIB, 3)] {
            let read = Cell::new(0);
            let assert_bounded = |(handed_out, ())| assert!(read.get() - handed_out <= most);
            let up = device.upload_stream(sources.iter().inspect(|_| read.set(read.get() + 1)));
            assert_eq!(read.get(), 0);
            let up = up.in_flight(count).bytes_in_flight(bytes);
            up.map(|batch| drop(batch.unwrap())).enumerate().for_each(assert_bounded);
            assert_eq!(read.replace(0), 100);

            let down =
                device.download_stream(resident.iter().inspect(|_| read.set(read.get() + 1)));
            let down = down.in_flight(count).bytes_in_flight(bytes);
            down.map(|batch| drop(batch.unwrap())).enumerate().for_each(assert_bounded);
            assert_eq!(read.get(), 100);
        }
    });
}

#[test]
fn small_batches_share_their_copies_and_a_warm_stream_pins_nothing() {
    let sources = batches(500, 4 * KIB);
    with_device(standard(), |device, strict| {
        let resident = all(device.upload_stream(&sources));
        assert!(strict.count(Call::CopyToDevice) < 250, "{}", strict.count(Call::CopyToDevice));
        device.reserve(pinframe::MemoryKind::Pinned, 4 * MIB).unwrap();
        strict.reset_counts();
        assert_same_batches(&back(device, &resident), &sources);
        assert_eq!((strict.count(Call::Pin), device.statistics().downloads.staged_bytes), (0, 0));
    });
}

#[test]
fn a_streams_own_transfers_do_not_keep_it_from_pinning() {
    let sources = batches(6, 9 * MIB);
    with_device(standard(), |device, _| {
        let resident = all(device.upload_stream(&sources));
        assert_same_batches(&back(device, &resident), &sources);
        assert_eq!(device.statistics().pin_fallbacks, 0);
        let ordinary = device.download_stream(&resident).with_options(&to_ordinary_memory());
        device.trim().unwrap();
        assert_same_batches(&all(ordinary), &sources);
        assert_eq!(device.statistics().downloads.staged_bytes, 54 * MIB as u64);
    });
}

#[test]
fn merging_fills_batches_up_to_the_size_and_no_further() {
    let mut sources = batches(7, KIB);
    sources.insert(5, batch_of([integers(9, 10 * KIB)]));
    with_device(standard(), |device, _| {
        let merged = back(device, &all(device.upload_stream(&sources).merge_up_to(3 * KIB + 100)));
        let rows: Vec<_> = merged.iter().map(RecordBatch::num_rows).collect();
        assert_eq!(rows, [384, 256, 1280, 256]);
        let joined = |batches| concat_batches(sources[0].schema_ref(), batches).unwrap();
        assert_same_batch(&joined(&merged), &joined(&sources));
    });
}

#[test]
fn batches_that_cannot_merge_stay_apart() {
    let words = |first: i32| {
        let values = StringArray::from_iter_values((first..first + 100).map(|n| n.to_string()));
        batch_of([
            Arc::new(DictionaryArray::new(Int8Array::from(vec![99]), Arc::new(values))) as ArrayRef
        ])
    };
    let sources = [words(0), words(100), words(200), batch_of([integers(0, 64)])];
    with_device(standard(), |device, _| {
        let resident = all(device.upload_stream(&sources).merge_up_to(MIB));
        assert_same_batches(&back(device, &resident), &sources);
    });
}

#[test]
fn a_sources_error_follows_the_batches_before_it_and_ends_the_stream() {
    let sources = batches(5, KIB);
    let failing = || {
        let mut items: Vec<_> = sources.iter().cloned().map(Ok).collect();
        items.insert(3, Err(io::Error::other("the disk caught fire")));
        items
    };
    with_device(standard(), |device, _| {
        for (merge, rows) in [(0, vec![128; 3]), (MIB, vec![384])] {
            let mut stream =
                device.download_stream(device.upload_stream(failing()).merge_up_to(merge));
            let before = all(stream.by_ref().take(rows.len()));
            assert_eq!(before.iter().map(RecordBatch::num_rows).collect::<Vec<_>>(), rows);
            let Some(Err(Error::Arrow(error))) = stream.next() else { panic!("no error") };
            assert!(matches!(&*error, ArrowError::ExternalError(cause) if cause.is::<io::Error>()));
            assert!(stream.next().is_none());
        }
    });
}

#[test]
fn an_error_of_ours_stays_itself_through_an_arrow_reader() {
    let source = batches(1, KIB).remove(0);
    with_device(standard(), |device, _| {
        let failure = device.upload(&source).unwrap().slice(0, usize::MAX);
        let wrapped = ArrowError::from(failure.clone().unwrap_err());
        let reader = device.download_stream([failure]).into_reader(source.schema());
        for error in [wrapped.into(), device.upload_stream(reader).next().unwrap().unwrap_err()] {
            assert!(matches!(error, Error::SliceOutOfBounds { .. }), "{error:?}");
        }
    });
}

#[test]
fn reading_ahead_fails_no_batch_that_fits_alone() {
    let mut sources = batches(40, 100 * KIB);
    sources.insert(30, batch_of([integers(0, MIB)]));
    with_device(standard().device_budget(250 * KIB), |device, _| {
        let mut stream = device.upload_stream(&sources);
        for source in &sources[..30] {
            assert_same_batch(&device.download(&stream.next().unwrap().unwrap()).unwrap(), source);
        }
        assert!(matches!(stream.next(), Some(Err(Error::OutOfMemory { asked: MIB, .. }))));
        assert!(stream.next().is_none());
    });
}

#[test]
fn a_failure_at_any_call_leaves_a_right_start_and_then_an_error() {
    let dictionaries = [integers(0, 640), integers(1, 640)];
    let sources = [0, 0, 1, 1, 1, 0].map(|which| keyed(which, &dictionaries[which as usize]));
    with_device(miniature(), |device, strict| {
        for call in 0.. {
            let injected = strict.faults_injected();
            strict.fail_nth(call, Fault::Transient);
            let mut items: Vec<_> = device
                .download_stream(device.upload_stream(&sources).in_flight(2))
                .in_flight(3)
                .collect();
            strict.clear_faults();
            let failed = items.pop_if(|item| item.is_err()).is_some();
            let start = all(items.into_iter());
            assert_same_batches(&start, &sources[..if failed { start.len() } else { 6 }]);
            if strict.faults_injected() == injected {
                assert!(!failed && call > 30, "after {call} calls");
                break;
            }
        }
    });
}

#[test]
fn a_stream_may_outlive_its_device_and_be_dropped_half_read() {
    let (sources, strict) = (batches(50, 16 * KIB), Strict::with_delays(first_seed()));
    let device = miniature().strict(&strict).build().unwrap();
    let mut stream = device.download_stream(device.upload_stream(sources.clone()));
    round_trip_batch(&device, &strict, &sources[0]);
    drop(device);
    assert_same_batch(&stream.next().unwrap().unwrap(), &sources[0]);
    drop(stream);
    assert_clean_in_the_end(&strict);
}

#[test]
fn a_download_stream_is_an_arrow_reader_of_one_schema() {
    let fitting = batch_of([integers(0, 64)]);
    let sources = [fitting.clone(), batch_of([integers(1, 64), integers(2, 64)]), fitting];
    with_device(standard(), |device, _| {
        let mut reader =
            device.download_stream(device.upload_stream(&sources)).into_reader(sources[0].schema());
        assert_eq!(reader.schema(), sources[0].schema());
        assert_same_batch(&reader.next().unwrap().unwrap(), &sources[0]);
        let error = reader.next().unwrap().unwrap_err();
        assert!(error.to_string().contains("batch 1 has another schema"), "{error}");
        assert!(reader.next().is_none());
    });
}

fn keyed(key: i8, values: &ArrayRef) -> RecordBatch {
    batch_of([
        Arc::new(DictionaryArray::new(Int8Array::from(vec![key; 64]), values.clone())) as ArrayRef
    ])
}

#[test]
fn a_kept_dictionary_makes_way_and_goes_with_the_end_of_its_stream() {
    let sources: Vec<_> = (0..4).map(|seed| keyed(1, &integers(seed, 4 * MIB))).collect();
    let builder = standard().staging_bytes(64 * KIB).device_budget(5 * MIB).host_budget(7 * MIB);
    with_device(builder, |device, _| {
        let ring = device.statistics().host.used;
        let mut stream = device.download_stream(device.upload_stream(&sources));
        for source in &sources {
            assert_same_batch(&stream.next().unwrap().unwrap(), source);
        }
        assert!(stream.next().is_none());
        assert_eq!((device.statistics().device.used, device.statistics().host.used), (0, ring));
    });
}

#[test]
fn a_dictionary_that_batches_share_travels_once_each_way() {
    let values = integers(0, 2 * MIB);
    let sources: Vec<_> = (0..50).map(|key| keyed(key, &values)).collect();
    with_device(standard(), |device, _| {
        let resident = all(device.upload_stream(&sources).in_flight(4));
        assert_same_batches(&all(device.download_stream(&resident).in_flight(4)), &sources);
        let (statistics, once) = (device.statistics(), (2 * MIB + 50 * 64) as u64);
        assert_eq!((statistics.uploads.bytes(), statistics.downloads.bytes()), (once, once));
        assert_eq!(device.upload_stream(&sources).merge_up_to(3 * MIB).count(), 1);
    });
}

#[test]
fn streams_in_a_row_need_room_for_only_one_large_batch() {
    let sources = batches(5, 2 * MIB);
    with_device(standard().device_budget(3 * MIB), |device, _| {
        assert_same_batches(&all(device.download_stream(device.upload_stream(&sources))), &sources);
    });
}

#[test]
fn a_slow_source_is_not_read_ahead() {
    let (sources, read) = (batches(4, KIB), Cell::new(0));
    let slowly = sources.iter().inspect(|_| {
        std::thread::sleep(std::time::Duration::from_millis(5));
        read.set(read.get() + 1);
    });
    with_device(standard(), |device, _| {
        let read_by_then: Vec<_> = device.upload_stream(slowly).map(|_| read.get()).collect();
        assert_eq!(read_by_then, [1, 2, 3, 4]);
    });
}
