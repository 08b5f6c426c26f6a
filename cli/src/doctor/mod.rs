//! `pinframe doctor`: what this machine offers a transfer, and what would improve it.

mod advice;
mod system;

use std::env;
use std::fmt::Display;

use pinframe::{Device, DeviceSelector, Error};
use serde_json::{Value, json};

use self::system::{Memlock, System};
use crate::args::Options;
use crate::console::{self, Failure};
use crate::link::{self, Ceilings, Link};
use crate::report::{self, fact};

pub(crate) fn run(options: &Options) -> Result<(), Failure> {
    let progress = console::progress(2);
    progress.set_message("opening the device");
    let (device, driver_error) = open(options)?;
    progress.inc(1);
    progress.set_message("measuring the ceilings");
    let findings = Findings::gather(device, driver_error);
    drop(progress);

    if options.json {
        console::print(findings.to_json())
    } else {
        console::print(findings.to_text())
    }
}

/// Opens the device. A driver that does not start is a finding, unless a GPU was asked for by name.
/// The host device then serves for the other findings.
fn open(options: &Options) -> pinframe::Result<(Device, Option<Error>)> {
    let by_variable = env::var("PINFRAME_DEVICE").ok().and_then(|name| name.parse().ok());
    let is_named = [Some(options.device), by_variable]
        .into_iter()
        .flatten()
        .any(|it| it != DeviceSelector::Auto);
    match options.device_builder().build() {
        Err(error @ Error::NoDriver { .. }) if !is_named => {
            Ok((options.device_builder().device(DeviceSelector::Host).build()?, Some(error)))
        }
        opened => Ok((opened?, None)),
    }
}

struct Findings {
    device: Device,
    /// The reason why the installed driver does not start.
    driver_error: Option<Error>,
    system: System,
    ceilings: pinframe::Result<Ceilings>,
    driver_version: Option<String>,
    best_link: Result<Link, String>,
    /// The link just after the ceilings were measured, before it can idle.
    busy_link: Option<Link>,
    card_generation: Option<u32>,
}

impl Findings {
    fn gather(device: Device, driver_error: Option<Error>) -> Self {
        let system = System::read();
        let opened = link::card(device.info());
        let card = opened.as_ref().ok();
        let ceilings = Ceilings::measure(&device);
        Self {
            busy_link: card.and_then(|card| card.current_link().ok()),
            card_generation: card.and_then(|card| card.own_generation().ok()),
            driver_version: card.and_then(|card| card.driver_version().ok()),
            best_link: opened.and_then(|card| card.best_link()),
            device,
            driver_error,
            system,
            ceilings,
        }
    }

    /// The library's memory limit is the machine's memory, unless a cgroup allows less.
    fn cgroup_limit(&self) -> Option<usize> {
        let limit = self.device.settings().memory_limit;
        (limit < self.system.total_memory?).then_some(limit)
    }

    fn cuda_version(&self) -> Option<String> {
        let (major, minor) = self.device.info().cuda_version()?;
        Some(format!("{major}.{minor}"))
    }

    fn advice(&self) -> Vec<String> {
        let info = self.device.info();
        let settings = self.device.settings();
        let mut all: Vec<String> = Vec::new();
        all.extend(self.driver_error.as_ref().map(|_| advice::BROKEN_DRIVER.into()));
        all.extend(info.fallback_reason().map(advice::on_fallback).map(Into::into));
        all.extend(advice::on_huge_pages(&self.system).map(Into::into));
        all.extend(advice::on_memory(&self.system, settings.host_budget));
        match self.best_link {
            Ok(best) => all.extend(advice::on_slot(best, self.card_generation)),
            Err(_) if info.is_gpu() => all.push(advice::UNKNOWN_LINK.into()),
            Err(_) => {}
        }
        match self.ceilings {
            Ok(ceilings) if info.is_gpu() => {
                if let Ok(best) = self.best_link {
                    all.extend(advice::on_link_speed(best, self.busy_link, ceilings));
                }
                all.extend(advice::on_threads(settings.threads, ceilings));
            }
            Ok(_) => {}
            Err(_) => all.push(advice::on_failed_ceilings(self.system.memlock).into()),
        }
        all
    }

    fn to_json(&self) -> Value {
        let info = self.device.info();
        let settings = self.device.settings();
        let system = &self.system;
        let ceilings = self.ceilings.as_ref();
        let findings = json!({
            "driver_version": self.driver_version,
            "driver_error": self.driver_error.as_ref().map(ToString::to_string),
            "cuda_version": self.cuda_version(),
            "pci_bus_id": info.pci_bus_id(),
            "device_memory": info.total_memory(),
            "link": self.best_link.as_ref().ok().map(|link| link.to_json()),
            "link_under_load": self.busy_link.map(Link::to_json),
            "link_error": self.best_link.as_ref().err(),
            "upload_ceiling_gb_per_s": ceilings.ok().map(|ceilings| ceilings.upload),
            "download_ceiling_gb_per_s": ceilings.ok().map(|ceilings| ceilings.download),
            "ceiling_error": ceilings.err().map(ToString::to_string),
            "huge_pages": system.huge_pages,
            "huge_page_defrag": system.huge_page_defrag,
            "memlock": system.memlock.map(|limit| match limit {
                Memlock::Unlimited => json!("unlimited"),
                Memlock::Bytes(bytes) => json!(bytes),
            }),
            "host_memory": system.total_memory,
            "available_memory": system.available_memory,
            "cgroup_limit": self.cgroup_limit(),
            "memory_limit": settings.memory_limit,
            "host_budget": settings.host_budget,
            "pinned_budget": settings.pinned_budget,
            "device_budget": settings.device_budget,
            "staging_bytes": settings.staging_bytes,
            "threads": settings.threads,
            "streams": settings.streams,
            "advice": self.advice(),
        });
        report::join([report::device_fields(info), findings])
    }

    fn to_text(&self) -> String {
        let mut lines = self.device_lines();
        lines.extend(self.host_lines());
        lines.push(String::new());
        lines.extend(report::caveats(self.device.info().is_gpu()).map(str::to_owned));
        let advice = self.advice();
        lines.push(if advice.is_empty() { "Nothing to change." } else { "What to change:" }.into());
        lines.extend(advice.iter().map(|advice| format!("- {advice}")));
        lines.join("\n")
    }

    fn device_lines(&self) -> Vec<String> {
        let info = self.device.info();
        let mut lines = vec![fact("device", report::device(info))];
        if info.is_gpu() {
            let memory = report::bytes(info.total_memory());
            let bus = known(info.pci_bus_id());
            let driver = known(self.driver_version.as_ref());
            let cuda = known(self.cuda_version());
            lines.push(fact("GPU", format_args!("{memory}, on bus {bus}")));
            lines.push(fact("driver", format_args!("{driver}, for CUDA {cuda}")));
        } else if let Some(error) = &self.driver_error {
            lines.push(fact("driver", error));
        } else {
            lines.push(fact("driver", "none in use"));
        }
        lines.push(fact("link", report::link(&self.best_link, info.is_gpu())));
        lines.extend(self.busy_link.map(|link| fact("under load", link)));
        lines.push(match &self.ceilings {
            Ok(ceilings) => fact("ceiling", ceilings),
            Err(error) => fact("ceiling", format_args!("not measured: {error}")),
        });
        lines
    }

    fn host_lines(&self) -> Vec<String> {
        let settings = self.device.settings();
        let system = &self.system;
        let huge_pages = format!(
            "{}, defrag {}",
            known(system.huge_pages.as_ref()),
            known(system.huge_page_defrag.as_ref())
        );
        let memlock = system.memlock.map(|limit| match limit {
            Memlock::Unlimited => "unlimited".into(),
            Memlock::Bytes(bytes) => report::bytes(bytes),
        });
        let memory = format!(
            "{}, of which {} available",
            known(system.total_memory.map(report::bytes)),
            known(system.available_memory.map(report::bytes))
        );
        let cgroup = self.cgroup_limit().map(report::bytes);
        let budgets = format!(
            "host {}, pinned {}, device {}, staging ring {}",
            report::bytes(settings.host_budget),
            report::bytes(settings.pinned_budget),
            report::bytes(settings.device_budget),
            report::bytes(settings.staging_bytes)
        );
        vec![
            fact("huge pages", huge_pages),
            fact("memlock", known(memlock)),
            fact("memory", memory),
            fact("cgroup", cgroup.as_deref().unwrap_or("no lower memory limit")),
            fact("budgets", budgets),
            fact("threads", settings.threads),
            fact("streams", settings.streams),
        ]
    }
}

fn known(value: Option<impl Display>) -> String {
    value.map_or("unknown".into(), |value| value.to_string())
}
