//! How much more memory this process can have. Past a cgroup's limit the kernel kills rather than
//! refuses, so a ring that cannot fit has to be refused here.

use std::fs::read_to_string;
use std::path::Path;

/// The tightest bound that can be read, and whose it is.
pub(crate) fn headroom() -> Option<(u64, &'static str)> {
    let machine = read_to_string("/proc/meminfo").ok().and_then(|info| field(&info, "MemAvailable:"));
    let cgroup = read_to_string("/proc/self/cgroup").ok().and_then(|own| in_cgroups(Path::new("/sys/fs/cgroup"), &own));
    [machine.map(|kib| (kib << 10, "the machine")), cgroup.map(|bytes| (bytes, "the cgroup's memory limit"))]
        .into_iter()
        .flatten()
        .min()
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

fn in_cgroups(root: &Path, membership: &str) -> Option<u64> {
    let bounds = membership.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, files) = match controllers {
            "" => (root.to_owned(), ["memory.max", "memory.current", ""]),
            "memory" => (root.join("memory"), ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_"]),
            _ => return None,
        };
        Path::new(group.trim_start_matches('/'))
            .ancestors()
            .filter_map(|group| in_group(&root.join(group), files))
            .min()
    });
    bounds.min()
}

fn in_group(folder: &Path, [limit, usage, prefix]: [&str; 3]) -> Option<u64> {
    let number = |file| read_to_string(folder.join(file)).ok()?.trim().parse::<u64>().ok();
    let (limit, usage) = (number(limit)?, number(usage)?);
    // The kernel gives file cache back before it kills.
    let stat = read_to_string(folder.join("memory.stat")).unwrap_or_default();
    let cache = ["active_file ", "inactive_file "].iter().filter_map(|kind| field(&stat, &format!("{prefix}{kind}")));
    Some(limit.saturating_sub(usage.saturating_sub(cache.sum())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(root: &Path, files: &[(&str, &str)]) {
        for (path, text) in files {
            std::fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            std::fs::write(root.join(path), text).unwrap();
        }
    }

    #[test]
    fn the_tightest_ancestor_bounds_a_cgroup_and_file_cache_is_free() {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), &[("pod/memory.max", "1000\n"), ("pod/memory.current", "900\n")]);
        write(root.path(), &[("pod/memory.stat", "anon 600\nactive_file 100\ninactive_file 200\n")]);
        write(root.path(), &[("pod/job/memory.max", "max\n"), ("pod/job/memory.current", "10\n")]);
        assert_eq!(in_cgroups(root.path(), "0::/pod/job\n"), Some(400));
        assert_eq!(in_cgroups(root.path(), "0::/other\n"), None);
    }

    #[test]
    fn version_one_cgroups_are_read_too() {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), &[("memory/memory.limit_in_bytes", "500"), ("memory/memory.usage_in_bytes", "200")]);
        assert_eq!(in_cgroups(root.path(), "3:cpu:/x\n2:memory:/seen/from/outside\n"), Some(300));
    }
}
