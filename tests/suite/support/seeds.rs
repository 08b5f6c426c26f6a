//! Seeded cases that can be replayed one at a time.

use std::{env, thread};

use rand::SeedableRng;
pub(crate) use rand::rngs::SmallRng as Random;

/// Runs `property` once for each of `cases` seeds, and names the seed that fails.
pub(crate) fn for_each_seed(cases: u64, mut property: impl FnMut(&mut Random)) {
    let cases = setting("PINFRAME_TEST_CASES").unwrap_or(cases);
    assert!(cases > 0, "PINFRAME_TEST_CASES must be at least 1");
    for case in 0..cases {
        let seed = first_seed().wrapping_add(case);
        let _note =
            on_failure(format!("replay with PINFRAME_TEST_SEED={seed} PINFRAME_TEST_CASES=1"));
        property(&mut seeded(seed));
    }
}

pub(crate) fn first_seed() -> u64 {
    setting("PINFRAME_TEST_SEED").unwrap_or(0)
}

pub(crate) fn seeded(seed: u64) -> Random {
    Random::seed_from_u64(seed)
}

/// Prints `note` if the test fails while the returned guard is alive.
pub(crate) fn on_failure(note: String) -> impl Drop {
    struct Note(String);
    impl Drop for Note {
        fn drop(&mut self) {
            if thread::panicking() {
                eprintln!("note: {}", self.0);
            }
        }
    }
    Note(note)
}

fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    match text.parse() {
        Ok(number) => Some(number),
        Err(_) => panic!("{name} must be a whole number, not {text:?}"),
    }
}
