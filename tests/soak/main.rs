//! Transfers, Parquet loads, expressions and training loaders, all at once on one device with tight budgets.
//!
//! It has a process to itself, so that it can tell whether memory grows. It leaves glibc's settings as a user has them.
//! `PINFRAME_SOAK_SECONDS` makes it longer, and `PINFRAME_SOAK_FILE_ROWS` larger.

#[allow(dead_code, reason = "other targets use the rest")]
#[path = "../suite/support/heap.rs"]
mod heap;
mod work;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use pinframe::{Device, Error, WhenShort};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rayon::ThreadPoolBuilder;

use crate::work::{KINDS, Workload};

const MIB: usize = 1 << 20;

/// The work rests after each phase, and the memory is then measured.
const PHASES: usize = 10;
/// A run this long has filled the caches halfway through. A shorter one can find only a large leak.
const LONG_RUN: Duration = Duration::from_secs(600);
const THREADS_OF_A_KIND: usize = 2;

/// What the process holds while no work is under way.
#[derive(Debug)]
struct Holdings {
    heap_bytes: usize,
    resident_bytes: usize,
    descriptors: usize,
}

#[derive(Debug, Default)]
struct Tally {
    checked: AtomicUsize,
    refused: AtomicUsize,
}

fn setting(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

/// Waits until all that was dropped is back in the pools, and empties those.
fn holdings_at_rest(device: &Device, host_used: usize) -> Holdings {
    let give_up = Instant::now() + Duration::from_secs(30);
    loop {
        device.trim().unwrap();
        let now = device.statistics();
        if (now.device.used, now.device.cached, now.host.used) == (0, 0, host_used) {
            break;
        }
        assert!(Instant::now() < give_up, "memory is still in use: {now:?}");
        thread::sleep(Duration::from_millis(10));
    }
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    Holdings {
        heap_bytes: heap::live_bytes(),
        resident_bytes: resident.trim_end_matches("kB").trim().parse::<usize>().unwrap() * 1024,
        descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
    }
}

#[test]
fn mixed_work_gives_no_wrong_byte_and_memory_does_not_grow() {
    let duration = Duration::from_secs(setting("PINFRAME_SOAK_SECONDS", 3) as u64);
    let workload = Workload::new(setting("PINFRAME_SOAK_FILE_ROWS", 20_000));
    let (budget, ring) = (workload.device_budget(), 16 * MIB);
    let builder = Device::builder().staging_bytes(ring).device_budget(budget);
    let builder = builder.pinned_budget(ring + budget / 2).host_budget(ring + budget + 16 * MIB);
    // A thread may wait for memory that it holds itself, so its patience must end.
    let device = builder.build().unwrap().when_short(WhenShort::WaitFor(Duration::from_millis(50)));
    let host_used = device.statistics().host.used;
    let tallies = KINDS.map(|_| Tally::default());
    // The threads last, as a service's do. New ones would each leave the test's own buffers in another of glibc's arenas.
    let threads =
        ThreadPoolBuilder::new().num_threads(THREADS_OF_A_KIND * KINDS.len()).build().unwrap();

    let mut holdings = Vec::new();
    for phase in 0..PHASES {
        let end = Instant::now() + duration / PHASES as u32;
        let work = |thread: usize| {
            let ((name, round), tally) =
                (KINDS[thread % KINDS.len()], &tallies[thread % KINDS.len()]);
            let mut random = StdRng::seed_from_u64((phase << 32 | thread) as u64);
            let mut has_succeeded = false;
            while Instant::now() < end || !has_succeeded {
                match round(&workload, &device, &mut random) {
                    Ok(()) => {
                        has_succeeded = true;
                        tally.checked.fetch_add(1, Relaxed)
                    }
                    Err(Error::OutOfMemory { .. } | Error::DoesNotFit { .. }) => {
                        assert!(end.elapsed().as_secs() < 120, "{name} never get their memory");
                        tally.refused.fetch_add(1, Relaxed)
                    }
                    Err(error) => panic!("{name}: {error}"),
                };
            }
        };
        threads.broadcast(|thread| work(thread.index()));
        holdings.push(holdings_at_rest(&device, host_used));
        println!("at rest after phase {phase}: {:?}", holdings[phase]);
    }

    let peak = device.statistics().device.peak;
    println!("on {}, at most {peak} of {budget} bytes in use", device.info().name());
    for ((name, _), tally) in KINDS.iter().zip(&tallies) {
        println!("{name}: {tally:?}");
    }
    assert!(peak <= budget);
    let (warm, last) = (&holdings[PHASES / 3 - 1], &holdings[PHASES - 1]);
    assert!(last.heap_bytes <= warm.heap_bytes + 16 * MIB);
    // Resident memory varies more, with the threads' stacks and the gaps in the heap.
    assert!(last.resident_bytes <= warm.resident_bytes + 64 * MIB);
    if duration >= LONG_RUN {
        let halfway = &holdings[PHASES / 2 - 1];
        assert!(last.heap_bytes <= halfway.heap_bytes + MIB);
        assert!(last.resident_bytes <= halfway.resident_bytes + 24 * MIB);
    }
    // A worker may still be ending a read that was abandoned.
    assert!(last.descriptors <= warm.descriptors + THREADS_OF_A_KIND * KINDS.len());
}
