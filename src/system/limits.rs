//! How much memory and how many files this process may use, and how much the processor caches.

use std::fs;
use std::path::Path;

use super::{KIB, page_size};

/// Returns the machine's memory, or the tightest cgroup limit above this process where that is
/// less.
pub(crate) fn memory_limit() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    let physical = usize::try_from(pages).unwrap_or(usize::MAX).saturating_mul(page_size());
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = cgroup_limit(&membership, |path| fs::read_to_string(path).ok());
    limit.map_or(physical, |limit| limit.min(physical))
}

/// Returns the address space that this process may take, as `ulimit -v` and `ulimit -d` set it.
#[cfg(feature = "files")]
pub(crate) fn address_space_limit() -> usize {
    let limit_of = |resource| {
        let mut limit =
            libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: it writes only that struct.
        unsafe { libc::getrlimit(resource, &mut limit) };
        usize::try_from(limit.rlim_cur).unwrap_or(usize::MAX)
    };
    limit_of(libc::RLIMIT_AS).min(limit_of(libc::RLIMIT_DATA))
}

/// Returns how many files this process may have open.
pub(crate) fn descriptor_limit() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_OPEN_MAX) }).unwrap_or(usize::MAX)
}

/// Returns the size of the cache that the first core shares with its neighbours, or zero if
/// unknown.
pub(crate) fn last_level_cache() -> usize {
    let text =
        fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").unwrap_or_default();
    text.trim().strip_suffix('K').and_then(|kib| kib.parse().ok()).map_or(0, |kib: usize| kib * KIB)
}

/// `membership` is the text of `/proc/self/cgroup`. Every ancestor's limit binds too, and
/// a container often mounts only its own group, at the root, which the walk up also reaches.
fn cgroup_limit(membership: &str, read: impl Fn(&Path) -> Option<String>) -> Option<usize> {
    let mut limits = Vec::new();
    for line in membership.lines() {
        let mut fields = line.splitn(3, ':').skip(1);
        let (Some(controllers), Some(group)) = (fields.next(), fields.next()) else { continue };
        let (mount, files): (&str, &[&str]) = if controllers.is_empty() {
            ("/sys/fs/cgroup", &["memory.max", "memory.high"])
        } else if controllers.split(',').any(|name| name == "memory") {
            ("/sys/fs/cgroup/memory", &["memory.limit_in_bytes"])
        } else {
            continue;
        };
        for ancestor in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = Path::new(mount).join(ancestor);
            let texts = files.iter().filter_map(|file| read(&folder.join(file)));
            limits.extend(texts.filter_map(|text| text.trim().parse::<usize>().ok()));
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(membership: &str, files: &[(&str, &str)]) -> Option<usize> {
        cgroup_limit(membership, |path| {
            let found = files.iter().find(|(name, _)| path == Path::new(name));
            found.map(|(_, text)| text.to_string())
        })
    }

    #[test]
    fn the_tightest_ancestor_binds() {
        let files = [
            ("/sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("/sys/fs/cgroup/pod/app/memory.high", "9000\n"),
            ("/sys/fs/cgroup/pod/memory.max", "4096\n"),
        ];
        assert_eq!(limit("0::/pod/app\n", &files), Some(4096));
        assert_eq!(limit("0::/pod/app\n", &files[..2]), Some(9000));
        assert_eq!(limit("0::/pod/app\n", &files[..1]), None);
    }

    #[test]
    fn a_version_1_container_sees_its_group_at_the_root() {
        let files = [("/sys/fs/cgroup/memory/memory.limit_in_bytes", "8192\n")];
        assert_eq!(limit("5:cpu:/docker/a\n4:memory:/docker/a\n", &files), Some(8192));
        assert_eq!(limit("5:cpu:/docker/a\n", &files), None);
    }
}
