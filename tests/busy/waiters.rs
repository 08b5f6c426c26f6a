//! Calls that wait for memory while they hold some: jobs with nested transfers, and holders of inputs.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use arrow_array::types::Int64Type;
use arrow_array::{
    Array, ArrayRef, BooleanArray, DictionaryArray, Int32Array, Int64Array, RecordBatch,
    StringArray, UInt32Array,
};
use arrow_buffer::BooleanBuffer;
use arrow_schema::DataType;
use pinframe::{Accountant, Device, DeviceTable, Error, MemoryKind, Result, WhenShort};

use crate::soak::{log_uniform, setting};
use crate::support::arrays::noise;
use crate::support::rig::{defaults, standard};
use crate::support::samples::{batch_of, integers, nullable_integers};
use crate::support::seeds::{first_seed, on_failure, seeded};
use crate::support::watch::{WATCHDOG, await_waiters, eventually, on_device, within};
use crate::support::{KIB, MIB, PATIENTLY};

/// A call on a table of 4 MiB, which needs about as much again.
type Job = fn(&Device, &DeviceTable) -> Result<()>;

/// Two batches of 2 MiB, each with a dictionary of its own.
fn with_differing_dictionaries() -> Vec<RecordBatch> {
    let batch = |words: [&str; 2]| {
        let keys = Int64Array::from_iter_values((0..MIB as i64 / 4).map(|row| row % 2));
        let values = Arc::new(StringArray::from(words.to_vec()));
        batch_of([Arc::new(DictionaryArray::<Int64Type>::new(keys, values)) as ArrayRef])
    };
    vec![batch(["a", "b"]), batch(["c", "a"])]
}

/// The job waits, and a later upload behind it. Once there is room for either, but not for both, the job runs.
fn assert_runs_in_its_turn(source: Vec<RecordBatch>, job: Job) {
    for later_bytes in [11 * MIB, 6 * MIB] {
        let (source, _note) = (source.clone(), on_failure(format!("before {later_bytes} bytes")));
        on_device(standard().device_budget(16 * MIB), move |device, _| {
            let (patient, table) = (device.when_short(PATIENTLY), device.upload(&source).unwrap());
            let [_kept, dropped] = [5, 6].map(|mib| device.allocate::<u8>(mib * MIB).unwrap());
            let input = table.clone();
            let waiter = patient.spawn(move |device| job(device, &input));
            await_waiters(device, 1);
            let _later = patient.upload_async(&integers(1, later_bytes));
            await_waiters(device, 2);
            drop(dropped);
            eventually("the job runs", || waiter.is_finished());
            waiter.wait().unwrap();
        });
    }
}

#[test]
fn a_fill_keeps_its_turn_through_its_nested_upload() {
    assert_runs_in_its_turn(vec![nullable_integers(1, MIB / 2)], |device, table| {
        device.fill_null(table, 0).map(drop)
    });
}

#[test]
fn a_concat_keeps_its_turn_while_it_unites_dictionaries() {
    assert_runs_in_its_turn(with_differing_dictionaries(), |device, table| {
        device.concat(table.batches()).map(drop)
    });
}

#[test]
fn a_take_keeps_its_turn_while_it_unites_dictionaries() {
    on_device(standard().device_budget(16 * MIB), |device, _| {
        let patient = device.when_short(PATIENTLY);
        let table = device.upload(&with_differing_dictionaries()).unwrap();
        let indices = UInt32Array::from_iter_values((0..MIB as u32 / 2).step_by(4));
        let indices = device.upload(&indices).unwrap();
        let [_kept, dropped] = [5, 6].map(|mib| device.allocate::<u8>(mib * MIB).unwrap());
        let waiter = patient.take_async(&table, &indices);
        await_waiters(device, 1);
        let _later = patient.upload_async(&integers(1, 11 * MIB));
        await_waiters(device, 2);
        drop(dropped);
        eventually("the take runs", || waiter.is_finished());
        assert_eq!(waiter.wait().unwrap().num_rows(), MIB / 8);
    });
}

#[test]
fn a_job_keeps_its_turn_for_device_memory_while_it_waits_for_host_memory() {
    on_device(standard().device_budget(16 * MIB).host_budget(16 * MIB), |device, _| {
        let patient = device.when_short(PATIENTLY);
        let table = device.upload(&with_differing_dictionaries()).unwrap();
        let kept = device.allocate::<u8>(5 * MIB).unwrap();
        let dropped = device.allocate::<u8>(6 * MIB).unwrap();
        let on_host = device.allocate_pinned::<u8>(6 * MIB).unwrap();
        let concat = patient.concat_async(table.batches());
        await_waiters(device, 1);
        let _later = patient.upload_async(&integers(1, 11 * MIB));
        let _download = patient.download_async(&table);
        await_waiters(device, 3);
        // The concat's nested download now queues behind the other, so the concat is in both lines.
        drop(dropped);
        await_waiters(device, 4);
        drop(on_host);
        eventually("the concat runs", || concat.is_finished());
        assert_eq!(concat.wait().unwrap().num_rows(), MIB / 2);
        drop(kept);
    });
}

/// Refuses device memory past 16 MiB.
#[derive(Default)]
struct DeviceLimit(AtomicUsize);

impl Accountant for DeviceLimit {
    fn try_grow(&self, memory: MemoryKind, bytes: usize) -> bool {
        let grown = |held: usize| Some(held + bytes).filter(|&held| held <= 16 * MIB);
        memory != MemoryKind::Device || self.0.fetch_update(Relaxed, Relaxed, grown).is_ok()
    }

    fn shrink(&self, memory: MemoryKind, bytes: usize) {
        if memory == MemoryKind::Device {
            self.0.fetch_sub(bytes, Relaxed);
        }
    }
}

/// There are 16 MiB by the budget, and then by a limit that the line cannot see, as the driver's is.
fn under_each_limit(test: fn(&Device)) {
    let unseen = standard().device_budget(22 * MIB).accountant(Arc::new(DeviceLimit::default()));
    for builder in [standard().device_budget(16 * MIB), unseen] {
        on_device(builder, move |device, _| test(device));
    }
}

#[test]
fn a_holder_passes_a_waiter_that_needs_its_input_gone() {
    under_each_limit(|device| {
        let (patient, column) = (device.when_short(PATIENTLY), integers(1, 6 * MIB));
        let held = device.upload(&column).unwrap();
        let first = patient.upload_async(&integers(2, 12 * MIB));
        await_waiters(device, 1);
        // It would fit too, but frees nothing, and so keeps its place.
        let small = patient.upload_async(&integers(3, 5 * MIB));
        await_waiters(device, 2);
        let holder =
            patient.spawn(move |device| device.cast_lossy(&held, &DataType::Int8).map(drop));
        eventually("the first is served", || first.is_finished());
        holder.wait().unwrap();
        assert!(!small.is_finished());
        drop(first.wait().unwrap());
        small.wait().unwrap();
    });
}

#[test]
fn holders_that_wait_for_each_other_are_told_so() {
    under_each_limit(|device| {
        let [ours, theirs] = [1, 2].map(|seed| device.upload(&integers(seed, 6 * MIB)).unwrap());
        let cast = move |device: &Device| device.cast_lossy(&theirs, &DataType::Float64);
        let _other = device.when_short(PATIENTLY).spawn(cast);
        await_waiters(device, 1);
        let brief = device.when_short(WhenShort::WaitFor(Duration::from_millis(20)));
        // An unseen limit shows only once the first in line has been refused twice.
        eventually("the error says so", || {
            let error = brief.cast_lossy(&ours, &DataType::Float64).unwrap_err();
            error.to_string().contains("2 calls were waiting for each other")
        });
    });
}

#[test]
fn a_holder_that_was_given_a_try_goes_back_to_its_place() {
    on_device(standard().accountant(Arc::new(DeviceLimit::default())), |device, _| {
        let patient = device.when_short(PATIENTLY);
        let column = device.upload(&integers(1, 6 * MIB)).unwrap();
        let mask: BooleanArray = (0..column.len()).map(|row| Some(row % 64 != 0)).collect();
        let mask = device.upload(&mask).unwrap();
        let [_kept, dropped] = [5, 4].map(|mib| device.allocate::<u8>(mib * MIB).unwrap());
        let first = patient.upload_async(&integers(2, 2 * MIB));
        await_waiters(device, 1);
        let later = patient.filter_async(&column, &mask);
        await_waiters(device, 2);
        // Meanwhile the first is refused again, and the filter's first small request passes it.
        thread::sleep(Duration::from_millis(600));
        drop(dropped);
        eventually("the first is served", || first.is_finished());
        assert!(first.wait().is_ok() && !later.is_finished());
    });
}

#[test]
fn the_line_empties_after_a_shortage_while_jobs_keep_coming() {
    let jobs: [Job; 2] = [
        |device, table| device.cast_lossy(table, &DataType::Float32).map(drop),
        |device, table| device.fill_null(table, 0).map(drop),
    ];
    for job in jobs {
        on_device(standard().device_budget(256 * MIB), move |device, _| {
            let (patient, is_over) =
                (device.when_short(PATIENTLY), Arc::new(AtomicBool::new(false)));
            let table = device.upload(&[nullable_integers(1, 32 * KIB)]).unwrap();
            let start = |_| {
                let (table, is_over) = (table.clone(), is_over.clone());
                patient.spawn(move |device| {
                    while !is_over.load(Relaxed) {
                        job(device, &table)?;
                    }
                    Ok(())
                })
            };
            let workers: Vec<_> = (0..4).map(start).collect();
            let held = device.allocate::<u8>(200 * MIB).unwrap();
            let short = patient.spawn(|device| device.allocate::<u8>(100 * MIB).map(drop));
            await_waiters(device, 5);
            drop(held);
            short.wait().unwrap();
            let is_served = || device.upload(&Int64Array::from(vec![1])).is_ok();
            eventually("impatient calls are served", || (0..100).all(|_| is_served()));
            is_over.store(true, Relaxed);
            for worker in workers {
                worker.wait().unwrap();
            }
        });
    }
}

/// Each thread uploads a table with its mask, filters it, and downloads the rest, again and again.
fn crowd(duration: Duration, max_bytes: usize, patience: Duration) {
    const THREADS: u64 = 24;
    // As 2 GiB is to 300 MB.
    let budget = max_bytes / 300 * 2147;
    let device = defaults().device_budget(budget).build().unwrap();
    let device = device.when_short(WhenShort::WaitFor(patience));
    let (noise, end) = (noise(&mut seeded(first_seed()), max_bytes), Instant::now() + duration);
    let job = |rows: usize| {
        let mask = BooleanArray::new(BooleanBuffer::new(noise.clone(), 0, rows), None);
        let values = Int32Array::new(noise.slice_with_length(0, 4 * rows).into(), None);
        let table =
            device.upload(&batch_of([Arc::new(values) as _, Arc::new(mask.clone()) as _]))?;
        let kept = device.filter(&table.columns()[0], &table.columns()[1])?;
        assert_eq!(device.download(&kept)?.len(), mask.true_count());
        Ok::<_, Error>(())
    };
    let outcomes = Mutex::new(Vec::new());
    thread::scope(|scope| {
        for index in 0..THREADS {
            let (job, outcomes, mut random) = (&job, &outcomes, seeded(first_seed() + 1 + index));
            scope.spawn(move || {
                while Instant::now() < end {
                    let outcome = job(log_uniform(&mut random, KIB, max_bytes) / 4);
                    outcomes.lock().unwrap().push(outcome.err());
                }
            });
        }
    });

    let outcomes = outcomes.into_inner().unwrap();
    let refusals: Vec<_> = outcomes.iter().flatten().map(Error::to_string).collect();
    println!(
        "crowd on {}: {THREADS} threads, {duration:?}, up to {max_bytes} bytes of {budget}, waiting \
         {patience:?}; {} of {} jobs refused: {refusals:#?}",
        device.info().name(),
        refusals.len(),
        outcomes.len(),
    );
    assert!(outcomes.len() > refusals.len());
    assert!(refusals.iter().all(|refusal| refusal.contains("for each other")));
}

#[test]
fn a_crowd_of_holders_is_refused_only_where_they_wait_for_each_other() {
    let seconds = |name, default| Duration::from_secs(setting(name, default) as u64);
    let (duration, patience) =
        (seconds("PINFRAME_SOAK_SECONDS", 2), seconds("PINFRAME_SOAK_WAIT_SECONDS", 20));
    let max_bytes = setting("PINFRAME_SOAK_MAX_BYTES", 4 * MIB);
    within(duration + 3 * patience + WATCHDOG, move || crowd(duration, max_bytes, patience));
}
