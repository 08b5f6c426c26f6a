//! The wording and the units that all commands share.

use std::fmt::Display;

use indicatif::DecimalBytes;
use pinframe::DeviceInfo;
use serde_json::{Map, Value, json};

use crate::link::Link;

pub(crate) const NOT_A_GPU: &str =
    "The host device copies within ordinary memory: these rates are no GPU's.";
pub(crate) const NOT_OPTIMISED: &str =
    "This build is not optimised: use `cargo run --release` before you compare rates.";
pub(crate) const COLUMN_BYTES: &str =
    "Rates count the columns' bytes, so a packed transfer can pass the link's.";

/// Formats one line of a report's heading.
pub(crate) fn fact(label: &str, value: impl Display) -> String {
    format!("{label:<12}{value}")
}

/// Names the device, and says why it is the host device if nobody asked for that.
pub(crate) fn device(info: &DeviceInfo) -> String {
    match info.fallback_reason() {
        Some(reason) => format!("{info}, since no GPU could be used: {reason}"),
        None => info.to_string(),
    }
}

pub(crate) fn link(link: &Result<Link, String>, is_gpu: bool) -> String {
    match link {
        Ok(link) => link.to_string(),
        Err(reason) if is_gpu => format!("unknown: {reason}"),
        Err(reason) => format!("none: {reason}"),
    }
}

/// Returns what a reader must know before quoting the rates.
pub(crate) fn caveats(is_gpu: bool) -> impl Iterator<Item = &'static str> {
    let caveats = [(!is_gpu, NOT_A_GPU), (cfg!(debug_assertions), NOT_OPTIMISED)];
    caveats.into_iter().filter_map(|(applies, caveat)| applies.then_some(caveat))
}

pub(crate) fn device_fields(info: &DeviceInfo) -> Value {
    json!({
        "device": info.selector().to_string(),
        "device_name": info.name(),
        "gpu": info.is_gpu(),
        "fallback_reason": info.fallback_reason().map(ToString::to_string),
    })
}

/// Joins the fields of several JSON objects in one.
pub(crate) fn join(objects: impl IntoIterator<Item = Value>) -> Value {
    let mut fields = Map::new();
    for object in objects {
        if let Value::Object(more) = object {
            fields.extend(more);
        }
    }
    fields.into()
}

/// Formats a size in powers of ten, like the rates.
pub(crate) fn bytes(bytes: usize) -> String {
    DecimalBytes(bytes as u64).to_string()
}

pub(crate) fn duration(seconds: f64) -> String {
    if seconds < 1e-3 {
        format!("{:.1} µs", seconds * 1e6)
    } else if seconds < 1.0 {
        format!("{:.2} ms", seconds * 1e3)
    } else {
        format!("{seconds:.2} s")
    }
}

pub(crate) fn percent(share: Option<f64>) -> String {
    share.map_or("-".into(), |share| format!("{:.1}%", share * 100.0))
}
