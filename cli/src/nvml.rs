//! The few questions that we ask NVIDIA's management library, which is loaded at run time.

use std::ffi::{CStr, CString, c_char, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::ptr;

use libloading::{Library, Symbol};

use crate::link::Link;

const LIBRARY: &str = "libnvidia-ml.so.1";
/// `NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE`
const VERSION_BYTES: usize = 80;

type Status = c_uint;
type Handle = *mut c_void;

/// One GPU, as NVML sees it. Errors are sentences for the user.
pub(crate) struct Card {
    nvml: Nvml,
    handle: Handle,
}

impl Card {
    /// NVML numbers cards differently from CUDA, so the bus id is what identifies one.
    pub(crate) fn open(pci_bus_id: &str) -> Result<Self, String> {
        let nvml = Nvml::load()?;
        let id = CString::new(pci_bus_id).map_err(|error| error.to_string())?;
        let mut handle = ptr::null_mut();
        type Lookup = unsafe extern "C" fn(*const c_char, *mut Handle) -> Status;
        // SAFETY: the signature is nvml.h's, and both pointers outlive the call.
        unsafe {
            nvml.call::<Lookup>("nvmlDeviceGetHandleByPciBusId_v2", |f| {
                f(id.as_ptr(), &mut handle)
            })?;
        }
        Ok(Self { nvml, handle })
    }

    /// The best link that the card and its slot allow together.
    pub(crate) fn best_link(&self) -> Result<Link, String> {
        self.link("nvmlDeviceGetMaxPcieLinkGeneration", "nvmlDeviceGetMaxPcieLinkWidth")
    }

    /// The link at this moment. An idle card slows it to save power.
    pub(crate) fn current_link(&self) -> Result<Link, String> {
        self.link("nvmlDeviceGetCurrPcieLinkGeneration", "nvmlDeviceGetCurrPcieLinkWidth")
    }

    /// The latest generation that the card could use in a better slot.
    pub(crate) fn own_generation(&self) -> Result<u32, String> {
        self.number("nvmlDeviceGetGpuMaxPcieLinkGeneration")
    }

    pub(crate) fn driver_version(&self) -> Result<String, String> {
        let mut text = [0_u8; VERSION_BYTES];
        type Version = unsafe extern "C" fn(*mut c_char, c_uint) -> Status;
        // SAFETY: the signature is nvml.h's, and the length is the buffer's.
        unsafe {
            self.nvml.call::<Version>("nvmlSystemGetDriverVersion", |f| {
                f(text.as_mut_ptr().cast(), VERSION_BYTES as c_uint)
            })?;
        }
        let version = CStr::from_bytes_until_nul(&text).map_err(|error| error.to_string())?;
        Ok(version.to_string_lossy().into_owned())
    }

    fn link(&self, generation_query: &str, width_query: &str) -> Result<Link, String> {
        let (generation, width) = (self.number(generation_query)?, self.number(width_query)?);
        Link::new(generation, width)
            .ok_or_else(|| format!("NVML reports an unknown link, Gen{generation} x{width}"))
    }

    fn number(&self, query: &str) -> Result<u32, String> {
        let mut answer = 0;
        type Query = unsafe extern "C" fn(Handle, *mut c_uint) -> Status;
        // SAFETY: nvml.h gives this signature to every query named above, and the handle is valid
        // until `self.nvml` shuts down.
        unsafe { self.nvml.call::<Query>(query, |f| f(self.handle, &mut answer))? };
        Ok(answer)
    }
}

/// The library, between its initialisation and its shutdown.
struct Nvml(&'static Library);

impl Nvml {
    fn load() -> Result<Self, String> {
        // SAFETY: this is the driver's own library, whose initialisers are sound to run.
        let library = unsafe { Library::new(LIBRARY) }
            .map_err(|_| format!("{LIBRARY} could not be loaded"))?;
        // Never unloaded: NVML does not promise that its threads end with its shutdown.
        let library = Box::leak(Box::new(library));
        // A failed initialisation owes no shutdown.
        let nvml = ManuallyDrop::new(Self(library));
        // SAFETY: the signature is nvml.h's.
        unsafe { nvml.call::<unsafe extern "C" fn() -> Status>("nvmlInit_v2", |f| f())? };
        Ok(ManuallyDrop::into_inner(nvml))
    }

    /// # Safety
    /// `F` must be the type of the function called `name`.
    unsafe fn call<F>(
        &self,
        name: &str,
        invoke: impl FnOnce(Symbol<'_, F>) -> Status,
    ) -> Result<(), String> {
        // SAFETY: the caller vouches for the type.
        let function =
            unsafe { self.0.get(name) }.map_err(|_| format!("{LIBRARY} lacks {name}"))?;
        match invoke(function) {
            0 => Ok(()),
            3 => Err(format!("{name} is not supported here")),
            4 => Err(format!("{name} was denied permission")),
            status => Err(format!("{name} failed with NVML error {status}")),
        }
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        // SAFETY: the signature is nvml.h's, and this pairs with the initialisation in `load`.
        let _ = unsafe { self.call::<unsafe extern "C" fn() -> Status>("nvmlShutdown", |f| f()) };
    }
}
