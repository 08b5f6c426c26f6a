//! Many tasks on one device with tight budgets, on the bare driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, thread};

use arrow_array::{Array, ArrayRef, BooleanArray, Int32Array};
use arrow_buffer::{BooleanBuffer, Buffer, ScalarBuffer};
use arrow_schema::DataType;
use futures::future::try_join_all;
use pinframe::{Device, DownloadOptions, Transfer};
use rand::Rng;

use crate::support::arrays::noise;
use crate::support::rig::defaults;
use crate::support::seeds::{Random, first_seed, seeded};
use crate::support::watch::{WATCHDOG, await_rest, eventually, used, within};
use crate::support::{KIB, MIB, PATIENTLY};

const TASKS: usize = 64;

struct Soak {
    device: Device,
    /// Every source is a slice of one of these, from somewhere in its first MiB.
    noise: Buffer,
    narrow: Buffer,
    max_bytes: usize,
    end: Instant,
    checked: AtomicUsize,
    checked_bytes: AtomicUsize,
    computed: AtomicUsize,
    cancelled: AtomicUsize,
}

/// The highest values that the monitor saw.
#[derive(Default)]
struct Peaks {
    device_used: usize,
    device_held: usize,
    pinned_held: usize,
    host_held: usize,
    waiting: usize,
}

pub(crate) fn setting(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

pub(crate) fn log_uniform(random: &mut Random, least: usize, most: usize) -> usize {
    (least as f64 * (most as f64 / least as f64).powf(random.random())) as usize
}

impl Soak {
    async fn task(self: Arc<Self>, mut random: Random) {
        loop {
            let outcome = self.round(&mut random).await;
            outcome.map_or(&self.cancelled, |()| &self.checked).fetch_add(1, Relaxed);
            if Instant::now() >= self.end {
                return;
            }
        }
    }

    /// One trip there and back. A tenth end early, with one of their steps dropped.
    async fn round(&self, random: &mut Random) -> Option<()> {
        let device = &self.device;
        let bytes = log_uniform(random, KIB, self.max_bytes);
        let (start, rows) = (random.random_range(0..MIB / 4), bytes / 4);
        let bits = if random.random() { &self.noise } else { &self.narrow };
        let values = ScalarBuffer::new(bits.clone(), start, rows);
        let mut expected: ArrayRef = Arc::new(Int32Array::new(values, None));
        // A task that waits for device memory while it holds some must hold too little to keep
        // the first in line waiting for good.
        let computes = bytes <= self.max_bytes / TASKS && random.random_bool(0.3);
        let doomed =
            random.random_bool(0.1).then(|| random.random_range(0..2 + usize::from(computes)));
        let longest_fuse = 20_000_000 + 2 * bytes;
        let fuse = Duration::from_nanos(log_uniform(random, 1_000, longest_fuse) as u64);
        let fuse_of = |step| (doomed == Some(step)).then_some(fuse);

        let mut resident = run(device.upload_async(&expected), fuse_of(0)).await?;
        if computes {
            let job = if random.random() {
                let mask =
                    BooleanArray::new(BooleanBuffer::new(self.noise.clone(), start, rows), None);
                expected = arrow_select::filter::filter(&expected, &mask).unwrap();
                device.filter_async(&resident, &run(device.upload_async(&mask), None).await?)
            } else {
                expected = arrow_cast::cast(&expected, &DataType::Int64).unwrap();
                device.cast_async(&resident, &DataType::Int64)
            };
            resident = run(job, fuse_of(2)).await?;
            self.computed.fetch_add(1, Relaxed);
        }
        let options = DownloadOptions::new().pinned(random.random_bool(0.8));
        let download = device.download_with_async(&resident, &options);
        drop(resident);
        let back = run(download, fuse_of(1)).await?;
        // Without nulls, this is one `memcmp`.
        assert!(back.to_data() == expected.to_data(), "wrong bytes among {bytes}");
        self.checked_bytes.fetch_add(bytes, Relaxed);
        Some(())
    }
}

/// Awaits the transfer, or drops it when the fuse has burnt down.
async fn run<T: Send + 'static>(transfer: Transfer<T>, fuse: Option<Duration>) -> Option<T> {
    match fuse {
        None => return Some(transfer.await.unwrap()),
        // Finer than tokio's timer.
        Some(fuse) if fuse < Duration::from_millis(1) => thread::sleep(fuse),
        Some(fuse) => tokio::time::sleep(fuse).await,
    }
    None
}

fn monitor(device: &Device, stop: &AtomicBool) -> Peaks {
    let mut peaks = Peaks::default();
    while !stop.load(Relaxed) {
        let now = device.statistics();
        peaks = Peaks {
            device_used: peaks.device_used.max(now.device.used).max(now.device.peak),
            device_held: peaks.device_held.max(now.device.used + now.device.cached),
            pinned_held: peaks.pinned_held.max(now.pinned.used + now.pinned.cached),
            host_held: peaks.host_held.max(now.host.used + now.host.cached),
            waiting: peaks.waiting.max(now.waiting_for_memory),
        };
        thread::sleep(Duration::from_millis(2));
    }
    peaks
}

fn soak(duration: Duration, max_bytes: usize) {
    let ring = (2 * max_bytes).min(256 * MIB);
    let builder = defaults().staging_bytes(ring).device_budget(4 * max_bytes);
    let builder = builder.pinned_budget(ring + 2 * max_bytes).host_budget(ring + 3 * max_bytes);
    let device = builder.build().unwrap();
    let at_rest = used(&device);
    let noise = noise(&mut seeded(first_seed()), max_bytes + MIB);
    let soak = Arc::new(Soak {
        device: device.when_short(PATIENTLY),
        narrow: noise.typed_data::<i32>().iter().map(|value| value >> 24).collect(),
        noise,
        max_bytes,
        end: Instant::now() + duration,
        checked: AtomicUsize::new(0),
        checked_bytes: AtomicUsize::new(0),
        computed: AtomicUsize::new(0),
        cancelled: AtomicUsize::new(0),
    });
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_time().build().unwrap();
    let task = |index| runtime.spawn(soak.clone().task(seeded(first_seed() + 1 + index as u64)));
    let stop = AtomicBool::new(false);
    let peaks = thread::scope(|scope| {
        let monitor = scope.spawn(|| monitor(&device, &stop));
        let outcome = runtime.block_on(try_join_all((0..TASKS).map(task)));
        stop.store(true, Relaxed);
        outcome.unwrap();
        monitor.join().unwrap()
    });

    let (settings, statistics) = (device.settings(), device.statistics());
    println!(
        "soak on {}: {TASKS} tasks, {duration:?}, up to {max_bytes} bytes; {:?} round trips of {:?} \
         bytes checked, {:?} filters and casts, {:?} cancelled ({} transfers cut short), {} pin \
         fallbacks, {} bytes packed; highest: {} waiting, device used {} and used + cached {} of {}, pinned {} of \
         {}, host {} of {}",
        device.info().name(),
        soak.checked,
        soak.checked_bytes,
        soak.computed,
        soak.cancelled,
        statistics.uploads.cancellations + statistics.downloads.cancellations,
        statistics.pin_fallbacks,
        statistics.uploads.packed_bytes + statistics.downloads.packed_bytes,
        peaks.waiting,
        peaks.device_used,
        peaks.device_held,
        settings.device_budget,
        peaks.pinned_held,
        settings.pinned_budget,
        peaks.host_held,
        settings.host_budget,
    );
    assert!(soak.checked.load(Relaxed) > 0);
    assert!(peaks.device_used <= settings.device_budget);
    assert!(peaks.pinned_held <= settings.pinned_budget);
    assert!(peaks.host_held <= settings.host_budget);
    await_rest(&device, at_rest);
    eventually("a trim empties the caches", || {
        device.trim().unwrap();
        let statistics = device.statistics();
        (statistics.device.cached, statistics.host.cached) == (0, 0)
    });
}

#[test]
fn sixty_four_tasks_under_tight_budgets() {
    let duration = Duration::from_secs(setting("PINFRAME_SOAK_SECONDS", 2) as u64);
    let max_bytes = setting("PINFRAME_SOAK_MAX_BYTES", 4 * MIB);
    assert!(max_bytes >= MIB, "PINFRAME_SOAK_MAX_BYTES must be at least 1 MiB");
    within(duration + WATCHDOG, move || soak(duration, max_bytes));
}
