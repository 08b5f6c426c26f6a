//! Switches for comparing ways of sharing the link in one build. Each is a variable `TRIAL_<NAME>`,
//! and without any the device behaves as usual. `scripts/compare-sharing.sh` goes through them.

use std::env;
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;

pub(super) struct Trial {
    /// The longest bulk copy while small transfers are about.
    pub(super) piece_kib: Option<usize>,
    /// The sender queues its second copy as soon as a lane is done, not when its first one is.
    pub(super) refill: bool,
    /// The sender keeps two copies queued even while a lane is copying.
    pub(super) no_way: bool,
    /// The most pieces with the workers while small transfers are about.
    pub(super) workers: Option<usize>,
    /// Beside a bulk transfer a lane copies by kernel. It would wait for an application's kernel
    /// that fills the GPU, which has no guard here.
    pub(super) kernel: bool,
    /// Prints where a lane's time goes.
    pub(super) profile: bool,
}

pub(super) static TRIAL: LazyLock<Trial> = LazyLock::new(|| {
    let read = |name: &str| {
        let text = env::var(format!("TRIAL_{name}")).ok()?;
        Some(text.parse().ok().filter(|&it: &usize| it > 0).expect("a switch is 1 or more"))
    };
    Trial {
        piece_kib: read("PIECE_KIB"),
        refill: read("REFILL").is_some(),
        no_way: read("NO_WAY").is_some(),
        workers: read("WORKERS"),
        kernel: read("KERNEL").is_some(),
        profile: read("PROFILE").is_some(),
    }
});

const STEPS: [&str; 3] = ["staging", "queueing", "waiting"];
const SAMPLES_A_LINE: usize = 200;

/// Takes the times of [`STEPS`] for a small transfer that met a bulk one.
pub(super) fn note_lane(times: [Duration; 3]) {
    static SAMPLES: Mutex<Vec<[Duration; 3]>> = Mutex::new(Vec::new());
    let mut samples = SAMPLES.lock();
    samples.push(times);
    if samples.len() == SAMPLES_A_LINE {
        let summary = STEPS.iter().enumerate().map(|(step, name)| {
            samples.sort_by_key(|times| times[step]);
            let [p50, p99] = [50, 99].map(|share| samples[SAMPLES_A_LINE * share / 100][step]);
            format!("{name} p50 {p50:.1?} p99 {p99:.1?}")
        });
        eprintln!("lane: {}", summary.collect::<Vec<_>>().join(", "));
        samples.clear();
    }
}
