//! Each public function is one execution of a model, and panics if a guarantee is broken.

pub mod completion;
pub(crate) mod ledger;
pub mod pools;
mod rig;
pub mod wait_queue;

use shuttle::rand::{Rng, thread_rng};

/// Makes a random choice that a replay of the schedule repeats.
fn one_of<T: Copy>(choices: &[T]) -> T {
    choices[thread_rng().gen_range(0..choices.len())]
}

fn maybe() -> bool {
    one_of(&[false, true])
}
