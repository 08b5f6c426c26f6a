//! Machines that few have at hand: broken drivers, odd GPUs, and little memory. Each test runs again in a
//! process that loads small C libraries in place of the real ones.

use std::path::Path;
use std::process::{self, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, iter};

use arrow_array::Int64Array;
use arrow_schema::DataType;
use libtest_mimic::{Completion, Trial};
use pinframe::{Device, DeviceSelector, Error, ErrorKind, MemoryKind};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::driver::driver_is_installed;

const MIB: usize = 1 << 20;

const IS_RERUN: &str = "PINFRAME_TEST_RERUN";

/// A file's name, its source, and the compiler's arguments for it.
type Library = (&'static str, &'static str, &'static str);

const FAKE_CUDA: &str = include_str!("fake_cuda.c");

/// Like the toolkit's, it has the driver's name inside.
const STUB: Library = ("libcuda.so", FAKE_CUDA, "-DINIT=34 -Wl,-soname,libcuda.so.1");

const SMALL_MACHINE: Library = ("preloaded.so", include_str!("small_machine.c"), "-ldl");

/// The driver under both its names.
fn driver(arguments: &'static str) -> Vec<Library> {
    vec![("libcuda.so.1", FAKE_CUDA, arguments), ("libcuda.so", FAKE_CUDA, arguments)]
}

pub(crate) fn trials() -> Vec<Trial> {
    let is_gpu = env::var("PINFRAME_DEVICE").is_ok_and(|device| device.starts_with("cuda"));
    let has_no_driver = !driver_is_installed() && !Path::new("/dev/nvidiactl").exists();
    vec![
        trial("a_driver_that_does_not_start_is_an_error", driver("-DINIT=803"), || {
            assert_refuses_to_open("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH")
        }),
        trial("a_driver_that_is_too_old_is_an_error", driver("-DVERSION=11020"), || {
            assert_refuses_to_open("CUDA 11.2")
        }),
        trial(
            "a_driver_that_does_not_load_is_an_error",
            vec![("libcuda.so.1", "extern int missing; int *needed = &missing;", "")],
            || assert_refuses_to_open("undefined symbol"),
        ),
        trial("a_driver_without_a_gpu_falls_back_and_logs_it", driver("-DINIT=100"), || {
            assert_falls_back("sees 0 GPU")
        }),
        trial("a_stub_alone_is_no_driver", vec![STUB], || assert_falls_back("stub"))
            .with_ignored_flag(!has_no_driver && env::var_os(IS_RERUN).is_none()),
        trial("a_stub_does_not_hide_the_driver", vec![driver("")[0], STUB], opens_a_gpu),
        trial("a_stub_does_not_hide_the_real_driver", vec![STUB], opens_a_gpu)
            .with_ignored_flag(!is_gpu && env::var_os(IS_RERUN).is_none()),
        trial("a_gpu_without_pools_caches_plain_allocations", driver("-DPOOLS=0"), without_pools),
        trial("a_gpu_before_volta_transfers_and_names_its_age", driver("-DMAJOR=6"), before_volta),
        trial("sound_peer_copies_are_checked_once_and_used", driver(""), || {
            assert_eq!(bytes_through_the_host(), 0)
        }),
        trial("peer_copies_that_write_nothing_are_not_used", driver("-DPEERS=0"), || {
            assert_eq!(bytes_through_the_host(), 2 * MIB)
        }),
        trial("an_invalid_value_is_not_to_be_retried", driver("-DUPLOAD=1"), || {
            assert_eq!(kind_of_a_failed_upload(), ErrorKind::Bug)
        }),
        trial("what_is_not_supported_is_unavailable", driver("-DUPLOAD=801"), || {
            assert_eq!(kind_of_a_failed_upload(), ErrorKind::Unavailable)
        }),
        trial("devices_share_the_default_budgets", vec![SMALL_MACHINE], shared_budgets),
        trial("host_devices_share_their_memory", vec![SMALL_MACHINE], shared_device_memory),
    ]
}

fn trial(name: &'static str, libraries: Vec<Library>, test: fn()) -> Trial {
    let full_name = format!("fakes::{name}");
    Trial::ignorable_test(full_name.clone(), move || {
        if env::var_os(IS_RERUN).is_some() {
            test();
            return Ok(Completion::Completed);
        }
        if Command::new("cc").arg("--version").output().is_err() {
            return Ok(Completion::ignored_with("needs a C compiler called cc"));
        }
        let folder = env::temp_dir().join(format!("pinframe-{name}-{}", process::id()));
        fs::create_dir_all(&folder)?;
        let mut rerun = Command::new(env::current_exe()?);
        for (file, source, arguments) in libraries {
            fs::write(folder.join("source.c"), source)?;
            let mut compile = Command::new("cc");
            compile.args(["-shared", "-fPIC", "-o", file, "source.c"]).current_dir(&folder);
            assert!(compile.args(arguments.split_whitespace()).status()?.success());
            if file == SMALL_MACHINE.0 {
                rerun.env("LD_PRELOAD", folder.join(file));
            }
        }
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let path = env::join_paths(iter::once(folder.clone()).chain(env::split_paths(&inherited)))?;
        rerun.env("LD_LIBRARY_PATH", path).env_remove("PINFRAME_DEVICE").env(IS_RERUN, "1");
        let output = rerun.args([&full_name, "--exact"]).output()?;
        fs::remove_dir_all(folder)?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
        Ok(Completion::Completed)
    })
}

fn numbers(bytes: usize) -> Int64Array {
    Int64Array::from_iter_values((1..).take(bytes / 8))
}

#[track_caller]
fn assert_round_trips(device: &Device) {
    for source in [numbers(1024), numbers(3 * MIB)] {
        assert!(*device.download(&device.upload(&source).unwrap()).unwrap() == source);
    }
}

fn assert_refuses_to_open(cause: &str) {
    for error in [Device::auto().unwrap_err(), Device::list().unwrap_err()] {
        assert!(matches!(error, Error::NoDriver { .. }), "{error:?}");
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert_round_trips(&Device::host().unwrap());
}

/// Counts pinframe's warnings.
#[derive(Default)]
struct Warnings(AtomicUsize);

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "pinframe" && *metadata.level() == Level::WARN
    }

    fn event(&self, _: &Event<'_>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn assert_falls_back(cause: &str) {
    let warnings = Arc::new(Warnings::default());
    let device = tracing::subscriber::with_default(warnings.clone(), Device::auto).unwrap();
    let reason = device.info().fallback_reason().expect("it is the host device").to_string();
    assert!(reason.contains(cause), "{reason}");
    assert_eq!(warnings.0.load(Ordering::Relaxed), 1);
    assert!(Device::list().unwrap().is_empty());
}

fn opens_a_gpu() {
    let device = Device::auto().unwrap();
    assert!(device.info().is_gpu(), "{:?}", device.info());
    assert_round_trips(&device);
}

fn without_pools() {
    let device = Device::cuda(0).unwrap();
    assert_round_trips(&device);
    device.trim().unwrap();
    assert_eq!(device.statistics().device.cached, 0);
    let address = || device.upload(&numbers(2 * MIB)).unwrap().buffers()[0].address();
    assert_eq!(address(), address());
    assert_eq!(device.statistics().device.cached, 2 * MIB);
}

fn before_volta() {
    let device = Device::cuda(0).unwrap();
    assert_round_trips(&device);
    let error = device.cast(&device.upload(&numbers(64)).unwrap(), &DataType::Int8).unwrap_err();
    let message = error.to_string();
    assert!(message.contains("capability 6.0") && message.contains("Volta"), "{message}");
    assert_eq!(error.kind(), ErrorKind::Unavailable);
}

/// Copies 2 MiB to and fro between two GPUs, and gives what the last copy moved on either one's link.
fn bytes_through_the_host() -> usize {
    let (devices, source) = ([0, 1].map(|gpu| Device::cuda(gpu).unwrap()), numbers(2 * MIB));
    let (mut resident, mut moved) = (devices[0].upload(&source).unwrap(), 0);
    for (from, to) in [(0, 1), (1, 0), (0, 1)].map(|(from, to)| (&devices[from], &devices[to])) {
        let traffic = || from.statistics().uploads.bytes() + to.statistics().uploads.bytes();
        let before = traffic();
        resident = from.copy_to(&resident, to).unwrap();
        moved = traffic() - before;
        assert!(*to.download(&resident).unwrap() == source, "the copy has other values");
    }
    moved as usize
}

fn kind_of_a_failed_upload() -> ErrorKind {
    Device::cuda(0).unwrap().upload(&numbers(64)).unwrap_err().kind()
}

fn small_host_device() -> Device {
    let builder = Device::builder().device(DeviceSelector::Host).staging_bytes(MIB);
    let device = builder.build().unwrap();
    assert_eq!(device.settings().memory_limit, 256 * MIB);
    device
}

/// The defaults are 192 MiB of host memory, and 128 MiB of pinned.
fn shared_budgets() {
    let [first, second] = [(); 2].map(|()| small_host_device());
    let held = first.allocate_pinned::<u8>(100 * MIB).unwrap();
    let refused = second.allocate_pinned::<u8>(100 * MIB).unwrap_err();
    assert!(matches!(refused, Error::OutOfMemory { memory: MemoryKind::Host, can_fit: true, .. }));
    assert!(held.is_pinned() && !second.allocate_pinned::<u8>(60 * MIB).unwrap().is_pinned());

    // A budget that is set is the device's own.
    let own = Device::builder().device(DeviceSelector::Host).pinned_budget(120 * MIB);
    let own = own.host_budget(120 * MIB).staging_bytes(MIB).build().unwrap();
    assert!(own.allocate_pinned::<u8>(100 * MIB).unwrap().is_pinned());
    drop(own);

    // One device's cache makes way for the other.
    drop(held);
    assert!(second.allocate_pinned::<u8>(100 * MIB).unwrap().is_pinned());
    assert_eq!(first.statistics().host.cached, 0);
}

/// They have 64 MiB between them.
fn shared_device_memory() {
    let [first, second] = [(); 2].map(|()| small_host_device());
    let held = first.allocate::<u8>(40 * MIB).unwrap();
    let refused = second.allocate::<u8>(40 * MIB).unwrap_err();
    assert!(matches!(refused, Error::OutOfMemory { can_fit: true, .. }), "{refused:?}");
    drop((held, first));
    second.allocate::<u8>(40 * MIB).unwrap();
}
