//! The modules that a GPU has loaded. Each is loaded when one of its kernels is first used.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::{Arc, Weak};

use cudarc::driver::sys;
use parking_lot::{Mutex, RwLock};

use super::context::Context;
use super::library::call;
use crate::driver::Module;
use crate::error::{Error, Result};

const UNSUPPORTED_PTX_VERSION: i32 = 222;

/// The kernels' PTX is for Volta.
const OLDEST_ARCHITECTURE: i32 = 7;

/// A context with its kernels. Loading and unloading wait for all work in the context, so every
/// device on a GPU shares one.
pub(super) struct Modules {
    pub(super) context: Context,
    loaded: Mutex<HashMap<&'static str, usize>>,
    functions: RwLock<HashMap<&'static CStr, usize>>,
}

impl Modules {
    pub(super) fn of(context: Context) -> Arc<Self> {
        static SHARED: Mutex<Vec<Weak<Modules>>> = Mutex::new(Vec::new());

        let mut shared = SHARED.lock();
        shared.retain(|modules| modules.strong_count() > 0);
        let is_same = |modules: &Arc<Self>| modules.context.handle() == context.handle();
        shared.iter().filter_map(Weak::upgrade).find(is_same).unwrap_or_else(|| {
            let modules =
                Arc::new(Self { context, loaded: Mutex::default(), functions: RwLock::default() });
            shared.push(Arc::downgrade(&modules));
            modules
        })
    }

    pub(super) fn function(&self, module: &Module, name: &'static CStr) -> Result<sys::CUfunction> {
        if let Some(&function) = self.functions.read().get(name) {
            return Ok(function as sys::CUfunction);
        }
        let handle = match self.loaded.lock().entry(module.name) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(self.load(module)?),
        };
        let mut function = ptr::null_mut();
        // SAFETY: the module is loaded, the name is a C string, and it writes a local.
        self.context.with(|| unsafe {
            call!(cuModuleGetFunction(&mut function, handle as sys::CUmodule, name.as_ptr()))
        })?;
        self.functions.write().insert(name, function as usize);
        Ok(function)
    }

    fn load(&self, module: &Module) -> Result<usize> {
        self.check_architecture()?;
        let ptx = CString::new(module.ptx)
            .map_err(|_| Error::Internal { reason: "a module's PTX holds a zero byte" })?;
        let mut handle = ptr::null_mut();
        // SAFETY: the image is a C string, and it writes a local.
        let load = || unsafe { call!(cuModuleLoadData(&mut handle, ptx.as_ptr().cast())) };
        match self.context.with(load) {
            Err(Error::Driver { code: UNSUPPORTED_PTX_VERSION, .. }) => {
                let reason = "pinframe's kernels need CUDA 12.0".into();
                Err(Error::NoDriver { reason, is_installed: true })
            }
            loaded => loaded.map(|()| handle as usize),
        }
    }

    fn check_architecture(&self) -> Result<()> {
        use sys::CUdevice_attribute::*;
        let major = self.context.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        if major >= OLDEST_ARCHITECTURE {
            return Ok(());
        }
        let minor = self.context.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Err(Error::GpuTooOld { compute_capability: (major as u32, minor as u32) })
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        for &handle in self.loaded.get_mut().values() {
            // SAFETY: a launch's memory keeps its driver, and so this value, until it is done.
            let _ = self.context.with(|| unsafe { call!(cuModuleUnload(handle as sys::CUmodule)) });
        }
    }
}
