//! Runs each model under a random scheduler and under PCT. A failure prints a schedule to replay.

use std::env;

use pinframe_models::models;
use shuttle::scheduler::{PctScheduler, RandomScheduler, Schedule, Scheduler, Task, TaskId};
use shuttle::{Config, FailurePersistence, MaxSteps, Runner};

/// PCT finds a bug that needs up to this many orderings with a known probability.
const PCT_DEPTH: usize = 3;

fn executions() -> usize {
    env::var("PINFRAME_MODEL_EXECUTIONS")
        .map_or(5000, |text| text.parse().expect("PINFRAME_MODEL_EXECUTIONS is a number"))
}

/// Shuttle may wake a parked thread for no reason, which would hide most lost wake-ups. This scheduler
/// allows that only in every second execution.
struct FewerSpuriousWakes<S> {
    inner: S,
    wakes_spuriously: bool,
}

impl<S: Scheduler> Scheduler for FewerSpuriousWakes<S> {
    fn new_execution(&mut self) -> Option<Schedule> {
        self.wakes_spuriously = !self.wakes_spuriously;
        self.inner.new_execution()
    }

    fn next_task(
        &mut self,
        tasks: &[&Task],
        current: Option<TaskId>,
        is_yielding: bool,
    ) -> Option<TaskId> {
        let may_run = |task: &&Task| self.wakes_spuriously || task.runnable();
        let tasks: Vec<&Task> = tasks.iter().copied().filter(may_run).collect();
        self.inner.next_task(&tasks, current, is_yielding)
    }

    fn next_u64(&mut self) -> u64 {
        self.inner.next_u64()
    }
}

fn check(scheduler: impl Scheduler + 'static, model: fn()) {
    let mut config = Config::new();
    config.max_steps = MaxSteps::FailAfter(100_000);
    config.failure_persistence = FailurePersistence::Print;
    config.silence_warnings = true;
    Runner::new(FewerSpuriousWakes { inner: scheduler, wakes_spuriously: false }, config).run(
        move || {
            virtual_std::clock::reset();
            model();
        },
    );
}

macro_rules! models {
    ($($module:ident: $($model:ident),+;)+) => {$(
        mod $module {$(
            mod $model {
                use crate::*;

                #[test]
                fn random() {
                    check(RandomScheduler::new(executions()), models::$module::$model);
                }

                #[test]
                fn pct() {
                    check(PctScheduler::new(PCT_DEPTH, executions()), models::$module::$model);
                }
            }
        )+}
    )+};
}

models! {
    completion: tickets, cancellation, transfer;
    pools: device, device_with_room_for_one, device_room_of_an_export,
        host, host_with_an_abandoned_claim, host_with_retired_regions;
    wait_queue: order, cancellation, deadlines, device_loss, nested_work;
}
