//! The driver's shared library, and the functions of it that pinframe calls.
//!
//! pinframe looks them up itself. cudarc would load `libcuda.so` first, which is CUDA's stub wherever
//! the toolkit's `stubs` folder is on the library path. It would also panic at a missing function, and
//! read result codes into an enum that lacks those of newer drivers.

use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_void};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUmemoryPool, CUmodule, CUstream,
};

use crate::error::{Error, Result};

pub(super) const DEINITIALIZED: i32 = 4;
const NOT_FOUND: i32 = 500;

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// Declares the table. The compiler compares each signature of the first list with cudarc's. Those of
/// the second differ from cudarc's, or are missing from some versions of its bindings.
macro_rules! functions {
    ({ $($name:ident($($argument:ty),*);)* } { $($unchecked:tt)* }) => {
        $(const _: unsafe fn($($argument),*) -> sys::CUresult = sys::$name;)*
        functions! { $($name($($argument),*);)* $($unchecked)* }
    };
    ($($name:ident($($argument:ty),*);)*) => {
        /// A function is `None` where the driver lacks it.
        #[expect(non_snake_case, reason = "they are CUDA's names")]
        #[cfg_attr(not(feature = "testing"), allow(dead_code, reason = "only tests pause a stream"))]
        pub(super) struct Functions {
            $(pub(super) $name: Option<unsafe extern "C" fn($($argument),*) -> c_int>,)*
        }

        impl Functions {
            /// # Safety
            /// `library` must be a handle to the driver that is never closed.
            unsafe fn of(library: NonNull<c_void>) -> Self {
                // SAFETY: each name ends in a zero byte, and belongs to a function of that signature.
                unsafe {
                    Self { $($name: symbol(library, concat!(stringify!($name), "\0")),)* }
                }
            }
        }
    };
}

functions!({
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxSynchronize();
    cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetAttribute(*mut c_int, sys::CUdevice_attribute, CUdevice);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDriverGetVersion(*mut c_int);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventQuery(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);
    cuInit(c_uint);
    cuLaunchHostFunc(CUstream, sys::CUhostFn, *mut c_void);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );
    cuMemAllocFromPoolAsync(*mut CUdeviceptr, usize, CUmemoryPool, CUstream);
    cuMemAllocManaged(*mut CUdeviceptr, usize, c_uint);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFreeAsync(CUdeviceptr, CUstream);
    cuMemFree_v2(CUdeviceptr);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemPoolCreate(*mut CUmemoryPool, *const sys::CUmemPoolProps);
    cuMemPoolDestroy(CUmemoryPool);
    cuMemPoolGetAttribute(CUmemoryPool, sys::CUmemPool_attribute, *mut c_void);
    cuMemPoolSetAttribute(CUmemoryPool, sys::CUmemPool_attribute, *mut c_void);
    cuMemPoolTrimTo(CUmemoryPool, usize);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream);
    cuMemsetD8Async(CUdeviceptr, c_uchar, usize, CUstream);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload(CUmodule);
    cuPointerGetAttributes(c_uint, *mut sys::CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
    cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
    cuStreamDestroy_v2(CUstream);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamIsCapturing(CUstream, *mut sys::CUstreamCaptureStatus);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuThreadExchangeStreamCaptureMode(*mut sys::CUstreamCaptureMode);
} {
    cuCtxRecordEvent(CUcontext, CUevent);
    cuGetErrorName(c_int, *mut *const c_char);
    cuMemPrefetchAsync(CUdeviceptr, usize, CUdevice, CUstream);
});

/// # Safety
/// `name` must end in a zero byte, and `F` must be a pointer to a function with its signature.
unsafe fn symbol<F>(library: NonNull<c_void>, name: &str) -> Option<F> {
    // SAFETY: the caller's promise.
    unsafe {
        let function = libc::dlsym(library.as_ptr(), name.as_ptr().cast());
        (!function.is_null()).then(|| std::mem::transmute_copy(&function))
    }
}

/// Loads the library, unless that is done already. It is never unloaded.
pub(super) fn load() -> Result<()> {
    if FUNCTIONS.get().is_none() {
        let library = open(c"libcuda.so.1").or_else(|error| match error {
            Error::NoDriver { is_installed: false, .. } => open(c"libcuda.so").map_err(|_| error),
            _ => Err(error),
        })?;
        // SAFETY: the handle is the driver's, and nothing closes it.
        FUNCTIONS.get_or_init(|| unsafe { Functions::of(library) });
    }
    Ok(())
}

fn open(name: &CStr) -> Result<NonNull<c_void>> {
    // SAFETY: the name is a C string.
    NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY) }).ok_or_else(|| {
        // SAFETY: after a failure, `dlerror` gives a C string that lasts until this thread's next call.
        let reason = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned();
        // Only for a library that it cannot find does the loader start with that bare name.
        Error::NoDriver { is_installed: !reason.starts_with(&*name.to_string_lossy()), reason }
    })
}

/// Returns the table of functions, once [`load`] has succeeded.
pub(super) fn loaded() -> Option<&'static Functions> {
    FUNCTIONS.get()
}

/// Calls a driver function, and gives its result code.
macro_rules! call_raw {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::cuda::library::loaded()
            .and_then(|functions| functions.$function)
            .map(|function| function($($argument),*))
    };
}
pub(super) use call_raw;

/// Calls a driver function, and names it in the error.
macro_rules! call {
    ($function:ident $arguments:tt) => {
        $crate::driver::cuda::library::check(
            stringify!($function),
            $crate::driver::cuda::library::call_raw!($function $arguments),
        )
    };
}
pub(super) use call;

/// Turns a result code into an error. `code` is `None` for a function that the driver lacks.
pub(super) fn check(call: &'static str, code: Option<c_int>) -> Result<()> {
    let code = code.unwrap_or(NOT_FOUND);
    if code == 0 {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the driver stores null or a pointer to a static C string.
    let name = unsafe {
        call_raw!(cuGetErrorName(code, &mut text));
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let name = name.to_string_lossy().into_owned();
    Err(if ruins_context(code) {
        Error::DeviceLost { call, code, name }
    } else {
        Error::Driver { call, code, name }
    })
}

/// Returns whether an error is sticky: any call can return it, and every later call will too.
fn ruins_context(code: i32) -> bool {
    matches!(code, DEINITIALIZED | 214 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 | 810 | 911)
}
