//! What only a whole process shows: forks, exits and idling.
//!
//! Each test runs again in a process of its own, where no other test's threads get in the way.

use std::io::{self, Read, Write};
use std::panic::{self, AssertUnwindSafe};
use std::process::{self, Command};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs, iter, mem, thread};

use arrow_array::Int64Array;
use futures::FutureExt;
use parquet::arrow::ArrowWriter;
use pinframe::testing::{Resources, Strict};
use pinframe::{Device, DeviceSelector, Error, ErrorKind, Loader, MemoryKind, Result, Statistics};

use crate::support::oracle::assert_same_array;
use crate::support::rig::standard;
use crate::support::routes::Route;
use crate::support::samples::{batch_of, integers, round_trip, to_ordinary_memory};
use crate::support::watch::{WATCHDOG, await_waiters, eventually};
use crate::support::{KIB, MIB, PATIENTLY};

const IN_OWN_PROCESS: &str = "PINFRAME_TEST_IN_OWN_PROCESS";

/// Runs the test called `name` in a new process, which must end well and say nothing on stderr.
fn in_own_process(name: &str, test: impl FnOnce()) {
    const STARTED: &str = "started in its own process";
    if env::var_os(IN_OWN_PROCESS).is_some() {
        die_after(WATCHDOG.as_secs());
        println!("{STARTED}");
        return test();
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", &format!("processes::{name}"), "--nocapture"])
        .env(IN_OWN_PROCESS, "1")
        .output()
        .unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    let ended_well = output.status.success() && stdout.contains(STARTED) && stderr.is_empty();
    assert!(ended_well, "{}\n{stdout}\n{stderr}", output.status);
}

fn die_after(seconds: u64) {
    // SAFETY: it only sets this process's timer.
    unsafe { libc::alarm(seconds as u32) };
}

/// Gives `inherited` to `child` in a fork, and back to the parent once that has ended well.
fn in_a_fork<T>(inherited: T, child: impl FnOnce(T)) -> T {
    // SAFETY: the child runs the code under test and exits, without returning to the harness.
    let id = unsafe { libc::fork() };
    assert!(id >= 0, "cannot fork");
    if id == 0 {
        die_after(WATCHDOG.as_secs() / 3);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| child(inherited)));
        // SAFETY: `exit` is how a real child ends, and it runs the library's exit handlers.
        unsafe { libc::exit(i32::from(outcome.is_err())) }
    }
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    assert_eq!(unsafe { libc::waitpid(id, &mut status, 0) }, id);
    assert_eq!(status, 0, "the forked child's wait status");
    inherited
}

#[track_caller]
fn assert_forked<T>(outcome: Result<T>) {
    let error = outcome.err().expect("an error");
    assert!(matches!(error, Error::Forked { .. }), "{error:?}");
    assert!(error.to_string().contains("fork"), "{error}");
    assert_eq!(error.kind(), ErrorKind::DeviceLost);
}

#[test]
fn every_call_in_a_forked_child_names_the_fork() {
    in_own_process("every_call_in_a_forked_child_names_the_fork", || {
        let (device, source) = (standard().build().unwrap(), integers(1, 2 * MIB));
        let column = device.upload(&source).unwrap();
        let result = device.download(&column).unwrap();
        let batch = batch_of([source.clone()]);
        let (device, column, result) = in_a_fork((device, column, result), |inherited| {
            let (device, column, _) = &inherited;
            assert_forked(device.upload(&source));
            assert_forked(device.upload(&source.slice(0, 1)));
            assert_forked(device.download(column));
            assert_forked(device.upload_async(&source).wait());
            assert_forked(device.download_async(column).now_or_never().unwrap());
            assert_forked(device.spawn(|_| Ok(())).wait());
            assert_forked(device.upload_stream([&batch]).next().unwrap());
            assert_forked(device.shrink(column));
            assert_forked(device.concat(&[column.clone(), column.clone()]));
            assert_forked(device.wait_for(column));
            assert_forked(device.allocate::<u8>(1));
            assert_forked(device.allocate_pinned::<u8>(1));
            assert_forked(device.reserve(MemoryKind::Device, MIB));
            assert_forked(device.reserve(MemoryKind::Pinned, MIB));
            assert_forked(device.trim());
            assert_forked(device.health());
            assert_eq!(device.statistics(), Statistics::default());
            if let DeviceSelector::Cuda(ordinal) = device.info().selector() {
                assert_forked(Device::cuda(ordinal));
            }
            drop(inherited);
        });
        assert_same_array(&result, &source);
        assert_same_array(&device.download_async(&column).wait().unwrap(), &source);
    });
}

#[test]
fn a_forked_child_cannot_open_even_a_host_device() {
    in_own_process("a_forked_child_cannot_open_even_a_host_device", || {
        let _parents = standard().build().unwrap();
        in_a_fork((), |()| {
            let host = Device::builder().device(DeviceSelector::Host).build();
            assert!(matches!(host, Err(Error::Forked { .. })), "{host:?}");
        });
    });
}

#[test]
fn a_forked_child_reads_files_without_its_parents_threads() {
    in_own_process("a_forked_child_reads_files_without_its_parents_threads", || {
        let source = batch_of([integers(0, 64 * KIB)]);
        let mut writer = ArrowWriter::try_new(Vec::new(), source.schema(), None).unwrap();
        for _ in 0..2 {
            writer.write(&source).and_then(|()| writer.flush()).unwrap();
        }
        let file = writer.into_inner().unwrap();
        let read = || Loader::bytes(file.clone()).open().unwrap().read();
        let mut begun = read();
        begun.next().unwrap().unwrap();
        let _ = in_a_fork((read(), begun), |(unread, mut begun)| {
            assert!(begun.next().unwrap().unwrap_err().to_string().contains("a forked child"));
            assert!(begun.next().is_none());
            for batches in [unread, read()] {
                assert_eq!(
                    batches.collect::<Result<Vec<_>>>().unwrap(),
                    [source.clone(), source.clone()]
                );
            }
        });
    });
}

#[test]
fn a_fork_with_transfers_in_flight_disturbs_none_of_them() {
    in_own_process("a_fork_with_transfers_in_flight_disturbs_none_of_them", || {
        let (strict, source) = (Strict::new(), integers(1, 8 * MIB));
        let device = standard().device_budget(28 * MIB).strict(&strict).build().unwrap();
        let column = device.upload(&source).unwrap();
        let finished = device.upload_async(&source.slice(0, KIB));
        eventually("the first upload finishes", || finished.is_finished());

        let held = strict.hold_copies();
        let uploads = [(); 2].map(|()| device.upload_async(&source));
        let download = device.download_async(&column);
        Route::StagedUpload.await_queued(&device, 16 * MIB);
        Route::DirectDownload.await_queued(&device, 8 * MIB);
        let waiter = device.when_short(PATIENTLY).upload_async(&source);
        await_waiters(&device, 1);

        let inherited = (device, column, finished, uploads, download, waiter);
        let (device, _, _, uploads, download, waiter) = in_a_fork(inherited, |inherited| {
            let (device, column, finished, [polled, dropped], download, waiter) = inherited;
            assert_forked(polled.now_or_never().unwrap());
            assert_forked(download.wait());
            drop((dropped, waiter, finished, column, device));
        });
        drop(held);
        assert_same_array(&download.wait().unwrap(), &source);
        for upload in uploads.into_iter().chain([waiter]) {
            assert_same_array(&device.download(&upload.wait().unwrap()).unwrap(), &source);
        }
        round_trip(&device, &strict, &source);
        assert_eq!(strict.violations(), Vec::<String>::new());
    });
}

/// The process's mapped and resident bytes.
#[cfg(target_os = "linux")]
fn mapped_and_resident() -> [usize; 2] {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    ["VmSize:", "VmRSS:"].map(|key| {
        let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * KIB
    })
}

#[test]
#[cfg(target_os = "linux")]
fn a_child_reads_results_and_inherits_neither_ring_nor_cache() {
    in_own_process("a_child_reads_results_and_inherits_neither_ring_nor_cache", || {
        let (strict, source) = (Strict::new(), integers(1, 3 * MIB + 8));
        let device = standard().staging_bytes(32 * MIB).strict(&strict).build().unwrap();
        let (ring, column) = (device.statistics().pinned.used, device.upload(&source).unwrap());
        // A second fork finds the first one's results, and new ones.
        let mut results = Vec::new();
        for _ in 0..2 {
            device.trim().unwrap();
            results.push(device.download(&column).unwrap());
            results.push(device.download_with(&column, &to_ordinary_memory()).unwrap());
            device.reserve(MemoryKind::Pinned, 128 * MIB).unwrap();
            let (mut from_child, mut to_parent) = io::pipe().unwrap();
            results = in_a_fork(results, |results| {
                to_parent.write_all(&mapped_and_resident()[0].to_le_bytes()).unwrap();
                for result in results {
                    assert_same_array(&result, &source);
                }
            });
            let mut in_child = [0; 8];
            from_child.read_exact(&mut in_child).unwrap();
            let left_out = mapped_and_resident()[0].saturating_sub(usize::from_le_bytes(in_child));
            assert!(left_out >= ring + 127 * MIB, "the child lacks only {left_out} bytes");

            // The results are unpinned, and the cache is not.
            let pinned = device.statistics().pinned;
            assert_eq!((pinned.used, pinned.cached), (ring, 128 * MIB));
            assert_eq!(strict.live().pinned_regions, 2);
        }
        for result in results {
            round_trip(&device, &strict, &result);
            assert_same_array(&result, &source);
        }
        device.trim().unwrap();
        assert_eq!((device.statistics().host.used, device.statistics().host.cached), (ring, 0));
        assert_eq!(strict.violations(), Vec::<String>::new());
    });
}

#[test]
fn a_child_reads_the_results_that_other_threads_have_just_made() {
    in_own_process("a_child_reads_the_results_that_other_threads_have_just_made", || {
        let (device, is_over) = (standard().build().unwrap(), AtomicBool::new(false));
        let ring = device.statistics().host.used;
        let sources = [KIB, 256 * KIB, 3 * MIB].map(|bytes| integers(1, bytes));
        let latest = sources.each_ref().map(|source| Mutex::new(source.clone()));
        thread::scope(|scope| {
            for latest in &latest {
                scope.spawn(|| {
                    while !is_over.load(Ordering::Relaxed) {
                        let last = latest.lock().unwrap().clone();
                        let next = device.download(&device.upload(&last).unwrap()).unwrap();
                        let _last = mem::replace(&mut *latest.lock().unwrap(), next);
                    }
                });
            }
            let forks = panic::catch_unwind(AssertUnwindSafe(|| {
                for _ in 0..30 {
                    in_a_fork((), |()| {
                        // A thread that held its lock at the fork holds it for ever.
                        for (latest, source) in latest.iter().zip(&sources) {
                            assert!(latest.try_lock().map_or(true, |result| **result == **source));
                        }
                    });
                }
            }));
            is_over.store(true, Ordering::Relaxed);
            forks.unwrap();
        });
        for (latest, source) in latest.into_iter().zip(&sources) {
            assert_same_array(&latest.into_inner().unwrap(), source);
        }
        eventually("only the ring is left", || {
            device.trim().unwrap();
            let host = device.statistics().host;
            host.used + host.cached == ring
        });
    });
}

#[test]
fn a_pinned_buffer_stays_pinned_over_a_fork_and_is_then_staged() {
    in_own_process("a_pinned_buffer_stays_pinned_over_a_fork_and_is_then_staged", || {
        let device = standard().build().unwrap();
        let ring = device.statistics().pinned.used;
        let mut buffer = device.allocate_pinned::<i64>(MIB / 4).unwrap();
        buffer.fill(1);
        let mut buffer =
            in_a_fork(buffer, |buffer| assert!(buffer.iter().all(|&value| value == 1)));
        assert_eq!(device.statistics().pinned.used, ring + 2 * MIB);
        // Before Linux 5.9, this write goes to other pages than the device would read.
        buffer.fill(2);
        let source = Int64Array::new(buffer.into(), None);
        let resident = device.upload(&source).unwrap();
        assert_eq!(device.statistics().uploads.direct_bytes, 0);
        eventually("it is unpinned", || device.statistics().pinned.used == ring);
        assert_same_array(&device.download(&resident).unwrap(), &source);
    });
}

#[test]
fn a_result_that_is_about_to_be_unpinned_is_not_adopted() {
    in_own_process("a_result_that_is_about_to_be_unpinned_is_not_adopted", || {
        let device = standard().build().unwrap();
        // It shares the result's region, and keeps that pinned over the fork.
        let _buffer = device.allocate_pinned::<u8>(64).unwrap();
        let result = device.download(&device.upload(&integers(1, KIB)).unwrap()).unwrap();
        let result = in_a_fork(result, |result| assert_eq!(result.len(), KIB / 8));
        let address = result.to_data().buffers()[0].as_ptr() as u64;
        // SAFETY: the result owns these bytes, and nothing writes them.
        let adopted = unsafe { device.adopt_raw(address, KIB, None, result) };
        assert!(adopted.unwrap_err().to_string().contains("unpinned"));
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_result_of_a_dropped_device_keeps_only_its_memory() {
    in_own_process("a_result_of_a_dropped_device_keeps_only_its_memory", || {
        let (builder, source) = (standard(), integers(1, KIB));
        let from_a_new_device = |_| {
            let strict = Strict::new();
            let device = builder.clone().strict(&strict).build().unwrap();
            let result = device.download(&device.upload(&source).unwrap()).unwrap();
            drop(device);
            assert_eq!(strict.live(), Resources::default());
            result
        };
        // The first few make whatever the process keeps for good.
        let _first: Vec<_> = (0..4).map(from_a_new_device).collect();
        let (threads, [_, resident]) = (thread_activity().len(), mapped_and_resident());
        let results: Vec<_> = (0..100).map(from_a_new_device).collect();
        eventually("the threads end", || thread_activity().len() <= threads);
        let grown = mapped_and_resident()[1].saturating_sub(resident);
        assert!(grown < 50 * MIB, "100 results of 1 KiB hold {grown} bytes");
        for result in results {
            assert_same_array(&result, &source);
        }
    });
}

#[track_caller]
fn assert_not_the_files_fault(file: &str, cause: &str) {
    let error = Loader::file(file).open().unwrap_err();
    assert!(matches!(error, Error::System { .. }), "{error:?}");
    assert!(error.to_string().contains(cause), "{error}");
    assert!(std::error::Error::source(&error).is_some_and(|source| source.is::<io::Error>()));
}

#[test]
fn a_missing_temporary_folder_is_not_blamed_on_the_file() {
    in_own_process("a_missing_temporary_folder_is_not_blamed_on_the_file", || {
        // SAFETY: this process runs no other test, and the harness's thread only waits.
        unsafe { env::set_var("TMPDIR", "/no/such/folder") };
        assert_not_the_files_fault("/dev/null", "/no/such/folder");
    });
}

#[test]
fn a_lack_of_descriptors_is_not_blamed_on_the_file() {
    in_own_process("a_lack_of_descriptors_is_not_blamed_on_the_file", || {
        let few = libc::rlimit { rlim_cur: 64, rlim_max: 64 };
        // SAFETY: it reads a local.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &few) }, 0);
        let _all: Vec<_> = iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
        assert_not_the_files_fault("/dev/null", "Too many open files");
    });
}

/// Leaves transfers on the link, and threads that keep starting more.
fn leave_transfers_in_flight() {
    let (device, source) = (standard().build().unwrap(), integers(1, 16 * MIB));
    let column = device.upload(&source).unwrap();
    for rows in [KIB, source.len()] {
        let (device, source) = (device.clone(), source.slice(0, rows));
        let round = move || device.download(&device.shrink(&device.upload_async(&source).wait()?)?);
        thread::spawn(move || while round().is_ok() {});
    }
    eventually("the threads are at work", || device.statistics().downloads.transfers > 4);
    for _ in 0..8 {
        mem::forget((device.upload_async(&source), device.download_async(&column)));
    }
}

#[test]
fn main_may_return_with_transfers_in_flight() {
    in_own_process("main_may_return_with_transfers_in_flight", leave_transfers_in_flight);
}

#[test]
fn the_process_may_exit_with_transfers_in_flight() {
    in_own_process("the_process_may_exit_with_transfers_in_flight", || {
        leave_transfers_in_flight();
        process::exit(0);
    });
}

/// The name of each of pinframe's threads, with its CPU time and its context switches.
#[cfg(target_os = "linux")]
fn thread_activity() -> Vec<(String, String)> {
    let activity = |task: fs::DirEntry| {
        let read = |file| fs::read_to_string(task.path().join(file)).ok();
        let (name, stat, status) = (read("comm")?, read("stat")?, read("status")?);
        let ticks = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
        let switches = status.lines().filter(|line| line.contains("ctxt_switches"));
        name.starts_with("pinframe")
            .then(|| (name, ticks.chain(switches).collect::<Vec<_>>().join(" ")))
    };
    fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(activity).collect()
}

#[test]
#[cfg(target_os = "linux")]
fn an_idle_device_uses_no_cpu() {
    in_own_process("an_idle_device_uses_no_cpu", || {
        let device = standard().build().unwrap();
        let resident = device.upload_async(&integers(1, 16 * MIB)).wait().unwrap();
        device.download_async(&device.shrink_async(&resident).wait().unwrap()).wait().unwrap();
        let has_thread = |name| thread_activity().iter().any(|thread| thread.0.trim() == name);
        assert!(has_thread("pinframe-sender"));
        eventually("the background threads end", || !has_thread("pinframe-call"));
        eventually("no thread stirs for two seconds", || {
            let before = thread_activity();
            thread::sleep(std::time::Duration::from_secs(2));
            thread_activity() == before
        });
    });
}
