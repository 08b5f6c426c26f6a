//! The few questions that the command asks NVML, NVIDIA's management library. It is loaded at run
//! time, so the command starts without it.

use std::ffi::{CStr, CString};
use std::ptr;

use nvml_wrapper_sys::bindings::{
    NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE as VERSION_BYTES, NvmlLib, nvmlDevice_t,
    nvmlReturn_enum_NVML_ERROR_NO_PERMISSION as NO_PERMISSION,
    nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED as NOT_SUPPORTED,
    nvmlReturn_enum_NVML_SUCCESS as SUCCESS, nvmlReturn_t,
};

use crate::link::Link;

const LIBRARY: &str = "libnvidia-ml.so.1";

/// Calls a function of the library. The crate's own methods would panic where an older driver lacks
/// the function.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        match &$library.$function {
            Ok(function) => check(stringify!($function), function($($argument),*)),
            Err(_) => Err(format!("{LIBRARY} lacks {}", stringify!($function))),
        }
    };
}

/// One GPU, as NVML sees it. The errors are sentences for the user.
pub(crate) struct Card {
    library: &'static NvmlLib,
    handle: nvmlDevice_t,
}

impl Card {
    /// Finds a card by its bus id, since NVML numbers cards differently from CUDA.
    pub(crate) fn open(pci_bus_id: &str) -> Result<Self, String> {
        let id = CString::new(pci_bus_id).map_err(|error| error.to_string())?;
        // SAFETY: this is the driver's own library, whose initialisers are sound to run.
        let library = unsafe { NvmlLib::new(LIBRARY) }
            .map_err(|_| format!("{LIBRARY} could not be loaded"))?;
        // The library is never unloaded, since NVML does not promise that its threads end.
        let library = Box::leak(Box::new(library));
        // SAFETY: the function has no preconditions.
        unsafe { call!(library, nvmlInit_v2())? };
        let mut card = Self { library, handle: ptr::null_mut() };
        // SAFETY: both pointers outlive the call.
        unsafe {
            call!(card.library, nvmlDeviceGetHandleByPciBusId_v2(id.as_ptr(), &mut card.handle))?;
        }
        Ok(card)
    }

    /// Returns the best link that the card and its slot allow together.
    pub(crate) fn best_link(&self) -> Result<Link, String> {
        let mut generation = 0;
        let mut width = 0;
        // SAFETY: the handle is valid until the card is dropped, and each call writes a local.
        unsafe {
            call!(self.library, nvmlDeviceGetMaxPcieLinkGeneration(self.handle, &mut generation))?;
            call!(self.library, nvmlDeviceGetMaxPcieLinkWidth(self.handle, &mut width))?;
        }
        known_link(generation, width)
    }

    /// Returns the link at this moment. An idle card slows it to save power.
    pub(crate) fn current_link(&self) -> Result<Link, String> {
        let mut generation = 0;
        let mut width = 0;
        // SAFETY: the handle is valid until the card is dropped, and each call writes a local.
        unsafe {
            call!(self.library, nvmlDeviceGetCurrPcieLinkGeneration(self.handle, &mut generation))?;
            call!(self.library, nvmlDeviceGetCurrPcieLinkWidth(self.handle, &mut width))?;
        }
        known_link(generation, width)
    }

    /// Returns the latest generation that the card could use in a better slot.
    pub(crate) fn own_generation(&self) -> Result<u32, String> {
        let mut latest = 0;
        // SAFETY: the handle is valid until the card is dropped, and the call writes a local.
        unsafe {
            call!(self.library, nvmlDeviceGetGpuMaxPcieLinkGeneration(self.handle, &mut latest))?;
        }
        Ok(latest)
    }

    pub(crate) fn driver_version(&self) -> Result<String, String> {
        let mut text = [0_u8; VERSION_BYTES as usize];
        let start = text.as_mut_ptr().cast();
        // SAFETY: the length is the buffer's.
        unsafe { call!(self.library, nvmlSystemGetDriverVersion(start, VERSION_BYTES))? };
        let version = CStr::from_bytes_until_nul(&text).map_err(|error| error.to_string())?;
        Ok(version.to_string_lossy().into_owned())
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        // SAFETY: this pairs with the initialisation in `open`.
        let _ = unsafe { call!(self.library, nvmlShutdown()) };
    }
}

fn known_link(generation: u32, width: u32) -> Result<Link, String> {
    Link::new(generation, width)
        .ok_or_else(|| format!("NVML reports an unknown link, Gen{generation} x{width}"))
}

fn check(function: &str, status: nvmlReturn_t) -> Result<(), String> {
    match status {
        SUCCESS => Ok(()),
        NOT_SUPPORTED => Err(format!("{function} is not supported here")),
        NO_PERMISSION => Err(format!("{function} was denied permission")),
        _ => Err(format!("{function} failed with NVML error {status}")),
    }
}
