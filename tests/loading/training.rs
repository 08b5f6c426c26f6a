//! The training loader under the strict driver. python/tests/test_data_loader.py has its order, ranks and tensors.

use arrow_select::concat::concat_batches;
use arrow_select::take::take_record_batch;
use pinframe::arrow_array::cast::AsArray;
use pinframe::arrow_array::types::Int64Type;
use pinframe::arrow_array::{RecordBatch, RecordBatchIterator};
use pinframe::testing::Fault;
use pinframe::{DataLoader, DataLoaderOptions, Device, Error, Loader, Result, TensorSpec};

use crate::files::{in_each_format, parquet, parts, table};
use crate::lingering::with_device;
use crate::support::oracle::assert_same_batch;
use crate::support::rig::standard;
use crate::support::seeds::on_failure;

fn shuffled() -> DataLoaderOptions {
    DataLoaderOptions::new(100).shuffle(true).window_bytes(20_000)
}

fn rows_of_epoch(device: &Device, loader: &mut DataLoader) -> Result<RecordBatch> {
    let steps = loader.next_epoch()?.map(|step| device.download(step?.table().unwrap()));
    Ok(concat_batches(loader.schema(), &steps.collect::<Result<Vec<_>>>()?)?)
}

#[test]
fn an_epoch_has_every_row_whole_in_each_format() {
    let source = table(3000);
    with_device(standard(), |device, _| {
        for file in in_each_format(&parts(&source, 170)) {
            let dataset = Loader::bytes(file).open().unwrap();
            let mut loader = DataLoader::new(device, dataset, &shuffled()).unwrap();
            let rows = rows_of_epoch(device, &mut loader).unwrap();
            assert_same_batch(&rows, &take_record_batch(&source, rows.column(0)).unwrap());
            let mut numbers = rows.column(0).as_primitive::<Int64Type>().values().to_vec();
            assert!(!numbers.is_sorted());
            numbers.sort_unstable();
            assert!(numbers.into_iter().eq(0..3000));
        }
    });
}

#[test]
fn any_driver_call_may_fail_and_an_epoch_is_whole_or_ends_with_the_error() {
    let dataset = Loader::bytes(parquet(&parts(&table(1200), 170))).open().unwrap();
    with_device(standard(), |device, strict| {
        let mut loader = DataLoader::new(device, dataset, &shuffled()).unwrap();
        let expected = rows_of_epoch(device, &mut loader).unwrap();
        let mut failures = 0;
        for call in (0..900).step_by(7) {
            let _note = on_failure(format!("at call {call}"));
            loader.set_epoch(0);
            strict.fail_nth(call, Fault::Transient);
            match rows_of_epoch(device, &mut loader) {
                Ok(rows) => assert_same_batch(&rows, &expected),
                Err(Error::Driver { .. }) => failures += 1,
                Err(error) => panic!("{error}"),
            }
            strict.clear_faults();
        }
        assert!(failures > 20, "{failures}");
        loader.set_epoch(0);
        assert_same_batch(&rows_of_epoch(device, &mut loader).unwrap(), &expected);
    });
}

#[test]
fn an_epoch_outlives_its_loader_and_can_be_dropped_at_any_step() {
    let source = table(3000);
    let file = parquet(&parts(&source, 170));
    let options = shuffled().tensor("x", TensorSpec::column(source.schema().field(0).name()));
    with_device(standard(), |device, _| {
        for taken in [0, 1, 24, 25, 26, 30] {
            let dataset = Loader::bytes(file.clone()).open().unwrap();
            let epoch = DataLoader::new(device, dataset, &options).unwrap().next_epoch().unwrap();
            let rows = epoch.take(taken).map(|step| step.unwrap().tensor("x").unwrap().shape()[0]);
            assert_eq!(rows.sum::<usize>(), 100 * taken);
        }
    });
}

#[test]
fn a_reader_and_a_repeated_name_are_refused() {
    let source = table(10);
    with_device(standard(), |device, _| {
        let reader = RecordBatchIterator::new([Ok(source.clone())], source.schema());
        let refusal = DataLoader::new(device, Loader::reader(reader).open().unwrap(), &shuffled());
        assert!(refusal.unwrap_err().to_string().contains("only once"));

        let spec = TensorSpec::column(source.schema().field(0).name());
        let twice = shuffled().tensor("x", spec.clone()).tensor("x", spec);
        let refusal = DataLoader::new(device, device.upload(&source).unwrap(), &twice);
        assert!(refusal.unwrap_err().to_string().contains("two tensors"));
    });
}
