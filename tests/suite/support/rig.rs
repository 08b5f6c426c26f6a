//! Devices that run under the strict driver and must leave nothing behind.

use std::sync::OnceLock;

use pinframe::testing::{Resources, Strict};
use pinframe::{Device, DeviceBuilder};

/// Every default.
pub(crate) fn defaults() -> DeviceBuilder {
    // A GPU's context goes with its last device, and takes far longer to make than a device does.
    static CONTEXT_HOLDER: OnceLock<Device> = OnceLock::new();
    let smallest = || Device::builder().miniature().threads(1).pinned_budget(0).build();
    CONTEXT_HOLDER.get_or_init(|| smallest().expect("a device"));
    Device::builder()
}

/// Default thresholds, with a staging ring that is quick to pin and the same on every machine.
pub(crate) fn standard() -> DeviceBuilder {
    defaults().threads(2).staging_bytes(8 << 20)
}

/// Thresholds so low that a few kilobytes take the bulk paths.
pub(crate) fn miniature() -> DeviceBuilder {
    defaults().threads(2).miniature()
}

/// Runs `test` on a new device, then checks that it broke no rule and leaked nothing.
pub(crate) fn with_device(builder: DeviceBuilder, test: impl FnOnce(&Device, &Strict)) {
    with_driver(builder, Strict::new(), test);
}

/// Like [`with_device`], for a driver that the caller has prepared.
pub(crate) fn with_driver(
    builder: DeviceBuilder,
    strict: Strict,
    test: impl FnOnce(&Device, &Strict),
) {
    let device = builder.strict(&strict).build().expect("a device");
    test(&device, &strict);
    drop(device);
    assert_clean(&strict);
}

/// Checks the driver of a device that is gone, along with all its results.
#[track_caller]
pub(crate) fn assert_clean(strict: &Strict) {
    assert_eq!(strict.violations(), Vec::<String>::new(), "violations");
    assert_eq!(strict.live(), Resources::default(), "leaks");
}
