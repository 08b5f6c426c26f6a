//! The Linux settings that bear on pinning. Each is `None` where the kernel does not tell.

use std::fs;

const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Memlock {
    Unlimited,
    Bytes(usize),
}

pub(super) struct System {
    /// The mode of transparent huge pages: `always`, `madvise` or `never`.
    pub(super) huge_pages: Option<String>,
    /// The setting for how hard the kernel tries to find a huge page.
    pub(super) huge_page_defrag: Option<String>,
    /// Whether a parent process has turned huge pages off for its descendants.
    pub(super) huge_pages_off_for_process: bool,
    pub(super) memlock: Option<Memlock>,
    pub(super) total_memory: Option<usize>,
    pub(super) available_memory: Option<usize>,
}

impl System {
    pub(super) fn read() -> Self {
        let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
        let meminfo = read("/proc/meminfo");
        Self {
            huge_pages: selected(&read(&format!("{HUGE_PAGES}/enabled"))),
            huge_page_defrag: selected(&read(&format!("{HUGE_PAGES}/defrag"))),
            huge_pages_off_for_process: value(&read("/proc/self/status"), "THP_enabled:")
                == Some("0"),
            memlock: memlock(&read("/proc/self/limits")),
            total_memory: kibibytes(&meminfo, "MemTotal:"),
            available_memory: kibibytes(&meminfo, "MemAvailable:"),
        }
    }
}

/// Returns the choice in brackets, as in `always [madvise] never`.
fn selected(choices: &str) -> Option<String> {
    Some(choices.split_once('[')?.1.split_once(']')?.0.to_owned())
}

/// Returns the first word after `key`, on the line that starts with it.
fn value<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
    rest.split_whitespace().next()
}

fn kibibytes(meminfo: &str, key: &str) -> Option<usize> {
    value(meminfo, key)?.parse::<usize>().ok()?.checked_mul(1024)
}

fn memlock(limits: &str) -> Option<Memlock> {
    match value(limits, "Max locked memory")? {
        "unlimited" => Some(Memlock::Unlimited),
        bytes => bytes.parse().ok().map(Memlock::Bytes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_the_kernels_formats() {
        assert_eq!(selected("always [madvise] never\n").as_deref(), Some("madvise"));
        assert_eq!(
            kibibytes("MemTotal:  8 kB\nMemAvailable:  2 kB\n", "MemAvailable:"),
            Some(2048)
        );
        assert_eq!(
            memlock("Max locked memory  65536  unlimited  bytes"),
            Some(Memlock::Bytes(65536))
        );
        assert_eq!(
            memlock("Max locked memory  unlimited  unlimited  bytes"),
            Some(Memlock::Unlimited)
        );
    }

    #[test]
    fn a_missing_file_is_unknown() {
        assert_eq!((selected(""), kibibytes("", "MemTotal:"), memlock("")), (None, None, None));
    }
}
