//! Timing, and what is reported of it.

use std::time::{Duration, Instant};

use crate::Direction;

/// One row of results.
#[derive(Clone, Debug)]
pub struct Measurement {
    /// The case's name. If the case has several steps, the step's name follows a slash.
    pub case: String,
    /// The way that the bytes went.
    pub route: Route,
    /// The columns' bytes, each counted once and without padding. A case on the device counts the
    /// bytes read and the bytes written.
    pub bytes: usize,
    /// The number of timed runs.
    pub runs: usize,
    /// The seconds of the median run.
    pub seconds: f64,
    /// The seconds of the fastest run.
    pub min_seconds: f64,
    /// The seconds of the slowest run.
    pub max_seconds: f64,
    /// The median rate of one large copy, pinned or within the device, timed between the runs.
    pub ceiling_gb_per_s: f64,
    /// The median rate of one driver copy for each buffer with ordinary memory. It is timed between
    /// the runs, or once if it is slow. Only a transfer that runs alone has one.
    pub baseline_gb_per_s: Option<f64>,
    /// The percentiles of all the calls, where a run is the median of many. In a case of fairness,
    /// they cover the small transfers that overlapped the timed ones. In one of training, a call is
    /// an epoch's time divided by its steps.
    pub latency: Option<Latency>,
    /// The median time that a cold case took to open the device and pin its staging ring.
    pub setup_seconds: Option<f64>,
    /// The most host memory that the pool held, apart from the staging ring.
    pub held_bytes: Option<usize>,
    /// The median cost of a transfer that runs alone.
    pub cost: Option<Cost>,
    /// The same case on a device that does not pack, timed between the runs.
    pub unpacked: Option<Unpacked>,
    /// The application's kernels, in a case that floods the link beside them.
    pub kernels: Option<KernelRates>,
    /// The size of a run, in a case of training.
    pub epoch: Option<EpochSize>,
}

/// How much a training loader hands out in one epoch.
#[derive(Clone, Copy, Debug)]
pub struct EpochSize {
    /// The rows of all steps.
    pub rows: usize,
    /// The number of steps.
    pub steps: usize,
}

impl EpochSize {
    /// Returns the rate of an epoch that took this long.
    pub fn rows_per_s(self, seconds: f64) -> f64 {
        self.rows as f64 / seconds
    }
}

/// The median number of kernels that an application finishes in a second.
#[derive(Clone, Copy, Debug)]
pub struct KernelRates {
    /// The rate while the link is idle.
    pub alone: f64,
    /// The rate beside a flood of plain pinned copies.
    pub beside_copies: f64,
    /// The rate beside a flood of uploads.
    pub beside_uploads: f64,
    /// The rate at which the plain copies moved their bytes.
    pub copies_gb_per_s: f64,
}

/// The resources that one call takes, besides time.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    /// The CPU time of all the process's threads, including one that spins in the driver. It is
    /// unknown where other threads compute meanwhile.
    pub cpu_seconds: Option<f64>,
    /// The bytes that crossed the link.
    pub wire_bytes: usize,
}

/// A case with packing turned off.
#[derive(Clone, Copy, Debug)]
pub struct Unpacked {
    /// The seconds of the median run.
    pub seconds: f64,
    /// The CPU time, counted as in [`Cost::cpu_seconds`].
    pub cpu_seconds: Option<f64>,
}

/// The way that a case's bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// They go to the device.
    Upload,
    /// They go to the host.
    Download,
    /// Half of them go each way, at the same time.
    BothWays,
    /// They stay on the device.
    OnDevice,
    /// They are not touched, so there is no rate and no ceiling.
    Nowhere,
}

impl From<Direction> for Route {
    fn from(direction: Direction) -> Self {
        match direction {
            Direction::Upload => Self::Upload,
            Direction::Download => Self::Download,
        }
    }
}

/// Percentiles of single calls, in microseconds.
#[derive(Clone, Copy, Debug)]
pub struct Latency {
    /// The median.
    pub p50_us: f64,
    /// The 99th percentile.
    pub p99_us: f64,
    /// The number of calls that the percentiles cover.
    pub calls: usize,
}

impl Latency {
    /// Finds the percentiles from the seconds of each call, if there was any call.
    pub(crate) fn of(calls: &[f64]) -> Option<Self> {
        (!calls.is_empty()).then(|| Self {
            p50_us: median(calls) * 1e6,
            p99_us: quantile(calls, 0.99) * 1e6,
            calls: calls.len(),
        })
    }
}

impl Measurement {
    /// Fills in the fields that every case has, from the seconds of its runs and the rates of its
    /// ceilings.
    pub(crate) fn new(
        case: String,
        route: Route,
        bytes: usize,
        runs: &[f64],
        ceilings: &[f64],
    ) -> Self {
        Self {
            case,
            route,
            bytes,
            runs: runs.len(),
            seconds: median(runs),
            min_seconds: quantile(runs, 0.0),
            max_seconds: quantile(runs, 1.0),
            ceiling_gb_per_s: median(ceilings),
            baseline_gb_per_s: None,
            latency: None,
            setup_seconds: None,
            held_bytes: None,
            cost: None,
            unpacked: None,
            kernels: None,
            epoch: None,
        }
    }

    /// Returns the median rate, which is NaN where nothing moves.
    pub fn gb_per_s(&self) -> f64 {
        if self.route == Route::Nowhere { f64::NAN } else { gb_per_s(self.bytes, self.seconds) }
    }

    /// Returns the median rate as a share of the ceiling.
    pub fn of_ceiling(&self) -> f64 {
        self.gb_per_s() / self.ceiling_gb_per_s
    }

    /// Returns the median rate as a multiple of the baseline.
    pub fn over_baseline(&self) -> Option<f64> {
        self.baseline_gb_per_s.map(|baseline| self.gb_per_s() / baseline)
    }
}

pub(crate) fn gb_per_s(bytes: usize, seconds: f64) -> f64 {
    bytes as f64 / seconds / 1e9
}

/// Returns the seconds that a call takes. It also returns the result, so that dropping that is not
/// timed.
pub(crate) fn timed<T, E>(call: impl FnOnce() -> Result<T, E>) -> Result<(f64, T), E> {
    let start = Instant::now();
    let result = call()?;
    Ok((start.elapsed().as_secs_f64(), result))
}

/// Returns the CPU time that all the threads of the process have used.
pub(crate) fn process_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Returns the smallest sample that at least this share of the samples do not exceed.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * share).ceil() as usize).saturating_sub(1)]
}

/// Returns the middle sample, or the mean of the middle two.
pub fn median(samples: &[f64]) -> f64 {
    (quantile(samples, 0.5) + quantile(samples, 0.5 + 0.25 / samples.len() as f64)) / 2.0
}
