//! Every async call gives what its blocking one gives, on any executor, and blocks none.

use std::future::poll_fn;
use std::sync::{Arc, RwLock};
use std::{panic, thread};

use arrow_array::{ArrayRef, BooleanArray, Int32Array, RecordBatch, UInt32Array};
use arrow_schema::DataType;
use futures::FutureExt;
use futures::executor::block_on;
use futures::future::{BoxFuture, join_all};
use pinframe::{Device, DeviceBatch, DeviceColumn, DeviceMatrix, Error, MatrixOptions, Transfer};
use tokio::runtime::Builder;

use crate::support::oracle::{assert_same_array, assert_same_batch};
use crate::support::rig::{miniature, standard};
use crate::support::routes::{Route, on_each_route};
use crate::support::samples::{every_layout, integers, to_ordinary_memory};
use crate::support::seeds::on_failure;
use crate::support::watch::{await_rest, eventually, on_device, used};
use crate::support::{KIB, MIB};

const ROWS: usize = 300;

/// Compares a future's result with the blocking call's. It may block, so it runs off the executor.
type Check = Box<dyn FnOnce(&Device) + Send>;

/// Awaits a transfer. Its bounds are the ones that `Transfer` promises.
fn expect<T: Send + 'static>(
    name: &'static str,
    transfer: impl Future<Output = pinframe::Result<T>> + Send + Unpin + 'static,
    check: impl FnOnce(&Device, T) + Send + 'static,
) -> BoxFuture<'static, Check> {
    let check = move |outcome: pinframe::Result<T>| -> Check {
        Box::new(move |device| {
            let _note = on_failure(format!("in {name}"));
            check(device, outcome.unwrap());
        })
    };
    transfer.map(check).boxed()
}

fn same_batch(expected: DeviceBatch) -> impl FnOnce(&Device, DeviceBatch) {
    move |device, actual| {
        assert_same_batch(&device.download(&actual).unwrap(), &device.download(&expected).unwrap())
    }
}

fn same_column(expected: DeviceColumn) -> impl FnOnce(&Device, DeviceColumn) {
    move |device, actual| {
        assert_same_array(&device.download(&actual).unwrap(), &device.download(&expected).unwrap())
    }
}

fn same_on_host(expected: RecordBatch) -> impl FnOnce(&Device, RecordBatch) {
    move |_, actual| assert_same_batch(&actual, &expected)
}

type Start = Box<dyn FnOnce(&Device) -> BoxFuture<'static, Check> + Send>;

/// Makes each blocking call now, and gives what will start its async twin.
fn every_call(device: &Device) -> Vec<Start> {
    let source = every_layout(1, ROWS);
    let numbers: Int32Array = (0..ROWS as i32).map(|n| (n % 7 != 0).then_some(n)).collect();
    let chunks: Vec<ArrayRef> = vec![Arc::new(numbers.slice(5, 90)), Arc::new(numbers.clone())];
    let mask: BooleanArray = (0..ROWS).map(|row| Some(row % 3 == 0)).collect();
    let indices = UInt32Array::from(vec![299, 0, 17, 17]);
    let (batch, column) = (device.upload(&source).unwrap(), device.upload(&numbers).unwrap());
    let (mask, indices) = (device.upload(&mask).unwrap(), device.upload(&indices).unwrap());
    let (slice, columns) = (batch.slice(9, 100).unwrap(), vec![column.clone(); 3]);
    let (wide, ordinary) = (DataType::Float64, to_ordinary_memory());
    let options = MatrixOptions::new(DataType::Float32).fill(-1);

    macro_rules! twins {
        ($blocking:ident, $future:ident, ($($borrowed:ident),+ $(; $value:expr)?), $same:expr) => {{
            let check = $same(device.$blocking($(&$borrowed),+ $(, $value)?).unwrap());
            $(let $borrowed = $borrowed.clone();)+
            Box::new(move |device: &Device| {
                expect(stringify!($future), device.$future($(&$borrowed),+ $(, $value)?), check)
            }) as Start
        }};
    }
    let same_count = |expected: usize| move |_: &Device, actual| assert_eq!(expected, actual);
    let same_matrix = |expected: DeviceMatrix| {
        |device: &Device, actual: DeviceMatrix| {
            same_column(expected.into_values())(device, actual.into_values())
        }
    };
    vec![
        twins!(upload, upload_async, (source), same_batch),
        twins!(upload, upload_async, (numbers), same_column),
        twins!(upload_merged, upload_merged_async, (chunks), same_column),
        twins!(download, download_async, (batch), same_on_host),
        twins!(download, download_async, (slice), same_on_host),
        twins!(download_with, download_with_async, (batch, ordinary), same_on_host),
        twins!(concat, concat_async, (columns), same_column),
        twins!(contiguous, contiguous_async, (slice), same_batch),
        twins!(take, take_async, (batch, indices), same_batch),
        twins!(filter, filter_async, (batch, mask), same_batch),
        twins!(null_count, null_count_async, (column), same_count),
        twins!(fill_null, fill_null_async, (column; -1), same_column),
        twins!(cast, cast_async, (column, wide), same_column),
        twins!(shrink, shrink_async, (column), same_column),
        twins!(matrix, matrix_async, (column, options), same_matrix),
        twins!(wait_for, wait_for_async, (batch), |()| |_: &Device, ()| {}),
    ]
}

/// Starts every call inside `executor`, whose thread must never meet the driver.
fn every_call_agrees_on(executor: fn(BoxFuture<'static, Vec<Check>>) -> Vec<Check>) {
    for builder in [standard(), miniature()] {
        on_device(builder, move |device, strict| {
            let (starts, handle, strict) = (every_call(device), device.clone(), strict.clone());
            strict.reset_counts();
            let mut all = async move {
                let futures: Vec<_> = starts.into_iter().map(|start| start(&handle)).collect();
                join_all(futures).await
            }
            .boxed();
            let watched = poll_fn(move |context| {
                let poll = all.poll_unpin(context);
                assert_eq!((strict.own_calls(), strict.waits()), (0, 0));
                poll
            });
            executor(watched.boxed()).into_iter().for_each(|check| check(device));
        });
    }
}

#[test]
fn every_call_agrees_on_the_plain_executor() {
    every_call_agrees_on(block_on);
}

#[test]
fn every_call_agrees_on_tokio_with_one_thread() {
    every_call_agrees_on(|all| Builder::new_current_thread().build().unwrap().block_on(all));
}

#[test]
fn every_call_agrees_on_tokio_with_many_threads() {
    every_call_agrees_on(|all| {
        let runtime = Builder::new_multi_thread().worker_threads(3).build().unwrap();
        runtime.block_on(runtime.spawn(all)).unwrap()
    });
}

#[test]
fn a_transfer_runs_unpolled_and_wait_gives_its_result_or_error() {
    on_device(standard(), |device, _| {
        let source = integers(1, 3 * MIB);
        let upload = device.upload_async(&source);
        eventually("the upload finishes", || upload.is_finished());
        let resident = upload.wait().unwrap();
        assert_same_array(&device.download_async(&resident).wait().unwrap(), &source);

        let blocking = device.cast(&resident, &DataType::Int8).unwrap_err();
        let awaited = device.cast_async(&resident, &DataType::Int8).wait().unwrap_err();
        assert_eq!(awaited.to_string(), blocking.to_string());
    });
}

#[test]
fn a_stalled_link_blocks_no_call_poll_or_drop() {
    on_each_route(&Route::ALL, standard(), |route, device, strict| {
        let loads = [KIB, 8 * MIB].map(|bytes| route.load(device, 1, bytes));
        let _held = strict.hold_copies();
        strict.reset_counts();
        for load in &loads {
            assert!(load.send(device).is_pending());
        }
        assert_eq!((strict.own_calls(), strict.waits()), (0, 0));
    });
}

#[test]
fn the_waker_of_the_last_poll_is_the_one_that_is_woken() {
    on_device(standard(), |device, strict| {
        let held = strict.hold_copies();
        let mut upload = device.upload_async(&integers(1, 2 * MIB));
        assert!((&mut upload).now_or_never().is_none());
        let mut held = Some(held);
        let release_after_a_poll = poll_fn(|context| {
            let poll = upload.poll_unpin(context);
            drop(held.take());
            poll
        });
        assert_eq!(block_on(release_after_a_poll).unwrap().len(), 2 * MIB / 8);
    });
}

#[test]
fn spawn_runs_blocking_calls_elsewhere_and_survives_a_panic() {
    on_device(standard(), |device, _| {
        let panicked: Transfer<()> = device.spawn(|_| panic::resume_unwind(Box::new("on purpose")));
        assert!(matches!(panicked.wait(), Err(Error::Internal { .. })));

        let source = integers(1, 2 * MIB);
        let sent = source.clone();
        let job = device.spawn(move |device| {
            Ok((device.download(&device.upload(&sent)?)?, thread::current().id()))
        });
        let (back, ran_on) = block_on(job).unwrap();
        assert_same_array(&back, &source);
        assert_ne!(ran_on, thread::current().id());
    });
}

#[test]
fn two_thousand_futures_at_once() {
    on_device(standard(), |device, strict| {
        let (at_rest, numbers) = (used(device), integers(1, 2 * MIB));
        let rows = |index: usize| if index.is_multiple_of(100) { 150_000 } else { 1 + index };
        let sources: Vec<_> = (0..2_000).map(|index| numbers.slice(index, rows(index))).collect();
        let held = strict.hold_copies();
        let uploads: Vec<_> = sources.iter().map(|source| device.upload_async(source)).collect();
        drop(held);
        let download =
            |resident: pinframe::Result<DeviceColumn>| device.download_async(&resident.unwrap());
        let downloads: Vec<Transfer<ArrayRef>> =
            block_on(join_all(uploads)).into_iter().map(download).collect();
        for (back, source) in block_on(join_all(downloads)).into_iter().zip(&sources) {
            assert_same_array(&back.unwrap(), source);
        }
        await_rest(device, at_rest);
    });
}

#[test]
fn more_jobs_than_threads_can_each_wait_for_a_future_of_their_own() {
    on_device(standard(), |device, _| {
        let (source, gate) = (integers(1, KIB), Arc::new(RwLock::new(())));
        let shut = gate.write().unwrap();
        let job = |_| {
            let (source, gate) = (source.clone(), gate.clone());
            device.spawn(move |device| {
                drop(gate.read());
                device.upload_async(&source).wait()
            })
        };
        let jobs: Vec<_> = (0..400).map(job).collect();
        drop(shut);
        jobs.into_iter().for_each(|job| assert_eq!(job.wait().unwrap().len(), source.len()));
    });
}
