//! Starting the driver, and borrowing a GPU's primary context as a guest in someone's process.

use std::ffi::{CStr, c_char, c_int};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use cudarc::driver::sys;

use super::library::{self, DEINITIALIZED, call, call_raw};
use crate::driver::{DeviceInfo, DeviceSelector};
use crate::error::{Error, Result};
use crate::system::check_first_process;
use crate::tuning::MAX_EXIT_WAIT;

/// Every function that pinframe needs exists from here on.
const OLDEST_DRIVER: c_int = 11_040;

const STUB_LIBRARY: i32 = 34;
const NO_DEVICE: i32 = 100;

/// This is set at exit, when the driver may be half torn down and a call could crash.
static EXITING: AtomicBool = AtomicBool::new(false);

/// The number of threads that are inside the driver, which exit waits for.
static THREADS_IN_DRIVER: AtomicUsize = AtomicUsize::new(0);

extern "C" fn note_exit() {
    EXITING.store(true, Ordering::SeqCst);
    let started = Instant::now();
    while check_first_process().is_ok()
        && THREADS_IN_DRIVER.load(Ordering::SeqCst) > 0
        && started.elapsed() < MAX_EXIT_WAIT
    {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Runs `calls`, unless the process is exiting.
fn unless_exiting<T>(calls: impl FnOnce() -> T) -> Option<T> {
    THREADS_IN_DRIVER.fetch_add(1, Ordering::SeqCst);
    let result = (!EXITING.load(Ordering::SeqCst)).then(calls);
    THREADS_IN_DRIVER.fetch_sub(1, Ordering::SeqCst);
    result
}

/// Starts the driver once, and returns its version and its number of GPUs.
fn start() -> Result<(c_int, u32)> {
    static STARTED: OnceLock<(c_int, u32)> = OnceLock::new();

    if let Some(&started) = STARTED.get() {
        return Ok(started);
    }
    library::load()?;

    let broken = |error: Error| Error::NoDriver { reason: error.to_string(), is_installed: true };
    let mut version = 0;
    let mut count = 0;
    // SAFETY: the pointers are to locals.
    unsafe {
        match call!(cuInit(0)) {
            Err(Error::Driver { code: NO_DEVICE, .. }) => return Ok((version, 0)),
            Err(Error::Driver { code: STUB_LIBRARY, .. }) => return Err(only_a_stub()),
            started => started.map_err(broken)?,
        }
        call!(cuDriverGetVersion(&mut version)).map_err(broken)?;
        call!(cuDeviceGetCount(&mut count)).map_err(broken)?;
    }
    if version < OLDEST_DRIVER {
        let (major, minor) = split_version(version);
        let reason = format!("it supports CUDA {major}.{minor}, and pinframe needs 11.4");
        return Err(Error::NoDriver { reason, is_installed: true });
    }
    Ok(*STARTED.get_or_init(|| {
        // SAFETY: the handler calls no driver. Registered after the driver's, it runs before it.
        unsafe { libc::atexit(note_exit) };
        (version, count as u32)
    }))
}

/// Makes the error for the toolkit's stub, which is no driver. Under the driver's own name it may
/// hide one that is installed, which the device file of its kernel module reveals.
fn only_a_stub() -> Error {
    let reason = "the libcuda that was found is the CUDA toolkit's stub; \
                  take its folder off LD_LIBRARY_PATH";
    let is_installed = ["/dev/nvidiactl", "/dev/dxg"].iter().any(|file| Path::new(file).exists());
    Error::NoDriver { reason: reason.into(), is_installed }
}

fn split_version(version: c_int) -> (u32, u32) {
    (version as u32 / 1000, version as u32 % 1000 / 10)
}

pub(crate) fn list() -> Result<Vec<DeviceInfo>> {
    let (version, count) = start()?;
    (0..count).map(|ordinal| Ok(describe(ordinal, version)?.1)).collect()
}

fn describe(ordinal: u32, version: c_int) -> Result<(sys::CUdevice, DeviceInfo)> {
    let mut device = 0;
    let mut total_memory = 0;
    let mut name = [0_u8; 256];
    let mut bus = [0_u8; 32];
    // SAFETY: the driver is started, and each pointer is to a local of the stated size.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal as c_int))?;
        call!(cuDeviceTotalMem_v2(&mut total_memory, device))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast::<c_char>(), 255, device))?;
        call!(cuDeviceGetPCIBusId(bus.as_mut_ptr().cast::<c_char>(), 31, device))?;
    }
    let text = |bytes: &[u8]| {
        CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
    };
    let info = DeviceInfo {
        selector: DeviceSelector::Cuda(ordinal),
        name: text(&name),
        total_memory,
        pci_bus_id: Some(text(&bus)),
        cuda_version: Some(split_version(version)),
        is_unified: false,
        fallback_reason: None,
    };
    Ok((device, info))
}

/// A reference to a GPU's primary context, the one that the CUDA runtime and other libraries use.
pub(super) struct Context {
    device: sys::CUdevice,
    handle: usize,
}

impl Context {
    pub(super) fn open(ordinal: u32) -> Result<(Self, DeviceInfo)> {
        let (version, count) = start()?;
        if ordinal >= count {
            return Err(Error::NoSuchDevice { ordinal, count });
        }
        let (device, info) = describe(ordinal, version)?;
        let mut handle = ptr::null_mut();
        // SAFETY: the driver is started, and it writes a local.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, device))? };
        Ok((Self { device, handle: handle as usize }, info))
    }

    pub(super) fn handle(&self) -> sys::CUcontext {
        self.handle as sys::CUcontext
    }

    pub(super) fn device(&self) -> sys::CUdevice {
        self.device
    }

    pub(super) fn attribute(&self, attribute: sys::CUdevice_attribute) -> Result<c_int> {
        let mut value = 0;
        // SAFETY: writes a local.
        self.with(|| unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.device)) })?;
        Ok(value)
    }

    pub(super) fn free_bytes(&self) -> Result<usize> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: writes two locals.
        self.with(|| unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) })?;
        Ok(free)
    }

    /// Runs `calls` with the context current, then restores whatever the thread had.
    pub(super) fn with<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        check_first_process()?;
        // In any other mode, these calls would spoil a graph that the application is capturing on
        // any thread.
        let mut capture_mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained while `self` lives, and the last two calls undo the first
        // two. They fail only where `calls` has failed too.
        let result = unless_exiting(|| unsafe {
            call!(cuCtxPushCurrent_v2(self.handle()))?;
            call_raw!(cuThreadExchangeStreamCaptureMode(&mut capture_mode));
            let result = calls();
            call_raw!(cuThreadExchangeStreamCaptureMode(&mut capture_mode));
            call_raw!(cuCtxPopCurrent_v2(&mut ptr::null_mut()));
            result
        });
        result.unwrap_or_else(|| {
            let name = "the process is exiting".into();
            Err(Error::DeviceLost { call: "cuCtxPushCurrent", code: DEINITIALIZED, name })
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if check_first_process().is_ok() {
            // SAFETY: this balances the retain in `open`.
            unless_exiting(|| unsafe { call_raw!(cuDevicePrimaryCtxRelease_v2(self.device)) });
        }
    }
}
