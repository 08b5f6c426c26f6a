//! Under failing driver calls, tight budgets and many threads, an operation gives its usual answer
//! or a typed error, and leaves nothing behind.

use std::thread;
use std::time::{Duration, Instant};

use arrow_array::{BooleanArray, Int64Array, RecordBatch};
use arrow_schema::DataType;
use pinframe::testing::{Fault, Strict};
use pinframe::{
    Device, DeviceBatch, DeviceColumn, DeviceTable, Error, MatrixOptions, MemoryKind, Result,
};

use crate::support::arrays;
use crate::support::inputs::{indices, shared, split};
use crate::support::rig::{miniature, standard, with_device, with_driver};
use crate::support::rows::Rows;
use crate::support::samples::{batch_of, schema_of};
use crate::support::schemas::{containers_of, dictionary};
use crate::support::seeds::{first_seed, on_failure, seeded};

const ROWS: usize = 120;

struct Inputs {
    /// Two batches with dictionaries that differ.
    nested: DeviceTable,
    numbers: DeviceTable,
    text: DeviceColumn,
    mask: DeviceColumn,
    indices: DeviceColumn,
}

impl Inputs {
    fn on(device: &Device) -> Self {
        use DataType::*;
        let random = &mut seeded(1);
        let mut types = containers_of(&Int8);
        types.retain(|data_type| {
            matches!(data_type, ListView(_) | Union(_, arrow_schema::UnionMode::Dense))
                || matches!(data_type, RunEndEncoded(ends, _) if ends.data_type() == &Int32)
        });
        let schema = schema_of(
            [Utf8View, DataType::new_list(Utf8, true), dictionary(Int16, Utf8)]
                .into_iter()
                .chain(types),
        );
        let nested = [(); 2].map(|()| arrays::batch(random, &schema, 70));
        let numbers =
            shared(Int64Array::from_iter((0..ROWS as i64).map(|n| (n % 5 > 0).then_some(n))));
        let text = arrow_cast::cast(&numbers, &Utf8).unwrap();
        Self {
            nested: device.upload(&nested).unwrap().slice(3, ROWS).unwrap(),
            numbers: device
                .upload(&split(&batch_of([numbers.clone(), numbers]), &[50, 70]))
                .unwrap(),
            text: device.upload(&text).unwrap(),
            mask: device
                .upload(&BooleanArray::from_iter((0..ROWS).map(|row| row % 3 == 0)))
                .unwrap(),
            indices: device.upload(&indices(random, ROWS, 30, 0.2).1).unwrap(),
        }
    }
}

type Operation = fn(&Device, &Inputs) -> Result<DeviceTable>;

fn table(column: DeviceColumn) -> Result<DeviceTable> {
    Ok(DeviceBatch::from_columns([("result", column)])?.into())
}

const OPERATIONS: [(&str, Operation); 12] = [
    ("slice", |_, inputs| inputs.nested.slice(5, 9)),
    ("contiguous", |device, inputs| Ok(device.contiguous(&inputs.nested)?.into())),
    ("take", |device, inputs| Ok(device.take(&inputs.nested, &inputs.indices)?.into())),
    ("filter", |device, inputs| device.filter(&inputs.nested, &inputs.mask)),
    ("bits", |device, inputs| table(device.to_boolean(&device.to_bytes(&inputs.mask)?)?)),
    ("validity", |device, Inputs { text, mask, .. }| {
        let masked = device.with_validity(mask, &device.all_valid(&[text, mask])?)?;
        table(masked.slice(0, device.null_count(&masked)?)?)
    }),
    ("fill numbers", |device, inputs| device.fill_null(&inputs.numbers, 7)),
    ("fill text", |device, inputs| table(device.fill_null(&inputs.text, "none")?)),
    ("cast", |device, inputs| device.cast(&inputs.numbers, &DataType::Float16)),
    ("lossy cast", |device, inputs| device.cast_lossy(&inputs.numbers, &DataType::Int8)),
    ("shrink", |device, inputs| device.shrink(&inputs.numbers)),
    ("matrix", |device, inputs| {
        let options = MatrixOptions::new(DataType::Float32).fill(-1);
        table(device.matrix(&inputs.numbers, &options)?.into_values())
    }),
];

fn run(device: &Device, inputs: &Inputs, operation: Operation) -> Result<Vec<RecordBatch>> {
    device.download(&operation(device, inputs)?)
}

/// Each operation with the rows that it gives undisturbed, which the other tests judge.
fn with_answers() -> [(&'static str, Operation, Rows); 12] {
    let device = standard().build().unwrap();
    let inputs = Inputs::on(&device);
    let answer = |operation| Rows::of(&run(&device, &inputs, operation).unwrap());
    OPERATIONS.map(|(name, operation)| (name, operation, answer(operation)))
}

/// Runs an operation with a fault at its nth call, and says whether the fault was reached.
fn disturb(
    device: &Device,
    strict: &Strict,
    inputs: &Inputs,
    (operation, answer): (Operation, &Rows),
    call: u64,
    fault: Fault,
) -> bool {
    let _note = on_failure(format!("{fault:?} at call {call}"));
    let injected = strict.faults_injected();
    strict.fail_nth(call, fault);
    let outcome = run(device, inputs, operation);
    strict.clear_faults();
    let reached = strict.faults_injected() > injected;
    match (outcome, fault) {
        // A refused pin or a failed free need not fail the operation.
        (Ok(back), _) => answer.assert_in(&back),
        (Err(Error::DeviceLost { .. }), Fault::Fatal)
        | (Err(Error::OutOfMemory { .. }), Fault::OutOfMemory)
        | (Err(Error::Driver { .. }), Fault::OutOfMemory | Fault::Transient) => assert!(reached),
        (Err(error), _) => panic!("{error:?}"),
    }
    reached
}

/// The bytes and the allocations in use on the device.
fn held(device: &Device, strict: &Strict) -> (usize, usize) {
    device.trim().unwrap();
    (device.statistics().device.used, strict.live().allocations)
}

fn recovers_at_each_call(strict: Strict, fault: Fault) {
    let answers = with_answers();
    with_driver(standard(), strict, |device, strict| {
        let inputs = Inputs::on(device);
        let before = held(device, strict);
        for (name, operation, answer) in &answers {
            let _note = on_failure(format!("in {name}"));
            let calls = (0..).take_while(|&call| {
                let reached = disturb(device, strict, &inputs, (*operation, answer), call, fault);
                // Memory comes back once the work that a failed call had queued is done.
                let give_up = Instant::now() + Duration::from_secs(60);
                while held(device, strict) != before {
                    assert!(Instant::now() < give_up, "a leak after call {call}");
                    thread::yield_now();
                }
                assert_eq!(strict.violations(), Vec::<String>::new(), "after call {call}");
                reached
            });
            assert_ne!(calls.count(), 0, "no fault was injected");
        }
    });
}

#[test]
fn a_transient_failure_at_each_call() {
    recovers_at_each_call(Strict::with_delays(first_seed()), Fault::Transient);
}

#[test]
fn running_out_of_memory_at_each_call() {
    recovers_at_each_call(Strict::new(), Fault::OutOfMemory);
}

/// Each needs a new device, so the calls are sampled.
#[test]
fn a_fatal_failure_early_and_late() {
    for (name, operation, answer) in with_answers() {
        let _note = on_failure(format!("in {name}"));
        let (mut call, mut reached) = (first_seed() % 3, true);
        while reached {
            with_device(miniature().threads(1).streams(1), |device, strict| {
                let inputs = Inputs::on(device);
                reached =
                    disturb(device, strict, &inputs, (operation, &answer), call, Fault::Fatal);
                if reached {
                    assert_fails!(run(device, &inputs, operation), Error::DeviceLost { .. });
                }
            });
            call = 2 * call + 3;
        }
    }
}

#[test]
fn every_amount_of_room_up_to_enough() {
    const BUDGET: usize = 1 << 20;
    let answers = with_answers();
    with_device(standard().device_budget(BUDGET), |device, _| {
        let inputs = Inputs::on(device);
        let free = BUDGET - device.statistics().device.used;
        for (name, operation, answer) in &answers {
            let mut rooms = (0..free).step_by(128);
            let enough = rooms.find(|room| {
                let _note = on_failure(format!("in {name}, with {room} bytes"));
                // This fits only if the last attempt kept nothing.
                let _ballast = device.allocate::<u8>(free - room).unwrap();
                match run(device, &inputs, *operation) {
                    Ok(back) => answer.assert_in(&back),
                    Err(Error::OutOfMemory {
                        memory: MemoryKind::Device, budget: BUDGET, ..
                    }) => return false,
                    Err(error) => panic!("{error:?}"),
                }
                true
            });
            assert!(enough.is_some(), "{name} never fits");
        }
        assert!(device.statistics().device.peak <= BUDGET);
    });
}

#[test]
fn many_threads_share_inputs_that_are_still_being_written() {
    let answers = with_answers();
    for builder in [standard(), miniature()] {
        with_driver(builder, Strict::with_delays(first_seed()), |device, _| {
            let mut inputs = Inputs::on(device);
            inputs.mask = device.to_boolean(&device.to_bytes(&inputs.mask).unwrap()).unwrap();
            let floats = device.cast_lossy(&inputs.numbers, &DataType::Float32).unwrap();
            inputs.numbers = device.cast_lossy(&floats, &DataType::Int64).unwrap();
            thread::scope(|scope| {
                for first in 0..8 {
                    let (inputs, turns) = (&inputs, answers.iter().cycle().skip(first).take(24));
                    scope.spawn(move || {
                        for (name, operation, answer) in turns {
                            let _note = on_failure(format!("in {name}"));
                            // Dropped while its kernels are queued.
                            operation(device, inputs).unwrap();
                            answer.assert_in(&run(device, inputs, *operation).unwrap());
                        }
                    });
                }
            });
        });
    }
}
