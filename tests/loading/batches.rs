//! Loads that do not fit, and how far they read ahead.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use pinframe::arrow_array::{DictionaryArray, Int32Array, RecordBatchIterator, StringArray};
use pinframe::arrow_schema::{ArrowError, DataType};
use pinframe::testing::{Call, Fault};
use pinframe::{Error, ErrorKind, LoadBatches, LoadOptions, Loader};

use crate::files::{file, in_each_format, ipc_file, npy, parquet, parts, table};
use crate::support::MIB;
use crate::support::rig::{miniature, standard};
use crate::support::samples::{batch_of, integers, nullable_integers};
use crate::{assert_same_rows, load, with_device};

#[test]
fn what_cannot_fit_is_refused_unread_and_arrives_in_batches() {
    let whole = batch_of([integers(0, 24 * MIB)]);
    for bytes in in_each_format(&parts(&whole, 1 << 20)) {
        let path = file(&bytes);
        let open = || Loader::file(&path).open().unwrap();
        with_device(standard().device_budget(8 * MIB), |device, strict| {
            let error = load(device, open()).unwrap_err();
            assert!(
                matches!(error, Error::DoesNotFit { needed, .. } if needed >= 24 * MIB),
                "{error}"
            );
            assert!(
                error.to_string().contains("load_batches") && error.kind() == ErrorKind::BadInput
            );
            assert_eq!(strict.count(Call::CopyToDevice), 0);

            let batches = device.load_batches(open(), &LoadOptions::new()).unwrap();
            let count =
                assert_same_rows(batches.map(|it| device.download(&it.unwrap()).unwrap()), &whole);
            assert!(count > 3 && device.statistics().device.peak <= 8 * MIB);
        });
    }
}

#[test]
fn a_reader_that_outgrows_the_device_names_the_batched_way_too() {
    let batch = batch_of([integers(0, MIB)]);
    let reader =
        RecordBatchIterator::new(vec![batch.clone(); 20].into_iter().map(Ok), batch.schema());
    with_device(standard().device_budget(8 * MIB), |device, _| {
        let error = load(device, Loader::reader(reader).open().unwrap()).unwrap_err();
        assert!(matches!(error, Error::DoesNotFit { .. }), "{error}");
    });
}

#[test]
fn an_endless_source_is_read_only_a_little_ahead_and_stops_with_its_stream() {
    let (batch, reads) = (batch_of([integers(0, 8000)]), Arc::new(AtomicUsize::new(0)));
    let (schema, counter) = (batch.schema(), reads.clone());
    let endless = std::iter::repeat_with(move || {
        counter.fetch_add(1, Ordering::SeqCst);
        Ok(batch.clone())
    });
    let dataset = Loader::reader(RecordBatchIterator::new(endless, schema)).open().unwrap();
    with_device(standard(), |device, _| {
        let options = LoadOptions::new().batch_bytes(8000).prefetch(3);
        let mut batches = device.load_batches(dataset, &options).unwrap();
        assert_eq!(batches.next().unwrap().unwrap().num_rows(), 1000);
        while reads.load(Ordering::SeqCst) < 4 {
            std::thread::yield_now();
        }
        std::thread::sleep(Duration::from_millis(50));
        drop(batches);
        assert!(reads.load(Ordering::SeqCst) <= 6, "{reads:?}");
        assert_eq!(Arc::strong_count(&reads), 1);
    });
}

#[test]
fn a_source_that_fails_or_panics_does_not_pass_for_one_that_ended() {
    for panics in [false, true] {
        let batch = table(10);
        let schema = batch.schema();
        let source = (0..3).map(move |index| match index {
            0 | 2 => Ok(batch.clone()),
            _ if panics => panic!("the source broke"),
            _ => Err(ArrowError::CsvError("line 11".into())),
        });
        let dataset = Loader::reader(RecordBatchIterator::new(source, schema)).open().unwrap();
        with_device(standard(), |device, _| {
            let items: Vec<_> =
                device.load_batches(dataset, &LoadOptions::new()).unwrap().collect();
            assert!(items.last().unwrap().is_err() && items.len() <= 2, "{items:?}");
        });
    }
}

#[test]
fn a_failure_of_any_driver_call_gives_an_error_or_the_right_rows() {
    let whole = table(300);
    let path = file(&in_each_format(&parts(&whole, 100))[0]);
    for call in 1.. {
        let mut has_struck = false;
        with_device(miniature(), |device, strict| {
            strict.fail_nth(call, Fault::Transient);
            let loaded = device
                .load(Loader::file(&path).open().unwrap(), &LoadOptions::new().batch_bytes(5000));
            has_struck = strict.faults_injected() > 0;
            strict.clear_faults();
            match loaded {
                Ok(loaded) => assert_eq!(device.download(&loaded).unwrap(), whole),
                Err(error) => assert!(has_struck && error.kind() == ErrorKind::Retry, "{error}"),
            }
        });
        if !has_struck {
            return assert!(call > 5);
        }
    }
}

#[test]
fn a_dictionary_that_batches_share_goes_up_once() {
    let column = DictionaryArray::new(Int32Array::from_iter_values(0..100_000), integers(0, MIB));
    let whole = batch_of([Arc::new(column) as _]);
    let path = file(&ipc_file(&parts(&whole, 1000), Default::default()));
    with_device(standard(), |device, _| {
        let options = LoadOptions::new().batch_bytes(100_000);
        let loaded = device.load(Loader::file(&path).open().unwrap(), &options).unwrap();
        assert!(device.statistics().uploads.bytes() < 2 * MIB as u64);
        assert_eq!(device.download(&loaded).unwrap(), whole);
    });
}

#[test]
fn a_cast_that_widens_keeps_within_the_budget() {
    let path = file(&npy("'|i1'", false, "(4194304,)", &vec![1; 4 * MIB]));
    with_device(standard().device_budget(8 * MIB), |device, _| {
        let options = LoadOptions::new().cast(DataType::Int8, DataType::Float64);
        let batches = device.load_batches(Loader::file(&path).open().unwrap(), &options).unwrap();
        assert_eq!(batches.map(|batch| batch.unwrap().bytes()).sum::<usize>(), 32 * MIB);
    });
}

#[test]
fn a_batch_keeps_few_files_open() {
    let paths: Vec<_> = (0..200).map(|it| file(&npy("'|u1'", false, "(1,)", &[it]))).collect();
    with_device(standard(), |device, _| {
        let batches =
            device.load_batches(Loader::files(&paths).open().unwrap(), &LoadOptions::new());
        let rows: Vec<_> = batches.unwrap().map(|batch| batch.unwrap().num_rows()).collect();
        assert_eq!(rows, [64, 64, 64, 8]);
    });
}

#[test]
fn one_column_does_not_keep_its_whole_batch() {
    let wide = nullable_integers(100, 500);
    let path = file(&ipc_file(std::slice::from_ref(&wide), Default::default()));
    let mut batches = Loader::file(&path).columns(["c7"]).open().unwrap().read();
    let batch = batches.next().unwrap().unwrap();
    assert_eq!(batch.column(0), wide.column(7));
    assert!(batch.column(0).to_data().buffers()[0].capacity() < 8000);
}

#[test]
fn thousands_of_batches_keep_their_order() {
    let rows = table(9001);
    let path = file(&ipc_file(&parts(&rows, 2), Default::default()));
    assert_same_rows(Loader::file(&path).open().unwrap().read().map(Result::unwrap), &rows);
}

#[test]
fn a_large_row_group_is_decoded_a_part_at_a_time() {
    const ROWS: usize = 100_000;
    let text = |row| format!("{row:0>1000}");
    let whole = batch_of([
        integers(0, 8 * ROWS),
        Arc::new(StringArray::from_iter_values((0..ROWS).map(text))),
    ]);
    let mut bytes = parquet(std::slice::from_ref(&whole));
    let sound = file(&bytes);
    let late = text(ROWS - 5);
    let at = bytes.windows(8).rposition(|it| late.as_bytes().ends_with(it)).unwrap();
    bytes[at] = 0xFF;
    let damaged = file(&bytes);
    with_device(standard(), |device, _| {
        let options = LoadOptions::new().batch_bytes(16 * MIB);
        let batches =
            |loader: Loader| device.load_batches(loader.open().unwrap(), &options).unwrap();
        for rows in [0..ROWS, 777..ROWS - 999] {
            let loaded = batches(Loader::file(&sound).rows(rows.clone()));
            let back = loaded.map(|it| device.download(&it.unwrap()).unwrap());
            assert_same_rows(back, &whole.slice(rows.start, rows.len()));
        }
        let mut early = batches(Loader::file(&damaged));
        assert!(early.next().unwrap().is_ok());
        assert!(matches!(early.last(), Some(Err(Error::BadFile { .. }))));
    });
}

#[test]
fn a_full_batch_is_handed_out_while_the_source_waits_for_its_next() {
    let (batch, (feed, source)) = (batch_of([integers(0, MIB)]), mpsc::channel());
    let patient = std::iter::from_fn(move || source.recv_timeout(Duration::from_secs(30)).ok());
    let reader = RecordBatchIterator::new(patient.map(Ok), batch.schema());
    with_device(standard(), |device, _| {
        let options = LoadOptions::new().batch_bytes(MIB);
        let mut batches =
            device.load_batches(Loader::reader(reader).open().unwrap(), &options).unwrap();
        for _ in 0..2 {
            feed.send(batch.clone()).expect("the source is still waiting");
            assert_eq!(batches.next().unwrap().unwrap().num_rows(), batch.num_rows());
        }
        drop(feed);
        assert!(batches.next().is_none());
    });
}

#[test]
fn a_source_may_drop_its_own_batches() {
    let ((hand_over, own), (report, dropped)) = (mpsc::channel::<LoadBatches>(), mpsc::channel());
    let source = std::iter::from_fn(move || {
        drop(own.recv());
        report.send(()).unwrap();
        None
    });
    let reader = RecordBatchIterator::new(source, batch_of([integers(0, 8)]).schema());
    let device = standard().build().unwrap();
    let dataset = Loader::reader(reader).open().unwrap();
    hand_over.send(device.load_batches(dataset, &LoadOptions::new()).unwrap()).unwrap();
    dropped.recv().expect("the drop returns");
}
