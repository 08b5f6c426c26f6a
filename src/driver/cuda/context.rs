//! Loading the driver, and borrowing a GPU's primary context as a guest in someone's process.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use cudarc::driver::sys;

use crate::driver::{DeviceInfo, DeviceSelector};
use crate::error::{Error, Result};
use crate::system::check_first_process;

/// Every function that pinframe calls exists from here on. cudarc panics on a missing one.
const OLDEST_DRIVER: c_int = 11_040;

const DEINITIALIZED: i32 = 4;
const NO_DEVICE: i32 = 100;

/// Set at exit, when the driver may be half torn down and a call could crash.
static EXITING: AtomicBool = AtomicBool::new(false);

/// Threads that are inside the driver, which exit must let out first.
static VISITORS: AtomicUsize = AtomicUsize::new(0);

const EXIT_PATIENCE: Duration = Duration::from_secs(5);

extern "C" fn note_exit() {
    EXITING.store(true, Ordering::SeqCst);
    let started = Instant::now();
    while check_first_process().is_ok()
        && VISITORS.load(Ordering::SeqCst) > 0
        && started.elapsed() < EXIT_PATIENCE
    {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Runs `calls`, unless the process is exiting.
fn visit<T>(calls: impl FnOnce() -> T) -> Option<T> {
    VISITORS.fetch_add(1, Ordering::SeqCst);
    let result = (!EXITING.load(Ordering::SeqCst)).then(calls);
    VISITORS.fetch_sub(1, Ordering::SeqCst);
    result
}

/// Calls a driver function, and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::cuda::context::check(stringify!($function), sys::$function($($argument),*))
    };
}
pub(super) use call;

pub(super) fn check(call: &'static str, result: sys::CUresult) -> Result<()> {
    let code = result as i32;
    if code == 0 {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the driver stores null or a pointer to a static C string.
    let name = unsafe {
        sys::cuGetErrorName(result, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let name = name.to_string_lossy().into_owned();
    Err(if ruins_context(code) {
        Error::DeviceLost { call, code, name }
    } else {
        Error::Driver { call, code, name }
    })
}

/// Any call can return these, and every later call will too.
fn ruins_context(code: i32) -> bool {
    matches!(code, DEINITIALIZED | 214 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 | 810 | 911)
}

/// Starts the driver once, and gives its version and its number of GPUs.
fn start() -> Result<(c_int, u32)> {
    static STARTED: OnceLock<(c_int, u32)> = OnceLock::new();

    if let Some(&started) = STARTED.get() {
        return Ok(started);
    }
    // cudarc panics on a missing library, and its own probe is absent where an application links
    // CUDA at build time.
    if library().is_none() {
        return Err(Error::NoDriver { reason: "libcuda.so.1 cannot be loaded".into() });
    }

    let no_driver = |error: Error| Error::NoDriver { reason: error.to_string() };
    let (mut version, mut count) = (0, 0);
    // SAFETY: the library is there, every version has these functions, and the pointers are locals.
    unsafe {
        match call!(cuInit(0)) {
            Err(Error::Driver { code: NO_DEVICE, .. }) => return Ok((version, 0)),
            started => started.map_err(no_driver)?,
        }
        call!(cuDriverGetVersion(&mut version)).map_err(no_driver)?;
        call!(cuDeviceGetCount(&mut count)).map_err(no_driver)?;
    }
    if version < OLDEST_DRIVER {
        let (major, minor) = split_version(version);
        let reason = format!("it supports CUDA {major}.{minor}, and pinframe needs 11.4");
        return Err(Error::NoDriver { reason });
    }
    Ok(*STARTED.get_or_init(|| {
        // SAFETY: the handler calls no driver. Registered after the driver's, it runs before it.
        unsafe { libc::atexit(note_exit) };
        (version, count as u32)
    }))
}

fn split_version(version: c_int) -> (u32, u32) {
    (version as u32 / 1000, version as u32 % 1000 / 10)
}

pub(crate) fn list() -> Result<Vec<DeviceInfo>> {
    let (version, count) = start()?;
    (0..count).map(|ordinal| Ok(describe(ordinal, version)?.1)).collect()
}

fn describe(ordinal: u32, version: c_int) -> Result<(sys::CUdevice, DeviceInfo)> {
    let (mut device, mut total_memory, mut name, mut bus) = (0, 0, [0_u8; 256], [0_u8; 32]);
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

/// A function of the started driver that not every driver or version of the bindings has.
///
/// # Safety
/// `F` must be a pointer to a function with its signature.
pub(super) unsafe fn symbol<F: Copy>(name: &CStr) -> Option<F> {
    // SAFETY: C strings, and the caller's promise.
    unsafe {
        let function = libc::dlsym(library()? as *mut _, name.as_ptr());
        (!function.is_null()).then(|| mem::transmute_copy(&function))
    }
}

fn library() -> Option<usize> {
    static LIBRARY: OnceLock<usize> = OnceLock::new();

    LIBRARY.get().copied().or_else(|| {
        // SAFETY: a C string. The handle is never closed, since cudarc is about to load it too.
        let load = |name: &CStr| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY) } as usize;
        let handle = [c"libcuda.so.1", c"libcuda.so"].into_iter().map(load).find(|&it| it != 0)?;
        Some(*LIBRARY.get_or_init(|| handle))
    })
}

/// A share of a GPU's primary context, the one that the CUDA runtime and other libraries use.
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
        let ((device, info), mut handle) = (describe(ordinal, version)?, ptr::null_mut());
        // SAFETY: the driver is started, and it writes a local.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, device))? };
        Ok((Self { device, handle: handle as usize }, info))
    }

    pub(super) fn handle(&self) -> sys::CUcontext {
        self.handle as sys::CUcontext
    }

    /// Runs `calls` with the context current, then restores whatever the thread had.
    pub(super) fn with<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        check_first_process()?;
        // Otherwise our calls would spoil a graph that the application is capturing on any thread.
        let mut capture_mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained while `self` lives, and the last two calls undo the first
        // two. They fail only where `calls` has failed too.
        let result = visit(|| unsafe {
            call!(cuCtxPushCurrent_v2(self.handle()))?;
            sys::cuThreadExchangeStreamCaptureMode(&mut capture_mode);
            let result = calls();
            sys::cuThreadExchangeStreamCaptureMode(&mut capture_mode);
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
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
        // SAFETY: balances the retain in `open`.
        let _ = check_first_process()
            .map(|()| visit(|| unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) }));
    }
}
