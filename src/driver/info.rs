//! Choosing a device, and the facts that it reports.

use std::str::FromStr;
use std::{env, fmt};

use crate::error::{Error, Result};

const DEVICE_VARIABLE: &str = "PINFRAME_DEVICE";

/// Which device to open. It parses from, and prints as, `auto`, `cuda:N` or `host`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceSelector {
    /// The device that the environment variable `PINFRAME_DEVICE` names. Where that is unset,
    /// the first GPU, or the host device on a machine with no driver or no GPU. A driver that is
    /// installed and does not start is an error.
    #[default]
    Auto,
    /// The NVIDIA GPU with this ordinal. Never falls back.
    Cuda(u32),
    /// An asynchronous device in ordinary memory, for machines without a GPU.
    Host,
}

impl DeviceSelector {
    pub(super) fn or_environment(self) -> Result<Self> {
        match env::var_os(DEVICE_VARIABLE) {
            Some(text) if self == Self::Auto && !text.is_empty() => {
                Self::parse(&text.to_string_lossy(), DEVICE_VARIABLE)
            }
            _ => Ok(self),
        }
    }

    fn parse(text: &str, setting: &'static str) -> Result<Self> {
        let selector = match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Some(Self::Auto),
            "host" => Some(Self::Host),
            "cuda" => Some(Self::Cuda(0)),
            other => other.strip_prefix("cuda:").and_then(|n| n.parse().ok()).map(Self::Cuda),
        };
        selector.ok_or_else(|| Error::InvalidSetting {
            setting,
            reason: format!("{text:?} is none of auto, cuda:N and host"),
        })
    }
}

impl FromStr for DeviceSelector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text, "device")
    }
}

impl fmt::Display for DeviceSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
            Self::Host => f.pad("host"),
        }
    }
}

/// Facts about a device. Reading them neither allocates nor blocks.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub(super) selector: DeviceSelector,
    pub(super) name: String,
    pub(super) total_memory: usize,
    pub(super) pci_bus_id: Option<String>,
    pub(super) cuda_version: Option<(u32, u32)>,
    pub(super) is_unified: bool,
    pub(super) fallback_reason: Option<Error>,
}

impl DeviceInfo {
    /// The device that was opened; never `Auto`.
    pub fn selector(&self) -> DeviceSelector {
        self.selector
    }

    /// Whether this is a GPU, rather than the host device.
    pub fn is_gpu(&self) -> bool {
        self.selector != DeviceSelector::Host
    }

    /// Whether it was built with [unified](crate::DeviceBuilder::unified) memory.
    pub fn is_unified(&self) -> bool {
        self.is_unified
    }

    /// The product's name, such as `NVIDIA H200`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The device's memory in bytes. All host devices share a quarter of what the process may use.
    pub fn total_memory(&self) -> usize {
        self.total_memory
    }

    /// A GPU's place on the bus, as `domain:bus:device.function`.
    pub fn pci_bus_id(&self) -> Option<&str> {
        self.pci_bus_id.as_deref()
    }

    /// The newest CUDA version that a GPU's driver supports, as major and minor.
    pub fn cuda_version(&self) -> Option<(u32, u32)> {
        self.cuda_version
    }

    /// Why [`DeviceSelector::Auto`] found no GPU, where it fell back to the host device.
    pub fn fallback_reason(&self) -> Option<&Error> {
        self.fallback_reason.as_ref()
    }
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.selector)?;
        if self.is_gpu() { write!(f, " ({})", self.name) } else { Ok(()) }
    }
}
