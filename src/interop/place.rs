//! The device types that Arrow's C Device interface and DLPack share.

use crate::driver::{DeviceInfo, DeviceSelector};
use crate::error::{Error, Result};

pub(super) const CPU: i32 = 1;
pub(super) const CUDA: i32 = 2;
pub(super) const CUDA_HOST: i32 = 3;
pub(super) const CUDA_MANAGED: i32 = 13;

/// Refuses memory that this device cannot read.
pub(super) fn check_device(device: &DeviceInfo, kind: i32, id: i64) -> Result<()> {
    let selector = device.selector();
    let reason = match (selector, kind) {
        (DeviceSelector::Cuda(own), CUDA) if i64::from(own) == id => return Ok(()),
        (DeviceSelector::Cuda(_), CUDA_HOST | CUDA_MANAGED) => return Ok(()),
        (DeviceSelector::Host, CPU | CUDA_HOST) => return Ok(()),
        (_, CPU) => format!("the data is in ordinary memory; upload it to {selector}"),
        (_, CUDA | CUDA_MANAGED) => format!(
            "the data is on cuda:{id}, not on {selector}; import it there, then use `copy_to`"
        ),
        _ => format!("the data is on a device of type {kind}, which is neither CUDA nor the CPU"),
    };
    Err(Error::invalid_argument(reason))
}
