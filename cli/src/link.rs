//! The two figures that a rate is compared with: the PCIe link's peak, and the measured ceiling.

use std::fmt;

use pinframe::{Device, DeviceInfo};
use pinframe_benches::{Direction, ceiling};
use serde_json::{Value, json};

use crate::nvml::Card;

/// A ceiling copies this much, so that a copy's fixed cost does not show.
const CEILING_BYTES: usize = 256 << 20;

/// The Gbit/s of one lane in one direction, from Gen1 on: the signalling rate less the line code.
const LANE_GBIT_PER_S: [f64; 6] = [
    2.5 * 8.0 / 10.0,
    5.0 * 8.0 / 10.0,
    8.0 * 128.0 / 130.0,
    16.0 * 128.0 / 130.0,
    32.0 * 128.0 / 130.0,
    64.0 * 242.0 / 256.0,
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Link {
    generation: u32,
    width: u32,
}

impl Link {
    /// Returns `None` for a link whose peak is not known.
    pub(crate) fn new(generation: u32, width: u32) -> Option<Self> {
        let known = (1..=LANE_GBIT_PER_S.len()).contains(&(generation as usize)) && width > 0;
        known.then_some(Self { generation, width })
    }

    /// Returns the best link that the device could have, or why that is unknown. The current link
    /// would flatter every rate, since an idle card drops to an earlier generation.
    pub(crate) fn of(device: &DeviceInfo) -> Result<Self, String> {
        card(device)?.best_link()
    }

    pub(crate) fn generation(self) -> u32 {
        self.generation
    }

    pub(crate) fn width(self) -> u32 {
        self.width
    }

    pub(crate) fn peak_gb_per_s(self) -> f64 {
        LANE_GBIT_PER_S[self.generation as usize - 1] * f64::from(self.width) / 8.0
    }

    pub(crate) fn to_json(self) -> Value {
        json!({
            "generation": self.generation,
            "width": self.width,
            "peak_gb_per_s": self.peak_gb_per_s(),
        })
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { generation, width } = self;
        write!(f, "PCIe Gen{generation} x{width}, {:.1} GB/s at peak", self.peak_gb_per_s())
    }
}

pub(crate) fn card(device: &DeviceInfo) -> Result<Card, String> {
    if !device.is_gpu() {
        return Err("the host device has no link".into());
    }
    Card::open(device.pci_bus_id().ok_or("the driver gives no PCI bus id")?)
}

/// The rates in GB/s of one large copy with pinned memory, each way.
#[derive(Clone, Copy)]
pub(crate) struct Ceilings {
    pub(crate) upload: f64,
    pub(crate) download: f64,
}

impl Ceilings {
    pub(crate) fn measure(device: &Device) -> pinframe::Result<Self> {
        Ok(Self {
            upload: ceiling(device, Direction::Upload, CEILING_BYTES)?,
            download: ceiling(device, Direction::Download, CEILING_BYTES)?,
        })
    }
}

impl fmt::Display for Ceilings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { upload, download } = self;
        write!(f, "{upload:.1} GB/s up, {download:.1} GB/s down, by one large pinned copy")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peaks_are_the_published_ones() {
        for (generation, width, published) in [
            (1, 16, 4.0),
            (2, 8, 4.0),
            (3, 16, 15.754),
            (4, 4, 7.877),
            (5, 16, 63.015),
            (6, 16, 121.0),
        ] {
            let peak = Link::new(generation, width).unwrap().peak_gb_per_s();
            assert!((peak - published).abs() < 0.001, "Gen{generation}: {peak}");
        }
    }

    #[test]
    fn an_unknown_link_has_no_peak() {
        assert_eq!([Link::new(0, 16), Link::new(7, 16), Link::new(5, 0)], [None; 3]);
    }
}
