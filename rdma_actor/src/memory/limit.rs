//! How much memory this process may use: the host's, or less if its cgroup or one above it says so.

use std::{fs, path::Path};

/// The memory that this process may use, in bytes. It follows the process's own cgroup and those
/// above it, as containers, Slurm and systemd set them.
///
/// ```
/// let memory = actix_rdma::HostMemory::now();
/// assert!(memory.available <= memory.total);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostMemory {
    /// The tightest limit.
    pub total: usize,
    /// What could be allocated now. Cached files count as free.
    pub available: usize,
}

/// The files of one version of cgroups.
struct Hierarchy {
    /// As `/proc/self/cgroup` names it.
    controller: &'static str,
    mount: &'static str,
    /// The files that may each hold a limit. The lowest counts.
    limits: &'static [&'static str],
    /// The file that holds what is in use, cached files included.
    usage: &'static str,
    /// The lines of `memory.stat` that count cached files.
    cached: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        mount: "sys/fs/cgroup",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        cached: ["active_file", "inactive_file"],
    },
    Hierarchy {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        cached: ["total_active_file", "total_inactive_file"],
    },
];

impl HostMemory {
    /// Reads the limits and what is in use.
    pub fn now() -> Self {
        let system = rustix::system::sysinfo();
        let installed = (system.totalram as usize).saturating_mul(system.mem_unit as usize);
        Self::under(Path::new("/"), installed)
    }

    /// Reads `proc` and `sys` in `root`, for a host that has `installed` bytes.
    fn under(root: &Path, installed: usize) -> Self {
        let meminfo = text(&root.join("proc/meminfo"));
        let available = match field(&meminfo, "MemAvailable:") {
            Some(kibibytes) => installed.min(kibibytes << 10),
            None => installed,
        };
        let mut memory = Self {
            total: installed,
            available,
        };

        let memberships = text(&root.join("proc/self/cgroup"));
        for hierarchy in &HIERARCHIES {
            // A container may have its own cgroup at the mount, where the walk upwards ends.
            for cgroup in Path::new(hierarchy.own_cgroup(&memberships)).ancestors() {
                hierarchy.tighten(&mut memory, &root.join(hierarchy.mount).join(cgroup));
            }
        }
        memory
    }
}

impl Hierarchy {
    /// This process's cgroup, from the mount. Each line of `memberships` is `id:controllers:path`.
    fn own_cgroup<'a>(&self, memberships: &'a str) -> &'a str {
        for line in memberships.lines() {
            if let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..]
                && controllers.split(',').any(|name| name == self.controller)
            {
                return path.trim_start_matches('/');
            }
        }
        ""
    }

    /// Lowers `memory` to what one cgroup allows, if that has a limit.
    fn tighten(&self, memory: &mut HostMemory, cgroup: &Path) {
        let number = |file: &str| text(&cgroup.join(file)).trim().parse::<usize>().ok();
        let Some(limit) = self.limits.iter().filter_map(|file| number(file)).min() else {
            return;
        };

        let stat = text(&cgroup.join("memory.stat"));
        let cached = self.cached.iter().filter_map(|name| field(&stat, name));
        let used = number(self.usage).unwrap_or(0).saturating_sub(cached.sum());

        memory.total = memory.total.min(limit);
        memory.available = memory.available.min(limit.saturating_sub(used));
    }
}

/// Empty if there is no such file.
fn text(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The number on the line whose first word is `name`.
fn field(text: &str, name: &str) -> Option<usize> {
    for line in text.lines() {
        let mut words = line.split_whitespace();
        if words.next() == Some(name) {
            return words.next()?.parse().ok();
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The total and what is available, on a host of 1,000,000 bytes with these files.
    fn with(files: &[(&str, &str)]) -> (usize, usize) {
        let root = tempfile::tempdir().unwrap();
        for (name, contents) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }

        let memory = HostMemory::under(root.path(), 1_000_000);
        (memory.total, memory.available)
    }

    #[test]
    fn with_no_cgroup_it_is_the_hosts() {
        let meminfo = ("proc/meminfo", "MemFree: 1 kB\nMemAvailable:  500 kB\n");
        assert_eq!(with(&[meminfo]), (1_000_000, 512_000));
    }

    #[test]
    fn the_tightest_cgroup_above_the_process_counts() {
        let files = [
            ("proc/self/cgroup", "0::/slurm/job:7/step\n"),
            ("sys/fs/cgroup/slurm/job:7/step/memory.max", "max\n"),
            ("sys/fs/cgroup/slurm/job:7/memory.max", "4000\n"),
            ("sys/fs/cgroup/slurm/job:7/memory.current", "3000\n"),
            (
                "sys/fs/cgroup/slurm/job:7/memory.stat",
                "shmem 9\ninactive_file 200\nactive_file 300\n",
            ),
            ("sys/fs/cgroup/slurm/memory.high", "8000\n"),
            ("sys/fs/cgroup/another/memory.max", "10\n"),
        ];
        assert_eq!(with(&files), (4000, 1500));
    }

    #[test]
    fn version_1_counts_where_it_is_nested_and_where_it_is_the_mount() {
        let own = (
            "proc/self/cgroup",
            "5:cpu:/x\n4:blkio,memory:/pod/a\n0::/\n",
        );
        let nested = ("sys/fs/cgroup/memory/pod/a/memory.limit_in_bytes", "700");
        let mounted = ("sys/fs/cgroup/memory/memory.limit_in_bytes", "900");
        assert_eq!(with(&[own, nested, mounted]), (700, 700));
        assert_eq!(with(&[own, mounted]), (900, 900));
    }
}
