//! Turns findings into what the user should change.

use pinframe::Error;

use super::system::{Memlock, System};
use crate::link::{Ceilings, Link};
use crate::report;

/// Staging ordinary memory takes about one thread for this much of the link.
const GB_PER_S_PER_THREAD: f64 = 7.0;
/// Packet headers leave a healthy link about 0.8 of its peak.
const HEALTHY_SHARE_OF_PEAK: f64 = 0.6;

pub(super) const BROKEN_DRIVER: &str = "The NVIDIA driver is installed but cannot be used, so pinframe \
    fails unless it is told to take the host device, as by PINFRAME_DEVICE=host. Check `nvidia-smi`; \
    after an update of the driver, restart the machine.";

pub(super) fn on_fallback(reason: &Error) -> &'static str {
    match reason {
        Error::NoDriver { .. } => {
            "To use a GPU, install NVIDIA's driver; no CUDA toolkit is needed. \
             A container must also be given the GPU, as by `docker run --gpus all`."
        }
        Error::NoSuchDevice { .. } => {
            "The driver shows no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        }
        _ => "The GPU could not be opened. Check `nvidia-smi` for its state and its free memory.",
    }
}

pub(super) fn on_huge_pages(system: &System) -> Option<&'static str> {
    match system.huge_pages.as_deref() {
        None => Some(
            "This kernel shows no transparent huge pages, so a first download pins slowly. \
             Warm the pool ahead with `Device::reserve`.",
        ),
        Some("never") => Some(
            "Turn on transparent huge pages, which speed up a first download: \
             `echo madvise | sudo tee /sys/kernel/mm/transparent_hugepage/enabled`.",
        ),
        Some(_) if system.huge_pages_off_for_process => Some(
            "A parent process turned huge pages off (PR_SET_THP_DISABLE), which slows a first \
             download. Start this one from elsewhere, or change the parent's setting.",
        ),
        Some(_) => None,
    }
}

pub(super) fn on_memory(system: &System, host_budget: usize) -> Option<String> {
    let available = system.available_memory.filter(|&available| available < host_budget / 2)?;
    Some(format!(
        "Only {} of memory is available, well below the host budget of {}. \
         Free some, or lower it with `DeviceBuilder::host_budget`.",
        report::bytes(available),
        report::bytes(host_budget)
    ))
}

/// NVIDIA's driver usually pins past the memlock limit, so it is blamed only after a failure.
pub(super) fn on_failed_ceilings(memlock: Option<Memlock>) -> &'static str {
    match memlock {
        Some(Memlock::Bytes(_)) => {
            "The ceilings could not be measured. Free host and GPU memory, and lift the limit on \
             locked memory: `ulimit -l unlimited`, or `docker run --ulimit memlock=-1`."
        }
        _ => "The ceilings could not be measured. Free host and GPU memory.",
    }
}

pub(super) fn on_threads(threads: usize, ceilings: Ceilings) -> Option<String> {
    let needed = (ceilings.upload / GB_PER_S_PER_THREAD).ceil() as usize;
    (threads < needed).then(|| {
        format!(
            "Uploads from ordinary memory need about {needed} threads to fill this link, and have \
             {threads}. Give the process more CPUs, or raise --threads."
        )
    })
}

pub(super) const UNKNOWN_LINK: &str = "Shares of the PCIe peak need NVML, which comes with the \
    driver. In a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES.";

pub(super) fn on_slot(best: Link, card_generation: Option<u32>) -> Option<String> {
    let faster = card_generation.filter(|&generation| generation > best.generation());
    match faster {
        Some(generation) => Some(format!(
            "The card can do PCIe Gen{generation}, but its slot only Gen{}. \
             Use another slot, or check the firmware's PCIe settings.",
            best.generation()
        )),
        None => (best.width() < 16).then(|| {
            format!("The link is x{} at most. If the card is x16, use an x16 slot.", best.width())
        }),
    }
}

/// `busy` is the link just after the ceilings were measured.
pub(super) fn on_link_speed(best: Link, busy: Option<Link>, ceilings: Ceilings) -> Option<String> {
    let peak = best.peak_gb_per_s();
    if ceilings.upload.max(ceilings.download) > peak {
        return Some(
            "Copies outrun the PCIe link that NVML reports, so they take another path, such as \
             NVLink. Go by shares of the ceiling, not of the PCIe peak."
                .into(),
        );
    }
    let share = ceilings.upload.min(ceilings.download) / peak;
    if share >= HEALTHY_SHARE_OF_PEAK {
        return None;
    }
    Some(match busy.filter(|busy| busy.peak_gb_per_s() < peak) {
        Some(busy) => format!(
            "Under load the link runs below its best, as {busy}. \
             Check the card's seating, any riser, and the firmware's PCIe settings."
        ),
        None => format!(
            "A pinned copy reaches only {} of the link's peak. Look for other users of the GPU, \
             and run on the NUMA node that `nvidia-smi topo -m` gives for it.",
            report::percent(Some(share))
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn system(huge_pages: Option<&str>) -> System {
        System {
            huge_pages: huge_pages.map(str::to_owned),
            huge_page_defrag: None,
            huge_pages_off_for_process: false,
            memlock: None,
            total_memory: None,
            available_memory: Some(1000),
        }
    }

    fn link(generation: u32, width: u32) -> Link {
        Link::new(generation, width).unwrap()
    }

    fn both(gb_per_s: f64) -> Ceilings {
        Ceilings { upload: gb_per_s, download: gb_per_s }
    }

    #[track_caller]
    fn assert_says(advice: Option<impl AsRef<str>>, words: &str) {
        let advice = advice.expect("there should be advice");
        assert!(advice.as_ref().contains(words), "{}", advice.as_ref());
    }

    #[test]
    fn a_healthy_machine_gets_no_advice() {
        assert_eq!(on_huge_pages(&system(Some("madvise"))), None);
        assert_eq!(on_memory(&system(None), 1000), None);
        assert_eq!(on_threads(16, both(52.0)), None);
        assert_eq!(on_slot(link(5, 16), Some(5)), None);
        assert_eq!(on_link_speed(link(5, 16), Some(link(5, 16)), both(52.0)), None);
    }

    #[test]
    fn a_link_that_only_idles_is_not_blamed() {
        assert_eq!(on_link_speed(link(5, 16), Some(link(1, 16)), both(52.0)), None);
    }

    #[test]
    fn each_fault_of_the_link_is_named() {
        assert_says(on_slot(link(3, 16), Some(5)), "only Gen3");
        assert_says(on_slot(link(4, 4), None), "x4");
        assert_says(on_link_speed(link(5, 16), Some(link(5, 8)), both(26.0)), "Gen5 x8");
        assert_says(on_link_speed(link(5, 16), Some(link(5, 16)), both(26.0)), "NUMA");
        assert_says(on_link_speed(link(4, 1), None, both(300.0)), "another path");
    }

    #[test]
    fn each_fault_of_the_host_is_named() {
        assert_says(on_huge_pages(&system(Some("never"))), "echo madvise");
        assert_says(on_huge_pages(&system(None)), "Device::reserve");
        let inherited = System { huge_pages_off_for_process: true, ..system(Some("always")) };
        assert_says(on_huge_pages(&inherited), "parent");
        assert_says(on_memory(&system(None), 4000), "host_budget");
        assert_says(on_threads(2, both(52.0)), "about 8 threads");
        assert!(on_failed_ceilings(Some(Memlock::Bytes(65536))).contains("ulimit"));
        assert!(!on_failed_ceilings(Some(Memlock::Unlimited)).contains("ulimit"));
    }
}
